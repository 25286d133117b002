"""Plans a lane: the channels between one replica and one other process.

The plan of a graph has one party for all the members of a pool, and does not say where they are. So
each lane is planned, and allocated, when its second end joins. It has its own numbers for parties.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...channels.platform import Placement
from ...channels.transport.shm.mesh import Route
from ...channels.transport.tcp.wiring import crossings
from .flow import DRIVER
from .plan import ChannelPlan, Plan

#: The member that joins, and the process at the other end unless that is the driver.
MEMBER, OTHER = 1, 2
_LINK_CAPACITY = 128


@dataclass(frozen=True)
class LanePlan:
    #: Of each party, numbered from the driver's 0.
    hosts: tuple[int, ...]
    #: By the party that writes it.
    links: Mapping[int, Route]
    #: By the id that it has in the graph's plan.
    channels: Mapping[int, ChannelPlan]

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
    links = {
        ends[writer]: moved(Route(number, writer, (reader,), _LINK_CAPACITY, tolerates_loss=False))
        for number, (writer, reader) in enumerate(
            [(pool, other), (other, pool)], len(plan.channels)
        )
    }
    return LanePlan(hosts, links, channels)
