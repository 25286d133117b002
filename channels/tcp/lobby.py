"""One process on each host gathers all that its parties need: their shared memory, and their
connections to other hosts. So a host listens on one port, and only while the mesh forms.

    1. Every host opens its lobby.    2. Each dials the hosts below it.    3. Parties collect.
"""

import os
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..control.connection import Connection
from ..control.descriptors import Descriptor
from ..control.door import Door, Invitation
from ..control.reactor import Reactor
from ..host import current_host
from ..shm.mesh import Share, provision, relay_of
from . import sockets
from .sockets import Endpoint, PortRange
from .wiring import LIFELINE, HostWiring, Key

_LEASH = "leash"


@dataclass(frozen=True)
class Terms:
    """What all hosts of one mesh agree on."""

    scope: str
    collector: int
    invitation: Invitation
    port_range: PortRange | None
    peer_timeout: float


@dataclass(frozen=True)
class Kit:
    """What one party is handed. Its descriptors are its share's, its relay's, and its keys'."""

    share: Share
    relay: Share | None = None
    keys: tuple[Key, ...] = ()


class Lobby:
    """Its methods are for any thread. A lobby that is not the collector's closes with that one."""

    _open: dict[str, "Lobby"] = {}  # noqa: RUF012

    def __init__(self, terms: Terms, wiring: HostWiring) -> None:
        self._terms, self._wiring = terms, wiring
        self._address = current_host().address()
        self._lock = threading.Lock()
        self._is_closed = False
        self._sockets: dict[Key, Descriptor] = {}
        #: Closed with the lobby, whoever still refers to them.
        self._descriptors = ExitStack()
        self._connections: list[Connection] = []
        self._waiting = set(wiring.keys)
        with ExitStack() as on_error:
            listener, self.endpoint = sockets.listen(self._address, terms.port_range)
            self._front = Door(terms.invitation, listener)
            on_error.callback(self._front.close)
            #: For this host's parties, unless the collector hands them their kits itself.
            self._side = Door()
            on_error.callback(self._side.close)
            on_error.callback(self._descriptors.close)
            self._memory = provision(wiring.routes, terms.collector, terms.scope, self._descriptors)
            self.kits = {party: self._kit(party) for party in wiring.keys}
            self._reactor = Reactor.serving(self)
            on_error.callback(self.close)
            self._open[terms.scope] = self
            self._reactor.call_soon(self._open_doors)
            on_error.pop_all()
        self.invitation = self._side.invitation

    @classmethod
    def of(cls, scope: str) -> "Lobby":
        if (lobby := cls._open.get(scope)) is None:
            raise ConnectionAbortedError("this host's part of the graph was given up, or restarted")
        return lobby

    @classmethod
    def close_if_open(cls, scope: str) -> None:
        if (lobby := cls._open.get(scope)) is not None:
            lobby.close()

    def _kit(self, party: int) -> Kit:
        relay = self._memory.get(relay_of(party), (None,))[0]
        return Kit(self._memory[party][0], relay, tuple(self._wiring.keys[party]))

    def follow(self, collectors: Endpoint) -> None:
        """Close when the collector's lobby does, or its host is lost."""
        sock = self._reach(collectors, [_LEASH])
        sockets.make_lifeline(sock, self._terms.peer_timeout)
        self._reactor.call_soon(partial(self._hold_leash, sock))

    def dial(self, endpoints: Mapping[int, Endpoint]) -> None:
        for key, host in self._wiring.peers.items():
            if host < self._wiring.host:
                with self._reach(endpoints[host], list(key)) as sock:
                    self._keep(key, sock)

    def _reach(self, endpoint: Endpoint, request: list[Any]) -> socket.socket:
        terms = self._terms
        return sockets.reach(
            endpoint, terms.invitation, request, self._address, terms.peer_timeout
        )[0]

    def _keep(self, key: Key, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if key[0] == LIFELINE:
            sockets.make_lifeline(sock, self._terms.peer_timeout)
        with self._lock:
            if not self._is_closed:
                self._sockets[key] = Descriptor.opened(os.dup, sock.fileno())
                self._descriptors.callback(self._sockets[key].close)

    def take(self, party: int) -> list[Descriptor]:
        """Once every host has dialled. The descriptors close with the lobby."""
        if self._is_closed:
            raise ConnectionAbortedError("a host's part of the graph was given up")
        self._waiting.remove(party)
        own, relays = (self._memory.get(p, (None, []))[1] for p in (party, relay_of(party)))
        return [*own, *relays, *map(self._sockets.__getitem__, self._wiring.keys[party])]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._open.pop(self._terms.scope, None)
        self._reactor.call_soon(self._close_doors)

    # On the reactor's thread.

    def _open_doors(self) -> None:
        if not self._is_closed:
            self._front.open(self._reactor, self._on_host, self._on_error)
            self._side.open(self._reactor, self._on_party, self._on_error)

    def tick(self) -> None:
        self._front.tick()
        self._side.tick()

    def _on_error(self, _error: OSError) -> None:
        self.close()  # and whoever is dialling says that it cannot reach us

    def _on_host(self, connection: Connection, request: list[Any]) -> None:
        key: Any = tuple(request)
        if key == (_LEASH,):
            self._connections.append(connection)
            connection.send(["welcome"])
            return
        try:
            if key in self._wiring.peers:
                self._keep(key, connection.socket)
                connection.send(["welcome"])
        finally:
            connection.close()

    def _on_party(self, connection: Connection, request: list[Any]) -> None:
        self._connections.append(connection)
        try:
            connection.send(["welcome"], self.take(request[1]))
        except (LookupError, ConnectionError):
            connection.close()

    def _hold_leash(self, sock: socket.socket) -> None:
        leash = Connection(self._reactor, sock)
        leash.on_lost = self.close
        self._connections.append(leash)
        if self._is_closed:
            self._close_doors()

    def _close_doors(self) -> None:
        self._front.close()
        self._side.close()
        while self._connections:
            self._connections.pop().close()
        self._descriptors.close()
        self._reactor.dismiss(self)


os.register_at_fork(after_in_child=Lobby._open.clear)
