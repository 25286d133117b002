"""The asyncio face of `_core.wait`. The tasks of one loop share a subscription for each
notifier."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..._native import _core
from ...control.descriptors import Descriptor

#: The longest that a wait holds up the event loop, to spare a quick reply the cost of sleeping.
_LINGER_SECONDS = 30e-6
#: An actor's own graph can run only when its call looks for a result, so that must be often.
_LENDING_SECONDS = 1e-3

_Sources = tuple[Any, ...]


class _Watcher:
    """Wakes the tasks of one loop that wait on one notifier."""

    def __init__(self, loop: asyncio.AbstractEventLoop, notifier: _core.Notifier) -> None:
        self._key = (loop, notifier)
        self._waiting: dict[asyncio.Future[None], _Sources] = {}
        self._subscription = notifier.subscribe()
        loop.add_reader(self._subscription.fileno(), self._on_readable)
        _watchers[self._key] = self

    def add(self, woken: "asyncio.Future[None]", sources: _Sources) -> None:
        self._waiting[woken] = sources

    def remove(self, woken: "asyncio.Future[None]") -> None:
        del self._waiting[woken]
        if not self._waiting:
            _watchers.pop(self._key, None)
            _stop_watching(self._key[0], self._subscription)

    def _on_readable(self) -> None:
        self._subscription.clear()
        for woken, sources in list(self._waiting.items()):
            if not woken.done() and _core.arm(sources):
                woken.set_result(None)


# Weak, so that a loop that is closed with tasks still waiting can be collected.
_watchers: "weakref.WeakValueDictionary[object, _Watcher]" = weakref.WeakValueDictionary()


def _stop_watching(
    loop: asyncio.AbstractEventLoop, source: _core.Subscription | Descriptor
) -> None:
    if not loop.is_closed() and source.fileno() >= 0:
        loop.remove_reader(source.fileno())
    source.close()


async def wait_async(
    sources: _Sources, targets: Iterable[_core.Notifier | int], timeout: float | None
) -> None:
    """Return when a source was ready or time is up; the caller looks again to learn which.

    `targets` are the sources' notifiers and descriptors. Other tasks always get to run, and
    cancelling uses nothing up.
    """
    await asyncio.sleep(0)
    loop = asyncio.get_running_loop()
    if _core.lends_actor():
        timeout = _LENDING_SECONDS if timeout is None else min(timeout, _LENDING_SECONDS)
    if _core.linger(sources, 0 if timeout == 0 else _LINGER_SECONDS) or timeout == 0:
        return
    woken = loop.create_future()
    with ExitStack() as cleanup:
        for target in set(targets):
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
            watcher.add(woken, sources)
            cleanup.callback(watcher.remove, woken)
        if timeout is not None:
            cleanup.callback(loop.call_later(timeout, _wake, woken).cancel)
        if not _core.arm(sources):
            await woken


class TaskQueues(dict[asyncio.AbstractEventLoop, "deque[asyncio.Future[None]]"]):
    """Lets the tasks of each loop go in the order of asking. Empty if none waits."""

    @contextmanager
    def enter(self) -> Iterator["asyncio.Future[None]"]:
        """A future that is done once the tasks ahead have left the block."""
        loop = asyncio.get_running_loop()
        queue, own = self.setdefault(loop, deque()), loop.create_future()
        queue.append(own)
        _wake(queue[0])
        try:
            yield own
        finally:
            queue.remove(own)
            if not queue:
                del self[loop]
            elif not loop.is_closed():
                _wake(queue[0])


def _wake(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)
