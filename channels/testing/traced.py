"""A Channel that records what is done with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..channel import Channel
from ..closing import CloseReason

__all__ = ["TracedChannel", "TracedOperation"]


@dataclass
class TracedOperation:
    #: "write", "read" or "close". The asynchronous calls and iteration count as these.
    name: str
    #: What was written or read: the object itself, not a copy.
    value: Any = None
    error: BaseException | None = None
    is_finished: bool = False


class TracedChannel(Channel):
    """`operations` lists this process's calls in the order that they began, unfinished ones too.
    Each process that the channel is passed to has a list of its own."""

    operations: list[TracedOperation]

    @staticmethod
    def _class_on_arrival() -> type[Channel]:
        return TracedChannel

    def _forget_endpoints(self) -> None:
        super()._forget_endpoints()
        self.operations = []

    @contextmanager
    def _traced(self, name: str, value: Any = None) -> Iterator[TracedOperation]:
        operation = TracedOperation(name, value)
        self.operations.append(operation)
        try:
            yield operation
        except BaseException as error:
            operation.error = error
            raise
        finally:
            operation.is_finished = True

    def write(self, value: Any, timeout: float | None = None) -> None:
        with self._traced("write", value):
            super().write(value, timeout)

    async def write_async(self, value: Any, timeout: float | None = None) -> None:
        with self._traced("write", value):
            await super().write_async(value, timeout)

    def read(self, timeout: float | None = None) -> Any:
        with self._traced("read") as operation:
            operation.value = super().read(timeout)
        return operation.value

    async def read_async(self, timeout: float | None = None) -> Any:
        with self._traced("read") as operation:
            operation.value = await super().read_async(timeout)
        return operation.value

    def _close(self, reason: CloseReason) -> None:
        with self._traced("close"):
            super()._close(reason)
