"""The executions of an unordered graph. It stands where an ordered graph has its ResultTable.

As there, what must be atomic is one call into C, so any number of threads may be here at once, and
Ctrl-C may come between any two instructions.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .....channels._native._core import (
    Activation,
    Condition,
    Mailbox,
    ResultTableFull,
    RingClosed,
    wait,
)
from .....channels.arguments import Deadline
from .....channels.codec import Fetchable
from .....channels.finalizers import on_collection
from .....channels.platform.error_types import TaskCancelledError
from .execution import Cut, Execution, Until

#: `execute` waits while this many executions are running.
MAX_RUNNING = 1024

#: Apart from those of result tables.
_ids = itertools.count(1 << 62)


class _Call(Condition):
    """A call of `execute` that has begun. Ready once it is submitted, or never will be."""

    def __init__(self, _: Mailbox, execution: Execution) -> None:
        self.execution, self.thread, self.messages = execution, execution.thread, execution.messages

    def is_met(self) -> bool:
        return self.execution.is_submitted or self.execution.activation.is_abandoned


class _Marker(Condition):
    """Ready when all that has been submitted so far is over on every actor."""

    def __init__(self, mailbox: Mailbox, table: "ExecutionTable") -> None:
        self._table, self._end = table, mailbox.submitted

    @property
    def complete(self) -> bool:
        return self._table.oldest >= self._end

    def is_met(self) -> bool:
        if self.complete:
            return True
        _let_finish_if_failed(self.mailbox.find(self._table.oldest))
        return False


def _let_finish_if_failed(activation: Activation | None) -> None:
    """A caller who has had the error may never read the items before it."""
    if activation is not None and activation.failure is not None:
        activation.keep_all()


class ExecutionTable(Condition):
    """Ready when `commit` would not wait."""

    def __init__(self, mailbox: Mailbox, streams: range, limit: int | None) -> None:
        mailbox.max_running, mailbox.max_live = MAX_RUNNING, limit or 0
        self.id = next(_ids)
        self.neighbours: list[Any] = []
        self.streams = streams
        self._limit = limit
        self._refuses = False
        #: The executions of the calls that have begun, in order.
        self.calls: dict[Execution, None] = {}
        #: Those of them whose threads are waiting for room.
        self.waiting: dict[Execution, None] = {}
        #: For `commit_plain`, whose calls are not in `calls`. Emptying it turns them all away.
        self.plain_inputs: list[bytes | None] = []
        #: Once it is closed: the executions that were neither finished nor cancelled.
        self.cut_short: list[int] = []
        self._fetchables: list[Callable[[], Fetchable | None]] = []

    @property
    def submitted(self) -> int:
        return self.mailbox.submitted

    @property
    def completed(self) -> int:
        return self.mailbox.completed

    @property
    def oldest(self) -> int:
        """Of the executions that are not over, or else the next."""
        submitted, oldest = self.mailbox.submitted, self.mailbox.oldest
        if oldest is not None:
            return oldest
        return self.cut_short[0] if self.cut_short else submitted

    @property
    def refuses(self) -> bool:
        return self._refuses

    @refuses.setter
    def refuses(self, refuses: bool) -> None:
        """A stream may have no end, so the graph stops without finishing those."""
        self.plain_inputs.clear()
        self._refuses = refuses
        if refuses and self.streams:
            self.mailbox.exchange()
            for activation in self.mailbox.live():
                if (execution := activation.owner and activation.owner()) is not None:
                    execution.fail(_STOPPED)

    @property
    def holds_exempt(self) -> bool:
        return self.mailbox.holds_exempt

    @holds_exempt.setter
    def holds_exempt(self, holds_exempt: bool) -> None:
        self.mailbox.holds_exempt = holds_exempt

    def hold(self, holds: int) -> None:
        self.mailbox.holds = holds
        self.wake()

    def wake(self) -> None:
        """Make every waiter look again."""
        self.mailbox.begin().notify()

    def is_met(self) -> bool:
        return self._may_commit(False)

    def _may_commit(self, is_exempt: bool) -> bool:
        if self.mailbox.has_room(is_exempt) or self._is_at_limit(is_exempt):
            return True
        for activation in self.mailbox.live() if self._limit else ():
            _let_finish_if_failed(activation)
        return False

    def _is_at_limit(self, is_exempt: bool) -> bool:
        """A caller who has had a result must not be refused for it, so that one waits instead."""
        mailbox = self.mailbox
        if self._limit is None or (mailbox.holds and (mailbox.holds_exempt or not is_exempt)):
            return False
        if mailbox.submitted - mailbox.completed < self._limit:
            return False
        live = mailbox.live()
        return self._limit <= sum(
            bool(one.missing) and not (one.has_failed or one.is_cancelled) for one in live
        )

    def room_for(self, execution: Execution) -> Condition:
        def is_met() -> bool:
            if execution.is_submitted:  # by `drain`
                return True
            if self._is_outranked(execution):
                return self._is_at_limit(False)
            return self._may_commit(execution.is_exempt)

        return Until(self.mailbox, is_met)

    def _is_outranked(self, execution: Execution) -> bool:
        """By a thread that waits. A task does not count, as the caller may be blocking its loop.
        Nor does any if the caller is exempt, as they may be waiting for its pause to end."""
        if not self.waiting or execution.is_exempt:
            return False
        priority, thread = execution.activation.priority, threading.get_ident()
        others = (other for other in list(self.waiting) if other.thread != thread)
        return any(other.activation.priority > priority for other in others)

    def begin(self, execution: Execution) -> None:
        """The caller has put it in `calls`. Whatever happens, it then takes it out and marks it as
        abandoned, and does so itself, as Ctrl-C could come on entry to a function."""
        if self._refuses:
            raise RingClosed
        activation = execution.activation
        activation.owner = (
            on_collection(execution, activation.cancel) if self.streams else weakref.ref(execution)
        )

    def commit(self, staged: Sequence[Any], timeout: float | None, begun: Any) -> Execution | None:
        """If it is then in `waiting`, the caller takes it out, and notifies."""
        execution: Execution = begun.execution if type(begun) is _Call else begun
        activation, deadline = execution.activation, None
        while not self._commit_now(staged, execution, may_be_outranked=begun is execution):
            if activation.is_abandoned or self._is_at_limit(execution.is_exempt):
                raise ResultTableFull
            if deadline is None and timeout != 0:
                self.waiting[execution] = None
            deadline = deadline or Deadline(timeout)
            if wait((self.room_for(execution),), deadline.left()) is None:
                return None
        if self._refuses and self.streams:
            execution.fail(_STOPPED)
        return execution

    def _commit_now(self, staged: Any, execution: Execution, may_be_outranked: bool) -> bool:
        mailbox = self.mailbox
        if may_be_outranked and self._is_outranked(execution) and not mailbox.is_closed:
            return execution.is_submitted
        return mailbox.commit(execution.activation, staged, execution.is_exempt)

    def pending(self) -> list[_Call]:
        """The newest first."""
        return [_Call(self.mailbox, execution) for execution in list(self.calls)[::-1]]

    def marker(self) -> _Marker | None:
        return _Marker(self.mailbox, self) if self.submitted else None

    def drain(self) -> None:
        self.mailbox.exchange()

    def new_fetchables(self) -> list[Fetchable]:
        """The messages with references that have come since the last call."""
        tracked = self.mailbox.tracked
        new = tracked[:]
        del tracked[: len(new)]
        if new:
            self._fetchables = [*filter(_is_unfetched, self._fetchables), *new]
        return _alive(new)

    def fetchables(self) -> list[Fetchable]:
        return _alive([*self._fetchables, *self.mailbox.tracked])

    def close(self) -> None:
        try:
            self.drain()
        finally:
            live = [one for one in self.mailbox.live() if not one.is_cancelled]
            self.cut_short = [one.number for one in live if one.missing]
            self.mailbox.close()


def cancelled(why: str) -> Cut:
    return Cut(lambda: TaskCancelledError(error_message=why), is_cancel=True)


_STOPPED = cancelled("The execution was cancelled, as its graph was stopped in mid-stream.")


def _is_unfetched(reference: Callable[[], Fetchable | None]) -> bool:
    return (message := reference()) is not None and message.references is None


def _alive(references: list[Callable[[], Any]]) -> list[Fetchable]:
    return [message for reference in references if (message := reference()) is not None]
