"""Runs one graph on both engines, on the same actors, in turn."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import patch

import ray
import ray.dag

import tensorwire.dag

RAY: ModuleType = ray.dag
OURS: ModuleType = tensorwire.dag

#: Given an engine and its InputNode, binds a graph and returns its output.
Shape = Callable[[ModuleType, Any], Any]


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float


@dataclass(frozen=True)
class Row:
    """`ratio` is above 1 when tensorwire is better."""

    name: str
    rays: str
    ours: str
    ratio: float | None = None


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self) -> None:
        self._tensor: Any = None

    def echo(self, value: Any) -> Any:
        return value

    def prepare(self, size: int) -> None:
        import torch

        torch.set_num_threads(1)
        self._tensor = torch.ones(size // 4)

    def produce(self, _: Any) -> Any:
        return self._tensor

    def consume(self, tensor: Any) -> float:
        return float(tensor[-1].item())

    def nap(self, seconds: float) -> None:
        time.sleep(seconds)

    def pid(self) -> int:
        return os.getpid()

    def cpu_seconds(self) -> tuple[float, float]:
        """Of the process, and of tensorwire's threads."""
        ours = [t.ident for t in threading.enumerate() if t.name.startswith("tensorwire")]
        clocks = [time.pthread_getcpuclockid(ident) for ident in ours if ident]
        return time.process_time(), sum(map(time.clock_gettime, clocks))


@contextmanager
def workers(count: int, **options: Any) -> Iterator[list[Any]]:
    actors = [Worker.options(**options).remote() for _ in range(count)]
    ray.get([actor.echo.remote(0) for actor in actors])
    time.sleep(1)  # Ray is still starting spare workers
    try:
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


@contextmanager
def compiled(engine: ModuleType, shape: Shape, **options: Any) -> Iterator[Any]:
    """Torn down before the next is built, because Ray's graph spins while it is idle."""
    with engine.InputNode() as value:
        output = shape(engine, value)
    # Ray's actors import torch at their first message, which can outlast its default of 10 s.
    patient = {"get_timeout": 300, "submit_timeout": 300}
    with (
        patch.multiple(RAY.DAGContext.get_current(), **patient) if engine is RAY else nullcontext()
    ):
        graph = output.experimental_compile(**options)
    try:
        yield graph
    finally:
        graph.teardown()


def sample(graph: Any, expected: Any, seconds: float) -> list[float]:
    """The time of each `execute` and `ray.get`, after warming up for a fifth as long."""
    clock, get, execute = time.perf_counter, ray.get, graph.execute
    times: list[float] = []
    for duration in (seconds / 5, seconds):
        times, end = [], clock() + duration
        # At least 12, so that each of Ray's 10 buffers has been used once.
        while (start := clock()) < end or len(times) < 12:
            result = get(execute(1))
            times.append(clock() - start)
            if result != expected:
                raise AssertionError(f"expected {expected!r}, got {result!r}")
    return times


def compare(name: str, shapes: Sequence[Shape], expected: Any, effort: Effort) -> Row:
    """Ray gets the best of `shapes`, and tensorwire the last."""
    entrants = [*((RAY, shape) for shape in shapes), (OURS, shapes[-1])]
    medians: list[list[float]] = [[] for _ in entrants]
    for _ in range(effort.rounds):
        for (engine, shape), found in zip(entrants, medians, strict=True):
            with compiled(engine, shape) as graph:
                found.append(statistics.median(sample(graph, expected, effort.seconds)))
    *rays, ours = map(statistics.median, medians)
    return Row(name, duration(min(rays)), duration(ours), min(rays) / ours)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 2e-3 else f"{seconds * 1e6:.1f} µs"
