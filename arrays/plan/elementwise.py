"""Plans any function that works element by element.

An operand is a ChunkedArray, a NumPy array, a Tracer or a scalar.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...channels.regions import (
    Region,
    Shape,
    intersect,
    narrow,
    shape_of,
    size_of,
    subtract,
    whole,
    widen,
)
from ..kernels import ASSIGN, Kernel
from ..modes import Mode
from .chunked import ChunkedArray, Piece
from .device import Device
from .layout import Cell, Layout
from .replicas import copy_from_owners, could_differ
from .script import Script
from .sources import Parts, as_one, source_of
from .tracer import Tracer

#: A chunk is computed in pieces that follow its operands', which saves copying them together,
#: unless there would be more than this.
_MAX_PIECES = 16


def shape_of_operand(operand: Any) -> Shape:
    return tuple(getattr(operand, "shape", ()))


def result_shape(operands: Sequence[Any], out: ChunkedArray | None = None) -> Shape:
    shapes = [shape_of_operand(operand) for operand in operands]
    distinct = set(shapes) - {()}
    try:
        shape = np.broadcast_shapes(*distinct) if len(distinct) != 1 else distinct.pop()
        if out is None or shape == out.shape or np.broadcast_shapes(shape, out.shape) == out.shape:
            return shape if out is None else out.shape
    except ValueError:
        pass
    target = "together" if out is None else f"to {out.shape}"
    raise ValueError(f"the shapes {', '.join(map(str, shapes))} do not broadcast {target}")


def compute(
    script: Script,
    kernel: Kernel,
    operands: Sequence[Any],
    dtypes: Sequence[Any],
    layout: Layout | None = None,
) -> list[ChunkedArray]:
    layout = layout or _result_layout(operands, result_shape(operands))
    results = [script.create(layout, dtype) for dtype in dtypes]
    if could_differ(kernel, operands, dtypes, layout):
        for result in results:
            allocate_chunks(script, result)
        _write_regions(script, kernel, operands, results, layout.shares)
        for result in results:
            copy_from_owners(script, result, layout.shares)
        return results
    gathered = _gather(script, operands, layout, layout.cells)
    for number, (cell, inputs) in enumerate(zip(layout.cells, gathered, strict=True)):
        chunks = [result.piece(number) for result in results]
        pieces = _pieces(script, cell, operands, inputs)
        if len(pieces) == 1:
            script.compute(cell.device, chunks, kernel, pieces[0][1], dtypes)
            continue
        for chunk, dtype in zip(chunks, dtypes, strict=True):
            script.emit(cell.device, "allocate", script.name(chunk), chunk.chunk_shape, dtype)
        for region, arguments in pieces:
            outputs = [chunk.part(region, cell.region) for chunk in chunks]
            script.apply(cell.device, kernel, arguments, outputs)
    return results


def write(
    script: Script,
    kernel: Kernel,
    operands: Sequence[Any],
    out: ChunkedArray,
    is_masked: bool = False,
) -> None:
    """As if every operand were read before anything is written. `out` keeps its layout and mode."""
    result_shape(operands, out)
    layout = out.layout
    if is_masked and not out.holds_values:
        # What the mask leaves must be whole in the copy that stays.
        write(script, ASSIGN, [out], out)
    script.written.add(out.storage)
    if not out.holds_values:
        _write_regions(script, kernel, operands, [out], layout.firsts)
        blank_copies(script, out)
    elif could_differ(kernel, operands, [out.dtype], layout):
        _write_regions(script, kernel, operands, [out], layout.shares)
        copy_from_owners(script, out, layout.shares)
    else:
        _write_regions(script, kernel, operands, [out], None)


def _write_regions(
    script: Script,
    kernel: Kernel,
    operands: Sequence[Any],
    outs: Sequence[ChunkedArray],
    owned: list[list[Region]] | None,
) -> None:
    """Writes these regions of each chunk, or all of it. Several `outs` are new, of one layout."""
    first, layout = outs[0], outs[0].layout
    numbers, cells = (
        (range(len(layout.cells)), layout.cells) if owned is None else layout.cut(owned)
    )
    gathered = _gather(script, operands, layout if owned is None else None, cells)
    work = []
    for cell, inputs in zip(cells, gathered, strict=True):
        for operand, parts in zip(operands, inputs, strict=True):
            if isinstance(operand, ChunkedArray) and not first.is_same_as(operand):
                _snapshot_aliases(script, cell.device, parts, first)
        work.append(_pieces(script, cell, operands, inputs))
    for number, pieces in zip(numbers, work, strict=True):
        device, held = layout.cells[number]
        for region, arguments in pieces:
            outputs = [out.piece(number).part(region, held) for out in outs]
            script.apply(device, kernel, arguments, outputs)


def allocate_chunks(script: Script, array: ChunkedArray) -> None:
    for number, (device, _) in enumerate(array.layout.cells):
        chunk = array.piece(number)
        script.emit(device, "allocate", script.name(chunk), chunk.chunk_shape, array.dtype)


def cast(script: Script, array: ChunkedArray, dtype: Any) -> ChunkedArray:
    """The array itself if it has that dtype."""
    return array if array.dtype == dtype else compute(script, ASSIGN, [array], [dtype])[0]


def constant(
    script: Script, value: Any, shape: Shape, dtype: Any, mode: Mode, devices: Sequence[Device]
) -> ChunkedArray:
    """One chunk on the first device: the result of reducing or multiplying no elements."""
    cells = [Cell(devices[0], whole(shape))] if all(shape) else []
    result = script.create(Layout(shape, cells, devices), dtype, mode)
    if cells:
        script.compute(devices[0], [result.piece(0)], ASSIGN, [value], [dtype])
    return result


def blank_copies(script: Script, array: ChunkedArray) -> None:
    """Leaves the identity in all but the first copy of each element."""
    identity = array.mode.identity(array.dtype)
    for number, (device, held) in enumerate(array.layout.cells):
        for region in subtract([held], array.layout.firsts[number]):
            script.apply(device, ASSIGN, [identity], [array.piece(number).part(region, held)])


def _snapshot_aliases(script: Script, device: Device, parts: Parts, out: ChunkedArray) -> None:
    for position, (piece, region) in enumerate(parts):
        if piece.storage is out.storage:
            parts[position] = script.temporary(shape_of(region)), region
            script.emit(device, "copy", script.name(parts[position][0]), script.view(piece))


def _gather(
    script: Script, operands: Sequence[Any], layout: Layout | None, cells: Sequence[Cell]
) -> list[list[Any]]:
    """For each cell and operand, its parts or the scalar. `layout` has these cells, if any has."""
    sources: dict[int, Any] = {}
    for operand in operands:
        if id(operand) not in sources and _is_array(operand) and not _is_aligned(operand, layout):
            wanted = [Cell(device, narrow(region, operand.shape)) for device, region in cells]
            sources[id(operand)] = source_of(script, operand, wanted)
    gathered = []
    for number, (device, region) in enumerate(cells):
        inputs = []
        for operand in operands:
            if id(operand) in sources:
                inputs.append(sources[id(operand)].parts(device, narrow(region, operand.shape)))
            elif isinstance(operand, ChunkedArray):
                inputs.append([(operand.piece(number), region)])
            elif isinstance(operand, Tracer):
                inputs.append(script.put(device, operand.scalar, ()))
            else:
                inputs.append(operand)
        gathered.append(inputs)
    script.exchange()
    return gathered


def _is_array(operand: Any) -> bool:
    return isinstance(
        operand.sample if isinstance(operand, Tracer) else operand, (ChunkedArray, np.ndarray)
    )


def _is_aligned(operand: Any, layout: Layout | None) -> bool:
    return isinstance(operand, ChunkedArray) and operand.layout == layout and operand.holds_values


def _pieces(
    script: Script, cell: Cell, operands: Sequence[Any], inputs: Sequence[Any]
) -> list[tuple[Region, list[Any]]]:
    """Regions of the cell within which each operand is one piece, and those pieces."""
    pieces: list[tuple[Region, list[tuple[Any, Region | None]]]] = [(cell.region, [])]
    for operand, parts in zip(operands, inputs, strict=True):
        if type(parts) is not list:
            parts = [(parts, None)]
        elif len(parts) > 1 and len(parts) * len(pieces) > _MAX_PIECES:
            needed = Cell(cell.device, narrow(cell.region, operand.shape))
            parts = [(as_one(script, needed, operand.dtype, parts), needed.region)]
        if len(parts) == 1:
            for _, chosen in pieces:
                chosen.append(parts[0])
            continue
        pieces = [
            (common, [*chosen, (piece, part)])
            for region, chosen in pieces
            for piece, part in parts
            if (common := intersect(region, widen(part, operand.shape, cell.region))) is not None
        ]
    if len(pieces) == 1:
        return [(cell.region, [piece for piece, _ in pieces[0][1]])]
    return [
        (
            region,
            [_within(region, one, *choice) for one, choice in zip(operands, chosen, strict=True)],
        )
        for region, chosen in pieces
    ]


def _within(region: Region, operand: Any, piece: Piece, part: Region | None) -> Any:
    return piece if part is None else piece.part(narrow(region, operand.shape), part)


def _result_layout(operands: Sequence[Any], shape: Shape) -> Layout:
    """That of the first distributed operand which is as large as any."""
    distributed = [operand for operand in operands if isinstance(operand, ChunkedArray)]
    first = max(distributed, key=lambda chunked: math.prod(chunked.shape))
    layout = first.layout
    if not all(shape):
        return Layout(shape, (), layout.devices[:1])
    if first.shape != shape:
        cells = [
            Cell(device, widen(held, first.shape, whole(shape))) for device, held in layout.cells
        ]
        return Layout(shape, cells)
    others = [other for other in distributed if other.shape == shape and other.layout != layout]
    if others and first.window is not None and layout.has_overlaps:
        return _local_layout(layout, others) or layout
    return layout


def _local_layout(layout: Layout, others: Sequence[ChunkedArray]) -> Layout | None:
    """The cells, cut down to where their devices have all operands, if those still cover the
    array. Shifted slices of an array with halos do, and so a stencil moves nothing."""
    cells = []
    for device, region in layout.cells:
        for other in others:
            held = other.layout.cells
            local = [has for n, has in other.layout.overlapping(region) if held[n].device is device]
            if not local:
                break
            region = max(local, key=size_of)
        else:
            cells.append(Cell(device, region))
    if subtract([whole(layout.shape)], (cell.region for cell in cells)):
        return None
    return Layout(layout.shape, cells)
