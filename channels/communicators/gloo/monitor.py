"""A lock with waiting, which Ctrl-C cannot leave in the wrong state.

`threading.Condition` takes and releases its lock in Python code, where a signal's handler may
raise. Here only `with` statements on the built-in lock do, and a waiter holds nothing.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ...arguments import Deadline

__all__ = ["Monitor"]

_T = TypeVar("_T")
_LONGEST_SECONDS = 3600.0


class Monitor:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiters: set[Any] = set()

    def notify_all(self) -> None:
        """After a change. The caller need not hold the lock."""
        with self.lock:
            for notifier in self._waiters:
                if notifier.locked():
                    notifier.release()

    def wait_for(self, look: Callable[[], _T], seconds: float | None) -> _T:
        """Calls `look` under the lock until its result is true or time is up, and gives that."""
        deadline, notifier = Deadline(seconds), threading.Lock()
        try:
            while True:
                with self.lock:
                    if (found := look()) or deadline.passed:
                        return found
                    notifier.acquire(blocking=False)
                    self._waiters.add(notifier)
                notifier.acquire(timeout=deadline.left_up_to(_LONGEST_SECONDS))
        finally:
            with self.lock:
                self._waiters.discard(notifier)
