"""Builds and destroys one actor's communicators for one graph, or for one of its lanes.

A communicator may block in either, on its peers or for ever. So both happen on threads of their
own, and the actor's calls, its other graphs and its supervision all go on.
"""

import logging
import threading
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import permutations
from typing import Any

from ....channels.communicators.builtin import BuiltinCommunicator, abandoned
from ....channels.communicators.nccl.communicator import NcclCommunicator
from ....channels.transport.device.resources import Accelerator, GroupMember
from .. import protocol
from ..assignment import Membership
from ..preflight import communicator_class
from .thread_state import ThreadState

_logger = logging.getLogger("tensorwire")


class Devices:
    """The callbacks come on any thread."""

    def __init__(
        self,
        accelerator: Accelerator,
        party: int,
        memberships: Sequence[Membership],
        overlap: bool,
        warms_up: bool,
        on_failure: Callable[[BaseException, str, str], None],
        tell: Callable[[list[Any]], None],
        with_alltoall: Container[int] = (),
    ) -> None:
        """`tell` sends the driver a message. The last argument has the ids of groups."""
        self._tell, self._with_alltoall = tell, with_alltoall
        self.accelerator = accelerator
        self._party, self._memberships = party, memberships
        self._overlap, self._warms_up = overlap, warms_up
        self._on_failure = on_failure
        self._abandoned = threading.Event()
        self._lock = threading.Lock()
        self._built: list[Any] = []
        #: The given instance that is inside `initialize`, or has failed there.
        self._initializing: Any = None
        self._is_trimming = False
        accelerator.groups.update((member.plan.id, GroupMember()) for member in self._memberships)

    def build(self, may_begin: Callable[[], bool], on_ready: Callable[[], None]) -> None:
        """Call on the actor's own thread, whose device and stream the communicators get."""
        _start(partial(ThreadState().run, partial(self._build_all, may_begin, on_ready)), "setup")

    def _build_all(self, may_begin: Callable[[], bool], on_ready: Callable[[], None]) -> None:
        abandoned.set(self._abandoned)
        while not may_begin():
            if self._abandoned.wait(0.01):
                return
        # In the order of their ids on every member, as each may wait for all of its own.
        for membership in self._memberships:
            if self._abandoned.is_set():
                return
            try:
                with self.accelerator.selected():
                    self._build(membership)
            except BaseException as error:
                self._on_failure(error, membership.plan.name, "joining its group")
                return
        on_ready()

    def _build(self, membership: Membership) -> None:
        plan, communicator = membership.plan, membership.given
        rank = plan.members.index(self._party)
        if communicator is None:
            context = self.accelerator.context
            arguments = (len(plan.members), membership.comm_id, rank, list(membership.actors))
            kind = communicator_class(plan, context)
            communicator = kind(*arguments, context.current_stream(), self._overlap)
        else:
            if isinstance(communicator, BuiltinCommunicator):
                communicator = communicator.with_id(membership.comm_id, self._overlap)
            with self._lock:
                if self._abandoned.is_set():
                    return
                self._initializing = communicator
            communicator.initialize(rank)
        if not self._keep(communicator):
            return
        member = self.accelerator.groups[plan.id]
        member.communicator = communicator
        # One that wraps a group of its own has its own ranks. Ask only for those that we address.
        peers = {party for pair in plan.pairs if self._party in pair for party in pair}
        for party, actor in zip(plan.members, membership.actors, strict=True):
            if plan.header_channels or party in peers or not plan.pairs:
                member.ranks[party] = communicator.get_rank(actor)
        if isinstance(communicator, NcclCommunicator):
            communicator.waits_for_room = False
            communicator.report_aborts(lambda calls: self._tell([protocol.ABORTED, calls]))
            self.accelerator.pending.append(communicator.pending)
            self._tell([protocol.USES_NCCL])
        if isinstance(communicator, BuiltinCommunicator):
            communicator.on_failure = lambda error: self._on_failure(error, plan.name, "in transit")
            if self._warms_up:
                pairs = [(plan.members.index(w), plan.members.index(r)) for w, r in plan.pairs]
                if plan.id in self._with_alltoall:
                    pairs = list(permutations(range(len(plan.members)), 2))
                communicator.warm_up(pairs, collectives=bool(plan.header_channels))

    def _keep(self, communicator: Any) -> bool:
        with self._lock:
            self._initializing = None
            if not self._abandoned.is_set():
                self._built.append(communicator)
                return True
        _attempt(partial(self._destroy, communicator))
        return False

    def _destroy(self, communicator: Any) -> None:
        with ExitStack() as selection:
            with suppress(Exception):  # a device that has failed needs the abort most
                selection.enter_context(self.accelerator.selected())
            communicator.destroy()

    def _interrupt(self, communicator: Any) -> None:
        with suppress(Exception):  # it may not have made yet what `destroy` looks for
            self._destroy(communicator)

    def tick(self) -> None:
        trims = [end.trim for end in self.accelerator.ipc_ends if end.has_idle()]
        if trims and not self._is_trimming:
            self._is_trimming = True
            _in_parallel(trims, lambda: setattr(self, "_is_trimming", False))

    def destroy(self, then: Callable[[], None]) -> None:
        """Releases whoever waits inside a communicator. Aborting one may wait for another's
        kernels, so all go at once. Closing an IPC handle waits for all of them, so it goes last."""
        with self._lock:
            self._abandoned.set()
            built, self._built, self._memberships = self._built, [], ()
            unfinished, self._initializing = self._initializing, None
        calls: list[Callable[[], None]] = [partial(self._destroy, each) for each in built]
        if unfinished is not None:
            calls.append(partial(self._interrupt, unfinished))
        for end in (ends := self.accelerator.ipc_ends):
            end.stop()
        _in_parallel(calls, partial(_in_parallel, [end.close for end in ends], then))

    def release(self) -> None:
        """After `destroy`. IPC buffers are freed in the background, as their readers allow."""
        ends, self.accelerator.ipc_ends = self.accelerator.ipc_ends, []
        _in_parallel([end.release for end in ends], lambda: None)
        for member in self.accelerator.groups.values():
            member.communicator = None  # it holds actor handles, and so keeps the actors alive


def _start(target: Callable[[], None], job: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"tensorwire-{job}", daemon=True)
    thread.start()
    return thread


def _attempt(call: Callable[[], None]) -> None:
    try:
        call()
    except BaseException:
        _logger.exception("a compiled graph could not give up a communicator or device memory")


def _in_parallel(calls: Sequence[Callable[[], None]], then: Callable[[], None]) -> None:
    def run() -> None:
        for thread in [_start(partial(_attempt, call), "cleanup") for call in calls]:
            thread.join()
        then()

    if calls:
        _start(run, "cleanup")
    else:
        then()
