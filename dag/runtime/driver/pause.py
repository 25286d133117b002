"""Holds new executions back while the state of some actors is changed."""

import asyncio
import os
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial

from ....channels._native._core import Entry, ResultTable, wait
from ....channels.arguments import Deadline
from ....channels.transport.shm.async_wait import wait_async
from ...errors import ResultTimeoutError
from . import threads
from .backlog import Backlog
from .session import Session
from .supervisor import Supervisor, running

_POLL_SECONDS = 0.002

_lock = threading.RLock()
_active: set["Pause"] = set()
_graphs: weakref.WeakSet["Pausable"] = weakref.WeakSet()
#: So that a task which is started inside the block counts as its caller.
_entered: ContextVar[tuple["weakref.ref[Pause]", ...]] = ContextVar("pauses", default=())


class Pausable:
    """One graph's part in this process's pauses."""

    session: Session

    def __init__(self) -> None:
        #: Those of this graph, and of any other that has one of its actors.
        self.pauses: set[Pause] = set()

    @property
    def actors(self) -> frozenset[str]:
        return self.session.supervisor.actors

    def attach(self, session: Session) -> None:
        """Before anyone can use the session."""
        with _lock:
            self.session = session
            _graphs.add(self)
            self.update()

    def update(self) -> None:
        with _lock:  # or a stale count could lift a pause that has just begun
            self.pauses = {pause for pause in _active.copy() if pause.covers(self)}
            table = self.session.result_table
            table.holds_exempt = any(pause.graph is self for pause in self.pauses)
            table.hold(len(self.pauses))

    def lets_caller_pass(self, is_async: bool) -> bool:
        """Whether the caller has paused another graph, and so may still run this one."""
        pauses = self.pauses
        if any(one.graph is self and one.blocks_its_holder(is_async) for one in pauses):
            kind = "task" if is_async else "thread"
            raise RuntimeError(
                f"this {kind} has paused the graph, so its execution would wait for ever; "
                "execute after the `with graph.paused()` block"
            )
        entered = [reference() for reference in _entered.get()]
        others = [one for one in pauses if one.graph is not self]
        blocked = [one for one in others if one.blocks_its_holder(is_async)]
        if any(one in entered for one in others) or any(map(Pause.is_callers, blocked)):
            return True
        if blocked:
            raise RuntimeError(
                "another task of this thread has paused one of the graph's actors, so this "
                "execution would wait for ever; use `await graph.execute_async(...)`"
            )
        return False


class Pause:
    """For `with` or `async with`. Pauses may overlap; a graph goes on after the last."""

    def __init__(self, graph: Pausable, timeout: float | None, midway: bool = False) -> None:
        self.graph = graph
        self._is_midway = midway
        #: The unordered graphs whose executions it has stopped between steps.
        self._stopped: list[Supervisor] = []
        self._timeout = timeout
        self._thread: int | None = None
        self._task: object = None

    def covers(self, graph: Pausable) -> bool:
        return graph is self.graph or not graph.actors.isdisjoint(self.graph.actors)

    def blocks_its_holder(self, is_async: bool) -> bool:
        """Whether the caller, by waiting for this pause, would keep it from ending."""
        if self._thread != threading.get_ident():
            return False
        return not is_async or self.is_callers()

    def is_callers(self) -> bool:
        """On the thread that holds it: whether it is not another task's."""
        return self._task is None or self._task is _current_task()

    def _hold(self) -> None:
        self._thread, self._task = threading.get_ident(), _current_task()
        outer = [reference for reference in _entered.get() if reference() in _active]
        _entered.set((*outer, weakref.ref(self)))
        _active.add(self)
        self._apply()
        for one in running() if self._is_midway else ():
            if one.holds is not None and one.actors & self.graph.actors:
                self._stopped.append(one)
                one.holds.add(self)

    def _first_running(self) -> Supervisor | None:
        busy = (one for one in self._stopped if one.holds and not one.holds.is_still(one.processes))
        return next(busy, None)

    def _apply(self) -> None:
        with _lock:
            for graph in list(_graphs):
                if self.covers(graph) or self in graph.pauses:  # its replicas may have changed
                    graph.update()

    def _work_of_others(self) -> Iterator[tuple[Supervisor, Entry | ResultTable]]:
        """By supervisor, as a graph that has been dropped still finishes its work."""
        for other in running():
            is_shared = other.actors & self.graph.actors and other not in self._stopped
            if is_shared and other is not self.graph.session.supervisor:
                yield from ((other, one) for one in Backlog(other.result_table, with_calls=False))

    def __enter__(self) -> None:
        try:
            self._hold()
            session = self.graph.session
            deadline = Deadline(seconds := session.seconds(self._timeout))
            while (busy := self._first_running()) is not None:
                if deadline.passed:
                    raise _still_running(busy, seconds)
                wait((busy.holds.never,), deadline.left_up_to(_POLL_SECONDS))  # type: ignore[union-attr]
            if session.supervisor not in self._stopped:
                session.drain(self._timeout, with_calls=False)
            for other, source in self._work_of_others():
                if wait((source,), deadline.left()) is None:
                    raise _timed_out(other, seconds)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._release()
        except BaseException:  # Ctrl-C must not leave anything held
            self._release()
            raise

    def _release(self) -> None:
        _active.discard(self)
        while self._stopped:
            self._stopped[-1].holds.discard(self)  # type: ignore[union-attr]
            self._stopped.pop()
        self._apply()

    async def __aenter__(self) -> None:
        try:
            self._hold()
            session = self.graph.session
            deadline = Deadline(seconds := session.seconds(self._timeout))
            while self._stopped and (busy := await threads.run("pause", self._first_running)):
                if deadline.passed:
                    raise await threads.run("report", partial(_still_running, busy, seconds))
                await wait_async((busy.holds.never,), (busy.notifier,), _POLL_SECONDS)  # type: ignore[union-attr]
            if session.supervisor not in self._stopped:
                await session.drain_async(self._timeout, with_calls=False)
            for other, source in self._work_of_others():
                while wait((source,), 0) is None:
                    if deadline.passed:
                        raise await asyncio.to_thread(_timed_out, other, seconds)
                    await wait_async((source,), (other.notifier,), deadline.left())
        except BaseException:
            self.__exit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def is_held_here(supervisor: Supervisor) -> bool:
    """Whether this thread holds the graph's calls back, and so must not wait for them."""
    own = (pause for pause in _active.copy() if pause.blocks_its_holder(is_async=False))
    return any(
        pause.graph.session.supervisor is supervisor or pause.graph.actors & supervisor.actors
        for pause in own
    )


def _timed_out(other: Supervisor, seconds: float | None) -> ResultTimeoutError:
    return ResultTimeoutError(
        f"another graph on the same actors did not finish its work within {seconds} s, so they "
        f"have not been paused.{other.observer.blame(None, seconds)}"
    )


def _still_running(graph: Supervisor, seconds: float | None) -> ResultTimeoutError:
    return ResultTimeoutError(
        f"a step did not finish within {seconds} s, so the graph has not been paused."
        f"{graph.observer.blame(None, seconds)}"
    )


def _current_task() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _active.clear()
    _graphs.clear()


os.register_at_fork(after_in_child=_forget_parent)
