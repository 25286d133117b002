"""What a member of a named group knows of its peers' calls, and the messages that tell it.
`pairing.py` has the rules that they serve.

The messages:

    graph    key, whether the sender is in it       answered in kind, once
    stop     key, last execution, cause, is failure answered by "heard"
    enter    key, execution, collectives so far     P1
    send     key or None, execution, shape, dtype   P2
    made     collectives so far                     now and then
    stuck    sends received so far                  from a long recv that is in no execution
    refused  collectives so far, cause
    end      cause
    leaving  collectives so far, sends received     with NCCL; `left` follows if it aborts nothing
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ..executions import Execution, LocalGraph, Stop, find_graph
from .mailbox import Mailbox

__all__ = ["Peer", "Peers", "exposed", "has_stale", "refused_alone"]


@dataclass(slots=True)
class _Sent:
    execution: Execution | None
    shape: Sequence[int]
    dtype: str
    is_stale: bool = False


@dataclass(slots=True)
class Peer:
    rank: int
    #: Its announcements that have not been used: an execution, and its count of collectives.
    entered: deque[tuple[Execution, int]] = field(default_factory=deque)
    sends: deque[_Sent] = field(default_factory=deque)
    #: What it has been told of, and has not answered.
    unheard: deque[tuple[LocalGraph, Stop]] = field(default_factory=deque)
    made: int = 0
    #: Messages to it, and from it.
    sent: int = 0
    received: int = 0
    stuck_at: int = -1
    #: Once it is leaving: all the collectives that it has made, and sends that it has received.
    final_counts: tuple[int, int] | None = None
    has_left: bool = False
    #: For each of its refusals that this member has not matched: `made` at the time, and why.
    refusals: deque[tuple[int, str]] = field(default_factory=deque)
    #: The same for those of this member that it has not matched.
    owed_refusals: deque[tuple[int, str]] = field(default_factory=deque)


@dataclass(slots=True)
class _Sharing:
    """What is known of the peers and one graph."""

    asked: set[int] = field(default_factory=set)
    answered: set[int] = field(default_factory=set)
    mates: set[int] = field(default_factory=set)
    #: By mate: the last execution that has stopped there, and why.
    stops: dict[int, tuple[float, str]] = field(default_factory=dict)
    mates_failure: str = ""
    #: Whether one of its calls has been matched with a call outside its execution.
    is_exposed: bool = False


class Peers:
    """For one thread at a time. What it posts leaves when the caller flushes the mailbox."""

    def __init__(self, rank: int, size: int, created_at: float) -> None:
        self._rank, self._created_at = rank, created_at
        self.by_rank = {peer: Peer(peer) for peer in range(size) if peer != rank}
        self.graphs: WeakKeyDictionary[LocalGraph, _Sharing] = WeakKeyDictionary()
        self.mailbox = Mailbox(self._on_message)
        #: This member's collectives that have been let through.
        self.made = 0
        #: One more than `made` while a collective waits to be let through.
        self.reached = 0
        #: The execution of that collective, once it has been announced.
        self.entering: Execution | None = None
        #: The peers that may have stops to answer or stale sends; and those with open refusals.
        self.unsettled: set[int] = set()
        self.refusing: set[int] = set()
        #: Those that have `final_counts`.
        self.leaving: list[Peer] = []
        #: Why the group must end, once that is found.
        self.fault = ""

    def own_failure(self, graph: LocalGraph) -> str:
        is_recent = graph.failed_at >= self._created_at
        return f"on rank {self._rank}, {graph.failure}" if is_recent else ""

    def drop_entries(self, peer: Peer) -> None:
        entered = peer.entered
        while entered and entered[0][0] != self.entering and entered[0][0].is_over:
            entered.popleft()

    def note_refusal(self, cause: str) -> None:
        for peer in self.by_rank.values():
            if peer.refusals:
                self._match_refusals((self.made, cause), peer.refusals.popleft())
            else:
                peer.owed_refusals.append((self.made, cause))
        self.refusing.update(self.by_rank)
        self.mailbox.post(self.by_rank, "refused", self.made, cause)

    def _match_refusals(self, own: tuple[int, str], theirs: tuple[int, str]) -> None:
        """A call on a device does not wait, so they may be refusals of different calls."""
        if own[0] != theirs[0]:
            self.fault = self.fault or refused_alone(min(own, theirs)[1])

    def note_stop(self, graph: LocalGraph) -> None:
        if (sharing := self.graphs.get(graph)) is None:
            return
        if sharing.is_exposed and (cause := self.own_failure(graph)):
            self.fault = self.fault or exposed(cause)
        else:
            outsiders = sharing.answered - sharing.mates
            self._tell_stop(graph, (sharing.asked - outsiders) & self.mailbox.readers.keys())

    def sharing(self, graph: LocalGraph) -> _Sharing:
        return self.graphs.get(graph) or self.graphs.setdefault(graph, _Sharing())

    def ask(self, graph: LocalGraph, ranks: Collection[int]) -> None:
        """It is an answer too. The stop comes first, so that no peer sends before it has heard."""
        sharing = self.sharing(graph)
        ranks = [rank for rank in ranks if rank not in sharing.asked]
        sharing.asked.update(ranks)
        if graph.stop.last >= 0:
            self._tell_stop(graph, ranks)
        self.mailbox.post(ranks, "graph", graph.key, True)

    def _tell_stop(self, graph: LocalGraph, ranks: Collection[int]) -> None:
        stop = graph.stop
        for peer in map(self.by_rank.__getitem__, ranks):
            peer.unheard.append((graph, stop))
            for sent in peer.sends:
                sent.is_stale |= _covers(graph, stop, sent.execution)
        self.unsettled.update(ranks)
        failure = self.own_failure(graph)
        self.mailbox.post(ranks, "stop", graph.key, stop.last, stop.cause, failure)

    def _on_message(self, rank: int, message: list[Any]) -> None:
        getattr(self, f"_on_{message[0]}_message")(self.by_rank[rank], *message[1:])

    def _on_graph_message(self, peer: Peer, key: str, is_mate: bool) -> None:
        if (graph := find_graph(key)) is None:
            if is_mate:
                self.mailbox.post((peer.rank,), "graph", key, False)
            return
        sharing = self.sharing(graph)
        if is_mate:
            sharing.mates.add(peer.rank)
        sharing.answered.add(peer.rank)
        self.ask(graph, (peer.rank,))

    def _on_stop_message(self, peer: Peer, key: str, last: float, cause: str, failure: str) -> None:
        self.mailbox.post((peer.rank,), "heard")
        if (graph := find_graph(key)) is not None:
            sharing = self.sharing(graph)
            sharing.stops[peer.rank] = last, cause
            sharing.mates_failure = sharing.mates_failure or failure
            if sharing.is_exposed and failure:
                self.fault = self.fault or exposed(failure)

    def _on_heard_message(self, peer: Peer) -> None:
        peer.unheard.popleft()

    def _on_enter_message(self, peer: Peer, key: str, number: int, made: int) -> None:
        if (graph := find_graph(key)) is not None:
            if self.entering is None:
                self.drop_entries(peer)
            peer.entered.append((Execution(graph, number), made))

    def _on_send_message(
        self, peer: Peer, key: str | None, number: int, shape: Sequence[int], dtype: str
    ) -> None:
        graph = None if key is None else find_graph(key)
        execution = None if graph is None else Execution(graph, number)
        is_stale = bool(peer.unheard) and any(_covers(*it, execution) for it in peer.unheard)
        peer.sends.append(_Sent(execution, shape, dtype, is_stale))

    def _on_made_message(self, peer: Peer, made: int) -> None:
        peer.made = made

    def _on_stuck_message(self, peer: Peer, received: int) -> None:
        peer.stuck_at = received

    def _on_refused_message(self, peer: Peer, made: int, cause: str) -> None:
        if peer.owed_refusals:
            self._match_refusals(peer.owed_refusals.popleft(), (made, cause))
            return
        peer.refusals.append((made, cause))
        self.refusing.add(peer.rank)  # before looking, so that no call begins unseen
        if self.reached > made:
            self.fault = self.fault or refused_alone(cause)

    def _on_leaving_message(self, peer: Peer, made: int, received: int) -> None:
        peer.final_counts = made, received
        self.leaving.append(peer)

    def _on_left_message(self, peer: Peer) -> None:
        peer.has_left = True

    def _on_end_message(self, _peer: Peer, cause: str) -> None:
        self.fault = self.fault or cause


def has_stale(peer: Peer) -> bool:
    try:
        return peer.sends[0].is_stale
    except IndexError:
        return False


def _covers(graph: LocalGraph, stop: Stop, execution: Execution | None) -> bool:
    if execution is None or execution.graph is not graph:
        return False
    return stop.first <= execution.number <= stop.last


def exposed(failure: str) -> str:
    return f"{failure}, and that graph's steps make calls that cannot be matched by their execution"


def refused_alone(cause: str) -> str:
    return f"{cause}, and another member made the call"
