"""Where in its code a step is, for another thread to report."""

import asyncio
import os
import sys
import traceback
from collections.abc import Iterator
from itertools import dropwhile
from types import FrameType
from typing import Any

_INNERMOST_FRAMES = 30
_RUNTIME = os.path.dirname(__file__)


def of_thread(ident: int | None) -> str | None:
    frame = sys._current_frames().get(ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(frame)][::-1] if frame else []
    begins = next((n for n, one in enumerate(frames) if _is_ours(one)), 0)
    return _format(list(dropwhile(_is_ours, frames[begins:])) or frames[-1:])


def of_async_step(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any] | None") -> str | None:
    """What it awaits; or what its loop runs, if that is the step or keeps it from starting."""
    coroutine = None if task is None else task.get_coro()
    if coroutine is None or getattr(coroutine, "cr_running", False):
        return of_thread(getattr(loop, "_thread_id", None))
    return _format(list(dropwhile(_is_ours, _awaiting(coroutine))))


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def _is_ours(frame: FrameType) -> bool:
    """Ray wraps each method of an actor, for its own tracing."""
    path = frame.f_code.co_filename
    return path.startswith(_RUNTIME) or path.endswith("tracing_helper.py")


def _format(frames: list[FrameType]) -> str | None:
    places = ((frame, frame.f_lineno or 0) for frame in frames[-_INNERMOST_FRAMES:])
    lines = "".join(traceback.StackSummary.extract(places).format()).splitlines()
    return "\n".join(line.removeprefix("  ") for line in lines) or None
