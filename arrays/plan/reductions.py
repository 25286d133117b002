"""Reductions. Each device reduces what it has, and the result's mode says how the parts combine."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...channels.regions import ONLY, Region, shape_of, whole
from ..backends import check_dtype
from ..kernels import Reduce, Ufunc
from ..modes import MAX, MIN, PROD, SUM
from . import elementwise
from .chunked import ChunkedArray, Piece
from .layout import Cell, Layout
from .script import Script
from .sources import source_of

_MODES = {"sum": SUM, "prod": PROD, "min": MIN, "max": MAX, "all": MIN, "any": MAX}
_DIVIDE = Ufunc(np.true_divide, {"casting": "unsafe"})


def accumulator_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy adds and multiplies float16 in float32, and rounds once at the end."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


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
    partial = accumulator_for(reduced.dtype) if mode in (SUM, PROD) else reduced.dtype
    kernel, dtypes = Reduce(method, axes, options), [partial]
    if partial != reduced.dtype:
        kernel = Reduce(method, axes, {"dtype": partial}, cast_to=reduced.dtype)
    if not all(array.shape):
        identity = reduced.flat[0] if all(shape) else None
        devices = array.layout.devices
        return elementwise.constant(script, identity, shape, reduced.dtype, mode, devices)
    terms: dict[Cell, list[Piece]] = defaultdict(list)
    combines_alike = array.mode is mode and partial == reduced.dtype == array.dtype
    for (device, region), piece in _terms(script, array, combines_alike):
        terms[Cell(device, project(region))].append(piece)
    result = script.create(Layout(shape, terms), partial, mode)
    for number, ((device, _), (first, *others)) in enumerate(terms.items()):
        chunk = result.piece(number)
        script.compute(device, [chunk], kernel, [first], dtypes)
        for other in others:
            term = script.temporary(chunk.chunk_shape)
            script.compute(device, [term], kernel, [other], dtypes)
            script.apply(device, Ufunc(mode.combine), [chunk, term], [chunk])
    return elementwise.cast(script, result, reduced.dtype)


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


def divided_sum(
    script: Script,
    array: ChunkedArray,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: Any,
    count: Any,
    stored_as: Any = None,
    final: Any = None,
) -> ChunkedArray:
    """Sums in `dtype`, casts the total to `stored_as`, and divides it, giving `final`. Each
    defaults to the one before. The parts are combined first, or each would be rounded."""
    total = reduce(script, array, "sum", axes, keepdims, dtype)
    if stored_as is not None:
        total = elementwise.cast(script, total, stored_as)
    # The count is a NumPy scalar, since it may not fit the total's dtype.
    operands = [total, np.array(count)[()]]
    return elementwise.compute(
        script, _DIVIDE, operands, [total.dtype if final is None else final]
    )[0]
