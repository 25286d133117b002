"""Lists each actor's operations: read as late as possible, write and free as early."""

from collections.abc import Mapping
from typing import Any

from ..nodes.patterns import leaves, replace_leaves
from .flow import DONE, INPUT, Fixed, Flow, Step, Value
from .plan import ActorPlan, ChannelPlan, Compute, DriverPlan, Free, Operation, Plan, Read, Write

_Channels = Mapping[Value | None, ChannelPlan]


def schedule(flow: Flow, channels: _Channels) -> Plan:
    awaited = {*flow.also, *(value for step in flow.steps for value in step.after)}
    schedulers = [_ActorScheduler(name, channels) for name in flow.actors]
    for index, step in enumerate(flow.steps):
        schedulers[step.party - 1].add(index, step, is_awaited=Value(index, DONE) in awaited)
    actors = tuple(scheduler.finish() for scheduler in schedulers)
    return Plan(tuple(channels.values()), _schedule_driver(flow, channels), actors)


class _ActorScheduler:
    def __init__(self, name: str, channels: _Channels) -> None:
        self._name = name
        self._channels = channels
        self._slots: dict[Value | Fixed, int] = {}
        self._constants: dict[int, int] = {}
        #: The operations of each step.
        self._groups: list[list[Operation]] = []
        self._last_group: dict[int, int] = {}

    def add(self, index: int, step: Step, is_awaited: bool) -> None:
        group: list[Operation] = []
        self._groups.append(group)
        made = [Value(index, part) for part in range(step.returns)]
        done = Value(index, DONE)
        compute = Compute(
            label=step.label,
            method=step.method,
            args=tuple(replace_leaves(arg, self._use) for arg in step.args),
            kwargs={name: replace_leaves(arg, self._use) for name, arg in step.kwargs.items()},
            after=tuple(map(self._use, step.after)),
            results=tuple(map(self._new_slot, made)),
            done=self._new_slot(done) if is_awaited else None,
            concurrency_group=step.concurrency_group,
        )
        group.append(compute)
        for value in (*made, done):
            if value in self._channels:
                group.append(Write(self._channels[value].route.id, self._slots[value], step.label))

    def _new_slot(self, operand: Value | Fixed) -> int:
        slot = self._slots[operand] = len(self._slots)
        self._last_group[slot] = len(self._groups) - 1
        return slot

    def _use(self, operand: Value | Fixed) -> int:
        if operand not in self._slots:
            slot = self._new_slot(operand)
            if isinstance(operand, Fixed):
                self._constants[slot] = operand.index
            else:
                self._groups[-1].append(Read(self._channels[operand].route.id, slot))
        self._last_group[self._slots[operand]] = len(self._groups) - 1
        return self._slots[operand]

    def finish(self) -> ActorPlan:
        unused_after: list[list[int]] = [[] for _ in self._groups]
        for slot, group in self._last_group.items():
            if slot not in self._constants:
                unused_after[group].append(slot)
        # The last step's values go with the execution.
        for operations, slots in zip(self._groups[:-1], unused_after, strict=False):
            if slots:
                operations.append(Free(tuple(slots)))
        flat = tuple(operation for operations in self._groups for operation in operations)
        return ActorPlan(self._name, len(self._slots), self._constants, flat)


def _schedule_driver(flow: Flow, channels: _Channels) -> DriverPlan:
    results = flow.results()
    used = dict.fromkeys(leaves(flow.outputs))
    echoes = [leaf for leaf in used if type(leaf) is Value and leaf.step == INPUT]
    constants = [leaf for leaf in used if type(leaf) is Fixed]
    index_of: dict[Any, int] = {leaf: i for i, leaf in enumerate([*results, *echoes, *constants])}
    return DriverPlan(
        inputs={v.part: c.route.id for v, c in channels.items() if v and v.step == INPUT},
        results=tuple(channels[value].route.id for value in results),
        echoes=tuple(value.part for value in echoes),
        constants=tuple(fixed.index for fixed in constants),
        outputs=tuple(replace_leaves(output, index_of.__getitem__) for output in flow.outputs),
        is_multi_output=flow.is_multi_output,
        positions=flow.positions,
    )
