"""A channel's one ring, as one process has it.

Member 0 writes, members 1 to n read, and member n + 1 is the creator. The ring's state says whether
the channel is open, closed, or broken, and by which member. Its cause says how.
"""

import os
import traceback
from collections.abc import Sequence
from contextlib import suppress

from .._native import _core
from ..closing import CloseReason
from ..codec.references import Fetchable, discard_unread
from ..control.descriptors import Descriptor, new_notifier
from ..transport.shm import memory
from ..transport.shm.mesh import Route

WRITER = 0
CLOSED = CloseReason("the channel is closed")
_LONGEST_ERROR = 1000


def name_member(member: int, route: Route) -> str:
    return "the writer" if member == WRITER else f"reader {member} of {len(route.readers)}"


def loss_of(member: int, route: Route, address: str | None = None) -> CloseReason:
    """The address is that of a member that shares no memory with this process."""
    cause = "had not joined when its creator exited"
    if address is not None:
        cause = f"its host ({address}) was lost"
    who = name_member(member, route)
    return CloseReason.broken(f"{who} exited without closing the channel, or {cause}", member)


def failure_of(error: BaseException) -> CloseReason:
    """For an exception that leaves `with channel:`."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR]
    text = text.encode(errors="replace").decode()
    return CloseReason.broken(f"process {os.getpid()} failed inside `with channel:`, with {text}")


def new_memfd(route: Route) -> Descriptor:
    shape = (route.capacity, route.readers)
    return Descriptor.opened(_core.create_arena, len(route.readers) + 2, (shape,))


class ChannelRing:
    """It takes over `memfd`. `shut` and `reason` are for any thread."""

    def __init__(
        self, route: Route, member: int, memfd: Descriptor, notifiers: Sequence[_core.Notifier]
    ) -> None:
        self.route, self._memfd, self._notifiers = route, memfd, tuple(notifiers)
        self._attached: list[_core.Arena] = []
        self.arena = self.attach(member)
        self.notifier = notifiers[member]
        self._state = _core.OPEN
        #: By state. The ring holds only the start of a long cause.
        self._reasons = {_core.CLOSED: CLOSED}

    @classmethod
    def shared(cls, route: Route, member: int, descriptors: Sequence[Descriptor]) -> "ChannelRing":
        """From the arena's descriptor, and then each member's eventfd."""
        memfd, *eventfds = descriptors
        return cls(route, member, memfd, [_core.Notifier(it.fileno()) for it in eventfds])

    @classmethod
    def private(cls, route: Route) -> "ChannelRing":
        """For a process at one end of a TCP connection. It acts for every member."""
        return cls(route, WRITER, new_memfd(route), [new_notifier()] * (len(route.readers) + 2))

    def attach(self, member: int) -> _core.Arena:
        arena = _core.Arena(self._memfd.fileno(), member, self._notifiers, memory.admit)
        self._attached.append(arena)
        return arena

    def open_writer(self) -> _core.RingWriter:
        return _core.RingWriter(self.arena, 0, self.route.queued_bytes)

    @property
    def reason(self) -> CloseReason | None:
        """None while it is open."""
        with suppress(_core.RingClosed):  # we leave only after seeing it shut
            if state := self.arena.state(0):
                if state not in self._reasons:
                    self._reasons[state] = self._read_failure(state - _core.BROKEN)
                self._state = state  # never OPEN, which another thread may know to be stale
        return self._reasons.get(self._state)

    def _read_failure(self, member: int) -> CloseReason:
        peer = member if member <= len(self.route.readers) else None
        if cause := self.arena.cause(0).decode(errors="ignore"):
            return CloseReason.broken(cause, peer)
        who = "a process" if peer is None else name_member(peer, self.route)
        return CloseReason.broken(f"{who} failed, or exited without closing the channel", peer)

    def shut(self, reason: CloseReason) -> None:
        """The first reason stands. What has been written can still be read."""
        if reason.is_clean:
            self.arena.shut(0, _core.CLOSED)
            return
        state = _core.BROKEN + (len(self.route.readers) + 1 if reason.peer is None else reason.peer)
        if self.reason is None:
            self._reasons.setdefault(state, reason)
        self.arena.shut(0, state, reason.message.encode(errors="replace").replace(b"\0", b" "))

    def discard_for(self, reader: int) -> None:
        """Drop what was written to a reader that will never join."""
        with suppress(OSError):  # its references then stay until they expire
            arena = self.attach(reader)
            discard_unread(_core.RingReader(arena, 0, Fetchable))
            arena.leave()

    def trim(self) -> None:
        self.arena.trim(memory.IDLE_SECONDS, self.route.keep_bytes)

    def leave(self) -> None:
        for arena in self._attached:
            arena.leave()
        for notifier in self._notifiers:
            notifier.close()
        self._memfd.close()
