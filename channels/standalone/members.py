"""The writer and the readers of a channel, and how they join. creator.py has the protocol."""

import multiprocessing
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from .._native._core import RingReader, wait
from ..closing import CloseReason
from ..codec import Encoder, Fetchable, release_dropped
from ..codec.references import discard_unread, expire
from ..control import sockets
from ..control.connection import Connection
from ..control.descriptors import Descriptor, naming_limits
from ..control.listener import Credentials
from ..control.rendezvous import Leader
from ..waiting import SlowWait
from .endpoint import ChannelEndpoint, log_refusal
from .origin import READ, WRITE, Origin
from .remote import CREATOR, Downlink, Uplink
from .ring import WRITER, ChannelRing, name_member

_EXITED = CloseReason.broken("the writer exited without closing the channel", WRITER)
_DROPPED = CloseReason.broken(
    "this process closed and dropped the channel before it had read all the values"
)


class Writer(ChannelEndpoint):
    """It serves the readers that do not share its ring. Only a TcpChannel has any."""

    role = WRITE

    def __init__(
        self,
        owner: object,
        origin: Origin,
        channel_ring: ChannelRing,
        watched: Mapping[int, Descriptor],
        held: Sequence[Descriptor],
        to_creator: socket.socket,
        waiting: list[list[Any]],
    ) -> None:
        super().__init__(owner, origin, channel_ring, watched, held)
        self.ring = channel_ring.open_writer()
        self.encoder = Encoder(len(origin.route.readers), origin.name)
        self._socket, self._waiting = to_creator, waiting
        self._shares_memory = bool(watched)
        self._unserved = set(origin.route.readers)
        self._is_sending_to_creator = False

    def _open(self) -> None:
        super()._open()
        self._uplink = Uplink(
            self.origin, self._channel_ring, self._reactor, self.review, self._shut
        )
        self._creator = Connection(self._reactor, self._socket)
        self._creator.on_message, self._creator.on_lost = self._on_message, self._on_creator_lost
        for message in self._waiting:
            self._on_message(message)
        if self.origin.address.endpoint is None:
            self._creator.close()

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == "shut":
            self._shut(CloseReason.from_wire(message[1:]))
        elif (reader := message[1]) in self._unserved:
            self._unserved.remove(reader)
            self._monitor.forget(reader)  # the creator holds its pipe, and is free to go
            self._uplink.serve(reader, sockets.Endpoint(*message[2:]), [reader])

    def _on_hang_up(self, peer: int) -> None:
        self._creator.poll()
        if peer not in self._uplink.serving:
            super()._on_hang_up(peer)

    def _on_creator_lost(self) -> None:
        if self._unserved and not self._shares_memory:
            self._shut(_creator_lost(self.origin, min(self._unserved)))

    def _update(self, reason: CloseReason | None) -> None:
        if reason is None or self._settled.is_set():
            return
        self._creator.poll()
        unserved, self._unserved = sorted(self._unserved), set()
        self._creator.send(["shut", reason.to_wire(), unserved])
        endpoint = self.origin.address.endpoint
        if unserved and endpoint and not (self._shares_memory or self._creator.closed):
            self._is_sending_to_creator = True
            self._uplink.serve(unserved[0], endpoint, [CREATOR, unserved])
        self._settled.set()

    def _name_absent(self) -> str | None:
        absent = self.ring.absent_readers
        return f"{absent} reader(s)" if absent and wait((self.ring,), 0) is None else None

    def _name_harm_of_dropping(self) -> str | None:
        return "its readers wait for more values" if self.reason is None else None

    def finish_before_exit(self, began: float) -> None:
        """It is no close, as the program may be ending because it has failed. Shared memory
        outlives us, and a finalizer may yet close the channel. But Python is about to wait for
        its children, and one of them may be waiting for the end of the values."""
        has_children = any(not child.daemon for child in multiprocessing.active_children())
        if self.is_shared and (has_children or self.origin.address.endpoint is not None):
            self.close(_EXITED)
            self.wait_until_left()

    def _wait_until_sent(self) -> None:
        if self.origin.address.endpoint is not None:
            SlowWait("closing a channel").until(self._left, self._name_awaited)

    def _name_awaited(self) -> str:
        if not self._settled.is_set():
            return "its control thread"
        late = f", through {self.origin.creator}" if self._is_sending_to_creator else ""
        return f"its values to reach {self._uplink.name_awaited()}{late}"

    def _may_leave(self) -> bool:
        return not self._uplink.sending

    def _leave(self) -> None:
        super()._leave()
        self._creator.close()

    def _keeps_references(self) -> bool:
        return self.encoder.registered and bool(self._monitor or self._uplink.serving)

    def _release(self) -> None:
        self._uplink.close()
        super()._release()
        self.encoder.expire()


class Reader(ChannelEndpoint):
    role = READ
    ring: RingReader

    def has_unfinished(self) -> bool:
        return self.ring.has_message

    def _name_absent(self) -> str | None:
        return None if self.ring.has_writer else "the writer"

    def _name_harm_of_dropping(self) -> str | None:
        if not self.ring.has_message:
            return None
        return "its unread values are kept" + ("" if self.reason else ", and hold up the writer")

    def _note_departure(self, reason: CloseReason) -> None:
        super()._note_departure(_DROPPED if reason.is_clean and self.has_unfinished() else reason)

    def tick(self) -> None:
        super().tick()
        release_dropped()

    def _leave(self) -> None:
        discard_unread(self.ring)
        if len(self.origin.route.readers) == 1 and self.reason and self.reason.peer == WRITER:
            expire(self.origin.name)  # of the values that were lost with the writer
        super()._leave()


class RemoteReader(Reader):
    """Its ring is its own. That is shut only after the last value, so a close here is a request."""

    def __init__(
        self,
        owner: object,
        origin: Origin,
        to_creator: socket.socket,
        leader: Leader[int],
        number: int,
        has_writer: bool,
    ) -> None:
        channel_ring = ChannelRing.private(replace(origin.route, readers=(1,)))
        super().__init__(owner, origin, channel_ring, {}, ())
        self.ring = RingReader(channel_ring.attach(1), 0, Fetchable)
        self._socket, self._leader = to_creator, leader
        self._number, self._has_writer = number, has_writer
        self._requested: CloseReason | None = None
        self._has_told = False

    @property
    def reason(self) -> CloseReason | None:
        return super().reason or self._requested

    def _close(self, reason: CloseReason) -> None:
        self._requested = self._requested or reason
        self.review()

    def has_unfinished(self) -> bool:
        return self._channel_ring.reason is None or super().has_unfinished()

    def _open(self) -> None:
        super()._open()
        self._downlink = Downlink(self.origin, self._channel_ring, self._reactor, self.review)
        self._creator = Connection(self._reactor, self._socket)
        self._creator.on_message, self._creator.on_lost = self._on_message, self._on_creator_lost
        self._leader.open(self._reactor, self._on_request, log_refusal)

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == "writer":
            self._has_writer = True
        else:
            self._shut_unless_connected(CloseReason.from_wire(message[1:]))

    def _on_creator_lost(self) -> None:
        # A writer that has our address may be about to call.
        grace = self.origin.address.peer_timeout if self._has_writer else 0
        if not self._downlink.is_connected:
            reason = _creator_lost(self.origin, WRITER)
            self._reactor.call_later(grace, partial(self._shut_unless_connected, reason))

    def _shut_unless_connected(self, reason: CloseReason) -> None:
        if not self._downlink.is_connected:
            self._leader.close()
            self._shut(reason)

    def _on_request(self, connection: Connection, request: list[Any]) -> None:
        self._downlink.accept(connection, request, self._number, self.ring)
        if self._downlink.is_connected:
            self._leader.close()
            self.review()

    def _update(self, reason: CloseReason | None) -> None:
        self._leader.tick()
        self._downlink.send_credits()
        if self._requested is not None and self._requested.is_clean:
            self._downlink.request_close()
        elif self._requested is not None and self._creator.closed:
            # A failure goes through the creator. Without it, the writer learns from our hanging up.
            self._leader.close()
            self._downlink.close()
            self._channel_ring.shut(self._requested)
        if reason is not None and not self._has_told:
            self._has_told = True
            self._creator.send(["shut", reason.to_wire(), []])
        super()._update(self._channel_ring.reason)

    def _leave(self) -> None:
        self._leader.close()
        self._downlink.close()
        self._creator.close()
        super()._leave()


def _creator_lost(origin: Origin, member: int) -> CloseReason:
    assert origin.address.endpoint is not None
    return CloseReason.broken(
        f"{name_member(member, origin.route)} had not joined when the channel's creator exited, or "
        f"its host ({origin.address.endpoint.address}) was lost",
        member,
    )


@naming_limits()
def join(role: str, owner: object, origin: Origin) -> ChannelEndpoint:
    with ExitStack() as on_error:  # at once, so that the others do not wait for us
        sock, reply, descriptors = origin.ask_creator([role])
        on_error.enter_context(sock)
        for descriptor in descriptors:
            on_error.callback(descriptor.close)
        endpoint: ChannelEndpoint
        if reply[0] == "listen":
            sock.close()
            endpoint = _join_as_remote_reader(owner, origin, on_error)
        elif role == WRITE:
            if origin.address.is_remote:
                sockets.set_peer_timeout(sock, origin.address.peer_timeout)
            attached = _attach(origin, WRITER, origin.route.readers, descriptors)
            endpoint = Writer(owner, origin, *attached, sock, reply[2])
        else:
            sock.close()
            channel_ring, watched, held = _attach(origin, reply[1], [WRITER], descriptors)
            endpoint = reader = Reader(owner, origin, channel_ring, watched, held)
            reader.ring = RingReader(channel_ring.arena, 0, Fetchable)
        endpoint.start()
        on_error.pop_all()
    return endpoint


def _attach(
    origin: Origin, member: int, peers: Sequence[int], descriptors: list[Descriptor]
) -> tuple[ChannelRing, dict[int, Descriptor], list[Descriptor]]:
    """The descriptors are the ring's, the peers' liveness pipes, and this member's; or none."""
    if not descriptors:
        return ChannelRing.private(origin.route), {}, []
    first_pipe = len(descriptors) - len(peers) - 1
    *watched, held = descriptors[first_pipe:]
    channel_ring = ChannelRing.shared(origin.route, member, descriptors[:first_pipe])
    for eventfd in descriptors[1:first_pipe]:
        eventfd.close()
    return channel_ring, dict(zip(peers, watched, strict=True)), [held]


def _join_as_remote_reader(owner: object, origin: Origin, on_error: ExitStack) -> RemoteReader:
    credentials = Credentials(secret=origin.address.credentials.secret)
    leader = on_error.enter_context(closing(Leader[int](credentials, origin.reader_network)))
    endpoint = leader.address.endpoint
    if endpoint is None or endpoint == origin.address.endpoint:  # we would call ourselves
        raise origin.why_absent(READ, ConnectionRefusedError("its port is free"))
    sock, (_, number, has_writer), _ = origin.ask_creator([READ, *endpoint])
    on_error.enter_context(sock)
    if origin.address.is_remote:
        sockets.set_peer_timeout(sock, origin.address.peer_timeout)
    return RemoteReader(owner, origin, sock, leader, number, has_writer)
