"""The ref of an output that is a stream."""

import asyncio
from collections.abc import Generator
from functools import partial
from typing import Any, Protocol

from .....channels._native._core import wait
from .....channels.codec import Failure, Fetchable
from ....errors import ResultTimeoutError
from .. import threads
from ..refs import CompiledDAGRef, Resolver
from .execution import Cut, Execution, StreamingExecution, Until
from .waiting import AsyncWaits

#: A reader that never has to wait still lets the loop's other tasks run this often.
_ITEMS_PER_TURN = 32


class Source(Resolver, Protocol):
    """What a stream's ref needs of its graph's session."""

    waits: AsyncWaits

    def seconds(self, timeout: float | None) -> float | None: ...

    def load(self, execution: Execution, port: int, edge: int, message: Any) -> Any: ...

    def raisable(self, execution: Execution, why: Failure | Cut | None) -> BaseException: ...

    def timed_out(self, number: int, seconds: float | None, item: int = ...) -> BaseException: ...


class StreamRef(CompiledDAGRef):
    """The items of one output of one execution, for `for`, `async for` and `next`.

    Each item goes to one reader, and a time-out or Ctrl-C uses none up. If the execution fails, the
    items before the error come first. Dropping the ref leaves the stream.
    """

    def __init__(
        self, session: Source, execution: StreamingExecution, index: int, port: int
    ) -> None:
        super().__init__(session, execution, index, None)  # type: ignore[arg-type]
        self._source, self._execution, self._port = session, execution, port
        self._activation = execution.activation
        self._next_item = 0

    def __iter__(self) -> "StreamRef":
        return self

    def next(self, timeout: float | None = None) -> Any:
        """The next item, or StopIteration. `timeout` is as for `get`."""
        activation, port = self._activation, self._port
        while True:
            if (token := activation.peek(port)) is None:
                seconds = self._source.seconds(timeout)
                if wait((self._has_news(seconds),), seconds) is None:
                    raise self._timed_out(seconds)
                self._raise_if_ended(StopIteration)
                continue
            index, edge, message = token
            item = self._source.load(self._execution, port, edge, message)
            try:
                del activation[port, index, 1]
            except IndexError:  # another thread has taken it
                continue
            self._next_item = index + 1
            return item

    __next__ = next

    def __aiter__(self) -> "StreamRef":
        return self

    async def __anext__(self) -> Any:
        activation, port = self._activation, self._port
        if self._next_item % _ITEMS_PER_TURN == _ITEMS_PER_TURN - 1:
            await asyncio.sleep(0)
        while True:
            if (token := activation.peek(port)) is None:
                seconds = self._source.seconds(None)
                if not await self._source.waits.until(activation, self._has_news(seconds), seconds):
                    raise await threads.run("report", partial(self._timed_out, seconds))
                self._raise_if_ended(StopAsyncIteration)
            elif _must_fetch(token[2]):
                await asyncio.to_thread(self._source.load, self._execution, port, *token[1:])
            else:
                try:
                    return self.next(0)
                except (StopIteration, ResultTimeoutError):  # another thread has taken it
                    continue

    def _has_news(self, seconds: float | None) -> Until:
        execution, activation, port = self._execution, self._activation, self._port

        def is_met() -> bool:
            if activation.peek(port) is not None or execution.ending(port) is not None:
                return True
            if seconds != 0:
                activation.keep_all()  # this stream may be held up by the other outputs
            return False

        return Until(execution.mailbox, is_met)

    def _raise_if_ended(self, end: type[Exception]) -> None:
        is_closed, ending = self._execution.mailbox.is_closed, self._execution.ending(self._port)
        if self._activation.peek(self._port) is not None or (ending is None and not is_closed):
            return
        raise end() if ending is True else self._source.raisable(self._execution, ending or None)

    def _timed_out(self, seconds: float | None) -> BaseException:
        return self._source.timed_out(self._execution.number, seconds, self._next_item)

    def get(self, timeout: float | None = None) -> Any:
        """Wait for the whole execution, and take the items that have not been read, in a list."""
        execution, activation, port = self._execution, self._activation, self._port
        seconds = self._source.seconds(timeout)
        if not execution.wait(seconds):
            raise self._source.timed_out(execution.number, seconds)
        while True:
            if execution.failure is not None or activation.missing:
                raise self._source.raisable(execution, execution.failure)
            if not (tokens := self._unread()):
                return []
            items = [self._source.load(execution, port, *token[1:]) for token in tokens]
            first, count = tokens[0][0], len(tokens)
            if tokens[-1][0] - first + 1 != count:  # another thread is reading
                continue
            try:
                del activation[port, first, count]
            except IndexError:
                continue
            return items

    def _unread(self) -> list[tuple[int, int, Any]]:
        tokens: list[tuple[int, int, Any]] = []
        while (token := self._activation.peek(self._port, len(tokens))) is not None:
            tokens.append(token)
        return tokens

    def __await__(self) -> Generator[Any, None, Any]:
        return self._get_async().__await__()

    async def _get_async(self) -> Any:
        execution, seconds = self._execution, self._source.seconds(None)
        if not await self._source.waits.until(execution.activation, execution, seconds):
            late = partial(self._source.timed_out, execution.number, seconds)
            raise await threads.run("report", late)
        for _, edge, message in self._unread() if execution.failure is None else ():
            if _must_fetch(message):
                await asyncio.to_thread(self._source.load, execution, self._port, edge, message)
        return self.get(0)

    def __repr__(self) -> str:
        return super().__repr__().replace("CompiledDAGRef", "StreamRef", 1)

    __str__ = __repr__


def _must_fetch(message: object) -> bool:
    """Fetching a message's references blocks."""
    return type(message) is Fetchable and message.references is None
