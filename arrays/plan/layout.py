"""Which device holds which elements."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ...channels.regions import Catalog, Region, Shape, share_out, sort_key, subtract
from .device import Device


class Cell(NamedTuple):
    device: Device
    region: Region


class Layout:
    """Immutable. A cell's position is the number of its chunk."""

    def __init__(self, shape: Shape, cells: Iterable[Cell], spare: Iterable[Device] = ()) -> None:
        """An array with no elements has no cells, so it remembers `spare` for its results."""
        self.shape = shape
        self.cells = tuple(cells)
        self.devices = tuple(dict.fromkeys(cell.device for cell in self.cells) or spare)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self is other or self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.shape, self.cells, self.devices

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def overlapping(self, region: Region) -> Iterator[tuple[int, Region]]:
        """The number of each cell that has some of `region`, in order, and what it has."""
        return self._catalog.overlapping(region)

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog([cell.region for cell in self.cells])

    @property
    def listing_order(self) -> list[int]:
        """The numbers of the cells, in the order that an index map lists each device's."""
        return sorted(range(len(self.cells)), key=lambda n: sort_key(self.cells[n].region))

    @cached_property
    def has_overlaps(self) -> bool:
        return any(
            other != number
            for number, cell in enumerate(self.cells)
            for other, _ in self.overlapping(cell.region)
        )

    def cut(self, regions: list[list[Region]]) -> tuple[list[int], list[Cell]]:
        """For some regions of each cell: the number of each one's cell, and each as a cell."""
        numbers = [number for number, own in enumerate(regions) for _ in own]
        cells = [Cell(self.cells[n].device, one) for n, own in enumerate(regions) for one in own]
        return numbers, cells

    @cached_property
    def firsts(self) -> list[list[Region]]:
        """For each cell, the elements that no earlier one has."""
        return [self._beyond(number, range(number)) for number in range(len(self.cells))]

    @cached_property
    def lasts(self) -> list[list[Region]]:
        count = len(self.cells)
        return [self._beyond(number, range(number + 1, count)) for number in range(count)]

    def _beyond(self, number: int, others: range) -> list[Region]:
        region = self.cells[number].region
        return subtract([region], (has for n, has in self.overlapping(region) if n in others))

    @cached_property
    def shares(self) -> list[list[Region]]:
        """As `firsts`, but devices that hold the same region divide it, to divide the work."""
        by_region: dict[Region, dict[Device, int]] = defaultdict(dict)
        for number, (device, region) in enumerate(self.cells):
            by_region[region].setdefault(device, number)
        shares: list[list[Region]] = [[] for _ in self.cells]
        for holders in by_region.values():
            numbers = list(holders.values())
            for region in self._beyond(numbers[0], range(numbers[0])):
                for number, share in zip(numbers, share_out(region, len(numbers)), strict=False):
                    shares[number].append(share)
        return shares
