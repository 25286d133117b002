"""One process's end of a lane, which joins a replica to one other process."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...channels._native._core import RingReader
from ...channels.codec import Encoder
from ...channels.control.descriptors import Descriptor
from ...channels.control.reactor import Reactor
from ...channels.control.rendezvous import LeaderAddress
from ...channels.transport.base import EdgeWriter
from ...channels.transport.shm.mesh import Mesh
from ...channels.transport.tcp.host_setup import EndpointSpec
from ...channels.transport.tcp.mesh import NetworkMesh, attach
from ..compiler.lanes import LanePlan


@dataclass(frozen=True)
class LaneEnd:
    """All that a process is told of a lane."""

    plan: LanePlan
    spec: EndpointSpec
    leader: LeaderAddress
    #: The graph's, as references outlive lanes.
    namespace: str
    #: The process at the other end: a party of the graph's plan, or a member's id.
    peer: int
    #: If that is a member: its pool's party, and its seed for rendezvous hashing. Else 0.
    pool: int = 0
    seed: int = 0


class LaneWriter(EdgeWriter):
    """Packs and withdraws the messages of an edge whose rings are in its lanes."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(None, encoder)  # type: ignore[arg-type]


class Lane:
    def __init__(self, end: LaneEnd, descriptors: Sequence[Descriptor], home: Mesh | None) -> None:
        """With no `home` it is a replica's lane to the driver, and the home of its others."""
        self.end = end
        self.mesh = attach(end.spec, descriptors, end.plan.routes, home, home is None)
        self.mesh.namespace = end.namespace
        (self._other,) = set(end.plan.links) - {self.mesh.party}

    def open_link(self) -> tuple[Any, RingReader]:
        links, mesh = self.end.plan.links, self.mesh
        return mesh.ring_writer(links[mesh.party]), mesh.ring_reader(links[self._other])

    def take_control(self) -> socket.socket | None:
        """The control connection between a driver and a replica on another host."""
        is_remote = isinstance(self.mesh, NetworkMesh)
        return self.mesh.controls.pop(self._other, None) if is_remote else None  # type: ignore[attr-defined]

    def start(self, reactor: Reactor, on_cut_off: Callable[[int, str | None], None]) -> None:
        """On the reactor's thread. `on_cut_off` comes on any, with the peer and why its connection
        ended, or None if its host is lost."""
        peer = self.end.peer
        if isinstance(self.mesh, NetworkMesh):
            self.mesh.start(
                reactor,
                lambda _, error: on_cut_off(peer, str(error)),
                lambda _: on_cut_off(peer, None),
            )

    def leave(self, is_peer_dead: bool = False) -> None:
        if is_peer_dead:
            self.mesh.mark_dead(self._other)
        self.mesh.leave()

    def close(self, is_peer_dead: bool = False) -> None:
        """On the reactor's thread if it was started, once no end is in use."""
        self.leave(is_peer_dead)
        self.mesh.close()
