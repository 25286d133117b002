"""Puts an array's values into a layout and a mode, and takes them out to the driver."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import eager
from .devices import Device
from .index_maps import listing_order
from .kernels import Call
from .layout import Cell, Layout
from .modes import REPLICA, Mode
from .regions import Region, as_index, cover, shape_of
from .script import Script
from .sources import Parts, assemble, source_of
from .spread import Spread
from .store import Placeholder


def place(
    values: Any, layout: Layout, mode: Mode = REPLICA, owned: list[list[Region]] | None = None
) -> Spread:
    """A new array. With `owned`, each chunk has the identity outside those regions of it."""
    owned = owned or [[cell.region] for cell in layout.cells]
    wanted = [
        [Cell(c.device, region) for region in own]
        for c, own in zip(layout.cells, owned, strict=True)
    ]
    with eager.planning() as script:
        result = script.create(layout, values.dtype, mode)
        source = source_of(script, values, [cell for cells in wanted for cell in cells])
        gathered = [[part for cell in cells for part in source.parts(*cell)] for cells in wanted]
        script.exchange()
        for number, (cell, parts) in enumerate(zip(layout.cells, gathered, strict=True)):
            assemble(script, cell, result.piece(number), values.dtype, parts, source.unshared, mode)
    return result


def change_mode(array: Spread, mode: Mode) -> Spread:
    return place(array, array.layout, mode, None if mode is REPLICA else array.layout.lasts)


def copy(array: Spread) -> Spread:
    with eager.planning() as script:
        result = script.create(array.layout, array.dtype, array.mode)
        for number, (device, _) in enumerate(array.layout.cells):
            script.emit(
                device, "copy", script.name(result.piece(number)), script.view(array.piece(number))
            )
    return result


def reshard(array: Spread, layout: Layout) -> Spread:
    if layout == array.layout:
        return copy(array)
    if array.mode is REPLICA:
        return place(array, layout)
    with eager.planning() as script:
        result = script.create(layout, array.dtype, array.mode)
        gathered, arrivals = _hand_over(script, array, layout)
        script.exchange()
        for number, (cell, parts) in enumerate(zip(layout.cells, gathered, strict=True)):
            chunk, combines = result.piece(number), not array.holds_values
            assemble(script, cell, chunk, array.dtype, parts, arrivals, array.mode, combines)
    return result


def _hand_over(script: Script, array: Spread, layout: Layout) -> tuple[list[Parts], set[int]]:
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


def get(array: Spread) -> Any:
    layout, script = array.layout, Script()
    wanted = layout.firsts if array.holds_values else [[cell.region] for cell in layout.cells]
    asked = []
    for number, ((device, held), regions) in enumerate(zip(layout.cells, wanted, strict=True)):
        for region in regions:
            script.emit(device, "reply", script.view(array.piece(number).part(region, held)))
            asked.append((device, (*as_index(region), ...)))
    replies = {device: values[::-1] for device, values in eager.run(script).items()}
    if len(asked) == 1:
        return replies[asked[0][0]].pop()
    mode = REPLICA if array.holds_values else array.mode
    whole = Placeholder(np, array.shape, array.dtype, mode, combines=mode is not REPLICA)
    for device, index in asked:
        whole.apply(index, replies[device].pop())
    return whole.settle()


def all_chunks(array: Spread) -> dict[Any, list[Any]]:
    script = Script()
    for number in listing_order(array.layout):
        script.emit(array.layout.cells[number].device, "reply", script.view(array.piece(number)))
    return _by_key(array.layout.devices, eager.run(script))


def call_on_chunks(array: Spread, call: Call) -> dict[Any, list[Any]]:
    if not array.holds_values:
        array = change_mode(array, REPLICA)
    script = Script()
    for number in listing_order(array.layout):
        device, region = array.layout.cells[number]
        script.emit(device, "show", script.view(array.piece(number)), call, as_index(region))
    return _by_key(array.layout.devices, eager.run(script))


def _by_key(devices: Sequence[Device], replies: dict[Device, list[Any]]) -> dict[Any, list[Any]]:
    return {device.key: replies.get(device, []) for device in devices}
