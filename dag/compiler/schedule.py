"""Lists each actor's operations: read as late as possible, write and free as early. Transfers
that block go where the timeline puts them."""

from typing import Any

from ...channels.transport.device.types import CommunicatorType
from ..nodes.patterns import leaves, replace_leaves
from .flow import DONE, DRIVER, INPUT, Fixed, Flow, Step, Value
from .plan import (
    ActorPlan,
    Await,
    CollectiveOp,
    Compute,
    DriverPlan,
    Free,
    Operation,
    Plan,
    Read,
    Receive,
    Send,
    Write,
)
from .route import Routing
from .timeline import Transfer, timeline


def schedule(flow: Flow, routing: Routing) -> Plan:
    awaited = {*flow.also, *(value for step in flow.steps for value in step.after)}
    schedulers = [_ActorScheduler(party, routing) for party in range(1, len(flow.actors) + 1)]
    for event in timeline(flow, routing):
        if isinstance(event, Transfer):
            route = event.channel.route
            schedulers[route.writer - 1].send(event, flow.steps[event.value.step].label)
            for reader in route.readers:
                schedulers[reader - 1].receive(event)
        else:
            step = flow.steps[event]
            schedulers[step.party - 1].add(event, step, is_awaited=Value(event, DONE) in awaited)
    actors = tuple(s.finish(name) for s, name in zip(schedulers, flow.actors, strict=True))
    driver = _schedule_driver(flow, routing)
    return Plan(tuple(routing.channels), driver, actors, tuple(routing.groups), routing.hosts)


class _ActorScheduler:
    def __init__(self, party: int, routing: Routing) -> None:
        self._party = party
        self._routing = routing
        self._slots: dict[Value | Fixed, int] = {}
        self._constants: dict[int, int] = {}
        #: The operations of each step or transfer.
        self._blocks: list[list[Operation]] = []
        #: By slot, the index of a block.
        self._last_use: dict[int, int] = {}
        #: The channel of each slot that has been received and not yet awaited.
        self._arriving: dict[int, int] = {}

    def add(self, index: int, step: Step, is_awaited: bool) -> None:
        block: list[Operation] = []
        self._blocks.append(block)
        made = [Value(index, part) for part in range(step.returns)]
        done = Value(index, DONE)
        call: dict[str, Any] = {
            "label": step.label,
            "method": step.method,
            "args": tuple(replace_leaves(arg, self._use) for arg in step.args),
            "kwargs": {name: replace_leaves(arg, self._use) for name, arg in step.kwargs.items()},
            "after": tuple(map(self._use, step.after)),
            "results": tuple(map(self._new_slot, made)),
            "done": self._new_slot(done) if is_awaited else None,
            "concurrency_group": step.concurrency_group,
        }
        if (collective := step.collective) is None:
            block.append(Compute(**call))
        else:
            group, root = self._routing.group_of[collective.first], collective.root
            block.append(CollectiveOp(**call, group=group, op=collective.op, root=root))
        for value in (*made, done):
            for channel in self._routing.by_value.get(value, ()):
                if not isinstance(channel.type, CommunicatorType):
                    block.append(Write(channel.route.id, self._slots[value], step.label))

    def send(self, transfer: Transfer, label: str) -> None:
        self._blocks.append([])
        self._blocks[-1].append(Send(transfer.channel.route.id, self._use(transfer.value), label))

    def receive(self, transfer: Transfer) -> None:
        self._blocks.append([])
        channel, slot = transfer.channel.route.id, self._new_slot(transfer.value)
        self._blocks[-1].append(Receive(channel, slot))
        self._arriving[slot] = channel

    def _new_slot(self, operand: Value | Fixed) -> int:
        slot = self._slots[operand] = len(self._slots)
        self._last_use[slot] = len(self._blocks) - 1
        return slot

    def _use(self, operand: Value | Fixed) -> int:
        if operand not in self._slots:
            slot = self._new_slot(operand)
            if isinstance(operand, Fixed):
                self._constants[slot] = operand.index
            else:
                channel = self._routing.channel_to(operand, self._party)
                self._blocks[-1].append(Read(channel.route.id, slot))
        slot = self._slots[operand]
        if slot in self._arriving:
            self._blocks[-1].append(Await(self._arriving.pop(slot), slot))
        self._last_use[slot] = len(self._blocks) - 1
        return slot

    def finish(self, name: str) -> ActorPlan:
        unused_after: list[list[int]] = [[] for _ in self._blocks]
        for slot, block in self._last_use.items():
            if slot not in self._constants:
                unused_after[block].append(slot)
        # The last block's values go with the execution.
        for operations, slots in zip(self._blocks[:-1], unused_after, strict=False):
            if slots:
                operations.append(Free(tuple(slots)))
        flat = tuple(operation for operations in self._blocks for operation in operations)
        return ActorPlan(name, len(self._slots), self._constants, flat)


def _schedule_driver(flow: Flow, routing: Routing) -> DriverPlan:
    results = flow.results()
    used = dict.fromkeys(leaves(flow.outputs))
    echoes = [leaf for leaf in used if type(leaf) is Value and leaf.step == INPUT]
    constants = [leaf for leaf in used if type(leaf) is Fixed]
    index_of: dict[Any, int] = {leaf: i for i, leaf in enumerate([*results, *echoes, *constants])}
    inputs = [(v, channels) for v, channels in routing.by_value.items() if v.step == INPUT]
    return DriverPlan(
        inputs={value.part: channel.route.id for value, (channel,) in inputs},
        results=tuple(routing.channel_to(value, DRIVER).route.id for value in results),
        echoes=tuple(value.part for value in echoes),
        constants=tuple(fixed.index for fixed in constants),
        outputs=tuple(replace_leaves(output, index_of.__getitem__) for output in flow.outputs),
        is_multi_output=flow.is_multi_output,
        positions=flow.positions,
    )
