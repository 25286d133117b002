"""Arithmetic on strided payloads. A region has one ascending, non-empty range for each axis."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[range, ...]
Index: TypeAlias = tuple[slice, ...]

_Holder = TypeVar("_Holder")
_NOTHING = range(0)
ONLY = range(1)
#: Fewer regions than this are quicker to try one by one.
_WORTH_A_TABLE = 16


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def size_of(region: Region) -> int:
    return math.prod(map(len, region))


def sort_key(region: Region) -> list[tuple[int, int, int]]:
    # Equal ranges can differ in their stop and step.
    return [(axis.start, axis[-1], len(axis)) for axis in region]


def meet(first: range, second: range) -> range:
    """The numbers in both, by the Chinese remainder theorem."""
    low, high = max(first.start, second.start), min(first.stop, second.stop)
    if first.step == second.step == 1:
        return range(low, high)
    common = math.gcd(first.step, second.step)
    apart, unreachable = divmod(second.start - first.start, common)
    if unreachable:
        return _NOTHING
    period = second.step // common
    in_both = first.start + first.step * (apart * pow(first.step // common, -1, period) % period)
    step = first.step * period
    return range(low + (in_both - low) % step, high, step)


def intersect(first: Region, second: Region) -> Region | None:
    if first == second:
        return first
    common = tuple(map(meet, first, second))
    return common if all(common) else None


def positions(inner: range, outer: range) -> range:
    """Where in `outer` each number of `inner` is. Either may descend."""
    start = (inner.start - outer.start) // outer.step
    step = inner.step // outer.step if len(inner) > 1 else 1
    return range(start, start + step * (len(inner) - 1) + (1 if step > 0 else -1), step)


def relative(inner: Region, outer: Region) -> Region:
    return tuple(map(positions, inner, outer))


def as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop if numbers.stop >= 0 else None, numbers.step)


def as_index(region: Region) -> Index:
    return tuple(map(as_slice, region))


def _others(numbers: range, part: range) -> Iterator[range]:
    """The rest of `numbers`, in few pieces."""
    taken = positions(part, numbers)
    yield numbers[: taken.start]
    if taken.step <= len(taken):
        for offset in range(1, taken.step):
            yield numbers[taken.start + offset : taken[-1] : taken.step]
    else:
        for position in taken[:-1]:
            yield numbers[position + 1 : position + taken.step]
    yield numbers[taken[-1] + 1 :]


def without(region: Region, part: Region) -> list[Region]:
    """Disjoint regions that hold the rest. `part` lies inside `region`."""
    return [
        (*part[:axis], rest, *region[axis + 1 :])
        for axis in range(len(region))
        if len(part[axis]) < len(region[axis])
        for rest in _others(region[axis], part[axis])
        if rest
    ]


class Catalog:
    """Regions, numbered in the order added, which can be searched without trying each."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        self.regions = list(regions)
        #: By axis, for the first so many regions: the first number, the last, and the step.
        self._table: Any = None

    def overlapping(self, region: Region) -> Iterator[tuple[int, Region]]:
        """The number of each that has some of `region`, in order, and what it has."""
        regions = self.regions
        is_short = len(regions) < _WORTH_A_TABLE or not region
        for number in range(len(regions)) if is_short else self._candidates(region):
            if (common := intersect(regions[number], region)) is not None:
                yield number, common

    def _candidates(self, region: Region) -> Iterable[int]:
        table = self._table
        listed = 0 if table is None else table.shape[-1]
        if len(self.regions) - listed >= _WORTH_A_TABLE:
            rows = [list(map(_outline, one)) for one in self.regions[listed:]]
            added = np.array(rows, np.int64).transpose(1, 2, 0)
            table = added.copy() if table is None else np.concatenate([table, added], axis=-1)
            self._table, listed = table, len(self.regions)
        may_overlap = np.ones(listed, bool)
        for (firsts, lasts, _), axis in zip(table, region, strict=True):
            may_overlap &= (firsts <= axis[-1]) & (lasts >= axis.start)
        numbers = np.flatnonzero(may_overlap)
        for (firsts, _, steps), axis in zip(table, region, strict=True):
            if len(numbers) >= _WORTH_A_TABLE:  # strided regions interleave
                numbers = numbers[_in_phase(firsts[numbers], steps[numbers], axis)]
        return chain(numbers.tolist(), range(listed, len(self.regions)))


def _outline(numbers: range) -> tuple[int, int, int]:
    return numbers.start, numbers[-1], numbers.step if len(numbers) > 1 else 1


def _in_phase(firsts: Any, steps: Any, numbers: range) -> Any:
    """Which of these progressions, if they had no ends, could have one of `numbers`."""
    if len(numbers) <= _WORTH_A_TABLE:
        return ((np.array(numbers)[:, None] - firsts) % steps == 0).any(axis=0)
    return (numbers.start - firsts) % np.gcd(steps, numbers.step) == 0


def take_from(
    offers: Catalog, wanted: Iterable[Region]
) -> tuple[list[tuple[int, Region]], list[Region]]:
    """Takes each wanted element from the first offer that has it. Also returns what none has."""
    taken, missing, pending = [], [], list(wanted)
    for region in pending:  # which grows meanwhile
        found = next(offers.overlapping(region), None)
        if found is None:
            missing.append(region)
        else:
            taken.append(found)
            pending += without(region, found[1])
    return taken, missing


def cover(
    wanted: Iterable[Region], offers: Sequence[tuple[_Holder, Region]]
) -> tuple[list[tuple[_Holder, Region]], list[Region]]:
    """As `take_from`, for offers that come with their holders."""
    taken, missing = take_from(Catalog([offered for _, offered in offers]), wanted)
    return [(offers[number][0], part) for number, part in taken], missing


def subtract(regions: Iterable[Region], others: Iterable[Region]) -> list[Region]:
    return take_from(Catalog(others), regions)[1]


def divide(numbers: range, parts: int) -> list[range]:
    """As `numpy.array_split`, so the last may be empty."""
    length, longer = divmod(len(numbers), parts)
    bounds = [part * length + min(part, longer) for part in range(parts + 1)]
    return [numbers[bounds[part] : bounds[part + 1]] for part in range(parts)]


def share_out(region: Region, parts: int) -> list[Region]:
    """At most `parts` similar regions, cut across the first axis that is long enough."""
    lengths = shape_of(region)
    if parts == 1 or not lengths:
        return [region]
    enough = min(parts, max(lengths))
    axis = next(axis for axis, length in enumerate(lengths) if length >= enough)
    return [(*region[:axis], cut, *region[axis + 1 :]) for cut in divide(region[axis], enough)]


def narrow(region: Region, shape: Shape) -> Region:
    """The part of an operand of this shape that broadcasts to `region`."""
    trailing = region[len(region) - len(shape) :]
    return tuple(ONLY if length == 1 else axis for axis, length in zip(trailing, shape))  # noqa: B905


def widen(part: Region, shape: Shape, region: Region) -> Region:
    """All of `region` that this part of an operand broadcasts to."""
    extra = len(region) - len(shape)
    kept = (region[extra + axis] if shape[axis] == 1 else part[axis] for axis in range(len(shape)))
    return (*region[:extra], *kept)


def describe(region: Sequence[range]) -> str:
    def text(axis: range) -> str:
        return f"{axis.start}:{axis[-1] + 1}" + (
            f":{axis.step}" if axis[1:] and axis.step > 1 else ""
        )

    return f"[{', '.join(map(text, region)) or '()'}]"
