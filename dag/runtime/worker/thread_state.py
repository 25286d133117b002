"""Carries what an actor sets for its own thread over to the threads that work for it."""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from ....channels.imported import imported
from . import cupy_state, torch_state

_ABSENT = object()


class ThreadState:
    """A snapshot of the calling thread, with the `threading.local` objects of this actor."""

    def __init__(self, instance: object = None) -> None:
        self.variables = contextvars.copy_context()
        self.locals = {id(local): (local, _shareable(local)) for local in _locals_of(instance)}
        self.cpus = os.sched_getaffinity(0)
        numpy = imported("numpy")  # from release 2, its error state is a context variable
        self.numpy_errors = numpy.geterr() if numpy and numpy.__version__[:2] == "1." else {}
        torch = imported("torch")
        self.torch = {} if torch is None else torch_state.read(torch)
        cupy = imported("cupy")
        self.cupy = None if cupy is None else cupy_state.read(cupy)

    def run(self, function: Callable[[], None]) -> None:
        with ThreadFollower() as follower:
            follower.follow(self)
            function()


class ThreadFollower(ExitStack):
    """Makes the same changes in this thread as were made in another. What this thread has set for
    itself stays, until the other thread changes that too. Leave it before the thread ends."""

    def __init__(self) -> None:
        super().__init__()
        self._last: ThreadState | None = None
        self._first_tokens: dict[contextvars.ContextVar[Any], contextvars.Token[Any]] = {}
        self._inference_mode = self.enter_context(ExitStack())

    def follow(self, state: ThreadState) -> None:
        last, self._last = self._last, state
        if last is state:
            return
        for variable, value in _changes(last.variables if last else {}, state.variables):
            if value is _ABSENT:
                variable.reset(self._first_tokens.pop(variable))
            else:
                self._first_tokens.setdefault(variable, variable.set(value))
        for key, (local, values) in state.locals.items():
            before = last.locals[key][1] if last and key in last.locals else {}
            for name, value in _changes(before, values):
                if value is _ABSENT:
                    vars(local).pop(name, None)
                else:
                    vars(local)[name] = value
        if state.numpy_errors != (last.numpy_errors if last else {}):
            sys.modules["numpy"].seterr(**state.numpy_errors)
        if state.torch:
            before = last.torch if last else {}
            torch_state.follow(imported("torch"), before, state.torch, self._inference_mode)
        if state.cupy:
            cupy_state.follow(imported("cupy"), last.cupy if last else None, state.cupy)
        # A thread begins with its creator's, which may have changed since. It comes after torch,
        # because LLVM's OpenMP resets it when it first meets a thread.
        if state.cpus != (last.cpus if last else os.sched_getaffinity(0)):
            os.sched_setaffinity(0, state.cpus)


def _shareable(local: threading.local) -> dict[str, Any]:
    """A SQLite connection is kept in a local so that each thread opens its own."""
    values = dict(vars(local))
    if (sqlite3 := imported("sqlite3")) is None:
        return values
    kinds = sqlite3.Connection, sqlite3.Cursor
    return {name: value for name, value in values.items() if not isinstance(value, kinds)}


def _changes(before: Any, after: Any) -> Iterator[tuple[Any, Any]]:
    yield from ((key, _ABSENT) for key in before if key not in after)
    yield from ((key, new) for key, new in after.items() if before.get(key, _ABSENT) is not new)


def _locals_of(instance: object) -> list[threading.local]:
    """Nothing lists them all. Those of installed libraries are left to those libraries."""
    if instance is None:
        return []
    # The policy holds the loop that `asyncio.set_event_loop` was given.
    policy = vars(asyncio.events).get("_event_loop_policy")
    holders = instance, *type(instance).__mro__[:-1], policy
    found = [one for holder in holders for one in _locals_in(getattr(holder, "__dict__", {}))]
    return found + _module_locals(type(instance).__module__, len(sys.modules))


@lru_cache(maxsize=1)
def _module_locals(actors_module: str, _module_count: int) -> list[threading.local]:
    found = []
    for name, module in sys.modules.copy().items():
        package, contents = name.partition(".")[0], _contents(module)
        is_installed = "-packages" + os.sep in str(contents.get("__file__"))
        is_library = is_installed or package == "tensorwire" or package in sys.stdlib_module_names
        if name == actors_module or not is_library:
            found += _locals_in(contents)
    return found


def _contents(module: object) -> dict[str, Any]:
    """Without loading a module that is lazy."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _locals_in(attributes: Any) -> list[threading.local]:
    return [one for one in list(attributes.values()) if issubclass(type(one), threading.local)]
