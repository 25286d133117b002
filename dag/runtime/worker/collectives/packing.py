"""Copies many arrays into one flat array, and out of one.

The flat array has `rows` rows, and each array has an equal part of its elements in every row. The
arrays all have its library, device and dtype, and are packed. In place of a tensor on the host
there may be a memoryview, from `bytes_of`.
"""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from importlib import import_module
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np

from .....channels import ReduceOp
from .....channels._native._core import copy_parts, span_at
from .....channels.communicators import ndarrays
from .....channels.communicators.ndarrays import CUPY, TORCH
from .headers import Shape

#: An array of less than this always travels in a bucket.
SMALL_BYTES = 1 << 20
#: On a GPU, torch cannot join or split some of the others, so those go as bytes.
_JOINED = {"float16", "bfloat16", "float32", "float64", "int32", "int64"}


def empties(library: str, device: str, dtype: str, shapes: Sequence[Shape]) -> list[Any]:
    """Each has memory of its own, so that one that is kept does not keep the others."""
    module, kind = import_module(library), ndarrays.dtype_in(library, dtype)
    if library == TORCH:
        make = module.empty(0, dtype=kind, device=device).new_empty_strided  # quicker than `empty`
        return list(map(make, shapes, map(_strides, shapes)))
    with _selected(library, device):
        return list(map(module.empty, shapes, repeat(kind)))


@lru_cache(maxsize=1024)
def _strides(shape: Shape) -> Shape:
    return tuple(max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape)))


def neutral(library: str, device: str, dtype: str, shape: Shape, op: ReduceOp | None) -> Any:
    """What a member brings in place of None, which changes no sum, product or extreme."""
    (array,) = empties(library, device, dtype, [shape])
    if op is not None:
        with _selected(library, device):
            (array.fill_ if library == TORCH else array.fill)(_neutral_element(dtype, op))
    return array


def _neutral_element(dtype: str, op: ReduceOp) -> Any:
    if op not in (ReduceOp.MAX, ReduceOp.MIN):
        return int(op is ReduceOp.PRODUCT)
    lowest: Any
    highest: Any
    if dtype == "bool":
        lowest, highest = False, True
    elif "int" in dtype:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif "fn" in dtype:  # these float8 types have no infinity
        limits = sys.modules[TORCH].finfo(ndarrays.dtype_in(TORCH, dtype))
        lowest, highest = limits.min, limits.max
    else:
        lowest, highest = -math.inf, math.inf
    return lowest if op is ReduceOp.MAX else highest


def _selected(library: str, device: str) -> AbstractContextManager[Any]:
    """CuPy works on its current device."""
    if library != CUPY or device == "cpu":
        return nullcontext()
    return import_module("cupy.cuda").Device(int(device.rpartition(":")[2]))  # type: ignore[no-any-return]


def bytes_of(tensors: Sequence[Any]) -> list[memoryview]:
    """Copies of small tensors on the host, which serve only to be packed."""
    sizes = tuple([tensor.nbytes for tensor in tensors])
    whole = np.empty(sum(sizes), np.uint8).data
    copy_parts(whole, 1, tuple([tensor.data_ptr() for tensor in tensors]), sizes, True)
    return [whole[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def pack(flat: Any, rows: int, arrays: Sequence[Any], widths: Sequence[int]) -> None:
    """`widths` are how many elements each array has in a row."""
    if ndarrays.device_of(flat) == "cpu":
        _copy_memory(flat, rows, arrays, widths, is_packing=True)
    elif ndarrays.library_of(flat) == TORCH:
        torch = sys.modules[TORCH]
        with torch.no_grad():
            whole, *parts = _as_rows([flat, *arrays], rows, [sum(widths), *widths])
            torch.cat(parts, dim=1, out=whole)
    else:
        for columns, array in zip(_columns(flat, rows, widths), arrays, strict=True):
            ndarrays.copy(columns, array)


def unpack(flat: Any, rows: int, arrays: Sequence[Any], widths: Sequence[int]) -> None:
    """Into arrays from `empties`."""
    if ndarrays.device_of(flat) == "cpu":
        _copy_memory(flat, rows, arrays, widths, is_packing=False)
    elif ndarrays.library_of(flat) == TORCH:
        whole, *parts = _as_rows([flat, *arrays], rows, [sum(widths), *widths])
        lengths = [part.shape[1] for part in parts]
        sys.modules[TORCH].split_with_sizes_copy(whole, lengths, dim=1, out=parts)
    else:
        for columns, array in zip(_columns(flat, rows, widths), arrays, strict=True):
            ndarrays.copy(array, columns)


def _columns(flat: Any, rows: int, widths: Sequence[int]) -> list[Any]:
    whole = flat.reshape(rows, sum(widths))
    return [whole[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]


def _as_rows(tensors: list[Any], rows: int, widths: list[int]) -> list[Any]:
    if ndarrays.dtype_name(tensors[0].dtype) not in _JOINED:
        widths = [width * tensors[0].itemsize for width in widths]
        tensors = [ndarrays.reinterpreted(tensor, "uint8") for tensor in tensors]
    return [tensor.view(rows, width) for tensor, width in zip(tensors, widths, strict=True)]


def _copy_memory(
    flat: Any, rows: int, parts: Sequence[Any], widths: Sequence[int], is_packing: bool
) -> None:
    """Tensors go by address, as any call of a torch operator costs more than a small one's copy."""
    itemsize = flat.itemsize
    sizes = [width * itemsize for width in widths]
    if ndarrays.library_of(flat) == TORCH:
        flat = span_at(flat.data_ptr(), flat.nbytes, flat)
        parts = [  # one that another thread has resized gets no address, which raises
            part if type(part) is memoryview else part.data_ptr() * (part.nbytes == size * rows)
            for part, size in zip(parts, sizes, strict=True)
        ]
    copy_parts(flat, rows, tuple(parts), tuple(sizes), is_packing)
