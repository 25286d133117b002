"""Waiting off the hot path: one event, and one way to time a long wait and warn of it."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from .arguments import Deadline
from .errors import ChannelTimeoutError

__all__ = ["FIRST_WARNING_SECONDS", "Event", "SlowWait", "warning_if_slow"]

#: Later warnings come whenever the wait has doubled.
FIRST_WARNING_SECONDS = 30.0
#: A signal that another thread caught, as from `ray.cancel`, wakes no sleeper.
_SIGNAL_SECONDS = 0.1

_logger = logging.getLogger("tensorwire")


class Event:
    """As `threading.Event`, whose lock Ctrl-C can leave held and a finalizer can deadlock on.
    This one has no shared lock, so it is safe in both."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: set[threading.Lock] = set()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in tuple(self._waiters):
            try:  # noqa: SIM105
                waiter.release()
            except RuntimeError:  # another thread has woken it
                pass

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        longest = _SIGNAL_SECONDS if is_main else threading.TIMEOUT_MAX
        deadline, waiter = Deadline(timeout), threading.Lock()
        waiter.acquire()
        try:
            self._waiters.add(waiter)
            while not self._is_set:
                if deadline.passed:
                    return False
                if waiter.acquire(timeout=deadline.left_up_to(longest)):
                    break
            return True
        finally:
            self._waiters.discard(waiter)


class SlowWait:
    """One wait that may be long. `waiter` names who waits, such as "rank 0"."""

    def __init__(
        self,
        waiter: str,
        timeout: float | None = None,
        waited: float = 0.0,
        warn_after: float | None = None,
    ) -> None:
        self._waiter, self._timeout = waiter, timeout
        self._start = time.monotonic() - waited
        self._warn_after, self._warned_at = warn_after, 0.0

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    @property
    def _next_warning(self) -> float:
        return max(self._warn_after or FIRST_WARNING_SECONDS, 2 * self._warned_at)

    def take_warning(self) -> bool:
        """Whether a warning is due, for a caller that words its own."""
        is_due = (waited := self.waited) >= self._next_warning
        if is_due:
            self._warned_at = waited
        return is_due

    def seconds_left(self, awaited: str) -> float:
        """How long to sleep before asking again. It logs a warning when one is due, and raises
        ChannelTimeoutError at the time-out."""
        waited, timeout = self.waited, self._timeout
        if timeout is not None and waited >= timeout:
            raise ChannelTimeoutError(
                f"{self._waiter} timed out after {timeout:g} s, waiting for {awaited}"
            )
        if self.take_warning():
            who = self._waiter[:1].upper() + self._waiter[1:]
            _logger.warning("%s has waited %.0f s for %s.", who, waited, awaited)
        end = self._next_warning if timeout is None else min(self._next_warning, timeout)
        return max(end - waited, 0.0)

    def until(self, event: Event, awaited: Callable[[], str]) -> None:
        while not event.is_set():
            event.wait(self.seconds_left(awaited()))


@contextmanager
def warning_if_slow(waiter: str, awaited: str) -> Iterator[None]:
    """`SlowWait`'s warnings, for a call that blocks where it cannot give them."""
    done = Event()
    warn = partial(SlowWait(waiter).until, done, lambda: awaited)
    thread = threading.Thread(target=warn, name="tensorwire-warn", daemon=True)
    try:
        if not sys.is_finalizing():  # it would never start
            with suppress(RuntimeError):
                thread.start()
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
