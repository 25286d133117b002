"""Who sits where in a shared-memory channel, and how each learns that another has gone.

Seat 0 writes, seats 1 to n read, and seat n + 1 is the creator's, which hands out the others.
Each seat has a lifeline: a pipe whose writing end only its occupant holds. It hangs up when the
occupant leaves or dies, or when the creator goes with the seat still empty, so no wait depends
on a process that can never come.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .._native import _core
from ..codec import Encoder, Fetchable, release_dropped
from ..control.connection import Connection
from ..control.descriptors import Descriptor, explain, new_eventfd
from ..control.listener import Listener, dial
from ..errors import ChannelError
from ..transport.shm import memory
from ..transport.shm.mesh import Route
from .endpoints import WRITER, CreatorSeat, Origin, ReaderSeat, Seat, WriterSeat, log_refusal


class _InArena(Seat):
    def __init__(
        self, owner: object, origin: Origin, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        """`descriptors`: the arena, each seat's notifier, the lifelines to watch, then its own."""
        super().__init__(owner, origin)
        memfd, *rest = descriptors
        seats = len(origin.route.readers) + 2
        self._notifiers = tuple(_core.Notifier(notifier.fileno()) for notifier in rest[:seats])
        self.arena = _core.Arena(memfd.fileno(), number, self._notifiers, memory.admit)
        self.notifier = self._notifiers[number]
        self._watched = dict(zip(_peers(self._route, number), rest[seats:], strict=False))
        self._own_lifeline = rest[seats + len(self._watched) :]
        self._present: set[int] | None = None  # until the lifelines are watched
        self._state = _core.OPEN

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
        if self._may_leave():
            self._leave()

    def _leave(self) -> None:
        self._remember_ending()
        self.arena.leave()
        for notifier in self._notifiers:
            notifier.close()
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


class SharedWriter(_InArena, WriterSeat):
    def __init__(
        self, owner: object, origin: Origin, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        super().__init__(owner, origin, number, descriptors)
        self.ring = _core.RingWriter(self.arena, 0, self._route.queued_bytes)
        self.encoder = Encoder(len(self._route.readers), origin.credentials.name)

    def _retire(self) -> None:
        # References that were sent are kept for as long as any reader could still read them.
        if not (self.encoder.registered and self._present):
            super()._retire()
            self.encoder.expire()


class SharedReader(_InArena, ReaderSeat):
    def __init__(
        self, owner: object, origin: Origin, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        super().__init__(owner, origin, number, descriptors)
        self.ring = _core.RingReader(self.arena, 0, Fetchable)

    def has_unfinished(self) -> bool:
        return self.ring.sequence is not None

    def tick(self) -> None:
        super().tick()
        release_dropped()


class SharedCreator(_InArena, CreatorSeat):
    """Allocates the channel and hands out its seats."""

    def __init__(self, owner: object, route: Route) -> None:
        self._listener = Listener()
        origin = Origin.here(route, self._listener.credentials)
        number = len(route.readers) + 1
        memfd = Descriptor(_core.create_arena(number + 1, ((route.capacity, route.readers),)))
        self._common = [memfd, *(new_eventfd() for _ in range(number + 1))]
        pipes = [[Descriptor(fd) for fd in os.pipe()] for _ in range(number)]
        self._empty = {seat: held for seat, (_, held) in enumerate(pipes)}
        self._has_writer = False
        self._guests: set[Connection] = set()
        super().__init__(owner, origin, number, [*self._common, *(end for end, _ in pipes)])

    def has_unfinished(self) -> bool:
        """One who starts late must still get what was written, or learn of a death."""
        has_news = self._has_writer or self.state >= _core.BROKEN
        return has_news and bool(self._empty or self._guests)

    def _is_wanted(self) -> bool:
        return super()._is_wanted() or bool(self._guests) or self._awaits_latecomers(self._empty)

    def _watch(self) -> None:
        super()._watch()
        self._listener.open(self._reactor, self._on_request, log_refusal)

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
        self._listener.tick()
        super().tick()

    def _leave(self) -> None:
        self._listener.close()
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


def ask_creator(origin: Origin, request: str) -> tuple[list[Any], list[Descriptor]]:
    try:
        sock, reply, descriptors = dial(origin.credentials, [request])
    except ConnectionError:
        raise origin.why_absent() from None
    except TimeoutError:
        raise ChannelError("the process that created the channel does not answer") from None
    sock.close()
    return reply, descriptors


def take_seat(role: str, owner: object, origin: Origin) -> Seat:
    origin.check_not_left(role)
    reply, descriptors = ask_creator(origin, role)
    origin.check_seated(role, reply)
    kind = SharedWriter if role == WriterSeat.role else SharedReader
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
