"""The writing end of a data connection. One thread uses it, and blocks in it."""

import socket
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..._native._core import wait
from ...codec import Message
from . import records

#: The kernel takes 1,024.
_BUFFERS_PER_CALL = 512


@dataclass
class _Window:
    capacity: int
    #: Of each message that has been sent and not credited.
    lengths: deque[int] = field(default_factory=deque)
    total: int = 0
    credited: int = 0


class Outlet:
    """Its calls raise OSError once the connection has ended."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self.socket = sock
        self._windows: dict[int, _Window] = {}
        self._queued: list[Any] = []
        self._queued_bytes = 0
        self._credits = b""
        #: The route whose offer has no answer yet.
        self._offering: int | None = None
        self._was_accepted = False

    def add_route(self, route: int, capacity: int) -> None:
        self._windows[route] = _Window(capacity)

    def queue(self, route: int, message: Message) -> None:
        """Wait for room in the route's window. The message must not change until `flush`."""
        window = self._windows[route]
        while len(window.lengths) >= window.capacity or (
            window.total >= records.WINDOW_BYTES and len(window.lengths) >= records.MIN_WINDOW
        ):
            self._read_credits()
        buffers, length = records.encode(route, message)
        window.lengths.append(length)
        window.total += length
        if length >= records.OFFER_BYTES:
            self._offer(route, *records.as_offer(buffers))
            return
        self._queued += buffers
        self._queued_bytes += length

    def _offer(self, route: int, offer: list[Any], rest: list[Any]) -> None:
        """A reader that refuses lands a Failure in the message's place."""
        self._send_now(offer)
        self._offering = route
        while self._offering is not None:
            self._read_credits()
        if self._was_accepted:
            self._send_now(rest)  # or it would wait for the answers of other hosts

    def _send_now(self, buffers: list[Any]) -> None:
        self._queued += buffers
        self._queued_bytes += sum(memoryview(buffer).nbytes for buffer in buffers)
        self.flush()

    def discard(self) -> None:
        """Let go of what is queued, when the connection has no further use."""
        self._queued, self._queued_bytes = [], 0

    def flush(self) -> None:
        """Returns when the kernel has it all."""
        buffers, left = self._queued, self._queued_bytes
        self._queued, self._queued_bytes, first = [], 0, 0
        while left:
            sent = self.socket.sendmsg(
                buffers[first : first + _BUFFERS_PER_CALL], (), socket.MSG_NOSIGNAL
            )
            left -= sent
            while left and sent:
                view = memoryview(buffers[first]).cast("B")
                buffers[first] = view[sent:]
                first += sent >= len(view)
                sent = max(sent - len(view), 0)

    def _read_credits(self) -> None:
        wait((self.socket,))  # which a executor counts as waiting, and not as writing
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the other process closed the connection")
        data = self._credits + data
        whole = len(data) - len(data) % records.CREDIT.size
        self._credits = data[whole:]
        for route, count in records.CREDIT.iter_unpack(data[:whole]):
            if route == self._offering and count in (records.ACCEPTED, records.REFUSED):
                self._offering, self._was_accepted = None, count == records.ACCEPTED
                continue
            window = self._windows.get(route)
            if window is None or not 0 < count - window.credited <= len(window.lengths):
                raise ConnectionAbortedError("the other process sent a malformed credit")
            while window.credited < count:
                window.total -= window.lengths.popleft()
                window.credited += 1
