"""The messages of a CPU group. Each is a header and a payload.

A collective is a series of rounds, in which every member sends one piece, perhaps an empty one,
to every other. Its header is the call's number, and then what the call is, in words.

M1  If any two members disagree, all find out in the first round, and none sends a second.
M2  A call that fails still uses its number. What is left of it is dropped by later calls.
M3  A member that gives up a call says so, and the call fails for those who are yet to finish it.
M4  A long wait drops leftovers from every ring, so no member is kept from sending by them.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from numpy import frombuffer

from ..errors import ChannelError, ChannelTimeoutError
from ..shm._core import RingClosed, wait
from .cpu_group import Group, Link, Vigil, name_ranks

__all__ = ["Messenger"]

#: How long a wait looks only at the ring that it needs next.
_BRIEF_SECONDS = 0.02
_NUMBER_BYTES = 8
#: In place of a call's description. The payload says why.
_TIMED_OUT, _FAILED = b"!timed out", b"!failed"


class Messenger:
    def __init__(self, group: Group, timeout: float | None) -> None:
        self.rank, self.size = group.rank, group.size
        self._group, self._links = group, group.collective
        self._timeout = timeout
        self._brief = _BRIEF_SECONDS if timeout is None else min(timeout, _BRIEF_SECONDS)
        self._calls = 0
        self._header = b""
        #: What to tell the others if the call fails, where its error is not news. Empty is nothing.
        self._notice: Sequence[Any] | None = None

    def send(self, peer: int, what: bytes, payload: Any) -> None:
        link = self._group.direct[peer]
        try:
            parcel = link.writer.stage([what, payload])
            if not link.writer.send(parcel, self._brief):
                vigil = self._vigil()
                awaited = f"rank {peer} to receive what it was sent earlier"
                while not link.writer.send(parcel, vigil.seconds_left(awaited)):
                    pass
        except RingClosed:
            raise self._group.why_shut(link) from None

    def receive(self, peer: int, what: bytes) -> Any:
        """A message that is not `what` is used up too, so that later calls still pair off."""
        link = self._group.direct[peer]
        try:
            message: Any = link.reader.receive(self._brief)
            if message is None:
                vigil = self._vigil()
                while message is None:
                    message = link.reader.receive(vigil.seconds_left(f"rank {peer} to send"))
        except RingClosed:
            raise self._group.why_shut(link) from None
        if message[0] != what:
            sent, message = message[0].decode(), None  # the traceback would hold its memory
            raise ValueError(
                f"rank {peer} sent {sent}, and rank {self.rank} expected {what.decode()}"
            )
        return message[1]

    def begin(self, call: bytes) -> None:
        """Start a collective. If it raises from here on, `give_up`."""
        self._notice = None
        self._calls += 1
        self._header = self._calls.to_bytes(_NUMBER_BYTES, "big") + call
        if self._group.has_left:
            raise self._group.why_shut(None)

    def swap(self, pieces: list[Any], dtype: Any) -> list[Any]:
        """One round. Each peer is sent the piece with its rank, which its own then replaces."""
        header, brief, links = self._header, self._brief, self._links
        link = None
        try:
            for link in links:
                if not link.writer.send([header, pieces[link.rank]], brief):
                    self._send_when_room(link, [header, pieces[link.rank]])
            for link in links:
                inbox = link.inbox
                if not inbox:
                    link.fetch(brief)
                if not inbox or inbox[0][0] != header:
                    self._await_all(links[links.index(link) :])
                pieces[link.rank] = frombuffer(inbox.popleft()[1], dtype)
                if inbox or link.reader.ticket is not None:
                    self._look_behind(link)
        except (RingClosed, IndexError):  # leaving empties the inboxes
            raise self._group.why_shut(link) from None
        return pieces

    def give_up(self, error: BaseException) -> None:
        notice = self._notice
        if notice is None:
            is_late = isinstance(error, ChannelTimeoutError)
            why = str(error) if is_late else f"rank {self.rank} gave it up with {error!r}"
            notice = _TIMED_OUT if is_late else _FAILED, why.encode(errors="replace")
        if notice:
            for link in self._links:
                link.owed = [self._header[:_NUMBER_BYTES] + notice[0], notice[1]]
                link.settle()

    def _vigil(self) -> Vigil:
        return Vigil(self.rank, self._timeout, self._brief)

    def _call(self) -> str:
        return f"collective {self._calls} ({self._header[_NUMBER_BYTES:].decode()})"

    def _send_when_room(self, link: Link, message: list[Any]) -> None:
        vigil, parcel = self._vigil(), link.writer.stage(message)
        while not link.writer.send(parcel, 0):
            sources = (link.writer, *self._drop_leftovers(()))
            wait(sources, vigil.seconds_left(f"rank {link.rank} in {self._call()}"))

    def _await_all(self, links: Sequence[Link]) -> None:
        """Until this round's message is first in each of these inboxes."""
        vigil = self._vigil()
        while True:
            sources = self._drop_leftovers(links)
            for link in links:
                self._check_present(link)
            if not (absent := [link.rank for link in links if not link.inbox]):
                break
            if self._group.has_left:
                raise RingClosed
            wait(sources, vigil.seconds_left(f"{name_ranks(absent)} in {self._call()}"))
        if others := [link for link in links if link.inbox[0][0] != self._header]:
            self._notice = ()
            theirs = others[0].inbox[0][0][_NUMBER_BYTES:].decode()
            for link in links:
                link.inbox.popleft()
            raise ValueError(
                f"the members disagree: rank {self.rank} called "
                f"{self._header[_NUMBER_BYTES:].decode()}, and rank {others[0].rank} called {theirs}"
            )

    def _drop_leftovers(self, needed: Sequence[Link]) -> tuple[Any, ...]:
        """Returns the readers from which more may come, and whose inboxes are empty."""
        number, readers = self._header[:_NUMBER_BYTES], []
        for link in self._links:
            try:
                while True:
                    if not link.inbox:
                        link.fetch(0)
                    if not link.inbox or link.inbox[0][0] >= number:
                        break
                    link.inbox.popleft()
            except RingClosed:
                if link in needed:
                    raise self._group.why_shut(link) from None
            else:
                if not link.inbox:
                    readers.append(link.reader)
        return tuple(readers)

    def _check_present(self, link: Link) -> None:
        """Raises if the first message in the inbox shows that the peer has given up this call."""
        if not link.inbox:
            return
        header, payload = link.inbox[0]
        word = bytes(header[_NUMBER_BYTES:])
        if header[:_NUMBER_BYTES] != self._header[:_NUMBER_BYTES]:
            word, payload = _FAILED, b"rank %d gave it up, and has gone on" % link.rank
        if word in (_TIMED_OUT, _FAILED):
            self._notice = word, bytes(payload)
            kind = ChannelTimeoutError if word == _TIMED_OUT else ChannelError
            raise kind(f"{self._call()} has failed: {bytes(payload).decode()}")

    def _look_behind(self, link: Link) -> None:
        """A member that comes after a peer has given up must fail too, though its piece is here.
        Otherwise one would repeat the call while the other went on to the next."""
        if not link.inbox:
            with suppress(RingClosed):
                link.fetch(0)
        if link.inbox and link.inbox[0][0].startswith(self._header[:_NUMBER_BYTES]):
            self._check_present(link)
