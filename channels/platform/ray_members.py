"""What named groups need of Ray: who a process is, which actors are dead, and calls to them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import ray

__all__ = [
    "call_each",
    "id_of",
    "is_actor_dead",
    "is_in_call",
    "is_of_this_job",
    "is_worker",
    "own_actor_id",
]


def is_worker() -> bool:
    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def is_in_call() -> bool:
    """Whether this thread, or this asyncio task, runs a Ray task or an actor's call."""
    return bool(ray.get_runtime_context().worker.current_task_name)


def own_actor_id() -> str | None:
    return ray.get_runtime_context().get_actor_id() if is_worker() else None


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
    actors: Sequence[Any], function: Callable[..., Any], *arguments: Any, timeout: float
) -> list[Future[Any]]:
    """Queue `function(instance, *arguments)` on each, and wait up to `timeout` for it to run."""
    calls = [actor.__ray_call__.remote(function, *arguments).future() for actor in actors]
    for call in calls:
        call.add_done_callback(lambda done: done.exception())  # or Ray logs each death
    wait(calls, timeout)
    return calls
