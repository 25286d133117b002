"""Plans a new array: from values, from a function, or from an array in another layout or mode."""

from typing import Any

from ...channels.regions import Region, as_index, cover, shape_of
from ..kernels import Call, Kernel
from ..modes import REPLICA, Mode
from .chunked import ChunkedArray
from .elementwise import allocate_chunks, blank_copies
from .layout import Cell, Layout
from .replicas import copy_from_owners
from .script import Script
from .sources import Parts, assemble, source_of


def place(
    script: Script,
    values: Any,
    layout: Layout,
    mode: Mode = REPLICA,
    owned: list[list[Region]] | None = None,
) -> ChunkedArray:
    """A new array. With `owned`, each chunk has the identity outside those regions of it."""
    owned = owned or [[cell.region] for cell in layout.cells]
    wanted = [
        [Cell(c.device, region) for region in own]
        for c, own in zip(layout.cells, owned, strict=True)
    ]
    result = script.create(layout, values.dtype, mode)
    source = source_of(script, values, [cell for cells in wanted for cell in cells])
    gathered = [[part for cell in cells for part in source.parts(*cell)] for cells in wanted]
    script.exchange()
    for number, (cell, parts) in enumerate(zip(layout.cells, gathered, strict=True)):
        assemble(script, cell, result.piece(number), values.dtype, parts, source.unshared, mode)
    return result


def allocate(script: Script, layout: Layout, dtype: Any, mode: Mode) -> ChunkedArray:
    result = script.create(layout, dtype, mode)
    allocate_chunks(script, result)
    return result


def from_function(
    script: Script, kernel: Kernel, layout: Layout, dtype: Any, mode: Mode
) -> ChunkedArray:
    """Computes each element once, since the function may be random."""
    result = allocate(script, layout, dtype, mode)
    owned = layout.shares if mode is REPLICA else layout.firsts
    for number, (device, region) in zip(*layout.cut(owned), strict=True):
        piece = result.piece(number).part(region, layout.cells[number].region)
        script.apply(device, kernel, region, [piece])
    if mode is REPLICA:
        copy_from_owners(script, result, owned)
    else:
        blank_copies(script, result)
    return result


def from_chunks(script: Script, call: Call, layout: Layout, dtype: Any, mode: Mode) -> ChunkedArray:
    result = script.create(layout, dtype, mode)
    for number, (device, region) in enumerate(layout.cells):
        chunk = result.piece(number)
        kind = chunk.chunk_shape, dtype
        script.emit(device, "supply", script.name(chunk), call, as_index(region), kind)
    if mode is REPLICA:
        copy_from_owners(script, result, layout.firsts)
    return result


def change_mode(script: Script, array: ChunkedArray, mode: Mode) -> ChunkedArray:
    return place(script, array, array.layout, mode, None if mode is REPLICA else array.layout.lasts)


def copy(script: Script, array: ChunkedArray) -> ChunkedArray:
    result = script.create(array.layout, array.dtype, array.mode)
    for number, (device, _) in enumerate(array.layout.cells):
        script.emit(
            device, "copy", script.name(result.piece(number)), script.view(array.piece(number))
        )
    return result


def reshard(script: Script, array: ChunkedArray, layout: Layout) -> ChunkedArray:
    if layout == array.layout:
        return copy(script, array)
    if array.mode is REPLICA:
        return place(script, array, layout)
    result = script.create(layout, array.dtype, array.mode)
    gathered, arrivals = _move_copies(script, array, layout)
    script.exchange()
    for number, (cell, parts) in enumerate(zip(layout.cells, gathered, strict=True)):
        chunk, combines = result.piece(number), not array.holds_values
        assemble(script, cell, chunk, array.dtype, parts, arrivals, array.mode, combines)
    return result


def _move_copies(
    script: Script, array: ChunkedArray, layout: Layout
) -> tuple[list[Parts], set[int]]:
    """Each copy of an element goes to one new chunk: on its own device, if one there wants it."""
    gathered: list[Parts] = [[] for _ in layout.cells]
    arrivals = set()
    for number, (holder, held) in enumerate(array.layout.cells):
        takers = sorted(
            layout.overlapping(held), key=lambda t: layout.cells[t[0]].device is not holder
        )
        for taker, part in cover([held], takers)[0]:
            piece, device = array.piece(number).part(part, held), layout.cells[taker].device
            if device is not holder:
                piece = script.fetch(holder, piece, shape_of(part), device)
                arrivals.add(piece.number)
            gathered[taker].append((piece, part))
    return gathered, arrivals
