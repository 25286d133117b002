"""One member's attachment to a CPU group's shared memory, and how it learns who has gone.

Each rank writes one arena. Its ring 0 carries nothing, and is shut when the rank leaves in good
order. Then come two rings for each peer: one for sends, and one for collectives, so that neither
is stuck behind the other. Each rank alone holds the writing end of a pipe, its lifeline.

G1  The state of a shut ring names the root cause: which rank went, and whether it died.
G2  A member that fails because another went shuts all its rings, so nobody waits on it.
G3  What was published stays readable, whatever has been shut.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..._native import _core
from ...arguments import Deadline
from ...control.descriptors import Descriptor, new_eventfd
from ...control.reactor import Reactor
from ...errors import ChannelBrokenError, ChannelClosedError, ChannelError, ChannelTimeoutError
from ...transport.shm import memory

__all__ = ["Group", "Link", "Vigil", "name_ranks", "provision"]

FIRST_WARNING_SECONDS = 30.0
_FAREWELL_RING = 0
#: Members are at most one round apart, which leaves room to say that a call was given up.
_COLLECTIVE_SLOTS = 4

_logger = logging.getLogger("tensorwire")


def provision(size: int, common: list[Descriptor], lifelines: list[Descriptor]) -> None:
    """Fills the lists, so that the caller can close what there is after a failure. All members
    get `common`: the arenas, the notifiers and the lifelines' reading ends."""
    slots = (max(4, min(256, 1024 // size)), _COLLECTIVE_SLOTS)
    rings = ((1, (1,)), *((count, (member,)) for member in range(1, size) for count in slots))
    common.extend(Descriptor.opened(_core.create_arena, size, rings) for _ in range(size))
    common.extend(new_eventfd() for _ in range(size))
    for _ in range(size):
        watched, held = map(Descriptor, os.pipe())
        common.append(watched)
        lifelines.append(held)


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


class Vigil:
    """One long wait: its deadline, and its warnings."""

    def __init__(self, rank: int, timeout: float | None, waited: float = 0.0) -> None:
        self._rank, self._timeout = rank, timeout
        self._start = time.monotonic() - waited
        self._warn_at = FIRST_WARNING_SECONDS
        self._deadline = Deadline(None if timeout is None else timeout - waited)

    def seconds_left(self, waiting_for: str) -> float:
        """Until it must be asked again. Raises ChannelTimeoutError at the deadline."""
        left = self._deadline.left()
        if left == 0:
            raise ChannelTimeoutError(
                f"rank {self._rank} timed out after {self._timeout:g} s, waiting for {waiting_for}"
            )
        if left is not None:
            return left
        waited = time.monotonic() - self._start
        if waited >= self._warn_at:
            _logger.warning("Rank %d has waited %.0f s for %s.", self._rank, waited, waiting_for)
        while waited >= self._warn_at:
            self._warn_at *= 2
        return self._warn_at - waited


class Link:
    """A ring to one peer, and a ring from it."""

    __slots__ = ("_ends", "inbox", "owed", "rank", "reader", "writer")

    def __init__(self, group: "Group", peer: int, lane: int) -> None:
        size, arenas = group.size, group.arenas
        outward = arenas[group.rank], 2 * ((peer - group.rank) % size) - 1 + lane
        inward = arenas[peer], 2 * ((group.rank - peer) % size) - 1 + lane
        self._ends = outward, inward
        self.rank = peer
        self.writer = _core.RingWriter(*outward, memory.QUEUED_BYTES)
        self.reader = _core.RingReader(*inward, list)
        #: Taken from the ring, and not used yet.
        self.inbox: deque[Any] = deque()
        #: A message for which there was no room. The control thread goes on trying.
        self.owed: list[Any] | None = None

    def fetch(self, timeout: float) -> None:
        """Move a message to the inbox. No bytecode runs in between, so Ctrl-C cannot lose it."""
        self.inbox.extend(filter(None, map(self.reader.receive, (timeout,))))

    def settle(self) -> None:
        message = self.owed
        with suppress(_core.RingClosed):
            if message is None or not self.writer.send(message, 0):
                return
        if self.owed is message:
            self.owed = None

    def shut(self, state: int) -> None:
        for arena, ring in self._ends:
            arena.shut(ring, state)

    def state(self) -> int:
        return next(filter(None, (arena.state(ring) for arena, ring in self._ends)), _core.OPEN)


class Group:
    """A member of a group of one has no descriptors."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.arenas: list[_core.Arena] = []
        #: By peer.
        self.direct: dict[int, Link] = {}
        #: Starting with the next rank, so that members do not all turn to the same one.
        self.collective: list[Link] = []
        self.has_left = False
        #: Both are called on the control thread.
        self.on_death: Callable[[ChannelError], None] = lambda _: None
        self.on_tick: Callable[[], None] = lambda: None
        self._notifiers: list[_core.Notifier] = []
        self._watched: dict[int, Descriptor] = {}
        self._lifeline: Descriptor | None = None
        self._reactor: Reactor | None = None
        self._dead: int | None = None
        #: A peer may pass on a death before the control thread sees it.
        self._heard_dead: int | None = None

    def attach(self, common: Sequence[Descriptor], lifeline: Descriptor) -> None:
        """Keeps duplicates of the descriptors. After a failure, `leave`."""
        rank, size = self.rank, self.size
        self._lifeline = Descriptor.opened(os.dup, lifeline.fileno())
        self._notifiers.extend(
            _core.Notifier(notifier.fileno()) for notifier in common[size : 2 * size]
        )
        for writer in range(size):
            members = [*range(writer, size), *range(writer)]
            notifiers = (
                self._notifiers[m] if writer in (rank, m) or m == rank else None for m in members
            )
            fd = common[writer].fileno()
            self.arenas.append(_core.Arena(fd, members.index(rank), tuple(notifiers), memory.admit))
        for peer in (*range(rank + 1, size), *range(rank)):
            self._watched[peer] = Descriptor.opened(os.dup, common[2 * size + peer].fileno())
            self.direct[peer] = Link(self, peer, 0)
            self.collective.append(Link(self, peer, 1))

    def start(self) -> None:
        self._reactor = Reactor.serving(self)
        self._reactor.call_soon(partial(self._watch, self._reactor))

    def why_shut(self, link: Link | None) -> ChannelError:
        """For a call that met RingClosed. It passes the news on (G2)."""
        try:
            state = _core.OPEN if self.has_left or link is None else link.state()
        except _core.RingClosed:
            state = _core.OPEN
        if state == _core.OPEN:
            cause = "was destroyed" if self.has_left else "belongs to the process that joined"
            return ChannelClosedError(f"the communicator of rank {self.rank} {cause}")
        self._shut(state)
        rank, has_left = divmod(state - _core.BROKEN, 2)
        if not has_left:
            self._heard_dead = rank
        dead = self._heard_dead if self._dead is None else self._dead
        if dead is None:
            return ChannelClosedError(f"rank {rank} has destroyed its communicator")
        return _death_of(dead)

    def leave(self) -> None:
        """Waits for nothing, so it is safe on any thread and in a finalizer."""
        self.has_left = True
        self._shut(_core.BROKEN + 2 * self.rank + 1)
        if len(self.arenas) > self.rank:
            self.arenas[self.rank].shut(_FAREWELL_RING, _core.CLOSED)
        for arena in self.arenas:
            arena.leave()
        for link in (*self.direct.values(), *self.collective):
            link.inbox.clear()
        for notifier in self._notifiers:
            notifier.close()
        if self._lifeline is not None:
            self._lifeline.close()  # after leaving, or the others would free the values held here
        if self._reactor is not None:
            self._reactor.call_soon(partial(self._retire, self._reactor))
        else:
            for lifeline in self._watched.values():
                lifeline.close()

    def tick(self) -> None:
        if self.arenas:
            self.arenas[self.rank].trim(memory.IDLE_SECONDS, 0)
        for link in self.collective:
            if link.owed:
                link.settle()
        self.on_tick()

    def _shut(self, state: int) -> None:
        for link in (*self.direct.values(), *self.collective):
            link.shut(state)

    def _watch(self, reactor: Reactor) -> None:
        for peer, lifeline in self._watched.items():
            reactor.watch(lifeline, partial(self._on_hang_up, reactor, peer))

    def _on_hang_up(self, reactor: Reactor, peer: int) -> None:
        self._forget(reactor, peer)
        try:
            is_news = self._dead is None and not self.arenas[peer].state(_FAREWELL_RING)
        except _core.RingClosed:
            is_news = False
        if is_news:
            self._dead = peer
            self._shut(_core.BROKEN + 2 * peer)
        for writer, arena in enumerate(self.arenas):
            arena.mark_dead((peer - writer) % self.size)
        if is_news:
            self.on_death(_death_of(peer))

    def _forget(self, reactor: Reactor, peer: int) -> None:
        lifeline = self._watched.pop(peer)
        reactor.unwatch(lifeline)
        lifeline.close()

    def _retire(self, reactor: Reactor) -> None:
        for peer in list(self._watched):
            self._forget(reactor, peer)
        reactor.dismiss(self)


def _death_of(rank: int) -> ChannelBrokenError:
    return ChannelBrokenError(
        f"the process of rank {rank} ended without destroying its communicator"
    )
