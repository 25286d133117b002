"""The difference between two snapshots of a graph."""

from collections.abc import Sequence
from dataclasses import replace
from operator import sub
from typing import NamedTuple

from .mailboxes import Batches, EventLoop, MailboxReport, Traffic
from .readings import OpStats, Others, Reading
from .snapshot import ActorState, Snapshot


class Window(NamedTuple):
    """The time that figures are of, on the driver's clock."""

    start_ns: int
    end_ns: int

    @property
    def ns(self) -> int:
        return self.end_ns - self.start_ns


def window_of(snapshot: Snapshot, baseline: Snapshot | None) -> Window:
    """From the first work of any actor to the last, or to now if there is work left."""
    starts, ends = [], []
    for process, state in snapshot.actor_states.items():
        if (reading := state.reading) is not None and reading.first_ns:
            before = _earlier(baseline, process).reading
            start = max(reading.first_ns, before.now_ns if before else 0)
            end = reading.now_ns if _has_work(snapshot, state) else reading.since_ns
            if end > start:
                starts.append(start + state.offset_ns)
                ends.append(end + state.offset_ns)
    return Window(min(starts, default=0), max(ends, default=0))


def _earlier(baseline: Snapshot | None, process: int) -> ActorState:
    return baseline.actor_states.get(process, ActorState()) if baseline else ActorState()


def _has_work(snapshot: Snapshot, state: ActorState) -> bool:
    tasks = state.mailbox.tasks if state.mailbox else ()
    is_running = state.reading is not None and state.reading.current is not None
    return bool(snapshot.timings.running) or is_running or any(task.placed_ns for task in tasks)


def change_of(snapshot: Snapshot, baseline: Snapshot | None) -> Snapshot:
    """Its counts and times are of what has happened since the baseline."""
    actor_states = {
        process: _change(state, _earlier(baseline, process), _has_work(snapshot, state))
        for process, state in snapshot.actor_states.items()
    }
    if (driver := snapshot.driver) is not None:
        earlier = baseline.driver.traffic if baseline and baseline.driver else None
        driver = replace(driver, traffic=_arrivals(driver.traffic, earlier))
    results = {
        c: _minus(t, baseline.results[c] if baseline else None) for c, t in snapshot.results.items()
    }
    return replace(snapshot, actor_states=actor_states, results=results, driver=driver)


def _change(state: ActorState, before: ActorState, has_work: bool) -> ActorState:
    mailbox = state.mailbox and _mailbox_change(state.mailbox, before.mailbox)
    reading = state.reading and _between(before.reading, state.reading, has_work)
    return replace(state, reading=reading, mailbox=mailbox)


def _mailbox_change(now: MailboxReport, earlier: MailboxReport | None) -> MailboxReport:
    if earlier is None:
        return replace(now, traffic=_arrivals(now.traffic, None))
    return replace(
        now,
        traffic=_arrivals(now.traffic, earlier.traffic),
        busy_ns=_less(now.busy_ns, earlier.busy_ns),
        event_loops=list(map(_loop_change, now.event_loops, earlier.event_loops)),
        batches={n: _batches_change(one, earlier.batches[n]) for n, one in now.batches.items()},
    )


def _less(now: dict[int, int], then: dict[int, int]) -> dict[int, int]:
    return {key: max(value - then.get(key, 0), 0) for key, value in now.items()}


def _batches_change(now: Batches, then: Batches) -> Batches:
    return now._replace(sizes=_less(now.sizes, then.sizes), full=now.full - then.full)


def _loop_change(now: EventLoop, then: EventLoop) -> EventLoop:
    delays = (max(ns, 0) for ns in map(sub, now[2:], then[2:]))
    return EventLoop(now.max_concurrency, _less(now.own_ns, then.own_ns), *delays)


def _arrivals(edges: Sequence[Traffic], before: Sequence[Traffic] | None) -> list[Traffic]:
    """Bytes and queues are counted as items arrive, so items are too, whether read or not."""
    earlier = before or [Traffic(0, 0, 0, 0, 0, 0)] * len(edges)
    return [
        Traffic._make([*map(sub, now[:3], then[:3]), now.queued_peak, 0, 0])
        for now, then in zip(edges, earlier, strict=True)
    ]


def _between(before: Reading | None, reading: Reading, has_work: bool) -> Reading:
    op_stats = _including_now(reading)
    others = reading.latest_others if has_work else reading.others
    if before is not None:
        op_stats = list(map(_minus, op_stats, _including_now(before)))
        others = Others._make(max(ns, 0) for ns in map(sub, others, before.latest_others))
    return replace(reading, op_stats=tuple(op_stats), others=others)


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
