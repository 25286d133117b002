"""The reading end of a data connection. It puts each message in a ring, where this host's readers
find it as they would a neighbour's. It never blocks, and one thread uses it at a time."""

import logging
import select
import socket
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._native._core import (
    INLINE_BYTES,
    LEASE_MIN_BYTES,
    RingClosed,
    RingReader,
    RingWriter,
    Window,
    wait,
)
from ...closing import CloseReason
from ...codec import Failure
from ...codec.references import drop_fetches
from ...control.tls import TlsSocket
from . import records

_DECRYPT_BYTES = 1 << 18

_logger = logging.getLogger("tensorwire")


@dataclass(eq=False)
class Inbound(Window):
    """One route, from a connection to a ring. What comes after the ring is shut is dropped."""

    route: int
    ring: RingWriter
    capacity: int
    #: Whether a Failure can stand in for a message that there is no memory for.
    tolerates_loss: bool = True
    readers: int = 1
    #: Gets the sender's reason for ending the route, once the last message is in the ring.
    on_end: Callable[[CloseReason], None] | None = None
    #: The ring's one reader, if a message is to be credited only when that has taken it.
    consumer: RingReader | None = None
    #: What the ring has had no room for: prepared messages with their lengths, then any reason.
    backlog: deque[tuple[Any, int]] = field(default_factory=deque)
    uncredited_bytes: int = 0


@dataclass
class _Filling:
    """A message whose large frames are still arriving. Those of negative length are discarded."""

    inbound: Inbound
    prepared: Any
    lengths: list[int]
    total: int
    frame: int = 0
    offset: int = 0


class Receiver:
    """`read` raises OSError at the end of the connection, ValueError for a malformed record, and
    RingClosed once this process has left the rings."""

    def __init__(self, sock: socket.socket, routes: Iterable[Inbound]) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._routes = {inbound.route: inbound for inbound in routes}
        self._consumed = [inbound for inbound in self._routes.values() if inbound.consumer]
        self._backlogged: set[Inbound] = set()
        self._received = bytearray()
        self._filling: _Filling | None = None
        #: Credits and answers that the socket has had no room for.
        self._unsent = bytearray()
        #: Set by each message that is not short.
        self.has_read_long = False

    def fast_routes(self) -> list[records.FastRoute]:
        fd, routes = self.socket.fileno(), self._routes.values()
        return [
            records.FastRoute(fd, self._unsent, it.route, it.capacity, it, it.ring) for it in routes
        ]

    @property
    def events(self) -> int:
        """What to poll the socket for."""
        return select.POLLIN | select.POLLOUT if self._unsent else select.POLLIN

    @property
    def is_backlogged(self) -> bool:
        return bool(self._backlogged)

    @property
    def is_mid_message(self) -> bool:
        return bool(self._received or self._filling)

    @property
    def is_flushed(self) -> bool:
        """Whether `flush` will have nothing to do until more is read."""
        return not (self._backlogged or self._unsent or self._consumed)

    def flush(self) -> list[RingWriter]:
        """Publish and credit what can be. Call again when one of the rings returned has room."""
        for inbound in tuple(self._backlogged):
            self._publish(inbound)
        full = [inbound.ring for inbound in self._backlogged]
        for inbound in self._consumed:
            assert inbound.consumer is not None
            # The sender's ring has the same limits. Looking for room before counting means that a
            # sender that is full either gets a credit now, or will when there is room here.
            if wait((inbound.ring,), 0) is None:
                full.append(inbound.ring)
            if (count := inbound.consumer.received) > inbound.credited:
                inbound.credited = count
                self.reply(inbound.route, records.CREDIT, count)
        if self._unsent:
            self._send()
        return full

    def reply(self, route: int, kind: int, count: int = 0) -> None:
        self._unsent += records.HEAD.pack(route, kind, count)
        self._send()

    def _send(self) -> None:
        try:
            del self._unsent[: self.socket.send(bytes(self._unsent), socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading finds the end, after all that was sent before it

    def discard(self) -> None:
        """Let go of a message that will never be whole. The backlog can still be flushed."""
        self._filling = None

    def read(self) -> None:
        """Take in some of what has arrived."""
        try:
            if self._filling is None:
                data = self.socket.recv(LEASE_MIN_BYTES)
            elif isinstance(self.socket, TlsSocket):
                data = self.socket.recv(_DECRYPT_BYTES)
            else:
                self._fill(self._filling)
                return
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("the other process closed the connection")
        if self._filling is not None:
            data = data[self._copy_in(data) :]
        elif not self._received:
            data = self._pass_short(data)
        received = self._received
        received += data
        while len(received) >= records.HEAD.size:
            route, kind, length = records.HEAD.unpack_from(received)
            end = records.HEAD.size + length
            if route not in self._routes:
                raise ValueError(f"malformed record: this connection has no route {route}")
            if len(received) < end:
                return
            body = bytes(received[records.HEAD.size : end])
            del received[:end]
            if kind == records.END:
                self._add(self._routes[route], records.decode_end(body), 0)
                self.reply(route, records.DELIVERED)
            else:
                self._begin(self._routes[route], kind, body)

    def _pass_short(self, data: bytes) -> bytes:
        """Publishes whole, short messages while their rings have room. Returns the rest."""
        at, head = 0, records.HEAD
        while len(data) - at >= head.size:
            route, kind, length = head.unpack_from(data, at)
            inbound, end = self._routes.get(route), at + head.size + length
            if kind != records.BYTES or length > INLINE_BYTES or end > len(data):
                break
            if not inbound or inbound.backlog:
                break
            if not self._put(inbound, data[end - length : end], end - at):
                break
            at = end
        return data[at:]

    def _begin(self, inbound: Inbound, kind: int, body: bytes) -> None:
        message, lengths = (body, []) if kind == records.BYTES else records.decode(kind, body)
        total = records.HEAD.size + len(body) + sum(lengths)
        answer = records.ACCEPTED
        self.has_read_long |= not records.is_short(message)
        try:
            prepared = inbound.ring.stage(message)
        except MemoryError as error:
            if not inbound.tolerates_loss:
                raise
            if type(message) is records.Tracked:
                drop_fetches(message, inbound.readers)
            prepared, answer = _failure_for(inbound.ring, error), records.REFUSED
            lengths = [] if kind & records.OFFERED else [-length for length in lengths]
        if kind & records.OFFERED:
            self.reply(inbound.route, answer)
        if not lengths:
            self._add(inbound, prepared, total)
            return
        self._filling = _Filling(inbound, prepared, lengths, total)
        del self._received[: self._copy_in(bytes(self._received))]

    def _copy_in(self, data: bytes) -> int:
        """Returns how much of it belongs to the message that is being filled."""
        at = 0
        while at < len(data) and (filling := self._filling) is not None:
            wanted = filling.lengths[filling.frame]
            piece = memoryview(data)[at : at + abs(wanted) - filling.offset]
            if wanted > 0:
                filling.prepared.put(filling.frame, filling.offset, piece)
            at += len(piece)
            self._advance(filling, len(piece))
        return at

    def _fill(self, filling: _Filling) -> None:
        wanted = filling.lengths[filling.frame]
        left = abs(wanted) - filling.offset
        if wanted > 0:
            fd = self.socket.fileno()
            count = filling.prepared.receive(filling.frame, filling.offset, left, fd)
        else:
            count = len(self.socket.recv(min(left, 1 << 20)))
        if not count:
            raise ConnectionResetError("the other process closed the connection")
        self._advance(filling, count)

    def _advance(self, filling: _Filling, count: int) -> None:
        filling.offset += count
        if filling.offset == abs(filling.lengths[filling.frame]):
            filling.frame, filling.offset = filling.frame + 1, 0
        if filling.frame == len(filling.lengths):
            self._filling = None
            self._add(filling.inbound, filling.prepared, filling.total)

    def _add(self, inbound: Inbound, item: Any, length: int) -> None:
        inbound.backlog.append((item, length))
        self._publish(inbound)

    def _publish(self, inbound: Inbound) -> None:
        backlog = inbound.backlog
        while backlog:
            item, length = backlog[0]
            if type(item) is CloseReason:
                if inbound.on_end is not None:
                    inbound.on_end(item)
            elif not self._put(inbound, item, length):
                self._backlogged.add(inbound)
                return
            backlog.popleft()
        self._backlogged.discard(inbound)

    def _put(self, inbound: Inbound, prepared: Any, length: int) -> bool:
        try:
            if not inbound.ring.send(prepared, 0):
                return False
        except RingClosed:
            pass
        if inbound.consumer is None:
            inbound.count += 1
            inbound.uncredited_bytes += length
            # At half of either limit, so a writer that has reached one is sure to hear.
            is_due = 2 * inbound.uncredited_bytes >= records.WINDOW_BYTES
            if is_due or 2 * (inbound.count - inbound.credited) >= inbound.capacity:
                inbound.credited, inbound.uncredited_bytes = inbound.count, 0
                self.reply(inbound.route, records.CREDIT, inbound.count)
        return True


def _failure_for(ring: RingWriter, error: MemoryError) -> Any:
    step = "a transfer between hosts"
    # No actor reports this failure, so it would be lost if its ref is never read.
    _logger.warning("A value from another host could not be received: %s", error)
    try:
        return ring.stage(Failure.of(error, step, "receiving a value").message)
    except MemoryError:
        return ring.stage(Failure.brief(step).message)
