"""The three roles in a standalone channel, whatever carries its values.

Seat 0 writes, and seats 1 to n read. The creator has a seat too, and hands out the others.
"""

import logging
import os
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._native import _core
from ..arguments import Deadline
from ..codec import Encoder
from ..control.listener import Credentials
from ..control.reactor import Reactor
from ..errors import ChannelBrokenError, ChannelClosedError, ChannelError
from ..platform import Host
from ..transport.shm.mesh import Route

WRITER = 0
SETTLE_SECONDS = 2.0
#: How long a creator that has closed and dropped its channel keeps it for readers yet to start.
_LATECOMER_SECONDS = 60.0
_KNOWN_ENDINGS = 4096
_EXITING = 0x4  # PF_EXITING, which is set before a process's descriptors are closed

_logger = logging.getLogger("tensorwire")

#: How the seats that this process has left had ended, by channel name and role. A channel can be
#: passed here again, and must then end the same way, and not take another process's seat.
_endings: dict[tuple[str, str], "Ending"] = {}
os.register_at_fork(after_in_child=_endings.clear)


class Ending(NamedTuple):
    """A ring's state, and what there is to say about it."""

    state: int
    reason: str = ""

    def error(self, route: Route) -> ChannelError:
        lost = self.state - _core.BROKEN
        if lost < 0:
            return ChannelClosedError("the channel is closed")
        return ChannelBrokenError(
            self.reason
            or f"{occupant(lost, route)} exited without closing the channel, or had not joined "
            "when its creator exited"
        )


def occupant(seat: int, route: Route) -> str:
    return "the writer" if seat == WRITER else f"reader {seat} of {len(route.readers)}"


@dataclass(frozen=True)
class Origin:
    """Who made a channel and how to reach it. It travels with the channel."""

    route: Route
    credentials: Credentials
    machine: str
    pid_namespace: int
    pid: int
    started: str | None

    @classmethod
    def here(cls, route: Route, credentials: Credentials) -> "Origin":
        pid = os.getpid()
        return cls(route, credentials, _machine(), _pid_namespace(), pid, _start_time(pid))

    @property
    def is_on_this_machine(self) -> bool:
        return self.machine == _machine()

    @property
    def is_visible(self) -> bool:
        """Whether this process can tell if the creator is alive."""
        return self.is_on_this_machine and self.pid_namespace == _pid_namespace()

    @property
    def has_exited(self) -> bool:
        """Whether the creator is known to be dead."""
        return self.is_visible and _start_time(self.pid) != self.started

    def known_ending(self) -> ChannelError | None:
        for role in (seat.role for seat in (CreatorSeat, ReaderSeat, WriterSeat)):
            if (ending := _endings.get((self.credentials.name, role))) is not None:
                return ending.error(self.route)
        return None

    def check_not_left(self, role: str) -> None:
        if (ending := _endings.get((self.credentials.name, role))) is not None:
            raise ending.error(self.route)

    def check_seated(self, role: str, reply: list[Any]) -> None:
        """Raises unless the creator's reply gives a seat."""
        if reply[0] == "shut":
            raise Ending(*reply[1:]).error(self.route)
        if reply[0] == "taken" and role == WriterSeat.role:
            raise ChannelError("another process writes to this channel, and it has one writer")
        if reply[0] == "taken":
            raise ChannelError(
                f"{len(self.route.readers)} other process(es) read this channel already; "
                "create it with a larger num_readers"
            )

    def why_absent(self) -> ChannelError:
        """Only a close may pass for the end of the values: iterating stops quietly at that."""
        if (error := self.known_ending()) is not None:
            return error
        if not self.is_on_this_machine:
            return ChannelError(
                "the channel was created on another host or in another network namespace, and "
                "its memory cannot be shared from there; use a TcpChannel"
            )
        if self.has_exited:
            return ChannelBrokenError(
                f"the process that created the channel (pid {self.pid}) exited before this one "
                "joined; it must outlive the first read or write of each of the others"
            )
        return Ending(_core.CLOSED).error(self.route)


def _machine() -> str:
    return Host().placement().machine


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None once it is exiting."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if int(fields[6]) & _EXITING else fields[19].decode()


def log_refusal(error: OSError) -> None:
    _logger.warning("A process is waiting to join a channel: %s", error)


class Seat:
    """One process's place. It keeps its `owner`, the Channel, alive until that is closed here."""

    role: str
    notifier: _core.Notifier

    def __init__(self, owner: object, origin: Origin) -> None:
        self.origin = origin
        self._route = origin.route
        self._owner: object | None = owner
        self._owner_ref = weakref.ref(owner)
        self._left = threading.Event()

    def start(self) -> None:
        self._reactor = Reactor.serving(self)
        self._reactor.call_soon(self._watch)

    def _watch(self) -> None:
        """Start to listen for the others, on the reactor's thread."""
        raise NotImplementedError

    def tick(self) -> None:
        """Tidy up, and leave if it is time."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @property
    def state(self) -> int:
        raise NotImplementedError

    @property
    def ending(self) -> Ending:
        return Ending(self.state)

    def has_unfinished(self) -> bool:
        """Whether a shut channel still has something for this seat to do."""
        return False

    def _is_wanted(self) -> bool:
        return self._owner_ref() is not None

    def _may_leave(self) -> bool:
        return self.state != _core.OPEN and not (self.has_unfinished() and self._is_wanted())

    def _remember_ending(self) -> None:
        _endings[self.origin.credentials.name, self.role] = self.ending
        if len(_endings) > _KNOWN_ENDINGS:
            del _endings[next(iter(_endings))]

    def review(self) -> None:
        """Leave now, rather than at the next tick, if there is nothing more to do."""
        if not self._left.is_set():
            self._reactor.call_soon(self.tick)

    def wait_until_left(self) -> None:
        if not self.has_unfinished():
            self._left.wait(SETTLE_SECONDS)
            self._reactor.wait_if_idle(SETTLE_SECONDS)

    def why_shut(self) -> ChannelError:
        self.review()
        return self.ending.error(self._route)


class WriterSeat(Seat):
    role = "write"
    ring: _core.RingWriter
    encoder: Encoder


class ReaderSeat(Seat):
    role = "read"
    ring: _core.RingReader


class CreatorSeat(Seat):
    role = "create"
    #: Whether another process may have the channel.
    is_shared = False
    _last_call: Deadline | None = None

    def _awaits_latecomers(self, empty_seats: Collection[int]) -> bool:
        """Asked once the Channel has been dropped here."""
        if not self.is_shared or self.state != _core.CLOSED:
            return False
        self._last_call = self._last_call or Deadline(_LATECOMER_SECONDS)
        if not self._last_call.passed:
            return True
        _logger.warning(
            "%d reader(s) had not joined a channel %g s after its creator closed and dropped it, "
            "so its values are discarded. Keep the Channel until they have started to read.",
            len(empty_seats),
            _LATECOMER_SECONDS,
        )
        return False
