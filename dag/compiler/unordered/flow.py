"""Traces an unordered graph into a Flow that `route` can give channels to."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....channels import ChannelType
from ....channels.types import TensorHint
from ...nodes import DAGNode, StepNode
from ...nodes.base import StreamNode
from ...nodes.branches import ConditionNode
from ...nodes.loops import LoopNode
from ...nodes.patterns import Pattern
from ..bindings import Binder
from ..flow import INPUT, Flow, Step, Value
from ..mailbox import Kind
from .lower import lower
from .place import place
from .pools import form_pools
from .sequence import sequence
from .tasks import Inlet, Input, Made, Network, Output, Task, is_window


@dataclass(frozen=True, kw_only=True)
class UnorderedFlow(Flow):
    """Step i is task i of the network. Its `args`, and the flow's `outputs`, only list the values
    that arrive."""

    is_ordered = False

    reason: str
    network: Network
    index_of: Mapping[Task, int]

    def value_of(self, made: Made) -> Value:
        return _value_of(made, self.index_of)

    def default_name(self) -> str:
        """The tasks that the compiler adds, such as a loop's, would not tell graphs apart."""
        users = (task.label for task in reversed(self.network.tasks) if task.method)
        return next(users, super().default_name())

    def batch_size(self, value: Value) -> int:
        batch = None if value.step == INPUT else self.network.tasks[value.step].batch
        return 1 if batch is None else batch.max_size

    def describe(self, value: Value) -> str:
        if value.step == INPUT:
            return Input(value.part).label
        return Output(self.network.tasks[value.step], value.part).label  # type: ignore[arg-type]


def why_unordered(nodes: Sequence[DAGNode]) -> tuple[str, str] | None:
    """The reason, and the line that it was bound at."""
    for node in sorted(nodes, key=lambda node: node._order):
        if isinstance(node, StepNode) and node._is_step and node._is_generator:
            return f"{node._label} is a generator", node._line
        if isinstance(node, StepNode) and node._batching is not None:
            return f"{node._label} is batched", node._line
        if isinstance(node, StepNode) and node._replicas is not None:
            return f"{node._label} runs on Replicas", node._line
        if isinstance(node, StreamNode):
            return f"it has {node._label}", node._line
        if isinstance(node, (LoopNode, ConditionNode)):
            return f"it has a {'Loop' if isinstance(node, LoopNode) else 'cond'}", node._line
    return None


def trace_unordered(
    nodes: list[DAGNode],
    outputs: Sequence[Pattern],
    also: Sequence[DAGNode],
    binder: Binder,
    default_communicator: Any,
    fields: Mapping[str, Any],
) -> UnorderedFlow:
    network = lower(nodes, outputs, also, binder)
    form_pools(network, binder)
    place(network, binder)
    sequence(network)
    _inherit_hints(network)
    index_of = {task: index for index, task in enumerate(network.tasks)}

    def arriving(inlets: Sequence[Inlet]) -> tuple[Value, ...]:
        return tuple(_value_of(made, index_of) for inlet in inlets for made, _ in inlet.feeds)

    for joint in network.joints:
        if (collective := joint.tasks[0].collective) is not None:
            collective = replace(collective, first=index_of[joint.tasks[0]])
            for task in joint.tasks:
                task.collective = collective
    steps = tuple(
        Step(
            label=task.label,
            party=task.party,
            method=task.method or task.kind.value,
            args=arriving(task.inlets),
            kwargs={},
            after=(),
            returns=task.returns,
            concurrency_group=task.concurrency_group,
            collective=task.collective,
        )
        for task in network.tasks
    )
    hints = {
        _value_of(made, index_of): hint
        for made, hint in network.hints.items()
        if isinstance(made, Input) or made.task in index_of
    }
    return UnorderedFlow(
        outputs=arriving(network.results),
        also=(),
        network=network,
        index_of=index_of,
        pools=frozenset(network.pools),
        **binder.flow_fields(steps, hints, default_communicator),
        **fields,
    )


def _value_of(made: Made, index_of: Mapping[Task, int]) -> Value:
    if isinstance(made, Input):
        return Value(INPUT, made.key)
    return Value(index_of[made.task], made.part)


def _inherit_hints(network: Network) -> None:
    """What a built-in task passes on travels as its argument would."""
    hints = network.hints
    for task in network.tasks:
        if task.kind is Kind.EMIT and task.partner is not None:
            arriving: list[Made] = [Output(task.partner)]
        elif task.kind in (Kind.FORWARD, Kind.EACH, Kind.ADVANCE, Kind.COLLECT, Kind.LAST):
            arriving = [made for inlet in task.inlets if inlet.is_taken for made, _ in inlet.feeds]
            arriving = [made for made in arriving if not is_window(made)]
        else:
            continue
        hint = next((hints[made] for made in arriving if made in hints), None)
        if hint is None or Output(task) in hints:
            continue
        is_same_value = (
            task.kind not in (Kind.EACH, Kind.COLLECT)
            and all(isinstance(arg, Inlet) for arg in task.args)
            and len(arriving) == 1
        )
        if isinstance(hint, TensorHint):
            hints[Output(task)] = hint if is_same_value else _without_promises(hint)
        elif is_same_value and task.kind is Kind.FORWARD:
            hints[Output(task)] = hint


def _without_promises(hint: TensorHint) -> ChannelType:
    plain = copy.copy(hint)
    plain.static_shape = plain.direct_return = False
    return plain
