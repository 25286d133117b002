"""Lets the threads of an async actor's ordered graphs wait for each other."""

import os
import threading
from collections.abc import Callable

_changed = threading.Condition()


def wait_until(is_my_turn: Callable[[], bool]) -> None:
    with _changed:
        _changed.wait_for(is_my_turn)


def announce() -> None:
    """After anything that may have given another graph its turn."""
    with _changed:
        _changed.notify_all()


def _forget_parent() -> None:
    global _changed
    _changed = threading.Condition()


os.register_at_fork(after_in_child=_forget_parent)
