"""Adds the channels on which parties send each other envelopes, credit and votes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from ....channels import SharedMemoryType
from ....channels.transport.shm.mesh import Route
from ....channels.transport.tcp.wiring import crossings
from ..flow import DRIVER, INPUT
from ..mailbox import Dataflow, Link
from ..plan import CLOCK, ChannelPlan
from ..route import Routing
from .flow import UnorderedFlow
from .tasks import EXECUTION

#: Links share this many slots, so a graph with thousands of them stays small.
_SLOT_BUDGET = 32768
_MIN_CAPACITY = 16
_MAX_CAPACITY = 256


def add_links(
    flow: UnorderedFlow, dataflow: Dataflow, routing: Routing
) -> dict[int, tuple[Link, ...]]:
    """Returns each party's. The first link takes the place of the clock, which is not needed.

    A pool's links are in its members' lanes. It has an unused pair with the driver here all the
    same, as the driver needs memory of its own even if it talks only to replicas."""
    pairs = [
        pair
        for pair in dict.fromkeys(_pairs(flow, dataflow, routing))
        if pair[0] != pair[1] and (DRIVER in pair or flow.pools.isdisjoint(pair))
    ]
    capacity = max(_MIN_CAPACITY, min(_MAX_CAPACITY, _SLOT_BUDGET // len(pairs)))
    names = ["driver", *(f"{name}#{party}" for party, name in enumerate(flow.actors, start=1))]
    numbers: dict[tuple[int, int], int] = {}
    peers: dict[int, set[int]] = defaultdict(set)
    for writer, reader in pairs:
        number = numbers[writer, reader] = len(routing.channels) if numbers else CLOCK
        remote = crossings(writer, (reader,), routing.hosts)
        slots = capacity if flow.pools.isdisjoint((writer, reader)) else 1
        shape = Route(number, writer, (reader,), slots, remote=remote, tolerates_loss=False)
        label = f"link from {names[writer]} to {names[reader]}"
        routing.channels[number : number + 1] = [
            ChannelPlan(label, shape, SharedMemoryType(), is_aside=True)
        ]
        peers[writer].add(reader)
        peers[reader].add(writer)
    return {
        party: tuple(
            Link(peer, numbers.get((party, peer)), numbers.get((peer, party)))
            for peer in sorted(own)
        )
        for party, own in peers.items()
    }


def with_neighbours(flow: UnorderedFlow, dataflow: Dataflow, routing: Routing) -> Dataflow:
    neighbours = {pool.party: {pool.chooser} for pool in dataflow.pools}
    choices = [(pool.chooser, pool.party) for pool in dataflow.pools]
    for pair in (*_pairs(flow, dataflow, routing), *choices) if neighbours else ():
        for one, other in (pair, pair[::-1]):
            neighbours.get(one, set()).add(other)
    pools = tuple(
        replace(pool, neighbours=tuple(sorted(neighbours[pool.party] - {DRIVER, pool.party})))
        for pool in dataflow.pools
    )
    return replace(dataflow, pools=pools)


def _pairs(flow: UnorderedFlow, dataflow: Dataflow, routing: Routing) -> Iterable[tuple[int, int]]:
    """Each is a writer and a reader."""
    for party in range(1, len(flow.actors) + 1):
        yield from ((DRIVER, party), (party, DRIVER))
    for value, channels in routing.by_value.items():
        is_stream = value.step != INPUT and flow.network.tasks[value.step].scope is not EXECUTION
        for route in (channel.route for channel in channels):
            for reader in route.readers:
                yield route.writer, reader
                if is_stream:
                    yield reader, route.writer
    for scope in dataflow.scopes:
        if scope.max_active:
            yield from ((party, scope.leader) for party in scope.parties)
    for joint in dataflow.joints:
        yield from pairwise(joint.parties)
        for party in joint.parties:
            yield from ((party, joint.parties[0]), (joint.parties[-1], party))
