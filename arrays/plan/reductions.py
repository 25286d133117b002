"""Reductions. Each device reduces what it has, and the result's mode says how the parts combine."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ..backends import check_dtype
from ..kernels import Reduce, Ufunc
from ..modes import MAX, MIN, PROD, SUM
from ..regions import ONLY, Region, shape_of, whole
from . import elementwise
from .chunked import ChunkedArray, Piece
from .layout import Cell, Layout
from .script import Script
from .sources import source_of

_MODES = {"sum": SUM, "prod": PROD, "min": MIN, "max": MAX, "all": MIN, "any": MAX}
_DIVIDE = Ufunc(np.true_divide, {"casting": "unsafe"})


def reduce(
    script: Script,
    array: ChunkedArray,
    method: str,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: Any = None,
) -> ChunkedArray:
    mode = _MODES[method]
    options = {} if dtype is None else {"dtype": check_dtype(dtype)}
    # NumPy has the last word on the dtype, and on reducing nothing.
    sample = np.zeros([min(length, 1) for length in array.shape], array.dtype)
    reduced = np.asarray(getattr(sample, method)(axis=axes, keepdims=True, **options))

    def project(region: Region) -> Region:
        kept = (ONLY if n in axes else r for n, r in enumerate(region) if keepdims or n not in axes)
        return tuple(kept)

    shape = shape_of(project(whole(array.shape)))
    kernel, dtypes = Reduce(method, axes, options), [reduced.dtype]
    if not all(array.shape):
        identity = reduced.flat[0] if all(shape) else None
        devices = array.layout.devices
        return elementwise.constant(script, identity, shape, reduced.dtype, mode, devices)
    terms: dict[Cell, list[Piece]] = defaultdict(list)
    combines_alike = array.mode is mode and reduced.dtype == array.dtype
    for (device, region), piece in _terms(script, array, combines_alike):
        terms[Cell(device, project(region))].append(piece)
    result = script.create(Layout(shape, terms), reduced.dtype, mode)
    for number, ((device, _), (first, *others)) in enumerate(terms.items()):
        chunk = result.piece(number)
        script.compute(device, [chunk], kernel, [first], dtypes)
        for other in others:
            term = script.temporary(chunk.chunk_shape)
            script.compute(device, [term], kernel, [other], dtypes)
            script.apply(device, Ufunc(mode.combine), [chunk, term], [chunk])
    return result


def _terms(script: Script, array: ChunkedArray, combines_alike: bool) -> list[tuple[Cell, Piece]]:
    """Pieces in which each element counts once."""
    layout = array.layout
    if combines_alike:
        return [(cell, array.piece(number)) for number, cell in enumerate(layout.cells)]
    shares = [
        (number, Cell(cell.device, share))
        for number, cell in enumerate(layout.cells)
        for share in layout.shares[number]
    ]
    if array.holds_values:
        return [(c, array.piece(n).part(c.region, layout.cells[n].region)) for n, c in shares]
    source = source_of(script, array, [cell for _, cell in shares])
    return [(Cell(c.device, part), piece) for _, c in shares for piece, part in source.parts(*c)]


def mean(
    script: Script, array: ChunkedArray, axes: tuple[int, ...], keepdims: bool, dtype: Any = None
) -> ChunkedArray:
    count = math.prod(array.shape[each] for each in axes)
    final = np.zeros(1, array.dtype).mean(dtype=dtype, keepdims=True).dtype
    summed_as = np.float32 if dtype is None and final == np.float16 else final
    total = reduce(script, array, "sum", axes, keepdims, None if final.kind == "m" else summed_as)
    if total.dtype != final or final.kind not in "fc":  # the parts would be rounded one by one
        return divided(script, total, count, final)
    for number, (device, _) in enumerate(total.layout.cells):
        chunk = total.piece(number)
        script.apply(device, _DIVIDE, [chunk, np.intp(count)], [chunk])
    return total


def divided(script: Script, total: ChunkedArray, count: Any, dtype: np.dtype[Any]) -> ChunkedArray:
    """The count is a NumPy scalar in the division, since it may not fit the total's dtype."""
    return elementwise.compute(script, _DIVIDE, [total, np.array(count)[()]], [dtype])[0]
