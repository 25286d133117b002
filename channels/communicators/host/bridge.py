"""The links to peers that share no memory with this member.

They are rings too, in memory of this process alone, and background threads move the messages
between those and the network. So a send is a snapshot that Ctrl-C cannot split, and the caller
never waits inside a socket or Gloo. When a peer's rings are shut, their state follows the last
message, and shuts the rings at the other end. A connection that ends without it is a death.

A member that has left goes on delivering for as long as the peer lives. Only the end of its own
process sets a limit. A keepalive connection to each peer tells of a lost host.
"""

import logging
import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from ..._native._core import Arena, create_arena
from ...closing import CloseReason
from ...control import sockets
from ...control.descriptors import Descriptor, new_eventfd
from ...control.group import Rendezvous, name_ranks
from ...control.monitor import PeerMonitor
from ...control.reactor import Reactor
from ...control.rendezvous import NetworkConfig
from ...exiting import at_exit
from ...waiting import Event, SlowWait
from .connections import connect_pairs
from .group import HostGroup
from .links import DIED, LANES, LOST, Arenas, Link, direct_slots, state_of

__all__ = ["KEEPALIVE", "SLOTS", "Bridge"]

#: A process that exits waits this long for each message to arrive, and longer for large ones.
_EXIT_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 10e6
#: Messages that may be on their way in one lane, where nothing else sets a limit.
SLOTS = 16
#: The purpose of a connection that carries nothing.
KEEPALIVE = -1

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
        #: By peer, until the control thread takes them over.
        self._keepalives: dict[int, socket.socket] = {}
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

    def connect(
        self, rendezvous: Rendezvous, machines: Sequence[str], network: NetworkConfig
    ) -> None:
        """`machines` has each rank's."""
        self._network = network
        connect_pairs(rendezvous, machines, network, self.links, self._purposes_for, self._keep)

    def start(self, reactor: Reactor) -> None:
        _running.add(self)
        self._thread.start()

    def tick(self) -> None:  # noqa: B027
        """The group calls `trim`."""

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

    def _purposes_for(self, peer: int) -> Sequence[int]:
        return (KEEPALIVE,)

    def _keep(self, peer: int, purpose: int, sock: socket.socket) -> None:
        self._keepalives[peer] = sock
        if sock.family != socket.AF_UNIX:
            sockets.set_peer_timeout(sock, self._network.peer_timeout)

    @abstractmethod
    def _start_threads(self) -> None:
        """They call the methods that begin with `_on`."""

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
        if self._is_delivered.is_set() and self._is_leaving.is_set():
            return
        if self._ended.issuperset(self._ends[peer]):
            return
        why = f"rank {self._group.rank} cannot exchange messages with rank {peer}: {error!r}"
        if error is not None:  # the member may make no other call
            _logger.error("A communicator has failed, as %s", why, exc_info=error)
        if not self._is_leaving.is_set():
            self._group.lose(state_of(peer, LOST), CloseReason.broken(why, peer) if error else None)

    def _on_lost(self, peer: int, error: Exception | None = None) -> None:
        self._on_break(peer, error)
        for end in self._ends[peer]:
            self._on_delivered(end)

    def _run(self) -> None:
        with ExitStack() as ending:
            ending.callback(_running.discard, self)
            try:
                self._start_threads()
                self._watch_peers(ending)
                self._is_leaving.wait()
                waiter = f"rank {self._group.rank}, which has left its group,"
                SlowWait(waiter).until(self._is_delivered, self._awaited)
            except Exception as error:
                self._on_break(next(iter(self._ends)), error)
            finally:
                self._release()

    def _watch_peers(self, ending: ExitStack) -> None:
        reactor = Reactor.serving(self)  # the group's ends when the member leaves
        monitor: PeerMonitor[int] = PeerMonitor(reactor)
        ending.callback(reactor.call_soon, partial(reactor.dismiss, self))
        ending.callback(reactor.call_soon, monitor.close)
        while self._keepalives:
            reactor.call_soon(partial(monitor.watch, *self._keepalives.popitem(), self._on_lost))

    def _awaited(self) -> str:
        ranks = {end.rank for end in self._undelivered.copy()}
        return f"its last messages to reach {name_ranks(ranks)}"

    def _release(self) -> None:
        self._is_delivered.set()
        self._arenas.leave()
        self._disconnect()
        while self._keepalives:
            self._keepalives.popitem()[1].close()

    def _leave_at_exit(self) -> None:
        self._is_leaving.set()
        for ends in self._ends.values():
            for end in ends:
                end.shut(state_of(self._group.rank, DIED))

    def _finish_at_exit(self) -> None:
        readers = [end.reader for ends in self._ends.values() for end in ends]
        taken = -1
        while taken != (taken := sum(reader.received for reader in readers)):
            seconds = _EXIT_SECONDS + self._bytes_in_flight() / _SLOWEST_BYTES_PER_SECOND
            if self._is_delivered.wait(seconds):
                return
        _logger.error(
            "The process of rank %d is ending, and has stopped waiting for %s. They may be lost.",
            self._group.rank,
            self._awaited(),
        )
        self._is_delivered.set()


def _links(peers: Sequence[int], outward: Arena, inward: Arena) -> dict[int, list[Link]]:
    rings = {peer: range(len(LANES) * i, len(LANES) * (i + 1)) for i, peer in enumerate(peers)}
    return {p: [Link(p, (outward, ring), (inward, ring)) for ring in rings[p]] for p in peers}


def _deliver_all() -> None:
    """Also, a thread that comes back from Gloo while Python is shutting down aborts the process."""
    bridges = list(_running)
    for bridge in bridges:
        bridge._leave_at_exit()
    for bridge in bridges:
        bridge._finish_at_exit()
        bridge.wait_until_closed(None)


at_exit(_deliver_all)
os.register_at_fork(after_in_child=_running.clear)
