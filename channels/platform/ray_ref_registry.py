"""Carries ObjectRefs and actor handles past our channels without losing or pinning them.

Ray counts a reference only when it travels in a Ray call. So a writer registers its references
with a helper actor, and each reader fetches them from it. The writer may die as soon as it has
sent its message, so the helper is detached, and has the references before the message is sent.
A job has one helper, on its driver's node. The first process that needs it starts it, and it ends
itself once the job has no other process.
"""

import asyncio
import logging
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .ray_background import call_soon
from .running import is_ray_inherited, is_ray_running

_NAMESPACE = "tensorwire"
_PREFIX = "references-"
_FIRST_WARNING_SECONDS = 30.0
#: Time for readers that have taken a message, or cannot be heard from, to fetch its references.
_EXPIRY_SECONDS = 60.0
_JOB_CHECK_SECONDS = 5.0
_KNOWN_NAMESPACES = 1 << 16


@dataclass
class _Entry:
    references: list[Any]
    readers: int


class ReferenceHolder:
    """The helper actor. A key is a namespace, a slash and a unique name."""

    def __init__(self, job: str, check_seconds: float) -> None:
        self._entries: dict[str, _Entry] = {}
        #: A step that was stuck may still register in one of these.
        self._expired: dict[str, None] = {}
        arguments = ray.get_runtime_context().current_actor, job, check_seconds
        threading.Thread(target=_end_with_job, args=arguments, daemon=True).start()

    async def register(self, key: str, references: list[Any], readers: int) -> None:
        if _namespace_of(key) not in self._expired:
            self._entries[key] = _Entry(references, readers)

    async def fetch(self, key: str) -> list[Any] | None:
        return entry.references if (entry := self._entries.get(key)) else None

    async def release(self, keys: list[str]) -> None:
        for key in keys:
            if (entry := self._entries.get(key)) is not None:
                entry.readers -= 1
                if not entry.readers:
                    del self._entries[key]

    async def expire(self, namespace: str, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._drop, namespace)

    def _drop(self, namespace: str) -> None:
        self._expired[namespace] = None
        if len(self._expired) > _KNOWN_NAMESPACES:
            del self._expired[next(iter(self._expired))]
        for key in [key for key in self._entries if _namespace_of(key) == namespace]:
            del self._entries[key]


def _namespace_of(key: str) -> str:
    return key.rpartition("/")[0]


def _job_record(job: str) -> Any:
    records = ray._private.worker.global_worker.gcs_client.get_all_job_info(
        job_or_submission_id=job,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
    )
    return records[ray.JobID.from_hex(job)]


def _has_processes(job: str) -> bool:
    """Detached actors, such as Serve's replicas, outlive their job's driver."""
    if not _job_record(job).is_dead:
        return True
    actors = ray._private.state.actors(job_id=ray.JobID.from_hex(job), actor_state_name="ALIVE")
    return any(actor["ActorClassName"] != ReferenceHolder.__name__ for actor in actors.values())


def _end_with_job(helper: Any, job: str, check_seconds: float) -> None:
    while True:
        time.sleep(check_seconds)
        with suppress(RayError):  # the GCS is slow, or restarting
            if not _has_processes(job):
                ray.kill(helper)


def _start_helper(job: str, node: str) -> Any:
    options = {
        "name": _PREFIX + job,
        "namespace": _NAMESPACE,
        "lifetime": "detached",
        "get_if_exists": True,
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True),
    }
    return ray.remote(ReferenceHolder).options(**options).remote(job, _JOB_CHECK_SECONDS)


def _job_of(namespace: str) -> str:
    return namespace.partition("@")[2] or str(ray.get_runtime_context().get_job_id())


class RayRefRegistry:
    """A ref key is the job whose helper has the references, and their key there."""

    def __init__(self) -> None:
        #: By cluster and job.
        self._helpers: dict[tuple[object, str], Any] = {}

    def _ask(self, job: str, method: str, *arguments: Any, may_start: bool = False) -> Any:
        """None if there is no helper. One that has died may have a successor, so it asks twice."""
        if is_ray_inherited():
            raise RuntimeError(
                "a forked child cannot use its parent's Ray, so it cannot send or read a value "
                "that holds an ObjectRef or an actor handle"
            )
        if not is_ray_running():  # any Ray call would start it
            raise RuntimeError(
                "this value holds ObjectRefs or actor handles, and Ray is not running"
            )
        known = ray._private.worker.global_worker.current_cluster_and_job, job
        for is_retry in (False, True):
            if (helper := self._helpers.get(known)) is None:
                if (helper := _find_helper(job, may_start, is_retry)) is None:
                    break
                self._helpers[known] = helper
            try:
                return _result(getattr(helper, method).remote(*arguments).future())
            except (RayActorError, RuntimeEnvSetupError) as error:
                self._helpers.pop(known, None)
                if method == "release" and not isinstance(error, ActorDiedError):
                    break  # it may have been counted
                if is_retry and may_start:
                    raise
        return None

    def register(self, references: list[Any], readers: int, namespace: str) -> list[str]:
        job = _job_of(namespace) if is_ray_running() else ""
        key = f"{namespace}/{uuid.uuid4().hex}"
        self._ask(job, "register", key, references, readers, may_start=True)
        return [job, key]

    def fetch(self, ref_key: Sequence[str]) -> list[Any]:
        if (references := self._ask(ref_key[0], "fetch", ref_key[1])) is None:
            raise RuntimeError(
                "this value holds ObjectRefs or actor handles, which were released when its "
                "channel was closed, its sender's job ended, or the actor that kept them was killed"
            )
        return list(references)

    def release(self, ref_keys: Iterable[Sequence[str]]) -> None:
        by_job = defaultdict(list)
        for job, key in ref_keys:
            by_job[job].append(key)
        for job, keys in by_job.items():
            call_soon(partial(self._ask, job, "release", keys))

    def expire(self, namespace: str, at_once: bool = False) -> None:
        seconds = 0 if at_once else _EXPIRY_SECONDS
        call_soon(lambda: self._ask(_job_of(namespace), "expire", namespace, seconds))


def _result(answer: "futures.Future[Any]") -> Any:
    """As `SlowWait`, which is built on this package."""
    waited = 0.0
    while True:
        with suppress(futures.TimeoutError):
            answer.exception(seconds := waited or _FIRST_WARNING_SECONDS)
            break
        waited += seconds
        logging.getLogger("tensorwire").warning(
            "A value that holds an ObjectRef or an actor handle has waited %.0f s for the helper "
            "actor that keeps them, or for Ray's GCS.",
            waited,
        )
    return answer.result()


def _find_helper(job: str, may_start: bool, is_retry: bool) -> Any:
    if not may_start:
        with suppress(ValueError):
            return ray.get_actor(_PREFIX + job, namespace=_NAMESPACE)
        return None
    # The helper inherits this process's runtime environment, which may not suit the driver's node.
    if is_retry:
        return _start_helper(job, ray.get_runtime_context().get_node_id())
    return _start_helper(job, _job_record(job).driver_address.node_id.hex())
