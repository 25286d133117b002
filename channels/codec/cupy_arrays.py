"""CuPy arrays as torch tensors, for the edges that keep those on a GPU.

Each library has its own current stream and its own pool of memory, and neither pool knows of the
other's streams. So the elements are copied, on the device: a transfer that is still queued can then
meet neither the writer's next kernel, nor memory that has been given out again.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..communicators.ndarrays import CUPY, dtype_in, dtype_name, packed, reinterpreted
from .delivery import Delivery, arrived_at
from .staging import CUDA_TYPES

#: DLPack's numbers for CUDA's two default streams. Work on the second waits for the first.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


def reduce(array: Any, delivery: Delivery) -> Any:
    """An array that is on another device is left to its own pickle."""
    device = str(delivery.carried_device)
    kind, _, index = device.partition(":")
    if kind not in CUDA_TYPES or index != str(array.device.id):
        return NotImplemented
    dtype, shape = array.dtype, array.shape
    if dtype.kind in "biufc":
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
    else:
        tensor = torch.empty((*shape, dtype.itemsize), dtype=torch.uint8, device=device)
    if array.nbytes:
        with torch.cuda.device(tensor.device.index), _lent(tensor, dtype, shape) as lent:
            sys.modules["cupy"].copyto(lent, array)
    delivery.snapshots.add(position := len(delivery.set_aside))
    delivery.set_aside.append(tensor)
    # A dtype's own pickle is slow.
    return _rebuild, (position, dtype.char if dtype.isbuiltin == 1 else dtype, shape)


def _rebuild(position: int, dtype: Any, shape: tuple[int, ...]) -> Any:
    return _copy_as(arrived_at(position), dtype, shape)


def copy_of(tensor: Tensor) -> Any:
    """A CuPy array on the same GPU."""
    return _copy_as(tensor, dtype_in(CUPY, dtype_name(tensor.dtype)), tuple(tensor.shape))


def _copy_as(tensor: Tensor, dtype: Any, shape: tuple[int, ...]) -> Any:
    cupy = import_module("cupy")
    if not tensor.is_cuda:  # the reader's communicator has no device
        return cupy.asarray(_bytes_of(tensor).cpu().numpy().view(dtype).reshape(shape))
    with torch.cuda.device(tensor.device.index):  # which is CuPy's too
        array = cupy.empty(shape, dtype)
        if array.nbytes:
            with _lent(tensor, dtype, shape) as lent:
                cupy.copyto(array, lent)
    return array


def _bytes_of(tensor: Tensor) -> Any:
    return reinterpreted(packed(tensor), "uint8")


@contextmanager
def _lent(tensor: Tensor, dtype: Any, shape: tuple[int, ...]) -> Iterator[Any]:
    """CuPy's view of a tensor. In DLPack the taker's stream waits for the giver's, so giving it
    back keeps torch from reading or reusing the memory before CuPy has finished."""
    cupy = sys.modules["cupy"]
    # torch refuses the per-thread stream, which `cupy.from_dlpack(tensor)` might name.
    stream = cupy.cuda.get_current_stream().ptr
    stream = stream if stream > _PER_THREAD_STREAM else _LEGACY_STREAM
    lent = cupy.from_dlpack(_bytes_of(tensor).__dlpack__(stream=stream))
    try:
        yield lent.view(dtype).reshape(shape)
    finally:
        lent.__dlpack__(stream=torch.cuda.current_stream().cuda_stream or _LEGACY_STREAM)
