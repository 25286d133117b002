"""The two things that wait for a reservation: a block in lockstep, and a communicator's edge."""

from collections.abc import Callable
from typing import Any

from .....channels._native._core import VERDICT_SUSPENDED, Activation, Mailbox, RingClosed
from .....channels.codec import Message
from .....channels.transport.base import EdgeReader
from .....channels.transport.device.communicator import TensorSender
from ..transfers import CommunicatorFailed, Slots
from .outboxes import detached, size_of
from .reservations import Reservations, Ticket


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
        run: Callable[[Activation, Slots, int], None],
    ) -> None:
        """`run` resumes the block with these slots, in this turn."""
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

    def enter(self, ticket: Ticket, turn: int) -> None:
        assert self._committed is not None
        self._committed.activation.memo(self._block, None)
        self._run(self._committed.activation, self._committed.slots, turn)
        self.skip(ticket)

    def skip(self, ticket: Ticket) -> None:
        vote, self._committed = self._committed, None
        assert vote is not None
        vote.is_committed = False
        if vote.then is not None:
            vote.close(vote.then)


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

    def enter(self, ticket: Ticket, turn: int) -> None:
        activation, message, tensors = self._queued.pop(ticket)
        try:
            self._sender.ring.send(message)
            self._sender.transmit(tensors)
        except RingClosed:
            raise
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "sending its tensors") from None
        activation.unpin()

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

    def enter(self, ticket: Ticket, turn: int) -> None:
        try:
            arrival = self._receiver.unpack(self._receiver.ring.receive() or b"")
        except RingClosed:
            raise
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "receiving its tensors") from None
        held = self._hold(lambda: arrival.finish())
        if (activation := self._mailbox.find(ticket.execution)) is not None:
            activation.deliver(self._edge, ticket.item, held, ticket.size)

    def close(self) -> None:
        pass
