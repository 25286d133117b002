"""Brings one replica into a running graph, with a lane to each process that it talks to."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from .....channels._native._core import wait
from .....channels.arguments import Deadline
from .....channels.control.descriptors import naming_limits
from .....channels.platform import Placement, current_host
from .....channels.waiting import SlowWait
from ....compiler.flow import DRIVER
from ....compiler.lanes import MEMBER, OTHER, LanePlan, plan_lane
from ....compiler.mailbox import Pool
from ....settings import Settings
from ... import preflight
from ...assignment import Assignment, Membership, this_driver
from ...cluster import Cluster
from ...keys import hash_key
from ...lanes import Lane, LaneEnd
from ...worker import graph_worker
from ..hosts import Allocation, allocate
from ..peers import Peer
from ..unordered.execution import Until
from .handout import Handout
from .roster import Member
from .session import ReplicatedSession

#: How long the news of a death may lag behind a call that has failed for it.
_NEWS_SECONDS = 1.0
#: Between two looks at a communicator that is being built, at first and at most.
_POLL_SECONDS = 0.002, 0.1
#: A ticket has 24 bits for the id of its chooser.
_MAX_MEMBERS = 16_000_000


class Joiner:
    """For one thread at a time, which Ctrl-C cannot reach."""

    def __init__(
        self,
        session: ReplicatedSession,
        cluster: Cluster,
        settings: Settings,
        registration: preflight.Registration,
        actors: Mapping[int, tuple[Any, Placement]],
        assign: Callable[[Member, LaneEnd], Assignment],
    ) -> None:
        """`actors` is by party, and leaves out the pools."""
        self.session, self.plan, self.cluster, self.actors = session, session.plan, cluster, actors
        self._settings, self._registration, self._assign = settings, registration, assign
        self._roster, self._mailbox = session.roster, session.mailbox
        self._ids = itertools.count(len(self.plan.actors) + 1)

    def locate(self, actors: Sequence[tuple[Any, str]], timeout: float | None) -> list[Placement]:
        """For any thread. Each actor comes with its name."""
        calls = [(actor, name, (self._registration,)) for actor, name in actors]
        return self.cluster.call(preflight.locate, calls, timeout)

    def new_member(self, pool: Pool, actor: Any, placement: Placement) -> Member:
        name = self.plan.actors[pool.party - 1].name
        host = int(placement.machine != current_host().placement().machine)
        peer = Peer.of(self.cluster, actor, name, placement, host)
        if (number := next(self._ids)) >= _MAX_MEMBERS:
            raise RuntimeError(
                f"{_MAX_MEMBERS:,} replicas have joined this graph; compile it again"
            )
        return Member(number, pool.party, actor, placement, peer, hash_key(peer.id))

    @naming_limits()
    def join(self, member: Member, pool: Pool, deadline: Deadline) -> None:
        self._join_driver(member, deadline)
        for party in pool.neighbours:
            if party in self.actors:
                self._connect(member, party, None, deadline)
        for other in self.neighbours(pool):
            try:
                self._connect(member, other.pool, other, deadline)
            except Exception:
                if not self._is_about_to_go(other):
                    raise

    def neighbours(self, pool: Pool) -> list[Member]:
        """For any thread: the members that a new one of this pool needs lanes to."""
        assert self.plan.dataflow is not None
        # One that is leaving, and may be stuck, is out of reach of choices that are yet to be made.
        later = {
            other.party
            for other in self.plan.dataflow.pools
            if other.chooser == pool.party or other.chooser == pool.chooser == DRIVER
        }
        members = (
            one for one in self._roster.members.copy().values() if one.pool in pool.neighbours
        )
        return [one for one in members if not (one.is_leaving and one.pool in later)]

    def _is_about_to_go(self, member: Member) -> bool:
        has_gone = Until(self._mailbox, lambda: member.id not in self._roster.members)
        return wait((has_gone,), _NEWS_SECONDS) is not None and not self._mailbox.is_closed

    def _allocate(
        self, plan: LanePlan, call: Any, leftovers: ExitStack, has_driver: bool
    ) -> Allocation:
        settings = self._settings
        return allocate(plan.routes, plan.hosts, settings, call, leftovers, has_driver)

    def _caller(self, actors: Mapping[int, tuple[Any, int]], deadline: Deadline) -> Any:
        """`actors` has a handle and its party in the graph's plan, by its party in the lane."""

        def call(function: Callable[..., Any], arguments: Mapping[int, Any]) -> list[Any]:
            names = self.plan.actors
            calls = [(actors[p][0], names[actors[p][1] - 1].name, a) for p, a in arguments.items()]
            return self.cluster.call(function, calls, deadline.left()) if calls else []

        return call

    def _join_driver(self, member: Member, deadline: Deadline) -> None:
        session, roster = self.session, self._roster
        placements = current_host().placement(), member.placement
        plan = plan_lane(self.plan, member.pool, DRIVER, placements)
        call = self._caller({MEMBER: (member.actor, member.pool)}, deadline)
        with ExitStack() as leftovers:
            allocation = self._allocate(plan, call, leftovers, True)
            own = allocation.descriptors.pop(DRIVER)
            handout = Handout(allocation.descriptors, partial(roster.connect, member))
            leftovers.callback(handout.close)
            end = partial(self._end, plan, allocation, handout)
            lane, is_added = Lane(end(DRIVER, member.id, member), own, session.mesh), False
            try:
                is_added = handout.run(lambda: roster.add(member, lane, handout.reactor))
            finally:
                if not is_added and member.lane is None:
                    lane.close()
            if not is_added:
                raise session.closed_error()
            assignment = self._assign(member, end(MEMBER, DRIVER, None))
            (joined,) = call(graph_worker.join, {MEMBER: (assignment,)})
        if joined is None:
            raise ConnectionAbortedError(f"{member.peer.description} could not join the graph")
        session.supervisor.note_joined(member.id, joined.counters, joined.profiler)

    def _connect(
        self, member: Member, party: int, other: Member | None, deadline: Deadline
    ) -> None:
        """To the actor that is this party, or to a member of it."""
        process = party if other is None else other.id
        actor, placement = self.actors[party] if other is None else (other.actor, other.placement)
        placements = current_host().placement(), member.placement, placement
        plan = plan_lane(self.plan, member.pool, party, placements)
        call = self._caller({MEMBER: (member.actor, member.pool), OTHER: (actor, party)}, deadline)
        membership = self._prepare_group(plan, call, {MEMBER: member.actor, OTHER: actor})
        with ExitStack() as leftovers:
            allocation = self._allocate(plan, call, leftovers, False)
            handout = Handout(allocation.descriptors)
            leftovers.callback(handout.close)
            end, place = (
                partial(self._end, plan, allocation, handout),
                (this_driver(), self.session.result_table.id),
            )
            own, theirs = (*place, member.id), (*place, process)
            arguments = {
                MEMBER: (own, end(MEMBER, process, other), membership),
                OTHER: (theirs, end(OTHER, member.id, member), membership),
            }
            is_added = all(call(graph_worker.add_lane, arguments))
        ends = {MEMBER: (own, process), OTHER: (theirs, member.id)}
        if not is_added or (membership and not self._await_group(member, call, ends, deadline)):
            raise ConnectionAbortedError(f"{member.peer.description} could not join the graph")

    def _prepare_group(
        self, plan: LanePlan, call: Any, actors: Mapping[int, Any]
    ) -> Membership | None:
        if (group := plan.group) is None:
            return None
        network = self._settings.port_range, self._settings.peer_timeout
        arguments = {p: (self._registration, p, [(group, None)], *network) for p in group.members}
        comm_id = call(preflight.prepare_groups, arguments)[0][group.id]
        return Membership(group, [actors[party] for party in group.members], comm_id, None)

    def _await_group(
        self, member: Member, call: Any, ends: Mapping[int, Any], deadline: Deadline
    ) -> bool:
        """Returns False if either end has left the graph."""
        slow, (pause, longest) = SlowWait("a new replica", deadline.left()), _POLL_SECONDS
        awaited = f"a communicator that is still being built for {member.peer.description}"
        while not all(answers := call(graph_worker.is_lane_ready, ends)):
            if None in answers:
                return False
            time.sleep(min(pause, slow.seconds_left(awaited)))
            pause = min(2 * pause, longest)
        return True

    def _end(
        self,
        plan: LanePlan,
        allocation: Allocation,
        handout: Handout,
        own: int,
        process: int,
        member: Member | None,
    ) -> LaneEnd:
        """For the lane's party `own`. The other end is that process, which may be a member."""
        leader, spec = allocation.leaders.get(own, handout.address), allocation.specs[own]
        pool, seed = (0, 0) if member is None else (member.pool, member.seed)
        return LaneEnd(plan, spec, leader, self.session.mesh.namespace, process, pool, seed)
