"""All that the driver has learned of a graph at one moment, and its edges' two ends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.flow import DRIVER
from ..compiler.mailbox import Take
from ..compiler.plan import ChannelPlan, Plan, Read, Write
from .latencies import Timings
from .mailboxes import DriverReport, MailboxReport, Traffic
from .readings import OpStats, Reading


class Place(NamedTuple):
    host: str
    pid: int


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
    #: By party.
    places: Mapping[int, Place]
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


class Edge(NamedTuple):
    """A channel, for one of its readers. An end is None if its actor could not be read."""

    channel: ChannelPlan
    reader: int
    writing: OpStats | None
    reading: OpStats | None
    capacity: int

    @property
    def queued(self) -> int | None:
        """The two ends are read at slightly different times."""
        if self.writing is None or self.reading is None:
            return None
        return max(self.writing.times - self.reading.times, 0)


def depth_of(plan: Plan, channel: ChannelPlan, stream_buffer_items: int) -> int:
    """How many messages can queue on it. In an unordered graph, that is for each execution."""
    if plan.dataflow is None:
        return channel.route.capacity
    writer = channel.route.writer
    mailbox = plan.driver.mailbox if writer == DRIVER else plan.actors[writer - 1].mailbox
    assert mailbox is not None
    is_stream = any(edge.is_stream for edge in mailbox.edges if edge.channel == channel.route.id)
    return stream_buffer_items if is_stream else 1


def edges_of(snapshot: Snapshot) -> Iterator[Edge]:
    driver = snapshot.driver
    ends = _ordered_ends(snapshot) if driver is None else _unordered_ends(snapshot, driver)
    for channel in snapshot.plan.edges():
        route = channel.route
        depth = depth_of(snapshot.plan, channel, driver.stream_buffer_items if driver else 0)
        for reader in route.readers:
            writing, reading = ends.get((route.id, route.writer)), ends.get((route.id, reader))
            yield Edge(channel, reader, writing, reading, depth)


def _ordered_ends(snapshot: Snapshot) -> dict[tuple[int, int], OpStats]:
    """By channel and party."""
    ends = {(channel, DRIVER): stats for channel, stats in snapshot.results.items()}
    for channel in snapshot.plan.driver.inputs.values():
        ends[channel, DRIVER] = OpStats(snapshot.submitted)
    for party, actor in enumerate(snapshot.plan.actors, start=1):
        if (reading := snapshot.actor_states[party].reading) is not None:
            for operation, stats in zip(actor.operations, reading.op_stats, strict=True):
                if isinstance(operation, (Read, Write)):
                    ends[operation.channel, party] = stats
    return ends


def _unordered_ends(snapshot: Snapshot, driver: DriverReport) -> dict[tuple[int, int], OpStats]:
    """The mailbox has the counts, and the operations have the times."""
    ends, plan = {}, snapshot.plan
    assert plan.driver.mailbox is not None
    for edge, traffic in zip(plan.driver.mailbox.edges, driver.traffic, strict=True):
        ends[edge.channel or 0, DRIVER] = _end(traffic, 0)
    for party, actor in enumerate(plan.actors, start=1):
        state = snapshot.actor_states[party]
        if actor.mailbox is None or state.mailbox is None or state.reading is None:
            continue
        work = list(zip(actor.operations, state.reading.op_stats, strict=True))
        taking = {one.port: stats.ns for one, stats in work if isinstance(one, Take)}
        writing = {one.channel: stats.ns for one, stats in work if isinstance(one, Write)}
        for edge, traffic in zip(actor.mailbox.edges, state.mailbox.traffic, strict=True):
            if edge.channel is not None:
                ns = writing.get(edge.channel, sum(taking.get(port, 0) for port, _ in edge.taps))
                ends[edge.channel, party] = _end(traffic, ns)
    return ends


def _end(traffic: Traffic, ns: int) -> OpStats:
    times = traffic.items + traffic.dropped - traffic.unread
    return OpStats(times, ns, 0, traffic.bytes, traffic.queued_sum, traffic.queued_peak)
