"""Sending without waiting for room, where the mailbox cannot do that by itself."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from .....channels._native._core import RingClosed, RingWriter
from .....channels.codec import Message
from .....channels.transport.base import EdgeWriter
from .....channels.transport.tcp.writer import TcpWriter
from ...mailbox import detached, size_of


def _has_room(writer: EdgeWriter | TcpWriter) -> bool:
    try:
        return writer.poll()
    except RingClosed:
        return True  # sending finds that too, and deals with it


class Outboxes:
    """A send that has room waits only for the kernel, as a relay takes whatever comes."""

    def __init__(self) -> None:
        self._backlogs: dict[EdgeWriter, deque[Any]] = {}
        #: By party.
        self._links: dict[int, TcpWriter] = {}
        #: The rings of lanes. What they cannot send is dropped, as the driver will evict one end.
        self.lanes: set[Any] = set()

    def _send(self, ring: Any, message: Message) -> bool:
        try:
            return ring.send(message)  # type: ignore[no-any-return]
        except RingClosed:
            if ring not in self.lanes:
                raise
            return True

    def send(self, writer: EdgeWriter, message: Message) -> int:
        """Returns the size of its value."""
        size, ring = size_of(message) + writer.bytes_beside, writer.ring
        if writer not in self._backlogs and _has_room(writer):
            self._send(ring, message)
        else:
            kept = ring.stage(message) if type(ring) is RingWriter else detached(message)
            self._backlogs.setdefault(writer, deque()).append(kept)
        return size

    def link_to(self, party: int, writer: TcpWriter) -> Any:
        self._links[party] = writer
        return lambda piece: _has_room(writer) and self._send(writer, piece)

    def forget(self, party: int, writers: Iterable[EdgeWriter]) -> None:
        """Of a lane that has been detached."""
        self.lanes.discard(self._links.pop(party, None))
        for writer in writers:
            self.lanes.discard(writer.ring)
            for message in self._backlogs.pop(writer, ()):
                writer.withdraw(message)

    @property
    def is_backlogged(self) -> bool:
        return bool(self._backlogs)

    def flush(self) -> None:
        for writer, backlog in tuple(self._backlogs.items()):
            while backlog and _has_room(writer):
                self._send(writer.ring, backlog.popleft())
            if not backlog:
                del self._backlogs[writer]

    def sources(self, unsent: list[int]) -> list[Any]:
        """What to wait for, to send the backlogs and these parties' envelopes."""
        links = [self._links[party] for party in unsent if party in self._links]
        writers: list[EdgeWriter | TcpWriter] = [*self._backlogs, *links]
        return [source for writer in writers for source in writer.sources]

    def close(self) -> None:
        self._backlogs.clear()
