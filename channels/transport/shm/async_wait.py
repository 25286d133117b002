"""The asyncio face of `_core.wait`. The tasks of one loop share a subscription for each
notifier."""

import asyncio
import bisect
import heapq
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

from ..._native import _core
from ...arguments import Deadline
from ...control.descriptors import Descriptor

#: The longest that a wait holds up the event loop, to spare a quick reply the cost of sleeping.
LINGER_SECONDS = 30e-6
#: An actor's own graph can run only when its call looks for a result, so that must be often.
LENDING_SECONDS = 1e-3
#: So many tasks of a queue can go in one turn of the event loop.
_TASKS_WOKEN_TOGETHER = 16

_Sources = tuple[Any, ...]
_Waiting = dict["asyncio.Future[None]", _Sources]


class _Watcher:
    """Wakes the tasks of one loop that wait on one notifier."""

    def __init__(self, loop: asyncio.AbstractEventLoop, notifier: _core.Notifier) -> None:
        self._key = (loop, notifier)
        self._count = 0
        self._unnumbered: _Waiting = {}
        #: These become ready in order, so only the first is looked at. The list is a heap.
        self._by_number: dict[int, _Waiting] = {}
        self._numbers: list[int] = []
        self._subscription = notifier.subscribe()
        loop.add_reader(self._subscription.fileno(), self._on_readable)
        _watchers[self._key] = self

    def add(self, woken: "asyncio.Future[None]", sources: _Sources, number: int | None) -> _Waiting:
        """Returns what to give to `remove`."""
        if number is not None and number not in self._by_number:
            self._by_number[number] = {}
            heapq.heappush(self._numbers, number)
        waiting = self._unnumbered if number is None else self._by_number[number]
        waiting[woken] = sources
        self._count += 1
        return waiting

    def remove(self, woken: "asyncio.Future[None]", waiting: _Waiting) -> None:
        del waiting[woken]
        self._count -= 1
        if not self._count:
            _watchers.pop(self._key, None)
            _stop_watching(self._key[0], self._subscription)

    def has_earlier(self, number: int) -> bool:
        return bool(self._numbers) and self._numbers[0] < number

    def wake_early(self, notifier: _core.Notifier, number: int) -> None:
        loop, own = self._key
        if own is notifier and (waiting := self._by_number.get(number)):
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_wake_ready, waiting)

    def _on_readable(self) -> None:
        self._subscription.clear()
        _wake_ready(self._unnumbered)
        while self._numbers and _wake_ready(self._by_number[self._numbers[0]]):
            del self._by_number[heapq.heappop(self._numbers)]


def _wake_ready(waiting: _Waiting) -> bool:
    """Returns whether none is left waiting."""
    are_all_woken = True
    for woken, sources in list(waiting.items()):
        if woken.done() or _core.arm(sources):
            _wake(woken)
        else:
            are_all_woken = False
    return are_all_woken


# Weak, so that a loop that is closed with tasks still waiting can be collected.
_watchers: "weakref.WeakValueDictionary[object, _Watcher]" = weakref.WeakValueDictionary()


def _stop_watching(
    loop: asyncio.AbstractEventLoop, source: _core.Subscription | Descriptor
) -> None:
    if not loop.is_closed() and source.fileno() >= 0:
        loop.remove_reader(source.fileno())
    source.close()


def wake_early(notifier: _core.Notifier, number: int) -> None:
    """For any thread: the sources with this number have become ready out of turn."""
    for reference in _watchers.valuerefs():
        if (watcher := reference()) is not None:
            watcher.wake_early(notifier, number)


async def wait_async(
    sources: _Sources,
    targets: Iterable[_core.Notifier | int],
    timeout: float | None,
    number: int | None = None,
) -> None:
    """Return when a source was ready or time is up; the caller looks again to learn which.

    `targets` are the sources' notifiers and descriptors. Other tasks always get to run, and
    cancelling uses nothing up. Sources that have a `number` must become ready in that order among
    those of their notifier, or else be announced with `wake_early`.
    """
    await asyncio.sleep(0)
    loop = asyncio.get_running_loop()
    if _core.lends_actor():
        timeout = LENDING_SECONDS if timeout is None else min(timeout, LENDING_SECONDS)
    targets = set(targets)
    is_behind = number is not None and any(
        (known := _watchers.get((loop, target))) and known.has_earlier(number) for target in targets
    )
    if _core.linger(sources, 0 if timeout == 0 or is_behind else LINGER_SECONDS) or timeout == 0:
        return
    woken = loop.create_future()
    with ExitStack() as cleanup:
        for target in targets:
            if isinstance(target, int):
                # A loop has one reader for each descriptor, and the original may have its own.
                copy = Descriptor(os.dup(target))
                cleanup.callback(_stop_watching, loop, copy)
                loop.add_reader(copy.fileno(), _wake, woken)
                continue
            try:
                watcher = _watchers.get((loop, target)) or _Watcher(loop, target)
            except _core.RingClosed:
                return
            cleanup.callback(watcher.remove, woken, watcher.add(woken, sources, number))
        if timeout is not None:
            cleanup.callback(loop.call_later(timeout, _wake, woken).cancel)
        if not _core.arm(sources):
            await woken


class LoopReader:
    """Makes a loop call back whenever a notifier is signalled, until `close`."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, notifier: _core.Notifier, call: Callable[[], None]
    ) -> None:
        self._loop, self._call, self._subscription = loop, call, notifier.subscribe()
        loop.add_reader(self._subscription.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        self._subscription.clear()
        self._call()

    def close(self) -> None:
        _stop_watching(self._loop, self._subscription)


class TaskQueues(dict[asyncio.AbstractEventLoop, "deque[asyncio.Future[None]]"]):
    """Lets the tasks of each loop go by priority, and then in the order of asking. Empty if none
    waits."""

    def __init__(self) -> None:
        #: What each task in `reach_front` sleeps on, by its future from `enter`.
        self._alarms: dict[asyncio.Future[None], asyncio.Future[None]] = {}
        #: Minus each priority that is not 0.
        self._ranks: dict[asyncio.Future[None], int] = {}

    def _rank(self, own: "asyncio.Future[None]") -> int:
        return self._ranks.get(own, 0)

    def is_first(self, own: "asyncio.Future[None]") -> bool:
        """One that has reached the front may since have been passed by a higher priority."""
        return self[own.get_loop()][0] is own

    @contextmanager
    def enter(self, priority: int = 0) -> Iterator["asyncio.Future[None]"]:
        """A future that is done once the tasks ahead have left the block."""
        loop = asyncio.get_running_loop()
        queue, own = self.setdefault(loop, deque()), loop.create_future()
        if priority:
            self._ranks[own] = -priority
        if self._ranks:
            bisect.insort(queue, own, key=self._rank)
        else:
            queue.append(own)
        _wake(queue[0])
        try:
            yield own
        finally:
            queue.remove(own)
            self._ranks.pop(own, None)
            if not queue:
                del self[loop]
            elif not loop.is_closed():
                _wake(queue[0])
                if (first := self._alarms.get(queue[0])) is not None and not first.done():
                    alarms = map(self._alarms.get, islice(queue, _TASKS_WOKEN_TOGETHER))
                    for alarm in filter(None, alarms):
                        _wake(alarm)

    async def reach_front(self, own: "asyncio.Future[None]", timeout: float | None = None) -> bool:
        """As `await own`, but quicker in a long queue whose tasks seldom wait at the front.
        Returns False at the time-out."""
        loop, deadline = own.get_loop(), Deadline(timeout)
        while not own.done() and (left := deadline.left()) != 0:
            alarm = loop.create_future()
            timer = None if left is None else loop.call_later(left, _wake, alarm)
            try:
                self._alarms[own] = alarm
                await alarm
            finally:
                del self._alarms[own]
                if timer is not None:
                    timer.cancel()
        return own.done()


def _wake(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)
