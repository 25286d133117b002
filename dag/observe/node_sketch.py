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
    Replicas,
    ReturnNode,
    StepNode,
)
from ..nodes.base import DataflowNode, StreamNode, upstream_first
from ..nodes.branches import ChosenNode
from ..nodes.collectives import CollectiveNode, CollectiveOutputNode
from ..nodes.loops import LoopNode, RepeatNode, StateNode
from ..nodes.patterns import Pattern, leaves
from ..nodes.steps import PREV_CLASS_METHOD_CALL_KEY
from .sketch import (
    LOCAL,
    NEXT_TURN,
    STREAM,
    Actor,
    Arrow,
    Box,
    Kind,
    Sketch,
    branch_name,
    collective_label,
    note_of,
    part_name,
)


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
    entry = [] if node._region is None else [node._region.entry]
    return [*entry, *node._operands(), *node._after, *kept, *_key_of(node)]


def _key_of(node: DAGNode) -> list[DAGNode]:
    replicas = node._replicas if isinstance(node, StepNode) else None
    return [] if replicas is None or replicas._key is None else list(_values_in([replicas._key]))


def _with_loops(node: DAGNode) -> list[DAGNode]:
    """A graph that has any part of a loop has all of it."""
    repeat = node._repeat if isinstance(node, LoopNode) else None
    return _needs(node) if repeat is None else [*_needs(node), repeat]


def _loop_of(node: DAGNode) -> DAGNode | None:
    region = node._region
    while region is not None and region.wanted is not None:
        region = region.parent
    return None if region is None else region.entry


def _maker(value: DAGNode) -> DAGNode:
    """The node whose box a value comes from."""
    if isinstance(value, (StateNode, ChosenNode)):
        return value._operands()[0]
    return value._call if isinstance(value, ReturnNode) else value


def _has_box(node: DAGNode) -> bool:
    return node._is_step or (isinstance(node, DataflowNode) and _maker(node) is node)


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
        #: The nodes with boxes that give streams, apart from a loop's turns.
        self._streams: set[DAGNode] = set()

    def sketch(self, output: DAGNode) -> Sketch:
        found = sorted(upstream_first([output], _with_loops), key=lambda node: node._order)
        passed = {output, *(operand for node in found for operand in node._operands())}
        # A constructor is worth a box only if an arrow touches it.
        calls = [
            node
            for node in upstream_first(found, _needs)
            if _has_box(node) or (isinstance(node, ClassNode) and (node in passed or _needs(node)))
        ]
        no_actor = CollectiveNode, DataflowNode
        steps = {call: self._step(call) for call in calls if not isinstance(call, no_actor)}
        for call in calls:
            self._add_inputs([*_arguments(call), *_key_of(call)])
            self._boxes[call] = self._sketch.add(self._box(call, steps.get(call)))
        for call in calls:  # only now, as `after` may make a cycle
            self._add_arrows(call)
        ends = [("output", output)]
        if isinstance(output, MultiOutputNode):
            ends = [(f"output[{index}]", item) for index, item in enumerate(output._args)]
        for label, pattern in ends:
            values = list(_values_in([pattern]))
            self._add_inputs(values)
            box = self._sketch.add(Box(Kind.OUTPUT, label))
            for value in values:
                self._connect(value, box, STREAM * self._is_stream(value, None))
        return self._sketch

    def _is_stream(self, value: DAGNode, reader: DAGNode | None) -> bool:
        loop = _loop_of(value if isinstance(value, StateNode) else _maker(value))
        has_left = loop is not None and (reader is None or _loop_of(reader) is not loop)
        return has_left or _maker(value) in self._streams

    def _box(self, call: DAGNode, step: Box | None) -> Box:
        test = [call._region.entry] if call._region and call._region.wanted is not None else []
        is_per_item = any(self._is_stream(value, call) for value in (*_arguments(call), *test))
        if isinstance(call, StreamNode):
            gives_stream = call._operation == "each"
        else:
            gives_stream = is_per_item or (isinstance(call, StepNode) and call._is_generator)
        if gives_stream:
            self._streams.add(call)
        if isinstance(call, DataflowNode):
            return Box(Kind.CONSTRUCT, call._label)
        note = "each turn" if _loop_of(call) is not None else "each item" * is_per_item
        if isinstance(call, CollectiveNode):
            step = self._collective(call)
        assert step is not None
        batching = call._batching if isinstance(call, StepNode) else None
        return step._replace(note=note_of(note, batching))

    def _add_arrows(self, call: DAGNode) -> None:
        box, region = self._boxes[call], call._region
        if region is not None and region.wanted is not None:
            self._connect(region.entry, box, branch_name(region.wanted))
        for value in _values_in([*call._args]):
            self._connect(value, box, STREAM * self._is_stream(value, call))
        for value in _values_in([*call._kwargs.values()]):
            role = STREAM * self._is_stream(value, call)
            self._connect(value, box, "until" if isinstance(call, RepeatNode) else role)
        for key in _key_of(call):
            self._connect(key, box, "key")
        if isinstance(call, RepeatNode) and region is not None:
            self._connect(call, self._boxes[region.entry], NEXT_TURN)
        for earlier in call._after:
            self._sketch.connect(Arrow(self._boxes[_maker(earlier)], box, is_after=True))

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
        count = len(key._actors) if isinstance(key, Replicas) else None
        return self._actors.setdefault(key, Actor(class_name, len(self._actors) + 1, "", count))

    def _connect(self, value: DAGNode, target: int, role: str) -> None:
        source = self._boxes[_maker(value)]
        writer, reader = self._sketch.boxes[source].actor, self._sketch.boxes[target]
        index = value.output_idx if isinstance(value, ReturnNode) else None
        if isinstance(value, (StateNode, ChosenNode)) and value._label != "cond":
            index = value._index
        member = None
        if isinstance(value, CollectiveOutputNode):
            member = self._actors[value._actor]
            if member == reader.actor or reader.kind is Kind.COLLECTIVE:
                member = None
            if len(value._call._args[0].items) == 1:
                index = None
        transport = LOCAL if writer is not None and writer == reader.actor else ""
        part = part_name(index, member)
        self._sketch.connect(Arrow(source, target, part, transport=transport, role=role))
