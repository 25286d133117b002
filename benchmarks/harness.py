"""Runs one graph on both engines, on the same actors, alternately."""

import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from types import ModuleType
from typing import Any
from unittest.mock import patch

import ray
import ray.dag

import tensorwire.channels
import tensorwire.dag

from .rows import Row
from .rows import duration as duration

RAY: ModuleType = ray.dag
OURS: ModuleType = tensorwire.dag

#: Given an engine and its InputNode, binds a graph and returns its output.
Shape = Callable[[ModuleType, Any], Any]
#: Runs one trial of about so many seconds, and returns its samples.
Candidate = Callable[[float], list[float]]


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float


@dataclass(frozen=True)
class Trials:
    """The samples of each trial of one candidate."""

    samples: list[list[float]]

    @property
    def median(self) -> float:
        return statistics.median(map(statistics.median, self.samples))

    @property
    def tail(self) -> float:
        """The 99th percentile of all trials together."""
        ordered = sorted(chain.from_iterable(self.samples))
        return ordered[math.ceil(0.99 * len(ordered)) - 1]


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
        # Ray sizes an edge's buffers from the settings of the actor that writes it.
        ray.dag.DAGContext.get_current().buffer_size_bytes = size + (1 << 20)

    def produce(self, _: Any) -> Any:
        return self._tensor

    def produce_new(self, factor: Any) -> Any:
        return self._tensor * factor

    def produce_shared(self, elements: int, last: float) -> Any:
        tensor = tensorwire.channels.shared_empty((elements,), self._tensor.dtype)
        tensor[-1] = last
        return tensor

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
def workers(count: int, kind: Any = Worker, **options: Any) -> Iterator[list[Any]]:
    actors: list[Any] = []
    while len(actors) < count:  # a few at a time, or Ray warns in the middle of the table
        actors += [kind.options(**options).remote() for _ in range(min(4, count - len(actors)))]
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


def repeat(call: Callable[[], Any], expected: Any, seconds: float) -> list[float]:
    """The time of each call, after warming up for a fifth as long."""
    clock = time.perf_counter
    times: list[float] = []
    for length in (seconds / 5, seconds):
        times, end = [], clock() + length
        # At least 12, so that each of Ray's 10 buffers has been used once.
        while (start := clock()) < end or len(times) < 12:
            result = call()
            times.append(clock() - start)
            check(result, expected)
    return times


def check(result: Any, expected: Any) -> None:
    if result != expected:
        raise AssertionError(f"expected {expected!r}, got {result!r}")


def sample(graph: Any, expected: Any, seconds: float) -> list[float]:
    """The time of each `execute` and `ray.get`."""
    get, execute = ray.get, graph.execute
    return repeat(lambda: get(execute(1)), expected, seconds)


def latency(engine: ModuleType, shape: Shape, expected: Any, **options: Any) -> Candidate:
    def trial(seconds: float) -> list[float]:
        with compiled(engine, shape, **options) as graph:
            return sample(graph, expected, seconds)

    return trial


def interleave(candidates: Mapping[str, Candidate], effort: Effort) -> dict[str, Trials]:
    """They alternate, so that a slow spell of the machine falls on all of them."""
    found = {name: Trials([]) for name in candidates}
    for _ in range(effort.rounds):
        for name, candidate in candidates.items():
            found[name].samples.append(candidate(effort.seconds))
    return found


def medians(name: str, found: Mapping[str, Trials]) -> Iterator[Row]:
    """A row for each rival of the candidate "tensorwire"."""
    for rival, trials in found.items():
        if rival != "tensorwire":
            yield Row.of_times(name, trials.median, found["tensorwire"].median, rival)


def interleave_graphs(
    shapes: Sequence[Shape], expected: Any, effort: Effort, others: Mapping[str, Candidate] = {}
) -> dict[str, Trials]:
    """Ray gets the best of `shapes`, and tensorwire the last."""
    rays = {f"Ray {i}": latency(RAY, shape, expected) for i, shape in enumerate(shapes)}
    found = interleave(
        {**rays, "tensorwire": latency(OURS, shapes[-1], expected), **others}, effort
    )
    best = min([found.pop(name) for name in rays], key=lambda trials: trials.median)
    return {"Ray": best, **found}


def compare(name: str, shapes: Sequence[Shape], expected: Any, effort: Effort) -> Row:
    return next(medians(name, interleave_graphs(shapes, expected, effort)))


def chain_of(actors: list[Any]) -> Shape:
    def shape(_: ModuleType, value: Any) -> Any:
        for actor in actors:
            value = actor.echo.bind(value)
        return value

    return shape
