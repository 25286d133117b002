"""What ten times the steps, readers, bytes or executions in flight cost in time and memory.

Memory is the peak of Python's and NumPy's allocations in the driver and the actors, plus the
graph's shared memory. It is taken in a trial of its own, because tracing allocations is slow.
"""

import os
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import ray

from tensorwire.dag import as_completed

from .harness import OURS, Effort, chain_of, check, compiled, interleave, workers
from .rows import Growth, duration

#: Given a size, builds a graph, and gives the work to time on it, which checks its own result.
Case = Callable[[int], AbstractContextManager[Callable[[], None]]]


@contextmanager
def _steps(actors: list[Any], count: int) -> Iterator[Callable[[], None]]:
    with compiled(OURS, chain_of([actors[i % 2] for i in range(count)])) as graph:
        yield lambda: check(ray.get(graph.execute(1)), 1)


@contextmanager
def _compiling(actors: list[Any], count: int) -> Iterator[Callable[[], None]]:
    def live() -> None:
        with _steps(actors, count) as execute:
            execute()

    yield live


@contextmanager
def _readers(actors: list[Any], count: int) -> Iterator[Callable[[], None]]:
    def fan_out(engine: ModuleType, value: Any) -> Any:
        return engine.MultiOutputNode([actor.echo.bind(value) for actor in actors[:count]])

    with compiled(OURS, fan_out) as graph:
        yield lambda: check(ray.get(graph.execute(1)), [1] * count)


@contextmanager
def _bytes(actors: list[Any], count: int) -> Iterator[Callable[[], None]]:
    array = np.ones(count, np.uint8)
    with compiled(OURS, lambda _, value: actors[0].consume.bind(value)) as graph:
        yield lambda: check(ray.get(graph.execute(array)), 1.0)


@contextmanager
def _in_flight(
    read: Callable[[list[Any]], list[int]], actors: list[Any], count: int
) -> Iterator[Callable[[], None]]:
    numbers = list(range(count))
    with compiled(OURS, chain_of(actors)) as graph:
        yield lambda: check(read([graph.execute(number) for number in numbers]), numbers)


def _as_they_finish(refs: list[Any]) -> list[int]:
    return sorted(ray.get(ref) for ref in as_completed(refs))


def _times(case: Case, size: int, seconds: float) -> list[float]:
    times: list[float] = []
    with case(size) as work:
        work()
        end = time.perf_counter() + seconds / 4
        while (start := time.perf_counter()) < end or len(
            times
        ) < 7:  # one may have a full collection
            work()
            times.append(time.perf_counter() - start)
    return times


def _shared_bytes(pids: list[int]) -> int:
    """Each arena counts once, however many of the processes have it open."""
    arenas = {}
    for pid in pids:
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed since it was listed
                if "memfd:tensorwire" in os.readlink(path):
                    status = path.stat()
                    arenas[status.st_ino] = 512 * status.st_blocks
    return sum(arenas.values())


def _memory(case: Case, size: int, actors: list[Any]) -> int:
    """The actors go on tracing, so time nothing on them afterwards. Before Python 3.12.9,
    `tracemalloc.stop` can crash a process if one of Ray's threads is just taking the GIL."""

    def everywhere(call: Callable[[], Any]) -> list[Any]:
        return [*ray.get([a.__ray_call__.remote(lambda _: call()) for a in actors]), call()]

    with case(1) as work:
        work()  # so that imports do not count
    pids = everywhere(os.getpid)
    before = _shared_bytes(pids)
    everywhere(tracemalloc.start)
    everywhere(tracemalloc.clear_traces)
    try:
        with case(size) as work:
            work()
            peaks = [peak for _, peak in everywhere(tracemalloc.get_traced_memory)]
            return int(sum(peaks)) + _shared_bytes(pids) - before
    finally:
        tracemalloc.stop()


def _time(name: str, case: Case, n: int, effort: Effort) -> Growth:
    found = interleave({str(size): partial(_times, case, size) for size in (n, 10 * n)}, effort)
    small, large = (trials.median for trials in found.values())
    return Growth(name, n, duration(small), duration(large), large / small)


def _space(name: str, case: Case, n: int, actors: Callable[[int], list[Any]]) -> Growth:
    small, large = (_memory(case, size, actors(size)) for size in (n, 10 * n))
    return Growth(name, n, f"{small / 1e6:.2f} MB", f"{large / 1e6:.2f} MB", large / small)


def scaling(effort: Effort) -> Iterator[Growth]:
    with workers(2) as pair:
        yield _time(
            "steps: compile, first result, teardown", partial(_compiling, pair), 200, effort
        )
        cases: list[tuple[str, str, Case, int]] = [
            ("steps", "an execution", partial(_steps, pair), 200),
            ("bytes", "an execution", partial(_bytes, pair), 25_000_000),
            ("in flight, ray.get", "all", partial(_in_flight, ray.get, pair), 1000),
            ("in flight, as_completed", "all", partial(_in_flight, _as_they_finish, pair), 1000),
        ]
        for name, timed, case, n in cases:
            yield _time(f"{name}: time of {timed}", case, n, effort)
        for name, _, case, n in cases:
            yield _space(f"{name}: memory", case, n, lambda size: pair)
    with workers(20) as actors:
        yield _time("readers: time of an execution", partial(_readers, actors), 2, effort)
        yield _space("readers: memory", partial(_readers, actors), 2, lambda size: actors[:size])
