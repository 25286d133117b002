"""Tells an exception that interrupted some code from one that the code itself raised."""

import inspect
from itertools import pairwise
from traceback import walk_tb
from types import FrameType


def is_interrupt(error: BaseException) -> bool:
    """Whether it is Ctrl-C or came from a signal handler, such as one that calls `sys.exit()`.

    Such an exception must reach the caller as it is, and says nothing about the work at hand.
    """
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return isinstance(error, KeyboardInterrupt) or any(map(_is_handler, frames[1:], frames))


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """Python passes a handler the signal's number and the frame that it interrupts."""
    names, varargs, _, values = inspect.getargvalues(frame)
    rest = values.get(varargs or "")
    arguments = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
    return any(type(one) is int and other is caller for one, other in pairwise(arguments))
