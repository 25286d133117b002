"""What the driver knows of each process of a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....channels.platform import Placement
from ..cluster import Cluster


@dataclass(frozen=True)
class Peer:
    id: str
    description: str
    #: Holds the actor's handle, and so keeps it alive for as long as the graph runs.
    let_exit: Callable[[], None]
    wake: Callable[[], None]
    host: int
    #: Its pid, and the namespace of that.
    process: tuple[int, int]

    @classmethod
    def of(cls, cluster: Cluster, actor: Any, name: str, place: Placement, host: int) -> "Peer":
        actor_id = cluster.identify(actor)
        description = f"{name} (pid {place.pid} on {place.address}, actor id {actor_id})"
        let_exit, wake = partial(cluster.let_exit, actor), partial(cluster.wake, actor)
        return cls(actor_id, description, let_exit, wake, host, (place.pid, place.pid_space))
