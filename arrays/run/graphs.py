"""The compiled graphs through which single operations reach their devices.

There is one for each set of devices and pattern of transfers. It takes instructions as its input,
so it serves any operation. An actor runs one driver's executions in order across all of them.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import Any

from ...dag import ClassMethodNode, CompiledDAG, InputNode, MultiOutputNode
from ...dag.nodes.base import Adopters
from ...dag.nodes.steps import PARENT_CLASS_NODE_KEY, VISIT
from ...dag.runtime.cluster import Cluster
from ..plan.device import Device, Pair, stays_on_gpu
from . import interpreter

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


def step(device: Device, label: str, function: Any, *args: Any, payloads: int = 0) -> list[Any]:
    """Binds a function that returns one value of its own, and then the payloads."""
    options = {"name": label, "num_returns": 1 + payloads}
    other, name = {PARENT_CLASS_NODE_KEY: device.actor}, Adopters.actor_name(device.actor)
    nodes = ClassMethodNode(VISIT, (function, *args), {}, options, other, name)._returns()
    return list(nodes) if isinstance(nodes, tuple) else [nodes]


def carrying(node: Any, pair: Pair) -> Any:
    """Only a GPU's payload, a snapshot, may be hinted: the schedule can put off a hinted send."""
    return node.with_tensor_transport() if stays_on_gpu(pair) else node


def compile_graph(outputs: Sequence[Any]) -> CompiledDAG:
    node = MultiOutputNode(list(outputs))
    if cluster is None:
        return CompiledDAG(node, **_UNLIMITED)
    return CompiledDAG._on_cluster(cluster, node, **_UNLIMITED)


def build(devices: Sequence[Device], pairs: Sequence[Pair]) -> CompiledDAG:
    """It takes a message for each device, and gives each one's report."""
    with InputNode() as given:
        if not pairs:
            steps = [
                step(d, _LABEL, interpreter.without_exchange, d.store, given[n])
                for n, d in enumerate(devices)
            ]
            return compile_graph([only for (only,) in steps])
        receivers: dict[Device, list[Device]] = {device: [] for device in devices}
        payloads: dict[Device, dict[int, Any]] = {device: {} for device in devices}
        for sender, receiver in pairs:
            receivers[sender].append(receiver)
        begun = []
        for position, (device, own) in enumerate(receivers.items()):
            arguments = device.store, given[position], [receiver.number for receiver in own]
            first, *sent = step(
                device, _LABEL, interpreter.before_exchange, *arguments, payloads=len(own)
            )
            begun.append(first)
            for receiver, payload in zip(own, sent, strict=True):
                payloads[receiver][device.number] = carrying(payload, (device, receiver))
        return compile_graph(
            [
                step(device, _LABEL, interpreter.after_exchange, first, list(own), *own.values())[0]
                for first, (device, own) in zip(begun, payloads.items(), strict=True)
            ]
        )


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


def forget(device_number: int) -> None:
    with _lock:
        for key in [key for key in _shared if device_number in key[0]]:
            del _shared[key]


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
