"""All that an actor is told when it joins a graph."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...channels.codec import Bundle
from ...channels.control.rendezvous import LeaderAddress
from ...channels.platform import Placement
from ...channels.transport.tcp.host_setup import EndpointSpec
from ..compiler.mailbox import Dataflow
from ..compiler.plan import ActorPlan, ChannelPlan, GroupPlan
from .cluster import ActorEnvironment
from .lanes import LaneEnd
from .preflight import Registration

_PROCESS = uuid.uuid4().hex


def this_driver() -> str:
    return f"{_PROCESS}-{os.getpid()}"


@dataclass(frozen=True)
class Membership:
    plan: GroupPlan
    #: In the order of `plan.members`.
    actors: list[Any]
    comm_id: Any
    #: The user's instance, if there is one.
    given: Any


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
    #: Whether its communicators open their connections before the first execution.
    warms_up: bool
    #: Of the parties in its groups.
    names: dict[int, str]
    overlap_gpu_communication: bool
    profiler: str | None
    #: For an unordered graph.
    dataflow: Dataflow | None
    #: In items and in bytes.
    stream_buffer: tuple[int, int]
    #: In the plan, and as a process. They differ for a replica, which has an id of its own.
    party: int
    process: int
    #: For a replica: its lane to the driver, which `leader`, `spec` and `hosts` describe.
    lane: LaneEnd | None = None
    #: For a replica: where it was when that lane was planned.
    placement: Placement | None = None
