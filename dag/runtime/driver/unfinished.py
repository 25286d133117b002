"""Logs the executions that a graph's end has cut short."""

import logging
from collections.abc import Sequence
from typing import Any

from ....channels.closing import CloseReason
from .unordered.table import ExecutionTable

_logger = logging.getLogger("tensorwire")


def log_unfinished(name: str, table: Any, reason: CloseReason, culprits: str) -> None:
    is_unordered = isinstance(table, ExecutionTable)
    unfinished = table.cut_short if is_unordered else range(table.completed, table.submitted)
    if unfinished:
        why, _, traceback = reason.message.rstrip().partition(":\n")
        why = why.removeprefix(f"The compiled graph {name!r} has stopped: ")
        words = "The compiled graph %r stopped with %s unfinished, because %s.%s%s"
        traceback = traceback and f"\n{traceback}"
        _logger.warning(words, name, _name(unfinished), why, traceback, culprits)


def _name(numbers: Sequence[int]) -> str:
    first, last, count = numbers[0], numbers[-1], len(numbers)
    if count == 1:
        return f"execution {first}"
    return f"{f'{count} of ' * (count <= last - first)}executions {first} to {last}"
