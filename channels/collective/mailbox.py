"""Small messages between the members of a named group, beside its communicator.

They travel over shared memory and TCP whatever the back end, in order for each pair of members.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from .._native._core import RingClosed, wait
from ..communicators.cpu.communicator import CPUCommunicator
from ..control import framing
from ..control.group import Rendezvous
from ..waiting import SlowWait

__all__ = ["Mailbox"]

_FULL_SECONDS = 0.005


class _Links(CPUCommunicator):
    def _connect(self, group: Any, rendezvous: Rendezvous) -> None:
        """The rendezvous stays open, for the group's own communicator."""
        self._add_transports(group, rendezvous)


class Mailbox:
    """For one thread at a time, except for `wait` and `close`. `on_message` may `post`."""

    def __init__(self, on_message: Callable[[int, list[Any]], None]) -> None:
        self._on_message = on_message
        self._outbox: deque[tuple[int, bytes]] = deque()
        self._links: _Links | None = None
        #: By peer, while more can come from it.
        self.readers: dict[int, Any] = {}

    def open(self, rendezvous: Rendezvous) -> None:
        """All members call it together."""
        is_cancelled = rendezvous.is_cancelled
        links = _Links(rendezvous.size, rendezvous, rendezvous.rank)
        rendezvous.is_cancelled = is_cancelled
        assert links._group is not None
        self._group = links._group
        self.readers = {peer: link.reader for peer, link in self._group.direct.items()}
        self._links = links

    def close(self) -> None:
        if self._links is not None:
            self._links.destroy()

    def post(self, peers: Iterable[int], *message: Any) -> None:
        """It leaves at the next `flush`."""
        body = msgpack.packb(message, unicode_errors="backslashreplace")
        self._outbox.extend([(peer, body) for peer in peers])

    def flush(self, may_wait: bool = True) -> bool:
        """What is for a peer that has gone is dropped. A peer that runs always makes room. If it
        may not wait, it also drops what has no room, and then returns False."""
        outbox, slow_wait, had_room = self._outbox, None, True
        while outbox and self._links is not None:
            peer, body = outbox[0]
            try:
                is_full = not self._group.direct[peer].writer.send([body], _FULL_SECONDS)
            except RingClosed:
                is_full = False
            if is_full and may_wait:
                slow_wait = slow_wait or SlowWait(f"rank {self._group.rank}")
                slow_wait.seconds_left(f"rank {peer} to read its group's messages")
                self.receive()  # or two full rings could wait for each other
            else:
                had_room &= not is_full
                outbox.popleft()
        return had_room

    def receive(self) -> None:
        """All that has come."""
        for peer in tuple(self.readers):
            while self.receive_from(peer, 0):
                pass

    def receive_from(self, peer: int, seconds: float) -> bool:
        try:
            message = self.readers[peer].receive(seconds)
        except (RingClosed, KeyError):
            self.readers.pop(peer, None)
            return False
        if message is not None:
            self._on_message(peer, framing.unpack(message[0]))
        return message is not None

    def wait(self, seconds: float | None) -> None:
        """Until there may be something to receive."""
        if readers := tuple(self.readers.values()):
            wait(readers, seconds)

    def why_gone(self, peer: int) -> BaseException:
        return self._group.why_shut(self._group.direct[peer])
