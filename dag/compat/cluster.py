"""The runtime's Cluster, on Ray."""

import asyncio
import inspect
import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, AsyncioActorExit, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...channels.arguments import Deadline
from ...channels.platform import Placement
from ...channels.platform.ray_background import call_soon
from ...channels.platform.running import is_ray_running
from ...channels.waiting import SlowWait
from ..errors import GraphClosedError
from ..nodes import ClassNode, DAGNode, FunctionNode
from ..runtime.cluster import ActorEnvironment, MetricSink
from ..runtime.driver.observer import BESIDE_SECONDS
from ..runtime.worker.serial_actor import SerialActor
from ..runtime.worker.stacks import loop_threads
from .adopt import assigned_on_rays_context
from .calls import serial_actor
from .holders import HolderWatch
from .hooks import Policy
from .metrics import RAY_METRICS
from .uncompiled import evaluate

#: Sooner than for other waits, since an actor that cannot be scheduled is a common mistake.
FIRST_WARNING_SECONDS = 10.0
_WHY_SILENT = (
    "which is still starting, cannot be scheduled (see `ray status`), or is busy with an earlier "
    "call"
)
#: Ray's own waits take up to a second to notice Ctrl-C.
_SLICE_SECONDS = 0.1
#: Options that say how a task is retried or run, which a step is not.
_TASK_ONLY_OPTIONS = ("max_retries", "retry_exceptions", "max_calls")

_logger = logging.getLogger("tensorwire")


class RayEnvironment(ActorEnvironment):
    def __init__(self) -> None:
        self._install = Policy.install  # the driver's

    def prepare(self) -> None:
        if self._install is not None:
            self._install()

    def serial_actor(self, instance: object) -> SerialActor | None:
        return serial_actor(instance)

    def method(self, instance: object, name: str) -> Callable[..., Any]:
        """Without Ray's wrapper for tracing, which does nothing for a call that is not Ray's."""
        method = super().method(instance, name)
        if isinstance(method, MethodType):
            wrapper: Any = method.__func__
            is_rays = getattr(getattr(wrapper, "__code__", None), "co_name", "") == "_resume_span"
            if is_rays and hasattr(wrapper, "__wrapped__"):
                return MethodType(wrapper.__wrapped__, method.__self__)
        return method

    def event_loop(
        self, instance: object, method: str, concurrency_group: str
    ) -> asyncio.AbstractEventLoop | None:
        core_worker = ray._private.worker.global_worker.core_worker
        if not core_worker.current_actor_is_asyncio():
            if concurrency_group:
                _logger.warning(
                    "concurrency_group=%r has no effect on %s: the steps of an actor that is not "
                    "async all run on one thread.",
                    concurrency_group,
                    method,
                )
            return None
        kind = type(instance)
        descriptor = ray._raylet.PythonFunctionDescriptor(kind.__module__, method, kind.__name__)
        declared = getattr(getattr(kind, method), "__ray_concurrency_group__", None)
        loop: asyncio.AbstractEventLoop
        loop, thread = core_worker.get_event_loop(descriptor, concurrency_group or declared or "")
        loop_threads[loop] = thread.ident
        return loop

    def max_concurrency(self) -> int:
        """Ray does not tell an actor the sizes of its groups, so each gets the actor's own."""
        core_worker = ray._private.worker.global_worker.core_worker
        return int(core_worker.current_actor_max_concurrency())

    def is_exit(self, error: BaseException) -> bool:
        if isinstance(error, SystemExit):
            core_worker = ray._private.worker.global_worker.core_worker
            return bool(core_worker.get_current_actor_should_exit())
        return isinstance(error, AsyncioActorExit)


class FunctionHost:
    """The actor that a remote function runs on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.call = function


class AsyncFunctionHost:
    """The actor that an async generator function runs on. Ray gives it an event loop."""

    def __init__(self, function: Callable[..., Any]) -> None:
        vars(self)["call"] = function

    async def call(self) -> None:
        """It makes the actor async. Steps get the function itself, with its decorators."""


class RayCluster:
    def __init__(self, holders: HolderWatch) -> None:
        self._holders = holders
        self.environment: ActorEnvironment = RayEnvironment()
        self.metric_sink: MetricSink | None = RAY_METRICS
        self._connection: object = None
        self._is_released = False
        self._made: dict[DAGNode, Any] = {}
        self._function_hosts: dict[FunctionNode, Any] = {}

    def inherited_settings(self) -> Mapping[str, Any]:
        return assigned_on_rays_context()

    def actor_for(self, target: Any) -> Any:
        if isinstance(target, ClassNode):
            evaluate(target, self._made)
            return self._made[target]
        if not isinstance(target, FunctionNode):
            return target
        if target not in self._function_hosts:
            body = inspect.unwrap(target._body)
            is_async = inspect.isasyncgenfunction(body) or inspect.iscoroutinefunction(body)
            kind = AsyncFunctionHost if is_async else FunctionHost
            host = ray.remote(kind).options(**_actor_options(target))
            self._function_hosts[target] = host.remote(target._body)
        return self._function_hosts[target]

    def identify(self, actor: Any) -> str:
        return str(actor._actor_id.hex())

    def call(
        self,
        function: Callable[..., Any],
        calls: Sequence[tuple[Any, str, tuple[Any, ...]]],
        timeout: float | None,
    ) -> list[Any]:
        self._check_still_wanted()
        worker = ray._private.worker.global_worker
        results: list[Any] = [None] * len(calls)
        pending = {}
        for index, (actor, _, args) in enumerate(calls):
            if actor._actor_id == worker.actor_id:  # a call would queue behind this very one
                results[index] = function(worker.actors[worker.actor_id], *args)
            else:
                pending[actor.__ray_call__.remote(function, *args)] = index
        wait = SlowWait("a graph", timeout, warn_after=FIRST_WARNING_SECONDS)
        while pending:
            self._check_still_wanted()
            ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_SLICE_SECONDS)
            for ref in ready:
                index = pending.pop(ref)
                actor, _, args = calls[index]
                self._check_still_wanted()
                try:
                    results[index] = ray.get(ref)
                except ActorUnavailableError:  # it is restarting
                    pending[actor.__ray_call__.remote(function, *args)] = index
                    time.sleep(_SLICE_SECONDS)
            if names := dict.fromkeys(calls[index][1] for index in pending.values()):
                self._check_still_wanted()
                self._holders.check()
                self._go_on_waiting(wait, f"the actor {', '.join(names)}")
        return results

    def _go_on_waiting(self, wait: SlowWait, awaited: str) -> None:
        if wait.take_warning():
            shortage = self._holders.describe()
            why = f": {shortage}" if shortage else f", {_WHY_SILENT}"
            _logger.warning("A graph has waited %.0f s for %s%s.", wait.waited, awaited, why)
        wait.seconds_left(f"{awaited}, {_WHY_SILENT}")

    def call_beside(
        self, function: Callable[..., Any], calls: Sequence[tuple[Placement, tuple[Any, ...]]]
    ) -> list[Any]:
        deadline, pending = Deadline(BESIDE_SECONDS), {}
        results: list[Any] = [None] * len(calls)
        task = ray.remote(num_cpus=0, max_retries=0)(function)
        for index, (placement, args) in enumerate(calls):
            if self._is_connected():
                node = NodeAffinitySchedulingStrategy(placement.machine.rpartition("/")[2], False)
                pending[task.options(scheduling_strategy=node).remote(*args)] = index
        # In slices, since another thread may be about to shut Ray down.
        while pending and self._is_connected() and not (deadline.passed or self._is_released):
            ready, _ = ray.wait(list(pending), timeout=_SLICE_SECONDS)
            for ref in ready:
                index = pending.pop(ref)
                with suppress(RayError):
                    results[index] = ray.get(ref)
        return results

    def _is_connected(self) -> bool:
        """To the Ray that has our actors. Any call on one that was shut down starts another."""
        return is_ray_running() and self._connection == current_connection()

    def _check_still_wanted(self) -> None:
        if self._is_released:
            raise GraphClosedError("the compiled graph was torn down")
        if self._connection is None and ray.is_initialized():
            self._connection = current_connection()
        if not self._is_connected():
            raise GraphClosedError("Ray has been shut down, so the graph's actors are gone")

    def is_dead(self, error: BaseException) -> bool:
        return isinstance(error, (ActorDiedError, GraphClosedError))

    def wake(self, actor: Any) -> None:
        call_soon(lambda: self._is_connected() and actor.__ray_call__.remote(_do_nothing))

    def let_exit(self, actor: Any) -> None:
        # Ray ends an actor only from a call. One that it made itself would hold up its exit.
        call_soon(lambda: self._is_connected() and actor.__ray_terminate__.remote())

    def release(self, also_kill: Sequence[Any]) -> None:
        self._is_released = True
        made = [actor for node, actor in self._made.copy().items() if isinstance(node, ClassNode)]
        for actor in {*made, *self._function_hosts.copy().values(), *also_kill}:
            if self._is_connected():
                ray.kill(actor)
        self._made.clear()
        self._function_hosts.clear()


def _do_nothing(_instance: object) -> None:
    pass


def current_connection() -> object:
    return ray._private.worker.global_worker.current_cluster_and_job


def _actor_options(node: FunctionNode) -> dict[str, Any]:
    options = {name: value for name, value in node._options.items() if value is not None}
    if options.get("num_gpus") and options.get("max_calls") == 1:
        del options["max_calls"]  # Ray's own default for GPU tasks
    for name in _TASK_ONLY_OPTIONS:
        if options.pop(name, None):
            warnings.warn(
                f"{name} of {node._label} has no effect in a compiled graph", stacklevel=2
            )
    for name in ("name", "num_returns"):  # these belong to the step
        options.pop(name, None)
    return options
