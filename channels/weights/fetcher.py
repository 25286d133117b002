"""Copies to a reader's host the regions that it will want, as soon as their version exists.

Each reader claims only what no segment on its host has or is about to have. The coordinator refuses
a claim that was planned without knowing of a neighbour's, so each region crosses once.
"""

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from ..closing import CloseReason
from ..control.rendezvous import LeaderAddress
from ..errors import ChannelBrokenError, ChannelError
from ..regions import Region, Shape
from ..waiting import SlowWait
from . import origin as words
from .boards import Board, ListedSegment, ListedVersion
from .buffers import Buffer, Holdings, new_stamp
from .origin import Origin
from .plans import Fetch, Wants, entries_of, everything_in, locate, plan_fetch
from .transfers import Client, SegmentGone, request_for

_RETRY_SECONDS = 0.01, 1.0
#: Beyond the peer timeout, after which a dead holder would be off the board.
_GIVE_UP_SECONDS = 2.0


class Membership(Protocol):
    """What a fetcher needs of its process's Member."""

    origin: Origin
    board: Board
    holdings: Holdings
    reason: CloseReason | None

    def ask(self, slow: SlowWait, kind: str, *arguments: Any, kept: object = None) -> Any: ...

    def run(self, work: Any) -> Any: ...

    def abandon(self, stamp: int) -> None: ...

    def soon(self, call: Callable[[], None]) -> None: ...

    def report_soon(self) -> None: ...

    def notify(self) -> None: ...


class Whereabouts(NamedTuple):
    """Of the wanted regions of one version."""

    here: list[tuple[ListedSegment, Buffer]]
    is_here: bool
    #: What no neighbour is fetching, and where that can be had.
    unclaimed: Wants
    sources: list[ListedSegment]
    #: Whether some of that can be had, and whether some cannot.
    can_fetch: bool
    is_lost: bool


def find(version: ListedVersion, wants: Wants, held: dict[str, Buffer]) -> Whereabouts:
    here = [(one, held[one.buffer]) for one in version.segments if one.buffer in held]
    if not (missing := locate(tuple(one.layout for one, _ in here), wants)[1]):
        return Whereabouts(here, True, (), [], False, False)
    claimed = tuple(one.layout for one in version.segments if one.buffer is None)
    sources = [one for one in version.segments if one.buffer and one.buffer not in held]
    unclaimed = locate(claimed, missing)[1]
    found, lost = locate(tuple(one.layout for one in sources), unclaimed)
    return Whereabouts(here, False, unclaimed, sources, bool(found), bool(lost))


class Fetcher:
    """Its thread runs only while there is something to plan or to fetch."""

    def __init__(self, member: Membership) -> None:
        self._member, self._client = member, Client()
        #: All that this process has asked for: a name, the whole shape, and a region.
        self._needs: dict[tuple[str, Shape, Region], None] = {}
        self._needs_all = self.is_reading = False
        #: The versions that loads are waiting for by number, and the last that one gave up on.
        self.requested: dict[object, int] = {}
        self.arrived: int | None = None
        #: Since when each fetch has failed, and why, once that has gone on for too long.
        self._failing_since: float | None = None
        self._failure: CloseReason | None = None
        #: Only the reactor's thread starts the thread.
        self._is_running = self._is_stale = False

    # For any thread.

    def need(self, needs: Iterable[tuple[str, Shape, Region]] | None) -> None:
        """None stands for everything."""
        count = len(self._needs), self._needs_all, self.is_reading
        self._needs.update(dict.fromkeys(needs or ()))
        self._needs_all, self.is_reading = self._needs_all or needs is None, True
        if count != (len(self._needs), self._needs_all, True):
            self._member.report_soon()
            self._member.soon(self.review)

    def urge(self) -> None:
        """For a load that has to wait for a fetch. Raises if fetching keeps failing."""
        self._member.soon(self.review)
        if (failure := self._failure) is not None:
            raise failure.error()

    def _note_arrived(self, number: int | None, is_complete: bool) -> None:
        if is_complete or number != self.arrived:
            self._failing_since = self._failure = None
        if number != self.arrived:
            self.arrived = number
            self._member.report_soon()

    # On the reactor's thread.

    def forget_needs(self) -> None:
        self._needs, self._needs_all, self.is_reading, self.arrived = {}, False, False, None
        self._member.report_soon()
        self._member.notify()  # a load that has only just begun then states its needs again

    def review(self) -> None:
        member, self._is_stale = self._member, True
        if self._is_running or not self.is_reading or not member.board.versions:
            return
        held, versions = member.holdings.held, member.board.versions
        if all(_is_all_here(version, held) for version in versions):
            return self._note_arrived(member.board.newest, True)
        try:
            _start(self._run)
            self._is_running = True
        except RuntimeError as error:  # the process can have no more threads
            self._note_failure(member.board.newest, error)

    def _on_idle(self) -> None:
        self._is_running = False
        if self._is_stale:
            self.review()

    def close(self) -> None:
        self._client.close()

    # On its own thread.

    def _run(self) -> None:
        member, pause = self._member, _RETRY_SECONDS[0]
        try:
            while True:
                self._is_stale = False
                if member.reason is not None or (job := self._plan(board := member.board)) is None:
                    return
                try:
                    if self._fetch(board, *job):
                        self._failing_since, self._failure, pause = None, None, _RETRY_SECONDS[0]
                except Exception as error:
                    self._note_failure(job[0].number, error)
                    time.sleep(pause)
                    pause = min(2 * pause, _RETRY_SECONDS[1])
        finally:
            member.soon(self._on_idle)

    def _note_failure(self, number: int, error: Exception) -> None:
        if isinstance(error, SegmentGone):
            return
        since = self._failing_since = self._failing_since or time.monotonic()
        patience = self._member.origin.address.peer_timeout + _GIVE_UP_SECONDS
        may_pass = isinstance(error, (ConnectionError, TimeoutError, ChannelError))
        if not may_pass or time.monotonic() >= since + patience:
            kind = MemoryError if isinstance(error, MemoryError) else ChannelBrokenError
            why = f"version {number} cannot be copied to this host: {error}"
            self._failure = CloseReason(why, kind)
            self._member.notify()

    def _wants(self, version: ListedVersion) -> Wants:
        """It leaves out what does not fit the version. A load says what is wrong with that."""
        wants, entries = everything_in(version.layouts), entries_of(version.layouts)
        if not self._needs_all:
            fitting = (one for one in self._needs.copy() if one[0] in entries)
            wants = tuple((name, r) for name, shape, r in fitting if entries[name].shape == shape)
        pieces, gaps = locate(version.layouts, wants)
        return tuple((wants[one.want][0], one.region) for one in pieces) if gaps else wants

    def _plan(self, board: Board) -> tuple[ListedVersion, Whereabouts] | None:
        held, requested = self._member.holdings.held, set(self.requested.copy().values())
        jobs, arrived, has_newest, is_complete = [], None, False, True
        for version in board.versions:
            if arrived is not None and version.number not in requested:
                continue
            where = find(version, self._wants(version), held)
            if where.is_here and arrived is None:
                arrived = version.number
            if version.number in requested or not has_newest:
                is_complete &= where.is_here or where.is_lost
                if where.can_fetch:  # even if some is lost, as a load may need only the rest
                    jobs.append((version, where))
            has_newest |= not where.is_lost
        self._note_arrived(arrived, is_complete and not jobs)
        return min(jobs, key=lambda job: job[0].number not in requested, default=None)

    def _fetch(self, board: Board, version: ListedVersion, where: Whereabouts) -> bool:
        """Returns whether its claim was granted."""
        member, stamp = self._member, new_stamp()
        plan = plan_fetch(tuple(one.layout for one in where.sources), where.unclaimed)
        slow, claim = SlowWait("a copy of weights"), (version.number, version.copies)
        try:
            asking = member.ask(slow, words.COPY, stamp, *claim, plan.layout.packed)
            may_copy, spare = member.run(asking)
            if not may_copy:
                return False
            with member.holdings.filling(spare, stamp, plan.layout.nbytes) as (buffer, memory):
                self._receive(board, where.sources, plan, memoryview(memory))
            filled = stamp, buffer.name, buffer.fileno()
            member.run(member.ask(slow, words.FILLED, *filled, kept=buffer))
        except BaseException:
            member.abandon(stamp)
            raise
        return True

    def _receive(
        self, board: Board, sources: list[ListedSegment], plan: Fetch, memory: memoryview
    ) -> None:
        """From all the sources at once, so that each has taken its lease before it is evicted."""
        ends = [*(chunk.offset for chunk in plan.layout.chunks), plan.layout.nbytes]
        calls, first = [], 0
        for number, group in groupby(plan.pieces, lambda piece: piece.segment):
            source, pieces = sources[number], list(group)
            request = [source.buffer, source.stamp, source.layout.nbytes, request_for(pieces)]
            calls.append((request, memory[ends[first] : ends[first + len(pieces)]]))
            first += len(pieces)
        errors: list[Exception] = []

        def receive(request: list[Any], into: memoryview) -> None:
            try:
                self._receive_from_any(board, request, into)
            except Exception as error:
                errors.append(error.with_traceback(None))

        started = []
        try:
            for call in calls:
                started.append(_start(partial(receive, *call)))
        finally:  # they write under the buffer's lock
            for thread in started:
                thread.join()
        if errors:
            raise errors.pop()

    def _receive_from_any(self, board: Board, request: list[Any], into: memoryview) -> None:
        holders = board.remote.get(request[0]) or board.local.get(request[0], [])
        if not (servers := [one.server for one in holders if one.server]):
            raise ConnectionError("its holders' memory cannot be opened through /proc")
        *firsts, last = servers
        for server in firsts:
            try:
                return self._client.fetch(LeaderAddress.from_wire(server), request, into)
            except (ConnectionError, TimeoutError):
                continue
        self._client.fetch(LeaderAddress.from_wire(last), request, into)


def _start(call: Callable[[], None]) -> threading.Thread:
    """Not an executor's thread, for which the end of the program would wait."""
    thread = threading.Thread(target=call, name="tensorwire-weights", daemon=True)
    thread.start()
    return thread


def _is_all_here(version: ListedVersion, held: dict[str, Buffer]) -> bool:
    parts = [layout for layout in version.layouts if layout.nbytes]
    return [one.layout for one in version.segments if one.buffer in held] == parts
