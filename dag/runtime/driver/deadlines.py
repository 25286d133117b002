"""Cancels executions at their deadlines, on the reactor's thread, whether or not anyone waits."""

import heapq
import itertools
import math
import time
import weakref
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ....channels.control.reactor import TICK_SECONDS, Reactor
from ...errors import DeadlineExceededError

#: The reactor is woken to forget the finished executions after this many have been added.
_NEW_BEFORE_SORTING = 4096


@dataclass(slots=True)
class Terms:
    """What one call of `execute` has asked for, and when it was made."""

    priority: int
    deadline: float | None
    began: float

    @property
    def due(self) -> float:
        return math.inf if self.deadline is None else self.began + self.deadline

    def seconds_to_submit(self, submit_timeout: float | None) -> float | None:
        limits = [limit for limit in (self.deadline, submit_timeout) if limit is not None]
        return max(self.began + min(limits) - time.monotonic(), 0.0) if limits else None

    def check_deadline(self, awaited: str) -> None:
        """For a call that has given up waiting."""
        if time.monotonic() >= self.due:
            raise DeadlineExceededError(
                f"the deadline of {self.deadline} s passed while the execution waited for "
                f"{awaited}, and it was not submitted"
            )


class _Session(Protocol):
    result_table: Any
    observer: Any

    def is_running(self, number: int) -> bool: ...

    def expire(self, number: int, entry: Any, deadline: float) -> None:
        """`entry` is None if all of the execution's refs have been dropped."""


#: When it is due, a tie-breaker, the execution's number, its entry, and the deadline in seconds. It
#: keeps nothing of the execution alive.
_Timer = tuple[float, int, int, "weakref.ref[Any]", float]


class Deadlines:
    """Of one session, which holds it. The reactor's calls hold the session, and only while there
    are timers. None of those calls is further off than a tick."""

    def __init__(self) -> None:
        self._order = itertools.count()
        #: Any thread appends here. The heap is the reactor's.
        self._new: deque[_Timer] = deque()
        self._heap: list[_Timer] = []
        #: The reactor is sure to look by this time.
        self._next_look = math.inf
        self._alarm = math.inf

    def add(
        self, session: _Session, entry: Any, terms: Terms | None, is_retry: bool = False
    ) -> None:
        """For any thread. If it is interrupted, call it again with `is_retry`."""
        if terms is None or terms.deadline is None or entry is None or not entry.is_submitted:
            return
        due, new = terms.began + terms.deadline, self._new
        new.append((due, next(self._order), entry.number, weakref.ref(entry), terms.deadline))
        if due < self._next_look or len(new) == _NEW_BEFORE_SORTING or is_retry:
            reactor = session.observer.inquiries.reactor
            self._next_look = -math.inf
            reactor.call_soon(partial(self._look, reactor, session))

    def _on_alarm(self, reactor: Reactor, session: _Session, alarm: float) -> None:
        if alarm == self._alarm:  # else an earlier one has replaced it
            self._alarm = math.inf
            self._look(reactor, session)

    def _look(self, reactor: Reactor, session: _Session) -> None:
        self._next_look = math.inf
        table, heap, now = session.result_table, self._heap, time.monotonic()
        table.drain()
        new = [self._new.popleft() for _ in range(len(self._new))]
        for timer in new:
            if session.is_running(timer[2]):
                heapq.heappush(heap, timer)
        is_quiet = not new and bool(heap) and heap[0][0] > now
        if is_quiet or len(heap) > 2 * (table.submitted - table.completed):
            heap[:] = [timer for timer in heap if session.is_running(timer[2])]
            heapq.heapify(heap)
        while heap and heap[0][0] <= now:
            _, _, number, entry, deadline = heapq.heappop(heap)
            if session.is_running(number):
                session.expire(number, entry(), deadline)
        # A finished timer counts too, or each call in a series of quick ones would wake us.
        if dues := [due for due, *_ in (*heap[:1], *new[-1:]) if due > now]:
            alarm = min(*dues, now + TICK_SECONDS)
            if alarm < self._alarm:
                self._alarm = alarm
                reactor.call_later(alarm - now, partial(self._on_alarm, reactor, session, alarm))
        self._next_look = self._alarm


def exceeded(number: int, deadline: float) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"execution {number} was cancelled, as it did not finish within its deadline of "
        f"{deadline} s"
    )
