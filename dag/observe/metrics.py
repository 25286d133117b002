"""Turns each new snapshot of a graph into increases of its counters, and values of its gauges.

Every process is compared with the most that it has shown itself. So no counter falls or counts
twice when an actor is silent for a reading, or a replica leaves or dies.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from ..compiler.flow import DRIVER
from ..compiler.plan import Compute, Plan
from . import series
from .batches import batches_of
from .blocks import STEP_KINDS, Blocks
from .changes import Window, change_of
from .latencies import Timings
from .places import is_pool, name_of, party_of, transport_of
from .replicas import pools_of
from .series import Series
from .snapshot import Snapshot, channels_of, edges_of, ends_of
from .streams import streams_of
from .usage import Usage, busy_ns, usages_of


class Update(NamedTuple):
    #: A counter is here with 0 only when it is new.
    increases: dict[Series, float]
    #: It lacks those that could not be read.
    gauges: dict[Series, float]


class _Seen:
    """The most that one process has shown."""

    def __init__(self) -> None:
        #: By series, and by the operation or channel that is counted in it.
        self.totals: dict[tuple[object, int], float] = {}
        #: By position, as of the last reading.
        self.busy_ns: dict[int, float] = {}
        self.read_ns = 0
        self.has_async_steps = False
        #: By replica, how many calls it has given to it.
        self.given: Mapping[int, int] = {}

    def increase(self, key: object, part: int, total: float) -> float:
        before = self.totals.get((key, part), 0)
        self.totals[key, part] = max(total, before)
        return max(total - before, 0)


class Tally:
    """Of one launch of a graph, whose counters all start at 0."""

    def __init__(self, plan: Plan, began_ns: int) -> None:
        self._plan, self._began_ns = plan, began_ns
        self._channels = {channel.route.id: channel for channel in channels_of(plan)}
        self._seen: dict[int, _Seen] = defaultdict(_Seen)
        self._known: set[Series] = set()
        #: By replica, the calls that it has had from choosers that snapshots no longer have.
        self._given_by_gone: Counter[int] = Counter()

    def update(self, snapshot: Snapshot) -> Update:
        for process in self._seen.keys() - snapshot.places.keys():
            self._given_by_gone.update(self._seen.pop(process).given)
        snapshot = self._with_gone_choosers(snapshot)
        blocks = None if self._plan.dataflow is None else Blocks(self._plan, snapshot.places)
        whole = change_of(self._without_doubtful(snapshot), None)
        usages = usages_of(whole, blocks, Window(0, 1 << 63))  # too long to cap any share
        increases: dict[Series, float] = defaultdict(int)
        for process in snapshot.places:
            seen = self._seen[process]
            if process == DRIVER:
                totals = _driver_totals(snapshot)
            else:
                totals = self._actor_totals(snapshot, blocks, process, usages.get(process))
            for one, part, total in totals:
                increases[one] += seen.increase(one, part, total)
            for one, channel, total in self._bytes(snapshot, process):
                # Not by series, as an edge's transport changes with the hosts of its replicas.
                increases[one] += seen.increase(series.BYTES, channel, total)
        news = {one: more for one, more in increases.items() if more or one not in self._known}
        self._known.update(news)
        return Update(news, _levels(snapshot, blocks) | self._shares(whole, blocks, usages))

    def _with_gone_choosers(self, snapshot: Snapshot) -> Snapshot:
        """A replica's queue is all that it was ever given, less what it has finished."""
        for process, state in snapshot.actor_states.items():
            if state.mailbox is not None:
                self._seen[process].given = state.mailbox.choices.given
        for replica in self._given_by_gone.keys() - snapshot.places.keys():
            del self._given_by_gone[replica]
        if (driver := snapshot.driver) is None:
            return snapshot
        choices = driver.choices._replace(given=self._given_by_gone + Counter(driver.choices.given))
        return replace(snapshot, driver=replace(driver, choices=choices))

    def _without_doubtful(self, snapshot: Snapshot) -> Snapshot:
        """Only an actor's own answer has the times of its async steps."""
        states = dict(snapshot.actor_states)
        for process, state in snapshot.actor_states.items():
            if state.mailbox is not None:
                self._seen[process].has_async_steps = bool(state.mailbox.event_loops)
            elif self._seen[process].has_async_steps:
                states[process] = replace(state, reading=None)
        return replace(snapshot, actor_states=states)

    def _steps(self, blocks: Blocks | None, party: int) -> Iterator[tuple[int, tuple[str, str]]]:
        """The position and the labels of each."""
        actor = self._plan.party_name(party)
        if blocks is None:
            for position, operation in enumerate(self._plan.actors[party - 1].operations):
                if isinstance(operation, Compute):
                    yield position, (operation.label, actor)
            return
        for address in blocks.of(party):
            if blocks[address].kind in STEP_KINDS:
                yield blocks.compute(address)[0], (blocks[address].label, actor)

    def _actor_totals(
        self, snapshot: Snapshot, blocks: Blocks | None, process: int, usage: Usage | None
    ) -> Iterator[tuple[Series, int, float]]:
        if usage is None:
            return
        party, report = party_of(snapshot.places, process), snapshot.actor_states[process].mailbox
        actor = self._plan.actors[party - 1]
        for position, labels in self._steps(blocks, party):
            op_stats = usage.op_stats[position]
            yield (series.CALLS, labels), position, op_stats.times
            seconds = busy_ns(actor.operations[position], op_stats) / 1e9
            yield (series.STEP_SECONDS, labels), position, seconds
        if report is not None and actor.mailbox is not None:
            for number, batches in report.batches.items():
                labels = actor.mailbox.blocks[number].label, self._plan.party_name(party)
                calls = sum(size * count for size, count in batches.sizes.items())
                for one, total in series.BATCH_SIZE.totals(batches.sizes.items(), calls, *labels):
                    yield one, number, total

    def _bytes(self, snapshot: Snapshot, process: int) -> Iterator[tuple[Series, int, float]]:
        """They are counted by the reader, unless only the writer is a replica. Then it alone knows
        which of them have crossed hosts."""
        plan, party = self._plan, party_of(snapshot.places, process)
        for number, end in ends_of(snapshot, process):
            if (channel := self._channels.get(number)) is None:
                continue
            writer = channel.route.writer
            for reader in channel.route.readers:
                counts_at_writer = is_pool(plan, writer) and not is_pool(plan, reader)
                if party == (writer if counts_at_writer else reader):
                    transport = transport_of(plan, snapshot.places, channel, reader, process)
                    yield (series.BYTES, (transport,)), number, end.bytes

    def _shares(
        self, whole: Snapshot, blocks: Blocks | None, usages: dict[int, Usage]
    ) -> dict[Series, float]:
        """Steps of one actor that have one label are added up, and replicas give their mean."""
        shares: dict[Series, list[float]] = defaultdict(list)
        now, present = whole.timings.now_ns, set()
        for process, place in whole.places.items():
            if process == DRIVER or place.has_left:
                continue
            party, seen = party_of(whole.places, process), self._seen[process]
            present.add(party)
            if (usage := usages.get(process)) is None:
                continue
            began = place.replica.joined_ns if place.replica else self._began_ns
            elapsed, seen.read_ns = max(now - (seen.read_ns or began), 1), now
            own: dict[Series, float] = defaultdict(int)
            for position, labels in self._steps(blocks, party):
                ns, before = usage.shares[position] * usage.span_ns, seen.busy_ns.get(position, 0)
                seen.busy_ns[position] = ns
                own[series.BUSY, labels] += max(ns - before, 0) / elapsed
            for one, share in own.items():
                shares[one].append(min(share, 1.0))
        for party in set(range(1, len(self._plan.actors) + 1)) - present:  # it has no replicas
            shares |= {(series.BUSY, labels): [0] for _, labels in self._steps(blocks, party)}
        return {one: fmean(each) for one, each in shares.items()}


def _driver_totals(snapshot: Snapshot) -> Iterator[tuple[Series, int, float]]:
    timings, errors = snapshot.timings, snapshot.timings.failed
    if snapshot.why_closed is not None:  # the rest will never end
        errors = snapshot.submitted - sum(timings.counts.values()) - timings.cancelled
    yield (series.EXECUTIONS, ()), 0, snapshot.submitted
    yield (series.ERRORS, ()), 0, errors
    yield (series.CANCELS, ()), 0, timings.cancelled
    for one, total in _waits(series.LATENCY, timings):
        yield one, 0, total
    firsts = snapshot.driver.first_items.items() if snapshot.driver else ()
    for (port, first), stream in zip(firsts, streams_of(snapshot), strict=True):
        yield (series.ITEMS, (stream.label,)), port, stream.items
        for one, total in _waits(series.FIRST_ITEM, first, stream.label):
            yield one, port, total


def _waits(
    histogram: series.Histogram, timings: Timings, *labels: str
) -> Iterator[tuple[Series, float]]:
    counts = ((ns / 1e9, count) for ns, count in timings.counts.items())
    return histogram.totals(counts, timings.sum_ns / 1e9, *labels)


def _levels(snapshot: Snapshot, blocks: Blocks | None) -> dict[Series, float]:
    plan, places = snapshot.plan, snapshot.places
    levels: dict[Series, float] = defaultdict(int)
    levels[series.GRAPHS, ()], levels[series.RUNNING, ()] = 1, snapshot.timings.running
    for edge in edges_of(snapshot):
        # The ends of an edge of replicas no longer add up once one has died.
        if not edge.channel.has_lanes and edge.queued is not None:
            labels = edge.channel.label, plan.party_name(edge.reader)
            levels[series.EDGE_QUEUE, labels] += edge.queued
    if blocks is None:
        return levels
    for pool in pools_of(snapshot, None, {}):
        labels, replicas = (pool.label, pool.actor), pool.replicas
        levels[series.REPLICAS, labels] = sum(not one.has_left for one in replicas)
        levels[series.REPLICA_QUEUE, labels] = pool.held_back + sum(one.queued for one in replicas)
    for party in (pool.party for pool in blocks.dataflow.pools):  # which may have no replicas
        for block in blocks.mailboxes[party].blocks:
            if block.batch is not None:
                levels[series.BATCH_QUEUE, (block.label, plan.party_name(party))] = 0
    actors = {
        name_of(plan, places, process): plan.party_name(party_of(places, process))
        for process, place in places.items()
        if not place.has_left
    }
    for batches in batches_of(snapshot, snapshot, blocks):
        if (actor := actors.get(batches.actor)) is not None:
            levels[series.BATCH_QUEUE, (batches.label, actor)] += batches.waiting
    return levels
