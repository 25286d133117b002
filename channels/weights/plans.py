"""Which chunks hold the regions that a reader wants. Pure."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ..errors import MismatchError
from ..regions import Index, Region, as_index, cover, describe, relative, subtract, whole
from .layouts import CACHED, Chunk, Entry, Layout

Layouts: TypeAlias = tuple[Layout, ...]
#: The name of an entry, and a region of it.
Wants: TypeAlias = tuple[tuple[str, Region], ...]


class Piece(NamedTuple):
    #: Positions among the wants, and among the layouts.
    want: int
    segment: int
    chunk: Chunk
    region: Region
    #: Where that is in the chunk, and in the wanted region.
    in_chunk: Index
    in_want: Index

    @classmethod
    def of(cls, want: int, wanted: Region, segment: int, chunk: Chunk, part: Region) -> "Piece":
        indexes = (as_index(relative(part, outer)) for outer in (chunk.region, wanted))
        return cls(want, segment, chunk, part, *indexes)


class Fetch(NamedTuple):
    #: Of the copy. It has one chunk for each piece, and those of one source are together.
    layout: Layout
    pieces: list[Piece]


@lru_cache(CACHED)
def entries_of(layouts: Layouts) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for layout in layouts:
        for name, entry in layout.entries.items():
            entries.setdefault(name, entry)
    return entries


@lru_cache(CACHED)
def everything_in(layouts: Layouts) -> Wants:
    entries = entries_of(layouts).items()
    return tuple((name, whole(entry.shape)) for name, entry in entries if all(entry.shape))


def _offers(layouts: Layouts, name: str) -> list[tuple[tuple[int, Chunk], Region]]:
    return [
        ((segment, chunk), chunk.region)
        for segment, layout in enumerate(layouts)
        for chunk in layout.chunks_by_name.get(name, ())
    ]


@lru_cache(CACHED)
def locate(layouts: Layouts, wants: Wants) -> tuple[list[Piece], Wants]:
    """The pieces that these layouts have, and the rest."""
    pieces, rest = [], []
    for want, (name, region) in enumerate(wants):
        found, missing = cover([region], _offers(layouts, name))
        pieces += [Piece.of(want, region, *place, part) for place, part in found]
        rest += [(name, part) for part in missing]
    return pieces, tuple(rest)


@lru_cache(CACHED)
def plan_fetch(sources: Layouts, wants: Wants) -> Fetch:
    """Each element is fetched once, however many wants or tied names cover it."""
    pieces: list[Piece] = []
    planned: dict[str, list[Region]] = defaultdict(list)
    for want, (name, region) in enumerate(wants):
        for (segment, chunk), part in cover(
            subtract([region], planned[name]), _offers(sources, name)
        )[0]:
            pieces.append(Piece.of(want, region, segment, chunk, part))
            for tied in chunk.names:
                planned[tied].append(part)
    pieces.sort(key=lambda piece: (piece.segment, piece.chunk.offset))
    entries = {name: entry for name, entry in entries_of(sources).items() if planned.get(name)}
    return Fetch(Layout.of(entries, ((one.chunk.names, one.region) for one in pieces)), pieces)


def check_targets(
    number: int, layouts: Layouts, targets: Mapping[str, Entry], strict: bool
) -> None:
    entries = entries_of(layouts)
    if strict and (absent := [name for name in targets if name not in entries]):
        others = f", nor {len(absent) - 1} more of the target's" * (len(absent) > 1)
        example = f" Its own names are such as {next(iter(entries))!r}." if entries else ""
        raise MismatchError(
            f"version {number} has no entry {absent[0]!r}{others}.{example} With strict=False, "
            "entries that it lacks are left as they are"
        )
    for name, target in targets.items():
        entry = entries.get(name, target)
        if entry.shape != target.shape:
            raise MismatchError(
                f"{name!r} has the whole shape {entry.shape} in version {number}, and "
                f"{target.shape} in the target. If either is one part of it, describe that with "
                "Shard"
            )
        if entry.dtype != target.dtype and not (entry.dtype.is_float and target.dtype.is_float):
            raise MismatchError(
                f"{name!r} is {entry.dtype.name} in version {number}, and {target.dtype.name} in "
                "the target; only floating-point dtypes are converted"
            )


def check_covered(number: int, layouts: Layouts, wants: Wants) -> None:
    for name, gap in locate(layouts, wants)[1]:
        raise MismatchError(
            f"no writer of version {number} holds {describe(gap)} of {name!r}, whose shape is "
            f"{entries_of(layouts)[name].shape}; check the offsets of its shards, and num_writers"
        )
