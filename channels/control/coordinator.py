"""The leader's side of a group's rendezvous. `group.py` has the members' side.

    member -> leader   "join", its rank, the world size
    leader -> member   "welcome" and the leader's rank; or "refused" and why
    member -> leader   "gather" and a value; "timeout" if that takes too long; "close" and why
    leader -> member   "gathered" and all values; "gone", a rank and why; "again": find a new leader

Only the leader decides, and it completes no gather once a member has gone. So a gather succeeds
on all members, or fails on all with one reason.
"""

import socket
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..closing import CloseReason
from ..errors import ChannelError, ChannelTimeoutError, MismatchError
from .connection import Connection
from .descriptors import Descriptor
from .reactor import Reactor
from .rendezvous import Leader

__all__ = ["Coordinator", "death_of", "name_ranks"]


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


def death_of(rank: int, connection: Connection) -> CloseReason:
    is_local = connection.socket.family == socket.AF_UNIX
    how = "has ended" if is_local else "has ended, or its host cannot be reached"
    return CloseReason.broken(f"the process of rank {rank} {how}", rank)


class Coordinator:
    """Runs on the reactor's thread, in the process of `rank`, until every member has closed."""

    def __init__(self, leader: Leader[int], rank: int, size: int, is_named: bool) -> None:
        self._leader, self._rank, self._size, self._is_named = leader, rank, size, is_named
        self._values: dict[int, Any] = {}
        #: Members that have closed, and stay connected so that the end of their process is seen.
        self._lingering: set[int] = set()
        self._is_formed = self._has_ended = False

    def open(self, own: socket.socket) -> None:
        """`own` is the connection to the member in this process."""
        self._reactor = Reactor.serving(self)
        self._admit(self._rank, Connection(self._reactor, own))
        self._leader.open(self._reactor, self._on_request, self._on_error)

    def tick(self) -> None:
        self._leader.tick()

    def share(self, descriptors_for: Callable[[int], Sequence[Descriptor]]) -> None:
        for rank, connection in self._leader.members.items():
            if rank != self._rank and connection.socket.family == socket.AF_UNIX:
                connection.send(["descriptors"], descriptors_for(rank))

    def resign(self) -> None:
        """Send the members to look for another leader, unless it is too late for that."""
        if not (self._is_formed or self._has_ended):
            self._leader.broadcast(["again"])
            self._close()

    def remove(self, rank: int, reason: CloseReason, lingers: bool = False) -> None:
        """A member has closed."""
        if rank in self._leader.members:
            self._lingering.add(rank) if lingers else self._leader.drop(rank)
            self._on_gone(rank, reason, is_replaceable=reason.is_clean and reason.peer == rank)

    def _on_request(self, connection: Connection, request: list[Any]) -> None:
        _, rank, size = request
        if size == self._size and rank not in self._leader.members:
            connection.send(["welcome", self._rank])
            self._admit(rank, connection)
            return
        message = f"two members have joined as rank {rank}"
        if size != self._size:
            one, other = sorted([(self._rank, self._size), (rank, size)])
            message = "rank {} has a world size of {}, and rank {} of {}".format(*one, *other)
        reason = CloseReason(message, MismatchError, rank)
        connection.send(["refused", reason.to_wire()])
        connection.close()
        if size != self._size or self._is_named:
            self._announce(rank, reason)

    def _admit(self, rank: int, connection: Connection) -> None:
        self._leader.admit(rank, connection, self._on_message, self._on_lost)
        self._leader.watch_host_of(rank)

    def _on_error(self, error: OSError) -> None:
        message = f"rank {self._rank} cannot accept the other members: {error}"
        self._announce(self._rank, CloseReason(message, ChannelError, self._rank))

    def _on_message(self, rank: int, message: list[Any]) -> None:
        if message[0] == "close":
            self.remove(rank, CloseReason.from_wire(message[1]), message[2])
        elif message[0] == "gather" and not self._has_ended:
            self._values[rank] = message[1]
            if len(self._values) == self._size:
                self._is_formed = True
                self._leader.stop_listening()
                values = [self._values.pop(each) for each in range(self._size)]
                self._leader.broadcast(["gathered", values])
        elif message[0] == "timeout" and rank in self._values and not self._has_ended:
            _, seconds, hint = message
            missing = name_ranks(set(range(self._size)).difference(self._values))
            text = f"rank {rank} timed out after {seconds:g} s, waiting for {missing} to join{hint}"
            self._announce(rank, CloseReason(text, ChannelTimeoutError, rank))

    def _on_lost(self, rank: int, connection: Connection) -> None:
        self._lingering.discard(rank)
        self._on_gone(rank, death_of(rank, connection), is_replaceable=True)

    def _on_gone(self, rank: int, reason: CloseReason, is_replaceable: bool) -> None:
        if is_replaceable and self._is_named and not (self._is_formed or self._has_ended):
            self._values.pop(rank, None)
            if rank == self._rank:
                self.resign()
            return
        self._announce(rank, reason)
        if self._lingering.issuperset(self._leader.members):
            self._close()

    def _announce(self, rank: int, reason: CloseReason) -> None:
        self._has_ended = True
        self._leader.stop_listening()
        self._leader.broadcast(["gone", rank, reason.to_wire(), rank in self._lingering])

    def _close(self) -> None:
        self._has_ended = True
        self._leader.close()
        self._reactor.dismiss(self)
