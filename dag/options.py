"""What `graph.options` returns."""

import numbers
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from ..channels.arguments import check_timeout
from .runtime.driver.deadlines import Terms

#: An envelope has 16 bits for it.
_PRIORITIES = range(-(2**15), 2**15)


class _Graph(Protocol):
    def _submit(self, args: tuple[Any, ...], kwargs: dict[str, Any], terms: Terms) -> Any: ...

    async def _submit_async(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], terms: Terms
    ) -> Any: ...

    def _map(
        self, execute: Callable[[Any], Any], inputs: Iterable[Any], window: int | None
    ) -> Iterator[Any]: ...


class GraphWithOptions:
    """Executes a graph with a priority and a deadline. It can be kept, and shared by threads."""

    __slots__ = ("_deadline", "_graph", "_priority")

    def __init__(self, graph: _Graph, is_ordered: bool, priority: int, deadline: float | None):
        self._graph, self._priority = graph, _check_priority(priority)
        self._deadline = check_timeout(deadline, "deadline")
        if priority and is_ordered:
            raise ValueError(
                "this graph runs its executions in the order of their calls, so a priority would "
                "have no effect; compile it with ordered=False"
            )

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `CompiledDAG.execute`."""
        terms = Terms(self._priority, self._deadline, time.monotonic())
        return self._graph._submit(args, kwargs, terms)

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `CompiledDAG.execute_async`."""
        terms = Terms(self._priority, self._deadline, time.monotonic())
        return await self._graph._submit_async(args, kwargs, terms)

    def map(self, inputs: Iterable[Any], *, window: int | None = None) -> Iterator[Any]:
        """As `CompiledDAG.map`. Each execution's deadline counts from when its input is taken."""
        return self._graph._map(self.execute, inputs, window)

    def __repr__(self) -> str:
        return f"{self._graph!r}.options(priority={self._priority}, deadline={self._deadline})"


def _check_priority(priority: Any) -> int:
    is_integer = type(priority) is int or isinstance(priority, numbers.Integral)
    if not is_integer or isinstance(priority, bool):
        raise TypeError(f"priority must be an integer, not {priority!r}")
    if int(priority) not in _PRIORITIES:
        raise ValueError(
            f"priority must be from {_PRIORITIES[0]:,} to {_PRIORITIES[-1]:,}, not {priority:,}"
        )
    return int(priority)
