"""Waiting for the work that a graph has accepted."""

import threading
from collections.abc import Iterator
from contextlib import suppress

from ....channels._native._core import Entry, ResultTable, ResultTableFull, RingClosed

#: Those that someone is waiting for now.
_awaited: set["Backlog"] = set()


def is_awaited(table: object) -> bool:
    return any(backlog._table is table for backlog in _awaited.copy())


class Backlog:
    """The executions that are submitted now and, `with_calls`, the calls of `execute` that have
    begun. Iterate over it, and wait for each source that it yields, until it ends."""

    def __init__(self, table: ResultTable, with_calls: bool) -> None:
        self._table = table
        self._calls = table.pending() if with_calls else []
        #: Once the iteration has ended: whether the graph stopped before it had done it all.
        self.was_cut_short = False

    def __iter__(self) -> Iterator[Entry | ResultTable]:
        table = self._table
        while self._calls:
            call = self._calls.pop()
            if (messages := call.messages) is not None:
                # A task's call is submitted from here, as this thread may be blocking its loop.
                with suppress(RingClosed, ResultTableFull):  # its task will raise that
                    while table.commit(messages, 0, call) is None:
                        yield table
            elif call.thread != threading.get_ident():  # else a signal handler has interrupted it
                yield call
        if (marker := table.marker()) is not None:
            try:
                _awaited.add(self)
                yield marker
            finally:
                _awaited.discard(self)
            self.was_cut_short = not marker.complete
