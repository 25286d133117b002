"""The thread in an actor that runs all of one driver's graphs, in the order of submission."""

import copy
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

from ....channels._native import _core
from .program import Program
from .thread_state import ThreadState


class ScheduledGraph(Protocol):
    """A graph on a loop. The callbacks must not raise. `on_crash` may come on any thread."""

    program: Program

    def on_crash(self, error: BaseException) -> None: ...

    def on_removed(self) -> None:
        """None of its steps is running, and none will."""


class Scheduler:
    _lock = threading.Lock()
    _by_driver: dict[str, "Scheduler"] = {}  # noqa: RUF012

    @classmethod
    def admit(cls, driver: str, graph: ScheduledGraph) -> "Scheduler":
        """Call on the actor's own thread, whose state a new loop takes on."""
        with cls._lock:
            loop = cls._by_driver.get(driver)
            if loop is None:
                loop = cls(driver)
                args, name = (ThreadState(),), "tensorwire-steps"
                thread = threading.Thread(target=loop._main, args=args, name=name, daemon=True)
                thread.start()
                loop._thread = thread.ident
                cls._by_driver[driver] = loop
            if loop._stuck is not None:
                raise copy.copy(loop._stuck)
            loop._graphs.append(graph)
            loop._disturb()
            return loop

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._thread: int | None = None
        self._graphs: list[ScheduledGraph] = []
        self._changed = _core.Latch()
        self._running: ScheduledGraph | None = None
        #: Why the thread may never come back, until it does.
        self._stuck: Exception | None = None

    def remove(self, graph: ScheduledGraph) -> None:
        with self._lock:
            graph.program.stop()
            self._disturb()

    def _disturb(self) -> None:
        self._changed.set()
        for graph in self._graphs:
            graph.program.notifier.interrupt()

    def is_clear_of_stopped_graphs(self) -> bool:
        """Whether the thread has left the communicators of every graph that has stopped."""
        running = self._running
        return running is None or not (running.program.stopped and running.program.is_communicating)

    def declare_stuck(self, graph: ScheduledGraph, error: Exception) -> None:
        """Fail the other graphs, and refuse new ones, which would wait behind this one."""
        with self._lock:
            if graph not in self._graphs:
                return
            self._stuck = error
            others = [other for other in self._graphs if other is not graph]
        for other in others:
            other.on_crash(error)

    def activity_elsewhere(self, graph: ScheduledGraph) -> tuple[str, float] | None:
        running = self._running
        return None if running is None or running is graph else running.program.activity()

    def stack(self) -> str | None:
        running = self._running
        is_at_work = running is not None and running.program.executor.current is not None
        return running.program.stack(self._thread) if running and is_at_work else None

    def _main(self, state: ThreadState) -> None:
        try:
            state.run(self._run)
        except BaseException as error:  # no one graph's fault, so they all end
            while graphs := self._take_stock():
                for graph in graphs:
                    graph.program.stop()
                    graph.on_crash(error)

    def _run(self) -> None:
        while graphs := self._take_stock():
            serve: Callable[[list[ScheduledGraph], _core.Latch], None]
            if len(graphs) == 1:
                serve = self._serve_one
            else:
                serve = self._serve_in_turn if graphs[0].program.is_remote else self._serve_in_order
            try:
                serve(graphs, self._changed)
            except BaseException as error:
                if self._running is None:
                    raise
                self._running.program.stop()
                if not isinstance(error, _core.RingClosed):
                    self._running.on_crash(error)
            self._running = None
            del graphs

    def _take_stock(self) -> list[ScheduledGraph]:
        with self._lock:
            stopped = [graph for graph in self._graphs if graph.program.stopped]
            self._graphs = [graph for graph in self._graphs if graph not in stopped]
            self._changed, self._stuck = _core.Latch(), None
            graphs = list(self._graphs)
            if not graphs and self._by_driver.get(self._driver) is self:
                del self._by_driver[self._driver]
        for graph in stopped:
            graph.on_removed()
        return graphs

    def _serve_one(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        """A second graph sets the latch before its driver can execute it, so none is overtaken."""
        self._running = graphs[0]
        graphs[0].program.run_until(changed)

    def _serve_in_turn(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        """For a driver on another host; see turns.py."""
        programs = {graph.program.namespace: graph.program for graph in graphs}
        while True:
            for self._running in graphs:
                before = self._running.program.look_ahead()
                if _core.wait((changed,), 0) is not None:  # the tick may name a new graph
                    return
                if before is not None and all(
                    programs[namespace].begun >= count
                    for namespace, count in before
                    if namespace in programs
                ):
                    self._running.program.run_once()
                    break
            else:
                self._running = None
                clocks = [p.clock for p in programs.values() if p.next_turn is None]
                _core.wait((changed, *clocks))

    def _serve_in_order(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        """Sequence numbers are published in order. So once any is visible, all before it are too,
        and the least that we see next is the least there is."""
        sources: tuple[Any, ...] = (changed, *(graph.program.clock for graph in graphs))
        while ready := _core.wait(sources):
            earliest = ready - 1
            # A clock that is ready without a sequence number is closed, and running it says so. It
            # proves nothing about the other clocks.
            if sources[ready].sequence is not None:
                sequences = [(graph.program.clock.sequence, i) for i, graph in enumerate(graphs)]
                _, earliest = min((t for t in sequences if t[0] is not None), default=(0, earliest))
            self._running = graphs[earliest]
            self._running.program.run_once()
            self._running = None


def _forget_parent() -> None:
    Scheduler._lock = threading.Lock()
    Scheduler._by_driver = {}


os.register_at_fork(after_in_child=_forget_parent)
