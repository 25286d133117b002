"""Edges between two Ray nodes of this machine, beside Ray's graph and a raw socket."""

import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray

from . import local_ray
from .harness import OURS, Effort, chain_of, compare, compiled, repeat, sample, workers
from .rows import Row
from .tensors import tensor_edge

LOCAL, REMOTE = ({"resources": {f"node{node}": 0.001}} for node in range(2))
_ECHO = "echo, 1 actor on another node"
#: In each trial of the raw socket.
_RAW_BYTES = 768 << 20


@contextmanager
def two_nodes() -> Iterator[None]:
    """In place of the benchmarks' Ray. The driver is on the node of `LOCAL`."""
    ray.shutdown()
    cluster = local_ray.start_nodes(2, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()
        local_ray.start(log_to_driver=False)


def hosts(effort: Effort) -> Iterator[Row]:
    with two_nodes(), workers(1, **LOCAL) as local, workers(1, **REMOTE) as remote:
        yield compare(_ECHO, [chain_of(remote)], 1, effort)
        yield Row.of_times(_ECHO, *_echo_beside_a_socket(remote[0], effort), "raw socket")
        shapes = [partial(tensor_edge, local + remote, hinted) for hinted in (False, True)]
        for label, size in (("1 MB", 1 << 20), ("64 MB", 64 << 20)):
            ray.get([actor.prepare.remote(size) for actor in local + remote])
            name = f"tensor to another node, {label}"
            yield compare(name, shapes, 1.0, effort)
            raw, ours = _beside_a_socket(local[0], remote[0], shapes[-1], size, effort)
            yield Row.of_times(name, raw, ours, "raw socket")


def _echo_beside_a_socket(actor: Any, effort: Effort) -> tuple[float, float]:
    raw, ours = [], []
    for _ in range(effort.rounds):
        port = ray.get(actor.__ray_call__.remote(_listen))
        echoed = actor.__ray_call__.remote(_echo)
        with socket.create_connection(("127.0.0.1", port)) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            raw.append(statistics.median(repeat(partial(_ping, sock), b"!", effort.seconds)))
        ray.get(echoed)
        with compiled(OURS, chain_of([actor])) as graph:
            ours.append(statistics.median(sample(graph, 1, effort.seconds)))
    return statistics.median(raw), statistics.median(ours)


def _ping(sock: socket.socket) -> bytes:
    sock.sendall(b"!")
    return sock.recv(1)


def _echo(actor: Any) -> None:
    with actor.listener, actor.listener.accept()[0] as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while byte := sock.recv(1):
            sock.sendall(byte)


def _beside_a_socket(
    writer: Any, reader: Any, shape: Any, size: int, effort: Effort
) -> tuple[float, float]:
    raw, ours = [], []
    for _ in range(effort.rounds):
        port = ray.get(reader.__ray_call__.remote(_listen))
        received = reader.__ray_call__.remote(_receive, size)
        raw.append(ray.get([writer.__ray_call__.remote(_send, port), received])[0])
        with compiled(OURS, shape) as graph:
            ours.append(statistics.median(sample(graph, 1.0, effort.seconds)))
    return statistics.median(raw), statistics.median(ours)


def _listen(actor: Any) -> int:
    actor.listener = socket.create_server(("127.0.0.1", 0))
    return int(actor.listener.getsockname()[1])


def _receive(actor: Any, size: int) -> None:
    buffer = bytearray(size)
    with actor.listener, actor.listener.accept()[0] as sock:
        for _ in range(_RAW_BYTES // size):
            if sock.recv_into(buffer, size, socket.MSG_WAITALL) != size:
                raise AssertionError("the raw socket delivered too little")
            sock.sendall(b"!")


def _send(actor: Any, port: int) -> float:
    """The median time from the tensor's memory to a buffer that is reused, and one byte back."""
    times, elements = [], actor.produce(None).numpy()
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(_RAW_BYTES // elements.nbytes):
            start = time.perf_counter()
            sock.sendall(elements)
            sock.recv(1)
            times.append(time.perf_counter() - start)
    return statistics.median(times)
