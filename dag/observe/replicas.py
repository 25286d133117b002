"""How the calls of replicated steps are spread."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .. import text
from .places import name_of
from .snapshot import Snapshot


@dataclass(frozen=True)
class ReplicaStats:
    name: str
    host: str
    pid: int
    #: The calls that it has been given, and their share of those of all replicas of its steps.
    calls: int
    share: float
    #: Of the time for which it was in the graph. None if it could not be read, and in a status.
    busy_share: float | None
    #: Its calls that have not ended, those that are running included.
    queued: int
    has_left: bool


@dataclass(frozen=True)
class PoolStats:
    """Of the steps that run on one replica together."""

    #: Of the first of them.
    label: str
    #: What other figures call all of its replicas.
    actor: str
    replicas: tuple[ReplicaStats, ...]
    #: The calls that wait for a replica with room. A stream counts once.
    held_back: int


def calls_given(snapshot: Snapshot) -> Counter[int]:
    """By replica. One that is running a step has not seen the latest, but its choosers know."""
    given: Counter[int] = Counter()
    reports = {n: state.mailbox for n, state in snapshot.actor_states.items() if state.mailbox}
    for report in filter(None, (snapshot.driver, *reports.values())):
        given.update(report.choices.given)
    return given | Counter({process: report.begun for process, report in reports.items()})


def calls_queued(snapshot: Snapshot) -> Counter[int]:
    """By replica that could be read."""
    states = snapshot.actor_states.items()
    ended = {process: state.reading.finished for process, state in states if state.reading}
    return Counter(
        {n: max(calls - ended.get(n, calls), 0) for n, calls in calls_given(snapshot).items()}
    )


def pools_of(
    snapshot: Snapshot, baseline: Snapshot | None, busy_shares: Mapping[int, float]
) -> tuple[PoolStats, ...]:
    plan, places = snapshot.plan, snapshot.places
    if plan.dataflow is None or not plan.dataflow.pools:
        return ()
    calls = calls_given(snapshot) - (calls_given(baseline) if baseline else Counter())
    queued, pools = calls_queued(snapshot), []
    reports = [snapshot.driver, *(state.mailbox for state in snapshot.actor_states.values())]
    for pool in plan.dataflow.pools:
        members = {
            process: place
            for process, place in places.items()
            if place.replica and place.replica.party == pool.party
            if calls[process] or not place.has_left
        }
        total = sum(calls[process] for process in members) or 1
        replicas = tuple(
            ReplicaStats(
                name=name_of(plan, places, process),
                host=place.host,
                pid=place.pid,
                calls=calls[process],
                share=calls[process] / total,
                busy_share=busy_shares.get(process),
                queued=0 if place.has_left else queued[process],
                has_left=place.has_left,
            )
            for process, place in members.items()
        )
        held = sum(report.choices.held_back.get(pool.party, 0) for report in reports if report)
        pools.append(PoolStats(pool.label, plan.party_name(pool.party), replicas, held))
    return tuple(pools)


def replica_table(pools: Sequence[PoolStats], has_times: bool) -> list[str]:
    """It begins with a blank line, unless there are none."""
    rows = [["replicas of", "actor", "calls", "share", "busy", "queue", ""]]
    for pool in pools:
        for one in pool.replicas:
            busy = "?" if one.busy_share is None else f"{one.busy_share:.0%}"
            load = f"{one.calls:,}", f"{one.share:.0%}", busy, f"{one.queued:,}"
            rows.append([pool.label, one.name, *load, "has left" * one.has_left])
        rows.append([pool.label, "held back", "", "", "", f"{pool.held_back:,}", ""])
    rows = rows if has_times else [row[:4] + row[5:] for row in rows]
    return ["", *text.table(rows, numeric=range(2, len(rows[0]) - 1))] if pools else []
