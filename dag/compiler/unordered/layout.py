"""Lays out each party's mailbox and operations, once the values have their channels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ....channels.platform import Placement
from ....channels.transport.device.types import CommunicatorType
from ...nodes.inputs import InputKey
from ...nodes.patterns import leaves, replace_leaves
from .. import mailbox
from ..flow import DONE, DRIVER, Fixed
from ..mailbox import (
    Block,
    Dataflow,
    Edge,
    Iterate,
    Joint,
    Kind,
    Link,
    MailboxPlan,
    Port,
    Put,
    Take,
)
from ..plan import ActorPlan, Builtin, CollectiveOp, Compute, DriverPlan, Operation, Plan, Write
from ..route import Routing
from .exits import find_stops, scope_left_by
from .flow import UnorderedFlow
from .limits import answering_step, plan_pool
from .links import add_links, with_neighbours
from .snapshots import find_snapshots
from .tasks import (
    EXECUTION,
    START,
    Inlet,
    Input,
    Made,
    Network,
    Output,
    Task,
    is_prefix,
    is_window,
    once_only,
)

_Taps = list[tuple[int, int]]


def lay_out(flow: UnorderedFlow, routing: Routing, placements: Sequence[Placement]) -> Plan:
    dataflow = with_neighbours(flow, _dataflow(flow, routing, placements), routing)
    links = add_links(flow, dataflow, routing)
    layout = _Layout(flow, routing)
    actors = tuple(
        _Party(layout, party).actor_plan(name, links[party])
        for party, name in enumerate(flow.actors, start=1)
    )
    driver = _Party(layout, DRIVER).driver_plan(links[DRIVER])
    stops = find_stops(flow.network, layout.address)
    channels, groups = tuple(routing.channels), tuple(routing.groups)
    return Plan(channels, driver, actors, groups, routing.hosts, dataflow, stops)


def _dataflow(flow: UnorderedFlow, routing: Routing, placements: Sequence[Placement]) -> Dataflow:
    def in_order(parties: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(parties, key=lambda p: (placements[p].machine, placements[p].pid, p)))

    network = flow.network
    joints = [Joint(label, in_order(t.party for t in tasks)) for label, tasks in network.joints]
    joints += [
        Joint(one.label, in_order((one.route.writer, *one.route.readers)), one.route.id)
        for one in routing.channels
        if isinstance(one.type, CommunicatorType)
    ]
    leaders = {task.loop: task.party for task in network.tasks if task.kind is Kind.ENTER}
    parties = defaultdict(set)
    for task in network.tasks:
        # Only a pool that has a step of the loop is sure to have a call, and may hold state.
        pool = network.pools.get(task.party)
        if pool is None or (task.kind is Kind.CALL and not pool.takes_items):
            parties[task.loop].add(task.party)
    scopes = tuple(
        mailbox.Scope(
            label=scope.label,
            kind=scope.kind,
            max_active=scope.max_active,
            max_turns=scope.max_turns,
            leader=leaders.get(scope, DRIVER),
            parties=tuple(sorted(parties[scope])),
        )
        for scope in network.scopes
    )
    read = _always_read(network)
    awaited = {
        task.party
        for task in network.tasks
        if task.is_effect
        or (task.kind in (Kind.CALL, Kind.OPEN) and not task.guards)
        or (task.kind in (Kind.CALL, Kind.ADVANCE) and task not in read)
    }
    for party in list(awaited):  # only a chooser's end says that it will make no more calls
        while party in network.pools and (party := network.pools[party].chooser) != DRIVER:
            awaited.add(party)
    pools = tuple(plan_pool(pool, network) for pool in network.pools.values())
    return Dataflow(flow.reason, scopes, tuple(joints), frozenset(awaited), pools)


def _always_read(network: Network) -> set[Task]:
    """Not those that only a further branch reads, or only a next turn."""
    readers = [((), network.results), *((task.guards, task.inlets) for task in network.tasks)]
    return {
        made.task
        for guards, inlets in readers
        for inlet in inlets
        for made, offset in inlet.feeds
        if isinstance(made, Output) and not offset and is_prefix(guards, made.guards)
    }


def _may_leave(task: Task) -> bool:
    return task.kind is Kind.CHOOSE and bool(once_only(task.guards))


class _Layout:
    """What the parties' layouts must agree on."""

    def __init__(self, flow: UnorderedFlow, routing: Routing) -> None:
        self.flow = flow
        self.routing = routing
        network = flow.network
        self.snapshots = find_snapshots(network)
        self.joint_of = {t: i for i, joint in enumerate(network.joints) for t in joint.tasks}
        self.tasks: dict[int, list[Task]] = defaultdict(list)
        self.address: dict[Task, tuple[int, int]] = {}
        self.inputs: dict[Input, None] = {}
        #: The channels with a reader that adds 1.
        self.back_edges: set[int] = set()
        for task in network.tasks:
            self.address[task] = task.party, len(self.tasks[task.party])
            self.tasks[task.party].append(task)
            for made, offset in (feed for inlet in task.inlets for feed in inlet.feeds):
                if isinstance(made, Input):
                    self.inputs[made] = None
                elif offset and made.task.party != task.party:
                    self.back_edges.add(self.channel_to(made, task.party))

    def channel_to(self, made: Made, reader: int) -> int:
        return self.routing.channel_to(self.flow.value_of(made), reader).route.id

    def channels_of(self, made: Made) -> list[int]:
        return [one.route.id for one in self.routing.by_value.get(self.flow.value_of(made), ())]


class _Party:
    def __init__(self, layout: _Layout, party: int) -> None:
        self._layout, self._party = layout, party
        self._tasks = layout.tasks[party]
        inlets = [inlet for task in self._tasks for inlet in task.inlets]
        if party == DRIVER:
            inlets = layout.flow.network.results
        self._port_of = {inlet: port for port, inlet in enumerate(inlets)}
        self._collective_ports = {
            self._port_of[inlet]
            for task in self._tasks
            if task.collective is not None and len(task.args) == 1
            for inlet in task.inlets
        }
        self._edges: list[Edge] = []
        self._operations: list[Operation] = []
        #: From an index in the bindings to its key.
        self._keys: dict[int, int] = {}
        #: By a value that is made here, and whether its readers get a snapshot.
        self._local: dict[tuple[Made, bool], _Taps] = defaultdict(list)
        arriving: dict[Made, _Taps] = defaultdict(list)
        for inlet, port in self._port_of.items():
            for made, offset in inlet.feeds:
                if isinstance(made, Output) and made.task.party == party:
                    self._local[made, (inlet, made) in layout.snapshots].append((port, offset))
                else:
                    arriving[made].append((port, offset))
        for made, taps in arriving.items():
            self._add_edge(made, layout.channel_to(made, party), None, taps)

    def _add_edge(self, made: Made, channel: int | None, block: int | None, taps: _Taps) -> int:
        is_back = channel in self._layout.back_edges or any(offset for _, offset in taps)
        is_stream = made.scope is not EXECUTION
        edge = Edge(made.label, channel, block, tuple(taps), is_stream, is_back)
        edge = replace(edge, is_window=is_window(made))
        if self._party == DRIVER and isinstance(made, Input):
            edge = replace(edge, route_of=made.route_of)
        if channel is not None and (planned := self._layout.routing.channels[channel]).has_lanes:
            edge = self._with_lanes(edge, made, planned.route.writer, *planned.route.readers)
        self._edges.append(edge)
        return len(self._edges) - 1

    def _with_lanes(self, edge: Edge, made: Made, writer: int, reader: int) -> Edge:
        pools = self._layout.flow.network.pools
        if any(pools[party].takes_items for party in (writer, reader) if party in pools):
            edge = replace(edge, is_stream=False)  # a call has one item
        if edge.taps:
            return replace(edge, far_party=writer)
        inlets = made.task.inlets if isinstance(made, Output) else []
        route = next((self._port_of[inlet] for inlet in inlets if inlet.is_route), None)
        return replace(edge, far_party=reader, route_port=route)

    def _mailbox(self, links: tuple[Link, ...], blocks: Sequence[Block]) -> MailboxPlan:
        ports = tuple(Port(one.label, one.mode, one.wanted, one.is_route) for one in self._port_of)
        return MailboxPlan(links, tuple(self._edges), ports, tuple(blocks))

    def driver_plan(self, links: tuple[Link, ...]) -> DriverPlan:
        flow = self._layout.flow
        results = tuple(edge.channel for edge in self._edges if edge.channel is not None)
        inputs, sent = {}, dict[int, InputKey]()
        for made in self._layout.inputs:
            for channel in self._layout.channels_of(made):
                self._add_edge(made, channel, None, [])
                if made.route_of is None:
                    inputs[made.key] = channel
                    sent |= {} if made == START else {channel: made.key}
        pools = flow.network.pools.values()
        keys = [pool.key for pool in pools if pool.chooser == DRIVER]
        start = inputs.pop(START.key, None)
        used = dict.fromkeys(leaves(flow.network.outputs))
        echoes = [leaf for leaf in used if isinstance(leaf, Input)]
        constants = [leaf for leaf in used if isinstance(leaf, Fixed)]
        index_of = {leaf: i for i, leaf in enumerate([*self._port_of, *echoes, *constants])}
        return DriverPlan(
            inputs=inputs,
            results=results,
            echoes=tuple(echo.key for echo in echoes),
            constants=tuple(fixed.index for fixed in constants),
            outputs=tuple(replace_leaves(o, index_of.__getitem__) for o in flow.network.outputs),
            is_multi_output=flow.is_multi_output,
            positions=flow.positions,
            start=start,
            sent=sent,
            keys=tuple(key.key for key in keys if isinstance(key, Input)),
            mailbox=self._mailbox(links, ()),
        )

    def actor_plan(self, name: str, links: tuple[Link, ...]) -> ActorPlan:
        blocks = [self._block(task) for task in self._tasks]
        return ActorPlan(
            name=name,
            slots=max((block.slots for block in blocks), default=0),
            constants={key: index for index, key in self._keys.items()},
            operations=tuple(self._operations),
            mailbox=self._mailbox(links, blocks),
        )

    def _block(self, task: Task) -> Block:
        address, first = self._layout.address, len(self._operations)
        slots: dict[Inlet | Fixed | Task | Output, int] = {}
        pool = self._layout.flow.network.pools.get(task.party)
        if task.kind is Kind.CHOOSE:
            self._add_routes(task)
        elif task.kind is not Kind.ITERATOR:
            self._add_operations(task, slots)
        first_port = self._port_of[task.inlets[0]]
        return Block(
            label=task.label,
            kind=task.kind,
            scope=task.scope.number,
            operations=range(first, len(self._operations)),
            ports=range(first_port, first_port + len(task.inlets)),
            follows=tuple((address[other][1], lag) for other, lag in task.follows),
            slots=len(slots),
            constants={
                slot: self._keys.setdefault(leaf.index, len(self._keys))
                for leaf, slot in slots.items()
                if isinstance(leaf, Fixed)
            },
            partner=None if task.partner is None else address[task.partner][1],
            loop=None if task.loop is None else task.loop.number,
            joint=self._layout.joint_of.get(task),
            is_exit=scope_left_by(task) is not None or _may_leave(task),
            batch=task.batch,
            pool=task.pool.party if task.pool and task.kind is Kind.CHOOSE else None,
            answers=pool is not None and task is answering_step(pool, self._tasks),
        )

    def _add_routes(self, task: Task) -> None:
        block = self._layout.address[task][1]
        for made in (Output(task, part) for part in range(task.returns)):
            taps = [tap for copies in (True, False) for tap in self._local.get((made, copies), ())]
            if taps:
                self._add_edge(made, None, block, taps)
            for channel in self._layout.channels_of(made):
                self._add_edge(made, channel, block, [])

    def _add_operations(self, task: Task, slots: dict[Any, int]) -> None:
        layout, operations = self._layout, self._operations

        def slot_of(leaf: Any) -> int:
            if leaf not in slots:
                slots[leaf] = len(slots)
                if isinstance(leaf, Inlet):
                    operations.append(Take(self._port_of[leaf], slots[leaf]))
                elif isinstance(leaf, Task):
                    operations.append(Iterate(layout.address[leaf][1], slots[leaf]))
            return slots[leaf]

        values, done = [Output(task, part) for part in range(task.returns)], Output(task, DONE)
        is_awaited = (done, False) in self._local or bool(layout.channels_of(done))
        call: dict[str, Any] = {
            "label": task.label,
            "method": task.method or task.kind.value,
            "args": tuple(replace_leaves(arg, slot_of) for arg in task.args),
            "kwargs": {name: replace_leaves(arg, slot_of) for name, arg in task.kwargs.items()},
            "after": (),
            "results": tuple(map(slot_of, values)),
            "done": slot_of(done) if is_awaited else None,
            "concurrency_group": task.concurrency_group,
        }
        if (collective := task.collective) is not None:
            group, root = layout.routing.group_of[collective.first], collective.root
            operations.append(CollectiveOp(**call, group=group, op=collective.op, root=root))
        else:
            operations.append((Compute if task.method else Builtin)(**call))
        block = layout.address[task][1]
        for made in (*values, done):
            for copies in (True, False):
                if taps := self._local.get((made, copies)):
                    edge = self._add_edge(made, None, block, taps)
                    is_for_collectives = all(port in self._collective_ports for port, _ in taps)
                    operations.append(Put(edge, slots[made], copies, is_for_collectives))
        for made in (*values, done):
            for channel in layout.channels_of(made):
                self._add_edge(made, channel, block, [])
                operations.append(Write(channel, slots[made], task.label))
