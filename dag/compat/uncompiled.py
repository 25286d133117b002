"""Runs nodes as plain Ray calls."""

from typing import Any

import ray

from ..nodes import (
    ClassMethodNode,
    ClassNode,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
    ReturnNode,
)
from ..nodes.base import DataflowNode, refusing_nodes, upstream_first
from ..nodes.inputs import part_of, whole_input

_Input = tuple[tuple[Any, ...], dict[str, Any]]
#: `.options()` refuses these.
_DECORATOR_ONLY = ("concurrency_groups", "max_calls")


def evaluate(root: DAGNode, results: dict[DAGNode, Any], given: _Input = ((), {})) -> None:
    """Add to `results` an ObjectRef, handle or value for `root` and each node that it needs."""
    nodes = upstream_first([root], lambda node: [] if node in results else node._children())
    for node in nodes:
        if isinstance(node, DataflowNode) or node._region is not None:
            raise NotImplementedError(
                f"{node._label} ({node._line}) is part of a stream, a loop or a branch, which run "
                "only in a compiled graph; call .compile() and execute that"
            )
        if isinstance(node, ClassMethodNode) and node._replicas is not None:
            raise NotImplementedError(
                f"{node._label} ({node._line}) is bound on Replicas, which run only in a compiled "
                "graph; call .compile() and execute that"
            )
    for node in _in_bind_order([node for node in nodes if node not in results]):
        if any(earlier not in results for earlier in node._children()):
            raise ValueError(f"after() makes a cycle through {node._label}")
        if node._after:
            ray.get([ref for earlier in node._after for ref in _refs(results[earlier])])
        results[node] = _run(node, results, given)


def _in_bind_order(nodes: list[DAGNode]) -> list[DAGNode]:
    """So that an actor's calls run in the order they were bound, as when compiled."""
    rank: dict[DAGNode, int] = {}
    for node in nodes:  # upstream first, which the stable sort keeps among equals
        rank[node] = max([node._order, *(rank.get(child, 0) for child in node._children())])
    return sorted(nodes, key=rank.__getitem__)


def _refs(result: Any) -> list[Any]:
    if result is None:  # num_returns=0
        return []
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _run(node: DAGNode, results: dict[DAGNode, Any], given: _Input) -> Any:
    args, kwargs = node._resolve(results.__getitem__)
    if isinstance(node, InputNode):
        return whole_input(*given)
    if isinstance(node, InputAttributeNode):
        return part_of(results[node._input], node.key)
    if isinstance(node, MultiOutputNode):
        return list(args)
    if isinstance(node, ReturnNode):
        return args[0][args[1]]
    if isinstance(node, (FunctionNode, ClassNode)):
        return _submit(node, _remote(node), args, kwargs)
    if not isinstance(node, ClassMethodNode):
        raise NotImplementedError(f"a {type(node).__name__} cannot be executed")
    actor = results[node._actor] if isinstance(node._actor, ClassNode) else node._actor
    options = {name: value for name, value in node._options.items() if value is not None}
    return _submit(node, getattr(actor, node._method_name).options(**options), args, kwargs)


def _remote(node: FunctionNode | ClassNode) -> Any:
    options = dict(node._options)
    declared = {name: options.pop(name) for name in _DECORATOR_ONLY if name in options}
    remote = ray.remote(**declared)(node._body) if declared else ray.remote(node._body)
    return remote.options(**options)


def _submit(node: DAGNode, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        with refusing_nodes():
            return target.remote(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"cannot call {node._label}: {error.__cause__ or error}") from error
