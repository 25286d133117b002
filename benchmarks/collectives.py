"""Allreduce between two actors: CPUCommunicator beside torch's Gloo, on the same tensors."""

import socket
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import ray

from tensorwire.channels.communicators.cpu import CPUCommunicator
from tensorwire.channels.host.reduce_op import ReduceOp

from .harness import Effort, Row, duration

SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "64 MB": 64 << 20}
_LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(seconds=300)


@ray.remote(num_cpus=0)
class Member:
    def __init__(self, rank: int) -> None:
        import torch

        torch.set_num_threads(1)
        self._rank = rank
        self._store: Any = None
        self._engines: dict[str, Callable[[Any], Any]] = {}

    def open_store(self) -> int:
        """On a socket of our own, because the store would listen on every interface."""
        from torch.distributed import TCPStore

        listener = socket.create_server((_LOOPBACK, 0))
        port: int = listener.getsockname()[1]
        options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        self._store = TCPStore(_LOOPBACK, port, 2, True, _PATIENCE, **options)
        return port

    def join(self, port: int, communicator: CPUCommunicator) -> None:
        from torch.distributed import ProcessGroupGloo, TCPStore

        self._store = self._store or TCPStore(_LOOPBACK, port, 2, False, _PATIENCE)
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname=_LOOPBACK)]
        options._timeout = _PATIENCE
        gloo = ProcessGroupGloo(self._store, self._rank, 2, options)
        communicator.initialize(self._rank)
        self._engines = {
            "gloo": lambda tensor: gloo.allreduce([tensor]).wait(),
            "ours": lambda tensor: communicator.allreduce(tensor, tensor, ReduceOp.SUM),
        }

    def turn(self, engine: str, size: int, calls: int) -> list[float]:
        """The time of each call, in place, as Gloo requires. Each one doubles the elements."""
        import torch

        allreduce, clock, times = self._engines[engine], time.perf_counter, []
        pattern = torch.arange(size // 4, dtype=torch.int32).remainder_(251).float()
        tensor = torch.empty_like(pattern)
        while len(times) < calls:
            doublings = min(calls - len(times), 100)  # float32 has room for no more
            torch.add(pattern, self._rank, out=tensor)
            allreduce(tensor)  # not timed: it brings the two into step
            for _ in range(doublings):
                start = clock()
                allreduce(tensor)
                times.append(clock() - start)
            if not torch.equal(tensor, (2 * pattern + 1) * 2.0**doublings):
                raise AssertionError(f"{engine} gave a wrong sum of {size:,} bytes")
        return times


def _median(members: list[Any], engine: str, size: int, calls: int) -> float:
    """Of the slower member."""
    turns = ray.get([member.turn.remote(engine, size, calls) for member in members])
    return float(max(map(statistics.median, turns)))


def collectives(effort: Effort) -> Iterator[Row]:
    members = [Member.remote(rank) for rank in range(2)]
    try:
        port, communicator = ray.get(members[0].open_store.remote()), CPUCommunicator(2, members)
        ray.get([member.join.remote(port, communicator) for member in members])
        for name, size in SIZES.items():
            medians: dict[str, list[float]] = {"gloo": [], "ours": []}
            warm = {engine: _median(members, engine, size, 5) for engine in medians}
            for _ in range(effort.rounds):
                for engine, found in medians.items():
                    calls = max(5, int(effort.seconds / warm[engine]))
                    found.append(_median(members, engine, size, calls))
            gloo, ours = map(statistics.median, medians.values())
            yield Row(f"allreduce, 2 actors, {name}", duration(gloo), duration(ours), gloo / ours)
    finally:
        for member in members:
            ray.kill(member)
