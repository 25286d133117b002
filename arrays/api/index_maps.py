"""Index maps as users write them, and helpers that make them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from ...channels.regions import (
    Index,
    Region,
    Shape,
    as_index,
    describe,
    divide,
    size_of,
    sort_key,
    subtract,
    whole,
)
from ..plan.device import name_of
from ..plan.layout import Cell, Layout
from ..plan.windows import expand_key, pick
from ..run.devices import devices_for

IndexMap: TypeAlias = dict[Any, list[Index]]


def check_shape(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of them, not {shape!r}") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"a shape cannot have a negative length, and this is {lengths}")
    return lengths


def check_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    try:
        given = tuple(map(operator.index, axes if np.iterable(axes) else (axes,)))
    except TypeError:
        raise TypeError(f"an axis is an integer, and several are a tuple, not {axes!r}") from None
    for axis in given:
        if not -ndim <= axis < ndim:
            raise AxisError(axis, ndim)
    found = tuple(axis % ndim for axis in given)
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {given} name one axis twice")
    return found


def layout_of(index_map: Any, shape: Shape) -> Layout:
    """The whole map is checked before any worker is started."""
    regions = _regions_by_key(index_map, shape)
    gaps = subtract(
        [whole(shape)] if all(shape) else [], (r for rs in regions.values() for r in rs)
    )
    if gaps:
        others = f" and {len(gaps) - 1} other region(s)" if gaps[1:] else ""
        raise ValueError(
            f"index_map leaves a gap: no device holds {describe(min(gaps, key=sort_key))}{others}, "
            f"{sum(map(size_of, gaps))} of the elements of shape {shape}"
        )
    keys = [key for key in regions if regions[key]] or list(regions)[:1]
    devices = devices_for(keys)
    cells = [
        Cell(device, region)
        for key, device in zip(keys, devices, strict=True)
        for region in regions[key]
    ]
    return Layout(shape, cells, devices)


def index_map_of(layout: Layout) -> IndexMap:
    regions: dict[Any, list[Region]] = {device.key: [] for device in layout.devices}
    for device, region in layout.cells:
        regions[device.key].append(region)
    return {key: list(map(as_index, sorted(own, key=sort_key))) for key, own in regions.items()}


def _regions_by_key(index_map: Any, shape: Shape) -> dict[Any, list[Region]]:
    if not isinstance(index_map, Mapping):
        raise TypeError(
            f"index_map must map devices to indices; it is a {type(index_map).__name__}"
        )
    if not index_map:
        raise ValueError("index_map names no device")
    by_key = {}
    for key, indices in index_map.items():
        regions = []
        for index in indices if isinstance(indices, list) else [indices]:
            try:
                regions.append(_region_of(index, shape))
            except (IndexError, TypeError, ValueError) as error:
                raise type(error)(f"index_map gives {name_of(key)} {index!r}: {error}") from None
        by_key[key] = sorted(filter(all, regions), key=sort_key)
    return by_key


def _region_of(index: Any, shape: Shape) -> Region:
    region: list[range] = []
    items = expand_key(index, len(shape))
    if None in items:
        raise IndexError("None cannot be part of a chunk's index")
    for axis, (item, length) in enumerate(zip(items, shape, strict=True)):
        assert item is not None
        numbers = (
            range(length)[item] if isinstance(item, slice) else pick(range(length), item, axis)
        )
        if numbers.step < 0:
            raise ValueError(f"its step on axis {axis} is negative")
        if all(shape) and not numbers:
            raise ValueError(f"it selects nothing on axis {axis}, which has length {length}")
        region.append(numbers)
    return tuple(region)


def make_2d_index_map(
    i_partitions: Sequence[int], j_partitions: Sequence[int], devices: Sequence[Sequence[Any]]
) -> IndexMap:
    """Blocks between the given boundaries, which start at 0. `devices[i][j]` holds block (i, j):
    it is a set of devices, or one."""
    rows, columns = _spans(i_partitions, "i_partitions"), _spans(j_partitions, "j_partitions")
    if [len(row) for row in devices] != [len(columns)] * len(rows):
        raise ValueError(
            f"the boundaries make {len(rows)} rows of {len(columns)} blocks, but the rows of "
            f"devices have the lengths {[len(row) for row in devices]}"
        )
    index_map: IndexMap = {}
    for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
        holders = devices[i][j]
        for key in holders if isinstance(holders, (set, frozenset, list, tuple)) else [holders]:
            index_map.setdefault(key, []).append((row, column))
    return index_map


def _spans(boundaries: Sequence[int], name: str) -> list[slice]:
    bounds = list(map(operator.index, boundaries))
    if len(bounds) < 2 or bounds[0] or any(low >= high for low, high in pairwise(bounds)):
        raise ValueError(f"{name} must start at 0 and rise to the axis's length, not {bounds}")
    return [slice(low, high) for low, high in pairwise(bounds)]


def split(shape: Any, devices: Iterable[Any], axis: Any = 0, *, grid: Any = None) -> IndexMap:
    """Even blocks along one axis, or with `grid=(2, 3)` along the first ones, in row-major order.

    A device may be listed more than once. One for which nothing is left is left out."""
    lengths, keys = check_shape(shape), list(devices)
    if not keys:
        raise ValueError("split() was given no device")
    if grid is None:
        cut = check_axes(operator.index(axis), len(lengths))
        counts = tuple(len(keys) if other in cut else 1 for other in range(len(lengths)))
    else:
        counts = check_shape(grid)
        if axis != 0:
            raise ValueError("split() takes axis or grid, not both")
        if prod(counts) != len(keys) or len(counts) > len(lengths):
            raise ValueError(
                f"the grid {counts} does not fit {len(keys)} devices and shape {lengths}"
            )
        counts += (1,) * (len(lengths) - len(counts))
    index_map: IndexMap = {}
    for key, block in zip(keys, product(*map(divide, whole(lengths), counts)), strict=True):
        if all(block):
            index_map.setdefault(key, []).append(as_index(block))
    return index_map or {keys[0]: []}


def replicate(devices: Iterable[Any]) -> IndexMap:
    """The whole array on every device."""
    return {key: [()] for key in devices}


def with_halo(index_map: Mapping[Any, Any], shape: Any, width: Any = 1) -> IndexMap:
    """Each chunk grown by `width` elements on every side, or by a width for each axis."""
    lengths = check_shape(shape)
    try:
        widths = check_shape(width if isinstance(width, Iterable) else [width] * len(lengths))
    except (TypeError, ValueError):
        widths = None
    if widths is None or len(widths) != len(lengths):
        raise ValueError(
            f"width must be a count, or one for each of {len(lengths)} axes: {width!r}"
        )
    return {
        key: [as_index(tuple(map(_grown, region, widths, lengths))) for region in regions]
        for key, regions in _regions_by_key(index_map, lengths).items()
    }


def _grown(numbers: range, width: int, length: int) -> range:
    if not width:
        return numbers
    if numbers.step > 1 and len(numbers) > 1:
        raise ValueError(f"a chunk that is strided, as {describe([numbers])} is, can have no halo")
    return range(max(numbers.start - width, 0), min(numbers[-1] + 1 + width, length))
