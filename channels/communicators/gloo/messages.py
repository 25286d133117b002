"""The calls of a Gloo group, as messages.

A collective has a number, and one or two steps in which every member sends a piece, perhaps an
empty one, to every other. Each piece says in words what the call is.

M1  If any two members disagree, all find out in the first step, and none takes a second.
M2  A collective that times out or is interrupted stays open, and keeps its pieces. The member's
    next one resumes it if it is the same call with the same elements, and otherwise gives it up.
M3  A member that comes while a peer has paused waits to hear which of the two it will be.
M4  A collective ends, and a message is used up, only once the result is in place, and no call
    follows. So a call that Ctrl-C cuts short can be repeated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import ChannelError
from ..cpu.group import Vigil, name_ranks
from .group import Group, Peer
from .link import INLINE_BYTES, NOTHING, Kind, Message, new_bytes

__all__ = ["Messenger"]


@dataclass
class _Call:
    number: int
    words: bytes
    #: A snapshot, as bytes.
    source: Any
    is_repeat: bool = False
    step: int = 0
    #: Steps and ranks.
    sent: set[tuple[int, int]] = field(default_factory=set)
    #: The pieces of the steps that are complete, by step and rank.
    heard: dict[int, dict[int, Message]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"collective {self.number} ({self.words.decode()})"


class Messenger:
    def __init__(self, group: Group, timeout: float | None) -> None:
        self.rank, self.size = group.rank, group.size
        self.timeout = timeout
        self._group = group
        self._call = _Call(0, b"", NOTHING)

    def send(self, rank: int, words: bytes, elements: Any) -> None:
        group, peer = self._group, self._group.peers[rank]
        self._wait(
            lambda: peer.link.has_room or peer.cause or group.failure or group.departure,
            lambda: f"rank {rank} to receive what it was sent earlier",
        )
        self._check_present(peer)
        payload = _bytes_of(elements)
        peer.link.send(words, payload if len(payload) <= INLINE_BYTES else self._copy(payload))

    def receive(self, rank: int, words: bytes) -> Any:
        """The caller then calls `use_up`. A message that is not as `words` say is used up here,
        so later calls still pair off."""
        group, peer = self._group, self._group.peers[rank]
        self._wait(
            lambda: peer.inbox or peer.cause or group.failure or group.departure,
            lambda: f"rank {rank} to send",
        )
        with group.changed.lock:
            message = peer.inbox[0] if peer.inbox and not group.departure else None
        if message is None:
            self._check_present(peer)
        assert message is not None
        if message.words != words:
            sent, message = message.words.decode(), None  # the traceback would hold its memory
            self.use_up(rank)
            raise ValueError(
                f"rank {rank} sent {sent}, and rank {self.rank} expected {words.decode()}"
            )
        return message.payload

    def use_up(self, rank: int) -> None:
        peer = self._group.peers[rank]
        try:
            peer.link.note_consumed(peer.inbox[0])
            del peer.inbox[0]
        except IndexError:  # leaving empties the inbox
            pass

    def run(
        self,
        words: bytes,
        source: Any,
        algorithm: Callable[[Any], None],
        restore: Callable[[Any], None],
    ) -> None:
        """Make a collective. `algorithm` gets a snapshot of `source`, and calls `swap`. `restore`
        gets its bytes if the call is cut short when it may have written its result."""
        group, call, given = self._group, self._call, _bytes_of(source)
        group.check_open()
        is_open, is_begun = call.number > group.finished, False
        try:
            if is_open and call.words == words and np.array_equal(call.source, given):
                call.is_repeat, call.step = True, 0
                self._tell_all(Kind.RESUME)
            else:
                call.words = b""  # even if this is cut short, it is not resumed without its pieces
                self._end(call)
                call = self._call = _Call(call.number + 1, words, self._copy(given))
            is_begun = True
            algorithm(call.source.view(source.dtype))
            self._end(call)
        except BaseException:
            if call.number > group.finished:
                if is_begun and call.heard:
                    restore(call.source)
                elif not call.heard:
                    self._tell_all(Kind.PAUSE)
            raise

    def swap(self, pieces: list[Any], dtype: Any) -> list[Any]:
        """One step. Each peer is sent the piece with its rank, which its own then replaces.
        The pieces must never change afterwards."""
        call, peers = self._call, self._group.peers.values()
        for peer in peers:
            if (call.step, peer.rank) not in call.sent:
                piece = _bytes_of(pieces[peer.rank])
                peer.link.post(Kind.PIECE, call.number, call.step, call.words, piece)
                call.sent.add((call.step, peer.rank))
        if call.step not in call.heard:
            call.heard[call.step] = self._await_step(call)
        for rank, message in call.heard[call.step].items():
            if message.words != call.words:
                self._end(call)
                raise ValueError(
                    f"the members disagree: rank {self.rank} called {call.words.decode()}, and "
                    f"rank {rank} called {message.words.decode()}"
                )
            pieces[rank] = np.frombuffer(message.payload, dtype)
        call.step += 1
        return pieces

    def scratch(self, count: int, dtype: Any) -> Any:
        return np.frombuffer(new_bytes(self._group.pool, count * dtype.itemsize), dtype)

    def _await_step(self, call: _Call) -> dict[int, Message]:
        group, key, peers = self._group, (call.number, call.step), self._group.peers.values()
        heeds_pauses = not (call.step or call.is_repeat)  # or two who take turns would never meet
        absent: list[Peer] = []
        pieces: dict[int, Message] = {}

        def is_complete() -> bool:
            absent[:] = [
                peer
                for peer in peers
                if key not in peer.pieces or (heeds_pauses and peer.paused == call.number)
            ]
            if not absent:
                pieces.update({peer.rank: peer.pieces[key] for peer in peers})
                return True
            group.check_open()
            if quitters := [peer.rank for peer in absent if peer.latest > call.number]:
                self._end(call)
                raise ChannelError(
                    f"{call} has failed: {name_ranks(quitters)} gave it up, after a time-out "
                    f"or an interruption, and went on to another"
                )
            for peer in peers:
                if peer.cause and (peer in absent or peer.finished < call.number):
                    raise group.fail(peer.cause)
            return False

        self._wait(is_complete, lambda: f"{name_ranks([it.rank for it in absent])} in {call}")
        return pieces

    def _wait(self, is_over: Callable[[], object], awaited: Callable[[], str]) -> None:
        changed = self._group.changed
        with changed.lock:
            if is_over():
                return
        vigil = Vigil(self.rank, self.timeout)
        while not changed.wait_for(is_over, vigil.seconds_left(awaited())):
            pass

    def _check_present(self, peer: Peer) -> None:
        self._group.check_open()
        if peer.cause:
            raise self._group.fail(peer.cause)

    def _tell_all(self, kind: Kind) -> None:
        for peer in self._group.peers.values():
            peer.link.post(kind, self._call.number)

    def _end(self, call: _Call) -> None:
        group = self._group
        if call.number > group.finished:
            with group.changed.lock:
                for peer in group.peers.values():
                    for key in [key for key in peer.pieces if key[0] <= call.number]:
                        del peer.pieces[key]
            group.finished, call.source, call.heard = call.number, NOTHING, {}

    def _copy(self, payload: Any) -> Any:
        snapshot = self.scratch(len(payload), payload.dtype)
        snapshot[...] = payload
        return snapshot


def _bytes_of(elements: Any) -> Any:
    return elements.view(np.uint8) if len(elements) else NOTHING
