"""What a graph costs beside its latency: idle CPU, asyncio, compiling, memory and failures."""

import asyncio
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import ray

from .harness import OURS, RAY, Effort, Shape, chain_of, compiled, workers
from .rows import Row, duration


def idle(effort: Effort) -> Iterator[Row]:
    with workers(1) as (actor,):

        def shares_of_a_core() -> list[str]:
            time.sleep(2)
            before, start = ray.get(actor.cpu_seconds.remote()), time.monotonic()
            time.sleep(10 * effort.seconds)
            after, took = ray.get(actor.cpu_seconds.remote()), time.monotonic() - start
            return [f"{(end - begin) / took:.2%}" for begin, end in zip(before, after, strict=True)]

        found = []
        for engine in (RAY, OURS):
            with compiled(engine, chain_of([actor])) as graph:
                ray.get(graph.execute(1))
                found.append(shares_of_a_core())
        (rays, _), (ours, our_threads), (bare, _) = *found, shares_of_a_core()
        yield Row("CPU of an idle actor", rays, ours)
        yield Row("the same actor with no graph", bare, bare)
        yield Row("tensorwire's threads in it", "", our_threads)


def requests(effort: Effort) -> Iterator[Row]:
    async def serve(engine: ModuleType, shape: Shape, clients: int) -> float:
        async def client(end: float) -> int:
            count = 0
            while time.perf_counter() < end:
                if await (await graph.execute_async(count)) != count:
                    raise AssertionError("a request got another's result")
                count += 1
            return count

        with compiled(engine, shape, enable_asyncio=True) as graph:
            await client(time.perf_counter() + effort.seconds / 5)
            start = time.perf_counter()
            counts = await asyncio.gather(*(client(start + effort.seconds) for _ in range(clients)))
            return sum(counts) / (time.perf_counter() - start)

    with workers(1) as actors:
        for clients in (1, 8):
            rounds = [
                [asyncio.run(serve(engine, chain_of(actors), clients)) for engine in (RAY, OURS)]
                for _ in range(effort.rounds)
            ]
            rays, ours = map(statistics.median, zip(*rounds, strict=True))
            name = f"asyncio requests per second, {clients} at a time"
            yield Row(name, f"{rays:,.0f}", f"{ours:,.0f}", ours / rays)


def compiling(effort: Effort) -> Iterator[Row]:
    def seconds_to_compile(engine: ModuleType, steps: int) -> float:
        with engine.InputNode() as value:
            output = chain_of([actors[i % 4] for i in range(steps)])(engine, value)
        start = time.perf_counter()
        graph = output.experimental_compile()
        took = time.perf_counter() - start
        ray.get(graph.execute(1), timeout=120)
        graph.teardown()
        return took

    def median(engine: ModuleType, steps: int) -> float:
        return statistics.median(seconds_to_compile(engine, steps) for _ in range(effort.rounds))

    with workers(4) as actors:
        for engine in (RAY, OURS):
            seconds_to_compile(engine, 4)  # the actors import what it needs
        rays, ours = seconds_to_compile(RAY, 200), median(OURS, 200)  # Ray's takes many seconds
        yield Row.of_times("compile 200 steps on 4 actors", rays, ours)
        for steps in (2_000, 20_000):
            yield Row(f"compile {steps:,} steps", "not run", duration(median(OURS, steps)))


def _megabytes(pid: int) -> float:
    """A process's own memory, and all of the arenas that it has open."""
    status = Path(f"/proc/{pid}/status").read_text()
    size = 1024 * int(status.split("RssAnon:")[1].split()[0])
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if path.exists() and "memfd:tensorwire" in os.readlink(path):
            size += 512 * path.stat().st_blocks
    return size / 1e6


def memory(effort: Effort) -> Iterator[Row]:
    with workers(1) as (actor,), compiled(OURS, chain_of([actor])) as graph:
        pids = (os.getpid(), ray.get(actor.pid.remote()))

        def after(executions: int, value: Any) -> float:
            for _ in range(executions):
                ray.get(graph.execute(value))
            return sum(map(_megabytes, pids))

        record, count = {"step": 1, "tags": ["a", "b"]}, int(1_000_000 * effort.seconds)
        start = after(10_000, record)
        growth = after(count, record) - start
        yield Row(f"memory growth over {count:,} executions", "not run", f"{growth:.2f} MB")
        after(1, bytes(256 << 20))
        sent = time.monotonic()
        while after(0, None) > start + 32 and time.monotonic() - sent < 60:
            time.sleep(0.1)
        yield Row("memory back after 256 MB", "not run", duration(time.monotonic() - sent))


def _seconds_until(error: type[BaseException], strike: Callable[[], Any], ref: Any) -> float:
    start = time.perf_counter()
    strike()
    try:
        ref.get()
    except error:
        return time.perf_counter() - start
    raise AssertionError(f"expected {error.__name__}")


def failures(effort: Effort) -> Iterator[Row]:
    """The worst of the rounds, each with the actor in the middle of a long step."""
    died, closed = ray.exceptions.ActorDiedError, ray.exceptions.RayChannelError
    strikes: dict[str, tuple[type[BaseException], Callable[[Any, int, Any], Any]]] = {
        "SIGKILL to ActorDiedError": (died, lambda _, pid, __: os.kill(pid, signal.SIGKILL)),
        "ray.kill to ActorDiedError": (died, lambda actor, _, __: ray.kill(actor)),
        "teardown during a long step": (closed, lambda _, __, graph: graph.teardown()),
    }
    for name, (error, strike) in strikes.items():
        times = []
        for _ in range(effort.rounds):
            with (
                workers(1) as (actor,),
                compiled(OURS, partial(_napping, actor), teardown_timeout=0) as graph,
            ):
                pid, ref = ray.get(actor.pid.remote()), graph.execute(600)
                time.sleep(0.1)
                times.append(_seconds_until(error, partial(strike, actor, pid, graph), ref))
        yield Row(f"{name}, worst", "not run", duration(max(times)))


def _napping(actor: Any, _: ModuleType, seconds: Any) -> Any:
    return actor.nap.bind(seconds)
