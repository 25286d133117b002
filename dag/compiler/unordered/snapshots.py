"""Finds the readers that need a snapshot of a value from their own actor.

A step may change an object after it has returned it. A write to a channel sends the value as it is
at once, so what keeps a value and sends it later must have a copy from that moment. So must a
batched step, whose call waits while that step runs again. In a loop the value may be state, which
is never copied.
"""

from collections import defaultdict

from ..mailbox import Kind, PortMode
from .tasks import Inlet, Made, Network, Output, Task


def find_snapshots(network: Network) -> set[tuple[Inlet, Made]]:
    taken: dict[Task, list[tuple[Inlet, Output]]] = defaultdict(list)
    for task in network.tasks:
        for inlet in task.inlets:
            for made, _ in inlet.feeds if inlet.is_taken else ():
                if isinstance(made, Output) and made.task.party == task.party:
                    taken[task].append((inlet, made))
    # These get the object itself, and so does a FORWARD that leads to one of them.
    sharing = [
        task
        for task in network.tasks
        if task.kind not in (Kind.FORWARD, Kind.COLLECT) and task.collective is None
    ]
    shares = set(sharing)
    for task in sharing:
        for _, made in taken[task]:
            if made.task.kind is Kind.FORWARD and made.task not in shares:
                shares.add(made.task)
                sharing.append(made.task)
    waiting = {
        (inlet, made)
        for task in network.tasks
        if task.batch and task.loop is None
        for inlet, made in taken[task]
        if inlet.mode is not PortMode.HELD
    }
    return waiting | {
        (inlet, made)
        for task in network.tasks
        if task not in shares
        for inlet, made in taken[task]
        if made.task in shares or made.task.kind is not Kind.FORWARD  # else it is one already
    }
