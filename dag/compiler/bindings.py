"""Numbers the live objects that a graph names: actors, constants and communicators."""

from collections.abc import Hashable, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from ...channels import ChannelType
from ...channels.communicators.base import is_communicator
from ..errors import CompileError
from ..nodes import (
    ClassMethodNode,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    Replicas,
    ReturnNode,
    StepNode,
)
from ..nodes.base import Adopters
from ..nodes.collectives import CollectiveNode
from .flow import Collective, Fixed, Given, Step, Value, may_use_accelerator
from .order import actors_of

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
    #: Each is also in `actors`, once for each of its pools.
    replicas: list[Replicas] = field(default_factory=list)


class Binder:
    def __init__(self) -> None:
        self.bindings = Bindings()
        self._communicators: list[Given] = []
        self._actor_names: list[str] = []
        self._parties: dict[Hashable, int] = {}
        self._constants: dict[int, Fixed] = {}

    def constant(self, value: Any, user: str) -> Fixed:
        if id(value) not in self._constants:
            self._constants[id(value)] = Fixed(len(self.bindings.constants))
            self.bindings.constants.append(value)
            self.bindings.users.append(user)
        return self._constants[id(value)]

    def party_of(self, step: StepNode) -> int:
        name = step._class_name if isinstance(step, ClassMethodNode) else step._label
        return self._party(actors_of(step)[0], name)

    def add_pool(self, replicas: Replicas) -> tuple[int, int]:
        """Returns its party, and the index of the Replicas."""
        if replicas not in self.bindings.replicas:
            self.bindings.replicas.append(replicas)
        self.bindings.actors.append(replicas)
        self._actor_names.append(replicas._name)
        return len(self.bindings.actors), self.bindings.replicas.index(replicas)

    def any_actor(self) -> int:
        """For built-in work that no one replica can do. If there is none, the graph makes one."""
        if not self._parties:
            self._party(empty_step(), "Coordinator")
        return next(iter(self._parties.values()))

    def collective(self, node: CollectiveNode, first: int) -> Collective:
        members = tuple(self._parties[actor] for actor in node._actors)
        instance = node._hint.communicator
        return Collective(
            first=first,
            members=members,
            op=node._op,
            root=members[node._root],
            transport=node._hint.transport,
            given=None if instance is None else self._given(instance),
        )

    def flow_fields(
        self, steps: tuple[Step, ...], hints: Mapping[Value, ChannelType], default_communicator: Any
    ) -> dict[str, Any]:
        """Those that say which actors and communicators these steps and hints need."""
        instances = {value: getattr(hint, "communicator", None) for value, hint in hints.items()}
        given = {value: self._given(one) for value, one in instances.items() if one is not None}
        needs_default = any(
            step.collective and step.collective.given is None for step in steps
        ) or any(may_use_accelerator(hint) and value not in given for value, hint in hints.items())
        has_default = needs_default and is_communicator(default_communicator)
        default = self._given(default_communicator) if has_default else None
        return {
            "steps": steps,
            "hints": hints,
            "actors": tuple(self._actor_names),
            "communicators": tuple(self._communicators),
            "given": given,
            "default_communicator": default,
            "creates_communicators": default_communicator is not None,
        }

    def _given(self, communicator: Any) -> int:
        """Its actors all join the graph, with or without steps, or it could not initialize."""
        for index, known in enumerate(self.bindings.communicators):
            if known is communicator:
                return index
        members = _by_rank(communicator)
        parties = tuple(self._party(actor, Adopters.actor_name(actor)) for actor in members)
        self.bindings.communicators.append(communicator)
        self._communicators.append(Given(type(communicator).__name__, parties))
        return len(self._communicators) - 1

    def _party(self, actor: Hashable, name: str) -> int:
        if actor not in self._parties:
            self.bindings.actors.append(actor)
            self._parties[actor] = len(self.bindings.actors)
            self._actor_names.append(name)
        return self._parties[actor]


def _nothing() -> None:
    pass


def empty_step() -> FunctionNode:
    return Context().run(FunctionNode, _nothing, (), {}, {"num_cpus": 0})


def method_of(step: StepNode) -> str:
    return step._method_name if isinstance(step, ClassMethodNode) else FUNCTION_METHOD


def hinted_parts(nodes: list[DAGNode]) -> list[tuple[DAGNode, list[DAGNode]]]:
    """Each node that has a hint, with the nodes that the hint is for. Wholes come before parts."""

    def depth(node: DAGNode) -> int:
        if isinstance(node, InputAttributeNode):
            return len(node._path)
        return isinstance(node, ReturnNode)

    def parts(node: DAGNode) -> list[InputAttributeNode]:
        return node._all_parts() if isinstance(node, (InputNode, InputAttributeNode)) else []

    hinted = sorted((node for node in nodes if node._type_hint is not None), key=depth)
    return [(node, [node, *parts(node)]) for node in hinted]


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
