"""Allreduce between two actors: CPUCommunicator beside torch's Gloo, on the same tensors."""

import socket
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import ray

from tensorwire.channels import CPUCommunicator, ReduceOp
from tensorwire.dag import InputNode, MultiOutputNode, allreduce

from .harness import Effort, sample
from .rows import Row

SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "64 MB": 64 << 20}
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

    def trial(self, engine: str, size: int, calls: int) -> list[float]:
        """The time of each call, in place, as Gloo requires. Each one doubles the elements."""
        import torch

        reduce, clock, times = self._engines[engine], time.perf_counter, []
        pattern = torch.arange(size // 4, dtype=torch.int32).remainder_(251).float()
        tensor = torch.empty_like(pattern)
        while len(times) < calls:
            doublings = min(calls - len(times), 100)  # float32 has room for no more
            torch.add(pattern, self._rank, out=tensor)
            reduce(tensor)  # not timed: it brings the two into step
            for _ in range(doublings):
                start = clock()
                reduce(tensor)
                times.append(clock() - start)
            if not torch.equal(tensor, (2 * pattern + 1) * 2.0**doublings):
                raise AssertionError(f"{engine} gave a wrong sum of {size:,} bytes")
        return times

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
    trials = ray.get([member.trial.remote(engine, size, calls) for member in members])
    return float(max(map(statistics.median, trials)))


def collectives(effort: Effort) -> Iterator[Row]:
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
