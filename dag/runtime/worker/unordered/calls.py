"""The calls that wait for one batched step, and which of them make its next batch."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from .....channels._native._core import Activation

#: The lower goes first: the negated priority, and since when it has been ready, in ns.
Rank = tuple[int, int]
NO_LIMIT = 2**64 - 1


class Problem(NamedTuple):
    """What fails a call, as `Failures.fail` takes it."""

    error: BaseException
    step: str
    doing: str = ""


class Call:
    __slots__ = ("added_ns", "args", "item", "key", "problem", "queue", "rank", "size")

    def __init__(self, queue: "Queue", item: int, since_ns: int) -> None:
        self.queue, self.item = queue, item
        self.rank: Rank = -queue.activation.priority, since_ns
        self.added_ns = time.monotonic_ns()
        self.args: tuple[Any, ...] = ()
        self.size: float = 1
        self.key: Hashable = None
        self.problem: Problem | None = None


class Queue:
    """The calls of one activation that have not been given, in order. It is its block's memo."""

    __slots__ = ("activation", "agreed", "calls", "is_busy", "on_close", "then")

    def __init__(self, activation: Activation, on_close: Callable[["Queue"], None]) -> None:
        self.activation, self.on_close = activation, on_close
        self.calls: deque[Call] = deque()
        #: Whether a batch that has begun has some of them.
        self.is_busy = False
        #: In lockstep, the first item that not all members have.
        self.agreed = NO_LIMIT
        self.then: Callable[[], None] | None = None

    def close(self, then: Callable[[], None]) -> None:
        """Its block has ended. `then` comes once no batch has any of its calls."""
        self.then = then
        self.on_close(self)


class Group:
    """Calls that may run together."""

    __slots__ = ("calls", "due_ns", "is_full", "size")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.size: float = 0
        self.is_full = False
        #: When it has waited long enough.
        self.due_ns = 0


class WaitingCalls:
    def __init__(self, block: int, max_size: float, max_wait: float) -> None:
        self._block, self._max_size, self._max_wait_ns = block, max_size, int(max_wait * 1e9)
        #: By negated priority, oldest first.
        self._levels: dict[int, dict[Call, None]] = {}

    def __len__(self) -> int:
        """For any thread."""
        return sum(map(len, tuple(self._levels.values())))

    def __iter__(self) -> Iterator[Call]:
        for level in sorted(self._levels):
            yield from self._levels[level]

    def __contains__(self, call: Call) -> bool:
        """For any thread."""
        return call in self._levels.get(call.rank[0], ())

    def add(self, call: Call) -> None:
        try:
            self._levels[call.rank[0]][call] = None
        except KeyError:
            self._levels[call.rank[0]] = {call: None}

    def remove(self, calls: Iterable[Call]) -> None:
        levels = self._levels
        for call in calls:
            if (level := levels.get(call.rank[0])) is not None:
                level.pop(call, None)
                if not level:
                    del levels[call.rank[0]]

    def groups(self, calls: Iterable[Call], held_below: int) -> list[Group]:
        """A batch for each key, in the order of their first calls, or only the first if that is
        full. A call never overtakes one of its own stream. One that has failed is a batch."""
        groups: dict[Hashable, Group] = {}
        #: Where each queue's last call went.
        placed: dict[Queue, Group | None] = {}
        block, max_size, first = self._block, self._max_size, None
        for call in calls:
            queue, group = call.queue, groups.get(call.key)
            if queue in placed:
                if group is None or placed[queue] is not group:
                    placed[queue] = None
                    continue
            elif queue.is_busy or queue.calls[0] is not call:
                continue
            activation, placed[queue] = queue.activation, None
            if call.item >= activation.limit(block) or activation.number < held_below:
                continue
            if call.item >= queue.agreed and call.problem is None:
                continue
            if group is None:
                group = groups[call.key] = Group()
                first = first or group
            elif group.is_full or group.size + call.size > max_size:
                group.is_full = True
                if group is first:
                    break
                continue
            group.calls.append(call)
            group.size += call.size
            placed[queue] = group
            if group.size >= max_size or call.problem is not None:
                group.is_full = True
                if group is first:
                    return [group]
        for group in groups.values() if self._max_wait_ns else ():
            if not group.is_full:
                group.due_ns = min(call.added_ns for call in group.calls) + self._max_wait_ns
        return list(groups.values())
