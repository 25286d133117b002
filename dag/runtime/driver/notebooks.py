"""What a notebook, or another interactive session, knows and keeps of its user's code."""

import gc
import inspect
import sys
import traceback
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import NamedTuple

from ....channels.imported import imported


class Cell(NamedTuple):
    #: Such as "Cell In[3], line 5", as in IPython's tracebacks.
    line: str
    #: False in a thread or a task, which only runs a function that the cell has defined.
    is_waiting: bool


def running_cell() -> Cell | None:
    """None if the caller is in none."""
    shell = ipython.get_ipython() if (ipython := imported("IPython")) else None
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)
    # Not its own frame, which would then hold itself and so the actors of its callers.
    for frame, line in reversed(list(traceback.walk_stack(sys._getframe(1)))):
        if name := name_of(frame.f_code.co_filename):
            is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            return Cell(f"{' '.join(name)}, line {line}", is_waiting=not is_function)
    return None


def variable_of(value: object) -> str | None:
    """A global of the user's that has this value. IPython's own, such as `_3`, come last."""
    variables = getattr(sys.modules.get("__main__"), "__dict__", {}).copy()
    names = [name for name, held in variables.items() if held is value and name.strip("_")]
    return min(names, key=lambda name: name.startswith("_"), default=None)


def clear_last_traceback(through_module: str) -> None:
    """A session keeps its last traceback, with every local variable of its functions. This drops
    those variables, if the exception came through that module."""
    last = getattr(sys, "last_traceback", None)
    frames = [frame for frame, _ in traceback.walk_tb(last)]
    if any(frame.f_globals.get("__name__") == through_module for frame in frames):
        # Before Python 3.13, clearing the frame of a suspended generator or task would close it.
        for frame in set(frames) - _frames_of_generators():
            with suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018 (before Python 3.13, this refreshes a copy of them)


def _frames_of_generators() -> set[FrameType | None]:
    """And of coroutines. One that has ended has None."""
    frames: set[FrameType | None] = set()
    for one in gc.get_objects():
        if type(one) is GeneratorType:
            frames.add(one.gi_frame)
        elif type(one) is CoroutineType:
            frames.add(one.cr_frame)
        elif type(one) is AsyncGeneratorType:
            frames.add(one.ag_frame)
    return frames
