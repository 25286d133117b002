"""Runs blocking work for a task, without blocking its event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def start(name: str, call: Callable[[], _T]) -> "Future[_T]":
    """On a new thread, as the loop's executor may be full of slower work. The call runs to its end
    even if nobody waits for it any more."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    # Not in its closure, which a notebook's last traceback would keep, with the graph's actors.
    def run(call: Callable[[], _T]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(
        target=context.run, args=(run, call), name=f"tensorwire-{name}", daemon=True
    ).start()
    return future


async def run(name: str, call: Callable[[], _T]) -> _T:
    return await asyncio.wrap_future(start(name, call))
