"""Who made a channel, how to reach that process, and what it means if it cannot be reached."""

import os
import socket
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from .._native._core import memfd_create
from ..closing import CloseReason
from ..control.descriptors import Descriptor
from ..control.rendezvous import LeaderAddress, NetworkConfig, connect
from ..control.sockets import PortRange
from ..errors import ChannelBrokenError, ChannelError
from ..platform import Host
from ..platform.plain import pid_space
from ..transport.shm.mesh import Route
from ..waiting import warning_if_slow
from .ring import CLOSED

#: The roles. The last two are also requests to the creator, as is CLOSE.
CREATE, READ, WRITE = _ROLES = "create", "read", "write"
CLOSE = "close"

_REMEMBERED = 4096
_EXITING = 0x4  # PF_EXITING, which is set before a process's descriptors are closed
#: A busy listener drops its oldest handshakes, so one reset does not show that it has gone.
_ATTEMPTS = 8
_ENDINGS = "ended-channels"
_ENDINGS_BYTES = 1 << 20

#: Why this process has left each channel, by name and role. A channel can be passed here again,
#: and must then end the same way, and not take another process's place.
_departures: dict[tuple[str, str], CloseReason] = {}
os.register_at_fork(after_in_child=_departures.clear)
#: The latest memfds, with the name and reason of each channel that this process created and has
#: left. Those who come later find them through /proc. A channel that was written to and closed is
#: not listed. So that is assumed of a forgotten one too, which cannot give a reader a clean end.
_endings: deque[Descriptor] = deque(maxlen=2)
os.register_at_fork(after_in_child=_endings.clear)


@dataclass(frozen=True)
class Origin:
    """It travels with the channel."""

    route: Route
    address: LeaderAddress
    port_range: PortRange | None
    machine: str
    pid_space: int
    pid: int
    started: str | None

    @classmethod
    def here(cls, route: Route, address: LeaderAddress, port_range: PortRange | None) -> "Origin":
        pid = os.getpid()
        return cls(route, address, port_range, _machine(), pid_space(), pid, _start_time(pid))

    @property
    def name(self) -> str:
        return self.address.credentials.name

    @property
    def creator(self) -> str:
        """For a warning."""
        return f"its creator at {self.address.endpoint or f'pid {self.pid}'}"

    @property
    def reader_network(self) -> NetworkConfig:
        """Where a reader in this process listens for the writer."""
        endpoint = self.address.endpoint
        own = endpoint.address if endpoint and self.machine == _machine() else None
        return NetworkConfig(own, self.port_range, self.address.peer_timeout)

    @property
    def _is_visible(self) -> bool:
        """Whether this process can tell if the creator is alive."""
        return self.machine == _machine() and self.pid_space == pid_space()

    def may_be_alive(self) -> bool:
        return not self._is_visible or _start_time(self.pid) == self.started

    def note_departure(self, role: str, reason: CloseReason) -> None:
        _departures[self.name, role] = reason
        if len(_departures) > _REMEMBERED:
            del _departures[next(iter(_departures))]

    def note_values_taken(self) -> None:
        """For a creator whose readers have all joined. This process cannot become one more."""
        if (self.name, READ) not in _departures:
            self.note_departure(READ, self._values_taken)

    @property
    def _values_taken(self) -> CloseReason:
        return CloseReason.broken(
            "the channel was closed before this process joined, and any values went to the "
            f"{len(self.route.readers)} other process(es) that read it"
        )

    def publish_ending(self, reason: CloseReason) -> None:
        """For the creator, on the reactor's thread."""
        with suppress(OSError):  # a later process then gets a less exact error
            if not _endings or os.fstat(_endings[-1].fileno()).st_size >= _ENDINGS_BYTES:
                _endings.append(Descriptor.opened(memfd_create, _ENDINGS))
            os.write(_endings[-1].fileno(), msgpack.packb([self.name, *reason.to_wire()]))

    def _read_ending(self, role: str) -> CloseReason:
        """Why a creator that is alive has left. Raises OSError if that cannot be known."""
        for path in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                if os.readlink(path).startswith(f"/memfd:{_ENDINGS}"):
                    with path.open("rb") as file:
                        for name, *fields in msgpack.Unpacker(file):
                            if name == self.name:
                                return CloseReason.from_wire(fields)
        if not self.may_be_alive():
            raise ProcessLookupError
        return self._values_taken if role == READ else CLOSED

    def _connect(self, request: list[Any]) -> tuple[socket.socket, list[Any], list[Descriptor]]:
        for _ in range(_ATTEMPTS - 1):
            try:
                return connect(self.address, request, self.may_be_alive)
            except ConnectionError as error:
                if not _is_a(error, (ConnectionResetError, BrokenPipeError)):
                    raise
        return connect(self.address, request, self.may_be_alive)

    def ask_creator(self, request: list[Any]) -> tuple[socket.socket, list[Any], list[Descriptor]]:
        """It waits out a pause. Raises a ChannelError if the creator has gone, or refuses."""
        for role in (request[0], CREATE):  # once the creator has left, its port may be anyone's
            if (reason := _departures.get((self.name, role))) is not None:
                raise reason.error()
        waiter = f"{'closing' if request[0] == CLOSE else 'joining'} a channel"
        try:
            with warning_if_slow(waiter, self.creator):
                sock, reply, descriptors = self._connect(request)
        except (ConnectionError, TimeoutError) as error:
            raise self.why_absent(request[0], error) from None
        except RuntimeError as error:
            if self.may_be_alive():
                raise
            # What seemed to be another release has taken its port.
            raise self.why_absent(request[0], error) from None
        if reply[0] == "refused":
            sock.close()
            raise CloseReason.from_wire(reply[1:]).error()
        return sock, reply, descriptors

    def why_absent(self, role: str, error: Exception) -> BaseException:
        """Only a close may pass for the end of the values: iterating stops quietly at that."""
        for former in (role, *_ROLES):
            reason = _departures.get((self.name, former))
            # A writer's close does not say whether its values were read.
            if reason is not None and not (former == WRITE and reason.is_clean):
                return reason.error()
        if not self.may_be_alive():
            return ChannelBrokenError(
                f"the process that created the channel (pid {self.pid}) exited before this one "
                "joined; it must outlive the first read or write of each of the others"
            )
        if self.address.endpoint is None and self.machine != _machine():
            return ChannelError(
                "the channel was created on another host or in another network namespace, and "
                "its memory cannot be shared from there; use a TcpChannel"
            )
        if self._is_visible and _is_a(error, ConnectionRefusedError):
            with suppress(OSError):
                return self._read_ending(role).error()
        # From afar, a creator that has closed and gone looks like one that cannot be reached.
        return ChannelBrokenError(
            f"the process that created the channel has left it, or is out of reach: {error}"
        )


def _is_a(error: Exception, kinds: type | tuple[type, ...]) -> bool:
    """An error on TCP is wrapped in one that names the two ends."""
    return isinstance(error.__context__ if type(error) is ConnectionError else error, kinds)


def _machine() -> str:
    return Host().placement().machine


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None once it is exiting."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if int(fields[6]) & _EXITING else fields[19].decode()
