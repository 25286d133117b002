"""Waiting for many executions at once, at a cost that follows what has changed."""

import asyncio
import weakref
from collections.abc import Iterable
from contextvars import Context
from functools import partial
from typing import Any

from .....channels._native._core import (
    Activation,
    Condition,
    Mailbox,
    Notifier,
    RingClosed,
    arm,
    lends_actor,
    linger,
    wait,
)
from .....channels.interrupts import is_interrupt
from .....channels.transport.shm.async_wait import LENDING_SECONDS, LINGER_SECONDS, LoopReader
from .execution import Execution


class Watch(Condition):
    """Ready when one of its conditions, each about one execution, may have been met."""

    def __init__(self, _: Mailbox) -> None:
        #: A token stays here until it is discarded.
        self.watched: dict[Any, tuple[Activation, Any]] = {}
        self._changed: list[Any] = []
        self._met: dict[Any, None] = {}

    def add(self, token: object, activation: Activation, condition: Any) -> None:
        self.watched[token] = activation, condition
        activation.watch(token, self._changed)  # first, or a change could fall in between
        if condition.is_met():
            activation.unwatch(token)
            self._met[token] = None

    def discard(self, token: object) -> None:
        if (entry := self.watched.pop(token, None)) is not None:
            entry[0].unwatch(token)

    def look_again(self) -> None:
        """After an interrupt, which may have lost some changes."""
        self._changed.extend(self.watched)

    def is_met(self) -> bool:
        changed, watched = self._changed, self.watched
        while changed:
            batch = changed[:]
            del changed[: len(batch)]
            for token in batch:
                if (entry := watched.get(token)) is None:
                    continue
                if entry[1].is_met():
                    self._met[token] = None
                else:  # the change has ended the activation's watch
                    self.add(token, *entry)
        return bool(self._met)

    def take(self) -> list[Any]:
        """The tokens whose conditions have been met since the last call. Closing meets all."""
        self.is_met()
        met, self._met = self._met, {}
        return list(self.watched if self.mailbox.is_closed else met)

    def close(self) -> None:
        for token in list(self.watched):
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
        tokens = self._watch.take()
        for token in tokens:
            self._watch.discard(token)
        return list(map(self._executions.pop, tokens))


class _LoopWaiters:
    """The tasks of one event loop. One callback looks for them all, once in each turn of the loop
    for as long as results keep coming, and otherwise when the notifier is signalled.

    Only those tasks and the loop hold it. A task's future gets whether its condition was met."""

    def __init__(self, loop: asyncio.AbstractEventLoop, mailbox: Mailbox, notifier: Notifier):
        self._loop, self._notifier, self._watch = loop, notifier, Watch(mailbox)
        self._context = Context()  # so that it keeps nothing of the task that came first
        self._is_look_due = False
        self._reader: LoopReader | None = None
        self._lending: asyncio.TimerHandle | None = None

    def add(self, woken: "asyncio.Future[bool]", activation: Activation, condition: Any) -> None:
        self._watch.add(woken, activation, condition)
        if not self._is_look_due:
            self._look_soon()

    def discard(self, woken: "asyncio.Future[bool]") -> None:
        self._watch.discard(woken)
        if not (self._watch.watched or self._is_look_due):
            self._stop_listening()

    def _look_soon(self) -> None:
        self._loop.call_soon(self._on_turn, context=self._context)
        self._is_look_due = True

    def _on_turn(self) -> None:
        self._is_look_due = False
        self._look(LINGER_SECONDS)

    def _on_signal(self) -> None:
        if not self._is_look_due:
            self._look(0)

    def _look(self, seconds: float) -> None:
        watch = self._watch
        try:
            if not watch.watched:
                self._stop_listening()
            elif linger((watch,), seconds) or not self._listen():
                for woken in watch.take():
                    if not woken.done():
                        woken.set_result(True)
                self._look_soon()  # after those tasks, which may well submit and wait again
        except BaseException as error:
            if isinstance(error, Exception) and not is_interrupt(error):
                self._fail(error)
            else:  # the loop may be run again
                watch.look_again()
                self._look_soon()
                raise

    def _fail(self, error: Exception) -> None:
        for woken in list(self._watch.watched):
            if not woken.done():
                woken.set_exception(error)

    def _listen(self) -> bool:
        """Returns False if there is no need, as a condition has been met."""
        if self._reader is None:
            try:
                self._reader = LoopReader(self._loop, self._notifier, self._on_signal)
            except RingClosed:
                return False
        if lends_actor():
            wait((self._watch,), 0)
            if self._lending is not None:
                self._lending.cancel()
            self._lending = self._loop.call_later(LENDING_SECONDS, self._on_signal)
        return not arm((self._watch,))

    def _stop_listening(self) -> None:
        if self._reader is not None:
            self._reader.close()
        if self._lending is not None:
            self._lending.cancel()
        self._reader = self._lending = None


def _time_out(woken: "asyncio.Future[bool]") -> None:
    if not woken.done():
        woken.set_result(False)


class AsyncWaits:
    def __init__(self, mailbox: Mailbox, notifier: Notifier) -> None:
        self._mailbox, self._notifier = mailbox, notifier
        #: By the id of their loop.
        self._by_loop: dict[int, weakref.ref[_LoopWaiters]] = {}

    async def until(self, activation: Activation, condition: Any, timeout: float | None) -> bool:
        """Returns False at the time-out. Other tasks always get to run, and cancelling it uses
        nothing up."""
        loop = asyncio.get_running_loop()
        known = self._by_loop.get(id(loop))
        if known is None or (waiters := known()) is None:
            waiters = _LoopWaiters(loop, self._mailbox, self._notifier)
            self._by_loop[id(loop)] = weakref.ref(waiters, partial(self._by_loop.pop, id(loop)))
        woken = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, _time_out, woken)
        try:
            waiters.add(woken, activation, condition)
            return await woken or wait((condition,), 0) is not None
        finally:
            waiters.discard(woken)
            if timer is not None:
                timer.cancel()
