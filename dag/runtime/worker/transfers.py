"""The operations of a plan that use a communicator.

Until a communicator is called, an error fails one execution, and the peers learn of it from the
ring. An error inside one leaves its members out of step, so it ends the graph.

They hold the actor's lock while they read a step's result, which may be part of its state. Where
that could keep a peer waiting for ever, they work on a copy, without the lock.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from ....channels._native._core import RingClosed
from ....channels.codec import Failure
from ....channels.transport.base import EdgeReader, EdgeWriter
from ....channels.transport.device.communicator import Arrival, TensorSender
from ....channels.transport.device.resources import Accelerator
from ....channels.transport.shm.mesh import Mesh
from ...compiler.plan import Await, CollectiveOp, Operation, Receive
from ..assignment import Assignment
from .collectives.headers import HeaderExchange
from .guard import sends_by_first_transfer
from .serial_actor import SerialActor

Slots: TypeAlias = list[Any]
Action: TypeAlias = Callable[[Slots], None]
#: Takes the error, the step, and what was being done. Tells the driver at once.
Fail: TypeAlias = Callable[[BaseException, str, str], Failure]
#: The last slot, which no plan names. Once a step has failed or been skipped, it has the Failure.
HALTED = -1


def failure_before(slots: Slots, uses: tuple[int, ...]) -> Failure | None:
    """Why a step must be skipped. Running it might complete an update that is half done."""
    for slot in uses:
        if type(slots[slot]) is Failure:
            return slots[slot]  # type: ignore[no-any-return]
    return slots[HALTED]  # type: ignore[no-any-return]


def halt(slots: Slots, fills: tuple[int, ...], failure: Failure) -> None:
    for slot in (*fills, HALTED):
        slots[slot] = failure


class CommunicatorFailed(Exception):
    def __init__(self, error: BaseException, step: str, doing: str) -> None:
        super().__init__(step)
        self.failure = Failure.of(error, step, f"{doing}, which has stopped the graph")


class _Sending:
    """The action of a SEND."""

    def __init__(
        self, write: Action, sender: TensorSender, label: str, unlock: Callable[[], None]
    ) -> None:
        self._write, self._sender, self._label, self._unlock = write, sender, label, unlock

    def copy(self, slots: Slots) -> None:
        """Write the ring's message ahead of time, and keep a copy of the tensors."""
        self._sender.copies = True
        self._write(slots)

    def __call__(self, slots: Slots) -> None:
        if self._sender.copies:
            self._sender.copies = False
            self._unlock()
        else:
            self._write(slots)
        try:
            self._sender.transmit()
        except BaseException as error:
            raise CommunicatorFailed(error, self._label, "sending its tensors") from None


class Transfers:
    def __init__(
        self,
        mesh: Mesh,
        assignment: Assignment,
        fail: Fail,
        actor: SerialActor | None,
        unlock: Callable[[], None],
    ) -> None:
        self._actor, self._unlock = actor, unlock
        self._accelerator = mesh.accelerator
        self._names = assignment.names
        self._fail = fail
        self._exchanges: dict[int, HeaderExchange] = {}
        channels = assignment.channels
        for group in (membership.plan for membership in assignment.memberships):
            routes = [channels[c].route for c in group.header_channels if c in channels]
            self._exchanges[group.id] = HeaderExchange(group.members, routes, mesh)

    def sending(self, write: Action, sender: EdgeWriter, label: str) -> Action:
        assert isinstance(sender, TensorSender)
        return self.with_room(_Sending(write, sender, label, self._unlock))

    def with_room(self, action: Action) -> Action:
        """An actor that has a lock waits for room before it takes that, as guard.py says."""
        if self._actor is not None:
            return action

        def wait_first(slots: Slots) -> None:
            self._accelerator.wait_for_room()
            action(slots)

        return wait_first

    def copy_before_waiting(self, operations: Sequence[Operation], actions: list[Any]) -> None:
        """Make the first transfer after a step copy all that the step sends, if the lock must be
        given up before the last has gone."""
        if self._actor is None:
            return
        for first, sends in sends_by_first_transfer(operations).items():
            receives = any(isinstance(one, Receive) for one in operations[first : sends[-1]])
            waits = receives or _is_on_host(self._accelerator)
            sendings = [actions[position] for position in sends]
            actions[first] = partial(self._copy_first, waits, sendings, actions[first])

    def _copy_first(
        self, waits: bool, sendings: list[_Sending], transfer: Action, slots: Slots
    ) -> None:
        # Two drivers' transfers have no common order, so each could wait for the other's lock.
        if waits or (self._actor is not None and self._actor.has_several_drivers):
            for sending in sendings:
                sending.copy(slots)
            self._unlock()
        transfer(slots)

    def receiving(self, receiver: EdgeReader, slot: int, label: str) -> Action:
        def receive(slots: Slots) -> None:
            self._accelerator.wait_for_room()
            try:
                slots[slot] = receiver.unpack(receiver.ring.receive() or b"")
            except RingClosed:
                raise
            except BaseException as error:
                raise CommunicatorFailed(error, label, "receiving its tensors") from None

        return receive

    def awaiting(
        self, operation: Await, label: str, doing: str, share: Callable[[Any], Any]
    ) -> Action:
        slot = operation.slot

        def finish(slots: Slots) -> None:
            if type(slots[slot]) is Arrival:
                try:
                    slots[slot] = share(slots[slot].finish())
                except BaseException as error:
                    slots[slot] = self._fail(error, label, doing)

        return finish

    def _collective_call(self, operation: CollectiveOp, fail: Fail) -> Any:
        from .collectives.call import CollectiveCall  # only now, as it imports NumPy

        group = self._accelerator, self._exchanges[operation.group], self._names
        return CollectiveCall(
            operation, *group, self._actor, self._unlock, fail, CommunicatorFailed
        )

    def packed_collective(self, operation: CollectiveOp) -> Callable[..., Any]:
        """For a batch. It reports no error: the calls then run one by one, which finds whose."""
        return self._collective_call(operation, Failure.of).run_batch  # type: ignore[no-any-return]

    def collective(self, operation: CollectiveOp) -> Action:
        run = self._collective_call(operation, self._fail).run
        uses, inputs = operation.uses, operation.args

        def collective(slots: Slots) -> None:
            results = run([slots[slot] for slot in inputs], failure_before(slots, uses))
            if type(results) is Failure:
                return halt(slots, operation.fills, results)
            for slot, result in zip(operation.results, results, strict=True):
                slots[slot] = result

        return collective


def _is_on_host(accelerator: Accelerator | None) -> bool:
    """A send there waits for its receiver, which may be calling this actor."""
    return accelerator is not None and accelerator.device == "cpu"
