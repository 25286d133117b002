"""The asyncio face of `_core.wait`. The tasks of one loop share a listener for each bell."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from . import _core

#: The longest that a wait holds up the event loop, to spare a quick reply the cost of sleeping.
_LINGER_SECONDS = 30e-6

_Sources = tuple[Any, ...]


class _Watcher:
    """Wakes the tasks of one loop that wait on one bell or descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop, target: _core.Bell | int) -> None:
        self._key = (loop, target)
        self._waiting: dict[asyncio.Future[None], _Sources] = {}
        self._listener = None if isinstance(target, int) else target.listen()
        self._fd = self._listener.fileno() if self._listener else target
        loop.add_reader(self._fd, self._on_readable)  # type: ignore[arg-type]
        _watchers[self._key] = self

    def add(self, woken: "asyncio.Future[None]", sources: _Sources) -> None:
        self._waiting[woken] = sources

    def remove(self, woken: "asyncio.Future[None]") -> None:
        del self._waiting[woken]
        if not self._waiting:
            del _watchers[self._key]
            if not self._key[0].is_closed():
                self._key[0].remove_reader(self._fd)  # type: ignore[arg-type]
            if self._listener:
                self._listener.close()

    def _on_readable(self) -> None:
        if self._listener:
            self._listener.clear()
        for woken, sources in list(self._waiting.items()):
            if not woken.done() and _core.arm(sources):
                woken.set_result(None)


_watchers: dict[tuple[asyncio.AbstractEventLoop, _core.Bell | int], _Watcher] = {}


async def wait_async(
    sources: _Sources, targets: Iterable[_core.Bell | int], timeout: float | None
) -> None:
    """Return when a source was ready or time is up; the caller looks again to learn which.

    `targets` are the sources' bells and descriptors. Other tasks always get a turn, and
    cancelling uses nothing up.
    """
    await asyncio.sleep(0)
    loop = asyncio.get_running_loop()
    if _core.linger(sources, 0 if timeout == 0 else _LINGER_SECONDS) or timeout == 0:
        return
    woken = loop.create_future()
    with ExitStack() as cleanup:
        for target in set(targets):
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


def _wake(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)
