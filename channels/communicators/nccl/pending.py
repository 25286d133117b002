"""The calls that one NCCL handle has launched, and that its GPU has not finished.

A host can run far ahead of its GPU, and each such call holds its arrays. So callers wait for room
before they make more. That cannot deadlock: they wait only for calls that they have made already.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

#: There is room for another call below both of these, and always behind a single call.
MAX_BYTES = 256 << 20
#: Far below the length of CUDA's launch queue, which blocks a thread inside NCCL when it is full.
MAX_CALLS = 64

Callback = Callable[[], object]


@dataclass
class Work:
    """A call that is on the device, or on its way there."""

    name: str
    since: float
    is_done: Callable[[], bool] = bool
    held: object = None
    nbytes: int = 0
    #: False once its caller has been told that it failed.
    is_wanted: bool = True


class PendingWork:
    """For any thread. Callbacks come on any thread too, perhaps at once, and must not block. They
    also come when the handle fails or is closed."""

    def __init__(
        self, lock: "threading.RLock", has_ended: Callable[[Work], bool], on_awaited: Callback
    ) -> None:
        """`has_ended` can block, so it is never called under the lock."""
        self._lock, self._has_ended, self._on_awaited = lock, has_ended, on_awaited
        self._queue: deque[Work] = deque()
        self._nbytes = self._finished = 0
        self._waiters: list[tuple[Callable[[], bool], Callback]] = []
        self._weighed: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.is_closed = False
        #: When a call was last seen to finish.
        self.last_progress = 0.0

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Work]:
        with self._lock:
            return iter(tuple(self._queue))

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def oldest(self) -> Work | None:
        with self._lock:
            return self._queue[0] if self._queue else None

    def weigh(self, nbytes: int, allocations: Sequence[tuple[Any, int]]) -> int:
        """What a call of `nbytes` holds, since a small view holds all of its allocation. That
        counts only once, or slices of a lasting cache would go two at a time."""
        if sum([size for _, size in allocations]) <= 2 * nbytes:
            return nbytes
        fresh = 0
        for owner, size in allocations:
            if id(owner) not in self._weighed:
                self._weighed[id(owner)] = owner
                fresh += size
        return max(nbytes, fresh)

    def add(self, work: Work) -> None:
        with self._lock:
            self._queue.append(work)
            self._nbytes += work.nbytes

    def reap(self, until: Work | None = None) -> None:
        """NCCL runs one handle's work in order, whatever the streams."""
        while (work := self.oldest()) and work is not until and self._has_ended(work):
            with self._lock:
                if self.oldest() is work:
                    self._nbytes -= self._queue.popleft().nbytes
                    self._finished += 1
                    self.last_progress = time.monotonic()
        self._notify()

    def clear(self) -> None:
        with self._lock:
            self._queue.clear()

    def has_room(self) -> bool:
        count = len(self._queue)
        return count <= 1 or (count < MAX_CALLS and self._nbytes < MAX_BYTES) or self.is_closed

    def when_room(self, callback: Callback) -> None:
        self._when(self.has_room, callback)

    def when_finished(self, callback: Callback) -> None:
        """It does not wait for calls that are made later."""
        with self._lock:
            launched = self._finished + len(self._queue)
        self._when(lambda: self._finished >= launched, callback)

    def close(self) -> None:
        """Ends every wait."""
        self.is_closed = True
        self._notify()

    def _when(self, is_met: Callable[[], bool], callback: Callback) -> None:
        with self._lock:
            self._waiters.append((is_met, callback))
        self._notify()
        self._on_awaited()

    def _notify(self) -> None:
        if not self._waiters:
            return
        with self._lock:
            due = [waiter for waiter in self._waiters if self.is_closed or waiter[0]()]
            self._waiters = [waiter for waiter in self._waiters if waiter not in due]
        for _, callback in due:
            callback()


def when_all_finished(queues: Sequence[PendingWork], callback: Callback) -> None:
    left = itertools.count(len(queues), -1)

    def on_one() -> None:
        if not next(left):
            callback()

    for queue in queues:
        queue.when_finished(on_one)
    on_one()
