"""Where a graph's time has gone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ..compiler.bindings import FUNCTION_METHOD
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Kind, Take
from ..compiler.plan import Await, Builtin, Compute, Operation, Plan, Read, Write
from .batches import batches_of
from .blocks import STEP_KINDS, Address, Blocks
from .bottleneck import Cost, Demand, Load, diagnose
from .changes import Window, change_of, window_of
from .figures import ActorStats, EdgeStats, GraphStats, LoopStats, StepStats
from .latencies import Timings, latency_of
from .readings import OpStats
from .snapshot import ActorState, Edge, Snapshot, edges_of
from .streams import StreamStats, streams_of


def stats_of(snapshot: Snapshot, baseline: Snapshot | None) -> GraphStats:
    plan, window = snapshot.plan, window_of(snapshot, baseline)
    blocks = None if plan.dataflow is None else Blocks(plan)
    change, span = change_of(snapshot, baseline), window.ns or 1
    found = list(edges_of(snapshot))
    edges = {
        (edge.channel.route.id, edge.reader): _edge_stats(plan, edge, now.queued, span)
        for edge, now in zip(edges_of(change), found, strict=True)
    }
    steps: list[StepStats] = []
    actors, loads = [], []
    for party, state in change.actor_states.items():
        if state.reading is None:
            actors.append(ActorStats(plan.party_name(party), None))
            continue
        own, load = _load_of(plan, blocks, party, state, edges, span)
        steps += own
        actors.append(load.actor)
        loads.append(load)
    earlier, streams = baseline.timings if baseline else Timings(), streams_of(snapshot, baseline)
    demand = _demand(snapshot, earlier, window, blocks, streams, edges)
    batches = () if blocks is None else tuple(batches_of(change, blocks, found))
    bottleneck, diagnosis = diagnose(loads if window.ns else (), demand, batches)
    return GraphStats(
        executions=snapshot.completed - (baseline.completed if baseline else 0),
        seconds=window.ns / 1e9,
        actors=tuple(actors),
        steps=tuple(steps),
        edges=tuple(edges.values()),
        bottleneck=bottleneck,
        streams=streams,
        loops=() if blocks is None else tuple(_loop_stats(blocks, change)),
        latency=latency_of(snapshot.timings, earlier),
        mean_running=demand.mean_running,
        batches=batches,
        diagnosis=tuple(diagnosis),
    )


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
    limits = {blocks.scope_name(n): blocks.dataflow.scopes[n].max_active for n in blocks.loops}
    full = [name for name, limit in limits.items() if limit and running > limit + 0.5]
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


def _load_of(
    plan: Plan,
    blocks: Blocks | None,
    party: int,
    state: ActorState,
    edges: dict[tuple[int, int], EdgeStats],
    span: int,
) -> tuple[list[StepStats], Load]:
    """Of a process that could be read, and that runs this party's plan."""
    assert state.reading is not None
    work = list(zip(plan.actors[party - 1].operations, state.reading.op_stats, strict=True))
    graphs_ns, behind_ns, calls_ns = state.reading.others
    #: By position: the async steps' shares. Each event loop works beside the scheduler's thread.
    shares: dict[int, float] = {}
    usages: list[tuple[float, float, float]] = []
    if blocks is None:
        steps = dict(_step_stats(plan, party, work, edges, span))
    else:
        _time_async_steps(blocks, party, work, state)
        steps = dict(_block_stats(blocks, party, work, edges, span))
        for loop in state.mailbox.event_loops if state.mailbox else ():
            own_ns = {blocks.compute(Address(party, b))[0]: ns for b, ns in loop.own_ns.items()}
            placed_ns = {at: work[at][1].ns / loop.max_concurrency for at in own_ns}
            shares |= {at: min(max(ns, placed_ns[at]) / span, 1.0) for at, ns in own_ns.items()}
            usages.append((sum(own_ns.values()), loop.graphs_ns, loop.calls_ns))
            taken_ns = sum(placed_ns.values())
            usages.append((taken_ns, max(loop.no_place_ns - taken_ns, 0), 0))
    steps |= {at: replace(steps[at], busy_share=shares[at]) for at in shares.keys() & steps}
    busy = [_busy_ns(operation, op_stats) for operation, op_stats in work]
    on_thread_ns = sum(ns for at, ns in enumerate(busy) if at not in shares)
    usages.append((on_thread_ns, graphs_ns + behind_ns, calls_ns))
    fullest = max(usages, key=sum)
    costs = []
    for at, ns in enumerate(busy):
        if ns and (figures := steps.get(at) or _edge_of(plan, blocks, party, work[at][0], edges)):
            kind, label = _kind(plan, blocks, party, at, figures)
            costs.append(Cost(kind, label, figures, shares.get(at, ns / span), ns / span))
    actor = ActorStats(plan.party_name(party), *(min(ns / span, 1.0) for ns in fullest))
    return list(steps.values()), Load(actor, costs, behind_ns / span)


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
