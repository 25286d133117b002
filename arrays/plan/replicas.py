"""Keeps the copies of an element equal.

Each device may compute its own copy only if all are sure to get the same result. Otherwise one
device computes the element, and sends it to the others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...channels.regions import Region, subtract
from ..kernels import ASSIGN, Kernel
from .chunked import ChunkedArray
from .layout import Layout
from .script import Script
from .sources import FromDevices


def could_differ(
    kernel: Kernel, operands: Sequence[Any], dtypes: Sequence[Any], layout: Layout
) -> bool:
    """Whether the copies could, if each device ran the kernel for its own."""
    if not layout.has_overlaps:
        return False
    given = [one.dtype if hasattr(one, "dtype") else np.dtype(type(one)) for one in operands]
    if kernel is ASSIGN and given[0] == dtypes[0]:
        return False
    if len({device.is_gpu for device in layout.devices}) > 1:  # CuPy flushes subnormals to zero
        return True
    taken, made = ({dtype.kind for dtype in side} for side in (given, dtypes))
    if taken & set("fc") and made & set("iumM"):  # C leaves a cast that is out of range undefined
        return True
    return not kernel.is_exact(taken | made)


def copy_from_owners(script: Script, array: ChunkedArray, owned: list[list[Region]]) -> None:
    """`owned` has regions of each chunk, in which each element is once. It overwrites the rest."""
    layout = array.layout
    numbers, cells = layout.cut(owned)
    pieces = [
        array.piece(number).part(cell.region, layout.cells[number].region)
        for number, cell in zip(numbers, cells, strict=True)
    ]
    source = FromDevices(script, Layout(array.shape, cells), pieces.__getitem__)
    gathered = [
        [part for rest in subtract([held], own) for part in source.parts(device, rest)]
        for (device, held), own in zip(layout.cells, owned, strict=True)
    ]
    script.exchange()
    for number, parts in enumerate(gathered):
        cell = layout.cells[number]
        for piece, part in parts:
            script.apply(
                cell.device, ASSIGN, [piece], [array.piece(number).part(part, cell.region)]
            )
