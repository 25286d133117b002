"""The links to members on other hosts, over the TCP transport.

Two members have a data connection each way, with a route for each lane, and a keepalive
connection. The higher rank makes all three.
"""

import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ...closing import CloseReason
from ...control import sockets
from ...transport.tcp.receiver import Inbound, Receiver
from ...transport.tcp.relay import Outbound, Relay
from ...transport.tcp.sender import Sender
from ..host.bridge import KEEPALIVE, SLOTS, Bridge
from ..host.group import HostGroup
from ..host.links import DIRECT, Link, direct_slots

__all__ = ["TcpBridge"]


class TcpBridge(Bridge):
    """`machines` has each rank's."""

    def __init__(self, group: HostGroup, machines: Sequence[str]) -> None:
        peers = [rank for rank, machine in enumerate(machines) if machine != machines[group.rank]]
        super().__init__(group, peers, direct_slots(group.size), direct_slots(group.size))
        #: The data connections, by peer and by the rank that sends.
        self._sockets: dict[tuple[int, int], socket.socket] = {}
        self._senders: list[Sender] = []
        self._half_closed: set[int] = set()
        self._relay: Relay[int] = Relay(self._on_connection_end)

    def _purposes_for(self, peer: int) -> Sequence[int]:
        return self._group.rank, peer, KEEPALIVE

    def _keep(self, peer: int, purpose: int, sock: socket.socket) -> None:
        if purpose == KEEPALIVE:
            super()._keep(peer, purpose, sock)
        else:
            self._sockets[peer, purpose] = sock
            sockets.prepare_for_data(sock, self._network.peer_timeout)

    def trim(self) -> None:
        super().trim()
        self._relay.wake()

    def _start_threads(self) -> None:
        for peer, ends in self._ends.items():
            sender, inbound = Sender(self._sockets[peer, self._group.rank]), []
            self._senders.append(sender)
            self._relay.add(peer, sender)
            for lane, end in enumerate(ends):
                # A send keeps its slot until the peer has received it, as on one host.
                consumer = self.links[peer][lane].reader if lane == DIRECT else None
                why_shut, on_delivered = partial(_why_shut, end), partial(self._on_delivered, end)
                window = None if consumer else SLOTS
                self._relay.forward(
                    Outbound(lane, end.reader, [sender], window, why_shut, on_delivered)
                )
                on_end = partial(self._on_reason, end)
                inbound.append(
                    Inbound(lane, end.writer, SLOTS, False, on_end=on_end, consumer=consumer)
                )
            self._relay.add(peer, Receiver(self._sockets[peer, peer], inbound))
        self._relay.start()

    def _on_reason(self, end: Link, reason: CloseReason) -> None:
        assert reason.peer is not None
        self._on_end(end, reason.peer)

    def _on_connection_end(self, peer: int, error: Exception) -> None:
        """The first to end may not be the one that has the peer's last messages."""
        if not isinstance(error, OSError):
            self._on_lost(peer, error)
        elif peer in self._half_closed:
            self._on_lost(peer)
        else:
            self._half_closed.add(peer)
            for purpose in (peer, self._group.rank):
                with suppress(OSError):
                    self._sockets[peer, purpose].shutdown(socket.SHUT_RDWR)

    def _on_lost(self, peer: int, error: Exception | None = None) -> None:
        super()._on_lost(peer, error)
        self._relay.drop(peer)

    def _bytes_in_flight(self) -> int:
        return sum(sender.uncredited_bytes for sender in self._senders)

    def _disconnect(self) -> None:
        self._relay.close()
        if not self._senders:  # or they are the relay's
            while self._sockets:
                self._sockets.popitem()[1].close()


def _why_shut(end: Link) -> CloseReason:
    """Only the ring's state has to cross."""
    return CloseReason("", peer=end.state())
