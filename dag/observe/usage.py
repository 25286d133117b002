"""How much of its capacity each process has used, and for what."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.plan import Builtin, Compute, Operation
from .blocks import Address, Blocks
from .changes import Window
from .places import host_of, party_of
from .readings import OpStats
from .snapshot import Snapshot


class Usage(NamedTuple):
    """Of one process. Its shares are of the time for which it was in the graph."""

    span_ns: int
    #: By position. The time of an async step is that for which it had a place.
    op_stats: Sequence[OpStats]
    shares: Sequence[float]
    busy: float
    other_graphs: float
    calls: float
    #: The part of `other_graphs` in which those only wait for other actors.
    behind: float
    #: The processes of this graph that are in the same actor, as when it is in two pools.
    siblings: Sequence[int] = ()


def busy_ns(operation: Operation | None, op_stats: OpStats) -> int:
    """Whatever a user's method waits for, the graph sees it as work."""
    is_users = type(operation) in (Compute, Builtin)
    return op_stats.ns if is_users else max(op_stats.ns - op_stats.waited_ns, 0)


def usages_of(change: Snapshot, blocks: Blocks | None, window: Window) -> dict[int, Usage]:
    """Of those that could be read, and were in the graph during the window."""
    usages, by_actor = {}, defaultdict(list)
    for process, state in change.actor_states.items():
        (_, pid, replica), (start, end) = change.places[process], window
        if replica is not None:
            start, end = max(start, replica.joined_ns), min(end, replica.left_ns or end)
        if state.reading is not None and (start < end or not change.places[process].has_left):
            usages[process] = _usage(change, blocks, process, max(end - start, 1))
            by_actor[host_of(change.plan, change.places, process), pid].append(process)
    for processes in by_actor.values():
        for process in processes:  # each has taken the others for other graphs
            own, siblings = usages[process], [one for one in processes if one != process]
            theirs = sum(usages[one].busy * usages[one].span_ns for one in siblings) / own.span_ns
            others = max(own.other_graphs - theirs, own.behind)
            usages[process] = own._replace(other_graphs=others, siblings=siblings)
    return usages


def _usage(change: Snapshot, blocks: Blocks | None, process: int, span: int) -> Usage:
    state, actor = (
        change.actor_states[process],
        change.plan.actors[party_of(change.places, process) - 1],
    )
    assert state.reading is not None
    op_stats = list(state.reading.op_stats)
    graphs_ns, behind_ns, calls_ns = state.reading.others
    # The scheduler's thread, each event loop and its places are used side by side. These have the
    # time that this graph, other graphs and calls have taken of each.
    resources: list[tuple[float, float, float]] = []
    async_ns: dict[int, float] = {}
    if blocks is not None and state.mailbox is not None:
        for loop in state.mailbox.event_loops:
            placed_ns = 0.0
            for block, own_ns in loop.own_ns.items():
                # Their counters have their waits for an iterator, and lack those that still run.
                at, ns = (
                    blocks.compute(Address(process, block))[0],
                    state.mailbox.busy_ns.get(block, 0),
                )
                op_stats[at] = op_stats[at]._replace(ns=ns, waited_ns=0)
                async_ns[at] = max(own_ns, ns / loop.max_concurrency)
                placed_ns += ns / loop.max_concurrency
            resources.append((sum(loop.own_ns.values()), loop.graphs_ns, loop.calls_ns))
            resources.append((placed_ns, max(loop.no_place_ns - placed_ns, 0), 0))
    busy = list(map(busy_ns, actor.operations, op_stats))
    on_thread_ns = sum(ns for at, ns in enumerate(busy) if at not in async_ns)
    resources.append((on_thread_ns, graphs_ns + behind_ns, calls_ns))
    shares = [min(async_ns.get(at, ns) / span, 1.0) for at, ns in enumerate(busy)]
    own, graphs, calls = (min(ns / span, 1.0) for ns in max(resources, key=sum))
    return Usage(span, op_stats, shares, own, graphs, calls, min(behind_ns / span, graphs))


def combined(usages: Sequence[Usage]) -> Usage:
    """Of a party. The shares of a pool are of the time of all its replicas."""
    if not usages[1:]:
        return usages[0]
    span = sum(one.span_ns for one in usages)

    def mean(shares: Sequence[float]) -> float:
        return sum(share * one.span_ns for share, one in zip(shares, usages, strict=True)) / span

    op_stats = list(map(OpStats.total, zip(*(one.op_stats for one in usages), strict=True)))
    shares = list(map(mean, zip(*(one.shares for one in usages), strict=True)))
    busy, graphs, calls, behind = map(mean, zip(*(one[3:7] for one in usages), strict=True))
    return Usage(span, op_stats, shares, busy, graphs, calls, behind)
