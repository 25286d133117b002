"""A graph's processes. Each runs the plan of one party: its own, or that of its pool of replicas.

An actor has its party's number. A replica has a higher one, and its pool's party is no process.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from ..compiler.plan import ChannelPlan, Plan


class Replica(NamedTuple):
    party: int
    #: Within its pool, from 1. No number is used twice.
    number: int
    #: As in `Plan.hosts`, or a higher number if only replicas are there.
    host: int
    #: On the driver's clock. `left_ns` is 0 while it is in the graph.
    joined_ns: int
    left_ns: int = 0


class Place(NamedTuple):
    host: str
    pid: int
    replica: Replica | None = None

    @property
    def has_left(self) -> bool:
        return self.replica is not None and bool(self.replica.left_ns)


#: By process.
Places: TypeAlias = Mapping[int, Place]


def is_pool(plan: Plan, party: int) -> bool:
    return plan.dataflow is not None and plan.dataflow.pool_of(party) is not None


def party_of(places: Places, process: int) -> int:
    return replica.party if (replica := places[process].replica) else process


def host_of(plan: Plan, places: Places, process: int) -> int:
    return replica.host if (replica := places[process].replica) else plan.hosts[process]


def name_of(plan: Plan, places: Places, process: int) -> str:
    replica = places[process].replica
    return (
        f"{plan.party_name(replica.party)}.{replica.number}"
        if replica
        else plan.party_name(process)
    )


def processes_of(plan: Plan, places: Places, party: int) -> list[int]:
    """Those that run this party's plan now."""
    if not is_pool(plan, party):
        return [party]
    present = (process for process, place in places.items() if not place.has_left)
    return [process for process in present if party_of(places, process) == party]


def title_of(plan: Plan, places: Places, party: int) -> str:
    """Its name, which for a pool says how many replicas it has."""
    if not is_pool(plan, party):
        return plan.party_name(party)
    return with_replicas(plan.party_name(party), len(processes_of(plan, places, party)))


def with_replicas(name: str, count: int) -> str:
    return f"{name} ({count:,} replica{'s' * (count != 1)})"


def crossings_of(
    plan: Plan, places: Places, channel: ChannelPlan, reader: int, only: int | None = None
) -> list[bool]:
    """Whether it crosses hosts. With replicas, some of its values may and others not. `only` is
    the process at one of its ends whose values are meant."""
    if not channel.has_lanes:
        return [plan.is_remote(channel, reader)]

    def hosts(party: int) -> set[int]:
        if only is not None and party_of(places, only) == party:
            return {host_of(plan, places, only)}
        return {host_of(plan, places, process) for process in processes_of(plan, places, party)}

    writers, readers = hosts(channel.route.writer), hosts(reader)
    return sorted({one != other for one in writers for other in readers}) or [False]


def transport_of(
    plan: Plan, places: Places, channel: ChannelPlan, reader: int, only: int | None = None
) -> str:
    planned = plan.transport(channel, reader)
    if not channel.has_lanes or planned not in ("shared memory", "TCP"):
        return planned
    crossings = crossings_of(plan, places, channel, reader, only)
    return " or ".join("TCP" if crosses else "shared memory" for crosses in crossings)
