"""Stops an unordered graph's executions between steps, for `paused(midway=True)`."""

from collections.abc import Callable

from .....channels._native._core import Mailbox
from ... import protocol
from ..observer import ANSWER_SECONDS, Observer
from .execution import Until


class Holds:
    """For any thread. A hold does not stop the executions that are submitted during it."""

    def __init__(self, mailbox: Mailbox, observer: Observer) -> None:
        self._mailbox, self._observer = mailbox, observer
        #: For each holder, the number under which it wants the executions held.
        self._holders: dict[object, int] = {}
        #: To sleep on. An actor that drives its own graph lends itself to it in such a wait.
        self.never = Until(mailbox, bool)

    @property
    def below(self) -> int:
        return max(self._holders.copy().values(), default=0)

    def add(self, holder: object) -> None:
        self._holders[holder] = self._mailbox.submitted
        self._tell()

    def discard(self, holder: object) -> None:
        self._holders.pop(holder, None)
        self._tell()

    def _tell(self) -> None:
        """The number is read on the reactor's thread, so that the actors get the latest last."""
        inquiries = self._observer.inquiries

        def tell() -> None:
            self._mailbox.hold(self.below)  # so that their calls hold up no others on replicas
            inquiries.ask([protocol.HOLD, self.below], 0)

        if inquiries.reactor is not None:
            inquiries.reactor.call_soon(tell)

    def catch_up(self, process: int) -> bool:
        """Tell a replica that has joined. Returns False if it has to be told again."""
        inquiries, below = self._observer.inquiries, self.below
        is_answered = process in inquiries.ask([protocol.HOLD, below], ANSWER_SECONDS, [process])
        return is_answered and below == self.below

    def is_still(self, processes: Callable[[], set[int]]) -> bool:
        """Whether no held step is running. It may wait for a moment.

        It asks twice, as an actor that has answered may yet enter a collective that another one
        had begun. That cannot happen once all have answered."""
        below = self.below
        for _ in range(2):
            answers = self._observer.inquiries.ask([protocol.IS_STILL, below], ANSWER_SECONDS)
            is_answered = processes() <= answers.keys()
            if not is_answered or not all(one.body[1] for one in answers.values()):
                return self._mailbox.is_closed
        return True
