"""All that the driver has learned of a graph at one moment, and its edges' two ends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.flow import DRIVER
from ..compiler.plan import ChannelPlan, Plan, Read, Write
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


class Edge(NamedTuple):
    """A channel, for one of its readers. An end is None if its actor could not be read."""

    channel: ChannelPlan
    reader: int
    writing: OpStats | None
    reading: OpStats | None

    @property
    def queued(self) -> int | None:
        """The two ends are read at slightly different times."""
        if self.writing is None or self.reading is None:
            return None
        return max(self.writing.times - self.reading.times, 0)


def edges_of(snapshot: Snapshot) -> Iterator[Edge]:
    ends = {(channel, DRIVER): stats for channel, stats in snapshot.results.items()}
    for channel in snapshot.plan.driver.inputs.values():
        ends[channel, DRIVER] = OpStats(snapshot.submitted)
    for party, actor in enumerate(snapshot.plan.actors, start=1):
        if (reading := snapshot.actor_states[party].reading) is not None:
            for operation, stats in zip(actor.operations, reading.op_stats, strict=True):
                if isinstance(operation, (Read, Write)):
                    ends[operation.channel, party] = stats
    for channel_plan in snapshot.plan.edges():
        route = channel_plan.route
        for reader in route.readers:
            writing = ends.get((route.id, route.writer))
            yield Edge(channel_plan, reader, writing, ends.get((route.id, reader)))
