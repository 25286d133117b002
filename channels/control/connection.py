"""A control connection whose peer has proved the secret. It lives on the reactor's thread."""

import errno
import logging
import select
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from . import framing, tls
from .descriptors import Descriptor
from .monitor import PeerMonitor, open_process
from .reactor import Reactor

_CREDENTIALS = struct.Struct("3i")
_READ_BYTES = 1 << 18
_EMPTY_FRAME = framing.LENGTH.pack(0)
#: The kernel is short of something for now, and `poll` cannot say when that is over.
_SHORTAGES = (errno.ENOBUFS, errno.ENOMEM, errno.ETOOMANYREFS)
_RETRY_SECONDS = 0.02

_logger = logging.getLogger("tensorwire")


class Connection:
    """Never blocks. `on_lost` is called once, when the peer closes or dies, after all that it
    sent has been delivered. A peer that is merely slow or paused is not lost."""

    def __init__(self, reactor: Reactor, sock: socket.socket) -> None:
        self._reactor = reactor
        self.socket = sock
        self._received = bytearray()
        self._unsent: deque[tuple[memoryview, Sequence[Descriptor]]] = deque()
        self._monitor: PeerMonitor[None] = PeerMonitor(reactor)
        self.on_message: Callable[[list[Any]], None] = _ignore
        self.on_lost: Callable[[], None] = _ignore
        self.closed = False
        #: Between hosts, a connection may be reset while its peer lives.
        self.was_reset = False
        #: If set to a list, it collects the descriptors that arrive.
        self.descriptors: list[Descriptor] | None = None
        #: Whether some could not be taken, as the process has too many open files.
        self.dropped_descriptors = False
        sock.setblocking(False)
        reactor.watch(sock, self._on_socket)
        if (process := _open_peer_process(sock)) is not None:
            # End-of-file alone could be put off by a child that inherited the socket.
            self._monitor.watch(None, process, self._on_exit)

    def send(self, message: list[Any], descriptors: Sequence[Descriptor] = ()) -> None:
        """The descriptors stay open until they are sent, unless the caller closes them."""
        if self.closed:
            return
        for start in range(0, len(descriptors), framing.DESCRIPTORS_PER_FRAME):
            batch = descriptors[start : start + framing.DESCRIPTORS_PER_FRAME]
            self._unsent.append((memoryview(_EMPTY_FRAME), batch))
        self._unsent.append((memoryview(framing.pack(message)), ()))
        self._flush()

    def close(self) -> None:
        """What the kernel has accepted still reaches the peer."""
        if not self.closed:
            self._stop()
            self.socket.close()

    def detach(self, reply: list[Any]) -> socket.socket:
        """In place of `close`: send a last, short message, and give up the socket."""
        self.send(reply)
        self._stop()
        return self.socket

    def poll(self) -> None:
        """Deliver now what has arrived."""
        self._receive()

    def _stop(self) -> None:
        self.closed = True
        self.on_message = self.on_lost = _ignore
        self._unsent.clear()
        self._monitor.close()
        self._reactor.unwatch(self.socket)

    def _flush(self) -> None:
        if self.closed:
            return
        events = select.POLLIN
        while self._unsent:
            data, descriptors = self._unsent[0]
            fds = struct.pack(f"{len(descriptors)}i", *(d.fileno() for d in descriptors))
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else []
            try:
                sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                events |= 0 if tls.is_handshaking(self.socket) else select.POLLOUT
                break
            except OSError as error:
                if error.errno in _SHORTAGES:
                    # Hanging up would make each side free the values that the other holds.
                    self._reactor.call_later(_RETRY_SECONDS, self._flush)
                else:
                    self._unsent.clear()
                    self.was_reset = True
                    with suppress(OSError):
                        self.socket.shutdown(socket.SHUT_RDWR)  # reading then reports the loss
                break
            if sent == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = (data[sent:], ())
        self._reactor.watch(self.socket, self._on_socket, events)

    def _on_socket(self) -> None:
        if not self._receive():
            self._lose()

    def _on_exit(self, _peer: None) -> None:
        self._receive()
        self._lose()

    def _receive(self) -> bool:
        """Deliver what has arrived, and return whether more can come."""
        while not self.closed:
            try:
                data = self._read()
            except BlockingIOError:
                if self._unsent:  # after reading, which may have completed a TLS handshake
                    self._flush()
                return True
            except OSError as error:
                if isinstance(error, ssl.SSLError):  # its owner hears only of a reset
                    _logger.error("%s", tls.handshake_error("another host", error))
                self.was_reset = True
                return False
            if not data:
                return False
            self._received += data
            while not self.closed:
                while self.descriptors is not None and self._received.startswith(_EMPTY_FRAME):
                    del self._received[: len(_EMPTY_FRAME)]
                try:
                    message = framing.take_message(self._received)
                except ValueError:
                    return False
                if message is None:
                    break
                self.on_message(message)
        return False

    def _read(self) -> bytes:
        if self.descriptors is None:
            return self.socket.recv(_READ_BYTES)
        room = socket.CMSG_SPACE(4 * framing.DESCRIPTORS_PER_FRAME)
        data, ancillary, flags, _ = self.socket.recvmsg(_READ_BYTES, room, socket.MSG_CMSG_CLOEXEC)
        for _, _, fds in ancillary:
            self.descriptors.extend(Descriptor(fd) for fd in memoryview(fds).cast("i"))
        self.dropped_descriptors |= bool(flags & socket.MSG_CTRUNC)
        return data

    def _lose(self) -> None:
        if not self.closed:  # a callback may have detached the socket
            on_lost = self.on_lost
            self.close()
            on_lost()


def _ignore(*_: object) -> None:
    pass


def _open_peer_process(sock: socket.socket) -> Descriptor | None:
    """None on another host, in another PID namespace, or on a kernel without pidfd."""
    if sock.family != socket.AF_UNIX:
        return None
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return open_process(_CREDENTIALS.unpack(credentials)[0])
