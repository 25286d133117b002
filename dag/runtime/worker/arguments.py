"""Gives a step its arguments. As in a Ray call, each one is the step's own to change, unless it is
the result of an earlier step on this actor."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from ....channels.codec import Message, copies, decode
from ....channels.codec.copies import Copies
from ....channels.transport.shm.mesh import Mesh
from ...compiler.plan import ActorPlan, Compute, Read
from ...nodes.patterns import Pattern, assemble, leaves
from .transfers import Slots


class Arguments:
    def __init__(
        self, plan: ActorPlan, constants: Sequence[Any], mesh: Mesh, held: Iterable[int] = ()
    ) -> None:
        """The `held` slots may be given Copies too."""
        self._mesh = mesh
        #: The slots as each execution begins, with one more for HALTED.
        self.blank: Slots = [None] * (plan.slots + 1)
        for slot, constant in zip(plan.constants, constants, strict=True):
            self.blank[slot] = copies.of_constant(constant)
        users = Counter(
            slot
            for operation in plan.operations
            if isinstance(operation, Compute)
            for argument in (*operation.args, *operation.kwargs.values())
            for slot in set(leaves([argument]))
        )
        read = [operation.slot for operation in plan.operations if isinstance(operation, Read)]
        #: For each value from another process that is in several arguments, how many.
        self._users = {slot: users[slot] for slot in read if users[slot] > 1}
        #: The slots that may hold Copies.
        self._copied = {*self._users, *(s for s in plan.constants if type(self.blank[s]) is Copies)}
        self._copied.update(held)

    def unpacker(self, slot: int, unpack: Callable[[Message], Any]) -> Callable[[Message], Any]:
        """What makes the contents of this slot from a message."""
        if slot not in self._users:
            return unpack
        if unpack is decode:
            return partial(copies.of_message, self._users[slot])
        return lambda message: self.share(slot, unpack(message))

    def share(self, slot: int, value: Any) -> Any:
        """The contents of this slot, for a value that has arrived."""
        if slot not in self._users:
            return value
        accelerator = self._mesh.accelerator
        return copies.of_value(self._users[slot], value, accelerator and accelerator.device)

    def caller(self, method: Callable[..., Any], operation: Compute) -> Callable[[Slots], Any]:
        args = operation.args
        if operation.takes_only_slots and self._copied.isdisjoint(args):
            if len(args) == 1:
                (only,) = args
                return lambda slots: method(slots[only])
            return lambda slots: method(*map(slots.__getitem__, args))
        positional = list(map(self._getter, args))
        named = [(name, self._getter(arg)) for name, arg in operation.kwargs.items()]
        return lambda slots: method(
            *[get(slots) for get in positional], **{name: get(slots) for name, get in named}
        )

    def as_tuple(self, operation: Compute) -> Callable[[Slots], tuple[Any, ...]]:
        """Gives the arguments of an operation that has no named ones."""
        args: Any = operation.args
        if not operation.takes_only_slots or not self._copied.isdisjoint(args):
            return self.caller(lambda *given: given, operation)
        only = args[0]
        return itemgetter(*args) if args[1:] else lambda slots: (slots[only],)

    def _getter(self, argument: Pattern) -> Callable[[Slots], Any]:
        if type(argument) is int:
            return partial(_own, argument)
        used = set(leaves([argument]))
        if self._copied.isdisjoint(used):
            return lambda slots: assemble(argument, slots.__getitem__)
        return lambda slots: assemble(argument, {s: _own(s, slots) for s in used}.__getitem__)


def _own(slot: int, slots: Slots) -> Any:
    value = slots[slot]
    return value.take() if type(value) is Copies else value
