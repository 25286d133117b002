"""Gives a channel to every value that leaves the party that makes it: one for each transport."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...channels import ChannelType, SharedMemoryType
from ...channels.platform import Placement
from ...channels.transport.device.communicator import TensorOptions
from ...channels.transport.device.types import CommunicatorType, IpcType
from ...channels.transport.shm.memory import DEFAULT_CAPACITY
from ...channels.transport.shm.mesh import Route
from ...channels.transport.tcp.wiring import crossings
from ...channels.types import TensorHint
from ..errors import CompileError
from .flow import DRIVER, Flow, Value
from .groups import Group, Grouper, creation_forbidden
from .plan import MAX_DIRECT_HEADERS, ChannelPlan, GroupPlan
from .transports import Request, Transport, Way, choose, choose_anywhere

#: Actors' channels share this many slots, so a graph with thousands of edges stays small.
_SLOT_BUDGET = 16384
_MIN_CAPACITY = 4
#: Past this many unfinished executions, `execute` waits even under a higher in-flight limit.
_MAX_INPUT_CAPACITY = 4096
#: A ring holds a whole batch up to this, or the rest would wait for the writer's next step.
_MAX_BATCH_CAPACITY = 1024
#: Each message that is queued on an IPC edge holds a buffer on the GPU.
_IPC_CAPACITY = 2
_RECEIPTS_CAPACITY = 16
_FOR_EACH_REPLICA = "CUDA IPC, a communicator of its own or host memory, by where the replica is"


@dataclass(frozen=True)
class Sizing:
    max_inflight_executions: int | None = None
    buffer_size_bytes: int | None = None


@dataclass
class Routing:
    #: Of each party, numbered from the driver's 0.
    hosts: tuple[int, ...]
    #: By id.
    channels: list[ChannelPlan] = field(default_factory=list)
    by_value: dict[Value, list[ChannelPlan]] = field(default_factory=lambda: defaultdict(list))
    groups: list[GroupPlan] = field(default_factory=list)
    #: For the first step of each collective.
    group_of: dict[int, int] = field(default_factory=dict)

    def channel_to(self, value: Value, reader: int) -> ChannelPlan:
        *others, last = self.by_value[value]
        return next((channel for channel in others if reader in channel.route.readers), last)


def route(flow: Flow, placements: Sequence[Placement], sizing: Sizing) -> Routing:
    return _Router(flow, placements, sizing).route()


def by_communicator(label: str, shape: Route, group: int, options: TensorOptions) -> ChannelPlan:
    # Its messages are tiny, but each stands for tensors that the sender still holds.
    shape = replace(shape, capacity=_MIN_CAPACITY, tolerates_loss=False)
    return ChannelPlan(label, shape, CommunicatorType(group, options))


def by_ipc(label: str, shape: Route, receipts: int, options: TensorOptions) -> list[ChannelPlan]:
    """The edge to its one reader, and the channel with the id `receipts` that leads back."""
    back = Route(receipts, shape.readers[0], (shape.writer,), _RECEIPTS_CAPACITY)
    return [
        ChannelPlan(label, replace(shape, capacity=_IPC_CAPACITY), IpcType(back, options)),
        ChannelPlan(f"receipts for {label}", back, _PLAIN, is_aside=True),
    ]


class _Router:
    def __init__(self, flow: Flow, placements: Sequence[Placement], sizing: Sizing) -> None:
        self._flow = flow
        self._placements = placements
        self._sizing = sizing
        self._readers = _outside_readers(flow)
        share = _SLOT_BUDGET // max(len(self._readers), 1)
        self._capacity = max(_MIN_CAPACITY, min(DEFAULT_CAPACITY, share))
        machines: dict[str, int] = {}
        hosts = tuple(machines.setdefault(place.machine, len(machines)) for place in placements)
        self._routing = Routing(hosts)

    def _shape(self, writer: int, readers: Sequence[int], capacity: int, **more: Any) -> Route:
        """For the next channel."""
        remote = crossings(writer, readers, self._routing.hosts)
        return Route(
            len(self._routing.channels), writer, tuple(readers), capacity, remote=remote, **more
        )

    def route(self) -> Routing:
        flow, routing = self._flow, self._routing
        clock = self._shape(DRIVER, range(1, len(flow.actors) + 1), 0, tolerates_loss=False)
        routing.channels.append(self._resolved("clock", clock, _PLAIN))
        choices = {
            (value, reader): choose(flow, value, hint, reader, self._placements)
            for value, hint in flow.hints.items()
            if isinstance(hint, TensorHint)
            for reader in self._readers.get(value, ())
            if not self._has_lanes(value, reader)
        }
        transports = {edge: choice.transport for edge, choice in choices.items()}
        grouper = Grouper(flow, self._placements)
        for index, step in enumerate(flow.steps):
            if step.collective is not None and step.collective.first == index:
                routing.group_of[index] = grouper.for_collective(step.collective, step.label).id
        groups = grouper.for_edges(
            {
                (transport, (flow.producer(value), reader)): flow.describe(value)
                for (value, reader), transport in transports.items()
                if transport not in (Way.HOST, Way.IPC)
            }
        )
        for value, readers in self._readers.items():
            ways: dict[Transport, list[int]] = defaultdict(list)
            for reader in readers:
                if self._has_lanes(value, reader):
                    self._add_laned_edge(value, reader)
                    continue
                way = transports.get((value, reader), Way.HOST)
                group = groups.get((way, (flow.producer(value), reader)))
                ways[way if group is None else group.id].append(reader)
            for way, parties in ways.items():
                reasons = {p: choices[value, p].reason for p in parties if (value, p) in choices}
                self._add_edge(value, way, tuple(parties), reasons)
        routing.groups += [self._plan_group(group, grouper) for group in grouper.groups]
        return routing

    def _has_lanes(self, value: Value, reader: int) -> bool:
        return not self._flow.pools.isdisjoint((self._flow.producer(value), reader))

    def _add_laned_edge(self, value: Value, reader: int) -> None:
        """Where a replica is, and so its transport, is known only when it joins."""
        flow, label = self._flow, self._flow.describe(value)
        if value in flow.given:
            raise CompileError(
                f"cannot carry {label} by the communicator that its hint gives: it goes to or from "
                "Replicas, whose members change. Use with_tensor_transport() with no communicator"
            )
        keep = self._sizing.buffer_size_bytes or 0
        shape = Route(len(self._routing.channels), flow.producer(value), (reader,), keep_bytes=keep)
        hint = flow.hints.get(value, _PLAIN)
        channel = self._resolved(label, replace(shape, capacity=self._capacity), hint)
        if isinstance(hint, TensorHint):
            request = Request.of(flow, hint)
            if (choice := choose_anywhere(request, shape.writer, reader)) is not None:
                channel = replace(channel, reasons={reader: choice.reason})
            else:
                channel = replace(channel, request=request, reasons={reader: _FOR_EACH_REPLICA})
        self._routing.channels.append(replace(channel, has_lanes=True))
        self._routing.by_value[value].append(self._routing.channels[-1])

    def _add_edge(
        self, value: Value, way: Transport, readers: tuple[int, ...], reasons: dict[int, str]
    ) -> None:
        """A number is a group's."""
        channels, label = self._routing.channels, self._flow.describe(value)
        writer, keep = self._flow.producer(value), self._sizing.buffer_size_bytes or 0
        capacity = max(self._capacity, min(self._flow.batch_size(value), _MAX_BATCH_CAPACITY))
        shape = self._shape(writer, readers, capacity, keep_bytes=keep)
        hint = self._flow.hints.get(value, _PLAIN)
        added = [self._resolved(label, shape, hint)]
        if way is not Way.HOST:
            assert isinstance(hint, TensorHint)
            options = Request.of(self._flow, hint).options
            if isinstance(way, int):
                added = [by_communicator(label, shape, way, options)]
            else:
                added = []
                for reader in readers:
                    number = len(channels) + len(added)
                    there = Route(number, writer, (reader,), keep_bytes=keep)
                    added += by_ipc(label, there, number + 1, options)
        if reasons:
            added = [one if one.is_aside else replace(one, reasons=reasons) for one in added]
        channels += added
        self._routing.by_value[value] += [channel for channel in added if not channel.is_aside]

    def _resolved(self, label: str, shape: Route, hint: ChannelType) -> ChannelPlan:
        if shape.writer == DRIVER:
            shape = _deepen_input(shape, len(self._flow.actors), self._sizing)
        readers = [self._placements[reader] for reader in shape.readers]
        try:
            chosen = hint.resolve(self._placements[shape.writer], readers)
        except ValueError as error:
            raise CompileError(f"cannot carry {label}: {error}") from None
        return ChannelPlan(label, chosen.adjust(shape), chosen)

    def _plan_group(self, group: Group, grouper: Grouper) -> GroupPlan:
        if isinstance(group.transport, Way) and not self._flow.creates_communicators:
            raise creation_forbidden(self._flow.actors[group.members[0] - 1])
        channels, header_channels = self._routing.channels, []
        for party in group.members if group.has_collectives and group.members[1:] else ():
            hears = group.members
            if len(group.members) > MAX_DIRECT_HEADERS and party != group.members[0]:
                hears = group.members[:1]
            others = [member for member in hears if member != party]
            shape = self._shape(party, others, _MIN_CAPACITY, tolerates_loss=False)
            channels.append(
                ChannelPlan(f"headers of group {group.id}", shape, _PLAIN, is_aside=True)
            )
            header_channels.append(shape.id)
        return GroupPlan(
            id=group.id,
            name=grouper.describe(group),
            members=group.members,
            given=group.transport if isinstance(group.transport, int) else None,
            on_host=group.transport is Way.CPU,
            spans_hosts=grouper.spans_hosts(group),
            pairs=tuple(group.pairs),
            header_channels=tuple(header_channels),
        )


_PLAIN = SharedMemoryType()


def _outside_readers(flow: Flow) -> dict[Value, dict[int, None]]:
    readers: dict[Value, dict[int, None]] = defaultdict(dict)
    for step in flow.steps:
        for operand in step.operands():
            if type(operand) is Value and flow.producer(operand) != step.party:
                readers[operand][step.party] = None
    for value in flow.results():
        readers[value][DRIVER] = None
    return readers


def _deepen_input(shape: Route, actors: int, sizing: Sizing) -> Route:
    """Deep enough to fill the pipeline, and to accept all that the user's limit allows."""
    limit = sizing.max_inflight_executions
    capacity = min(max(DEFAULT_CAPACITY, 2 * actors, limit or 0), _MAX_INPUT_CAPACITY)
    return replace(shape, capacity=capacity, queued_bytes=2**62 if limit else shape.queued_bytes)
