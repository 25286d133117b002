"""An actor's part in `paused(midway=True)`."""

from collections.abc import Callable, Sequence
from functools import partial

from .reservations import Reservations
from .tasks import Tasks


class Hold:
    """For the reactor's thread."""

    def __init__(self, tasks: Tasks, reservations: Callable[[], Sequence[Reservations]]) -> None:
        self._tasks, self._reservations = tasks, reservations
        #: How many changes there have been, and how many the scheduler's thread has seen.
        self._changes = self._seen = 0

    def set(self, below: int) -> None:
        """No step of the executions under this number begins, until it is lowered."""
        if self._tasks.mailbox.is_closed:
            return
        self._changes += 1
        self._tasks.mailbox.hold(below)
        self._tasks.release()
        self._tasks.post(partial(self._on_change, self._changes))

    def _on_change(self, change: int) -> None:
        for reservations in self._reservations():
            reservations.release_held()
        self._seen = change

    def is_still(self, below: int) -> bool:
        tasks = self._tasks
        if tasks.mailbox.held_below != below or self._seen != self._changes:
            return False
        is_running = any(task.activation.number < below for task in tuple(tasks.running))
        return not is_running and all(one.is_idle for one in self._reservations())
