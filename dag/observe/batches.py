"""The batches that a batched step has run, and the calls that wait for one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .. import text
from ..compiler.mailbox import PortMode
from .blocks import Address, Blocks
from .places import name_of
from .replicas import calls_given
from .snapshot import Snapshot, edges_of


@dataclass(frozen=True)
class BatchStats:
    label: str
    actor: str
    max_size: int
    #: How many batches have begun, and how many of them had no room for another call.
    count: int
    full: int
    #: How many have had each number of calls, the smallest first.
    sizes: Mapping[int, int]
    seconds: float
    #: The calls that wait for a batch now.
    waiting: int

    @property
    def mean_size(self) -> float:
        return sum(size * count for size, count in self.sizes.items()) / (self.count or 1)


def batches_of(now: Snapshot, snapshot: Snapshot, blocks: Blocks) -> Iterator[BatchStats]:
    """The second snapshot may be a change."""
    queued = {(edge.channel.route.id, edge.reader): edge.queued or 0 for edge in edges_of(now)}
    given = calls_given(now)
    for party, state in snapshot.actor_states.items():
        if state.mailbox is None or state.reading is None:
            continue
        for number, batches in state.mailbox.batches.items():
            block = blocks[address := Address(party, number)]
            assert block.batch is not None
            sizes = {size: count for size, count in sorted(batches.sizes.items()) if count}
            ns = state.reading.op_stats[blocks.compute(address)[0]].ns
            place, unseen = snapshot.places[party], _on_their_way(blocks, address, queued)
            if place.has_left and not sizes:
                continue
            if place.replica and block.operations.start == 0:  # its calls begin with this step
                unseen = given[party] - state.mailbox.begun
            yield BatchStats(
                label=block.label,
                actor=name_of(snapshot.plan, snapshot.places, party),
                max_size=block.batch.max_size,
                count=sum(sizes.values()),
                full=batches.full,
                sizes=sizes,
                seconds=state.mailbox.busy_ns.get(number, ns) / 1e9,
                waiting=batches.waiting + unseen,
            )


def _on_their_way(blocks: Blocks, address: Address, queued: Mapping[tuple[int, int], int]) -> int:
    """An actor takes in no calls while it runs a batch, so the step's edges have them."""
    party, ports = address.party, blocks.mailboxes[address.party].ports
    counts = []
    for port in blocks.taken_ports(address):
        channels = [feed.edge.channel for feed in blocks.feeds[party, port]]
        if ports[port].mode is not PortMode.HELD and None not in channels:
            counts.append(sum(queued.get((channel or 0, party), 0) for channel in channels))
    return min(counts, default=0)


def batch_table(steps: Sequence[BatchStats]) -> list[str]:
    """It begins with a blank line, unless there are none."""
    heading = "batches of", "actor", "count", "mean", "calls", "full", "waiting", "sizes"
    rows: list[Sequence[str]] = [heading]
    for one in steps:
        means = ["-"] * 3
        if one.count:
            took = text.duration(one.seconds / one.count)
            means = [took, f"{one.mean_size:,.1f}", f"{one.full / one.count:.0%}"]
        sizes = _distribution(one.sizes)
        rows.append((one.label, one.actor, f"{one.count:,}", *means, f"{one.waiting:,}", sizes))
    return ["", *text.table(rows, numeric=range(2, 7))] if steps else []


def _distribution(sizes: Mapping[int, int]) -> str:
    """Many sizes are put in ranges that end at powers of two."""
    if len(sizes) <= 6:
        return ", ".join(f"{size}: {count:,}" for size, count in sizes.items())
    ranges: Counter[int] = Counter()
    for size, count in sizes.items():
        ranges[1 << (size - 1).bit_length()] += count
    return ", ".join(
        f"{f'{top // 2 + 1}-' * (top > 2)}{top}: {count:,}" for top, count in ranges.items()
    )
