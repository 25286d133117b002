"""How the processes of a graph, a channel or a group find each other.

A leader listens, and each member connects, proves the secret and makes a request. The connection
then stays, and its loss is the sign that the process at the other end has gone.
"""

import socket
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from ..platform import current_host
from . import sockets
from .connection import Connection
from .descriptors import Descriptor, naming_limits
from .listener import HANDSHAKE_SECONDS, Credentials, Listener, ask, dial_unix
from .reactor import Reactor
from .sockets import Endpoint, PortRange

__all__ = ["Leader", "LeaderAddress", "NetworkConfig", "connect"]

_Member = TypeVar("_Member", bound=Hashable)


@dataclass(frozen=True)
class NetworkConfig:
    """For members on other hosts. The address defaults to that of the leader's host."""

    address: str | None = None
    port_range: PortRange | None = None
    peer_timeout: float = sockets.DEFAULT_PEER_TIMEOUT


@dataclass(frozen=True)
class LeaderAddress:
    """All that a member needs to connect. With no endpoint, it must be on the leader's host."""

    credentials: Credentials
    machine: str = ""
    endpoint: Endpoint | None = None
    peer_timeout: float = sockets.DEFAULT_PEER_TIMEOUT

    @property
    def is_remote(self) -> bool:
        return self.endpoint is not None and self.machine != current_host().placement().machine

    def to_wire(self) -> list[Any]:
        """Of a leader that listens on a port."""
        name, secret = self.credentials.name, self.credentials.secret
        return [name, secret, self.machine, self.endpoint, self.peer_timeout]

    @classmethod
    def from_wire(cls, fields: Sequence[Any]) -> "LeaderAddress":
        name, secret, machine, endpoint, peer_timeout = fields
        return cls(Credentials(name, secret), machine, Endpoint(*endpoint), peer_timeout)


class Leader(Generic[_Member]):
    """Made on any thread, and then used on the reactor's. It listens on a Unix socket, and with
    `network` on a TCP port too. Its owner is the reactor's client, and passes on the ticks."""

    def __init__(
        self, credentials: Credentials | None = None, network: NetworkConfig | None = None
    ) -> None:
        credentials = credentials or Credentials()
        self.members: dict[_Member, Connection] = {}
        self.address = LeaderAddress(credentials)
        with ExitStack() as on_error:
            self._listeners = [Listener(credentials)]
            on_error.callback(self.stop_listening)
            if network is not None:
                host = current_host()
                sock, endpoint = sockets.listen(
                    network.address or host.address(), network.port_range
                )
                self._listeners.append(Listener(credentials, on_error.enter_context(sock)))
                machine = host.placement().machine
                self.address = LeaderAddress(credentials, machine, endpoint, network.peer_timeout)
            on_error.pop_all()

    def open(
        self,
        reactor: Reactor,
        on_request: Callable[[Connection, list[Any]], None],
        on_error: Callable[[OSError], None],
    ) -> None:
        """`on_request` must admit each connection or close it. `on_error` hears why a connection
        could not be accepted; that is tried again at each tick."""
        for listener in self._listeners:
            listener.open(reactor, on_request, on_error)

    def admit(
        self,
        member: _Member,
        connection: Connection,
        on_message: Callable[[_Member, list[Any]], None],
        on_lost: Callable[[_Member, Connection], None],
    ) -> None:
        """Keep the connection in `members` until it is lost or closed."""

        def lose() -> None:
            del self.members[member]
            on_lost(member, connection)

        self.members[member] = connection
        connection.on_message, connection.on_lost = partial(on_message, member), lose

    def watch_host_of(self, member: _Member) -> None:
        """Lose a member whose host falls silent. Only for a connection that carries little: the
        kernel also gives up on a paused peer once the socket's buffer is full."""
        sock = self.members[member].socket
        if sock.family != socket.AF_UNIX:
            with suppress(OSError):  # it has gone already, and reading will say so
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sockets.set_peer_timeout(sock, self.address.peer_timeout)

    def broadcast(self, message: list[Any], descriptors: Sequence[Descriptor] = ()) -> None:
        for connection in self.members.values():
            connection.send(message, descriptors)

    def drop(self, member: _Member) -> None:
        if (connection := self.members.pop(member, None)) is not None:
            connection.close()

    def tick(self) -> None:
        for listener in self._listeners:
            listener.tick()

    def stop_listening(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def close(self) -> None:
        self.stop_listening()
        for member in tuple(self.members):
            self.drop(member)


@naming_limits()
def connect(
    leader: LeaderAddress, request: list[Any], may_be_paused: Callable[[], bool] | None = None
) -> tuple[socket.socket, list[Any], list[Descriptor]]:
    """Blocks until the leader replies. Raises ConnectionError if it is gone or out of reach.

    A leader that says nothing is given a minute, or as long as `may_be_paused` is true. The request
    is never repeated."""
    endpoint = leader.endpoint if leader.is_remote else None
    with sockets.naming_ends(current_host().address(), endpoint) if endpoint else nullcontext():
        sock = _dial(leader, endpoint, may_be_paused)
        if may_be_paused is not None:
            sock.settimeout(None)
            if endpoint is not None:
                sockets.set_peer_timeout(sock, leader.peer_timeout)
        reply, descriptors = ask(sock, request)
        if endpoint is not None:
            sockets.stop_probing(sock)
    return sock, reply, descriptors


def _dial(
    leader: LeaderAddress, endpoint: Endpoint | None, may_be_paused: Callable[[], bool] | None
) -> socket.socket:
    timeout = min(leader.peer_timeout, HANDSHAKE_SECONDS / 2)
    while True:
        began = time.monotonic()
        try:
            if endpoint is None:
                return dial_unix(leader.credentials)
            return sockets.dial_tcp(endpoint, leader.credentials, timeout)
        except OSError:
            # Only a handshake takes this long to fail, so the host did take the connection.
            was_silent = time.monotonic() - began >= HANDSHAKE_SECONDS
            if not (was_silent and may_be_paused is not None and may_be_paused()):
                raise
