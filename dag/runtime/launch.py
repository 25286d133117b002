"""Takes a traced graph to a running Session: locate the actors, plan, allocate, and join."""

import os
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...channels.arguments import Deadline
from ...channels.codec import Bundle
from ...channels.control.descriptors import naming_limits
from ...channels.host import Placement, current_host
from ...channels.shm.mesh import Mesh, Share, provision
from ..compiler import Bindings, Flow, Plan, Sizing, make_plan
from ..compiler.flow import DRIVER
from ..errors import CompileError
from ..nodes import ClassNode
from ..nodes.base import refusing_nodes
from ..settings import Settings
from . import member
from .cluster import Cluster
from .session import Session
from .supervisor import Peer

_PROCESS = uuid.uuid4().hex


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
        try:
            session, shares = self._allocate(plan)
            session.supervisor.start()
            calls = [
                (actor, name, (self._assign(plan, session, shares[party]),))
                for party, (actor, name) in enumerate(self._named_actors(), start=1)
            ]
            joined = self._cluster.call(member.join, calls, deadline.left())
            if session.supervisor.ending is not None or not all(joined):
                raise session.ending()
            return plan, session
        except BaseException:
            self.stop("the graph failed to start")
            raise

    def _named_actors(self) -> list[tuple[Any, str]]:
        return list(zip(self._actors, self._flow.actors, strict=True))

    def _locate(self, timeout: float | None) -> list[Placement]:
        calls = [(actor, name, ()) for actor, name in self._named_actors()]
        return self._cluster.call(member.locate, calls, timeout)

    def has_same_processes(self, timeout: float | None) -> bool:
        return self._locate(timeout) == self._placements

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

    def _assign(self, plan: Plan, session: Session, share: Share) -> member.Assignment:
        actor = plan.actors[share.party - 1]
        return member.Assignment(
            driver=f"{_PROCESS}-{os.getpid()}",
            invitation=session.supervisor.invitation,
            share=share,
            plan=actor,
            channels={channel: plan.channels[channel] for channel in actor.channels()},
            constants=self._bundles[share.party],
            environment=self._cluster.environment,
        )


def _check_constant(constant: Any, user: str) -> None:
    try:
        Bundle.of(constant)
    except Exception as error:
        raise UnserializableConstant(
            f"a {type(constant).__name__} that is bound to {user} cannot be serialized: {error}. "
            "Bind a value that can be pickled, or create it inside the actor"
        ) from error
