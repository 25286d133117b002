"""Moves regions of a segment to another host, each request on a connection and a thread of its own.

The bytes come in the order of the copy's layout, padding and all, so they are received in place.
The calls block and are long, so that a busy interpreter seldom has to give these threads the GIL.
"""

import select
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..control import sockets
from ..control.connection import Connection
from ..control.descriptors import Descriptor
from ..control.rendezvous import LeaderAddress, connect
from ..control.tls import TlsSocket
from . import origin as words
from .buffers import Buffer, Holdings
from .layouts import ALIGNMENT, aligned
from .plans import Piece

#: A transfer is given up if the other process takes or gives nothing for this long.
STALL_SECONDS = 30
#: Regions that are not contiguous are gathered in a block of this size.
_GATHER_BYTES = 4 << 20
_RECEIVE_BYTES = 32 << 20
_DECRYPT_BYTES = 1 << 18
_SENDER = "tensorwire-weights-sender"
#: Linux's `tcp_info`, up to `tcpi_bytes_acked`.
_TCP_INFO = struct.Struct("120xQ")

_sending: set[socket.socket] = set()


def progress() -> set[tuple[int, int]]:
    """This process's transfers to other hosts, each with the bytes that have been taken of it."""
    found = set()
    for sock in _sending.copy():
        with suppress(OSError):  # it has ended, or is not TCP
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            found.add((id(sock), _TCP_INFO.unpack(info)[0]))
    return found


class SegmentGone(ConnectionError):
    pass


class _Sockets:
    """Those that threads are blocked on, so that closing the channel can wake them."""

    def __init__(self) -> None:
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    @contextmanager
    def using(self, sock: socket.socket, timeout_option: int) -> Iterator[None]:
        try:
            with self._lock:
                if self._is_closed:
                    raise ConnectionAbortedError("the channel is closed")
                self._open.add(sock)
            sock.settimeout(None)
            sock.setsockopt(socket.SOL_SOCKET, timeout_option, struct.pack("ll", STALL_SECONDS, 0))
            yield
        finally:
            with self._lock:
                self._open.discard(sock)
                sock.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for sock in self._open:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


class Server(_Sockets):
    def __init__(self, holdings: Holdings) -> None:
        super().__init__()
        self._holdings = holdings

    def serve(self, connection: Connection, request: list[Any]) -> None:
        """On the reactor's thread."""
        _, name, stamp, nbytes, pieces = request
        buffer = self._holdings.held.get(name)
        try:
            if buffer is None or (lease := buffer.lease(stamp)) is None:
                return connection.send([words.GONE])
            arguments = connection.detach([words.SENDING]), buffer, lease, nbytes, pieces
            threading.Thread(target=self._send, args=arguments, name=_SENDER, daemon=True).start()
        finally:
            connection.close()

    def _send(
        self, sock: socket.socket, buffer: Buffer, _lease: Descriptor, nbytes: int, pieces: Any
    ) -> None:
        with suppress(OSError), self.using(sock, socket.SO_SNDTIMEO):  # the reader tries again
            if sock.family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                _sending.add(sock)
                for run in _runs(buffer.mapping(nbytes), pieces):
                    sock.sendall(run, socket.MSG_NOSIGNAL)
            finally:
                _sending.discard(sock)


def _runs(memory: Any, pieces: list[Any]) -> Iterator[memoryview]:
    """Each must be sent before the next is asked for."""
    gathered, used = np.zeros(_GATHER_BYTES + ALIGNMENT, np.uint8), 0
    for offset, shape, bounds in pieces:
        array = np.ndarray(shape, np.uint8, memory, offset)[tuple(slice(*one) for one in bounds)]
        if array.flags.c_contiguous and array.size >= _GATHER_BYTES // 16:
            yield gathered[:used].data
            yield array.reshape(-1).data
            used = 0
        else:
            for part in _in_order(array):
                if used + part.size > _GATHER_BYTES:
                    yield gathered[:used].data
                    used = 0
                gathered[used : used + part.size].reshape(part.shape)[...] = part
                used += part.size
        used += -array.size % ALIGNMENT
    yield gathered[:used].data


def _in_order(array: Any) -> Iterator[Any]:
    """Consecutive parts that each fit in the block."""
    if rows := _GATHER_BYTES // (array.size // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _in_order(row)


def request_for(pieces: Sequence[Piece]) -> list[Any]:
    """Arrays of bytes, each with an offset, a shape and the bounds of the part that is wanted."""
    request: list[Any] = []
    for _, _, chunk, region, index, _ in pieces:
        shape = [*chunk.shape, chunk.dtype.itemsize]
        if region != chunk.region:
            bounds = [(axis.start, axis.stop) for axis in index]
            request.append([chunk.offset, shape, bounds])
            continue
        size, last = aligned(int(np.prod(shape))), request[-1] if request else None
        if last and not last[2] and last[0] + last[1][0] == chunk.offset:
            last[1][0] += size
        else:
            request.append([chunk.offset, [size], []])
    return request


class Client(_Sockets):
    def fetch(self, server: LeaderAddress, request: list[Any], into: memoryview) -> None:
        sock, reply, _ = connect(server, [words.FETCH, *request])
        with self.using(sock, socket.SO_RCVTIMEO):
            if reply[0] != words.SENDING:
                raise SegmentGone("a newer version has taken its place")
            if sock.family != socket.AF_UNIX:
                sockets.set_peer_timeout(sock, server.peer_timeout)
            receive = _decrypt if isinstance(sock, TlsSocket) else _receive
            while into:
                if not (count := receive(sock, into)):
                    raise ConnectionResetError("the other process closed the connection")
                into = into[count:]


def _stalled() -> TimeoutError:
    return TimeoutError(f"the other process has sent nothing for {STALL_SECONDS} s")


def _receive(sock: socket.socket, into: memoryview) -> int:
    try:
        return sock.recv_into(into[:_RECEIVE_BYTES], 0, socket.MSG_WAITALL)
    except BlockingIOError:
        raise _stalled() from None


def _decrypt(sock: socket.socket, into: memoryview) -> int:
    """A blocking TlsSocket would give one record at a time."""
    sock.setblocking(False)
    while True:
        try:
            data = sock.recv(_DECRYPT_BYTES)
        except BlockingIOError:
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            if not poll.poll(1000 * STALL_SECONDS):
                raise _stalled() from None
        else:
            into[: len(data)] = data
            return len(data)
