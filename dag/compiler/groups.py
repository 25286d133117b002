"""Forms the groups of actors that need a communicator: as few as will serve."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...channels.platform import Placement
from ..errors import CompileError
from .flow import Collective, Flow
from .transports import Transport, Way, choose_for_collective, has_a_device_each, tls_obstacle

#: A CPUCommunicator has a ring for every two members, so more are grouped edge by edge.
_MAX_SHARED_CPU_GROUP = 32

#: A writer and a reader.
Pair = tuple[int, int]


@dataclass
class Group:
    id: int
    transport: Transport
    #: Parties, in the order of the ranks that they are built with.
    members: tuple[int, ...]
    pairs: dict[Pair, None] = field(default_factory=dict)
    has_collectives: bool = False


def communicator_of(member: Placement) -> str:
    """The name of the class in its AcceleratorContext."""
    return member.communicator or ("NcclCommunicator" if member.device else "CPUCommunicator")


def check_registrations(label: str, members: Sequence[Placement], names: Sequence[str]) -> None:
    first = members[0]
    for other, name in zip(members[1:], names[1:], strict=True):
        if other.communicator != first.communicator:
            raise CompileError(
                f"cannot carry {label}: {names[0]} has registered "
                f"{first.communicator or 'no communicator'}, and {name} "
                f"{other.communicator or 'none'}; call register_accelerator_context on the "
                "driver, which reaches every actor"
            )


def check_encryption(label: str, communicator: str, members: Sequence[Placement]) -> None:
    if obstacle := tls_obstacle(communicator, members):
        raise CompileError(
            f"cannot carry {label}: {obstacle}. With transport='shm' it goes through host "
            "memory, and is encrypted"
        )


def creation_forbidden(actor: str) -> CompileError:
    return CompileError(
        f"default_communicator=None forbids creating a communicator, but {actor} has an edge or a "
        "collective that was given none; pass one as its transport, or use "
        "default_communicator='create'"
    )


class Grouper:
    """Collectives come first, so that edges can use their groups."""

    def __init__(self, flow: Flow, placements: Sequence[Placement]) -> None:
        self._flow = flow
        self._placements = placements
        self._groups: dict[tuple[Transport, tuple[int, ...]], Group] = {}

    @property
    def groups(self) -> list[Group]:
        return list(self._groups.values())

    def for_collective(self, collective: Collective, label: str) -> Group:
        given = collective.given
        if given is None and collective.transport != "cpu":
            given = self._flow.default_communicator
        if given is None:
            places = [self._placements[party] for party in collective.members]
            way = choose_for_collective(collective.transport, places)
            group = self._group(way, collective.members, label)
        else:
            group = self._group(given, self._flow.communicators[given].members, label)
            if set(group.members) != set(collective.members):
                raise CompileError(
                    f"{label} is among {self._names(collective.members)}, but its communicator "
                    f"is among {self._names(group.members)}; give it one of the same actors"
                )
        group.has_collectives = True
        return group

    def for_edges(
        self, edges: dict[tuple[Transport, Pair], str]
    ) -> dict[tuple[Transport, Pair], Group]:
        """`edges` has the label of one edge for each key."""
        found: dict[tuple[Transport, Pair], Group] = {}
        created: dict[object, dict[Pair, str]] = defaultdict(dict)
        requires_tls = any(place.requires_tls for place in self._placements)
        for (transport, pair), label in edges.items():
            if isinstance(transport, int):
                found[transport, pair] = self._given_for_edge(transport, pair, label)
            else:
                writer = self._placements[pair[0]]
                kind = writer.communicator or (writer.device and writer.device.type)
                # Edges that each stay on one host must not add up to a group that spans hosts.
                host = kind and requires_tls and writer.machine
                created[kind, host][pair] = label
        for pairs in created.values():
            shared = self._shared_group(pairs)
            for pair, label in pairs.items():
                ends = tuple(sorted(pair))
                found[Way.CONTEXT, pair] = shared or self._group(Way.CONTEXT, ends, label)
        for (_, pair), group in found.items():
            group.pairs[pair] = None
        return found

    def _given_for_edge(self, given: int, pair: Pair, label: str) -> Group:
        members = self._flow.communicators[given].members
        if missing := [party for party in pair if party not in members]:
            raise CompileError(
                f"cannot carry {label}: its communicator does not include {self._names(missing)}"
            )
        return self._group(given, members, label)

    def _shared_group(self, pairs: dict[Pair, str]) -> Group | None:
        members = {party for pair in pairs for party in pair}
        for group in self._groups.values():
            if group.transport is Way.CONTEXT and members <= set(group.members):
                return group
        places = [self._placements[party] for party in members]
        if not places[0].communicator and not (
            has_a_device_each(places) if places[0].device else len(places) <= _MAX_SHARED_CPU_GROUP
        ):
            return None
        return self._group(Way.CONTEXT, tuple(sorted(members)), next(iter(pairs.values())))

    def _group(self, transport: Transport, members: tuple[int, ...], label: str) -> Group:
        if (transport, members) not in self._groups:
            places = [self._placements[party] for party in members]
            if transport is Way.CONTEXT:
                check_registrations(label, places, [self._names([party]) for party in members])
            group = Group(len(self._groups), transport, members)
            check_encryption(label, self.describe(group), places)
            self._groups[transport, members] = group
        return self._groups[transport, members]

    def spans_hosts(self, group: Group) -> bool:
        return len({self._placements[party].machine for party in group.members}) > 1

    def describe(self, group: Group) -> str:
        if isinstance(group.transport, int):
            return self._flow.communicators[group.transport].name
        if group.transport is Way.CPU:
            return "CPUCommunicator"
        return communicator_of(self._placements[group.members[0]])

    def _names(self, parties: Iterable[int]) -> str:
        return ", ".join(f"{self._flow.actors[party - 1]}#{party}" for party in parties)
