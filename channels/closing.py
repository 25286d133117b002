"""Why a channel, a group or a graph has closed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .errors import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    MismatchError,
)

__all__ = ["CloseReason"]

_ON_THE_WIRE: tuple[type[Exception], ...] = (
    ChannelClosedError,
    ChannelBrokenError,
    ChannelTimeoutError,
    MismatchError,
    ChannelError,
    ValueError,
    RuntimeError,
)


class CloseReason(NamedTuple):
    """Whoever closes keeps the first reason, and passes it on, so that all name the root cause.

    It is data and not an exception, as a traceback would keep each waiter's values alive.
    """

    message: str
    error_type: Callable[[str], BaseException] = ChannelClosedError
    #: The rank or party that it is about, if any.
    peer: int | None = None

    @classmethod
    def broken(cls, message: str, peer: int | None = None) -> "CloseReason":
        return cls(message, ChannelBrokenError, peer)

    @property
    def is_clean(self) -> bool:
        """Whether someone closed it on purpose."""
        return isinstance(self.error_type, type) and issubclass(self.error_type, ChannelClosedError)

    def error(self) -> BaseException:
        """A new one for each waiter."""
        return self.error_type(self.message)

    def to_wire(self) -> list[Any]:
        """For a control message. The error arrives as the nearest of a few common types."""
        error = self.error()
        kinds = (index for index, kind in enumerate(_ON_THE_WIRE) if isinstance(error, kind))
        return [self.message, next(kinds, _ON_THE_WIRE.index(ChannelError)), self.peer]

    @classmethod
    def from_wire(cls, fields: Sequence[Any]) -> "CloseReason":
        message, kind, peer = fields
        return cls(message, _ON_THE_WIRE[kind], peer)
