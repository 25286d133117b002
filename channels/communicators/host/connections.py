"""Connects the members of a group in pairs. The higher rank of a pair dials the lower."""

import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from ...closing import CloseReason
from ...control.connection import Connection
from ...control.group import Rendezvous
from ...control.reactor import Reactor
from ...control.rendezvous import Leader, LeaderAddress, NetworkConfig, connect

__all__ = ["connect_pairs"]

#: Takes over a socket, given its peer's rank and its purpose.
Keep = Callable[[int, int, socket.socket], None]


def connect_pairs(
    rendezvous: Rendezvous,
    machines: Sequence[str],
    network: NetworkConfig,
    peers: Collection[int],
    purposes_for: Callable[[int], Sequence[int]],
    keep: Keep,
) -> None:
    """The members of a host listen one after another, so that one port serves them all."""
    rank = rendezvous.rank
    own_round = machines[:rank].count(machines[rank])
    for round_ in range(max(map(machines.count, set(machines)))):
        is_called = round_ == own_round and rank < max(peers)
        with _listening(rendezvous, network, keep) if is_called else nullcontext() as own:
            for peer, address in enumerate(rendezvous.gather(own)):
                if address is not None and peer < rank and peer in peers:
                    leader = LeaderAddress.from_wire(address)
                    for purpose in purposes_for(peer):
                        keep(peer, purpose, connect(leader, ["connect", rank, purpose])[0])
            rendezvous.gather()


@contextmanager
def _listening(rendezvous: Rendezvous, network: NetworkConfig, keep: Keep) -> Iterator[list[Any]]:
    def on_request(connection: Connection, request: list[Any]) -> None:
        keep(request[1], request[2], connection.detach(["welcome"]))

    def on_error(error: OSError) -> None:
        rendezvous.close(CloseReason.broken(f"rank {rendezvous.rank} could not join: {error}"))

    leader: Leader[int] = Leader(None, network)
    with ExitStack() as on_failure:
        on_failure.callback(leader.close)
        reactor = Reactor.serving(leader)
        on_failure.pop_all()
    try:
        reactor.call_soon(partial(leader.open, reactor, on_request, on_error))
        yield leader.address.to_wire()
    finally:
        reactor.call_soon(leader.close)
        reactor.call_soon(partial(reactor.dismiss, leader))
