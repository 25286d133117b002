"""Sketches nodes as they were bound. That includes graphs which the compiler would refuse."""

from collections.abc import Hashable, Iterator

from ..compiler.order import actors_of
from ..nodes import (
    ClassMethodNode,
    ClassNode,
    DAGNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
    ReturnNode,
    StepNode,
)
from ..nodes.base import upstream_first
from ..nodes.collectives import CollectiveNode, CollectiveOutputNode
from ..nodes.patterns import Pattern, leaves
from ..nodes.steps import PREV_CLASS_METHOD_CALL_KEY
from .sketch import LOCAL, Actor, Arrow, Box, Kind, Sketch, collective_label, part_name


def sketch_nodes(output: DAGNode) -> Sketch:
    return _NodeSketcher().sketch(output)


def _needs(node: DAGNode) -> list[DAGNode]:
    previous = node._other.get(PREV_CLASS_METHOD_CALL_KEY)
    # An earlier call on the same ClassNode belongs to another graph if it takes that one's nodes.
    is_elsewhere = isinstance(previous, StepNode) and not all(
        isinstance(operand, ClassNode) for operand in previous._operands()
    )
    others = [other for other in node._other.values() if isinstance(other, DAGNode)]
    kept = [other for other in others if not (is_elsewhere and other is previous)]
    return [*node._operands(), *node._after, *kept]


def _values_in(patterns: list[Pattern]) -> Iterator[DAGNode]:
    """A MultiOutputNode stands for its members."""

    def members(node: DAGNode) -> list[DAGNode]:
        return node._operands() if isinstance(node, MultiOutputNode) else []

    roots = [leaf for leaf in leaves(patterns) if isinstance(leaf, DAGNode)]
    return (n for n in upstream_first(roots, members) if not isinstance(n, MultiOutputNode))


def _arguments(node: DAGNode) -> list[DAGNode]:
    return list(_values_in([*node._args, *node._kwargs.values()]))


class _NodeSketcher:
    def __init__(self) -> None:
        self._sketch = Sketch()
        self._boxes: dict[DAGNode, int] = {}
        self._actors: dict[Hashable, Actor] = {}

    def sketch(self, output: DAGNode) -> Sketch:
        found = sorted(upstream_first([output], _needs), key=lambda node: node._order)
        passed = {output, *(operand for node in found for operand in node._operands())}
        # A constructor is worth a box only if an arrow touches it.
        calls = [
            node
            for node in upstream_first(found, _needs)
            if node._is_step or (isinstance(node, ClassNode) and (node in passed or _needs(node)))
        ]
        steps = {call: self._step(call) for call in calls if not isinstance(call, CollectiveNode)}
        for call in calls:
            self._add_inputs(_arguments(call))
            drawn = self._collective(call) if isinstance(call, CollectiveNode) else steps[call]
            self._boxes[call] = self._sketch.add(drawn)
        for call in calls:  # only now, as `after` may make a cycle
            box = self._boxes[call]
            for value in _arguments(call):
                self._connect(value, box)
            for earlier in call._after:
                self._sketch.connect(Arrow(self._boxes[earlier], box, is_after=True))
        ends = [("output", output)]
        if isinstance(output, MultiOutputNode):
            ends = [(f"output[{index}]", item) for index, item in enumerate(output._args)]
        for label, pattern in ends:
            values = list(_values_in([pattern]))
            self._add_inputs(values)
            box = self._sketch.add(Box(Kind.OUTPUT, label))
            for value in values:
                self._connect(value, box)
        return self._sketch

    def _add_inputs(self, values: list[DAGNode]) -> None:
        for value in values:
            if isinstance(value, (InputNode, InputAttributeNode)) and value not in self._boxes:
                self._boxes[value] = self._sketch.add(Box(Kind.INPUT, value._label))

    def _collective(self, call: CollectiveNode) -> Box:
        root = self._actors[call._actors[call._root]]
        return Box(Kind.COLLECTIVE, collective_label(call._label, call._kind, root))

    def _step(self, call: DAGNode) -> Box:
        if not isinstance(call, StepNode):
            return Box(Kind.STEP, f"{call._label}.__init__", self._actor(call, call._label))
        name = call._class_name if isinstance(call, ClassMethodNode) else call._label
        return Box(Kind.STEP, call._label, self._actor(actors_of(call)[0], name))

    def _actor(self, key: Hashable, class_name: str) -> Actor:
        return self._actors.setdefault(key, Actor(class_name, len(self._actors) + 1))

    def _connect(self, value: DAGNode, target: int) -> None:
        source = self._boxes[value._call if isinstance(value, ReturnNode) else value]
        writer, reader = self._sketch.boxes[source].actor, self._sketch.boxes[target]
        index = value.output_idx if isinstance(value, ReturnNode) else None
        member = None
        if isinstance(value, CollectiveOutputNode):
            member = self._actors[value._actor]
            if member == reader.actor or reader.kind is Kind.COLLECTIVE:
                member = None
            if len(value._call._args[0].items) == 1:
                index = None
        transport = LOCAL if writer is not None and writer == reader.actor else ""
        self._sketch.connect(Arrow(source, target, part_name(index, member), transport=transport))
