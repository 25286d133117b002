"""The errors of channels. Where Ray is installed, they are Ray's types or derive from them."""

from .host.error_types import ChannelError, ChannelTimeoutError

__all__ = ["ChannelBrokenError", "ChannelClosedError", "ChannelError", "ChannelTimeoutError"]


class ChannelClosedError(ChannelError):
    """The channel was closed, or its graph torn down, on purpose."""


class ChannelBrokenError(ChannelError):
    """A process at another end went away without closing the channel."""
