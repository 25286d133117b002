"""Stops graphs without losing accepted work: at teardown, at `ray.shutdown()` and at exit."""

import sys
import time
from collections.abc import Sequence

from ....channels._native._core import wait
from ....channels.arguments import Deadline
from ....channels.exiting import at_exit
from ....channels.waiting import SlowWait
from . import supervisor as supervision
from .backlog import Backlog
from .pause import is_held_here
from .supervisor import Supervisor
from .unread_errors import log_all_unread

#: What accepted work gets in all, when an exception or Ctrl-C ends the graph.
QUICK_SECONDS = 0.5


def finish(graphs: Sequence[Supervisor], reason: str, limit: float | None = None) -> None:
    """Refuses new calls, and waits for accepted work while it makes progress, but for no more
    than `limit` seconds in all. The caller then closes the graphs, whatever this raises."""
    if limit is None and isinstance(sys.exc_info()[1], KeyboardInterrupt):
        limit = QUICK_SECONDS
    began, deadline = time.monotonic(), Deadline(limit)
    for graph in graphs:
        graph.refuse(reason)
    for graph in graphs:
        if graph.close_reason is not None:
            continue
        if _wait_for_backlog(graph, began, deadline):
            _wait_for_gpus(graph, deadline)
        else:
            graph.culprits = graph.observer.blame(None, max(time.monotonic() - began, 1e-9))


def _wait_for_gpus(graph: Supervisor, limit: Deadline) -> None:
    """For as long as the actors live, unless a stream's step that is stuck could be the cause."""
    work, table = graph.launched_work, graph.result_table
    if not work.users or graph.teardown_timeout == 0:
        return
    graph.flush()
    patience = Deadline(graph.teardown_timeout if table.completed < table.submitted else None)
    slow_wait = SlowWait(f"the compiled graph {graph.observer.name!r}, which is stopping,")
    while not (work.is_flushed.is_set() or limit.passed or patience.passed):
        seconds = slow_wait.seconds_left(work.awaited())
        work.is_flushed.wait(limit.left_up_to(patience.left_up_to(seconds)))


def _wait_for_backlog(graph: Supervisor, began: float, limit: Deadline) -> bool:
    timeout, progressed = graph.teardown_timeout, began
    for source in Backlog(graph.result_table, with_calls=not is_held_here(graph)):
        ahead = _work_ahead(graph)
        while True:
            stalled = None if timeout is None else progressed + timeout - time.monotonic()
            seconds = limit.left() if stalled is None else limit.left_up_to(max(stalled, 0))
            if wait((source,), seconds) is not None:
                break
            if limit.passed or not timeout:
                return False
            if ahead[graph] != graph.result_table.submitted:
                ahead = _work_ahead(graph)
            times = (one.observer.last_progress(count, timeout) for one, count in ahead.items())
            # An actor on another host that holds the GIL may show nothing but its results.
            progressed = max(progressed, *times, graph.last_completion())
            if time.monotonic() >= progressed + timeout:
                return False
    return True


def _work_ahead(graph: Supervisor) -> dict[Supervisor, int]:
    """The graph's executions, and those of other graphs that it may be queued behind."""
    return {one: one.result_table.submitted for one in graph.connected()}


def stop_all(reason: str, limit: float | None = None) -> None:
    graphs = supervision.running()
    try:
        finish(graphs, reason, limit)
    finally:
        supervision.close_all(reason)


def _on_exit() -> None:
    # An interactive session goes on after an exception, so that is not why it ends.
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    try:
        stop_all("the program has ended", QUICK_SECONDS if has_crashed else None)
    finally:
        log_all_unread()


at_exit(_on_exit)
