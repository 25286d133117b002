"""The links to peers that share no memory with this member.

They are rings too, in memory of this process alone, and background threads move the messages
between those and the network. So a send is a snapshot that Ctrl-C cannot split, and the caller
never waits inside a socket or Gloo. When a peer's rings are shut, their state follows the last
message, and shuts the rings at the other end. A connection that ends without it is a death.
"""

import atexit
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing

from ..._native._core import Arena, create_arena
from ...closing import CloseReason
from ...control.descriptors import Descriptor, new_eventfd
from ...waiting import Event
from .group import HostGroup
from .links import DIED, LANES, LOST, Arenas, Link, direct_slots, state_of

__all__ = ["SLOTS", "Bridge"]

#: A member that leaves waits this long for each message to arrive, and longer for large ones.
_LINGER_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 10e6
#: Messages that may be on their way in one lane, where nothing else sets a limit.
SLOTS = 16

_logger = logging.getLogger("tensorwire")
_running: set["Bridge"] = set()


class Bridge(ABC):
    """The slots are those of the two rings for sends, to a peer and from it."""

    def __init__(
        self, group: HostGroup, peers: Sequence[int], slots_out: int, slots_in: int
    ) -> None:
        self._group = group
        self._thread = threading.Thread(target=self._run, name="tensorwire-bridge", daemon=True)
        self._is_leaving, self._is_delivered = Event(), Event()
        #: The lanes on which the peer's last message has come.
        self._ended: set[Link] = set()
        # A late member must find the notice behind each piece of the calls that have timed out.
        collective = max(SLOTS, 2 * direct_slots(group.size)), (1,)
        outward, inward = (((n, (1,)), collective) * len(peers) for n in (slots_out, slots_in))
        with ExitStack() as stack:
            opened = [Descriptor.opened(create_arena, 2, rings) for rings in (outward, inward)]
            opened += [new_eventfd(), new_eventfd()]
            descriptors = [stack.enter_context(closing(each)) for each in opened]
            self._members_arenas, self._arenas = Arenas(0, descriptors), Arenas(1, descriptors)
        self.links = _links(peers, *self._members_arenas.by_writer)
        #: The same rings from the other side: each reader has what the member has sent.
        self._ends = _links(peers, *reversed(self._arenas.by_writer))
        self._undelivered = {end for ends in self._ends.values() for end in ends}

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def trim(self) -> None:
        self._members_arenas.trim()
        self._arenas.trim()

    def leave(self) -> None:
        self._members_arenas.leave()
        self._is_leaving.set()
        if self._thread.ident is None:
            self._release()

    def wait_until_closed(self, seconds: float | None) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    @abstractmethod
    def _start_threads(self) -> None:
        """They call the three methods that begin with `_on`."""

    @abstractmethod
    def _bytes_in_flight(self) -> int: ...

    @abstractmethod
    def _disconnect(self) -> None:
        """End every connection, and with them the threads."""

    def _on_end(self, end: Link, state: int) -> None:
        """A caller that meets a shut ring shuts the rest, so both lanes must have ended."""
        self._ended.add(end)
        if self._ended.issuperset(ends := self._ends[end.rank]):
            for each in ends:
                each.shut(state)
            if state == state_of(end.rank, DIED):
                self._group.report_exit(state)

    def _on_delivered(self, end: Link) -> None:
        """The peer has the last message of this lane, or never will."""
        self._undelivered.discard(end)
        if not self._undelivered:
            self._is_delivered.set()

    def _on_break(self, peer: int, error: Exception | None = None) -> None:
        """`error` is given if the fault is this member's, such as no memory for a message."""
        if not (self._ended.issuperset(self._ends[peer]) or self._is_leaving.is_set()):
            why = f"rank {self._group.rank} cannot exchange messages with rank {peer}: {error!r}"
            self._group.lose(state_of(peer, LOST), CloseReason.broken(why, peer) if error else None)

    def _run(self) -> None:
        try:
            self._start_threads()
            self._is_leaving.wait()
            self._linger()
        except Exception as error:
            self._on_break(next(iter(self._ends)), error)
        finally:
            self._release()
            _running.discard(self)

    def _linger(self) -> None:
        readers = [end.reader for ends in self._ends.values() for end in ends]
        taken = -1
        while taken != (taken := sum(reader.received for reader in readers)):
            seconds = _LINGER_SECONDS + self._bytes_in_flight() / _SLOWEST_BYTES_PER_SECOND
            if self._is_delivered.wait(seconds):
                return
        _logger.warning(
            "Rank %d has left with messages that may not have arrived.", self._group.rank
        )

    def _release(self) -> None:
        self._arenas.leave()
        self._disconnect()

    def _leave_at_exit(self) -> None:
        self._is_leaving.set()
        for ends in self._ends.values():
            for end in ends:
                end.shut(state_of(self._group.rank, DIED))


def _links(peers: Sequence[int], outward: Arena, inward: Arena) -> dict[int, list[Link]]:
    rings = {peer: range(len(LANES) * i, len(LANES) * (i + 1)) for i, peer in enumerate(peers)}
    return {p: [Link(p, (outward, ring), (inward, ring)) for ring in rings[p]] for p in peers}


@atexit.register
def _deliver_all() -> None:
    """Also, a thread that comes back from Gloo while Python is shutting down aborts the process."""
    bridges = list(_running)
    for bridge in bridges:
        bridge._leave_at_exit()
    for bridge in bridges:
        bridge.wait_until_closed(None)


os.register_at_fork(after_in_child=_running.clear)
