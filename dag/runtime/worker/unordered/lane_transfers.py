"""The edges of one lane that take its communicator. They have reservations of their own, which
queue for the process's one reservation with all others, and are given up with the lane.

    sender --OFFER--> replica --VOTE--> ... --GO--> both      replica <--RECEIVED-- receiver

T1  A transfer names each value's call at both ends, and may be the first word of that call.
T2  A value is delivered only once its tensors are whole, since the graph outlives an abort.
T3  A replica's call is not done until the receiver has its values.
T4  It is the replica that votes, between two steps, and it begins no step until the transfer is
    over. Otherwise the other end, which all the replicas share, would stay reserved for a step.
T5  After a failure nothing more is sent. The driver evicts one end, which fails its calls.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from .....channels._native._core import Activation, Mailbox, RingClosed
from .....channels.codec import Message
from .....channels.transport.device.communicator import TensorReceiver, TensorSender
from ....compiler.mailbox import Joint
from ....compiler.plan import ChannelPlan
from ...lanes import Lane
from ..transfers import CommunicatorFailed
from .joints import Receiving, Sending
from .lane_devices import LaneDevices
from .notices import Notices
from .reservations import GO, RESERVE, VOTE, Reservations, Ticket

#: The kind of notice that has all the others in it, after its sender's process.
NOTICE = "transfer"
OFFER, RECEIVED = "offer", "received"


class LaneTransfers:
    """Once its edges have been added, it is for the scheduler's thread."""

    def __init__(
        self,
        lane: Lane,
        devices: LaneDevices,
        is_replica: bool,
        process: int,
        mailbox: Mailbox,
        notices: Notices,
        post: Callable[[Callable[[], None]], None],
        awaited: set["LaneTransfers"],
    ) -> None:
        """It is in `awaited` while T4 holds back this process's steps."""
        assert lane.end.plan.group is not None
        self.devices, self.peer, self.mailbox = devices, lane.end.peer, mailbox
        self.is_replica, self.is_peer_replica = is_replica, bool(lane.end.pool)
        self._party, self._order = lane.mesh.party, lane.end.plan.group.members
        self._process, self._notices, self._awaited = process, notices, awaited
        #: By channel.
        self._joints: dict[int, Joint] = {}
        self._sendings: list[_Sending] = []
        self._votes = 0
        #: For T3, the calls of each transfer that has been sent.
        self.unconfirmed: deque[list[Activation]] = deque()
        self.reservations = Reservations(
            self._party,
            self._joints,
            self._send,
            lambda _: notices.flush_to([self.peer], lambda: devices.is_broken),
            post,
            lambda execution: execution < mailbox.held_below,
        )
        self.handlers: dict[str, Callable[..., None]] = {
            OFFER: lambda fields: self.vote(Ticket(*fields)),
            VOTE: self.reservations.on_vote,
            RESERVE: self.reservations.on_reserve,
            GO: self.reservations.on_go,
            RECEIVED: self._on_received,
        }

    def _add_joint(self, plan: ChannelPlan) -> int:
        self._joints[plan.route.id] = Joint(plan.label, self._order, plan.route.id)
        return plan.route.id

    def add_sending(
        self, plan: ChannelPlan, edge: int, sender: TensorSender
    ) -> Callable[[Message], int]:
        """Returns the edge's carrier."""
        self._sendings.append(sending := _Sending(self, edge, self._add_joint(plan), sender, plan))
        sending.attach(self.mailbox, self.reservations)
        return sending.queue

    def add_receiving(
        self, plan: ChannelPlan, edge: int, receiver: TensorReceiver, hold: Callable[..., Any]
    ) -> None:
        receiver.waits = True
        receiving = _Receiving(self, self._add_joint(plan), edge, receiver, plan.label, hold)
        receiving.attach(self.mailbox, self.reservations)

    def _send(self, party: int, kind: str, *fields: Any) -> None:
        if party == self._party:
            self._notices.send_here(NOTICE, self.peer, kind, *fields)
        else:
            self.tell_peer(kind, *fields)

    def tell_peer(self, kind: str, *fields: Any) -> None:
        self._notices.send(self.peer, NOTICE, self._process, kind, *fields)

    def vote(self, ticket: Ticket) -> None:
        self._votes += 1
        self._awaited.add(self)
        self.reservations.vote(ticket)
        self.mailbox.events.append(bool)  # any event ends the run of blocks that this may be in

    def on_entered(self) -> None:
        """For a transfer that this end has voted for."""
        self._votes -= 1
        if not self._votes:
            self._awaited.discard(self)

    def fail(self, error: RingClosed | CommunicatorFailed) -> None:
        self.devices.fail(error.__context__ or error)

    def _on_received(self) -> None:
        for activation in self.unconfirmed.popleft():
            activation.unpin()

    def abandon(self) -> None:
        """The peer has gone, so nothing that is for it is wanted."""
        for sending in self._sendings:
            self.unconfirmed.append(sending.withdraw_all())
        while self.unconfirmed:
            self._on_received()
        self.close()

    def close(self) -> None:
        self._awaited.discard(self)
        self.reservations.close()
        self._sendings.clear()
        self.unconfirmed.clear()
        self.handlers.clear()


class _Sending(Sending):
    def __init__(
        self, lane: LaneTransfers, edge: int, joint: int, sender: TensorSender, plan: ChannelPlan
    ) -> None:
        super().__init__(joint, sender, plan.label)
        self._lane, self._edge, self.joins = lane, edge, True

    def _address(self) -> tuple[int, ...]:
        return self._mailbox.ticket_on(self._edge), self._mailbox.activation.key

    def _propose(self, ticket: Ticket) -> None:
        if self._lane.is_peer_replica:
            self._lane.tell_peer(OFFER, ticket)
        else:
            self._lane.vote(ticket)

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        lane, values, sent = self._lane, self._queued[ticket.identity], []
        try:
            while values:
                lane.devices.wait_for(self._sender)
                sent.append(values[0].activation)
                self._transmit(values.pop(0))
        except (RingClosed, CommunicatorFailed) as error:
            lane.fail(error)
        if not values:
            del self._queued[ticket.identity]
        if lane.is_replica:
            lane.unconfirmed.append(sent)
        else:
            for activation in sent:
                activation.unpin()
        if not lane.is_peer_replica:
            lane.on_entered()
        on_left()

    def withdraw_all(self) -> list[Activation]:
        """Returns the calls that were pinned for the values."""
        values = [value for own in self._queued.values() for value in own]
        for value in values:
            self._sender.withdraw(value.message)
        return [value.activation for value in values]


class _Receiving(Receiving):
    def __init__(self, lane: LaneTransfers, *parts: Any) -> None:
        super().__init__(*parts)
        self._lane = lane

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        lane = self._lane
        try:
            for call in ticket.calls:
                lane.devices.wait_for(self._receiver)
                held = self._take()
                if lane.devices.is_broken:  # an abort may have ended the call early
                    raise RingClosed
                self._mailbox.deliver(lane.peer, self._edge, held, call)
            if lane.is_peer_replica:
                lane.tell_peer(RECEIVED)
        except (RingClosed, CommunicatorFailed) as error:
            lane.fail(error)
        if lane.is_replica:
            lane.on_entered()
        on_left()
