"""Waiting for many executions at once, at a cost that follows what has changed."""

import asyncio
from collections.abc import Iterable
from typing import Any

from .....channels._native._core import Activation, Condition, Mailbox, Notifier, wait
from .....channels.arguments import Deadline
from .....channels.transport.shm.async_wait import wait_async
from .execution import Execution


class Watch(Condition):
    """Ready when one of its conditions, each about one execution, may have been met."""

    def __init__(self, _: Mailbox) -> None:
        self._watched: dict[Any, tuple[Activation, Any]] = {}
        self._changed: list[Any] = []
        self._met: list[Any] = []

    def add(self, token: object, activation: Activation, condition: Any) -> None:
        self._watched[token] = activation, condition
        self._look_at(token)

    def discard(self, token: object) -> None:
        if (entry := self._watched.pop(token, None)) is not None:
            entry[0].unwatch(token)

    def _look_at(self, token: object) -> None:
        if (entry := self._watched.get(token)) is None:
            return
        entry[0].watch(token, self._changed)  # first, or a change could fall in between
        if entry[1].is_met() or self.mailbox.is_closed:
            self.discard(token)
            self._met.append(token)

    def is_met(self) -> bool:
        changed = self._changed
        while changed:
            batch = changed[:]
            del changed[: len(batch)]
            for token in batch:
                self._look_at(token)
        return bool(self._met)

    def take(self) -> list[Any]:
        """The tokens whose conditions have been met since the last call."""
        if self.mailbox.is_closed:
            self._changed.extend(self._watched)
        self.is_met()
        met, self._met = self._met, []
        return met

    def close(self) -> None:
        for token in list(self._watched):
            self.discard(token)


class ExecutionWatch(Condition):
    """For `wait` and `as_completed`. Other threads may watch the same executions."""

    def __init__(self, mailbox: Mailbox, executions: Iterable[Execution]) -> None:
        self._watch = watch = Watch(mailbox)
        self.is_met, self.close = watch.is_met, watch.close
        # Ctrl-C can leave a token with its activation, so a token must not keep the execution.
        self._executions = {object(): execution for execution in executions}
        mailbox.exchange()
        for token, execution in self._executions.items():
            watch.add(token, execution.activation, execution)

    def take(self) -> list[Execution]:
        wait((self,), 0)
        return list(map(self._executions.pop, self._watch.take()))


class _LoopWaiters:
    """The tasks of one event loop. While there are several, one more waits on their behalf."""

    def __init__(self, mailbox: Mailbox, notifier: Notifier) -> None:
        self._watch, self._notifier = Watch(mailbox), notifier
        self.count = 0
        self._task: asyncio.Task[None] | None = None

    async def sleep(self, activation: Activation, condition: Any, timeout: float | None) -> None:
        if self.count == 1 and self._task is None:
            return await wait_async((condition,), (self._notifier,), timeout)
        loop = asyncio.get_running_loop()
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._serve())
        woken = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, _wake, woken)
        try:
            self._watch.add(woken, activation, condition)
            self._wake_those_met()
            await woken
        finally:
            self._watch.discard(woken)
            if timer is not None:
                timer.cancel()

    def _wake_those_met(self) -> None:
        for woken in self._watch.take():
            _wake(woken)

    async def _serve(self) -> None:
        try:
            while not self._watch.mailbox.is_closed:
                await wait_async((self._watch,), (self._notifier,), None)
                self._wake_those_met()
        finally:  # if someone has cancelled every task, the first to wait again starts another
            for woken in list(self._watch._watched):
                _wake(woken)

    def close(self) -> None:
        if self._task is not None and not self._task.get_loop().is_closed():
            self._task.cancel()


def _wake(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)


class AsyncWaits:
    def __init__(self, mailbox: Mailbox, notifier: Notifier) -> None:
        self._mailbox, self._notifier = mailbox, notifier
        self._by_loop: dict[asyncio.AbstractEventLoop, _LoopWaiters] = {}

    async def until(self, activation: Activation, condition: Any, timeout: float | None) -> bool:
        """Returns False at the time-out. Cancelling it uses nothing up."""
        loop, deadline = asyncio.get_running_loop(), Deadline(timeout)
        if (waiters := self._by_loop.get(loop)) is None:
            waiters = self._by_loop[loop] = _LoopWaiters(self._mailbox, self._notifier)
        waiters.count += 1
        try:
            while True:
                await waiters.sleep(activation, condition, deadline.left())
                if condition.is_met() or wait((condition,), 0) is not None:
                    return True
                if deadline.passed:
                    return False
        finally:
            waiters.count -= 1
            if not waiters.count:
                del self._by_loop[loop]
                waiters.close()
