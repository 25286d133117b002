"""As threading.Event, whose lock Ctrl-C can leave held, so that `set` blocks for ever."""

import threading


class Flag:
    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[threading.Lock] = []

    def set(self) -> None:
        self.is_set = True
        while self._waiters:
            self._waiters.pop().release()

    def wait(self, timeout: float) -> bool:
        waiter = threading.Lock()
        waiter.acquire()
        if not self.is_set:
            self._waiters.append(waiter)
        return self.is_set or waiter.acquire(timeout=timeout)
