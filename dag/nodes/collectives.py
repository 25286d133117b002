"""Collectives: one call that several actors make together, and the nodes for its results."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ...channels import ReduceOp, TorchTensorType
from ...channels.communicators.ndarrays import as_reduce_op
from ..errors import CompileError
from .base import DAGNode, as_node, is_collection
from .regions import current_region
from .steps import ClassMethodNode, FunctionNode, ReturnNode, StepNode


class CollectiveNode(StepNode):
    """The whole call. Its arguments are each member's inputs, so it needs them all, and it takes
    one place in the order of steps."""

    def __init__(
        self, kind: str, inputs: list[list[DAGNode]], op: ReduceOp | None, root: Any, transport: Any
    ) -> None:
        self._kind = kind
        self._op = op
        self._actors = [actor_of_input(kind, member[0]) for member in inputs]
        self._root = _check_root(kind, root, len(inputs))
        self._hint = TorchTensorType("accelerator" if transport is None else transport)
        communicator = self._hint.communicator
        if communicator is not None and set(communicator.get_actor_handles()) != set(self._actors):
            raise ValueError(
                f"{kind}.bind was given a communicator whose actors are not those of its nodes"
            )
        super().__init__(kind if op is None else f"{kind}.{op.name}", inputs)
        self._region = current_region()

    @property
    def _inputs(self) -> tuple[list[DAGNode], ...]:
        return self.get_args()


class CollectiveOutputNode(ReturnNode):
    """What one member gets for one of its inputs."""

    def __init__(self, call: CollectiveNode, member: int, part: int) -> None:
        super().__init__(call, part)
        self._member = member
        self._method_name = call._kind
        self._label = f"{call._label}[{member}]"

    @property
    def _actor(self) -> Any:
        call: Any = self._call
        return call._actors[self._member]


def actor_of_input(kind: str, node: DAGNode) -> Hashable:
    if isinstance(node, StepNode) and node._call._replicas is not None:
        raise CompileError(
            f"{kind} cannot take {node._label}, which runs on Replicas; each call goes to one of "
            "those, so it has no fixed peers"
        )
    """An actor handle, or the node from which the graph creates one."""
    if isinstance(node, ReturnNode) and not isinstance(node, CollectiveOutputNode):
        node = node._call
    if not isinstance(node, (ClassMethodNode, FunctionNode)):
        raise ValueError(f"{kind}.bind takes the results of steps, and {node!r} is on no actor")
    return node._actor if isinstance(node, ClassMethodNode) else node


def _check_root(kind: str, root: Any, size: int) -> int:
    if isinstance(root, bool) or not hasattr(root, "__index__") or not 0 <= root < size:
        raise ValueError(f"root must be the index of one of {kind}'s {size} nodes, not {root!r}")
    return operator.index(root)


def _one_for_each_actor(kind: str, items: Sequence[Any]) -> list[DAGNode]:
    if not items:
        raise ValueError(f"{kind}.bind needs a node from each member, and was given an empty list")
    nodes: dict[Hashable, DAGNode] = {}
    for item in items:
        node = as_node(item)
        if node is None:
            raise ValueError(f"{kind}.bind takes a list of nodes, and {item!r} is not one")
        actor = actor_of_input(kind, node)
        if actor in nodes:
            raise ValueError(
                f"{kind}.bind takes one node from each actor, but {nodes[actor]._label} and "
                f"{node._label} are on the same one"
            )
        nodes[actor] = node
    return list(nodes.values())


def _bind(kind: str, input_nodes: Any, op: ReduceOp | None, root: Any, transport: Any) -> list[Any]:
    if not is_collection(input_nodes):
        raise ValueError(f"{kind}.bind takes a list of nodes, not {input_nodes!r}")
    items = list(input_nodes)
    is_bucketed = bool(items) and all(map(is_collection, items))
    if is_bucketed and kind != "allreduce":
        raise ValueError(f"{kind}.bind takes a list of nodes; only allreduce takes a list of lists")
    rows = [_one_for_each_actor(kind, list(row)) for row in (items if is_bucketed else [items])]
    actors = [[actor_of_input(kind, node) for node in row] for row in rows]
    for index, row in enumerate(actors):
        if row != actors[0]:
            raise ValueError(
                f"{kind}.bind needs the same actors, in the same order, in every list; "
                f"list {index} differs from list 0"
            )
    call = CollectiveNode(kind, list(map(list, zip(*rows, strict=True))), op, root, transport)
    results = [
        [CollectiveOutputNode(call, member, part) for part in range(len(rows))]
        for member in range(len(rows[0]))
    ]
    return results if len(rows) > 1 else [only for (only,) in results]


def _has_nodes(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_nodes, value))
    return as_node(value) is not None


class _Collective:
    """`input_nodes` has one node from each member, in rank order, whose value is a torch tensor,
    a NumPy or CuPy array, a number, None, or nested containers of those. `bind` gives a node for
    each, on the same actor.

    `transport` is "accelerator" (the default), "shm", or a Communicator of those very actors.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """As in Ray, calling it is the operation of that name on a named group."""
        from ...channels import collective

        if args and _has_nodes(args[0]):
            raise TypeError(f"{self._kind}() was given nodes; write {self._kind}.bind(nodes)")
        if not hasattr(collective, self._kind):
            raise TypeError(f"named groups have no {self._kind}; write {self._kind}.bind(nodes)")
        getattr(collective, self._kind)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"tensorwire.dag.{self._kind}"


class _Moving(_Collective):
    def bind(self, input_nodes: Iterable[Any], transport: Any = None) -> list[Any]:
        return _bind(self._kind, input_nodes, None, 0, transport)


class _Reducing(_Collective):
    def bind(
        self, input_nodes: Iterable[Any], op: Any = ReduceOp.SUM, transport: Any = None
    ) -> list[Any]:
        return _bind(self._kind, input_nodes, as_reduce_op(op), 0, transport)


class _Broadcast(_Collective):
    def bind(self, input_nodes: Iterable[Any], root: int = 0, transport: Any = None) -> list[Any]:
        return _bind(self._kind, input_nodes, None, root, transport)


class _Reduce(_Collective):
    def bind(
        self,
        input_nodes: Iterable[Any],
        op: Any = ReduceOp.SUM,
        root: int = 0,
        transport: Any = None,
    ) -> list[Any]:
        return _bind(self._kind, input_nodes, as_reduce_op(op), root, transport)


#: Each member gets the reduction. A list of such lists is reduced in one call.
allreduce = _Reducing("allreduce")
#: Each member gets all inputs, joined on axis 0.
allgather = _Moving("allgather")
#: Each member gets its equal part, on axis 0, of the reduction.
reducescatter = _Reducing("reducescatter")
#: Each member gets the input of `input_nodes[root]`. The others' may be None.
broadcast = _Broadcast("broadcast")
#: The root gets the reduction, and the others None.
reduce = _Reduce("reduce")
#: Part j, on axis 0, of member i's input becomes part i of member j's result.
alltoall = _Moving("alltoall")
