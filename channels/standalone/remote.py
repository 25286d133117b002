"""How a reader that does not share the writer's memory gets its values.

A process that has the ring acts as that reader there, and relays each message to a ring in the
reader's process. A message keeps its room in the first ring until it is read from the second, so
the channel is full exactly when it would be on one host. The sending side dials, twice: a keepalive
connection, and then a data connection.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from .._native._core import Arena, RingReader
from ..closing import CloseReason
from ..control import sockets
from ..control.connection import Connection
from ..control.descriptors import explain
from ..control.monitor import PeerMonitor
from ..control.reactor import Reactor
from ..control.rendezvous import connect
from ..transport.tcp import records
from ..transport.tcp.receiver import Inbound, Receiver
from ..transport.tcp.relay import Outbound, Relay
from ..transport.tcp.sender import Sender
from ..transport.tcp.wiring import DATA, KEEPALIVE
from ..waiting import Event
from .origin import Origin
from .ring import CLOSED, WRITER, ChannelRing, loss_of, name_member

#: In place of a reader's number, when the values go to the creator.
CREATOR = -1


class _Connections:
    """Each peer's data and keepalive connections. For the reactor's thread, as `on_change` is."""

    def __init__(
        self, origin: Origin, ring: ChannelRing, reactor: Reactor, on_change: Callable[[], None]
    ) -> None:
        self._origin, self._ring, self._reactor = origin, ring, reactor
        self._on_change = on_change
        self._monitor: PeerMonitor[int] = PeerMonitor(reactor)
        self._relay: Relay[int] | None = None
        self._addresses: dict[int, str] = {}

    def _add(self, peer: int, end: Sender | Receiver, keepalive: socket.socket) -> Relay[int]:
        """If it raises, the sockets are still the caller's."""
        sockets.prepare_for_data(end.socket, self._origin.address.peer_timeout)
        sockets.set_peer_timeout(keepalive, self._origin.address.peer_timeout)
        if self._relay is None:
            relay: Relay[int] = Relay(partial(self._soon, self._lose))
            try:
                relay.start()
            except RuntimeError:
                relay.close()
                raise
            self._relay = relay
        self._relay.add(peer, end)
        self._monitor.watch(peer, keepalive, self._lose)
        return self._relay

    def _soon(self, call: Callable[..., None], *arguments: Any) -> None:
        self._reactor.call_soon(partial(call, *arguments))

    def _lose(self, peer: int, error: Exception | None = None) -> None:
        if error is None or isinstance(error, OSError):
            self._end(peer, loss_of(peer, self._origin.route, self._addresses[peer]))
        else:
            self._fail(peer, error)

    def _fail(self, peer: int, error: Exception) -> None:
        cause = explain(error) if isinstance(error, OSError) else error
        what = "the writer's values cannot be received"
        if peer != WRITER:
            what = f"{name_member(peer, self._origin.route)} exited, or cannot be sent to"
        self._end(peer, CloseReason.broken(f"{what}: {cause}", peer))

    def _end(self, peer: int, reason: CloseReason) -> None:
        """The connections are of no more use. The reason counts only if it is the first."""
        self._monitor.forget(peer)
        if self._relay is not None:
            self._relay.drop(peer)
        self._on_change()

    def close(self) -> None:
        self._monitor.close()
        if self._relay is not None:
            self._relay.close()
            self._relay = None


class Uplink(_Connections):
    """The sending side, for any number of readers."""

    def __init__(
        self,
        origin: Origin,
        ring: ChannelRing,
        reactor: Reactor,
        on_change: Callable[[], None],
        on_reader_gone: Callable[[CloseReason], None],
    ) -> None:
        """`on_reader_gone` hears of a reader that closes, or is lost before it has every value."""
        super().__init__(origin, ring, reactor, on_change)
        self._on_reader_gone = on_reader_gone
        #: The readers whose processes do not have all the values yet.
        self.sending: dict[int, Arena | None] = {}
        self.all_sent = Event()
        self.all_sent.set()
        #: Those, and the readers that may yet fetch references.
        self.serving: set[int] = set()
        #: A reader that is given up leaves the ring. That must not pass for the end of the values.
        self._given_up: dict[int, CloseReason] = {}

    def serve(self, reader: int, endpoint: sockets.Endpoint, request: list[Any]) -> None:
        """The request starts with the number of whoever should be at the endpoint."""
        self.all_sent.clear()
        self.sending[reader], self._addresses[reader] = None, endpoint.address
        self.serving.add(reader)
        dial = partial(self._dial, reader, endpoint, request)
        try:
            self.sending[reader] = self._ring.attach(reader)
            threading.Thread(target=dial, name="tensorwire-dial", daemon=True).start()
        except (OSError, RuntimeError) as error:
            self._soon(self._fail, reader, error)

    def _dial(self, reader: int, endpoint: sockets.Endpoint, request: list[Any]) -> None:
        address = replace(self._origin.address, machine="", endpoint=endpoint)
        may_be_paused = self._origin.may_be_alive if request[0] == CREATOR else lambda: True
        try:
            with ExitStack() as on_error:
                keepalive, data = (
                    on_error.enter_context(connect(address, [kind, *request], may_be_paused)[0])
                    for kind in (KEEPALIVE, DATA)
                )
                on_error.pop_all()
        except Exception as error:
            self._soon(self._fail, reader, error)
        else:
            self._soon(self._forward, reader, data, keepalive)

    def _forward(self, reader: int, data: socket.socket, keepalive: socket.socket) -> None:
        arena, sender = self.sending[reader], Sender(data)
        assert arena is not None
        outbound = Outbound(0, RingReader(arena, 0, records.Tracked), [sender], capacity=None)
        outbound.why_shut = lambda: self._given_up.get(reader) or self._ring.reason or CLOSED
        outbound.on_delivered = partial(self._soon, self._finish_sending, reader)
        outbound.on_close_request = partial(self._soon, self._on_reader_gone, CLOSED)
        try:
            self._add(reader, sender, keepalive).forward(outbound)
        except (OSError, RuntimeError) as error:
            data.close()
            keepalive.close()
            self._fail(reader, error)

    def _finish_sending(self, reader: int) -> None:
        if (arena := self.sending.pop(reader, None)) is not None:
            arena.leave()
        if not self.sending:
            self.all_sent.set()
        self._on_change()

    def _end(self, peer: int, reason: CloseReason) -> None:
        if peer in self.sending:
            self._given_up[peer] = reason
            self._on_reader_gone(reason)
        self.serving.discard(peer)
        super()._end(peer, reason)
        self._finish_sending(peer)

    def name_awaited(self) -> str:
        route = self._origin.route
        return ", ".join(name_member(reader, route) for reader in sorted(self.sending))


class Downlink(_Connections):
    """The receiving side. It writes a private ring, and shuts it after the last value."""

    _keepalive: socket.socket | None = None
    _receiver: Receiver | None = None
    is_connected = False

    def accept(
        self, connection: Connection, request: list[Any], own: int, consumer: RingReader | None
    ) -> None:
        """`own` is this process's number. Its port may have been another reader's."""
        if request[0] not in (KEEPALIVE, DATA) or request[1] != own or self.is_connected:
            connection.close()
            return
        sock = connection.detach(["welcome"])
        keepalive, self._keepalive = self._keepalive, None
        if request[0] == KEEPALIVE or keepalive is None:
            self._keepalive = sock
            if keepalive is not None:
                keepalive.close()
            return
        self.is_connected, self._addresses[WRITER] = True, peer_address(sock)
        ring = self._ring
        inbound = Inbound(0, ring.open_writer(), ring.route.capacity, tolerates_loss=False)
        inbound.on_end, inbound.consumer = self._on_end, consumer
        try:
            self._add(WRITER, receiver := Receiver(sock, [inbound]), keepalive)
            self._receiver = receiver
        except (OSError, RuntimeError) as error:
            sock.close()
            keepalive.close()
            self._fail(WRITER, error)

    def send_credits(self) -> None:
        if self._relay is not None:
            self._relay.wake()

    def request_close(self) -> None:
        if self._relay is not None and self._receiver is not None:
            self._relay.request_close(self._receiver, 0)
            self._receiver = None

    def _on_end(self, reason: CloseReason) -> None:
        """The connections stay, as the writer keeps references for as long as they do."""
        self._ring.shut(reason)
        self._soon(self._on_change)

    def _end(self, peer: int, reason: CloseReason) -> None:
        self._ring.shut(reason)
        super()._end(peer, reason)

    def close(self) -> None:
        super().close()
        self._receiver = None
        if self._keepalive is not None:
            self._keepalive.close()


def peer_address(sock: socket.socket) -> str:
    with suppress(OSError):  # it has gone already, and reading will say so
        return "this one" if sock.family == socket.AF_UNIX else str(sock.getpeername()[0])
    return "unknown"
