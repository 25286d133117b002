"""What a step's failure or a cancellation means for its execution, on the reactor's thread.

The graph goes on after either. losses.py has what stops it.
"""

from collections.abc import Callable
from typing import Any

from ....channels.codec import Failure
from ....channels.transport.shm.async_wait import wake_early
from .. import protocol
from .losses import Losses
from .unordered.control import Control
from .unordered.execution import Cut
from .unread_errors import UnreadErrors


class Failures:
    def __init__(
        self,
        result_table: Any,
        notifier: Any,
        losses: Losses,
        unread_errors: UnreadErrors,
        broadcast: Callable[[list[Any]], None],
    ) -> None:
        self._table, self._notifier, self._losses = result_table, notifier, losses
        self._unread_errors, self._broadcast = unread_errors, broadcast
        #: The cancelled executions that the actors have not been told of. Any thread may append.
        self.cancelled: list[int] = []
        #: The actors of an ordered graph that are in a torch.distributed group.
        self.torch_peers: set[int] = set()

    @property
    def _is_running(self) -> bool:
        """After a death or a close, a failure is an effect, and would hide the cause."""
        return self._losses.death is None and not self._losses.is_closed

    def on_failure(self, execution: int, failure: Failure) -> None:
        """In an ordered graph."""
        if self._is_running or execution < self._table.completed:
            entry = self._table.fail(execution, failure)
            self.send_cancelled()  # this may be one of them
            self._unread_errors.on_failure(execution, failure, entry)
            wake_early(self._notifier, execution)

    def on_block_failure(
        self,
        control: Control,
        process: int,
        party: int,
        number: int,
        failure: Failure,
        place: list[int],
    ) -> None:
        """In an unordered graph."""
        if self._is_running or not place:
            execution = control.on_failure(process, party, number, failure, place)
            if execution is None or type(execution.failure) is not Cut:  # else it was cancelled
                self._unread_errors.on_failure(number, failure, execution)

    def send_cancelled(self) -> None:
        if not (executions := self.cancelled[:]):
            return
        del self.cancelled[: len(executions)]
        # One peer's input might be skipped and another's not, and the second would then hang.
        if not self._losses.is_closed and len(self.torch_peers) < 2:
            self._broadcast([protocol.CANCEL, executions])
        for execution in executions:
            self._unread_errors.on_cancelled(execution)
            wake_early(self._notifier, execution)
