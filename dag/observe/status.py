"""What each actor is doing now, and which of them the others are waiting for."""

from collections.abc import Sequence
from dataclasses import dataclass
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
from .readings import Reading
from .snapshot import Snapshot, edges_of

#: A report of a stall describes this many culprits, and counts the rest.
_LISTED_CULPRITS = 5

#: Each is a channel and a party.
_Ends: TypeAlias = set[tuple[int, int]]


@dataclass(frozen=True)
class ActorStatus:
    #: As in the plan: its class and number.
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
    #: How many executions it has finished, which is also the number of the next.
    finished: int | None
    #: False if it is paused, or a thread in it holds the GIL.
    answers: bool
    is_paused: bool
    stack: str | None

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


@dataclass(frozen=True, repr=False)
class GraphStatus(text.Report):
    submitted: int
    completed: int
    actors: tuple[ActorStatus, ...]
    #: One for each reader of a value.
    edges: tuple[EdgeStatus, ...]
    #: The actors that hold up the oldest unfinished execution, the longest at it first.
    culprits: tuple[ActorStatus, ...]
    #: Why the graph has stopped, if it has.
    ending: str | None

    def __str__(self) -> str:
        lines = [f"{self.completed:,} of {self.submitted:,} executions have finished"]
        if self.ending is not None:
            lines.append(text.printable(self.ending))
        if self.culprits:
            lines.append(f"execution {self.completed} is held up by")
            lines += [line for actor in self.culprits for line in actor._with_stack()]
        blamed = {actor.name for actor in self.culprits}
        if others := [f"  {actor}" for actor in self.actors if actor.name not in blamed]:
            lines += ["other actors" if blamed else "actors", *others]
        rows = [("edge", "from", "to", "transport", "written", "read", "queued")]
        for edge in self.edges:
            written, read, queued = (_count(n) for n in (edge.written, edge.read, edge.queued))
            ends = edge.label, edge.writer, edge.reader, edge.transport
            rows.append((*ends, written, read, f"{queued} of {edge.capacity}"))
        return "\n".join([*lines, "", *text.table(rows, numeric=(4, 5, 6))])


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def blame(status: GraphStatus) -> str:
    """To follow a sentence that says what did not finish."""
    if not status.culprits:
        return ""
    lines = [line for actor in status.culprits[:_LISTED_CULPRITS] for line in actor._with_stack()]
    if unlisted := len(status.culprits[_LISTED_CULPRITS:]):
        lines.append(f"  and {unlisted} more, which graph.status() lists")
    if any(actor.state == "unknown" for actor in status.culprits):
        lines.append("  graph.status() also looks at a silent actor from its own host")
    return "".join([" It is held up by:", *(f"\n{line}" for line in lines)])


def status_of(snapshot: Snapshot, execution: int | None = None) -> GraphStatus:
    """The culprits are those of this execution."""
    plan = snapshot.plan
    found = list(edges_of(snapshot))
    fed = {(edge.channel.route.id, edge.reader) for edge in found if edge.queued}
    actors = tuple(_actor_status(snapshot, party, fed) for party in range(1, len(plan.actors) + 1))
    edges = tuple(
        EdgeStatus(
            label=edge.channel.label,
            writer=plan.party_name(edge.channel.route.writer),
            reader=plan.party_name(edge.reader),
            transport=plan.transport(edge.channel, edge.reader),
            written=None if edge.writing is None else edge.writing.times,
            read=None if edge.reading is None else edge.reading.times,
            queued=edge.queued,
            capacity=edge.channel.route.capacity,
        )
        for edge in found
    )
    execution = snapshot.completed if execution is None else execution
    is_unfinished = snapshot.completed <= execution < snapshot.submitted
    culprits = _culprits(actors, execution) if is_unfinished and snapshot.why_closed is None else ()
    return GraphStatus(
        snapshot.submitted, snapshot.completed, actors, edges, culprits, snapshot.why_closed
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
    reading = actor_state.reading
    operation = None
    if reading is not None and reading.current is not None:
        operation = plan.actors[party - 1].operations[reading.current]
    state, activity, seconds = _state(snapshot, party, operation, fed)
    method = None
    if isinstance(operation, Compute) and state == "running":
        method = operation.method
        if method.isidentifier() and not operation.label.endswith(f".{method}"):
            activity += f" (the method {method})"
    return ActorStatus(
        name=plan.party_name(party),
        class_name=plan.actors[party - 1].name,
        host=snapshot.places[party].host,
        pid=snapshot.places[party].pid,
        state=state,
        activity=activity,
        method=method,
        seconds=seconds,
        finished=None if reading is None else reading.finished,
        answers=actor_state.answers,
        is_paused=actor_state.is_paused,
        stack=actor_state.stack,
    )


def _state(
    snapshot: Snapshot, party: int, operation: Operation | None, fed: _Ends
) -> tuple[str, str, float | None]:
    actor_state = snapshot.actor_states[party]
    reading, plan = actor_state.reading, snapshot.plan
    if party in snapshot.dead:
        return "dead", "has died", None
    if reading is None:
        return "unknown", "cannot be seen from here", None
    if snapshot.why_closed is not None:
        return "stopped", "has left the graph", None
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
