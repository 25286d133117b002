"""Refuses graphs in which pausing a stream could deadlock.

A reader that cannot go on pauses its stream, back to the source, and so every stream from that
source. Such streams form a class. No class may wait, by way of others or not, for its own end.
"""

from collections import defaultdict, deque

from ...errors import CompileError
from ..cycles import Partition
from ..mailbox import Kind, Lag
from .tasks import EXECUTION, Network, Scope, Task


def check_pausing(network: Network) -> None:
    classes = _classes(network)
    _check_limits(network, classes)
    needs = _ends_needed(network, classes)
    readers: dict[int, list[Task]] = defaultdict(list)
    for task in network.tasks:
        if task.scope is not EXECUTION and task.kind is not Kind.ITERATOR:
            readers[classes.find(task.scope.number)].append(task)
        for iterator in task.iterators:
            readers[classes.find(iterator.scope.number)].append(task)
    waits = dict.fromkeys(readers, 0)
    for number, tasks in readers.items():
        for task in tasks:
            waits[number] |= needs[task]
    if cycle := _find_cycle(waits):
        reasons = []
        for number, awaited in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            waiting = [task for task in readers[number] if needs[task] >> awaited & 1]
            task = next((t for t in waiting if t.kind in (Kind.CALL, Kind.OPEN)), waiting[0])
            read = task.iterators[0].scope if task.iterators else task.scope
            ended = network.scopes[awaited]
            reasons.append(f"{task} reads the items of {read} but waits for the end of {ended}")
        raise CompileError(
            f"{', and '.join(reasons)}. A stream pauses at its source while items are unread, so "
            "that end might never come. Pass the items whole, with collect(), or as a new stream, "
            "with collect().each()"
        )


def _classes(network: Network) -> Partition:
    classes = Partition(len(network.scopes))
    for scope in network.scopes:
        for parent in scope.parents:
            classes.merge(parent.number, scope.number)
    for task in network.tasks:
        if not task.iterators:
            continue
        first, *others = task.iterators
        for other in others:
            if classes.find(first.scope.number) == classes.find(other.scope.number):
                raise CompileError(
                    f"{task} takes two iterators that pause together, since they come from one "
                    f"source or another step reads both; reading one could wait for ever for the "
                    f"other to be read. Use collect() in place of {other.label}"
                )
            classes.merge(first.scope.number, other.scope.number)
        if first.partner is not None and first.partner.kind is Kind.ADVANCE:
            classes.merge(first.scope.number, first.partner.scope.number)
    return classes


def _check_limits(network: Network, classes: Partition) -> None:
    limited: dict[int, Scope] = {}
    for loop in network.scopes:
        if loop.max_active and limited.setdefault(classes.find(loop.number), loop) is not loop:
            raise CompileError(
                f"{limited[classes.find(loop.number)]} and {loop} both have max_active, and pause "
                "together, so two executions could each hold the place that the other needs; "
                "limit only one of them, or use collect()"
            )


def _ends_needed(network: Network, classes: Partition) -> dict[Task, int]:
    """For each task, a bit for each class that may have to end before it can start."""
    needs = dict.fromkeys(network.tasks, 0)
    #: The ends that its result waits for, beyond those.
    reads = dict.fromkeys(network.tasks, 0)
    users: dict[Task, list[Task]] = defaultdict(list)
    for task in network.tasks:
        for other in task.waits_for(with_back_edges=True):
            users[other].append(task)
        for other, lag in task.follows:
            if lag is Lag.END:
                needs[task] |= 1 << classes.find(other.scope.number)
        if task.iterators and task.kind is Kind.CALL:
            reads[task] = 1 << classes.find(task.iterators[0].scope.number)
    for joint in network.joints:
        for task in joint.tasks[1:]:
            users[task].append(joint.tasks[0])
            users[joint.tasks[0]].append(task)
    pending, queued = deque(network.tasks), set(network.tasks)
    while pending:
        queued.remove(task := pending.popleft())
        passed = needs[task] | reads[task]
        for user in users[task]:
            if passed & ~needs[user]:
                needs[user] |= passed
                if user not in queued:
                    queued.add(user)
                    pending.append(user)
    return needs


def _find_cycle(waits: dict[int, int]) -> list[int]:
    """`waits` has a bit for each class that a class waits for."""
    finished = 0
    for first in waits:
        path = {first: None}
        while path:
            last = next(reversed(path))
            if not (open_bits := waits.get(last, 0) & ~finished):
                finished |= 1 << path.popitem()[0]
            elif (awaited := open_bits.bit_length() - 1) in path:
                return list(path)[list(path).index(awaited) :]
            else:
                path[awaited] = None
    return []
