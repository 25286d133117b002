"""The creator of a TcpChannel. It introduces the writer to the readers, passes on a close or a
death, and stands in for a writer that has finished before some of its readers joined."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._native import _core
from ..control import sockets
from ..control.connection import Connection
from ..control.listener import Listener
from ..control.sockets import Endpoint, PortRange
from ..transport.shm.mesh import Route
from .endpoints import (
    SETTLE_SECONDS,
    WRITER,
    CreatorSeat,
    Ending,
    Origin,
    ReaderSeat,
    WriterSeat,
    log_refusal,
    occupant,
)
from .intake import Intake
from .links import CREATOR, LINK_REQUESTS, Link, Porch, TcpOrigin
from .outbox import Outbox
from .tcp_endpoints import NetworkSeat, cannot_receive, warning_if_long


class _Estate(Outbox):
    """What the writer has left with the creator. Its ending is settled and its values may still be
    arriving, so a reader that closes or is lost must not shut it for the others."""

    def __init__(
        self, origin: TcpOrigin, on_change: Callable[[], None], on_loss: Callable[[Ending], None]
    ) -> None:
        super().__init__(origin, on_change)
        self._on_loss = on_loss

    def shut(self, ending: Ending) -> None:
        if ending.state >= _core.BROKEN:
            self._on_loss(ending)

    def complete(self, ending: Ending) -> None:
        super().shut(ending)


class TcpCreator(NetworkSeat, CreatorSeat):
    def __init__(
        self, owner: object, route: Route, address: str, ports: PortRange | None, timeout: float
    ) -> None:
        listener, endpoint = sockets.listen(address, ports)
        self._listener = Listener(bound=listener)
        here = vars(Origin.here(route, self._listener.credentials))
        super().__init__(
            owner, TcpOrigin(**here, endpoint=endpoint, port_range=ports, peer_timeout=timeout)
        )
        self._porch = Porch(CREATOR, timeout)
        self._endings: list[Ending] = []
        self._empty = dict.fromkeys(route.readers)
        self._has_writer = self._has_told = False
        self._members: dict[int, Connection] = {}
        #: Readers that may still be waiting for a call.
        self._waiting: dict[int, Endpoint] = {}
        #: Processes without a seat, whose close has not reached the writer yet.
        self._closers: list[Connection] = []
        #: What the writer has left here, and for which readers.
        self._outbox: _Estate | None = None
        self._intake: Intake | None = None
        self._heirs: set[int] = set()
        #: Endings that name an heir, which has yet to be told.
        self._lost_heirs: deque[Ending] = deque()

    @property
    def ending(self) -> Ending:
        return self._endings[0] if self._endings else Ending(_core.OPEN)

    def _shut(self, ending: Ending) -> None:
        """On any thread. The first ending stands."""
        if not self._endings:
            self._endings.append(ending)
        self.review()

    def _watch(self) -> None:
        if not self._left.is_set():
            self._listener.open(self._reactor, self._on_request, log_refusal)

    def _on_request(self, guest: Connection, request: list[Any]) -> None:
        kind = request[0]
        may_drain = kind == ReaderSeat.role and self._has_writer
        if kind in LINK_REQUESTS:
            if (link := self._porch.admit(guest, request)) is not None:
                self._stand_in(link, request[2])
        elif kind == "close":
            self._closers.append(guest)
            self._reactor.call_later(SETTLE_SECONDS, self._answer_closers)
            self._shut(Ending(_core.CLOSED))
        elif self.state != _core.OPEN and not may_drain:
            _answer(guest, ["shut", *self.ending])
        elif kind == WriterSeat.role and not self._has_writer:
            self._seat_writer(guest)
        elif kind == ReaderSeat.role and self._empty:
            self._seat_reader(guest, Endpoint(*request[1:]))
        else:
            _answer(guest, ["taken"])
        self.review()

    def _seat_writer(self, guest: Connection) -> None:
        self._has_writer = True
        for reader in self._members.values():
            reader.send(["writer"])
        self._seat(guest, WRITER, [["reader", seat, *at] for seat, at in self._waiting.items()])

    def _seat_reader(self, guest: Connection, endpoint: Endpoint) -> None:
        seat = next(iter(self._empty))
        self._waiting[seat] = endpoint
        del self._empty[seat]
        if WRITER in self._members:
            self._members[WRITER].send(["reader", seat, *endpoint])
        self._feed_heirs()  # first: once it has its seat, a close here must wait for it
        self._seat(guest, seat, self._has_writer)

    def _seat(self, guest: Connection, seat: int, news: Any) -> None:
        address = "unknown"
        with suppress(OSError):  # it has gone already, and `on_lost` will say so
            address = guest.socket.getpeername()[0]
            guest.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets.set_peer_timeout(guest.socket, self.origin.peer_timeout)
        self._members[seat] = guest
        guest.on_message = lambda message: self._shut(Ending(*message[1:]))
        guest.on_lost = partial(self._on_lost, seat, address)
        guest.send(["seat", seat, news])

    def _on_lost(self, seat: int, address: str) -> None:
        del self._members[seat]
        self._waiting.pop(seat, None)
        self._shut(self.origin.loss_of(seat, address))  # unless it was shut first

    def _stand_in(self, link: Link, heirs: list[int]) -> None:
        try:
            self._outbox = outbox = _Estate(self.origin, self._tick_soon, self._on_heir_lost)
            self._intake = Intake(self.origin, link, outbox.ring, lambda: 0, outbox.complete)
            self._heirs = set(heirs)
        except (OSError, RuntimeError) as error:
            link.close()
            self._endings.insert(0, cannot_receive(error))
        self._feed_heirs()

    def _feed_heirs(self) -> None:
        if self._outbox is not None:
            for seat in self._heirs.intersection(self._waiting):
                self._outbox.feed(seat, self._waiting.pop(seat))

    def _on_heir_lost(self, ending: Ending) -> None:
        """On any thread. A reader that could not be called would wait for ever."""
        self._lost_heirs.append(ending)
        self._tick_soon()

    def _tell_lost_heirs(self) -> None:
        while self._lost_heirs:
            ending = self._lost_heirs[0]
            if (reader := self._members.get(ending.state - _core.BROKEN)) is not None:
                reader.send(["end", *ending])
            self._lost_heirs.popleft()

    def _catch_up(self) -> None:
        self._listener.tick()
        self._tell_lost_heirs()
        if self.state == _core.OPEN:
            return
        if WRITER in self._members:
            if not self._has_told:
                self._has_told = True
                self._members[WRITER].send(["shut", *self.ending])
            return
        # A reader that the writer called pays no heed. Any other has missed what was written.
        is_loss = self._has_writer and self.state == _core.CLOSED
        while self._waiting:
            reader = self._members[self._waiting.popitem()[0]]
            reader.send(["end", *(_VALUES_LOST if is_loss else self.ending)])
        self._answer_closers()
        self._settled.set()

    def _answer_closers(self) -> None:
        while self._closers:
            _answer(self._closers.pop(), ["shut", *self.ending])

    def _is_busy(self) -> bool:
        is_sending = self._outbox is not None and bool(self._outbox.sending)
        # In this order, as an heir is listed as lost before its sending ends.
        return is_sending or WRITER in self._members or bool(self._lost_heirs or self._waiting)

    def has_unfinished(self) -> bool:
        """One who starts late must still get what was written, or learn of a death."""
        has_news = self._has_writer or self.state >= _core.BROKEN
        return self._is_busy() or (has_news and bool(self._empty))

    def _is_wanted(self) -> bool:
        return self._is_busy() or super()._is_wanted() or self._awaits_latecomers(self._empty)

    def _give_up(self) -> None:
        self._listener.close()
        self._porch.close()
        self._answer_closers()
        self._empty.clear()
        while self._members:
            self._members.popitem()[1].close()
        if self._outbox is not None:
            self._outbox.leave()

    def _retire(self) -> None:
        if self._outbox is None or not self._outbox.serving:
            if self._intake is not None:
                self._intake.stop()
            super()._retire()

    def close(self) -> None:
        self._owner = None
        self._shut(Ending(_core.CLOSED))

    def wait_until_left(self) -> None:
        if not self._can_wait():
            return
        self._settled.wait(SETTLE_SECONDS)
        if self._outbox is not None and self._outbox.sending:
            with warning_if_long("Closing", partial(self._name_awaited, self._outbox)):
                self._outbox.wait_until_sent()
        super().wait_until_left()

    def _name_awaited(self, outbox: Outbox) -> str:
        names = [occupant(seat, self._route) for seat in sorted(outbox.sending)]
        has_arrived = outbox.ending.state != _core.OPEN
        return f"its values to reach {', '.join(names)}" if has_arrived else "the writer's values"


_VALUES_LOST = Ending(
    _core.BROKEN + WRITER,
    "the writer exited, or could not reach this reader, before it had sent its values",
)


def _answer(guest: Connection, reply: list[Any]) -> None:
    guest.send(reply)
    guest.close()
