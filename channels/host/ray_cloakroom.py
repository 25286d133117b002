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


@dataclass
class _Peg:
    references: list[Any] = field(default_factory=list)
    scope: str | None = None
    claims_left: int = 0
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class ReferenceKeeper:
    """The helper actor. Calls about one key come from several processes, in any order."""

    def __init__(self) -> None:
        self._pegs: defaultdict[str, _Peg] = defaultdict(_Peg)

    async def deposit(self, key: str, references: list[Any], readers: int, scope: str) -> None:
        peg = self._pegs[key]
        peg.references, peg.scope = references, scope
        peg.filled.set()
        await self.forgo(key, -readers)

    async def claim(self, key: str) -> list[Any]:
        peg = self._pegs[key]
        await peg.filled.wait()
        await self.forgo(key, 1)
        return peg.references

    async def forgo(self, key: str, readers: int) -> None:
        peg = self._pegs[key]
        peg.claims_left -= readers
        if peg.filled.is_set() and peg.claims_left <= 0:
            del self._pegs[key]

    async def expire(self, scope: str) -> None:
        await asyncio.sleep(_EXPIRY_SECONDS)
        for key in [key for key, peg in self._pegs.items() if peg.scope == scope]:
            del self._pegs[key]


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
        context = ray.get_runtime_context()
        with self._lock:
            # The node tells two local clusters apart, whose drivers have the same id.
            worker_id = context.get_node_id() + context.get_worker_id()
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
        key = uuid.uuid4().hex
        self._own_helper().deposit.remote(key, references, readers, scope)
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
                return list(fetching.future().result())
            except ray.exceptions.RayActorError as error:
                raise _sender_gone() from error

        return wait

    def forgo(self, ticket: list[str], readers: int) -> None:
        name, key = ticket
        if ray.is_initialized():
            try:
                self._helper(name).forgo.remote(key, readers)
            except ValueError:
                return  # the helper has ended, and its references with it

    def expire(self, scope: str) -> None:
        if self._own is not None and ray.is_initialized():
            self._own_helper().expire.remote(scope)


def _require_ray() -> None:
    if not ray.is_initialized():
        raise RuntimeError("this value holds ObjectRefs or actor handles, and Ray is not running")


def _sender_gone() -> RuntimeError:
    return RuntimeError(
        "this value holds ObjectRefs or actor handles, and the process that sent them has ended"
    )
