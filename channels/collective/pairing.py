"""Keeps a named group's calls from being matched with the wrong calls of other members.

A communicator matches calls by their order alone, so one that a member leaves out would shift all
later ones. Here a call is let through only once it is known to meet its own counterparts.

P1  Members that are both in a graph are *mates* in it. A collective in a step starts only when each
    mate has announced the same one: the same execution, after as many collectives. A member may
    give up one that it has announced, so none is announced in an execution that a mate has stopped.
P2  A send is announced with its execution, and waits for nobody. What was sent in an execution
    that has stopped on the receiver is discarded.
P3  A member tells its mates when an execution stops on it. Their calls in it then fail, and it
    makes no call until they have answered, and so have announced their last sends in it.
P4  Where nothing says which calls belong together, a call that may have been left out ends the
    group: one that was refused on some members only, or that a failed step owed to no mate.
"""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from .. import executions
from ..control.group import Rendezvous, name_ranks
from ..errors import ChannelClosedError, ChannelError
from ..executions import Execution, LocalGraph, current_execution, graphs_in_a_step
from ..waiting import SlowWait
from .peers import Peer, Peers, exposed, has_stale, refused_alone

__all__ = ["OutOfStep", "Pairing", "UnmatchedCallError"]

#: How long a wait looks only at the peer that it needs next, with the lock held.
_BRIEF_SECONDS = 0.005
#: The listener's rest between looks, so that a busy group does not wake it for each message.
_REST_SECONDS = 0.02
_CHECK_SECONDS = 0.1
_SAME_PLACE = "members that share a graph must make a call in the same execution, or all outside it"


class UnmatchedCallError(ChannelError):
    """A call in a step has no counterpart. Its execution fails, and the group goes on."""

    def __str__(self) -> str:
        return super().__str__().removeprefix("System error: ")


class OutOfStep(Exception):
    """Later calls could be matched wrongly, so the group must end."""


class Pairing:
    """A member's calls come one at a time, with `call_lock` held. `check` raises once the group
    has failed, `end` fails it, and `discard` receives a peer's next message and drops it."""

    def __init__(
        self,
        rank: int,
        size: int,
        created_at: float,
        call_lock: threading.Lock,
        check: Callable[[], None],
        end: Callable[[str], None],
        discard: Callable[[int, Sequence[int], str], None],
    ) -> None:
        self._rank, self._call_lock = rank, call_lock
        self._check, self._end, self._discard = check, end, discard
        self._known = Peers(rank, size, created_at)
        self._peers, self._mailbox = self._known.by_rank, self._known.mailbox
        self._lock = threading.RLock()
        #: The count of collectives that the peers were last told of.
        self._published = 0
        self._listener: threading.Thread | None = None
        self._is_waiting = self._has_ended = False
        #: If so, each collective waits for all members, and a send outlives its sender.
        self.is_on_host = False
        if self._peers:
            executions.named_groups.add(self)

    def open(self, rendezvous: Rendezvous) -> None:
        if self._peers:
            self._mailbox.open(rendezvous)
            executions.listeners.add(self._on_stop)

    def start(self) -> None:
        """Once the communicator has been built."""
        if self._peers:
            listener = threading.Thread(target=self._listen, name="tensorwire-group", daemon=True)
            listener.start()
            self._listener = listener

    def close(self) -> None:
        executions.listeners.discard(self._on_stop)
        executions.named_groups.discard(self)
        self._mailbox.close()

    def join(self, seconds: float) -> None:
        if self._listener is not None:
            self._listener.join(seconds)

    def announce_end(self, cause: str) -> None:
        """The lock is not waited for, as its holder may be stuck until the group has ended."""
        if not self._has_ended and self._lock.acquire(timeout=_CHECK_SECONDS):
            try:
                self._has_ended = True
                self._mailbox.post(self._peers, "end", cause)
                self._mailbox.flush(may_wait=False)
            finally:
                self._lock.release()

    def announce_leaving(self) -> None:
        """No more calls will be let through, and those that have been may be unfinished."""
        with self._lock:
            for rank, peer in self._peers.items():
                self._mailbox.post((rank,), "leaving", self._known.made, peer.received)
            self._mailbox.flush()

    def announce_left(self) -> None:
        with self._lock:
            self._mailbox.post(self._peers, "left")
            self._mailbox.flush()

    def why_never_matched(self) -> str:
        """Why a call that has been let through may never finish. Empty while each still can."""
        with self._lock:
            self._mailbox.receive()
            for rank, peer in self._peers.items():
                if rank not in self._mailbox.readers and not peer.has_left:
                    return f"rank {rank} has died, or has aborted its own calls"
            return self.why_left_behind() or self._known.fault

    def why_left_behind(self) -> str:
        """The same, for peers that have said that they leave. It takes no lock."""
        for peer in tuple(self._known.leaving):
            assert peer.final_counts is not None
            made, received = peer.final_counts
            if made < self._known.made or received < peer.sent:
                return f"rank {peer.rank} has left without making the same calls"
        return ""

    def publish(self, is_in_call: bool) -> None:
        """Say how far this member has got, which frees those who wait for it in another call.
        It waits for nobody, as its thread must stay free to end the group."""
        made = self._known.made
        is_due = made != self._published and (is_in_call or self._known.graphs)
        if is_due and self._lock.acquire(timeout=_CHECK_SECONDS):
            try:
                self._mailbox.post(self._peers, "made", made)
                if self._mailbox.flush(may_wait=False):
                    self._published = made
            finally:
                self._lock.release()

    def poll(self) -> None:
        """Act on what has come."""
        with self._lock:
            if not self._is_waiting:  # or the caller could sleep on with its message gone
                self._mailbox.receive()
            self._mailbox.flush()
        self._end_if_faulty()

    def refuse(self, cause: str, is_collective: bool) -> None:
        """A call has raised before it was let through."""
        if not self._peers:
            return
        if (execution := current_execution()) is not None:
            execution.fail(cause)
            return
        cause = f"on rank {self._rank}, {cause}"
        if not is_collective:
            self._end(cause)
            return
        with self._lock:
            self._known.note_refusal(cause)
            self._mailbox.flush()
        self._end_if_faulty()

    # Each of the next three returns when the communicator may be called. It raises
    # UnmatchedCallError, OutOfStep, or why a peer has gone.

    def before_collective(self, name: str) -> None:
        execution = current_execution()
        self._known.reached = self._known.made + 1
        try:
            if self._known.refusing:
                self._await(name, self._peers, self._has_refused_alike)
            mates = self._prepare(name, execution, self._peers)
            if execution is not None and mates:
                self._enter(name, execution, mates)
            for peer in self._known.leaving:  # one that has made this call is waiting for it
                if peer.final_counts and peer.final_counts[0] <= self._known.made:
                    self._check_present(peer)
            self._known.made += 1
        finally:
            self._known.reached, self._known.entering = self._known.made, None

    def before_send(self, name: str, rank: int, shape: Sequence[int], dtype: str) -> None:
        execution, peer = current_execution(), self._peers[rank]
        is_mate = self._prepare(name, execution, (rank,))
        with self._lock:
            place: tuple[str | None, int] = None, 0
            if execution is not None and is_mate:
                self._check_running(execution)
                self._check_stop(name, execution, peer)
                place = execution.graph.key, execution.number
            self._mailbox.post((rank,), "send", *place, shape, dtype)
            self._mailbox.flush()
            self._check_present(peer)
            peer.sent += 1

    def before_recv(self, name: str, rank: int) -> None:
        execution = current_execution()
        execution = execution if self._prepare(name, execution, (rank,)) else None

        def has_sent(peer: Peer) -> bool:
            if not peer.sends:
                self._check_can_send(name, execution, peer)
                return False
            if peer.sends[0].is_stale:
                return False
            if (theirs := peer.sends[0].execution) != execution:
                self._check_crossing(name, execution, peer, theirs)
            peer.sends.popleft()
            peer.received += 1
            return True

        def on_slow() -> None:
            if execution is None:
                self._mailbox.post((rank,), "stuck", self._peers[rank].received)

        self._await(name, (rank,), has_sent, on_slow)

    def _prepare(self, name: str, execution: Execution | None, ranks: Collection[int]) -> set[int]:
        """Returns the mates among `ranks`."""
        if self._known.unsettled:
            self._await(name, tuple(self._known.unsettled), self._is_settled)
        if not ranks:
            return set()
        if execution is None:
            for graph in graphs_in_a_step():
                if not _is_in_ray_call():  # the step may have handed the call to this thread
                    self._expose(graph)
            return set()
        with self._lock:
            sharing = self._known.sharing(execution.graph)
            if unknown := [rank for rank in ranks if rank not in sharing.answered]:
                self._known.ask(execution.graph, unknown)
                self._mailbox.flush()
        if unknown:
            answered, present = sharing.answered, self._mailbox.readers
            self._await(name, unknown, lambda it: it.rank in answered or it.rank not in present)
        mates = sharing.mates.intersection(ranks)
        if len(mates) < len(ranks):
            self._expose(execution.graph)
        self._check_running(execution)
        return mates

    def _expose(self, graph: LocalGraph) -> None:
        """From now on, a failure in the graph ends the group (P4)."""
        with self._lock:
            sharing = self._known.sharing(graph)
            sharing.is_exposed = True
            if cause := self._known.own_failure(graph) or sharing.mates_failure:
                raise OutOfStep(exposed(cause))

    def _enter(self, name: str, execution: Execution, mates: set[int]) -> None:
        def has_entered(peer: Peer) -> bool:
            self._known.drop_entries(peer)
            if not peer.entered:
                self._check_stop(name, execution, peer)
                self._check_not_held(name, execution, peer, is_ahead=peer.made > self._known.made)
                return False
            theirs, made = peer.entered[0]
            if theirs == execution and made == self._known.made:
                peer.entered.popleft()
                return True
            self._check_stop(name, execution, peer)
            if theirs.graph is not execution.graph:  # a third member might see only one of them
                raise OutOfStep(
                    f"ranks {self._rank} and {peer.rank} were in different graphs; {_SAME_PLACE}"
                )
            where = "at another call" if theirs == execution else f"in {theirs}"
            self._unmatched(name, execution, f"rank {peer.rank} is {where}; {_SAME_PLACE}")

        with self._lock:
            self._check_running(execution)  # under the lock, so that it comes before a stop
            for rank in mates:
                self._check_stop(name, execution, self._peers[rank])
            self._known.entering = execution
            self._mailbox.post(
                mates, "enter", execution.graph.key, execution.number, self._known.made
            )
            self._mailbox.flush()
        try:
            self._await(name, mates, has_entered)
        except UnmatchedCallError as error:
            execution.fail(str(error))  # even if this call has outlived its async step
            raise

    def _check_running(self, execution: Execution) -> None:
        if execution.is_stopped:
            raise UnmatchedCallError(
                f"rank {self._rank} makes no more calls in {execution}, as "
                f"{execution.graph.stop.cause}"
            )

    def _check_stop(self, name: str, execution: Execution, peer: Peer) -> None:
        last, cause = self._known.graphs[execution.graph].stops.get(peer.rank, (-1, ""))
        if execution.number <= last:
            self._unmatched(name, execution, f"on rank {peer.rank}, {cause}")

    def _check_not_held(self, name: str, execution: Execution, peer: Peer, is_ahead: bool) -> None:
        if is_ahead or peer.stuck_at == peer.sent:
            why = f"rank {peer.rank} is in a call outside that execution; {_SAME_PLACE}"
            self._unmatched(name, execution, why)

    def _check_can_send(self, name: str, execution: Execution | None, peer: Peer) -> None:
        is_ahead = self.is_on_host and peer.made > self._known.made
        if execution is None:
            if is_ahead:
                raise OutOfStep(
                    f"rank {self._rank} called {name}, and rank {peer.rank} called a collective"
                )
            return
        self._check_stop(name, execution, peer)
        self._check_not_held(name, execution, peer, is_ahead)
        self._known.drop_entries(peer)
        if peer.entered:
            self._unmatched(name, execution, f"rank {peer.rank} has called a collective")

    def _check_crossing(
        self, name: str, own: Execution | None, peer: Peer, theirs: Execution | None
    ) -> None:
        """A message may be received once its execution is over, as long as none has failed."""
        if own is not None:
            self._check_stop(name, own, peer)
        if theirs is not None and theirs.is_over:
            self._expose(theirs.graph)
            return
        why = f"rank {peer.rank} sent its next message in {theirs or 'no execution'}; {_SAME_PLACE}"
        if own is None:
            raise OutOfStep(f"rank {self._rank} called {name} outside an execution, and {why}")
        self._unmatched(name, own, why)

    def _unmatched(self, name: str, execution: Execution, why: str) -> NoReturn:
        raise UnmatchedCallError(
            f"{name} of rank {self._rank} has no counterpart in {execution}: {why}"
        )

    def _is_settled(self, peer: Peer) -> bool:
        if peer.rank in self._mailbox.readers and (peer.unheard or has_stale(peer)):
            return False
        if not any(sent.is_stale for sent in peer.sends):
            self._known.unsettled.discard(peer.rank)
        return True

    def _has_refused_alike(self, peer: Peer) -> bool:
        if peer.refusals:
            made, cause = peer.refusals[0]
            if made <= self._known.made:
                raise OutOfStep(refused_alone(cause))
            return True  # it has made this call, and refused a later one
        if not peer.owed_refusals:
            self._known.refusing.discard(peer.rank)
        return not peer.owed_refusals

    def _await(
        self,
        name: str,
        ranks: Collection[int],
        is_ready: Callable[[Peer], bool],
        on_slow: Callable[[], None] = lambda: None,
    ) -> None:
        """Until `is_ready` has been true once for each. It is called with the lock held."""
        mailbox = self._mailbox
        absent: list[Peer] = []
        with self._lock:
            try:
                for peer in map(self._peers.__getitem__, ranks):
                    while not is_ready(peer):
                        if absent or not mailbox.receive_from(peer.rank, _BRIEF_SECONDS):
                            absent.append(peer)
                            break
                if absent:
                    on_slow()
            finally:
                mailbox.flush()
        if not (absent or self._known.fault):
            return
        slow_wait = SlowWait(f"rank {self._rank}")
        try:
            self._is_waiting = True
            while True:
                with self._lock:
                    mailbox.receive()
                    mailbox.flush()
                self._end_if_faulty()
                self._check()
                self._discard_stale()
                with self._lock:
                    absent = [peer for peer in absent if not is_ready(peer)]
                    for peer in absent:
                        if not has_stale(peer):
                            self._check_present(peer)
                if not absent:
                    return
                awaited = f"{name_ranks([peer.rank for peer in absent])} in {name}"
                mailbox.wait(min(_CHECK_SECONDS, slow_wait.seconds_left(awaited)))
        finally:
            self._is_waiting = False

    def _check_present(self, peer: Peer) -> None:
        if peer.final_counts is not None:
            raise ChannelClosedError(f"rank {peer.rank} has left its group")
        if peer.rank not in self._mailbox.readers:
            raise self._mailbox.why_gone(peer.rank)

    def _discard_stale(self) -> None:
        """With the call lock held."""
        for peer in map(self._peers.__getitem__, tuple(self._known.unsettled)):
            while has_stale(peer):
                if not (self.is_on_host or peer.rank in self._mailbox.readers):
                    raise self._mailbox.why_gone(peer.rank)  # its send has been aborted
                with self._lock:
                    sent = peer.sends.popleft()
                    peer.received += 1
                self._discard(peer.rank, sent.shape, sent.dtype)

    def _listen(self) -> None:
        """Answers the peers while this member makes no call, and frees their stale sends."""
        try:
            while True:
                self.poll()
                peers = map(self._peers.__getitem__, tuple(self._known.unsettled))
                is_backed_up = any(map(has_stale, peers))
                if is_backed_up and self._call_lock.acquire(blocking=False):
                    try:
                        self._discard_stale()
                    finally:
                        self._call_lock.release()
                if not self._mailbox.readers:
                    return
                time.sleep(_REST_SECONDS)
                self._mailbox.wait(0 if is_backed_up else None)
        except Exception as error:
            self._end(f"rank {self._rank} could not keep up with its peers: {error}")

    def _end_if_faulty(self) -> None:
        if self._known.fault:
            self._end(self._known.fault)

    def _on_stop(self, graph: LocalGraph) -> None:
        with self._lock:
            self._known.note_stop(graph)
            self._mailbox.flush()
        self._end_if_faulty()


def _is_in_ray_call() -> bool:
    from ..platform.ray_members import is_in_call

    return is_in_call()
