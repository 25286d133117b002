"""Carries ObjectRefs and actor handles past our channels without losing or pinning them.

Ray counts a reference only when it travels in a Ray call. So a writer registers its references
with a helper actor, and each reader fetches them from it. A process starts its helper when it
first sends a reference, and the helper ends with that process.
"""

import asyncio
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_NAMESPACE = "tensorwire"
#: Time for the fetches that were started before a namespace ended to arrive.
_EXPIRY_SECONDS = 10.0
_KNOWN_HELPERS = 1024
_KNOWN_NAMESPACES = 1 << 16


@dataclass
class _Entry:
    references: list[Any] | None = None
    fetches_left: int = 0
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class ReferenceHolder:
    """The helper actor. Calls about one key come from several processes, in any order."""

    def __init__(self) -> None:
        self._entries: defaultdict[str, _Entry] = defaultdict(_Entry)
        # Or a late fetch would be taken for an early one, and wait for ever for `register`.
        self._expired: dict[str, None] = {}

    async def register(self, key: str, references: list[Any], readers: int) -> None:
        if _namespace_of(key) not in self._expired:
            entry = self._entries[key]
            entry.references = references
            entry.filled.set()
            await self.release(key, -readers)

    async def fetch(self, key: str) -> list[Any] | None:
        """None if the references have expired."""
        if _namespace_of(key) in self._expired:
            return None
        entry = self._entries[key]
        await entry.filled.wait()
        await self.release(key, 1)
        return entry.references

    async def release(self, key: str, readers: int) -> None:
        if _namespace_of(key) not in self._expired:
            entry = self._entries[key]
            entry.fetches_left -= readers
            if entry.filled.is_set() and entry.fetches_left <= 0:
                del self._entries[key]

    async def expire(self, namespace: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._expired[namespace] = None
        if len(self._expired) > _KNOWN_NAMESPACES:
            del self._expired[next(iter(self._expired))]
        for key in [key for key in self._entries if _namespace_of(key) == namespace]:
            self._entries.pop(key).filled.set()


def _namespace_of(key: str) -> str:
    return key.rpartition("/")[0]


class RayRefRegistry:
    """Only the function that `fetch` returns waits for the helper. Any Ray call would restart a
    Ray that was shut down, so each method looks first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker_id = ""
        self._name = ""
        self._own: Any = None
        self._others: dict[str, Any] = {}

    def _own_helper(self) -> Any:
        context, worker_id = ray.get_runtime_context(), _worker_id()
        with self._lock:
            if self._worker_id != worker_id:
                self._name = f"references-{uuid.uuid4().hex}"
                here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True)
                self._own = (
                    ray.remote(ReferenceHolder)
                    .options(
                        name=self._name,
                        namespace=_NAMESPACE,
                        num_cpus=0,
                        max_concurrency=1_000_000,
                        scheduling_strategy=here,
                    )
                    .remote()
                )
                self._worker_id = worker_id
            return self._own

    def _helper(self, name: str) -> Any:
        helper = self._others.get(name)
        if helper is None:
            if len(self._others) >= _KNOWN_HELPERS:
                self._others.clear()
            helper = self._others[name] = ray.get_actor(name, namespace=_NAMESPACE)
        return helper

    def register(self, references: list[Any], readers: int, namespace: str) -> list[str]:
        _require_ray()
        key = f"{namespace}/{uuid.uuid4().hex}"
        self._own_helper().register.remote(key, references, readers)
        return [self._name, key]

    def fetch(self, ref_key: list[str]) -> Callable[[], list[Any]]:
        _require_ray()
        name, key = ref_key
        try:
            fetching = self._helper(name).fetch.remote(key)
        except ValueError as error:
            raise _sender_gone() from error

        def wait() -> list[Any]:
            _require_ray()
            try:
                references = fetching.future().result()
            except ray.exceptions.RayActorError as error:
                raise _sender_gone() from error
            if references is None:
                raise RuntimeError(
                    "this value holds ObjectRefs or actor handles, which were released after its "
                    "channel was closed"
                )
            return list(references)

        return wait

    def release(self, ref_key: list[str], readers: int) -> None:
        name, key = ref_key
        if ray.is_initialized():
            try:
                self._helper(name).release.remote(key, readers)
            except ValueError:
                return  # the helper has ended, and its references with it

    def expire(self, namespace: str) -> None:
        # A helper in a cluster that has since been shut down has nothing left to drop.
        if ray.is_initialized() and self._worker_id == _worker_id():
            self._own.expire.remote(namespace, _EXPIRY_SECONDS)


def _worker_id() -> str:
    # The node tells two local clusters apart, whose drivers have the same id.
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_worker_id()}"


def _require_ray() -> None:
    if not ray.is_initialized():
        raise RuntimeError("this value holds ObjectRefs or actor handles, and Ray is not running")


def _sender_gone() -> RuntimeError:
    return RuntimeError(
        "this value holds ObjectRefs or actor handles, and the process that sent them has ended"
    )
