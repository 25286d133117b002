"""What holds up one execution of an unordered graph.

An actor that is running a step receives nothing meanwhile. So its own word that a block waits for
a value is checked against how far that value's writer has got.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import text
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Kind, Lag, Pool, PortMode, Put, Take
from ..compiler.plan import CollectiveOp, Compute, Write
from .blocks import STEP_KINDS, Address, Blocks
from .mailboxes import Call, MailboxReport, Progress, Task
from .places import name_of, processes_of
from .readings import Reading
from .replicas import calls_queued
from .snapshot import Snapshot


class Activity(NamedTuple):
    """Something that an actor does or waits for. `ActorStatus` describes the fields."""

    party: int
    state: str
    words: str
    seconds: float | None = None
    stack: str | None = None
    method: str | None = None
    execution: int | None = None
    item: int | None = None


class Causes(NamedTuple):
    activities: list[Activity]
    #: Those that are no actor's doing, in words.
    others: list[str]
    #: The executions that hold the places of a loop that it waits to enter.
    holders: Sequence[int] = ()


class Waits:
    """For a snapshot of a graph that has not stopped."""

    def __init__(self, snapshot: Snapshot) -> None:
        assert snapshot.driver is not None
        self._plan, self._places, self._driver = snapshot.plan, snapshot.places, snapshot.driver
        #: By process. A party is one too, unless it is a pool.
        self._states = {
            n: state for n, state in snapshot.actor_states.items() if not self._places[n].has_left
        }
        self.blocks = Blocks(snapshot.plan, snapshot.places)
        self._queued_calls = calls_queued(snapshot)
        self._reports: dict[int, MailboxReport] = {
            party: state.mailbox for party, state in self._states.items() if state.mailbox
        }
        self._on_thread = {
            party: self._threads_activity(party, state.reading)
            for party, state in self._states.items()
        }
        #: By party, the longest at it first.
        self._in_tasks = {
            party: [self._task_activity(party, task) for task in report.tasks if task.placed_ns]
            for party, report in self._reports.items()
        }
        self._running: dict[int | None, list[Activity]] = {}
        for party, own in self._on_thread.items():
            for one in filter(None, (own, *self._in_tasks.get(party, ()))):
                self._running.setdefault(one.execution, []).append(one)
        for party, report in self._reports.items():
            for block, batches in report.batches.items():
                for execution, call in batches.calls.items():
                    if (one := self._in_batch(Address(party, block), execution, call)) is not None:
                        self._running.setdefault(execution, []).append(one)

    # What the actors are doing.

    def activity(self, party: int) -> Activity:
        """Of an actor whose counters could be read."""
        report, reading = self._reports.get(party), self._states[party].reading
        assert reading is not None
        tasks, own = self._in_tasks.get(party, []), self._on_thread[party]
        if tasks and (own is None or (own.seconds or 0) < (tasks[0].seconds or 0)):
            more = f", with {len(tasks) - 1:,} more async steps" if tasks[1:] else ""
            return tasks[0]._replace(words=tasks[0].words + more)
        if own is not None:
            return own
        seconds = (reading.now_ns - reading.since_ns) / 1e9 if reading.since_ns else None
        if report is None:
            return Activity(party, "waiting", "has no sync step running", seconds)
        if not report.live:
            return Activity(party, "idle", "is idle", seconds)
        return Activity(party, "waiting", "has no step that it can run", seconds)

    def _threads_activity(self, party: int, reading: Reading | None) -> Activity | None:
        state = self._states[party]
        if reading is None:
            return None
        seconds = (reading.now_ns - reading.since_ns) / 1e9
        if reading.is_queued or (reading.current is None and state.elsewhere):
            words, seconds = state.elsewhere or ("is running another call", seconds)
            return Activity(party, "busy", words, seconds, state.stack)
        if reading.current is None:
            return None
        address = self.blocks.at(party, reading.current)
        operation = self.blocks.operations_of(party)[reading.current]
        label, kind, method = self.blocks.label(address), "running", None
        if isinstance(operation, CollectiveOp):
            kind, label = "communicating", f"is in {label} with its other members"
        elif isinstance(operation, (Put, Write)):
            kind, label = "writing", f"is writing the result of {label}"
        elif isinstance(operation, Take):
            kind, label = "reading", f"is reading {self.blocks.sender(party, operation.port)}"
        else:
            label, method = f"is running {label}", self._method(address)
        what = self.blocks.work if isinstance(operation, Compute) else self.blocks.position
        words = f"{label} for {what(address, reading.execution, reading.item)}"
        item = reading.item if self.blocks.unit(address) else None
        return Activity(party, kind, words, seconds, state.stack, method, reading.execution, item)

    def _task_activity(self, party: int, task: Task) -> Activity:
        address, reading = Address(party, task.block), self._states[party].reading
        assert reading is not None
        work = self.blocks.work(address, task.execution, task.item)
        words = f"is running {self.blocks[address].label} for {work}"
        return Activity(
            party,
            "running",
            words + ", although it was cancelled" * task.is_cancelled,
            max(reading.now_ns - task.placed_ns, 0) / 1e9,
            task.stack,
            self._method(address),
            task.execution,
            task.item if self.blocks.unit(address) else None,
        )

    def _in_batch(self, address: Address, execution: int, call: Call) -> Activity | None:
        """A batch is known by one of its calls. This is its work for any other."""
        party, reading = address.party, self._states[address.party].reading
        assert reading is not None
        if not call.is_running or execution == call.leader:
            return None
        if call.leader is not None:
            task = self._task_of(address, call.leader)
            if task is None or not task.placed_ns:
                return None
            return self._task_activity(party, task._replace(execution=execution, item=call.item))
        if reading.execution == execution or reading.current != self.blocks.compute(address)[0]:
            return None
        return self._threads_activity(party, replace(reading, execution=execution, item=call.item))

    def _task_of(self, address: Address, execution: int) -> Task | None:
        tasks = self._reports[address.party].tasks
        return next((one for one in tasks if one[:2] == (execution, address.block)), None)

    def _call(self, address: Address, execution: int) -> Call | None:
        """The one that a batched step has gathered."""
        batches = self._reports[address.party].batches.get(address.block)
        return batches.calls.get(execution) if batches else None

    def _method(self, address: Address) -> str | None:
        _, call = self.blocks.compute(self.blocks.opener(address))
        return call.method if type(call) is Compute else None

    def _step(self, address: Address, execution: int, item: int) -> str:
        return f"{self.blocks.label(address)} for {self.blocks.position(address, execution, item)}"

    # One execution.

    def most_stuck(self) -> int | None:
        """The execution whose step has run longest, or else the oldest, of those that have not
        paused if there are any."""
        live, paused = self._driver.live, self._driver.paused
        running = [one for number in live for one in self._running.get(number, ())]
        if running:
            return max(running, key=lambda one: one.seconds or 0).execution
        return min(live, key=paused.__contains__, default=None)

    def causes(self, execution: int) -> Causes:
        running, others = self._running.get(execution, []), self._unread(execution)
        if any(execution < report.held_below for report in self._reports.values()):
            others.append("paused(midway=True), which has stopped it between steps")
            return Causes(running, others)
        found = list(running)
        holders: list[int] = []
        for party, report in self._reports.items():
            for scope, places in report.places.items():
                if execution in places.waiting:
                    holders += places.holders
                    others.append(self._full_loop(self.loop_name(party, scope), places.holders))
        found += [one for holder in holders for one in self._running.get(holder, ())]
        for party in self._reports:
            found += self._queued(party, execution)
            found += self._without_place(party, execution)
            found += self._without_batch(party, execution)
        for pool in self.blocks.dataflow.pools:
            found += self._held_back(pool, execution)
        # A collective, and a reservation for one, mostly wait for some other cause.
        found = [one for one in found if one.state != "communicating"] or found
        if not (found or others):
            found = [*self._reserving(execution), *self._unresponsive(execution)]
        if not (found or others):
            found = list(self._waiting(execution))
        return Causes(list(dict.fromkeys(found)), others, holders)

    def _unread(self, execution: int) -> list[str]:
        ports = self.blocks.mailboxes[DRIVER].ports
        return [
            f"its stream {ports[port].label}, which has paused because nobody reads it; "
            "read it, or cancel the execution"
            for port in self._driver.paused.get(execution, ())
        ]

    def loop_name(self, leader: int, scope: int) -> str:
        """Each replica that leads a loop has places of its own."""
        name = self.blocks.scope_name(scope)
        is_replica = self._places[leader].replica is not None
        return f"{name} on {name_of(self._plan, self._places, leader)}" if is_replica else name

    def _full_loop(self, name: str, holders: Sequence[int]) -> str:
        words = (
            f"{name}, where it waits for a place: max_active is "
            f"{len(holders):,}, and the places are held by {text.executions(holders)}"
        )
        if paused := [holder for holder in holders if holder in self._driver.paused]:
            words += f". Unread streams have paused {text.executions(paused)}"
        return words

    def _progress(self, address: Address, execution: int) -> Progress | None:
        """None if the actor cannot tell, or the execution is over there."""
        report = self._reports.get(address.party)
        if report is None:
            return None
        if (blocks := report.executions.get(execution, (0, None))[1]) is not None:
            return blocks[address.block] if blocks else Progress("waiting", 0, "port", -1)
        items = self._items_given(address.party, execution)
        return Progress("waiting", min(items), "port", -1) if items else None

    def _items_given(self, replica: int, execution: int) -> list[int]:
        """Those of the calls that it has not finished."""
        calls = self._driver.assigned.get(execution, ())
        return [call.item for call in calls if call.replica == replica]

    def _has_pool_passed(self, pool: Pool, block: int, execution: int, item: float) -> bool:
        for call in self._driver.assigned.get(execution, ()):
            if call.pool == pool.party and (call.item == item or not pool.takes_items):
                is_oldest = call.item == min(self._items_given(call.replica, execution))
                return is_oldest and self._has_passed(Address(call.replica, block), execution, item)
        if pool.chooser == DRIVER:
            return execution not in self._driver.held_back
        choice = self.blocks.choice(pool, pool.chooser)
        return self._has_passed(choice, execution, item if pool.takes_items else 0)

    def _held_back(self, pool: Pool, execution: int) -> Iterator[Activity]:
        """The replicas that have no room for a call, or else a chooser that has not noticed."""
        choosers = [
            chooser
            for chooser in processes_of(self._plan, self._places, pool.chooser)
            if chooser != DRIVER
            if (progress := self._progress(self.blocks.choice(pool, chooser), execution))
            if progress.phase == "suspended"
        ]
        if not (choosers or (pool.chooser == DRIVER and execution in self._driver.held_back)):
            return
        members = [
            n for n in processes_of(self._plan, self._places, pool.party) if self._states[n].reading
        ]
        full = [self.activity(n) for n in members if self._queued_calls[n] >= pool.limit > 0]
        # Without a key, the queue moves whenever any replica does.
        latest = min((one.seconds or 0 for one in full), default=0)
        if pool.is_keyed or len(full) == len(members):
            for one in full:
                words = f"has no room for {pool.label} of execution {execution}, as it {one.words}"
                yield one._replace(words=words, seconds=one.seconds if pool.is_keyed else latest)
        for own in filter(None, map(self._on_thread.get, choosers)):
            if len(full) < len(members):
                words = f"has yet to choose a replica for {pool.label} of execution {execution}"
                yield own._replace(words=f"{words}, as it {own.words}")

    def _unfinished(self, party: int, execution: int) -> Iterator[tuple[Address, Progress]]:
        for address in self.blocks.of(party):
            progress = self._progress(address, execution)
            if progress is not None and progress.phase != "finished":
                yield address, progress

    def _has_passed(self, address: Address, execution: int, item: float) -> bool:
        if (pool := self.blocks.dataflow.pool_of(address.party)) is not None:
            return self._has_pool_passed(pool, address.block, execution, item)
        if address.party not in self._reports:
            return False
        progress = self._progress(address, execution)
        return progress is None or progress.phase == "finished" or progress.item > item

    def _is_sent(self, party: int, port: int, execution: int, item: int) -> bool:
        """A cond's value comes from one of its feeds, and the others pass over it."""
        item *= self.blocks.mailboxes[party].ports[port].mode is PortMode.ITEMS
        return all(
            self._has_passed(feed.writer, execution, item - feed.offset)
            for feed in self.blocks.feeds[party, port]
            if feed.writer is not None and item >= feed.offset
        )

    def _is_due(self, address: Address, execution: int, progress: Progress) -> bool:
        """Whether the block could run, if its actor had received all that was sent to it."""
        block, party, item = self.blocks[address], address.party, progress.item
        if block.kind is Kind.ITERATOR:
            return False
        if (call := self._call(address, execution)) is not None:
            return not call.is_running
        if progress.phase != "waiting" or progress.cause != "port":
            return progress.phase == "ready" and progress.cause != "guard"
        ports = self.blocks.mailboxes[party].ports
        if ports[block.ports[0] if progress.number < 0 else progress.number].wanted is not None:
            return False  # only the test's value would tell
        needed = {Lag.SAME_ITEM: item, Lag.PREVIOUS_ITEM: item - 1, Lag.END: math.inf}
        return all(self._is_sent(party, port, execution, item) for port in block.ports) and all(
            self._has_passed(Address(party, leader), execution, needed[lag])
            for leader, lag in block.follows
        )

    def _queued(self, party: int, execution: int) -> Iterator[Activity]:
        """The first of its steps that wait for the actor's thread."""
        ahead = self._on_thread[party]
        running = self._running.get(execution, ())
        if ahead is not None and any(one[:2] == ahead[:2] for one in running):
            return
        for address, progress in self._unfinished(party, execution):
            if self._is_due(address, execution, progress):
                words = f"has yet to run {self._step(address, execution, progress.item)}"
                if ahead is not None:
                    yield ahead._replace(words=f"{words}, as it {ahead.words}")
                elif progress.phase == "ready" and not self._states[party].is_paused:
                    yield Activity(party, "waiting", words, 0.0)
                else:
                    continue
                return

    def _without_place(self, party: int, execution: int) -> Iterator[Activity]:
        for task in self._reports[party].tasks:
            if task.execution != execution or task.placed_ns:
                continue
            step = self._step(Address(party, task.block), execution, task.item)
            running = self._in_tasks[party]
            if task.is_cancelled:
                yield Activity(party, "running", f"is closing {step}", stack=task.stack)
            elif running:  # the queue last moved when the newest of these began
                words = f"has yet to run {step}, as it {self.activity(party).words}"
                yield running[0]._replace(words=words, seconds=running[-1].seconds)
            else:
                words = f"has yet to run {step}, as its event loop or its max_concurrency is taken"
                yield Activity(party, "busy", words, stack=task.stack)

    def _without_batch(self, party: int, execution: int) -> Iterator[Activity]:
        """The calls that wait although the actor's thread is free."""
        for number, batches in self._reports[party].batches.items():
            block, call = (
                self.blocks[address := Address(party, number)],
                batches.calls.get(execution),
            )
            if call is None or self._on_thread[party] is not None or block.batch is None:
                continue
            words = f"has yet to run {self._step(address, execution, call.item)}"
            tasks = [one for one in self._reports[party].tasks if one.block == number]
            if call.is_running:
                if call.leader not in (None, execution):
                    yield from self._without_place(party, call.leader)
            elif running := [self._task_activity(party, one) for one in tasks if one.placed_ns]:
                words = f"{words}, as it {running[0].words}"
                yield running[0]._replace(words=words, seconds=running[-1].seconds)
            elif block.batch.max_wait:
                wait = text.duration(block.batch.max_wait)
                words = f"{words}, as it waits up to {wait} (max_wait) for the batch to fill"
                yield Activity(party, "waiting", words)
            elif block.joint is None:
                yield Activity(party, "waiting", words, 0.0)

    def _joints(self, execution: int) -> Iterator[tuple[int, Address, int]]:
        """Those that the execution is ready for on some actor, with that block and its item."""
        joints = enumerate(self.blocks.dataflow.joints)
        joint_of: dict[int | None, int] = {j.channel: n for n, j in joints if j.channel is not None}
        for party in self._reports:
            for address, progress in self._unfinished(party, execution):
                joint = self.blocks[address].joint
                if joint is not None and progress.phase == "suspended":
                    yield joint, address, progress.item
                elif progress.cause == "port" and self._is_due(address, execution, progress):
                    for feed in self.blocks.feeds.get((party, progress.number), ()):
                        if feed.edge.channel in joint_of:
                            yield joint_of[feed.edge.channel], address, progress.item

    def _reserving(self, execution: int) -> Iterator[Activity]:
        joints = self.blocks.dataflow.joints
        for number, address, item in {one[0]: one for one in self._joints(execution)}.values():
            joint, parties = joints[number], set(joints[number].parties)
            words = (
                f"waits to run {self._step(address, execution, item)} until "
                f"{self._plan.party_names(joint.parties)} are reserved for {joint.label}"
            )
            for party in joint.parties:
                report, name = self._reports.get(party), self._plan.party_name(party)
                if report and report.is_reserved_elsewhere:
                    words += f"; {name} is reserved by another graph"
                elif report and (held := report.reserved) and [*held[:2]] != [number, execution]:
                    other = joints[held[0]]
                    words += f"; {name} is reserved for {other.label} in execution {held[1]}"
                    parties.update(other.parties)
            state, own = "waiting", self._reports[address.party].reserved
            if joint.channel is not None and own and [*own[:2]] == [number, execution]:
                step = self._step(address, execution, item)
                state, words = "communicating", f"is reserved to receive {joint.label}, for {step}"
            yield Activity(address.party, state, words)
            yield from filter(None, map(self._on_thread.get, sorted(parties)))

    def _unresponsive(self, execution: int) -> Iterator[Activity]:
        """The actors that may have yet to hear something of it, or to say that they are done."""
        for party, state in self._states.items():
            own = self._on_thread[party]
            if self._places[party].replica and not self._items_given(party, execution):
                continue
            if state.reading is None:
                yield Activity(party, "unknown", "cannot be seen from here")
            elif party not in self._reports:
                yield self.activity(party)
            elif own is not None and (
                self._places[party].replica or execution in self._reports[party].executions
            ):
                words = f"has yet to attend to execution {execution}, as it {own.words}"
                yield own._replace(words=words)

    def _waiting(self, execution: int) -> Iterator[Activity]:
        """With no better cause, its values are on their way."""
        for address, progress, words in self.steps(execution):
            if progress.phase == "waiting":
                step = self._step(address, execution, progress.item)
                yield Activity(address.party, "waiting", f"has yet to run {step}, which {words}")

    def steps(self, execution: int) -> Iterator[tuple[Address, Progress, str]]:
        """The user's steps, on the actors where the execution is not over, each with its state."""
        for address in (one for party in self._states for one in self.blocks.of(party)):
            progress = self._progress(address, execution)
            if progress is not None and self.blocks[address].kind in STEP_KINDS:
                yield address, progress, self._state(address, execution, progress)

    def _state(self, address: Address, execution: int, progress: Progress) -> str:
        party, block, opener = address.party, self.blocks[address], self.blocks.opener(address)
        if progress.phase == "finished":
            return "has ended"
        if (call := self._call(address, execution)) is not None:
            return "is running in a batch" if call.is_running else "waits for a batch"
        if progress.phase == "suspended" and block.joint is not None:
            return "waits for its other members"
        if progress.phase == "suspended":
            if (task := self._task_of(address, execution)) is None:
                return "waits for its iterator"
            return "is running" if task.placed_ns else "is ready"
        if progress.phase == "running":
            return "is running"
        if progress.cause is None or self._is_due(address, execution, progress):
            return "is ready"
        if progress.cause == "guard":
            return "is to be skipped"
        if progress.cause == "edge":
            return f"waits for room to send {self.blocks.receiver(party, progress.number)}"
        if progress.cause == "block":
            return f"waits for {self.blocks[Address(party, progress.number)].label}"
        if opener != address and (opening := self._progress(opener, execution)) is not None:
            return self._state(opener, execution, opening)
        if (port := progress.number) < 0:  # the actor has not heard of the execution
            port = min(block.ports, key=lambda port: self._is_sent(party, port, execution, 0))
        return f"waits for {self.blocks.sender(party, port)}"
