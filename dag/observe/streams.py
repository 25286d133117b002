"""The outputs that are streams, and how long their first items take."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import text
from ..compiler.mailbox import PortMode
from .mailboxes import FirstItems
from .snapshot import Snapshot


@dataclass(frozen=True)
class StreamStats:
    label: str
    #: How many executions have given a first item, and how many items all have given.
    count: int
    items: int
    #: From when an execution is submitted until the driver has its first item: the mean, and the
    #: peak since the graph began. None until there has been one.
    first_item_seconds: float | None
    peak_first_item_seconds: float | None


def streams_of(snapshot: Snapshot, baseline: Snapshot | None = None) -> tuple[StreamStats, ...]:
    mailbox, now, then = snapshot.plan.driver.mailbox, snapshot.driver, baseline and baseline.driver
    if mailbox is None or now is None:
        return ()
    streams = []
    for number, port in enumerate(mailbox.ports):
        if port.mode is not PortMode.ITEMS:
            continue
        first, before = now.first_items[number], then.first_items[number] if then else FirstItems()
        items = sum(
            now.traffic[at].items - (then.traffic[at].items if then else 0)
            for at, edge in enumerate(mailbox.edges)
            if number in dict(edge.taps)
        )
        count, peak = first.times - before.times, first.peak_ns / 1e9 if first.times else None
        mean = (first.ns - before.ns) / count / 1e9 if count else None
        streams.append(StreamStats(port.label, count, items, mean, peak))
    return tuple(streams)


def stream_table(streams: Sequence[StreamStats]) -> list[str]:
    """It begins with a blank line, unless there are none."""
    rows: list[Sequence[str]] = [("stream", "count", "items", "first item", "peak")]
    for one in streams:
        times = one.first_item_seconds, one.peak_first_item_seconds
        shown = ("-" if seconds is None else text.duration(seconds) for seconds in times)
        rows.append((one.label, f"{one.count:,}", f"{one.items:,}", *shown))
    return ["", *text.table(rows, numeric=range(1, 5))] if streams else []
