"""Turns a block's operations into actions over its slots."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from .....channels._native import _core
from .....channels._native._core import Activation, Latch, Mailbox, RingClosed
from .....channels.codec import Bundle, Failure, Message
from .....channels.codec.copies import Copies
from .....channels.codec.values import ATOMS
from .....channels.transport.shm.mesh import Mesh
from ....compiler.mailbox import Block, Iterate, Kind, MailboxPlan, PortMode, Put, Scope, Take
from ....compiler.plan import ActorPlan, Compute, Write
from ....errors import CompileError
from ...keys import hash_key
from ..arguments import Arguments
from ..base_program import spread
from ..transfers import Action, Slots
from .admission import Admission
from .edges import Edges, relaying
from .failures import Failures
from .generators import EXHAUSTED, AsyncGenerator, SyncGenerator, items_of
from .grouping import Problem
from .iterators import StreamIterator
from .joints import Run, Turns
from .tasks import Step, StepTask, Tasks


class Runtime(Protocol):
    """What the actions need of their program."""

    plan: MailboxPlan
    scopes: tuple[Scope, ...]
    mailbox: Mailbox
    edges: Edges
    tasks: Tasks
    failures: Failures
    turns: Turns
    uses_main_thread: bool
    admissions: dict[int, Admission]
    stopping: Latch
    loading: str

    def method(self, operation: Compute) -> Callable[..., Any]:
        """As it is, wherever it has to be called."""

    def async_step(self, operation: Compute | None) -> Step | None:
        """Where this method runs, or with None any other, if the actor is async."""

    def as_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """On the main thread, if the steps run there."""

    def annotated(self, action: Action, label: str) -> Action:
        """Named for other profilers."""

    def in_turn(self, turn: int) -> AbstractContextManager[None]:
        """Around an async step in lockstep."""


def arguments_of(
    block: Block, actor: ActorPlan, constants: Mapping[int, Any], mesh: Mesh
) -> Arguments:
    assert actor.mailbox is not None
    operations, ports = tuple(actor.operations[at] for at in block.operations), actor.mailbox.ports
    own = [constants[key] for key in block.constants.values()]
    if block.kind is Kind.FORWARD:  # they become state or results, which may be changed
        own = [one if type(one) in ATOMS else Copies(Bundle.of(one).open) for one in own]
    takes = (one for one in operations if isinstance(one, Take))
    held = [take.slot for take in takes if ports[take.port].mode is PortMode.HELD]
    return Arguments(
        ActorPlan(actor.name, block.slots, block.constants, operations), own, mesh, held
    )


def is_async(method: Callable[..., Any]) -> bool:
    """The driver cannot tell for an actor that another process has made."""
    bodies = method, inspect.unwrap(method)
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in bodies)


def _keeping(garbage: list[Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What may be a loop's state goes with the garbage, which the step's own thread frees."""
    garbage.append((args, kwargs))
    try:
        garbage.append(result := method(*args, **kwargs))
    except BaseException as error:
        garbage.append(error)
        raise
    return result


class BlockActions:
    def __init__(self, runtime: Runtime, number: int, actor: ActorPlan, arguments: Arguments):
        self._runtime, self._number, self.arguments = runtime, number, arguments
        self._mailbox = runtime.mailbox
        self._block = block = runtime.plan.blocks[number]
        self._operations = [actor.operations[at] for at in block.operations]
        #: Of its Compute, among the actor's operations.
        self.position = next(
            (at for at in block.operations if isinstance(actor.operations[at], Compute)), 0
        )
        #: A batched block fails an item only in its turn, after the calls before it.
        self.on_load_error: Callable[[Problem], None] = lambda one: runtime.failures.fail(*one)
        self._iterators = [one.slot for one in self._operations if isinstance(one, Iterate)]

    def actions(self, compute: Callable[[Compute], Action]) -> Iterator[Action]:
        for operation in self._operations:
            if isinstance(operation, Take):
                yield self._taking(operation)
            elif isinstance(operation, Iterate):
                yield self._iterating(operation)
            elif isinstance(operation, (Put, Write)):
                yield self._putting(operation)
            else:
                assert isinstance(operation, Compute)
                yield compute(operation)

    def _taking(self, take: Take) -> Action:
        runtime, port = self._runtime, self._runtime.plan.ports[take.port]
        load = runtime.edges.load_held if port.mode is PortMode.HELD else runtime.edges.load
        if self._number in runtime.edges.relays:
            load = partial(relaying, load)

        def fail(_: Slots, error: BaseException) -> None:
            self.on_load_error(Problem(error, port.label, runtime.loading))

        return _core.taking(self._mailbox, take.port, load, take.slot, fail)

    def _iterating(self, iterate: Iterate) -> Action:
        runtime, port = self._runtime, self._runtime.plan.blocks[iterate.block].ports[-1]

        def make(slots: Slots) -> None:
            reading = self._mailbox.activation, iterate.block, port
            slots[iterate.slot] = StreamIterator(runtime.tasks, *reading, runtime.edges.load)

        return make

    def _putting(self, operation: Put | Write) -> Action:
        runtime, slot, label = self._runtime, operation.slot, self._block.label
        if isinstance(operation, Put):
            edge, writer = operation.edge, None
            pack: Any = runtime.edges.snapshot if operation.copies else None
            if pack is not None and operation.is_for_collectives:
                from ..collectives.descriptions import Describer  # only now, as it imports NumPy

                pack = partial(Describer().snapshot, pack)
            if pack is not None and self._number in runtime.edges.relays:
                pack = partial(relaying, pack)
        else:
            edge, writer = runtime.edges.writers[operation.channel]
            pack = writer.pack

        def fail(_: Slots, error: BaseException, unsent: Message = b"") -> None:
            if writer is not None:
                writer.withdraw(unsent)
            runtime.failures.fail(error, label, "sending its result")

        writes = [one for one in self._operations if isinstance(one, (Put, Write))]
        is_last = operation is [one for one in writes if one.slot == slot][-1]
        if lends := bool(writer and writer.is_plain and is_last):
            writer.ring.takes_loans = True  # type: ignore[union-attr]
        return _core.putting(self._mailbox, edge, pack, slot, fail, (slot,) if lends else ())

    def step(self, operation: Compute) -> Action:
        """For a block that is in no joint."""
        kind, runtime = self._block.kind, self._runtime
        if self._iterators and not (
            is_async(runtime.method(operation)) and runtime.async_step(operation)
        ):
            raise CompileError(
                f"{operation.label} takes an iterator, so it must be an `async def`; a sync step "
                "would block its actor. Give it the stream itself, or stream.collect()"
            )
        if kind is Kind.CALL:
            if (step := runtime.async_step(operation)) is not None:
                return self._starting(step, runtime.method(operation), operation)
            return self.calling(self.sync_method(operation), operation)
        if kind is Kind.OPEN:
            return self._opening(operation)
        if kind is Kind.ADVANCE:
            return self._advancing(operation)
        if kind is Kind.ENTER:
            return self._entering()
        return self.calling(self._builtin(), operation)

    def sync_method(self, operation: Compute) -> Callable[..., Any]:
        runtime, method = self._runtime, self._runtime.method(operation)
        if runtime.uses_main_thread and self._block.loop is not None:
            method = partial(_keeping, self._mailbox.garbage, method)
        return runtime.as_step(method)

    def calling(self, function: Callable[..., Any], operation: Compute) -> Action:
        call, results, label = (
            self.arguments.caller(function, operation),
            operation.results,
            self._block.label,
        )

        def compute(slots: Slots) -> None:
            try:
                value = call(slots)
                if results:
                    spread(value, slots, results, label)
            except BaseException as error:
                self._runtime.failures.fail(error, label)

        def otherwise(slots: Slots, error: BaseException | None) -> None:
            return compute(slots) if error is None else self._runtime.failures.fail(error, label)

        args: Any = operation.args
        if len(results) != 1 or not operation.takes_only_slots:
            return compute
        refused, stopping = (Failure, Copies), self._runtime.stopping
        return _core.calling(function, args, results[0], refused, stopping, otherwise) or compute

    def _builtin(self) -> Callable[..., Any]:
        block, mailbox, runtime = self._block, self._mailbox, self._runtime
        partner, max_turns = block.partner, runtime.scopes[block.scope].max_turns

        def repeat(until: Any = False) -> None:
            if until or mailbox.item + 1 == max_turns:
                mailbox.verdict = _core.VERDICT_ENDED

        def each(value: Any) -> Any:
            items, step = items_of(value, block.label), runtime.async_step(None)
            is_lazy = hasattr(items, "__next__") or hasattr(items, "__aiter__")
            if step is not None and is_lazy:  # it may run the actor's code
                return AsyncGenerator(step, lambda: items, [])
            return SyncGenerator(lambda: items)

        def keep(item: Any) -> None:
            assert partner is not None
            if (items := mailbox.activation.memo(partner)) is None:
                mailbox.activation.memo(partner, items := [])
            if block.kind is Kind.LAST:
                items.clear()
            items.append(item)

        def emit() -> Any:
            items = mailbox.activation.memo(self._number, None) or []
            if partner is None or runtime.plan.blocks[partner].kind is Kind.COLLECT:
                return None if partner is None else items
            if not items:
                raise ValueError("the stream is empty, so it has no last item")
            return items[0]

        builtins: dict[Kind, Callable[..., Any]] = {
            Kind.REPEAT: repeat,
            Kind.EACH: each,
            Kind.COLLECT: keep,
            Kind.LAST: keep,
            Kind.EMIT: emit,
            Kind.TEST: bool,
            Kind.KEY: hash_key,
            Kind.FORWARD: lambda value: value,
        }
        return builtins[block.kind]

    def _entering(self) -> Action:
        mailbox = self._mailbox
        admission = self._runtime.admissions.get(self._block.loop or 0)

        def enter(slots: Slots) -> None:
            activation = mailbox.activation
            later = partial(activation.resume, self._number, self.position, id, slots, 0)
            if admission is not None and not admission.try_enter(
                activation.number, activation.priority, later
            ):
                mailbox.verdict = _core.VERDICT_SUSPENDED

        return enter

    def _binding(self, method: Callable[..., Any], operation: Compute) -> Callable[[Slots], Any]:
        """Gives the call with its arguments, to be made later."""
        return self.arguments.caller(partial(partial, method), operation)

    def _opening(self, operation: Compute) -> Action:
        runtime = self._runtime
        bind = self._binding(runtime.method(operation), operation)
        step, (result,) = runtime.async_step(operation), operation.results

        def open_generator(slots: Slots) -> None:
            try:
                call, iterators = bind(slots), [slots[slot] for slot in self._iterators]
            except Exception as error:
                return runtime.failures.fail(error, operation.label)
            slots[result] = AsyncGenerator(step, call, iterators) if step else SyncGenerator(call)

        return open_generator

    def _advancing(self, operation: Compute) -> Action:
        mailbox, number, runtime = self._mailbox, self._number, self._runtime
        source: Any = operation.args[0]
        (result,), advance = operation.results, runtime.as_step(SyncGenerator.advance)

        def store(item: Any, slots: Slots) -> None:
            if item is EXHAUSTED:
                mailbox.activation.memo(number, None)
                mailbox.verdict = _core.VERDICT_EXHAUSTED
            slots[result] = item

        on_result = partial(self._on_result, store)

        def take_item(slots: Slots) -> None:
            generator = slots[source]
            if not generator.has_begun:
                mailbox.activation.memo(number, generator)
            if type(generator) is AsyncGenerator:
                mailbox.verdict = _core.VERDICT_SUSPENDED
                return generator.start(mailbox.activation, number, mailbox.item, on_result)
            generator.has_begun = True
            try:
                store(advance(generator), slots)
            except BaseException as error:
                runtime.failures.fail(error, operation.label)

        return take_item

    def _starting(self, step: Step, method: Callable[..., Any], operation: Compute) -> Action:
        mailbox, number, bind = self._mailbox, self._number, self._binding(method, operation)
        on_result = partial(self._on_result, partial(self._store, operation))

        def start(slots: Slots) -> None:
            try:
                task = StepTask(step, bind(slots), [slots[slot] for slot in self._iterators])
            except Exception as error:
                return self._runtime.failures.fail(error, operation.label)
            slots[:] = self.arguments.blank  # so that the task is the last to hold its arguments
            mailbox.activation.memo(number, task)
            mailbox.verdict = _core.VERDICT_SUSPENDED
            task.start(mailbox.activation, number, mailbox.item, on_result)

        return start

    def _store(self, operation: Compute, value: Any, slots: Slots) -> None:
        self._mailbox.activation.memo(self._number, None)
        spread(value, slots, operation.results, operation.label)

    def entering(self, action: Action) -> Run:
        """For a joint that runs on the scheduler's thread."""

        def run(activation: Activation, slots: Slots, turn: int, then: Callable[[], None]) -> None:
            resuming = self._number, self.position, action, slots, 0
            self._runtime.turns.finish(turn, activation.resume, *resuming)
            then()

        return run

    def entering_async(self, step: Step, operation: Compute) -> Run:
        """Its peers would wait for it, so neither a pause nor a cancellation stops the step."""
        runtime, store = self._runtime, partial(self._store, operation)
        call = self.arguments.caller(runtime.method(operation), operation)

        async def in_turn(slots: Slots, turn: int) -> Any:
            with runtime.in_turn(turn):
                result = call(slots)
                return await result if inspect.iscoroutine(result) else result

        def on_result(turn: int, then: Callable[[], None], *outcome: Any) -> None:
            runtime.turns.finish(turn, self._on_result, store, *outcome)
            then()

        def run(activation: Activation, slots: Slots, turn: int, then: Callable[[], None]) -> None:
            task = StepTask(step, partial(in_turn, slots.copy(), turn), [])
            slots.clear()  # so that the task is the last to hold its arguments
            task.may_be_held, item = False, activation.progress(self._number)[1]
            task.start(activation, self._number, item, partial(on_result, turn, then))

        return run

    def _on_result(
        self,
        store: Callable[[Any, Slots], None],
        task: StepTask,
        held: list[Any],
        error: BaseException | None,
        took_ns: int,
    ) -> None:
        runtime, activation, block = self._runtime, task.activation, self._block
        runtime.tasks.errors.pop(task, None)
        if error is None and task.iterators:
            error = next((one.load_error for one in task.iterators if one.load_error), None)
        is_last = block.kind is Kind.CALL or error is not None or held[0] is EXHAUSTED
        failures = [one.failure for one in task.iterators if one.failure and is_last]

        def finish(slots: Slots) -> None:
            if failures:  # whatever the step has made of it
                return activation.stop(self._number, 0, failures[0].message)
            if error is not None:
                return runtime.failures.fail(error, block.label)
            try:
                store(held[0] if block.loop is not None else held.pop(), slots)
            except RingClosed:
                raise
            except Exception as problem:
                runtime.failures.fail(problem, block.label)

        if not activation.is_finished(self._number):
            slots = self.arguments.blank.copy()
            activation.resume(self._number, self.position, finish, slots, took_ns)
            # An error of the step's own makes the driver close them.
            for iterator in task.iterators if is_last and (error is None or failures) else ():
                # One that has been read to its end must not cut a loop's last turn short.
                has_ended = activation.ending(runtime.plan.blocks[iterator.block].ports[-1]) is True
                if not has_ended and not activation.is_finished(iterator.block):
                    runtime.failures.leave(activation, iterator.block)
        elif error is not None and not failures and not isinstance(error, asyncio.CancelledError):
            runtime.failures.fail_late(activation, error, block.label)
        if held or error is not None:  # they may be all that holds a loop's state
            self._mailbox.garbage.append((held, error))
