"""The life of one process in one named group.

A thread of its own joins the rendezvous and has the communicator built. Then it watches for what a
communicator cannot see, such as a creator that has destroyed the group while this member is stuck
in a call. It sleeps while the group is idle.

A host communicator takes over the rendezvous, and notices deaths by itself. With any other, the
member keeps the rendezvous and hears of deaths from it. `Pairing` decides when a call may start.

An NCCL call outlasts its caller, so a member that leaves first lets those that it has made finish.
"""

import copy
import logging
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

from ..accelerator.context import inherit
from ..arguments import Deadline
from ..closing import CloseReason
from ..communicators.builtin import abandoned
from ..communicators.host.communicator import HostCommunicator
from ..communicators.nccl.communicator import NcclCommunicator
from ..control.group import Rendezvous, name_ranks
from ..errors import ChannelBrokenError, ChannelClosedError, MismatchError
from ..executions import current_execution, summary_of
from ..interrupts import is_interrupt
from ..waiting import Event, SlowWait
from .backends import CPU, GLOO, NCCL, LocalBackend, MemberInfo, choose_transport
from .declarations import Assignment, Declarations, GroupConfig, dead_ranks, dumps, leader_key
from .joins import JoinCount, ranks_ahead
from .pairing import OutOfStep, Pairing, UnmatchedCallError

__all__ = ["Membership"]

_WATCH_SECONDS = 0.5
#: Work on a device outlasts its call, so such a group is watched for good, ever more rarely.
_IDLE_WATCH_SECONDS = 10.0
#: A call after idleness waits this long to hear from Ray whether the group still exists.
_REFRESH_SECONDS = 1.0
_PEERS_PER_CHECK = 16
_CLOSE_SECONDS = 10.0
_DRAIN_POLL_SECONDS = 0.02

_logger = logging.getLogger("tensorwire")


class Membership:
    """It starts to join at once. It has an `assignment` if `create_collective_group` made it."""

    def __init__(
        self,
        name: str,
        size: int,
        rank: int,
        config: GroupConfig,
        assignment: Assignment | None,
        joins: JoinCount,
    ) -> None:
        self.name, self.world_size, self.rank, self.assignment = name, size, rank, assignment
        self.backend = LocalBackend(config.choice)
        self.transport = ""
        self.failure: BaseException | None = None
        #: What was aborted as it left, and why.
        self.aborted = self._abort_cause = ""
        #: Whether a peer's leaving has ended it, and no caller has been told so.
        self._is_left_behind = False
        self._who, self._declarations = f"rank {rank} of group {name!r}", Declarations(name)
        self._new_rendezvous = partial(
            Rendezvous,
            leader_key(assignment),
            rank,
            size,
            store=self._declarations.store,
            timeout=config.timeout,
            is_cancelled=self._is_cancelled,
            is_named=True,
        )
        self._rendezvous = self._new_rendezvous()
        joins.total += 1
        self._joins, self._own_join = joins, astuple(joins)
        joins.given_up += 1  # until the group forms
        self._communicator: Any = None
        self._lock, self._call_lock = threading.Lock(), threading.Lock()
        self.pairing = Pairing(
            rank, size, config.created_at, self._call_lock, self.check, self._break, self._discard
        )
        self._wake, self._refreshed, self._ended = Event(), Event(), threading.Event()
        #: Set once it has joined or failed to, and once it has failed or is sure to.
        self._settled, self._lost = Event(), Event()
        self._drained = Event()
        #: The name of the call in progress, and when it began.
        self._call: tuple[str, float] | None = None
        self._used_at = self._checked_at = time.monotonic()
        self._is_asleep, self._pid = False, os.getpid()
        #: The threads that are waiting for the group to form.
        self._waiters: set[int] = set()
        context = config.choice.context
        self._end_context: Callable[[], None] = (
            (lambda: None) if context is None else inherit(context)
        )
        try:
            self._thread = _start(self._serve)
        except BaseException:  # or the thread would hold this rank against every later join
            self._end_context()
            self.end(self._closed())
            raise

    @property
    def is_on_host(self) -> bool:
        return self.transport in (CPU, GLOO)

    @property
    def is_abort_known(self) -> bool:
        """Whether an abort would be no news to its callers."""
        return self._call is not None or (self.failure is not None and not self._is_left_behind)

    def communicator(self) -> Any:
        """Waits for the group to form. The time-out counts from the first such wait."""
        if not self._settled.is_set():
            try:
                self._waiters.add(threading.get_ident())
                self._rendezvous.start_clock()
                self._settled.wait()
            finally:
                self._waiters.discard(threading.get_ident())
        self.check()
        return self._communicator

    def check(self) -> None:
        if self.failure is not None:
            self._is_left_behind = False
            raise _fresh(self.failure)

    def refresh(self) -> None:
        """A thread that is asleep has not heard if the creator has ended the group meanwhile."""
        self._used_at = time.monotonic()
        if self._is_asleep and self._pid == os.getpid():  # a forked child has no such thread
            self._wake.set()
            if self.assignment is not None:
                self._refreshed.wait(_REFRESH_SECONDS)

    def run(self, name: str, admit: Callable[[], None], work: Callable[[], None]) -> None:
        """One call at a time, whatever its thread. `admit` is one of the pairing's methods."""
        with self._call_lock:
            try:
                self._call = name, time.monotonic()
                self.refresh()
                self.check()
                admit()
                work()
            except Exception as error:
                if not is_interrupt(error):
                    self._on_error(name, error)
                raise
            finally:
                self._used_at, self._call = time.monotonic(), None
        if not self.is_on_host:
            self.check()  # an abort ends a device's work as if it were complete

    def _on_error(self, name: str, error: Exception) -> None:
        if isinstance(error, OutOfStep):
            self._break(str(error))
        elif isinstance(error, UnmatchedCallError):
            if (execution := current_execution()) is not None:
                execution.fail(str(error))
        else:
            self.pairing.poll()  # a peer may have said why it left
        self.check()  # the cause, if that is why the communicator was destroyed
        is_disagreement = isinstance(error, ValueError) and self.is_on_host  # all have used it up
        if isinstance(error, (ChannelBrokenError, ChannelClosedError)):
            self.end(_fresh(error))
        elif not (is_disagreement or isinstance(error, UnmatchedCallError)):
            self._break(f"on rank {self.rank}, {name} raised {summary_of(error)}")

    def refuse(self, name: str, error: BaseException, is_collective: bool) -> None:
        """A call has raised before it could be run."""
        if self.failure is None and not _is_interrupt(error):
            self.pairing.refuse(f"{name} was refused with {summary_of(error)}", is_collective)

    def end_if_interrupted(self, name: str, error: BaseException) -> None:
        """Nobody can tell whether the peers have made the call, or the program will repeat it."""
        if _is_interrupt(error):
            self._break(f"on rank {self.rank}, {name} was cut short by {type(error).__name__}")

    def _break(self, cause: str) -> None:
        if self.failure is not None:
            return
        reason = CloseReason.broken(
            f"the group {self.name!r} has ended, as its calls could be matched wrongly: {cause}"
        )
        try:
            self.pairing.announce_end(cause)
        finally:
            self._fail_all(reason)
        if not self.is_on_host:  # a call may have returned, with its work still to do
            self._log_if_unheard()

    def _discard(self, peer: int, shape: Sequence[int], dtype: str) -> None:
        communicator = self.communicator()
        if isinstance(communicator, HostCommunicator):
            communicator.discard(shape, dtype, peer)
        elif 0 not in shape:
            with self.backend.selected():
                buffer = self.backend.empty(shape, dtype)
                communicator.recv(tuple(shape), buffer.dtype, peer, lambda *_: buffer)

    def is_lost(self) -> bool:
        """Whether it has failed, or is sure to. It gives news that is on its way time to arrive."""
        return self._is_withdrawn() or self._lost.wait(_WATCH_SECONDS)

    def is_superseded(self) -> bool:
        """Whether a group that is created under its name takes its place."""
        return self.is_lost() if self.assignment is None else self._is_withdrawn()

    def end(self, error: BaseException, for_all: CloseReason | None = None) -> None:
        """The first error stands. With `for_all` the others fail too, and otherwise it leaves."""
        with self._lock:
            self.failure = self.failure or error
            is_handed_over = self.is_on_host and self._settled.is_set()
            is_clean = for_all is None and isinstance(error, ChannelClosedError)
            if not is_clean:
                self._abort_cause = self._abort_cause or str(error)
            # It must hear of deaths while it drains.
            stays = is_clean and self.transport == NCCL and self._settled.is_set()
        try:
            if not (is_handed_over or stays):
                self._rendezvous.close(for_all, linger=not self.is_on_host)
        finally:
            for event in (self._lost, self._ended, self._wake):
                event.set()

    def begin_to_close(self) -> None:
        self.end(self._closed())

    def close(self) -> None:
        self.begin_to_close()
        if self.transport == NCCL and self._pid == os.getpid():
            SlowWait(self._who).until(self._drained, lambda: "its NCCL calls to finish")
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            _logger.error("The communicator of group %r is still being destroyed.", self.name)

    def _closed(self) -> ChannelClosedError:
        return ChannelClosedError(f"the group {self.name!r} was destroyed")

    def _fail_all(self, reason: CloseReason) -> None:
        self.end(reason.error(), reason)

    def _fail_to_join(self, error: BaseException) -> None:
        self.end(error, CloseReason.broken(f"rank {self.rank} could not join: {error}"))

    def _on_device_failure(self, error: BaseException) -> None:
        if self.failure is None:
            self.pairing.announce_end(f"on rank {self.rank}, {error}")
        self.end(error)
        self._log_if_unheard()

    def _on_abort(self, calls: str) -> None:
        self.aborted = (
            f"{self._who} aborted unfinished NCCL work ({calls}), so values computed from it are "
            f"undefined: {self._abort_cause or self.failure}"
        )

    def _log_if_unheard(self) -> None:
        """At once, as no call may follow, and Ray may end an actor without running its exit."""
        failure = self.failure
        if not (self._waiters or self._call or isinstance(failure, ChannelClosedError)):
            _logger.error(
                "The group %r has failed on rank %d.", self.name, self.rank, exc_info=failure
            )

    def _serve(self) -> None:
        try:
            self._join()
            self._settled.set()
            self.pairing.start()
            self._watch()
        except BaseException as error:
            self._fail_to_join(error)
            self._log_if_unheard()
        finally:
            try:
                self._release()
            finally:
                self._end_context()
                self._settled.set()
                self._drained.set()

    def _join(self) -> None:
        members, rendezvous = self._meet(), self._rendezvous
        rendezvous.timeout = None
        decision = rendezvous.gather(self._decide(members) if self.rank == 0 else None)[0]
        self.transport, comm_id = pickle.loads(decision)
        abandoned.set(self._ended)
        self.pairing.open(rendezvous)
        self.pairing.is_on_host = self.is_on_host
        if not self.is_on_host:
            rendezvous.watch(self._on_departure)
        # On a thread that can be left behind, as a constructor may wait for a dead peer.
        _start(lambda: self._construct(rendezvous if self.is_on_host else comm_id))
        wait = SlowWait(self._who)
        while self._communicator is None and not self._is_cancelled():
            self._sleep(min(_WATCH_SECONDS, wait.seconds_left("its communicator to be built")))
        self.check()
        if not self.is_on_host:
            rendezvous.gather()  # so that nobody has a communicator unless all have

    def _meet(self) -> list[MemberInfo]:
        """A member whose join is a later one than another's waits on, for that one's next."""
        has_waited_again = False
        while True:
            try:
                gathered = self._rendezvous.gather([astuple(self.backend.info), self._own_join])
            except Exception:
                # Or a program that tries again on all members would never catch up.
                if has_waited_again and self._waiters:
                    self._joins.given_up = self._own_join[1]
                raise
            counts = [JoinCount(*count) for _, count in gathered]
            if not (ahead := ranks_ahead(counts)):
                with self._lock:
                    if self.failure is None:  # or the counts may be those of a later join
                        self._joins.total = max(count.total for count in counts)
                        self._joins.given_up = 0
                return [MemberInfo(*info) for info, _ in gathered]
            if self.rank not in ahead:
                raise MismatchError(
                    f"{name_ranks(ahead)} gave up a join of the group {self.name!r} and joined "
                    f"again, so this join of rank {self.rank} may be too late; join again"
                )
            has_waited_again = True
            self._rendezvous.close()
            with self._lock:
                self._rendezvous = self._new_rendezvous()
            if self._waiters:
                self._rendezvous.start_clock()

    def _decide(self, members: list[MemberInfo]) -> bytes | None:
        try:
            transport = choose_transport(members)
            return dumps((transport, self.backend.new_id(transport)))
        except MismatchError as error:
            self._fail_all(CloseReason(str(error), MismatchError))
        except Exception as error:
            self._fail_all(CloseReason(f"the group cannot form: {error}", RuntimeError))
        return None

    def _construct(self, comm_id: Any) -> None:
        abandoned.set(self._ended)
        try:
            built = self.backend.build(self.transport, self.world_size, comm_id, self.rank)
        except BaseException as error:
            self._fail_to_join(error)
            return
        if self.is_on_host:  # what a member sent before it died can still be received
            built.on_failure = lambda _: self._lost.set()
        elif self.transport == NCCL and isinstance(built, NcclCommunicator):
            built.on_failure = self._on_device_failure
            built.report_aborts(self._on_abort)
        with self._lock:
            if self.failure is None:
                self._communicator, built = built, None
        self._wake.set()
        self._destroy(built)

    def _is_cancelled(self) -> bool:
        """Asked while the group forms. Only Ray knows of an actor that has not connected."""
        own, now = self.assignment, time.monotonic()
        if own is not None and now - self._checked_at >= _WATCH_SECONDS:
            self._checked_at = now
            if self._is_withdrawn():
                self.end(self._closed())
            elif not self._rendezvous.is_formed:
                self._check_peers(own)
        return self.failure is not None

    def _check_peers(self, own: Assignment) -> None:
        is_declared = self._declarations.is_complete(own.token)  # before listing
        held = [each for each in self._declarations.assignments() if each.token == own.token]
        held.sort(key=lambda each: (each.rank - self.rank) % self.world_size)
        gone, group = set(range(self.world_size)) - {each.rank for each in held}, repr(self.name)
        if dead := dead_ranks(held[1 : 1 + _PEERS_PER_CHECK]):
            message = f"the process of {name_ranks(dead)} of group {group} has ended"
            self._fail_all(CloseReason.broken(message))
        elif is_declared and gone:
            message = f"{name_ranks(gone)} left the group {group}, or it was destroyed"
            self._fail_all(CloseReason(f"{message}, before it had formed"))

    def _on_departure(self, _rank: int, reason: CloseReason) -> None:
        is_forming = self._communicator is None and not self._settled.is_set()
        if is_forming or not reason.is_clean:
            self._fail_all(reason)

    def _watch(self) -> None:
        has_idle_watch = self.assignment is not None and not self.is_on_host
        watched: tuple[str, float] | None = None
        while self.failure is None:
            self._refreshed.clear()
            self._is_asleep = True  # before looking, so that no call begins unseen
            idle = 0.0 if self._is_busy() else time.monotonic() - self._used_at
            if idle > 4 * _WATCH_SECONDS:
                self._sleep(min(idle / 4, _IDLE_WATCH_SECONDS) if has_idle_watch else None)
            self._is_asleep = False
            if self.failure is None and self._is_withdrawn():
                self.end(self._closed())
            self._refreshed.set()
            self._ended.wait(_WATCH_SECONDS)
            self.pairing.publish(is_in_call=self._call is not None)
            if self._is_busy() and (cause := self.pairing.why_left_behind()):
                self._end_left_behind(cause)
            if (call := self._call) and not self.is_on_host:  # the others warn by themselves
                if call is not watched:
                    watched, wait = call, SlowWait(self._who, waited=time.monotonic() - call[1])
                wait.seconds_left(call[0])

    def _is_busy(self) -> bool:
        return bool(self._call or (self.transport == NCCL and self._communicator.pending))

    def _end_left_behind(self, cause: str) -> None:
        """Within a host NCCL does not notice, and its kernel would wait for ever."""
        if self.failure is None:
            self._is_left_behind = True
            self.end(ChannelClosedError(f"the group {self.name!r} has ended, as {cause}"))

    def _sleep(self, seconds: float | None) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _is_withdrawn(self) -> bool:
        own = self.assignment
        try:
            return own is not None and self._declarations.store.get(own.key) is None
        except Exception:  # a formed group does not need Ray's control service
            _logger.debug("Ray cannot be asked about group %r", self.name, exc_info=True)
            return False

    def _release(self) -> None:
        with self._lock:
            communicator, self._communicator = self._communicator, None
        try:
            if self.assignment is not None:
                self._declarations.store.delete(self.assignment.key)
            if self.transport == NCCL and communicator is not None and not self._abort_cause:
                self._drain(communicator)
        finally:
            self._drained.set()
            if self.transport == NCCL:
                self._rendezvous.close(linger=True)
            self.pairing.close()
            self._destroy(communicator)
            self.pairing.join(_CLOSE_SECONDS)

    def _drain(self, communicator: NcclCommunicator) -> None:
        """For as long as the peers live, and may yet make the same calls. A call that is in
        progress gets only a moment, as its caller will be told."""
        pending, moment = communicator.pending, Deadline(_WATCH_SECONDS)
        began = call[1] if (call := self._call) else math.inf
        self.pairing.announce_leaving()
        while self._call is not None or pending:
            cause = self.pairing.why_never_matched()
            self._abort_cause = self._abort_cause or cause
            if self._abort_cause or pending.is_closed:
                return
            if moment.passed and call and not any(work.since < began for work in pending):
                return
            time.sleep(_DRAIN_POLL_SECONDS)
        self.pairing.announce_left()

    def _destroy(self, communicator: Any) -> None:
        if communicator is not None:
            try:
                with self.backend.selected():
                    communicator.destroy()
            except Exception:
                _logger.exception("The communicator of group %r could not be destroyed.", self.name)


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="tensorwire-group", daemon=True)
    thread.start()
    return thread


def _is_interrupt(error: BaseException) -> bool:
    return not isinstance(error, Exception) or is_interrupt(error)


def _fresh(error: BaseException) -> BaseException:
    """Without a traceback, which would keep each caller's arrays alive."""
    try:
        twin = copy.copy(error)
    except Exception:  # a registered class may raise anything
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    twin.__cause__ = error.__cause__
    return twin
