"""The outputs that are streams, and how long their first items take."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import text
from .latencies import LatencyStats, Timings, latency_of
from .snapshot import Snapshot


@dataclass(frozen=True)
class StreamStats:
    label: str
    #: How many executions have given a first item, and how many items all have given.
    count: int
    items: int
    #: From when an execution is submitted until its first item has arrived: the mean, and the
    #: peak since the graph began. None until there has been one.
    first_item_seconds: float | None
    peak_first_item_seconds: float | None
    first_item_latency: LatencyStats | None = None


def streams_of(snapshot: Snapshot, baseline: Snapshot | None = None) -> tuple[StreamStats, ...]:
    mailbox, now, then = snapshot.plan.driver.mailbox, snapshot.driver, baseline and baseline.driver
    if mailbox is None or now is None:
        return ()
    streams = []
    for number, first in now.first_items.items():
        items = sum(
            now.traffic[at].items - (then.traffic[at].items if then else 0)
            for at, edge in enumerate(mailbox.edges)
            if number in dict(edge.taps)
        )
        latency = latency_of(first, then.first_items[number] if then else Timings())
        count, mean = (latency.count, latency.mean) if latency else (0, None)
        label, peak = mailbox.ports[number].label, first.peak_ns / 1e9 if first.counts else None
        streams.append(StreamStats(label, count, items, mean, peak, latency))
    return tuple(streams)


def stream_table(streams: Sequence[StreamStats]) -> list[str]:
    """It begins with a blank line, unless there are none."""
    heading = "stream", "count", "items", "first item", "p50", "p90", "p99", "max"
    rows: list[Sequence[str]] = [heading]
    for one in streams:
        first = one.first_item_latency
        times = (first.mean, first.p50, first.p90, first.p99, first.max) if first else ()
        shown = [*map(text.duration, times)] or ["-"] * 5
        rows.append((one.label, f"{one.count:,}", f"{one.items:,}", *shown))
    return ["", *text.table(rows, numeric=range(1, 8))] if streams else []
