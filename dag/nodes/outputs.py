"""The node that gives a graph several outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from .base import DAGNode


class MultiOutputNode(DAGNode):
    """Makes `execute` return a list, with a ref for each item of `args`."""

    def __init__(
        self, args: Sequence[Any], other_args_to_resolve: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(args, (list, tuple)):
            raise ValueError(f"MultiOutputNode takes a list or a tuple of nodes, not {args!r}")
        super().__init__("outputs", args, {}, {}, other_args_to_resolve)

    def _origins(self) -> list[DAGNode]:
        return [self, *(origin for node in self._operands() for origin in node._origins())]
