"""What named groups need of Ray: who a process is, whether it has ended, and calls to actors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import WorkerTableData

__all__ = ["Worker", "call_each", "id_of", "is_actor_dead", "is_of_this_job", "this_worker"]


@dataclass(frozen=True)
class Worker:
    """One process. An actor that restarts is another."""

    id: str
    node_id: str
    actor_id: str | None

    def has_ended(self) -> bool:
        """As far as Ray's control service knows."""
        accessor = ray._private.state.state._connect_and_get_accessor()
        record = accessor.get_worker_info(ray.WorkerID.from_hex(self.id))
        if record and not WorkerTableData.FromString(record).is_alive:
            return True
        # Nobody reports the workers of a node that is lost.
        if self.actor_id is None:
            return any(node["NodeID"] == self.node_id and not node["Alive"] for node in ray.nodes())
        actor = ray._private.state.actors(self.actor_id)
        if actor.get("State") == "ALIVE":
            return bool(actor["Address"]["NodeID"] != self.node_id)
        return bool(actor.get("State") == "DEAD")


def this_worker() -> Worker | None:
    """None on a driver."""
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    return Worker(context.get_worker_id(), context.get_node_id(), context.get_actor_id())


def id_of(actor: object) -> str:
    if not isinstance(actor, ray.actor.ActorHandle):
        raise TypeError(f"a group's members must be actor handles, not {actor!r}")
    return str(actor._actor_id.hex())


def is_of_this_job(actor: Any) -> bool:
    return bool(actor._actor_id.job_id.hex() == ray.get_runtime_context().get_job_id())


def is_actor_dead(actor_id: str) -> bool:
    """For good: one that is yet to start, or to restart, is not."""
    return bool(ray._private.state.actors(actor_id).get("State") == "DEAD")


def call_each(
    actors: Sequence[Any], function: Callable[..., None], *arguments: Any, timeout: float
) -> None:
    """Queue `function(instance, *arguments)` on each, and wait up to `timeout` for it to run."""
    calls = [actor.__ray_call__.remote(function, *arguments) for actor in actors]
    if calls and timeout:
        ray.wait(calls, num_returns=len(calls), timeout=timeout)
    for call in calls:
        call.future().add_done_callback(lambda done: done.exception())  # or Ray logs each death
