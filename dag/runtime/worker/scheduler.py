"""The threads in an actor that run one driver's graphs. One runs the ordered graphs, in the order
of submission. The other runs the unordered graphs, by priority and then by which step has waited
longest.

On an async actor each ordered graph has a thread of its own, so that a step that awaits holds up
no other graph. Those threads take turns to begin their executions.
"""

import copy
import os
import threading
from typing import Any, Protocol, cast

from ....channels._native import _core
from ....channels.executions import current_execution
from ...errors import CompileError
from . import stacks, turns
from .base_program import BaseProgram
from .program import Program
from .thread_state import ThreadFollower, ThreadState


class ScheduledGraph(Protocol):
    """A graph on a scheduler. The callbacks must not raise. `on_crash` may come on any thread."""

    program: BaseProgram

    def on_crash(self, error: BaseException) -> None: ...

    def on_removed(self) -> None:
        """None of its steps is running, and none will."""


class _Unordered(Protocol):
    """What the scheduler needs of an unordered graph's program, to share its thread."""

    @property
    def sources(self) -> tuple[Any, ...]:
        """What to wait for while no step is ready."""

    def prepare(self) -> tuple[int, int] | None:
        """The rank of its first ready step, if any: the negated priority, and since when it has
        waited, in monotonic ns."""

    def seconds_to_wait(self) -> float | None:
        """Until a batch may be due."""

    def run_some(self, rival: tuple[int, int] = ...) -> None:
        """`rival` is the rank of what another graph has ready."""


class Scheduler:
    _lock = threading.Lock()
    #: By driver, whether its graphs are ordered, and the graph that has it to itself, if any.
    _all: dict[tuple[str, bool, int | None], "Scheduler"] = {}  # noqa: RUF012

    @classmethod
    def admit(cls, driver: str, graph: ScheduledGraph) -> "Scheduler":
        """Call on the actor's own thread, whose state a new scheduler takes on."""
        actor = graph.program.serial_actor
        state = ThreadState() if actor is None else None  # else each call passes it on
        program = graph.program
        key = driver, program.is_ordered, program.graph_id if program.has_own_thread else None
        with cls._lock:
            cls._check_communicators(program, program.uses_communicators)
            scheduler = cls._all.get(key)
            if scheduler is None:
                scheduler = cls(*key)
                args, name = (state,), "tensorwire-steps"
                thread = threading.Thread(target=scheduler._main, args=args, name=name, daemon=True)
                thread.start()
                scheduler._thread = thread.ident
                cls._all[key] = scheduler
            for stuck in filter(None, (one._stuck for one in scheduler._in_line())):
                raise copy.copy(stuck)
            graph.program.guard(scheduler._follower.follow)
            graph.program.executor.run_on(scheduler._usage)
            scheduler._graphs.append(graph)
            for one in scheduler._in_line():
                one._interrupt()
            return scheduler

    @classmethod
    def add_communicator(cls, program: BaseProgram) -> None:
        """For a graph that is running."""
        with cls._lock:
            cls._check_communicators(program, True)
            program.uses_communicators = True

    @classmethod
    def _check_communicators(cls, program: BaseProgram, uses_any: bool) -> None:
        """The two threads have no common order, so their peers could each wait for the other."""
        others = (graph.program for one in cls._all.values() for graph in one._graphs)
        if uses_any and any(
            other.uses_communicators and other.is_ordered != program.is_ordered
            for other in others
            if not other.stopped
        ):
            raise CompileError(
                "an ordered and an unordered graph cannot both use communicators on one actor; "
                "tear the other graph down, or compile the ordered one with ordered=False"
            )

    @classmethod
    def _of(cls, driver: str) -> list["Scheduler"]:
        return [one for one in list(cls._all.values()) if one._driver == driver]

    def _in_line(self) -> list["Scheduler"]:
        """This one, and those that it takes turns with."""
        return [one for one in self._of(self._driver) if one._is_ordered == self._is_ordered]

    def __init__(self, driver: str, is_ordered: bool, only_graph: int | None) -> None:
        self._driver, self._is_ordered, self._only_graph = driver, is_ordered, only_graph
        self._thread: int | None = None
        self._follower = ThreadFollower()
        self._usage = _core.ThreadUsage()
        self._graphs: list[ScheduledGraph] = []
        self._changed = _core.Latch()
        self._running: ScheduledGraph | None = None
        #: Why the thread may never come back, until it does.
        self._stuck: Exception | None = None

    def remove(self, graph: ScheduledGraph) -> None:
        with self._lock:
            graph.program.stop()
            self._interrupt()
        turns.announce()

    def _interrupt(self) -> None:
        self._changed.set()
        for graph in self._graphs:
            graph.program.notifier.interrupt()

    def is_clear_of_stopped_graphs(self) -> bool:
        """Whether the driver's threads have left the communicators of every stopped graph."""
        running = [one._running for one in self._of(self._driver)]
        return not any(g and g.program.stopped and g.program.is_communicating for g in running)

    def declare_stuck(self, graph: ScheduledGraph, error: Exception) -> None:
        """Fail the other graphs, and refuse new ones, which would wait behind this one."""
        with self._lock:
            if graph not in self._graphs:
                return
            self._stuck = error
            others = [g for one in self._in_line() for g in one._graphs if g is not graph]
        for other in others:
            other.on_crash(error)

    @classmethod
    def is_step_thread_of(cls, driver: str) -> bool:
        """Whether that driver's steps on this actor have to wait for what the caller is doing."""
        schedulers = cls._of(driver)
        if any(scheduler._thread == threading.get_ident() for scheduler in schedulers):
            return True
        # Another driver's step lends the actor, unless it has been handed to the main thread.
        programs = [graph.program for scheduler in schedulers for graph in scheduler._graphs]
        actors = filter(None, (one.serial_actor for one in programs))
        if any(actor.is_in_step and actor.thread == threading.get_ident() for actor in actors):
            return True
        if (execution := current_execution()) is None:
            return False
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
        where = "another graph" if busy._driver == self._driver else "another driver's graph"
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
        if running is not None and self._only_graph is not None:
            ahead = self._ahead_of(cast(Program, running.program))
            return self if ahead is None else ahead._in_charge()
        if running is None or not (actor := running.program.serial_actor):
            return self
        if not running.program.is_queued:
            return self
        owner = actor.lock.owner
        return next((one for one in list(self._all.values()) if one._thread == owner), None)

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
            several = self._serve_in_order if self._is_ordered else self._serve_oldest
            single = self._serve_one if self._only_graph is None else self._serve_in_turn
            serve = single if len(graphs) == 1 else several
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
            key = self._driver, self._is_ordered, self._only_graph
            if not graphs and self._all.get(key) is self:
                del self._all[key]
        turns.announce()
        for graph in stopped:
            graph.on_removed()
        return graphs

    def _serve_one(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        """A second graph sets the latch before its driver can execute it, so none is overtaken."""
        self._running = graphs[0]
        graphs[0].program.run_until(changed)

    def _serve_in_turn(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        self._running, program = graphs[0], cast(Program, graphs[0].program)
        # Others may wait for an execution that has no input yet, and can then say what it lacks.
        source = program.gate if len(self._in_line()) == 1 else program.clock
        while _core.wait((changed, source)):
            program.take_tick()
            if program.predecessors:
                self._usage.begin_wait()
                turns.wait_until(lambda: program.stopped or self._ahead_of(program) is None)
                self._usage.end_wait()
            if program.stopped:
                return
            program.run_once()
            turns.announce()

    def _ahead_of(self, program: Program) -> "Scheduler | None":
        """The one whose graph holds up the execution that this program is about to begin."""
        for graph_id, count in program.predecessors or ():
            other = self._all.get((self._driver, True, graph_id))
            for graph in other._graphs if other else ():
                if cast(Program, graph.program).holds_up(program, count):
                    return other
        return None

    def _serve_oldest(self, graphs: list[ScheduledGraph], changed: _core.Latch) -> None:
        programs = [(graph, cast(_Unordered, graph.program)) for graph in graphs]
        while _core.wait((changed,), 0) is None:
            ready = []
            for number, (self._running, program) in enumerate(programs):
                if (rank := program.prepare()) is not None:
                    ready.append((rank, number))
            if ready:
                ready.sort()
                self._running, program = programs[ready[0][1]]
                program.run_some(*[rank for rank, _ in ready[1:2]])
                continue
            self._running = None
            waits = [program.seconds_to_wait() for _, program in programs]
            sources = [one for _, program in programs for one in program.sources]
            _core.wait((changed, *sources), min((s for s in waits if s is not None), default=None))

    def _serve_in_order(self, graphs: list[Any], changed: _core.Latch) -> None:
        """Ticks of different graphs may pass each other on their way here. So an execution runs
        once the predecessors that its tick lists have begun, or their graph has left."""
        programs = {graph.program.graph_id: graph.program for graph in graphs}
        waiting = [graph for graph in graphs if graph.program.predecessors is not None]

        def is_next(graph: Any) -> bool:
            before = graph.program.predecessors or ()
            return all(programs[id_].begun >= count for id_, count in before if id_ in programs)

        while True:
            self._running = graph = next(filter(is_next, waiting), None)
            if graph is not None:
                waiting.remove(graph)
                graph.program.run_once()
                continue
            idle = [graph for graph in graphs if graph not in waiting]
            if not (ready := _core.wait((changed, *[graph.program.clock for graph in idle]))):
                return
            self._running = graph = idle[ready - 1]
            graph.program.take_tick()
            waiting.append(graph)
            if _core.wait((changed,), 0) is not None:  # the tick may name a graph that is new
                return


def _forget_parent() -> None:
    Scheduler._lock = threading.Lock()
    Scheduler._all = {}


os.register_at_fork(after_in_child=_forget_parent)
