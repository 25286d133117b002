"""Runs a step on another thread than the scheduler's, which waits for it."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any

from ....channels._native._core import RingClosed
from ....channels.interrupts import is_interrupt
from . import stacks, turns
from .serial_actor import SerialActor

#: The async steps that are running. An event loop holds its tasks only weakly.
_tasks: set[object] = set()
#: After this long in a step that awaits, its graph's queued executions may be overtaken.
OVERTAKE_SECONDS = 1.0


class Awaiting(Enum):
    """How far an async step has got."""

    NO = auto()
    BRIEFLY = auto()
    LONG = auto()


class Handover:
    def __init__(self, new_context: Callable[[], AbstractContextManager[None]]) -> None:
        """`new_context` is called on the scheduler's thread, and entered around the step."""
        self._new_context = new_context
        self._is_stopped = False
        self._outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        #: Gives the stack of the step that has been handed over.
        self.stack: Callable[[], str | None] | None = None
        self.awaiting = Awaiting.NO
        #: Whether the execution of the async step has been cancelled. It is asked on the loop.
        self.is_cancelled: Callable[[], bool] = bool
        self._running: _AsyncStep | None = None

    def check_cancelled(self) -> None:
        """For any thread, when the answer of `is_cancelled` may have changed."""
        if (step := self._running) is not None:
            with suppress(RuntimeError):  # the loop is closed
                step.loop.call_soon_threadsafe(step.check_cancelled)

    def stop(self) -> None:
        """For any thread. A step that has begun goes on, as any call on its actor would, but the
        scheduler no longer waits for it."""
        self._is_stopped = True
        self._outcomes.put((None, RingClosed()))

    def close(self) -> None:
        self._outcomes = SimpleQueue()  # drops a late result
        self.is_cancelled = bool

    def to_loop(
        self,
        loop: asyncio.AbstractEventLoop,
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        outcomes, context = self._outcomes, self._new_context()
        step = self._running = _AsyncStep(self, loop)

        async def run() -> None:
            if self._is_stopped:  # while the loop was busy
                return
            try:
                with step, context:
                    if self.is_cancelled():
                        raise asyncio.CancelledError
                    result = method(*args, **kwargs)
                    result = await result if inspect.iscoroutine(result) else result
                outcomes.put((result, None))
            except BaseException as error:  # SystemExit would otherwise stop the actor's loop
                outcomes.put((None, error))

        self.stack = lambda: stacks.of_async_step(loop, step.task)
        asyncio.run_coroutine_threadsafe(run(), loop)
        return self._outcome()

    def to_actors_thread(
        self,
        actor: SerialActor,
        wake: Callable[[], None],
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def run() -> None:
            if self._is_stopped:
                return
            try:
                with context:
                    result = method(*args, **kwargs)
                outcomes.put((result, None))
            except BaseException as error:
                if isinstance(error, SystemExit) and is_interrupt(error):
                    raise  # the process has been told to end
                outcomes.put((None, error))

        outcomes, context = self._outcomes, self._new_context()
        self.stack = lambda: stacks.of_thread(actor.thread)
        actor.hand_over(run)
        wake()
        return self._outcome()

    def _outcome(self) -> Any:
        result, error = self._outcomes.get()
        self.stack = self._running = None
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the traceback's cycle would hold the arguments
        return result


class _AsyncStep:
    """Its task enters it around the step. Every method runs on the loop."""

    def __init__(self, handover: Handover, loop: asyncio.AbstractEventLoop) -> None:
        self._handover, self.loop = handover, loop
        self.task: asyncio.Task[Any] | None = None
        self._was_cancelled = False

    def __enter__(self) -> None:
        self.task = asyncio.current_task()
        _tasks.add(self.task)
        self._next: asyncio.Handle = self.loop.call_soon(self._on_first_await)

    def __exit__(self, *_: object) -> None:
        self._next.cancel()
        self._handover.awaiting = Awaiting.NO
        _tasks.discard(self.task)
        self.task = None

    def _on_first_await(self) -> None:
        self._next = self.loop.call_later(OVERTAKE_SECONDS, self._announce, Awaiting.LONG)
        self._announce(Awaiting.BRIEFLY)

    def _announce(self, awaiting: Awaiting) -> None:
        self._handover.awaiting = awaiting
        turns.announce()

    def check_cancelled(self) -> None:
        """It cancels the task only once, so that the step's clean-up may await."""
        if self.task is not None and not self._was_cancelled and self._handover.is_cancelled():
            self._was_cancelled = True
            self.task.cancel()
