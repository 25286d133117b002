"""Decides which arrays travel together. Small ones of one dtype share a bucket, and so one call of
the communicator. A large one travels alone, because to copy it would cost more than the call."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from .arrays import SPLITTING, result_shape
from .descriptions import Spec
from .headers import Shape
from .matching import Home
from .packing import SMALL_BYTES

#: The most that a bucket holds. A call that involves a GPU needs more to be worth its while.
_HOST_BYTES, _DEVICE_BYTES = 4 * SMALL_BYTES, 32 * SMALL_BYTES
#: An array travels alone if it would fill this share of a bucket.
_ALONE_SHARE = 1 / 4

_Item = TypeVar("_Item")


class Key(NamedTuple):
    """What the arrays of a bucket have in common."""

    kind: str
    dtype: str
    homes: tuple[Home, ...]

    @property
    def capacity(self) -> int:
        return _HOST_BYTES if all(device == "cpu" for _, device in self.homes) else _DEVICE_BYTES

    @property
    def rows_in(self) -> int:
        return len(self.homes) if self.kind in SPLITTING else 1

    @property
    def rows_out(self) -> int:
        return len(self.homes) if self.kind in ("allgather", "alltoall") else 1


class Bucket(NamedTuple):
    """Of one call. Each list has an item for each array."""

    key: Key
    nbytes: int
    is_alone: bool
    indexes: list[int]
    #: How many of its elements are in each row of the flat array.
    widths: list[int]
    result_shapes: list[Shape]


def buckets_of(kind: str, arrays: Iterable[tuple[int, Spec, tuple[Home, ...]]]) -> list[Bucket]:
    """Each array comes with an index to know it by."""
    items = []
    known: dict[tuple[Spec, tuple[Home, ...]], tuple[Key, int, bool, int, Shape]] = {}
    for index, spec, homes in arrays:
        if (found := known.get((spec, homes))) is None:
            key, count = Key(kind, spec.dtype, homes), math.prod(spec.shape)
            nbytes, shape = count * spec.itemsize, result_shape(kind, len(homes), spec.shape)
            is_alone = nbytes >= key.capacity * _ALONE_SHARE
            found = known[spec, homes] = key, nbytes, is_alone, count // key.rows_in, shape
        items.append((*found[:3], (*found, index)))
    buckets = []
    for group in fill(items):
        keys, sizes, alone, widths, shapes, indexes = map(list, zip(*group, strict=True))
        buckets.append(Bucket(keys[0], sum(sizes), alone[0], indexes, widths, shapes))
    return buckets


def fill(items: Iterable[tuple[Key, int, bool, _Item]]) -> list[list[_Item]]:
    """Groups items, each of which comes after its key, its bytes and whether it goes alone."""
    groups: list[list[_Item]] = []
    filling: dict[Key, tuple[list[_Item], int]] = {}
    for key, nbytes, is_alone, item in items:
        group, room = filling.get(key, ([], -1))
        if is_alone or nbytes > room:
            groups.append(group := [])
            room = key.capacity
        group.append(item)
        if not is_alone:
            filling[key] = group, room - nbytes
    return groups
