"""Separates a graph of nodes into a Flow, which is data, and the live objects that it names."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...channels import ChannelType
from ..errors import CompileError
from ..nodes import (
    ClassMethodNode,
    ClassNode,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
    ReturnNode,
    StepNode,
)
from ..nodes.patterns import Constant, Group, Pattern, leaves, replace_leaves
from .flow import DONE, INPUT, Fixed, Flow, Step, Value
from .order import actor_of, find_nodes, order_steps

#: The method by which the actor of a FunctionNode calls it.
FUNCTION_METHOD = "call"


@dataclass
class Bindings:
    """An actor is a handle, or a ClassNode or FunctionNode to make one from. A constant that
    is a ClassNode stands for that actor's handle."""

    actors: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    #: For each constant, the first step that uses it.
    users: list[str] = field(default_factory=list)


def trace(output: DAGNode, also: Sequence[StepNode] | None) -> tuple[Flow, Bindings]:
    if isinstance(output, ClassNode):
        raise CompileError(f"{output._label} is an actor, not a value; compile one of its methods")
    nodes = find_nodes([output, *(also or ())], allow_left_out=also is not None)
    if not any(node._is_step for node in nodes):
        # Inputs and constants alone: one empty step keeps this from being a special case.
        also = [FunctionNode(_nothing, (), {}, {"num_cpus": 0})]
        nodes += also
    tracer = _Tracer(order_steps(nodes))
    is_multi = isinstance(output, MultiOutputNode)
    outputs = output._args if is_multi else (output,)
    keys = [key for node in nodes if isinstance(node, InputNode) for key in node._parts]
    flow = Flow(
        steps=tuple(map(tracer.step, tracer.index_of)),
        outputs=tuple(tracer.pattern(item, "an output") for item in outputs),
        actors=tuple(tracer.actor_names),
        is_multi_output=is_multi,
        also=tuple(map(tracer.done, also or ())),
        hints=tracer.hints(nodes),
        positions=max((key + 1 for key in keys if isinstance(key, int)), default=0),
    )
    return flow, tracer.bindings


def _nothing() -> None:
    pass


class _Tracer:
    def __init__(self, steps: list[StepNode]) -> None:
        self.index_of = {step: index for index, step in enumerate(steps)}
        self.bindings = Bindings()
        self.actor_names: list[str] = []
        self._parties: dict[Hashable, int] = {}
        self._constants: dict[int, Fixed] = {}

    def step(self, node: StepNode) -> Step:
        return Step(
            label=node._label,
            party=self._party(node),
            method=node._method_name if isinstance(node, ClassMethodNode) else FUNCTION_METHOD,
            args=tuple(self.pattern(arg, node._label) for arg in node._args),
            kwargs={name: self.pattern(arg, node._label) for name, arg in node._kwargs.items()},
            after=tuple(map(self.done, node._after)),
            returns=max(node.num_returns, 1),
            concurrency_group=node._options.get("concurrency_group") or "",
        )

    def done(self, node: Any) -> Value:
        return Value(self.index_of[node], DONE)

    def pattern(self, pattern: Pattern, user: str) -> Pattern:
        return replace_leaves(pattern, lambda leaf: self._leaf(leaf, user))

    def _leaf(self, leaf: Any, user: str) -> Pattern:
        if type(leaf) is Constant:
            return self._constant(leaf.value, user)
        if isinstance(leaf, ClassNode):
            return self._constant(leaf, user)
        if isinstance(leaf, MultiOutputNode):
            return Group("list", tuple(self.pattern(item, user) for item in leaf._args))
        if isinstance(leaf, InputNode):
            return Value(INPUT, None)
        if isinstance(leaf, InputAttributeNode):
            return Value(INPUT, leaf.key)
        if isinstance(leaf, ReturnNode):
            return Value(self.index_of[leaf._call], leaf.output_idx)
        if leaf not in self.index_of:
            raise CompileError(f"{user} uses a {type(leaf).__name__}, which cannot be compiled")
        values = tuple(Value(self.index_of[leaf], part) for part in range(max(leaf.num_returns, 1)))
        return values[0] if len(values) == 1 else Group("tuple", values)

    def _constant(self, value: Any, user: str) -> Fixed:
        if id(value) not in self._constants:
            self._constants[id(value)] = Fixed(len(self.bindings.constants))
            self.bindings.constants.append(value)
            self.bindings.users.append(user)
        return self._constants[id(value)]

    def _party(self, node: StepNode) -> int:
        actor = actor_of(node)
        if actor not in self._parties:
            self.bindings.actors.append(actor)
            self._parties[actor] = len(self.bindings.actors)
            self.actor_names.append(
                node._class_name if isinstance(node, ClassMethodNode) else node._label
            )
        return self._parties[actor]

    def hints(self, nodes: list[DAGNode]) -> dict[Value, ChannelType]:
        """A node's own hint wins over that of a node which stands for several values."""
        hints: dict[Value, ChannelType] = {}
        hinted = [node for node in nodes if node._type_hint is not None]
        hinted.sort(key=lambda node: isinstance(node, (InputAttributeNode, ReturnNode)))
        for node in hinted:
            parts = node._parts.values() if isinstance(node, InputNode) else ()
            for value in leaves(self._leaf(part, node._label) for part in (node, *parts)):
                overruled = isinstance(node, MultiOutputNode) and value in hints
                if type(value) is Value and not overruled:
                    hints[value] = node.type_hint
        return hints
