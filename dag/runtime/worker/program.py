"""One actor's part of one graph, ready to run.

Each operation of the plan becomes a closure over the execution's slots. Whatever goes wrong in
one becomes a Failure in its slots, so every channel gets one message for each execution. The
actor's later steps of that execution are skipped, and pass the Failure on.
"""

import inspect
import os
import secrets
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ....channels._native import _core
from ....channels._native._core import Executor, Latch, RingClosed, RingReader
from ....channels.codec import Failure, Message, decode
from ....channels.codec.copies import Copies
from ....channels.control.descriptors import Descriptor
from ....channels.executions import LocalGraph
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
from ...nodes.steps import VISIT
from ...observe.readings import COUNTERS_NAME, CounterFile, Reading
from ..assignment import Assignment, this_driver
from . import guard, main_thread, stacks
from .annotations import Annotations
from .arguments import Arguments
from .handover import Handover
from .thread_state import ThreadState
from .transfers import HALTED, Action, Slots, Transfers, failure_before, halt

#: A tick is a list of these. channels/_native/exec/result_table.h has the rule.
_PREDECESSOR = struct.Struct("QQ")
_OUR_FILES = __file__, inspect.getfile(Arguments), inspect.getfile(Handover)


class ActorExit(Exception):
    """A step asked for its actor to end."""


class Program:
    def __init__(
        self,
        instance: object,
        assignment: Assignment,
        constants: Sequence[Any],
        mesh: Mesh,
        report: Callable[[int, Failure], None],
        wake: Callable[[], None],
    ) -> None:
        """`report` gives the driver a failure at once, ahead of the channels. `wake` asks it to
        call this actor."""
        plan, channels = assignment.plan, assignment.channels
        self._instance = instance
        self._loading = f"loading its value in {plan.name}"
        self._channels = channels
        self.mesh = mesh
        self._environment = assignment.environment
        self._report = report
        self._driver = assignment.driver
        self._wake = wake
        self.serial_actor = assignment.environment.serial_actor(instance)
        self._is_counted = False
        self.uses_main_thread = getattr(instance, main_thread.OPTION, False) is True
        if self.uses_main_thread and self.serial_actor is None:
            raise ValueError(
                f"{plan.name} sets {main_thread.OPTION}, but it is async or has a max_concurrency "
                "above 1, so not even its calls run on the main thread"
            )
        self._handover = Handover(lambda: self.local.async_step(self.clock.received - 1))
        self._transfers = Transfers(mesh, assignment, self._fail, self.serial_actor, self._unlock)
        self._writers: list[EdgeWriter] = []
        self._readers: list[RingReader] = []
        self._arguments = Arguments(plan, constants, mesh)
        self._blank = self._arguments.blank
        self._operations = plan.operations
        self._final_writes = final_writes(plan.operations)
        self._stopping = Latch()
        self._arena = mesh.own_arena
        self.annotations = Annotations(assignment.profiler)
        actions = list(map(self._prepare, plan.operations))
        self._transfers.copy_before_waiting(plan.operations, actions)
        self._actions = self.annotations.around(actions, list(map(self._name, plan.operations)))
        self.stopped = False
        self.graph_id = assignment.graph_id
        #: For a tick that has been taken and not run: each graph that must come before it, with
        #: how many of its executions.
        self.predecessors: list[tuple[int, int]] | None = None
        self.notifier = mesh.notifier
        self.clock = mesh.ring_reader(channels[CLOCK].route)
        starts_by_reading = any(isinstance(first, Read) for first in plan.operations[:1])
        #: Ready when there is something to do. Waiting here, and not on the clock, spares an
        #: actor deep in a pipeline from being woken before its input exists.
        self.gate = self._readers[0] if starts_by_reading else self.clock
        self._open_executor()
        key = f"{assignment.driver}/{assignment.graph_id}"
        self.local: LocalGraph = LocalGraph(
            key, self._running_execution, self._is_in_step, self._count_finished
        )
        self._has_ticks_left = False

    def _running_execution(self) -> int | None:
        return self.clock.received - 1 if self.executor.is_running else None

    def _is_in_step(self) -> bool:
        return isinstance(self._current, Compute) and not self.is_queued

    def _count_finished(self) -> int:
        return Reading.parse(0, self.executor.read()).finished

    def _open_executor(self) -> None:
        self._counter_fd = Descriptor.opened(os.memfd_create, COUNTERS_NAME, os.MFD_CLOEXEC)
        self.counter_file = CounterFile(
            os.getpid(), self._counter_fd.fileno(), secrets.randbits(63)
        )
        readers = iter(self._readers)
        own = [next(readers) if isinstance(op, Read) else None for op in self._operations]
        self.executor = Executor(self.counter_file.fd, self.counter_file.token, own)

    def guard(self, on_state: Callable[[ThreadState], None]) -> None:
        """Before the first execution. `on_state` comes on the thread that runs them."""
        if (actor := self.serial_actor) is None:
            return
        is_own, operations = self._driver == this_driver(), self._operations
        modes, rooms = guard.modes_of(operations), guard.rooms_of(operations, self._writers)
        self.executor.guard(actor.lock, is_own, modes, rooms, on_state, self._on_swallowed)
        actor.add_graph(self._driver, is_own)
        self._is_counted = True

    def _unlock(self) -> None:
        self.executor.unlock()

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
        while self.mesh.waits_in_core and self.executor.serve(*serving):
            pass
        while self.mesh.wait((changed, self.gate)):
            self.clock.receive()
            self.executor.run_next(self.clock, self._actions, self._blank)

    @property
    def begun(self) -> int:
        return self.clock.received - (self.predecessors is not None)

    def stop(self) -> None:
        """For any thread. No further step begins."""
        self.stopped = True
        self._has_ticks_left |= self.clock.has_message
        self._stopping.set()
        self._handover.stop()
        self.executor.close()
        self._counter_fd.close()

    @property
    def _current(self) -> Operation | None:
        position = self.executor.current
        return None if position is None or not self._actions else self._operations[position]

    def _name(self, operation: Operation) -> str:
        if isinstance(operation, Compute):
            return operation.label
        if isinstance(operation, Free):
            return "freeing values"
        verb = "writing" if isinstance(operation, Write) else "reading"
        return f"{verb} {self._channels[operation.channel].label}"

    def activity(self) -> tuple[str, float] | None:
        """What the program is doing, and for how many seconds, for another thread to report."""
        operation, reading = self._current, Reading.parse(time.monotonic_ns(), self.executor.read())
        if operation is None:
            return None
        words = f"is {'running ' * isinstance(operation, Compute)}{self._name(operation)}"
        if reading.is_blocked and isinstance(operation, (Read, Write)):
            label = self._channels[operation.channel].label
            words = f"waits for {'room to send ' * isinstance(operation, Write)}{label}"
        return words, (reading.now_ns - reading.since_ns) / 1e9

    def stack(self, thread: int | None) -> str | None:
        elsewhere = self._handover.stack
        return elsewhere() if elsewhere else stacks.of_thread(thread)

    @property
    def is_queued(self) -> bool:
        return Reading.parse(0, self.executor.read()).is_queued

    @property
    def is_communicating(self) -> bool:
        return isinstance(self._current, (Send, Receive, CollectiveOp))

    @property
    def has_sent_references(self) -> bool:
        return any(writer.has_sent_references for writer in self._writers)

    def close(self) -> None:
        """Once no execution is running."""
        self.local.close(self._has_ticks_left or self.clock.received > self._count_finished())
        self._actions = ()
        self._blank.clear()
        self._handover.close()
        if self.serial_actor is not None and self._is_counted:
            self._is_counted = False
            self.serial_actor.remove_graph(self._driver, self._driver == this_driver())
        self.annotations.close()

    def _fail(self, error: BaseException, step: str, doing: str = "") -> Failure:
        failure = Failure.of(error, step, doing)
        self._report(self.clock.received - 1, failure)
        return failure

    def _fail_step(self, slots: Slots, step: Compute, error: BaseException) -> None:
        halt(slots, step.fills, self._fail(error, step.label))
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
            return self._transfers.collective(operation)
        return self._prepare_compute(operation)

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

        def fail(slots: Slots, error: BaseException) -> None:
            if self._environment.is_exit(error):
                raise ActorExit(operation.label) from None
            if self.stopped:
                raise RingClosed from None
            self._fail_step(slots, operation, _without_our_frames(error))

        def compute(slots: Slots) -> None:
            if self.stopped:
                raise RingClosed
            if (failure := failure_before(slots, uses)) is not None:
                self.local.on_step_failed(self.clock.received - 1, operation.label)
                return halt(slots, fills, failure)
            try:
                if only_slot is None:
                    _spread(call(slots), slots, results, operation.label)
                else:
                    slots[only_slot] = call(slots)
            except BaseException as error:
                fail(slots, error)

        def otherwise(slots: Slots, error: BaseException | None) -> None:
            return compute(slots) if error is None else fail(slots, error)

        args: Any = operation.args
        if only_slot is None or operation.after or not operation.takes_only_slots:
            return compute
        refused = Failure, Copies
        return _core.calling(method, args, only_slot, refused, self._stopping, otherwise) or compute

    def _method(self, name: str, concurrency_group: str = "") -> Callable[..., Any]:
        if name == VISIT:
            return lambda function, *args: function(self._method, *args)
        method = self._environment.method(self._instance, name)
        if self.uses_main_thread:
            assert self.serial_actor is not None
            return partial(self._handover.to_actors_thread, self.serial_actor, self._wake, method)
        loop = self._environment.event_loop(self._instance, name, concurrency_group)
        return method if loop is None else partial(self._handover.to_loop, loop, method)


def _spread(returned: Any, slots: Slots, results: tuple[int, ...], label: str) -> None:
    if len(results) == 1:
        slots[results[0]] = returned
        return
    if inspect.isgenerator(returned):
        returned = list(islice(returned, len(results) + 1))
    try:
        count = len(returned)
    except TypeError:
        count = None
    if count != len(results):
        found = f"one {type(returned).__name__}" if count is None else f"{count} values"
        raise ValueError(f"{label} has num_returns={len(results)}, but returned {found}")
    for slot, value in zip(results, returned, strict=True):
        slots[slot] = value


def _free(freed: tuple[int, ...], slots: Slots) -> None:
    for slot in freed:
        slots[slot] = None


def _without_our_frames(error: BaseException) -> BaseException:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename in _OUR_FILES:
        traceback = traceback.tb_next
    return BaseException.with_traceback(error, traceback)
