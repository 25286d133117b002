"""Closes generators and frees the user's objects, where the actor's steps run."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from .....channels._native._core import CallQueue, Executor, RingClosed
from ..serial_actor import SerialActor
from .generators import SyncGenerator
from .joints import Vote
from .tasks import StepTask, Tasks

_logger = logging.getLogger("tensorwire")


class Cleanup:
    """For the scheduler's thread. A finalizer may touch the actor's state, as a step does."""

    def __init__(
        self,
        tasks: Tasks,
        executor: Executor,
        actor: SerialActor | None,
        is_own_graph: bool,
        loop: asyncio.AbstractEventLoop | None,
        as_step: Callable[[Callable[[], None]], Callable[[], None]],
    ) -> None:
        """`as_step` moves a call to the main thread, if the steps run there."""
        self._tasks, self._executor, self._actor = tasks, executor, actor
        self._is_own_graph, self._loop, self._as_step = is_own_graph, loop, as_step
        self._garbage = tasks.mailbox.garbage

    def close(
        self,
        memo: list[Any],
        place: tuple[int, int, int],
        on_error: Callable[[BaseException], None],
        then: Callable[[], None],
    ) -> None:
        """Take what a block that has ended held, from a list of one. `place` has the position of
        its step, and its execution and item."""
        held = memo[0]
        if isinstance(held, (StepTask, Vote, CallQueue)):
            held.close(partial(self._free_memo, memo, then))
            return
        if isinstance(held, SyncGenerator):
            try:
                self._executor.run_aside(place[0], self._as_step(held.close), *place[1:])
            except RingClosed:
                self._garbage.append(held)  # for `close_all`
                raise
            except BaseException as error:
                on_error(error)
        del held
        self._free_memo(memo, then)

    def _free_memo(self, memo: list[Any], then: Callable[[], None]) -> None:
        if isinstance(memo[0], Vote):
            self._garbage += memo[0].slots
            memo[0].slots.clear()
        elif memo[0] is not None:
            self._garbage.append(memo[0])
        memo.clear()
        self.free(then)

    def free(self, then: Callable[[], None] | None = None) -> None:
        """Free the mailbox's garbage. `then` also comes after all that was to be freed before."""
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._free_on_loop, self._take_garbage(), then)
            return
        if self._garbage:
            self._executor.run_aside(0, self._as_step(self._garbage.clear))
        if then is not None:
            then()

    def _take_garbage(self) -> list[Any]:
        taken = self._garbage[:]
        del self._garbage[: len(taken)]
        return taken

    def _free_on_loop(self, garbage: list[Any], then: Callable[[], None] | None) -> None:
        garbage.clear()
        if then is not None:
            self._tasks.post(then)

    def close_all(self) -> None:
        """Once the graph has stopped, when all that its blocks held is among the garbage."""
        for task in tuple(self._tasks.live):
            if not task.is_closed:
                task.close(lambda: None)
        self._tasks.log_errors()
        generators = [one for one in self._garbage if isinstance(one, SyncGenerator)]
        if not self._garbage:
            return
        if self._actor is not None:
            self._actor.lock.acquire(self._is_own_graph)
        try:
            while generators:
                _close_quietly(generators.pop())
            if self._loop is None:
                self._garbage.clear()
            else:
                self.free()
        finally:
            if self._actor is not None:
                self._actor.lock.release()


def _close_quietly(generator: SyncGenerator) -> None:
    try:
        generator.close()
    except BaseException:
        _logger.exception("A generator raised an error as its compiled graph stopped.")
