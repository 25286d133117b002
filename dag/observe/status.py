"""What each actor is doing now, and which of them the others are waiting for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from .. import text
from ..compiler.flow import DRIVER
from ..compiler.plan import (
    Await,
    CollectiveOp,
    Compute,
    Operation,
    Plan,
    Read,
    Receive,
    Send,
    Write,
)
from .batches import BatchStats, batch_table, batches_of
from .places import name_of, party_of, transport_of
from .readings import Reading
from .replicas import PoolStats, pools_of, replica_table
from .snapshot import Snapshot, edges_of
from .streams import StreamStats, stream_table, streams_of
from .waits import Activity, Waits

#: A report of a stall describes this many culprits, and counts the rest.
_LISTED_CULPRITS = 5

#: Each is a channel and a party.
_Ends: TypeAlias = set[tuple[int, int]]


@dataclass(frozen=True)
class ActorStatus:
    #: As in the plan: its class and number. A replica has a second number.
    name: str
    class_name: str
    host: str
    pid: int
    #: "idle", "waiting", "reading", "running", "writing", "communicating", "busy" with another
    #: graph or a call, "stopped", "dead" or "unknown".
    state: str
    #: The same in words, with the step or edge.
    activity: str
    #: The method that it is running.
    method: str | None
    #: For how long it has been so, if known.
    seconds: float | None
    #: How many executions it has finished. In an ordered graph that is the number of the next.
    finished: int | None
    #: False if it is paused, or a thread in it holds the GIL.
    answers: bool
    is_paused: bool
    stack: str | None
    #: What it is working on, in an unordered graph. `item` is an item of a stream, or a turn.
    execution: int | None = None
    item: int | None = None

    def __str__(self) -> str:
        line = f"{self.name} (pid {self.pid} on {self.host}) {self.activity}"
        if self.seconds is not None:
            line += f", for {text.duration(self.seconds)}"
        if self.is_paused:
            line += ". Its process is paused"
        elif not (self.answers or self.state in ("stopped", "dead")):
            why = "it is paused, or holds the GIL" if self.finished is None else "it holds the GIL"
            line += f". It does not answer: perhaps {why}"
        return text.printable(line)

    def _with_stack(self) -> list[str]:
        lines = (self.stack or "").splitlines()
        return [f"  {self}", *(f"    {text.printable(line)}" for line in lines)]


@dataclass(frozen=True)
class EdgeStatus:
    """A count is None if the actor at that end could not be read."""

    label: str
    writer: str
    reader: str
    transport: str
    written: int | None
    read: int | None
    queued: int | None
    capacity: int


@dataclass(frozen=True)
class StepStatus:
    """In one execution of an unordered graph."""

    label: str
    actor: str
    #: For which items, turns and branches.
    runs: str
    #: The item or turn that it has reached. None if it runs once.
    item: int | None
    activity: str


@dataclass(frozen=True)
class LoopStatus:
    """Of a loop that has a `max_active`."""

    label: str
    max_active: int
    #: The executions that have a place, and those that wait for one.
    active: tuple[int, ...]
    waiting: tuple[int, ...]

    def __str__(self) -> str:
        line = f"{self.label}: {len(self.active):,} of {self.max_active:,} places are taken"
        line += f" by {text.executions(self.active)}" if self.active else ""
        return line + (f"; waiting: {text.executions(self.waiting)}" if self.waiting else "")


@dataclass(frozen=True, repr=False)
class GraphStatus(text.Report):
    submitted: int
    completed: int
    actors: tuple[ActorStatus, ...]
    #: One for each reader of a value.
    edges: tuple[EdgeStatus, ...]
    #: The actors that hold up `execution`, the longest at it first.
    culprits: tuple[ActorStatus, ...]
    #: Why the graph has stopped, if it has.
    ending: str | None
    #: The oldest unfinished one. In an unordered graph, one whose step has run longest comes first.
    execution: int | None = None
    is_ordered: bool = True
    #: The rest is for an unordered graph. What else holds up `execution`, in words.
    causes: tuple[str, ...] = ()
    #: Those of `execution`, on the actors that have not finished it.
    steps: tuple[StepStatus, ...] = ()
    loops: tuple[LoopStatus, ...] = ()
    streams: tuple[StreamStats, ...] = ()
    #: The executions that have paused because nobody reads their streams.
    paused: tuple[int, ...] = ()
    batches: tuple[BatchStats, ...] = ()
    pools: tuple[PoolStats, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.completed:,} of {self.submitted:,} executions have finished"]
        if self.ending is not None:
            lines.append(text.printable(self.ending))
        if self.paused:
            lines.append(f"unread streams have paused {text.executions(self.paused)}")
        lines += [text.printable(str(loop)) for loop in self.loops]
        if self.culprits or self.causes:
            lines.append(f"execution {self.execution} is held up by")
            lines += [f"  {text.printable(cause)}" for cause in self.causes]
            lines += [line for actor in self.culprits for line in actor._with_stack()]
        blamed = {actor.name for actor in self.culprits}
        if others := [f"  {actor}" for actor in self.actors if actor.name not in blamed]:
            lines += ["other actors" if blamed else "actors", *others]
        if self.steps:
            steps = [("step", "actor", "runs", "at", f"in execution {self.execution} it")]
            for step in self.steps:
                item = "" if step.item is None else f"{step.item:,}"
                steps.append((step.label, step.actor, step.runs, item, step.activity))
            lines += ["", *text.table(steps, numeric=(3,))]
        lines += replica_table(self.pools, has_times=False)
        lines += [*batch_table(self.batches), *stream_table(self.streams)]
        rows = [("edge", "from", "to", "transport", "written", "read", "queued")]
        for edge in self.edges:
            written, read, queued = (_count(n) for n in (edge.written, edge.read, edge.queued))
            ends = edge.label, edge.writer, edge.reader, edge.transport
            limit = f"of {edge.capacity}" if self.is_ordered else f"({edge.capacity} each)"
            rows.append((*ends, written, read, f"{queued} {limit}"))
        return "\n".join([*lines, "", *text.table(rows, numeric=(4, 5, 6))])


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def blame(status: GraphStatus, names_execution: bool = False) -> str:
    """To follow a sentence that says what did not finish."""
    if not (status.culprits or status.causes):
        return ""
    lines = [f"  {text.printable(cause)}" for cause in status.causes]
    lines += [line for actor in status.culprits[:_LISTED_CULPRITS] for line in actor._with_stack()]
    if unlisted := len(status.culprits[_LISTED_CULPRITS:]):
        lines.append(f"  and {unlisted} more, which graph.status() lists")
    if any(actor.state == "unknown" for actor in status.culprits):
        lines.append("  graph.status() also looks at a silent actor from its own host")
    subject = f"Execution {status.execution}" if names_execution else "It"
    return "".join([f" {subject} is held up by:", *(f"\n{line}" for line in lines)])


def status_of(snapshot: Snapshot, execution: int | None = None) -> GraphStatus:
    """The culprits are those of this execution."""
    plan = snapshot.plan
    found = list(edges_of(snapshot))
    edges = tuple(
        EdgeStatus(
            label=edge.channel.label,
            writer=plan.party_name(edge.channel.route.writer),
            reader=plan.party_name(edge.reader),
            transport=transport_of(plan, snapshot.places, edge.channel, edge.reader),
            written=None if edge.writing is None else edge.writing.times,
            read=None if edge.reading is None else edge.reading.times,
            queued=edge.queued,
            capacity=edge.capacity,
        )
        for edge in found
    )
    if snapshot.driver is not None:
        return _unordered_status(snapshot, edges, execution)
    fed = {(edge.channel.route.id, edge.reader) for edge in found if edge.queued}
    actors = tuple(_actor_status(snapshot, party, fed) for party in range(1, len(plan.actors) + 1))
    execution = snapshot.completed if execution is None else execution
    is_unfinished = snapshot.completed <= execution < snapshot.submitted
    culprits = _culprits(actors, execution) if is_unfinished and snapshot.why_closed is None else ()
    counts, unfinished = (snapshot.submitted, snapshot.completed), execution if culprits else None
    return GraphStatus(*counts, actors, edges, culprits, snapshot.why_closed, unfinished)


def _unordered_status(
    snapshot: Snapshot, edges: tuple[EdgeStatus, ...], execution: int | None
) -> GraphStatus:
    assert snapshot.driver is not None
    waits, plan, states = Waits(snapshot), snapshot.plan, snapshot.actor_states
    actors = tuple(
        _status_for(snapshot, _absence(snapshot, party) or waits.activity(party))
        for party in states
        if not snapshot.places[party].has_left
    )
    fields = snapshot.submitted, snapshot.completed, actors, edges, (), snapshot.why_closed
    status = GraphStatus(*fields, is_ordered=False, streams=streams_of(snapshot))
    if snapshot.why_closed is not None:
        return status
    blocks, scopes = waits.blocks, waits.blocks.dataflow.scopes
    loops = tuple(
        LoopStatus(
            waits.loop_name(party, n), scopes[n].max_active or 0, tuple(active), tuple(waiting)
        )
        for party, state in states.items()
        if not snapshot.places[party].has_left
        for n, (active, waiting) in (state.mailbox.places.items() if state.mailbox else ())
    )
    batches = tuple(batches_of(snapshot, snapshot, blocks))
    status = replace(status, pools=pools_of(snapshot, None, {}))
    status = replace(status, loops=loops, paused=tuple(snapshot.driver.paused), batches=batches)
    execution = waits.most_stuck() if execution is None else execution
    if execution is None or execution not in snapshot.driver.live:
        return status
    causes = waits.causes(execution)
    culprits = sorted(causes.activities, key=lambda one: -(one.seconds or 0))
    steps = tuple(
        StepStatus(
            blocks[address].label,
            name_of(plan, snapshot.places, address.party),
            blocks.when(address),
            progress.item if blocks.unit(address) else None,
            words,
        )
        for address, progress, words in waits.steps(execution)
    )
    return replace(
        status,
        culprits=tuple(_status_for(snapshot, one) for one in culprits),
        execution=execution,
        causes=tuple(causes.others),
        steps=steps,
    )


def _culprits(actors: Sequence[ActorStatus], execution: int) -> tuple[ActorStatus, ...]:
    """An execution needs all of its steps, so any actor that has yet to finish it, and does not
    wait for another, holds it up. So may one that has finished it and must still send it on."""
    behind = [actor for actor in actors if actor.finished is None or actor.finished <= execution]
    suspects = (
        [one for one in behind if one.is_paused or one.state not in ("waiting", "communicating")],
        [actor for actor in behind if not actor.answers],
        [actor for actor in actors if not actor.answers],
        [actor for actor in behind if actor.state == "communicating"],
        behind,
    )
    found = next(filter(None, suspects), [])
    return tuple(sorted(found, key=lambda actor: -(actor.seconds or 0)))


def _actor_status(snapshot: Snapshot, party: int, fed: _Ends) -> ActorStatus:
    """`fed` has the readers for which a message is queued."""
    actor_state, plan = snapshot.actor_states[party], snapshot.plan
    reading, operation = actor_state.reading, None
    if reading is not None and reading.current is not None:
        operation = plan.actors[party - 1].operations[reading.current]
    state, activity, seconds = _state(snapshot, party, operation, fed)
    method = None
    if isinstance(operation, Compute) and state == "running":
        method = operation.method
        if method.isidentifier() and not operation.label.endswith(f".{method}"):
            activity += f" (the method {method})"
    found = Activity(party, state, activity, seconds, actor_state.stack, method)
    return _status_for(snapshot, found)


def _status_for(snapshot: Snapshot, activity: Activity) -> ActorStatus:
    party, plan = activity.party, snapshot.plan
    actor_state = snapshot.actor_states[party]
    return ActorStatus(
        name=name_of(plan, snapshot.places, party),
        class_name=plan.actors[party_of(snapshot.places, party) - 1].name,
        host=snapshot.places[party].host,
        pid=snapshot.places[party].pid,
        state=activity.state,
        activity=activity.words,
        method=activity.method,
        seconds=activity.seconds,
        finished=None if actor_state.reading is None else actor_state.reading.finished,
        answers=actor_state.answers,
        is_paused=actor_state.is_paused,
        stack=activity.stack if actor_state.answers else actor_state.stack,
        execution=activity.execution,
        item=activity.item,
    )


def _absence(snapshot: Snapshot, party: int) -> Activity | None:
    if party in snapshot.dead:
        return Activity(party, "dead", "has died")
    if snapshot.actor_states[party].reading is None:
        return Activity(party, "unknown", "cannot be seen from here")
    if snapshot.why_closed is not None:
        return Activity(party, "stopped", "has left the graph")
    return None


def _state(
    snapshot: Snapshot, party: int, operation: Operation | None, fed: _Ends
) -> tuple[str, str, float | None]:
    actor_state = snapshot.actor_states[party]
    reading, plan = actor_state.reading, snapshot.plan
    if (absence := _absence(snapshot, party)) is not None:
        return absence.state, absence.words, None
    assert reading is not None
    seconds = _seconds(reading)
    if reading.is_queued:
        return ("busy", *(actor_state.elsewhere or ("is running another call", seconds)))
    if operation is not None:
        is_blocked = reading.is_blocked or _has_silent_reader(snapshot, operation)
        return (*_doing(plan, operation, is_blocked), seconds)
    if reading.finished >= snapshot.submitted:
        return "idle", "is idle", seconds
    if actor_state.elsewhere is not None:
        return ("busy", *actor_state.elsewhere)
    first = next(iter(plan.actors[party - 1].operations), None)
    if isinstance(first, Read) and (first.channel, party) not in fed:
        return (*_doing(plan, first, is_blocked=True), seconds)
    return "waiting", f"has yet to begin execution {reading.finished}", None


def _has_silent_reader(snapshot: Snapshot, operation: Operation) -> bool:
    """A socket that nobody reads holds its writer in the kernel, which looks like work."""
    if not isinstance(operation, Write):
        return False
    plan, channel = snapshot.plan, snapshot.plan.channels[operation.channel]
    remote = (r for r in channel.route.readers if r != DRIVER and plan.is_remote(channel, r))
    return any(not snapshot.actor_states[reader].answers for reader in remote)


def _seconds(reading: Reading) -> float | None:
    return (reading.now_ns - reading.since_ns) / 1e9 if reading.since_ns else None


def _doing(plan: Plan, operation: Operation, is_blocked: bool) -> tuple[str, str]:
    """A state, and its words."""
    if isinstance(operation, CollectiveOp):
        return "communicating", f"is in {operation.label} with its other members"
    if isinstance(operation, Compute):
        return "running", f"is running {operation.label}"
    if not isinstance(operation, (Read, Await, Write)):
        return "running", "is freeing values"
    label, route = plan.channels[operation.channel].label, plan.channels[operation.channel].route
    if isinstance(operation, Write):
        readers = plan.party_names(route.readers[:3]) + (", ..." if route.readers[3:] else "")
        if isinstance(operation, Send):
            return "communicating", f"is sending {label} to {readers} by a communicator"
        if is_blocked:
            return "waiting", f"waits for room to send {label} to {readers}"
        return "writing", f"is writing {label} for {readers}"
    source = f"{label} from {plan.party_name(route.writer)}"
    if is_blocked:
        return "waiting", f"waits for {source}"
    if isinstance(operation, Receive):
        return "communicating", f"is receiving {source} by a communicator"
    return "reading", f"is reading {source}"
