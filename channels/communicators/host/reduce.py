"""Combines arrays in this process's memory, in the order given, by the same rules as NCCL's."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType
from typing import Any, TypeAlias

import numpy as np

from ..._native._core import native_reducer
from ...imported import imported
from ...platform.reduce_op import ReduceOp
from .. import ndarrays

__all__ = ["Reducer", "on_buffers", "reducer_for"]

#: Takes `out` and `parts`, flat as from `buffers.read`. `out` may be one of the parts.
Reducer: TypeAlias = Callable[[Any, Sequence[Any]], None]

_UFUNCS = {"SUM": "add", "AVG": "add", "PRODUCT": "multiply", "MAX": "maximum", "MIN": "minimum"}
#: Elements widened at a time. They stay in cache, and torch starts no threads for so few.
_BLOCK = 32768


@lru_cache(maxsize=256)
def reducer_for(dtype: str, op: ReduceOp) -> Reducer:
    """Raises ValueError if the operation has no meaning for the dtype."""
    ndarrays.check_reducible(dtype, op)
    if (native := native_reducer(f"{dtype}_{op.name}")) is not None:
        return native
    ufunc, divides = getattr(np, _UFUNCS[op.name]), op is ReduceOp.AVG
    if dtype == "bool":
        is_any = op in (ReduceOp.SUM, ReduceOp.MAX)
        return partial(_fold, np.logical_or if is_any else np.logical_and)
    if "int" in dtype:
        return _average_integers if divides else partial(_fold, ufunc)
    if dtype == "float128":
        return partial(_fold_floats, ufunc, divides)
    if dtype in ("complex64", "complex128"):
        return _multiply_complex if op is ReduceOp.PRODUCT else partial(_add_complex, divides)
    if dtype != "complex32":
        return partial(_in_float32, dtype, partial(_fold_floats, ufunc, divides))
    wide = _multiply_pairs if op is ReduceOp.PRODUCT else partial(_fold_floats, ufunc, divides)
    return partial(_in_float32, "float16", wide)


def on_buffers(reducer: Reducer, dtype: Any) -> Reducer:
    """One that takes plain buffers of such elements, as those of the core do already."""

    def reduce(out: Any, parts: Sequence[Any]) -> None:
        reducer(np.frombuffer(out, dtype), [np.frombuffer(part, dtype) for part in parts])

    return reducer if isinstance(reducer, BuiltinFunctionType) else reduce


def _fold(ufunc: Any, out: Any, parts: Sequence[Any]) -> None:
    if len(parts) == 2:
        ufunc(parts[0], parts[1], out=out)
    elif len(parts) == 1:
        out[...] = parts[0]
    else:
        is_needed = any(np.may_share_memory(out, part) for part in parts[2:])
        total = ufunc(parts[0], parts[1], out=None if is_needed else out)
        for part in parts[2:-1]:
            ufunc(total, part, out=total)
        ufunc(total, parts[-1], out=out)


def _fold_floats(ufunc: Any, divides: bool, out: Any, parts: Sequence[Any]) -> None:
    with np.errstate(all="ignore"):
        _fold(ufunc, out, parts)
        if divides:
            np.divide(out, len(parts), out)


def _average_integers(out: Any, parts: Sequence[Any]) -> None:
    total = parts[0].astype(np.uint64 if out.dtype == np.uint64 else np.int64)
    for part in parts[1:]:
        total += part
    count = total.dtype.type(len(parts))
    if out.dtype.kind == "i":
        total += (total >> 63) & (count - 1)  # so that negative sums round up
    out[...] = total // count


def _add_complex(divides: bool, out: Any, parts: Sequence[Any]) -> None:
    real = out.real.dtype
    _fold_floats(np.add, divides, out.view(real), [part.view(real) for part in parts])


def _multiply_complex(out: Any, parts: Sequence[Any]) -> None:
    # In fresh memory: whether NumPy fuses the arithmetic can depend on where the operands lie.
    total = parts[0]
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            total = total * part
    out[...] = total


def _multiply_pairs(out: Any, parts: Sequence[Any]) -> None:
    _multiply_complex(out.view(np.complex64), [part.view(np.complex64) for part in parts])


def _in_float32(dtype: str, reducer: Reducer, out: Any, parts: Sequence[Any]) -> None:
    """Rounds once, at the end."""
    bits = np.uint8 if dtype.startswith("float8") else np.int16
    out, parts = out.view(bits), [part.view(bits) for part in parts]
    wide = np.empty((len(parts), min(len(out), _BLOCK)), np.float32)
    for start in range(0, len(out), _BLOCK):
        target = out[start : start + _BLOCK]
        rows = list(wide[:, : len(target)])
        for row, part in zip(rows, parts, strict=True):
            _convert(row, "float32", part[start : start + _BLOCK], dtype)
        reducer(rows[0], rows)
        _convert(target, dtype, rows[0], "float32")


def _convert(target: Any, target_dtype: str, source: Any, source_dtype: str) -> None:
    """With torch where it is loaded: NumPy lacks most narrow floats, and is slow at float16."""
    torch = imported(ndarrays.TORCH)
    if torch is None:
        with np.errstate(all="ignore"):
            target.view(target_dtype)[...] = source.view(source_dtype)
        return
    source = source if source.flags.writeable and source.flags.aligned else source.copy()
    narrow = torch.frombuffer(source, dtype=getattr(torch, source_dtype))
    torch.frombuffer(target, dtype=getattr(torch, target_dtype)).copy_(narrow)
