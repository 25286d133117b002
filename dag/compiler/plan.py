"""The compiler's result: printable data that says what each party does in one execution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ...channels import ChannelType
from ...channels.shm.mesh import Route
from ..nodes.patterns import Pattern, leaves, render
from .flow import DRIVER

#: The channel on which the driver tells every actor that an execution has been committed.
CLOCK = 0


@dataclass(frozen=True)
class ChannelPlan:
    label: str
    route: Route
    type: ChannelType


@dataclass(frozen=True)
class Read:
    channel: int
    slot: int

    def __str__(self) -> str:
        return f"READ     %{self.slot} <- channel {self.channel}"


@dataclass(frozen=True)
class Compute:
    """Patterns have slots for leaves. `done` gets None, and `after` slots are only checked."""

    label: str
    method: str
    args: tuple[Pattern, ...]
    kwargs: Mapping[str, Pattern]
    after: tuple[int, ...]
    results: tuple[int, ...]
    done: int | None
    concurrency_group: str

    @property
    def uses(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(leaves([*self.args, *self.kwargs.values(), *self.after])))

    @property
    def fills(self) -> tuple[int, ...]:
        return self.results if self.done is None else (*self.results, self.done)

    def __str__(self) -> str:
        arguments = [_text(arg) for arg in self.args]
        arguments += [f"{name}={_text(arg)}" for name, arg in self.kwargs.items()]
        after = f" after {_slots(self.after)}" if self.after else ""
        done = "" if self.done is None else f", then %{self.done}"
        return (
            f"COMPUTE  {_slots(self.results)} = {self.label}({', '.join(arguments)}){after}{done}"
        )


@dataclass(frozen=True)
class Write:
    channel: int
    slot: int
    label: str

    def __str__(self) -> str:
        return f"WRITE    %{self.slot} -> channel {self.channel}"


@dataclass(frozen=True)
class Free:
    slots: tuple[int, ...]

    def __str__(self) -> str:
        return f"FREE     {_slots(self.slots)}"


Operation: TypeAlias = Read | Compute | Write | Free


@dataclass(frozen=True)
class ActorPlan:
    """An execution's values live in numbered slots. `constants` maps slots to the bindings."""

    name: str
    slots: int
    constants: Mapping[int, int]
    operations: tuple[Operation, ...]

    def channels(self) -> list[int]:
        return [CLOCK, *(op.channel for op in self.operations if isinstance(op, (Read, Write)))]


@dataclass(frozen=True)
class DriverPlan:
    """The leaves of `outputs` index the results, then the echoed inputs, then the constants."""

    inputs: Mapping[int | str | None, int]  # key -> channel
    results: tuple[int, ...]
    echoes: tuple[int | str | None, ...]
    constants: tuple[int, ...]
    outputs: tuple[Pattern, ...]
    is_multi_output: bool
    positions: int


@dataclass(frozen=True)
class Plan:
    channels: tuple[ChannelPlan, ...]
    driver: DriverPlan
    #: Actor i is party i + 1.
    actors: tuple[ActorPlan, ...]

    def party_name(self, party: int) -> str:
        return "driver" if party == DRIVER else f"{self.actors[party - 1].name}#{party}"

    def __str__(self) -> str:
        lines = ["channels"]
        for channel in self.channels:
            route = channel.route
            readers = ", ".join(map(self.party_name, route.readers))
            lines.append(
                f"  {route.id}: {channel.label}: {self.party_name(route.writer)} -> {readers} "
                f"({channel.type}, {route.capacity} deep)"
            )
        for party, actor in enumerate(self.actors, start=1):
            lines.append(self.party_name(party))
            if actor.constants:
                lines.append(f"  CONSTANT {_slots(tuple(actor.constants))}")
            lines.extend(f"  {operation}" for operation in actor.operations)
        return "\n".join(map(_printable, lines))


def _text(pattern: Pattern) -> str:
    return render(pattern, "%{}".format)


def _slots(slots: tuple[int, ...]) -> str:
    return ", ".join(map("%{}".format, slots))


def _printable(line: str) -> str:
    """A user's label must not add lines or steer a terminal."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
