"""How the processes of a TcpChannel find each other, and the two connections that join a pair.

    data       source -> sink   records: the VALUES, and then one ENDING
               sink -> source   notes, laid out as credits: READ a count, CLOSE, LANDED
    lifeline   nothing, so that the kernel may break it when the other host falls silent

The source is the writer, or the creator standing in for it. The source dials.
"""

import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from .._native import _core
from ..control import sockets
from ..control.connection import Connection
from ..control.descriptors import not_inherited
from ..control.listener import HANDSHAKE_SECONDS, ask
from ..control.sockets import Endpoint, PortRange
from ..platform import current_host
from .endpoints import Ending, Origin, occupant

VALUES, ENDING, READ, CLOSE, LANDED = range(5)
#: Stands for a seat's number when the sink is the creator.
CREATOR = -1
LINK_REQUESTS = _LIFELINE, _DATA = "lifeline", "data"

#: The kernel takes 1,024.
_BUFFERS_PER_CALL = 512


@dataclass(frozen=True)
class TcpOrigin(Origin):
    endpoint: Endpoint
    port_range: PortRange | None
    peer_timeout: float

    def own_address(self) -> str:
        return self.endpoint.address if self.is_on_this_machine else current_host().address()

    def call(
        self, endpoint: Endpoint, make_request: Callable[[], list[Any]]
    ) -> tuple[socket.socket, list[Any]]:
        """As `reach`, but it outlasts a pause at either end. The request is made up once the
        other end has answered, and is never repeated: it may have taken a seat."""
        with ExitStack() as on_error:
            sock = on_error.enter_context(self._meet(endpoint))
            request = make_request()
            with sockets.naming_ends(self.own_address(), endpoint):
                sockets.set_peer_timeout(sock, self.peer_timeout)
                sock.settimeout(None)
                reply, _ = ask(sock, request)
                sockets.stop_probing(sock)
            on_error.pop_all()
        return sock, reply

    def _meet(self, endpoint: Endpoint) -> socket.socket:
        timeout = min(self.peer_timeout, HANDSHAKE_SECONDS / 2)
        while True:
            began = time.monotonic()
            try:
                with sockets.naming_ends(self.own_address(), endpoint):
                    return sockets.meet(endpoint, self.credentials, timeout)
            except ConnectionError:
                # Only a handshake takes this long to fail, so the host did take the connection.
                if time.monotonic() - began < HANDSHAKE_SECONDS:
                    raise
                if endpoint == self.endpoint and self.has_exited:  # another program has its port
                    raise

    def loss_of(self, seat: int, address: str) -> Ending:
        return Ending(
            _core.BROKEN + seat,
            f"{occupant(seat, self.route)} exited without closing the channel, or its host "
            f"({address}) was lost",
        )


class Link:
    """One thread uses it. Its calls raise OSError once the other host is lost."""

    def __init__(self, data: socket.socket, lifeline: socket.socket, peer_timeout: float) -> None:
        self.socket = data
        self._lifelines = [lifeline]
        self._peer_timeout = peer_timeout
        for sock in (data, lifeline):
            sock.setblocking(False)
        data.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets.prepare_for_data(data, peer_timeout)
        sockets.set_peer_timeout(lifeline, peer_timeout)

    @classmethod
    def dial(cls, origin: TcpOrigin, endpoint: Endpoint, sink: int, *terms: Any) -> "Link":
        with ExitStack() as on_error:
            lifeline = on_error.enter_context(origin.call(endpoint, lambda: [_LIFELINE, sink])[0])
            data = on_error.enter_context(origin.call(endpoint, lambda: [_DATA, sink, *terms])[0])
            link = cls(data, lifeline, origin.peer_timeout)
            on_error.pop_all()
        return link

    def wait(self, *others: Any, timeout: float | None = None) -> None:
        """Until there may be something to read, or one of the others is ready."""
        if _core.wait((*others, self.socket, *self._lifelines), timeout) == len(others) + 1:
            self._check_lifeline()

    def send(self, buffers: list[Any]) -> None:
        """Returns when the kernel has them all. None may be empty."""
        first = 0
        while first < len(buffers):
            batch = buffers[first : first + _BUFFERS_PER_CALL]
            try:
                sent = self.socket.sendmsg(batch, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                self._wait_for_room()
                continue
            while sent and sent >= len(buffers[first]):
                sent -= len(buffers[first])
                first += 1
            if sent:
                buffers[first] = memoryview(buffers[first])[sent:]

    def _wait_for_room(self) -> None:
        poll = select.poll()
        poll.register(self.socket, select.POLLOUT)
        for lifeline in self._lifelines:
            poll.register(lifeline, select.POLLIN)
        if any(fd != self.socket.fileno() for fd, _ in poll.poll()):
            self._check_lifeline()

    def _check_lifeline(self) -> None:
        with self._lifelines.pop() as lifeline:
            lifeline.recv(1)
        # The process has gone, so it cannot be paused, but what it sent may still be on its way.
        sockets.set_peer_timeout(self.socket, self._peer_timeout)

    def close(self) -> None:
        for sock in (self.socket, *self._lifelines):
            sock.close()


class Porch:
    """Pairs the two connections that a source makes to a sink's listener."""

    def __init__(self, sink: int, peer_timeout: float) -> None:
        self._sink = sink
        self._peer_timeout = peer_timeout
        self._lifeline: socket.socket | None = None

    def admit(self, guest: Connection, request: list[Any]) -> Link | None:
        try:
            # The port may have been another seat's, and the request meant for that one.
            if request[0] not in LINK_REQUESTS or request[1] != self._sink:
                return None
            sock = not_inherited(socket.socket(fileno=os.dup(guest.socket.fileno())))
            link = None
            if request[0] == _LIFELINE or self._lifeline is None:
                self.close()
                self._lifeline = sock
            else:
                link = Link(sock, self._lifeline, self._peer_timeout)
                self._lifeline = None
            guest.send(["welcome"])
            return link
        finally:
            guest.close()

    def close(self) -> None:
        if self._lifeline is not None:
            self._lifeline.close()
