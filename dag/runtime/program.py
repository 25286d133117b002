"""One actor's part of one graph, ready to run.

Each operation of the plan becomes a closure over the execution's slots. Whatever goes wrong in
one becomes a Failure in its slots, so every channel gets one message for each execution.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

from ...channels.codec import Failure
from ...channels.edge import EdgeWriter
from ...channels.shm._core import RingClosed, RingReader
from ...channels.shm.mesh import Mesh
from ..compiler.plan import CLOCK, ActorPlan, ChannelPlan, Compute, Free, Operation, Read, Write
from ..nodes.patterns import assemble
from .cluster import ActorEnvironment

_Slots = list[Any]
_Action = Callable[[_Slots], None]

#: The async steps that are running. An event loop holds its tasks only weakly.
_tasks: set[object] = set()


class ActorExit(Exception):
    """A step asked for its actor to end."""


class Program:
    def __init__(
        self,
        instance: object,
        plan: ActorPlan,
        channels: Mapping[int, ChannelPlan],
        constants: Sequence[Any],
        mesh: Mesh,
        environment: ActorEnvironment,
        report: Callable[[int, Failure], None],
    ) -> None:
        """`report` gives the driver a failure at once, ahead of the channels."""
        self._instance = instance
        self._name = plan.name
        self._channels = channels
        self._mesh = mesh
        self._environment = environment
        self._report = report
        self._writers: list[EdgeWriter] = []
        self._readers: list[RingReader] = []
        self._blank: _Slots = [None] * plan.slots
        for slot, constant in zip(plan.constants, constants, strict=True):
            self._blank[slot] = constant
        self._actions = [(op, self._prepare(op)) for op in plan.operations]
        self._current: Operation | None = None
        self._async_outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self.stopped = False
        self.bell = mesh.bell
        self.clock = mesh.ring_reader(channels[CLOCK].route)
        #: Ready when there is something to do. Waiting here, and not on the clock, spares an
        #: actor deep in a pipeline from being woken before its input exists.
        self.gate = self._readers[0] if isinstance(plan.operations[0], Read) else self.clock

    def run_once(self) -> None:
        """Raises RingClosed if the graph has stopped."""
        self.clock.receive()
        slots = self._blank.copy()
        for self._current, action in self._actions:  # noqa: B020
            action(slots)
        self._current = None

    def stop(self) -> None:
        """For any thread. No further step begins. An async step that has begun goes on, as any
        call on its actor would, but the actor's other graphs no longer wait for it."""
        self.stopped = True
        self._async_outcomes.put((None, RingClosed()))

    def activity(self) -> str:
        """What the program is doing, for another thread to report."""
        operation = self._current
        if isinstance(operation, Compute):
            return f"is running {operation.label}"
        if isinstance(operation, Read):
            return f"waits for {self._channels[operation.channel].label}"
        if isinstance(operation, Write):
            return f"waits for room to send {self._channels[operation.channel].label}"
        return "is idle"

    def close(self) -> None:
        """Once no execution is running."""
        for writer in self._writers:
            writer.close()
        self._actions.clear()
        self._blank.clear()
        self._async_outcomes = SimpleQueue()  # drops a late result

    def _fail(self, error: BaseException, step: str, doing: str = "") -> Failure:
        failure = Failure.of(error, step, doing)
        self._report(self.clock.received - 1, failure)
        return failure

    def _prepare(self, operation: Operation) -> _Action:
        if isinstance(operation, Read):
            return self._prepare_read(operation)
        if isinstance(operation, Write):
            return self._prepare_write(operation)
        if isinstance(operation, Free):
            return partial(_free, operation.slots)
        return self._prepare_compute(operation)

    def _prepare_read(self, operation: Read) -> _Action:
        channel = self._channels[operation.channel]
        reader = channel.type.create_channel(channel.route, self._mesh).open_reader()
        self._readers.append(reader.ring)
        receive: Any = reader.ring.receive
        unpack, slot = reader.unpack, operation.slot

        def read(slots: _Slots) -> None:
            try:
                slots[slot] = unpack(receive())
            except RingClosed:
                raise
            except BaseException as error:
                slots[slot] = self._fail(error, channel.label, f"loading its value in {self._name}")

        return read

    def _prepare_write(self, operation: Write) -> _Action:
        channel = self._channels[operation.channel]
        writer = channel.type.create_channel(channel.route, self._mesh).open_writer()
        self._writers.append(writer)
        send, pack, slot = writer.ring.send, writer.pack, operation.slot

        def write(slots: _Slots) -> None:
            try:
                send(pack(slots[slot]))
            except RingClosed:
                raise
            except BaseException as error:
                if type(slots[slot]) is not Failure:
                    slots[slot] = self._fail(error, operation.label, "sending its result")
                try:
                    send(pack(slots[slot]))
                except MemoryError:
                    send(pack(Failure.brief(operation.label)))

        return write

    def _prepare_compute(self, operation: Compute) -> _Action:
        call = _caller(self._method(operation), operation)
        uses, fills, results = operation.uses, operation.fills, operation.results
        only_slot = fills[0] if len(fills) == 1 else None

        def compute(slots: _Slots) -> None:
            if self.stopped:
                raise RingClosed
            for slot in uses:
                if type(slots[slot]) is Failure:
                    return _fill(slots, fills, slots[slot])
            try:
                if only_slot is None:
                    _spread(call(slots), slots, results, operation.label)
                else:
                    slots[only_slot] = call(slots)
            except BaseException as error:
                if self._environment.is_exit(error):
                    raise ActorExit(operation.label) from None
                if self.stopped:
                    raise RingClosed from None
                _fill(slots, fills, self._fail(_without_our_frames(error), operation.label))

        return compute

    def _method(self, operation: Compute) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(self._instance, operation.method)
        loop = self._environment.event_loop(
            self._instance, operation.method, operation.concurrency_group
        )
        return method if loop is None else partial(self._call_on_loop, loop, method)

    def _call_on_loop(
        self,
        loop: asyncio.AbstractEventLoop,
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        async def run() -> None:
            if self.stopped:  # while the loop was busy
                return
            _tasks.add(task := asyncio.current_task())
            try:
                result = method(*args, **kwargs)
                outcomes.put((await result if inspect.iscoroutine(result) else result, None))
            except BaseException as error:  # SystemExit would otherwise stop the actor's loop
                outcomes.put((None, error))
            finally:
                _tasks.discard(task)

        outcomes = self._async_outcomes
        asyncio.run_coroutine_threadsafe(run(), loop)
        result, error = outcomes.get()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the traceback's cycle would hold the arguments
        return result


def _caller(method: Callable[..., Any], operation: Compute) -> Callable[[_Slots], Any]:
    args, kwargs = operation.args, operation.kwargs
    if kwargs or not all(type(arg) is int for arg in args):

        def call(slots: _Slots) -> Any:
            value_of = slots.__getitem__
            named = {name: assemble(arg, value_of) for name, arg in kwargs.items()}
            return method(*[assemble(arg, value_of) for arg in args], **named)

        return call
    if len(args) == 1:
        (only,) = args
        return lambda slots: method(slots[only])
    return lambda slots: method(*map(slots.__getitem__, args))


def _spread(returned: Any, slots: _Slots, results: tuple[int, ...], label: str) -> None:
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


def _fill(slots: _Slots, filled: tuple[int, ...], value: Any) -> None:
    for slot in filled:
        slots[slot] = value


def _free(freed: tuple[int, ...], slots: _Slots) -> None:
    _fill(slots, freed, None)


def _without_our_frames(error: BaseException) -> BaseException:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename == __file__:
        traceback = traceback.tb_next
    return BaseException.with_traceback(error, traceback)
