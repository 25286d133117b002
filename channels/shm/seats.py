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
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..control.connection import Connection
from ..control.descriptors import Descriptor, new_eventfd
from ..control.door import Door, Invitation, dial
from ..control.reactor import Reactor
from ..errors import ChannelBrokenError, ChannelClosedError, ChannelError
from . import _core, memory
from .mesh import Route

WRITER = 0
_SETTLE_SECONDS = 2.0

_logger = logging.getLogger("tensorwire")


class Seat:
    """One process's place. It keeps its `owner`, the Channel, alive until that is closed here."""

    def __init__(
        self, owner: object, route: Route, number: int, descriptors: Sequence[Descriptor]
    ) -> None:
        """`descriptors`: the arena, each seat's bell, the lifelines to watch, then its own."""
        memfd, *rest = descriptors
        seats = len(route.readers) + 2
        self._bells = tuple(_core.Bell(bell.fileno()) for bell in rest[:seats])
        self.arena = _core.Arena(memfd.fileno(), number, self._bells, memory.admit)
        self.bell = self._bells[number]
        self._route = route
        self._lifelines = rest[seats:]
        self._watched = dict(zip(_peers(route, number), self._lifelines, strict=False))
        self._owner: object | None = owner
        self._owner_ref = weakref.ref(owner)
        self._state = _core.OPEN
        self._left = threading.Event()
        #: Whether a shut channel still has something for this seat to do.
        self.has_unfinished: Callable[[], bool] = lambda: False

    def start(self) -> None:
        self._reactor = Reactor.serving(self)
        self._reactor.call_soon(self._watch)

    def _watch(self) -> None:
        for peer, lifeline in self._watched.items():
            self._reactor.watch(lifeline, partial(self._on_hang_up, peer))

    def _on_hang_up(self, peer: int) -> None:
        self._reactor.unwatch(self._watched[peer])
        self.arena.shut(0, _core.BROKEN + peer)  # unless it was closed first
        self.arena.mark_dead(peer)
        self.tick()

    def tick(self) -> None:
        if self._left.is_set():
            return
        self.arena.trim(memory.IDLE_SECONDS, self._route.keep_bytes)
        if self.state != _core.OPEN and not (self._owner_ref() and self.has_unfinished()):
            self._leave()

    def _leave(self) -> None:
        self.arena.leave()
        for bell in self._bells:
            bell.close()
        for lifeline in self._lifelines:
            self._reactor.unwatch(lifeline)
            lifeline.close()
        self._owner = None
        self._reactor.dismiss(self)
        self._left.set()

    @property
    def state(self) -> int:
        with suppress(_core.RingClosed):  # we leave only after seeing it shut
            self._state = self.arena.state(0)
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
        lost = self.state - _core.BROKEN
        self.review()
        if lost < 0:
            return ChannelClosedError("the channel is closed")
        who = "the writer" if lost == WRITER else f"reader {lost} of {len(self._route.readers)}"
        return ChannelBrokenError(
            f"{who} exited without closing the channel, or had not joined when its creator exited"
        )


class CreatorSeat(Seat):
    """Allocates the channel and hands out its seats."""

    def __init__(self, owner: object, route: Route) -> None:
        self._door = Door()
        self.invitation = self._door.invitation
        number = len(route.readers) + 1
        memfd = Descriptor(_core.create_arena(number + 1, ((route.capacity, route.readers),)))
        self._common = [memfd, *(new_eventfd() for _ in range(number + 1))]
        pipes = [[Descriptor(fd) for fd in os.pipe()] for _ in range(number)]
        self._empty = {seat: held for seat, (_, held) in enumerate(pipes)}
        self._has_writer = False
        self._guests: set[Connection] = set()
        super().__init__(owner, route, number, [*self._common, *(end for end, _ in pipes)])
        # What was written before the close must still reach a reader that starts late.
        self.has_unfinished = lambda: self._has_writer and bool(self._empty or self._guests)

    def _watch(self) -> None:
        super()._watch()
        self._door.open(self._reactor, self._on_request, _log_refusal)

    def _on_request(self, guest: Connection, request: list[Any]) -> None:
        self._guests.add(guest)
        guest.on_lost = partial(self._on_guest_gone, guest)
        kind = request[0]
        seat = next((s for s in self._empty if (s == WRITER) == (kind == "write")), None)
        if kind == "close":
            self.arena.shut(0, _core.CLOSED)
        if kind == "close" or (self.state != _core.OPEN and not self._has_writer):
            guest.send(["closed"])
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


def ask_creator(invitation: Invitation, request: str) -> tuple[list[Any], list[Descriptor]]:
    try:
        sock, reply, descriptors = dial(invitation, [request])
    except ConnectionError:
        raise ChannelClosedError(
            "the channel is closed, or the process that created it has exited or is on another host"
        ) from None
    except TimeoutError:
        raise ChannelError("the process that created the channel does not answer") from None
    sock.close()
    return reply, descriptors


def take_seat(owner: object, route: Route, invitation: Invitation, role: str) -> Seat:
    reply, descriptors = ask_creator(invitation, role)
    if reply[0] == "closed":
        raise ChannelClosedError("the channel is closed")
    if reply[0] == "taken" and role == "write":
        raise ChannelError("another process writes to this channel, and it has one writer")
    if reply[0] == "taken":
        raise ChannelError(
            f"{len(route.readers)} other process(es) read this channel already; "
            "create it with a larger num_readers"
        )
    return Seat(owner, route, reply[1], descriptors)
