"""Counts the executions that have both read and unread outputs, for `max_buffered_results`.

The result table knows only whole executions. Other graphs use plain refs, and pay nothing for this.
"""

import weakref
from typing import Any

from ....channels._native._core import Entry
from ....channels.codec import Bundle
from .refs import CompiledDAGRef, Resolver


class _Unread:
    """Each ref of an execution holds it, until that ref is read or dropped."""

    def __init__(self, tally: "PartlyRead") -> None:
        self.tally = tally


class _CountedRef(CompiledDAGRef):
    __slots__ = ("_unread",)
    _unread: _Unread | None

    def get(self, timeout: float | None = None) -> Any:
        value = super().get(timeout)  # a failed execution buffers no output
        unread, self._unread = self._unread, None
        if unread is not None:
            unread.tally.add(self._entry, unread)
        return value


class PartlyRead:
    def __init__(self, outputs: int) -> None:
        self._outputs = outputs
        self._executions: set[weakref.ref[_Unread]] = set()
        self._newest = -1

    def make_refs(self, session: Resolver, entry: Entry, echoes: Bundle | None) -> list[Any]:
        refs = [_CountedRef(session, entry, index, echoes) for index in range(self._outputs)]
        unread = _Unread(self)
        for ref in refs:
            ref._unread = unread
        return refs

    def add(self, entry: Entry, unread: _Unread) -> None:
        self._newest = max(self._newest, entry.number)
        # Not a WeakSet, whose callback is in Python and would swallow a Ctrl-C.
        self._executions.add(weakref.ref(unread, self._executions.discard))

    def count_before(self, entry: Entry) -> int:
        """An execution's other outputs, or an older execution, can always be read."""
        count = len(self._executions)  # first, as another thread may be adding this very one
        return count if entry.number > self._newest else 0
