"""Errors as values. Making a Failure, and raising one, work whatever the exception is like."""

import io
import os
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import msgpack

from ..host import current_host
from . import wire


class Failure:
    """Stands in for the value of a failed step, and of every step that depends on it."""

    __slots__ = ("message",)

    def __init__(self, message: bytes) -> None:
        self.message = message

    @classmethod
    def of(cls, error: BaseException, step: str, doing: str = "") -> "Failure":
        """`doing` says what went wrong, if it was not the step's own code."""
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        if not text.startswith("Traceback "):
            text = f"Traceback (most recent call last):\n{text}"  # Ray names the step on this line
        if doing:
            text += f"(raised while {doing})\n"
        return cls._report(current_host().root_cause(error), step, text)

    @classmethod
    def brief(cls, step: str) -> "Failure":
        """Fits in a ring slot, for when no memory is left to send more."""
        step = step[:40]
        text = f"Traceback unavailable\n{step} ran out of shared memory to report its error"
        return cls._report(MemoryError(), step, text)

    @classmethod
    def _report(cls, cause: BaseException, step: str, text: str) -> "Failure":
        name = type(cause).__qualname__
        report = [step, text, os.getpid(), current_host().address(), name, _pickle_error(cause)]
        packed = msgpack.packb(report, unicode_errors="backslashreplace")
        return cls(bytes([wire.FAILURE]) + packed)

    def error(self) -> BaseException:
        """A new exception each time, so that callers do not share a traceback."""
        step, text, pid, address, name, pickled = msgpack.unpackb(self.message[1:])
        host = current_host()
        try:
            return host.task_error(pickle.loads(pickled), step, text, pid, address)
        except Exception as problem:
            cause = RuntimeError(f"{step} raised {name}, which cannot be rebuilt here: {problem!r}")
            return host.task_error(cause, step, text, pid, address)


def _dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    current_host().pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


def _pickle_error(error: BaseException) -> bytes:
    """The error's own pickle if that gives the same error back; else its parts."""
    ways: list[Callable[[], Any]] = [lambda: error, lambda: _Parts(error)]
    pickled = b""
    for way in ways:
        try:
            candidate = _dumps(way())
            copy = pickle.loads(candidate)
            if isinstance(copy, type(error)) or type(copy).__name__ == type(error).__name__:
                pickled = candidate
                if str(copy) == str(error):
                    break
        except Exception:
            continue
    return pickled


def _portable(value: Any) -> Any:
    try:
        pickle.loads(_dumps(value))
    except Exception:
        return repr(value)
    return value


class _Parts:
    """Pickles as an exception rebuilt without its constructor. What cannot travel becomes text."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        error = self._error
        args = tuple(_portable(arg) for arg in error.args)
        state = {name: _portable(value) for name, value in vars(error).items()}
        return _assemble, (type(error), args, state)


def _assemble(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(kind, *args)
    try:
        builtin.__init__(error, *args)  # sets fields such as errno
    except TypeError:
        error.args = args
    vars(error).update(state)
    return error
