"""The members of a graph's pools, on the reactor's thread. Other threads may read them.

joining --enable--> serving --disable--> leaving --its calls are done--> gone
   '-------------------'--------------------'-----death or a lost lane-----^
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import msgpack

from .....channels._native._core import Mailbox
from .....channels.control.connection import Connection
from .....channels.control.reactor import Reactor
from .....channels.platform import Placement, current_host
from .....channels.transport.base import EdgeWriter
from ....compiler.flow import DRIVER
from ....compiler.mailbox import Pool
from ....compiler.plan import Plan
from ....errors import CompileError
from ... import protocol
from ...lanes import Lane
from ...mailbox import is_stock
from ..peers import Peer
from ..unordered.control import Control

#: A member that is leaving is looked at after this long, and then at each tick.
_LEAVING_SECONDS = 0.02
#: The reasons for so many departures are kept, for calls of which the driver hears late.
_REMEMBERED = 1024

_logger = logging.getLogger("tensorwire")


@dataclass(eq=False)
class Member:
    id: int
    pool: int
    actor: Any
    placement: Placement
    peer: Peer
    #: For rendezvous hashing. It is the actor's, so a restart moves no key.
    seed: int
    lane: Lane | None = None
    #: The scaler sets these two, on its own thread.
    has_served: bool = False
    is_leaving: bool = False


class Supervision(Protocol):
    """What the roster needs of its supervisor."""

    def admit_replica(self, member: Member, connection: Connection | None) -> None:
        """It is called with None first, and then with the control connection."""

    def dismiss_replica(self, member: int, news: list[Any]) -> None:
        """Tell it to stop, and the others the news."""

    def on_cut_off(self, peer: int, why: str | None) -> None: ...


class Roster:
    def __init__(
        self, plan: Plan, mailbox: Mailbox, control: Control, writer: EdgeWriter | None
    ) -> None:
        """`writer` is that of any of the driver's edges to pools."""
        self._plan, self._mailbox, self._control = plan, mailbox, control
        self._writer = writer
        self.members: dict[int, Member] = {}
        self._deaths: dict[int, BaseException] = {}
        self._is_closed = False
        #: The supervisor and the scaler set these.
        self.supervision: Supervision
        self.on_death: Callable[[Member], None] = lambda _: None

    def is_member(self, process: int) -> bool:
        """Now or in the past."""
        return process > len(self._plan.actors)

    def add(self, member: Member, lane: Lane, reactor: Reactor) -> bool:
        """It takes over the lane, unless it raises or the graph has stopped."""
        if self._is_closed or self._mailbox.is_closed:
            return False
        carriers = self._open_carriers(lane)
        self._mailbox.attach_lane(member.id, member.pool, member.seed, *lane.open_link(), carriers)
        self.members[member.id], member.lane = member, lane
        self.supervision.admit_replica(member, None)
        if (sock := lane.take_control()) is not None:
            self.connect(member, Connection(reactor, sock))
        lane.start(reactor, self.supervision.on_cut_off)
        return True

    def connect(self, member: Member, connection: Connection) -> None:
        if member.id in self.members and not self._is_closed:
            self.supervision.admit_replica(member, connection)
        else:
            connection.close()

    def _open_carriers(self, lane: Lane) -> tuple[Any, ...]:
        layout, channels, carriers = self._plan.driver.mailbox, lane.end.plan.channels, []
        assert layout is not None
        for number, edge in enumerate(layout.edges):
            if edge.channel is None or (planned := channels.get(edge.channel)) is None:
                continue
            if not is_stock(planned.type.create_channel(planned.route, lane.mesh)):
                raise CompileError(
                    f"{planned.label} goes between the driver and replicas, so it cannot have the "
                    f"type {type(planned.type).__name__}; pass it through an actor"
                )
            ring = (lane.mesh.ring_reader if edge.taps else lane.mesh.ring_writer)(planned.route)
            carriers.append((number, True, True, ring, None, None))
        return tuple(carriers)

    def evict(self, process: int, how: str, is_dead: bool = False, rejoins: bool = True) -> None:
        """Its calls that are not done fail."""
        if (member := self.members.get(process)) is None or self._is_closed:
            return
        self._tell_choosers(member)  # first, as a caller who gets the error may try again at once
        failed = self._remove(member, f"The replica {member.peer.description} {how}", is_dead)
        # An actor is a member of each pool that uses its replicas, so the step is named too.
        words = "The replica %s of the step %s %s. Executions that fail with it: %d."
        step = self._pool(member.pool).label
        _logger.warning(words, member.peer.description, step, how.rstrip(), failed)
        if rejoins and not member.is_leaving:
            self.on_death(member)

    def _pool(self, party: int) -> Pool:
        assert self._plan.dataflow is not None
        pool = self._plan.dataflow.pool_of(party)
        assert pool is not None
        return pool

    def _tell_choosers(self, member: Member) -> None:
        if (pool := self._pool(member.pool)).chooser == DRIVER:
            return
        replicas = [one.id for one in self.members.values() if one.pool == pool.chooser]
        for process in replicas or [pool.chooser]:
            self._mailbox.notice(process, msgpack.packb((protocol.GONE, member.id)))

    def _remove(self, member: Member, why: str, is_dead: bool) -> int:
        """Returns how many executions fail."""
        error = self._deaths[member.id] = current_host().death_error(why, member.peer.id)
        if len(self._deaths) > _REMEMBERED:
            del self._deaths[next(iter(self._deaths))]
        del self.members[member.id]
        self._mailbox.detach(member.id, error)
        assert member.lane is not None
        member.lane.close(is_dead)  # before it stops, or it would take our leases for dead
        self.supervision.dismiss_replica(member.id, [protocol.GONE, member.id, why, is_dead])
        return self.fail_lost()

    def fail_lost(self) -> int:
        lost, failed = self._mailbox.lost, set()
        while lost:
            activation, pool, item, why = lost.pop(0)
            if not (activation.has_failed or activation.is_cancelled):
                failed.add(activation.number)
            self._control.on_lost(activation, pool, item, self._error_for(pool, why))
        return len(failed)

    def _error_for(self, pool: int, why: int | BaseException | None) -> BaseException:
        if isinstance(why, BaseException):
            return why
        if why in self._deaths:
            return self._deaths[why]
        message = (
            f"{self._pool(pool).label} has no live replica to run on. One rejoins when Ray "
            "restarts it, and graph.set_replicas() can give the graph others"
        )
        return current_host().death_error(message, "")

    def see_off(self, members: list[Member], reactor: Reactor) -> None:
        """They have just begun to leave, and need not wait for a tick if they are idle."""
        self.tick()
        if any(member.id in self.members for member in members):
            reactor.call_later(_LEAVING_SECONDS, self.tick)

    def tick(self) -> None:
        if self._is_closed or self._mailbox.is_closed:
            return
        self._mailbox.exchange()
        self.fail_lost()
        unsent, writer = self._mailbox.unsent_inputs, self._writer
        while unsent and writer is not None:
            writer.withdraw(unsent.pop())
        for member in list(self.members.values()):
            if member.is_leaving and self._mailbox.is_idle(member.id):
                self._remove(member, f"The replica {member.peer.description} has left", False)
            elif member.lane is not None:
                member.lane.mesh.tidy()

    def leave(self) -> None:
        self._is_closed = True
        for member in self.members.values():
            assert member.lane is not None
            member.lane.leave()

    def close(self) -> None:
        """After `leave`."""
        self.on_death = lambda _: None
        del self.supervision  # or unread results would wait for the garbage collector
        while self.members:
            lane = self.members.popitem()[1].lane
            assert lane is not None
            lane.close()
