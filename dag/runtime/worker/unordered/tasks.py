"""The steps of an async actor. The scheduler's thread starts each as a task, goes on with other
work, and resumes the step's block when the task gives its result."""

import asyncio
import inspect
import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .....channels._native._core import Activation, Mailbox, Notifier
from .. import stacks
from .loop_meter import LoopMeter, Metered
from .places import Places

#: An actor's steps share them, whichever graphs they are in.
_places: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Places] = weakref.WeakKeyDictionary()

_logger = logging.getLogger("tensorwire")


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
        self.meters: dict[asyncio.AbstractEventLoop, LoopMeter] = {}
        #: Those that the scheduler's thread has yet to report.
        self.errors: dict[StepTask, BaseException] = {}
        self._on_release: list[Callable[[], None]] = []

    def post(self, event: Callable[[], None]) -> None:
        """To the scheduler's thread."""
        if not self.mailbox.is_closed:
            self.mailbox.events.append(event)
            self._notifier.interrupt()

    def log_errors(self) -> None:
        """Once the graph has stopped, when the driver can no longer be told."""
        for task in tuple(self.errors):
            if (error := self.errors.pop(task, None)) is not None:
                _logger.error("A step raised this as its compiled graph stopped.", exc_info=error)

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

    def __post_init__(self) -> None:
        if self.loop not in self.tasks.meters:
            self.tasks.meters[self.loop] = LoopMeter(self.loop, self.max_concurrency)


class StepTask:
    """One call. `start` and `close` are for the scheduler's thread, and the rest for the loop's."""

    #: Whether a pause keeps it from taking a place.
    may_be_held = True
    #: A batch has one of its own. Any other task has its execution's.
    priority: int | None = None

    def __init__(self, step: Step, call: Callable[[], Any], iterators: list[Any]) -> None:
        self._tasks, self._loop, self._step = step.tasks, step.loop, step
        self._call: Callable[[], Any] | None = call
        self.iterators = iterators
        self._meter = step.tasks.meters[step.loop]
        self._task: asyncio.Task[None] | None = None
        self._request: asyncio.Future[None] | None = None
        self.has_begun = self.is_closed = self._is_cancelled = False
        #: Whether a result has been asked for, and not yet given.
        self._is_asked = True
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
        self._meter.ask()
        if self.has_begun:
            self._loop.call_soon_threadsafe(self._ask)
        else:
            self.has_begun = True
            self._tasks.live.add(self)
            self._loop.call_soon_threadsafe(self._begin)

    def close(self, then: Callable[[], None]) -> None:
        """`then` comes on the scheduler's thread, once the task has ended."""
        self.is_closed = True
        self._loop.call_soon_threadsafe(self._close, then)

    def stack(self) -> str | None:
        return stacks.of_async_step(self._loop, self._task, self._generator)

    def _begin(self) -> None:
        self._meter.end_wait()
        for iterator in self.iterators:
            iterator.task = weakref.ref(self)
        if self._loop not in _places:
            _places[self._loop] = Places(self._step.max_concurrency)
        self._places = _places[self._loop]
        self._task = self._loop.create_task(Metered(self._run(), self._meter, self.block))
        self._task.add_done_callback(self._end)

    def _ask(self) -> None:
        self._meter.end_wait()
        self._is_asked = True
        if self._request is not None:
            _wake(self._request)

    def cancel(self) -> None:
        """Only the first call counts, so that the step's clean-up may await."""
        if self._task is not None and not self._is_cancelled:
            self._is_cancelled = True
            self._task.cancel()

    def _close(self, then: Callable[[], None]) -> None:
        if self._task is None:
            self._call = None
            self._tasks.post(then)
        else:
            self.cancel()
            self._task.add_done_callback(lambda _: self._tasks.post(then))

    def _end(self, _: object) -> None:
        self._call = self._task = self._generator = None
        self._is_asked = False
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
        self._is_asked = False
        is_own = not any(iterator.failure for iterator in self.iterators)
        if error is not None and is_own and not isinstance(error, asyncio.CancelledError):
            self._tasks.errors[self] = error
            if self._tasks.mailbox.is_closed:
                self._tasks.log_errors()
        took_ns = time.monotonic_ns() - self.began_ns if self.began_ns else 0
        self._tasks.post(partial(self._on_result, self, held, error, took_ns))

    async def _next_request(self) -> None:
        if not self._is_asked:
            self._request = self._loop.create_future()
            await self._request

    async def take_place(self) -> None:
        """The step's own tasks call it too, when they have waited for an item."""
        tasks = self._tasks
        while self._is_asked and self not in tasks.running:
            own = self.priority
            await self._meter.acquire(
                self._places, self.activation.priority if own is None else own
            )
            if self in tasks.running or not self._is_asked:  # another of them was quicker
                return self._places.release()
            self.placed_ns = time.monotonic_ns()
            tasks.running.add(self)  # before looking, or a pause could miss it
            if self.may_be_held and tasks.is_held(self.activation):
                self.leave_place()
                await tasks.wait_for_release(self.activation)
        self.began_ns = self.began_ns or self.placed_ns

    def leave_place(self) -> None:
        if self in self._tasks.running:
            self._tasks.running.discard(self)
            busy, took_ns = self._tasks.busy_ns, time.monotonic_ns() - self.placed_ns
            busy[self.block] = busy.get(self.block, 0) + took_ns
            self._places.release()
