"""The writing end of a data connection. It never blocks, and one thread uses it at a time."""

import select
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..._native._core import RingReader, Window
from ...closing import CloseReason
from ...codec import Message
from ...control.tls import is_handshaking
from . import records

#: The kernel takes 1,024.
_BUFFERS_PER_CALL = 512


@dataclass
class _Window(Window):
    capacity: int | None
    on_reply: Callable[[int, int], None] | None
    #: The number and the length of each message that is not short, until it is credited.
    lengths: deque[tuple[int, int]] = field(default_factory=deque)
    total: int = 0

    def forget_credited(self) -> None:
        while self.lengths and self.lengths[0][0] < self.credited:
            self.total -= self.lengths.popleft()[1]


@dataclass
class _Offer:
    route: int
    #: The large frames, which go only if the receiver accepts.
    frames: list[Any]
    #: What was queued afterwards.
    followers: list[Any] = field(default_factory=list)


class Sender:
    """`flush` and `read` raise OSError once the connection has ended."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._windows: dict[int, _Window] = {}
        self._unsent: list[Any] = []
        #: What a fast path has begun to send. It comes before the rest.
        self._begun = bytearray()
        self._offers: deque[_Offer] = deque()
        self._received = b""

    def add_route(
        self, route: int, capacity: int | None, on_reply: Callable[[int, int], None] | None = None
    ) -> None:
        """With no capacity, the caller limits what is sent. `on_reply` gets a kind and a count."""
        self._windows[route] = _Window(capacity, on_reply)

    def has_room(self, route: int) -> bool:
        window = self._windows[route]
        if window.lengths:
            window.forget_credited()  # a fast path takes credits too
        count = window.count - window.credited
        return window.capacity is None or (
            count < window.capacity
            and (window.total < records.WINDOW_BYTES or count < records.MIN_WINDOW)
        )

    def fast_route(self, route: int, ring: RingReader) -> records.FastRoute:
        window = self._windows[route]
        assert window.capacity is not None
        fd = self.socket.fileno()
        return records.FastRoute(fd, self._begun, route, window.capacity, window, ring)

    @property
    def is_flushed(self) -> bool:
        return not (self._unsent or self._offers or self._begun)

    @property
    def is_mid_message(self) -> bool:
        return bool(self._received)

    @property
    def uncredited_bytes(self) -> int:
        return sum(window.total for window in self._windows.values())

    @property
    def events(self) -> int:
        """What to poll the socket for."""
        can_send = self._unsent and not is_handshaking(self.socket)
        return select.POLLIN | select.POLLOUT if can_send else select.POLLIN

    def queue(self, route: int, message: Message) -> None:
        """For a route that has room. The message must not change until it is flushed."""
        buffers, length = records.encode(route, message)
        window = self._windows[route]
        if not records.is_short(message):
            window.lengths.append((window.count, length))
            window.total += length
        window.count += 1
        if length < records.OFFER_BYTES:
            self._append(buffers)
        else:
            offer, frames = records.as_offer(buffers)
            self._append(offer)
            self._offers.append(_Offer(route, frames))

    def queue_end(self, route: int, reason: CloseReason) -> None:
        self._append([records.encode_end(route, reason)])

    def _append(self, buffers: list[Any]) -> None:
        (self._offers[-1].followers if self._offers else self._unsent).extend(buffers)

    def flush(self) -> bool:
        """Give the kernel what it will take, and return whether that was all."""
        unsent = self._unsent
        if self._begun:
            unsent.insert(0, bytes(self._begun))
            self._begun.clear()
        while unsent:
            batch = unsent[:_BUFFERS_PER_CALL]
            try:
                sent = self.socket.sendmsg(batch, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            done = 0
            while sent:
                buffer = unsent[done]
                length = len(buffer) if type(buffer) is bytes else memoryview(buffer).nbytes
                if sent < length:
                    unsent[done] = memoryview(buffer).cast("B")[sent:]
                    break
                sent, done = sent - length, done + 1
            del unsent[:done]
            if done < len(batch):  # it is full, and trying again now would send only scraps
                return False
        return not self._offers

    def discard(self) -> None:
        """Let go of what is queued, when the connection has no further use."""
        self._unsent.clear()
        self._begun.clear()
        self._offers.clear()

    def read(self) -> None:
        """Take in the credits and answers that have arrived."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("the other process closed the connection")
        data = self._received + data
        whole = len(data) - len(data) % records.HEAD.size
        self._received = data[whole:]
        for route, kind, count in records.HEAD.iter_unpack(data[:whole]):
            window = self._windows.get(route)
            if window is None or not self._apply(route, window, kind, count):
                raise ConnectionAbortedError("the other process sent a malformed credit")
            if window.on_reply is not None:
                window.on_reply(kind, count)

    def _apply(self, route: int, window: _Window, kind: int, count: int) -> bool:
        """Returns whether the reply makes sense."""
        if kind == records.CREDIT and window.credited < count <= window.count:
            window.credited = count
            window.forget_credited()
            return True
        is_answer = kind in (records.ACCEPTED, records.REFUSED)
        if is_answer and self._offers and self._offers[0].route == route:
            # A receiver that refuses puts a Failure in the message's place.
            offer = self._offers.popleft()
            self._unsent += offer.frames if kind == records.ACCEPTED else ()
            self._unsent += offer.followers
            return True
        return kind in (records.DELIVERED, records.CLOSE)
