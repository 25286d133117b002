"""One background thread for all of a process's connections, deaths and housekeeping.

It runs while it has clients, and never runs a user's step or touches the hot path.
"""

import heapq
import itertools
import logging
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Protocol

from .._native._core import Notifier
from ..finalizers import on_collection
from .descriptors import new_eventfd

TICK_SECONDS = 1.0

_logger = logging.getLogger("tensorwire")


class Client(Protocol):
    def tick(self) -> None:
        """Called about once a second."""


class Watchable(Protocol):
    def fileno(self) -> int: ...


class Reactor:
    """The methods up to `wait_if_idle` are for any thread; the rest are for its own."""

    _lock = threading.RLock()
    _current: "Reactor | None" = None

    @classmethod
    def serving(cls, client: Client) -> "Reactor":
        """The running reactor, which keeps `client` alive until it is dismissed."""
        with cls._lock:
            reactor = cls._current
            if reactor is None:
                reactor = cls()
                reactor._thread.start()
                cls._current = reactor
            reactor._clients.add(client)
            return reactor

    def __init__(self) -> None:
        eventfd = new_eventfd()
        with closing(eventfd), ExitStack() as on_error:  # a traceback would keep them open
            self._notifier = Notifier(eventfd.fileno())
            on_error.callback(self._notifier.close)
            self._subscription = self._notifier.subscribe()
            on_error.pop_all()
        self._poll = select.poll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._calls: deque[Callable[[], None]] = deque()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._clients: set[Client] = set()
        self._thread = threading.Thread(target=self._run, name="tensorwire-control", daemon=True)
        self.watch(self._subscription, self._subscription.clear)

    def call_soon(self, call: Callable[[], None]) -> None:
        """Takes no lock, so a finalizer may use it. Dropped if the reactor has stopped."""
        self._calls.append(call)
        self._notifier.interrupt()

    def call_when_collected(self, owner: object, call: Callable[[], None]) -> weakref.ref[Any]:
        """As `call_soon`, once `owner` is collected. Dropping the result cancels it."""
        return on_collection(owner, partial(self._calls.append, call), self._notifier.interrupt)

    def is_this_thread(self) -> bool:
        """A finalizer may run here, and must not wait for this thread."""
        return self._thread.ident == threading.get_ident()

    def wait_if_idle(self, timeout: float) -> None:
        """If the last client has gone, wait for the thread to go too."""
        if not self._clients and not self.is_this_thread():
            self._thread.join(timeout)

    def call_later(self, seconds: float, call: Callable[[], None]) -> None:
        """Dropped if the last client goes first."""
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), call))

    def dismiss(self, client: Client) -> None:
        self._clients.discard(client)

    def watch(
        self, source: Watchable, callback: Callable[[], None], events: int = select.POLLIN
    ) -> None:
        """Replaces an earlier watch. Hang-ups and errors are always reported."""
        self._callbacks[source.fileno()] = callback
        self._poll.register(source.fileno(), events)

    def unwatch(self, source: Watchable) -> None:
        """Must come before closing the source."""
        if self._callbacks.pop(source.fileno(), None) is not None:
            self._poll.unregister(source.fileno())

    def _run(self) -> None:
        self.call_later(TICK_SECONDS, self._tick)
        while self._has_work():
            self._dispatch(max(0.0, self._timers[0][0] - time.monotonic()))
            now = time.monotonic()
            while self._timers[0][0] <= now:
                _guarded(heapq.heappop(self._timers)[2])
        self._timers.clear()
        self._callbacks.clear()
        self._calls.clear()
        self._subscription.close()
        self._notifier.close()

    def _has_work(self) -> bool:
        if self._clients and Reactor._current is self:
            return True
        with Reactor._lock:
            if not self._clients and Reactor._current is self:
                Reactor._current = None
            return bool(self._clients)

    def _dispatch(self, timeout: float) -> None:
        ready = [(fd, self._callbacks[fd]) for fd, _ in self._poll.poll(1000 * timeout)]
        for fd, callback in ready:
            if self._callbacks.get(fd) == callback:  # an earlier callback may have closed it
                _guarded(callback)
        while self._calls:
            _guarded(self._calls.popleft())

    def _tick(self) -> None:
        self.call_later(TICK_SECONDS, self._tick)
        for client in list(self._clients):
            if client in self._clients:
                _guarded(client.tick)


def _guarded(call: Callable[[], None]) -> None:
    try:
        call()
    except BaseException:  # without this thread, no death would be noticed
        _logger.exception("tensorwire's control thread hit an unexpected error")


def _forget_parent() -> None:
    Reactor._lock = threading.RLock()
    Reactor._current = None


os.register_at_fork(after_in_child=_forget_parent)
