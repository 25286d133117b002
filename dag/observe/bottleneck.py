"""What limits a graph: the actor that has the least time to spare, or else the driver."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from .batches import BatchStats
from .figures import ActorStats, Bottleneck, EdgeStats, OtherWork, StepStats

#: If no actor is busy for this share of the time, the actors are not what limits the graph.
_BUSY_ENOUGH = 0.5
#: An actor whose batches have room takes all the calls that come, however busy it is. So it counts
#: as no busier than this.
_WITH_ROOM = 0.8
#: The report does not mention other work that takes less.
_NOTEWORTHY = 0.05

_Figures = TypeVar("_Figures", StepStats, EdgeStats)


class Cost(NamedTuple):
    """One operation's part in an actor's time."""

    #: The same for all steps of one method, and for the edges of those.
    kind: Hashable
    label: str
    figures: StepStats | EdgeStats
    #: Of what the actor could do.
    share: float
    #: Of the time. Those of async steps add up to more.
    time_share: float
    #: Those of its step, if most of them have room for more calls.
    batches: Sequence[BatchStats] = ()


class Load(NamedTuple):
    """Of an actor that could be read, or of replicas that share their work evenly."""

    actor: ActorStats
    #: What the report calls it.
    title: str
    costs: Sequence[Cost]
    #: The part of `other_graphs_share` in which those graphs only wait for other actors.
    behind_share: float
    #: To add if it is the bottleneck.
    remark: str = ""

    @property
    def total(self) -> float:
        actor = self.actor
        return min((actor.busy_share or 0) + actor.other_graphs_share + actor.calls_share, 1.0)


class Demand(NamedTuple):
    """How much work the driver has given the graph."""

    mean_running: float
    #: At least this much of the time had no execution running.
    idle_share: float
    #: The streams that it reads more slowly than they are made.
    unread: Sequence[str]
    #: The loops that have fewer places than there were executions.
    full_loops: Sequence[str]


def diagnose(loads: Sequence[Load], demand: Demand) -> tuple[Bottleneck | None, list[str]]:
    """The bottleneck, and the sentences that explain it."""
    if not any(load.costs or load.total for load in loads):
        return None, []
    load = max(loads, key=_rank)
    if load.total - load.behind_share < _BUSY_ENOUGH:
        load = max(loads, key=lambda load: load.total)
    if load.total >= _BUSY_ENOUGH:
        worst, line, batches = _on_actor(load, is_saturated=True)
        lines = [line, load.remark] if load.remark else [line]
        if batches:
            calls = sum(one.mean_size * one.count for one in batches)
            size = f"with {calls / sum(one.count for one in batches):,.1f} calls on average"
            lines.append(f"most of its batches have room, {size}: it can take more executions")
        return worst, [*lines, *_other_work(loads)]
    if demand.unread:
        line = f"bottleneck: the driver, which is slow to read {', '.join(demand.unread)}"
        return OtherWork("the driver", "driver", 1 - load.total), [line]
    if demand.idle_share >= _BUSY_ENOUGH:
        line = (
            f"bottleneck: the driver, which leaves the graph idle for {demand.idle_share:.0%} of "
            "the time or more"
        )
        return OtherWork("the driver", "driver", demand.idle_share), [line, *_other_work(loads)]
    load = max(loads, key=lambda load: sum(cost.time_share for cost in load.costs) or load.total)
    worst, line, _ = _on_actor(load, is_saturated=False)
    advice = "keep more executions in flight, as map() does, unless the driver cannot keep up"
    if demand.full_loops:
        advice = f"raise the max_active of {', '.join(demand.full_loops)}"
    running = f"with {demand.mean_running:,.1f} executions running on average"
    advice = f"no actor is busy half of the time, {running}: {advice}"
    return worst, [line, advice, *_other_work(loads)]


def _rank(load: Load) -> tuple[float, float]:
    """An actor that waits behind another graph suffers from that graph's bottleneck."""
    share = load.total - load.behind_share
    has_room = share > _WITH_ROOM and _on_actor(load, is_saturated=True)[2]
    return _WITH_ROOM if has_room else share, share


def _on_actor(load: Load, is_saturated: bool) -> tuple[Bottleneck, str, Sequence[BatchStats]]:
    """With time to spare, what counts is how long an execution takes."""
    kinds = defaultdict(list)
    for cost in load.costs:
        kinds[cost.kind].append(cost)
    found: list[tuple[float, Bottleneck, str, Sequence[BatchStats]]] = []
    for costs in kinds.values():
        share = sum(cost.share if is_saturated else cost.time_share for cost in costs)
        found.append((share, *_merged(costs), costs[0].batches))
    if is_saturated or not found:
        found += [(one.busy_share, one, one.label, ()) for one in _others(load.actor)]
    _, worst, what, batches = max(found, key=lambda one: one[0])
    return worst, f"bottleneck: {what} on {load.title}, which is {load.total:.0%} busy", batches


def _others(actor: ActorStats) -> list[OtherWork]:
    return [
        OtherWork("other graphs", actor.name, actor.other_graphs_share),
        OtherWork(".remote() calls", actor.name, actor.calls_share),
    ]


def _other_work(loads: Sequence[Load]) -> Iterator[str]:
    for actor in (load.actor for load in loads):
        if others := [one for one in _others(actor) if one.busy_share >= _NOTEWORTHY]:
            shares = ", ".join(f"{one.label} {one.busy_share:.0%}" for one in others)
            yield f"{actor.name} is shared: this graph takes {actor.busy_share:.0%}, {shares}"


def _merged(costs: Sequence[Cost]) -> tuple[StepStats | EdgeStats, str]:
    """The figures of all these together, and their name."""
    parts = list({id(cost.figures): cost.figures for cost in costs}.values())
    if steps := [one for one in parts if isinstance(one, StepStats)]:
        step = _sum(steps, "count", "seconds", "busy_share", "bytes_in", "bytes_out")
        if any(one.label != step.label for one in steps):
            step = replace(step, label=costs[0].label)
        return step, step.label + _times(steps, "steps")
    edges = [one for one in parts if isinstance(one, EdgeStats)]
    seconds = "write_seconds", "read_seconds", "blocked_seconds"
    edge = _sum(edges, "count", "bytes", "busy_share", *seconds)
    return edge, f"moving {edge.label}{_times(edges, 'edges')}"


def _times(parts: Sequence[object], noun: str) -> str:
    return f" ({len(parts):,} {noun})" if parts[1:] else ""


def _sum(parts: Sequence[_Figures], *names: str) -> _Figures:
    sums: dict[str, Any] = {name: sum(getattr(one, name) for one in parts) for name in names}
    sums["busy_share"] = min(sums["busy_share"], 1.0)
    return replace(parts[0], **sums, mean_queued=max(one.mean_queued for one in parts))
