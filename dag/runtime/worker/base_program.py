"""What an actor's part of a graph has, whether the graph is ordered or not."""

import inspect
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from ....channels._native._core import Executor, Latch, RingReader, memfd_create
from ....channels.codec import Failure
from ....channels.control.descriptors import Descriptor
from ....channels.executions import LocalGraph
from ....channels.transport.base import EdgeWriter
from ....channels.transport.shm.mesh import Mesh
from ...compiler.plan import CollectiveOp, Compute, Free, Read, Receive, Send, Write
from ...errors import CompileError
from ...nodes.batching import batching_of
from ...nodes.steps import VISIT
from ...observe.readings import COUNTERS_NAME, CounterFile, Reading
from ..assignment import Assignment, this_driver
from . import main_thread, stacks
from .annotations import Annotations
from .handover import Handover
from .thread_state import ThreadState
from .transfers import Action, Slots

_RUNTIME = os.path.dirname(__file__) + os.sep


class ActorExit(Exception):
    """A step asked for its actor to end."""


class BaseProgram(ABC):
    """A subclass makes an action for each of `_operations`, and then calls `_open_executor`."""

    is_ordered: ClassVar[bool]
    #: Whether it shares its thread with no other graph.
    has_own_thread = False

    def __init__(
        self,
        instance: object,
        assignment: Assignment,
        mesh: Mesh,
        report: Callable[[int, Failure], None],
        wake: Callable[[], None],
    ) -> None:
        """`report` gives the driver a failure at once, ahead of the channels. `wake` asks it to
        call this actor."""
        plan = assignment.plan
        self._instance = instance
        self._loading = f"loading its value in {plan.name}"
        self._channels = assignment.channels
        self.mesh = mesh
        self.notifier = mesh.notifier
        self._environment = assignment.environment
        self._report = report
        self._driver = assignment.driver
        self.graph_id = assignment.graph_id
        self._wake = wake
        self.uses_communicators = bool(assignment.memberships)
        self.serial_actor = assignment.environment.serial_actor(instance)
        self._is_counted = False
        self.uses_main_thread = getattr(instance, main_thread.OPTION, False) is True
        if self.uses_main_thread and self.serial_actor is None:
            raise ValueError(
                f"{plan.name} sets {main_thread.OPTION}, but it is async or has a max_concurrency "
                "above 1, so not even its calls run on the main thread"
            )
        self._handover = Handover(self._step_context)
        self._writers: list[EdgeWriter] = []
        self._operations: Sequence[Any] = plan.operations
        self._actions: tuple[Action, ...] = ()
        self.stopped = False
        self._stopping = Latch()
        self._arena = mesh.own_arena
        self.annotations = Annotations(assignment.profiler)

    @property
    @abstractmethod
    def _execution(self) -> int:
        """The number of the execution that the executor is working on."""

    @abstractmethod
    def _modes_and_rooms(self) -> tuple[bytes, tuple[Any, ...]]:
        """For each operation, as guard.py describes."""

    @abstractmethod
    def _on_swallowed(self, slots: Any, position: int, error: BaseException) -> None:
        """The step at this position has returned, although something that it called has failed."""

    @abstractmethod
    def _is_cut_short(self) -> bool:
        """Whether the program has stopped with work left."""

    @abstractmethod
    def cancel(self, executions: Sequence[int]) -> None:
        """On the reactor's thread. They may have finished here, or not have arrived yet."""

    @abstractmethod
    def run_until(self, changed: Latch) -> None:
        """Serve this graph alone. Raises RingClosed if it has stopped."""

    def _step_context(self) -> AbstractContextManager[None]:
        return self.local.async_step(self._execution)

    def _running_execution(self) -> int | None:
        return self._execution if self.executor.is_running else None

    def _is_in_step(self) -> bool:
        return isinstance(self._current, Compute) and not self.is_queued

    def _count_finished(self) -> int:
        return Reading.parse(0, self.executor.read()).finished

    def _open_executor(self, readers: list[RingReader | None]) -> None:
        """`readers` has the ring that each operation reads, if any."""
        self._counter_fd = Descriptor.opened(memfd_create, COUNTERS_NAME)
        self.counter_file = CounterFile(
            os.getpid(), self._counter_fd.fileno(), secrets.randbits(63)
        )
        self.executor = Executor(self.counter_file.fd, self.counter_file.token, readers)
        key = f"{self._driver}/{self.graph_id}"
        self.local: LocalGraph = LocalGraph(
            key, self._running_execution, self._is_in_step, self._count_finished
        )

    def guard(self, on_state: Callable[[ThreadState], None]) -> None:
        """Before the first execution. `on_state` comes on the thread that runs them."""
        if (actor := self.serial_actor) is None:
            return
        is_own = self._driver == this_driver()
        modes, rooms = self._modes_and_rooms()
        self.executor.guard(actor.lock, is_own, modes, rooms, on_state, self._on_swallowed)
        actor.add_graph(self._driver, is_own)
        self._is_counted = True

    def _unlock(self) -> None:
        self.executor.unlock()

    def stop(self) -> None:
        """For any thread. No further step begins."""
        self.stopped = True
        self._stopping.set()
        self._handover.stop()
        self.executor.close()
        self._counter_fd.close()

    @property
    def _current(self) -> Any:
        position = self.executor.current
        return None if position is None or not self._actions else self._operations[position]

    def _name(self, operation: Any) -> str:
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
        self.local.close(self._is_cut_short())
        self._actions = ()
        self._handover.close()
        if self.serial_actor is not None and self._is_counted:
            self._is_counted = False
            self.serial_actor.remove_graph(self._driver, self._driver == this_driver())
        self.annotations.close()

    def _fail(self, error: BaseException, step: str, doing: str = "") -> Failure:
        failure = Failure.of(error, step, doing)
        self._report(self._execution, failure)
        return failure

    def _method(self, name: str, concurrency_group: str = "") -> Callable[..., Any]:
        if name == VISIT:
            return lambda function, *args: function(self._method, *args)
        method = self._environment.method(self._instance, name)
        check_batching(method, name, is_batched=False)
        if self.uses_main_thread:
            assert self.serial_actor is not None
            return partial(self._handover.to_actors_thread, self.serial_actor, self._wake, method)
        loop = self._environment.event_loop(self._instance, name, concurrency_group)
        return method if loop is None else partial(self._handover.to_loop, loop, method)


def check_batching(method: Callable[..., Any], label: str, is_batched: bool) -> None:
    """The driver cannot see the decorator if it cannot load the actor's class."""
    if (batching_of(method) is not None) != is_batched:
        raise CompileError(
            f"{label} is {'not ' * is_batched}batched in its actor, but the class that the driver "
            "has for that actor does not say so. Put @batched on the method in its class, and "
            "make that class importable in the driver"
        )


def spread(returned: Any, slots: Slots, results: tuple[int, ...], label: str) -> None:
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


def without_our_frames(error: BaseException) -> BaseException:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(_RUNTIME):
        traceback = traceback.tb_next
    return BaseException.with_traceback(error, traceback)
