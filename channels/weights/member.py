"""One process's place in a WeightChannel. It outlasts the objects that stand for the channel there,
since an actor may be passed a new one in each call."""

import asyncio
import itertools
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ..arguments import Deadline
from ..closing import CloseReason
from ..control.connection import Connection
from ..control.descriptors import naming_limits
from ..control.reactor import TICK_SECONDS, Reactor
from ..control.rendezvous import Leader, connect
from ..control.sockets import set_peer_timeout
from ..platform import Placement, current_host
from ..standalone.endpoint import log_refusal
from ..waiting import Event, SlowWait
from . import origin as words
from .boards import EMPTY, Board
from .buffers import Buffer, Holdings
from .fetcher import Fetcher
from .origin import CLOSED, Origin, host_of
from .transfers import Server

_T = TypeVar("_T")
#: Work that yields how long it may sleep, and is resumed sooner if the member changes.
Waiting: TypeAlias = Generator[float, None, _T]

#: A process that has had no object for the channel for this long is no longer a reader.
LINGER_SECONDS = 60.0


@dataclass(eq=False)
class Request:
    message: list[Any]
    #: Held until the reply, even if the caller is interrupted.
    kept: object = None
    is_done: bool = False
    result: Any = None
    refusal: CloseReason | None = None


class Member:
    def __init__(self, origin: Origin) -> None:
        self.origin, self.pid, self._token = origin, os.getpid(), secrets.token_hex(8)
        self.placement = current_host().placement()
        self.host = host_of(self.placement)
        self.holdings = Holdings()
        self.server = Server(self.holdings)
        self.fetcher = Fetcher(self)
        self.board, self.has_board = EMPTY, False
        #: Why the coordinator cannot be asked.
        self.reason: CloseReason | None = None
        self.loaded: int | None = None
        self.published: int | None = None
        #: The ranks whose last publish here failed, and may or may not have been counted.
        self.failed_ranks: set[int] = set()
        #: How often it has lost its connection, and with that whatever it was writing.
        self.disconnections = 0
        self._owners: set[weakref.ref[Any]] = set()
        self._listeners: set[Callable[[], None]] = set()
        self._newest: Buffer | None = None
        self._leader: Leader[None] | None = None
        self._connection: Connection | None = None
        self._requests: dict[int, Request] = {}
        self._serials, self._board_serial = itertools.count(), 0
        self._linger: Deadline | None = None
        self._should_join, self._is_joining, self._has_left = True, False, False
        self._reactor: Reactor

    @staticmethod
    def of(origin: Origin, owner: object) -> "Member":
        """It joins in the background."""
        if (member := members.get(origin.name)) is None:
            member = members.setdefault(origin.name, Member(origin))
        member._owners.add(weakref.ref(owner, member._owners.discard))
        member._linger = None  # the owner may be gone again by the next tick
        member._reactor = Reactor.serving(member)
        member._reactor.call_soon(member.tick)
        return member

    # For any thread.

    @property
    def newest(self) -> int | None:
        """The newest version, which the board may not have yet. Known only near the creator."""
        return None if (newest := self._newest) is None else newest.stamp - 1

    def rejoin(self) -> None:
        """If the creator was out of reach, try again in the background."""
        if self.reason is not None and self.host != self.origin.host:
            self._should_join = True

    def send(self, kind: str, *arguments: Any, kept: object = None) -> Request:
        request = Request([kind, next(self._serials), *arguments], kept)
        self._reactor.call_soon(partial(self._send, request))
        return request

    def ask(self, slow: SlowWait, kind: str, *arguments: Any, kept: object = None) -> Waiting[Any]:
        request = self.send(kind, *arguments, kept=kept)
        while not request.is_done:
            if self.reason is not None:
                raise self.reason.error()
            yield slow.seconds_left(self.origin.description)
        if request.refusal is not None:
            raise request.refusal.error()
        return request.result

    def leave(self) -> Waiting[None]:
        """Let go of all memory, even if the coordinator is not there to say that it has closed."""
        self.soon(partial(self._lose, CLOSED))
        while not self._has_left:
            yield TICK_SECONDS

    def soon(self, call: Callable[[], None]) -> None:
        self._reactor.call_soon(call)

    def abandon(self, stamp: int) -> None:
        self._reactor.call_soon(partial(self._tell, [words.ABANDON, stamp]))

    def report_soon(self) -> None:
        self._reactor.call_soon(partial(self._report, {}))

    def notify(self) -> None:
        for listener in self._listeners.copy():
            listener()

    def run(self, work: Waiting[_T]) -> _T:
        changed = Event()
        try:
            self._listeners.add(changed.set)
            with closing(work):
                while True:
                    changed.clear()
                    changed.wait(next(work))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            self._listeners.discard(changed.set)

    async def run_async(self, work: Waiting[_T]) -> _T:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(changed.set)

        try:
            self._listeners.add(wake)
            with closing(work):
                while True:
                    changed.clear()
                    timer = loop.call_later(next(work), changed.set)
                    try:
                        await changed.wait()
                    finally:
                        timer.cancel()
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            self._listeners.discard(wake)

    # On a thread of its own, which Ctrl-C cannot reach.

    def _join(self, placement: Placement) -> None:
        origin = self.origin
        try:
            with naming_limits():
                if self._leader is None and not self.has_board and self.host != origin.host:
                    self._leader = Leader(network=origin.network_at(placement))
                    self._reactor.call_soon(self._listen)
            server = self._leader and self._leader.address.to_wire()
            request = [words.JOIN, self._token, self.host, self.pid, placement.address, server]
            sock, reply, _ = connect(origin.address, request, lambda: not self._has_left)
        except (ConnectionError, TimeoutError) as error:
            self._reactor.call_soon(partial(self._lose, origin.why_absent(self.host, error)))
        except Exception as error:
            kind = OSError if isinstance(error, OSError) else RuntimeError
            self._reactor.call_soon(partial(self._lose, CloseReason(str(error), kind)))
        else:
            self._reactor.call_soon(partial(self._on_joined, sock, reply))

    # On the reactor's thread.

    def _listen(self) -> None:
        if self._leader is not None:
            self._leader.open(self._reactor, self.server.serve, log_refusal)

    def _on_joined(self, sock: socket.socket, reply: list[Any]) -> None:
        if self._has_left:
            return sock.close()
        self._should_join, self._is_joining, self.reason = False, False, None
        if self.host == self.origin.host:
            with suppress(OSError):  # it has just closed, and the connection will say so
                self._newest = Buffer.open(*reply[1:])
        connection = self._connection = Connection(self._reactor, sock)
        connection.on_message, connection.on_lost = self._on_message, self._on_disconnected
        if self.origin.address.machine != self.placement.machine:
            with suppress(OSError):
                set_peer_timeout(sock, self.origin.address.peer_timeout)
        self._board_serial = 0
        self._report(self.holdings.descriptors())
        for request in self._requests.values():
            connection.send(request.message)

    def _send(self, request: Request) -> None:
        self._requests[request.message[1]] = request
        if self.reason is None:
            self._tell(request.message)
        else:
            self._refuse_all(self.reason)

    def _refuse_all(self, reason: CloseReason) -> None:
        while self._requests:
            request = self._requests.popitem()[1]
            request.refusal, request.kept, request.is_done = reason, None, True
        self.notify()

    def _tell(self, message: list[Any]) -> None:
        if self._connection is not None:
            self._connection.send(message)

    def _report(self, held: dict[str, int]) -> None:
        reading = self.fetcher.is_reading, self.loaded, self.fetcher.arrived
        self._tell([words.STATE, self._board_serial, held, *reading])

    def _on_message(self, message: list[Any]) -> None:
        kind, *fields = message
        if kind == words.CLOSE:
            self.holdings.keep_only(())
            return self._lose(CLOSED)
        if kind == words.BOARD:
            board = Board.from_wire(fields[1:], self.board.layouts())
            # In this order, a board's buffers are held for as long as it is the current one.
            held = self.holdings.add(board.local)
            self._board_serial, self.board, self.has_board = fields[0], board, True
            self.holdings.keep_only(board.local)
            self.fetcher.review()
            self._report(held)
        else:
            request = self._requests.pop(fields[0])
            request.refusal = CloseReason.from_wire(fields[1]) if kind == words.REFUSAL else None
            request.result, request.kept, request.is_done = fields[1], None, True
        self.notify()

    def _on_disconnected(self) -> None:
        """Between hosts the creator may well be alive, as when this process was paused for long."""
        reason = CloseReason.broken(f"{self.origin.description} has exited, or is out of reach")
        self._connection = None
        if self.host == self.origin.host:
            return self._lose(reason)
        self.disconnections += 1
        self._should_join = True
        self._refuse_all(reason)
        self.tick()

    def _lose(self, reason: CloseReason) -> None:
        """Unless the channel is closed, the versions that are here can still be loaded."""
        if self._has_left and self.reason is not None:  # the first reason stands
            return
        if reason.is_clean or not self.has_board:
            self._leave()
        self.reason, self._newest, self._is_joining = reason, None, False
        self._refuse_all(reason)

    def tick(self) -> None:
        if self._has_left:
            return self._reactor.dismiss(self)
        if self._should_join and not self._is_joining and self._connection is None:
            join = partial(self._join, self.placement)
            threading.Thread(target=join, name="tensorwire-join", daemon=True).start()
            self._should_join, self._is_joining = False, True
        if self._leader is not None:
            self._leader.tick()
        linger = self._linger = None if self._owners else self._linger or Deadline(LINGER_SECONDS)
        if linger is not None and self.reason is not None:
            self._leave()
        elif linger is not None and linger.passed and self.fetcher.is_reading:
            self.fetcher.forget_needs()

    def _leave(self) -> None:
        self._has_left = True
        if members.get(self.origin.name) is self:
            del members[self.origin.name]
        for opened in (self._connection, self._leader, self.server, self.fetcher):
            if opened is not None:
                opened.close()
        self._connection = self._leader = None
        self.board, self.holdings.held = EMPTY, {}
        self._reactor.dismiss(self)


#: By the name of the channel.
members: dict[str, Member] = {}
os.register_at_fork(after_in_child=members.clear)
