"""The array library of one device.

Chunks are computed on by calling NumPy's functions, which CuPy's arrays take over. So a back end
only allocates, and moves data in and out.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from ..channels import AcceleratorContext
from ..channels.accelerator.context import is_plain_cpu
from .regions import Shape

#: Of each array in a device buffer, in bytes. No dtype needs more.
_ALIGNMENT = 16


class Backend:
    """NumPy, in host memory."""

    xp: Any = np
    is_gpu = False

    def enter(self) -> None:
        """Called on the thread that is about to compute."""

    def from_host(self, array: Any) -> Any:
        return array

    def to_host(self, array: Any) -> Any:
        return array

    def adopt(self, value: Any) -> Any:
        """Whatever a user's function has returned, as one of this library's arrays."""
        return as_host_array(value)


class CupyBackend(Backend):
    is_gpu = True

    def __init__(self, index: int) -> None:
        self.xp = import_module("cupy")
        self._index = index

    def enter(self) -> None:
        self.xp.cuda.Device(self._index).use()

    def from_host(self, array: Any) -> Any:
        return self.xp.asarray(array)

    def to_host(self, array: Any) -> Any:
        return array.get()

    def adopt(self, value: Any) -> Any:
        if isinstance(value, self.xp.ndarray):
            return value
        if getattr(value, "is_cuda", False):
            return self.xp.from_dlpack(value.detach())
        return self.from_host(as_host_array(value))

    def as_tensor(self, buffer: Any) -> Any:
        """Edges keep torch's tensors on the device. DLPack orders the two libraries' streams."""
        return import_module("torch").from_dlpack(buffer)

    def from_tensor(self, tensor: Any) -> Any:
        # CuPy's copy, since torch's allocator may reuse the tensor while another stream reads it.
        return self.xp.from_dlpack(tensor).copy()

    def pack(self, arrays: Sequence[Any]) -> tuple[Any, list[tuple[Shape, Any]]]:
        """One snapshot of bytes, so any dtype can take NCCL, and in one call."""
        kinds = [(array.shape, array.dtype) for array in arrays]
        buffer = self.xp.empty(sum(_padded(array.nbytes) for array in arrays), np.uint8)
        for place, array in zip(_carve(buffer, kinds), arrays, strict=True):
            place[...] = array
        return self.as_tensor(buffer), kinds

    def unpack(self, packed: tuple[Any, list[tuple[Shape, Any]]]) -> list[Any]:
        return _carve(self.from_tensor(packed[0]), packed[1])


def is_instance(value: Any, module: str, name: str) -> bool:
    """A library that is not imported has no objects here."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_host_array(value: Any) -> np.ndarray[Any, Any]:
    """Of a NumPy, CuPy or torch array, or anything else that NumPy takes. It may share memory."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a distributed array has no mask; pass the masked array's .filled()")
    if is_instance(value, "cupy", "ndarray"):
        value = value.get()
    elif is_instance(value, "torch", "Tensor"):
        value = value.numpy(force=True)
    array = np.asarray(value)
    return array.astype(check_dtype(array.dtype), copy=False)


def check_dtype(dtype: Any) -> np.dtype[Any]:
    """In this machine's byte order."""
    found: np.dtype[Any] = np.dtype(dtype)
    if found.hasobject or not found.itemsize or found.subdtype:
        raise TypeError(f"a distributed array needs elements of one fixed size, not {found}")
    return found if found.isnative else found.newbyteorder("=")


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _carve(buffer: Any, kinds: Sequence[tuple[Shape, Any]]) -> list[Any]:
    arrays, start = [], 0
    for shape, dtype in kinds:
        size = prod(shape) * dtype.itemsize
        arrays.append(buffer[start : start + size].view(dtype).reshape(shape))
        start += _padded(size)
    return arrays


def choose() -> Backend:
    """CuPy in an actor that Ray has given a GPU, and NumPy elsewhere."""
    if is_plain_cpu():
        return Backend()
    context = AcceleratorContext.get()
    if context.module_name != "cuda" or not context.accelerator_count:
        return Backend()
    try:
        return CupyBackend(context.default_device().index)
    except ImportError as error:
        raise ImportError(
            "this actor has a GPU, where chunks are CuPy arrays, but CuPy cannot be imported; "
            "install tensorwire[cupy]"
        ) from error
