"""The calls that wait for one batched step, and which of them make its next batch."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from .....channels._native._core import Activation

#: The lower goes first: the negated priority, and since when it has been ready, in ns.
Rank = tuple[int, int]
NO_LIMIT = 2**64 - 1
_NONE: dict[Any, None] = {}


class Problem(NamedTuple):
    """What fails a call, as `Failures.fail` takes it."""

    error: BaseException
    step: str
    doing: str = ""


class Call:
    """There is one for each call, so it has defaults in place of a constructor, as has a Queue."""

    queue: "Queue"
    item: int
    #: The negated priority.
    level: int
    #: When its inputs came, and when it was gathered.
    since_ns: int
    added_ns: int
    args: tuple[Any, ...] = ()
    size: float = 1
    key: Hashable = None
    problem: Problem | None = None

    @property
    def rank(self) -> Rank:
        return self.level, self.since_ns


class Queue:
    """The calls of one activation that have not been given, in order. It is its block's memo."""

    activation: Activation
    calls: list[Call]
    on_close: Callable[["Queue"], None]
    #: Whether a batch that has begun has some of them.
    is_busy = False
    #: In lockstep, the first item that not all members have.
    agreed = NO_LIMIT
    then: Callable[[], None] | None = None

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
    def __init__(self, block: int, max_size: float, max_wait: float, is_plain: bool) -> None:
        """`is_plain` says that its calls have no size or key of their own."""
        self._is_plain = is_plain
        self._block, self._max_size, self._max_wait_ns = block, max_size, int(max_wait * 1e9)
        #: By negated priority, oldest first.
        self._levels: dict[int, dict[Call, None]] = {}

    def __len__(self) -> int:
        """For any thread."""
        return sum(map(len, tuple(self._levels.values())))

    def __iter__(self) -> Iterator[Call]:
        return chain.from_iterable(map(self._levels.__getitem__, sorted(self._levels)))

    def __contains__(self, call: Call) -> bool:
        """For any thread."""
        return call in self._levels.get(call.rank[0], ())

    def add(self, call: Call) -> None:
        if (level := self._levels.get(call.level)) is None:
            level = self._levels[call.level] = {}
        level[call] = None

    def remove(self, calls: Iterable[Call]) -> None:
        levels = self._levels
        for call in calls:
            if call in (level := levels.get(call.level, _NONE)):
                del level[call]
                if not level:
                    del levels[call.level]

    def all_groups(self, held_below: int) -> list[Group]:
        """As `groups`. It is quicker in the usual case, in which the first calls can all run."""
        if not self._levels:
            return []
        if not self._is_plain:
            return self.groups(self, held_below)
        group, block = Group(), self._block
        group.calls = list(islice(self, int(self._max_size)))
        for call in group.calls:
            activation = (queue := call.queue).activation
            if call.problem or queue.is_busy or call.item >= activation.limit(block):
                return self.groups(self, held_below)
            if held_below and activation.number < held_below:
                return self.groups(self, held_below)
        group.is_full = len(group.calls) == self._max_size
        return self._with_times([group])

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
        return self._with_times(list(groups.values()))

    def _with_times(self, groups: list[Group]) -> list[Group]:
        for group in groups if self._max_wait_ns else ():
            if not group.is_full:
                group.due_ns = min(call.added_ns for call in group.calls) + self._max_wait_ns
        return groups
