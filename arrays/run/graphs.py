"""The compiled graphs through which single operations reach their devices.

There is one for each set of devices and pattern of transfers. It takes instructions as its input,
so it serves any operation. An actor runs one driver's executions in order across all of them.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import permutations
from typing import Any

from ...dag import ClassMethodNode, CompiledDAG, InputNode, MultiOutputNode
from ...dag.nodes.base import Adopters
from ...dag.nodes.steps import PARENT_CLASS_NODE_KEY, VISIT
from ...dag.runtime.cluster import Cluster
from ..plan.device import Device, Pair, stays_on_gpu
from ..plan.script import Instruction
from .interpreter import Stage, run_stage

#: Up to this many devices share one graph that joins them all, and so compile once.
MAX_FULLY_JOINED = 8
MAX_SHARED_GRAPHS = 32
_LABEL = "a distributed array's operation"
#: What the user has set for graphs of their own does not limit an operation.
_UNLIMITED = dict.fromkeys(
    ["submit_timeout", "get_timeout", "max_inflight_executions", "max_buffered_results"], -1
)

#: For actors that are not Ray's, whose handles are then the keys of index maps.
cluster: Cluster | None = None
_lock = threading.RLock()
#: Least recently used first. A key begins with the numbers of the devices.
_shared: OrderedDict[tuple[Any, ...], CompiledDAG] = OrderedDict()


def compile_stages(
    label_of: Callable[[int], str],
    devices: Sequence[Device],
    stages: Sequence[Mapping[Device, Sequence[Instruction] | None]],
    pairs: Sequence[Sequence[Pair]],
) -> CompiledDAG:
    """A graph with a step for each device in each stage, after which that stage's `pairs` send.
    It takes a request for each device, and gives each one's report: see `Interpreter`."""
    last = {device: position for position, stage in enumerate(stages) for device in stage}
    with InputNode() as given:
        latest: dict[Device, Any] = {device: given[n] for n, device in enumerate(devices)}
        in_transit: dict[Device, dict[int, Any]] = {}
        for position, (programs, joined) in enumerate(zip(stages, pairs, strict=True)):
            arrived, in_transit = in_transit, {}
            receivers: dict[Device, list[Device]] = {device: [] for device in programs}
            for sender, receiver in joined:
                receivers[sender].append(receiver)
            for device, program in programs.items():
                own, numbers = arrived.get(device, {}), [to.number for to in receivers[device]]
                stage = Stage(program, list(own), numbers, last[device] == position)
                label = label_of(position)
                latest[device], *sent = _bind(device, label, stage, latest[device], *own.values())
                for receiver, payload in zip(receivers[device], sent, strict=True):
                    if stays_on_gpu((device, receiver)):
                        payload.with_tensor_transport()
                    in_transit.setdefault(receiver, {})[device.number] = payload
        output = MultiOutputNode(list(latest.values()))
        if cluster is None:
            graph = CompiledDAG(output, **_UNLIMITED)
        else:
            graph = CompiledDAG._on_cluster(cluster, output, **_UNLIMITED)
    with _lock:
        for device in devices:
            device.graphs.add(graph)
    return graph


def _bind(device: Device, label: str, stage: Stage, *inputs: Any) -> list[Any]:
    """The nodes for what `run_stage` returns."""
    options = {"name": label, "num_returns": 1 + len(stage.receivers)}
    other, name = {PARENT_CLASS_NODE_KEY: device.actor}, Adopters.actor_name(device.actor)
    arguments = run_stage, device.store, stage, *inputs
    nodes = ClassMethodNode(VISIT, arguments, {}, options, other, name)._returns()
    return list(nodes) if isinstance(nodes, tuple) else [nodes]


def build(devices: Sequence[Device], pairs: Sequence[Pair]) -> CompiledDAG:
    """For any operation: one stage, or one on each side of an exchange."""
    sends = [pairs, ()] if pairs else [()]
    return compile_stages(lambda _: _LABEL, devices, [dict.fromkeys(devices)] * len(sends), sends)


def graph_for(devices: Sequence[Device], pairs: Iterable[Pair]) -> CompiledDAG:
    """`devices` are in the order of their numbers."""
    if len(devices) == 1:
        return devices[0].anchor
    joined = sorted(pairs, key=lambda pair: (pair[0].number, pair[1].number))
    if joined and len(devices) <= MAX_FULLY_JOINED:
        joined = list(permutations(devices, 2))
    key = tuple(d.number for d in devices), tuple((a.number, b.number) for a, b in joined)
    with _lock:
        graph = _shared.get(key)
        if graph is not None and not graph.is_teardown:
            _shared.move_to_end(key)
            return graph
    graph = build(devices, joined)  # with no lock, since a busy actor holds it up
    with _lock:
        _shared[key] = graph
        if len(_shared) > MAX_SHARED_GRAPHS:
            _shared.popitem(last=False)  # it stops once its work is done
    return graph


def tear_down(devices: Sequence[Device]) -> None:
    """Every graph that runs on one of them, once it has finished its work."""
    with _lock:
        graphs = {graph for device in devices for graph in device.graphs}
    for graph in graphs:
        graph.teardown()


def forget(device_number: int) -> None:
    with _lock:
        for key in [key for key in _shared if device_number in key[0]]:
            del _shared[key]


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
