"""What a death or a lost link means for a graph, on the reactor's thread.

The graph goes on without a replica. For any other actor it closes, once the results that were sent
before the loss have arrived.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ....channels.arguments import Deadline
from ....channels.closing import CloseReason
from ....channels.codec import Failure
from ....channels.control.reactor import Reactor
from ....channels.platform import current_host
from ....channels.transport.shm.mesh import Mesh
from ....channels.transport.tcp.mesh import NetworkMesh
from ...compiler.flow import DRIVER
from .. import protocol
from .observer import Observer
from .peers import Peer
from .replicas.roster import Roster

#: A communicator may report a peer's death before we see it, and the death is the better cause.
_CAUSE_SECONDS = 0.25
#: How long results that were sent before a death get to arrive from other hosts.
_ARRIVAL_SECONDS = 2.0
ARRIVAL_POLL_SECONDS = 0.002


class Losses:
    def __init__(
        self,
        mesh: Mesh,
        result_table: Any,
        peers: Mapping[int, Peer],
        observer: Observer,
        close: Callable[[CloseReason], None],
    ) -> None:
        self._mesh, self._table, self._peers = mesh, result_table, peers
        self._observer, self._close = observer, close
        self._reactor: Reactor
        self._roster: Roster | None = None
        self._address = current_host().address()
        #: The first. The graph closes for it, once earlier results have arrived.
        self.death: CloseReason | None = None
        self._dead: list[int] = []
        #: Those that only their own host can tell to be dead, with their processes.
        self._suspected: list[tuple[int, int, int]] = []

    def open(self, reactor: Reactor, roster: Roster | None) -> None:
        self._reactor, self._roster = reactor, roster

    def close(self) -> None:
        """Lets go of the actors, and of the supervisor."""
        self._peers, self._close = {}, lambda _: None

    @property
    def is_closed(self) -> bool:
        return self._observer.close_reason is not None

    @property
    def has_news(self) -> bool:
        return bool(self._dead or self._suspected)

    def stop_message(self) -> list[Any]:
        """It names each lost actor once."""
        message = [protocol.STOP, self._dead, self._suspected]
        self._dead, self._suspected = [], []
        return message

    def is_replica(self, process: int) -> bool:
        return self._roster is not None and self._roster.is_member(process)

    def on_cut_off(self, party: int, peers: list[int], why: str | None) -> None:
        """With a reason it was one connection, whose peer's death may be on its way to us."""
        if self.is_closed or not {party, *peers} <= {DRIVER, *self._peers}:
            return
        named, other = (party, DRIVER) if peers == [DRIVER] else (peers[0], party)
        if self.is_replica(other) and not self.is_replica(named):  # the graph can do without it
            named, other = other, named
        source = (
            f"the driver on {self._address}" if other == DRIVER else self._peers[other].description
        )
        how = f"cannot be reached from {source}: {why or 'its host, or the link to it, is lost'}"
        if why is None:
            self.lose(named, how)
        else:
            self._reactor.call_later(_CAUSE_SECONDS, partial(self.lose, named, how))

    def on_broken(self, party: int, failure: Failure) -> None:
        why = f"a communicator failed:\n{failure.describe()[1]}"
        close = partial(self._close, CloseReason(why, lambda _: failure.error(), party))
        if self.is_replica(party):
            close = partial(self.lose, party, f"stopped, as {why}")
        self._reactor.call_later(_CAUSE_SECONDS, close)

    def on_disconnected(self, party: int, was_reset: bool) -> str:
        """Its control connection has ended. Returns the words for that."""
        is_sure = not (was_reset and party in self._peers and self._peers[party].host)
        if self._roster is not None and self.is_replica(party):
            if not self.is_closed:
                self._roster.evict(party, "died" if is_sure else "died, or was cut off", is_sure)
        elif is_sure:
            self._dead.append(party)
            self._observer.dead |= {party}
            self._mesh.mark_dead(party)
        else:  # if it lives, its neighbours must not free the values that it holds
            self._suspected.append((party, *self._peers[party].process))
        return "died" if is_sure else "died, or its connection was reset"

    def lose(self, party: int, how: str, is_ending: bool = False, rejoins: bool = True) -> None:
        """`is_ending` says that the actor's data connection is about to end too."""
        if self.death is not None or self.is_closed:
            return
        if self._roster is not None and self.is_replica(party):
            return self._roster.evict(party, how, rejoins=rejoins)
        peer, name = self._peers[party], self._observer.name
        message = f"The compiled graph {name!r} has stopped: its actor {peer.description} {how}"
        self.death = CloseReason(
            message, partial(current_host().death_error, actor_id=peer.id), party
        )
        self._close_after_arrivals(self.death, Deadline(_ARRIVAL_SECONDS if is_ending else 0))

    def _close_after_arrivals(self, death: CloseReason, deadline: Deadline) -> None:
        """Results come on other connections than the news of a death, which can overtake them."""
        table, mesh = self._table, self._mesh
        table.drain()
        is_awaited = not self.is_closed and table.completed < table.submitted
        is_awaited = is_awaited and isinstance(mesh, NetworkMesh) and mesh.is_receiving(death.peer)
        if is_awaited and not deadline.passed:
            again = partial(self._close_after_arrivals, death, deadline)
            self._reactor.call_later(ARRIVAL_POLL_SECONDS, again)
        else:
            self._close(death)
