"""Says which of the calls that wait for a batched step make its next batch."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .....channels._native._core import Call, CallList, CallQueue

#: The lower goes first: the negated priority, and since when it has been ready, in ns.
Rank = tuple[int, int]
NO_LIMIT = 2**64 - 1


class Problem(NamedTuple):
    """What fails a call, as `Failures.fail` takes it."""

    error: BaseException
    step: str
    doing: str = ""


class Group:
    """Calls that may run together."""

    __slots__ = ("calls", "due_ns", "is_full", "size")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.size: float = 0
        self.is_full = False
        #: When it has waited long enough.
        self.due_ns = 0

    @property
    def rank(self) -> Rank:
        return self.calls[0].level, self.calls[0].since_ns


class Grouping:
    def __init__(self, block: int, max_size: float, max_wait: float, is_plain: bool) -> None:
        """`is_plain` says that its calls have no size or key of their own."""
        self._block, self._max_size, self._max_wait_ns = block, max_size, int(max_wait * 1e9)
        self._is_plain = is_plain

    def all_groups(self, waiting: CallList, held_below: int) -> list[Group]:
        """As `groups`. It is quicker in the usual case, in which the first calls can all run."""
        if not waiting:
            return []
        if not self._is_plain or (calls := waiting.first(int(self._max_size))) is None:
            return self.groups(waiting, held_below)
        group = Group()
        group.calls, group.is_full = calls, len(calls) == self._max_size
        return self._with_times([group])

    def groups(self, calls: Iterable[Call], held_below: int) -> list[Group]:
        """A batch for each key, in the order of their first calls, or only the first if that is
        full. A call never overtakes one of its own stream. One that has failed is a batch."""
        groups: dict[Hashable, Group] = {}
        #: Where each queue's last call went.
        placed: dict[CallQueue, Group | None] = {}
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
