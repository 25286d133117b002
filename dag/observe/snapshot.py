"""All that the driver has learned of a graph at one moment, and its edges' two ends."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler import mailbox
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Take
from ..compiler.plan import ActorPlan, ChannelPlan, Plan, Read, Write
from .latencies import Timings
from .mailboxes import DriverReport, MailboxReport, Traffic
from .places import Places, party_of
from .readings import OpStats, Reading


@dataclass(frozen=True)
class ActorState:
    reading: Reading | None = None
    answers: bool = False
    is_paused: bool = False
    stack: str | None = None
    #: What it is doing for another graph or a call, and for how many seconds.
    elsewhere: tuple[str, float] | None = None
    #: Turns a time of the reading into the driver's, roughly.
    offset_ns: int = 0
    #: In an unordered graph, if it has answered.
    mailbox: MailboxReport | None = None


@dataclass(frozen=True)
class Snapshot:
    plan: Plan
    #: These two are by process, and have the replicas that have left.
    places: Places
    actor_states: Mapping[int, ActorState]
    submitted: int
    completed: int
    #: The driver's end of each result's channel.
    results: Mapping[int, OpStats]
    why_closed: str | None
    dead: frozenset[int]
    timings: Timings
    #: In an unordered graph.
    driver: DriverReport | None = None
    #: The pools that have had more replicas than `places` has.
    forgotten: frozenset[int] = frozenset()


class Edge(NamedTuple):
    """A channel, for one of its readers. An end is None if its actor could not be read."""

    channel: ChannelPlan
    reader: int
    writing: OpStats | None
    reading: OpStats | None
    capacity: int
    #: False if an end lacks the counts of a replica.
    is_whole: bool = True

    @property
    def queued(self) -> int | None:
        """The two ends are read at slightly different times."""
        if self.writing is None or self.reading is None or not self.is_whole:
            return None
        return max(self.writing.times - self.reading.times, 0)


def depth_of(plan: Plan, channel: ChannelPlan, stream_buffer_items: int) -> int:
    """How many messages can queue on it. In an unordered graph, that is for each execution."""
    if plan.dataflow is None:
        return channel.route.capacity
    return stream_buffer_items if carries_stream(plan, channel) else 1


def _writers_edges(plan: Plan, channel: ChannelPlan) -> list[mailbox.Edge]:
    writer = channel.route.writer
    layout = plan.driver.mailbox if writer == DRIVER else plan.actors[writer - 1].mailbox
    return [edge for edge in layout.edges if edge.channel == channel.route.id] if layout else []


def carries_stream(plan: Plan, channel: ChannelPlan) -> bool:
    """To a replica that takes single items, each is a single value."""
    assert plan.dataflow is not None
    pools = map(plan.dataflow.pool_of, (channel.route.writer, *channel.route.readers))
    has_items = channel.has_lanes and any(pool.takes_items for pool in pools if pool)
    return has_items or any(edge.is_stream for edge in _writers_edges(plan, channel))


def channels_of(plan: Plan) -> list[ChannelPlan]:
    """Those that carry the user's values, and not a pool's routes or its windows."""
    if plan.dataflow is None or not plan.dataflow.pools:
        return plan.edges()
    layouts = filter(None, (plan.driver.mailbox, *(actor.mailbox for actor in plan.actors)))
    hidden = {
        edge.channel
        for layout in layouts
        for edge in layout.edges
        if edge.route_of is not None
        or (edge.block is not None and layout.blocks[edge.block].kind is mailbox.Kind.CHOOSE)
    }
    return [channel for channel in plan.edges() if channel.route.id not in hidden]


def edges_of(snapshot: Snapshot) -> Iterator[Edge]:
    driver, states = snapshot.driver, snapshot.actor_states.items()
    ends = _ends_by_party(snapshot)
    unseen = {party_of(snapshot.places, n) for n, state in states if state.mailbox is None}
    unseen |= snapshot.forgotten
    for channel in channels_of(snapshot.plan):
        route = channel.route
        depth = depth_of(snapshot.plan, channel, driver.stream_buffer_items if driver else 0)
        for reader in route.readers:
            writing, reading = ends.get((route.id, route.writer)), ends.get((route.id, reader))
            is_whole = not (channel.has_lanes and unseen & {route.writer, reader})
            yield Edge(channel, reader, writing, reading, depth, is_whole)


def ends_of(snapshot: Snapshot, process: int) -> Iterator[tuple[int, OpStats]]:
    """Each with its channel. There are none if the process could not be read."""
    if process == DRIVER:
        return _drivers_ends(snapshot)
    actor = snapshot.plan.actors[party_of(snapshot.places, process) - 1]
    return _actors_ends(actor, snapshot.actor_states[process])


def _drivers_ends(snapshot: Snapshot) -> Iterator[tuple[int, OpStats]]:
    planned, driver = snapshot.plan.driver, snapshot.driver
    if driver is None:
        yield from snapshot.results.items()
        yield from ((channel, OpStats(snapshot.submitted)) for channel in planned.inputs.values())
        return
    assert planned.mailbox is not None
    for edge, traffic in zip(planned.mailbox.edges, driver.traffic, strict=True):
        yield edge.channel or 0, _end(traffic, 0)


def _actors_ends(actor: ActorPlan, state: ActorState) -> Iterator[tuple[int, OpStats]]:
    """In an unordered graph the mailbox has the counts, and the operations have the times."""
    if state.reading is None:
        return
    work = list(zip(actor.operations, state.reading.op_stats, strict=True))
    if actor.mailbox is None:
        yield from ((one.channel, stats) for one, stats in work if isinstance(one, (Read, Write)))
    elif state.mailbox is not None:
        taking = {one.port: stats.ns for one, stats in work if isinstance(one, Take)}
        writing = {one.channel: stats.ns for one, stats in work if isinstance(one, Write)}
        for edge, traffic in zip(actor.mailbox.edges, state.mailbox.traffic, strict=True):
            if edge.channel is not None:
                ns = writing.get(edge.channel, sum(taking.get(port, 0) for port, _ in edge.taps))
                yield edge.channel, _end(traffic, ns)


def _ends_by_party(snapshot: Snapshot) -> dict[tuple[int, int], OpStats]:
    """By channel and party."""
    ends = defaultdict(list)
    for process in (DRIVER, *snapshot.actor_states):
        for channel, stats in ends_of(snapshot, process):
            ends[channel, party_of(snapshot.places, process)].append(stats)
    return {end: OpStats.total(parts) for end, parts in ends.items()}


def _end(traffic: Traffic, ns: int) -> OpStats:
    times = traffic.items + traffic.dropped - traffic.unread
    return OpStats(times, ns, 0, traffic.bytes, traffic.queued_sum, traffic.queued_peak)
