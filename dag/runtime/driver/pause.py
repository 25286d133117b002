"""Holds new executions back while an actor's state is changed."""

import asyncio
import threading
from typing import Protocol


class Pausable(Protocol):
    _pauses: set["Pause"]

    def _apply_pauses(self) -> None: ...

    def drain(self, timeout: float | None = None) -> None: ...

    async def drain_async(self, timeout: float | None = None) -> None: ...


class Pause:
    """For `with` or `async with`. Pauses may overlap; the graph goes on after the last."""

    def __init__(self, graph: Pausable, timeout: float | None) -> None:
        self._graph = graph
        self._timeout = timeout
        self._thread: int | None = None
        self._task: object = None

    def _hold(self) -> None:
        self._thread, self._task = threading.get_ident(), _current_task()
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

    def blocks_its_holder(self, is_async: bool) -> bool:
        """Whether the caller, by waiting for this pause, would keep it from ending."""
        if self._thread != threading.get_ident():
            return False
        return not is_async or self._task is None or self._task is _current_task()

    async def __aenter__(self) -> None:
        try:
            self._hold()
            await self._graph.drain_async(self._timeout)
        except BaseException:
            self.__exit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def _current_task() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
