"""Messages to the Python side of a party, this one included. They come among its events."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgpack

from .....channels._native._core import Activation, Mailbox, RingClosed

_FULL_LINK_SECONDS = 0.0005


class Notices:
    """For the scheduler's thread."""

    def __init__(self, mailbox: Mailbox, party: int, is_stopped: Callable[[], bool]) -> None:
        self._mailbox, self._party, self._is_stopped = mailbox, party, is_stopped
        #: By kind. Each takes the other fields.
        self.handlers: dict[str, Callable[..., None]] = {}

    def send(self, party: int, kind: str, *fields: Any) -> None:
        if party == self._party:
            self.send_here(kind, *fields)
        else:
            self._mailbox.notice(party, msgpack.packb((kind, *fields)))

    def send_here(self, kind: str, *fields: Any) -> None:
        self._mailbox.events.append(partial(self.handlers[kind], *fields))

    def handle(self, notice: bytes, call: Activation | None = None) -> None:
        """One for a replica's call has the execution first, which it knows by another key."""
        kind, *fields = msgpack.unpackb(notice)
        if call is not None:
            fields[0] = call.key
        self.handlers[kind](*fields)

    def flush_to(self, parties: Sequence[int], is_lost: Callable[[], bool] = bool) -> None:
        """Wait until all that is for these parties has gone, or they are lost."""
        peers, mailbox = set(parties), self._mailbox
        mailbox.flush()
        while mailbox.is_dirty and not peers.isdisjoint(mailbox.unsent()) and not is_lost():
            if self._is_stopped():
                raise RingClosed
            time.sleep(_FULL_LINK_SECONDS)
            mailbox.exchange()
