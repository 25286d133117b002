"""The creator's side of a WeightChannel, on the reactor's thread. No weights pass through it,
except that it serves other hosts from the buffers of its own."""

import os
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from ..closing import CloseReason
from ..control.connection import Connection
from ..control.reactor import Reactor
from ..control.rendezvous import Leader, NetworkConfig
from ..platform import current_host
from ..platform.plain import has_exited
from ..standalone.endpoint import log_refusal
from . import origin as words
from .boards import EMPTY, Board, draw_up
from .buffers import Buffer, Holdings
from .layouts import Layout
from .origin import Origin, host_of
from .registry import Process, Registry
from .status import report
from .transfers import Server

#: The neighbours of a reader that has not answered for this long fetch its share themselves.
_SILENT_SECONDS = 2.0
#: How long `status` waits for the readers' own word.
_STATUS_SECONDS = 0.5


@dataclass(eq=False)
class _Client:
    """It has one board to answer at a time, so nothing piles up for one that is paused."""

    process: Process
    board: Board = EMPTY
    serial: int = 0
    unanswered_since: float | None = None
    must_answer: bool = True


class Coordinator:
    def __init__(self, owner: object, num_writers: int, keep: int, network: NetworkConfig) -> None:
        here = current_host().placement()
        with ExitStack() as on_error:
            self._leader = on_error.enter_context(closing(Leader[_Client](network=network)))
            #: Its stamp is the newest version plus 1, so that a poll on this host needs no message.
            self._newest = Buffer.new()
            address = self._leader.address
            self.origin = Origin(
                num_writers, keep, address, network.port_range, here, host_of(here)
            )
            self._reactor = Reactor.serving(self)
            on_error.pop_all()
        self._process = Process("", self.origin.host, here.pid, here.address, address.to_wire())
        self._registry, self._holdings = Registry(num_writers, keep), Holdings()
        self._server = Server(self._holdings)
        self._replies: list[tuple[_Client, list[Any]]] = []
        self._status_requests: list[tuple[_Client, int, float]] = []
        self._is_update_due = False
        #: Whether another process may have the channel.
        self.is_shared = False
        self._owner: weakref.ref[Any] = self._reactor.call_when_collected(owner, self.tick)
        self._reactor.call_soon(self._open)
        _running[self.origin.name] = self

    def _open(self) -> None:
        self._leader.open(self._reactor, self._on_request, log_refusal)

    def _on_request(self, connection: Connection, request: list[Any]) -> None:
        if request[0] == words.FETCH:
            return self._server.serve(connection, request)
        client = _Client(Process(*request[1:]))
        for old in [one for one in self._leader.members if one.process.token == request[1]]:
            self._leader.drop(old)
            self._registry.remove(old.process)
        self._registry.add(client.process)
        self._leader.admit(client, connection, self._on_message, self._on_lost)
        self._leader.watch_host_of(client)
        connection.send([words.JOIN, self._newest.name, os.getpid(), self._newest.fileno()])
        self._update_soon()

    def _on_lost(self, client: _Client, _connection: Connection) -> None:
        self._registry.remove(client.process)
        self._update_soon()

    def _on_message(self, client: _Client, message: list[Any]) -> None:
        kind, *fields = message
        if kind == words.CLOSE:
            return self._close()
        if kind == words.STATE:
            self._on_state(client, *fields)
        elif kind == words.ABANDON:
            self._registry.abandon(*fields)
        elif kind == words.STATUS:
            self._status_requests.append((client, fields[0], time.monotonic() + _STATUS_SECONDS))
            self._reactor.call_later(_STATUS_SECONDS, self._update_soon)
            for other in self._leader.members:
                other.must_answer = True
        else:
            serial, *arguments = fields
            try:
                reply = [words.REPLY, serial, self._answer(client.process, kind, arguments)]
            except ValueError as error:
                reply = [words.REFUSAL, serial, CloseReason(str(error), type(error)).to_wire()]
            self._replies.append((client, reply))
        self._update_soon()

    def _answer(self, process: Process, kind: str, arguments: list[Any]) -> Any:
        if kind in (words.PART, words.COPY):
            begin: Callable[..., Any] = (
                self._registry.begin_part if kind == words.PART else self._registry.begin_copy
            )
            return begin(process, *arguments[:-1], Layout.unpack(arguments[-1]))
        return self._fill(process, *arguments) if kind == words.FILLED else None

    def _fill(self, process: Process, stamp: int, buffer: str | None, fd: int | None) -> bool:
        """A segment that has died with its writer must not evict a version that can be loaded."""
        if buffer is not None and process.host == self.origin.host:
            self._holdings.add({buffer: [(process.pid, fd)]})
            pid_space = self.origin.creator.pid_space
            if buffer not in self._holdings.held and has_exited(process.pid, pid_space, 0.1):
                self._registry.abandon(stamp)
        return self._registry.fill(stamp, buffer, fd)

    def _on_state(self, client: _Client, serial: int, held: dict[str, int], *reading: Any) -> None:
        process = client.process
        process.is_reader, process.loaded, process.arrived = reading
        self._registry.note_held(process, held)
        if serial == client.serial:
            client.unanswered_since, process.is_silent = None, False

    def _update_soon(self) -> None:
        """Once for all the messages that have come together."""
        if not self._is_update_due:
            self._is_update_due = True
            self._reactor.call_soon(self._update)

    def _update(self) -> None:
        self._is_update_due = False
        if self.origin.name not in _running:
            return
        registry, members = self._registry, self._leader.members
        registry.sweep()
        # Before any reply, so that a writer on this host may die as soon as it has published.
        local = draw_up(registry, self.origin.host).local
        self._holdings.add(local)
        self._holdings.keep_only(local)
        registry.note_held(self._process, self._holdings.descriptors())
        self._newest.stamp = registry.newest + 1
        replies, self._replies = self._replies, []
        asking = {client for client, _ in replies}
        boards = {host: draw_up(registry, host) for host in {one.process.host for one in members}}
        for client, connection in members.items():
            board = boards[client.process.host]
            is_ready = client.unanswered_since is None or client in asking
            if is_ready and (client.must_answer or board != client.board):
                self._send_board(client, connection, board)
        for client, reply in (*replies, *self._due_status()):
            if client in members:
                members[client].send(reply)

    def _send_board(self, client: _Client, connection: Connection, board: Board) -> None:
        client.serial += 1
        connection.send([words.BOARD, client.serial, *board.to_wire(client.board.layouts())])
        client.board, client.must_answer, client.unanswered_since = board, False, time.monotonic()

    def _due_status(self) -> list[tuple[_Client, list[Any]]]:
        if not (requests := self._status_requests):
            return []
        members, now = self._leader.members, time.monotonic()
        have_answered = all(
            one.unanswered_since is None or one.process.is_silent for one in members
        )
        due = [request for request in requests if have_answered or now >= request[2]]
        self._status_requests = [request for request in requests if request not in due]
        return [(client, [words.REPLY, n, report(self._registry)]) for client, n, _ in due]

    def tick(self) -> None:
        if self.origin.name not in _running:  # it is still being made, or has just closed
            return
        if self._owner() is None and not self.is_shared:
            return self._close()
        self._leader.tick()
        fetching = {one.owner for one in self._registry.unfilled.values() if one.rank is None}
        for client in self._leader.members:
            process, since = client.process, client.unanswered_since
            is_silent = since is not None and time.monotonic() - since >= _SILENT_SECONDS
            if is_silent != process.is_silent or process in fetching:
                process.is_silent, client.must_answer = is_silent, True
                self._update_soon()

    def _close(self) -> None:
        if _running.pop(self.origin.name, None) is None:
            return
        self._server.close()
        self._holdings.keep_only(())
        self._leader.stop_listening()
        self._leader.broadcast([words.CLOSE])
        self._leader.close()
        self._reactor.dismiss(self)
        del self._newest, self._owner


_running: dict[str, Coordinator] = {}


def note_shared(origin: Origin) -> None:
    if (coordinator := _running.get(origin.name)) is not None:
        coordinator.is_shared = True


def _share_with_child() -> None:
    for coordinator in _running.copy().values():
        coordinator.is_shared = True


os.register_at_fork(before=_share_with_child, after_in_child=_running.clear)
