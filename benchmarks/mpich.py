"""Allreduce beside MPICH's, in the two processes that `mpiexec` starts, on the same arrays."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorwire.channels import CPUCommunicator

#: MPICH uses shared memory within a host. These keep its network layers off the network.
_LOCAL = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
#: Each call doubles the elements, and float32 has room for no more.
_MOST_DOUBLINGS = 100


def trial(
    reduce: Callable[..., Any], arguments: Sequence[Any], elements: Any, rank: int, calls: int
) -> float:
    """The median time of `reduce(*arguments)`, which sums `elements` in place with one peer's."""
    clock, times = time.perf_counter, list[float]()
    pattern = np.resize(np.arange(min(len(elements), 65521), dtype=np.float32), len(elements))
    while len(times) < calls:
        doublings = min(calls - len(times), _MOST_DOUBLINGS)
        np.add(pattern, rank, out=elements)
        reduce(*arguments)  # not timed: it brings the two into step
        for _ in range(doublings):
            start = clock()
            reduce(*arguments)
            times.append(clock() - start)
        if not np.array_equal(elements, (2 * pattern + 1) * np.float32(2.0**doublings)):
            raise AssertionError(f"{reduce} gave a wrong sum of {elements.nbytes:,} bytes")
    return statistics.median(times)


def compare(sizes: Sequence[int], rounds: int, seconds: float) -> list[dict[str, float]]:
    """For each size, the times of "MPICH, NumPy", "ours, NumPy", and the same for "torch"."""
    # Unlike MPICH's default launcher, this one listens on no port.
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    program = [sys.executable, "-m", "benchmarks.mpich", json.dumps([sizes, rounds, seconds])]
    printed = subprocess.check_output(
        [launcher, "-n", "2", *program], cwd=Path(__file__).parents[1], env=os.environ | _LOCAL
    )
    return list(json.loads(printed.splitlines()[-1]))


def _member(sizes: Sequence[int], rounds: int, seconds: float) -> None:
    import mpi4py
    import torch

    mpi4py.rc.thread_level = "single"  # MPICH then takes no locks
    from mpi4py import MPI

    torch.set_num_threads(1)
    world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])  # MPICH spins, and must not share a core
    ours = CPUCommunicator(2, world.bcast(CPUCommunicator.generate_communicator_id()), rank)

    def slower(call: tuple[Any, ...], calls: int) -> float:
        return float(world.allreduce(trial(*call, rank, calls), MPI.MAX))

    results = []
    for size in sizes:
        array = np.empty(size // 4, np.float32)
        candidates = {}
        for library, given in (("NumPy", array), ("torch", torch.from_numpy(array))):
            candidates[f"MPICH, {library}"] = world.Allreduce, (MPI.IN_PLACE, given), array
            candidates[f"ours, {library}"] = ours.allreduce, (given, given), array
        calls = {name: max(5, int(seconds / slower(it, 5))) for name, it in candidates.items()}
        found = [{n: slower(it, calls[n]) for n, it in candidates.items()} for _ in range(rounds)]
        results.append({name: statistics.median(it[name] for it in found) for name in candidates})
    ours.destroy()
    if rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    _member(*json.loads(sys.argv[1]))
