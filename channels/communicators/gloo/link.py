"""Messages to and from one peer, over Gloo's send and recv.

A message is a frame, of bounded size, and then its payload if that did not fit in the frame. So
Gloo sees only flat bytes, and never more of them than the receiver has made room for.

L1  Gloo wakes nobody when a connection ends in the middle of a transfer. So each transfer is
    followed by an empty one, which has no middle, and only that is waited for.
L2  For the same reason no send is waited for. It is kept until the peer confirms it.
L3  Gloo touches only memory of ours, never a caller's.
"""

import struct
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ..host.pool import HostPool

__all__ = ["INLINE_BYTES", "NOTHING", "Kind", "Link", "Message", "new_bytes"]

INLINE_BYTES = 64 << 10
NOTHING = np.empty(0, np.uint8)

#: Kind, serial, confirmed, consumed, number, step, and the lengths of the words and the payload.
_HEADER = struct.Struct("<BQQQQBHQ")
_MOST_WORDS_BYTES = 1024
_FRAME_BYTES = _HEADER.size + _MOST_WORDS_BYTES + INLINE_BYTES
_OPEN_FRAMES = 2
_FRAME_TAG, _PAYLOAD_TAG, _UNUSED_TAG = range(3)
#: What a message counts for, beside its payload.
_MESSAGE_WEIGHT = 4096
_CONFIRM_EVERY_BYTES = 256 << 10
#: How far the sender may be ahead of the peer's `recv` calls before it waits.
_WINDOW_BYTES = 8 << 20
_POOLED_BYTES = 1 << 20
#: Gloo has no "for ever", and its clock overflows at 292 years.
_A_CENTURY = timedelta(days=36_500)


class Kind(IntEnum):
    #: What `send` sent. Its number is the weight of all such messages so far.
    DIRECT = 0
    #: One step of the collective with this number.
    PIECE = 1
    #: The sender is not in that collective now, though its first piece has been sent.
    PAUSE = 2
    RESUME = 3
    #: The sender makes no more calls. The words say why, and the number is its last collective.
    FAREWELL = 4
    #: Only the counts that every frame has.
    RECEIPT = 5


class Message(NamedTuple):
    kind: int
    number: int
    step: int
    words: bytes
    payload: Any


def new_bytes(pool: HostPool, size: int) -> Any:
    return pool.take(size) if size >= _POOLED_BYTES else np.empty(size, np.uint8)


class Link:
    """Any thread may post. One listens."""

    def __init__(self, group: Any, rank: int, pool: HostPool) -> None:
        self.rank = rank
        self._group, self._pool = group, pool
        self._torch = sys.modules["torch"]
        self._empty = [self._torch.empty(0, dtype=self._torch.uint8, device="cpu")]
        self._lock = threading.RLock()
        #: Each frame's serial, its payload's size, and Gloo's sends (L2).
        self._unconfirmed: deque[tuple[int, int, list[Any]]] = deque()
        self._posted = self._heard = self._weight_to_confirm = 0
        self._sent = self._consumed_there = 0
        self._consumed_here = self._consumed_as_told = 0

    @property
    def has_room(self) -> bool:
        return self._sent - self._consumed_there < _WINDOW_BYTES

    @property
    def has_heard(self) -> bool:
        return self._heard > 0

    @property
    def serial(self) -> int:
        """Of the latest message."""
        return self._posted

    def has_delivered(self, serial: int) -> bool:
        with self._lock:
            return not self._unconfirmed or self._unconfirmed[0][0] > serial

    def bytes_in_flight(self) -> int:
        with self._lock:
            return sum(size for _, size, _ in self._unconfirmed)

    def send(self, words: bytes, payload: Any) -> None:
        weight = self._sent + _MESSAGE_WEIGHT + payload.nbytes
        self.post(Kind.DIRECT, weight, 0, words, payload)
        self._sent = weight

    def note_consumed(self, message: Message) -> None:
        self._consumed_here = message.number
        if message.number - self._consumed_as_told >= _WINDOW_BYTES // 4:
            self.post(Kind.RECEIPT)

    def post(
        self, kind: Kind, number: int = 0, step: int = 0, words: bytes = b"", payload: Any = NOTHING
    ) -> None:
        """Never waits. `payload` is flat bytes, which must not change unless they are inline."""
        words, size = words[:_MOST_WORDS_BYTES], payload.nbytes
        with self._lock:
            if self._group is None:
                return
            self._posted += 1
            consumed = self._consumed_here
            counts = self._posted, self._heard, consumed
            frame = bytearray(_HEADER.pack(kind, *counts, number, step, len(words), size)) + words
            transfers, tags = [], [_FRAME_TAG] * 2
            if size <= INLINE_BYTES:
                frame += payload.data
            else:
                transfers, tags = [self._tensor(payload), self._empty], tags + [_PAYLOAD_TAG] * 2
            transfers[:0] = self._tensor(frame), self._empty
            sends: list[Any] = []
            self._unconfirmed.append((self._posted, size, sends))
            with suppress(RuntimeError):  # the connection has ended, as the listener finds too
                # No bytecode runs in between, so Ctrl-C cannot leave half a message.
                sends.extend(map(self._group.send, transfers, repeat(self.rank), tags))
            self._weight_to_confirm, self._consumed_as_told = 0, consumed

    def listen(self) -> Iterator[Message]:
        """Raises RuntimeError, from Gloo, when the connection ends."""
        frames = (np.empty(_FRAME_BYTES, np.uint8) for _ in range(_OPEN_FRAMES))
        expected = deque((frame, self._expect(frame, _FRAME_TAG)) for frame in frames)
        while True:
            frame, receives = expected.popleft()
            receives[-1].wait(_A_CENTURY)
            yield self._read(frame.data)
            # If the connection has ended, what came before that is still to be read.
            try:
                expected.append((frame, self._expect(frame, _FRAME_TAG)))
            except RuntimeError:
                if not expected:
                    raise
            if self._weight_to_confirm >= _CONFIRM_EVERY_BYTES:
                self.post(Kind.RECEIPT)

    def sever(self) -> None:
        """Gloo's `abort` and `shutdown` wake nobody, but a time-out ends every connection."""
        with self._lock, suppress(RuntimeError):
            if self._group is not None:
                self._group.recv(self._empty, self.rank, _UNUSED_TAG).wait(timedelta(0, 0, 1000))

    def release(self) -> None:
        """Once nothing listens."""
        with self._lock:
            self._group = None
            self._unconfirmed.clear()

    def _tensor(self, memory: Any) -> list[Any]:
        return [self._torch.frombuffer(memory, dtype=self._torch.uint8)]

    def _expect(self, memory: Any, tag: int) -> list[Any]:
        """Keep the result, and wait for its last item (L1)."""
        transfers = self._tensor(memory), self._empty
        return [self._group.recv(transfer, self.rank, tag) for transfer in transfers]

    def _read(self, frame: memoryview) -> Message:
        kind, serial, confirmed, consumed, number, step, length, size = _HEADER.unpack_from(frame)
        start = _HEADER.size + length
        if size <= INLINE_BYTES:
            payload = bytearray(frame[start : start + size])
        else:
            payload = new_bytes(self._pool, size)
            receives = self._expect(payload, _PAYLOAD_TAG)
            receives[-1].wait(_A_CENTURY)
        with self._lock:
            self._heard, self._consumed_there = serial, consumed
            self._weight_to_confirm += _MESSAGE_WEIGHT + size
            while self._unconfirmed and self._unconfirmed[0][0] <= confirmed:
                self._unconfirmed.popleft()
        return Message(kind, number, step, bytes(frame[_HEADER.size : start]), payload)
