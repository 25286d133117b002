"""Runs a batched step: keeps the calls that its block gathers, and gives each its own result.

channels/_native/exec/batches.c has the block's side.
"""

import asyncio
import inspect
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from time import monotonic_ns
from typing import Any, TypeAlias

from .....channels._native._core import Activation, Call, CallList, CallQueue
from ....compiler.plan import Compute
from ....nodes.batching import Batching
from ..arguments import Arguments
from ..base_program import spread
from ..transfers import Action, Slots
from .actions import Runtime, is_async
from .batch_results import Returned, Tracebacks, as_list, take_off, tracebacks_of
from .grouping import Group, Grouping, Problem, Rank
from .tasks import Step, StepTask

#: For `Mailbox.run_batch`.
Outcomes: TypeAlias = list[tuple[Activation, Slots, Action | None]]

#: The longest that a batch waits for the rest of what has begun to arrive, after its last call.
_ARRIVAL_NS = 2_000_000


@dataclass(frozen=True)
class BatchedStep:
    block: int
    #: Of its Compute, among the actor's operations.
    position: int
    operation: Compute
    arguments: Arguments
    #: None for a collective.
    batching: Batching | None
    method: Callable[..., Any]
    #: Where it runs, if the actor is async.
    step: Step | None = None


class Batcher:
    """For the scheduler's thread."""

    #: Whether a pause or a cancellation can stop a batch that has been chosen.
    _may_stop = True

    def __init__(self, runtime: Runtime, own: BatchedStep) -> None:
        self._runtime, self._mailbox, self._own = runtime, runtime.mailbox, own
        self._block, operation = own.block, own.operation
        block = runtime.plan.blocks[own.block]
        assert block.batch is not None
        self._label, self._is_in_loop = block.label, block.loop is not None
        max_size = math.inf if own.batching is None else block.batch.max_size
        #: How many batches have had each number of calls.
        self.sizes: Counter[int] = Counter()
        #: How many had no room for another call.
        self.full = 0
        self._names, self._positional = tuple(operation.kwargs), len(operation.args)
        flat = replace(operation, args=(*operation.args, *operation.kwargs.values()), kwargs={})
        self._arguments_in = own.arguments.as_tuple(flat)
        self._size = own.batching.size if own.batching else None
        self._key = own.batching.key if own.batching else None
        is_plain = self._size is None and self._key is None and block.joint is None
        self._grouping = Grouping(own.block, max_size, block.batch.max_wait, is_plain)
        self.waiting = CallList(self._mailbox, own.block)
        #: Of the call that is being gathered.
        self._load_problem: Problem | None = None
        #: None once the calls have changed.
        self._groups: list[Group] | None = None
        self._held_below = 0
        self._running: dict[StepTask, list[Call]] = {}
        #: A sync method may reuse its output, so its next batch waits until that has been sent.
        self._places = own.step.max_concurrency if own.step and is_async(own.method) else 1
        lookahead = self._mailbox.max_items if self._size else block.batch.max_size
        self._mailbox.batch(own.block, lookahead)

    # Gathering.

    def on_load_error(self, problem: Problem) -> None:
        self._load_problem = self._load_problem or problem

    def gather(self, slots: Slots) -> None:
        """The action in the place of the step's own."""
        call, doing = self.waiting.keep((), self._on_close), ""
        self._groups = None
        if self._load_problem is None:
            try:
                call.args = self._arguments_in(slots)
                if self._size is not None:
                    doing = "finding its size"
                    call.size = _checked_size(self._apply(self._size, call.args))
                if self._key is not None:
                    doing = "finding its key"
                    call.key = _Key(self._apply(self._key, call.args))
                return
            except BaseException as error:
                self._load_problem = Problem(error, self._label, doing)
        call.problem, self._load_problem = self._load_problem, None
        call.key, call.args = object(), tuple(slots)

    def _apply(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not self._names:
            return function(*args)
        named = zip(self._names, args[self._positional :], strict=True)
        return function(*args[: self._positional], **dict(named))

    def _on_close(self, queue: CallQueue) -> None:
        self.waiting.remove(queue.calls)
        self._groups = None
        if not queue.is_busy:
            return self._finish_closing(queue)
        for task, calls in tuple(self._running.items()):
            if self._may_stop and not task.is_closed and all(one.queue.then for one in calls):
                task.close(partial(self._on_task_closed, task))

    def _finish_closing(self, queue: CallQueue) -> None:
        then, queue.then = queue.then, None
        self._mailbox.garbage.extend((call.args, call.problem) for call in queue.calls)
        for call in queue.calls:
            call.args, call.key, call.problem = (), None, None
        queue.calls.clear()
        if then is not None:
            then()

    # Choosing.

    def look_again(self) -> None:
        """After anything that may have held, released or stopped some calls."""
        self._groups = None

    def next_batch(self) -> tuple[Group | None, int | None]:
        """The batch that is due, or else when one may be, in monotonic ns."""
        if self._groups is None:
            self._groups = self._candidates()
        return self._first_due(self._groups) if self._groups else (None, None)

    def _first_due(self, groups: list[Group]) -> tuple[Group | None, int | None]:
        now, is_receiving, times = monotonic_ns(), self._mailbox.is_receiving, []
        for group in groups:
            due_ns = group.due_ns
            if is_receiving and not group.is_full:
                due_ns = max(due_ns, max(call.added_ns for call in group.calls) + _ARRIVAL_NS)
            if due_ns <= now:
                return group, None
            times.append(due_ns)
        return None, min(times, default=None)

    def _candidates(self) -> list[Group]:
        self._held_below = self._mailbox.held_below
        groups = self._grouping.all_groups(self.waiting, self._held_below)
        if not self._running:
            return groups
        is_held = self._runtime.tasks.is_held
        keys = [own[0].key for task, own in self._running.items() if not is_held(task.activation)]
        if len(keys) >= self._places:
            return [one for one in groups if one.calls[0].problem]
        # Were each call to start a batch at once, an async step would never get a larger one.
        running = set(keys)
        return [one for one in groups if one.is_full or one.calls[0].key not in running]

    # Running.

    def run(self, group: Group, first_rank: Callable[[], Rank]) -> None:
        """`first_rank` gives the first of all that is ready on this actor."""
        self._under_lock(group.calls[0], self._run_next, gathers=True)

    def _under_lock(
        self, first: Call, step: Callable[[Outcomes], None], ns: int = 0, gathers: bool = False
    ) -> None:
        place = self._block, self._own.position, first.queue.activation.number, first.item
        self._mailbox.run_batch(*place, self._runtime.annotated(step, self._label), ns, gathers)

    def _run_next(self, outcomes: Outcomes) -> None:
        """More calls may have come, or some have been cancelled, since the batch was chosen."""
        if self._mailbox.events or self._mailbox.held_below != self._held_below:
            self._groups = None
        if (group := self.next_batch()[0]) is not None:
            self.full += group.is_full and group.calls[0].problem is None
            self._begin(group.calls, outcomes)

    def _begin(self, calls: list[Call], outcomes: Outcomes) -> None:
        self.waiting.remove(calls)
        self._groups = None
        if (problem := calls[0].problem) is not None:
            self._mailbox.garbage.append(calls[0].args)
            calls[0].args, calls[0].key, calls[0].problem = (), None, None
            return self._fail(calls, problem, outcomes)
        self.sizes[len(calls)] += 1
        if self._own.step is not None:
            return self._start(calls)
        try:
            results = self._apply(self._own.method, _columns(_take_arguments(calls)))
        except BaseException as error:
            return self._fail(calls, Problem(error, self._label), outcomes)
        self._split(calls, Returned(results), outcomes)

    def _split(self, calls: list[Call], returned: Returned, outcomes: Outcomes) -> None:
        try:
            results = as_list(returned.results, len(calls), self._label)
        except Exception as error:
            return self._fail(calls, Problem(error.with_traceback(None), self._label), outcomes)
        places = self._own.operation.results
        for index in self.waiting.take_out(calls, outcomes, results, places):
            (activation, slots, _), fault = outcomes[index], results[index]
            if not isinstance(fault, BaseException):
                try:
                    spread(results[index], slots, places, self._label)
                    continue
                except Exception as error:
                    fault = error.with_traceback(None)
            fail = self._failing(Problem(fault, self._label), returned.tracebacks.get(index))
            outcomes[index] = activation, slots, fail

    def _fail(self, calls: list[Call], problem: Problem, outcomes: Outcomes) -> None:
        self.waiting.take_out(calls, outcomes)
        fail = self._failing(problem)
        outcomes[:] = [(activation, slots, fail) for activation, slots, _ in outcomes]

    def _failing(self, problem: Problem, taken_off: Tracebacks | None = None) -> Action:
        """Reporting an error may take its traceback, which the batch's other calls need too."""
        tracebacks = taken_off or tracebacks_of(problem.error)
        if self._is_in_loop:  # its frames may be all that holds the loop's state
            self._mailbox.garbage.append((problem, tracebacks))

        def fail(_: Slots) -> None:
            try:
                if not self._mailbox.activation.is_finished(self._block):
                    for error, traceback in tracebacks:
                        BaseException.with_traceback(error, traceback)
                    self._runtime.failures.fail(*problem)
            finally:
                if taken_off or self._is_in_loop:
                    take_off(tracebacks)

        return fail

    def on_swallowed(self, outcomes: Outcomes, error: BaseException) -> None:
        """The step has returned, although something that it called has failed."""
        fail = self._failing(Problem(error, self._label))
        outcomes[:] = [(activation, slots, own or fail) for activation, slots, own in outcomes]

    # On an async actor.

    def _start(self, calls: list[Call]) -> None:
        assert self._own.step is not None
        ran: list[Call] = []
        task = StepTask(self._own.step, partial(self._call, calls, _take_arguments(calls), ran), [])
        task.may_be_held, self._running[task] = self._may_stop, calls
        for one in calls:
            one.queue.is_busy = True
        oldest = min(calls, key=lambda one: one.queue.activation.number)  # which a pause holds
        task.priority = -calls[0].level
        task.start(oldest.queue.activation, self._block, oldest.item, partial(self._on_result, ran))

    async def _call(self, calls: list[Call], rows: list[Any], ran: list[Call]) -> Any:
        """On the event loop. It leaves out the calls that were cancelled while it waited for that,
        or for a place, and puts the others in `ran`."""
        wanted = [not (self._may_stop and call.queue.then) for call in calls]
        ran += compress(calls, wanted)
        if not ran:  # the task is being closed
            raise asyncio.CancelledError
        columns = _columns(compress(rows, wanted))
        rows.clear()
        returned = self._apply(self._own.method, columns)
        del columns
        returned = await returned if inspect.iscoroutine(returned) else returned
        # The next batch may refill the list.
        return Returned(returned[:] if type(returned) is list else returned)

    def _on_result(
        self,
        ran: list[Call],
        task: StepTask,
        held: list[Any],
        error: BaseException | None,
        took_ns: int,
    ) -> None:
        self._runtime.tasks.errors.pop(task, None)
        if self._is_in_loop or error is not None:  # for the event loop to free
            self._mailbox.garbage.append((held, error))
        if task.is_closed:
            if error is not None and not isinstance(error, asyncio.CancelledError):
                self._runtime.failures.fail_late(task.activation, error, self._label)
            return
        calls = self._running.pop(task)

        def give(outcomes: Outcomes) -> None:
            if error is not None:
                return self._fail(ran or calls, Problem(error, self._label), outcomes)
            self._split(ran, held[0] if self._is_in_loop else held.pop(), outcomes)

        self._under_lock(calls[0], give, took_ns)
        self._release(calls)

    def _on_task_closed(self, task: StepTask) -> None:
        self._release(self._running.pop(task))

    def running(self) -> dict[StepTask, list[Call]]:
        """For any thread."""
        return self._running.copy()

    def _release(self, calls: list[Call]) -> None:
        self._groups = None
        for call in calls:
            call.queue.is_busy = False
            if call.queue.then is not None:
                self._finish_closing(call.queue)

    def close(self) -> None:
        """Once the graph has stopped."""
        for queue in {call.queue for call in chain(self.waiting, *self._running.values())}:
            self.waiting.remove(queue.calls)
            queue.then = None
            self._finish_closing(queue)
        self._running.clear()
        self._groups = None


class Batchers(dict[int, Batcher]):
    """Those of one graph on one actor, by block."""

    def first(self) -> tuple[tuple[Rank, Batcher, Group] | None, float | None]:
        """The batch that goes first, and else the seconds until one may be due."""
        best, times = None, []
        for batcher in self.values():
            group, due_ns = batcher.next_batch()
            if group is not None and (best is None or group.rank < best[0]):
                best = group.rank, batcher, group
            elif due_ns is not None:
                times.append(due_ns)
        if best is not None or not times:
            return best, None if best is None else 0
        return None, max(0, min(times) - monotonic_ns()) / 1e9

    def look_again(self) -> None:
        for batcher in self.values():
            batcher.look_again()


class _Key:
    """Does all that can fail at once. Keys that cannot be compared differ."""

    __slots__ = ("_hash", "_value")

    def __init__(self, value: Any) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        try:
            return self._value is other._value or bool(self._value == other._value)
        except Exception:
            return False


def _checked_size(size: Any) -> float:
    if type(size) is not int and not isinstance(size, numbers.Real):
        raise TypeError(f"size() must return a number, not {type(size).__name__}")
    if not float(size) >= 0:
        raise ValueError(f"size() must return 0 or more, not {size!r}")
    return float(size)


def _take_arguments(calls: list[Call]) -> list[Any]:
    rows = [call.args for call in calls]
    for call in calls:
        call.args = ()
    return rows


def _columns(rows: Iterable[Sequence[Any]]) -> list[list[Any]]:
    return list(map(list, zip(*rows, strict=True)))
