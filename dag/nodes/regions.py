"""Where a node was bound: in which loop or branch, and at which line of the user's code."""

import sys
from contextvars import ContextVar
from types import FrameType
from typing import Any

_innermost: ContextVar["Region | None"] = ContextVar("region", default=None)


class Region:
    """The block of a loop, or one branch of a cond. Nodes that are bound inside `with` are in it.

    `entry` is the loop's node, or the node of the cond's test. `wanted` is None for a loop, and
    else the test's value for which the branch runs.
    """

    def __init__(self, entry: Any, wanted: bool | None = None) -> None:
        self.entry = entry
        self.wanted = wanted
        self.parent: Region | None = entry._region
        self.is_open = False

    def __enter__(self) -> None:
        self.is_open = True
        _innermost.set(self)

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        _innermost.set(self.parent)


def current_region() -> Region | None:
    region = _innermost.get()
    # A task or thread that was started inside a block inherits it, and may outlive it.
    while region is not None and not region.is_open:
        region = region.parent
    return region


def users_line() -> str:
    """The file and line of the innermost call that is neither ours nor Ray's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("tensorwire", "ray"):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
