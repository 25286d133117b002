"""Brings an array's values, or what a function makes of its chunks, to the driver."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...channels.regions import as_index
from ..kernels import Call
from ..modes import REPLICA
from ..plan.chunked import ChunkedArray
from ..plan.device import Device
from . import eager
from .store import Placeholder


def get(array: ChunkedArray) -> Any:
    layout, script = array.layout, eager.new_script()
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
    return whole.materialize()


def all_chunks(array: ChunkedArray) -> dict[Any, list[Any]]:
    script = eager.new_script()
    for number in array.layout.listing_order:
        script.emit(array.layout.cells[number].device, "reply", script.view(array.piece(number)))
    return _by_key(array.layout.devices, eager.run(script))


def call_on_chunks(array: ChunkedArray, call: Call) -> dict[Any, list[Any]]:
    """The chunks must hold the array's values."""
    script = eager.new_script()
    for number in array.layout.listing_order:
        device, region = array.layout.cells[number]
        script.emit(device, "show", script.view(array.piece(number)), call, as_index(region))
    return _by_key(array.layout.devices, eager.run(script))


def _by_key(devices: Sequence[Device], replies: dict[Device, list[Any]]) -> dict[Any, list[Any]]:
    return {device.key: replies.get(device, []) for device in devices}
