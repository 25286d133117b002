"""Lets the parties of a joint, such as a collective, enter it together or not at all.

    each party --VOTE--> first --RESERVE--> second --RESERVE--> ... last --GO--> each party

R1  A party votes when its block has its inputs and its credit. A transfer needs only the sender's.
R2  An actor has one reservation, for all of its graphs. Parties take theirs in one global order, so
    no two joints wait for each other. It runs other steps while it holds it.
R3  A party whose block has ended refuses, and then all skip. One that has reserved can no longer
    refuse: it enters at GO even if the execution has been cancelled since.
R4  Every message names its execution and item, and one that does not fit stops the graph.
R5  A ticket may cover several calls. Each party may change that list as it reserves, and all act on
    the one that comes with GO.
R6  A party whose GPU is too far behind asks for its reservation only once there is room, and runs
    other steps meanwhile. The room depends on joints that have had their GO, and so on no other.

tests/native has a model of this.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from .....channels.transport.device.resources import Accelerator
from ....compiler.mailbox import Joint

VOTE, RESERVE, GO = "vote", "reserve", "go"


class Ticket(NamedTuple):
    joint: int
    execution: int
    item: int
    #: Tells a batch from an earlier one that was proposed with the same first call.
    serial: int = 0
    priority: int = 0
    #: Of a batch or a transfer. Each begins with its execution and item.
    calls: Sequence[Any] = ()
    #: The calls that were proposed, and that a party will never run.
    refused: Sequence[Any] = ()

    @property
    def identity(self) -> tuple[int, ...]:
        return self.joint, self.execution, self.item, self.serial


class Member(Protocol):
    """This party's part in one joint."""

    def is_over(self, execution: int) -> bool:
        """Whether it will vote no more in this execution."""

    def in_turn(self, ticket: Ticket, request: Callable[[], None]) -> None:
        """Ask for the reservation, now or after the steps that are ready."""

    def commit(self, ticket: Ticket) -> tuple[Ticket, bool]:
        """The ticket to pass on, and whether it will enter."""

    def on_decided(self, ticket: Ticket) -> None:
        """At GO, whether or not it has committed."""

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        """`turn` is the same on all parties, and rises on each. An async step leaves later."""

    def skip(self, ticket: Ticket) -> None:
        """After `commit`."""

    def close(self) -> None: ...


class _Reservation:
    """This process's. It goes to the highest priority, and then to who came first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: The holder, and then those who wait, each with how to tell it and its priority.
        self._queue: deque[tuple[object, Callable[[], None], int]] = deque()

    def request(self, owner: object, grant: Callable[[], None], priority: int) -> bool:
        """Returns whether it was free. If not, `grant` is called later, on any thread."""
        with self._lock:
            place = len(self._queue)
            while place > 1 and self._queue[place - 1][2] < priority:
                place -= 1
            self._queue.insert(place, (owner, grant, priority))
            return len(self._queue) == 1

    def holder(self) -> object:
        with self._lock:
            return self._queue[0][0] if self._queue else None

    def release(self) -> None:
        with self._lock:
            self._queue.popleft()
            if self._queue:
                self._queue[0][1]()

    def forget(self, owner: object) -> None:
        with self._lock:
            was_holder = bool(self._queue) and self._queue[0][0] is owner
            self._queue = deque(entry for entry in self._queue if entry[0] is not owner)
            if was_holder and self._queue:
                self._queue[0][1]()


_reservation = _Reservation()
os.register_at_fork(after_in_child=_reservation.__init__)  # type: ignore[misc]


class Reservations:
    """Of one graph on one actor, or of one of its lanes, for its scheduler's thread."""

    def __init__(
        self,
        party: int,
        joints: Sequence[Joint] | Mapping[int, Joint],
        send: Callable[..., None],
        flush_to: Callable[[Sequence[int]], None],
        post: Callable[[Callable[[], None]], None],
        is_held: Callable[[int], bool],
    ) -> None:
        """`send` takes a party, which may be this one, and a message's fields."""
        self._party, self._joints = party, joints
        self._send, self._flush_to, self._post, self._is_held = send, flush_to, post, is_held
        self.members: dict[int, Member] = {}
        #: By joint and execution: the item, and how many have voted for it.
        self._votes: dict[tuple[int, int], tuple[int, int]] = {}
        self._held_back: list[Ticket] = []
        #: For the joints that call a communicator.
        self.accelerators: dict[int, Accelerator] = {}
        self._without_room: list[tuple[Ticket, int]] = []
        self._reserved: Ticket | None = None
        self._requests = 0
        #: Whether the scheduler's thread is in a joint.
        self.is_entering = False
        #: One more than the last turn that this party has reserved for.
        self._next_turn = 0

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def holder(self) -> tuple[Ticket | None, bool]:
        """What this actor is reserved for, and whether that is another graph. For any thread."""
        return self._reserved, _reservation.holder() not in (None, self)

    @property
    def is_holder(self) -> bool:
        return _reservation.holder() is self

    def vote(self, ticket: Ticket) -> None:
        self._send(self._joints[ticket.joint].parties[0], VOTE, ticket)

    def on_vote(self, fields: Sequence[Any]) -> None:
        ticket = Ticket(*fields)
        joint, key = self._joints[ticket.joint], (ticket.joint, ticket.execution)
        if joint.channel is None:
            if self.members[ticket.joint].is_over(ticket.execution):
                return
            item, count = self._votes.pop(key, (ticket.item, 0))
            self.check(ticket._replace(item=item), ticket)
            if count + 1 < len(joint.parties):
                self._votes[key] = item, count + 1
                return
        self._begin(ticket)

    def forget_votes(self, joint: int, execution: int) -> None:
        self._votes.pop((joint, execution), None)

    def _begin(self, ticket: Ticket) -> None:
        if self._is_held(ticket.execution):
            self._held_back.append(ticket)
        else:
            self.on_reserve(ticket, 0, True)

    def release_held(self) -> None:
        tickets, self._held_back = self._held_back, []
        for ticket in tickets:
            self._begin(ticket)

    def on_reserve(self, fields: Sequence[Any], turn: int, runs: bool) -> None:
        ticket = Ticket(*fields)
        if not runs:
            return self._pass_on(ticket, turn, False)
        self._requests += 1
        self.members[ticket.joint].in_turn(ticket, partial(self._request, ticket, turn))

    def _request(self, ticket: Ticket, turn: int) -> None:
        accelerator = self.accelerators.get(ticket.joint)
        if accelerator is None or (not self._without_room and accelerator.has_room()):
            return self._queue_up(ticket, turn)
        self._without_room.append((ticket, turn))
        if len(self._without_room) == 1:
            accelerator.when_room(partial(self._post, self._on_room))

    def _on_room(self) -> None:
        waiting, self._without_room = self._without_room, []
        for ticket, turn in waiting:
            self._request(ticket, turn)

    def _queue_up(self, ticket: Ticket, turn: int) -> None:
        granted = partial(self._on_granted, ticket, turn)
        if _reservation.request(self, partial(self._post, granted), ticket.priority):
            granted()

    def _on_granted(self, ticket: Ticket, turn: int) -> None:
        if not self.members:  # it has been closed since
            return
        ticket, runs = self.members[ticket.joint].commit(ticket)
        if runs:
            self._reserved = ticket
        else:
            self._release()
        self._pass_on(ticket, max(turn, self._next_turn), runs)

    def _pass_on(self, ticket: Ticket, turn: int, runs: bool) -> None:
        parties = self._joints[ticket.joint].parties
        if self._party != parties[-1]:
            return self._send(parties[parties.index(self._party) + 1], RESERVE, ticket, turn, runs)
        for party in parties[:-1]:
            self._send(party, GO, ticket, turn, runs)
        if runs:
            self._flush_to(parties[:-1])  # they must have it before this party blocks
        self.on_go(ticket, turn, runs)

    def on_go(self, fields: Sequence[Any], turn: int, runs: bool) -> None:
        ticket = Ticket(*fields)
        self.members[ticket.joint].on_decided(ticket)
        if runs:
            self.check(self._reserved, ticket)
            self._next_turn = turn + 1
            self.is_entering = True
            try:
                self.members[ticket.joint].enter(ticket, turn, self._release)
            finally:
                self.is_entering = False
        elif self._reserved is not None and self._reserved.identity == ticket.identity:
            self.members[ticket.joint].skip(ticket)
            self._release()

    def _release(self) -> None:
        self._reserved = None
        self._requests -= 1
        _reservation.release()

    def check(self, expected: Ticket | None, ticket: Ticket) -> None:
        if expected is None or expected.identity != ticket.identity:
            own = expected and f"item {expected.item} of execution {expected.execution}"
            raise RuntimeError(
                f"the parties of {self._joints[ticket.joint].label} are out of step: one is at "
                f"item {ticket.item} of execution {ticket.execution}, and one at {own or 'none'}"
            )

    def close(self) -> None:
        _reservation.forget(self)
        self._without_room.clear()
        while self.members:
            self.members.popitem()[1].close()
