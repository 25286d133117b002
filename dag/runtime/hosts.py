"""Allocates a plan on each of its hosts, and connects them."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ...channels.control.descriptors import Descriptor, naming_limits
from ...channels.control.door import Invitation
from ...channels.shm.mesh import provision
from ...channels.tcp.lobby import Kit, Lobby, Terms
from ...channels.tcp.sockets import Endpoint
from ...channels.tcp.wiring import HostWiring, wire
from ..compiler.flow import DRIVER
from ..compiler.plan import Plan
from ..settings import Settings

#: Runs a function in each of these parties, with their arguments.
Call = Callable[[Callable[..., Any], Mapping[int, tuple[Any, ...]]], Sequence[Any]]


@dataclass
class Allocation:
    kits: dict[int, Kit]
    #: For the parties on the driver's host.
    descriptors: dict[int, list[Descriptor]]
    #: For the others, where to collect theirs.
    invitations: dict[int, Invitation]


def allocate(plan: Plan, settings: Settings, call: Call, leftovers: ExitStack) -> Allocation:
    """Close `leftovers` once the parties have collected their kits, or never will. If a host
    has turned them away, that raises the reason."""
    routes, scope = [channel.route for channel in plan.channels], uuid.uuid4().hex
    if not any(plan.hosts):
        shares = provision(routes, DRIVER, scope, leftovers)
        kits = {party: Kit(share) for party, (share, _) in shares.items()}
        return Allocation(kits, {party: own for party, (_, own) in shares.items()}, {})
    terms = Terms(scope, DRIVER, Invitation(), settings.port_range, settings.peer_timeout)
    home, *others = wire(routes, plan.hosts, DRIVER)
    leftovers.callback(Lobby.close_if_open, scope)
    lobby = Lobby(terms, home)
    leftovers.callback(_close, lobby)
    keepers = {next(iter(wiring.keys)): wiring for wiring in others}
    opened = call(_open, {party: (terms, w, lobby.endpoint) for party, w in keepers.items()})
    endpoints = dict(enumerate([lobby.endpoint, *(endpoint for endpoint, _, _ in opened)]))
    call(_dial, dict.fromkeys(keepers, (scope, endpoints)))
    allocation = Allocation(dict(lobby.kits), {party: lobby.take(party) for party in home.keys}, {})
    for _, invitation, kits in opened:
        allocation.kits.update(kits)
        allocation.invitations.update(dict.fromkeys(kits, invitation))
    return allocation


def _close(lobby: Lobby) -> None:
    lobby.close()
    if lobby.error is not None:
        raise lobby.error from None


@naming_limits()
def _open(
    _instance: object, terms: Terms, wiring: HostWiring, drivers: Endpoint
) -> tuple[Endpoint, Invitation, dict[int, Kit]]:
    lobby = Lobby(terms, wiring)
    try:
        lobby.follow(drivers)
    except BaseException:
        lobby.close()
        raise
    return lobby.endpoint, lobby.invitation, lobby.kits


@naming_limits()
def _dial(_instance: object, scope: str, endpoints: Mapping[int, Endpoint]) -> None:
    Lobby.of(scope).dial(endpoints)
