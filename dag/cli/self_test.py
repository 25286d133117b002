"""Runs a compiled graph between this process and a plain one, so that no Ray is needed."""

import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from tensorwire.dag import ClassMethodNode, CompiledDAG, InputNode
from tensorwire.dag.nodes.steps import PARENT_CLASS_NODE_KEY
from tensorwire.dag.runtime.cluster import ActorEnvironment, MetricSink

from .echo import GRAPH_OPTIONS, Echo, measure
from .findings import Finding


def examine() -> Finding:
    here, there = Echo(), _OneProcess()
    try:
        with InputNode() as value:
            step = ClassMethodNode(
                "reflect", (value,), {}, {}, {PARENT_CLASS_NODE_KEY: there}, "Echo"
            )
        with CompiledDAG._on_cluster(there, step, **GRAPH_OPTIONS) as graph:
            return measure(lambda is_large: here.finish(graph.execute(here.start(is_large)).get()))
    finally:
        there.close()


def _serve(connection: "Connection[Any, Any]") -> None:
    actor = Echo()
    while True:
        function, args = connection.recv()
        try:
            connection.send((function(actor, *args), None))
        except Exception as error:
            connection.send((None, error))


class _OneProcess:
    """The runtime's Cluster, and the handle of its only actor."""

    environment = ActorEnvironment()
    metric_sink: MetricSink | None = None

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def inherited_settings(self) -> Mapping[str, Any]:
        return {}

    def actor_for(self, target: Any) -> Any:
        return target

    def identify(self, actor: Any) -> str:
        return str(self._process.pid)

    def call(
        self,
        function: Callable[..., Any],
        calls: Sequence[tuple[Any, str, tuple[Any, ...]]],
        timeout: float | None,
    ) -> list[Any]:
        return [self._run(function, args) for _, _, args in calls]

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            self._connection.send((function, args))
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise ChildProcessError(
                f"the second process ended with status {self._process.exitcode}"
            ) from None
        if error is not None:
            raise error
        return result

    def call_beside(self, function: Callable[..., Any], calls: Sequence[Any]) -> list[Any]:
        return [None] * len(calls)

    def is_dead(self, error: BaseException) -> bool:
        return False

    def wake(self, actor: Any) -> None:
        """Its steps never wait for a call."""

    def let_exit(self, actor: Any) -> None:
        self.close()

    def release(self, also_kill: Sequence[Any]) -> None:
        if also_kill:
            self.close()
