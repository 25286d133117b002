"""Allocates the routes of a plan or a lane on each of their hosts, and connects them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ....channels.codec.references import new_namespace
from ....channels.control.descriptors import Descriptor, naming_limits
from ....channels.control.rendezvous import LeaderAddress, NetworkConfig
from ....channels.transport.shm.mesh import Route, provision
from ....channels.transport.tcp.host_setup import EndpointSpec, HostSetup, MeshConfig
from ....channels.transport.tcp.wiring import HostWiring, wire
from ...compiler.flow import DRIVER
from ...settings import Settings

#: Runs a function in each of these parties, with their arguments.
Call = Callable[[Callable[..., Any], Mapping[int, tuple[Any, ...]]], Sequence[Any]]


@dataclass
class Allocation:
    specs: dict[int, EndpointSpec]
    #: For the parties on the driver's host.
    descriptors: dict[int, list[Descriptor]]
    #: For the others, where to get theirs.
    leaders: dict[int, LeaderAddress]


def allocate(
    routes: Sequence[Route],
    hosts: Sequence[int],
    settings: Settings,
    call: Call,
    leftovers: ExitStack,
    has_driver: bool = True,
) -> Allocation:
    """Close `leftovers` once the parties have taken their descriptors, or never will. If a
    host has turned them away, that raises the reason."""
    namespace = new_namespace()
    if not any(hosts):
        shares = provision(routes, DRIVER, namespace, leftovers)
        specs = {party: EndpointSpec(share) for party, (share, _) in shares.items()}
        return Allocation(specs, {party: own for party, (_, own) in shares.items()}, {})
    network = NetworkConfig(None, settings.port_range, settings.peer_timeout)
    config = MeshConfig(namespace, DRIVER, network)
    home, *others = wire(routes, hosts, DRIVER, has_driver)
    leftovers.callback(HostSetup.close_if_open, namespace)
    setup = HostSetup(config, home)
    leftovers.callback(_close, setup)
    wirings = {next(iter(wiring.keys)): wiring for wiring in others}  # by who sets its host up
    opened = call(_open, {party: (config, w, setup.address) for party, w in wirings.items()})
    addresses = dict(enumerate([setup.address, *(address for address, _ in opened)]))
    call(_dial, dict.fromkeys(wirings, (namespace, addresses)))
    allocation = Allocation(
        dict(setup.specs), {party: setup.take(party) for party in home.keys}, {}
    )
    for address, specs in opened:
        allocation.specs.update(specs)
        allocation.leaders.update(dict.fromkeys(specs, LeaderAddress(address.credentials)))
    return allocation


def _close(setup: HostSetup) -> None:
    setup.close()
    if setup.error is not None:
        raise setup.error from None


@naming_limits()
def _open(
    _instance: object, config: MeshConfig, wiring: HostWiring, driver: LeaderAddress
) -> tuple[LeaderAddress, dict[int, EndpointSpec]]:
    setup = HostSetup(config, wiring)
    try:
        setup.follow(driver)
    except BaseException:
        setup.close()
        raise
    return setup.address, setup.specs


@naming_limits()
def _dial(_instance: object, namespace: str, addresses: Mapping[int, LeaderAddress]) -> None:
    HostSetup.of(namespace).dial(addresses)
