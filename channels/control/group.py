"""How the ranks of a group find each other, and hear that one of them has gone.

The first to come leads: it listens, and the others connect. On one host, the leader is whoever
binds the socket that the group's id names. Between hosts, it is whoever has its address in a store.
"""

import errno
import os
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ..arguments import Deadline
from ..closing import CloseReason
from ..errors import ChannelTimeoutError
from ..platform.store import Store
from ..waiting import Event, SlowWait
from . import framing, sockets
from .connection import Connection
from .coordinator import Coordinator, death_of, name_ranks
from .descriptors import Descriptor, naming_limits, not_inherited
from .listener import Credentials
from .reactor import Reactor
from .rendezvous import Leader, LeaderAddress, NetworkConfig, connect

__all__ = ["Rendezvous", "is_group_id", "name_ranks", "new_group_id"]

_POLL_SECONDS = 0.05
#: How often a leader checks that the store still has its address.
_STORE_SECONDS = 0.25
#: For the leader to answer a time-out, and for the reactor to send a member's last message.
_REPLY_SECONDS = 2.0


def new_group_id() -> str:
    """It holds the secret that lets a process into the group."""
    credentials = Credentials()
    return f"{credentials.name}:{credentials.secret.hex()}"


def is_group_id(value: object) -> bool:
    pattern = "tensorwire-[0-9a-f]{32}:[0-9a-f]{64}"
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


class Rendezvous:
    """One member's connection to its group. One thread gathers, and any may close.

    Without a `store` the members share a host, and `group_id` comes from `new_group_id`. With one,
    `group_id` is a key, and the leader also listens on a TCP port until all have come.

    In a group that `is_named`, whoever comes under the name is a member. Until all have come, one
    that leaves or dies can be replaced, two of one rank are an error for all, and the time-out
    counts from `start_clock`.
    """

    def __init__(
        self,
        group_id: str,
        rank: int,
        size: int,
        *,
        store: Store | None = None,
        network: NetworkConfig | None = None,
        timeout: float | None = None,
        is_cancelled: Callable[[], bool] = lambda: False,
        is_named: bool = False,
    ) -> None:
        self.rank, self.size, self.timeout, self.is_cancelled = rank, size, timeout, is_cancelled
        #: The leader's rank, once the group has formed.
        self.leader = rank
        self.is_formed = False
        self._id, self._store, self._is_named = group_id, store, is_named
        self._network = None if store is None else network or NetworkConfig()
        self._pid = os.getpid()
        self._clock: SlowWait | None = None
        self._hint = " (members must share one host, and an id serves once)" * (store is None)
        self._is_joining = self._has_resigned = False
        #: What the store said, or was told, of the leader.
        self._record: bytes | None = None
        self._reactor: Reactor | None = None
        self._coordinator: Coordinator | None = None
        self._connection: Connection | None = None
        #: The values of a gather, or None when the leader has to be found again.
        self._results: deque[list[Any] | None] = deque()
        self._has_result = False
        self._departures: list[tuple[int, CloseReason]] = []
        self._on_departure: Callable[[int, CloseReason], None] = lambda *_: None
        self._is_leader_watched = True
        self._closed: CloseReason | None = None
        self._changed = Event()

    @property
    def is_leader(self) -> bool:
        return self.leader == self.rank

    def start_clock(self) -> None:
        if self._clock is None:
            self._clock = SlowWait(f"rank {self.rank}", self.timeout)

    def gather(self, value: Any = None) -> list[Any]:
        """Every member's `value`, by rank. The first call joins the group. It succeeds on all
        members or fails on all, and closes the rendezvous if it fails."""
        if self.is_formed:
            self._clock = None
        if self.is_formed or not self._is_named:
            self.start_clock()
        try:
            self._check_wanted()
            if self.size == 1:
                values: list[Any] | None = [value]
            else:
                values = self._exchange(value) if self.is_formed else self._join(value)
        except BaseException as error:
            self._give_up(error)
            raise
        assert values is not None
        self.is_formed = True
        return values

    def share(
        self, descriptors_for: Callable[[int], Sequence[Descriptor]] | None
    ) -> list[Descriptor]:
        """The leader gives descriptors to each rank on its host, itself included. All members call
        it, after a gather, and close what they get. When it returns, all have theirs."""
        if self._coordinator is not None and descriptors_for is not None:
            self._call_soon(partial(self._coordinator.share, descriptors_for))
        self.gather()
        try:
            received = self._take_descriptors()
        except OSError as error:
            self._give_up(error)
            raise
        with ExitStack() as on_error:
            for descriptor in received:
                on_error.callback(descriptor.close)
            self.gather()
            on_error.pop_all()
        return list(descriptors_for(self.rank)) if descriptors_for and self.is_leader else received

    def watch(self, on_departure: Callable[[int, CloseReason], None]) -> None:
        """Hear, on the reactor's thread, of each member that has closed or died, from the first.
        The news comes through the leader's process: if that closes and then ends, none follows."""

        def begin() -> None:
            if self._closed is None:
                self._on_departure = on_departure
                for departure in tuple(self._departures):
                    on_departure(*departure)

        self._call_soon(begin)

    def close(self, reason: CloseReason | None = None, linger: bool = False) -> None:
        """The others hear `reason`. If this member lingers, it stays connected until all have
        closed, and they also hear if its process ends."""
        if self._closed is not None or self._pid != os.getpid():
            return
        self._closed = reason or CloseReason(f"rank {self.rank} has left its group", peer=self.rank)
        self._changed.set()
        if (reactor := self._reactor) is not None:
            is_sent = Event()
            reactor.call_soon(partial(self._leave, self._closed, linger, is_sent))
            if not reactor.is_this_thread() and self._reactor is not None:
                is_sent.wait(_REPLY_SECONDS)  # an exit before that would pass for a death

    def tick(self) -> None:
        pass

    def _give_up(self, error: BaseException) -> None:
        told = f"rank {self.rank} could not join: {str(error) or type(error).__name__}"
        self.close(self._departures[0][1] if self._departures else CloseReason.broken(told))

    def _check_wanted(self) -> None:
        if self.is_cancelled() or self._closed is not None:
            if self._closed is not None and not self._closed.is_clean:
                raise self._closed.error()
            raise CloseReason(f"rank {self.rank} was stopped before its group had formed").error()

    def _pause(self, awaited: str, seconds: float = _POLL_SECONDS) -> None:
        self._check_wanted()
        if self._clock is not None:
            seconds = min(seconds, self._clock.seconds_left(awaited))
        self._changed.wait(seconds)
        self._changed.clear()

    def _call_soon(self, call: Callable[[], None]) -> None:
        if (reactor := self._reactor) is not None:
            reactor.call_soon(call)

    @naming_limits()
    def _join(self, value: Any) -> list[Any]:
        try:
            self._is_joining = True
            self._reactor = Reactor.serving(self)
            while True:
                if not (self._connect() or self._lead()):
                    self._pause(f"the leader of its group to answer{self._hint}", 0.01)
                elif (values := self._exchange(value)) is not None:
                    return values
        finally:
            self._is_joining = False
            if self._closed is not None:  # by another thread, perhaps before this one connected
                self._call_soon(partial(self._leave, self._closed, False, Event()))
            is_orphan = self._connection is not None and self._connection.closed
            is_ours = self._coordinator is not None or is_orphan
            if self._store is not None and is_ours and self._store.get(self._id) == self._record:
                self._store.delete(self._id)

    def _connect(self) -> bool:
        """Whether there is a leader, which has accepted this member."""
        self._coordinator = None
        if self._store is None:
            address = LeaderAddress(self._credentials())
        elif (record := self._store.get(self._id)) is not None:
            address = LeaderAddress.from_wire(framing.unpack(record[framing.LENGTH.size :]))
            self._record = record
        else:
            self._record = None
            return False
        try:
            sock, reply = self._request(address)
        except ChannelTimeoutError:
            raise
        except (ConnectionError, TimeoutError, BlockingIOError) as error:
            # Its future makes a cycle with these frames, which would keep the caller alive.
            error.__traceback__ = None
            if self._has_resigned and address.is_remote:  # so that leader was alive just now
                self._hint = f"; {error}"
            return False
        if reply[0] == "refused":
            sock.close()
            raise CloseReason.from_wire(reply[1]).error()
        if address.is_remote:
            with suppress(OSError):  # it has gone already, and reading will say so
                sockets.set_peer_timeout(sock, address.peer_timeout)
        self._call_soon(partial(self._attach, sock, reply[1]))
        return True

    def _request(self, address: LeaderAddress) -> tuple[socket.socket, list[Any]]:
        """On a thread that can be left behind, as a paused leader or a lost host blocks it."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(connect(address, ["join", self.rank, self.size])[:2])
            except Exception as error:
                outcome.set_exception(error)
            self._changed.set()

        threading.Thread(target=run, name="tensorwire-connect", daemon=True).start()
        # A silent program may have taken a dead leader's port, and would block the name.
        deadline = Deadline(address.peer_timeout if self._is_named else None)
        try:
            while not outcome.done():
                if deadline.passed:
                    raise TimeoutError("the leader does not answer")
                self._pause("the leader of its group to answer")
        except BaseException:
            outcome.add_done_callback(lambda done: done.exception() or done.result()[0].close())
            raise
        sock, reply = outcome.result()
        return sock, reply

    def _credentials(self) -> Credentials:
        name, _, secret = self._id.partition(":")
        return Credentials(name, bytes.fromhex(secret))

    def _lead(self) -> bool:
        """False if another member was quicker. A leader that cannot be reached is replaced."""
        store = self._store
        credentials = self._credentials() if store is None else None
        try:
            leader: Leader[int] = Leader(credentials, self._network)
        except OSError as error:
            # The quicker member may also have taken the last port of the range.
            is_taken = error.errno == errno.EADDRINUSE
            if is_taken and (store is None or store.get(self._id) not in (None, self._record)):
                return False
            raise
        with ExitStack() as unless_leading:
            unless_leading.callback(leader.close)
            own, other = (
                unless_leading.enter_context(not_inherited(s)) for s in socket.socketpair()
            )
            is_stale = self._record is not None
            self._record = framing.pack(leader.address.to_wire())
            self._coordinator = Coordinator(leader, self.rank, self.size, self._is_named)
            if store is not None and not store.set(self._id, self._record, overwrite=is_stale):
                return False
            unless_leading.pop_all()
        self._call_soon(partial(self._coordinator.open, other))
        self._call_soon(partial(self._attach, own, self.rank))
        return True

    def _keep_record(self) -> None:
        """Two members may replace one stale record at once. The last to write it leads."""
        if self._store is None or self._coordinator is None or self._record is None:
            return
        found = self._store.get(self._id)
        if found is None:
            self._store.set(self._id, self._record, overwrite=False)
        elif found != self._record:
            self._has_resigned = True
            self._call_soon(self._coordinator.resign)

    def _exchange(self, value: Any) -> list[Any] | None:
        framing.pack(["gather", value])  # so that the caller hears of a value that cannot be sent
        self._call_soon(partial(self._send, ["gather", value]))
        due = time.monotonic() + _STORE_SECONDS
        try:
            while not (self._results or self._departures):
                self._pause(f"the other members to join{self._hint}")
                if not self.is_formed and time.monotonic() >= due:
                    self._keep_record()
                    due = time.monotonic() + _STORE_SECONDS
        except ChannelTimeoutError:
            self._call_soon(partial(self._send, ["timeout", self.timeout, self._hint]))
            deadline = Deadline(_REPLY_SECONDS)
            while not (self._results or self._departures):
                if deadline.passed:
                    raise
                time.sleep(0.002)
        if self._results:
            return self._results.popleft()
        raise self._departures[0][1].error()

    @naming_limits()
    def _take_descriptors(self) -> list[Descriptor]:
        if (connection := self._connection) is None:
            return []
        if connection.dropped_descriptors:
            raise OSError(errno.EMFILE, "descriptors were dropped")
        received, connection.descriptors = connection.descriptors or [], []
        return received

    # The rest runs on the reactor's thread.

    def _attach(self, sock: socket.socket, leader: int) -> None:
        assert self._reactor is not None
        self.leader, self._connection = leader, Connection(self._reactor, sock)
        self._connection.descriptors = []
        self._connection.on_message, self._connection.on_lost = self._on_message, self._on_lost

    def _send(self, message: list[Any]) -> None:
        if self._connection is not None:
            self._connection.send(message)

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == "gathered":
            self._has_result = True
            self._results.append(message[1])
        elif message[0] == "again":
            self._look_again()
        elif message[0] == "gone":
            _, rank, reason, lingers = message
            self._is_leader_watched &= lingers or rank != self.leader
            self._report(rank, CloseReason.from_wire(reason))
        self._changed.set()

    def _on_lost(self) -> None:
        assert self._connection is not None
        if self._closed is not None:
            self._hang_up()
        elif self._is_named and not (self._has_result or self._departures):
            self._look_again()
        elif self._is_leader_watched:
            self._report(self.leader, death_of(self.leader, self._connection))
        self._changed.set()

    def _look_again(self) -> None:
        assert self._connection is not None
        self._connection.close()
        self._results.append(None)

    def _report(self, rank: int, reason: CloseReason) -> None:
        self._departures.append((rank, reason))
        self._on_departure(rank, reason)

    def _leave(self, reason: CloseReason, linger: bool, is_sent: Event) -> None:
        self._on_departure = lambda *_: None
        connection = self._connection
        linger = linger and self._has_result and connection is not None and not connection.closed
        if self._coordinator is not None:  # at once, as this process may be about to exit
            self._coordinator.remove(self.rank, reason, linger)
        else:
            self._send(["close", reason.to_wire(), linger])
        if not linger:
            self._hang_up()
        is_sent.set()

    def _hang_up(self) -> None:
        if self._connection is not None:
            self._connection.close()
            for descriptor in self._connection.descriptors or ():
                descriptor.close()
        if (reactor := self._reactor) is not None and not self._is_joining:
            self._reactor = None
            reactor.dismiss(self)
