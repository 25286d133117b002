"""How a process is accepted: it dials a Unix socket or a TCP port, and both sides prove a secret.

    listener -> client   version, whether it uses TLS, listener's nonce
    both                 the TLS handshake, if so; all the rest is then encrypted
    client -> listener   client's nonce, HMAC(secret, "client", nonces)
    listener -> client   HMAC(secret, "listener", nonces)
    client -> listener   a request
    listener -> client   descriptors, and a reply

Until the proofs match, only these fixed-size fields are read, and nothing is decoded.
"""

import errno
import hmac
import secrets
import socket
import ssl
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..codec.wire import VERSION
from . import framing, tls
from .connection import Connection
from .descriptors import Descriptor, explain, not_inherited
from .reactor import Reactor

HANDSHAKE_SECONDS = 60.0
#: Beyond this many unproven connections, the oldest is dropped.
_MAX_PENDING = 512
_FIELD_BYTES = 32
_GREETING = struct.Struct(f"!I{_FIELD_BYTES}s")
#: Any other number is the start of a greeting from a program that has taken the port.
_POSSIBLE_VERSIONS = range(1, 256)
#: Added to the version.
_USES_TLS = 0x100


@dataclass(frozen=True)
class Credentials:
    """Whoever has this may connect, so it travels only through Ray or from parent to child."""

    name: str = field(default_factory=lambda: f"tensorwire-{secrets.token_hex(16)}")
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def proof(self, role: bytes, nonces: bytes) -> bytes:
        return hmac.digest(self.secret, role + nonces, "sha256")


@dataclass
class _Handshake:
    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(_FIELD_BYTES))
    answer: bytes = b""
    since: float = field(default_factory=time.monotonic)


def _bound(name: str) -> socket.socket:
    sock = not_inherited(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    try:
        sock.bind(f"\0{name}")
    except OSError:
        sock.close()
        raise
    return sock


class Listener:
    """Made on any thread; its methods belong to the reactor's."""

    def __init__(
        self, credentials: Credentials | None = None, bound: socket.socket | None = None
    ) -> None:
        self.credentials = credentials or Credentials()
        self._tls = tls.context(is_server=True) if bound and tls.is_enabled() else None
        self._socket = bound or _bound(self.credentials.name)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._pending: dict[socket.socket, _Handshake] = {}
        #: Have proved the secret, and not made their request yet.
        self._accepted: set[Connection] = set()
        self._reactor: Reactor | None = None

    def open(
        self,
        reactor: Reactor,
        on_request: Callable[[Connection, list[Any]], None],
        on_error: Callable[[OSError], None],
    ) -> None:
        self._reactor = reactor
        self._accept_next = partial(self._accept, reactor, on_request, on_error)
        self.tick()

    def tick(self) -> None:
        if self._reactor is None:
            return
        self._reactor.watch(self._socket, self._accept_next)
        oldest = time.monotonic() - HANDSHAKE_SECONDS
        for sock in [sock for sock, handshake in self._pending.items() if handshake.since < oldest]:
            self._reject(self._reactor, sock)

    def close(self) -> None:
        if self._reactor is not None:
            for sock in list(self._pending):
                self._reject(self._reactor, sock)
            while self._accepted:
                self._accepted.pop().close()
            self._reactor.unwatch(self._socket)
            self._reactor = None
            del self._accept_next
        self._socket.close()

    def _accept(
        self,
        reactor: Reactor,
        on_request: Callable[[Connection, list[Any]], None],
        on_error: Callable[[OSError], None],
    ) -> None:
        if len(self._pending) >= _MAX_PENDING:
            self._reject(reactor, next(iter(self._pending)))
        try:
            sock = not_inherited(self._socket.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            reactor.unwatch(self._socket)  # until the next tick, or we would spin
            on_error(explain(error))
            return
        sock.setblocking(False)
        if self._tls:
            with suppress(RuntimeError, OSError):  # the files may be half replaced
                self._tls = tls.context(is_server=True)
        handshake, version = _Handshake(), VERSION | (_USES_TLS if self._tls else 0)
        try:
            sock.send(_GREETING.pack(version, handshake.nonce), socket.MSG_NOSIGNAL)
            sock = tls.TlsSocket(sock, self._tls) if self._tls else sock
        except OSError:
            sock.close()
            return
        self._pending[sock] = handshake
        reactor.watch(sock, partial(self._hear, reactor, sock, on_request))

    def _hear(
        self,
        reactor: Reactor,
        sock: socket.socket,
        on_request: Callable[[Connection, list[Any]], None],
    ) -> None:
        handshake = self._pending[sock]
        try:
            data = sock.recv(2 * _FIELD_BYTES - len(handshake.answer))
            handshake.answer += data
            if data and len(handshake.answer) < 2 * _FIELD_BYTES:
                return
            nonces = handshake.nonce + handshake.answer[:_FIELD_BYTES]
            expected = self.credentials.proof(b"client", nonces)
            if not hmac.compare_digest(handshake.answer[_FIELD_BYTES:], expected):
                raise PermissionError
            sock.send(self.credentials.proof(b"listener", nonces), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except OSError:
            self._reject(reactor, sock)
            return
        del self._pending[sock]
        connection = Connection(reactor, sock)
        self._accepted.add(connection)

        def deliver(request: list[Any]) -> None:
            self._accepted.discard(connection)
            on_request(connection, request)

        connection.on_message = deliver
        connection.on_lost = partial(self._accepted.discard, connection)

    def _reject(self, reactor: Reactor, sock: socket.socket) -> None:
        del self._pending[sock]
        reactor.unwatch(sock)
        sock.close()


def dial_unix(credentials: Credentials) -> socket.socket:
    """Connect, and prove the secret."""
    sock = not_inherited(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    try:
        sock.settimeout(HANDSHAKE_SECONDS)
        sock.connect(f"\0{credentials.name}")
        return prove(sock, credentials)
    except BaseException:
        sock.close()
        raise


def prove(sock: socket.socket, credentials: Credentials, peer: str = "") -> socket.socket:
    """Exchange proofs on a connected socket, and return the one to use in its place. It is closed
    if this raises. `peer` names the other end of a TCP connection."""
    try:
        sock.settimeout(HANDSHAKE_SECONDS)
        uses_tls, nonce = _read_greeting(sock)
        if sock.family != socket.AF_UNIX:
            tls.check_agreement(peer, uses_tls)
            sock = tls.TlsSocket(sock, tls.context(is_server=False)) if uses_tls else sock
        _exchange_proofs(sock, credentials, nonce)
        return sock
    except BaseException as error:
        sock.close()
        if isinstance(error, ssl.SSLError):
            raise tls.handshake_error(peer, error) from None
        raise


def ask(sock: socket.socket, request: list[Any]) -> tuple[list[Any], list[Descriptor]]:
    """Make the request, after `prove`. The socket is closed if this raises."""
    descriptors: list[Descriptor] = []
    try:
        sock.sendall(framing.pack(request), socket.MSG_NOSIGNAL)
        length = 0
        while not length:
            (length,) = framing.LENGTH.unpack(_read(sock, framing.LENGTH.size, descriptors))
        return framing.unpack(_read(sock, length, descriptors)), descriptors
    except BaseException:
        for descriptor in descriptors:
            descriptor.close()
        sock.close()
        raise


def _read_greeting(sock: socket.socket) -> tuple[bool, bytes]:
    word = int.from_bytes(_read(sock, _GREETING.size - _FIELD_BYTES), "big")
    version = word & ~_USES_TLS
    if version not in _POSSIBLE_VERSIONS:
        raise ConnectionRefusedError("another program listens at this address")
    if version != VERSION:
        raise RuntimeError(
            f"the other process speaks tensorwire protocol {version}, and this one {VERSION}: "
            "install the same release of tensorwire everywhere"
        )
    return bool(word & _USES_TLS), _read(sock, _FIELD_BYTES)


def _exchange_proofs(sock: socket.socket, credentials: Credentials, theirs: bytes) -> None:
    nonce = secrets.token_bytes(_FIELD_BYTES)
    nonces = theirs + nonce
    sock.sendall(nonce + credentials.proof(b"client", nonces), socket.MSG_NOSIGNAL)
    if not hmac.compare_digest(_read(sock, _FIELD_BYTES), credentials.proof(b"listener", nonces)):
        raise ConnectionRefusedError("the process at this address does not know the secret")


def _read(sock: socket.socket, size: int, descriptors: list[Descriptor] | None = None) -> bytes:
    room = 0 if descriptors is None else socket.CMSG_SPACE(4 * framing.DESCRIPTORS_PER_FRAME)
    data = b""
    while len(data) < size:
        chunk, ancillary, flags, _ = sock.recvmsg(size - len(data), room, socket.MSG_CMSG_CLOEXEC)
        if descriptors is not None:
            for _, _, fds in ancillary:
                descriptors.extend(Descriptor(fd) for fd in memoryview(fds).cast("i"))
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, "descriptors were dropped")
        if not chunk:
            raise ConnectionResetError("the other process closed the connection")
        data += chunk
    return data
