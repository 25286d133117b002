"""What the runtime needs from whatever places and runs the actors."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ...channels.platform import Placement
from ..observe.series import Metric
from .worker.serial_actor import SerialActor


class ActorEnvironment:
    """The actor's side. It is sent to each actor, and suits a plain process as it is."""

    def prepare(self) -> None:
        """Called in the actor before it joins a graph."""

    def serial_actor(self, instance: object) -> SerialActor | None:
        """If the actor runs one call at a time, what keeps its steps apart from those calls."""
        return None

    def method(self, instance: object, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(instance, name)
        return method

    def event_loop(
        self, instance: object, method: str, concurrency_group: str
    ) -> asyncio.AbstractEventLoop | None:
        """The loop that this method must run on, if the actor is asynchronous."""
        return None

    def max_concurrency(self) -> int:
        """How many calls may overlap on one event loop."""
        return 1

    def is_exit(self, error: BaseException) -> bool:
        """Whether a step raised this to end its actor."""
        return False


class MetricSink(Protocol):
    """Where a driver's metrics go. No call may wait. `labels` begins with the graph's name."""

    @property
    def interval(self) -> float:
        """The seconds between two readings of a graph."""

    def add(self, metric: Metric, labels: tuple[str, ...], increase: float) -> None: ...

    def set(self, metric: Metric, labels: tuple[str, ...], value: float) -> None: ...


class Cluster(Protocol):
    environment: ActorEnvironment
    metric_sink: MetricSink | None

    def inherited_settings(self) -> Mapping[str, Any]: ...

    def actor_for(self, target: Any) -> Any:
        """The handle for an entry of `Bindings.actors`. An actor is made once for each node."""

    def identify(self, actor: Any) -> str: ...

    def call(
        self,
        function: Callable[..., Any],
        calls: Sequence[tuple[Any, str, tuple[Any, ...]]],
        timeout: float | None,
    ) -> list[Any]:
        """Run `function(instance, *args)` for each (actor, its name, args), concurrently."""

    def call_beside(
        self, function: Callable[..., Any], calls: Sequence[tuple[Placement, tuple[Any, ...]]]
    ) -> list[Any]:
        """Run `function(*args)` in another process of each host. None where that fails, or takes
        more than a few seconds."""

    def is_dead(self, error: BaseException) -> bool:
        """Whether `call` raised this because its actor will never answer again."""

    def wake(self, actor: Any) -> None:
        """Make a call that does nothing, which brings the actor's thread to its lock. It must not
        wait."""

    def let_exit(self, actor: Any) -> None:
        """End an actor whose step has asked for that. It must not wait."""

    def release(self, also_kill: Sequence[Any]) -> None:
        """End the actors that `actor_for` made, and these."""
