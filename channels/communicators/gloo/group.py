"""One member's connections to a Gloo group: what has come over them, and who has gone.

A wait inside Gloo cannot be interrupted, and breaks the group if it times out. So a thread for
each peer waits there without limit, and callers wait on a monitor. One more thread, the keeper,
makes Gloo's group and takes it apart.
"""

import atexit
import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import ChannelBrokenError, ChannelClosedError, ChannelError
from ...mailbox import Mailbox
from ...transport.shm import memory
from ..host.pool import HostPool
from .link import Kind, Link, Message
from .monitor import Monitor

__all__ = ["Cause", "Group", "Peer"]

#: A member that leaves gives what it has sent this long to arrive, and more for large messages.
_LINGER_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 10e6
#: After this long, `leave` returns and the keeper finishes alone.
_LEAVE_SECONDS = 1.0
_THREAD_NAME = "tensorwire-gloo"

_alive: set["Group"] = set()


class Cause(NamedTuple):
    """Why a member makes no more calls. Those who fail because of it pass it on."""

    words: str
    is_death: bool = False

    def error(self) -> ChannelError:
        return (ChannelBrokenError if self.is_death else ChannelClosedError)(self.words)


class Peer:
    """Changed under the group's monitor."""

    def __init__(self, link: Link) -> None:
        self.link, self.rank = link, link.rank
        self.inbox: deque[Message] = deque()
        #: By the collective's number and step.
        self.pieces: dict[tuple[int, int], Message] = {}
        #: The latest collective that it has begun, and the one in which it has paused, or 0.
        self.latest = self.paused = 0
        #: Once it has gone: why, and the last collective that it saw to the end.
        self.cause: Cause | None = None
        self.finished = 0


class Group:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.pool = HostPool()
        #: Starting with the next rank, so that members do not all turn to the same one.
        self.peers: dict[int, Peer] = {}
        self.changed = Monitor()
        #: The number of the last collective that has ended here.
        self.finished = 0
        #: Why calls fail now, if another member is the reason.
        self.failure: Cause | None = None
        #: Why they fail, if this member is.
        self.departure: Cause | None = None
        self.on_death: Callable[[ChannelError], None] = lambda _: None
        self._orders: Mailbox[Cause] = Mailbox()
        self._keeper: threading.Thread | None = None
        self._listeners: list[threading.Thread] = []

    def start(self, connect: Callable[[], Any], report: Callable[[Exception | None], None]) -> None:
        """The keeper calls `connect` for Gloo's group, and then `report` with any error."""
        keeper = threading.Thread(
            target=self._keep, args=(connect, report), name=_THREAD_NAME, daemon=True
        )
        keeper.start()
        self._keeper = keeper

    def await_greetings(self, seconds: float) -> list[int]:
        """The ranks that are still silent. Gloo may connect to a peer that is yet to join."""

        def silent() -> list[int]:
            return [rank for rank, peer in self.peers.items() if not peer.link.has_heard]

        self.changed.wait_for(lambda: self.failure or not silent(), seconds)
        with self.changed.lock:
            if ranks := silent():
                self.check_open()
            return ranks

    def check_open(self) -> None:
        if cause := self.departure or self.failure:
            raise cause.error()

    def fail(self, cause: Cause) -> ChannelError:
        """For a call that needs a member who has gone. Nobody is left waiting for this one."""
        if self.failure is None and self.departure is None:
            self._say_farewell(cause)  # first, so that a call which Ctrl-C cuts short says it again
        with self.changed.lock:
            if self.failure is None or cause.is_death > self.failure.is_death:
                self.failure = cause
            self.changed.notify_all()
        return (self.departure or self.failure).error()

    def begin_to_leave(self, cause: Cause | None = None) -> None:
        """Takes no lock, so it is safe in a finalizer."""
        cause = cause or Cause(f"rank {self.rank} has destroyed its communicator")
        if self.departure is None:
            self.departure = Cause(f"the communicator of rank {self.rank} was destroyed")
        self._orders.put(cause)

    def leave(self, seconds: float = _LEAVE_SECONDS) -> None:
        self.begin_to_leave()
        keeper = self._keeper
        if keeper is not None and threading.current_thread() not in (keeper, *self._listeners):
            keeper.join(seconds)

    def _keep(self, connect: Callable[[], Any], report: Callable[[Exception | None], None]) -> None:
        _alive.add(self)
        try:
            try:
                self._attach(connect())
            except Exception as error:
                report(error.with_traceback(None))  # its frames would keep Gloo's sockets open
            else:
                report(None)
                self._see_off(self._await_order())
        finally:
            self._detach()
            _alive.discard(self)

    def _attach(self, gloo: Any) -> None:
        for rank in (*range(self.rank + 1, self.size), *range(self.rank)):
            self.peers[rank] = Peer(Link(gloo, rank, self.pool))
        for peer in self.peers.values():
            thread = threading.Thread(
                target=self._listen, args=(peer,), name=f"{_THREAD_NAME}-{peer.rank}", daemon=True
            )
            thread.start()
            self._listeners.append(thread)
            peer.link.post(Kind.RECEIPT)

    def _await_order(self) -> Cause:
        while (cause := self._orders.get(memory.IDLE_SECONDS)) is None:
            self.pool.trim()
        return cause

    def _see_off(self, cause: Cause) -> None:
        self.changed.notify_all()
        self._say_farewell(self.failure or cause)
        serials = {peer.link: peer.link.serial for peer in self.peers.values()}
        in_flight = sum(link.bytes_in_flight() for link in serials)
        self.changed.wait_for(
            lambda: all(link.has_delivered(serial) for link, serial in serials.items()),
            _LINGER_SECONDS + in_flight / _SLOWEST_BYTES_PER_SECOND,
        )

    def _detach(self) -> None:
        for peer in self.peers.values():
            peer.link.sever()
        for thread in self._listeners:
            thread.join()
        with self.changed.lock:
            for peer in self.peers.values():
                peer.link.release()
                peer.inbox.clear()
                peer.pieces.clear()
        self.pool.close()

    def _say_farewell(self, cause: Cause) -> None:
        for peer in self.peers.values():
            peer.link.post(Kind.FAREWELL, self.finished, cause.is_death, cause.words.encode())

    def _listen(self, peer: Peer) -> None:
        words = f"the process of rank {peer.rank} has ended, or the connection to it is lost"
        try:
            for message in peer.link.listen():
                with self.changed.lock:
                    _file(peer, message)
                    self.changed.notify_all()
                if message.kind == Kind.FAREWELL:
                    peer.link.post(Kind.RECEIPT)
                del message  # or its memory would be held until the next
        except RuntimeError:
            pass
        except Exception as error:  # such as no memory for a message
            words = f"rank {self.rank} could not receive from rank {peer.rank}: {error!r}"
            self.fail(Cause(words, True))
            peer.link.sever()
        peer.link.release()
        self.changed.notify_all()
        if peer.cause is None and self.departure is None:
            self.on_death(self.fail(Cause(words, True)))


def _file(peer: Peer, message: Message) -> None:
    kind, number = message.kind, message.number
    if kind == Kind.DIRECT:
        peer.inbox.append(message)
    elif kind == Kind.PIECE:
        if 0 < peer.paused < number:  # it has given that call up
            peer.pieces.pop((peer.paused, 0), None)
            peer.paused = 0
        peer.pieces[number, message.step], peer.latest = message, number
    elif kind == Kind.PAUSE:
        if 0 < peer.paused < number:
            peer.pieces.pop((peer.paused, 0), None)
        peer.paused = number
    elif kind == Kind.RESUME:
        peer.paused = 0
    elif kind == Kind.FAREWELL and peer.cause is None:
        peer.cause = Cause(message.words.decode(errors="replace"), bool(message.step))
        peer.finished = number


@atexit.register
def _leave_all() -> None:
    """A thread that comes back from Gloo while Python is shutting down aborts the process."""
    while groups := list(_alive):
        for group in groups:
            if group.departure is None:
                words = f"rank {group.rank} ended without destroying its communicator"
                group.begin_to_leave(Cause(f"the process of {words}", True))
        time.sleep(0.005)


def _disown_all() -> None:
    for group in _alive:
        group.departure = Cause(
            f"the communicator of rank {group.rank} belongs to the process that joined"
        )
        group._keeper, group.changed = None, Monitor()
        # Never freed: Gloo would wait for threads that a forked child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    _alive.clear()


os.register_at_fork(after_in_child=_disown_all)
