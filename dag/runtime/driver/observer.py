"""Inspects a running graph: it asks each actor, and looks from outside at those that are silent."""

import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any

from ....channels._native._core import Latencies, Mailbox, RingReader
from ....channels.closing import CloseReason
from ....channels.interrupts import is_interrupt
from ....channels.platform import Placement
from ...compiler.flow import DRIVER
from ...compiler.mailbox import PortMode
from ...compiler.plan import Plan
from ...observe.figures import GraphStats
from ...observe.latencies import Timings
from ...observe.mailboxes import Assigned, Choices, DriverReport, MailboxReport, Traffic
from ...observe.places import Place, Replica, host_of, is_pool, party_of
from ...observe.readings import CounterFile, OpStats, Reading, peek
from ...observe.snapshot import ActorState, Snapshot
from ...observe.stats import stats_of
from ...observe.status import GraphStatus, blame, status_of
from ...observe.trace import Clock, Probe
from .. import protocol
from .inquiries import Answer, Inquiries

#: How long an actor gets to answer.
ANSWER_SECONDS = 0.5
#: How long a call on another host may take. Ray may have to start a worker first.
BESIDE_SECONDS = 10.0
#: If an actor is silent, a time-out is raised this much late, or up to a quarter late.
_HASTY_SECONDS = 0.05
_SPY_SECONDS = 3.0
#: With no execution named, the actors of an unordered graph describe this many.
_DESCRIBED = 64
#: The figures of so many replicas that have left are kept.
_REMEMBERED = 256

#: Runs a function on each of these actors' hosts, with its arguments. None where that fails.
CallBeside = Callable[[Callable[..., Any], Sequence[tuple[Placement, tuple[Any, ...]]]], list[Any]]

_logger = logging.getLogger("tensorwire")


class Observer:
    """For any thread. Nothing here waits for an actor without a deadline."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        placements: Sequence[Placement],
        result_table: Any,
        results: Mapping[int, RingReader],
        call_beside: CallBeside,
    ) -> None:
        """`placements` is by party. `result_table` is a ResultTable or an ExecutionTable."""
        self.name, self.plan = name, plan
        self._placements = {n: at for n, at in enumerate(placements) if not is_pool(plan, n)}
        #: By process, with the replicas that have left. It is replaced, and never changed.
        self.places = {party: Place(at.address, at.pid) for party, at in self._placements.items()}
        self._hosts = {at.machine: plan.hosts[party] for party, at in self._placements.items()}
        self._joined: Counter[int] = Counter()
        self._departed: deque[int] = deque()
        self._forgotten: frozenset[int] = frozenset()
        #: While a profile is being recorded: its limit on events.
        self.event_limit = 0
        self._result_table = result_table
        self._mailbox: Mailbox | None = None if plan.dataflow is None else result_table.mailbox
        self.stream_buffer_items = 0 if self._mailbox is None else self._mailbox.max_items
        self._results = results
        ports = plan.driver.mailbox.ports if plan.driver.mailbox else ()
        #: By the port of each stream.
        self._first_items = {
            number: Latencies() for number, port in enumerate(ports) if port.mode is PortMode.ITEMS
        }
        self._latencies: Latencies = Latencies() if self._mailbox else result_table.latencies
        if self._mailbox is not None:
            firsts = map(self._first_items.get, range(len(ports)))
            self._mailbox.latencies = (self._latencies, *firsts)
        self._call_beside: CallBeside | None = call_beside
        self._baseline: Snapshot | None = None
        # The supervisor and the launcher fill these in.
        self.inquiries = Inquiries({})
        self.counter_files: dict[int, CounterFile] = {}
        #: What each actor sent as it stopped: the time, its counters, and what it had recorded.
        self.final_counters: dict[int, Answer] = {}
        self.close_reason: CloseReason | None = None
        self.dead: frozenset[int] = frozenset()
        self.is_forked = False
        #: The replicas that are in the graph, by id, each with its pool's party.
        self.members: dict[int, tuple[int, Placement]] = {}

    def add_member(self, member: int, party: int, placement: Placement) -> None:
        self.members[member] = party, placement
        self._joined[party] += 1
        host = self._hosts.setdefault(placement.machine, max(self._hosts.values()) + 1)
        replica = Replica(party, self._joined[party], host, time.monotonic_ns())
        self.places = self.places | {member: Place(placement.address, placement.pid, replica)}

    def remove_member(self, member: int) -> None:
        """Before it is told to stop."""
        del self.members[member]
        self.counter_files.pop(member, None)
        places = self.places.copy()
        host, pid, replica = places[member]
        assert replica is not None
        places[member] = Place(host, pid, replica._replace(left_ns=time.monotonic_ns()))
        self._departed.append(member)
        if len(self._departed) > _REMEMBERED:
            self.final_counters.pop(oldest := self._departed.popleft(), None)
            self._forgotten |= {party_of(places, oldest)}
            del places[oldest]
        self.places = places

    def on_joined(self, process: int, counters: CounterFile) -> None:
        """Before it gets any work."""
        self.counter_files[process] = counters
        if limit := self.event_limit:
            self.inquiries.ask([protocol.RECORD, limit], ANSWER_SECONDS, [process])

    def on_final_counters(self, process: int, answer: Answer) -> None:
        if (place := self.places.get(process)) is not None:
            left_ns = place.replica.left_ns if place.replica else 0
            self.final_counters[process] = answer._replace(sent_ns=left_ns or answer.sent_ns)

    def close(self) -> None:
        """A ref may outlive its graph, and must not hold the actors that the cluster made."""
        self._call_beside = None

    def status(self, execution: int | None = None) -> GraphStatus:
        snapshot = self._snapshot(ANSWER_SECONDS, _SPY_SECONDS, True, self._about(execution))
        return status_of(snapshot, execution)

    def look_at(self, executions: Sequence[int]) -> Snapshot:
        """Of an unordered graph. It is cheap: it takes no stacks, and makes no Ray call."""
        return self._snapshot(ANSWER_SECONDS, None, False, executions)

    def look_soon(self, without: Set[int], then: Callable[[Callable[[], Snapshot]], None]) -> None:
        """As `look_at`, for the reactor's thread, which cannot wait for the answers. `then` is
        given a function that makes the snapshot, which lacks the replicas in `without`."""
        assemble = partial(self._assemble, self._result_table.submitted, without=without)
        question = [protocol.STATUS, False, ()]
        self.inquiries.ask_then(question, ANSWER_SECONDS, lambda got: then(partial(assemble, got)))

    def last_look(self, without: Set[int]) -> Snapshot:
        """Of a graph that has stopped. It asks nobody."""
        return self._assemble(self._result_table.submitted, {}, without=without)

    def _about(self, execution: int | None) -> list[int]:
        if self._mailbox is None or execution is not None:
            return [] if execution is None else [execution]
        live = sorted(self._mailbox.live(), key=lambda activation: bool(activation.full_edges))
        return [activation.number for activation in live[:_DESCRIBED]]

    def stats(self, reset: bool) -> GraphStats:
        snapshot = self._snapshot(ANSWER_SECONDS, None, asks_other_hosts=True)
        stats = stats_of(snapshot, self._baseline)
        if reset:
            self._baseline = snapshot
        return stats

    def blame(self, execution: int | None, waited: float | None) -> str:
        """For a time-out's message. A caller who only polls does not pay for it."""
        if not waited or self.is_forked:
            return ""
        try:
            seconds = min(max(waited / 4, _HASTY_SECONDS), ANSWER_SECONDS)
            spare = max(waited / 4 - seconds, 0)
            spy_seconds, about = min(spare, _SPY_SECONDS), self._about(execution)
            snapshot = self._snapshot(seconds, spy_seconds, spare >= BESIDE_SECONDS, about)
            is_unnamed = execution is None and self._mailbox is not None
            return blame(status_of(snapshot, execution), names_execution=is_unnamed)
        except Exception as error:  # the time-out itself must still be raised
            if is_interrupt(error):
                raise
            _logger.exception("could not find what holds up the compiled graph %r", self.name)
            return ""

    def last_progress(self, executions: int, waited: float) -> float:
        """When an actor last began or ended a step of the first so many executions."""
        snapshot = self._snapshot(ANSWER_SECONDS, None, waited >= BESIDE_SECONDS)
        if self.plan.dataflow is not None:  # items and turns could go on for ever
            states = snapshot.actor_states.values()
            moments = [(one.reading.progress_ns, one.offset_ns) for one in states if one.reading]
            return max(((ns + offset) / 1e9 for ns, offset in moments if ns), default=-math.inf)
        times = [
            (reading.since_ns + state.offset_ns) / 1e9
            for state in snapshot.actor_states.values()
            if (reading := state.reading) is not None and reading.since_ns
            if reading.finished + (reading.current is not None) <= executions
        ]
        return max(times, default=-math.inf)

    def _snapshot(
        self,
        seconds: float,
        spy_seconds: float | None,
        asks_other_hosts: bool,
        about: Sequence[int] = (),
    ) -> Snapshot:
        """With no `spy_seconds` it takes no stacks at all. `about` has the executions of an
        unordered graph whose steps are wanted."""
        if self.is_forked and self.close_reason is not None:
            raise self.close_reason.error()
        submitted = self._result_table.submitted
        answers = self.inquiries.ask([protocol.STATUS, spy_seconds is not None, about], seconds)
        return self._assemble(submitted, answers, spy_seconds or 0, asks_other_hosts)

    def _assemble(
        self,
        submitted: int,
        answers: Mapping[int, Answer],
        spy_seconds: float = 0,
        asks_other_hosts: bool = False,
        without: Set[int] = frozenset(),
    ) -> Snapshot:
        """`submitted` is from before the actors were asked."""
        actor_states = {}
        for party, answer in answers.items():
            now, counters, stack, elsewhere, fields = answer.body
            other = None if elsewhere is None else (elsewhere[0], elsewhere[1])
            reading, offset = Reading.parse(now, counters), _offset(answer.probe)
            mailbox = fields and MailboxReport.parse(fields)
            actor_states[party] = ActorState(reading, True, False, stack, other, offset, mailbox)
        for party, answer in self.final_counters.copy().items():
            if party in without:
                continue
            reading, offset = Reading.parse(*answer.body[:2]), _offset(answer.probe)
            mailbox = answer.body[3] and MailboxReport.parse(answer.body[3])
            actor_states[party] = ActorState(reading, offset_ns=offset, mailbox=mailbox)
        places = {process: at for process, at in self.places.items() if process not in without}
        parties = [process for process in places if process != DRIVER]
        silent = {party: places[party] for party in parties if party not in actor_states}
        actor_states |= self._peek(
            silent, asks_other_hosts and self.close_reason is None, spy_seconds
        )
        if self.close_reason is None:
            self._result_table.drain()
        results = {
            channel: OpStats(
                ring.received, 0, 0, ring.received_bytes, ring.queued_sum, ring.queued_peak
            )
            for channel, ring in self._results.items()
        }
        completed, reason = self._result_table.completed, self.close_reason
        why_closed = None if reason is None else str(reason.error()).strip().partition("\n")[0]
        return Snapshot(
            plan=self.plan,
            places=places,
            actor_states={party: actor_states.get(party, ActorState()) for party in parties},
            submitted=max(submitted, completed),
            completed=completed,
            results=results,
            why_closed=why_closed,
            dead=self.dead,
            forgotten=self._forgotten,
            timings=Timings(*self._latencies.read()),
            driver=None if self._mailbox is None else self._describe(self._mailbox),
        )

    def _describe(self, mailbox: Mailbox) -> DriverReport:
        streams, live = self._first_items, mailbox.live()
        paused = {
            one.number: [port for port in streams if one.peek(port) and not one.is_complete(port)]
            for one in live
            if one.full_edges and not one.is_cancelled
        }
        return DriverReport(
            list(map(Traffic._make, mailbox.traffic())),
            {port: Timings(*latencies.read()) for port, latencies in streams.items()},
            [activation.number for activation in live],
            paused,
            self.stream_buffer_items,
            Choices.parse(*mailbox.loads()),
            {
                one.number: list(map(Assigned._make, calls))
                for one in live
                if (calls := one.calls())
            },
            {one.number for one in live if one.held_inputs is not None},
        )

    def _peek(
        self, silent: Mapping[int, Place], asks_other_hosts: bool, spy_seconds: float
    ) -> dict[int, ActorState]:
        by_host: dict[int, list[int]] = defaultdict(list)
        files = self.counter_files.copy()
        placements = self._placements | {n: at for n, (_, at) in self.members.copy().items()}
        for party in silent.keys() & files.keys() & placements.keys():
            by_host[host_of(self.plan, silent, party)].append(party)
        local, call_beside = by_host.pop(self.plan.hosts[DRIVER], []), self._call_beside
        groups, found = [local], [peek([files[party] for party in local], spy_seconds)]
        if asks_other_hosts and by_host and call_beside is not None:
            groups += by_host.values()
            calls = [
                (placements[own[0]], ([files[p] for p in own], spy_seconds)) for own in groups[1:]
            ]
            found += call_beside(peek, calls)
        actor_states, now = {}, time.monotonic_ns()
        for own, peeked in zip(groups, found, strict=True):
            for party, seen in zip(own, peeked or (), strict=False):
                if seen is not None:
                    reading, offset = Reading.parse(*seen[:2]), 0 if own is local else now - seen[0]
                    actor_states[party] = ActorState(reading, False, seen[2], seen[3], None, offset)
        return actor_states


def _offset(probe: Probe) -> int:
    return Clock.fit([probe]).offset
