"""Writes recorded events in Chrome's trace format, which Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ..compiler.flow import DRIVER
from ..compiler.plan import Await, CollectiveOp, Compute, Operation, Plan, Read, Write
from .readings import Event, Reading
from .snapshot import Place

#: Viewers round times, and drop a span that then overlaps the next. So each ends this early.
_GAP_NS = 2
_SHORTEST_NS = 10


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
    hosts: Sequence[int], *rounds: Mapping[int, Sequence[Probe]]
) -> Iterator[tuple[int, Clock]]:
    """By party. Actors on one host get one clock, or its error would dwarf a hop between them."""
    by_host: dict[int, list[int]] = defaultdict(list)
    for party in {party for probes in rounds for party in probes}:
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


class Track(NamedTuple):
    events: Iterable[Event]
    #: From when the recording ended, for the operation that was in progress.
    last: Reading | None
    clock: Clock


@dataclass(frozen=True)
class Recording:
    plan: Plan
    places: Mapping[int, Place]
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
    #: Those that it writes or reads.
    channels: Sequence[int] = ()


def write_trace(recording: Recording, file: IO[str]) -> None:
    file.write('{"displayTimeUnit": "ns", "traceEvents": [')
    for number, event in enumerate(_trace_events(recording)):
        file.write(f"{',' * bool(number)}\n{json.dumps(event, separators=(',', ':'))}")
    file.write("\n]}\n")


def _trace_events(recording: Recording) -> Iterator[dict[str, Any]]:
    plan, origin = recording.plan, recording.start_ns
    yield from _names(recording)
    writings: dict[tuple[int, int], _Span] = {}
    readings: list[tuple[int, _Span]] = []
    for span in _spans(recording):
        span = span._replace(start_ns=max(span.start_ns, origin), end_ns=span.end_ns - _GAP_NS)
        if span.end_ns - span.start_ns < _SHORTEST_NS:
            continue
        details: dict[str, Any] = {"execution": span.execution}
        if span.party != DRIVER and span.channels:
            details["edge"] = plan.channels[span.channels[0]].label
        length = (span.end_ns - span.start_ns) / 1000
        yield {**_at(span, span.start_ns - origin, "X"), "dur": length, "args": details}
        if span.category == "writing":
            writings.update({(channel, span.execution): span for channel in span.channels})
        elif span.category == "reading":
            readings += [(channel, span) for channel in span.channels]
    for number, (channel, reading) in enumerate(readings, start=1):
        writing = writings.get((channel, reading.execution))
        # A viewer takes an arrow that points back, as a clock's error may make it, for damage.
        if writing is not None and writing.start_ns + _GAP_NS < reading.end_ns - _GAP_NS:
            arrow = {"name": plan.channels[channel].label, "cat": "edge", "id": number}
            yield {**_at(writing, writing.start_ns + _GAP_NS - origin, "s"), **arrow}
            yield {**_at(reading, reading.end_ns - _GAP_NS - origin, "f"), **arrow, "bp": "e"}


def _at(span: _Span, ns: int, phase: str) -> dict[str, Any]:
    place = {"pid": span.party + 1, "tid": span.thread}  # viewers keep pid 0 for the kernel
    return {"name": span.name, "cat": span.category, "ph": phase, "ts": ns / 1000, **place}


def _names(recording: Recording) -> Iterator[dict[str, Any]]:
    for party, (host, pid) in recording.places.items():
        name = f"{recording.plan.party_name(party)} (pid {pid} on {host})"
        about = {"ph": "M", "pid": party + 1, "tid": party + 1}
        yield {**about, "name": "process_name", "args": {"name": name}}
        yield {**about, "name": "process_sort_index", "args": {"sort_index": party}}
        for thread, label in (
            recording.threads.items() if party == DRIVER else [(party + 1, "steps")]
        ):
            yield {**about, "tid": thread, "name": "thread_name", "args": {"name": label}}


def _spans(recording: Recording) -> Iterator[_Span]:
    driver = recording.plan.driver
    names = {"writing": "execute", "waiting": "get: waiting", "reading": "get: reading"}
    channels = {"writing": list(driver.inputs.values()), "reading": list(driver.results)}
    ends: dict[int, int] = {}
    for kind, thread, execution, start, end in recording.driver:
        # Other tasks may run while one waits to submit, and a thread's spans cannot overlap.
        start, ends[thread] = max(start, ends.get(thread, 0)), end
        yield _Span(
            DRIVER, thread, names[kind], kind, start, end, execution, channels.get(kind, ())
        )
    for party, track in recording.tracks.items():
        yield from _actors_spans(recording.plan.actors[party - 1].operations, party, track)


def _actors_spans(operations: Sequence[Operation], party: int, track: Track) -> Iterator[_Span]:
    labels, clock, previous_end = _step_labels(operations), track.clock, None
    for event in _with_unfinished(track):
        operation, label = operations[event.operation], labels[event.operation]
        parts = _parts(operation, event)
        if event.operation == 0 and previous_end is not None:  # between executions
            parts.insert(0, ("waiting", previous_end, event.start_ns))
        channels = [operation.channel] if isinstance(operation, (Read, Write)) else []
        for kind, start, end in parts:
            name = label if kind == "computing" else f"{label}: {kind}"
            yield _Span(
                party, party + 1, name, kind, clock(start), clock(end), event.execution, channels
            )
        previous_end = event.end_ns


def _with_unfinished(track: Track) -> Iterator[Event]:
    yield from track.events
    if (last := track.last) is not None and last.current is not None and not last.is_queued:
        yield Event(
            last.finished, last.current, last.since_ns, last.now_ns, last.waited_ns, last.now_ns
        )


def _parts(operation: Operation, event: Event) -> list[tuple[str, int, int]]:
    start, end = event.start_ns, event.end_ns
    if isinstance(operation, Compute):
        kind = "computing"
    elif isinstance(operation, (Read, Await, Write)):
        kind = "writing" if isinstance(operation, Write) else "reading"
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
