"""Orders things that wait for each other, some of which must run together."""

import heapq
from collections.abc import Collection, Sequence


class CycleError(Exception):
    """Each of `path` waits for the next, and the last is the first again."""

    def __init__(self, path: list[int]) -> None:
        self.path = path


def order_jointly(
    before: Sequence[Collection[int]],
    required: Sequence[Sequence[int]],
    optional: Sequence[Sequence[int]] = (),
) -> tuple[list[int], list[Sequence[int]]]:
    """Thing i waits for `before[i]`, and the members of a group for all that any of them does.

    Returns an order, lowest first where there is a choice, and the groups. It leaves out those of
    `optional` that would make a cycle. No two groups may overlap.
    """
    groups = [*required, *optional]
    group_of = {member: number for number, group in enumerate(groups) for member in group}
    unready = [len(group) for group in groups]
    followers: list[list[int]] = [[] for _ in before]
    for index, earlier in enumerate(before):
        for other in earlier:
            followers[other].append(index)
    waiting = [len(earlier) for earlier in before]
    ready: list[int] = []
    order: dict[int, None] = {}

    def release(index: int) -> None:
        if (number := group_of.get(index)) is None:
            heapq.heappush(ready, index)
            return
        unready[number] -= 1
        for member in () if unready[number] else groups[number]:
            heapq.heappush(ready, member)

    def find_cycle(index: int) -> list[int]:
        path: dict[int, int] = {}
        while index not in path:
            path[index] = len(path)
            if waiting[index]:
                index = next(other for other in before[index] if other not in order)
            else:
                index = next(peer for peer in groups[group_of[index]] if waiting[peer])
        return [*list(path)[path[index] :], index]

    for index, count in enumerate(waiting):
        if not count:
            release(index)
    for first in range(len(before)):
        while first not in order:
            if ready:
                order[index := heapq.heappop(ready)] = None
                for follower in followers[index]:
                    waiting[follower] -= 1
                    if not waiting[follower]:
                        release(follower)
                continue
            cycle = find_cycle(first)
            latest = max((group_of[index] for index in cycle if not waiting[index]), default=-1)
            if latest < len(required):
                raise CycleError(cycle)
            for member in groups[latest]:
                del group_of[member]
                if not waiting[member]:
                    release(member)
    return list(order), [group for group in groups if group[0] in group_of]


class Partition:
    """Numbers in classes that can be merged."""

    def __init__(self, size: int) -> None:
        self._parents = list(range(size))

    def find(self, number: int) -> int:
        """The same for all numbers of one class."""
        parents = self._parents
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def merge(self, one: int, other: int) -> None:
        self._parents[self.find(other)] = self.find(one)
