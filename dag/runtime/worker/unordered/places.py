"""Keeps an async actor's steps to its `max_concurrency`."""

import asyncio
import heapq
import itertools


class Places:
    """A semaphore that serves the highest priority first. For its event loop's thread."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._order = itertools.count()

    def locked(self) -> bool:
        return not self._free

    async def acquire(self, priority: int) -> None:
        if self._free:
            self._free -= 1
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (-priority, next(self._order), granted))
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # the place came at the same time
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            if not (granted := heapq.heappop(self._waiting)[2]).done():
                return granted.set_result(None)
        self._free += 1
