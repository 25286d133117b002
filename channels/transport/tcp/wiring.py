"""What each host allocates, and which connections join the hosts. Pure.

A route crosses to another host once, to its first reader there. That process publishes each
message in a ring, as a second party, its *relay*, and the host's readers all read that ring.

The driver writes only to rings, so that its commit stays one step that Ctrl-C cannot split. Its
relay is the last reader of its routes, and forwards them, by a thread or by its fast path.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ..shm.mesh import Route, relay_of

DATA, CONTROL, KEEPALIVE = "data", "control", "keepalive"

#: A kind, and two ends. DATA: the writer and the reader. CONTROL: a party and the driver.
#: KEEPALIVE: two hosts, the lower first.
Key: TypeAlias = tuple[str, int, int]


def crossings(
    writer: int, readers: Iterable[int], hosts: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """`Route.remote`, given each party's host."""
    by_host = defaultdict(list)
    for reader in readers:
        if hosts[reader] != hosts[writer]:
            by_host[hosts[reader]].append(reader)
    return tuple(map(tuple, by_host.values()))


def local_route(route: Route, driver: int) -> Route:
    """The ring on the writer's host. It may have no readers."""
    if not route.remote:
        return route
    remote = {reader for readers in route.remote for reader in readers}
    forwarder = (relay_of(driver),) if route.writer == driver else ()
    return replace(
        route, readers=(*(r for r in route.readers if r not in remote), *forwarder), remote=()
    )


def remote_route(route: Route, readers: tuple[int, ...]) -> Route:
    """The ring on the host of these readers."""
    return replace(route, writer=relay_of(readers[0]), readers=readers, remote=())


@dataclass
class HostWiring:
    host: int
    routes: list[Route] = field(default_factory=list)
    #: The connections that each of its parties is handed. Several may share a keepalive connection.
    keys: dict[int, dict[Key, None]] = field(default_factory=dict)
    #: The host at the other end of each connection. The higher of the two dials.
    peers: dict[Key, int] = field(default_factory=dict)


def wire(
    routes: Iterable[Route], hosts: Sequence[int], driver: int, has_driver: bool = True
) -> list[HostWiring]:
    """`hosts` has each party's, numbered from the driver's 0. Without `has_driver`, the driver only
    brings the others together."""
    wirings = [HostWiring(host) for host in range(max(hosts) + 1)]
    for party, host in enumerate(hosts):
        if has_driver or party != driver:
            wirings[host].keys[party] = {}

    def connect(kind: str, one: int, other: int) -> None:
        low, high = sorted((hosts[one], hosts[other]))
        for party, peer in ((one, other), (other, one)):
            wiring = wirings[hosts[party]]
            for key in ((kind, one, other), (KEEPALIVE, low, high)):
                wiring.keys[party][key] = None
                wiring.peers[key] = hosts[peer]

    for party, host in enumerate(hosts):
        if has_driver and host != hosts[driver]:
            connect(CONTROL, party, driver)
    for route in routes:
        if (local := local_route(route, driver)).readers:
            wirings[hosts[route.writer]].routes.append(local)
        for readers in route.remote:
            wirings[hosts[readers[0]]].routes.append(remote_route(route, readers))
            connect(DATA, route.writer, readers[0])
    return wirings
