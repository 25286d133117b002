"""Takes a traced graph to a running Session: locate the actors, plan, allocate, and join."""

import logging
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...channels import ChannelTimeoutError
from ...channels.arguments import Deadline
from ...channels.codec import Bundle
from ...channels.communicators.builtin import BuiltinCommunicator
from ...channels.control.descriptors import naming_limits
from ...channels.host import Placement, current_host
from ...channels.shm.mesh import Mesh, Share, provision
from ..compiler import Bindings, Flow, Plan, Sizing, make_plan
from ..compiler.flow import DRIVER
from ..compiler.plan import ChannelPlan, GroupPlan
from ..errors import CompileError
from ..nodes import ClassNode
from ..nodes.base import refusing_nodes
from ..settings import Settings
from . import member, survey
from .assignment import Assignment
from .cluster import Cluster
from .devices import Membership
from .session import Session
from .supervisor import Peer

FIRST_WARNING_SECONDS = 30.0

_PROCESS = uuid.uuid4().hex
_logger = logging.getLogger("tensorwire")


class UnserializableConstant(CompileError, TypeError):
    """Ray raises TypeError here."""


class Launcher:
    """Can launch again, on the same actors, after a session has ended."""

    def __init__(
        self, flow: Flow, bindings: Bindings, settings: Settings, cluster: Cluster
    ) -> None:
        self._flow = flow
        self._bindings = bindings
        self._settings = settings
        self._cluster = cluster
        self._actors: list[Any] = []
        self._bundles: list[Bundle] = []
        self._placements: list[Placement] = []
        self._session: Session | None = None
        self._registration = survey.Registration.of_this_process(flow.may_use_accelerators())

    @naming_limits()
    def launch(self, timeout: float | None = None) -> tuple[Plan, Session]:
        """If it raises, nothing stays allocated, apart from the actors that `release` ends."""
        deadline = Deadline(timeout)
        self._actors = [self._cluster.actor_for(target) for target in self._bindings.actors]
        self._placements = self._locate(timeout)
        sizing = Sizing(self._settings.max_inflight_executions, self._settings.buffer_size_bytes)
        plan = make_plan(self._flow, [current_host().placement(), *self._placements], sizing)
        if not self._bundles:
            wanted = [plan.driver.constants, *(actor.constants.values() for actor in plan.actors)]
            self._bundles = [self._bundle(indexes) for indexes in wanted]
        memberships = self._prepare_groups(plan, deadline)
        try:
            session, shares = self._allocate(plan)
            session.supervisor.start()
            channels = _channels_by_party(plan)
            calls = []
            for party, (actor, name) in enumerate(self._named_actors(), start=1):
                own = shares[party], channels[party], memberships[party]
                calls.append((actor, name, (self._assign(plan, session, *own),)))
            joined = all(self._cluster.call(member.join, calls, deadline.left()))
            if joined and plan.groups:
                _wait_for_groups(plan, session, deadline)
            if session.supervisor.ending is not None or not joined:
                raise session.ending()
            return plan, session
        except BaseException:
            self.stop("the graph failed to start")
            raise

    def _named_actors(self) -> list[tuple[Any, str]]:
        return list(zip(self._actors, self._flow.actors, strict=True))

    def _locate(self, timeout: float | None) -> list[Placement]:
        calls = [(actor, name, (self._registration,)) for actor, name in self._named_actors()]
        return self._cluster.call(survey.locate, calls, timeout)

    def _prepare_groups(self, plan: Plan, deadline: Deadline) -> dict[int, list[Membership]]:
        instances = [
            None if group.given is None else self._bindings.communicators[group.given]
            for group in plan.groups
        ]
        asked: dict[int, list[tuple[GroupPlan, type | None]]] = defaultdict(list)
        for group, given in zip(plan.groups, instances, strict=True):
            if given is None or isinstance(given, BuiltinCommunicator):
                for party in group.members:
                    asked[party].append((group, None if given is None else type(given)))
        named = self._named_actors()
        calls = [(*named[p - 1], (self._registration, p, groups)) for p, groups in asked.items()]
        answers = self._cluster.call(survey.prepare_groups, calls, deadline.left()) if calls else []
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

    def stop(self, reason: str) -> None:
        if self._session is not None:
            self._session.supervisor.request_stop(reason)
            self._session.supervisor.wait_until_stopped()

    def retire(self) -> None:
        """Safe in a finalizer. Actors that we made end when the supervisor drops their handles."""
        if self._session is not None:
            self._session.supervisor.retire()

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

    def _peers(self) -> dict[int, Peer]:
        peers: dict[int, Peer] = {}
        for (actor, name), place in zip(self._named_actors(), self._placements, strict=True):
            actor_id = self._cluster.identify(actor)
            description = f"{name} (pid {place.pid} on {place.address}, actor id {actor_id})"
            peers[len(peers) + 1] = Peer(
                actor_id, description, partial(self._cluster.let_exit, actor)
            )
        return peers

    def _allocate(self, plan: Plan) -> tuple[Session, dict[int, Share]]:
        peers = self._peers()
        routes = [channel.route for channel in plan.channels]
        with ExitStack() as on_error:
            provisions = provision(routes, DRIVER, uuid.uuid4().hex, on_error)
            descriptors = {party: provisions[party][1] for party in peers}
            mesh = Mesh(*provisions[DRIVER])
            on_error.callback(mesh.leave)
            session = Session(plan, self._settings, self._bundles[0], mesh, peers, descriptors)
            # From here on, `stop` cleans up.
            self._session = session
            on_error.pop_all()
        return session, {party: share for party, (share, _) in provisions.items()}

    def _assign(
        self,
        plan: Plan,
        session: Session,
        share: Share,
        channels: dict[int, ChannelPlan],
        memberships: list[Membership],
    ) -> Assignment:
        voters = [m.plan.members for m in memberships if m.plan.ballots]
        return Assignment(
            driver=f"{_PROCESS}-{os.getpid()}",
            invitation=session.supervisor.invitation,
            share=share,
            plan=plan.actors[share.party - 1],
            channels=channels,
            constants=self._bundles[share.party],
            environment=self._cluster.environment,
            registration=self._registration,
            memberships=memberships,
            names={party: plan.party_name(party) for party in {share.party}.union(*voters)},
            overlap_gpu_communication=self._settings.overlap_gpu_communication,
        )


def _channels_by_party(plan: Plan) -> dict[int, dict[int, ChannelPlan]]:
    channels: dict[int, dict[int, ChannelPlan]] = defaultdict(dict)
    for channel in plan.channels:
        for party in (channel.route.writer, *channel.route.readers):
            channels[party][channel.route.id] = channel
    return channels


def _wait_for_groups(plan: Plan, session: Session, deadline: Deadline) -> None:
    supervisor, start, patience = session.supervisor, time.monotonic(), FIRST_WARNING_SECONDS
    while not supervisor.settled.wait(deadline.left_up_to(0.1)):  # in slices, to notice Ctrl-C
        waited = time.monotonic() - start
        if deadline.passed or waited >= patience:
            names = ", ".join(map(plan.party_name, sorted(supervisor.unready)))
            news = f"after {waited:.0f} s, communicators are still being built in {names}"
            if deadline.passed:
                raise ChannelTimeoutError(news)
            _logger.warning("A graph has not started: %s.", news)
            patience *= 2


def _check_constant(constant: Any, user: str) -> None:
    try:
        Bundle.of(constant)
    except Exception as error:
        raise UnserializableConstant(
            f"a {type(constant).__name__} that is bound to {user} cannot be serialized: {error}. "
            "Bind a value that can be pickled, or create it inside the actor"
        ) from error
