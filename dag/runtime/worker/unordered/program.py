"""One actor's part of an unordered graph, ready to run.

The mailbox runs the blocks that are ready, and returns here for whatever else has to be done: its
events. A block that fails or leaves a stream tells the driver, which knows the whole graph and
answers with the blocks to stop. The execution is not over on this actor until that answer has come.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import msgpack

from .....channels._native import _core
from .....channels._native._core import Activation, Latch, RingClosed
from .....channels.codec import Failure
from .....channels.transport.shm.loans import lender
from .....channels.transport.shm.mesh import Mesh
from ....compiler.mailbox import ROOT, Block, Iterate, Kind, Put, Take
from ....compiler.plan import CollectiveOp, Compute
from ... import protocol
from ...assignment import Assignment
from ...mailbox import open_mailbox
from ..base_program import ActorExit, BaseProgram, without_our_frames
from ..transfers import HALTED, Action, Slots, Transfers
from . import admission, reservations
from .actions import BlockActions, arguments_of
from .admission import Admission
from .cleanup import Cleanup
from .edges import Edges
from .joints import JointBlock
from .reservations import Reservations
from .tasks import Step, Tasks

_FULL_LINK_SECONDS = 0.0005
_FLAGS = {
    Kind.ADVANCE: _core.BLOCK_EXPANDS,
    Kind.ITERATOR: _core.BLOCK_PASSIVE,
    **dict.fromkeys((Kind.TEST, Kind.ENTER, Kind.REPEAT, Kind.FORWARD), _core.BLOCK_BRIEF),
}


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
    ) -> None:
        """`report` also takes the block and the item. `tell` sends the driver a message."""
        super().__init__(instance, assignment, mesh, report, wake)
        actor, dataflow = assignment.plan, assignment.dataflow
        assert actor.mailbox is not None and dataflow is not None
        self._report_at, self._tell = report, tell
        self.plan, self.scopes = actor.mailbox, dataflow.scopes
        self.stopping, self.loading = self._stopping, self._loading
        self._peer_of = {link.peer: number for number, link in enumerate(self.plan.links)}
        self._block_at = {at: n for n, one in enumerate(self.plan.blocks) for at in one.operations}
        #: The turn of the joint that is running, and how many turns are over, for named groups.
        self._turn: int | None = None
        self._turns = 0
        self._is_in_joint = False
        #: The pause that the scheduler's thread has seen begin, by its `below`.
        self._seen_hold = 0
        self.admissions = self._admissions()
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
            self.edges.ends,
            layouts,
            assignment.stream_buffer,
            self.edges.outboxes.link_to,
            {},
        )
        try:
            self._blocks = [BlockActions(self, n, actor, one) for n, one in enumerate(arguments)]
            self._prepare(assignment)
        except BaseException:
            self.mailbox.close()
            raise

    def _admissions(self) -> dict[int, Admission]:
        counts = Counter(block.loop for block in self.plan.blocks if block.loop is not None)
        return {
            loop: Admission(scope, count, partial(self._send, scope.leader, admission.EXITED, loop))
            for loop, count in counts.items()
            if (scope := self.scopes[loop]).max_active is not None
        }

    def _layout(self, block: Block, blank: Slots) -> tuple[Any, ...]:
        notifies = block.is_exit or block.loop in self.admissions or block.joint is not None
        flags = _FLAGS.get(block.kind, 0) | _core.BLOCK_NOTIFIES * notifies
        flags |= _core.BLOCK_ONCE * (block.scope == ROOT)
        actions, ports = block.operations, block.ports
        return actions.start, actions.stop, ports.start, ports.stop, flags, block.follows, blank

    def _prepare(self, assignment: Assignment) -> None:
        assert assignment.dataflow is not None
        mailbox, mesh = self.mailbox, self.mesh
        self.tasks = Tasks(mailbox, self.notifier)
        self._reservations = Reservations(
            mesh.party,
            assignment.dataflow.joints,
            self._send,
            self._flush_to,
            self.tasks.post,
            lambda execution: execution < mailbox.held_below,
        )
        for transfer in self.edges.transfers:
            transfer.attach(mailbox, self._reservations)
        self._transfers = Transfers(mesh, assignment, self._fail, self.serial_actor, self._unlock)
        self._any_step: Step | None = None
        by_position: dict[int, Action] = {}
        for number, (block, own) in enumerate(zip(self.plan.blocks, self._blocks, strict=True)):
            compute = own.step if block.joint is None else partial(self._in_joint, number)
            by_position.update(zip(block.operations, own.actions(compute), strict=True))
        actions = [by_position[at] for at in range(len(self._operations))]
        self._actions = self.annotations.around(actions, list(map(self._name, self._operations)))
        self._open_executor([None] * len(actions))
        mailbox.attach(self.executor, self._actions)
        loop = self._any_step and self._any_step.loop
        self._cleanup = Cleanup(self.tasks, self.executor, self.serial_actor, loop, self.as_step)
        self._handlers: dict[str, Callable[..., None]] = {
            protocol.CLOSE: self._on_close,
            protocol.ABORT: self._on_abort,
            admission.EXITED: lambda loop, execution: self.admissions[loop].on_exited(execution),
            reservations.VOTE: self._reservations.on_vote,
            reservations.RESERVE: partial(self._communicating, self._reservations.on_reserve),
            reservations.GO: partial(self._communicating, self._reservations.on_go),
        }

    # For the actions.

    def method(self, operation: Compute) -> Callable[..., Any]:
        return self._environment.method(self._instance, operation.method)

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

    @property
    def _block(self) -> int:
        return self._block_at[self.executor.current or 0]

    def fail(self, error: BaseException, step: str, doing: str = "") -> None:
        if self._environment.is_exit(error):
            raise ActorExit(step) from None
        if self.stopped:
            raise RingClosed from None
        if self._turn is not None:
            self.local.on_step_failed(self._turn, step, error)
        failure = self._fail(without_our_frames(error), step, doing)
        self.mailbox.activation.stop(self._block, 0, failure.message)

    def _fail(self, error: BaseException, step: str, doing: str = "") -> Failure:
        activation, item, block = self.mailbox.activation, self.mailbox.item, self._block
        plan = self.plan.blocks[block]
        place = f"execution {activation.number}"
        if plan.scope != ROOT:
            place = (
                f"{'turn' if self.scopes[plan.scope].kind == 'loop' else 'item'} {item} of {place}"
            )
        failure = Failure.of(error, step, f"{doing}, in {place}" if doing else f"running {place}")
        activation.pin()
        self.mailbox.flush()
        # A turn is complete although it could not be told whether another follows.
        self._report_at(activation.number, failure, block, item + (plan.kind is Kind.REPEAT))
        return failure

    def fail_late(self, activation: Activation, error: BaseException, step: str) -> None:
        if self._environment.is_exit(error):
            raise ActorExit(step) from None
        doing = f"closing it in execution {activation.number}"
        self._report_at(activation.number, Failure.of(without_our_frames(error), step, doing))

    def leave(self, activation: Activation, block: int) -> None:
        activation.pin()
        self._tell([protocol.LEFT, activation.number, block])

    def _in_joint(self, number: int, operation: Compute) -> Action:
        own, joint = self._blocks[number], self.plan.blocks[number].joint
        assert joint is not None
        if isinstance(operation, CollectiveOp):
            action = partial(self._collective, self._transfers.collective(operation))
        else:
            self.async_step(operation)
            action = own.calling(
                self._method(operation.method, operation.concurrency_group), operation
            )
        (action,) = self.annotations.around([action], [operation.label])

        def run(activation: Activation, slots: Slots, turn: int) -> None:
            self._turn = turn
            try:
                activation.resume(number, own.position, action, slots, 0)
            finally:
                self._turn, self._turns = None, turn + 1

        return JointBlock(self.mailbox, self._reservations, joint, number, run).vote

    def _collective(self, collective: Action, slots: Slots) -> None:
        collective(slots)
        if slots[HALTED] is not None:
            self.mailbox.activation.stop(self._block, 0, slots[HALTED].message)

    # For the scheduler.

    def run_until(self, changed: Latch) -> None:
        mailbox, outboxes = self.mailbox, self.edges.outboxes
        usual = changed, mailbox
        lender.set(self._arena)
        while True:
            if mailbox.dispatch():
                self._handle_events()
            if outboxes.is_backlogged or mailbox.is_dirty:
                outboxes.flush()
                mailbox.flush()
                if not self.mesh.wait((changed, *self.sources)):
                    return
            elif not self.mesh.wait(usual):
                return

    def prepare(self) -> int | None:
        if self.mailbox.is_closed or self.stopped:
            raise RingClosed
        self.edges.outboxes.flush()
        self.mailbox.exchange()
        return self.mailbox.ready_ns

    def run_some(self) -> None:
        lender.set(self._arena)
        if self.mailbox.dispatch():
            self._handle_events()

    @property
    def sources(self) -> tuple[Any, ...]:
        return self.mailbox, *self.edges.outboxes.sources(self.mailbox.unsent())

    def _handle_events(self) -> None:
        events = self.mailbox.events
        for _ in range(len(events)):
            if self.stopped:
                raise RingClosed
            event = events.pop(0)
            if type(event) is not tuple:
                event()
            elif len(event) == 1:
                kind, *fields = msgpack.unpackb(event[0])
                self._handlers[kind](*fields)
            else:
                activation, block, *memo, is_unchosen = event
                del event
                self._on_block_ended(activation, block, memo, is_unchosen)
        event = None
        if self.mailbox.garbage:
            self._cleanup.free()

    def _on_block_ended(
        self, activation: Activation, number: int, memo: list[Any], is_unchosen: bool
    ) -> None:
        block = self.plan.blocks[number]
        if block.joint is not None:
            self._reservations.forget_votes(block.joint, activation.number)
        if is_unchosen and block.is_exit:
            self.leave(activation, number)

        def then() -> None:
            if block.loop in self.admissions:
                self.admissions[block.loop].on_block_ended(activation.number)
            activation.unpin()

        on_error = partial(self.fail_late, activation, step=block.label)
        self._cleanup.close(memo, self._blocks[number].position, on_error, then)

    def _send(self, party: int, kind: str, *fields: Any) -> None:
        if party == self.mesh.party:
            self.mailbox.events.append(partial(self._handlers[kind], *fields))
        else:
            self.mailbox.notice(self._peer_of[party], msgpack.packb((kind, *fields)))

    def _flush_to(self, parties: Sequence[int]) -> None:
        peers, mailbox = set(map(self._peer_of.__getitem__, parties)), self.mailbox
        mailbox.flush()
        while mailbox.is_dirty and not peers.isdisjoint(mailbox.unsent()):
            if self.stopped:
                raise RingClosed
            time.sleep(_FULL_LINK_SECONDS)
            mailbox.exchange()

    def _communicating(self, handler: Callable[..., None], *fields: Any) -> None:
        self._is_in_joint = True
        try:
            handler(*fields)
        finally:
            self._is_in_joint = False

    def _on_close(self, execution: int, is_answer: bool, blocks: Sequence[int]) -> None:
        if (activation := self.mailbox.find(execution)) is not None:
            for block in blocks:
                activation.stop(block, 0, None)
            if is_answer:
                activation.unpin()

    def _on_abort(
        self, execution: int, survivors: list[int], limited: list[int], item: int, report: bytes
    ) -> None:
        if (activation := self.mailbox.find(execution)) is not None:
            for block in sorted(set(range(len(self.plan.blocks))).difference(survivors)):
                activation.stop(block, 0, report)
            for block in limited:
                activation.stop(block, item, report)

    # For any thread.

    def hold(self, below: int) -> None:
        """No step of the executions under this number begins, until it is lowered."""
        if self.mailbox.is_closed:
            return
        self.mailbox.hold(below)
        self.tasks.release()
        self.tasks.post(partial(self._on_hold, below))

    def _on_hold(self, below: int) -> None:
        self._seen_hold = below
        self._reservations.release_held()

    def reserved_for(self) -> tuple[reservations.Ticket | None, bool]:
        return self._reservations.holder()

    def is_still(self, below: int) -> bool:
        is_running = any(task.activation.number < below for task in tuple(self.tasks.running))
        return self._seen_hold == below and not is_running and self._reservations.is_idle

    @property
    def is_communicating(self) -> bool:
        is_transferring = self._is_in_joint and self.executor.current is None
        return is_transferring or super().is_communicating

    def activity(self) -> tuple[str, float] | None:
        return super().activity() or (("is in a transfer", 0.0) if self._is_in_joint else None)

    # What the base class asks.

    def cancel(self, executions: Sequence[int]) -> None:
        raise AssertionError("an unordered graph is cancelled through its mailbox")

    @property
    def _execution(self) -> int:
        return self.mailbox.activation.number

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
        if not self.mailbox.verdict or self.mailbox.verdict == _core.VERDICT_EXHAUSTED:
            self.fail(error, self._operations[position].label)

    # Only steps in lockstep have an order that a named group's members agree on.

    def _step_context(self) -> AbstractContextManager[None]:
        return nullcontext() if self._turn is None else self.local.async_step(self._turn)

    def _running_execution(self) -> int | None:
        return self._turn if self.executor.is_running else None

    def _count_finished(self) -> int:
        return self._turns

    def _is_cut_short(self) -> bool:
        return not self._reservations.is_idle

    def close(self) -> None:
        mailbox = self.mailbox
        mailbox.close()
        mailbox.garbage.extend(
            one[2] if type(one) is tuple and one[1:] else one for one in mailbox.events
        )
        mailbox.events.clear()
        try:
            super().close()
            self._reservations.close()
            self.edges.close()
        finally:
            self._blocks, self.admissions = [], {}
            self._cleanup.close_all()
