"""Messages that carry a ticket for references in the host's cloakroom."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack

from ..host import current_host
from . import wire

_claiming = threading.RLock()
_dropped: deque[bytes] = deque()


def ticket_frame(ticket: list[str]) -> bytes:
    return bytes([wire.TICKET, *msgpack.packb(ticket)])


def read_ticket(message: list[Any]) -> list[str]:
    return list(wire.read_header(message[0], wire.TICKET, str, str))


class Deposited(list[Any]):
    """As its writer has it."""


class Claimable(list[Any]):
    """As a reader has it. The C core builds these, so there must be no constructor."""

    _fetch: Callable[[], list[Any]] | None = None

    def claim(self) -> Callable[[], list[Any]]:
        """Start to fetch the references, once, and return a function that waits for them."""
        with _claiming:
            if self._fetch is None:
                self._fetch = current_host().cloakroom.claim(read_ticket(self))
            return self._fetch

    def __del__(self) -> None:
        if self._fetch is None:
            _dropped.append(self[0])  # a destructor must not call Ray


def drop_claims(message: list[Any], readers: int) -> None:
    """For a message that this many readers will never see. Raises ValueError without a ticket."""
    _dropped.extend([ticket_frame(read_ticket(message))] * readers)


def forgo_dropped() -> None:
    """Give up the claims of messages that were dropped unread."""
    while _dropped:
        try:
            frame = _dropped.popleft()
        except IndexError:
            return
        host = current_host()
        if host.reference_types:
            host.cloakroom.forgo(read_ticket([frame]), readers=1)
