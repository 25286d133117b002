"""Listening on, and reaching, one address of a host."""

import errno
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from ..arguments import Deadline, check_timeout
from .descriptors import not_inherited
from .listener import Credentials, prove

#: The first and the last.
PortRange: TypeAlias = tuple[int, int]

DEFAULT_PEER_TIMEOUT = 10.0
#: The kernel counts keepalive in whole seconds.
_PEER_TIMEOUTS = 3, 86_400
#: A port is held only while a graph compiles, so a busy range is worth a short wait.
_PORT_WAIT_SECONDS = 5.0
#: Firewalls and NATs forget a connection that is silent for a few minutes.
_QUIET_SECONDS = 60


class Endpoint(NamedTuple):
    address: str
    port: int

    def __str__(self) -> str:
        return f"{f'[{self.address}]' if ':' in self.address else self.address}:{self.port}"


def check_address(address: object) -> str:
    if not isinstance(address, str):
        raise TypeError(f"address must be a host name or an IP address, not {address!r}")
    name = address.strip().strip("[]")
    if not name.strip("0.:*"):
        raise ValueError(f"address must be one that others can dial, not the wildcard {address!r}")
    return name


def check_port_range(value: Any, name: str = "port_range") -> PortRange:
    """Takes (first, last), "first-last", a `range`, or one port."""
    ends = value
    if isinstance(value, str) and re.fullmatch(r"\s*\d+\s*([-:,]\s*\d+\s*)?", value):
        ends = list(map(int, re.findall(r"\d+", value)))
    elif isinstance(value, range) and value.step == 1:
        ends = value.start, value.stop - 1
    elif not isinstance(value, (tuple, list)):
        ends = [value]
    is_whole = all(hasattr(end, "__index__") and not isinstance(end, bool) for end in ends)
    if not (is_whole and len(ends) in (1, 2) and 0 < ends[0] <= ends[-1] < 65536):
        raise ValueError(
            f"{name} must be a first and a last port from 1 to 65535, such as '20000-20100', "
            f"not {value!r}"
        )
    return int(ends[0]), int(ends[-1])


def check_peer_timeout(value: Any, name: str = "peer_timeout") -> float:
    seconds, (least, most) = check_timeout(value, name), _PEER_TIMEOUTS
    if seconds is None or not least <= seconds <= most:
        raise ValueError(f"{name} must be from {least} to {most:,} seconds, not {value!r}")
    return seconds


def listen(address: str, ports: PortRange | None) -> tuple[socket.socket, Endpoint]:
    """On that address alone. With no range here or in the environment, the kernel picks a port."""
    if ports is None and (text := os.environ.get("TENSORWIRE_PORT_RANGE", "").strip()):
        ports = check_port_range(text, "TENSORWIRE_PORT_RANGE")
    first, last = ports or (0, 0)
    count, deadline = last - first + 1, Deadline(_PORT_WAIT_SECONDS)
    try:
        family, *_, (host, *_) = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        while not deadline.passed:
            start = secrets.randbelow(count)
            for port in (first + (start + step) % count for step in range(count)):
                try:
                    sock = socket.create_server((host, port), family=family)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                else:
                    return not_inherited(sock), Endpoint(str(host), sock.getsockname()[1])
            time.sleep(0.05)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None
    raise OSError(
        errno.EADDRINUSE,
        f"every port from {first} to {last} is in use on {address}; widen the range",
    )


def dial_tcp(endpoint: Endpoint, credentials: Credentials, timeout: float) -> socket.socket:
    """Connect, and prove the secret."""
    sock = not_inherited(socket.create_connection(endpoint, timeout))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A listener that closes just then may drop the connection with no reset. The listener speaks
    # first, so only a probe would find that out.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return prove(sock, credentials, f"the process at {endpoint}")


@contextmanager
def naming_ends(own_address: str, endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise ConnectionError(
            f"{own_address} cannot reach {endpoint.address} on port {endpoint.port} "
            f"({error.strerror or error}). Allow TCP between the hosts, or set "
            "TENSORWIRE_PORT_RANGE to ports that are open"
        ) from None


def stop_probing(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def prepare_for_data(sock: socket.socket, peer_timeout: float) -> None:
    """Send at once, and probe now and then while idle. A lost host is still the keepalive
    connection's to report."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _QUIET_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10 + int(peer_timeout) // 8)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 8)


def set_peer_timeout(sock: socket.socket, peer_timeout: float) -> None:
    """The kernel then breaks the connection within that time of last hearing from the other host.

    Its kernel answers, so a paused process is not taken for lost. A keepalive connection must carry
    no data: the same time-out would break a connection whose reader is merely paused.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    # One second for the probes' period, and a half for the news to reach every waiter.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * (peer_timeout - 1.5)))
