"""Graphs that pass small values: their medians and tails, in flight, and on crowded cores."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import ray

from .harness import (
    OURS,
    RAY,
    Effort,
    Shape,
    Trials,
    chain_of,
    check,
    compare,
    compiled,
    interleave,
    interleave_graphs,
    medians,
    repeat,
    workers,
)
from .rows import Row

CHAINS = {"echo, 1 actor": 1, "chain of 4": 4}
WINDOW = 8
#: Results arrive in bursts, so a sample is the mean of this many executions.
_BATCH = 4 * WINDOW
#: It also ends by itself, should the benchmark be killed.
_SPIN = """
import os, sys
parent, core = map(int, sys.argv[1:])
os.sched_setaffinity(0, {core})
print(flush=True)
while os.getppid() == parent:
    sum(range(1_000_000))
"""

#: What `small` sampled, for `tails`.
_sampled: dict[str, dict[str, Trials]] = {}


def _interleave_chain(actors: list[Any], effort: Effort) -> dict[str, Trials]:
    def plain() -> Any:
        value = 1
        for actor in actors:
            value = actor.echo.remote(value)
        return ray.get(value)

    return interleave_graphs(
        [chain_of(actors)], 1, effort, {".remote()": partial(repeat, plain, 1)}
    )


def small(effort: Effort) -> Iterator[Row]:
    with workers(4) as actors:

        def fan_out(engine: ModuleType, value: Any) -> Any:
            return engine.MultiOutputNode([actor.echo.bind(value) for actor in actors])

        for name, length in CHAINS.items():
            found = _sampled[name] = _interleave_chain(actors[:length], effort)
            yield Row.of_times(name, found["Ray"].median, found["tensorwire"].median)
        yield compare("fan-out to 4", [fan_out], [1] * 4, effort)


def tails(effort: Effort) -> Iterator[Row]:
    """From the samples of `small`, which runs first unless it has already."""
    if not _sampled:
        yield from small(effort)
    for name, found in _sampled.items():
        ours = found["tensorwire"]
        yield Row.of_times(name, found[".remote()"].median, ours.median, ".remote()")
        for rival in ("Ray", ".remote()"):
            yield Row.of_times(f"{name}, 99th percentile", found[rival].tail, ours.tail, rival)


def _in_flight(engine: ModuleType, shape: Shape, seconds: float) -> list[float]:
    with compiled(engine, shape) as graph:
        get, execute = ray.get, graph.execute
        refs = deque(map(execute, range(WINDOW)))
        expected = [*range(WINDOW)] * (_BATCH // WINDOW)

        def batch() -> list[int]:
            results = []
            for value in expected:
                results.append(get(refs.popleft()))
                refs.append(execute(value))
            return results

        times = repeat(batch, expected, seconds)
        check([get(ref) for ref in refs], expected[:WINDOW])
    return [took / _BATCH for took in times]


def pipelined(effort: Effort) -> Iterator[Row]:
    """The time per execution, when each result that is read makes room for another."""
    with workers(2) as actors:
        rays, ours = (partial(_in_flight, engine, chain_of(actors)) for engine in (RAY, OURS))
        found = interleave({"Ray": rays, "tensorwire": ours}, effort)
        yield from medians(f"{WINDOW} in flight through 2 actors", found)


def _lives(engine: ModuleType, shape: Shape, seconds: float) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        with compiled(engine, shape) as graph:
            result = ray.get(graph.execute(1))
        times.append(time.perf_counter() - start)
        check(result, 1)
    return times


def lifecycle(effort: Effort) -> Iterator[Row]:
    """A chain over 2 running actors, each of which has been in a graph of both engines."""
    with workers(2) as actors:
        rays, ours = (partial(_lives, engine, chain_of(actors)) for engine in (RAY, OURS))
        candidates = {"Ray": rays, "tensorwire": ours}
        interleave(candidates, Effort(rounds=1, seconds=1e-9))  # the actors import what each needs
        yield from medians("compile, first result, teardown", interleave(candidates, effort))


@contextmanager
def busy_cores() -> Iterator[list[int]]:
    """A process spins on each core. Gives their ids."""
    spinners: list[subprocess.Popen[bytes]] = []
    try:
        for core in os.sched_getaffinity(0):
            command = [sys.executable, "-c", _SPIN, str(os.getpid()), str(core)]
            spinners.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        for spinner in spinners:
            check(spinner.stdout and spinner.stdout.readline(), b"\n")
        yield [spinner.pid for spinner in spinners]
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()


def crowds(effort: Effort) -> Iterator[Row]:
    with workers(8) as actors:
        # Ray's graph would make them import torch one after another.
        ray.get([actor.prepare.remote(4) for actor in actors])
        yield from medians("chain of 8", _interleave_chain(actors, effort))
        with busy_cores():
            for name, length in CHAINS.items():
                yield from medians(
                    f"{name}, every core busy", _interleave_chain(actors[:length], effort)
                )
