"""Actors that only hold data, started on demand and known by number."""

import os
import threading
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...channels.platform.ray_gpus import take_gpu
from .cluster import current_connection


class Worker:
    def __init__(self, gpu: int | None) -> None:
        if gpu is not None:
            take_gpu(gpu)


_lock = threading.Lock()
_started: dict[int, tuple[object, Any]] = {}


def is_actor(value: object) -> bool:
    return isinstance(value, ray.actor.ActorHandle)


def worker(number: int) -> Any:
    """It lives until Ray shuts down or `stop_all`, and reserves none of Ray's resources."""
    if not ray.is_initialized():  # any other call would start one
        raise RuntimeError(
            f"device {number} is a Ray actor, and Ray is not running; call ray.init()"
        )
    with _lock:
        connection, actor = _started.get(number, (None, None))
        if actor is None or connection != _connection():
            actor = _start(number)
            _started[number] = _connection(), actor
        return actor


def _start(number: int) -> Any:
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted(ray.nodes(), key=lambda node: (node["NodeID"] != here, node["NodeID"]))
    gpus = [
        (node["NodeID"], position)
        for node in nodes
        for position in range(int(node["Resources"].get("GPU", 0)) if node["Alive"] else 0)
    ]
    kind = ray.remote(num_cpus=0, max_restarts=-1)(Worker)
    if not gpus:
        return kind.options(scheduling_strategy="SPREAD").remote(None)
    if number >= len(gpus):
        raise ValueError(f"there is no device {number}: the cluster has GPUs 0 to {len(gpus) - 1}")
    node, position = gpus[number]
    on_node = NodeAffinitySchedulingStrategy(node, soft=False)
    return kind.options(scheduling_strategy=on_node).remote(position)


def stop_all() -> None:
    """End them all. The next use of a number starts another."""
    with _lock:
        while _started:
            _, (connection, actor) = _started.popitem()
            if ray.is_initialized() and connection == _connection():
                ray.kill(actor)


def _connection() -> object:
    """A forked child's workers are its parent's."""
    return os.getpid(), current_connection()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
