"""The links to members on other hosts, over the TCP transport.

Two members have a data connection each way, with a route for each lane, and a keepalive
connection. The higher rank makes all three.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from ...closing import CloseReason
from ...control import sockets
from ...control.connection import Connection
from ...control.group import Rendezvous
from ...control.monitor import PeerMonitor
from ...control.reactor import Reactor
from ...control.rendezvous import Leader, LeaderAddress, NetworkConfig, connect
from ...transport.tcp.receiver import Inbound, Receiver
from ...transport.tcp.relay import Outbound, Relay
from ...transport.tcp.sender import Sender
from ..host.bridge import SLOTS, Bridge
from ..host.group import HostGroup
from ..host.links import DIRECT, Link, direct_slots

__all__ = ["TcpBridge"]

#: A data connection is known by the rank that sends on it.
_KEEPALIVE = -1


class TcpBridge(Bridge):
    """`machines` has each rank's."""

    def __init__(self, group: HostGroup, machines: Sequence[str], network: NetworkConfig) -> None:
        peers = [rank for rank, machine in enumerate(machines) if machine != machines[group.rank]]
        super().__init__(group, peers, direct_slots(group.size), direct_slots(group.size))
        self._machines, self._network = machines, network
        self._sockets: dict[tuple[int, int], socket.socket] = {}
        self._senders: list[Sender] = []
        self._half_closed: set[int] = set()
        self._relay: Relay[int] = Relay(self._on_connection_end)

    def connect(self, rendezvous: Rendezvous) -> None:
        """The members of a host listen one after another, so that one port serves them all."""
        rank, machines = self._group.rank, self._machines
        own_round = machines[:rank].count(machines[rank])
        for round_ in range(max(map(machines.count, set(machines)))):
            is_called = round_ == own_round and rank < max(self.links)
            with self._listening(rendezvous) if is_called else nullcontext() as own:
                for peer, address in enumerate(rendezvous.gather(own)):
                    if address is not None and peer < rank and peer in self.links:
                        leader = LeaderAddress.from_wire(address)
                        for purpose in (rank, peer, _KEEPALIVE):
                            sock = connect(leader, ["connect", rank, purpose])[0]
                            self._keep(peer, purpose, sock)
                rendezvous.gather()

    @contextmanager
    def _listening(self, rendezvous: Rendezvous) -> Iterator[list[Any]]:
        def on_request(connection: Connection, request: list[Any]) -> None:
            self._keep(request[1], request[2], connection.detach(["welcome"]))

        def on_error(error: OSError) -> None:
            rendezvous.close(CloseReason.broken(f"rank {rendezvous.rank} could not join: {error}"))

        leader: Leader[int] = Leader(None, self._network)
        with ExitStack() as on_failure:
            on_failure.callback(leader.close)
            reactor = Reactor.serving(leader)
            on_failure.pop_all()
        try:
            reactor.call_soon(partial(leader.open, reactor, on_request, on_error))
            yield leader.address.to_wire()
        finally:
            reactor.call_soon(leader.close)
            reactor.call_soon(partial(reactor.dismiss, leader))

    def _keep(self, peer: int, purpose: int, sock: socket.socket) -> None:
        self._sockets[peer, purpose] = sock
        prepare = sockets.set_peer_timeout if purpose == _KEEPALIVE else sockets.prepare_for_data
        prepare(sock, self._network.peer_timeout)

    def watch(self, monitor: PeerMonitor[int]) -> None:
        for peer in self.links:
            if (keepalive := self._sockets.pop((peer, _KEEPALIVE), None)) is not None:
                monitor.watch(peer, keepalive, self._on_lost)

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
        self._on_break(peer, error)
        self._relay.drop(peer)
        for end in self._ends[peer]:
            self._on_delivered(end)

    def _bytes_in_flight(self) -> int:
        return sum(sender.uncredited_bytes for sender in self._senders)

    def _disconnect(self) -> None:
        self._relay.close()
        for peer, purpose in tuple(self._sockets):
            is_the_relays = purpose != _KEEPALIVE and self._senders
            if not is_the_relays and (sock := self._sockets.pop((peer, purpose), None)):
                sock.close()


def _why_shut(end: Link) -> CloseReason:
    """Only the ring's state has to cross."""
    return CloseReason("", peer=end.state())
