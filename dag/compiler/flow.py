"""A checked graph as plain data: who computes what, from what."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ...channels import ChannelType, ReduceOp
from ...channels.types import TensorHint
from ..nodes.inputs import InputKey, label_of
from ..nodes.patterns import Pattern, leaves

#: Parties are numbered: the driver, then the actors from 1.
DRIVER = 0
#: The `step` of a value that `execute` supplies.
INPUT = -1
#: The `part` of the empty value that says that a step has finished.
DONE = -1


class Value(NamedTuple):
    """A step's return number `part`, or a part of the input."""

    step: int
    part: InputKey


@dataclass(frozen=True)
class Fixed:
    """A constant, by its index in the bindings."""

    index: int


@dataclass(frozen=True)
class Given:
    """A communicator that the user made."""

    name: str
    #: Parties, by rank.
    members: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    """It is one step for each member, from step `first` on. `members` and `root` are parties."""

    first: int
    members: tuple[int, ...]
    op: ReduceOp | None
    root: int
    transport: str
    #: An index in `Flow.communicators`.
    given: int | None


@dataclass(frozen=True)
class Step:
    label: str
    party: int
    method: str
    args: tuple[Pattern, ...]
    kwargs: Mapping[str, Pattern]
    after: tuple[Value, ...]
    returns: int
    concurrency_group: str = ""
    collective: Collective | None = None

    def operands(self) -> Iterator[Value | Fixed]:
        return leaves([*self.args, *self.kwargs.values(), *self.after])


@dataclass(frozen=True)
class Flow:
    """`steps` are in an order that respects data, `after`, and each actor's bind order."""

    is_ordered: ClassVar[bool] = True

    actors: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Pattern, ...]
    is_multi_output: bool
    also: tuple[Value, ...]
    hints: Mapping[Value, ChannelType]
    #: How many positional arguments the InputNode mentions, used or not.
    positions: int
    communicators: tuple[Given, ...] = ()
    #: These two have indexes in `communicators`.
    given: Mapping[Value, int] = field(default_factory=dict)
    default_communicator: int | None = None
    creates_communicators: bool = True
    #: Whether the user has called `lockstep`, if only with no steps.
    has_lockstep: bool = False
    #: The parties that stand for replicas.
    pools: frozenset[int] = frozenset()

    def may_use_accelerators(self) -> bool:
        return any(map(may_use_accelerator, self.hints.values())) or any(
            step.collective for step in self.steps
        )

    def default_name(self) -> str:
        """It is the same at every compile of the same code, so metrics do not gain new labels."""
        return self.steps[-1].label

    def results(self) -> list[Value]:
        """What the driver must receive for an execution to be complete."""
        values = [leaf for leaf in leaves(self.outputs) if type(leaf) is Value]
        return [value for value in dict.fromkeys([*values, *self.also]) if value.step != INPUT]

    def producer(self, value: Value) -> int:
        return DRIVER if value.step == INPUT else self.steps[value.step].party

    def batch_size(self, value: Value) -> int:
        """The most messages of this value that are written at once."""
        return 1

    def describe(self, value: Value) -> str:
        if value.step == INPUT:
            return label_of(value.part)
        step = self.steps[value.step]
        if value.part == DONE:
            return f"end of {step.label}"
        return step.label if step.returns == 1 else f"{step.label}[{value.part}]"


def may_use_accelerator(hint: ChannelType) -> bool:
    return isinstance(hint, TensorHint) and getattr(hint, "transport", "") != "cpu"
