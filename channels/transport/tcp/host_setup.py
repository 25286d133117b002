"""One process on each host gathers all that its parties need: their shared memory, and their
connections to other hosts. So a host listens on one port, and only while the mesh forms.

    1. Every host starts to listen.    2. Each dials the hosts below it.    3. Parties fetch theirs.
"""

import os
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...control import sockets, tls
from ...control.connection import Connection
from ...control.descriptors import Descriptor, explain
from ...control.listener import Credentials
from ...control.reactor import Reactor
from ...control.rendezvous import Leader, LeaderAddress, NetworkConfig, connect
from ...platform import current_host
from ..shm.mesh import Share, provision, relay_of
from .wiring import KEEPALIVE, HostWiring, Key

_FOLLOW = "follow"


@dataclass(frozen=True)
class MeshConfig:
    """What all hosts of one mesh agree on."""

    namespace: str
    driver: int
    network: NetworkConfig
    credentials: Credentials = field(default_factory=Credentials)


@dataclass(frozen=True)
class EndpointSpec:
    """What one party is handed. Its descriptors are its share's, its relay's, and its keys'."""

    share: Share
    relay: Share | None = None
    keys: tuple[Key, ...] = ()
    #: If the connections use TLS, the secret that their two parties prove to each other.
    credentials: Credentials | None = None


class HostSetup:
    """Its methods are for any thread. That of another host closes with the driver's."""

    _open: dict[str, "HostSetup"] = {}  # noqa: RUF012

    def __init__(self, config: MeshConfig, wiring: HostWiring) -> None:
        self._config, self._wiring = config, wiring
        self._lock = threading.Lock()
        self._is_closed = False
        self._sockets: dict[Key, Descriptor] = {}
        #: Closed at the end, whoever still refers to them.
        self._descriptors = ExitStack()
        self._waiting = set(wiring.keys)
        self._leader: Leader[Connection] | None = None
        self._to_driver: Connection | None = None
        self._reactor: Reactor | None = None
        #: On the driver's host: why some host turned its callers away. They cannot tell.
        self.error: OSError | None = None
        self._open[config.namespace] = self
        try:
            self._leader = leader = Leader[Connection](network=config.network)
            self.address = leader.address
            self._memory = provision(
                wiring.routes, config.driver, config.namespace, self._descriptors
            )
            self.specs = {party: self._spec(party) for party in wiring.keys}
            self._reactor = reactor = Reactor.serving(self)
            reactor.call_soon(partial(leader.open, reactor, self._on_request, self._on_error))
        except BaseException:
            self.close()
            raise

    @classmethod
    def of(cls, namespace: str) -> "HostSetup":
        if (setup := cls._open.get(namespace)) is None:
            raise ConnectionAbortedError("this host's part of the graph was given up, or restarted")
        return setup

    @classmethod
    def close_if_open(cls, namespace: str) -> None:
        if (setup := cls._open.get(namespace)) is not None:
            setup.close()

    def _spec(self, party: int) -> EndpointSpec:
        relay = self._memory.get(relay_of(party), (None,))[0]
        keys = tuple(self._wiring.keys[party])
        credentials = self._config.credentials if tls.is_enabled() else None
        return EndpointSpec(self._memory[party][0], relay, keys, credentials)

    def follow(self, driver: LeaderAddress) -> None:
        """Close when the driver's set-up does, or its host is lost."""
        sock = connect(driver, [_FOLLOW])[0]
        sockets.set_peer_timeout(sock, driver.peer_timeout)
        assert self._reactor is not None
        self._reactor.call_soon(partial(self._watch_driver, self._reactor, sock))

    def dial(self, addresses: Mapping[int, LeaderAddress]) -> None:
        for key, host in self._wiring.peers.items():
            if host < self._wiring.host:
                with connect(addresses[host], list(key))[0] as sock:
                    self._keep(key, sock)

    def _keep(self, key: Key, sock: socket.socket) -> None:
        prepare = sockets.set_peer_timeout if key[0] == KEEPALIVE else sockets.prepare_for_data
        prepare(sock, self.address.peer_timeout)
        with self._lock:
            if not self._is_closed:
                self._sockets[key] = Descriptor.opened(os.dup, sock.fileno())

    def take(self, party: int) -> list[Descriptor]:
        """Once every host has dialled. The descriptors close with this set-up."""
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
        self._open.pop(self._config.namespace, None)

    # On the reactor's thread.

    def tick(self) -> None:
        if self._leader is not None:
            self._leader.tick()

    def _on_error(self, error: OSError) -> None:
        """The driver hears the cause before any caller is turned away."""
        if self._to_driver is not None:
            where = current_host().address()
            self._to_driver.send(["failed", error.errno, f"on {where}, {error.strerror}"])
        elif self._leader is not None:
            self.error = self.error or OSError(error.errno, error.strerror)
            self._leader.close()

    def _on_failure(self, _host: Connection, failure: list[Any]) -> None:
        self._on_error(OSError(*failure[1:]))

    def _on_request(self, connection: Connection, request: list[Any]) -> None:
        assert self._leader is not None
        self._leader.admit(connection, connection, self._on_failure, lambda *_: None)
        key: Any = tuple(request)
        try:
            if key == (_FOLLOW,):
                connection.send(["welcome"])
            elif key in self._wiring.peers:
                self._keep(key, connection.socket)
                connection.send(["welcome"])
                self._leader.drop(connection)
            else:
                self._send_descriptors(connection, request[1])
        except (LookupError, ConnectionError):
            self._leader.drop(connection)
        except OSError as error:
            self._on_error(explain(error))

    def _send_descriptors(self, connection: Connection, party: int) -> None:
        descriptors = self.take(party)
        for key in self._wiring.keys[party]:
            if key[0] != KEEPALIVE:  # it closes once it is sent, or it would hide the party's death
                del self._sockets[key]
        connection.send(["welcome"], descriptors)

    def _watch_driver(self, reactor: Reactor, sock: socket.socket) -> None:
        self._to_driver = Connection(reactor, sock)
        self._to_driver.on_lost = self.close
        if self.error is not None:
            self._on_error(self.error)
        if self._is_closed:
            self._release()

    def _release(self) -> None:
        for peers in (self._leader, self._to_driver):
            if peers is not None:
                peers.close()
        while self._sockets:
            self._sockets.popitem()[1].close()
        self._descriptors.close()
        if self._reactor is not None:
            self._reactor.dismiss(self)


os.register_at_fork(after_in_child=HostSetup._open.clear)
