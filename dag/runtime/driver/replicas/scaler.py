"""Changes who the replicas of a running graph are, one change at a time.

A member gets its lanes first, and then the choosers are told to use it. The same message stops them
from using those that leave, and their answers come after the news of the last calls that they gave
those. No other actor's answer is needed, so a replica that is stuck can be replaced.
"""

import itertools
import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgpack

from .....channels import ChannelTimeoutError
from .....channels._native._core import wait
from .....channels.arguments import Deadline
from .....channels.platform import Placement
from .....channels.waiting import SlowWait
from ....compiler.mailbox import Pool
from ... import protocol
from .. import threads
from ..unordered.execution import Until
from .joiner import Joiner
from .roster import Member

#: A wait for a restart looks this often whether the graph still wants the actor.
_RESTART_SECONDS = 5.0
#: Between two attempts to rejoin, at first and at most.
_RETRY_SECONDS = 0.1, 30.0
#: It is logged when so many have failed.
_QUIET_FAILURES = 5

#: The actors, by the number of their Replicas.
_Changes = Mapping[int, Sequence[Any]]

_logger = logging.getLogger("tensorwire")


class Scaler:
    """For threads that Ctrl-C cannot reach."""

    def __init__(self, joiner: Joiner, wanted: list[Sequence[Any]]) -> None:
        """`wanted` has the actors of each Replicas. It is kept up to date."""
        assert joiner.plan.dataflow is not None
        self._joiner, self._wanted, self._pools = joiner, wanted, joiner.plan.dataflow.pools
        self._session = session = joiner.session
        self._roster, self._mailbox = session.roster, session.mailbox
        self._lock = threading.Lock()
        self._rounds, self._changes = itertools.count(), itertools.count(1)
        #: For each Replicas, the number of the change that stands.
        self._latest: dict[int, int] = {}
        self._enabled: list[Member] = []
        self._roster.on_death = self._on_death

    def start(self, deadline: Deadline, may_lack: bool) -> None:
        """With `may_lack`, an actor that does not answer joins later, if ever."""
        if not may_lack:
            return self.change(dict(enumerate(self._wanted)), deadline)
        for replicas, actors in enumerate(self._wanted):
            for actor in actors:
                with suppress(Exception):
                    self._join_if_wanted(replicas, actor, deadline.left_up_to(_RESTART_SECONDS))
                self._rejoin_if_missing(replicas, actor)

    def change(self, changes: _Changes, deadline: Deadline) -> None:
        """If a new actor cannot join, nothing changes. Of two changes at once, the one that was
        asked for last stands, even if the other has had to wait for longer."""
        number, placed = next(self._changes), dict[tuple[int, Any], Placement]()
        while True:
            missing = self._missing(changes)
            named = [(actor, self._name_of(replicas)) for replicas, actor in missing]
            placed.update(zip(missing, self._joiner.locate(named, deadline.left()), strict=True))
            self._wait_for_neighbours({replicas for replicas, _ in missing}, deadline)
            with self._turn(deadline):
                changes = {n: own for n, own in changes.items() if self._latest.get(n, 0) < number}
                if not placed.keys() >= set(missing := self._missing(changes)):
                    continue  # one has left meanwhile
                joined = self._join_all(changes, [(*at, placed[at]) for at in missing], deadline)
                for replicas, actors in changes.items():
                    self._wanted[replicas], self._latest[replicas] = tuple(actors), number
                self._enable(changes, joined)
                break
        for replicas, actor in self._missing(changes):  # it has died before it took a call
            self._rejoin_if_missing(replicas, actor)

    def _missing(self, changes: _Changes) -> list[tuple[int, Any]]:
        pairs = ((replicas, actor) for replicas, actors in changes.items() for actor in actors)
        return [pair for pair in pairs if not self._serves(*pair)]

    def _wait_for_neighbours(self, changed: Collection[int], deadline: Deadline) -> None:
        """For the replicas that new members will need lanes to. It does not hold the turn, so one
        of those that is stuck can be replaced meanwhile."""
        pools = [pool for pool in self._pools if pool.replicas in changed]

        def neighbours() -> set[Member]:
            return {other for pool in pools for other in self._joiner.neighbours(pool)}

        slow = SlowWait("a change of replicas", deadline.left())
        for other in neighbours():
            named = [(other.actor, self._name_of(self._pool_of(other).replicas))]
            who = f"the replica {other.peer.description}, which is still running a step"
            while other in neighbours() and not self._mailbox.is_closed:
                seconds = min(slow.seconds_left(who), _RESTART_SECONDS)
                try:
                    self._joiner.locate(named, seconds)
                except ChannelTimeoutError:
                    continue
                except Exception:  # if that matters, joining will raise it
                    pass
                break

    @contextmanager
    def _turn(self, deadline: Deadline) -> Iterator[None]:
        slow = SlowWait("a change of replicas", deadline.left())
        while not self._lock.acquire(timeout=slow.seconds_left("an earlier change")):
            pass
        try:
            yield
        finally:
            self._lock.release()

    def _name_of(self, replicas: int) -> str:
        pool = next(pool for pool in self._pools if pool.replicas == replicas)
        return self._joiner.plan.actors[pool.party - 1].name

    def _pool_of(self, member: Member) -> Pool:
        return next(pool for pool in self._pools if pool.party == member.pool)

    def _is_in(self, pool: Pool, actor: Any) -> bool:
        wanted, members = self._joiner.cluster.identify(actor), self._roster.members
        own = (one for one in self._enabled if one.pool == pool.party and one.id in members)
        return any(member.peer.id == wanted for member in own)

    def _serves(self, replicas: int, actor: Any) -> bool:
        return all(self._is_in(pool, actor) for pool in self._pools if pool.replicas == replicas)

    def _is_wanted(self, replicas: int, actor: Any) -> bool:
        identify = self._joiner.cluster.identify
        return identify(actor) in map(identify, self._wanted[replicas])

    def _on_death(self, member: Member) -> None:
        if member.has_served:  # else the thread that was bringing it in decides what to do
            replicas = self._pool_of(member).replicas
            threads.start("rejoin", partial(self._rejoin, replicas, member.actor))

    def _is_missing(self, replicas: int, actor: Any) -> bool:
        return self._is_wanted(replicas, actor) and not self._serves(replicas, actor)

    def _rejoin_if_missing(self, replicas: int, actor: Any) -> None:
        if self._is_missing(replicas, actor):
            threads.start("rejoin", partial(self._rejoin, replicas, actor))

    def _rejoin(self, replicas: int, actor: Any) -> None:
        """For as long as the actor lives, since a link that is down may come back."""
        failures, (pause, longest) = 0, _RETRY_SECONDS
        while not self._mailbox.is_closed and self._is_missing(replicas, actor):
            try:
                self._join_if_wanted(replicas, actor, _RESTART_SECONDS)
            except ChannelTimeoutError:
                continue
            except Exception as error:
                if self._joiner.cluster.is_dead(error) or self._mailbox.is_closed:
                    return
                if (failures := failures + 1) == _QUIET_FAILURES:
                    words = "A replica of %s cannot rejoin its compiled graph, and keeps trying."
                    _logger.exception(words, self._name_of(replicas))
            else:
                if not self._is_missing(replicas, actor):
                    return
            self._session.supervisor.stopped.wait(pause)
            pause = min(2 * pause, longest)

    def _join_if_wanted(self, replicas: int, actor: Any, timeout: float | None) -> None:
        (placement,) = self._joiner.locate([(actor, self._name_of(replicas))], timeout)
        self._wait_for_neighbours([replicas], Deadline(None))
        with self._lock:
            if self._is_missing(replicas, actor):
                joined = self._join_all([replicas], [(replicas, actor, placement)], Deadline(None))
                self._enable([replicas], joined)

    def _join_all(
        self,
        changed: Collection[int],
        joining: Sequence[tuple[int, Any, Placement]],
        deadline: Deadline,
    ) -> list[Member]:
        joined: list[Member] = []
        try:
            for replicas, actor, placement in joining:
                for pool in self._pools:
                    if pool.replicas == replicas and not self._is_in(pool, actor):
                        joined.append(self._joiner.new_member(pool, actor, placement))
                        self._joiner.join(joined[-1], pool, deadline)
            for member in joined:
                self._hold(member, deadline)
            self._tell(changed, joined, deadline)
        except BaseException:
            self._let_leave(joined)
            if self._mailbox.is_closed:
                raise self._session.closed_error() from None
            raise
        return joined

    def _hold(self, member: Member, deadline: Deadline) -> None:
        """It must hear of a pause before it gets any call."""
        holds, slow = self._session.supervisor.holds, SlowWait("a new replica", deadline.left())
        while holds and member.id in self._roster.members and not holds.catch_up(member.id):
            if self._mailbox.is_closed:
                return
            slow.seconds_left(f"{member.peer.description} to answer")

    def _enable(self, changed: Collection[int], joined: list[Member]) -> None:
        for member in joined:
            member.has_served = True
        members = [one for one in (*self._enabled, *joined) if one.id in self._roster.members]
        kept = [one for one in members if self._is_wanted(self._pool_of(one).replicas, one.actor)]
        self._enabled = kept
        try:
            self._tell(changed, (), Deadline(None))
        finally:
            self._let_leave([one for one in members if one not in kept])

    def _let_leave(self, members: list[Member]) -> None:
        """The driver has heard of all the calls that they will ever get."""
        for member in members:
            member.is_leaving = True
        self._session.supervisor.with_reactor(partial(self._roster.see_off, members))

    def _tell(self, changed: Collection[int], joined: Sequence[Member], deadline: Deadline) -> None:
        """Tell the new members, and the choosers for these Replicas, which members take calls. It
        returns once they have acted on that."""
        mailbox, number, members = self._mailbox, next(self._rounds), self._roster.members
        enabled = tuple(member.id for member in self._enabled)
        told = {pool.chooser for pool in self._pools if pool.replicas in changed}
        awaited = {party for party in self._joiner.actors if party in told}
        awaited |= {process for process, one in members.copy().items() if one.pool in told}
        choosers = {pool.chooser for pool in self._pools}
        awaited |= {member.id for member in joined if member.pool in choosers}
        for process in awaited:
            mailbox.notice(process, msgpack.packb((protocol.MEMBERS, number, enabled)))
        mailbox.enable(enabled)

        def is_answered() -> bool:
            while mailbox.events:
                answered, process = msgpack.unpackb(mailbox.events.pop()[0])
                awaited.difference_update([process] if answered == number else ())
            return not any(one in members or one in self._joiner.actors for one in awaited)

        slow = SlowWait("a change of replicas", deadline.left())
        who = "an actor that chooses replicas, which is still running a step"
        while wait((Until(mailbox, is_answered),), slow.seconds_left(who)) is None:
            pass
        if mailbox.is_closed:
            raise self._session.closed_error()
