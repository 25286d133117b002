"""Takes a traced graph to a running Session: locate the actors, plan, allocate, and join."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ....channels import ChannelTimeoutError
from ....channels._native._core import call_lending_actor
from ....channels.arguments import Deadline
from ....channels.codec import Bundle
from ....channels.codec.pickling import load_codecs
from ....channels.communicators.builtin import BuiltinCommunicator
from ....channels.control.descriptors import naming_limits
from ....channels.control.rendezvous import LeaderAddress
from ....channels.interrupts import is_interrupt
from ....channels.platform import Placement, current_host
from ....channels.transport.tcp.host_setup import EndpointSpec
from ....channels.transport.tcp.mesh import attach
from ....channels.waiting import Event, SlowWait
from ...compiler import Bindings, Flow, Plan, Sizing, make_plan
from ...compiler.flow import DRIVER
from ...compiler.plan import ChannelPlan, GroupPlan
from ...errors import CompileError, GraphClosedError
from ...nodes import ClassNode
from ...nodes.base import refusing_nodes
from ...nodes.replicas import Replicas, check_actors
from ...settings import Settings
from .. import preflight
from ..assignment import Assignment, Membership, this_driver
from ..cluster import Cluster
from ..lanes import LaneEnd
from ..worker import graph_worker
from . import threads
from .hosts import Allocation, allocate
from .peers import Peer
from .replicas.joiner import Joiner
from .replicas.roster import Member
from .replicas.scaler import Scaler
from .replicas.session import ReplicatedSession
from .session import Session
from .supervisor import Supervisor
from .unordered.session import UnorderedSession


class UnserializableConstant(CompileError, TypeError):
    """Ray raises TypeError here."""


class Launcher:
    """Can launch again, on the same actors, after a session has ended."""

    def __init__(
        self, flow: Flow, bindings: Bindings, settings: Settings, cluster: Cluster
    ) -> None:
        self.graph_id = uuid.uuid4().hex
        self._flow = flow
        self._bindings = bindings
        self._settings = settings
        self._cluster = cluster
        #: These two are by party, and leave out the pools.
        self._actors: dict[int, Any] = {}
        self._bundles: list[Bundle] = []
        self._placements: dict[int, Placement] = {}
        #: The actors of each Replicas, as they were last set.
        self._replicas: list[Sequence[Any]] = [one._actors for one in bindings.replicas]
        self._scaler: Scaler | None = None
        self._session: Session | None = None
        #: Whether this process is one of the actors.
        self.includes_driver = False
        self._registration = preflight.Registration.of_this_process(flow.may_use_accelerators())

    @naming_limits()
    def launch(self, timeout: float | None = None) -> Session:
        """If it raises, nothing stays allocated, apart from the actors that `release` ends."""
        deadline = Deadline(timeout)
        load_codecs()
        targets, is_first = enumerate(self._bindings.actors, start=1), self._session is None
        pools, actor_for = self._flow.pools, self._cluster.actor_for
        self._actors = {party: actor_for(one) for party, one in targets if party not in pools}
        self._placements = self._locate(timeout)
        self._check_lockstep()
        sizing = Sizing(self._settings.max_inflight_executions, self._settings.buffer_size_bytes)
        home = current_host().placement()  # a pool has no place, so it counts as here
        placements = [self._placements.get(p, home) for p in range(len(self._flow.actors) + 1)]
        self.includes_driver = any(map(_is_here, self._placements.values()))
        plan = make_plan(self._flow, placements, sizing)
        if not self._bundles:
            wanted = [plan.driver.constants, *(actor.constants.values() for actor in plan.actors)]
            self._bundles = [self._bundle(indexes) for indexes in wanted]
        memberships = self._prepare_groups(plan, deadline)
        leftovers = ExitStack()
        try:
            routes = [channel.route for channel in plan.channels if not channel.has_lanes]
            call = partial(self._call, deadline)
            allocation = allocate(routes, plan.hosts, self._settings, call, leftovers)
            for party in pools:
                del allocation.descriptors[party]
            session = self._open_session(plan, allocation, placements)
            neighbours = session.supervisor.start()
            joined = self._join(session, allocation, memberships, deadline)
            leftovers.close()  # now, as they would hide a death
            if joined and plan.groups:
                _wait_for_groups(plan, session.supervisor, deadline)
            _wait_for_warm_ups(neighbours, deadline)
            if session.supervisor.close_reason is not None or not joined:
                raise session.closed_error()
            if isinstance(session, ReplicatedSession):
                self._start_replicas(session, deadline, is_first)
            return session
        except BaseException:
            with leftovers:  # after the supervisor, which hands out their descriptors
                self.close("the graph failed to start")
            raise

    def _start_replicas(
        self, session: ReplicatedSession, deadline: Deadline, is_first: bool
    ) -> None:
        actors = {party: (actor, self._placements[party]) for party, actor in self._actors.items()}
        assign = partial(self._assign_replica, session, _channels_by_party(session.plan))
        parts = session, self._cluster, self._settings, self._registration, actors, assign
        self._scaler = scaler = Scaler(Joiner(*parts), self._replicas)
        _in_thread(partial(scaler.start, deadline, may_lack=not is_first))
        members = session.roster.members.copy().values()
        self.includes_driver |= any(_is_here(member.placement) for member in members)

    def set_replicas(
        self, replicas: Replicas, actors: Iterable[Any], timeout: float | None
    ) -> None:
        if not isinstance(replicas, Replicas):
            raise TypeError(f"set_replicas() takes a Replicas first, not {replicas!r}")
        listed = check_actors(actors, "set_replicas()")
        if (session := self._session) is None or session.supervisor.close_reason is not None:
            raise (
                GraphClosedError("the graph has stopped")
                if session is None
                else session.closed_error()
            )
        if self._scaler is None or replicas not in self._bindings.replicas:
            raise ValueError(f"no step of this graph is bound on {replicas!r}")
        replicas._check(listed, replicas._bound)
        number, scaler, wanted = (
            self._bindings.replicas.index(replicas),
            self._scaler,
            self._replicas,
        )

        def change() -> None:
            scaler.change({number: listed}, Deadline(timeout))
            replicas._actors = tuple(wanted[number])  # or its handles would keep the old ones alive

        _in_thread(change)

    def count_replica_calls(self) -> int:
        """How many executions keep the replicas busy, with as many again behind a slow one."""
        dataflow = self._session and self._session.plan.dataflow
        pools = dataflow.pools if dataflow and self._replicas else ()
        return sum(2 * max(pool.limit, 1) * len(self._replicas[pool.replicas]) for pool in pools)

    def _join(
        self,
        session: Session,
        allocation: Allocation,
        memberships: dict[int, list[Membership]],
        deadline: Deadline,
    ) -> bool:
        ends = _channels_by_party(session.plan)
        assignments = {
            party: (
                self._assign(
                    session,
                    allocation.leaders.get(party, session.supervisor.address),
                    allocation.specs[party],
                    party,
                    ends,
                    memberships,
                ),
            )
            for party in self._actors
        }
        answers = self._call(deadline, graph_worker.join, assignments)
        for party, joined in zip(assignments, answers, strict=True):
            if joined is not None:
                session.supervisor.note_joined(party, joined.counters, joined.profiler)
        return None not in answers

    def _call(
        self, deadline: Deadline, function: Callable[..., Any], arguments: Mapping[int, Any]
    ) -> list[Any]:
        """`arguments` is by party."""
        calls = [(self._actors[p], self._flow.actors[p - 1], a) for p, a in arguments.items()]
        return self._cluster.call(function, calls, deadline.left()) if calls else []

    def _locate(self, timeout: float | None) -> dict[int, Placement]:
        arguments = dict.fromkeys(self._actors, (self._registration,))
        answers = self._call(Deadline(timeout), preflight.locate, arguments)
        return dict(zip(arguments, answers, strict=True))

    def _check_lockstep(self) -> None:
        """Their steps may call each other, which needs an order that nothing else gives them."""
        flow, places = self._flow, self._placements.items()
        names = [f"{flow.actors[party - 1]}#{party}" for party, at in places if at.is_in_group]
        if names[1:] and not (flow.is_ordered or flow.has_lockstep):
            raise CompileError(
                f"{names[0]} and {names[1]} are in a torch.distributed or named group, and in an "
                "unordered graph they could run their steps in different orders. Pass the steps "
                "that use the group to lockstep(), or call lockstep([]) if there are none"
            )

    def _prepare_groups(self, plan: Plan, deadline: Deadline) -> dict[int, list[Membership]]:
        bound = self._bindings.communicators
        instances = [None if group.given is None else bound[group.given] for group in plan.groups]
        asked: dict[int, list[tuple[GroupPlan, type | None]]] = defaultdict(list)
        for group, given in zip(plan.groups, instances, strict=True):
            if given is None or isinstance(given, BuiltinCommunicator):
                for party in group.members:
                    asked[party].append((group, None if given is None else type(given)))
        network = self._settings.port_range, self._settings.peer_timeout
        arguments = {p: (self._registration, p, own, *network) for p, own in asked.items()}
        answers = self._call(deadline, preflight.prepare_groups, arguments)
        ids = {group: comm_id for answer in answers for group, comm_id in answer.items()}
        memberships = defaultdict(list)
        for group, given in zip(plan.groups, instances, strict=True):
            actors = [self._actors[party] for party in group.members]
            for party in group.members:
                memberships[party].append(Membership(group, actors, ids.get(group.id), given))
        return memberships

    def has_same_processes(self, timeout: float | None) -> bool:
        pairs = zip(self._locate(timeout).values(), self._placements.values(), strict=True)
        return all((now.machine, now.pid) == (then.machine, then.pid) for now, then in pairs)

    def processes(self) -> dict[str, tuple[object, int]]:
        """By actor id: the machine and pid that the last launch found."""
        pairs = ((actor, self._placements[party]) for party, actor in self._actors.copy().items())
        return {self._cluster.identify(actor): (at.machine, at.pid) for actor, at in pairs}

    def actors(self) -> list[Any]:
        return [*self._actors.values(), *(actor for own in self._replicas for actor in own)]

    def actors_with(self, ids: Iterable[str]) -> list[Any]:
        by_id = {self._cluster.identify(actor): actor for actor in self._actors.values()}
        return [by_id[one] for one in ids if one in by_id]

    def close(self, reason: str) -> None:
        if self._session is not None:
            self._session.supervisor.close(reason)
            self._session.supervisor.wait_until_stopped()

    def release(self, kill_actors: bool) -> None:
        """Let go of the actors, for good."""
        self._cluster.release(self.actors() if kill_actors else ())
        self._bindings, self._actors, self._bundles = Bindings(), {}, []
        self._replicas, self._scaler = [], None

    def _bundle(self, indexes: Iterable[int]) -> Bundle:
        constants = {index: self._bindings.constants[index] for index in indexes}
        for index, constant in constants.items():
            if isinstance(constant, ClassNode):
                constants[index] = self._cluster.actor_for(constant)
        with refusing_nodes():
            try:
                return Bundle.of(list(constants.values()))
            except Exception:
                for index, constant in constants.items():
                    _check_constant(constant, self._bindings.users[index])
                raise

    def _peers(self, plan: Plan) -> dict[int, Peer]:
        names, places = self._flow.actors, self._placements
        return {
            party: Peer.of(self._cluster, actor, names[party - 1], places[party], plan.hosts[party])
            for party, actor in self._actors.items()
        }

    def _open_session(
        self, plan: Plan, allocation: Allocation, placements: list[Placement]
    ) -> Session:
        peers, descriptors = self._peers(plan), allocation.descriptors
        routes = [channel.route for channel in plan.channels if not channel.has_lanes]
        has_pools = bool(self._flow.pools)
        kind = Session if plan.dataflow is None else UnorderedSession
        with ExitStack() as on_error:
            mesh = attach(
                allocation.specs[DRIVER], descriptors.pop(DRIVER), routes, None, has_pools
            )
            on_error.callback(mesh.close)
            on_error.callback(mesh.leave)
            session = (ReplicatedSession if has_pools else kind)(
                self.graph_id,
                plan,
                self._settings,
                self._bundles[0],
                mesh,
                peers,
                descriptors,
                placements,
                self._cluster.call_beside,
            )
            # From here on, `close` cleans up.
            self._session = session
            on_error.pop_all()
        return session

    def _assign_replica(
        self,
        session: Session,
        ends: dict[int, dict[int, ChannelPlan]],
        member: Member,
        end: LaneEnd,
    ) -> Assignment:
        assignment = self._assign(
            session, end.leader, end.spec, member.pool, ends, defaultdict(list)
        )
        hosts, placement = end.plan.hosts, member.placement
        return replace(assignment, hosts=hosts, process=member.id, lane=end, placement=placement)

    def _assign(
        self,
        session: Session,
        leader: LeaderAddress,
        spec: EndpointSpec,
        party: int,
        ends: dict[int, dict[int, ChannelPlan]],
        memberships: dict[int, list[Membership]],
    ) -> Assignment:
        plan = session.plan
        groups = [m.plan.members for m in memberships[party] if m.plan.header_channels]
        return Assignment(
            driver=this_driver(),
            graph_id=session.result_table.id,
            leader=leader,
            spec=spec,
            hosts=plan.hosts,
            plan=plan.actors[party - 1],
            channels=ends[party],
            constants=self._bundles[party],
            environment=self._cluster.environment,
            registration=self._registration,
            memberships=memberships[party],
            warms_up=session.supervisor.warms_up,
            names={member: plan.party_name(member) for member in {party}.union(*groups)},
            overlap_gpu_communication=self._settings.overlap_gpu_communication,
            profiler=self._settings.profiler,
            dataflow=plan.dataflow,
            stream_buffer=(self._settings.stream_buffer_items, self._settings.stream_buffer_bytes),
            party=party,
            process=party,
        )


def _is_here(place: Placement) -> bool:
    here = current_host().placement()
    return (place.machine, place.pid) == (here.machine, here.pid)


def _in_thread(call: Callable[[], None]) -> None:
    """So that Ctrl-C ends only the wait, and leaves no replica half joined."""
    done, ended = threads.start("replicas", call), Event()
    done.add_done_callback(lambda _: ended.set())
    call_lending_actor(ended.wait)
    done.result()


def _channels_by_party(plan: Plan) -> dict[int, dict[int, ChannelPlan]]:
    ends: dict[int, dict[int, ChannelPlan]] = defaultdict(dict)
    for channel in plan.channels:
        for party in (channel.route.writer, *channel.route.readers):
            ends[party][channel.route.id] = channel
    return ends


def _wait_for_groups(plan: Plan, supervisor: Supervisor, deadline: Deadline) -> None:
    def awaited() -> str:
        names = plan.party_names(sorted(supervisor.unready))
        return f"communicators that are still being built in {names}"

    SlowWait("a graph", deadline.left()).until(supervisor.is_ready, awaited)


def _wait_for_warm_ups(neighbours: Iterable[Supervisor], deadline: Deadline) -> None:
    """Of graphs that other threads are compiling."""
    for other in neighbours:
        if other.warms_up and not other.is_ready.wait(deadline.left()):
            raise ChannelTimeoutError("another graph of these actors has not started")


def _check_constant(constant: Any, user: str) -> None:
    try:
        Bundle.of(constant)
    except Exception as error:
        if is_interrupt(error):
            raise
        raise UnserializableConstant(
            f"a {type(constant).__name__} that is bound to {user} cannot be serialized: {error}. "
            "Bind a value that can be pickled, or create it inside the actor"
        ) from error
