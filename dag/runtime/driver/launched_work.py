"""The NCCL calls that a graph's actors have launched, and that their GPUs may not have finished.

A result can reach the driver long before that. So a clean stop first has them finished while the
graph still runs, when each is sure to meet its counterpart and a death is still noticed.
"""

import logging
from collections.abc import Mapping

from ....channels.control.connection import Connection
from ....channels.waiting import Event
from .. import protocol

#: How much longer than the others an actor gets to stop, if its communicators have work left.
ABORT_SECONDS = 3.0

_logger = logging.getLogger("tensorwire")


class LaunchedWork:
    """On the reactor's thread. Other threads may read it."""

    def __init__(self) -> None:
        #: By process, the description of each that has had an NCCL communicator.
        self.users: dict[int, str] = {}
        #: Those that had work left when they were told to stop.
        self.draining: set[int] = set()
        #: Set once no answer to `flush` is awaited, or the graph has closed.
        self.is_flushed = Event()
        self._awaited: set[int] | None = None

    def flush(self, connections: Mapping[int, Connection]) -> None:
        """It asks only once, so the graph must be taking no more calls."""
        if self._awaited is None:
            self._awaited = self.users.keys() & connections.keys()
            for process in tuple(self._awaited):
                connections[process].send([protocol.FLUSH])
            self.forget(None)

    def forget(self, process: int | None) -> None:
        """It has answered, or has gone."""
        if self._awaited is not None:
            self._awaited = self._awaited - {process}
            if not self._awaited:
                self.is_flushed.set()

    def awaited(self) -> str:
        names = ", ".join(self.users[process] for process in sorted(self._awaited or ()))
        return f"the NCCL calls of {names or 'its actors'} to finish"

    def on_aborted(self, process: int, calls: str, is_lane: bool = False) -> None:
        _logger.warning(
            "The actor %s of a compiled graph aborted unfinished NCCL work (%s). %s",
            self.users.get(process, process),
            calls,
            "It was to or from a replica, and no step was given its tensors."
            if is_lane
            else "Values that it computed from that work are undefined, so restore its state.",
        )
