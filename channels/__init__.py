"""Moves Python values and tensors between processes. Works with or without Ray."""

import sys

if sys.platform != "linux":
    raise ImportError(f"tensorwire needs Linux (memfd, eventfd and epoll); this is {sys.platform}.")

from .errors import ChannelBrokenError, ChannelClosedError, ChannelError, ChannelTimeoutError
from .shm.channel import Channel, wait_any, wait_any_async
from .types import AutoTransportType, ChannelType, SharedMemoryType, TorchTensorType

__all__ = [
    "AutoTransportType",
    "Channel",
    "ChannelBrokenError",
    "ChannelClosedError",
    "ChannelError",
    "ChannelTimeoutError",
    "ChannelType",
    "SharedMemoryType",
    "TorchTensorType",
    "wait_any",
    "wait_any_async",
]
