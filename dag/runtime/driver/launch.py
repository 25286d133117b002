"""Takes a traced graph to a running Session: locate the actors, plan, allocate, and join."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from ....channels import ChannelTimeoutError
from ....channels.arguments import Deadline
from ....channels.codec import Bundle
from ....channels.codec.pickling import load_codecs
from ....channels.communicators.builtin import BuiltinCommunicator
from ....channels.control.descriptors import naming_limits
from ....channels.interrupts import is_interrupt
from ....channels.platform import Placement, current_host
from ....channels.transport.tcp.mesh import attach
from ....channels.waiting import SlowWait
from ...compiler import Bindings, Flow, Plan, Sizing, make_plan
from ...compiler.flow import DRIVER
from ...compiler.plan import ChannelPlan, GroupPlan
from ...errors import CompileError
from ...nodes import ClassNode
from ...nodes.base import refusing_nodes
from ...settings import TORCH_PROFILER, Settings
from .. import preflight
from ..assignment import Assignment, Membership, this_driver
from ..cluster import Cluster
from ..worker import graph_worker
from .hosts import Allocation, allocate
from .session import Session
from .supervisor import Peer, Supervisor
from .unordered.session import UnorderedSession

#: How long teardown waits for torch's profiler to write its trace.
_TORCH_TRACE_SECONDS = 120.0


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
        self._actors: list[Any] = []
        self._bundles: list[Bundle] = []
        self._placements: list[Placement] = []
        self._session: Session | None = None
        #: Whether this process is one of the actors.
        self.includes_driver = False
        self._registration = preflight.Registration.of_this_process(flow.may_use_accelerators())

    @naming_limits()
    def launch(self, timeout: float | None = None) -> Session:
        """If it raises, nothing stays allocated, apart from the actors that `release` ends."""
        deadline = Deadline(timeout)
        load_codecs()
        self._actors = [self._cluster.actor_for(target) for target in self._bindings.actors]
        self._placements = self._locate(timeout)
        self._check_lockstep()
        sizing = Sizing(self._settings.max_inflight_executions, self._settings.buffer_size_bytes)
        placements = [current_host().placement(), *self._placements]
        here, *others = ((one.machine, one.pid) for one in placements)
        self.includes_driver = here in others
        plan = make_plan(self._flow, placements, sizing)
        if not self._bundles:
            wanted = [plan.driver.constants, *(actor.constants.values() for actor in plan.actors)]
            self._bundles = [self._bundle(indexes) for indexes in wanted]
        memberships = self._prepare_groups(plan, deadline)
        leftovers = ExitStack()
        try:
            allocation = allocate(plan, self._settings, partial(self._call, deadline), leftovers)
            session = self._open_session(plan, allocation, placements)
            neighbours = session.supervisor.start()
            joined = self._join(session, allocation, memberships, deadline)
            leftovers.close()  # now, as they would hide a death
            if joined and plan.groups:
                _wait_for_groups(plan, session.supervisor, deadline)
            _wait_for_warm_ups(neighbours, deadline)
            if session.supervisor.close_reason is not None or not joined:
                raise session.closed_error()
            return session
        except BaseException:
            with leftovers:  # after the supervisor, which hands out their descriptors
                self.close("the graph failed to start")
            raise

    def _join(
        self,
        session: Session,
        allocation: Allocation,
        memberships: dict[int, list[Membership]],
        deadline: Deadline,
    ) -> bool:
        ends = _channels_by_party(session.plan)
        assignments = {
            party: (self._assign(session, allocation, party, ends, memberships),)
            for party in range(1, len(self._actors) + 1)
        }
        answers = self._call(deadline, graph_worker.join, assignments)
        for party, joined in zip(assignments, answers, strict=True):
            if joined is not None:
                session.observer.counter_files[party] = joined.counters
                if joined.profiler == TORCH_PROFILER:
                    session.supervisor.extra_stop_seconds = _TORCH_TRACE_SECONDS
        return None not in answers

    def _call(
        self, deadline: Deadline, function: Callable[..., Any], arguments: Mapping[int, Any]
    ) -> list[Any]:
        """`arguments` is by party."""
        calls = [(self._actors[p - 1], self._flow.actors[p - 1], a) for p, a in arguments.items()]
        return self._cluster.call(function, calls, deadline.left()) if calls else []

    def _named_actors(self) -> list[tuple[Any, str]]:
        return list(zip(self._actors, self._flow.actors, strict=True))

    def _locate(self, timeout: float | None) -> list[Placement]:
        calls = [(actor, name, (self._registration,)) for actor, name in self._named_actors()]
        return self._cluster.call(preflight.locate, calls, timeout)

    def _check_lockstep(self) -> None:
        """Their steps may call each other, which needs an order that nothing else gives them."""
        flow, places = self._flow, enumerate(self._placements, start=1)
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
            actors = [self._actors[party - 1] for party in group.members]
            for party in group.members:
                memberships[party].append(Membership(group, actors, ids.get(group.id), given))
        return memberships

    def has_same_processes(self, timeout: float | None) -> bool:
        pairs = zip(self._locate(timeout), self._placements, strict=True)
        return all((now.machine, now.pid) == (then.machine, then.pid) for now, then in pairs)

    def processes(self) -> dict[str, tuple[object, int]]:
        """By actor id: the machine and pid that the last launch found."""
        pairs = zip(self._actors, self._placements, strict=False)  # no actors after `release`
        return {self._cluster.identify(actor): (at.machine, at.pid) for actor, at in pairs}

    def actors_with(self, ids: Iterable[str]) -> list[Any]:
        by_id = {self._cluster.identify(actor): actor for actor in self._actors}
        return [by_id[one] for one in ids if one in by_id]

    def close(self, reason: str) -> None:
        if self._session is not None:
            self._session.supervisor.close(reason)
            self._session.supervisor.wait_until_stopped()

    def release(self, kill_actors: bool) -> None:
        """Let go of the actors, for good."""
        self._cluster.release(self._actors if kill_actors else ())
        self._bindings, self._actors, self._bundles = Bindings(), [], []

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
        peers: dict[int, Peer] = {}
        cluster = self._cluster
        for (actor, name), place in zip(self._named_actors(), self._placements, strict=True):
            actor_id = cluster.identify(actor)
            description = f"{name} (pid {place.pid} on {place.address}, actor id {actor_id})"
            party, process = len(peers) + 1, (place.pid, place.pid_space)
            let_exit, wake = partial(cluster.let_exit, actor), partial(cluster.wake, actor)
            peers[party] = Peer(actor_id, description, let_exit, wake, plan.hosts[party], process)
        return peers

    def _open_session(
        self, plan: Plan, allocation: Allocation, placements: list[Placement]
    ) -> Session:
        peers, descriptors = self._peers(plan), allocation.descriptors
        routes = [channel.route for channel in plan.channels]
        with ExitStack() as on_error:
            mesh = attach(allocation.specs[DRIVER], descriptors.pop(DRIVER), routes)
            on_error.callback(mesh.close)
            on_error.callback(mesh.leave)
            session = (Session if plan.dataflow is None else UnorderedSession)(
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

    def _assign(
        self,
        session: Session,
        allocation: Allocation,
        party: int,
        ends: dict[int, dict[int, ChannelPlan]],
        memberships: dict[int, list[Membership]],
    ) -> Assignment:
        plan = session.plan
        groups = [m.plan.members for m in memberships[party] if m.plan.header_channels]
        return Assignment(
            driver=this_driver(),
            graph_id=session.result_table.id,
            leader=allocation.leaders.get(party, session.supervisor.address),
            spec=allocation.specs[party],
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
        )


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
