"""Where a graph's time has gone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..compiler.bindings import FUNCTION_METHOD
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Kind, Take
from ..compiler.plan import Await, Compute, Operation, Plan, Read, Write
from .batches import BatchStats, batches_of
from .blocks import STEP_KINDS, Blocks
from .bottleneck import Cost, Demand, Load, diagnose
from .changes import Window, change_of, window_of
from .figures import ActorStats, EdgeStats, GraphStats, LoopStats, StepStats
from .latencies import Timings, latency_of
from .places import name_of, party_of, processes_of, title_of, transport_of
from .readings import OpStats
from .replicas import pools_of
from .snapshot import Edge, Snapshot, edges_of
from .streams import StreamStats, streams_of
from .usage import Usage, busy_ns, combined, usages_of

#: A replica that its keys make this much busier than the mean is named by itself.
_UNEVEN = 1.25


def stats_of(snapshot: Snapshot, baseline: Snapshot | None) -> GraphStats:
    plan, window = snapshot.plan, window_of(snapshot, baseline)
    blocks = None if plan.dataflow is None else Blocks(plan, snapshot.places)
    change = change_of(snapshot, baseline)
    batches = () if blocks is None else tuple(batches_of(snapshot, change, blocks))
    usages = usages_of(change, blocks, window)
    parties = _Parties(change, blocks, usages, batches)
    edges = parties.add_edges(edges_of(snapshot), window)
    parties.add_steps()
    earlier, streams = baseline.timings if baseline else Timings(), streams_of(snapshot, baseline)
    demand = _demand(snapshot, earlier, window, blocks, streams, edges)
    bottleneck, diagnosis = diagnose(list(parties.loads()) if window.ns else (), demand)
    return GraphStats(
        executions=snapshot.completed - (baseline.completed if baseline else 0),
        seconds=window.ns / 1e9,
        actors=tuple(parties.actors()),
        steps=tuple(parties.steps.values()),
        edges=tuple(edges.values()),
        bottleneck=bottleneck,
        streams=streams,
        loops=() if blocks is None else tuple(_loop_stats(blocks, parties.usages)),
        latency=latency_of(snapshot.timings, earlier),
        mean_running=demand.mean_running,
        batches=batches,
        pools=pools_of(snapshot, baseline, {process: one.busy for process, one in usages.items()}),
        diagnosis=tuple(diagnosis),
    )


class _Parties:
    """The figures of each party, in which those of its processes are added up."""

    def __init__(
        self,
        change: Snapshot,
        blocks: Blocks | None,
        usages: Mapping[int, Usage],
        batches: Sequence[BatchStats],
    ) -> None:
        self._change, self._plan, self._places = change, change.plan, change.places
        self._blocks, self._by_process = blocks, usages
        self._processes: dict[int, list[int]] = defaultdict(list)
        for process in usages:
            self._processes[party_of(self._places, process)].append(process)
        #: By party, of those that could be read.
        self.usages = {
            party: combined([usages[process] for process in processes])
            for party, processes in sorted(self._processes.items())
        }
        parties = {name_of(self._plan, self._places, n): party_of(self._places, n) for n in usages}
        self._batches: dict[tuple[int | None, str], list[BatchStats]] = defaultdict(list)
        for one in batches:
            self._batches[parties.get(one.actor), one.label].append(one)
        #: By channel and reader.
        self._edges: dict[tuple[int, int], EdgeStats] = {}
        #: By party and position.
        self.steps: dict[tuple[int, int], StepStats] = {}

    def add_edges(self, now: Iterator[Edge], window: Window) -> dict[tuple[int, int], EdgeStats]:
        spans = defaultdict(lambda: window.ns or 1, {n: u.span_ns for n, u in self.usages.items()})
        for edge, latest in zip(edges_of(self._change), now, strict=True):
            stats = _edge_stats(self._change, edge, latest.queued, spans)
            self._edges[edge.channel.route.id, edge.reader] = stats
        return self._edges

    def add_steps(self) -> None:
        for party, usage in self.usages.items():
            work = list(zip(self._plan.actors[party - 1].operations, usage.op_stats, strict=True))
            if self._blocks is None:
                steps = _step_stats(self._plan, party, work, self._edges, usage.shares)
            else:
                steps = _block_stats(self._blocks, party, work, self._edges, usage.shares)
            self.steps |= {(party, position): step for position, step in steps}

    def actors(self) -> Iterator[ActorStats]:
        for party in range(1, len(self._plan.actors) + 1):
            name, usage = self._plan.party_name(party), self.usages.get(party)
            yield ActorStats(name, None) if usage is None else _actor_stats(name, usage)

    def loads(self) -> Iterator[Load]:
        plan, places = self._plan, self._places
        for party, processes in self._processes.items():
            load = self._load(plan.party_name(party), title_of(plan, places, party), processes)
            pool = plan.dataflow.pool_of(party) if plan.dataflow else None
            if pool is not None and pool.is_keyed:
                names = {process: name_of(plan, places, process) for process in processes}
                each = (self._load(name, name, [process]) for process, name in names.items())
                if (most := max(each, key=lambda one: one.total)).total > _UNEVEN * load.total:
                    remark = f"its keys spread the calls unevenly: the mean is {load.total:.0%}"
                    load = most._replace(remark=remark)
            yield load

    def _load(self, name: str, title: str, processes: Sequence[int]) -> Load:
        usages = self._by_process
        usage = combined([usages[process] for process in processes])
        everyone = [*processes, *(one for n in processes for one in usages[n].siblings)]
        busy = sum(usages[process].busy * usages[process].span_ns for process in everyone)
        actor = replace(_actor_stats(name, usage), busy_share=min(busy / usage.span_ns, 1.0))
        costs = [cost for process in everyone for cost in self._costs(process, usage.span_ns)]
        return Load(actor, title, costs, usage.behind)

    def _costs(self, process: int, span: int) -> Iterator[Cost]:
        plan, blocks, usage = self._plan, self._blocks, self._by_process[process]
        party = party_of(self._places, process)
        for at, operation in enumerate(plan.actors[party - 1].operations):
            if not (share := usage.shares[at] * usage.span_ns / span):
                continue
            figures = self.steps.get((party, at)) or _edge_of(
                plan, blocks, party, operation, self._edges
            )
            if figures is not None:
                batches = self._batches[party, figures.label] if (party, at) in self.steps else []
                has_room = sum(2 * one.full - one.count for one in batches) < 0
                kind, label = _kind(plan, blocks, party, at, figures)
                took = busy_ns(operation, usage.op_stats[at]) / span
                yield Cost(kind, label, figures, share, took, batches * has_room)


def _actor_stats(name: str, usage: Usage) -> ActorStats:
    return ActorStats(name, usage.busy, usage.other_graphs, usage.calls)


def _demand(
    snapshot: Snapshot,
    earlier: Timings,
    window: Window,
    blocks: Blocks | None,
    streams: tuple[StreamStats, ...],
    edges: dict[tuple[int, int], EdgeStats],
) -> Demand:
    if not window.ns:
        return Demand(0.0, 0.0, (), ())
    now = snapshot.timings
    late_ns = max(now.now_ns - window.end_ns, 0)  # what a stopped graph cut short never ends
    running_ns = max(now.running_ns - now.running * late_ns - earlier.running_ns, 0)
    periods_ns = max(now.periods_ns - bool(now.running) * late_ns - earlier.periods_ns, 0)
    # The first counts overlaps twice, and the second a gap that the driver has not noticed.
    running, idle = running_ns / window.ns, max(1 - min(running_ns, periods_ns) / window.ns, 0.0)
    if blocks is None:
        return Demand(running, idle, (), ())
    full = [
        blocks.scope_name(number)
        for number, scope in enumerate(blocks.dataflow.scopes)
        if scope.max_active
        if running
        > scope.max_active * len(processes_of(snapshot.plan, snapshot.places, scope.leader)) + 0.5
    ]
    return Demand(running, idle, list(_unread(snapshot, blocks, streams, edges)), full)


def _unread(
    snapshot: Snapshot,
    blocks: Blocks,
    streams: tuple[StreamStats, ...],
    edges: dict[tuple[int, int], EdgeStats],
) -> Iterator[str]:
    """A slow reader finds half of the buffer filled whenever it looks. `get` lets it overflow."""
    assert snapshot.driver is not None
    paused = {port for ports in snapshot.driver.paused.values() for port in ports}
    for port, stream in zip(snapshot.driver.first_items, streams, strict=True):
        fed = [edges[feed.edge.channel or 0, DRIVER] for feed in blocks.feeds[DRIVER, port]]
        if port in paused or any(
            stream.items > edge.capacity * stream.count
            and edge.mean_queued > max(edge.capacity / 4, 1)
            and edge.peak_queued <= edge.capacity
            for edge in fed
        ):
            yield stream.label


def _kind(
    plan: Plan, blocks: Blocks | None, party: int, position: int, figures: StepStats | EdgeStats
) -> tuple[tuple[str, ...], str]:
    """What an operation is added up with, and their common name."""
    if isinstance(figures, EdgeStats):
        return (figures.label, figures.writer), figures.label
    actor = plan.actors[party - 1]
    call = actor.operations[position]
    if blocks is not None:
        _, call = blocks.compute(blocks.opener(blocks.at(party, position)))
    label = figures.label
    if type(call) is Compute and call.method != FUNCTION_METHOD:
        label = f"{actor.name}.{call.method}"
    return (label,), label


def _edge_stats(
    change: Snapshot, edge: Edge, queued: int | None, spans: Mapping[int, int]
) -> EdgeStats:
    writing, reading = edge.writing or OpStats(), edge.reading or OpStats()
    plan, route = change.plan, edge.channel.route
    write_ns, read_ns = busy_ns(None, writing), busy_ns(None, reading)
    return EdgeStats(
        label=edge.channel.label,
        writer=plan.party_name(route.writer),
        reader=plan.party_name(edge.reader),
        transport=transport_of(plan, change.places, edge.channel, edge.reader),
        count=reading.times,
        bytes=reading.bytes,
        write_seconds=write_ns / 1e9,
        read_seconds=read_ns / 1e9,
        busy_share=min(max(write_ns / spans[route.writer], read_ns / spans[edge.reader]), 1.0),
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
        channels = [feed.edge.channel or 0 for feed in blocks.feeds[party, operation.port]]
        found = [edges[channel, party] for channel in channels if (channel, party) in edges]
        return max(found, key=lambda edge: edge.bytes, default=None)
    if isinstance(operation, Write):
        return edges[operation.channel, plan.channels[operation.channel].route.readers[0]]
    return edges[operation.channel, party] if isinstance(operation, (Read, Await)) else None


def _step_stats(
    plan: Plan,
    party: int,
    work: list[tuple[Operation, OpStats]],
    edges: dict[tuple[int, int], EdgeStats],
    shares: Sequence[float],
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
            ns = busy_ns(operation, op_stats)
            step = StepStats(
                label=operation.label,
                actor=plan.party_name(party),
                count=op_stats.times,
                seconds=ns / 1e9,
                busy_share=shares[position],
                bytes_in=sum(edge.bytes for edge in read),
                bytes_out=sum(written[slot] for slot in operation.fills),
                mean_queued=max((edge.mean_queued for edge in read), default=0.0),
            )
            yield position, step


def _block_stats(
    blocks: Blocks,
    party: int,
    work: list[tuple[Operation, OpStats]],
    edges: dict[tuple[int, int], EdgeStats],
    shares: Sequence[float],
) -> Iterator[tuple[int, StepStats]]:
    """As `_step_stats`, in an unordered graph. A generator counts its items."""
    plan = blocks.plan
    for address in blocks.of(party) if work else ():
        if blocks[address].kind not in STEP_KINDS:
            continue
        feeds = [feed for port in blocks.arguments(address) for feed in blocks.feeds[party, port]]
        channels = {feed.edge.channel or 0 for feed in feeds}
        read = [edges[channel, party] for channel in channels if (channel, party) in edges]
        written = [
            max(edges[channel, to].bytes for to in plan.channels[channel].route.readers)
            for channel in blocks.channels_from(address)
        ]
        operation, op_stats = work[position := blocks.compute(address)[0]]
        ns = busy_ns(operation, op_stats)
        step = StepStats(
            label=blocks[address].label,
            actor=plan.party_name(party),
            count=op_stats.times,
            seconds=ns / 1e9,
            busy_share=shares[position],
            bytes_in=sum(edge.bytes for edge in read),
            bytes_out=sum(written),
            mean_queued=max((edge.mean_queued for edge in read), default=0.0),
            runs=blocks.when(address),
        )
        yield position, step


def _loop_stats(blocks: Blocks, usages: Mapping[int, Usage]) -> Iterator[LoopStats]:
    counts: dict[tuple[int | None, Kind], int] = {}
    for address in blocks:
        block, usage = blocks[address], usages.get(address.party)
        if usage is not None and block.kind in (Kind.ENTER, Kind.REPEAT):
            counts[block.loop, block.kind] = usage.op_stats[blocks.compute(address)[0]].times
    for loop in blocks.loops:
        if (loop, Kind.ENTER) in counts:
            entered, turns = counts[loop, Kind.ENTER], counts[loop, Kind.REPEAT]
            yield LoopStats(blocks.scope_name(loop), entered, turns)
