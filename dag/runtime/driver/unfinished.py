"""Logs the executions that a graph's end has cut short."""

import logging
from collections.abc import Sequence
from typing import Any

from ....channels.closing import CloseReason
from .unordered.table import ExecutionTable

_logger = logging.getLogger("tensorwire")


def log_unfinished(table: Any, reason: CloseReason, culprits: str) -> None:
    is_unordered = isinstance(table, ExecutionTable)
    unfinished = table.cut_short if is_unordered else range(table.completed, table.submitted)
    if unfinished:
        why, _, traceback = reason.message.rstrip().partition(":\n")
        why = why.removeprefix("The compiled graph has stopped: ")
        words = "A compiled graph stopped with %s unfinished, because %s.%s%s"
        _logger.warning(words, _name(unfinished), why, traceback and f"\n{traceback}", culprits)


def _name(numbers: Sequence[int]) -> str:
    first, last, count = numbers[0], numbers[-1], len(numbers)
    if count == 1:
        return f"execution {first}"
    return f"{f'{count} of ' * (count <= last - first)}executions {first} to {last}"
