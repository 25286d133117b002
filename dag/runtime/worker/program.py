"""One actor's part of one ordered graph, ready to run.

Each operation of the plan becomes a closure over the execution's slots. Whatever goes wrong in
one becomes a Failure in its slots, so every channel gets one message for each execution. The
actor's later steps of that execution are skipped, and pass the Failure on. So are the steps of a
cancelled execution.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ....channels._native import _core
from ....channels._native._core import Latch, RingClosed, RingReader
from ....channels.codec import Failure, Message, decode
from ....channels.codec.copies import Copies
from ....channels.executions import Execution, has_named_groups
from ....channels.transport.base import EdgeWriter
from ....channels.transport.shm.loans import lender
from ....channels.transport.shm.mesh import Mesh
from ...compiler.final_writes import final_writes
from ...compiler.plan import (
    CLOCK,
    Await,
    CollectiveOp,
    Compute,
    Free,
    Operation,
    Read,
    Receive,
    Send,
    Write,
)
from ..assignment import Assignment
from . import guard
from .arguments import Arguments
from .base_program import ActorExit, BaseProgram, spread, without_our_frames
from .cancelling import Cancellations, cancelled, has_torch_peers
from .handover import Awaiting
from .transfers import HALTED, Action, Slots, Transfers, failure_before, halt

#: A tick is a list of these. channels/_native/exec/result_table.h has the rule.
_PREDECESSOR = struct.Struct("QQ")


class Program(BaseProgram):
    is_ordered = True

    def __init__(
        self,
        instance: object,
        assignment: Assignment,
        constants: Sequence[Any],
        mesh: Mesh,
        report: Callable[[int, Failure], None],
        wake: Callable[[], None],
    ) -> None:
        super().__init__(instance, assignment, mesh, report, wake)
        plan, channels = assignment.plan, assignment.channels
        self.has_own_thread = self._environment.event_loop(instance, "__init__", "") is not None
        self._cancellations = Cancellations()
        self._handover.is_cancelled = self._is_cancelled
        self._transfers = Transfers(mesh, assignment, self._fail, self.serial_actor, self._unlock)
        self._readers: list[RingReader] = []
        self._arguments = Arguments(plan, constants, mesh)
        self._blank = self._arguments.blank
        self._final_writes = final_writes(plan.operations)
        actions = list(map(self._prepare, plan.operations))
        self._transfers.copy_before_waiting(plan.operations, actions)
        self._actions = self.annotations.around(actions, list(map(self._name, plan.operations)))
        #: For a tick that has been taken and not run: each graph that must come before it, with
        #: how many of its executions.
        self.predecessors: list[tuple[int, int]] | None = None
        self.clock = mesh.ring_reader(channels[CLOCK].route)
        starts_by_reading = any(isinstance(first, Read) for first in plan.operations[:1])
        #: Ready when there is something to do. Waiting here, and not on the clock, spares an
        #: actor deep in a pipeline from being woken before its input exists.
        self.gate = self._readers[0] if starts_by_reading else self.clock
        self._has_ticks_left = False
        readers = iter(self._readers)
        self._open_executor(
            [next(readers) if isinstance(op, Read) else None for op in self._operations]
        )

    @property
    def _execution(self) -> int:
        return self.clock.received - 1

    def _modes_and_rooms(self) -> tuple[bytes, tuple[Any, ...]]:
        rooms = guard.rooms_of(self._operations, self._writers, self.mesh.accelerator)
        return guard.modes_of(self._operations), rooms

    def _on_swallowed(self, slots: Slots, position: int, error: BaseException) -> None:
        step = self._operations[position]
        if isinstance(step, Compute) and slots[HALTED] is None:
            self._fail_step(slots, step, error)

    def take_tick(self) -> None:
        """Raises RingClosed if the graph has stopped, as `run_once` and `run_until` do."""
        tick: Any = self.clock.receive()
        self.predecessors = list(_PREDECESSOR.iter_unpack(tick if type(tick) is bytes else tick[0]))

    def run_once(self) -> None:
        """The execution whose tick has been taken."""
        self.predecessors = None
        lender.set(self._arena)
        self.executor.run_next(self.clock, self._actions, self._blank)

    def run_until(self, changed: Latch) -> None:
        if self.predecessors is not None:
            self.run_once()
        lender.set(self._arena)
        serving = changed, self.gate, self.clock, self._actions, self._blank
        while self.executor.serve(*serving):
            pass

    @property
    def begun(self) -> int:
        return self.clock.received - (self.predecessors is not None)

    def holds_up(self, other: "Program", count: int) -> bool:
        """On an async actor: whether an execution of the other graph, which was submitted after
        this many of ours, has to wait."""
        unfinished, awaiting = count - self._count_finished(), self._handover.awaiting
        if unfinished <= 0:
            return False
        if awaiting is Awaiting.NO or (awaiting is Awaiting.BRIEFLY and unfinished > 1):
            return True
        # Collective calls must come in one order on all the actors that make them.
        both_communicate = self.uses_communicators and other.uses_communicators
        return both_communicate or has_named_groups() or has_torch_peers()

    def cancel(self, executions: Sequence[int]) -> None:
        if not has_torch_peers():
            self._cancellations.add(executions)
            self._handover.check_cancelled()

    def _is_cancelled(self) -> bool:
        return self._cancellations.includes(self._execution)

    def _skip_if_cancelled(self, slots: Slots, step: Compute) -> None:
        if self._is_cancelled():
            cause = f"the step {step.label} was skipped, as its execution was cancelled"
            Execution(self.local, self._execution).fail(cause)
            slots[HALTED] = cancelled()

    def stop(self) -> None:
        self._has_ticks_left |= self.clock.has_message
        self._cancellations.stop()
        super().stop()

    def _is_cut_short(self) -> bool:
        return self._has_ticks_left or self.clock.received > self._count_finished()

    def close(self) -> None:
        self._blank.clear()
        super().close()

    def _fail_step(self, slots: Slots, step: Compute, error: BaseException) -> None:
        halt(
            slots,
            step.fills,
            cancelled() if self._is_cancelled() else self._fail(error, step.label),
        )
        self.local.on_step_failed(self.clock.received - 1, step.label, error)

    def _prepare(self, operation: Operation) -> Action:
        if isinstance(operation, Read):
            return self._prepare_read(operation)
        if isinstance(operation, Write):
            return self._prepare_write(operation)
        if isinstance(operation, Free):
            return partial(_free, operation.slots)
        if isinstance(operation, Await):
            label, doing = self._channels[operation.channel].label, self._loading
            share = partial(self._arguments.share, operation.slot)
            return self._transfers.awaiting(operation, label, doing, share)
        if isinstance(operation, CollectiveOp):
            return self._prepare_collective(operation)
        assert isinstance(operation, Compute)
        return self._prepare_compute(operation)

    def _prepare_collective(self, operation: CollectiveOp) -> Action:
        """A member that skips it says so in its header, so all skip it or none."""
        run = self._transfers.with_room(self._transfers.collective(operation))
        numbers = self._cancellations.numbers

        def collective(slots: Slots) -> None:
            if numbers:
                self._skip_if_cancelled(slots, operation)
            run(slots)

        return collective

    def _prepare_read(self, operation: Read) -> Action:
        channel = self._channels[operation.channel]
        reader = channel.type.create_channel(channel.route, self.mesh).open_reader()
        self._readers.append(reader.ring)
        if isinstance(operation, Receive):
            return self._transfers.receiving(reader, operation.slot, channel.label)
        receive: Any = reader.ring.receive
        slot = operation.slot
        unpack = self._arguments.unpacker(slot, reader.unpack)

        def fail(slots: Slots, error: BaseException) -> None:
            slots[slot] = self._fail(error, channel.label, self._loading)

        def read(slots: Slots) -> None:
            try:
                slots[slot] = unpack(receive())
            except RingClosed:
                raise
            except BaseException as error:
                fail(slots, error)

        return _core.reading(reader.ring, unpack, slot, fail) if unpack is decode else read

    def _prepare_write(self, operation: Write) -> Action:
        channel = self._channels[operation.channel]
        writer = channel.type.create_channel(channel.route, self.mesh).open_writer()
        write = self._writing(operation, writer)
        is_send = isinstance(operation, Send)
        return self._transfers.sending(write, writer, channel.label) if is_send else write

    def _writing(self, operation: Write, writer: EdgeWriter) -> Action:
        self._writers.append(writer)
        send, pack, slot = writer.ring.send, writer.pack, operation.slot

        def fail(slots: Slots, error: BaseException, unsent: Message = b"") -> None:
            writer.withdraw(unsent)
            if type(slots[slot]) is not Failure:
                halt(slots, (slot,), self._fail(error, operation.label, "sending its result"))
            try:
                send(pack(slots[slot]))
            except MemoryError:
                send(pack(Failure.brief(operation.label)))

        def write(slots: Slots) -> None:
            message: Message = b""
            try:
                send(message := pack(slots[slot]))
            except RingClosed:
                raise
            except BaseException as error:
                fail(slots, error, message)

        if not writer.is_plain:
            return write
        spent = self._final_writes.get(operation, ())
        writer.ring.takes_loans = bool(spent)
        return _core.writing(writer.ring, pack, slot, fail, spent)

    def _prepare_compute(self, operation: Compute) -> Action:
        method = self._method(operation.method, operation.concurrency_group)
        call = self._arguments.caller(method, operation)
        uses, fills, results = operation.uses, operation.fills, operation.results
        only_slot = fills[0] if len(fills) == 1 else None
        cancellations = self._cancellations

        def fail(slots: Slots, error: BaseException) -> None:
            if self._environment.is_exit(error):
                raise ActorExit(operation.label) from None
            if self.stopped:
                raise RingClosed from None
            self._fail_step(slots, operation, without_our_frames(error))

        def compute(slots: Slots) -> None:
            if self.stopped:
                raise RingClosed
            if cancellations.numbers:
                self._skip_if_cancelled(slots, operation)
            if (failure := failure_before(slots, uses)) is not None:
                self.local.on_step_failed(self.clock.received - 1, operation.label)
                return halt(slots, fills, failure)
            try:
                if only_slot is None:
                    spread(call(slots), slots, results, operation.label)
                else:
                    slots[only_slot] = call(slots)
            except BaseException as error:
                fail(slots, error)

        def otherwise(slots: Slots, error: BaseException | None) -> None:
            return compute(slots) if error is None else fail(slots, error)

        args: Any = operation.args
        if only_slot is None or operation.after or not operation.takes_only_slots:
            return compute
        refused, needs_check = (Failure, Copies), cancellations.needs_check
        return _core.calling(method, args, only_slot, refused, needs_check, otherwise) or compute


def _free(freed: tuple[int, ...], slots: Slots) -> None:
    for slot in freed:
        slots[slot] = None
