"""The driver's watch over a graph, on the reactor's thread.

    running --close, a death, or idle and collected--> stopping --each stopped or dead--> stopped

It admits the actors, hears of errors and deaths, drains results that nobody is waiting for, and
takes the graph apart. No step, however stuck, can hold it up for more than STOP_SECONDS.
"""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ....channels._native._core import Activation, call_lending_actor
from ....channels.arguments import Deadline
from ....channels.closing import CloseReason
from ....channels.codec import Failure
from ....channels.control.connection import Connection
from ....channels.control.descriptors import Descriptor
from ....channels.control.reactor import Reactor
from ....channels.control.rendezvous import Leader
from ....channels.transport.base import EdgeWriter
from ....channels.transport.shm.mesh import Mesh
from ....channels.transport.tcp.mesh import NetworkMesh
from ....channels.waiting import Event
from ...compiler.flow import DRIVER
from ...errors import GraphClosedError
from ...observe.readings import CounterFile
from ...settings import TORCH_PROFILER
from .. import protocol
from .failures import Failures
from .inquiries import Answer, Inquiries
from .launched_work import ABORT_SECONDS, LaunchedWork
from .losses import ARRIVAL_POLL_SECONDS, Losses
from .metrics import MetricsReporter
from .observer import Observer
from .peers import Peer
from .references import GraphReferences
from .replicas.roster import Member, Roster
from .stalls import StallWatch
from .unfinished import log_unfinished
from .unordered.control import Control
from .unordered.holds import Holds
from .unordered.stalls import UnorderedStallWatch
from .unordered.table import ExecutionTable
from .unread_errors import UnreadErrors

#: How long the actors get to say that they have stopped.
STOP_SECONDS = 1.0
#: How long teardown waits for torch's profiler to write its trace.
_TORCH_TRACE_SECONDS = 120.0
FORKED = "a compiled graph cannot be used in a forked child; compile one there instead"

_LAST_WORDS = (
    protocol.STOPPED,
    protocol.ANSWER,
    protocol.FINAL_COUNTERS,
    protocol.DRAINING,
    protocol.ABORTED,
)

_live: set["Supervisor"] = set()


class Supervisor:
    def __init__(
        self,
        mesh: Mesh,
        result_table: Any,
        writers: Sequence[EdgeWriter],
        peers: dict[int, Peer],
        descriptors: dict[int, list[Descriptor]],
        in_groups: Iterable[int],
        observer: Observer,
        teardown_timeout: float | None,
    ) -> None:
        """`result_table` is a ResultTable, or the ExecutionTable of an unordered graph."""
        self._mesh = mesh
        self.result_table = result_table
        self._references = GraphReferences(mesh.namespace, result_table, writers, peers)
        self._peers = peers
        self.actors = frozenset(peer.id for peer in peers.values())
        self.notifier = mesh.notifier
        self._descriptors = descriptors
        #: The connected actors that have not said that they have stopped.
        self._running: set[int] = set()
        self.observer = observer
        self._losses = Losses(mesh, result_table, peers, observer, self._close)
        self._stalls = (
            UnorderedStallWatch(observer, result_table)
            if isinstance(result_table, ExecutionTable)
            else StallWatch(observer)
        )
        self.unread_errors = UnreadErrors(observer.name)
        self.launched_work = LaunchedWork()
        #: The session of an unordered graph sets these two.
        self.control: Control | None = None
        self.holds: Holds | None = None
        #: And this one, if it has replicas.
        self.roster: Roster | None = None
        #: The graph sets this, if it publishes metrics.
        self.metrics: MetricsReporter | None = None
        self.teardown_timeout = teardown_timeout
        #: Why new calls are refused, while accepted work is being finished.
        self.refusal = "the compiled graph has stopped"
        #: Who held up the work that closing will cut short, for the log.
        self.culprits = ""
        #: How much longer than usual the actors get to stop.
        self.extra_stop_seconds = 0.0
        self._owner: weakref.ref[Any] | None = None
        self._closed_ns, self._is_finished = 0, False
        self._completion = 0, -math.inf
        self._alarm = mesh.subscribe_to_alarm()
        try:
            self._leader: Leader[int] = Leader()
        except BaseException:
            self._alarm.close()
            raise
        self._reactor: Reactor | None = None
        self._failures = Failures(
            result_table, self.notifier, self._losses, self.unread_errors, self._leader.broadcast
        )
        self.cancelled = self._failures.cancelled
        self.address = self._leader.address
        self._inquiries = observer.inquiries = Inquiries(self._leader.members)
        #: Set before any waiter is woken.
        self.close_reason: CloseReason | None = None
        self.stopped = Event()
        #: The actors whose communicators are not built yet.
        self.unready = frozenset(in_groups)
        #: Set once there are none, or the graph has closed.
        self.is_ready = Event()
        #: Only if the actors run no other graph. A warm-up has no place in the order of executions,
        #: so two members could put it on opposite sides of another graph's transfer, and deadlock.
        self.warms_up = bool(self.unready)

    # For any thread.

    def start(self) -> list["Supervisor"]:
        """Returns the other running graphs that have any of these actors. Executions keep their
        order across those. Of two graphs that start at once, at least one finds the other."""
        self._reactor = self._inquiries.reactor = Reactor.serving(self)
        _live.add(self)
        self._soon(self._open)
        others = [other for other in list(_live) if other is not self]
        neighbours = [
            other for other in others if not other._is_finished and other.actors & self.actors
        ]
        for other in neighbours:
            self.result_table.neighbours.append(other.result_table)
            other.result_table.neighbours.append(self.result_table)
        for supervisor in (self, *neighbours):
            if supervisor._is_finished:  # meanwhile, so it may have missed the above
                supervisor._unregister()
        neighbours = [other for other in neighbours if other.close_reason is None]
        if neighbours:
            self.warms_up = False
        return neighbours

    def _unregister(self) -> None:
        """Undoes `start`. It may be repeated."""
        _live.discard(self)
        if self._reactor is not None:
            self._reactor.dismiss(self)
        own = self.result_table
        if self._running.difference(self.observer.final_counters):
            # An actor that has not answered STOP may yet run what it has queued. So this graph
            # stays among its neighbours' predecessors.
            own.neighbours.clear()
        while own.neighbours:
            with suppress(IndexError, ValueError):
                own.neighbours.pop().neighbours.remove(own)

    def _soon(self, call: Callable[[], None]) -> None:
        if self._reactor is not None and not self.stopped.is_set():
            self._reactor.call_soon(call)

    def connected(self) -> list["Supervisor"]:
        """This graph, and those that share actors with it, directly or through others."""
        by_table, found = {other.result_table: other for other in running()}, [self]
        by_table.pop(self.result_table, None)
        for one in found:
            found += [by_table.pop(t) for t in one.result_table.neighbours.copy() if t in by_table]
        return found

    def last_completion(self) -> float:
        """When an execution last finished. It can be up to a tick late."""
        if (completed := self.result_table.completed) != self._completion[0]:
            self._completion = completed, time.monotonic()
        return self._completion[1]

    def send_cancelled(self) -> None:
        self._soon(self._failures.send_cancelled)

    def note_joined(self, process: int, counters: CounterFile, profiler: str | None) -> None:
        self.observer.on_joined(process, counters)
        if profiler == TORCH_PROFILER:
            self.extra_stop_seconds = _TORCH_TRACE_SECONDS

    def processes(self) -> set[int]:
        """The actors and replicas that are in the graph now."""
        return set(self._peers)

    def with_reactor(self, call: Callable[[Reactor], None]) -> None:
        if self._reactor is not None:
            self._soon(partial(call, self._reactor))

    def on_cut_off(self, peer: int, why: str | None) -> None:
        self._soon(partial(self._losses.on_cut_off, DRIVER, [peer], why))

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self.result_table.refuses = True

    def flush(self) -> None:
        """`launched_work.is_flushed` tells when that is over."""
        self._soon(partial(self.launched_work.flush, self._leader.members))

    @property
    def longest_stop(self) -> float:
        aborting = ABORT_SECONDS if self.launched_work.users else 0
        return 2 * STOP_SECONDS + self.extra_stop_seconds + aborting

    def close(self, reason: str) -> None:
        close = partial(self._close, CloseReason(reason, GraphClosedError))
        if self._reactor is None and not self.stopped.is_set():  # `start` did not get through
            try:
                self._reactor = Reactor.serving(self)
            except (OSError, RuntimeError):  # there is no reactor, so nothing is shared with one
                close()
        self._soon(close)

    def wait_until_stopped(self) -> None:
        """After `close`. The actors can then be killed without harm to the unread results."""
        if self._wait_for_finish(Deadline(self.longest_stop)):
            self._references.wait_until_fetched()

    def _wait_for_finish(self, deadline: Deadline) -> bool:
        """The deadline only matters if the reactor itself is held up."""
        if self._reactor is None or self._reactor.is_this_thread():
            return False
        # If the caller's actor is in the graph, it needs its lock to close its generators.
        has_stopped = call_lending_actor(partial(self.stopped.wait, deadline.left() or 0))
        self._reactor.wait_if_idle(deadline.left() or 0)
        return has_stopped

    def close_with(self, owner: object) -> None:
        """After `start`: close once `owner` has been collected and the submitted work is done."""
        assert self._reactor is not None
        self._owner = self._reactor.call_when_collected(owner, self.tick)

    def leave_with(self, ref: object, activation: Activation, port: int) -> object:
        """Leave that stream once its ref is collected, if the result is still held then."""
        assert self._reactor is not None and self.control is not None
        leave = partial(self.control.on_dropped, activation, port)
        return self._reactor.call_when_collected(ref, leave)

    # On the reactor's thread.

    def _open(self) -> None:
        assert self._reactor is not None
        self._losses.open(self._reactor, self.roster)
        if self.close_reason is None:  # another thread may have stopped all graphs
            self._leader.open(self._reactor, self._on_join, self._on_listener_error)
            self._reactor.watch(self._alarm, self._on_alarm)
            if isinstance(self._mesh, NetworkMesh):
                self._open_network(self._reactor, self._mesh)

    def _open_network(self, reactor: Reactor, mesh: NetworkMesh) -> None:
        if not self._descriptors:
            self._leader.stop_listening()
        while mesh.controls:
            party, sock = mesh.controls.popitem()
            self._admit(party, Connection(reactor, sock))
        mesh.start(reactor, self._on_break, self._on_host_lost)

    def _on_break(self, peer: int, error: Exception) -> None:
        self.on_cut_off(peer, str(error))

    def _on_host_lost(self, pair: tuple[int, int]) -> None:
        lost = [party for party, peer in self._peers.items() if peer.host == pair[1]]
        lost = [party for party in lost if not self._losses.is_replica(party)]  # their lanes tell
        for party in lost:
            self._running.discard(party)
            self._leader.drop(party)
        self._losses.on_cut_off(DRIVER, lost, None)
        if self._losses.death is not None:
            self._close(self._losses.death)
        if not self._running:
            self._finish()

    def _on_alarm(self) -> None:
        self._alarm.clear()
        self.result_table.drain()
        self._references.fetch_new()
        if self.roster is not None:
            self.roster.fail_lost()
        if self.control is not None and self._reactor is not None:
            self.control.flush(self._reactor)
            # The envelope of a message with references comes a moment after the alarm.
            self._reactor.call_later(ARRIVAL_POLL_SECONDS, self._fetch_new)

    def _fetch_new(self) -> None:
        if self.close_reason is None:
            self.result_table.drain()
            self._references.fetch_new()

    def _on_listener_error(self, error: OSError) -> None:
        self._close(CloseReason(error.strerror or str(error), partial(OSError, error.errno)))

    def _on_join(self, connection: Connection, request: list[Any]) -> None:
        party = request[1] if len(request) == 2 and request[0] == protocol.JOIN else None
        if not isinstance(party, int) or party not in self._descriptors:
            connection.close()
            return
        self._admit(party, connection)
        descriptors = self._descriptors.pop(party)
        if not self._descriptors:
            self._leader.stop_listening()  # first, so that a running graph has no open listener
        connection.send([protocol.WELCOME], descriptors)

    def _admit(self, party: int, connection: Connection) -> None:
        self._running.add(party)
        self._leader.admit(party, connection, self._on_message, self._on_lost)

    def _party_of(self, process: int) -> int:
        return self.observer.members[process][0] if self._losses.is_replica(process) else process

    def admit_replica(self, member: Member, connection: Connection | None) -> None:
        if connection is not None:
            self._admit(member.id, connection)
            if self.close_reason is not None:
                connection.send([protocol.STOP, [], []])
            return
        self._peers[member.id] = member.peer
        self._references.possible_senders.add(member.id)
        self.observer.add_member(member.id, member.pool, member.placement)
        self._update_actors()

    def dismiss_replica(self, member: int, news: list[Any]) -> None:
        self.observer.remove_member(member)
        for process, connection in self._leader.members.items():
            connection.send([protocol.STOP, [], []] if process == member else news)
        del self._peers[member]
        self._update_actors()
        if member in self._running and self._reactor is not None:
            self._give_time(STOP_SECONDS, {member}, partial(self._forget_replica, member))

    def _give_time(self, seconds: float, processes: set[int], then: Callable[[], None]) -> None:
        """To stop. It is extended for any that may yet report an abort."""
        reactor = self._reactor
        assert reactor is not None

        def on_time() -> None:
            if self.launched_work.draining & self._running & processes:
                reactor.call_later(ABORT_SECONDS, then)
            else:
                then()

        reactor.call_later(seconds, on_time)

    def _forget_replica(self, member: int) -> None:
        self.launched_work.forget(member)
        self._leader.drop(member)
        self._inquiries.forget(member)
        self._running.discard(member)
        if self.close_reason is not None and not self._running:
            self._finish()

    def _update_actors(self) -> None:
        self.actors = frozenset(peer.id for peer in self._peers.values())

    def _on_message(self, party: int, message: list[Any]) -> None:
        if party not in self._peers and message[0] not in _LAST_WORDS:
            return  # from a replica that has gone
        if message[0] == protocol.FAILED and self.control is not None:
            report = message[1], Failure(message[2]), message[3:]
            self._failures.on_block_failure(self.control, party, self._party_of(party), *report)
        elif message[0] == protocol.LEFT and self.control is not None:
            self.control.on_left(party, self._party_of(party), *message[1:])
        elif message[0] == protocol.FAILED:
            self._failures.on_failure(message[1], Failure(message[2]))
        elif message[0] == protocol.WAKE:
            self._peers[party].wake()
            self.notifier.interrupt()  # the actor may be this process, in a wait for this graph
        elif message[0] == protocol.HAS_TORCH_PEERS:
            self._failures.torch_peers.add(party)
        elif message[0] == protocol.USES_NCCL:
            self.launched_work.users[party] = self._peers[party].description
        elif message[0] == protocol.FLUSHED:
            self.launched_work.forget(party)
        elif message[0] == protocol.DRAINING:
            self.launched_work.draining.add(party)
        elif message[0] == protocol.ABORTED:
            self.launched_work.on_aborted(party, *message[1:])
        elif message[0] == protocol.READY:
            self.unready -= {party}
            if not self.unready:
                self.is_ready.set()
        elif message[0] == protocol.BROKEN:
            self._losses.on_broken(party, Failure(message[1]))
        elif message[0] == protocol.CUT_OFF:
            self._losses.on_cut_off(party, message[1], message[2])
        elif message[0] == protocol.STOPPED:
            if not message[1]:
                self._references.possible_senders.discard(party)
            self._on_gone(party, "stopped unasked")
        elif message[0] == protocol.ANSWER:
            self._inquiries.hear(party, message[1], message[2])
        elif message[0] == protocol.FINAL_COUNTERS:
            answer = Answer(self._closed_ns, time.monotonic_ns(), message[1])
            self.observer.on_final_counters(party, answer)
        elif message[0] == protocol.CRASHED:
            self._losses.lose(party, f"stopped on an internal error:\n{message[1]}")
        elif message[0] == protocol.EXITING:
            peer, how = self._peers[party], f"called exit_actor() in {message[1]}"
            self._losses.lose(party, how, is_ending=True, rejoins=False)
            peer.let_exit()

    def _on_lost(self, party: int, connection: Connection) -> None:
        self._on_gone(party, self._losses.on_disconnected(party, connection.was_reset))

    def _on_gone(self, party: int, how: str) -> None:
        self._running.discard(party)
        self._losses.lose(party, how, is_ending=True)
        if self._losses.is_replica(party):
            self._forget_replica(party)
        elif self.close_reason is not None and not self._running:
            self._finish()

    def tick(self) -> None:
        if self.close_reason is not None:
            return
        self._leader.tick()
        self._failures.send_cancelled()  # in case Ctrl-C has interrupted `cancel`
        self.result_table.drain()
        self.last_completion()
        if self.control is not None:
            self.control.tidy()
            self._references.fetch_new()
        if self.roster is not None:
            self.roster.tick()
        self._mesh.tidy()
        is_collected = self._owner is not None and self._owner() is None
        submitted, completed = self.result_table.submitted, self.result_table.completed
        if is_collected and completed == submitted:
            self.launched_work.flush(self._leader.members)
            if self.launched_work.is_flushed.is_set():
                reason = "the compiled graph was garbage collected"
                self._close(CloseReason(reason, GraphClosedError))
        else:
            self._stalls.tick(submitted, completed)
        if self.metrics is not None and self.close_reason is None:
            self.metrics.tick()

    def _close(self, reason: CloseReason) -> None:
        if self.close_reason is not None:
            return
        self._failures.send_cancelled()
        self.close_reason = self.observer.close_reason = reason = self._losses.death or reason
        self._closed_ns = time.monotonic_ns()
        self.is_ready.set()
        self.launched_work.is_flushed.set()
        if self._running and self._reactor is not None:
            self._give_time(STOP_SECONDS + self.extra_stop_seconds, self._running, self._finish)
        self.result_table.close()
        log_unfinished(self.observer.name, self.result_table, reason, self.culprits)
        self._leader.stop_listening()
        self._descriptors.clear()
        self._leader.broadcast(self._losses.stop_message())
        if not self._running:
            self._finish()

    def _finish(self) -> None:
        if self.stopped.is_set():
            return
        if self.roster is not None:
            self.roster.leave()
        self._mesh.leave()  # before closing, or the actors would take our leases for dead
        if self._losses.has_news:
            self._leader.broadcast(self._losses.stop_message())
        self._leader.close()
        self._inquiries.close()
        self.observer.close()
        if self.metrics is not None:
            self.metrics.close()
        if self._reactor is not None:
            self._reactor.unwatch(self._alarm)
            if self.control is not None:
                self.control.close(self._reactor)
        self._alarm.close()
        if self.roster is not None:
            self.roster.close()
        self._mesh.close()
        try:
            self._mesh.tidy()
            self._references.close()
        finally:
            self._peers, self._owner, self._is_finished = {}, None, True
            self._losses.close()
            self.unread_errors.report_repeats()
            self._unregister()
            self.stopped.set()


def running() -> list[Supervisor]:
    return list(_live)


def close_all(reason: str) -> None:
    """As Ray is about to end, this does not wait for references to be fetched."""
    supervisors = running()
    for supervisor in supervisors:
        supervisor.close(reason)
    deadline = Deadline(max((supervisor.longest_stop for supervisor in supervisors), default=0))
    for supervisor in supervisors:
        supervisor._wait_for_finish(deadline)


def _forget_parent() -> None:
    """In a forked child, the graphs are the parent's."""
    reason = CloseReason(FORKED, GraphClosedError)
    for supervisor in list(_live):
        supervisor.close_reason = supervisor.observer.close_reason = reason
        supervisor.observer.is_forked = True
        supervisor._inquiries.reactor = None
        supervisor.stopped = Event()
        supervisor.stopped.set()
        supervisor._reactor = supervisor._owner = None
    _live.clear()


os.register_at_fork(after_in_child=_forget_parent)
