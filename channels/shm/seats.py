"""Who sits where in a standalone channel, and how each learns that another has gone.

Seat 0 writes, seats 1 to n read, and seat n + 1 is the creator's, which hands out the others.
Each seat has a lifeline: a pipe whose writing end only its occupant holds. It hangs up when the
occupant leaves or dies, or when the creator goes with the seat still empty, so no wait depends
on a process that can never come.
"""

import logging
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..arguments import Deadline
from ..codec import Claimable, Encoder, forgo_dropped
from ..control.connection import Connection
from ..control.descriptors import Descriptor, explain, new_eventfd
from ..control.door import Door, Invitation, dial
from ..control.reactor import Reactor
from ..errors import ChannelBrokenError, ChannelClosedError, ChannelError
from ..host import Host
from . import _core, memory
from .mesh import Route

WRITER = 0
_SETTLE_SECONDS = 2.0
#: How long a creator that has closed and dropped its channel keeps it for readers yet to start.
_LATECOMER_SECONDS = 60.0
_KNOWN_ENDINGS = 4096
_EXITING = 0x4  # PF_EXITING, which is set before a process's descriptors are closed

_logger = logging.getLogger("tensorwire")

#: How the seats that this process has left had ended, by channel name and role. A channel can be
#: passed here again, and must then end the same way, and not take another process's seat.
_endings: dict[tuple[str, str], int] = {}
os.register_at_fork(after_in_child=_endings.clear)


@dataclass(frozen=True)
class Origin:
    """Who made a channel and how to reach it. It travels with the channel."""

    route: Route
    invitation: Invitation
    machine: str
    pid_namespace: int
    pid: int
    started: str | None

    @classmethod
    def here(cls, route: Route, invitation: Invitation) -> "Origin":
        pid = os.getpid()
        return cls(route, invitation, _machine(), _pid_namespace(), pid, _start_time(pid))

    def why_absent(self) -> ChannelError:
        """Only a close may pass for the end of the values: iterating stops quietly at that."""
        for role in (seat.role for seat in (CreatorSeat, ReaderSeat, WriterSeat)):
            if (state := _endings.get((self.invitation.name, role))) is not None:
                return _error_for(state, self.route)
        if self.machine != _machine():
            return ChannelError(
                "the channel was created on another host or in another network namespace, and "
                "its memory cannot be shared from there"
            )
        if self.pid_namespace == _pid_namespace() and _start_time(self.pid) != self.started:
            return ChannelBrokenError(
                f"the process that created the channel (pid {self.pid}) exited before this one "
                "joined; it must outlive the first read or write of each of the others"
            )
        return _error_for(_core.CLOSED, self.route)


def _machine() -> str:
    return Host().placement().machine


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None once it is exiting."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if int(fields[6]) & _EXITING else fields[19].decode()


def _error_for(state: int, route: Route) -> ChannelError:
    lost = state - _core.BROKEN
    if lost < 0:
        return ChannelClosedError("the channel is closed")
    who = "the writer" if lost == WRITER else f"reader {lost} of {len(route.readers)}"
    return ChannelBrokenError(
        f"{who} exited without closing the channel, or had not joined when its creator exited"
    )


class Seat:
    """One process's place. It keeps its `owner`, the Channel, alive until that is closed here."""

    role: str

    def __init__(
        self, owner: object, origin: Origin, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        """`descriptors`: the arena, each seat's bell, the lifelines to watch, then its own."""
        memfd, *rest = descriptors
        seats = len(origin.route.readers) + 2
        self._bells = tuple(_core.Bell(bell.fileno()) for bell in rest[:seats])
        self.arena = _core.Arena(memfd.fileno(), number, self._bells, memory.admit)
        self.bell = self._bells[number]
        self.origin = origin
        self._route = origin.route
        self._watched = dict(zip(_peers(self._route, number), rest[seats:], strict=False))
        self._own_lifeline = rest[seats + len(self._watched) :]
        self._present: set[int] | None = None  # until the lifelines are watched
        self._owner: object | None = owner
        self._owner_ref = weakref.ref(owner)
        self._state = _core.OPEN
        self._left = threading.Event()

    def start(self) -> None:
        self._reactor = Reactor.serving(self)
        self._reactor.call_soon(self._watch)

    def has_unfinished(self) -> bool:
        """Whether a shut channel still has something for this seat to do."""
        return False

    def _is_wanted(self) -> bool:
        return self._owner_ref() is not None

    def _watch(self) -> None:
        for peer, lifeline in self._watched.items():
            self._reactor.watch(lifeline, partial(self._on_hang_up, peer))
        self._present = set(self._watched)

    def _on_hang_up(self, peer: int) -> None:
        self._reactor.unwatch(self._watched[peer])
        self._present = (self._present or set()) - {peer}
        self.arena.shut(0, _core.BROKEN + peer)  # unless it was closed first
        self.arena.mark_dead(peer)
        self.tick()

    def tick(self) -> None:
        if self._present is None:
            return
        if self._left.is_set():
            self._retire()
            return
        self.arena.trim(memory.IDLE_SECONDS, self._route.keep_bytes)
        if self.state != _core.OPEN and not (self.has_unfinished() and self._is_wanted()):
            self._leave()

    def _leave(self) -> None:
        _endings[self.origin.invitation.name, self.role] = self._state
        if len(_endings) > _KNOWN_ENDINGS:
            del _endings[next(iter(_endings))]
        self.arena.leave()
        for bell in self._bells:
            bell.close()
        for lifeline in self._own_lifeline:
            lifeline.close()
        self._owner = None
        self._retire()
        self._left.set()

    def _retire(self) -> None:
        for lifeline in self._watched.values():
            self._reactor.unwatch(lifeline)
            lifeline.close()
        self._present = None
        self._reactor.dismiss(self)

    @property
    def state(self) -> int:
        with suppress(_core.RingClosed):  # we leave only after seeing it shut
            if state := self.arena.state(0):
                self._state = state  # never OPEN, which another thread may know to be stale
        return self._state

    def close(self) -> None:
        self.arena.shut(0, _core.CLOSED)
        self._owner = None
        self.review()

    def review(self) -> None:
        """Leave now, rather than at the next tick, if there is nothing more to do."""
        if not self._left.is_set():
            self._reactor.call_soon(self.tick)

    def wait_until_left(self) -> None:
        if not self.has_unfinished():
            self._left.wait(_SETTLE_SECONDS)
            self._reactor.wait_if_idle(_SETTLE_SECONDS)

    def why_shut(self) -> ChannelError:
        self.review()
        return _error_for(self.state, self._route)


class WriterSeat(Seat):
    role = "write"

    def __init__(
        self, owner: object, origin: Origin, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        super().__init__(owner, origin, number, descriptors)
        self.ring = _core.RingWriter(self.arena, 0, self._route.queued_bytes)
        self.encoder = Encoder(len(self._route.readers), origin.invitation.name)

    def _retire(self) -> None:
        # References that were sent are kept for as long as any reader could still read them.
        if not (self.encoder.deposited and self._present):
            super()._retire()
            self.encoder.expire()


class ReaderSeat(Seat):
    role = "read"

    def __init__(
        self, owner: object, origin: Origin, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        super().__init__(owner, origin, number, descriptors)
        self.ring = _core.RingReader(self.arena, 0, Claimable)

    def has_unfinished(self) -> bool:
        return self.ring.ticket is not None

    def tick(self) -> None:
        super().tick()
        forgo_dropped()


class CreatorSeat(Seat):
    """Allocates the channel and hands out its seats."""

    role = "create"

    def __init__(self, owner: object, route: Route) -> None:
        self._door = Door()
        origin = Origin.here(route, self._door.invitation)
        number = len(route.readers) + 1
        memfd = Descriptor(_core.create_arena(number + 1, ((route.capacity, route.readers),)))
        self._common = [memfd, *(new_eventfd() for _ in range(number + 1))]
        pipes = [[Descriptor(fd) for fd in os.pipe()] for _ in range(number)]
        self._empty = {seat: held for seat, (_, held) in enumerate(pipes)}
        self._has_writer = False
        self._guests: set[Connection] = set()
        self._last_call: Deadline | None = None
        #: Whether another process may have the channel.
        self.is_shared = False
        super().__init__(owner, origin, number, [*self._common, *(end for end, _ in pipes)])

    def has_unfinished(self) -> bool:
        """One who starts late must still get what was written, or learn of a death."""
        has_news = self._has_writer or self.state >= _core.BROKEN
        return has_news and bool(self._empty or self._guests)

    def _is_wanted(self) -> bool:
        if super()._is_wanted() or self._guests:
            return True
        if not self.is_shared or self.state != _core.CLOSED:
            return False
        self._last_call = self._last_call or Deadline(_LATECOMER_SECONDS)
        if not self._last_call.passed:
            return True
        _logger.warning(
            "%d reader(s) had not joined a channel %g s after its creator closed and dropped it, "
            "so its values are discarded. Keep the Channel until they have started to read.",
            len(self._empty),
            _LATECOMER_SECONDS,
        )
        return False

    def _watch(self) -> None:
        super()._watch()
        self._door.open(self._reactor, self._on_request, _log_refusal)

    def _on_request(self, guest: Connection, request: list[Any]) -> None:
        self._guests.add(guest)
        guest.on_lost = partial(self._on_guest_gone, guest)
        kind = request[0]
        seat = next((s for s in self._empty if (s == WRITER) == (kind == WriterSeat.role)), None)
        if kind == "close":
            self.arena.shut(0, _core.CLOSED)
        state = self.state
        may_drain = kind == ReaderSeat.role and self._has_writer and not self._left.is_set()
        if state != _core.OPEN and not may_drain:
            guest.send(["shut", state])
        elif seat is None:
            guest.send(["taken"])
        else:
            self._has_writer |= seat == WRITER
            watched = [self._watched[peer] for peer in _peers(self._route, seat)]
            guest.send(["seat", seat], [*self._common, *watched, self._empty.pop(seat)])

    def _on_guest_gone(self, guest: Connection) -> None:
        self._guests.discard(guest)
        self.tick()

    def tick(self) -> None:
        self._door.tick()
        super().tick()

    def _leave(self) -> None:
        self._door.close()
        for guest in self._guests:
            guest.close()
        for seat in self._empty:
            self.arena.mark_dead(seat)  # or a value held elsewhere would pin all that is queued
        for descriptor in (*self._common, *self._empty.values()):
            descriptor.close()
        self._guests.clear()
        self._empty.clear()
        super()._leave()


def _peers(route: Route, seat: int) -> Sequence[int]:
    """The seats whose lifelines this one watches."""
    if seat == WRITER:
        return route.readers
    return (WRITER,) if seat in route.readers else (WRITER, *route.readers)


def _log_refusal(error: OSError) -> None:
    _logger.warning("A process is waiting to join a channel: %s", error)


def ask_creator(origin: Origin, request: str) -> tuple[list[Any], list[Descriptor]]:
    try:
        sock, reply, descriptors = dial(origin.invitation, [request])
    except ConnectionError:
        raise origin.why_absent() from None
    except TimeoutError:
        raise ChannelError("the process that created the channel does not answer") from None
    sock.close()
    return reply, descriptors


_Seat = TypeVar("_Seat", ReaderSeat, WriterSeat)


def take_seat(kind: type[_Seat], owner: object, origin: Origin) -> _Seat:
    if (state := _endings.get((origin.invitation.name, kind.role))) is not None:
        raise _error_for(state, origin.route)
    reply, descriptors = ask_creator(origin, kind.role)
    if reply[0] == "shut":
        raise _error_for(reply[1], origin.route)
    if reply[0] == "taken" and kind is WriterSeat:
        raise ChannelError("another process writes to this channel, and it has one writer")
    if reply[0] == "taken":
        raise ChannelError(
            f"{len(origin.route.readers)} other process(es) read this channel already; "
            "create it with a larger num_readers"
        )
    try:
        seat = kind(owner, origin, reply[1], descriptors)
        seat.start()
    except BaseException as error:
        for descriptor in descriptors:
            descriptor.close()  # now, so that the others do not wait for us
        if isinstance(error, OSError):
            raise explain(error) from None
        raise
    return seat
