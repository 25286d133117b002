"""Separates a graph of nodes into a Flow, which is data, and the live objects that it names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...channels import ChannelType
from ..errors import CompileError
from ..nodes import (
    ClassNode,
    DAGNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
    ReturnNode,
    StepNode,
)
from ..nodes.collectives import CollectiveNode, CollectiveOutputNode
from ..nodes.patterns import Constant, Container, Pattern, leaves, replace_leaves
from .bindings import Binder, Bindings, empty_step, hinted_parts, method_of
from .flow import DONE, INPUT, Flow, Step, Value
from .lockstep import find_groups, has_lockstep, order_in_lockstep
from .order import actors_of, find_nodes, order_steps
from .unordered import trace_unordered, why_unordered


def trace(
    output: DAGNode,
    also: Sequence[DAGNode] | None,
    default_communicator: Any = "create",
    ordered: bool | None = None,
) -> tuple[Flow, Bindings]:
    """With `ordered=None` the graph is ordered if it can be."""
    if isinstance(output, ClassNode):
        raise CompileError(f"{output._label} is an actor, not a value; compile one of its methods")
    nodes = find_nodes([output, *(also or ())], allow_left_out=also is not None)
    also = list(also or ())
    if not any(node._is_step for node in nodes):
        # Inputs and constants alone: one empty step keeps this from being a special case.
        also.append(empty_step())
        nodes.append(also[-1])
    is_multi = isinstance(output, MultiOutputNode)
    outputs = output._args if is_multi else (output,)
    keys = [key for node in nodes if isinstance(node, InputNode) for key in node._parts]
    fields: dict[str, Any] = {
        "is_multi_output": is_multi,
        "positions": max((key + 1 for key in keys if isinstance(key, int)), default=0),
        "has_lockstep": has_lockstep(nodes),
    }
    binder, cause = Binder(), why_unordered(nodes)
    if cause is not None and ordered:
        raise CompileError(f"the graph cannot have ordered=True, since {cause[0]} ({cause[1]})")
    if cause is not None or ordered is False:
        fields["reason"] = "it was compiled with ordered=False" if cause is None else cause[0]
        flow = trace_unordered(nodes, outputs, also, binder, default_communicator, fields)
        return flow, binder.bindings
    in_order, awaited = order_steps(nodes), dict[StepNode, list[StepNode]]()
    if groups := find_groups(nodes):
        in_order, awaited = order_in_lockstep(in_order, groups)
    tracer = _Tracer(in_order, awaited, binder)
    steps = tuple(step for node in in_order for step in tracer.steps(node))
    fields |= binder.flow_fields(steps, tracer.hints(nodes), default_communicator)
    patterns = tuple(tracer.pattern(item, "an output") for item in outputs)
    return Flow(outputs=patterns, also=tracer.done(also), **fields), binder.bindings


class _Tracer:
    def __init__(
        self, steps: list[StepNode], awaited: Mapping[StepNode, list[StepNode]], binder: Binder
    ) -> None:
        #: A collective has a step for each member, and this is the first.
        self._index_of: dict[Any, int] = {}
        count = 0
        for step in steps:
            self._index_of[step] = count
            count += len(actors_of(step))
        self._awaited = awaited
        self._binder = binder

    def steps(self, node: StepNode) -> list[Step]:
        return self._members(node) if isinstance(node, CollectiveNode) else [self._step(node)]

    def _members(self, node: CollectiveNode) -> list[Step]:
        collective = self._binder.collective(node, self._index_of[node])
        after, steps = self.done(node._after), []
        for party, inputs in zip(collective.members, node._inputs, strict=True):
            args = tuple(self._leaf(one, node._label) for one in inputs)
            steps.append(
                Step(node._label, party, node._kind, args, {}, after, len(args), "", collective)
            )
        return steps

    def _step(self, node: StepNode) -> Step:
        return Step(
            label=node._label,
            party=self._binder.party_of(node),
            method=method_of(node),
            args=tuple(self.pattern(arg, node._label) for arg in node._args),
            kwargs={name: self.pattern(arg, node._label) for name, arg in node._kwargs.items()},
            after=self.done([*node._after, *self._awaited.get(node, ())]),
            returns=max(node.num_returns, 1),
            concurrency_group=node._options.get("concurrency_group") or "",
        )

    def done(self, nodes: Iterable[Any]) -> tuple[Value, ...]:
        return tuple(
            Value(self._index_of[node] + member, DONE)
            for node in nodes
            for member in range(len(actors_of(node)))
        )

    def pattern(self, pattern: Pattern, user: str) -> Pattern:
        return replace_leaves(pattern, lambda leaf: self._leaf(leaf, user))

    def _leaf(self, leaf: Any, user: str) -> Pattern:
        if type(leaf) is Constant:
            return self._binder.constant(leaf.value, user)
        if isinstance(leaf, ClassNode):
            return self._binder.constant(leaf, user)
        if isinstance(leaf, MultiOutputNode):
            return Container("list", tuple(self.pattern(item, user) for item in leaf._args))
        if isinstance(leaf, InputNode):
            return Value(INPUT, None)
        if isinstance(leaf, InputAttributeNode):
            return Value(INPUT, leaf._input_key)
        if isinstance(leaf, CollectiveOutputNode):
            return Value(self._index_of[leaf._call] + leaf._member, leaf.output_idx)
        if isinstance(leaf, ReturnNode):
            return Value(self._index_of[leaf._call], leaf.output_idx)
        if leaf not in self._index_of:
            raise CompileError(f"{user} uses a {type(leaf).__name__}, which cannot be compiled")
        index = self._index_of[leaf]
        values = tuple(Value(index, part) for part in range(max(leaf.num_returns, 1)))
        return values[0] if len(values) == 1 else Container("tuple", values)

    def hints(self, nodes: list[DAGNode]) -> dict[Value, ChannelType]:
        """A node's own hint wins over that of a node which stands for several values."""
        hints: dict[Value, ChannelType] = {}
        for node, parts in hinted_parts(nodes):
            for value in leaves(self._leaf(part, node._label) for part in parts):
                overruled = isinstance(node, MultiOutputNode) and value in hints
                if type(value) is Value and not overruled:
                    hints[value] = node.type_hint
        return hints
