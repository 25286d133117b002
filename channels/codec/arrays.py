"""NumPy arrays as raw bytes beside the pickle."""

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np

from ..shm._core import span_of


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    """Other subclasses pickle themselves: they may have state that only they know."""
    if kind is np.ndarray:
        return _reduce_array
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


def _reduce_masked(array: Any) -> Any:
    # NumPy's own pickle of a masked array loses its byte order and a hard mask.
    mask = None if array.mask is np.ma.nomask else array.mask
    return _rebuild_masked, (array.data, mask, array.fill_value, array.hardmask)


def _rebuild_masked(data: Any, mask: Any, fill_value: Any, hard: bool) -> Any:
    mask = np.ma.nomask if mask is None else mask
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard, shrink=False)
