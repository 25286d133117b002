"""Connects the ranks of a mock communicator, over abstract Unix sockets, which die with them."""

import hashlib
import itertools
import os
import select
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import msgpack

_SIZES = struct.Struct("<IQ")
_CREDENTIALS = struct.Struct("3i")
#: Another thread may take in what a waiter is waiting for, so waits are this short.
_POLL_MS = 20
_GOODBYE_SECONDS = 2.0


class Connection:
    """Messages to and from one rank, queued by topic. Never blocks. Without a socket, it leads
    back to this rank."""

    def __init__(self, connection: socket.socket | None) -> None:
        self._socket = connection
        self._lock = threading.Lock()
        self._outgoing: deque[memoryview] = deque()
        self._incoming = bytearray()
        self.inbox: defaultdict[str, deque[tuple[Any, bytes]]] = defaultdict(deque)
        self.has_ended = False
        #: Whether the two ranks claim different hosts.
        self.is_remote = False
        if connection is not None:
            connection.setblocking(False)

    @property
    def is_flushed(self) -> bool:
        return not self._outgoing

    @property
    def has_died(self) -> bool:
        return self.has_ended and not self.inbox["goodbye"]

    def post(self, topic: str, header: Any, payload: bytes = b"") -> None:
        if self._socket is None:
            self.inbox[topic].append((header, payload))
            return
        packed = msgpack.packb((topic, header))
        with self._lock:
            self._outgoing.append(memoryview(_SIZES.pack(len(packed), len(payload)) + packed))
            if payload:
                self._outgoing.append(memoryview(payload))

    def pump(self) -> None:
        with self._lock:
            if self._socket is None or self.has_ended:
                return
            with suppress(BlockingIOError, ConnectionError):
                while self._outgoing:
                    sent = self._socket.send(self._outgoing[0], socket.MSG_NOSIGNAL)
                    self._outgoing[0] = self._outgoing[0][sent:]
                    if not self._outgoing[0]:
                        self._outgoing.popleft()
            has_ended = self._receive(self._socket)
            self._parse()
            self.has_ended = has_ended

    def _receive(self, connection: socket.socket) -> bool:
        try:
            while chunk := connection.recv(1 << 18):
                self._incoming += chunk
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        return True

    def _parse(self) -> None:
        while len(self._incoming) >= _SIZES.size:
            header_size, payload_size = _SIZES.unpack_from(self._incoming)
            middle = _SIZES.size + header_size
            if len(self._incoming) < middle + payload_size:
                return
            with memoryview(self._incoming) as view:
                topic, header = msgpack.unpackb(bytes(view[_SIZES.size : middle]))
                self.inbox[topic].append((header, bytes(view[middle : middle + payload_size])))
            del self._incoming[: middle + payload_size]

    def watch(self, poller: Any) -> None:
        with self._lock:
            if self._socket is not None and not self.has_ended:
                poller.register(self._socket, select.POLLIN | select.POLLOUT * bool(self._outgoing))

    def close(self) -> None:
        is_between_calls, deadline = self.is_flushed, time.monotonic() + _GOODBYE_SECONDS
        self.post("goodbye", None)
        self.pump()
        # The last payload may still fill the socket, and an end without a goodbye is a death.
        while is_between_calls and not (self.is_flushed or self.has_ended):
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
            self.pump()
        with self._lock:
            self.has_ended = True
            if self._socket is not None:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                self._socket.close()


def advance(links: Iterable[Connection], is_done: Callable[[], bool]) -> None:
    """Move messages until `is_done`, which may raise."""
    links = list(links)
    while True:
        for link in links:
            link.pump()
        if is_done():
            return
        poller = select.poll()
        for link in links:
            link.watch(poller)
        poller.poll(_POLL_MS)


def _address(unique_id: bytes, rank: int) -> str:
    return f"\0tensorwire-mock-nccl-{hashlib.sha256(unique_id).hexdigest()[:32]}-{rank}"


def _is_same_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def _dial(address: str) -> socket.socket:
    while True:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(address) == 0 and _is_same_user(connection):
            return connection
        connection.close()
        time.sleep(0.005)


def _answer(listener: socket.socket) -> socket.socket:
    while not _is_same_user(connection := listener.accept()[0]):
        connection.close()
    return connection


def _greet(link: Connection, greeting: list[Any]) -> list[Any]:
    def has_answered() -> bool:
        if link.has_ended and not link.inbox["hello"]:
            raise ConnectionError("a rank left while the communicator was being created")
        return bool(link.inbox["hello"])

    link.post("hello", greeting)
    advance([link], has_answered)
    answer: list[Any] = link.inbox["hello"].popleft()[0]
    return answer


def connect(unique_id: bytes, size: int, rank: int, uuid: str, host: str = "") -> list[Connection]:
    """A link to each rank, once all have come. Raises ValueError if they do not form a group, as
    when two have the same GPU on the same host."""
    links, owners = {rank: Connection(None)}, [((host, uuid), rank)]
    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as undo:
        try:
            listener.bind(_address(unique_id, rank))
        except OSError:
            raise ValueError(f"rank {rank} has joined twice") from None
        listener.listen(size)
        for lower in range(size - 1):  # it dials each lower rank, and then answers the others
            sock = _dial(_address(unique_id, lower)) if lower < rank else _answer(listener)
            link = Connection(sock)
            undo.callback(link.close)
            peer, peer_size, peer_uuid, peer_host = _greet(link, [rank, size, uuid, host])
            if peer_size != size:
                raise ValueError(f"rank {rank} expects {size} ranks, and rank {peer} {peer_size}")
            if peer in links:
                raise ValueError(f"rank {peer} has joined twice")
            links[peer], link.is_remote = link, peer_host != host
            owners.append(((peer_host, peer_uuid), peer))
        owners.sort()
        for (gpu, first), (other_gpu, second) in itertools.pairwise(owners):
            if gpu == other_gpu:
                raise ValueError(f"ranks {first} and {second} are on the same GPU, {gpu[1]}")
        undo.pop_all()
    return [links[peer] for peer in range(size)]
