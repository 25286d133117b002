"""The coordinator's record of versions, and of the processes that hold them. It does no I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import MismatchError
from .layouts import Layout


@dataclass(eq=False)
class Process:
    #: It stays the same if the process has to connect again.
    token: str
    #: Processes with equal hosts can open each other's buffers.
    host: str
    pid: int
    address: str
    #: Where other hosts can fetch from it, if they can.
    server: list[Any] | None
    is_alive: bool = True
    #: Whether it has left a board unanswered for long, as a paused process does.
    is_silent: bool = False
    is_reader: bool = False
    loaded: int | None = None
    #: The newest version of which its host has all that it needs, and the one that it is copying.
    arrived: int | None = None
    fetching: int | None = None

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.address}"


@dataclass(eq=False)
class Segment:
    stamp: int
    version: int
    owner: Process
    layout: Layout
    #: None for a reader's copy.
    rank: int | None
    #: The first version that its process began as that rank.
    since: int = 0
    buffer: str | None = None
    is_filled: bool = False


@dataclass
class Version:
    parts: dict[int, Segment] = field(default_factory=dict)
    #: Once it is whole: the parts' layouts, and the parts and copies that are still held.
    layouts: tuple[Layout, ...] = ()
    segments: list[Segment] = field(default_factory=list)
    #: How many copies each host has begun. A reader that has missed one must plan again.
    copies: dict[str, int] = field(default_factory=dict)


@dataclass
class Writer:
    process: Process
    #: The first and the last version that this process has begun.
    first: int
    last: int
    #: Kept so that the next is not parsed again.
    offer: Layout


class Registry:
    def __init__(self, num_writers: int, keep: int) -> None:
        self.num_writers, self._keep = num_writers, keep
        self.writers: dict[int, Writer] = {}
        self.processes: set[Process] = set()
        self.pending: dict[int, Version] = {}
        #: The kept versions, and older ones that are the newest to have reached some host.
        self.whole: dict[int, Version] = {}
        self.kept: deque[int] = deque(maxlen=keep)
        #: For each buffer, its holders' descriptors.
        self.holders: dict[str, dict[Process, int]] = {}
        self.unfilled: dict[int, Segment] = {}
        #: Evicted segments whose buffers can be reused, with the round in which they expire.
        self._spares: dict[Segment, int] = {}
        self._round = 0

    @property
    def newest(self) -> int:
        return self.kept[-1] if self.kept else -1

    # Writers.

    def begin_part(
        self,
        process: Process,
        stamp: int,
        rank: int,
        number: int | None,
        has_failed: bool,
        offer: Layout,
    ) -> tuple[int, list[int] | None, str | None]:
        """Returns the version, which of the offer's chunks to write, and a spare buffer. There are
        no chunks if the version will never be whole. An error changes nothing."""
        writer = self.writers.get(rank)
        number = self._check_number(process, rank, number, has_failed and self.num_writers > 1)
        is_same = writer is not None and writer.process.token == process.token
        outdated = {} if is_same else self._outdated_by_restart(rank, number)
        version = self.pending.get(number) or Version()
        others = {r: part.layout for r, part in version.parts.items() if part not in outdated}
        _check_agreement(number, rank, offer, others)
        first = writer.first if writer and is_same else number
        self.writers[rank] = Writer(process, first, number, offer)
        for part, its_rank in outdated.items():
            self._evict(self.pending[part.version].parts.pop(its_rank))
        taken = {
            (name, one.region)
            for part in others.values()
            for one in part.chunks
            for name in one.names
        }
        own = [
            index
            for index, chunk in enumerate(offer.chunks)
            if not all((name, chunk.region) in taken for name in chunk.names)
        ]
        layout = offer if len(own) == len(offer.chunks) else offer.only(own)
        segment = version.parts[rank] = Segment(stamp, number, process, layout, rank, first)
        self.pending[number], self.unfilled[stamp] = version, segment
        self._trim_pending()
        if number not in self.pending:
            return number, None, None
        return number, own, self._give_spare(segment)

    def _outdated_by_restart(self, rank: int, number: int) -> dict[Segment, int]:
        """The parts, with their ranks, that a new process for this rank must not be paired with or
        leave standing. Writers that ended with its predecessor may have been at another step."""
        if (predecessor := self.writers.get(rank)) is None:
            return {}
        alive = {one.token for one in self.processes}
        reached = max(predecessor.first, predecessor.last)
        return {
            part: other
            for version in self.pending.values()
            for other, part in version.parts.items()
            if (
                part.version >= number
                if other == rank
                else part.owner.token not in alive and part.since <= reached
            )
        }

    def _check_number(
        self, process: Process, rank: int, number: int | None, has_failed: bool
    ) -> int:
        writer = self.writers.get(rank)
        is_same = writer is not None and writer.process.token == process.token
        if number is None:
            last, why = writer.last if writer else 0, "its last publish failed" * has_failed
            if writer is not None and not is_same:
                why = f"{writer.process} was that rank"
            if why:
                raise ValueError(
                    f"rank {rank} must give version=, because {why}, and its own count may no "
                    f"longer be the other writers'. It has reached version {last}"
                )
            return last + 1
        if number <= self.newest:
            raise ValueError(
                f"version {number} cannot be published, as version {self.newest} exists and the "
                "numbers must rise; after going back to a checkpoint, go on from a higher one"
            )
        if writer is not None and number <= writer.last and (is_same or writer.process.is_alive):
            raise ValueError(
                f"version {number} cannot be published as rank {rank}, because {writer.process} "
                f"has published version {writer.last} as that rank"
            )
        return number

    def _trim_pending(self) -> None:
        """No writer waits for another, so one that runs ahead must not fill the memory. The oldest
        version stays, or a writer that is always behind would never complete one."""
        live = {rank: one.last for rank, one in self.writers.items() if one.process.is_alive}
        viable = sorted(
            number
            for number, version in self.pending.items()
            if number > self.newest
            and version.parts
            and all(rank in version.parts or last < number for rank, last in live.items())
        )
        for number in self.pending.keys() - {*viable[:1], *viable[-self._keep :]}:
            for part in self.pending.pop(number).parts.values():
                self._evict(part)

    def _complete(self, number: int) -> None:
        version = self.whole[number] = self.pending.pop(number)
        parts = [version.parts.pop(rank) for rank in range(self.num_writers)]
        version.layouts = tuple(part.layout for part in parts)
        version.segments = [part for part in parts if part.buffer is not None]
        self.kept.append(number)
        self._round += 1
        self._spares = {spare: end for spare, end in self._spares.items() if end > self._round}
        self._trim_pending()
        self.sweep()

    # Readers.

    def begin_copy(
        self, process: Process, stamp: int, number: int, seen: int, layout: Layout
    ) -> tuple[bool, str | None]:
        """Returns whether it may go ahead, and a spare buffer."""
        version = self.whole.get(number)
        if version is None or version.copies.get(process.host, 0) != seen:
            return False, None
        version.copies[process.host], process.fetching = seen + 1, number
        segment = self.unfilled[stamp] = Segment(stamp, number, process, layout, None)
        version.segments.append(segment)
        self.sweep()
        return True, self._give_spare(segment)

    # Both.

    def fill(self, stamp: int, buffer: str | None, fd: int | None) -> bool:
        """Returns whether the segment was still expected."""
        if (segment := self.unfilled.pop(stamp, None)) is None:
            return False
        segment.buffer, segment.is_filled = buffer, True
        if buffer is not None and fd is not None:
            self.holders.setdefault(buffer, {})[segment.owner] = fd
        if segment.rank is not None:
            parts = self.pending[segment.version].parts.values()
            if len(parts) == self.num_writers and all(part.is_filled for part in parts):
                self._complete(segment.version)
        return True

    def abandon(self, stamp: int) -> None:
        if (segment := self.unfilled.pop(stamp, None)) is None:
            return
        if segment.rank is None:
            self.whole[segment.version].segments.remove(segment)
            segment.owner.fetching = None
            return
        del self.pending[segment.version].parts[segment.rank]
        writer = self.writers[segment.rank]
        if writer.last == segment.version:
            writer.last -= 1
        self._trim_pending()

    def add(self, process: Process) -> None:
        self.processes.add(process)
        for writer in self.writers.values():
            if writer.process.token == process.token:
                writer.process = process

    def remove(self, process: Process) -> None:
        process.is_alive = False
        self.processes.discard(process)
        for holders in self.holders.values():
            holders.pop(process, None)
        for segment in [one for one in self.unfilled.values() if one.owner is process]:
            self.abandon(segment.stamp)

    def note_held(self, process: Process, descriptors: dict[str, int]) -> None:
        for buffer in descriptors.keys() & self.holders.keys():
            self.holders[buffer][process] = descriptors[buffer]

    # Memory.

    def _evict(self, segment: Segment) -> None:
        if self.unfilled.pop(segment.stamp, None) is None and segment.buffer is not None:
            # A copy's successor is begun only once the next version is whole.
            self._spares[segment] = self._round + (2 if segment.rank is None else 1)

    def _give_spare(self, segment: Segment) -> str | None:
        """One of about its size, and if possible one that its process has mapped."""
        owner, size = segment.owner, segment.layout.nbytes

        def misfit(spare: Segment) -> tuple[bool, bool, int]:
            difference = abs(spare.layout.nbytes - size)
            return 2 * difference > size, spare.owner is not owner, difference

        kind = owner.host, segment.rank is None
        spares = [one for one in self._spares if (one.owner.host, one.rank is None) == kind]
        if size and spares:
            del self._spares[best := min(spares, key=misfit)]
            segment.buffer = best.buffer
        return segment.buffer

    def sweep(self) -> None:
        """Evict what is not kept. But a host behind a slow link keeps the last version that has
        reached it, and the one on its way, or its readers might never have one to load."""
        readers = [one for one in self.processes if one.is_reader and not one.is_silent]
        pinned = {(one.host, one.arrived) for one in readers}
        pinned |= {
            (one.host, one.fetching)
            for one in readers
            if one.fetching is not None and (one.arrived is None or one.fetching > one.arrived)
        }
        for number in self.whole.keys() - self.kept:
            version, staying = self.whole[number], []
            for segment in version.segments:
                host = segment.owner.host
                if host in version.copies and (host, number) in pinned:
                    staying.append(segment)
                else:
                    self._evict(segment)
            version.segments = staying
            if not staying:
                del self.whole[number]
        for buffer in self.holders.keys() - {segment.buffer for segment in self.segments()}:
            del self.holders[buffer]

    def segments(self) -> Iterator[Segment]:
        """All that take up memory."""
        yield from self._spares
        for version in (*self.whole.values(), *self.pending.values()):
            yield from (*version.segments, *version.parts.values())


def _check_agreement(number: int, rank: int, offer: Layout, others: dict[int, Layout]) -> None:
    for other, layout in others.items():
        for name in offer.entries.keys() & layout.entries.keys():
            ours, theirs = offer.entries[name], layout.entries[name]
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                raise MismatchError(
                    f"the writers of version {number} disagree about {name!r}: it is "
                    f"{ours.dtype.name} with the whole shape {ours.shape} on rank {rank}, and "
                    f"{theirs.dtype.name} with {theirs.shape} on rank {other}"
                )
