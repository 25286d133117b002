"""Mutual TLS on every TCP connection, when Ray has it, with Ray's certificates.

As in Ray, each end must show a certificate that the cluster's CA has signed. Names are not checked:
the secret says who the peer is, and Ray accepts certificates whose names OpenSSL would not match.
"""

import errno
import hmac
import mmap
import os
import socket
import ssl
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .._native._core import memfd_create
from .descriptors import Descriptor, not_inherited

OPT_IN = "TENSORWIRE_ALLOW_UNENCRYPTED"
_FILES = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"
#: How much is encrypted at a time, which bounds what a connection buffers.
_CHUNK_BYTES = 1 << 18
_RECORD_BYTES, _HEADER_BYTES = 1 << 14, 5


def _is_set(variable: str) -> bool:
    """As Ray reads RAY_USE_TLS."""
    return os.environ.get(variable, "").lower() in ("1", "true")


def is_enabled() -> bool:
    return _is_set("RAY_USE_TLS")


def is_required() -> bool:
    """Whether this process refuses communicators that cross between hosts unencrypted."""
    return is_enabled() and not _is_set(OPT_IN)


def refusal(communicator: str) -> str:
    return (
        f"RAY_USE_TLS is set, and tensorwire cannot encrypt what {communicator} sends between "
        f"hosts. To allow that, set {OPT_IN}=1 for every member, for example with "
        f"ray.init(runtime_env={{'env_vars': {{'{OPT_IN}': '1'}}}})"
    )


def check_agreement(peer: str, peer_uses_tls: bool) -> None:
    if peer_uses_tls != is_enabled():
        one, other = (peer, "this process") if peer_uses_tls else ("this process", peer)
        raise RuntimeError(f"{one} uses TLS, and {other} does not: set RAY_USE_TLS alike for both")


def context(is_server: bool) -> ssl.SSLContext:
    """Loaded again when a file changes, so that a renewed certificate is used."""
    paths, versions = [], []
    for variable in _FILES:
        if not (path := os.environ.get(variable)):
            raise RuntimeError(f"RAY_USE_TLS is set, so {variable} must be set too")
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise RuntimeError(f"{variable} is {path!r}, which is not a file that can be read")
        paths.append(path)
        versions.append(os.stat(path).st_ctime_ns)
    return _load(is_server, *paths, tuple(versions))


@lru_cache(2)
def _load(is_server: bool, certificate: str, key: str, ca: str, _version: object) -> ssl.SSLContext:
    loaded = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    loaded.minimum_version = ssl.TLSVersion.TLSv1_3
    loaded.check_hostname, loaded.verify_mode = False, ssl.CERT_REQUIRED
    if is_server:
        loaded.num_tickets = 0  # one would lie unread, and a keepalive connection carries nothing
    what = f"RAY_TLS_CA_CERT ({ca})"
    try:
        loaded.load_verify_locations(ca)
        what = f"RAY_TLS_SERVER_CERT ({certificate}) with RAY_TLS_SERVER_KEY ({key})"
        loaded.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt for one
    except ssl.SSLError as error:
        raise RuntimeError(f"cannot load {what}: {error}") from None
    return loaded


def handshake_error(peer: str, error: ssl.SSLError) -> RuntimeError:
    if isinstance(error, ssl.SSLCertVerificationError):
        what = f"the certificate of {peer} is not accepted here ({error.verify_message})"
    else:
        what = f"TLS with {peer} failed, as it does if our certificate is refused ({error.reason})"
    return RuntimeError(
        f"{what}. Every RAY_TLS_SERVER_CERT must be valid, and signed by the CA in RAY_TLS_CA_CERT"
    )


def is_handshaking(sock: socket.socket) -> bool:
    """If so, it cannot send until it has received more, whatever `poll` says."""
    return isinstance(sock, TlsSocket) and not sock.is_established


class _MemoryProbe:
    """Has the kernel read a byte of each page. So memory that cannot be read, such as a mapped file
    that has shrunk, gives EFAULT as it does on a plain socket, and copying it causes no crash."""

    _shared: "weakref.ref[_MemoryProbe] | None" = None

    def __init__(self) -> None:
        self._sink = Descriptor.opened(memfd_create, "memory-probe")

    @classmethod
    def shared(cls) -> "_MemoryProbe":
        """One descriptor serves all the sockets that are open."""
        probe = cls._shared() if cls._shared else None
        if probe is None or probe._sink.fileno() < 0:  # a fork has closed it
            cls._shared = weakref.ref(probe := cls())
        return probe

    def check(self, piece: memoryview) -> None:
        samples = [piece[at : at + 1] for at in range(0, len(piece), mmap.PAGESIZE)]
        samples.append(piece[-1:])
        if os.pwritev(self._sink.fileno(), samples, 0) < len(samples):
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


class TlsSocket(socket.socket):
    """Takes over a connected socket. Unlike `ssl.SSLSocket`, it holds back nothing that `poll`
    should report, raises no SIGPIPE, and may be shut down or closed from another thread.

    If it does not block, `recv` drives the handshake, and may return more than was asked for.
    Bytes count as sent once the kernel has them, so the next send must begin with the rest.

    With `proofs`, each end begins what it sends with its own, and the peer checks that.
    """

    def __init__(
        self, sock: socket.socket, context: ssl.SSLContext, proofs: tuple[bytes, bytes] = (b"", b"")
    ) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._probe: _MemoryProbe | None = _MemoryProbe.shared()
        self._own_proof, self._awaited_proof = proofs
        self._unproven = b""
        #: What the kernel has had no room for, and how many of the caller's bytes that completes.
        self._ciphertext, self._covered = memoryview(b""), 0
        self.is_established = False
        timeout = sock.gettimeout()
        super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        not_inherited(self).settimeout(timeout)
        with suppress(OSError):  # it has gone already, and reading will say so
            self._shake_hands()

    def close(self) -> None:
        super().close()
        self._probe = None

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
            self.is_established = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            with suppress(OSError):
                super().send(self._outgoing.read(), socket.MSG_NOSIGNAL)  # tells the peer why
            raise
        if flight := self._outgoing.read():
            try:
                super().sendall(flight, socket.MSG_NOSIGNAL)
            except BlockingIOError:  # nothing else is in the buffer yet
                raise ConnectionAbortedError("the socket has no room for a TLS handshake") from None

    def sendmsg(self, buffers: Iterable[Any], *_: Any) -> int:
        if not self.is_established:
            raise BlockingIOError
        if not self._covered:
            self._encrypt(buffers)
        while self._ciphertext:
            sent = super().send(self._ciphertext, socket.MSG_NOSIGNAL)
            self._ciphertext = self._ciphertext[sent:]
        covered, self._ciphertext, self._covered = self._covered, memoryview(b""), 0
        return covered

    def _encrypt(self, buffers: Iterable[Any]) -> None:
        pieces, room, probe = [], _CHUNK_BYTES, self._probe
        for buffer in buffers:
            pieces.append(piece := memoryview(buffer).cast("B")[:room])
            if probe and piece and type(piece.obj) is not bytes:
                probe.check(piece)
            if not (room := room - len(piece)):
                break
        plain = memoryview(b"".join([self._own_proof, *pieces]))
        while plain:
            plain = plain[self._tls.write(plain) :]
        self._own_proof = b""
        self._ciphertext, self._covered = memoryview(self._outgoing.read()), _CHUNK_BYTES - room

    def send(self, data: Any, _flags: int = 0, /) -> int:
        return self.sendmsg([data])

    def sendall(self, data: Any, _flags: int = 0, /) -> None:
        while not self.is_established:
            self._take_record()
            self._shake_hands()
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest) :]

    def recv(self, size: int, _flags: int = 0, /) -> bytes:
        if self.gettimeout() != 0:
            return self._wait_for(size)
        if not (data := super().recv(max(size, _RECORD_BYTES))):
            return b""
        self._incoming.write(data)
        if not self.is_established:
            self._shake_hands()
        pieces = []
        try:
            while self.is_established and (piece := self._tls.read(_RECORD_BYTES)):
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        data = b"".join(pieces)
        if not (data := self._after_proof(data) if self._awaited_proof else data):
            raise BlockingIOError
        return data

    def recvmsg(self, size: int, *_: int) -> tuple[bytes, list[Any], int, None]:
        return self.recv(size), [], 0, None

    def _after_proof(self, data: bytes) -> bytes:
        data, length = self._unproven + data, len(self._awaited_proof)
        if len(data) < length:
            self._unproven = data
            return b""
        if not hmac.compare_digest(data[:length], self._awaited_proof):
            raise ConnectionRefusedError("the other process does not know the secret")
        self._awaited_proof = b""
        return data[length:]

    def _wait_for(self, size: int) -> bytes:
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.read(size)
            self._take_record()

    def _take_record(self) -> None:
        """One alone, so that the next message stays in the kernel for whoever polls the socket."""
        header = self._take(_HEADER_BYTES)
        self._incoming.write(header + self._take(int.from_bytes(header[-2:], "big")))

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := super().recv(size - len(data))):
                raise ConnectionResetError("the other process closed the connection")
            data += piece
        return data

    # These would bypass TLS.
    recv_into = recvfrom = recvmsg_into = sendto = sendfile = dup = None  # type: ignore[assignment]
