"""The writing end of an edge that has readers on other hosts."""

import select
from collections.abc import Callable
from typing import Any, NoReturn

from ..._native._core import Latch, RingClosed, RingWriter, wait
from ...codec import Message
from ...waiting import Event
from .sender import Sender

_READY = Latch()
_READY.set()


class TcpWriter:
    """Writes to this host's readers, and once to each other host, straight from the message's
    memory. It is for one thread, and only `send` blocks. See `EdgeWriter` for the calls."""

    def __init__(
        self,
        route: int,
        ring: RingWriter | None,
        senders: dict[int, Sender],
        on_break: Callable[[int, Exception], None],
        has_left: Event,
    ) -> None:
        self._route, self._ring, self._senders = route, ring, senders
        self._on_break, self._has_left = on_break, has_left
        self._is_broken = False

    @property
    def sources(self) -> tuple[Any, ...]:
        senders = self._senders.values()
        awaited = [sender for sender in senders if not sender.is_flushed]
        awaited = awaited or [sender for sender in senders if not sender.has_room(self._route)]
        return tuple((it.socket, it.events) for it in awaited) or (self._ring or _READY,)

    def poll(self) -> bool:
        return self._has_credit() and (self._ring is None or wait((self._ring,), 0) is not None)

    def try_send(self, message: Message) -> bool:
        if not self.poll():
            return False
        if self._ring is not None:
            self._ring.send(message)  # first, as it alone can fail and leave the route usable
        for peer, sender in self._senders.items():
            try:
                sender.queue(self._route, message)
                sender.flush()
            except Exception as error:
                self._break(peer, error)
        return True

    def flush(self) -> bool:
        is_flushed = True
        for peer, sender in self._senders.items():
            if not sender.is_flushed:
                is_flushed &= self._pump(peer, sender)
        return is_flushed

    def send(self, message: Message) -> bool:
        try:
            while not self.try_send(message):
                wait(self.sources)
            while not self.flush():
                self._await_sockets()
        except RingClosed:
            if self._is_broken:
                self._has_left.wait()  # the driver finds the cause, and then stops everyone
            raise
        return True

    def _await_sockets(self) -> None:
        """A full socket takes too long to be worth spinning for, and counts as writing."""
        sources = self.sources
        if not any(events & select.POLLOUT for _, events in sources):
            wait(sources)  # for the answer to an offer
            return
        poller = select.poll()
        for sock, events in sources:
            poller.register(sock, events)
        poller.poll()

    def _has_credit(self) -> bool:
        if self._is_broken:
            raise RingClosed
        route, has_credit = self._route, True
        for peer, sender in self._senders.items():
            if not (sender.is_flushed and sender.has_room(route)):
                has_credit &= self._pump(peer, sender) and sender.has_room(route)
        return has_credit

    def _pump(self, peer: int, sender: Sender) -> bool:
        try:
            sender.read()
            return sender.flush()
        except Exception as error:
            self._break(peer, error)

    def _break(self, peer: int, error: Exception) -> NoReturn:
        self._is_broken = True
        for sender in self._senders.values():
            sender.discard()
        self._on_break(peer, error)
        raise RingClosed from None
