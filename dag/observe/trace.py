"""Writes recorded events in Chrome's trace format, which Perfetto opens."""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ..compiler.flow import DRIVER
from ..compiler.mailbox import PortMode, Put, Take
from ..compiler.plan import Await, CollectiveOp, Compute, Operation, Plan, Read, Write
from .blocks import Address, Blocks
from .mailboxes import MailboxReport
from .places import Places, name_of
from .readings import Event, Reading

#: Viewers round times, and drop a span that then overlaps the next. So each ends this early.
_GAP_NS = 2
_SHORTEST_NS = 10
#: The tracks of async steps are numbered from here, which is above any thread id of Linux.
_FIRST_LANE = 1 << 22


class Probe(NamedTuple):
    """An actor's clock showed `theirs` at some time between `sent` and `received` on ours."""

    sent: int
    theirs: int
    received: int


@dataclass(frozen=True)
class Clock:
    """Turns an actor's time into the driver's, allowing for steady drift."""

    origin: int = 0
    offset: int = 0
    drift: float = 0.0

    @classmethod
    def fit(cls, *rounds: Sequence[Probe]) -> "Clock":
        """From the probes at the start and at the end. Each bounds the offset on both sides."""
        bounds = [(probes[0].theirs, *_bounds(probes)) for probes in rounds if probes]
        if all(low <= 0 <= high for _, low, high in bounds):  # the very same clock, as on one host
            return cls()
        low, high = _bounds([probe for probes in rounds for probe in probes])
        if low <= high:  # no drift can be seen
            return cls(offset=(low + high) // 2)
        # A round in which the actor was slow to answer says little.
        tightest = min(high - low for _, low, high in bounds)
        points = [
            (at, (low + high) // 2) for at, low, high in bounds if high - low <= 4 * abs(tightest)
        ]
        (start, offset), (end, last) = points[0], points[-1]
        return cls(start, offset, (last - offset) / (end - start) if end > start else 0.0)

    def __call__(self, theirs: int) -> int:
        return theirs + self.offset + round(self.drift * (theirs - self.origin))


def _bounds(probes: Sequence[Probe]) -> tuple[int, int]:
    """On what to add to their time. They cross if no one offset fits."""
    return max(p.sent - p.theirs for p in probes), min(p.received - p.theirs for p in probes)


def fit_clocks(
    hosts: Mapping[int, int], *rounds: Mapping[int, Sequence[Probe]]
) -> Iterator[tuple[int, Clock]]:
    """By party. Actors on one host get one clock, or its error would dwarf a hop between them."""
    by_host: dict[int, list[int]] = defaultdict(list)
    for party in {party for probes in rounds for party in probes if party in hosts}:
        by_host[hosts[party]].append(party)
    for parties in by_host.values():
        pooled = [[one for party in parties for one in probes.get(party, ())] for probes in rounds]
        if all(low <= high for low, high in map(_bounds, filter(None, pooled))):
            yield from dict.fromkeys(parties, Clock.fit(*pooled)).items()
        else:  # time namespaces
            yield from ((p, Clock.fit(*(probes.get(p, ()) for probes in rounds))) for p in parties)


class DriverEvent(NamedTuple):
    category: str
    thread: int
    execution: int
    start_ns: int
    end_ns: int
    #: If it reads an item of a stream: the driver's port, and the item.
    port: int | None = None
    item: int = 0


class Track(NamedTuple):
    events: Iterable[Event]
    #: From when the recording ended, for the operation that was in progress.
    last: Reading | None
    clock: Clock
    #: From the same moment, in an unordered graph.
    mailbox: MailboxReport | None = None


@dataclass(frozen=True)
class Recording:
    plan: Plan
    places: Places
    start_ns: int
    tracks: Mapping[int, Track]
    driver: Sequence[DriverEvent]
    threads: Mapping[int, str]


class _Span(NamedTuple):
    party: int
    thread: int
    name: str
    category: str
    start_ns: int
    end_ns: int
    execution: int
    #: The channel and the item of each value that it writes, or may be reading.
    values: Sequence[tuple[int, int]] = ()
    #: Its item or turn, by that word, and what its batch has.
    position: Mapping[str, Any] | None = None


def write_trace(recording: Recording, file: IO[str]) -> None:
    file.write('{"displayTimeUnit": "ns", "traceEvents": [')
    for number, event in enumerate(_trace_events(recording)):
        file.write(f"{',' * bool(number)}\n{json.dumps(event, separators=(',', ':'))}")
    file.write("\n]}\n")


def _trace_events(recording: Recording) -> Iterator[dict[str, Any]]:
    plan, origin = recording.plan, recording.start_ns
    blocks = None if plan.dataflow is None else Blocks(plan, recording.places)
    yield from _names(recording)
    writings: dict[tuple[int, int, int], _Span] = {}
    readings: list[_Span] = []
    lanes: set[int] = set()
    for span in _spans(recording, blocks):
        span = span._replace(start_ns=max(span.start_ns, origin), end_ns=span.end_ns - _GAP_NS)
        if span.end_ns - span.start_ns < _SHORTEST_NS:
            continue
        if span.thread >= _FIRST_LANE and span.thread not in lanes:
            lanes.add(span.thread)
            name = {"name": f"async steps {span.thread % _FIRST_LANE + 1}"}
            place = {"pid": span.party + 1, "tid": span.thread}
            yield {"ph": "M", **place, "name": "thread_name", "args": name}
        details: dict[str, Any] = {"execution": span.execution, **(span.position or {})}
        if span.party != DRIVER and len(span.values) == 1:
            details["edge"] = plan.channels[span.values[0][0]].label
        length = (span.end_ns - span.start_ns) / 1000
        yield {**_at(span, span.start_ns - origin, "X"), "dur": length, "args": details}
        if span.category == "writing":
            writings.update({(*value, span.execution): span for value in span.values})
        elif span.category == "reading":
            readings.append(span)
    if blocks is not None:
        yield from _first_items(recording, blocks, writings)
    read = ((*value, reading) for reading in readings for value in reading.values)
    for number, (channel, item, reading) in enumerate(read, start=1):
        writing = writings.get((channel, item, reading.execution))
        # A viewer takes an arrow that points back, as a clock's error may make it, for damage.
        if writing is not None and writing.start_ns + _GAP_NS < reading.end_ns - _GAP_NS:
            arrow = {"name": plan.channels[channel].label, "cat": "edge", "id": number}
            yield {**_at(writing, writing.start_ns + _GAP_NS - origin, "s"), **arrow}
            yield {**_at(reading, reading.end_ns - _GAP_NS - origin, "f"), **arrow, "bp": "e"}


def _first_items(
    recording: Recording, blocks: Blocks, writings: Mapping[tuple[int, int, int], _Span]
) -> Iterator[dict[str, Any]]:
    """From `execute` until each output stream's first item is written. These spans overlap, so they
    are of the format's async kind."""
    began = {one.execution: one.start_ns for one in recording.driver if one.category == "writing"}
    labels = {
        feed.edge.channel: port.label
        for number, port in enumerate(blocks.mailboxes[DRIVER].ports)
        for feed in blocks.feeds[DRIVER, number]
        if port.mode is PortMode.ITEMS
    }
    for number, ((channel, item, execution), writing) in enumerate(writings.items()):
        if item == 0 and channel in labels and began.get(execution, math.inf) < writing.end_ns:
            about = {"name": f"first item of {labels[channel]}", "cat": "first item", "id": number}
            about |= {"pid": DRIVER + 1, "tid": DRIVER + 1, "args": {"execution": execution}}
            for phase, ns in (("b", began[execution]), ("e", writing.end_ns)):
                yield {**about, "ph": phase, "ts": (ns - recording.start_ns) / 1000}


def _at(span: _Span, ns: int, phase: str) -> dict[str, Any]:
    place = {"pid": span.party + 1, "tid": span.thread}  # viewers keep pid 0 for the kernel
    return {"name": span.name, "cat": span.category, "ph": phase, "ts": ns / 1000, **place}


def _names(recording: Recording) -> Iterator[dict[str, Any]]:
    for party, (host, pid, _) in recording.places.items():
        name = f"{name_of(recording.plan, recording.places, party)} (pid {pid} on {host})"
        about = {"ph": "M", "pid": party + 1, "tid": party + 1}
        yield {**about, "name": "process_name", "args": {"name": name}}
        yield {**about, "name": "process_sort_index", "args": {"sort_index": party}}
        for thread, label in (
            recording.threads.items() if party == DRIVER else [(party + 1, "steps")]
        ):
            yield {**about, "tid": thread, "name": "thread_name", "args": {"name": label}}


def _spans(recording: Recording, blocks: Blocks | None) -> Iterator[_Span]:
    ends: dict[int, int] = {}
    for event in recording.driver:
        # Other tasks may run while one waits to submit, and a thread's spans cannot overlap.
        start, ends[event.thread] = max(event.start_ns, ends.get(event.thread, 0)), event.end_ns
        yield _drivers_span(recording.plan, blocks, event)._replace(start_ns=start)
    for party, track in recording.tracks.items():
        if blocks is None:
            yield from _actors_spans(recording.plan.actors[party - 1].operations, party, track)
        else:
            yield from _blocks_spans(blocks, party, track)


def _drivers_span(plan: Plan, blocks: Blocks | None, event: DriverEvent) -> _Span:
    kind, thread, execution, start, end, port, item = event
    name = {"writing": "execute", "waiting": "get: waiting", "reading": "get: reading"}[kind]
    span = _Span(DRIVER, thread, name, kind, start, end, execution)
    if kind == "writing":
        channels = {*plan.driver.inputs.values(), *plan.driver.sent}
        return span._replace(values=[(channel, 0) for channel in channels])
    if kind == "waiting":
        return span
    if blocks is None:
        return span._replace(values=[(channel, 0) for channel in plan.driver.results])
    ports = blocks.mailboxes[DRIVER].ports
    if port is not None:
        name, values = f"{ports[port].label}: reading", _taken(blocks, DRIVER, port, item)
        return span._replace(name=name, values=values, position={"item": item})
    singles = [number for number, one in enumerate(ports) if one.mode is not PortMode.ITEMS]
    return span._replace(values=[one for n in singles for one in _taken(blocks, DRIVER, n, 0)])


def _taken(blocks: Blocks, party: int, port: int, item: int) -> list[tuple[int, int]]:
    """A value that is used for every item is read for the first."""
    return [
        (feed.edge.channel, item - feed.offset)
        for feed in blocks.feeds[party, port]
        if feed.edge.channel is not None and item >= feed.offset
        if feed.edge.is_stream or not item
    ]


def _blocks_spans(blocks: Blocks, party: int, track: Track) -> Iterator[_Span]:
    """A viewer refuses spans that overlap on one track, so async steps are spread over others."""
    operations, clock, report = blocks.operations_of(party), track.clock, track.mailbox
    events, batches = _with_batches(blocks, party, track.events)
    events += _with_unfinished(track._replace(events=()))
    timed = report.busy_ns if report else {}
    position_of = {n: blocks.compute(Address(party, n))[0] for n in timed}
    is_async = set(position_of.values())
    if report is not None and track.last is not None:
        for task in report.tasks:
            if task.began_ns:
                times = task.began_ns, track.last.now_ns, 0, 0
                events.append(Event(task.execution, position_of[task.block], *times, task.item))
    lanes = _Lanes()
    for event in sorted(events, key=lambda event: event.start_ns):
        operation, address = operations[event.operation], blocks.at(party, event.operation)
        thread, unit = party + 1, blocks.unit(address)
        if event.operation in is_async:
            thread = party * _FIRST_LANE + lanes.take(event.start_ns, event.end_ns)
        values = [(operation.channel, event.item)] if isinstance(operation, Write) else []
        if isinstance(operation, Take):
            values = _taken(blocks, party, operation.port, event.item)
        position: dict[str, Any] = {unit: event.item} if unit else {}
        if (batch := batches.get(event)) is not None:
            position |= {"calls": len(batch), "executions": list(dict.fromkeys(batch))}
        label = blocks.label(address)
        for kind, start, end in _parts(operation, event):
            name = label if kind == "computing" else f"{label}: {kind}"
            ends = clock(start), clock(end)
            yield _Span(party, thread, name, kind, *ends, event.execution, values, position)


def _with_batches(
    blocks: Blocks, party: int, recorded: Iterable[Event]
) -> tuple[list[Event], dict[Event, list[int]]]:
    """A batch's first call has its time, and is kept, with the executions of all its calls. Each
    further call begins just as the result of the one before has been written."""
    batched = [address for address in blocks.of(party) if blocks[address].batch is not None]
    ends = {blocks.compute(address)[0]: blocks[address].operations.stop for address in batched}
    events: list[Event] = []
    batches: dict[Event, list[int]] = {}
    first = last = None
    for event in recorded:
        if (at := event.operation) in ends:
            if first and last and last.end_ns == event.start_ns and at <= last.operation < ends[at]:
                batches[first].append((last := event).execution)
                continue
            batches[first := event] = [event.execution]
        events.append(last := event)
    return events, batches


class _Lanes:
    """Gives each span, in the order of their starts, the lowest lane that is free."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._taken: list[tuple[int, int]] = []

    def take(self, start_ns: int, end_ns: int) -> int:
        while self._taken and self._taken[0][0] <= start_ns:
            heapq.heappush(self._free, heapq.heappop(self._taken)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._taken)
        heapq.heappush(self._taken, (end_ns, lane))
        return lane


def _actors_spans(operations: Sequence[Operation], party: int, track: Track) -> Iterator[_Span]:
    labels, clock, previous_end = _step_labels(operations), track.clock, None
    for event in _with_unfinished(track):
        operation, label = operations[event.operation], labels[event.operation]
        parts = _parts(operation, event)
        if event.operation == 0 and previous_end is not None:  # between executions
            parts.insert(0, ("waiting", previous_end, event.start_ns))
        values = [(operation.channel, 0)] if isinstance(operation, (Read, Write)) else []
        for kind, start, end in parts:
            name = label if kind == "computing" else f"{label}: {kind}"
            yield _Span(
                party, party + 1, name, kind, clock(start), clock(end), event.execution, values
            )
        previous_end = event.end_ns


def _with_unfinished(track: Track) -> Iterator[Event]:
    yield from track.events
    if (last := track.last) is not None and last.current is not None and not last.is_queued:
        times = last.since_ns, last.now_ns, last.waited_ns, last.now_ns
        yield Event(last.execution, last.current, *times, last.item)


def _parts(operation: Operation, event: Event) -> list[tuple[str, int, int]]:
    start, end = event.start_ns, event.end_ns
    if isinstance(operation, Compute):
        kind = "computing"
    elif isinstance(operation, (Read, Await, Write, Take, Put)):
        kind = "writing" if isinstance(operation, (Write, Put)) else "reading"
    else:
        return []
    if not event.waited_ns or (kind == "computing" and not isinstance(operation, CollectiveOp)):
        return [(kind, start, end)]
    if kind == "writing":  # it copies, and then waits for room
        return [(kind, start, end - event.waited_ns), ("waiting", end - event.waited_ns, end)]
    woken = event.woken_ns if kind == "reading" else start + event.waited_ns
    return [("waiting", start, woken), (kind, woken, end)]


def _step_labels(operations: Sequence[Operation]) -> list[str]:
    """For each operation, the step that it serves."""
    first_user: dict[int, str] = {}
    for operation in operations:
        if isinstance(operation, Compute):
            for slot in operation.uses:
                first_user.setdefault(slot, operation.label)
    return [
        first_user.get(one.slot, "")
        if isinstance(one, (Read, Await))
        else getattr(one, "label", "")
        for one in operations
    ]
