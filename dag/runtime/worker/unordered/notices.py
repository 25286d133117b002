"""Messages to the Python side of a party, this one included. They come among its events."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgpack

from .....channels._native._core import Mailbox, RingClosed
from ....compiler.mailbox import MailboxPlan

_FULL_LINK_SECONDS = 0.0005


class Notices:
    """For the scheduler's thread."""

    def __init__(
        self, mailbox: Mailbox, plan: MailboxPlan, party: int, is_stopped: Callable[[], bool]
    ) -> None:
        self._mailbox, self._party, self._is_stopped = mailbox, party, is_stopped
        self._peer_of = {link.peer: number for number, link in enumerate(plan.links)}
        #: By kind. Each takes the other fields.
        self.handlers: dict[str, Callable[..., None]] = {}

    def send(self, party: int, kind: str, *fields: Any) -> None:
        if party == self._party:
            self._mailbox.events.append(partial(self.handlers[kind], *fields))
        else:
            self._mailbox.notice(self._peer_of[party], msgpack.packb((kind, *fields)))

    def handle(self, notice: bytes) -> None:
        kind, *fields = msgpack.unpackb(notice)
        self.handlers[kind](*fields)

    def flush_to(self, parties: Sequence[int]) -> None:
        """Wait until all that is for these parties has gone."""
        peers, mailbox = set(map(self._peer_of.__getitem__, parties)), self._mailbox
        mailbox.flush()
        while mailbox.is_dirty and not peers.isdisjoint(mailbox.unsent()):
            if self._is_stopped():
                raise RingClosed
            time.sleep(_FULL_LINK_SECONDS)
            mailbox.exchange()
