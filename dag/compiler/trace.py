"""Separates a graph of nodes into a Flow, which is data, and the live objects that it names."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...channels import ChannelType
from ...channels.communicators.base import is_communicator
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
from ..nodes.base import Adopters
from ..nodes.collectives import CollectiveNode, CollectiveOutputNode
from ..nodes.patterns import Constant, Container, Pattern, leaves, replace_leaves
from .flow import DONE, INPUT, Collective, Fixed, Flow, Given, Step, Value, may_use_accelerator
from .order import actors_of, find_nodes, order_steps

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
    communicators: list[Any] = field(default_factory=list)


def trace(
    output: DAGNode, also: Sequence[StepNode] | None, default_communicator: Any = "create"
) -> tuple[Flow, Bindings]:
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
    steps = tuple(step for node in tracer.index_of for step in tracer.steps(node))
    hints = tracer.hints(nodes)
    instances = {value: getattr(hint, "communicator", None) for value, hint in hints.items()}
    given = {value: tracer.given(one) for value, one in instances.items() if one is not None}
    needs_default = any(step.collective and step.collective.given is None for step in steps) or any(
        may_use_accelerator(hint) and value not in given for value, hint in hints.items()
    )
    has_default = needs_default and is_communicator(default_communicator)
    default = tracer.given(default_communicator) if has_default else None
    flow = Flow(
        steps=steps,
        outputs=tuple(tracer.pattern(item, "an output") for item in outputs),
        actors=tuple(tracer.actor_names),
        is_multi_output=is_multi,
        also=tracer.done(also or ()),
        hints=hints,
        positions=max((key + 1 for key in keys if isinstance(key, int)), default=0),
        communicators=tuple(tracer.communicators),
        given=given,
        default_communicator=default,
        creates_communicators=default_communicator is not None,
    )
    return flow, tracer.bindings


def _by_rank(communicator: Any) -> list[Any]:
    name, actors = type(communicator).__name__, list(communicator.get_actor_handles())
    ranks = [communicator.get_rank(actor) for actor in actors]
    try:
        size = communicator.get_world_size()
    except NotImplementedError:  # Ray's default
        size = len(actors)
    if sorted(ranks) != list(range(size)):
        raise CompileError(
            f"a {name} of world size {size} must give its actors the ranks 0 to {size - 1}, "
            f"one each, but they have {ranks}"
        )
    return [actors[ranks.index(rank)] for rank in range(size)]


def _depth(node: DAGNode) -> int:
    """How many nodes it is a part of."""
    return len(node._path) if isinstance(node, InputAttributeNode) else isinstance(node, ReturnNode)


def _nothing() -> None:
    pass


class _Tracer:
    def __init__(self, steps: list[StepNode]) -> None:
        #: A collective has a step for each member, and this is the first.
        self.index_of: dict[Any, int] = {}
        count = 0
        for step in steps:
            self.index_of[step] = count
            count += len(actors_of(step))
        self.communicators: list[Given] = []
        self.bindings = Bindings()
        self.actor_names: list[str] = []
        self._parties: dict[Hashable, int] = {}
        self._constants: dict[int, Fixed] = {}

    def steps(self, node: StepNode) -> list[Step]:
        return self._members(node) if isinstance(node, CollectiveNode) else [self._step(node)]

    def _members(self, node: CollectiveNode) -> list[Step]:
        members = tuple(self._parties[actor] for actor in node._actors)
        instance = node._hint.communicator
        collective = Collective(
            first=self.index_of[node],
            members=members,
            op=node._op,
            root=members[node._root],
            transport=node._hint.transport,
            given=None if instance is None else self.given(instance),
        )
        after, steps = self.done(node._after), []
        for party, inputs in zip(members, node._inputs, strict=True):
            args = tuple(self._leaf(one, node._label) for one in inputs)
            steps.append(
                Step(node._label, party, node._kind, args, {}, after, len(args), "", collective)
            )
        return steps

    def given(self, communicator: Any) -> int:
        """Its actors all join the graph, with or without steps, or it could not initialize."""
        for index, known in enumerate(self.bindings.communicators):
            if known is communicator:
                return index
        members = _by_rank(communicator)
        parties = tuple(self._party(actor, Adopters.actor_name(actor)) for actor in members)
        self.bindings.communicators.append(communicator)
        self.communicators.append(Given(type(communicator).__name__, parties))
        return len(self.communicators) - 1

    def _step(self, node: StepNode) -> Step:
        name = node._class_name if isinstance(node, ClassMethodNode) else node._label
        return Step(
            label=node._label,
            party=self._party(actors_of(node)[0], name),
            method=node._method_name if isinstance(node, ClassMethodNode) else FUNCTION_METHOD,
            args=tuple(self.pattern(arg, node._label) for arg in node._args),
            kwargs={name: self.pattern(arg, node._label) for name, arg in node._kwargs.items()},
            after=self.done(node._after),
            returns=max(node.num_returns, 1),
            concurrency_group=node._options.get("concurrency_group") or "",
        )

    def done(self, nodes: Iterable[Any]) -> tuple[Value, ...]:
        return tuple(
            Value(self.index_of[node] + member, DONE)
            for node in nodes
            for member in range(len(actors_of(node)))
        )

    def pattern(self, pattern: Pattern, user: str) -> Pattern:
        return replace_leaves(pattern, lambda leaf: self._leaf(leaf, user))

    def _leaf(self, leaf: Any, user: str) -> Pattern:
        if type(leaf) is Constant:
            return self._constant(leaf.value, user)
        if isinstance(leaf, ClassNode):
            return self._constant(leaf, user)
        if isinstance(leaf, MultiOutputNode):
            return Container("list", tuple(self.pattern(item, user) for item in leaf._args))
        if isinstance(leaf, InputNode):
            return Value(INPUT, None)
        if isinstance(leaf, InputAttributeNode):
            return Value(INPUT, leaf._input_key)
        if isinstance(leaf, CollectiveOutputNode):
            return Value(self.index_of[leaf._call] + leaf._member, leaf.output_idx)
        if isinstance(leaf, ReturnNode):
            return Value(self.index_of[leaf._call], leaf.output_idx)
        if leaf not in self.index_of:
            raise CompileError(f"{user} uses a {type(leaf).__name__}, which cannot be compiled")
        values = tuple(Value(self.index_of[leaf], part) for part in range(max(leaf.num_returns, 1)))
        return values[0] if len(values) == 1 else Container("tuple", values)

    def _constant(self, value: Any, user: str) -> Fixed:
        if id(value) not in self._constants:
            self._constants[id(value)] = Fixed(len(self.bindings.constants))
            self.bindings.constants.append(value)
            self.bindings.users.append(user)
        return self._constants[id(value)]

    def _party(self, actor: Hashable, name: str) -> int:
        if actor not in self._parties:
            self.bindings.actors.append(actor)
            self._parties[actor] = len(self.bindings.actors)
            self.actor_names.append(name)
        return self._parties[actor]

    def hints(self, nodes: list[DAGNode]) -> dict[Value, ChannelType]:
        """A node's own hint wins over that of a node which stands for several values."""
        hints: dict[Value, ChannelType] = {}
        hinted = [node for node in nodes if node._type_hint is not None]
        hinted.sort(key=_depth)
        for node in hinted:
            parts = node._all_parts() if isinstance(node, (InputNode, InputAttributeNode)) else ()
            for value in leaves(self._leaf(part, node._label) for part in (node, *parts)):
                overruled = isinstance(node, MultiOutputNode) and value in hints
                if type(value) is Value and not overruled:
                    hints[value] = node.type_hint
        return hints
