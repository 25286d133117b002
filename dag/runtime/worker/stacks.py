"""Where in its code a step is, for another thread to report."""

import asyncio
import os
import sys
import traceback
import weakref
from collections.abc import Iterator
from itertools import dropwhile
from types import FrameType
from typing import Any

from ...text import printable

_INNERMOST_FRAMES = 30
_RUNTIME = os.path.dirname(__file__) + os.sep

#: The thread of each event loop that runs steps. uvloop's do not tell.
loop_threads: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, int] = (
    weakref.WeakKeyDictionary()
)


def of_thread(ident: int | None) -> str | None:
    frame = sys._current_frames().get(ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(frame)][::-1] if frame else []
    begins = next((n for n, one in enumerate(frames) if _is_ours(one)), 0)
    return _format(list(dropwhile(_is_ours, frames[begins:])) or frames[-1:])


def of_async_step(
    loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any] | None", generator: Any = None
) -> str | None:
    """Where it runs or what it awaits, and any other call that has its loop meanwhile."""
    running, thread = asyncio.current_task(loop), loop_threads.get(loop)
    if task is not None and running is task:
        return of_thread(thread)
    frames = _awaiting(task and task.get_coro() if generator is None else generator)
    own = _format(list(dropwhile(_is_ours, frames)))
    if task is not None and running is None:
        return own
    other = of_thread(thread)
    return "\n".join(filter(None, [own, other and "Its event loop is busy in:", other])) or None


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := _first_of(coroutine, "cr_frame", "gi_frame", "ag_frame"):
        yield frame
        coroutine = _first_of(coroutine, "cr_await", "gi_yieldfrom", "ag_await")


def _first_of(owner: Any, *names: str) -> Any:
    return next(filter(None, (getattr(owner, name, None) for name in names)), None)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_RUNTIME) or _is_wrapper(frame)


def _is_wrapper(frame: FrameType) -> bool:
    """Ray wraps each method of an actor, for its own tracing."""
    return frame.f_code.co_filename.endswith("tracing_helper.py")


def _format(frames: list[FrameType]) -> str | None:
    frames = [frame for frame in frames if not _is_wrapper(frame)]
    places = ((frame, frame.f_lineno or 0) for frame in frames[-_INNERMOST_FRAMES:])
    lines = "".join(traceback.StackSummary.extract(places).format()).splitlines()
    return "\n".join(printable(line.removeprefix("  ")) for line in lines) or None
