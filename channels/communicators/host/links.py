"""The rings between a member and its peers.

There are two lanes to each peer, one for sends and one for collectives, so that neither is stuck
behind the other. The state of a shut ring names the root cause: which rank went, and how.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..._native import _core
from ...closing import CloseReason
from ...control.descriptors import Descriptor
from ...transport.shm import memory

LANES = DIRECT, COLLECTIVE = range(2)
LEFT, DIED, LOST = range(3)
_MESSAGES = (
    "rank {} has destroyed its communicator",
    "the process of rank {} ended without destroying its communicator",
    "the process of rank {} has ended, or the connection to it is lost",
)


def direct_slots(size: int) -> int:
    """How many sends may wait for one peer, in a group of this size."""
    return max(4, min(256, 1024 // size))


def state_of(rank: int, how: int) -> int:
    return _core.BROKEN + len(_MESSAGES) * rank + how


def reason_of(state: int) -> CloseReason:
    rank, how = divmod(state - _core.BROKEN, len(_MESSAGES))
    message = _MESSAGES[how].format(rank)
    return CloseReason(message, peer=rank) if how == LEFT else CloseReason.broken(message, rank)


class Arenas:
    """One party's attachment to shared memory in which each party writes one arena. It keeps
    duplicates of the descriptors: a memfd for each party, and then an eventfd for each."""

    def __init__(self, party: int, descriptors: Sequence[Descriptor]) -> None:
        size = len(descriptors) // 2
        self.by_writer: list[_core.Arena] = []
        self._notifiers: list[_core.Notifier] = []
        try:
            self._notifiers.extend(_core.Notifier(it.fileno()) for it in descriptors[size:])
            for writer in range(size):
                members = [*range(writer, size), *range(writer)]
                signalled = (
                    self._notifiers[m] if party in (writer, m) or m == writer else None
                    for m in members
                )
                fd, member = descriptors[writer].fileno(), members.index(party)
                self.by_writer.append(_core.Arena(fd, member, tuple(signalled), memory.admit))
        except BaseException:
            self.leave()
            raise
        self.own = self.by_writer[party]

    def trim(self) -> None:
        self.own.trim(memory.IDLE_SECONDS, 0)

    def leave(self) -> None:
        for arena in self.by_writer:
            arena.leave()
        for notifier in self._notifiers:
            notifier.close()


class Link:
    """One lane: a ring to the peer with this rank, and a ring from it."""

    __slots__ = ("_ends", "inbox", "notice", "overflow", "rank", "reader", "writer")

    def __init__(
        self, rank: int, outward: tuple[_core.Arena, int], inward: tuple[_core.Arena, int]
    ) -> None:
        self._ends = outward, inward
        self.rank = rank
        self.writer = _core.RingWriter(*outward, memory.QUEUED_BYTES)
        self.reader = _core.RingReader(*inward, list)
        #: Taken from the ring, and not used yet.
        self.inbox: deque[Any] = deque()
        #: The last messages of a peer that has left, for which the ring had no room.
        self.overflow: deque[Any] = deque()
        #: A message for which there was no room. The control thread goes on trying.
        self.notice: list[Any] | None = None

    def fetch(self, timeout: float) -> None:
        """Move a message to the inbox. No bytecode runs in between, so Ctrl-C cannot lose it."""
        self.inbox.extend(filter(None, map(self.reader.receive, (timeout,))))

    def fetch_overflow(self) -> None:
        """As `fetch`, once the ring is shut and empty. Raises IndexError if there is no more."""
        self.inbox.extend(map(deque.popleft, (self.overflow,)))

    def flush_notice(self) -> None:
        notice = self.notice
        with suppress(_core.RingClosed):
            if notice is None or not self.writer.send(notice, 0):
                return
        if self.notice is notice:
            self.notice = None

    def shut(self, state: int) -> None:
        for arena, ring in self._ends:
            arena.shut(ring, state)

    def state(self) -> int:
        (own, outward), (peers, inward) = self._ends
        return own.state(outward) or peers.state(inward)
