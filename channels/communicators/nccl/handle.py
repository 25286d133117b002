"""The life of one NCCL handle: joining, watching for errors, and the abort.

CuPy's handle has no lock, can be freed twice, and blocks in its destructor. So one thread, the
watchdog, creates it and frees it, and everyone else borrows it.

1. Only the watchdog frees the handle, once, and by `abort`: NCCL's `destroy` waits for peers.
2. `_close_reason` is set before the abort, and nothing borrows the handle once it is set.
3. An abort completes the events of unfinished work. So an event means that a buffer is whole
   only if there is still no close reason afterwards.
4. Arrays are held until their work has ended, which keeps the allocator from reusing them.
5. A query of an event can block until the abort. So the watchdog makes none, and nobody makes one
   under the lock.
6. The abort frees memory that a thread inside NCCL would go on to use, so it waits until there is
   none. One that is blocked there is first released by a revoke, which leaves the handle in place.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

from ...arguments import Deadline
from ...closing import CloseReason
from ...errors import ChannelBrokenError, ChannelClosedError, ChannelError
from ...exiting import at_exit
from ...interrupts import is_interrupt
from ...waiting import Event, SlowWait
from . import cupy_binding
from .events import Reaper
from .pending import PendingWork, Work

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.01
#: While someone waits for pending work, since the GPU may run dry before they hear.
_AWAITED_POLL_SECONDS = 0.0005
#: For a thread inside NCCL to come out. Counted in polls, so that a paused process loses none.
LEAVE_POLLS = 50
#: For work that a healthy communicator has enqueued to finish.
DRAIN_SECONDS = 2.0
#: A send ends on the GPU once NCCL's network thread has the data, which it may yet have to pass on.
LINGER_SECONDS = 0.1
#: The longest that `close` waits.
CLOSE_SECONDS = 5.0

OnFailure = Callable[[BaseException], None]


def _broken_by(cause: BaseException | None, message: str) -> ChannelBrokenError:
    error = ChannelBrokenError(message)
    error.__cause__ = cause
    return error


def _ignore(_calls: str) -> None:
    pass


class Handle:
    """`get_on_failure` must not keep the communicator alive."""

    def __init__(
        self, label: str, timeout: float | None, get_on_failure: Callable[[], OnFailure | None]
    ) -> None:
        self._label, self._timeout, self._get_on_failure = label, timeout, get_on_failure
        self._lock = threading.RLock()  # a signal handler may close
        self._wakeup = Event()
        self._raw: Any = None
        self._close_reason: CloseReason | None = None
        self._inside: Work | None = None
        self.pending = PendingWork(self._lock, self._has_ended, self._wakeup.set)
        #: It is given the names of the calls, just before they are aborted.
        self.on_abort: Callable[[str], None] = _ignore
        self._is_idle = self._must_close = self._was_given_up = False
        self._joined, self._freed = Event(), Event()
        self._pid = os.getpid()
        self._watchdog: threading.Thread | None = None

    def open(
        self,
        create: Callable[[], Any],
        select_device: Callable[[], AbstractContextManager[Any]],
        abandoned: threading.Event | None,
    ) -> None:
        """Nothing interrupts NCCL's own wait for the group, so it is the watchdog that waits."""
        watchdog = threading.Thread(
            target=self._run_watchdog,
            args=(create, select_device),
            name="tensorwire-nccl",
            daemon=True,
        )
        _live.add(self)
        watchdog.start()
        self._watchdog = watchdog
        deadline, slow_wait = Deadline(self._timeout), SlowWait(self._label)
        try:
            while not self._joined.wait(POLL_SECONDS):
                self.check()
                slow_wait.seconds_left("the other members to join")
                if abandoned is not None and abandoned.is_set():
                    raise ChannelClosedError(f"{self._label} was given up while it was joining")
                if deadline.passed:
                    self.fail(f"not all members joined within {self._timeout:g} s")
            self.check()
        except BaseException:
            self.close_later()
            raise

    def check(self) -> None:
        """Raises if it has failed or been closed."""
        if self._close_reason is not None:
            raise self._close_reason.error()

    @contextmanager
    def borrowed(self, name: str) -> Iterator[Any]:
        """CuPy's handle, for NCCL calls and nothing else. One thread at a time."""
        has_begun = False
        try:
            with self._lock:
                self.check()
                self._inside, raw = Work(name, time.monotonic()), self._raw
                self._wake_watchdog()
            has_begun = True
            yield raw
        except GeneratorExit:  # the body never ran
            raise
        except BaseException as error:  # CuPy raises KeyError for a status that it does not know
            is_from_outside = not isinstance(error, Exception) or is_interrupt(error)
            if has_begun or not is_from_outside:  # nobody can tell what has been enqueued
                self.fail(f"{name} raised {type(error).__name__}: {error}", error)
            if is_from_outside:
                raise
        finally:
            self._inside = None
        self.check()

    def track(self, name: str, is_done: Callable[[], bool], held: object, nbytes: int = 0) -> Work:
        """Watch enqueued work, and hold its arrays."""
        work = Work(name, time.monotonic(), is_done, held, nbytes)
        with self._lock:
            work.is_wanted = self._close_reason is None
            if not self._freed.is_set():
                self.pending.add(work)
                self._wake_watchdog()
        self.pending.reap(until=work)
        return work

    def wait_for_room(self) -> None:
        if not self.pending.has_room():
            has_room = Event()
            self.pending.when_room(has_room.set)
            SlowWait(self._label).until(has_room, lambda: "its GPU to finish earlier calls")

    def wait(self, work: Work) -> None:
        """Returns only if the work is complete."""
        began = time.monotonic()
        try:
            while not self._has_ended(work):
                self._poll()
                self.check()
                waited = time.monotonic() - began
                if waited < 1e-3:
                    os.sched_yield()
                else:  # which adds a sixteenth at most
                    time.sleep(min(waited / 16, POLL_SECONDS))
            self._poll()
            self.check()
        except ChannelError:
            work.is_wanted = False
            raise

    def fail(self, why: str, cause: BaseException | None = None) -> None:
        """The first reason stands."""
        reason = CloseReason(f"{self._label} has failed: {why}", partial(_broken_by, cause))
        with self._lock:
            if self._close_reason is not None:
                return
            self._close_reason = reason
        self.pending.close()
        on_failure = self._get_on_failure() if self._joined.is_set() else None
        if on_failure is None:
            if self._joined.is_set() and threading.current_thread() is self._watchdog:
                logger.error("%s", reason.message, exc_info=cause)  # no call may follow
            self.close_later()
            return
        # Not on the watchdog, because the callee's `destroy` waits for that.
        threading.Thread(
            target=self._report, args=(on_failure, reason), name="tensorwire-nccl", daemon=True
        ).start()

    def close_later(self) -> None:
        """Takes no lock, so the garbage collector may call it."""
        self._must_close = True
        self._wakeup.set()

    def close(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child has no watchdog, and the handle is its parent's
        self._refuse_calls()
        self.close_later()
        watchdog = self._watchdog
        if watchdog is None or watchdog is threading.current_thread() or self._was_given_up:
            return
        if not self._joined.is_set():
            return  # there is nothing to abort yet; the watchdog does it if the group ever forms
        watchdog.join(CLOSE_SECONDS)
        if watchdog.is_alive():
            self._give_up()

    def _give_up(self) -> None:
        with self._lock:
            is_first, self._was_given_up = not self._was_given_up, True
        if is_first:
            inside = self._inside
            logger.error(
                "%s was destroyed, but a thread is still inside NCCL's %s. This process is "
                "unusable for NCCL until that returns; restart it to get the GPU back.",
                self._label,
                inside.name if inside else "abort",
            )

    def _report(self, on_failure: OnFailure, reason: CloseReason) -> None:
        try:
            on_failure(reason.error())
        except Exception:
            logger.exception("on_failure of %s raised, so it is aborted now", self._label)
            self.close_later()

    def _refuse_calls(self) -> None:
        with self._lock:
            if self._close_reason is None:
                self._close_reason = CloseReason(f"{self._label} was destroyed")
        self.pending.close()

    def _wake_watchdog(self) -> None:
        if self._is_idle:
            self._wakeup.set()
            self._is_idle = False  # last, so that after Ctrl-C the next call wakes it again

    def _has_ended(self, work: Work) -> bool:
        try:
            return work.is_done()
        except Exception as error:
            self.fail(f"the device failed during {work.name}: {error}", error)
            return False

    def _poll(self) -> bool:
        """Whether NCCL is well. The lock keeps the abort away."""
        with self._lock:
            try:
                if self._raw is not None:
                    self._raw.check_async_error()
            except Exception as error:
                self.fail(f"NCCL reported {type(error).__name__}: {error}", error)
                return False
        return True

    def _run_watchdog(
        self, create: Callable[[], Any], select_device: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        try:
            with select_device(), closing(Reaper(self.pending.reap, select_device)) as reaper:
                self._raw = create()
                self._joined.set()
                try:
                    self._watch(reaper)
                    self._drain(reaper)
                finally:
                    self._abort(reaper)
        except Exception as error:
            if self._joined.is_set():
                logger.warning("%s could not be freed: %r", self._label, error)
            self.fail(f"it could not join its group: {type(error).__name__}: {error}", error)
        finally:
            self.on_abort = _ignore  # its GPU's LaunchOrder may keep this handle for good
            self._freed.set()
            self._joined.set()
            _live.discard(self)

    def _watch(self, reaper: Reaper) -> None:
        while not self._must_close:
            with self._lock:
                has_work = self._inside is not None or bool(self.pending)
                self._is_idle = is_idle = self._close_reason is not None or not has_work
            if not is_idle:
                self._look(reaper)
            # After work it polls once more, so that a busy caller need not wake it each time.
            seconds = _AWAITED_POLL_SECONDS if self.pending.is_awaited else POLL_SECONDS
            self._wakeup.wait(None if is_idle else seconds)
            self._wakeup.clear()

    def _look(self, reaper: Reaper) -> None:
        self._poll()
        oldest = self.pending.oldest()
        if oldest and (self.pending.is_awaited or time.monotonic() - oldest.since >= POLL_SECONDS):
            reaper.reap()  # younger work is left to the caller's next call
        oldest = self.pending.oldest() or self._inside
        if oldest is not None and self._timeout is not None:
            waited = time.monotonic() - max(oldest.since, self.pending.last_progress)
            if waited > self._timeout:
                self.fail(f"{oldest.name} did not finish within {self._timeout:g} s")

    def _drain(self, reaper: Reaper) -> None:
        """Give what is under way its chance to end by itself."""
        self._refuse_calls()
        is_healthy = self._close_reason is not None and self._close_reason.is_clean
        drain, polls = Deadline(DRAIN_SECONDS), 0
        while True:
            reaper.reap()
            with self._lock:
                is_healthy = is_healthy and self._poll()
                is_draining = any(work.is_wanted for work in self.pending)
            is_lingering = time.monotonic() - self.pending.last_progress < LINGER_SECONDS
            is_leaving = self._inside is not None and polls < LEAVE_POLLS
            if not is_leaving and not (
                is_healthy and (is_draining or is_lingering) and not drain.passed
            ):
                return
            polls += 1
            time.sleep(POLL_SECONDS)

    def _abort(self, reaper: Reaper) -> None:
        self._refuse_calls()
        with self._lock:
            raw, self._raw = self._raw, None
            works = (*self.pending, self._inside)
        if unfinished := ", ".join(dict.fromkeys(work.name for work in works if work)):
            logger.warning(
                "%s is aborted with unfinished work (%s). Values computed from it are undefined.",
                self._label,
                unfinished,
            )
            self.on_abort(unfinished)
        if self._inside is not None:
            cupy_binding.revoke(raw)
        while self._inside is not None:
            time.sleep(POLL_SECONDS)
        raw.abort()
        # Copies that follow the aborted kernels on their streams still use the arrays.
        deadline = Deadline(DRAIN_SECONDS)
        while True:
            reaper.reap()
            with self._lock:
                if not self.pending or deadline.passed:
                    self.pending.clear()
                    self._freed.set()
                    return
            time.sleep(POLL_SECONDS)


_live: set[Handle] = set()


def check_nothing_stuck() -> None:
    for handle in list(_live):
        if handle._was_given_up and (inside := handle._inside):
            raise ChannelBrokenError(
                f"this process is unusable for NCCL, because a thread is stuck inside "
                f"{inside.name} of {handle._label}; restart it"
            )


def _close_all() -> None:
    """Lets the last sends out, and leaves nothing for CuPy's destructor to block on."""
    handles = list(_live)
    for handle in handles:
        handle.close_later()
    for handle in handles:
        handle.close()


at_exit(_close_all)
