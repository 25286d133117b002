"""Moves Python values and tensors between processes. Works with or without Ray."""

import sys

if sys.platform != "linux":
    raise ImportError(f"tensorwire needs Linux (memfd, eventfd and epoll); this is {sys.platform}.")

from .accelerator.context import (
    AcceleratorContext,
    is_accelerator_context_registered,
    register_accelerator_context,
    unregister_accelerator_context,
)
from .communicators.base import Communicator, TorchTensorAllocator
from .communicators.cpu import CPUCommunicator
from .communicators.gloo import GlooCommunicator
from .communicators.nccl import NcclCommunicator
from .errors import ChannelBrokenError, ChannelClosedError, ChannelError, ChannelTimeoutError
from .host.reduce_op import ReduceOp
from .shm.channel import Channel, wait_any, wait_any_async
from .types import AutoTransportType, ChannelType, SharedMemoryType, TorchTensorType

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
    "SharedMemoryType",
    "TorchTensorAllocator",
    "TorchTensorType",
    "is_accelerator_context_registered",
    "register_accelerator_context",
    "unregister_accelerator_context",
    "wait_any",
    "wait_any_async",
]
