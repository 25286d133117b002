"""The errors that are the graph layer's own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..channels import ChannelBrokenError, ChannelClosedError, ChannelTimeoutError
from ..channels.platform.error_types import CapacityExceededError

__all__ = [
    "ActorUnusableError",
    "CapacityExceededError",
    "CompileError",
    "DeadlineExceededError",
    "ResourcesHeldError",
    "ResultTimeoutError",
    "SubmitTimeoutError",
]


class CompileError(ValueError):
    """The graph cannot be compiled. The message names the step and the fix."""


class ResourcesHeldError(CompileError):
    """The graph's actors cannot start while other graphs of this process hold their resources."""

    #: Weak references, since a notebook keeps its last error.
    _graphs: Sequence[Callable[[], Any]] = ()

    @property
    def graphs(self) -> list[Any]:
        """Those other graphs."""
        return [graph for reference in self._graphs if (graph := reference()) is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class ActorUnusableError(ChannelBrokenError):
    """The thread that runs an actor's steps is stuck inside a destroyed communicator."""


class SubmitTimeoutError(ChannelTimeoutError):
    """The graph had no room within `submit_timeout`. The execution was not submitted."""


class ResultTimeoutError(ChannelTimeoutError):
    """A result is late. Its execution goes on, and can be waited for again."""


class DeadlineExceededError(TimeoutError):
    """An execution's deadline has passed. It was cancelled, or never submitted."""


class GraphClosedError(ChannelClosedError, RuntimeError):
    """The graph was stopped on purpose. Ray raises RuntimeError for this under asyncio."""


class SeveralInputsError(CompileError, AssertionError):
    """Ray asserts in this case, and its callers may catch that."""


class InputKeyError(TypeError, AssertionError):
    """Ray asserts in this case too."""


_Error = TypeVar("_Error", bound=BaseException)


def copy_error(error: _Error) -> _Error:
    """Each caller that raises an exception adds to its traceback, so each gets its own."""
    own = type(error).__new__(type(error))
    own.args, own.__cause__ = error.args, error.__cause__
    vars(own).update(vars(error))
    return copy.copy(error) if isinstance(error, OSError) and error.errno else own
