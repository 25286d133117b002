"""Makes the calls of `execute` wait while their graph is being recovered."""

import asyncio
import os
import threading
from contextlib import suppress
from functools import partial

from ....channels._native._core import call_lending_actor
from ....channels.arguments import Deadline
from ....channels.interrupts import is_interrupt
from ....channels.waiting import Event
from ...errors import SubmitTimeoutError, copy_error
from .deadlines import Terms


class Recovery:
    """One call of `recover`. Like an Event, it has no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        #: The one that does the work, once it has begun.
        self.thread: int | None = None
        self.error: Exception | None = None
        self._ended = Event()
        self._futures: dict[asyncio.Future[None], None] = {}

    def fail(self, error: Exception) -> None:
        if not is_interrupt(error):
            self.error = copy_error(error)  # whose traceback would hold this object

    def end(self) -> None:
        """It may be repeated."""
        self._ended.set()
        for future in list(self._futures):
            with suppress(RuntimeError):  # its loop is closed
                future.get_loop().call_soon_threadsafe(_wake, future)

    @property
    def can_be_waited_for(self) -> bool:
        """Not from a signal handler that has interrupted it, nor in a forked child."""
        is_elsewhere = self.thread != threading.get_ident() and self._pid == os.getpid()
        return is_elsewhere and not self._ended.is_set()

    def wait(self, timeout: float | None) -> bool:
        return call_lending_actor(partial(self._ended.wait, timeout))

    async def wait_async(self, timeout: float | None) -> bool:
        future = asyncio.get_running_loop().create_future()
        try:
            self._futures[future] = None
            if not self._ended.is_set():
                await asyncio.wait([future], timeout=timeout)
        finally:
            del self._futures[future]
        return self._ended.is_set()


class Recoveries(set[Recovery]):
    """Those of one graph that have not ended. Each wait returns the last error among them."""

    def wait(self, terms: Terms, submit_timeout: float | None) -> Exception | None:
        deadline, error = Deadline(terms.seconds_to_submit(submit_timeout)), None
        while (recovery := self._any()) is not None:
            if not recovery.wait(deadline.left()):
                raise _timed_out(terms, submit_timeout)
            error = recovery.error or error
        return None if error is None else copy_error(error)

    async def wait_async(self, terms: Terms, submit_timeout: float | None) -> Exception | None:
        deadline, error = Deadline(terms.seconds_to_submit(submit_timeout)), None
        while (recovery := self._any()) is not None:
            if not await recovery.wait_async(deadline.left()) and deadline.passed:
                raise _timed_out(terms, submit_timeout)
            error = recovery.error or error
        return None if error is None else copy_error(error)

    def _any(self) -> Recovery | None:
        return next((one for one in list(self) if one.can_be_waited_for), None)


def _timed_out(terms: Terms, submit_timeout: float | None) -> SubmitTimeoutError:
    terms.check_deadline("the graph to recover")
    return SubmitTimeoutError(
        f"the graph did not recover within {submit_timeout} s (submit_timeout), and this "
        "execution was not submitted"
    )


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
