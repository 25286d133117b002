"""Plans a lane: the channels between one replica and one other process.

The plan of a graph has one party for all the members of a pool, and does not say where they are. So
each lane is planned, and allocated, when its second end joins. It has its own numbers for parties.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...channels.platform import Placement
from ...channels.transport.device.types import IpcType
from ...channels.transport.shm.mesh import Route
from ...channels.transport.tcp.wiring import crossings
from .flow import DRIVER
from .groups import check_encryption, check_registrations, communicator_of, creation_forbidden
from .plan import ChannelPlan, GroupPlan, Plan
from .route import by_communicator, by_ipc
from .transports import Way, choose_between

#: The member that joins, and the process at the other end unless that is the driver.
MEMBER, OTHER = 1, 2
_LINK_CAPACITY = 128
_GROUP = 0


@dataclass(frozen=True)
class LanePlan:
    #: Of each party, numbered from the driver's 0.
    hosts: tuple[int, ...]
    #: By the party that writes it.
    links: Mapping[int, Route]
    #: By id. An edge's is the one that it has in the graph's plan.
    channels: Mapping[int, ChannelPlan]
    #: Of the two ends, in the order in which they are reserved, if any edge needs a communicator.
    group: GroupPlan | None = None

    @property
    def has_device_edges(self) -> bool:
        is_ipc = (isinstance(channel.type, IpcType) for channel in self.channels.values())
        return self.group is not None or any(is_ipc)

    @property
    def routes(self) -> list[Route]:
        return [*self.links.values(), *(channel.route for channel in self.channels.values())]


def plan_lane(plan: Plan, pool: int, other: int, placements: Sequence[Placement]) -> LanePlan:
    """`pool` and `other` are parties of the plan. `placements` is by the lane's."""
    machines: dict[str, int] = {}
    hosts = tuple(machines.setdefault(place.machine, len(machines)) for place in placements)
    ends = {pool: MEMBER, other: DRIVER if other == DRIVER else OTHER}

    def moved(route: Route) -> Route:
        writer, readers = ends[route.writer], (ends[route.readers[0]],)
        remote = crossings(writer, readers, hosts)
        return replace(route, writer=writer, readers=readers, remote=remote)

    channels = {
        channel.route.id: replace(channel, route=moved(channel.route))
        for channel in plan.edges()
        if {channel.route.writer, *channel.route.readers} == {pool, other}
    }
    numbers = itertools.count(len(plan.channels))
    links = {
        ends[writer]: moved(Route(number, writer, (reader,), _LINK_CAPACITY, tolerates_loss=False))
        for (writer, reader), number in zip([(pool, other), (other, pool)], numbers, strict=False)
    }
    group = None
    names = {end: plan.party_name(party) for party, end in ends.items()}
    for channel in list(channels.values()):
        route, request = channel.route, channel.request
        places = placements[route.writer], placements[route.readers[0]]
        if request is None or _process(places[0]) == _process(places[1]):
            continue
        way = choose_between(request, places).transport
        if way is Way.IPC:
            added = by_ipc(channel.label, route, next(numbers), request.options)
            channels |= {one.route.id: one for one in added}
        elif way is Way.CONTEXT:
            if not request.creates_communicators:
                raise creation_forbidden(names[MEMBER])
            channels[route.id] = by_communicator(channel.label, route, _GROUP, request.options)
            group = group or _plan_group(channel.label, placements, names)
    return LanePlan(hosts, links, channels, group)


def _process(place: Placement) -> tuple[str, int]:
    return place.machine, place.pid


def _plan_group(label: str, placements: Sequence[Placement], names: Mapping[int, str]) -> GroupPlan:
    members = tuple(sorted(names, key=lambda party: _process(placements[party])))
    places = [placements[party] for party in members]
    check_registrations(label, places, [names[party] for party in members])
    check_encryption(label, name := communicator_of(places[0]), places)
    return GroupPlan(
        id=_GROUP,
        name=name,
        members=members,
        given=None,
        on_host=False,
        spans_hosts=places[0].machine != places[1].machine,
        pairs=((MEMBER, OTHER), (OTHER, MEMBER)),
        header_channels=(),
    )
