"""What `stats` returns, and how it is printed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from .. import text
from .batches import BatchStats, batch_table
from .latencies import LatencyStats
from .replicas import PoolStats, ReplicaStats, replica_table
from .streams import StreamStats, stream_table


@dataclass(frozen=True)
class StepStats:
    label: str
    actor: str
    count: int
    #: Spent computing. A collective's wait for its other members is left out.
    seconds: float
    #: Of an async step: its share of the places, or of the event loop if that is more.
    busy_share: float
    #: Read from other processes for this step, and written for them.
    bytes_in: int
    bytes_out: int
    #: The longest mean queue among the edges that it reads.
    mean_queued: float
    #: In an unordered graph: for which items, turns and branches.
    runs: str = "once"


@dataclass(frozen=True)
class LoopStats:
    label: str
    #: How many executions have entered it, and how many turns they have finished in all.
    count: int
    turns: int


@dataclass(frozen=True)
class EdgeStats:
    label: str
    writer: str
    reader: str
    transport: str
    count: int
    bytes: int
    #: Spent by the actors at its ends, without their waits. Readers share one writing.
    write_seconds: float
    read_seconds: float
    busy_share: float
    #: The writer's wait for room.
    blocked_seconds: float
    #: Messages in the queue whenever one was read, that one included: their mean, and their peak
    #: since the graph began.
    mean_queued: float
    peak_queued: int
    queued: int | None
    capacity: int


@dataclass(frozen=True)
class ActorStats:
    """Of an actor, or the mean of the replicas in a pool."""

    name: str
    #: Computing, reading and writing for this graph. None if the actor could not be read.
    busy_share: float | None
    #: In which it could not work for this graph.
    other_graphs_share: float = 0.0
    calls_share: float = 0.0


@dataclass(frozen=True)
class OtherWork:
    """A bottleneck that is outside the graph."""

    #: "other graphs", ".remote() calls" or "the driver".
    label: str
    actor: str
    busy_share: float


Bottleneck: TypeAlias = StepStats | EdgeStats | OtherWork


@dataclass(frozen=True, repr=False)
class GraphStats(text.Report):
    executions: int
    #: From the first execution, or the last reset, to the latest work. Shares are of this.
    seconds: float
    actors: tuple[ActorStats, ...]
    steps: tuple[StepStats, ...]
    edges: tuple[EdgeStats, ...]
    #: What takes the most time on the busiest actor, with all steps of a method added up; or the
    #: driver. None until something has run.
    bottleneck: Bottleneck | None
    streams: tuple[StreamStats, ...] = ()
    loops: tuple[LoopStats, ...] = ()
    #: From when an execution is submitted until its result has arrived. None until one has.
    latency: LatencyStats | None = None
    mean_running: float = 0.0
    batches: tuple[BatchStats, ...] = ()
    pools: tuple[PoolStats, ...] = ()
    #: The sentences that explain the bottleneck.
    diagnosis: tuple[str, ...] = ()

    def __str__(self) -> str:
        steps = [["step", "actor", "count", "mean", "busy", "in", "out", "queue", "runs"]]
        for step in self.steps:
            mean = text.duration(step.seconds / step.count) if step.count else "-"
            moved = text.size(step.bytes_in), text.size(step.bytes_out), f"{step.mean_queued:.1f}"
            load = f"{step.count:,}", mean, f"{step.busy_share:.0%}"
            steps.append([step.label, step.actor, *load, *moved, step.runs])
        if all(step.runs == "once" for step in self.steps):
            steps = [row[:-1] for row in steps]
        edges = [("edge", "from", "to", "transport", "count", "bytes", "busy", "queue", "peak")]
        for edge in self.edges:
            ends = edge.label, edge.writer, edge.reader, edge.transport
            load = f"{edge.count:,}", text.size(edge.bytes), f"{edge.busy_share:.0%}"
            edges.append((*ends, *load, f"{edge.mean_queued:.1f}", f"{edge.peak_queued}"))
        return "\n".join(
            [
                f"{self.executions:,} executions in {text.duration(self.seconds)}",
                *map(text.printable, self._summary()),
                "",
                *text.table(steps, numeric=range(2, 8)),
                *replica_table(self.pools, has_times=True),
                *batch_table(self.batches),
                *stream_table(self.streams),
                "",
                *text.table(edges, numeric=range(4, 9)),
            ]
        )

    def _summary(self) -> Iterator[str]:
        for loop in self.loops:
            yield f"{loop.label}: {loop.turns:,} turns in {loop.count:,} executions"
        replicas = [one for pool in self.pools for one in pool.replicas if not one.has_left]
        actors: list[ActorStats | ReplicaStats] = [*self.actors, *replicas]
        if unseen := [actor.name for actor in actors if actor.busy_share is None]:
            yield f"no figures could be had from {', '.join(unseen)}"
        yield from self.diagnosis
        if self.latency is not None:
            yield f"latency: {self.latency}"
