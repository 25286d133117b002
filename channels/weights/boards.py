"""What the processes of one host are told: its versions, and who holds their segments."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .layouts import Layout
from .registry import Registry, Segment, Version

#: If these die, the next board names others.
_LISTED_HOLDERS = 3


class Holder(NamedTuple):
    pid: int
    fd: int
    server: list[Any] | None


class ListedSegment(NamedTuple):
    #: None while a reader on this host is fetching it.
    buffer: str | None
    stamp: int
    layout: Layout


class ListedVersion(NamedTuple):
    number: int
    #: The writers' layouts, which say what it has even if some of their segments are lost.
    layouts: tuple[Layout, ...]
    segments: tuple[ListedSegment, ...]
    copies: int


class Board(NamedTuple):
    #: Newest first.
    versions: tuple[ListedVersion, ...]
    #: The buffers of this host, spare ones too, and those of others that can be fetched from.
    local: dict[str, list[Holder]]
    remote: dict[str, list[Holder]]
    #: What is known to be wrong with the writers.
    trouble: str

    @property
    def newest(self) -> int:
        return self.versions[0].number if self.versions else -1

    def layouts(self) -> dict[str, Layout]:
        return {
            layout.id: layout
            for version in self.versions
            for layout in (*version.layouts, *(one.layout for one in version.segments))
        }

    def to_wire(self, known: Iterable[str]) -> list[Any]:
        """It leaves out the layouts that the last board had."""
        layouts = self.layouts()
        versions = [
            (number, [one.id for one in parts], [(*one[:2], one.layout.id) for one in listed], n)
            for number, parts, listed, n in self.versions
        ]
        return [versions, *self[1:], {id_: layouts[id_].packed for id_ in layouts.keys() - known}]

    @classmethod
    def from_wire(cls, fields: list[Any], known: Mapping[str, Layout]) -> "Board":
        versions, local, remote, trouble, packed = fields
        layouts = {**known, **{id_: Layout.unpack(one) for id_, one in packed.items()}}
        listed = tuple(
            ListedVersion(
                number,
                tuple(layouts[id_] for id_ in parts),
                tuple(
                    ListedSegment(buffer, stamp, layouts[id_]) for buffer, stamp, id_ in segments
                ),
                copies,
            )
            for number, parts, segments, copies in versions
        )
        local, remote = (
            {buffer: [Holder(*one) for one in holders] for buffer, holders in buffers.items()}
            for buffers in (local, remote)
        )
        return cls(listed, local, remote, trouble)


EMPTY = Board((), {}, {}, "")


def draw_up(registry: Registry, host: str) -> Board:
    def holders_of(buffer: str | None) -> list[Holder]:
        held = registry.holders.get(buffer or "", {}).items()
        best = sorted(held, key=lambda one: (one[0].server is None, one[0].is_silent))
        return [Holder(process.pid, fd, process.server) for process, fd in best[:_LISTED_HOLDERS]]

    def concerning(version: Version) -> list[Segment]:
        parts = [one for one in version.segments if one.rank is not None]
        is_intact = all(registry.holders.get(one.buffer or "") for one in parts)
        return [
            one
            for one in version.segments
            if (
                registry.holders.get(one.buffer or "")
                and (one.rank is not None or one.owner.host == host or not is_intact)
                if one.is_filled
                else one.owner.host == host and not one.owner.is_silent
            )
        ]

    versions, remote = [], {}
    for number, version in sorted(registry.whole.items(), reverse=True):
        segments = concerning(version)
        if number not in registry.kept and all(one.owner.host != host for one in segments):
            continue
        listed = [
            ListedSegment(s.buffer if s.is_filled else None, s.stamp, s.layout) for s in segments
        ]
        copies = version.copies.get(host, 0)
        versions.append(ListedVersion(number, version.layouts, tuple(listed), copies))
        for one in segments:
            if one.buffer is not None and one.owner.host != host:
                remote[one.buffer] = holders_of(one.buffer)
    own = [one.buffer for one in registry.segments() if one.owner.host == host]
    local = {buffer: holders_of(buffer) for buffer in own if buffer is not None}
    return Board(tuple(versions), local, remote, _trouble(registry))


def _trouble(registry: Registry) -> str:
    for rank, writer in sorted(registry.writers.items()):
        if not writer.process.is_alive:
            return f"the writer of rank {rank} ({writer.process}) has exited"
    absent = (rank for rank in range(registry.num_writers) if rank not in registry.writers)
    return next((f"rank {rank} has never published" for rank in absent), "")
