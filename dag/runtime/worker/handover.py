"""Runs a step on another thread than the scheduler's, which waits for it."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any

from ....channels._native._core import RingClosed
from ....channels.interrupts import is_interrupt
from . import stacks
from .serial_actor import SerialActor

#: The async steps that are running. An event loop holds its tasks only weakly.
_tasks: set[object] = set()


class Handover:
    def __init__(self, new_context: Callable[[], AbstractContextManager[None]]) -> None:
        """`new_context` is called on the scheduler's thread, and entered around the step."""
        self._new_context = new_context
        self._is_stopped = False
        self._outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        #: Gives the stack of the step that has been handed over.
        self.stack: Callable[[], str | None] | None = None

    def stop(self) -> None:
        """For any thread. A step that has begun goes on, as any call on its actor would, but the
        scheduler no longer waits for it."""
        self._is_stopped = True
        self._outcomes.put((None, RingClosed()))

    def close(self) -> None:
        self._outcomes = SimpleQueue()  # drops a late result

    def to_loop(
        self,
        loop: asyncio.AbstractEventLoop,
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        outcomes, context = self._outcomes, self._new_context()
        task: asyncio.Task[Any] | None = None

        async def run() -> None:
            nonlocal task
            if self._is_stopped:  # while the loop was busy
                return
            _tasks.add(task := asyncio.current_task())
            try:
                with context:
                    result = method(*args, **kwargs)
                    result = await result if inspect.iscoroutine(result) else result
                outcomes.put((result, None))
            except BaseException as error:  # SystemExit would otherwise stop the actor's loop
                outcomes.put((None, error))
            finally:
                _tasks.discard(task)
                task = None

        self.stack = lambda: stacks.of_async_step(loop, task)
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
        self.stack = None
        if error is not None:
            try:
                raise error
            finally:
                del error  # or the traceback's cycle would hold the arguments
        return result
