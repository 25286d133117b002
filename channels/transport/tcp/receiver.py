"""The reading end of a data connection. It puts each message in a ring, where this host's readers
find it as they would a neighbour's. It never blocks."""

import socket
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._native._core import LEASE_MIN_BYTES, PreparedMessage, RingWriter
from ...codec import Failure
from ...codec.references import drop_fetches
from . import records

#: These fit in a ring's slot, so sending them cannot fail for lack of memory.
_SHORT_BYTES = 400


@dataclass
class Landing:
    """One route's end of the connection."""

    route: int
    ring: RingWriter
    capacity: int
    #: Whether a Failure can stand in for a message that there is no memory for.
    tolerates_loss: bool = True
    readers: int = 1
    #: Staged messages that the ring has no room for yet, with their lengths.
    backlog: deque[tuple[Any, int]] = field(default_factory=deque)
    published: int = 0
    uncredited: int = 0
    uncredited_bytes: int = 0


@dataclass
class _Filling:
    """A message whose large frames are still arriving. They are discarded if it has failed."""

    landing: Landing
    staged: Any
    lengths: list[int]
    total: int
    frame: int = 0
    offset: int = 0


class Inlet:
    """Its calls raise OSError at the end of the connection, ValueError for a malformed record,
    and RingClosed once this process has left the rings."""

    def __init__(self, sock: socket.socket, landings: Mapping[int, Landing]) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._landings = landings
        self._received = bytearray()
        self._filling: _Filling | None = None
        #: Credits that the socket has had no room for.
        self.owed = b""
        #: The landings that have a backlog, by route.
        self.blocked: dict[int, Landing] = {}

    def read(self) -> None:
        """Take in some of what has arrived."""
        try:
            if self._filling is not None:
                self._fill(self._filling)
                return
            data = self.socket.recv(LEASE_MIN_BYTES)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("the other process closed the connection")
        if not self._received:
            data = self._pass_short(data)
        received = self._received
        received += data
        while len(received) >= records.HEAD.size:
            route, kind, length = records.HEAD.unpack_from(received)
            end = records.HEAD.size + length
            if route not in self._landings:
                raise ValueError(f"malformed record: this connection has no route {route}")
            if len(received) < end:
                return
            body = bytes(received[records.HEAD.size : end])
            del received[:end]
            self._begin(self._landings[route], kind, body)

    def _pass_short(self, data: bytes) -> bytes:
        """The short way, for whole small records that fit in their rings. Returns the rest."""
        at, head = 0, records.HEAD
        while len(data) - at >= head.size:
            route, kind, length = head.unpack_from(data, at)
            landing, end = self._landings.get(route), at + head.size + length
            if kind != records.BYTES or length > _SHORT_BYTES or end > len(data):
                break
            if not landing or landing.backlog or not landing.ring.send(data[end - length : end], 0):
                break
            landing.published += 1
            landing.uncredited += 1
            landing.uncredited_bytes += end - at
            self._credit(landing)
            at = end
        return data[at:]

    def _begin(self, landing: Landing, kind: int, body: bytes) -> None:
        message, lengths = (body, []) if kind == records.BYTES else records.decode(kind, body)
        total = records.HEAD.size + len(body) + sum(lengths)
        answer = records.ACCEPTED
        try:
            staged = landing.ring.stage(message)
        except MemoryError as error:
            if not landing.tolerates_loss:
                raise
            if type(message) is records.Tracked:
                drop_fetches(message, landing.readers)
            staged, answer = _failure_for(landing.ring, error), records.REFUSED
            lengths = [] if kind & records.OFFERED else [-length for length in lengths]
        if kind & records.OFFERED:
            self.owed += records.CREDIT.pack(landing.route, answer)
            self.pay()
        if not lengths:
            self._land(landing, staged, total)
            return
        filling = self._filling = _Filling(landing, staged, lengths, total)
        while self._received and self._filling is not None:
            wanted = lengths[filling.frame]
            piece = self._received[: abs(wanted) - filling.offset]
            del self._received[: len(piece)]
            if wanted > 0:
                filling.staged.put(filling.frame, filling.offset, piece)
            self._advance(filling, len(piece))

    def _fill(self, filling: _Filling) -> None:
        wanted = filling.lengths[filling.frame]
        left = abs(wanted) - filling.offset
        if wanted > 0:
            count = filling.staged.receive(
                filling.frame, filling.offset, left, self.socket.fileno()
            )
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
            self._land(filling.landing, filling.staged, filling.total)

    def _land(self, landing: Landing, staged: PreparedMessage | bytes, length: int) -> None:
        landing.backlog.append((staged, length))
        self.publish(landing)

    def publish(self, landing: Landing) -> None:
        """Move what the ring has room for out of the backlog."""
        backlog = landing.backlog
        while backlog and landing.ring.send(backlog[0][0], 0):
            landing.published += 1
            landing.uncredited += 1
            landing.uncredited_bytes += backlog.popleft()[1]
        if backlog:
            self.blocked[landing.route] = landing
        else:
            self.blocked.pop(landing.route, None)
        self._credit(landing)

    def _credit(self, landing: Landing) -> None:
        # At half of either limit, so a writer that has reached one is sure to hear.
        is_due = 2 * landing.uncredited_bytes >= records.WINDOW_BYTES
        if is_due or 2 * landing.uncredited >= landing.capacity:
            landing.uncredited = landing.uncredited_bytes = 0
            self.owed += records.CREDIT.pack(landing.route, landing.published)
            self.pay()

    def pay(self) -> None:
        try:
            self.owed = self.owed[self.socket.send(self.owed, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:
            self.owed = b""  # reading finds the end, after all that was sent before it


def _failure_for(ring: RingWriter, error: MemoryError) -> Any:
    step = "a transfer between hosts"
    try:
        return ring.stage(Failure.of(error, step, "receiving a value").message)
    except MemoryError:
        return ring.stage(Failure.brief(step).message)
