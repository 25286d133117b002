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

from ...control import sockets
from ...control.connection import Connection
from ...control.descriptors import Descriptor, explain
from ...control.listener import Credentials, Listener
from ...control.reactor import Reactor
from ...control.sockets import Endpoint, PortRange
from ...platform import current_host
from ..shm.mesh import Share, provision, relay_of
from .wiring import KEEPALIVE, HostWiring, Key

_LEASH, _FAILED = "leash", "failed"


@dataclass(frozen=True)
class Terms:
    """What all hosts of one mesh agree on."""

    namespace: str
    driver: int
    credentials: Credentials
    port_range: PortRange | None
    peer_timeout: float


@dataclass(frozen=True)
class EndpointSpec:
    """What one party is handed. Its descriptors are its share's, its relay's, and its keys'."""

    share: Share
    relay: Share | None = None
    keys: tuple[Key, ...] = ()


class Lobby:
    """Its methods are for any thread. A lobby that is not the driver's closes with that one."""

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
        self._listeners: list[Listener] = []
        self._leash: Connection | None = None
        self._reactor: Reactor | None = None
        #: In the driver's lobby: why some lobby turned its callers away. They cannot tell.
        self.error: OSError | None = None
        self._open[terms.namespace] = self
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _set_up(self) -> None:
        terms, wiring = self._terms, self._wiring
        listener, self.endpoint = sockets.listen(self._address, terms.port_range)
        self._descriptors.callback(listener.close)
        self._listeners.append(Listener(terms.credentials, listener))
        # For this host's parties, unless the driver hands them their endpoint specs itself.
        self._listeners.append(Listener())
        self.credentials = self._listeners[1].credentials
        self._memory = provision(wiring.routes, terms.driver, terms.namespace, self._descriptors)
        self.specs = {party: self._spec(party) for party in wiring.keys}
        self._reactor = Reactor.serving(self)
        self._reactor.call_soon(self._open_listeners)

    @classmethod
    def of(cls, namespace: str) -> "Lobby":
        if (lobby := cls._open.get(namespace)) is None:
            raise ConnectionAbortedError("this host's part of the graph was given up, or restarted")
        return lobby

    @classmethod
    def close_if_open(cls, namespace: str) -> None:
        if (lobby := cls._open.get(namespace)) is not None:
            lobby.close()

    def _spec(self, party: int) -> EndpointSpec:
        relay = self._memory.get(relay_of(party), (None,))[0]
        return EndpointSpec(self._memory[party][0], relay, tuple(self._wiring.keys[party]))

    def follow(self, drivers: Endpoint) -> None:
        """Close when the driver's lobby does, or its host is lost."""
        sock = self._reach(drivers, [_LEASH])
        sockets.set_peer_timeout(sock, self._terms.peer_timeout)
        assert self._reactor is not None
        self._reactor.call_soon(partial(self._hold_leash, sock))

    def dial(self, endpoints: Mapping[int, Endpoint]) -> None:
        for key, host in self._wiring.peers.items():
            if host < self._wiring.host:
                with self._reach(endpoints[host], list(key)) as sock:
                    self._keep(key, sock)

    def _reach(self, endpoint: Endpoint, request: list[Any]) -> socket.socket:
        terms = self._terms
        return sockets.reach(
            endpoint, terms.credentials, request, self._address, terms.peer_timeout
        )[0]

    def _keep(self, key: Key, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive = sockets.set_peer_timeout if key[0] == KEEPALIVE else sockets.keep_open
        keep_alive(sock, self._terms.peer_timeout)
        with self._lock:
            if not self._is_closed:
                self._sockets[key] = Descriptor.opened(os.dup, sock.fileno())

    def take(self, party: int) -> list[Descriptor]:
        """Once every host has dialled. The descriptors close with the lobby."""
        if self._is_closed:
            raise ConnectionAbortedError("a host's part of the graph was given up")
        self._waiting.remove(party)
        own, relays = (self._memory.get(p, (None, []))[1] for p in (party, relay_of(party)))
        return [*own, *relays, *map(self._sockets.__getitem__, self._wiring.keys[party])]

    def close(self) -> None:
        """If Ctrl-C cuts it short, `close_if_open` finishes it."""
        with self._lock:
            self._is_closed = True
        try:
            self._reactor = self._reactor or Reactor.serving(self)
        except (OSError, RuntimeError):  # there is no reactor, so nothing is shared with one
            self._release()
        else:
            self._reactor.call_soon(self._release)
        self._open.pop(self._terms.namespace, None)

    # On the reactor's thread.

    def _open_listeners(self) -> None:
        assert self._reactor is not None
        if not self._is_closed:
            for listener, on_request in zip(
                self._listeners, (self._on_host, self._on_party), strict=True
            ):
                listener.open(self._reactor, on_request, self._on_error)

    def tick(self) -> None:
        for listener in self._listeners:
            listener.tick()

    def _on_error(self, error: OSError) -> None:
        """The driver hears the cause before any caller is turned away."""
        if self._leash is not None:
            self._leash.send([_FAILED, error.errno, f"on {self._address}, {error.strerror}"])
        else:
            self.error = self.error or OSError(error.errno, error.strerror)
            self._close_listeners()

    def _on_host(self, connection: Connection, request: list[Any]) -> None:
        key: Any = tuple(request)
        if key == (_LEASH,):
            self._connections.append(connection)
            connection.on_message = lambda failure: self._on_error(OSError(*failure[1:]))
            connection.send(["welcome"])
            return
        try:
            if key in self._wiring.peers:
                self._keep(key, connection.socket)
                connection.send(["welcome"])
        except OSError as error:
            self._connections.append(connection)
            self._on_error(explain(error))
        else:
            connection.close()

    def _on_party(self, connection: Connection, request: list[Any]) -> None:
        self._connections.append(connection)
        try:
            descriptors = self.take(request[1])
        except (LookupError, ConnectionError):
            connection.close()
            return
        for key in self._wiring.keys[request[1]]:
            if key[0] != KEEPALIVE:  # it closes once it is sent, or it would hide the party's death
                del self._sockets[key]
        connection.send(["welcome"], descriptors)

    def _hold_leash(self, sock: socket.socket) -> None:
        assert self._reactor is not None
        self._leash = Connection(self._reactor, sock)
        self._leash.on_lost = self.close
        self._connections.append(self._leash)
        if self.error is not None:
            self._on_error(self.error)
        if self._is_closed:
            self._release()

    def _close_listeners(self) -> None:
        for listener in self._listeners:
            listener.close()
        while self._connections:
            self._connections.pop().close()

    def _release(self) -> None:
        self._close_listeners()
        while self._sockets:
            self._sockets.popitem()[1].close()
        self._descriptors.close()
        if self._reactor is not None:
            self._reactor.dismiss(self)


os.register_at_fork(after_in_child=Lobby._open.clear)
