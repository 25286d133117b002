"""The node that gives a graph several outputs."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from .base import DAGNode, Dependent, upstream_first

#: The result is a list that deep, which is built and pickled by recursion.
_MAX_NESTING = 100


class MultiOutputNode(DAGNode):
    """Makes `execute` return a list, with a ref for each item of `args`."""

    def __init__(
        self, args: Sequence[Any], other_args_to_resolve: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(args, (list, tuple)):
            raise ValueError(f"MultiOutputNode takes a list or a tuple of nodes, not {args!r}")
        super().__init__("outputs", args, {}, {}, other_args_to_resolve)
        inner = [node._nesting for node in self._operands() if isinstance(node, MultiOutputNode)]
        self._nesting: int = 1 + max(inner, default=0)
        if self._nesting > _MAX_NESTING:
            raise ValueError(
                f"MultiOutputNodes are nested more than {_MAX_NESTING} deep; "
                "collect the nodes in one list, and make one MultiOutputNode of it"
            )

    def _depend_on(self, node: DAGNode) -> None:
        node._dependents.append(Dependent(weakref.ref(self), None))  # no step, so not on its parts

    def _origins(self) -> list[DAGNode]:
        nodes = upstream_first([self], _members)
        parts = [node for node in nodes if not isinstance(node, MultiOutputNode)]
        return [*nodes, *(origin for node in parts for origin in node._origins()[1:])]


def _members(node: DAGNode) -> list[DAGNode]:
    return node._operands() if isinstance(node, MultiOutputNode) else []
