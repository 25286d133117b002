"""One execution of an unordered graph, as its refs share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .....channels._native._core import Condition, ExecutionBase, Mailbox, wait
from .....channels.codec import Failure


@dataclass(frozen=True)
class Cut:
    """Why an execution that has not failed did not finish."""

    error: Callable[[], BaseException]
    #: Whether the caller, its deadline or a teardown has given it up.
    is_cancel: bool = False


class Until(Condition):
    def __init__(self, _: Mailbox, is_met: Callable[[], object]) -> None:
        self.is_met = is_met


class Execution(ExecutionBase):
    """Ready when its single results can be read, or it has failed. Its `outcome` is the outputs in
    a list, or something whose `error()` to raise."""

    #: For a call of `execute` that takes the long way: its thread, and whether pauses let it pass.
    thread = 0
    is_exempt = False
    #: After a failure: the ports that will still get the items before it.
    surviving: frozenset[int] = frozenset()
    #: Its caller may put its staged messages here, for any thread to commit.
    messages: tuple[Any, ...] | None = None
    #: The weak references that tell of its streams' refs being dropped.
    finalizers: Sequence[object] = ()

    @property
    def number(self) -> int:
        return self.activation.number

    @property
    def is_submitted(self) -> bool:
        return self.activation.is_submitted

    @property
    def failure(self) -> Failure | Cut | None:
        return self.activation.failure  # type: ignore[no-any-return]

    def fail(self, failure: Failure | Cut, surviving: frozenset[int] | None = None) -> bool:
        """Returns False for one that has succeeded. Without `surviving`, all of it is cancelled."""
        activation = self.activation
        if surviving is not None:  # only the reactor's thread gives it
            is_first = activation.failure is None
            self.surviving = surviving if is_first else self.surviving & surviving
        try:
            has_failed = activation.fail(failure, type(failure) is Cut and failure.is_cancel)
        finally:  # even if Ctrl-C comes in between
            if surviving is not None:
                activation.notify()
            elif activation.has_failed:
                activation.cancel()
        return has_failed


class StreamingExecution(Execution):
    """Waiting for it keeps its streams from pausing, as the results may depend on their ends."""

    def __init__(self, _: Mailbox, streams: range) -> None:
        self._streams = streams

    def is_met(self) -> bool:
        if self.is_settled:
            return True
        self.activation.keep_all()
        return False

    def wait(self, timeout: float | None) -> bool:
        if timeout == 0:  # a caller who only looks does not wait, so nothing is kept for it
            return wait((Until(self.mailbox, lambda: self.is_settled),), 0) is not None
        return wait((self,), timeout) is not None

    def ending(self, port: int) -> Failure | Cut | bool | None:
        """For a stream that has no next item: why it never will, which is True at its end.

        The last stream to end waits for the whole execution. Its reader may drop its ref next, and
        that would cancel the steps that are left."""
        activation = self.activation
        failure: Failure | Cut | None
        failure, ending = activation.failure, activation.ending(port)
        if isinstance(ending, bytes):
            activation.has_failed = True  # the actor's report may come after the ref is dropped
            return failure or Failure(ending)
        if failure is not None:
            survives = port in self.surviving and activation.is_live and not activation.is_cancelled
            return None if survives and ending is None else failure
        if ending is True and activation.missing:
            return None if all(map(activation.is_complete, self._streams)) else True
        return ending or None
