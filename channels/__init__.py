"""Moves Python values and tensors between processes. Works with or without Ray."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if sys.platform != "linux":
    raise ImportError(f"tensorwire needs Linux (memfd, eventfd and epoll); this is {sys.platform}.")

from .accelerator.context import (
    AcceleratorContext,
    is_accelerator_context_registered,
    register_accelerator_context,
    set_default_communicator,
    unregister_accelerator_context,
)
from .channel import Channel, TcpChannel
from .communicators.base import Communicator, TorchTensorAllocator
from .communicators.nccl.communicator import NcclCommunicator
from .errors import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    VersionGoneError,
)
from .platform.reduce_op import ReduceOp
from .selecting import wait_any, wait_any_async
from .transport.shm.loans import shared_empty
from .types import AutoTransportType, ChannelType, SharedMemoryType, TorchTensorType

if TYPE_CHECKING:
    from .communicators.cpu.communicator import CPUCommunicator
    from .communicators.gloo.communicator import GlooCommunicator
    from .weights.channel import WeightChannel
    from .weights.shards import Shard
else:
    #: These import NumPy, which an actor that needs none of them should not wait for.
    _LAZY = {
        "CPUCommunicator": ".communicators.cpu.communicator",
        "GlooCommunicator": ".communicators.gloo.communicator",
        "Shard": ".weights.shards",
        "WeightChannel": ".weights.channel",
    }

    def __getattr__(name: str) -> type:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)


def _default_communicator(has_gpus: bool) -> type[Communicator]:
    if has_gpus:
        return NcclCommunicator
    from .communicators.cpu.communicator import CPUCommunicator

    return CPUCommunicator


set_default_communicator(_default_communicator)

__all__ = [
    "AcceleratorContext",
    "AutoTransportType",
    "CPUCommunicator",
    "Channel",
    "ChannelBrokenError",
    "ChannelClosedError",
    "ChannelError",
    "ChannelTimeoutError",
    "ChannelType",
    "Communicator",
    "GlooCommunicator",
    "NcclCommunicator",
    "ReduceOp",
    "Shard",
    "SharedMemoryType",
    "TcpChannel",
    "TorchTensorAllocator",
    "TorchTensorType",
    "VersionGoneError",
    "WeightChannel",
    "is_accelerator_context_registered",
    "register_accelerator_context",
    "shared_empty",
    "unregister_accelerator_context",
    "wait_any",
    "wait_any_async",
]
