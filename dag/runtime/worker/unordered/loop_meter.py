"""Measures what limits a graph's async steps: their event loop, or its places.

A step that awaits needs only a place, and there may be a thousand. One that computes has the whole
loop meanwhile. So the time in steps does not tell how much more the actor could do.
"""

import asyncio
import weakref
from collections.abc import Coroutine, Generator
from time import monotonic_ns
from typing import Any

from .places import Places

#: An idle loop may take this long to wake, so a shorter delay is no sign of other work.
_WAKING_NS = 1_000_000


class _Turns:
    """Those that the steps of all graphs have had on one loop."""

    def __init__(self) -> None:
        self.ns = self.since_ns = 0

    def total(self, now: int) -> int:
        since = self.since_ns
        return self.ns + (max(now - since, 0) if since else 0)


_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns] = weakref.WeakKeyDictionary()


class LoopMeter:
    """For one graph on one loop. Only `ask` and `report` are for other threads than the loop's."""

    def __init__(self, loop: asyncio.AbstractEventLoop, max_concurrency: int) -> None:
        self._turns, self._max_concurrency = _turns.setdefault(loop, _Turns()), max_concurrency
        #: By block: how long its steps have had the loop.
        self._own_ns: dict[int, int] = {}
        self._running: int | None = None
        #: Since when a step has waited for the loop, and the total of all turns by then.
        self._asked: tuple[int, int] | None = None
        self._graphs_ns = self._calls_ns = 0
        self._without_place = self._no_place_ns = self._no_place_since_ns = 0

    def ask(self) -> None:
        """A step has been handed to the loop."""
        if self._asked is None:
            self._asked = (now := monotonic_ns()), self._turns.total(now)

    def _delays(self, now: int) -> tuple[int, int]:
        """Of the present wait for the loop: by other graphs' steps, and by all else."""
        if (asked := self._asked) is None or self._running is not None:
            return 0, 0
        graphs_ns = max(self._turns.total(now) - asked[1], 0)
        rest_ns = now - asked[0] - graphs_ns
        return graphs_ns, rest_ns if rest_ns > _WAKING_NS else 0

    def end_wait(self) -> None:
        """The loop has attended to this graph."""
        if self._asked is not None:
            graphs_ns, calls_ns = self._delays(monotonic_ns())
            self._asked = None
            self._graphs_ns += graphs_ns
            self._calls_ns += calls_ns

    def begin_turn(self, block: int) -> None:
        self.end_wait()
        self._turns.since_ns, self._running = monotonic_ns(), block

    def end_turn(self, block: int) -> None:
        turns, now = self._turns, monotonic_ns()
        took_ns, turns.since_ns = now - turns.since_ns, 0
        turns.ns += took_ns
        self._own_ns[block] = self._own_ns.get(block, 0) + took_ns
        self._running = None
        if self._asked is not None:  # so far it has waited only for this turn
            self._asked = now, turns.ns

    async def acquire(self, places: Places, priority: int) -> None:
        if not places.locked():
            await places.acquire(priority)
            return
        if not self._without_place:
            self._no_place_since_ns = monotonic_ns()
        self._without_place += 1
        try:
            await places.acquire(priority)
        finally:
            self._without_place -= 1
            if not self._without_place:
                self._no_place_ns += monotonic_ns() - self._no_place_since_ns

    def report(self) -> list[Any]:
        """`EventLoop` in dag/observe names the fields."""
        now, own_ns, block = monotonic_ns(), self._own_ns.copy(), self._running
        if block is not None and (since := self._turns.since_ns):
            own_ns[block] = own_ns.get(block, 0) + max(now - since, 0)
        graphs_ns, calls_ns = self._delays(now)
        no_place_ns = max(now - self._no_place_since_ns, 0) if self._without_place else 0
        waits = self._graphs_ns + graphs_ns, self._calls_ns + calls_ns
        no_place_ns += self._no_place_ns
        return [self._max_concurrency, list(own_ns.items()), *waits, no_place_ns]


class Metered(Coroutine[Any, Any, None]):
    """A step's coroutine, which tells the meter whenever its task runs it."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], meter: LoopMeter, block: int) -> None:
        self._coroutine, self._meter, self._block = coroutine, meter, block

    def send(self, value: Any) -> Any:
        self._meter.begin_turn(self._block)
        try:
            return self._coroutine.send(value)
        finally:
            self._meter.end_turn(self._block)

    def throw(self, *error: Any) -> Any:
        self._meter.begin_turn(self._block)
        try:
            return self._coroutine.throw(*error)
        finally:
            del error  # or its traceback's cycle would hold the step's arguments
            self._meter.end_turn(self._block)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        """Its frame and what it awaits, for stacks."""
        return getattr(self._coroutine, name)
