"""Distributed arrays beside torch's DTensor and Dask: `python -m benchmarks.arrays`.

Each engine holds a square float32 array, split by rows over two processes with one thread each.
Dask also runs on two threads of one process, where it has nothing to send. An operation is timed
until its result is complete in the workers' memory, and then checked against NumPy.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import ray

from tensorwire import arrays

from . import local_ray
from .harness import duration

SIDES = {"64 KB": 128, "256 MB": 8192}
#: The width of matmul's second operand, which is also split by rows.
WIDTH = 128
RATE = 0.2
WORKLOADS = ("elementwise", "reshard", "reduction", "matmul", "heat step")
#: Gives the median time of a workload, and the sum of its result.
Engine = Callable[[str, float], tuple[float, float]]


def pattern(i: Any, j: Any) -> Any:
    return ((7 * i + 3 * j) % 32).astype(np.float32) / 32


def on_host(rows: range, columns: int) -> Any:
    return pattern(np.array(rows, np.int32)[:, None], np.arange(columns, dtype=np.int32))


def interior(u: Any, part: Callable[[Any], Any] = lambda view: view) -> Any:
    middle = part(u[1:-1, 1:-1])
    around = part(u[:-2, 1:-1]) + part(u[2:, 1:-1]) + part(u[1:-1, :-2]) + part(u[1:-1, 2:])
    return middle + RATE * (around - 4 * middle)


def diffused(u: Any) -> Any:
    result = u.copy()
    result[1:-1, 1:-1] = interior(u)
    return result


def median_time(
    operation: Callable[[], Any], calls: int, clean_up: Callable[[], Any] = int
) -> float:
    times = []
    for _ in range(calls):
        clean_up()
        start = time.perf_counter()
        operation()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def timed(operation: Callable[[], Any], seconds: float, clean_up: Callable[[], Any] = int) -> float:
    operation()
    return median_time(
        operation, max(3, int(seconds / median_time(operation, 1, clean_up))), clean_up
    )


def expected_sums(side: int) -> dict[str, float]:
    x, w = on_host(range(side), side), on_host(range(side), WIDTH)
    results = (np.sin(x) * x + 2, x, x, x @ w, interior(x))
    return {name: float(r.sum(dtype=float)) for name, r in zip(WORKLOADS, results, strict=True)}


@contextmanager
def ours(side: int, is_compiled: bool) -> Iterator[Engine]:
    shape, devices = (side, side), [0, 1]
    rows, columns = arrays.split(shape, devices), arrays.split(shape, devices, axis=1)
    x = arrays.from_function(pattern, shape, rows)
    w = arrays.from_function(pattern, (side, WIDTH), arrays.split((side, WIDTH), devices))
    u = x.reshard(arrays.with_halo(rows, shape))
    target = u.copy()

    def reshard() -> Any:
        result = x.reshard(columns)
        result[:, :: side // 2][:1].copy()  # reading a chunk applies its pending updates
        return result

    def heat_step() -> Any:
        target[1:-1, 1:-1] = interior(u)
        return target[1:-1, 1:-1]

    operations = (
        lambda: np.sin(x) * x + 2,
        reshard,
        lambda: x.sum(axis=0).change_mode(arrays.REPLICA),
        lambda: x @ w,
        heat_step,
    )
    chosen = dict(zip(WORKLOADS, map(arrays.compile, operations) if is_compiled else operations))  # noqa: B905
    yield lambda name, seconds: (
        timed(chosen[name], seconds),
        float(chosen[name]().sum(dtype=float)),
    )


class DTensorMember:
    def __init__(self, rank: int, rendezvous: str, side: int) -> None:
        import torch
        from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        torch.distributed.init_process_group(
            "gloo", f"file://{rendezvous}", rank=rank, world_size=2
        )
        mesh, rows = init_device_mesh("cpu", (2,)), range(rank * side // 2, (rank + 1) * side // 2)
        x, w = (
            DTensor.from_local(torch.from_numpy(on_host(rows, columns)), mesh, [Shard(0)])
            for columns in (side, WIDTH)
        )

        def placed(placement: Any) -> Callable[[Any], Any]:
            return lambda tensor: tensor.redistribute(mesh, [placement])

        operations = (
            lambda: torch.sin(x) * x + 2,
            lambda: placed(Shard(1))(x),
            lambda: placed(Replicate())(x.sum(0)),
            lambda: x @ w,
            # It has no halos. Gathering once is its best: each slice would otherwise gather.
            lambda: interior(placed(Replicate())(x), placed(Shard(0))),
        )
        self._operations = dict(zip(WORKLOADS, operations, strict=True))

    def time(self, name: str, calls: int) -> float:
        return median_time(self._operations[name], calls)

    def total(self, name: str) -> float:
        return float(self._operations[name]().full_tensor().double().sum())


@contextmanager
def dtensor(side: int) -> Iterator[Engine]:
    """Timed inside its processes, so with no driver to wait for."""
    with tempfile.TemporaryDirectory() as folder:
        kind = ray.remote(num_cpus=0)(DTensorMember)
        members = [kind.remote(rank, f"{folder}/rendezvous", side) for rank in range(2)]

        def slower(name: str, calls: int) -> float:
            return float(max(ray.get([member.time.remote(name, calls) for member in members])))

        def engine(name: str, seconds: float) -> tuple[float, float]:
            slower(name, 1)
            median = slower(name, max(3, int(seconds / slower(name, 1))))
            return median, ray.get([member.total.remote(name) for member in members])[0]

        try:
            yield engine
        finally:
            for member in members:
                ray.kill(member)


@contextmanager
def dask(side: int, has_processes: bool) -> Iterator[Engine]:
    import dask.array as da
    from dask import config
    from distributed import Client, LocalCluster, wait
    from threadpoolctl import threadpool_limits

    with ExitStack() as stack:
        if has_processes:
            quiet = {"dashboard_address": None, "memory_limit": 0, "silence_logs": 50}
            cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **quiet)
            stack.enter_context(Client(stack.enter_context(cluster)))
        else:
            stack.enter_context(config.set(scheduler="threads", num_workers=2))
            stack.enter_context(threadpool_limits(1))

        def held(lazy: Any) -> Any:
            result = lazy.persist()
            if has_processes:
                wait(result)
            return result

        def made(columns: int) -> Any:
            indices = da.indices((side, columns), np.int32, chunks=(side // 2, columns))
            return held(pattern(*indices))

        x, w = made(side), made(WIDTH)
        operations = (
            lambda: np.sin(x) * x + 2,
            lambda: x.rechunk((side, side // 2)),
            lambda: x.sum(axis=0),
            lambda: x @ w,
            lambda: x.map_overlap(diffused, depth=(1, 0), boundary="none", meta=x._meta),
        )

        inputs = len(cluster.scheduler.tasks) if has_processes else 0

        def clean_up() -> None:
            """Dask would give the last result again, until it has forgotten that."""
            while has_processes and len(cluster.scheduler.tasks) > inputs:
                gc.collect(1)
                time.sleep(0.005)

        def engine(name: str, seconds: float) -> tuple[float, float]:
            operation = operations[WORKLOADS.index(name)]
            result = operation()[1:-1, 1:-1] if name == "heat step" else operation()
            return timed(lambda: held(operation()), seconds, clean_up), float(
                result.sum(dtype=float).compute()
            )

        yield engine


def measure(side: int, rounds: int, seconds: float) -> dict[str, dict[str, float]]:
    """Each engine is closed before the next starts."""
    candidates: dict[str, Callable[[], Any]] = {
        "tensorwire": lambda: ours(side, is_compiled=False),
        "compiled": lambda: ours(side, is_compiled=True),
    }
    if find_spec("torch"):
        candidates["DTensor"] = lambda: dtensor(side)
    if find_spec("distributed"):
        candidates["Dask"] = lambda: dask(side, has_processes=True)
        candidates["Dask, threads"] = lambda: dask(side, has_processes=False)
    expected = expected_sums(side)
    times: dict[str, dict[str, list[float]]] = {name: {} for name in WORKLOADS}
    for _ in range(rounds):
        for candidate, start in candidates.items():
            with start() as engine:
                for name in WORKLOADS:
                    median, total = engine(name, seconds)
                    if not np.isclose(total, expected[name], rtol=1e-4):
                        raise AssertionError(
                            f"{candidate}: {name} sums to {total}, not {expected[name]}"
                        )
                    times[name].setdefault(candidate, []).append(median)
                del engine
    return {name: {e: statistics.median(t) for e, t in row.items()} for name, row in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--rounds", type=int, default=3, help="trials for each engine (3)")
    parser.add_argument("--seconds", type=float, default=0.5, help="length of a trial (0.5)")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    local_ray.start(log_to_driver=False)
    for size in options.sizes:
        table = measure(SIDES[size], options.rounds, options.seconds)
        print(f"\n| {size} | {' | '.join(table[WORKLOADS[0]])} |")
        print("|---|" + "--:|" * len(table[WORKLOADS[0]]))
        for name, row in table.items():
            print(f"| {name} | {' | '.join(map(duration, row.values()))} |", flush=True)


if __name__ == "__main__":
    main()
