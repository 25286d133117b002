"""The errors of channels. Where Ray is installed, they are Ray's types or derive from them."""

from .platform.error_types import ChannelError, TimeoutBase

__all__ = [
    "ChannelBrokenError",
    "ChannelClosedError",
    "ChannelError",
    "ChannelTimeoutError",
    "MismatchError",
    "VersionGoneError",
]


def _without_rays_prefix(error: BaseException) -> str:
    return ChannelError.__str__(error).removeprefix("System error: ")


class ChannelTimeoutError(TimeoutBase):
    """A wait ran out of time. Nothing was used up, so it can be tried again."""

    __str__ = _without_rays_prefix

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.args = (message,)  # Ray's class leaves them empty, and then cannot be unpickled


class ChannelClosedError(ChannelError):
    """The channel was closed, or its graph torn down, on purpose."""

    __str__ = _without_rays_prefix


class ChannelBrokenError(ChannelError):
    """A process at another end went away without closing the channel."""

    __str__ = _without_rays_prefix


class VersionGoneError(ChannelError, LookupError):
    """A WeightChannel does not hold that version, and never will again."""

    __str__ = _without_rays_prefix


class MismatchError(RuntimeError, ValueError):
    """Members of one group, or arrays of one call, do not fit together."""
