"""The order of one driver's executions, across graphs, for actors on other hosts.

On the driver's host, tickets are published in order. A network keeps no order between graphs, so
there each tick of the clock says how many executions the graphs that share an actor with it had
before. An actor runs an execution once it has begun all of those, or their graph has stopped.
"""

import os
import threading
from collections.abc import Iterable
from typing import Any

import msgpack

from ...channels.arguments import Deadline
from ...channels.shm._core import Entry, Ledger, RingWriter, wait

#: Held only to count and commit, which never waits.
_lock = threading.RLock()
_graphs: set["Turns"] = set()


class Turns:
    """Stands in for `Ledger.commit`, whose first message is the tick."""

    def __init__(
        self, scope: str, ledger: Ledger, rings: Iterable[RingWriter], far_actors: Iterable[str]
    ) -> None:
        self._scope = scope
        self._ledger = ledger
        _, *self._inputs = rings
        self._far_actors = frozenset(far_actors)
        self._sharing: frozenset[Turns] = frozenset()

    def enter(self) -> None:
        with _lock:
            _graphs.add(self)
            _find_sharing()

    def leave(self) -> None:
        with _lock:
            _graphs.discard(self)
            self._sharing = frozenset()
            _find_sharing()

    def commit(self, messages: tuple[Any, ...], timeout: float | None, /) -> Entry | None:
        parcels = list(map(RingWriter.stage, self._inputs, messages[1:]))
        deadline = Deadline(timeout)
        while True:
            with _lock:
                before = [(other._scope, other._ledger.submitted) for other in self._sharing]
                entry = self._ledger.commit((msgpack.packb(before) if before else b"", *parcels), 0)
            if entry is not None or wait((self._ledger,), deadline.left()) is None:
                return entry


def _find_sharing() -> None:
    for graph in _graphs:
        others = (other for other in _graphs if other is not graph)
        graph._sharing = frozenset(o for o in others if o._far_actors & graph._far_actors)


def executions_before(tick: Any) -> list[tuple[str, int]]:
    """By the scope of each graph."""
    tick = tick if isinstance(tick, bytes) else tick[0]
    return msgpack.unpackb(tick) if tick else []


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _graphs.clear()


os.register_at_fork(after_in_child=_forget_parent)
