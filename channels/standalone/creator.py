"""The process that made a channel. It allocates the ring, and the others join through it.

A member on its host shares that ring, but a reader does so only if the writer is sure to as well.
Any other reader listens, and the writer calls it. So the creator is not needed once all have
joined. It serves only the readers that join after the writer has gone.

    requests    "write" | "read" | "read", address, port | "close", reason
    replies     "joined", number, what is known of the other side; with any descriptors
                "listen"                    to a reader: ask again, with an address and a port
                "refused", reason
    to it       "shut", reason, the readers that the writer has not served
    from it     "reader", number, address, port      to the writer
                "writer"                             to a reader: expect a call
                "shut", reason                       to the writer; to a reader: expect no call
"""

import logging
import socket
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from ..arguments import Deadline
from ..closing import CloseReason
from ..codec.references import expire
from ..control.connection import Connection
from ..control.descriptors import new_eventfd
from ..control.monitor import liveness_pipe
from ..control.rendezvous import Leader, NetworkConfig
from ..control.sockets import Endpoint
from ..errors import ChannelError
from ..transport.shm.mesh import Route
from ..waiting import SlowWait
from .endpoint import SETTLE_SECONDS, ChannelEndpoint, log_refusal
from .origin import CLOSE, CREATE, READ, WRITE, Origin
from .remote import CREATOR, Downlink, Uplink, peer_address
from .ring import CLOSED, WRITER, ChannelRing, loss_of, new_memfd

#: How long a creator that has closed and dropped its channel keeps it for readers yet to start.
_LATE_READER_SECONDS = 60.0
#: The same for a creator whose program has ended.
_EXIT_SECONDS = 10.0
_DISCARDED = CloseReason.broken(
    "the channel's values were discarded, as its creator had closed and dropped it long before "
    "this reader joined"
)
_VALUES_LOST = CloseReason.broken(
    "the writer exited, or could not reach this reader, before it had sent its values", WRITER
)

_logger = logging.getLogger("tensorwire")


class Creator(ChannelEndpoint):
    role = CREATE

    def __init__(self, owner: object, route: Route, network: NetworkConfig | None) -> None:
        number = len(route.readers) + 1
        with ExitStack() as on_error:
            self._leader = on_error.enter_context(closing(Leader[int](network=network)))
            port_range = network.port_range if network else None
            origin = Origin.here(route, self._leader.address, port_range)
            self._common = [new_memfd(route), *(new_eventfd() for _ in range(number + 1))]
            pipes = [liveness_pipe() for _ in range(number)]
            self._pipes = [end for end, _ in pipes]
            #: The other ends, of the members that are absent or remote.
            self._held_ends = {member: end for member, (_, end) in enumerate(pipes)}
            channel_ring = ChannelRing.shared(route, number, self._common)
            on_error.pop_all()
        super().__init__(owner, origin, channel_ring, {}, self._common)
        self._absent = dict.fromkeys(range(number))
        self._last_call: Deadline | None = None
        self._has_waited_at_exit = False
        #: The address of each member that does not share the ring.
        self._remote: dict[int, str] = {}
        #: The remote readers that may still be waiting for a call.
        self._waiting: dict[int, Endpoint] = {}
        #: Processes that have not joined, whose close has not reached the writer yet.
        self._closers: list[Connection] = []
        self._has_told_writer = False
        #: The readers that the writer has left to this process, and how their values come and go.
        self._late: set[int] = set()
        self._late_ring: ChannelRing | None = None
        self._downlink: Downlink | None = None
        self._uplink: Uplink | None = None

    @property
    def _has_writer(self) -> bool:
        return WRITER not in self._absent

    def _open(self) -> None:
        super()._open()
        self._leader.open(self._reactor, self._on_request, log_refusal)
        # Not by the monitor, which closes a pipe that hangs up. It may still have to be handed out.
        for member, pipe in enumerate(self._pipes):
            self._reactor.watch(pipe, partial(self._on_hang_up, member))

    def _on_hang_up(self, peer: int) -> None:
        self._reactor.unwatch(self._pipes[peer])
        super()._on_hang_up(peer)

    def _on_request(self, connection: Connection, request: list[Any]) -> None:
        kind, reason = request[0], self.reason
        if kind == CLOSE:
            self._closers.append(connection)
            self._reactor.call_later(SETTLE_SECONDS, self._answer_closers)
            self._shut(CloseReason.from_wire(request[1:]))
        elif kind not in (READ, WRITE):
            self._receive_values(connection, request)
        elif reason is not None and not (kind == READ and self._has_writer):
            _refuse(connection, reason)
        elif kind == WRITE:
            self._admit_writer(connection)
        else:
            self._admit_reader(connection, Endpoint(*request[1:]) if request[1:] else None)
        self.review()

    def _admit_writer(self, connection: Connection) -> None:
        if self._has_writer:
            taken = "another process writes to this channel, and it has one writer"
            _refuse(connection, CloseReason(taken, ChannelError))
            return
        self._leader.broadcast(["writer"])
        news = [["reader", reader, *endpoint] for reader, endpoint in self._waiting.items()]
        self._admit(WRITER, connection, _is_local(connection), news)

    def _admit_reader(self, connection: Connection, endpoint: Endpoint | None) -> None:
        reader = next((member for member in self._absent if member != WRITER), None)
        is_writer_here = self._has_writer and WRITER not in self._remote
        if reader is None:
            taken = (
                f"{len(self.origin.route.readers)} other process(es) read this channel already; "
                "create it with a larger num_readers"
            )
            _refuse(connection, CloseReason(taken, ChannelError))
        elif endpoint is not None:
            self._waiting[reader] = endpoint
            if WRITER in self._leader.members:
                self._leader.members[WRITER].send(["reader", reader, *endpoint])
            self._serve_late_readers()  # first: once it has joined, a close here must wait for it
            self._admit(reader, connection, False, self._has_writer)
        elif self.origin.address.endpoint is None or (is_writer_here and _is_local(connection)):
            self._admit(reader, connection, True, None)
        else:
            connection.send(["listen"])
            connection.close()

    def _admit(self, member: int, connection: Connection, shares_ring: bool, news: Any) -> None:
        del self._absent[member]
        self._leader.admit(member, connection, self._on_message, self._on_lost)
        self._leader.watch_host_of(member)
        descriptors = []
        if shares_ring:
            peers = self.origin.route.readers if member == WRITER else [WRITER]
            watched = [self._pipes[peer] for peer in peers]
            descriptors = [*self._common, *watched, self._held_ends.pop(member)]
        else:
            self._remote[member] = peer_address(connection.socket)
        connection.send(["joined", member, news], descriptors)

    def _on_message(self, member: int, message: list[Any]) -> None:
        _, reason, unserved = message
        self._on_member_gone(member, CloseReason.from_wire(reason))
        if member == WRITER and member not in self._remote:
            self._take_over(self._channel_ring, unserved)

    def _on_lost(self, member: int, _connection: Connection) -> None:
        self._waiting.pop(member, None)
        if member in self._remote:  # unless it was shut first
            self._on_member_gone(member, loss_of(member, self.origin.route, self._remote[member]))
        elif member == WRITER and self._uplink is None:
            self._take_over(self._channel_ring, list(self._absent))
        self.review()

    def _on_member_gone(self, member: int, reason: CloseReason) -> None:
        """A reader's failure is for the writer to shut the ring with. If that were done here, a
        writer that shares the ring would raise before it had heard the cause."""
        is_first_failure = self.reason is None and not reason.is_clean
        if is_first_failure and member != WRITER and WRITER in self._leader.members:
            self._leader.members[WRITER].send(["shut", *reason.to_wire()])
        else:
            self._shut(reason)

    def _receive_values(self, connection: Connection, request: list[Any]) -> None:
        """From a writer on another host, into a ring that no reader's close or loss can shut."""
        if self._late_ring is None or self._downlink is None:
            try:
                self._late_ring = ChannelRing.private(self.origin.route)
            except OSError as error:
                log_refusal(error)
                connection.close()
                return
            self._downlink = Downlink(self.origin, self._late_ring, self._reactor, self.review)
        self._downlink.accept(connection, request, CREATOR, None)
        if self._downlink.is_connected and self._uplink is None:
            self._take_over(self._late_ring, request[2])

    def _take_over(self, ring: ChannelRing, readers: list[int]) -> None:
        self._late = set(readers)
        self._uplink = Uplink(self.origin, ring, self._reactor, self.review, self._on_late_gone)
        self._serve_late_readers()

    def _serve_late_readers(self) -> None:
        if self._uplink is not None:
            for reader in self._late.intersection(self._waiting):
                self._uplink.serve(reader, self._waiting.pop(reader), [reader])

    def _on_late_gone(self, reason: CloseReason) -> None:
        """A reader that could not be called would wait for ever."""
        if reason.peer in self._leader.members:
            self._leader.members[reason.peer].send(["shut", *reason.to_wire()])

    def _update(self, reason: CloseReason | None) -> None:
        self._leader.tick()
        if reason is None:
            return
        if WRITER in self._leader.members:
            if not self._has_told_writer:
                self._has_told_writer = True
                self._leader.members[WRITER].send(["shut", *reason.to_wire()])
            return
        # A reader that the writer called pays no heed. Any other has missed what was written.
        news = _VALUES_LOST if self._has_writer and reason.is_clean else reason
        while self._waiting:
            self._leader.members[self._waiting.popitem()[0]].send(["shut", *news.to_wire()])
        self._answer_closers()
        self._settled.set()

    def _answer_closers(self) -> None:
        while self._closers:
            _refuse(self._closers.pop(), CLOSED)

    def _is_busy(self) -> bool:
        """A reader that shares the ring hangs up once it has its descriptors."""
        members = tuple(self._leader.members)
        is_talking = any(member == WRITER or member not in self._remote for member in members)
        return is_talking or bool(self._uplink and self._uplink.sending)

    def has_unfinished(self) -> bool:
        """One who starts late must still get what was written, or learn of a death."""
        has_news = self._has_writer or not (self.reason or CLOSED).is_clean
        return self._is_busy() or (has_news and bool(self._absent))

    def _may_leave(self) -> bool:
        if self._is_busy() or not super()._may_leave():
            return False
        if not (self.has_unfinished() and self.is_shared and self.reason == CLOSED):
            return True
        self._last_call = self._last_call or Deadline(_LATE_READER_SECONDS)
        if self._last_call.passed:
            _logger.warning(
                "%d reader(s) had not joined a channel %g s after its creator closed and dropped "
                "it, so its values are discarded. Keep the Channel until they have started to "
                "read.",
                len(self._absent),
                _LATE_READER_SECONDS,
            )
            return True
        return False

    def _note_departure(self, reason: CloseReason) -> None:
        """Whoever comes later, such as the retry of a task, must not find a false clean end."""
        if reason.is_clean and self.has_unfinished():
            reason = _DISCARDED
        if reason.is_clean and self._has_writer:
            self.origin.note_values_taken()
        elif self._owner_ref() is not None or self.is_shared:  # it may yet be passed on
            self.origin.publish_ending(reason)
        super()._note_departure(reason)

    def finish_before_exit(self, began: float) -> None:
        """Readers join through this process, and may be starting just now."""
        has_crashed = hasattr(sys, "last_value")  # an exception, or Ctrl-C, ended the program
        if self._has_waited_at_exit or has_crashed:
            return
        self._has_waited_at_exit = True
        while self.is_shared and self._has_writer and self._is_admitting():
            if time.monotonic() >= began + _EXIT_SECONDS:
                _logger.warning(
                    "%d reader(s) had not joined a channel %g s after its creator's program "
                    "ended, so they may not get its values.",
                    len(self._absent),
                    _EXIT_SECONDS,
                )
                break
            time.sleep(0.01)
        self._wait_until_sent()

    def _is_admitting(self) -> bool:
        sharing = set(self._leader.members).difference(self._remote, [WRITER])
        return bool(self._absent or sharing)

    def _wait_until_sent(self) -> None:
        if (uplink := self._uplink) is not None:
            SlowWait("closing a channel").until(
                uplink.all_sent, lambda: f"its values to reach {uplink.name_awaited()}"
            )

    def _leave(self) -> None:
        self._leader.close()
        self._answer_closers()
        if self._has_writer:  # which may not be there to free the references that it sent
            for reader in self._absent:
                (self._late_ring or self._channel_ring).discard_for(reader)
            if len(self._absent) == len(self.origin.route.readers):
                expire(self.origin.name)
        for member in self._held_ends:  # or a value held elsewhere would pin all that is queued
            self._channel_ring.arena.mark_dead(member)
        self._absent.clear()
        if self._late_ring is not None:
            self._late_ring.leave()
        super()._leave()

    def _keeps_references(self) -> bool:
        return bool(self._uplink and self._uplink.serving)

    def _release(self) -> None:
        for link in (self._uplink, self._downlink):
            if link is not None:
                link.close()
        super()._release()
        for pipe in (*self._pipes, *self._held_ends.values()):
            self._reactor.unwatch(pipe)
            pipe.close()


def _is_local(connection: Connection) -> bool:
    return connection.socket.family == socket.AF_UNIX


def _refuse(connection: Connection, reason: CloseReason) -> None:
    connection.send(["refused", *reason.to_wire()])
    connection.close()
