"""Brings a device the parts of an operand that it needs, moving as little as it can."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from ...channels.regions import (
    Catalog,
    Region,
    Shape,
    as_index,
    cover,
    relative,
    shape_of,
    size_of,
    take_from,
)
from ..modes import REPLICA, Mode
from .chunked import ChunkedArray, Piece
from .device import Device
from .layout import Cell, Layout
from .script import BORROWED, OWNED, WAITS, Script
from .tracer import Tracer

#: Pieces, and the region that each stands for.
Parts: TypeAlias = list[tuple[Piece, Region]]


class Source:
    """An operand within one operation. Parts that come from elsewhere need an `exchange`."""

    def __init__(self, script: Script, shape: Shape) -> None:
        self.shape = shape
        self._script = script
        self._arrived: dict[Device, tuple[Parts, Catalog]] = {}
        #: The numbers of the arrivals that have been given out once only.
        self.unshared: set[int] = set()

    def parts(self, device: Device, region: Region) -> Parts:
        """They cover the region, and do not overlap."""
        parts, missing = self._own(device, region)
        if not missing:
            return parts
        arrived, catalog = self._arrived.setdefault(device, ([], Catalog()))
        taken, missing = take_from(catalog, missing)
        for number, part in taken:
            piece, held = arrived[number]
            parts.append((piece.part(part, held), part))
            self.unshared.discard(piece.number)
        brought = self._bring(device, region, missing) if missing else []
        arrived += brought
        catalog.regions += [part for _, part in brought]
        return parts + brought

    def _own(self, device: Device, region: Region) -> tuple[Parts, list[Region]]:
        return [], [region]

    def _bring(self, device: Device, region: Region, missing: list[Region]) -> Parts:
        raise NotImplementedError


class FromDriver(Source):
    def __init__(self, script: Script, value: Any) -> None:
        super().__init__(script, value.shape)
        self._value = value

    def _bring(self, device: Device, region: Region, missing: list[Region]) -> Parts:
        parts = []
        for part in missing:
            index = (*as_index(part), ...)
            is_tracer = isinstance(self._value, Tracer)
            value = partial(self._value.part, index) if is_tracer else self._value[index]
            piece = self._script.put(device, value, shape_of(part))
            if is_tracer or not self._script.is_traced:  # a constant serves every run
                self.unshared.add(piece.number)
            parts.append((piece, part))
        return parts


class FromDevices(Source):
    def __init__(self, script: Script, layout: Layout, pieces: Callable[[int], Piece]) -> None:
        """`pieces` gives each cell's, by its number. They hold values."""
        super().__init__(script, layout.shape)
        self._layout = layout
        self._piece = pieces

    def _offers(self, device: Device, region: Region, is_local: bool) -> list[tuple[int, Region]]:
        cells = self._layout.cells
        offers = [
            o
            for o in self._layout.overlapping(region)
            if (cells[o[0]].device is device) == is_local
        ]
        if offers[1:]:
            offers.sort(
                key=lambda o: (cells[o[0]].device.machine != device.machine, -size_of(o[1]))
            )
        return offers

    def _part(self, number: int, part: Region) -> Piece:
        return self._piece(number).part(part, self._layout.cells[number].region)

    def _own(self, device: Device, region: Region) -> tuple[Parts, list[Region]]:
        taken, missing = cover([region], self._offers(device, region, is_local=True))
        return [(self._part(number, part), part) for number, part in taken], missing

    def _bring(self, device: Device, region: Region, missing: list[Region]) -> Parts:
        parts = []
        for number, part in cover(missing, self._offers(device, region, is_local=False))[0]:
            holder = self._layout.cells[number].device
            piece = self._script.fetch(holder, self._part(number, part), shape_of(part), device)
            self.unshared.add(piece.number)
            parts.append((piece, part))
        return parts


def source_of(script: Script, operand: Any, wanted: Sequence[Cell]) -> Source:
    """May `exchange`, so make all of an operation's sources before asking any for parts."""
    if not isinstance(operand, ChunkedArray):
        return FromDriver(script, operand)
    if operand.holds_values:
        return FromDevices(script, operand.layout, operand.piece)
    # Each element is combined once, on one of the devices that want it.
    places = Layout(operand.shape, wanted)
    cells = [
        Cell(cell.device, share)
        for cell, shares in zip(places.cells, places.shares, strict=True)
        for share in shares
    ]
    pieces = [script.temporary(shape_of(cell.region)) for cell in cells]
    gathered = [_contributions(script, operand, cell) for cell in cells]
    script.exchange()
    for cell, piece, (parts, arrivals) in zip(cells, pieces, gathered, strict=True):
        assemble(script, cell, piece, operand.dtype, parts, arrivals, operand.mode, combines=True)
    return FromDevices(script, Layout(operand.shape, cells), pieces.__getitem__)


def _contributions(script: Script, operand: ChunkedArray, cell: Cell) -> tuple[Parts, set[int]]:
    parts, arrivals = [], set()
    for number, common in operand.layout.overlapping(cell.region):
        holder, held = operand.layout.cells[number]
        piece = operand.piece(number).part(common, held)
        if holder is not cell.device:
            piece = script.fetch(holder, piece, shape_of(common), cell.device)
            arrivals.add(piece.number)
        parts.append((piece, common))
    return parts, arrivals


def assemble(
    script: Script,
    cell: Cell,
    chunk: Piece,
    dtype: Any,
    parts: Parts,
    unshared: set[int],
    mode: Mode = REPLICA,
    combines: bool = False,
) -> None:
    """Makes a chunk of these parts, with the mode's identity where there are none."""
    described = []
    for piece, part in parts:
        index = None if part == cell.region else as_index(relative(part, cell.region))
        if piece.storage is not None:
            claim = BORROWED
        else:  # nothing ever writes to a temporary that has been shared
            claim = OWNED if piece.number in unshared and piece.window is None else WAITS
        described.append((index, script.view(piece), claim))
    kind = (chunk.chunk_shape, dtype, mode, combines)
    script.emit(cell.device, "assemble", script.name(chunk), kind, described)


def as_one(script: Script, cell: Cell, dtype: Any, parts: Parts) -> Piece:
    if len(parts) == 1:
        return parts[0][0]
    piece = script.temporary(shape_of(cell.region))
    assemble(script, cell, piece, dtype, parts, set())
    return piece
