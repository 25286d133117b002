"""All that an actor is told when it joins a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...channels.codec import Bundle
from ...channels.control.rendezvous import LeaderAddress
from ...channels.transport.tcp.host_setup import EndpointSpec
from ..compiler.plan import ActorPlan, ChannelPlan
from .cluster import ActorEnvironment
from .preflight import Registration
from .worker.devices import Membership


@dataclass(frozen=True)
class Assignment:
    driver: str
    #: As the ticks of the driver's other graphs name this one.
    graph_id: int
    leader: LeaderAddress
    spec: EndpointSpec
    #: Of each party.
    hosts: tuple[int, ...]
    plan: ActorPlan
    channels: Mapping[int, ChannelPlan]
    constants: Bundle
    environment: ActorEnvironment
    registration: Registration
    memberships: Sequence[Membership]
    #: Of the parties in its groups.
    names: dict[int, str]
    overlap_gpu_communication: bool
    profiler: str | None
