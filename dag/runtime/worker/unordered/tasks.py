"""The steps of an async actor. The scheduler's thread starts each as a task, goes on with other
work, and resumes the step's block when the task gives its result."""

import asyncio
import inspect
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .....channels._native._core import Activation, Mailbox, Notifier
from .. import stacks

#: An actor's steps share them, whichever graphs they are in.
_places: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
    weakref.WeakKeyDictionary()
)


class Tasks:
    """Those of one graph on one actor. It is for any thread."""

    def __init__(self, mailbox: Mailbox, notifier: Notifier) -> None:
        self.mailbox, self._notifier = mailbox, notifier
        #: All that have not ended. An event loop holds its tasks only weakly.
        self.live: set[StepTask] = set()
        #: Those that have a place, and so may be running the user's code.
        self.running: set[StepTask] = set()
        #: By block: how long its tasks have had a place, until they last left it.
        self.busy_ns: dict[int, int] = {}
        self._on_release: list[Callable[[], None]] = []

    def post(self, event: Callable[[], None]) -> None:
        """To the scheduler's thread."""
        if not self.mailbox.is_closed:
            self.mailbox.events.append(event)
            self._notifier.interrupt()

    def is_held(self, activation: Activation) -> bool:
        return activation.number < self.mailbox.held_below

    async def wait_for_release(self, activation: Activation) -> None:
        loop = asyncio.get_running_loop()
        self._on_release.append(waker(loop, released := loop.create_future()))
        if self.is_held(activation):
            await released

    def release(self) -> None:
        while self._on_release:
            self._on_release.pop()()


def waker(loop: asyncio.AbstractEventLoop, future: "asyncio.Future[None]") -> Callable[[], Any]:
    return partial(loop.call_soon_threadsafe, _wake, future)


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


@dataclass(frozen=True)
class Step:
    """What the tasks of one block have in common."""

    tasks: Tasks
    loop: asyncio.AbstractEventLoop
    max_concurrency: int


class StepTask:
    """One call. `start` and `close` are for the scheduler's thread, and the rest for the loop's."""

    def __init__(self, step: Step, call: Callable[[], Any], iterators: list[Any]) -> None:
        self._tasks, self._loop, self._step = step.tasks, step.loop, step
        self._call: Callable[[], Any] | None = call
        self.iterators = iterators
        self._task: asyncio.Task[None] | None = None
        self._request: asyncio.Future[None] | None = None
        self.has_begun = self.is_closed = False
        #: When it last took a place for a new item.
        self.began_ns = 0
        #: When it last took a place.
        self.placed_ns = 0
        #: The async generator that it runs, whose frames its own do not lead to.
        self._generator: Any = None

    def start(
        self,
        activation: Activation,
        block: int,
        item: int,
        on_result: Callable[["StepTask", list[Any], BaseException | None, int], None],
    ) -> None:
        """Ask for its next result. `on_result` comes on the scheduler's thread, with a list that
        has the result, or else an error, and with how many ns it took."""
        self.activation, self.item, self._on_result = activation, item, on_result
        self.block, self.began_ns = block, 0
        if self.has_begun:
            assert self._request is not None
            self._loop.call_soon_threadsafe(_wake, self._request)
        else:
            self.has_begun = True
            self._tasks.live.add(self)
            self._loop.call_soon_threadsafe(self._begin)

    def close(self, then: Callable[[], None]) -> None:
        """`then` comes on the scheduler's thread, once the task has ended."""
        self.is_closed = True
        self._loop.call_soon_threadsafe(self._cancel, then)

    def stack(self) -> str | None:
        return stacks.of_async_step(self._loop, self._task, self._generator)

    def _begin(self) -> None:
        for iterator in self.iterators:
            iterator.task = weakref.ref(self)
        self._places = _places.setdefault(self._loop, asyncio.Semaphore(self._step.max_concurrency))
        self._task = self._loop.create_task(self._run())
        self._task.add_done_callback(self._end)

    def _cancel(self, then: Callable[[], None]) -> None:
        if self._task is None:
            self._call = None
            self._tasks.post(then)
        else:
            self._task.cancel()
            self._task.add_done_callback(lambda _: self._tasks.post(then))

    def _end(self, _: object) -> None:
        self._call = self._task = self._generator = None
        self.leave_place()
        self._tasks.live.discard(self)

    async def _run(self) -> None:
        try:
            await self._work()
        except BaseException as error:  # SystemExit would otherwise stop the actor's loop
            if not (self.is_closed and isinstance(error, asyncio.CancelledError)):
                self._give([], error)

    async def _work(self) -> None:
        await self.take_place()
        result = self._take_call()()
        self._give([await result if inspect.iscoroutine(result) else result])

    def _take_call(self) -> Callable[[], Any]:
        call, self._call = self._call, None
        if call is None or self.is_closed:
            raise asyncio.CancelledError
        return call

    def _give(self, held: list[Any], error: BaseException | None = None) -> None:
        """The result is in a list, which its taker empties."""
        self.leave_place()
        self._request = self._loop.create_future()
        took_ns = time.monotonic_ns() - self.began_ns if self.began_ns else 0
        self._tasks.post(partial(self._on_result, self, held, error, took_ns))

    async def _next_request(self) -> None:
        assert self._request is not None
        await self._request

    async def take_place(self) -> None:
        tasks = self._tasks
        while self in tasks.live and self not in tasks.running:
            await self._places.acquire()
            if self in tasks.running or self not in tasks.live:  # a subtask of the step was quicker
                return self._places.release()
            self.placed_ns = time.monotonic_ns()
            tasks.running.add(self)  # before looking, or a pause could miss it
            if tasks.is_held(self.activation):
                self.leave_place()
                await tasks.wait_for_release(self.activation)
        self.began_ns = self.began_ns or self.placed_ns

    def leave_place(self) -> None:
        if self in self._tasks.running:
            self._tasks.running.discard(self)
            busy, took_ns = self._tasks.busy_ns, time.monotonic_ns() - self.placed_ns
            busy[self.block] = busy.get(self.block, 0) + took_ns
            self._places.release()
