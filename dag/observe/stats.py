"""Where a graph's time has gone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import sub

from .. import text
from ..compiler.mailbox import Kind, Take
from ..compiler.plan import Await, Builtin, Compute, Operation, Plan, Read, Write
from .blocks import STEP_KINDS, Address, Blocks
from .mailboxes import Traffic
from .readings import OpStats, Reading
from .snapshot import ActorState, Edge, Snapshot, edges_of
from .streams import StreamStats, stream_table, streams_of

#: If no actor is busy for this share of the time, the actors are not what limits the graph.
_BUSY_ENOUGH = 0.5


@dataclass(frozen=True)
class StepStats:
    label: str
    actor: str
    count: int
    #: Spent computing. A collective's wait for its other members is left out.
    seconds: float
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
    name: str
    #: Computing, reading and writing. None if the actor could not be read.
    busy_share: float | None


@dataclass(frozen=True, repr=False)
class GraphStats(text.Report):
    executions: int
    #: From the first execution, or the last reset, to the latest work. Shares are of this.
    seconds: float
    actors: tuple[ActorStats, ...]
    steps: tuple[StepStats, ...]
    edges: tuple[EdgeStats, ...]
    #: What takes the most time on the busiest actor. None until something has run.
    bottleneck: StepStats | EdgeStats | None
    streams: tuple[StreamStats, ...] = ()
    loops: tuple[LoopStats, ...] = ()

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
                *stream_table(self.streams),
                "",
                *text.table(edges, numeric=range(4, 9)),
            ]
        )

    def _summary(self) -> Iterator[str]:
        for loop in self.loops:
            yield f"{loop.label}: {loop.turns:,} turns in {loop.count:,} executions"
        if unseen := [actor.name for actor in self.actors if actor.busy_share is None]:
            yield f"no figures could be had from {', '.join(unseen)}"
        if (worst := self.bottleneck) is None:
            return
        actor = max(self.actors, key=lambda actor: actor.busy_share or 0)
        what = worst.label if isinstance(worst, StepStats) else f"moving {worst.label}"
        yield f"bottleneck: {what} on {actor.name}, which is {actor.busy_share:.0%} busy"
        if (actor.busy_share or 0) < _BUSY_ENOUGH:
            yield "no actor is busy half of the time: keep more executions in flight, as map() does"


def stats_of(snapshot: Snapshot, baseline: Snapshot | None) -> GraphStats:
    plan, elapsed = snapshot.plan, _elapsed_ns(snapshot, baseline)
    blocks = None if plan.dataflow is None else Blocks(plan)
    actor_states = {
        party: _change(state, baseline.actor_states[party] if baseline else ActorState())
        for party, state in snapshot.actor_states.items()
    }
    if (driver := snapshot.driver) is not None:
        earlier = baseline.driver.traffic if baseline and baseline.driver else None
        driver = replace(driver, traffic=_arrivals(driver.traffic, earlier))
    results = {
        c: _minus(t, baseline.results[c] if baseline else None) for c, t in snapshot.results.items()
    }
    queued = [edge.queued for edge in edges_of(snapshot)]
    span = elapsed or 1
    change = replace(snapshot, actor_states=actor_states, results=results, driver=driver)
    found = list(edges_of(change))
    edges = {
        (edge.channel.route.id, edge.reader): _edge_stats(plan, edge, waiting, span)
        for edge, waiting in zip(found, queued, strict=True)
    }
    steps: list[StepStats] = []
    actors, costs = [], []
    for party, actor in enumerate(plan.actors, start=1):
        reading = actor_states[party].reading
        work = list(zip(actor.operations, reading.op_stats, strict=True)) if reading else []
        if blocks is None:
            own = dict(_step_stats(plan, party, work, edges, span))
        else:
            _time_async_steps(blocks, party, work, actor_states[party])
            own = dict(_block_stats(blocks, party, work, edges, span))
        busy = [_busy_ns(operation, op_stats) for operation, op_stats in work]
        actors.append(
            ActorStats(plan.party_name(party), min(sum(busy) / span, 1.0) if reading else None)
        )
        steps += own.values()
        candidates = [
            (ns, own.get(n) or _edge_of(plan, blocks, party, work[n][0], edges))
            for n, ns in enumerate(busy)
        ]
        costs.append([(ns, candidate) for ns, candidate in candidates if ns and candidate])
    busiest = max(range(len(actors)), key=lambda n: actors[n].busy_share or 0)
    _, bottleneck = max(costs[busiest], key=lambda cost: cost[0], default=(0, None))
    executions = snapshot.completed - (baseline.completed if baseline else 0)
    figures = tuple(actors), tuple(steps), tuple(edges.values()), bottleneck
    loops = () if blocks is None else tuple(_loop_stats(blocks, change))
    return GraphStats(executions, elapsed / 1e9, *figures, streams_of(snapshot, baseline), loops)


def _elapsed_ns(snapshot: Snapshot, baseline: Snapshot | None) -> int:
    """From the first work of any actor to the last."""
    starts, ends = [], []
    for party, actor_state in snapshot.actor_states.items():
        if (reading := actor_state.reading) is not None and reading.first_ns:
            before = None if baseline is None else baseline.actor_states[party].reading
            start = max(reading.first_ns, before.now_ns if before else 0)
            tasks = actor_state.mailbox.tasks if actor_state.mailbox else ()
            is_working = reading.current is not None or any(task.placed_ns for task in tasks)
            end = reading.now_ns if is_working else reading.since_ns
            if end > start:
                starts.append(start + actor_state.offset_ns)
                ends.append(end + actor_state.offset_ns)
    return max(ends, default=0) - min(starts, default=0)


def _change(state: ActorState, before: ActorState) -> ActorState:
    mailbox, earlier = state.mailbox, before.mailbox
    if mailbox is not None:
        spent = earlier.busy_ns if earlier else {}
        busy_ns = {block: max(ns - spent.get(block, 0), 0) for block, ns in mailbox.busy_ns.items()}
        traffic = _arrivals(mailbox.traffic, earlier.traffic if earlier else None)
        mailbox = replace(mailbox, traffic=traffic, busy_ns=busy_ns)
    reading = state.reading and _between(before.reading, state.reading)
    return replace(state, reading=reading, mailbox=mailbox)


def _arrivals(edges: Sequence[Traffic], before: Sequence[Traffic] | None) -> list[Traffic]:
    """Bytes and queues are counted as items arrive, so items are too, whether read or not."""
    earlier = before or [Traffic(0, 0, 0, 0, 0, 0)] * len(edges)
    return [
        Traffic._make([*map(sub, now[:3], then[:3]), now.queued_peak, 0, 0])
        for now, then in zip(edges, earlier, strict=True)
    ]


def _between(before: Reading | None, reading: Reading) -> Reading:
    op_stats = _including_now(reading)
    if before is not None:
        op_stats = list(map(_minus, op_stats, _including_now(before)))
    return replace(reading, op_stats=tuple(op_stats))


def _including_now(reading: Reading) -> list[OpStats]:
    """A step that is stuck has taken time too."""
    op_stats = list(reading.op_stats)
    if reading.current is not None and not reading.is_queued:
        current = op_stats[reading.current]
        ns, waited_ns = reading.now_ns - reading.since_ns, reading.waited_ns
        op_stats[reading.current] = current._replace(
            ns=current.ns + ns, waited_ns=current.waited_ns + waited_ns
        )
    return op_stats


def _minus(op_stats: OpStats, before: OpStats | None) -> OpStats:
    if before is None:
        return op_stats
    differences = (max(now - then, 0) for now, then in zip(op_stats, before, strict=True))
    return OpStats._make(differences)._replace(queued_peak=op_stats.queued_peak)


def _busy_ns(operation: Operation | None, op_stats: OpStats) -> int:
    """Whatever a user's method waits for, the graph sees it as work."""
    is_users = type(operation) in (Compute, Builtin)
    return op_stats.ns if is_users else max(op_stats.ns - op_stats.waited_ns, 0)


def _edge_stats(plan: Plan, edge: Edge, queued: int | None, span: int) -> EdgeStats:
    writing, reading = edge.writing or OpStats(), edge.reading or OpStats()
    route = edge.channel.route
    write_ns, read_ns = _busy_ns(None, writing), _busy_ns(None, reading)
    return EdgeStats(
        label=edge.channel.label,
        writer=plan.party_name(route.writer),
        reader=plan.party_name(edge.reader),
        transport=plan.transport(edge.channel, edge.reader),
        count=reading.times,
        bytes=reading.bytes,
        write_seconds=write_ns / 1e9,
        read_seconds=read_ns / 1e9,
        busy_share=min(max(write_ns, read_ns) / span, 1.0),
        blocked_seconds=writing.waited_ns / 1e9,
        mean_queued=reading.queued_sum / (reading.times or 1),
        peak_queued=reading.queued_peak,
        queued=queued,
        capacity=edge.capacity,
    )


def _edge_of(
    plan: Plan,
    blocks: Blocks | None,
    party: int,
    operation: Operation,
    edges: dict[tuple[int, int], EdgeStats],
) -> EdgeStats | None:
    if blocks is not None and isinstance(operation, Take):
        channels = [feed.edge.channel for feed in blocks.feeds[party, operation.port]]
        found = [edges[channel, party] for channel in channels if channel is not None]
        return max(found, key=lambda edge: edge.bytes, default=None)
    if isinstance(operation, Write):
        return edges[operation.channel, plan.channels[operation.channel].route.readers[0]]
    return edges[operation.channel, party] if isinstance(operation, (Read, Await)) else None


def _step_stats(
    plan: Plan,
    party: int,
    work: list[tuple[Operation, OpStats]],
    edges: dict[tuple[int, int], EdgeStats],
    span: int,
) -> Iterator[tuple[int, StepStats]]:
    """Each with its operation's position."""
    inputs: dict[int, EdgeStats] = {}
    written: dict[int, int] = defaultdict(int)
    for operation, _ in work:
        if isinstance(operation, Read):
            inputs[operation.slot] = edges[operation.channel, party]
        elif isinstance(operation, Write):
            readers = plan.channels[operation.channel].route.readers
            written[operation.slot] += max(edges[operation.channel, one].bytes for one in readers)
    for position, (operation, op_stats) in enumerate(work):
        if isinstance(operation, Compute):
            read = [inputs[slot] for slot in operation.uses if slot in inputs]
            ns = _busy_ns(operation, op_stats)
            step = StepStats(
                label=operation.label,
                actor=plan.party_name(party),
                count=op_stats.times,
                seconds=ns / 1e9,
                busy_share=min(ns / span, 1.0),
                bytes_in=sum(edge.bytes for edge in read),
                bytes_out=sum(written[slot] for slot in operation.fills),
                mean_queued=max((edge.mean_queued for edge in read), default=0.0),
            )
            yield position, step


def _time_async_steps(
    blocks: Blocks, party: int, work: list[tuple[Operation, OpStats]], state: ActorState
) -> None:
    """Their counters have their waits for an iterator's items, and lack those that still run."""
    for block, ns in state.mailbox.busy_ns.items() if state.mailbox else ():
        operation, op_stats = work[position := blocks.compute(Address(party, block))[0]]
        work[position] = operation, op_stats._replace(ns=ns, waited_ns=0)


def _block_stats(
    blocks: Blocks,
    party: int,
    work: list[tuple[Operation, OpStats]],
    edges: dict[tuple[int, int], EdgeStats],
    span: int,
) -> Iterator[tuple[int, StepStats]]:
    """As `_step_stats`, in an unordered graph. A generator counts its items."""
    plan = blocks.plan
    for address in blocks.of(party) if work else ():
        if blocks[address].kind not in STEP_KINDS:
            continue
        feeds = [feed for port in blocks.arguments(address) for feed in blocks.feeds[party, port]]
        channels = {feed.edge.channel for feed in feeds}
        read = [edges[channel, party] for channel in channels if channel is not None]
        written = [
            max(edges[one.channel, to].bytes for to in plan.channels[one.channel].route.readers)
            for _, one in blocks.operations(address)
            if isinstance(one, Write)
        ]
        operation, op_stats = work[position := blocks.compute(address)[0]]
        ns = _busy_ns(operation, op_stats)
        step = StepStats(
            label=blocks[address].label,
            actor=plan.party_name(party),
            count=op_stats.times,
            seconds=ns / 1e9,
            busy_share=min(ns / span, 1.0),
            bytes_in=sum(edge.bytes for edge in read),
            bytes_out=sum(written),
            mean_queued=max((edge.mean_queued for edge in read), default=0.0),
            runs=blocks.when(address),
        )
        yield position, step


def _loop_stats(blocks: Blocks, change: Snapshot) -> Iterator[LoopStats]:
    counts: dict[tuple[int | None, Kind], int] = {}
    for address in blocks:
        block, reading = blocks[address], change.actor_states[address.party].reading
        if reading is not None and block.kind in (Kind.ENTER, Kind.REPEAT):
            counts[block.loop, block.kind] = reading.op_stats[blocks.compute(address)[0]].times
    for loop in blocks.loops:
        if (loop, Kind.ENTER) in counts:
            entered, turns = counts[loop, Kind.ENTER], counts[loop, Kind.REPEAT]
            yield LoopStats(blocks.scope_name(loop), entered, turns)
