"""One actor's part in one graph, from joining to leaving."""

import logging
import os
import socket
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from ....channels import AcceleratorContext
from ....channels.arguments import Deadline
from ....channels.codec import Failure
from ....channels.codec.pickling import load_codecs
from ....channels.codec.references import expire
from ....channels.communicators.nccl.pending import PendingWork, when_all_finished
from ....channels.control.connection import Connection
from ....channels.control.descriptors import Descriptor, naming_limits
from ....channels.control.reactor import Reactor
from ....channels.control.rendezvous import connect
from ....channels.platform import current_host
from ....channels.platform.plain import has_exited
from ....channels.transport.device.resources import Accelerator
from ....channels.transport.device.types import IpcType
from ....channels.transport.shm.mesh import Mesh
from ....channels.transport.tcp.mesh import NetworkMesh, attach
from ....channels.waiting import Event
from ...compiler.flow import DRIVER
from ...compiler.plan import CollectiveOp
from ...errors import ActorUnusableError
from ...observe.readings import CounterFile
from .. import protocol
from ..assignment import Assignment, Membership
from ..lanes import Lane, LaneEnd
from .base_program import ActorExit, BaseProgram
from .cancelling import has_torch_peers
from .devices import Devices
from .program import Program
from .scheduler import Scheduler
from .transfers import CommunicatorFailed
from .unordered.lane_devices import LaneDevices
from .unordered.program import UnorderedProgram
from .unordered.report import report

#: A thread that is still inside a communicator this long after its graph stopped is stuck there.
STUCK_SECONDS = 10.0
_EXIT_SECONDS = 0.5
_REPORT_SECONDS = 1.0

_logger = logging.getLogger("tensorwire")
#: Those that may be given lanes, by their driver, their graph and their process in it.
_with_lanes: dict[tuple[str, int, int], "GraphWorker"] = {}
os.register_at_fork(after_in_child=_with_lanes.clear)


class Joined(NamedTuple):
    counters: CounterFile
    profiler: str | None


@naming_limits()
def join(instance: object, assignment: Assignment) -> Joined | None:
    """Runs on the actor's own thread. None if the driver has given up meanwhile, or if a replica
    has restarted since it was located: it may be on another host or device now."""
    if (located := assignment.placement) is not None:
        here = current_host().placement()
        if here.machine != located.machine or here.pid != located.pid:
            return None
    assignment.environment.prepare()
    with ExitStack() as context:
        context.enter_context(assignment.registration.applied())
        return _join(instance, assignment, context)


def _join(instance: object, assignment: Assignment, context: ExitStack) -> Joined | None:
    constants = assignment.constants.open()
    load_codecs()
    spec = assignment.spec
    try:
        sock, _, descriptors = connect(assignment.leader, [protocol.JOIN, spec.share.party])
    except ConnectionError:
        return None
    mesh = worker = lane = None
    try:
        if assignment.lane is not None:
            mesh = (lane := Lane(assignment.lane, descriptors, None)).mesh
        else:
            routes = [
                channel.route for channel in assignment.channels.values() if not channel.has_lanes
            ]
            has_lanes = assignment.dataflow is not None and bool(assignment.dataflow.pools)
            mesh = attach(spec, descriptors, routes, None, has_lanes)
        if isinstance(mesh, NetworkMesh) and DRIVER in mesh.controls:
            sock.close()
            sock = mesh.controls.pop(DRIVER)
        worker = GraphWorker(instance, assignment, constants, mesh, lane)
        worker.context = context.pop_all()
        worker.start(sock, assignment.driver)
    except BaseException:
        if worker is not None:
            worker.context.close()
            worker.program.stop()
            if isinstance(worker.program, UnorderedProgram):
                worker.program.mailbox.close()
        if mesh is not None:
            mesh.leave()
            mesh.close()
        sock.close()
        raise
    finally:
        for descriptor in descriptors:
            descriptor.close()
    return Joined(worker.program.counter_file, worker.program.annotations.profiler)


@naming_limits()
def add_lane(
    _instance: object, address: tuple[str, int, int], end: LaneEnd, membership: Membership | None
) -> bool:
    """Runs on the actor's own thread. False if it is no longer in the graph, or its peer is not."""
    if (worker := _with_lanes.get(address)) is None:
        return False
    sock, _, descriptors = connect(end.leader, [protocol.JOIN, end.spec.share.party])
    with ExitStack() as cleanup, sock:
        for descriptor in descriptors:
            cleanup.callback(descriptor.close)
        return worker.add_lane(end, descriptors, membership)


def is_lane_ready(_instance: object, address: tuple[str, int, int], peer: int) -> bool | None:
    """Whether its communicator is built. It never waits, as the actor's steps would too. None if
    either end has left the graph."""
    worker = _with_lanes.get(address)
    return None if worker is None else worker.is_lane_ready(peer)


class GraphWorker:
    """Listens to the driver on the reactor's thread, so a step that is stuck cannot deafen it."""

    def __init__(
        self,
        instance: object,
        assignment: Assignment,
        constants: Sequence[Any],
        mesh: Mesh,
        lane: Lane | None,
    ) -> None:
        """A replica's mesh is that of its `lane` to the driver."""
        self._mesh = mesh
        self._address = assignment.driver, assignment.graph_id, assignment.process
        self._is_replica = lane is not None
        self._hosts = assignment.hosts
        self._overlap = assignment.overlap_gpu_communication
        #: Keeps the driver's accelerator context in force, until the graph has stopped here.
        self.context = ExitStack()
        self._starting = threading.Lock()
        self._is_removed = False
        self._is_stopping = self._has_said_stopped = self._is_finished = False
        self._has_sent_counters = False
        self._looks_for_torch_peers = False
        self._devices = self._find_devices(assignment)
        self._has_groups = bool(assignment.memberships)
        #: Whether it has communicators, or IPC mappings, that it has not given up.
        self._holds_devices = self._devices is not None
        wake = partial(self._send_soon, [protocol.WAKE])
        parts = instance, assignment, constants, mesh, self._report, wake
        self.program: BaseProgram = (
            Program(*parts)
            if assignment.dataflow is None
            else UnorderedProgram(*parts, self._send_soon, lane)
        )
        self._lanes = self.program.lanes if isinstance(self.program, UnorderedProgram) else None

    def _find_devices(self, assignment: Assignment) -> Devices | None:
        has_ipc = any(isinstance(c.type, IpcType) for c in assignment.channels.values())
        has_hinted_lanes = any(c.request is not None for c in assignment.channels.values())
        # With lanes, the copies that it makes of values must leave tensors on their device too.
        if has_ipc or assignment.memberships or has_hinted_lanes:
            self._mesh.accelerator = Accelerator(AcceleratorContext.get(), self._overlap)
        if not (has_ipc or assignment.memberships):
            return None
        parts = self._mesh.accelerator, self._mesh.party, assignment.memberships, self._overlap
        collectives = (one for one in assignment.plan.operations if isinstance(one, CollectiveOp))
        with_alltoall = {one.group for one in collectives if one.method == "alltoall"}
        callbacks = self._on_device_failure, self._send_soon
        return Devices(*parts, assignment.warms_up, *callbacks, with_alltoall)

    def _pending_work(self) -> list[PendingWork]:
        own = self._devices.accelerator.pending if self._devices else []
        return [*own, *(self._lanes.pending if self._lanes else ())]

    def start(self, sock: socket.socket, driver: str) -> None:
        self._reactor = Reactor.serving(self)
        try:
            with self._starting:
                self._scheduler = Scheduler.admit(driver, self)
                if self._lanes is not None:
                    _with_lanes[self._address] = self
                self._reactor.call_soon(partial(self._connect, sock))
        except BaseException:
            self._reactor.call_soon(partial(self._reactor.dismiss, self))
            raise
        if self._devices is not None and self._has_groups:
            try:
                ready = partial(self._send_soon, [protocol.READY])
                self._devices.build(self._scheduler.is_clear_of_stopped_graphs, ready)
            except Exception as error:
                self.on_crash(error)

    def add_lane(
        self, end: LaneEnd, descriptors: Sequence[Descriptor], membership: Membership | None
    ) -> bool:
        assert self._lanes is not None
        lane, is_added, devices = Lane(end, descriptors, self._mesh), False, None
        try:
            if membership is not None:
                Scheduler.add_communicator(self.program)
            if end.plan.has_device_edges:
                callbacks = self._on_cut_off, self._tell_of_lane
                devices = LaneDevices(lane, membership, self._overlap, *callbacks)
            is_added = self._lanes.add(lane, devices)
        finally:
            if not is_added:
                lane.close()
        if is_added and devices is not None:
            devices.build(self._scheduler.is_clear_of_stopped_graphs)
        self._soon(partial(self._lanes.start, end.peer, self._reactor, self._on_cut_off))
        return is_added

    def is_lane_ready(self, peer: int) -> bool | None:
        assert self._lanes is not None
        return self._lanes.is_ready(peer)

    def _tell_of_lane(self, message: list[Any]) -> None:
        self._send_soon([*message, True])

    def _on_cut_off(self, peer: int, why: str | None) -> None:
        self._send_soon([protocol.CUT_OFF, [peer], why])

    def _connect(self, sock: socket.socket) -> None:
        self._connection = Connection(self._reactor, sock)
        self._connection.on_message = self._on_message
        self._connection.on_lost = self._on_lost
        if isinstance(self._mesh, NetworkMesh):
            self._mesh.start(self._reactor, self._on_break, self._on_host_lost)
        self._looks_for_torch_peers = self.program.is_ordered
        self._tell_of_torch_peers()

    def _tell_of_torch_peers(self) -> None:
        if self._looks_for_torch_peers and not self._connection.closed and has_torch_peers():
            self._looks_for_torch_peers = False
            self._connection.send([protocol.HAS_TORCH_PEERS])

    def _on_break(self, peer: int, error: Exception) -> None:
        self._on_cut_off(peer, str(error))

    def _on_host_lost(self, pair: tuple[int, int]) -> None:
        host = sum(pair) - self._hosts[self._mesh.party]
        if host != self._hosts[DRIVER]:
            parties = [party for party, theirs in enumerate(self._hosts) if theirs == host]
            self._connection.send([protocol.CUT_OFF, parties, None])
        elif not self._connection.closed:
            self._connection.send([protocol.CUT_OFF, [DRIVER], None])  # in case the link comes back
            self._stop([])  # first, so that hanging up is not taken for our death
            self._connection.close()
            self._finish_if_done()

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == protocol.STOP:
            if not self._has_sent_counters:
                self._has_sent_counters = True
                if any(self._pending_work()):
                    self._connection.send([protocol.DRAINING])
                self._connection.send([protocol.FINAL_COUNTERS, self._answer(protocol.RECORD, 0)])
            self._stop([*message[1], *self._found_dead(message[2])])
        elif message[0] == protocol.GONE and self._lanes is not None:
            self._lanes.on_gone(self._reactor, self._on_lane_progress, *message[1:])
        elif message[0] == protocol.FLUSH:
            when_all_finished(self._pending_work(), partial(self._send_soon, [protocol.FLUSHED]))
        elif message[0] == protocol.CANCEL:
            self.program.cancel(message[1])
        elif message[0] == protocol.ASK:
            self._connection.send([protocol.ANSWER, message[1], self._answer(*message[2:])])

    def _found_dead(self, suspected: Sequence[Sequence[int]]) -> list[int]:
        """A process resets its connections a moment before it has ended."""
        deadline, here = Deadline(_EXIT_SECONDS), self._hosts[self._mesh.party]
        known = () if self._is_replica else suspected  # its hosts are those of its lane
        local = [each for each in known if self._hosts[each[0]] == here]
        return [
            party for party, pid, space in local if has_exited(pid, space, deadline.left() or 0)
        ]

    def _answer(self, question: str, detail: Any = None, about: Sequence[int] = ()) -> list[Any]:
        now, executor = time.monotonic_ns(), self.program.executor
        if question == protocol.TIME:
            return [now]
        if isinstance(self.program, UnorderedProgram):
            if question == protocol.HOLD:
                self.program.hold(detail)
                return [now]
            if question == protocol.IS_STILL:
                return [now, self.program.is_still(detail)]
        if question == protocol.RECORD:
            events, reading = executor.record(detail), executor.read()
            return [time.monotonic_ns(), reading, events, self._describe_mailbox((), False)]
        reading, stack = executor.read(), self._scheduler.stack(self) if detail else None
        elsewhere = self._scheduler.activity_elsewhere(self)
        return [now, reading, stack, elsewhere, self._describe_mailbox(about, detail)]

    def _describe_mailbox(self, executions: Sequence[int], has_stacks: bool) -> list[Any] | None:
        program = self.program
        if not isinstance(program, UnorderedProgram):
            return None
        return report(program, executions, has_stacks)

    def _on_lost(self) -> None:
        self._stop([DRIVER])
        self._finish_if_done()

    def _stop(self, dead: Sequence[int]) -> None:
        self._scheduler.remove(self)
        for party in dead:
            self._mesh.mark_dead(party)
        if self._lanes is not None:
            _with_lanes.pop(self._address, None)
            self._lanes.leave(self._reactor, self._on_lane_progress, dead)
        self._mesh.leave()
        if self._is_stopping:
            return
        self._is_stopping = True
        if self._devices is not None or self.program.uses_communicators:
            self._reactor.call_later(STUCK_SECONDS, _weakly(self._check_released))
        if self._devices is not None:
            self._devices.destroy(partial(self._soon, self._on_destroyed))

    def _on_lane_progress(self) -> None:
        if self._is_removed:
            self._say_if_stopped()

    def _on_destroyed(self) -> None:
        self._holds_devices = False
        self._say_if_stopped()

    def _check_released(self) -> None:
        activity = self.program.activity()
        if self._is_removed or activity is None or not self.program.is_communicating:
            return
        reason = (
            f"process {os.getpid()} is stuck inside a communicator of a graph that has stopped: "
            f"it {activity[0]}, and destroying the communicator did not release it. "
            "The actor is unusable for this driver's graphs until it is restarted"
        )
        _logger.error("%s. It has not been killed.", reason[0].upper() + reason[1:])
        self._scheduler.declare_stuck(self, ActorUnusableError(reason))

    def tick(self) -> None:
        self._mesh.tidy()
        if self._lanes is not None:
            self._lanes.tidy()
        if self._devices is not None and not self._is_stopping:
            self._devices.tick()
        self._tell_of_torch_peers()

    def _soon(self, call: Callable[[], None]) -> None:
        with self._starting:  # the scheduler's news must come after `_connect`
            self._reactor.call_soon(call)

    def _send_soon(self, message: list[Any]) -> None:
        self._soon(lambda: self._connection.send(message))

    def _report(self, execution: int, failure: Failure, *place: int) -> None:
        """Waits, as the next step may crash the process before the reactor has had a turn."""
        is_sent = Event()
        self._send_soon([protocol.FAILED, execution, failure.message, *place])
        self._soon(is_sent.set)
        is_sent.wait(_REPORT_SECONDS)

    def on_crash(self, error: BaseException) -> None:
        if isinstance(error, ActorExit):
            self._send_soon([protocol.EXITING, str(error)])
        elif isinstance(error, CommunicatorFailed):
            self._send_soon([protocol.BROKEN, error.failure.message])
        elif isinstance(error, ActorUnusableError):
            self._send_soon([protocol.BROKEN, Failure.of(error, "its scheduler").message])
        else:
            self._send_soon([protocol.CRASHED, "".join(traceback.format_exception(error))])

    def _on_device_failure(self, error: BaseException, name: str, doing: str) -> None:
        """Nothing is aborted before the driver says STOP. By then it takes no more results, so
        none that was computed from an unfinished transfer can reach a caller."""
        self.on_crash(CommunicatorFailed(error, name, doing))

    def on_removed(self) -> None:
        try:
            self.program.close()
        except Exception:
            _logger.exception("a compiled graph's channels could not be closed")
        self._soon(self._on_removed)

    def _on_removed(self) -> None:
        self._is_removed = True
        if self._lanes is not None:
            self._lanes.leave(self._reactor, self._on_lane_progress, ())
        self._mesh.leave()
        try:
            self._mesh.tidy()
        finally:
            self._say_if_stopped()

    def _say_if_stopped(self) -> None:
        holds_devices = self._holds_devices or (self._lanes and self._lanes.holds_devices)
        if self._is_removed and not holds_devices and not self._has_said_stopped:
            self._has_said_stopped = True
            self.context.close()
            self._connection.send([protocol.STOPPED, self.program.has_sent_references])
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        """Until the driver hangs up, it may tell of more deaths, whose memory is ours to free."""
        if self._is_removed and self._connection.closed and not self._is_finished:
            if self._devices is not None and not self._holds_devices:
                self._devices.release()
                self._devices = None
            if self._devices is None and not (self._lanes and self._lanes.holds_devices):
                self._is_finished = True
                if self._lanes is not None:
                    self._lanes.close()
                self._mesh.close()
                # The driver does this, unless it was lost. A graph goes on without a replica.
                if not (self._has_sent_counters or self._is_replica):
                    expire(self._mesh.namespace)
                self._reactor.dismiss(self)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """For a timer, which must not keep a graph's objects alive."""
    reference = weakref.WeakMethod(method)
    return lambda: (reference() or (lambda: None))()
