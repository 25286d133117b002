"""Allocates a plan on each of its hosts, and connects them."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ....channels.control.descriptors import Descriptor, naming_limits
from ....channels.control.listener import Credentials
from ....channels.control.sockets import Endpoint
from ....channels.transport.shm.mesh import provision
from ....channels.transport.tcp.host_setup import EndpointSpec, Lobby, Terms
from ....channels.transport.tcp.wiring import HostWiring, wire
from ...compiler.flow import DRIVER
from ...compiler.plan import Plan
from ...settings import Settings

#: Runs a function in each of these parties, with their arguments.
Call = Callable[[Callable[..., Any], Mapping[int, tuple[Any, ...]]], Sequence[Any]]


@dataclass
class Allocation:
    specs: dict[int, EndpointSpec]
    #: For the parties on the driver's host.
    descriptors: dict[int, list[Descriptor]]
    #: For the others, where to collect theirs.
    credentials_by_party: dict[int, Credentials]


def allocate(plan: Plan, settings: Settings, call: Call, leftovers: ExitStack) -> Allocation:
    """Close `leftovers` once the parties have collected their endpoint specs, or never will. If a
    host has turned them away, that raises the reason."""
    routes, namespace = [channel.route for channel in plan.channels], uuid.uuid4().hex
    if not any(plan.hosts):
        shares = provision(routes, DRIVER, namespace, leftovers)
        specs = {party: EndpointSpec(share) for party, (share, _) in shares.items()}
        return Allocation(specs, {party: own for party, (_, own) in shares.items()}, {})
    terms = Terms(namespace, DRIVER, Credentials(), settings.port_range, settings.peer_timeout)
    home, *others = wire(routes, plan.hosts, DRIVER)
    leftovers.callback(Lobby.close_if_open, namespace)
    lobby = Lobby(terms, home)
    leftovers.callback(_close, lobby)
    keepers = {next(iter(wiring.keys)): wiring for wiring in others}
    opened = call(_open, {party: (terms, w, lobby.endpoint) for party, w in keepers.items()})
    endpoints = dict(enumerate([lobby.endpoint, *(endpoint for endpoint, _, _ in opened)]))
    call(_dial, dict.fromkeys(keepers, (namespace, endpoints)))
    allocation = Allocation(
        dict(lobby.specs), {party: lobby.take(party) for party in home.keys}, {}
    )
    for _, credentials, specs in opened:
        allocation.specs.update(specs)
        allocation.credentials_by_party.update(dict.fromkeys(specs, credentials))
    return allocation


def _close(lobby: Lobby) -> None:
    lobby.close()
    if lobby.error is not None:
        raise lobby.error from None


@naming_limits()
def _open(
    _instance: object, terms: Terms, wiring: HostWiring, drivers: Endpoint
) -> tuple[Endpoint, Credentials, dict[int, EndpointSpec]]:
    lobby = Lobby(terms, wiring)
    try:
        lobby.follow(drivers)
    except BaseException:
        lobby.close()
        raise
    return lobby.endpoint, lobby.credentials, lobby.specs


@naming_limits()
def _dial(_instance: object, namespace: str, endpoints: Mapping[int, Endpoint]) -> None:
    Lobby.of(namespace).dial(endpoints)
