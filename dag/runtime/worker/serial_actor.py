"""Keeps an actor that runs one call at a time to one thing at a time, its steps included."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from ....channels._native._core import ActorLock
from . import main_thread
from .thread_state import ThreadState

_logger = logging.getLogger("tensorwire")


class SerialActor:
    """Whatever runs the actor's calls tells this when each begins and ends."""

    def __init__(self, instance: object, thread: int) -> None:
        self._instance = instance
        #: The one that runs its calls.
        self.thread = thread
        self.lock = ActorLock(self._run_handed_over)
        self._call = "", 0.0
        self._handed_over: deque[Callable[[], None]] = deque()
        #: Whether the actor's thread is running a step that was handed over to it.
        self.is_in_step = False
        self._counting = threading.Lock()
        self._graphs_by_driver: Counter[str] = Counter()

    # On the actor's thread.

    def begin_call(self, name: str) -> None:
        self.lock.acquire()
        self.lock.time_call()
        self._handed_over.clear()  # any that are left belong to graphs that have stopped
        self._call = name, time.monotonic()

    def end_call(self) -> None:
        """It never raises, and may come without `begin_call`."""
        try:
            if self._graphs_by_driver and self.lock.owner == self.thread:
                self.publish_state()
        except Exception:
            _logger.exception("the actor's thread settings could not be passed on to its steps")
        finally:
            self.lock.release()

    def publish_state(self) -> None:
        main_thread.watch()
        self.lock.state = ThreadState(self._instance)

    def _run_handed_over(self) -> None:
        while self._handed_over and threading.get_ident() == self.thread:
            try:
                self.is_in_step = True
                self._handed_over.popleft()()
            finally:
                self.is_in_step = False

    # On any thread.

    def add_graph(self, driver: str, is_own: bool) -> None:
        with self._counting:
            self.lock.own_graphs += is_own
            self._graphs_by_driver[driver] += 1
        if is_own and threading.get_ident() == self.thread:  # it may run before this call ends
            self.publish_state()

    def remove_graph(self, driver: str, is_own: bool) -> None:
        with self._counting:
            self.lock.own_graphs -= is_own
            self._graphs_by_driver -= Counter([driver])
            if not self._graphs_by_driver:
                self.lock.state = None

    @property
    def has_several_drivers(self) -> bool:
        return len(self._graphs_by_driver) > 1

    def call_in_progress(self) -> tuple[str, float] | None:
        """Its name, and for how many seconds it has run."""
        name, began = self._call
        return (name, time.monotonic() - began) if self.lock.owner == self.thread else None

    def hand_over(self, step: Callable[[], None]) -> None:
        """For a step that holds the lock. The actor's thread runs it once a call waits for that."""
        self._handed_over.append(step)
        self.lock.wake_waiters()
