"""Sending without waiting for room, where the mailbox cannot do that by itself."""

from collections import deque
from typing import Any

from .....channels._native._core import RingClosed, RingWriter
from .....channels.codec import Message
from .....channels.transport.base import EdgeWriter
from .....channels.transport.tcp.writer import TcpWriter


def size_of(message: Message) -> int:
    if type(message) is bytes:
        return len(message)
    frames: Any = message
    return sum(memoryview(frame).nbytes for frame in frames)


def detached(message: Message) -> Message:
    """It no longer shares memory with its value."""
    if isinstance(message, list):
        message[:] = map(bytes, message)  # in place, as its class tells whether it has references
    return message


def _has_room(writer: EdgeWriter | TcpWriter) -> bool:
    try:
        return writer.poll()
    except RingClosed:
        return True  # sending finds that too, and deals with it


class Outboxes:
    """A send that has room waits only for the kernel, as a relay takes whatever comes."""

    def __init__(self) -> None:
        self._backlogs: dict[EdgeWriter, deque[Any]] = {}
        #: By peer.
        self._links: dict[int, TcpWriter] = {}

    def send(self, writer: EdgeWriter, message: Message) -> int:
        """Returns the size of its value."""
        size, ring = size_of(message) + writer.bytes_beside, writer.ring
        if writer not in self._backlogs and _has_room(writer):
            ring.send(message)
        else:
            kept = ring.stage(message) if type(ring) is RingWriter else detached(message)
            self._backlogs.setdefault(writer, deque()).append(kept)
        return size

    def link_to(self, peer: int, writer: TcpWriter) -> Any:
        self._links[peer] = writer
        return lambda piece: _has_room(writer) and writer.send(piece)

    @property
    def is_backlogged(self) -> bool:
        return bool(self._backlogs)

    def flush(self) -> None:
        for writer, backlog in tuple(self._backlogs.items()):
            while backlog and _has_room(writer):
                writer.ring.send(backlog.popleft())
            if not backlog:
                del self._backlogs[writer]

    def sources(self, unsent: list[int]) -> list[Any]:
        """What to wait for, to send the backlogs and these peers' envelopes."""
        links = [self._links[peer] for peer in unsent if peer in self._links]
        writers: list[EdgeWriter | TcpWriter] = [*self._backlogs, *links]
        return [source for writer in writers for source in writer.sources]

    def close(self) -> None:
        self._backlogs.clear()
