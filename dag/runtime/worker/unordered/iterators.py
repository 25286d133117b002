"""What an async step gets for `stream.iterator()`."""

import asyncio
from collections.abc import Callable
from typing import Any

from .....channels._native._core import Activation
from .....channels.codec import Failure, Fetchable
from .....channels.codec.failures import in_place_of_an_item
from .tasks import StepTask, Tasks, waker

#: A reader that never has to wait still lets the loop's other tasks run this often.
_ITEMS_PER_TURN = 32


class StreamIterator:
    """It reads the mailbox's port on the event loop's thread."""

    def __init__(
        self,
        tasks: Tasks,
        activation: Activation,
        block: int,
        port: int,
        load: Callable[[int, Any], Any],
    ) -> None:
        self._tasks, self._activation, self._port, self._load = tasks, activation, port, load
        self.block = block
        self.task: Callable[[], StepTask | None] = lambda: None
        #: The error that it has raised in an item's place, which no step can undo.
        self.failure: Failure | None = None
        #: Likewise for an item that could not be loaded, of which nobody else knows.
        self.load_error: BaseException | None = None

    def __aiter__(self) -> "StreamIterator":
        return self

    async def __anext__(self) -> Any:
        activation, port = self._activation, self._port
        while True:
            token = activation.peek(port)
            if token is None or self._tasks.is_held(activation):
                await self._wait()
                continue
            index, edge, value = token
            is_fetchable = type(value) is Fetchable  # fetching references blocks
            if is_fetchable or index % _ITEMS_PER_TURN == _ITEMS_PER_TURN - 1:
                await (asyncio.to_thread(value.fetch) if is_fetchable else asyncio.sleep(0))
                if not self._is_next(index):
                    continue
            if edge >= 0:
                value = self._loaded(edge, value)
            try:
                del activation[port, index, 1]
            except IndexError:  # the scheduler's thread has closed the port
                continue
            return value

    def _is_next(self, index: int) -> bool:
        """Another task may have taken it, and a message can be loaded only once."""
        token = self._activation.peek(self._port)
        return token is not None and token[0] == index

    def _loaded(self, edge: int, message: Any) -> Any:
        if self.load_error is not None:
            raise in_place_of_an_item(self.load_error)
        try:
            return self._load(edge, message)
        except Exception as error:
            self.load_error = error
            raise in_place_of_an_item(error)  # noqa: B904

    async def _wait(self) -> None:
        """Without the step's place. It raises if there will be no next item."""
        activation, port, loop = self._activation, self._port, asyncio.get_running_loop()
        task, wake = self.task(), waker(loop, changed := loop.create_future())
        activation.watch(wake, self._tasks.mailbox.events)
        try:
            if (ending := activation.ending(port)) is not None:
                if ending is False and task is not None:  # else it would be cancelled twice
                    task.cancel()
                    await asyncio.sleep(0)
                raise self._error_for(ending)
            if task is not None:
                task.leave_place()
            try:
                if activation.peek(port) is None and activation.ending(port) is None:
                    await changed
                elif self._tasks.is_held(activation):
                    await self._tasks.wait_for_release(activation)
            finally:
                if task is not None and not task.is_closed:
                    await task.take_place()
        finally:
            activation.unwatch(wake)

    def _error_for(self, ending: bytes | bool) -> BaseException:
        if isinstance(ending, bytes):
            self.failure = Failure(ending)
            return in_place_of_an_item(self.failure.error())
        return StopAsyncIteration() if ending else asyncio.CancelledError()
