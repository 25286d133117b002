"""Compiled graphs for Ray actors.

with InputNode() as tokens:
    hidden = first.forward.bind(tokens).with_tensor_transport()
    logits = second.forward.bind(hidden)
with logits.experimental_compile() as graph:
    print(ray.get(graph.execute(prompt)))
"""

from collections.abc import Collection
from typing import Any

from ..channels.platform.error_types import HAS_RAY
from .compiler import Plan
from .errors import (
    ActorUnusableError,
    CapacityExceededError,
    CompileError,
    DeadlineExceededError,
    ResourcesHeldError,
    ResultTimeoutError,
    SubmitTimeoutError,
)
from .graph import CompiledDAG
from .nodes import (
    ClassMethodNode,
    ClassNode,
    CollectiveOutputNode,
    DAGInputData,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    Loop,
    MultiOutputNode,
    Replicas,
    batched,
    cond,
    lockstep,
)
from .nodes.base import Consumers
from .nodes.collectives import allgather, allreduce, alltoall, broadcast, reduce, reducescatter
from .observe.batches import BatchStats
from .observe.figures import ActorStats, EdgeStats, GraphStats, LoopStats, OtherWork, StepStats
from .observe.latencies import LatencyStats
from .observe.node_sketch import sketch_nodes
from .observe.pictures import mime_bundle, plot
from .observe.replicas import PoolStats, ReplicaStats
from .observe.status import ActorStatus, EdgeStatus, GraphStatus, LoopStatus, StepStatus
from .observe.streams import StreamStats
from .observe.timeline import draw_timeline
from .runtime.driver.refs import CompiledDAGRef, as_completed, wait
from .runtime.driver.unordered.streams import StreamRef
from .settings import DAGContext


def _draw(
    node: DAGNode, include: Collection[str] | None, exclude: Collection[str] | None
) -> dict[str, str]:
    return mime_bundle(repr(node), lambda: sketch_nodes(node), include, exclude)


def _evaluate(node: DAGNode, results: dict[DAGNode, Any], given: Any) -> None:
    from .compat.uncompiled import evaluate  # which fails without Ray

    evaluate(node, results, given)


Consumers.compile, Consumers.evaluate, Consumers.draw = CompiledDAG, _evaluate, _draw
Consumers.compile_async = CompiledDAG._compile_async

if HAS_RAY:
    from .compat.hooks import bind, hook_ray
    from .compat.install import install

    hook_ray()

__all__ = [
    "ActorStats",
    "ActorStatus",
    "ActorUnusableError",
    "BatchStats",
    "CapacityExceededError",
    "ClassMethodNode",
    "ClassNode",
    "CollectiveOutputNode",
    "CompileError",
    "CompiledDAG",
    "CompiledDAGRef",
    "DAGContext",
    "DAGInputData",
    "DAGNode",
    "DeadlineExceededError",
    "EdgeStats",
    "EdgeStatus",
    "FunctionNode",
    "GraphStats",
    "GraphStatus",
    "InputAttributeNode",
    "InputNode",
    "LatencyStats",
    "Loop",
    "LoopStats",
    "LoopStatus",
    "MultiOutputNode",
    "OtherWork",
    "Plan",
    "PoolStats",
    "ReplicaStats",
    "Replicas",
    "ResourcesHeldError",
    "ResultTimeoutError",
    "StepStats",
    "StepStatus",
    "StreamRef",
    "StreamStats",
    "SubmitTimeoutError",
    "allgather",
    "allreduce",
    "alltoall",
    "as_completed",
    "batched",
    "bind",
    "broadcast",
    "cond",
    "draw_timeline",
    "install",
    "lockstep",
    "plot",
    "reduce",
    "reducescatter",
    "wait",
]
