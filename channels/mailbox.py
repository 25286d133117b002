"""A queue for one reader who waits with a time-out, and writers that may be finalizers.

`queue.Queue` is not safe in a finalizer. `SimpleQueue` is, but before Python 3.13 its `get` blocks
for ever if the time-out passes at the wrong moment.
"""

import threading
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

from .arguments import Deadline

__all__ = ["Mailbox"]

_T = TypeVar("_T")
_LONGEST_SECONDS = 3600.0


class Mailbox(Generic[_T]):
    def __init__(self) -> None:
        self._items: deque[_T] = deque()
        self._notifier = threading.Lock()

    def put(self, item: _T) -> None:
        self._items.append(item)
        with suppress(RuntimeError):  # it is ringing already
            self._notifier.release()

    def get(self, seconds: float | None) -> _T | None:
        """The oldest item, or None if none comes in time."""
        deadline = Deadline(seconds)
        while not self._items:
            if deadline.passed:
                return None
            self._notifier.acquire(timeout=deadline.left_up_to(_LONGEST_SECONDS))
        return self._items.popleft()
