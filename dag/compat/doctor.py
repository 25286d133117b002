"""What `tensorwire doctor --address` asks of Ray. Nothing here reserves a CPU or a GPU."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib import import_module
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...channels.arguments import Deadline


class Node(NamedTuple):
    id: str
    address: str
    hostname: str

    @property
    def name(self) -> str:
        """Several nodes may share an address."""
        return f"{self.address} ({self.id[:6]})"


class ClusterClient:
    """A driver on a cluster that is running. Its actors end with it, however it ends."""

    def __init__(self, address: str) -> None:
        ray.init(address, logging_level="ERROR", log_to_driver=False)
        self.address: str = ray.get_runtime_context().gcs_address
        self._actors: dict[tuple[Node, bool], Any] = {}

    def nodes(self) -> list[Node]:
        """Those that are alive, the driver's first."""
        here = ray.get_runtime_context().get_node_id()
        nodes = [
            Node(node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"])
            for node in ray.nodes()
            if node["Alive"]
        ]
        return sorted(nodes, key=lambda node: (node.id != here, node.address, node.id))

    def run_on_each(
        self,
        nodes: Sequence[Node],
        archive: bytes,
        function: str,
        args: tuple[Any, ...],
        seconds: float,
    ) -> Iterator[tuple[Node, list[dict[str, Any]] | BaseException]]:
        """Call a function of a zipped package on all of them at once. It yields dataclasses."""
        task, deadline = ray.remote(num_cpus=0, max_retries=0)(_by_value()), Deadline(seconds)
        refs = [task.options(**_on(node)).remote(archive, function, args) for node in nodes]
        for node, ref in zip(nodes, refs, strict=True):
            try:
                answer = ray.get(ref, timeout=deadline.left())
            except GetTimeoutError:
                ray.cancel(ref, force=True)
                answer = TimeoutError(f"the node did not answer within {seconds:g} s")
            except RayError as error:
                answer = error
            yield node, answer

    def actors(self, kind: type, first: Node, second: Node) -> tuple[Any, Any]:
        """One on each, even if they are the same node. They are kept for later pairs."""
        keys = (first, False), (second, first == second)
        for key in keys:
            if key not in self._actors:
                self._actors[key] = ray.remote(num_cpus=0, **_on(key[0]))(kind).remote()
        return self._actors[keys[0]], self._actors[keys[1]]

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        ray.shutdown()


def _on(node: Node) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}


def _by_value() -> Callable[..., Any]:
    """A nested function is pickled whole, so the node needs no tensorwire to run it."""

    def run_zipped(archive: bytes, function: str, args: tuple[Any, ...]) -> list[dict[str, Any]]:
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray's doing, as we reserved no GPU
            del os.environ["CUDA_VISIBLE_DEVICES"]
        # A file with no name is not left behind if this worker is killed.
        with tempfile.TemporaryFile() as file:
            file.write(archive)
            file.flush()
            sys.path.append(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            module, _, name = function.rpartition(".")
            return [asdict(item) for item in getattr(import_module(module), name)(*args)]

    return run_zipped
