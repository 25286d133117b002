"""Batched steps in lockstep, and the collectives of their results.

The first party leads. The others tell it how far their calls of each execution go, and it proposes
a batch of calls that all have. As the proposal takes the reservations, each party strikes out the
calls that it has lost, or that its own `size` and `key` leave no room for. All run what is left.

A proposal waits among a member's ready steps, or it could starve them. The parties before that
member are reserved meanwhile, and can begin no joint of a higher priority. So the member declines
one that is still outranked after a while, and the next proposal takes its place in the line.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .....channels._native._core import Call, CallQueue
from ..transfers import Action, Slots
from .actions import Runtime
from .batches import BatchedStep, Batcher, Outcomes
from .grouping import NO_LIMIT, Group, Problem, Rank
from .reservations import Reservations, Ticket

OFFER = "offer"

_PATIENCE_NS = 10_000_000
#: After the mailbox's events and local readers, and before any priority.
_AT_ONCE: Rank = -(2**15), 1


class _Proposal(Group):
    """The leader's, as a member has it."""

    def __init__(self, priority: int, since_ns: int | None, request: Callable[[], None]) -> None:
        super().__init__()
        self.is_full, self.request = True, request
        self._came_ns = time.monotonic_ns()
        self.own_rank = -priority, since_ns or self._came_ns

    @property
    def rank(self) -> Rank:
        """After a while it goes ahead of the rest, if only to be declined."""
        return _AT_ONCE if time.monotonic_ns() - self._came_ns > _PATIENCE_NS else self.own_rank


class JointBatcher(Batcher):
    _may_stop = False

    def __init__(
        self,
        runtime: Runtime,
        own: BatchedStep,
        reservations: Reservations,
        parties: Sequence[int],
        party: int,
        send: Callable[..., None],
    ) -> None:
        super().__init__(runtime, own)
        joint = runtime.plan.blocks[own.block].joint
        assert joint is not None
        self._joint, self._reservations, self._parties = joint, reservations, parties
        self._position, self._send = parties.index(party), send
        reservations.members[joint] = self
        #: Those with calls of which the leader has not been told.
        self._unoffered: dict[CallQueue, None] = {}
        #: In the leader, by execution: the first item that each party lacks. Its own entry is the
        #: first that any has refused.
        self._offers: dict[int, list[int]] = {}
        self._proposals = 0
        self._proposed: list[_Proposal] = []
        #: In a member that declines the last proposal: since when it has had one waiting.
        self._declined_ns: int | None = None
        self._is_proposing = False
        self._committed: list[Call] = []
        self._is_full = False
        #: Of the async batch that is running: its turn, and what gives up the reservation.
        self._entered: tuple[int, Callable[[], None]] | None = None

    # Offering.

    def gather(self, slots: Slots) -> None:
        super().gather(slots)
        queue: CallQueue = self._mailbox.activation.memo(self._block)
        if not self._position:
            queue.agreed = min(self._offers.get(queue.activation.number, (0,)))
            return
        if not self._unoffered:  # one notice for all that is gathered now keeps a batch whole
            self._mailbox.events.append(self._offer)
        self._unoffered[queue] = None

    def _offer(self) -> None:
        offers = []
        for queue in self._unoffered:
            if calls := queue.calls:
                end = next((call.item for call in calls if call.problem), calls[-1].item + 1)
                offers.append((queue.activation.number, end))
        self._unoffered.clear()
        self._send(self._parties[0], OFFER, self._joint, self._position, offers)

    def on_offer(self, position: int, offers: Sequence[Sequence[int]]) -> None:
        for execution, end in offers:
            if self.is_over(execution):
                continue
            ends = self._offers.setdefault(execution, [NO_LIMIT, *[0] * len(self._parties[1:])])
            ends[position] = end if position else min(end, ends[0])
            if (queue := self._queue_of(execution)) is not None:
                queue.agreed = min(ends)
        self._groups = None

    def forget(self, execution: int) -> None:
        self._offers.pop(execution, None)

    def is_over(self, execution: int) -> bool:
        activation = self._mailbox.find(execution)
        return activation is None or activation.is_finished(self._block)

    def _queue_of(self, execution: int) -> CallQueue | None:
        activation = self._mailbox.find(execution)
        return None if activation is None else activation.memo(self._block)

    # Proposing.

    def _candidates(self) -> list[Group]:
        """A call that has failed needs nobody's agreement."""
        may_propose = not self._position and not self._is_proposing
        calls = self.waiting if may_propose else (call for call in self.waiting if call.problem)
        return [*self._grouping.groups(calls, self._mailbox.held_below), *self._proposed]

    def run(self, group: Group, first_rank: Callable[[], Rank]) -> None:
        if isinstance(group, _Proposal):
            self._proposed.remove(group)
            self._groups = None
            is_outranked = _AT_ONCE < first_rank() < group.own_rank
            self._declined_ns = group.own_rank[1] if is_outranked else None
            return group.request()
        first = group.calls[0]
        if first.problem is not None:
            return self._under_lock(first, partial(self._begin, group.calls))
        self._is_proposing, self._groups = True, None
        self._proposals += 1
        activation = first.queue.activation
        fields = self._joint, activation.number, first.item, self._proposals, activation.priority
        self._reservations.on_reserve(fields, 0, True)

    def in_turn(self, ticket: Ticket, request: Callable[[], None]) -> None:
        if not self._position:
            return request()
        self._proposed.append(_Proposal(ticket.priority, self._declined_ns, request))
        self._groups = None

    def commit(self, ticket: Ticket) -> tuple[Ticket, bool]:
        if self._declined_ns is not None:
            return ticket, False
        if self._position:
            calls, refused = self._find(ticket)
            group = next(iter(self._grouping.groups(calls, 0)), None)
            ticket = ticket._replace(refused=[*ticket.refused, *refused])
        else:  # only now, as more calls may have come while it waited for the reservation
            groups = self._grouping.groups(self.waiting, self._mailbox.held_below)
            group = self._first_due([one for one in groups if not one.calls[0].problem])[0]
        self._committed = [] if group is None else group.calls
        self._is_full = group is not None and group.is_full
        for call in self._committed:
            call.queue.is_busy = True
        return ticket._replace(calls=list(map(_name, self._committed))), group is not None

    def _find(self, ticket: Ticket) -> tuple[list[Call], list[tuple[int, int]]]:
        """The calls that it has, and those that it has lost."""
        calls: list[Any] = []
        refused = []
        for execution, item in ticket.calls:
            activation = self._mailbox.find(execution)
            if activation is None or item >= activation.limit(self._block):
                refused.append((execution, item))
                continue
            queue = activation.memo(self._block)
            call = queue and next((one for one in queue.calls if one.item == item), None)
            if call is None:
                self._reservations.check(None, ticket._replace(execution=execution, item=item))
            calls.append(call)
        return calls, refused

    def on_decided(self, ticket: Ticket) -> None:
        if not self._position:
            self._is_proposing = False
            self.on_offer(0, ticket.refused)

    # Running.

    def enter(self, ticket: Ticket, turn: int, on_left: Callable[[], None]) -> None:
        by_name = {_name(call): call for call in self._committed}
        calls = [by_name.pop((execution, item)) for execution, item in ticket.calls]
        self.full += self._is_full and not by_name
        queues, self._committed = {call.queue for call in calls}, []
        self._release([call for call in by_name.values() if call.queue not in queues])
        if self._own.step is not None:
            self._entered = turn, on_left
            return self._under_lock(calls[0], partial(self._begin, calls))
        self._runtime.turns.finish(turn, self._under_lock, calls[0], partial(self._begin, calls))
        self._release(calls)
        on_left()

    def skip(self, ticket: Ticket) -> None:
        calls, self._committed = self._committed, []
        self._release(calls)

    async def _call(self, *batch: Any) -> Any:
        if (entered := self._entered) is None:  # the graph has stopped
            raise asyncio.CancelledError
        with self._runtime.in_turn(entered[0]):
            return await super()._call(*batch)

    def _on_result(self, *outcome: Any) -> None:
        assert self._entered is not None
        (turn, on_left), self._entered = self._entered, None
        self._runtime.turns.finish(turn, super()._on_result, *outcome)
        on_left()

    def close(self) -> None:
        for call in self._committed:
            call.queue.then = None
            self.waiting.remove(call.queue.calls)
            self._finish_closing(call.queue)
        self._committed, self._entered = [], None
        self._unoffered.clear()
        self._proposed.clear()
        super().close()


class CollectiveBatcher(JointBatcher):
    """Its step's `method` runs the collective for many calls, and gives None for each that must
    run alone. Such a call has a fault, which `alone` then reports. For a call that has failed on
    this member only, it gives the error."""

    alone: Action

    def _begin(self, calls: list[Call], outcomes: Outcomes) -> None:
        if calls[0].problem is not None:
            return super()._begin(calls, outcomes)
        self.waiting.remove(calls)
        self.sizes[len(calls)] += 1
        operation, returned = self._own.operation, self._own.method([call.args for call in calls])
        self.waiting.take_out(calls, outcomes)
        for index, (call, results) in enumerate(zip(calls, returned, strict=True)):
            activation, slots, _ = outcomes[index]
            inputs, call.args = call.args, ()
            if isinstance(results, Exception):
                outcomes[index] = activation, slots, self._failing(Problem(results, self._label))
                continue
            places: Any = operation.args if results is None else operation.results
            for slot, value in zip(places, inputs if results is None else results, strict=True):
                slots[slot] = value
            if results is None:
                outcomes[index] = activation, slots, self.alone


def _name(call: Call) -> tuple[int, int]:
    return call.queue.activation.number, call.item
