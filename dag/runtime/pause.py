"""Holds new executions back while an actor's state is changed."""

import asyncio
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..graph import CompiledDAG


class Pause:
    """For `with` or `async with`. Pauses may overlap; the graph goes on after the last."""

    def __init__(self, graph: "CompiledDAG", timeout: float | None) -> None:
        self._graph = graph
        self._timeout = timeout
        self.thread: int | None = None
        self.task: object = None

    def _hold(self) -> None:
        self.thread, self.task = threading.get_ident(), current_task()
        self._graph._pauses.add(self)
        self._graph._apply_pauses()

    def __enter__(self) -> None:
        try:
            self._hold()
            self._graph.drain(self._timeout)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._graph._pauses.discard(self)
        finally:
            self._graph._apply_pauses()

    async def __aenter__(self) -> None:
        try:
            self._hold()
            await self._graph.drain_async(self._timeout)
        except BaseException:
            self.__exit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def current_task() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
