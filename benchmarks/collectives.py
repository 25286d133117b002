"""Allreduce between two processes: CPUCommunicator beside MPICH, and beside torch's Gloo."""

import socket
import statistics
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import ray

from tensorwire.channels import CPUCommunicator, ReduceOp
from tensorwire.dag import InputNode, MultiOutputNode, allreduce

from . import mpich
from .harness import Effort, sample
from .rows import Row

SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "64 MB": 64 << 20}
MPICH_SIZES = {
    "8 B": 8,
    "512 B": 512,
    "4 KB": 4 << 10,
    "64 KB": 64 << 10,
    "1 MB": 1 << 20,
    "16 MB": 16 << 20,
    "64 MB": 64 << 20,
}
_LOOPBACK = "127.0.0.1"
_MAX_WAIT = timedelta(seconds=300)


@ray.remote(num_cpus=0)
class Member:
    def __init__(self, rank: int) -> None:
        import torch

        torch.set_num_threads(1)
        self._rank = rank
        self._store: Any = None
        self._tensor: Any = None
        self._engines: dict[str, Callable[[Any], Any]] = {}

    def open_store(self) -> int:
        """On a socket of our own, because the store would listen on every interface."""
        from torch.distributed import TCPStore

        listener = socket.create_server((_LOOPBACK, 0))
        port: int = listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        self._store = TCPStore(_LOOPBACK, port, 2, True, _MAX_WAIT, **options)
        return port

    def join(self, port: int, communicator: CPUCommunicator) -> None:
        from torch.distributed import ProcessGroupGloo, TCPStore

        self._store = self._store or TCPStore(_LOOPBACK, port, 2, False, _MAX_WAIT)
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname=_LOOPBACK)]
        options._timeout = _MAX_WAIT
        gloo = ProcessGroupGloo(self._store, self._rank, 2, options)
        communicator.initialize(self._rank)
        self._engines = {
            "gloo": lambda tensor: gloo.allreduce([tensor]).wait(),
            "ours": lambda tensor: communicator.allreduce(tensor, tensor, ReduceOp.SUM),
        }

    def trial(self, engine: str, size: int, calls: int) -> float:
        """In place, as Gloo requires."""
        import torch

        tensor = torch.empty(size // 4)
        return mpich.trial(self._engines[engine], (tensor,), tensor.numpy(), self._rank, calls)

    def fill(self, size: int) -> None:
        import torch

        self._tensor = torch.full((size // 4,), self._rank + 1.0)

    def produce(self, _: Any) -> Any:
        return self._tensor

    def last(self, tensor: Any) -> float:
        return float(tensor[-1].item())


def _in_graph(members: list[Any], size: int, seconds: float) -> float:
    """A whole execution, driver included, divided by the allreduces that it has in a row."""
    in_a_row = 1 if size > 1 << 20 else 24
    ray.get([member.fill.remote(size) for member in members])
    with InputNode() as start:
        values = [member.produce.bind(start) for member in members]
        for _ in range(in_a_row):
            values = allreduce.bind(values)
        output = MultiOutputNode([m.last.bind(x) for m, x in zip(members, values, strict=True)])
    with output.compile() as graph:
        return statistics.median(sample(graph, [1.5 * 2**in_a_row] * 2, seconds)) / in_a_row


def _median(members: list[Any], engine: str, size: int, calls: int) -> float:
    """Of the slower member."""
    return float(max(ray.get([member.trial.remote(engine, size, calls) for member in members])))


def collectives(effort: Effort) -> Iterator[Row]:
    yield from _beside_gloo(effort)
    if find_spec("mpi4py"):
        yield from _beside_mpich(effort)


def _beside_mpich(effort: Effort) -> Iterator[Row]:
    # There are many candidates, and a call is short.
    found = mpich.compare(list(MPICH_SIZES.values()), 3 * effort.rounds, effort.seconds / 10)
    for name, times in zip(MPICH_SIZES, found, strict=True):
        for library in ("NumPy", "torch"):
            theirs, ours = times[f"MPICH, {library}"], times[f"ours, {library}"]
            yield Row.of_times(f"allreduce, 2 processes, {name}, {library}", theirs, ours, "MPICH")


def _beside_gloo(effort: Effort) -> Iterator[Row]:
    members = [Member.remote(rank) for rank in range(2)]
    try:
        port, communicator = ray.get(members[0].open_store.remote()), CPUCommunicator(2, members)
        ray.get([member.join.remote(port, communicator) for member in members])
        for name, size in SIZES.items():
            medians: dict[str, list[float]] = {"gloo": [], "ours": []}
            warm = {engine: _median(members, engine, size, 5) for engine in medians}
            in_graph = []
            for _ in range(effort.rounds):
                in_graph.append(_in_graph(members, size, effort.seconds))
                for engine, found in medians.items():
                    calls = max(5, int(effort.seconds / warm[engine]))
                    found.append(_median(members, engine, size, calls))
            gloo, ours = map(statistics.median, medians.values())
            for where, time_ in (("", ours), (", in a graph", statistics.median(in_graph))):
                label = f"allreduce, 2 actors, {name}{where}"
                yield Row.of_times(label, gloo, time_, "Gloo")
    finally:
        for member in members:
            ray.kill(member)
