"""The matrix product of any two layouts.

The work is a box with the axes (*batch, i, j, k). It is cut into tasks, each of which multiplies
one block of each operand on one device. First come those that a device can do with what it has.
For the rest one operand stays where it is, whichever leaves fewer bytes to move.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...channels.regions import (
    Catalog,
    Region,
    Shape,
    narrow,
    shape_of,
    size_of,
    subtract,
    take_from,
    whole,
    widen,
)
from ..kernels import Matmul, Ufunc
from ..modes import SUM
from .chunked import ChunkedArray
from .device import Device
from .elementwise import cast, constant
from .layout import Cell, Layout
from .reductions import accumulator_for
from .script import Script
from .sources import as_one, source_of

_ADD = Ufunc(np.add)


class _Side(NamedTuple):
    """An operand of at least two dimensions."""

    operand: Any
    is_left: bool

    @property
    def cells(self) -> Sequence[Cell]:
        return self.operand.layout.cells if isinstance(self.operand, ChunkedArray) else ()

    def block(self, task: Region) -> Region:
        *batch, i, j, k = task
        return (
            *narrow(tuple(batch), self.operand.shape[:-2]),
            *((i, k) if self.is_left else (k, j)),
        )

    def reach(self, work: Region) -> Layout:
        """The work in which each of its chunks has a part."""
        cells = []
        for device, held in self.cells:
            batch = widen(held[:-2], self.operand.shape[:-2], work[:-3])
            own = (held[-2], work[-2], held[-1]) if self.is_left else (work[-3], held[-1], held[-2])
            cells.append(Cell(device, (*batch, *own)))
        return Layout(shape_of(work), cells)

    def bytes_to_fetch(self, tasks: Sequence[Cell]) -> int:
        held: dict[Device, Catalog] = defaultdict(Catalog)
        for device, region in self.cells:
            held[device].regions.append(region)
        count = 0
        for device, task in tasks:
            missing = take_from(held[device], [self.block(task)])[1]
            held[device].regions += missing
            count += sum(map(size_of, missing))
        return int(count * self.operand.dtype.itemsize)


def matmul(script: Script, left: Any, right: Any, dtype: np.dtype[Any]) -> ChunkedArray:
    shapes = left.shape, right.shape
    if not all(shapes):
        raise ValueError(f"matmul needs operands of at least one dimension, not {shapes}")
    key = (
        ...,
        0 if len(left.shape) == 1 else slice(None),
        0 if len(right.shape) == 1 else slice(None),
    )
    left = _select(left, (None, ...)) if len(left.shape) == 1 else left
    right = _select(right, (..., None)) if len(right.shape) == 1 else right
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        batch = None
    if batch is None or left.shape[-1] != right.shape[-2]:
        raise ValueError(f"matmul cannot multiply the shapes {shapes[0]} and {shapes[1]}")
    shape = (*batch, left.shape[-2], right.shape[-1])
    sides, work = (_Side(left, True), _Side(right, False)), whole((*shape, left.shape[-1]))
    if not all(work):
        beside = left if isinstance(left, ChunkedArray) else right
        return constant(script, 0, shape, dtype, SUM, beside.layout.devices[:1]).select(key)
    product = _multiply(script, sides, _tasks(sides, work), shape, dtype)
    return cast(script, product, dtype).select(key)


def _select(operand: Any, key: Any) -> Any:
    return operand.select(key) if isinstance(operand, ChunkedArray) else operand[key]


def _tasks(sides: Sequence[_Side], work: Region) -> list[Cell]:
    left, right = reaches = [side.reach(work) for side in sides]
    local = [
        Cell(device, common)
        for device, region in left.cells
        for number, common in right.overlapping(region)
        if right.cells[number].device is device
    ]
    done = Layout(left.shape, _shared_out(Layout(left.shape, local)))
    if sum(size_of(cell.region) for cell in done.cells) == size_of(work):
        return list(done.cells)
    choices = [
        [
            Cell(device, rest)
            for device, region in _shared_out(reach)
            for rest in subtract([region], (common for _, common in done.overlapping(region)))
        ]
        for reach in reaches
        if reach.cells
    ]
    rest = min(choices, key=lambda tasks: sum(side.bytes_to_fetch(tasks) for side in sides))
    return [*done.cells, *rest]


def _shared_out(layout: Layout) -> Iterator[Cell]:
    for cell, shares in zip(layout.cells, layout.shares, strict=True):
        yield from (Cell(cell.device, share) for share in shares)


def _multiply(
    script: Script, sides: Sequence[_Side], tasks: Sequence[Cell], shape: Shape, dtype: Any
) -> ChunkedArray:
    blocks = [[Cell(device, side.block(task)) for device, task in tasks] for side in sides]
    targets = [Cell(device, task[:-1]) for device, task in tasks]
    numbers = {target: number for number, target in enumerate(dict.fromkeys(targets))}
    kernel, result = (
        Matmul(dtype),
        script.create(Layout(shape, numbers), accumulator_for(dtype), SUM),
    )
    sources = [source_of(script, s.operand, own) for s, own in zip(sides, blocks, strict=True)]
    parts = [
        [source.parts(*cell) for cell in own] for source, own in zip(sources, blocks, strict=True)
    ]
    script.exchange()
    begun = set()
    for task, target in enumerate(targets):
        factors = [
            as_one(script, blocks[n][task], side.operand.dtype, parts[n][task])
            for n, side in enumerate(sides)
        ]
        chunk = result.piece(numbers[target])
        term = script.temporary(chunk.chunk_shape) if target in begun else chunk
        script.compute(target.device, [term], kernel, factors, [result.dtype])
        if target in begun:
            script.apply(target.device, _ADD, [chunk, term], [chunk])
        begun.add(target)
    return result
