"""One actor's part of an unordered graph, ready to run.

The mailbox runs the blocks that are ready, and returns here for whatever else has to be done: its
events.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from .....channels._native import _core
from .....channels._native._core import Activation, Condition, Latch, Mailbox, RingClosed
from .....channels.codec import Failure
from .....channels.transport.shm.loans import lender
from .....channels.transport.shm.mesh import Mesh
from ....compiler.flow import DRIVER
from ....compiler.mailbox import ROOT, Block, Iterate, Kind, Put, Take
from ....compiler.plan import CollectiveOp, Compute
from ....nodes.batching import batching_of
from ... import protocol
from ...assignment import Assignment, this_driver
from ...lanes import Lane
from ...mailbox import Identity, open_mailbox, open_peers
from ..base_program import BaseProgram, check_batching
from ..transfers import HALTED, Action, Slots, Transfers
from . import admission, joint_batches, lane_transfers, reservations
from .actions import BlockActions, arguments_of
from .admission import Admission
from .batches import BatchedStep, Batcher, Batchers
from .cleanup import Cleanup
from .edges import Edges
from .failures import Failures
from .grouping import NO_LIMIT, Rank
from .joint_batches import CollectiveBatcher, JointBatcher
from .joints import JointBlock, Sending, Turns
from .lanes import Lanes
from .midway import Hold
from .notices import Notices
from .reservations import Reservations
from .tasks import Step, Tasks

_LAST: Rank = 2**16, NO_LIMIT
#: Only events, built-in blocks and the readers of a value that has just been made come before it.
_URGENT: Rank = -(2**15), 1

_FLAGS = {
    Kind.ADVANCE: _core.BLOCK_EXPANDS,
    Kind.ITERATOR: _core.BLOCK_PASSIVE,
    Kind.CHOOSE: _core.BLOCK_CHOOSES | _core.BLOCK_BRIEF,
    Kind.KEY: _core.BLOCK_BRIEF,
    **dict.fromkeys((Kind.TEST, Kind.ENTER, Kind.REPEAT, Kind.FORWARD), _core.BLOCK_BRIEF),
}


class _HasUrgentWork(Condition):
    def __init__(self, _: Mailbox) -> None:
        pass

    def is_met(self) -> bool:
        return (self.mailbox.rank or _LAST) < _URGENT


class UnorderedProgram(BaseProgram):
    is_ordered = False

    def __init__(
        self,
        instance: object,
        assignment: Assignment,
        constants: Sequence[Any],
        mesh: Mesh,
        report: Callable[..., None],
        wake: Callable[[], None],
        tell: Callable[[list[Any]], None],
        lane: Lane | None,
    ) -> None:
        """`report` also takes the key, the block and the item. `tell` sends the driver a message.
        A replica has its `lane` to the driver."""
        super().__init__(instance, assignment, mesh, report, wake)
        actor, dataflow = assignment.plan, assignment.dataflow
        assert actor.mailbox is not None and dataflow is not None
        self.plan, self.scopes = actor.mailbox, dataflow.scopes
        self.stopping, self.loading = self._stopping, self._loading
        self.turns = Turns()
        self.party, self._pools = assignment.party, [pool.party for pool in dataflow.pools]
        self.is_replica = self.party in self._pools
        self._batchers = Batchers()
        self._joint_batchers: dict[int, JointBatcher] = {}
        batched = (block.operations for block in self.plan.blocks if block.batch)
        self._batched_steps = {id(actor.operations[at]) for own in batched for at in own}
        self._limited = {n for n, scope in enumerate(self.scopes) if scope.max_active is not None}
        self.edges = Edges(self.plan, assignment, mesh)
        self._writers += [writer for _, writer in self.edges.writers.values()]
        by_key = dict(zip(actor.constants, constants, strict=True))
        arguments = [arguments_of(block, actor, by_key, mesh) for block in self.plan.blocks]
        layouts = [
            self._layout(b, a.blank) for b, a in zip(self.plan.blocks, arguments, strict=True)
        ]
        self.mailbox = open_mailbox(
            self.plan,
            assignment.channels,
            mesh,
            self._open_peers(lane),
            self.edges.ends,
            layouts,
            assignment.stream_buffer,
            Identity(dataflow, self.party, assignment.process),
        )
        try:
            self.tasks = Tasks(self.mailbox, self.notifier)
            self._notices = Notices(self.mailbox, self.party, lambda: self.stopped)
            self.lanes: Lanes | None = None
            if self._pools:
                parts = self.plan, assignment.process, self.mailbox, self.edges, self._notices
                self.lanes = Lanes(*parts, self.tasks.post)
                self._writers += self.lanes.attach_home(lane) if lane else []
            self._may_await_transfers = lane is not None and mesh.accelerator is not None
            self.failures = Failures(self, self._environment.is_exit, report, tell)
            self.admissions = self._admissions()
            self._blocks = [BlockActions(self, n, actor, one) for n, one in enumerate(arguments)]
            self._prepare(assignment)
        except BaseException:
            self.mailbox.close()
            raise

    def _open_peers(self, lane: Lane | None) -> list[tuple[Any, ...]]:
        link_to = self.edges.outboxes.link_to
        if lane is None:
            return open_peers(self.plan, self._channels, self.mesh, link_to, {})
        writer, reader = lane.open_link()
        send = writer if type(writer) is _core.RingWriter else link_to(DRIVER, writer)
        return [(send, reader, False, False, DRIVER)]

    def _admissions(self) -> dict[int, Admission]:
        counts = Counter(block.loop for block in self.plan.blocks)
        admissions = {}
        for loop in self._limited.intersection(counts):
            if self.party not in (scope := self.scopes[loop]).parties:
                continue  # its calls are single items, which hold no state
            tell_leader = partial(self._notices.send, scope.leader, admission.EXITED, loop)
            admissions[loop] = Admission(scope, counts[loop], tell_leader)
        return admissions

    def _layout(self, block: Block, blank: Slots) -> tuple[Any, ...]:
        notifies = block.is_exit or block.loop in self._limited or block.joint is not None
        flags = _FLAGS.get(block.kind, 0) | _core.BLOCK_NOTIFIES * notifies
        flags |= _core.BLOCK_ONCE * (block.scope == ROOT)
        flags |= _core.BLOCK_ANSWERS * block.answers
        flags |= _core.BLOCK_ROUTES * any(self.plan.ports[port].is_route for port in block.ports)
        actions, ports = block.operations, block.ports
        places = actions.start, actions.stop, ports.start, ports.stop
        pool = 0 if block.pool is None else self._pools.index(block.pool)
        return *places, flags, block.follows, blank, pool

    def _prepare(self, assignment: Assignment) -> None:
        assert assignment.dataflow is not None
        mailbox, mesh = self.mailbox, self.mesh
        joints = self._joints = assignment.dataflow.joints
        self._reservations = Reservations(
            self.party,
            joints,
            self._notices.send,
            self._notices.flush_to,
            self.tasks.post,
            lambda execution: execution < mailbox.held_below,
        )
        launching = [n for n, joint in enumerate(joints) if joint.channel is not None]
        for block in self.plan.blocks:
            operations = (self._operations[at] for at in block.operations)
            if block.joint is not None and any(type(one) is CollectiveOp for one in operations):
                launching.append(block.joint)
        if mesh.accelerator is not None:
            self._reservations.accelerators = dict.fromkeys(launching, mesh.accelerator)
        self._hold = Hold(self.tasks, self._all_reservations)
        for transfer in self.edges.transfers:
            transfer.attach(mailbox, self._reservations)
            if isinstance(transfer, Sending):
                transfer.joins = self._is_from_batch(joints[transfer.joint].channel)
        self._transfers = Transfers(mesh, assignment, self._fail, self.serial_actor, self._unlock)
        self._any_step: Step | None = None
        by_position: dict[int, Action] = {}
        for number, (block, own) in enumerate(zip(self.plan.blocks, self._blocks, strict=True)):
            compute = own.step if block.joint is None else partial(self._in_joint, number)
            if block.batch is not None:
                compute = partial(self._batched, number)
            by_position.update(zip(block.operations, own.actions(compute), strict=True))
        actions = [by_position[at] for at in range(len(self._operations))]
        self._actions = self.annotations.around(actions, list(map(self._name, self._operations)))
        self._open_executor([None] * len(actions))
        mailbox.attach(self.executor, self._actions)
        loop = self._any_step and self._any_step.loop
        is_own = self._driver == this_driver()
        self._cleanup = Cleanup(
            self.tasks, self.executor, self.serial_actor, is_own, loop, self.as_step
        )
        self._notices.handlers = {
            protocol.CLOSE: self.failures.on_close,
            protocol.ABORT: self.failures.on_abort,
            joint_batches.OFFER: lambda joint, *own: self._joint_batchers[joint].on_offer(*own),
            admission.EXITED: self._on_exited,
            reservations.VOTE: self._reservations.on_vote,
            reservations.RESERVE: self._reservations.on_reserve,
            reservations.GO: self._reservations.on_go,
        }
        if self.lanes is not None:
            self._notices.handlers[protocol.MEMBERS] = self.lanes.on_members
            self._notices.handlers[protocol.GONE] = self.lanes.on_evicted
            self._notices.handlers[lane_transfers.NOTICE] = self.lanes.on_transfer

    def _all_reservations(self) -> list[Reservations]:
        return [self._reservations, *(self.lanes.reservations if self.lanes else ())]

    @property
    def _awaits_transfer(self) -> bool:
        """A pause may hold the transfer, and must not hold the executions that it lets pass."""
        return bool(self.lanes and self.lanes.awaited and not self.mailbox.held_below)

    def _on_exited(self, loop: int, execution: int) -> None:
        """A replica's word can come after the driver's."""
        is_over = self._pools and self.mailbox.find(execution) is None
        if self.admissions[loop].has(execution) or not is_over:
            self.admissions[loop].on_exited(execution)

    def _on_over(self, execution: int) -> None:
        for one in self.admissions.values():
            one.release(execution)

    # For the actions.

    def method(self, operation: Compute) -> Callable[..., Any]:
        method = self._environment.method(self._instance, operation.method)
        check_batching(method, operation.label, id(operation) in self._batched_steps)
        return method

    def async_step(self, operation: Compute | None) -> Step | None:
        if operation is None:
            return self._any_step
        environment, group = self._environment, operation.concurrency_group
        if (loop := environment.event_loop(self._instance, operation.method, group)) is None:
            return None
        step = Step(self.tasks, loop, environment.max_concurrency())
        self._any_step = self._any_step or step
        return step

    def as_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.uses_main_thread:
            return function
        assert self.serial_actor is not None
        return partial(self._handover.to_actors_thread, self.serial_actor, self._wake, function)

    def annotated(self, action: Action, label: str) -> Action:
        return self.annotations.around([action], [label])[0]

    def in_turn(self, turn: int) -> AbstractContextManager[None]:
        return self.local.async_step(turn)

    def _is_from_batch(self, channel: int | None) -> bool:
        block = next(edge.block for edge in self.plan.edges if edge.channel == channel)
        return block is not None and self.plan.blocks[block].batch is not None

    def _batched(self, number: int, operation: Compute) -> Action:
        own, joint = self._blocks[number], self.plan.blocks[number].joint
        place = number, own.position, operation, own.arguments
        if isinstance(operation, CollectiveOp):
            step = BatchedStep(*place, None, self._transfers.packed_collective(operation))
        else:
            method, where = self.method(operation), self.async_step(operation)
            call = own.sync_method(operation) if where is None else method
            step = BatchedStep(*place, batching_of(method), call, where)
        if joint is None:
            batcher = Batcher(self, step)
        else:
            kind = CollectiveBatcher if isinstance(operation, CollectiveOp) else JointBatcher
            parties = self._joints[joint].parties, self.mesh.party
            batcher = kind(self, step, self._reservations, *parties, self._notices.send)
            self._joint_batchers[joint] = batcher
        if isinstance(batcher, CollectiveBatcher) and isinstance(operation, CollectiveOp):
            batcher.alone = partial(self._collective, self._transfers.collective(operation))
        self._batchers[number], own.on_load_error = batcher, batcher.on_load_error
        return batcher.gather

    def _in_joint(self, number: int, operation: Compute) -> Action:
        own, joint = self._blocks[number], self.plan.blocks[number].joint
        assert joint is not None
        action: Action
        if isinstance(operation, CollectiveOp):
            action = partial(self._collective, self._transfers.collective(operation))
        elif (step := self.async_step(operation)) is None:
            action = own.calling(own.sync_method(operation), operation)
        else:
            run = own.entering_async(step, operation)
            return JointBlock(self.mailbox, self._reservations, joint, number, run).vote
        run = own.entering(self.annotated(action, operation.label))
        return JointBlock(self.mailbox, self._reservations, joint, number, run).vote

    def _collective(self, collective: Action, slots: Slots) -> None:
        collective(slots)
        if slots[HALTED] is not None:
            self.failures.end_with(slots[HALTED])

    # For the scheduler.

    def run_until(self, changed: Latch) -> None:
        mailbox, outboxes = self.mailbox, self.edges.outboxes
        usual = changed, mailbox
        lender.set(self._arena)
        while self._batchers or self._may_await_transfers:
            self.run_some()
            if outboxes.is_backlogged or mailbox.is_dirty:
                outboxes.flush()
                mailbox.flush()
            is_unusual = outboxes.is_backlogged or mailbox.is_dirty or self._awaits_transfer
            sources = (changed, *self.sources) if is_unusual else usual
            if _core.wait(sources, self.seconds_to_wait()) == 0:
                return
        while True:
            if mailbox.dispatch():
                self._handle_events()
            if outboxes.is_backlogged or mailbox.is_dirty:
                outboxes.flush()
                mailbox.flush()
                if not _core.wait((changed, *self.sources)):
                    return
            elif not _core.wait(usual):
                return

    def prepare(self) -> Rank | None:
        if self.mailbox.is_closed or self.stopped:
            raise RingClosed
        self.edges.outboxes.flush()
        self.mailbox.exchange()
        rank, batch = self.mailbox.rank, self._batchers.first()[0]
        if self._awaits_transfer:
            return rank if (rank or _LAST) < _URGENT else None
        return rank if batch is None or (rank is not None and rank <= batch[0]) else batch[0]

    def seconds_to_wait(self) -> float | None:
        return None if self._awaits_transfer else self._batchers.first()[1]

    def run_some(self, rival: Rank = _LAST) -> None:
        mailbox, batchers = self.mailbox, self._batchers
        lender.set(self._arena)
        # Blocks are brief or run one at a time, so only a higher priority stops them at once.
        limit, batch = (rival[0], NO_LIMIT), batchers.first()[0]
        limit = _URGENT if self._awaits_transfer else limit
        if mailbox.dispatch_before(limit if batch is None else min(limit, batch[0])):
            self._handle_events()
        del batch
        if self._awaits_transfer:
            return
        if (due := batchers.first()[0]) and due[0] <= rival and due[0] < (mailbox.rank or _LAST):
            due[1].run(due[2], partial(self._first_rank, rival))

    def _first_rank(self, rival: Rank) -> Rank:
        batch = self._batchers.first()[0]
        return min(rival, self.mailbox.rank or _LAST, _LAST if batch is None else batch[0])

    @property
    def sources(self) -> tuple[Any, ...]:
        own = _HasUrgentWork(self.mailbox) if self._awaits_transfer else self.mailbox
        return own, *self.edges.outboxes.sources(self.mailbox.unsent())

    def _handle_events(self) -> None:
        events = self.mailbox.events
        for _ in range(len(events)):
            if self.stopped:
                raise RingClosed
            event = events.pop(0)
            if type(event) is int:
                self._on_over(event)
            elif type(event) is not tuple:
                event()
            elif len(event) <= 2:
                self._notices.handle(*event)
            else:
                activation, block, *memo, is_unchosen = event
                del event
                self._on_block_ended(activation, block, memo, is_unchosen)
        event = None
        self._batchers.look_again()
        if self.mailbox.garbage:
            self._cleanup.free()

    def _on_block_ended(
        self, activation: Activation, number: int, memo: list[Any], is_unchosen: bool
    ) -> None:
        block = self.plan.blocks[number]
        if block.joint in self._joint_batchers:
            self._joint_batchers[block.joint].forget(activation.number)
        elif block.joint is not None:
            self._reservations.forget_votes(block.joint, activation.number)
        if is_unchosen and block.is_exit:
            self.failures.leave(activation, number)

        def then() -> None:
            if block.loop in self.admissions:
                self.admissions[block.loop].on_block_ended(activation.number)
            activation.unpin()

        on_error = partial(self.failures.fail_late, activation, step=block.label)
        item = activation.progress(number)[1] if memo[0] is not None else 0
        place = self._blocks[number].position, activation.number, item
        self._cleanup.close(memo, place, on_error, then)

    # For any thread.

    def hold(self, below: int) -> None:
        self._hold.set(below)

    def batch_counts(self) -> dict[int, tuple[dict[int, int], int]]:
        """By batched block: how many batches have had each number of calls, and how many calls
        wait for one."""
        batchers = self._batchers.copy().items()
        return {number: (dict.copy(one.sizes), len(one.waiting)) for number, one in batchers}

    def batchers(self) -> dict[int, Batcher]:
        """By block, for any thread."""
        return self._batchers.copy()

    def reserved_for(self) -> tuple[reservations.Ticket | None, bool]:
        ticket, is_elsewhere = self._reservations.holder()
        return ticket, is_elsewhere and not any(one.is_holder for one in self._all_reservations())

    def is_still(self, below: int) -> bool:
        return self._hold.is_still(below)

    @property
    def _is_in_joint(self) -> bool:
        return any(one.is_entering for one in self._all_reservations())

    @property
    def is_communicating(self) -> bool:
        is_transferring = self._is_in_joint and self.executor.current is None
        return is_transferring or super().is_communicating

    @property
    def has_sent_references(self) -> bool:
        return super().has_sent_references or bool(self.lanes and self.lanes.has_sent_references)

    def activity(self) -> tuple[str, float] | None:
        transfer = ("is in a transfer", 0.0) if self._is_in_joint else None
        return super().activity() or transfer

    # What the base class asks.

    def cancel(self, executions: Sequence[int]) -> None:
        raise AssertionError("an unordered graph is cancelled through its mailbox")

    @property
    def _execution(self) -> int:
        return self.mailbox.activation.number

    def _fail(self, error: BaseException, step: str, doing: str = "") -> Failure:
        return self.failures.report(error, step, doing)

    def _name(self, operation: Any) -> str:
        if isinstance(operation, Take):
            return f"reading {self.plan.ports[operation.port].label}"
        if isinstance(operation, Put):
            return f"writing {self.plan.edges[operation.edge].label}"
        if isinstance(operation, Iterate):
            return f"reading {self.plan.blocks[operation.block].label}"
        return super()._name(operation)

    def _modes_and_rooms(self) -> tuple[bytes, tuple[Any, ...]]:
        modes = (
            b"c" if isinstance(one, CollectiveOp) else b"s" if isinstance(one, Compute) else b"l"
            for one in self._operations
        )
        return b"".join(modes), ((),) * len(self._operations)

    def _on_swallowed(self, slots: Any, position: int, error: BaseException) -> None:
        for number, batcher in self._batchers.items():
            if self._blocks[number].position == position and self.mailbox.activation is None:
                return batcher.on_swallowed(slots, error)
        if not self.mailbox.verdict or self.mailbox.verdict == _core.VERDICT_EXHAUSTED:
            self.failures.fail(error, self._operations[position].label)

    def _step_context(self) -> AbstractContextManager[None]:
        return nullcontext() if self.turns.current is None else self.in_turn(self.turns.current)

    def _running_execution(self) -> int | None:
        return self.turns.current if self.executor.is_running else None

    def _count_finished(self) -> int:
        return self.turns.finished

    def _is_cut_short(self) -> bool:
        return not self._reservations.is_idle

    def close(self) -> None:
        mailbox = self.mailbox
        mailbox.close()
        mailbox.garbage.extend(
            one[2] if type(one) is tuple and one[2:] else one for one in mailbox.events
        )
        mailbox.events.clear()
        self._joint_batchers.clear()
        while self._batchers:
            self._batchers.popitem()[1].close()
        try:
            super().close()
            self._reservations.close()
            if self.lanes is not None:
                self.lanes.close_transfers()
            self.edges.close()
        finally:
            self._blocks, self.admissions = [], {}
            self._cleanup.close_all()
