"""Views, as arithmetic: what basic indexing and transposing make of an array's axes."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...channels.regions import ONLY, Region, Shape, as_slice, meet, positions

NEW = -1
EMPTY = -2


class Window(NamedTuple):
    #: For each axis of the base, in the order seen, so they may descend.
    ranges: tuple[range, ...]
    #: For each axis of the view, the base's. Negative for a new one: NEW, or EMPTY if sliced away.
    axes: tuple[int, ...]
    #: "real" or "imag", if it shows only that part of complex elements.
    component: str | None = None
    is_read_only: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(
            len(self.ranges[axis]) if axis >= 0 else int(axis == NEW) for axis in self.axes
        )

    def select(self, key: Any) -> "Window":
        ranges, axes, seen = list(self.ranges), [], iter(enumerate(self.axes))
        for item in expand_key(key, len(self.axes)):
            if item is None:
                axes.append(NEW)
                continue
            position, axis = next(seen)
            numbers = ranges[axis] if axis >= 0 else range(axis == NEW)
            if isinstance(item, slice):
                numbers = numbers[item]
                axes.append(axis if axis >= 0 else NEW if numbers else EMPTY)
            else:
                numbers = pick(numbers, item, position)
            if axis >= 0:
                ranges[axis] = numbers
        return Window(tuple(ranges), tuple(axes), self.component, self.is_read_only)

    def transpose(self, order: Sequence[int]) -> "Window":
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def part(self, region: Region) -> "Window":
        ranges = list(self.ranges)
        for axis, numbers in zip(self.axes, region, strict=True):
            if axis >= 0:
                ranges[axis] = ranges[axis][as_slice(numbers)]
        return Window(tuple(ranges), self.axes, self.component)

    def onto(self, chunk: Region) -> "tuple[Region, Window] | None":
        """Where a chunk of the base lies in the view, and the window on the chunk that shows it."""
        if EMPTY in self.axes:
            return None
        shown = []
        for seen, held in zip(self.ranges, chunk, strict=True):
            common = meet(seen, held) if seen.step > 0 else meet(seen[::-1], held)[::-1]
            if not common:
                return None
            shown.append(common)
        region = (positions(shown[a], self.ranges[a]) if a >= 0 else ONLY for a in self.axes)
        return tuple(region), Window(tuple(map(positions, shown, chunk)), self.axes, self.component)

    def as_steps(self, base: Shape) -> tuple[tuple[Any, ...] | None, tuple[int, ...] | None]:
        """An index and then a transposition that make the view. None stands for no change."""
        if self == open_window(base):
            return None, None
        kept = sorted(axis for axis in self.axes if axis >= 0)
        index = [as_slice(r) if axis in kept else r[0] for axis, r in enumerate(self.ranges)]
        new = iter(range(len(kept), len(self.axes)))
        order = [kept.index(axis) if axis >= 0 else next(new) for axis in self.axes]
        added = [None] * (len(self.axes) - len(kept))
        return (*index, *added, ...), None if order == sorted(order) else tuple(order)


def open_window(shape: Shape) -> Window:
    return Window(tuple(map(range, shape)), tuple(range(len(shape))))


def pick(numbers: range, index: int, axis: int) -> range:
    if not -len(numbers) <= index < len(numbers):
        raise IndexError(f"index {index} is outside axis {axis}, which has length {len(numbers)}")
    return range(numbers[index], numbers[index] + 1)


def expand_key(key: Any, ndim: int) -> list[int | slice | None]:
    """An integer or a slice for each axis, and None for each new one."""
    items = [_basic(item) for item in (key if isinstance(key, tuple) else (key,))]
    gaps = [position for position, item in enumerate(items) if item is ...]
    given = len(items) - len(gaps) - items.count(None)
    if len(gaps) > 1:
        raise IndexError("an index can have only one ellipsis")
    if given > ndim:
        raise IndexError(f"{given} indices were given for an array of {ndim} dimensions")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * (ndim - given), *items[gap + 1 :]]


def is_element(key: Any, ndim: int) -> bool:
    """Whether a valid key has an integer for each axis and nothing else, and so gives a scalar."""
    items = key if isinstance(key, tuple) else (key,)
    return len(items) == ndim and all(isinstance(_basic(item), int) for item in items)


def is_advanced(key: Any) -> bool:
    """Whether it has an array, for which NumPy makes a copy, even if that has no dimensions."""
    return any(isinstance(item, np.ndarray) for item in (key if isinstance(key, tuple) else (key,)))


def _basic(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer, np.ndarray)) and not isinstance(item, bool):
        try:
            return operator.index(item)
        except TypeError:
            pass
    raise IndexError(
        "a distributed array takes integers, slices, ... and None as indices, not "
        f"{type(item).__name__}; for a mask, use numpy.where"
    )
