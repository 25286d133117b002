"""The graphs that run in this process, as far as named groups need to know them: which execution
a call is part of, and which executions have stopped short of their calls."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple
from weakref import WeakValueDictionary

__all__ = [
    "Execution",
    "LocalGraph",
    "Stop",
    "current_execution",
    "find_graph",
    "graphs_in_a_step",
    "has_named_groups",
    "listeners",
    "named_groups",
    "summary_of",
]

_SUMMARY_LENGTH = 500


class Stop(NamedTuple):
    """This process makes no more calls in the executions from `first` to `last`."""

    first: int
    last: float
    cause: str


class Execution(NamedTuple):
    graph: "LocalGraph"
    number: int

    def __str__(self) -> str:
        return f"execution {self.number} of a graph"

    @property
    def is_stopped(self) -> bool:
        return self.number <= self.graph.stop.last

    @property
    def is_over(self) -> bool:
        """Whether this process has made all the calls that it will make in it."""
        return self.is_stopped or self.number < self.graph.count_finished()

    def fail(self, cause: str) -> None:
        if not self.is_stopped:
            self.graph.halt(Stop(self.number, self.number, cause), has_failed=True)


#: They hear of each new `LocalGraph.stop`, on the thread that caused it, and must not raise.
listeners: set[Callable[["LocalGraph"], None]] = set()
#: Those with peers that this process has joined, whether or not they have formed yet.
named_groups: set[object] = set()
_by_key: "WeakValueDictionary[str, LocalGraph]" = WeakValueDictionary()
_open: "WeakValueDictionary[str, LocalGraph]" = WeakValueDictionary()
#: A peer that is slower to stop may yet ask about these.
_closed: deque["LocalGraph"] = deque(maxlen=1024)
#: Holds the execution of an async step. It is emptied for the tasks that outlive the step.
_async_step: ContextVar[list[Execution] | None] = ContextVar("async_step", default=None)


class LocalGraph:
    """`key` is the same on all the graph's actors. `running` gives the number of the execution
    whose step the calling thread is in, or None. `is_in_step` is about any thread."""

    def __init__(
        self,
        key: str,
        running: Callable[[], int | None],
        is_in_step: Callable[[], bool],
        count_finished: Callable[[], int],
    ) -> None:
        self.key, self.running = key, running
        self.is_in_step, self.count_finished = is_in_step, count_finished
        #: The latest.
        self.stop = Stop(0, -1, "")
        #: Why an execution last failed here, and when, by the wall clock.
        self.failure, self.failed_at = "", -math.inf
        _by_key[key] = _open[key] = self

    def halt(self, stop: Stop, has_failed: bool) -> None:
        if has_failed:
            self.failure, self.failed_at = stop.cause, time.time()
        self.stop = stop
        for listener in tuple(listeners):
            listener(self)

    def on_step_failed(self, number: int, label: str, error: BaseException | None = None) -> None:
        """With no error, the step was skipped."""
        what = "was skipped after an earlier failure"
        if error is not None:
            what = f"raised {summary_of(error)}"
        Execution(self, number).fail(f"the step {label} {what}")

    def close(self, is_cut_short: bool) -> None:
        finished = self.count_finished()
        _open.pop(self.key, None)
        if listeners or is_cut_short or self.failure:  # else no group has anything to learn
            _closed.append(self)
        self.running, self.is_in_step, self.count_finished = lambda: None, bool, lambda: finished
        self.halt(Stop(finished, math.inf, "the graph has stopped"), has_failed=is_cut_short)

    @contextmanager
    def async_step(self, number: int) -> Iterator[None]:
        """In the step's own task."""
        _async_step.set(step := [Execution(self, number)])
        try:
            yield
        finally:
            step.clear()


def summary_of(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:_SUMMARY_LENGTH]
    except BaseException:  # its `__str__` is the user's code
        return type(error).__name__


def has_named_groups() -> bool:
    return bool(named_groups)


def find_graph(key: str) -> LocalGraph | None:
    return _by_key.get(key)


def _open_graphs() -> list[LocalGraph]:
    """From a snapshot, as another thread may open or close one."""
    return [graph for reference in _open.valuerefs() if (graph := reference()) is not None]


def graphs_in_a_step() -> list[LocalGraph]:
    return [graph for graph in _open_graphs() if graph.is_in_step()]


def current_execution() -> Execution | None:
    for execution in _async_step.get() or ():
        return execution
    for graph in _open_graphs():
        if (number := graph.running()) is not None:
            return Execution(graph, number)
    return None


os.register_at_fork(after_in_child=listeners.clear)
os.register_at_fork(after_in_child=named_groups.clear)
