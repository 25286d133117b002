"""Moves messages between this process's rings and its data connections, in both directions.

A thread of its own does that, whatever the rings' users are doing. But while it has nothing in
hand, it opens a *fast path*: a thread that writes a short message sends it, and a thread that waits
reads the sockets. That spares each message a change of threads.
"""

import select
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from ..._native._core import FastPath, Notifier, RingClosed, RingReader, sleep, wait
from ...closing import CloseReason
from ...control.descriptors import explain, new_notifier
from ...control.tls import TlsSocket
from . import records
from .receiver import Receiver
from .sender import Sender

_EVENTS = 64
#: Long messages tend to come in runs, and would each have to be handed to the relay's thread. So
#: after one, the thread does all the work for this many rounds, unless waiters can read them.
_ROUNDS_AFTER_LONG = 16
#: How long a waiter goes on reading a message, and waits for more of it, before the thread does.
_READ_SECONDS = 0.002

_Peer = TypeVar("_Peer", bound=Hashable)


@dataclass(eq=False)
class Outbound:
    """One route, from a ring to a connection for each host. Open the ring with `records.Tracked`
    if its messages may hold references. Make this before its senders are added to a running relay,
    as a receiver may ask for a close at once."""

    route: int
    ring: RingReader
    senders: Sequence[Sender]
    #: The window. With None, a message keeps its room in `ring` until the one remote reader has
    #: taken it, exactly as on one host. That needs `Inbound.consumer` at the other end.
    capacity: int | None
    #: Asked once the ring is shut and empty. The reason then follows the last message.
    why_shut: Callable[[], CloseReason] | None = None
    #: Called for each receiver, when its process has all the messages and the reason.
    on_delivered: Callable[[], None] | None = None
    on_close_request: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self.ring.holds_slots = self.capacity is None
        for sender in self.senders:
            sender.add_route(self.route, self.capacity, self._on_reply)

    def _on_reply(self, kind: int, count: int) -> None:
        if kind == records.CREDIT and self.capacity is None:
            self.ring.release(count)
        elif kind == records.DELIVERED and self.on_delivered is not None:
            self.on_delivered()
        elif kind == records.CLOSE and self.on_close_request is not None:
            self.on_close_request()


class Relay(Generic[_Peer]):
    """Its methods are for any thread, and none blocks. Callbacks run on the relay's.

    `on_lost` is called for each connection that ends, even in good order, once all that came on it
    is in the rings. Its socket stays open until `drop` or `close`, so that the peer does not blame
    this process for a break that it only saw.
    """

    def __init__(self, on_lost: Callable[[_Peer, Exception], None]) -> None:
        self._on_lost = on_lost
        self._calls: deque[Callable[[], None]] = deque()
        #: Held to touch any of the rest.
        self._lock = threading.Lock()
        self._peers: dict[Sender | Receiver, _Peer] = {}
        #: By descriptor, those that have not ended, with the events that they are polled for.
        self._open: dict[int, tuple[Sender | Receiver, int]] = {}
        self._unflushed: set[Sender | Receiver] = set()
        self._mid_message: set[Sender | Receiver] = set()
        self._ended: dict[Sender | Receiver, Exception] = {}
        self._outbound: list[Outbound] = []
        #: The outbound rings whose windows have room, and whether that may have changed.
        self._sendable: tuple[RingReader, ...] = ()
        self._is_stale = False
        self._is_closed = False
        self._is_running = False
        self._has_fast_path = self._waiters_read_long = self._are_routes_stale = False
        self._rounds_to_keep = 0
        with ExitStack() as on_error:
            self._sockets = on_error.enter_context(select.epoll())
            #: What the thread sleeps on: the sockets, unless a waiter has them, and the notifier.
            self._wakeups = on_error.enter_context(select.epoll())
            self._wakeups.register(self._sockets, select.EPOLLIN)
            self._notifier = on_error.enter_context(closing(new_notifier()))
            self._subscription = on_error.enter_context(closing(self._notifier.subscribe()))
            self._wakeups.register(self._subscription, select.EPOLLIN)
            self._fast_path = FastPath(
                self._sockets.fileno(), self._wakeups.fileno(), self._notifier
            )
            on_error.callback(self._fast_path.close)
            self._descriptors = on_error.pop_all()

    def open_fast_path(self, waiters: Notifier, reads_long: bool) -> None:
        """Before `start`. It is for the threads that wait on rings of this notifier, and that write
        those with `is_relayed`. Every route needs a window, and none may have a callback.

        With `reads_long`, which is for a relay that only receives, a waiter reads any message, and
        TLS too, unless Ctrl-C or a time-out could end its wait.
        """
        self._has_fast_path, self._waiters_read_long = True, reads_long
        self._fast_path.serve(waiters, self._read_as_waiter if reads_long else None)

    def start(self) -> None:
        threading.Thread(target=self._run, name="tensorwire-relay", daemon=True).start()

    def add(self, peer: _Peer, end: Sender | Receiver) -> None:
        """Takes over its socket. A peer may have any number of connections."""
        self._call_soon(partial(self._add, peer, end))

    def forward(self, outbound: Outbound) -> None:
        """After its senders have been added."""
        self._call_soon(partial(self._add_outbound, outbound))

    def request_close(self, receiver: Receiver, route: int) -> None:
        """Ask the other end to shut the route's ring."""
        self._call_soon(partial(self._request_close, receiver, route))

    def drop(self, peer: _Peer) -> None:
        """Close the peer's connections, and forget what was still to be sent or published."""
        self._call_soon(partial(self._drop, peer))

    def wake(self) -> None:
        """Send the credits for what consumers have taken since the last message came."""
        self._notifier.interrupt()

    def is_receiving(self, ending: _Peer | None) -> bool:
        """Whether a message is on its way into a ring, or the peer `ending` can still send one."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            if self._is_closed:
                return False
            ends = [end for end in self._peers if isinstance(end, Receiver)]
            live = [end for end in ends if end.socket.fileno() in self._open]
            return (
                any(end.is_backlogged for end in ends)
                or any(end.is_mid_message or self._peers[end] == ending for end in live)
                or bool(self._calls or self._sockets.poll(0, 1))
            )
        finally:
            self._lock.release()

    def close(self) -> None:
        """Drop every peer. Nothing may be added afterwards."""
        self._is_closed = True
        self.wake()
        if not self._is_running:
            self._release()

    def _call_soon(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        self.wake()

    def _run(self) -> None:
        with self._lock:
            self._is_running = True
        try:
            while not self._is_closed:
                try:
                    self._serve()
                except BaseException as error:
                    self._lose_all(explain(error) if isinstance(error, OSError) else error)
        finally:
            self._is_closed, self._is_running = True, False
            self._release()

    def _serve(self) -> None:
        wakeups, may_have_input = self._wakeups.fileno(), True
        while not self._is_closed:
            with self._lock:
                self._fast_path.is_open = False
                rings = self._pump(may_have_input)
                self._rounds_to_keep = max(self._rounds_to_keep - 1, 0)
                # Spinning would only take a core from the fast path's users.
                wait_for_any = sleep if self._reopen_fast_path() else wait
            # Rings come first, but cannot starve the sockets: their windows would fill.
            if may_have_input := not rings or wait_for_any((*rings, wakeups)) == len(rings):
                self._sleep(0 if rings else -1)

    def _reopen_fast_path(self) -> bool:
        """Returns whether nothing is in hand, so that it could."""
        is_busy = self._unflushed or self._mid_message or self._rounds_to_keep or self._is_stale
        if is_busy or not self._has_fast_path or len(self._sendable) < len(self._outbound):
            return False
        if self._are_routes_stale:
            self._are_routes_stale = False
            self._fast_path.set_routes(self._fast_routes())
        self._fast_path.is_open = True
        return True

    def _fast_routes(self) -> tuple[records.FastRoute, ...]:
        routes = [end.fast_route(it.route, it.ring) for it in self._outbound for end in it.senders]
        for end, _ in self._open.values():
            if isinstance(end, Receiver) and not isinstance(end.socket, TlsSocket):
                routes += end.fast_routes()
        return tuple(routes)

    def _read_as_waiter(self) -> None:
        with self._lock:
            if not self._fast_path.is_open:
                return
            self._fast_path.is_open = False
            try:
                self._read()
                stop = time.monotonic() + _READ_SECONDS
                while self._mid_message and time.monotonic() < stop:
                    self._read(_READ_SECONDS)
                self._reopen_fast_path()
            finally:
                if not self._fast_path.is_open:
                    self.wake()

    def _note_long_message(self) -> None:
        if not self._waiters_read_long:
            self._rounds_to_keep = _ROUNDS_AFTER_LONG

    def _lose_all(self, cause: BaseException) -> None:
        """Any of them may have missed a message. Peers that are added later are still served."""
        with self._lock:
            self._fast_path.is_open = False
            for end in self._peers:
                self._stop(end)
            self._unflushed.clear()
            self._ended.clear()
        for peer in set(self._peers.values()):
            self._on_lost(peer, RuntimeError(f"its relay failed: {cause!r}"))

    def _sleep(self, timeout: float) -> None:
        """With no spinning first, which would only take the core from the rings' readers."""
        for fd, _ in self._wakeups.poll(timeout, 2):
            if fd == self._subscription.fileno():
                self._subscription.clear()

    def _pump(self, may_have_input: bool) -> list[Any]:
        """Do all that can be done now, and return the rings to wait for."""
        if self._fast_path.has_unsent:
            self._fast_path.has_unsent = False
            self._unflushed.update(end for end, _ in self._open.values())
        while self._calls:
            self._calls.popleft()()
        if may_have_input:
            self._read()
        if self._is_stale or (self._sendable and wait(self._sendable, 0) is not None):
            self._is_stale = False
            self._sendable = tuple([it.ring for it in tuple(self._outbound) if self._queue(it)])
        full = [ring for end in tuple(self._unflushed) for ring in self._flush(end)]
        return [*full, *self._sendable]

    def _read(self, timeout: float = 0) -> None:
        for fd, _ in self._sockets.poll(timeout, _EVENTS):
            end = self._open[fd][0]
            try:
                end.read()
            except (OSError, ValueError, MemoryError, RingClosed) as error:
                self._end(end, error)
            if isinstance(end, Sender):
                self._is_stale = True
            elif end.has_read_long:
                end.has_read_long = False
                self._note_long_message()
            if end.is_mid_message and fd in self._open:
                self._mid_message.add(end)
            else:
                self._mid_message.discard(end)
            if not end.is_flushed:
                self._unflushed.add(end)

    def _queue(self, outbound: Outbound) -> bool:
        """Take messages from the ring while there is room, and return whether there still is."""
        route, ring, senders = outbound.route, outbound.ring, outbound.senders
        try:
            while all(sender.has_room(route) for sender in senders):
                if (message := ring.receive(0)) is None:
                    return True
                if not records.is_short(message):
                    self._note_long_message()
                for sender in senders:
                    sender.queue(route, message)
                    self._unflushed.add(sender)
        except RingClosed:
            self._outbound.remove(outbound)
            self._are_routes_stale = True
            if outbound.why_shut is not None:
                for sender in senders:
                    sender.queue_end(route, outbound.why_shut())
                    self._unflushed.add(sender)
        return False

    def _flush(self, end: Sender | Receiver) -> Sequence[Any]:
        """Returns the rings that it waits for."""
        full: Sequence[Any] = ()
        try:
            if isinstance(end, Receiver):
                full = end.flush()
            else:
                end.flush()
        except OSError as error:
            with suppress(OSError):
                end.read()  # a reader that asked to close before it went has broken nothing
            self._end(end, error)
        fd = end.socket.fileno()
        cause = self._ended.get(end)
        # A fault on this side is reported at once, as nobody else knows of it.
        is_draining = isinstance(end, Receiver) and end.is_backlogged and isinstance(cause, OSError)
        if cause is not None and not is_draining:
            self._unflushed.discard(end)
            del self._ended[end]
            if not isinstance(cause, RingClosed):
                self._on_lost(self._peers[end], cause)
            return ()
        if fd in self._open and self._open[fd][1] != end.events:
            self._open[fd] = end, end.events
            self._sockets.modify(fd, end.events)
        if end.is_flushed:
            self._unflushed.discard(end)
        return full

    def _add(self, peer: _Peer, end: Sender | Receiver) -> None:
        self._peers[end] = peer
        self._sockets.register(end.socket, select.EPOLLIN)
        self._open[end.socket.fileno()] = end, select.EPOLLIN
        self._are_routes_stale = True
        if isinstance(end, Sender) and isinstance(end.socket, TlsSocket):
            self._has_fast_path = False  # it cannot encrypt

    def _add_outbound(self, outbound: Outbound) -> None:
        if all(sender.socket.fileno() in self._open for sender in outbound.senders):
            self._outbound.append(outbound)
            self._is_stale = self._are_routes_stale = True

    def _request_close(self, receiver: Receiver, route: int) -> None:
        if receiver.socket.fileno() in self._open:
            receiver.reply(route, records.CLOSE)
            self._unflushed.add(receiver)

    def _stop(self, end: Sender | Receiver) -> None:
        if self._open.pop(end.socket.fileno(), None) is not None:
            self._sockets.unregister(end.socket)
        end.discard()
        self._outbound = [it for it in self._outbound if end not in it.senders]
        self._mid_message.discard(end)
        self._is_stale = self._are_routes_stale = True

    def _end(self, end: Sender | Receiver, error: Exception) -> None:
        self._stop(end)
        self._ended.setdefault(end, error.with_traceback(None))
        self._unflushed.add(end)

    def _drop(self, peer: _Peer) -> None:
        for end in [end for end, its_peer in self._peers.items() if its_peer == peer]:
            self._stop(end)
            self._unflushed.discard(end)
            self._ended.pop(end, None)
            del self._peers[end]
            end.socket.close()

    def _release(self) -> None:
        with self._lock:
            if self._is_running or self._sockets.closed:
                return
            self._fast_path.is_open = False
            while self._calls:
                self._calls.popleft()()
            self._outbound, self._sendable, self._on_lost = [], (), lambda *_: None
            for end in self._peers:
                end.discard()
                end.socket.close()
            for held in (self._peers, self._open, self._unflushed, self._mid_message, self._ended):
                held.clear()
            self._descriptors.close()
