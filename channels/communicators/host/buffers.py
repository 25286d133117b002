"""Any array's elements as one flat NumPy array in this process's memory, and the way back.

Elements of a dtype that NumPy lacks appear as integers of the same size.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._native._core import Lease, Span, copy_to, span_at
from ...imported import imported
from .. import ndarrays
from ..ndarrays import NUMPY, TORCH

__all__ = ["Output", "check_carried", "elements_dtype", "in_place", "locate_tensor", "read", "wrap"]

#: By torch's dtype: what NumPy sees it as, its name, and whether it is complex.
_TORCH_DTYPES: dict[Any, tuple[Any, str, bool]] = {}
_frombuffer: Any = np.frombuffer
_ndarray = np.ndarray


def read(array: Any) -> tuple[Any, str]:
    """Its elements, in its own memory where possible, and the name of its dtype."""
    if found := in_place(array):
        return found
    check_carried(array)
    staged = _on_host(array)
    ndarrays.copy(staged, array)
    return _flat(staged)


def check_carried(array: Any) -> None:
    """Raises for anything that has no plain elements to read."""
    if in_place(array):
        return
    described = ndarrays.describe(array)
    if described.library != TORCH:
        if hasattr(array, "mask"):
            raise TypeError("a communicator cannot carry a masked array's mask; fill it first")
    elif described.device == "cpu" or array.is_cuda:  # other devices may show no addresses
        ndarrays.check_not_freed(array)


class Output:
    """An array to fill: write `elements`, and then `finish`. Raises if it cannot be written."""

    __slots__ = ("_array", "_name", "_staged", "dtype", "elements")

    def __init__(self, array: Any, name: str) -> None:
        self._array, self._name = array, name
        self._staged = None
        found = in_place(array, True)
        if found is None:
            _check_writable(array, name)
            self._staged = _on_host(array)
            found = _flat(self._staged)
        self.elements, self.dtype = found

    def expect(self, dtype: str, count: int) -> None:
        if dtype != self.dtype or count != len(self.elements):
            raise ValueError(
                f"{self._name} must have {count} elements of {dtype}, and has "
                f"{len(self.elements)} of {self.dtype}"
            )

    def apart_from(self, source: Any) -> Any:
        """`source`, or a copy if the two overlap other than as equals, or as whole and part."""
        target = self.elements
        if source is target or not np.may_share_memory(source, target):
            return source
        distance = source.ctypes.data - target.ctypes.data
        return source.copy() if distance % min(source.nbytes, target.nbytes) else source

    def fill(self, memory: Any) -> None:
        """From the bytes of all its elements. This finishes it."""
        self.elements[...] = np.frombuffer(memory, self.elements.dtype)
        self.finish()

    def finish(self) -> None:
        if self._staged is not None:
            ndarrays.copy(self._array, self._staged)


def wrap(memory: Any, library: str, shape: Sequence[int], dtype: str) -> Any:
    """An array of the bytes in `memory`, which nothing else may use afterwards."""
    kind = ndarrays.dtype_in(library, dtype)
    if library != TORCH:
        return np.ndarray(shape, kind, memory)
    torch = sys.modules[TORCH]
    if type(memory) not in (Lease, Span):  # as quick to copy, and then aligned and resizable
        tensor = torch.empty(shape, dtype=kind, device="cpu")
        copy_to(tensor.data_ptr(), tensor.nbytes, memory)
        return tensor
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return torch.frombuffer(memory, dtype=kind).as_strided_(shape, strides)


def in_place(array: Any, to_write: bool = False) -> tuple[Any, str] | None:
    """As `read`, for the common arrays, whose memory is their elements. None for the rest."""
    if type(array) is _ndarray:
        dtype, flags = array.dtype, array.flags
        if flags.c_contiguous and dtype.isnative and (flags.writeable or not to_write):
            return array.ravel(), ndarrays.dtype_name(dtype)
        return None
    if (found := locate_tensor(array)) is None:
        return None
    address, size, dtype = found
    seen_as, name, _ = _TORCH_DTYPES[dtype]
    return _frombuffer(span_at(address, size, array), seen_as), name


def locate_tensor(array: Any) -> tuple[int, int, Any] | None:
    """The address, bytes and dtype of a torch tensor whose memory is its elements."""
    torch, kind = imported(TORCH), type(array)
    if torch is None or (kind is not torch.Tensor and kind is not torch.nn.Parameter):
        return None
    dtype = array.dtype
    seen_as, _, is_complex = _TORCH_DTYPES.get(dtype) or _learn(dtype)
    if (
        array.is_cpu
        and array.layout is torch.strided
        and not (array.is_nested or array.is_quantized or array.is_neg())
        and not (is_complex and array.is_conj())
        and array.is_contiguous()
        and (address := array.data_ptr()) != array.storage_offset() * seen_as.itemsize  # not freed
    ):
        return address, array.nbytes, dtype
    return None


def _flat(array: Any) -> tuple[Any, str]:
    """Of an array from `_on_host`."""
    if type(array) is _ndarray:
        return array.ravel(), ndarrays.dtype_name(array.dtype)
    seen_as, name, _ = _TORCH_DTYPES.get(array.dtype) or _learn(array.dtype)
    return _frombuffer(span_at(array.data_ptr(), array.nbytes, array), seen_as), name


def elements_dtype(dtype: Any) -> Any:
    """The NumPy dtype that the elements of this NumPy or torch dtype appear as."""
    return dtype if isinstance(dtype, np.dtype) else (_TORCH_DTYPES.get(dtype) or _learn(dtype))[0]


def _learn(dtype: Any) -> tuple[Any, str, bool]:
    name = ndarrays.dtype_name(dtype)
    try:
        seen_as = ndarrays.dtype_in(NUMPY, name)
    except TypeError:
        seen_as = np.dtype(f"u{dtype.itemsize}")
    return _TORCH_DTYPES.setdefault(dtype, (seen_as, name, dtype.is_complex))


def _on_host(array: Any) -> Any:
    library = TORCH if ndarrays.library_of(array) == TORCH else NUMPY
    return ndarrays.empty(library, array.shape, array.dtype)


def _check_writable(array: Any, name: str) -> None:
    check_carried(array)
    if ndarrays.library_of(array) == NUMPY and not array.flags.writeable:
        raise ValueError(f"{name} is read-only; copy it, and pass the copy")
    ndarrays.check_not_expanded(array, name)
