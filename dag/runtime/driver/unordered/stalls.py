"""Logs an execution of an unordered graph that makes no progress, whatever the others do.

A loop may run among the actors for ever without a message to the driver. So the actors are asked,
now and then, about the executions of which the driver has heard nothing.
"""

import logging
import threading
import time

from .....channels import waiting
from .....channels.waiting import SlowWait
from ....compiler.flow import DRIVER
from ....observe.snapshot import Snapshot
from ....observe.status import blame
from ....observe.waits import Waits
from ..backlog import is_awaited
from ..observer import Observer
from .table import MAX_RUNNING, ExecutionTable

_LOOKS_PER_WARNING = 6

_logger = logging.getLogger("tensorwire")


class _Quiet:
    """Since when nothing has been seen to happen in one execution."""

    def __init__(self) -> None:
        self._marks: dict[object, object] = {}
        self.wait = SlowWait("a graph")

    def note(self, source: object, mark: object) -> bool:
        """Returns whether it is as before."""
        if not (is_same := self._marks.get(source) == mark):
            self._marks[source], self.wait = mark, SlowWait("a graph")
        return is_same


class UnorderedStallWatch:
    """It asks from a thread, since the reactor's must hear the answers."""

    def __init__(self, observer: Observer, table: ExecutionTable) -> None:
        self._observer, self._table = observer, table
        self._watched: dict[int, _Quiet] = {}
        self._looked_at = time.monotonic()
        self._is_looking = False

    def tick(self, submitted: int, completed: int) -> None:
        now, interval = time.monotonic(), waiting.FIRST_WARNING_SECONDS / _LOOKS_PER_WARNING
        if self._is_looking or now < self._looked_at + interval:
            return
        self._looked_at, before, drains = now, self._watched, is_awaited(self._table)
        # One that has paused for its reader is no stall, unless someone waits for it to end.
        live = self._table.mailbox.live()
        live = [a for a in live if drains or a.is_cancelled or not a.full_edges]
        watched = self._watched = {a.number: before.get(a.number) or _Quiet() for a in live}
        quiet = [a.number for a in live if watched[a.number].note(DRIVER, a.changes)][:MAX_RUNNING]
        if quiet:
            self._is_looking = True
            try:
                threading.Thread(
                    target=self._look, args=(quiet,), name="tensorwire-report", daemon=True
                ).start()
            except RuntimeError:  # no thread can be had, for now
                self._is_looking = False

    def _look(self, quiet: list[int]) -> None:
        try:
            snapshot = self._observer.look_at(quiet)
            for number in quiet:
                self._note(snapshot, number)
            if snapshot.why_closed is None and (stalled := self._stalled(snapshot, quiet)):
                self._report(*stalled)
        except Exception:
            _logger.exception(
                "could not find what holds up the compiled graph %r", self._observer.name
            )
        finally:
            self._is_looking = False

    def _note(self, snapshot: Snapshot, number: int) -> None:
        quiet = self._watched[number]
        for party, state in snapshot.actor_states.items():
            if state.mailbox is not None:
                changes, blocks = state.mailbox.executions.get(number, (0, ()))
                quiet.note(party, (changes, [block.item for block in blocks]))
            # This much is known even of an actor that holds the GIL.
            if (reading := state.reading) is not None and reading.execution == number:
                quiet.note((party, "counters"), reading.since_ns)

    def _stalled(self, snapshot: Snapshot, quiet: list[int]) -> list[int]:
        """Not those that wait in a queue that moves."""
        seconds, watched = waiting.FIRST_WARNING_SECONDS, self._watched
        if not (late := [number for number in quiet if watched[number].wait.waited >= seconds]):
            return []
        waits, stalled = Waits(snapshot), []
        for number in late:
            causes = waits.causes(number)
            if causes.holders:
                holders = filter(None, map(watched.get, causes.holders))
                moves = any(holder.wait.waited < seconds for holder in holders)
            else:
                ages = [one.seconds for one in causes.activities]
                moves = not causes.others and all(a is not None and a < seconds / 2 for a in ages)
            stalled += [] if moves else [number]
        return stalled

    def _report(self, execution: int, *others: int) -> None:
        wait = self._watched[execution].wait
        if not wait.take_warning():
            return
        status = self._observer.status(execution)
        if status.ending is None and (cause := blame(status)):
            message = "Execution %d of the compiled graph %r%s has made no progress for %.0f s.%s"
            more = f", like {len(others):,} more," if others else ""
            _logger.warning(message, execution, self._observer.name, more, wait.waited, cause)
