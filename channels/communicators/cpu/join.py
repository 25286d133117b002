"""How the members of a CPU group find each other. Rank 0 allocates, and keeps the listener.

    guest -> host   "join", its rank, the world size
    host -> guest   the descriptors and "welcome"; or "failed"
    guest -> host   "ready"; later "timeout", if it runs out of time
    host -> guest   "go" when all are ready; or "failed", the kind of error, and why

The host decides, so either all members join or none does.
"""

import errno
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ...arguments import Deadline
from ...control import framing
from ...control.connection import Connection
from ...control.descriptors import Descriptor, naming_limits
from ...control.listener import Credentials, Listener, dial
from ...control.reactor import Reactor
from ...errors import ChannelBrokenError, ChannelClosedError, ChannelError, ChannelTimeoutError
from .group import Group, Vigil, name_ranks, provision

__all__ = ["join", "new_id"]

_POLL_SECONDS = 0.05
#: How long a member that is out of time waits to hear the host's decision.
_VERDICT_SECONDS = 2.0
_ERRORS: dict[str, Callable[[str], Exception]] = {
    kind.__name__: kind
    for kind in (ValueError, ChannelTimeoutError, ChannelBrokenError, ChannelError)
}


def new_id() -> str:
    credentials = Credentials()
    return f"{credentials.name}:{credentials.secret.hex()}"


def _credentials_in(comm_id: object) -> Credentials:
    if isinstance(comm_id, str):
        name, _, secret = comm_id.partition(":")
        with suppress(ValueError):
            if len(comm_id) == len(new_id()) and name.startswith("tensorwire-") and secret:
                return Credentials(name, bytes.fromhex(secret))
    raise ValueError("comm_id must come from CPUCommunicator.generate_communicator_id()")


@naming_limits()
def join(group: Group, comm_id: object, timeout: float | None, stops: Callable[[], bool]) -> None:
    """Attach `group`, and wait until all ranks have. After a failure, the caller leaves."""

    def check_wanted() -> None:
        if stops():
            raise ChannelClosedError(f"rank {group.rank} was stopped before its group had formed")

    credentials, vigil = _credentials_in(comm_id), Vigil(group.rank, timeout)
    check_wanted()
    if group.rank:
        _join_as_guest(group, credentials, vigil, check_wanted)
    elif group.size > 1:
        _Host(group, credentials).gather(vigil, check_wanted)


class _Host:
    """Apart from `gather`, it runs on the control thread."""

    def __init__(self, group: Group, credentials: Credentials) -> None:
        self._group = group
        self._common: list[Descriptor] = []
        self._lifelines: list[Descriptor] = []
        self._guests: dict[int, Connection] = {}
        self._refused: list[Connection] = []
        self._missing = set(range(1, group.size))
        self._verdict: list[Any] = []
        self._decided = threading.Event()
        self._reactor: Reactor | None = None
        try:
            self._listener = Listener(credentials)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ValueError("another member has joined this group as rank 0") from None
            raise

    def gather(self, vigil: Vigil, check_wanted: Callable[[], None]) -> None:
        failure = ["failed", "ChannelBrokenError", "rank 0 gave up before the group had formed"]
        try:
            provision(self._group.size, self._common, self._lifelines)
            self._group.attach(self._common, self._lifelines[0])
            self._reactor = reactor = Reactor.serving(self)
            reactor.call_soon(
                partial(self._listener.open, reactor, self._on_request, self._on_error)
            )
            while not self._decided.is_set():
                check_wanted()
                self._decided.wait(min(_POLL_SECONDS, vigil.seconds_left(self._awaited())))
        except ChannelTimeoutError as error:
            failure = ["failed", "ChannelTimeoutError", str(error)]
        finally:
            if self._reactor is None:
                self._decide(failure)
            elif not self._decided.is_set():
                self._reactor.call_soon(partial(self._decide, failure))
                self._decided.wait(_VERDICT_SECONDS)
        _obey(self._verdict or failure)

    def tick(self) -> None:
        self._listener.tick()

    def _awaited(self) -> str:
        return f"{name_ranks(list(self._missing))} to join"

    def _on_request(self, guest: Connection, request: list[Any]) -> None:
        _, rank, size = request
        if size != self._group.size:
            self._refused.append(guest)
            sizes = f"rank 0 has a world size of {self._group.size}, and rank {rank} of {size}"
            self._decide(["failed", "ValueError", sizes])
        elif rank in self._guests:
            taken = f"another member has joined this group as rank {rank}"
            guest.send(["failed", "ValueError", taken])
            guest.close()
        else:
            self._guests[rank] = guest
            guest.on_message = partial(self._on_message, rank)
            lost = f"rank {rank} died or gave up before the group had formed"
            guest.on_lost = partial(self._decide, ["failed", "ChannelBrokenError", lost])
            guest.send(["welcome"], [*self._common, self._lifelines[rank]])

    def _on_message(self, rank: int, message: list[Any]) -> None:
        if message[0] == "timeout":
            late = f"rank {rank} timed out, waiting for {self._awaited()}"
            self._decide(["failed", "ChannelTimeoutError", late])
        elif self._missing == {rank}:
            self._decide(["go"])
        else:
            self._missing.discard(rank)

    def _on_error(self, error: OSError) -> None:
        self._decide(["failed", "ChannelError", f"rank 0 cannot let the others in: {error}"])

    def _decide(self, verdict: list[Any]) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        self._listener.close()
        for guest in (*self._guests.values(), *self._refused):
            guest.send(verdict)
            guest.close()
        for descriptor in (*self._common, *self._lifelines):
            descriptor.close()
        if self._reactor is not None:
            self._reactor.dismiss(self)
        self._decided.set()


def _obey(verdict: list[Any]) -> None:
    if verdict[0] == "failed":
        raise _ERRORS[verdict[1]](verdict[2])


def _join_as_guest(
    group: Group, credentials: Credentials, vigil: Vigil, check_wanted: Callable[[], None]
) -> None:
    pause = 0.001
    while True:
        with suppress(ConnectionError, TimeoutError, BlockingIOError):
            sock, reply, descriptors = dial(credentials, ["join", group.rank, group.size])
            break
        check_wanted()
        awaited = "rank 0 to join (members must share one host, and an id serves one group once)"
        time.sleep(min(pause, vigil.seconds_left(awaited)))
        pause = min(2 * pause, _POLL_SECONDS)
    with sock:
        try:
            _obey(reply)
            group.attach(descriptors[:-1], descriptors[-1])
        finally:
            for descriptor in descriptors:
                descriptor.close()
        _obey(_await_verdict(sock, vigil, check_wanted))


def _await_verdict(
    sock: socket.socket, vigil: Vigil, check_wanted: Callable[[], None]
) -> list[Any]:
    received = bytearray()
    _tell(sock, "ready")
    try:
        while True:
            left = vigil.seconds_left("the other ranks to join (rank 0 says which)")
            if verdict := _hear(sock, received, min(_POLL_SECONDS, left)):
                return verdict
            check_wanted()
    except ChannelTimeoutError:
        _tell(sock, "timeout")
        deadline = Deadline(_VERDICT_SECONDS)
        while not deadline.passed:
            if verdict := _hear(sock, received, _POLL_SECONDS):
                return verdict
        raise


def _tell(sock: socket.socket, word: str) -> None:
    with suppress(ConnectionError):  # reading then finds the verdict, or that there is none
        sock.sendall(framing.pack([word]), socket.MSG_NOSIGNAL)


def _hear(sock: socket.socket, received: bytearray, seconds: float) -> list[Any] | None:
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    if not poller.poll(1000 * seconds):
        return None
    data = b""
    with suppress(ConnectionError):
        data = sock.recv(1 << 16)
    if not data:
        raise ChannelBrokenError("the process of rank 0 ended before the group had formed")
    received += data
    return framing.take_message(received)
