"""Moves a member's messages with Gloo's send and recv, on a thread for each lane and direction.

A message is a frame, of bounded size, and then its payload if that did not fit in the frame. So
Gloo sees only flat bytes of ours, and never more of them than the receiver has made room for.

Gloo wakes nobody when a connection ends in the middle of a transfer. So a thread waits only to
receive an empty one, which has no middle: the receiver for one that follows each transfer, and the
sender, before it lets go of its memory, for one that comes back.
"""

import ctypes
import os
import socket
import struct
import sys
import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from itertools import product
from typing import Any, cast

from ..._native._core import OPEN, RingClosed, wait
from ..host.bridge import SLOTS, Bridge
from ..host.group import HostGroup
from ..host.links import LANES, Link, direct_slots

__all__ = ["GlooBridge"]

#: The state of a shut ring, whether to reply, and the lengths of the header and the payload.
_PREFIX = struct.Struct("<I?HQ")
_FRAME_BYTES = 64 << 10
#: Small messages share a reply.
_FRAMES_PER_REPLY = 16
#: Added to a lane's number.
_REPLY_TAG, _UNUSED_TAG = len(LANES), 2 * len(LANES)
#: How often a thread whose ring is full looks whether the sender has left.
_FULL_SECONDS = 0.25
#: For SO_LINGER: closing resets the connection.
_RESET = struct.pack("ii", 1, 0)
#: Gloo has no "for ever", and its clock overflows at 292 years.
_A_CENTURY = timedelta(days=36_500)

_bridges: "weakref.WeakSet[GlooBridge]" = weakref.WeakSet()


class GlooBridge(Bridge):
    def __init__(self, group: HostGroup, gloo: Any) -> None:
        peers = [rank for rank in range(group.size) if rank != group.rank]
        # A backlog waits at the receiver, where it outlives its sender.
        super().__init__(group, peers, SLOTS, 8 * direct_slots(group.size))
        self._gloo = gloo
        self._torch = sys.modules["torch"]
        self._empty = [self._torch.empty(0, dtype=self._torch.uint8, device="cpu")]
        #: By peer and tag: Gloo's work, which holds the memory that it may still touch.
        self._pending: dict[tuple[int, int], list[Any]] = {}
        self._in_flight: dict[Link, int] = {}
        self._overflowing: set[Link] = set()
        self._threads: list[threading.Thread] = []
        _bridges.add(self)

    def _keep(self, peer: int, purpose: int, sock: socket.socket) -> None:
        """It tells of a death too, as Gloo's own sockets stay open in a forked child."""
        super()._keep(peer, purpose, sock)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)

    def _start_threads(self) -> None:
        for ends, lane, run in product(self._ends.values(), LANES, (self._receive, self._send)):
            thread = threading.Thread(None, run, "tensorwire-gloo", (ends[lane], lane), daemon=True)
            thread.start()
            self._threads.append(thread)

    def _bytes_in_flight(self) -> int:
        return sum(self._in_flight.copy().values())

    def _disconnect(self) -> None:
        """Gloo's `abort` and `shutdown` wake nobody, but a time-out ends every connection."""
        for peer in self._ends:
            with suppress(RuntimeError):
                self._gloo.recv(self._empty, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        for thread in self._threads:
            thread.join()
        self._gloo = None
        self._pending.clear()

    def _send(self, link: Link, lane: int) -> None:
        peer, state = link.rank, OPEN
        sends = self._pending[peer, lane] = []
        try:
            while state == OPEN:
                try:
                    header, payload = cast("list[Any]", link.reader.receive())
                except RingClosed:
                    header, payload, state = b"", b"", link.state()
                size = self._in_flight[link] = memoryview(payload).nbytes
                is_inline = _is_inline(len(header), size)
                is_due = state != OPEN or not is_inline or len(sends) >= 2 * _FRAMES_PER_REPLY
                frame = bytearray(_PREFIX.pack(state, is_due, len(header), size)) + header
                for part in (frame + payload,) if is_inline else (frame, payload):
                    sends.extend(self._gloo.send(it, peer, lane) for it in self._transfers(part))
                del payload, part
                if is_due:
                    self._gloo.recv(self._empty, peer, _REPLY_TAG + lane).wait(_A_CENTURY)
                    sends.clear()
                self._in_flight[link] = 0
        except (RuntimeError, RingClosed):  # the connection has ended, as the receivers find too
            pass
        except Exception as error:
            self._on_break(peer, error)
        self._on_delivered(link)

    def _receive(self, link: Link, lane: int) -> None:
        peer, frame, state = link.rank, bytearray(_FRAME_BYTES), OPEN
        link.writer.takes_loans = True
        try:
            while state == OPEN:
                self._receive_into(frame, peer, lane)
                state, is_due, length, size = _PREFIX.unpack_from(frame)
                if state == OPEN:
                    self._publish(link, lane, memoryview(frame)[_PREFIX.size :], length, size)
                else:
                    self._on_end(link, state)
                if is_due:
                    reply = self._gloo.send(self._empty, peer, _REPLY_TAG + lane)
                    self._pending[peer, _REPLY_TAG + lane] = [reply]
        except RuntimeError:
            self._on_lost(peer)
        except Exception as error:
            self._on_lost(peer, error)

    def _publish(self, link: Link, lane: int, frame: memoryview, length: int, size: int) -> None:
        payload: Any = frame[length : length + size]
        if not _is_inline(length, size):
            payload = None
            with suppress(RingClosed):
                payload = self._arenas.own.lend(size)
            payload = bytearray(size) if payload is None else payload
            self._receive_into(payload, link.rank, lane)
        with suppress(RingClosed):  # the member reads no more, but the peer awaits its reply
            if self._await_room(link):
                link.writer.send([frame[:length], payload])
            elif not self._group.has_left:
                overflow = self.links[link.rank][lane].overflow
                overflow.append([bytearray(frame[:length]), bytearray(payload)])

    def _await_room(self, link: Link) -> bool:
        """False from when the ring is full and the peer has left, as the end of its other lane
        shows. The rest is taken in at once, so that it need not wait for an idle member."""
        while link not in self._overflowing:
            if wait((link.writer,), _FULL_SECONDS) is not None:
                return True
            if not self._ended.isdisjoint(self._ends[link.rank]):
                self._overflowing.add(link)
        return False

    def _receive_into(self, memory: Any, peer: int, lane: int) -> None:
        receives = [self._gloo.recv(it, peer, lane) for it in self._transfers(memory)]
        receives[-1].wait(_A_CENTURY)

    def _transfers(self, memory: Any) -> tuple[list[Any], list[Any]]:
        return [self._torch.frombuffer(memory, dtype=self._torch.uint8)], self._empty


def _is_inline(header_bytes: int, payload_bytes: int) -> bool:
    return _PREFIX.size + header_bytes + payload_bytes <= _FRAME_BYTES


def _disown_all() -> None:
    """Never freed: Gloo would wait for threads that a forked child does not have."""
    for bridge in _bridges:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(bridge))


os.register_at_fork(after_in_child=_disown_all)
