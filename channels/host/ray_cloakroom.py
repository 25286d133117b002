"""Carries ObjectRefs and actor handles past our channels without losing or pinning them.

Ray counts a reference only when it travels in a Ray call. So a writer deposits its references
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
#: Time for the fetches that were started before a scope ended to arrive.
_EXPIRY_SECONDS = 10.0
_KNOWN_HELPERS = 1024
_KNOWN_SCOPES = 1 << 16


@dataclass
class _Peg:
    references: list[Any] | None = None
    claims_left: int = 0
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class ReferenceKeeper:
    """The helper actor. Calls about one key come from several processes, in any order."""

    def __init__(self) -> None:
        self._pegs: defaultdict[str, _Peg] = defaultdict(_Peg)
        # Or a late claim would be taken for an early one, and wait for its deposit for ever.
        self._expired: dict[str, None] = {}

    async def deposit(self, key: str, references: list[Any], readers: int) -> None:
        if _scope_of(key) not in self._expired:
            peg = self._pegs[key]
            peg.references = references
            peg.filled.set()
            await self.forgo(key, -readers)

    async def claim(self, key: str) -> list[Any] | None:
        """None if the references have expired."""
        if _scope_of(key) in self._expired:
            return None
        peg = self._pegs[key]
        await peg.filled.wait()
        await self.forgo(key, 1)
        return peg.references

    async def forgo(self, key: str, readers: int) -> None:
        if _scope_of(key) not in self._expired:
            peg = self._pegs[key]
            peg.claims_left -= readers
            if peg.filled.is_set() and peg.claims_left <= 0:
                del self._pegs[key]

    async def expire(self, scope: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._expired[scope] = None
        if len(self._expired) > _KNOWN_SCOPES:
            del self._expired[next(iter(self._expired))]
        for key in [key for key in self._pegs if _scope_of(key) == scope]:
            self._pegs.pop(key).filled.set()


def _scope_of(key: str) -> str:
    return key.rpartition("/")[0]


class RayCloakroom:
    """Only `claim`'s result waits for the helper. Any Ray call would restart a Ray that was
    shut down, so each method looks first."""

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
                    ray.remote(ReferenceKeeper)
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

    def deposit(self, references: list[Any], readers: int, scope: str) -> list[str]:
        _require_ray()
        key = f"{scope}/{uuid.uuid4().hex}"
        self._own_helper().deposit.remote(key, references, readers)
        return [self._name, key]

    def claim(self, ticket: list[str]) -> Callable[[], list[Any]]:
        _require_ray()
        name, key = ticket
        try:
            fetching = self._helper(name).claim.remote(key)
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

    def forgo(self, ticket: list[str], readers: int) -> None:
        name, key = ticket
        if ray.is_initialized():
            try:
                self._helper(name).forgo.remote(key, readers)
            except ValueError:
                return  # the helper has ended, and its references with it

    def expire(self, scope: str) -> None:
        # A helper in a cluster that has since been shut down has nothing left to drop.
        if ray.is_initialized() and self._worker_id == _worker_id():
            self._own.expire.remote(scope, _EXPIRY_SECONDS)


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
