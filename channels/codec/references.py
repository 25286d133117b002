"""Messages whose ObjectRefs and actor handles wait in the ref registry, under a key."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack

from ..platform import current_host
from . import wire

_fetch_lock = threading.RLock()
_dropped: deque[bytes] = deque()


def ref_key_frame(ref_key: list[str]) -> bytes:
    return bytes([wire.REF_KEY, *msgpack.packb(ref_key)])


def read_ref_key(message: list[Any]) -> list[str]:
    return list(wire.read_header(message[0], wire.REF_KEY, str, str))


class Registered(list[Any]):
    """Such a message, as its writer has it."""


class Fetchable(list[Any]):
    """Such a message, as a reader has it. The C core builds these, so it has no constructor."""

    _fetch: Callable[[], list[Any]] | None = None

    def fetch(self) -> Callable[[], list[Any]]:
        """Start to fetch the references, once, and return a function that waits for them."""
        with _fetch_lock:
            if self._fetch is None:
                self._fetch = current_host().ref_registry.fetch(read_ref_key(self))
            return self._fetch

    def __del__(self) -> None:
        if self._fetch is None:
            _dropped.append(self[0])  # a destructor must not call Ray


def drop_fetches(message: list[Any], readers: int) -> None:
    """For a message that this many readers will never see. Raises ValueError without a ref key."""
    _dropped.extend([ref_key_frame(read_ref_key(message))] * readers)


def release_dropped() -> None:
    """Release the references of messages that were dropped unread."""
    while _dropped:
        try:
            frame = _dropped.popleft()
        except IndexError:
            return
        host = current_host()
        if host.reference_types:
            host.ref_registry.release(read_ref_key([frame]), readers=1)
