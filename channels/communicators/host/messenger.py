"""The messages of a host group. Each is a header and a payload.

A collective is a series of rounds, in which every member sends one piece, perhaps an empty one,
to every other. Its header is the call's number, and then what the call is, in words.

M1  If any two members disagree, all find out in the first round, and none sends a second.
M2  A call that fails still uses its number. What is left of it is dropped by later calls.
M3  A member that gives up a call says so, and the call fails for those who are yet to finish it.
M4  A long wait drops leftovers from every ring, so no member is kept from sending by them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from typing import Any, NoReturn, TypeAlias

from numpy import frombuffer, ndarray

from ..._native._core import RingClosed, Rounds, wait
from ...control.group import name_ranks
from ...errors import ChannelError, ChannelTimeoutError
from ...waiting import SlowWait
from .buffers import locate_tensor
from .group import HostGroup
from .links import Link
from .reduce import Reducer

__all__ = ["Messenger", "Plan"]

#: An allreduce's words, its reducer, and the bytes in each of its pieces.
Plan: TypeAlias = tuple[bytes, Reducer, int]

#: How long a wait looks only at the ring that it needs next.
_BRIEF_SECONDS = 0.02
_NUMBER_BYTES = 8
#: In place of a call's description. The payload says why.
_TIMED_OUT, _DISAGREED, _FAILED = b"!timed out", b"!disagreed", b"!failed"
_ERRORS = {_TIMED_OUT: ChannelTimeoutError, _DISAGREED: ValueError, _FAILED: ChannelError}


class Messenger(Rounds):
    """The core runs each round, and calls back for those that are slow or go wrong."""

    def __init__(
        self,
        group: HostGroup,
        timeout: float | None,
        uses_network: bool,
        plan: Callable[..., Plan | None],
    ) -> None:
        peers = tuple((it, it.rank, it.writer, it.reader, it.inbox) for it in group.collective)
        super().__init__(group.rank, peers, ndarray, locate_tensor, plan)
        self.size, self.uses_network = group.size, uses_network
        self._group, self._links = group, group.collective
        self._timeout = timeout
        self._brief = _BRIEF_SECONDS if timeout is None else min(timeout, _BRIEF_SECONDS)
        #: The thread that makes the collective calls. Only it may look at their messages.
        self._thread = get_ident()
        #: What to tell the others if the call fails, where its error is not news. Empty is nothing.
        self._notice: Sequence[Any] | None = None

    def send(self, peer: int, what: bytes, payload: Any) -> None:
        link = self._group.direct[peer]
        try:
            prepared = link.writer.stage([what, payload])
            if not link.writer.send(prepared, self._brief):
                slow_wait = self._slow_wait()
                awaited = f"rank {peer} to receive what it was sent earlier"
                while not link.writer.send(prepared, slow_wait.seconds_left(awaited)):
                    pass
        except RingClosed:
            raise self._group.why_shut(link) from None

    def peek(self, peer: int, what: bytes) -> Any:
        """The peer's next message, which stays until `take`. One that is not `what` is used up,
        so that later calls still pair off."""
        link = self._group.direct[peer]
        while True:
            while not link.inbox:
                self._fetch(link, what)
            if (message := link.inbox[0])[0] == what:
                return message
            if self.take(peer, message):
                sent, message = message[0], None  # the traceback would hold its memory
                raise self._unexpected(peer, sent, what)

    def take(self, peer: int, message: Any) -> bool:
        """False if another thread was quicker. It makes no call, so neither that thread nor Ctrl-C
        can come between the test and the return."""
        inbox = self._group.direct[peer].inbox
        if inbox and inbox[0] is message:
            del inbox[0]
            return True
        return False

    def _fetch(self, link: Link, what: bytes) -> None:
        try:
            link.fetch(self._brief)
            if not link.inbox:
                self._await_message(link, what)
        except RingClosed:
            with suppress(IndexError):
                link.fetch_overflow()
            if not link.inbox:
                raise self._group.why_shut(link) from None

    def begin(self, call: bytes) -> None:
        """Start a collective. If it raises once `calls` has moved, `give_up`."""
        self._begin(call)
        if self._group.has_left:
            raise self._group.why_shut(None)

    def swap(self, pieces: list[Any], dtype: Any) -> list[Any]:
        """One round. Each peer is sent the piece with its rank, which its own then replaces."""
        self._swap(pieces)
        for link in self._links:
            pieces[link.rank] = frombuffer(pieces[link.rank], dtype)
        return pieces

    def give_up(self, error: BaseException) -> None:
        notice = self._notice
        if notice is None:
            is_late = isinstance(error, ChannelTimeoutError)
            why = str(error) if is_late else f"rank {self.rank} gave it up with {error!r}"
            notice = _TIMED_OUT if is_late else _FAILED, why.encode(errors="replace")
        if notice and not self._group.has_left:  # shut rings say that better
            for link in self._links:
                link.notice = [self._header[:_NUMBER_BYTES] + notice[0], notice[1]]
                link.flush_notice()

    def _slow_wait(self) -> SlowWait:
        return SlowWait(f"rank {self.rank}", self._timeout, self._brief)

    def _call(self) -> str:
        return f"collective {self.calls} ({self._header[_NUMBER_BYTES:].decode()})"

    def _raise_why_shut(self, link: Link) -> NoReturn:
        raise self._group.why_shut(link) from None

    def _await_room(self, unsent: dict[Link, bytes]) -> None:
        self._await_round(unsent, self._links)

    def _await_piece(self, link: Link) -> Any:
        self._await_round({}, self._links[self._links.index(link) :])
        return link.inbox.popleft()

    def _await_round(self, unsent: dict[Link, bytes], unheard: list[Link]) -> None:
        """Until all is sent, and this round's message is first in each of the unheard inboxes."""
        slow_wait, number = self._slow_wait(), self._header[:_NUMBER_BYTES]
        staged = {link: link.writer.stage([self._header, piece]) for link, piece in unsent.items()}
        while True:
            still_open = [link for link in self._links if self._catch_up(link)]
            for link in unheard:
                if link.inbox and not link.inbox[0][0].startswith(number):
                    self._fail(_FAILED, b"rank %d gave it up, and has gone on" % link.rank)
                if not link.inbox and link not in still_open:
                    raise self._group.why_shut(link)
            for link, prepared in list(staged.items()):
                try:
                    if link.writer.send(prepared, 0):
                        del staged[link]
                except RingClosed:
                    raise self._group.why_shut(link) from None
            absent = {link.rank for link in (*staged, *(it for it in unheard if not it.inbox))}
            if not absent:
                break
            writers, readers = [it.writer for it in staged], [it.reader for it in still_open]
            if self._group.has_left:
                raise RingClosed
            awaited = f"{name_ranks(absent)} in {self._call()}"
            wait((*writers, *readers), slow_wait.seconds_left(awaited))
        if others := [link for link in unheard if link.inbox[0][0] != self._header]:
            self._notice = ()
            error = self._disagreement(self._header[_NUMBER_BYTES:], others[0])
            for link in unheard:
                link.inbox.popleft()
            raise error

    def _catch_up(self, link: Link) -> bool:
        """Take in what has come, and raise if the peer has given up this call. Returns whether
        more can come."""
        number = self._header[:_NUMBER_BYTES]
        is_open = _take_in(link, number)
        for header, payload in tuple(link.inbox):
            if _is_notice(header) and header.startswith(number):
                self._fail(bytes(header[_NUMBER_BYTES:]), bytes(payload))
        return is_open

    def _fail(self, word: bytes, why: bytes) -> NoReturn:
        self._notice = word, why
        raise _ERRORS[word](f"{self._call()} has failed: {why.decode()}")

    def _unexpected(self, peer: int, sent: bytes, what: bytes) -> ValueError:
        return ValueError(
            f"rank {peer} sent {sent.decode()}, and rank {self.rank} expected {what.decode()}"
        )

    def _disagreement(self, own: bytes, link: Link) -> ValueError:
        theirs = link.inbox[0][0][_NUMBER_BYTES:]
        return ValueError(
            f"the members disagree: rank {self.rank} called {own.decode()}, and rank {link.rank} "
            f"called {theirs.decode()}"
        )

    def _await_message(self, link: Link, what: bytes) -> None:
        """A peer that waits for this thread in the next collective is never going to send. Over
        a network that cannot be told, as the collective may have overtaken the message."""
        slow_wait = self._slow_wait()
        other = self._links[(link.rank - self.rank) % self.size - 1]
        number = (self.calls + 1).to_bytes(_NUMBER_BYTES, "big")
        is_watching = not self.uses_network
        while True:
            is_watching &= self._thread == get_ident()  # another may take the collectives over
            is_open = is_watching and _take_in(other, number)
            # If more has followed, the peer has given that call up.
            headers = [header for header, _ in tuple(other.inbox)] if is_open else []
            link.fetch(0)
            if link.inbox:
                return
            if len(headers) == 1 and headers[0].startswith(number) and not _is_notice(headers[0]):
                error = self._disagreement(b"recv of " + what, other)
                self.begin(b"recv")
                self._notice = _DISAGREED, str(error).encode()
                self.give_up(error)
                raise error
            is_watching = is_open and not headers
            sources = (link.reader, other.reader) if is_watching else (link.reader,)
            wait(sources, slow_wait.seconds_left(f"rank {link.rank} to send"))


def _take_in(link: Link, number: bytes) -> bool:
    """Empty the ring into the inbox, less what is left of earlier calls. False if it is shut."""
    inbox, is_open = link.inbox, True
    try:
        link.fetch(0)
        while link.reader.has_message:
            link.fetch(0)
    except RingClosed:
        is_open = False
    with suppress(IndexError):
        while inbox[0][0] < number:
            inbox.popleft()
    return is_open


def _is_notice(header: bytearray) -> bool:
    return header.startswith(b"!", _NUMBER_BYTES)
