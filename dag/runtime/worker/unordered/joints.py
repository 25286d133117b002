"""The two things that wait for a reservation: a block in lockstep, and a communicator's edge."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from .....channels._native._core import VERDICT_SUSPENDED, Activation, Mailbox, RingClosed
from .....channels.codec import Message
from .....channels.transport.base import EdgeReader
from .....channels.transport.device.communicator import TensorSender
from ..transfers import CommunicatorFailed, Slots
from .outboxes import detached, size_of
from .reservations import Reservations, Ticket

#: Resumes a block with these slots, in this turn, and calls the last argument when it has run.
Run: TypeAlias = Callable[[Activation, Slots, int, Callable[[], None]], None]


class Turns:
    """Only steps in lockstep have an order that a named group's members agree on."""

    def __init__(self) -> None:
        #: The one that the scheduler's thread is working on.
        self.current: int | None = None
        self.finished = 0

    def finish(self, turn: int, function: Callable[..., None], *args: Any) -> None:
        self.current = turn
        try:
            function(*args)
        finally:
            self.current, self.finished = None, turn + 1


class Vote:
    """A block's inputs, from its vote until it is entered or skipped."""

    def __init__(self, activation: Activation, ticket: Ticket, slots: Slots) -> None:
        self.activation, self.ticket, self.slots = activation, ticket, slots
        self.is_committed = False
        self.then: Callable[[], None] | None = None

    def close(self, then: Callable[[], None]) -> None:
        if self.is_committed:
            self.then = then
        else:
            self.then = None
            then()


class JointBlock:
    def __init__(
        self,
        mailbox: Mailbox,
        reservations: Reservations,
        joint: int,
        block: int,
        run: Run,
    ) -> None:
        self._mailbox, self._reservations = mailbox, reservations
        self._joint, self._block, self._run = joint, block, run
        self._committed: Vote | None = None
        reservations.members[joint] = self

    def vote(self, slots: Slots) -> None:
        """The action in the place of the step's own."""
        mailbox = self._mailbox
        ticket = Ticket(self._joint, mailbox.activation.number, mailbox.item)
        mailbox.activation.memo(self._block, Vote(mailbox.activation, ticket, slots.copy()))
        mailbox.verdict = VERDICT_SUSPENDED
        self._reservations.vote(ticket)

    def is_over(self, execution: int) -> bool:
        activation = self._mailbox.find(execution)
        return activation is None or activation.is_finished(self._block)

    def commit(self, ticket: Ticket) -> bool:
        activation = self._mailbox.find(ticket.execution)
        if activation is None or activation.is_finished(self._block):
            return False
        vote = activation.memo(self._block)
        self._reservations.check(vote and vote.ticket, ticket)
        vote.is_committed, self._committed = True, vote
        return True

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        vote = self._committed
        assert vote is not None
        self._run(vote.activation, vote.slots, turn, partial(self._leave, ticket, on_left))

    def _leave(self, ticket: Ticket, on_left: Callable[[], None]) -> None:
        assert self._committed is not None
        self._committed.activation.memo(self._block, None)
        self.skip(ticket)
        on_left()

    def skip(self, ticket: Ticket) -> None:
        vote, self._committed = self._committed, None
        assert vote is not None
        vote.is_committed = False
        if vote.then is not None:
            vote.close(vote.then)

    def close(self) -> None:
        if (vote := self._committed) is not None:
            self._mailbox.garbage.append(vote.slots)
            self._committed, vote.slots, vote.then = None, [], None


class _Transfer:
    """It is carried out even for a cancelled execution, so nobody ever refuses."""

    def is_over(self, execution: int) -> bool:
        return False

    def commit(self, ticket: Ticket) -> bool:
        return True

    def skip(self, ticket: Ticket) -> None:
        raise RuntimeError("a transfer was refused")


class Sending(_Transfer):
    """Works on a copy of the tensors, so it needs no lock and the actor's steps can go on."""

    def __init__(self, joint: int, sender: TensorSender, label: str) -> None:
        self._joint, self._sender, self._label = joint, sender, label
        sender.copies, sender.keeps_order = True, False
        self._queued: dict[Ticket, tuple[Activation, Message, list[Any]]] = {}

    def attach(self, mailbox: Mailbox, reservations: Reservations) -> None:
        self._mailbox, self._reservations = mailbox, reservations
        reservations.members[self._joint] = self

    def queue(self, message: Message) -> int:
        activation, tensors = self._mailbox.activation, self._sender.take_tensors()
        size = size_of(message) + sum(tensor.nbytes for tensor in tensors)
        ticket = Ticket(self._joint, activation.number, self._mailbox.item, size)
        self._queued[ticket] = activation, detached(message), tensors
        activation.pin()
        self._reservations.vote(ticket)
        return size

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        activation, message, tensors = self._queued.pop(ticket)
        try:
            self._sender.ring.send(message)
            self._sender.transmit(tensors)
        except RingClosed:
            raise
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "sending its tensors") from None
        activation.unpin()
        on_left()

    def close(self) -> None:
        self._queued.clear()


class Receiving(_Transfer):
    def __init__(
        self, joint: int, edge: int, receiver: EdgeReader, label: str, hold: Callable[..., Any]
    ) -> None:
        """`hold` takes a function that gives the value, and makes what the edge's ports keep."""
        self._joint, self._edge, self._receiver = joint, edge, receiver
        self._label, self._hold = label, hold

    def attach(self, mailbox: Mailbox, reservations: Reservations) -> None:
        self._mailbox = mailbox
        reservations.members[self._joint] = self

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        try:
            arrival = self._receiver.unpack(self._receiver.ring.receive() or b"")
        except RingClosed:
            raise
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "receiving its tensors") from None
        held = self._hold(lambda: arrival.finish())
        if (activation := self._mailbox.find(ticket.execution)) is not None:
            activation.deliver(self._edge, ticket.item, held, ticket.size)
        on_left()

    def close(self) -> None:
        pass
