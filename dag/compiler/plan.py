"""The compiler's result: printable data that says what each party does in one execution."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ...channels import ChannelType, ReduceOp
from ...channels.transport.device.types import CommunicatorType, IpcType
from ...channels.transport.shm.mesh import Route
from ..nodes.inputs import InputKey
from ..nodes.patterns import Pattern, leaves, render
from ..text import printable
from .flow import DRIVER
from .mailbox import Dataflow, Iterate, MailboxPlan, Put, Take
from .stops import Stops
from .transports import Request

#: The channel on which the driver tells every actor that an execution has been committed. An
#: unordered graph has a link in its place.
CLOCK = 0
#: In a larger group the first member compares the headers, or their channels would grow as the
#: square.
MAX_DIRECT_HEADERS = 8


@dataclass(frozen=True)
class ChannelPlan:
    label: str
    route: Route
    type: ChannelType
    #: It serves another channel or a group, and no operation names it.
    is_aside: bool = False
    #: Why each reader's tensors take this way, for a value with a hint.
    reasons: Mapping[int, str] = field(default_factory=dict)
    #: A pool is at one end, so it has one reader, and is allocated with each lane.
    has_lanes: bool = False
    #: If each lane chooses its own transport for the tensors. `type` is for those that find none.
    request: Request | None = None


@dataclass(frozen=True)
class GroupPlan:
    """The actors that share a communicator."""

    id: int
    #: Of the communicator's class.
    name: str
    #: Parties, in the order of the ranks that they are built with.
    members: tuple[int, ...]
    #: The index in the bindings of the user's instance. Otherwise the members build one.
    given: int | None
    #: Whether they build one for the CPU, whatever their AcceleratorContext says.
    on_host: bool
    #: If so, a CPUCommunicator uses TCP between the hosts.
    spans_hosts: bool
    #: The (writer, reader) of its edges.
    pairs: tuple[tuple[int, int], ...]
    #: By member, the channel on which it tells the others what it brings to a collective.
    header_channels: tuple[int, ...]

    @property
    def short_name(self) -> str:
        return {"NcclCommunicator": "NCCL", "GlooCommunicator": "Gloo"}.get(self.name, self.name)


@dataclass(frozen=True)
class Read:
    channel: int
    slot: int

    def __str__(self) -> str:
        return f"READ     %{self.slot} <- channel {self.channel}"


class Receive(Read):
    """Matches a Send. Its slot is of use only after an Await."""

    def __str__(self) -> str:
        return f"RECEIVE  %{self.slot} <- channel {self.channel}"


@dataclass(frozen=True)
class Await:
    channel: int
    slot: int

    def __str__(self) -> str:
        return f"AWAIT    %{self.slot}"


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
    def takes_only_slots(self) -> bool:
        return not self.kwargs and all(type(arg) is int for arg in self.args)

    @property
    def fills(self) -> tuple[int, ...]:
        return self.results if self.done is None else (*self.results, self.done)

    def __str__(self) -> str:
        return f"COMPUTE  {self._call_text()}"

    def _call_text(self) -> str:
        arguments = [_text(arg) for arg in self.args]
        arguments += [f"{name}={_text(arg)}" for name, arg in self.kwargs.items()]
        after = f" after {_slots(self.after)}" if self.after else ""
        done = "" if self.done is None else f", then %{self.done}"
        return f"{_slots(self.results)} = {self.label}({', '.join(arguments)}){after}{done}"


class Builtin(Compute):
    """The work of a block that calls none of the user's methods. `method` is its kind's value."""

    def __str__(self) -> str:
        return f"{self.method.upper():8} {self._call_text()}"


@dataclass(frozen=True)
class CollectiveOp(Compute):
    """One member's part in a collective. `method` is its kind, and `root` a party."""

    group: int
    op: ReduceOp | None
    root: int

    def __str__(self) -> str:
        return f"COLLECTIVE {self._call_text()} in group {self.group}"


@dataclass(frozen=True)
class Write:
    channel: int
    slot: int
    label: str

    def __str__(self) -> str:
        return f"WRITE    %{self.slot} -> channel {self.channel}"


class Send(Write):
    """Through a communicator, so it may wait until its readers Receive."""

    def __str__(self) -> str:
        return f"SEND     %{self.slot} -> channel {self.channel}"


@dataclass(frozen=True)
class Free:
    slots: tuple[int, ...]

    def __str__(self) -> str:
        return f"FREE     {_slots(self.slots)}"


Operation: TypeAlias = Read | Await | Compute | Write | Free | Take | Iterate | Put


@dataclass(frozen=True)
class ActorPlan:
    """An execution's values live in numbered slots. `constants` maps slots to the bindings.

    With a mailbox each block has slots of its own, and `constants` maps the blocks' keys.
    """

    name: str
    slots: int
    constants: Mapping[int, int]
    operations: tuple[Operation, ...]
    mailbox: MailboxPlan | None = None


@dataclass(frozen=True)
class DriverPlan:
    """The leaves of `outputs` index the results, then the echoed inputs, then the constants.

    With a mailbox its ports stand for the results: the single ones, then one for each stream.
    """

    inputs: Mapping[InputKey, int]  # key -> channel
    results: tuple[int, ...]
    echoes: tuple[InputKey, ...]
    constants: tuple[int, ...]
    outputs: tuple[Pattern, ...]
    is_multi_output: bool
    positions: int
    #: The channel of a None for each execution, for blocks that have nothing else to wait for.
    start: int | None = None
    mailbox: MailboxPlan | None = None
    #: With replicas, an input may have several channels. This has each channel's input.
    sent: Mapping[int, InputKey] = field(default_factory=dict)
    #: The keys of the pools that the driver chooses for.
    keys: tuple[InputKey, ...] = ()


@dataclass(frozen=True)
class Plan:
    channels: tuple[ChannelPlan, ...]
    driver: DriverPlan
    #: Actor i is party i + 1.
    actors: tuple[ActorPlan, ...]
    groups: tuple[GroupPlan, ...]
    #: Of each party, numbered from the driver's 0.
    hosts: tuple[int, ...]
    #: These two are for an unordered graph. Only the driver needs `stops`.
    dataflow: Dataflow | None = None
    stops: Stops | None = field(default=None, compare=False)

    def party_name(self, party: int) -> str:
        return "driver" if party == DRIVER else f"{self.actors[party - 1].name}#{party}"

    def party_names(self, parties: Iterable[int]) -> str:
        return ", ".join(map(self.party_name, parties))

    def is_remote(self, channel: ChannelPlan, reader: int) -> bool:
        return self.hosts[reader] != self.hosts[channel.route.writer]

    def edges(self) -> list[ChannelPlan]:
        """The channels that carry the graph's values."""
        return [channel for channel in self.channels[CLOCK + 1 :] if not channel.is_aside]

    def transport(self, channel: ChannelPlan, reader: int) -> str:
        """By name, what takes a value's tensors to this reader."""
        if channel.request is not None:
            return "chosen for each replica"
        if isinstance(channel.type, CommunicatorType):
            return self.groups[channel.type.group].short_name
        if isinstance(channel.type, IpcType):
            return "CUDA IPC"
        return "TCP" if self.is_remote(channel, reader) else "shared memory"

    def _pool_text(self, party: int) -> str:
        if self.dataflow is None or (pool := self.dataflow.pool_of(party)) is None:
            return ""
        how = "by key" if pool.is_keyed else "by load"
        unit = "item" if pool.takes_items else "execution"
        return f": replicas, chosen {how} for each {unit} by {self.party_name(pool.chooser)}"

    def __str__(self) -> str:
        lines = ["channels"]
        for channel in self.channels:
            route = channel.route
            readers = self.party_names(route.readers)
            remote = self.party_names(reader for host in route.remote for reader in host)
            lines.append(
                f"  {route.id}: {channel.label}: {self.party_name(route.writer)} -> {readers} "
                f"({channel.type}, {route.capacity} deep{remote and f'; by TCP to {remote}'})"
            )
        if self.groups:
            lines.append("groups")
        for group in self.groups:
            lines.append(f"  {group.id}: {group.name} of {self.party_names(group.members)}")
        for party, actor in enumerate(self.actors, start=1):
            lines.append(self.party_name(party) + self._pool_text(party))
            if actor.mailbox is not None and self.dataflow is not None:
                lines += _block_lines(actor.mailbox, actor.operations, self.dataflow)
                continue
            if actor.constants:
                lines.append(f"  CONSTANT {_slots(tuple(actor.constants))}")
            lines.extend(f"  {operation}" for operation in actor.operations)
        return "\n".join(map(printable, lines))


def _block_lines(
    mailbox: MailboxPlan, operations: tuple[Operation, ...], dataflow: Dataflow
) -> list[str]:
    lines = []
    for number, block in enumerate(mailbox.blocks):
        notes = [f"for each item of {dataflow.scopes[block.scope].label}"] if block.scope else []
        notes += [f"follows {n} ({lag.name.lower().replace('_', ' ')})" for n, lag in block.follows]
        notes += [] if block.joint is None else [f"in joint {block.joint}"]
        notes += [] if block.batch is None else [f"in batches of up to {block.batch.max_size}"]
        lines.append("; ".join([f"  block {number}: {block.label}", *notes]))
        for index in block.ports:
            port = mailbox.ports[index]
            guard = "" if port.wanted is None else f", if {port.wanted}"
            lines.append(f"    port {index}: {port.label} ({port.mode.name.lower()}{guard})")
        if block.constants:
            lines.append(f"    CONSTANT {_slots(tuple(block.constants))}")
        lines += [f"    {operations[index]}" for index in block.operations]
    return lines


def _text(pattern: Pattern) -> str:
    return render(pattern, "%{}".format)


def _slots(slots: tuple[int, ...]) -> str:
    return ", ".join(map("%{}".format, slots))
