"""A party's attachment to a mesh that spans hosts. Its routes have the same ends as on one host."""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from ...control import tls
from ...control.descriptors import Descriptor, not_inherited
from ...control.listener import Credentials
from ...control.monitor import PeerMonitor
from ...control.reactor import Reactor
from ...waiting import Event
from ..shm.mesh import Mesh, Route
from . import records
from .host_setup import EndpointSpec
from .receiver import Inbound, Receiver
from .relay import Outbound, Relay
from .sender import Sender
from .wiring import CONTROL, KEEPALIVE, Key, local_route, remote_route
from .writer import TcpWriter


def attach(
    spec: EndpointSpec,
    descriptors: Sequence[Descriptor],
    routes: Iterable[Route],
    home: Mesh | None = None,
    may_be_home: bool = False,
) -> Mesh:
    if not spec.keys:
        return Mesh(spec.share, descriptors, home, may_be_home)
    return NetworkMesh(spec, descriptors, routes, home, may_be_home)


def _ignore(*_: object) -> None:
    pass


class NetworkMesh(Mesh):
    """`routes` has at least those that this party writes or reads."""

    def __init__(
        self,
        spec: EndpointSpec,
        descriptors: Sequence[Descriptor],
        routes: Iterable[Route],
        home: Mesh | None = None,
        may_be_home: bool = False,
    ) -> None:
        own = spec.share.descriptor_count
        ends = own + (spec.relay.descriptor_count if spec.relay else 0)
        #: This process's attachment as a second party, which its relay reads and writes as.
        self._relay_mesh: Mesh | None = None
        self._relay: Relay[int] | None = None
        self._has_fast_path = False
        self._has_left = Event()
        #: Held to shut down or close the sockets of the next two, which are by peer.
        self._lock = threading.Lock()
        self._senders: dict[int, Sender] = {}
        self._incoming: dict[int, socket.socket] = {}
        #: By the party at the other end. Whoever takes one out closes it.
        self.controls: dict[int, socket.socket] = {}
        #: By the pair of hosts.
        self._keepalives: dict[tuple[int, int], socket.socket] = {}
        self._monitor: PeerMonitor[tuple[int, int]] | None = None
        self._on_break: Callable[[int, Exception], None] = _ignore
        super().__init__(spec.share, descriptors[:own], home, may_be_home)
        try:
            tls.check_agreement("the rest of the graph", spec.credentials is not None)
            for key, descriptor in zip(spec.keys, descriptors[ends:], strict=True):
                self._adopt(key, descriptor, spec.credentials)
            if spec.relay is not None:  # now, so that a lack of descriptors fails the compile
                self._relay_mesh = Mesh(spec.relay, descriptors[own:ends])
                self._relay = Relay(self._report)
                self._fill_relay(self._relay, self._relay_mesh, [r for r in routes if r.remote])
                if home is None:  # or else the notifier is not this mesh's alone
                    self._relay.open_fast_path(self.notifier, self.party != spec.share.driver)
                    self._has_fast_path = True
        except BaseException:
            self.leave()
            self.close()
            raise

    def _adopt(self, key: Key, descriptor: Descriptor, credentials: Credentials | None) -> None:
        kind, one, other = key
        is_client = one == self.party
        context = tls.context(not is_client) if credentials and kind != KEEPALIVE else None
        sock = not_inherited(socket.socket())  # first, as Ctrl-C would leak a bare duplicate
        os.dup2(descriptor.fileno(), sock.fileno(), inheritable=False)
        if credentials and context:
            # A TLS session cannot leave the process that dialled, so the parties start their own.
            # It is completed in use, as the peer may not have joined yet.
            sock.setblocking(False)
            ours, theirs = (
                credentials.proof(b"client" if role else b"listener", repr(key).encode())
                for role in (is_client, not is_client)
            )
            sock = tls.TlsSocket(sock, context, (ours, theirs))
        peer = other if one == self.party else one
        if kind == CONTROL:
            self.controls[peer] = sock
        elif kind == KEEPALIVE:
            self._keepalives[one, other] = sock
        elif one == self.party:
            self._senders[peer] = Sender(sock)
        else:
            self._incoming[peer] = sock

    def _fill_relay(self, relay: Relay[int], mesh: Mesh, routes: list[Route]) -> None:
        inbound: dict[int, list[Inbound]] = defaultdict(list)
        for route in routes:
            for readers in route.remote:
                if readers[0] == self.party:
                    ring = mesh.ring_writer(remote_route(route, readers))
                    inbound[route.writer].append(
                        Inbound(route.id, ring, route.capacity, route.tolerates_loss, len(readers))
                    )
        self._some_peer = next(iter(self._incoming or self._senders))
        for peer in list(self._incoming):
            relay.add(peer, Receiver(self._incoming[peer], inbound[peer]))
            del self._incoming[peer]
        if self.party != self._share.driver:
            return
        senders = dict(self._senders)
        for peer, sender in senders.items():
            relay.add(peer, sender)
            del self._senders[peer]
        for route in routes:
            if route.writer == self.party:
                reader = mesh.ring_reader(local_route(route, self.party), records.Tracked)
                own = [senders[readers[0]] for readers in route.remote]
                relay.forward(Outbound(route.id, reader, own, route.capacity))

    def start(
        self,
        reactor: Reactor,
        on_break: Callable[[int, Exception], None],
        on_host_lost: Callable[[tuple[int, int]], None],
    ) -> None:
        """On the reactor's thread, as `close` must then be, and `on_host_lost` is. `on_break` is
        called on any thread, with the peer of a data connection that has ended."""
        self._monitor, self._on_break = PeerMonitor(reactor), on_break
        for hosts, keepalive in self._keepalives.items():
            self._monitor.watch(hosts, keepalive, on_host_lost)
        if self._relay is not None and not self._has_left.is_set():
            try:
                self._relay.start()
            except RuntimeError as error:
                self._report(self._some_peer, error)

    def _report(self, peer: int, error: Exception) -> None:
        if not self._has_left.is_set():
            self._on_break(peer, error)

    def ring_writer(self, route: Route) -> Any:
        local = local_route(route, self._share.driver)
        ring = super().ring_writer(local) if local.readers else None
        if not route.remote:
            return ring
        if self.party == self._share.driver:
            assert ring is not None
            ring.is_relayed = self._has_fast_path
            return ring
        senders = {readers[0]: self._senders[readers[0]] for readers in route.remote}
        for sender in senders.values():
            sender.add_route(route.id, route.capacity)
        return TcpWriter(route.id, ring, senders, self._report, self._has_left)

    def is_receiving(self, ending: int | None) -> bool:
        """Whether a message is on its way into a ring, or the peer `ending` can still send one."""
        return self._relay is not None and self._relay.is_receiving(ending)

    def tidy(self) -> None:
        if self._relay_mesh is not None:
            self._relay_mesh.tidy()
        super().tidy()

    def mark_dead(self, party: int) -> None:
        super().mark_dead(party)
        if self._relay_mesh is not None and party != self.party:
            self._relay_mesh.mark_dead(party)

    def leave(self) -> None:
        self._has_left.set()
        super().leave()
        if self._relay_mesh is not None:
            self._relay_mesh.leave()
        if self._relay is not None:
            self._relay.close()
        self.stop_sending()

    def stop_sending(self) -> None:
        self._has_left.set()
        with self._lock:
            for sender in self._senders.values():
                with suppress(OSError):
                    sender.socket.shutdown(socket.SHUT_RDWR)  # which wakes a writer that waits

    def close(self) -> None:
        self._on_break = _ignore
        if self._monitor is not None:
            self._monitor.close()
        with self._lock:
            for sender in self._senders.values():
                sender.socket.close()
        for sockets in (self._incoming, self._keepalives, self.controls):
            while sockets:
                sockets.popitem()[1].close()
