"""A generator step, from its first item to its end."""

import asyncio
import inspect
import sys
import types
import weakref
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from .tasks import Step, StepTask
from .torch_modes import TorchModes

#: In place of an item, after the last.
EXHAUSTED = object()


def items_of(value: Any, label: str) -> Any:
    """For `each`. The actor's other steps may change a container of its own meanwhile."""
    if type(value) in (list, dict, set, deque, bytearray):
        return value.copy()
    if not isinstance(value, (Iterable, AsyncIterable)) and not hasattr(value, "__getitem__"):
        raise TypeError(f"{label} needs a value to iterate over, not a {type(value).__name__}")
    return value


class SyncGenerator:
    """`call` makes it when the first item is wanted, so that it too runs in its own context."""

    def __init__(self, call: Callable[[], Iterable[Any]]) -> None:
        self._call: Callable[[], Iterable[Any]] | None = call
        self._iterator: Iterator[Any] = iter(())
        self._context: Context | None = None
        self._modes = TorchModes()
        self.has_begun = False

    def advance(self) -> Any:
        if self._context is None:
            call, self._call, self._context = self._call, None, copy_context()
            self._iterator = self._context.run(self._modes.run, lambda: iter(call()))  # type: ignore[misc]
        return self._context.run(self._modes.run, next, self._iterator, EXHAUSTED)

    def close(self) -> None:
        iterator, self._iterator, self._call = self._iterator, iter(()), None
        if self._context is not None and isinstance(iterator, Generator):
            self._context.run(self._modes.run, iterator.close)


class AsyncGenerator(StepTask):
    """Any generator of an async actor. One task runs it throughout, as `async for` would."""

    def __init__(self, step: Step, call: Callable[[], Any], iterators: list[Any]) -> None:
        super().__init__(step, call, iterators)
        self._modes = TorchModes()
        #: While its code runs: where the async generators that it drops are put.
        self.dropping: list[Any] | None = None

    async def _work(self) -> None:
        await self.take_place()
        made = self._take_call()()
        made = await made if inspect.iscoroutine(made) else made
        iterator = aiter(made) if isinstance(made, AsyncIterable) else _as_async(iter(made))
        self._generator = iterator
        del made
        try:
            advance: Awaitable[Any] = anext(iterator, EXHAUSTED)
            while True:
                held = [await self._complete(advance)]
                if self._is_cancelled:  # the generator has caught that, and gone on
                    raise asyncio.CancelledError
                if held[0] is EXHAUSTED:
                    return self._give(held)
                self._give(held)
                is_interrupted = await self._wait_to_go_on()
                advance = _interrupt(iterator) if is_interrupted else anext(iterator, EXHAUSTED)
        finally:
            if hasattr(iterator, "aclose"):
                await self._complete(iterator.aclose())

    async def _complete(self, awaitable: Awaitable[Any]) -> Any:
        """It also closes the async generators that are dropped meanwhile, such as one that this
        one relays. The loop would do that later, outside this one's context and modes."""
        dropped: list[Any] = []
        resume = partial(self._resume, dropped)
        try:
            return await _through(resume, awaitable)
        finally:
            while dropped:
                await _through(resume, dropped.pop().aclose())

    def _resume(self, dropped: list[Any], function: Callable[[Any], Any], given: Any) -> Any:
        usual, self.dropping = sys.get_asyncgen_hooks().finalizer, dropped
        sys.set_asyncgen_hooks(finalizer=partial(_on_dropped, weakref.ref(self), usual))
        try:
            return self._modes.run(function, given)
        finally:
            self.dropping = given = None  # or an error's traceback would hold itself
            sys.set_asyncgen_hooks(finalizer=usual)

    async def _wait_to_go_on(self) -> bool:
        """Returns whether the generator has cancelled its own task meanwhile, as a timeout or a
        task group around its `yield` does."""
        is_interrupted = False
        while True:
            try:
                await self._next_request()
                await self.take_place()
                return is_interrupted
            except asyncio.CancelledError:
                if self._is_cancelled:
                    raise
                is_interrupted = True


def _on_dropped(maker: Callable[[], AsyncGenerator | None], usual: Any, generator: Any) -> None:
    if (task := maker()) is not None and (dropped := task.dropping) is not None:
        dropped.append(generator)
    elif usual is not None:
        usual(generator)


async def _interrupt(iterator: Any) -> Any:
    if not hasattr(iterator, "athrow"):
        raise asyncio.CancelledError
    try:
        return await iterator.athrow(asyncio.CancelledError())
    except StopAsyncIteration:
        return EXHAUSTED


async def _as_async(iterator: Iterator[Any]) -> Any:
    try:
        for item in iterator:
            yield item
    finally:
        if isinstance(iterator, Generator):
            iterator.close()


@types.coroutine
def _through(run: Callable[..., Any], awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """`run` resumes it each time, since other tasks run at its awaits, as at its yields."""
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    given: Any = None
    while True:
        try:
            awaited = run(resume, given)
        except StopIteration as stop:
            return stop.value
        finally:
            given = None  # or an error's traceback would hold itself
        try:
            resume, given = steps.send, (yield awaited)
        except BaseException as error:
            resume, given = steps.throw, error
