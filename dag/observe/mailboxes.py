"""What the parties of an unordered graph tell of their mailboxes."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from .latencies import Timings


class Traffic(NamedTuple):
    """Of one end of an edge, over all executions."""

    items: int
    bytes: int
    #: The rest is the reader's. These two are of one execution's queue whenever an item came.
    queued_sum: int
    queued_peak: int
    #: Came when their execution was over.
    dropped: int
    unread: int


class Progress(NamedTuple):
    """Of one block in one execution."""

    #: "waiting", "ready", "running", "suspended" or "finished".
    phase: str
    item: int
    #: Whether it waits for a "port", a "block" or an "edge", and for which. It is "guard" if it is
    #: ready only to skip the item.
    cause: str | None
    number: int


class Task(NamedTuple):
    """An async step that has a place, or has been started and has yet to get one."""

    execution: int
    block: int
    item: int
    #: When it began this item, and when it last took its place. Both are 0 if it has none.
    began_ns: int
    placed_ns: int
    is_cancelled: bool
    stack: str | None


class Places(NamedTuple):
    """Of a loop that has a `max_active`."""

    holders: Sequence[int]
    waiting: Sequence[int]


class EventLoop(NamedTuple):
    """One that runs async steps of the graph."""

    max_concurrency: int
    #: By block: how long its steps have had the loop to themselves.
    own_ns: dict[int, int]
    #: How long a step has waited for the loop: behind those of other graphs, and behind all else.
    graphs_ns: int
    calls_ns: int
    #: How long any step has waited for a place.
    no_place_ns: int


class Call(NamedTuple):
    """An execution's next call of a batched step."""

    item: int
    #: Whether a batch has it.
    is_running: bool
    #: The execution by which that batch's task is known, if the step is async.
    leader: int | None


class Batches(NamedTuple):
    """Of one batched block."""

    #: How many have had each number of calls, and how many were full.
    sizes: dict[int, int]
    full: int
    #: How many calls wait for one.
    waiting: int
    #: By execution, of those that were asked about.
    calls: Mapping[int, Call]


class Choices(NamedTuple):
    """Of the pools that a process chooses replicas for."""

    #: By pool, how many calls wait for a replica with room.
    held_back: Mapping[int, int]
    #: By replica, how many calls it has been given.
    given: Mapping[int, int]

    @classmethod
    def parse(cls, pools: Sequence[Any], members: Sequence[Any]) -> "Choices":
        return cls(dict(pools), {member: given for member, given, _ in members})


class Assigned(NamedTuple):
    """A call that a replica has been given, and has not finished."""

    pool: int
    replica: int
    item: int


@dataclass(frozen=True)
class MailboxReport:
    """An actor's. Times are on its clock."""

    #: By edge.
    traffic: Sequence[Traffic]
    #: How many executions it is working on, and has heard of. A replica counts its calls.
    live: int
    begun: int
    choices: Choices
    held_below: int
    #: For each execution that was asked about and is not over there: how often it has changed, and
    #: its blocks. It has none if the actor has not heard of it. A replica tells of its oldest call.
    executions: Mapping[int, tuple[int, Sequence[Progress]]]
    tasks: Sequence[Task]
    #: By block: how long its async steps have had a place.
    busy_ns: dict[int, int]
    event_loops: Sequence[EventLoop]
    #: By block.
    batches: Mapping[int, Batches]
    #: By the scope of each loop that it leads.
    places: Mapping[int, Places]
    #: The joint, execution and item that it is reserved for.
    reserved: Sequence[int] | None
    is_reserved_elsewhere: bool

    @classmethod
    def parse(cls, fields: Sequence[Any]) -> "MailboxReport":
        traffic, live, begun, choices, held_below, executions, tasks, busy_ns, *rest = fields
        loops, batches, places, *reservation = rest
        return cls(
            list(map(Traffic._make, traffic)),
            live,
            begun,
            Choices.parse(*choices),
            held_below,
            {n: (changes, list(map(Progress._make, rows))) for n, changes, rows in executions},
            list(map(Task._make, tasks)),
            dict(busy_ns),
            [EventLoop(limit, dict(own_ns), *delays) for limit, own_ns, *delays in loops],
            {
                block: Batches(dict(sizes), full, waiting, {n: Call(*call) for n, *call in calls})
                for block, sizes, full, waiting, calls in batches
            },
            {scope: Places(*queue) for scope, queue in places},
            *reservation,
        )


@dataclass(frozen=True)
class DriverReport:
    traffic: Sequence[Traffic]
    #: By the port of each stream: the waits from an execution's start to its item 0.
    first_items: Mapping[int, Timings]
    #: The executions that are not over, the oldest first.
    live: Sequence[int]
    #: Those that have paused, each with the ports of its unread streams.
    paused: Mapping[int, Sequence[int]]
    #: How many items of one stream an edge may hold.
    stream_buffer_items: int
    choices: Choices
    #: By execution.
    assigned: Mapping[int, Sequence[Assigned]]
    #: The executions whose inputs wait for replicas with room.
    held_back: Set[int]
