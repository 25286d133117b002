"""NumPy arrays as raw bytes beside the pickle."""

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np

from .._native._core import span_of

_PICKLING = ("__reduce_ex__", "__reduce__", "__setstate__")


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    """None for a subclass with a pickle of its own: it has state that only it knows."""
    if kind is np.ndarray:
        return _reduce_array
    if all(getattr(kind, name) is getattr(np.ndarray, name) for name in _PICKLING):
        return _reduce_subclass
    return _reduce_masked if kind is np.ma.MaskedArray else None


def _reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    flags = array.flags
    fortran = flags.f_contiguous and not flags.c_contiguous
    if not flags.forc:
        array = array.copy()
    # A dtype's own pickle is slow, and only needed for fields, byte order or metadata.
    described = dtype.char if dtype.isbuiltin == 1 else dtype
    return _rebuild_array, (PickleBuffer(span_of(array)), described, array.shape, fortran)


def _rebuild_array(memory: Any, dtype: Any, shape: tuple[int, ...], fortran: bool) -> Any:
    return np.ndarray(shape, dtype, memory, order="F" if fortran else "C")


def _reduce_subclass(array: Any) -> Any:
    # NumPy's own pickle of a subclass copies it three times, and loses its byte order.
    reduced = _reduce_array(np.asarray(array))
    return reduced if reduced is NotImplemented else (_rebuild_subclass, (type(array), *reduced[1]))


def _rebuild_subclass(
    kind: Any, memory: Any, dtype: Any, shape: tuple[int, ...], fortran: bool
) -> Any:
    return np.ndarray.__new__(kind, shape, dtype, memory, order="F" if fortran else "C")


def _reduce_masked(array: Any) -> Any:
    # NumPy's own pickle of a masked array loses its byte order and a hard mask.
    mask = None if np.ma.getmask(array) is np.ma.nomask else np.ma.getmask(array)
    return _rebuild_masked, (array.data, mask, array._fill_value, array.hardmask)


def _rebuild_masked(data: Any, mask: Any, fill_value: Any, hard: bool) -> Any:
    mask = np.ma.nomask if mask is None else mask
    array: Any = np.ma.MaskedArray(data, mask, hard_mask=hard, shrink=False)
    array._fill_value = fill_value  # the public setter would cast a default that does not fit
    return array
