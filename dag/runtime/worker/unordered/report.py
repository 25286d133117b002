"""Describes an actor's part of an unordered graph, on the reactor's thread, while it runs.

`MailboxReport` in dag/observe names the fields.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from ....observe.mailboxes import Task
from .program import UnorderedProgram
from .tasks import StepTask

#: Stacks are taken for so many steps of the first execution, and so many of the longest running.
_STACKS = 5


def report(program: UnorderedProgram, executions: Sequence[int], has_stacks: bool) -> list[Any]:
    mailbox = program.mailbox
    tasks = list(_tasks(program, executions, has_stacks))
    busy_ns, now = program.tasks.busy_ns.copy(), time.monotonic_ns()
    for task in tasks:
        if task.placed_ns:
            busy_ns[task.block] = busy_ns.get(task.block, 0) + now - task.placed_ns
    places = [
        (scope, admission.queue())
        for scope, admission in program.admissions.items()
        if program.scopes[scope].leader == program.party
    ]
    return [
        mailbox.traffic(),
        len(mailbox.live()),
        mailbox.submitted,
        mailbox.loads(),
        mailbox.held_below,
        list(_executions(program, executions)),
        tasks,
        list(busy_ns.items()),
        [meter.report() for meter in program.tasks.meters.values()],
        list(_batches(program, executions)),
        places,
        *program.reserved_for(),
    ]


def _batches(program: UnorderedProgram, executions: Sequence[int]) -> Iterator[Any]:
    wanted = set(executions)
    live = [one for one in program.mailbox.live()[::-1] if one.number in wanted]  # oldest last
    for block, batcher in program.batchers().items():
        leaders = {
            call.queue.activation.number: task.activation.number
            for task, calls in batcher.running().items()
            for call in calls
        }
        calls = [
            (one.number, call.item, call not in batcher.waiting, leaders.get(one.number))
            for one in live
            if (queue := one.memo(block)) is not None
            for call in tuple(queue.calls)[:1]
        ]
        sizes = list(dict.copy(batcher.sizes).items())
        yield block, sizes, batcher.full, len(batcher.waiting), calls


def _executions(program: UnorderedProgram, numbers: Sequence[int]) -> Iterator[Any]:
    mailbox, blocks = program.mailbox, range(len(program.plan.blocks))
    # In this order, an execution that arrives meanwhile is not taken to be over.
    unheard = {n for n in numbers if n >= mailbox.submitted or n in mailbox.unseen}
    live = {activation.number: activation for activation in mailbox.live()[::-1]}
    if program.is_replica:  # only the driver knows which calls are on their way
        unheard.clear()
    for number in numbers:
        if (activation := live.get(number)) is not None:
            yield number, activation.changes, list(map(activation.progress, blocks))
        elif number in unheard and blocks:
            yield number, 0, []


def _tasks(
    program: UnorderedProgram, executions: Sequence[int], has_stacks: bool
) -> Iterator[Task]:
    running, wanted = program.tasks.running.copy(), set(executions)
    found = sorted(running, key=lambda task: task.placed_ns)
    found += [
        task
        for task in program.tasks.live.copy() - running
        if task.activation.number in wanted and _needs_place(task)
    ]
    own = [task for task in found if task.activation.number in executions[:1]]
    with_stack = {*found[:_STACKS], *own[:_STACKS]} if has_stacks else set()
    for task in found:
        times = (task.began_ns or task.placed_ns, task.placed_ns) if task in running else (0, 0)
        stack = task.stack() if task in with_stack else None
        yield Task(task.activation.number, task.block, task.item, *times, task.is_closed, stack)


def _needs_place(task: StepTask) -> bool:
    """Else it waits for an item of its iterator, or to be asked for one of its own."""
    activation = task.activation
    if task.is_closed:
        return True
    if activation.progress(task.block)[0] != "suspended":
        return False
    causes = (activation.progress(iterator.block)[2] for iterator in task.iterators)
    return not task.began_ns or "port" not in causes
