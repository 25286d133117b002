"""The thread in an actor that runs all of one driver's graphs, in the order of submission."""

import copy
import os
import threading
from typing import Protocol

from ....channels._native import _core
from ....channels.executions import current_execution
from . import stacks
from .program import Program
from .thread_state import ThreadFollower, ThreadState


class ScheduledGraph(Protocol):
    """A graph on a scheduler. The callbacks must not raise. `on_crash` may come on any thread."""

    program: Program

    def on_crash(self, error: BaseException) -> None: ...

    def on_removed(self) -> None:
        """None of its steps is running, and none will."""


class Scheduler:
    _lock = threading.Lock()
    _by_driver: dict[str, "Scheduler"] = {}  # noqa: RUF012

    @classmethod
    def admit(cls, driver: str, graph: ScheduledGraph) -> "Scheduler":
        """Call on the actor's own thread, whose state a new scheduler takes on."""
        actor = graph.program.serial_actor
        state = ThreadState() if actor is None else None  # else each call passes it on
        with cls._lock:
            scheduler = cls._by_driver.get(driver)
            if scheduler is None:
                scheduler = cls(driver)
                args, name = (state,), "tensorwire-steps"
                thread = threading.Thread(target=scheduler._main, args=args, name=name, daemon=True)
                thread.start()
                scheduler._thread = thread.ident
                cls._by_driver[driver] = scheduler
            if scheduler._stuck is not None:
                raise copy.copy(scheduler._stuck)
            graph.program.guard(scheduler._follower.follow)
            scheduler._graphs.append(graph)
            scheduler._interrupt()
            return scheduler

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._thread: int | None = None
        self._follower = ThreadFollower()
        self._graphs: list[ScheduledGraph] = []
        self._changed = _core.Latch()
        self._running: ScheduledGraph | None = None
        #: Why the thread may never come back, until it does.
        self._stuck: Exception | None = None

    def remove(self, graph: ScheduledGraph) -> None:
        with self._lock:
            graph.program.stop()
            self._interrupt()

    def _interrupt(self) -> None:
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

    @classmethod
    def is_step_thread_of(cls, driver: str) -> bool:
        """Whether that driver's steps on this actor have to wait for what the caller is doing."""
        if (scheduler := cls._by_driver.get(driver)) is None:
            return False
        if scheduler._thread == threading.get_ident():
            return True
        if (execution := current_execution()) is None:
            return False
        # Another driver's step lends the actor, unless it has been handed to the main thread.
        programs = [graph.program for graph in scheduler._graphs]
        return any(one.uses_main_thread or one.local is execution.graph for one in programs)

    def activity_elsewhere(self, graph: ScheduledGraph) -> tuple[str, float] | None:
        """What the actor is doing in place of this graph's work, and for how many seconds."""
        busy = self._in_charge()
        if busy is None:
            actor = graph.program.serial_actor
            call = actor.call_in_progress() if actor else None
            return call and (f"is running the call {call[0]}", call[1])
        running = busy._running
        activity = None if running is None or running is graph else running.program.activity()
        where = "another graph" if busy is self else "another driver's graph"
        return activity and (f"{activity[0]} in {where}", activity[1])

    def stack(self, graph: ScheduledGraph) -> str | None:
        busy, actor = self._in_charge(), graph.program.serial_actor
        if busy is None:
            return stacks.of_thread(actor.thread) if actor else None
        running = busy._running
        if running is None or running.program.executor.current is None:
            return None
        return running.program.stack(busy._thread)

    def _in_charge(self) -> "Scheduler | None":
        """This one, or the one whose step it waits for. None if it waits for a call."""
        running = self._running
        if running is None or not (actor := running.program.serial_actor):
            return self
        if not running.program.is_queued:
            return self
        owner = actor.lock.owner
        return next((one for one in list(self._by_driver.values()) if one._thread == owner), None)

    def _main(self, state: ThreadState | None) -> None:
        try:
            with self._follower:
                if state is not None:
                    self._follower.follow(state)
                self._run()
        except BaseException as error:  # no one graph's fault, so they all end
            while graphs := self._drop_stopped():
                for graph in graphs:
                    graph.program.stop()
                    graph.on_crash(error)

    def _run(self) -> None:
        while graphs := self._drop_stopped():
            serve = self._serve_one if len(graphs) == 1 else self._serve_in_order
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

    def _drop_stopped(self) -> list[ScheduledGraph]:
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

    def _serve_in_order(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        """Ticks of different graphs may pass each other on their way here. So an execution runs
        once the predecessors that its tick lists have begun, or their graph has left."""
        programs = {graph.program.graph_id: graph.program for graph in graphs}
        waiting = [graph for graph in graphs if graph.program.predecessors is not None]

        def is_next(graph: ScheduledGraph) -> bool:
            before = graph.program.predecessors or ()
            return all(programs[id_].begun >= count for id_, count in before if id_ in programs)

        while True:
            self._running = next(filter(is_next, waiting), None)
            if self._running is not None:
                waiting.remove(self._running)
                self._running.program.run_once()
                continue
            idle = [graph for graph in graphs if graph not in waiting]
            if not (ready := _core.wait((changed, *[graph.program.clock for graph in idle]))):
                return
            self._running = idle[ready - 1]
            self._running.program.take_tick()
            waiting.append(self._running)
            if _core.wait((changed,), 0) is not None:  # the tick may name a graph that is new
                return


def _forget_parent() -> None:
    Scheduler._lock = threading.Lock()
    Scheduler._by_driver = {}


os.register_at_fork(after_in_child=_forget_parent)
