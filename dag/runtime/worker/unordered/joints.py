"""The two things that wait for a reservation: a block in lockstep, and a communicator's edge."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from .....channels._native._core import VERDICT_SUSPENDED, Activation, Mailbox, RingClosed
from .....channels.codec import Message
from .....channels.transport.base import EdgeReader
from .....channels.transport.device.communicator import TensorSender
from ...mailbox import detached, size_of
from ..transfers import CommunicatorFailed, Slots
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
        activation = mailbox.activation
        ticket = Ticket(self._joint, activation.number, mailbox.item, priority=activation.priority)
        activation.memo(self._block, Vote(activation, ticket, slots.copy()))
        mailbox.verdict = VERDICT_SUSPENDED
        self._reservations.vote(ticket)

    def is_over(self, execution: int) -> bool:
        activation = self._mailbox.find(execution)
        return activation is None or activation.is_finished(self._block)

    def commit(self, ticket: Ticket) -> tuple[Ticket, bool]:
        activation = self._mailbox.find(ticket.execution)
        if activation is None or activation.is_finished(self._block):
            return ticket, False
        vote = activation.memo(self._block)
        self._reservations.check(vote and vote.ticket, ticket)
        vote.is_committed, self._committed = True, vote
        return ticket, True

    def in_turn(self, ticket: Ticket, request: Callable[[], None]) -> None:
        request()

    def on_decided(self, ticket: Ticket) -> None:
        pass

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

    def commit(self, ticket: Ticket) -> tuple[Ticket, bool]:
        return ticket, True

    def in_turn(self, ticket: Ticket, request: Callable[[], None]) -> None:
        request()

    def on_decided(self, ticket: Ticket) -> None:
        pass

    def skip(self, ticket: Ticket) -> None:
        raise RuntimeError("a transfer was refused")


class Queued(NamedTuple):
    activation: Activation
    #: As the receiver is told of it.
    call: tuple[int, ...]
    message: Message
    tensors: list[Any]


class Sending(_Transfer):
    """Works on a copy of the tensors, so it needs no lock and the actor's steps can go on."""

    def __init__(self, joint: int, sender: TensorSender, label: str) -> None:
        self.joint, self._sender, self._label = joint, sender, label
        sender.copies, sender.keeps_order = True, False
        #: By the identity of their ticket.
        self._queued: dict[tuple[int, ...], list[Queued]] = {}
        #: Whether values share a ticket until it is reserved, so that a batch's stay together.
        self.joins = False
        self._open: list[Queued] | None = None

    def attach(self, mailbox: Mailbox, reservations: Reservations) -> None:
        self._mailbox, self._reservations = mailbox, reservations
        reservations.members[self.joint] = self

    def queue(self, message: Message) -> int:
        activation, tensors = self._mailbox.activation, self._sender.take_tensors()
        size = size_of(message) + sum(tensor.nbytes for tensor in tensors)
        item, priority = self._mailbox.item, activation.priority
        call = activation.number, item, size, priority, *self._address()
        value = Queued(activation, call, detached(message), tensors)
        activation.pin()
        # The first value's priority, and a pause that holds it, must not delay another.
        if self._open and priority <= self._open[0].call[3] and not self._mailbox.held_below:
            self._open.append(value)
            return size
        ticket = Ticket(self.joint, activation.number, item, priority=priority)
        values = self._queued[ticket.identity] = [value]
        self._open = values if self.joins else None
        self._propose(ticket)
        return size

    def _address(self) -> tuple[int, ...]:
        return ()

    def _propose(self, ticket: Ticket) -> None:
        self._reservations.vote(ticket)

    def commit(self, ticket: Ticket) -> tuple[Ticket, bool]:
        if (values := self._queued[ticket.identity]) is self._open:
            self._open = None
        return ticket._replace(calls=[value.call for value in values]), True

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        for value in self._queued.pop(ticket.identity):
            self._transmit(value)
            value.activation.unpin()
        on_left()

    def _transmit(self, value: Queued) -> None:
        try:
            self._sender.ring.send(value.message)
            self._sender.transmit(value.tensors)
        except RingClosed:
            raise
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "sending its tensors") from None

    def close(self) -> None:
        self._queued.clear()
        self._open = None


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
        for call in ticket.calls:
            self._receive(*call)
        on_left()

    def _take(self) -> Any:
        """The next value, as the ports keep it."""
        try:
            arrival = self._receiver.unpack(self._receiver.ring.receive() or b"")
        except RingClosed:
            raise
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "receiving its tensors") from None
        return self._hold(lambda: arrival.finish())

    def _receive(self, execution: int, item: int, size: int, priority: int) -> None:
        held = self._take()
        if (activation := self._mailbox.find(execution)) is not None:
            activation.priority = priority  # such an edge has no envelopes
            activation.deliver(self._edge, item, held, size)

    def close(self) -> None:
        pass
