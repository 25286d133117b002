"""The order of one driver's executions, across graphs, for actors on other hosts.

On the driver's host, sequence numbers are published in order. A network keeps no order between
graphs, so there each tick of the clock says how many executions the graphs that share an actor with
it had before. An actor runs an execution once it has begun all of those, or their graph has
stopped.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgpack

from ....channels._native._core import Entry, ResultTable, RingWriter, wait
from ....channels.arguments import Deadline

#: Held only to count and commit, which never waits.
_lock = threading.RLock()
_graphs: set["Turns"] = set()


class Turns:
    """Stands in for `ResultTable.commit`, whose first message is the tick."""

    def __init__(
        self,
        namespace: str,
        result_table: ResultTable,
        rings: Iterable[RingWriter],
        remote_actors: Iterable[str],
    ) -> None:
        self._namespace = namespace
        self._result_table = result_table
        _, *self._inputs = rings
        self._remote_actors = frozenset(remote_actors)
        self._sharing: set[Turns] = set()

    def enter(self) -> None:
        """Before its first commit. Of two that enter at once, one at least sees the other."""
        _graphs.add(self)
        for other in tuple(_graphs):
            if other is not self and not other._remote_actors.isdisjoint(self._remote_actors):
                other._sharing.add(self)
                self._sharing.add(other)

    def leave(self) -> None:
        """Takes no lock, as a signal handler may wait for it on a thread that is committing."""
        _graphs.discard(self)
        self._sharing.clear()
        for other in tuple(_graphs):
            other._sharing.discard(self)

    def commit(self, messages: tuple[Any, ...], timeout: float | None, /) -> Entry | None:
        prepared_messages = list(map(RingWriter.stage, self._inputs, messages[1:]))
        deadline, result_table = Deadline(timeout), self._result_table
        try:
            while True:
                with _lock:
                    before = [
                        (o._namespace, o._result_table.submitted) for o in tuple(self._sharing)
                    ]
                    entry = result_table.commit(
                        (msgpack.packb(before) if before else b"", *prepared_messages), 0
                    )
                if entry is not None or wait((result_table,), deadline.left()) is None:
                    return entry
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # it is still held if Ctrl-C came as the block ended
                _lock.release()
            raise


def executions_before(tick: Any) -> list[tuple[str, int]]:
    """By the namespace of each graph."""
    tick = tick if isinstance(tick, bytes) else tick[0]
    return msgpack.unpackb(tick) if tick else []


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _graphs.clear()


os.register_at_fork(after_in_child=_forget_parent)
