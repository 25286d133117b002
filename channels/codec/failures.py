"""Errors as values. Making a Failure, and raising one, work whatever the exception is like."""

import builtins
import io
import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgpack

from ..interrupts import is_interrupt
from ..platform import current_host
from . import wire

_T = TypeVar("_T")
_BRIEF_STEP_BYTES = 64
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
#: What built-in exceptions keep outside their args and their __dict__.
_FIELDS = {
    OSError: ("errno", "strerror", "filename", "filename2"),
    ImportError: ("name", "path"),
}


class Failure:
    """Stands in for the value of a failed step, and of every step that depends on it."""

    __slots__ = ("message",)

    def __init__(self, message: bytes) -> None:
        self.message = message

    @classmethod
    def of(cls, error: BaseException, step: str, doing: str = "") -> "Failure":
        """`doing` says what went wrong, if it was not the step's own code."""
        text = _attempt(lambda: "".join(traceback.format_exception(error))) or _outline(error)
        if not text.startswith("Traceback "):
            text = f"Traceback (most recent call last):\n{text}"  # Ray names the step on this line
        if doing:
            text += f"(raised while {doing})\n"
        cause = _attempt(lambda: current_host().root_cause(error))
        return cls._report(error if cause is None else cause, step, text)

    @classmethod
    def brief(cls, step: str) -> "Failure":
        """Fits in a ring slot, for when no memory is left to send more."""
        step = step.encode(errors="replace")[:_BRIEF_STEP_BYTES].decode(errors="ignore")
        text = f"Traceback unavailable\n{step} ran out of shared memory to report its error"
        return cls._report(MemoryError(), step, text)

    @classmethod
    def _report(cls, cause: BaseException, step: str, text: str) -> "Failure":
        name = type(cause).__qualname__
        pickled = _attempt(lambda: _dumps(_sendable(cause)))
        report = [step, text, os.getpid(), current_host().address(), name, pickled]
        packed = msgpack.packb(report, unicode_errors="backslashreplace")
        return cls(bytes([wire.FAILURE]) + packed)

    @classmethod
    def parse(cls, message: bytes) -> "Failure":
        """Raises ValueError for anything but a report."""
        failure = cls(message)
        failure._fields()
        return failure

    def _fields(self) -> tuple[Any, ...]:
        pickled = (bytes, type(None))
        return wire.read_header(self.message, wire.FAILURE, str, str, int, str, str, pickled)

    def describe(self) -> tuple[str, str, str]:
        """The step, the traceback and the process. Nothing is unpickled."""
        step, text, pid, address, *_ = self._fields()
        return step, text, f"pid {pid} on {address}"

    @property
    def origin(self) -> tuple[str, str]:
        """The name of the error's type, and the line of code that raised it."""
        _, text, _, _, name, _ = self._fields()
        return name, text.rpartition('  File "')[2].partition("\n")[0]

    def error(self) -> BaseException:
        """A new exception each time, so that callers do not share a traceback."""
        step, text, pid, address, name, pickled = self._fields()
        host = current_host()
        why = "cannot be pickled"
        try:
            if pickled is not None:
                return host.task_error(pickle.loads(pickled), step, text, pid, address)
        except BaseException as problem:
            if is_interrupt(problem):
                raise
            why = f"cannot be rebuilt here: {_show(problem)}"
        cause = RuntimeError(f"{step} raised {name}, which {why}")
        return host.task_error(cause, step, text, pid, address)


def in_place_of_an_item(error: BaseException) -> BaseException:
    """A loop over the stream would take these two errors for its end."""
    if not isinstance(error, (StopIteration, StopAsyncIteration)):
        return error
    name = "StopIteration" if isinstance(error, StopIteration) else "StopAsyncIteration"
    replacement = RuntimeError(f"a step of this stream raised {name}")
    replacement.__cause__ = error
    return replacement


def _attempt(call: Callable[[], _T]) -> _T | None:
    """An exception's own methods are the user's code, and may raise anything."""
    try:
        return call()
    except BaseException as error:
        if is_interrupt(error):
            raise
        return None


def _show(value: Any) -> str:
    return _attempt(lambda: repr(value)) or object.__repr__(value)


def _outline(error: BaseException) -> str:
    """For an error that the traceback module cannot format."""
    frames = _attempt(lambda: traceback.format_tb(error.__traceback__)) or []
    return f"{''.join(frames)}{_show(error)}\n"


def _dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    current_host().pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def _copy(value: Any) -> Any:
    """As a reader would have it, or None if it cannot travel."""
    return _attempt(lambda: pickle.loads(_dumps(value)))


def _sendable(error: BaseException) -> Any:
    """The error if its own pickle gives it back; else a stand-in for it. Raises if none can."""
    # A group's text says nothing of its members, so its copy cannot be checked.
    copy = None if isinstance(error, _GROUP) else _copy(error)
    same_type = type(copy).__name__ == type(error).__name__ or isinstance(copy, type(error))
    text = _attempt(lambda: str(error))
    if same_type and _attempt(lambda: str(copy)) == text:
        return error
    parts = _Parts(error)
    if _copy(parts) is not None:
        return parts
    if same_type:
        return error
    raise pickle.PicklingError


def _portable(value: Any) -> Any:
    return value if value is None or _copy(value) is not None else _show(value)


def _portable_member(error: BaseException) -> Any:
    sendable = _attempt(lambda: _sendable(error))
    return RuntimeError(_show(error)) if sendable is None else sendable


class _Parts:
    """Pickles as an exception rebuilt without its constructor. What cannot travel becomes text."""

    def __init__(self, error: Any) -> None:
        if isinstance(error, _GROUP):
            args = (error.message, [_portable_member(member) for member in error.exceptions])
        else:
            args = tuple(_portable(arg) for arg in error.args)
        state = {name: _portable(value) for name, value in vars(error).items()}
        fields = {
            name: _portable(value)
            for name in _field_names(type(error))
            if (value := _attempt(partial(getattr, error, name))) is not None
        }
        self._parts = (type(error), args, state, fields)

    def __reduce__(self) -> Any:
        return _assemble, self._parts


def _field_names(kind: type) -> list[str]:
    slots = [vars(base).get("__slots__", ()) for base in kind.__mro__]
    names = [name for some in slots for name in ((some,) if isinstance(some, str) else some)]
    names += [name for base, some in _FIELDS.items() if issubclass(kind, base) for name in some]
    return [name for name in names if not name.startswith("__")]


def _assemble(
    kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any], fields: dict[str, Any]
) -> Any:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(kind, *args)
    with suppress(TypeError):
        builtin.__init__(error, *args)  # sets fields such as UnicodeError's
    vars(error).update(state)
    for name, value in {"args": args, **fields}.items():
        with suppress(AttributeError):
            object.__setattr__(error, name, value)
    return error
