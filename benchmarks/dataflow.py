"""Streams and loops, beside plain Ray calls and beside `Channel`s that are wired by hand."""

import asyncio
import socket
import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import ray

from tensorwire.channels import Channel, ChannelClosedError
from tensorwire.dag import Loop

from .harness import (
    OURS,
    Effort,
    Trials,
    chain_of,
    check,
    compiled,
    interleave,
    latency,
    repeat,
    workers,
)
from .hosts import REMOTE, two_nodes
from .rows import Row

#: As large as a picture of 128 by 128 pixels in three colours.
FRAME_BYTES = 49_152
FEW, MANY = 10, 1000
#: Plain Ray has as many items under way as an edge of a stream holds.
_WINDOW = 64
#: Of each execution, when many are in flight. Plain Ray has no start-up cost to spread over them.
_TURNS, _RAY_TURNS = 100, 2
#: `tcpi_data_segs_in`, in the `struct tcp_info` of Linux.
_DATA_SEGMENTS_IN = struct.Struct("152xI")

#: Runs so many items or turns, and checks the result.
Run = Callable[[int], None]
#: Sets up one way to do that.
Way = Callable[[], AbstractContextManager[Run]]


@ray.remote(num_cpus=0)
class Player:
    def __init__(self) -> None:
        self._frame = np.zeros(FRAME_BYTES // 8, np.int64)

    def echo(self, value: Any) -> Any:
        return value

    def numbers(self, items: int) -> Iterator[int]:
        for number in range(items):  # noqa: UP028 (Ray calls `send`, which a range lacks)
            yield number

    def render(self, action: int, turns: int) -> tuple[np.ndarray, bool]:
        self._frame[-1] = action + 1
        return self._frame, action + 1 == turns

    def act(self, frame: np.ndarray) -> int:
        return int(frame[-1])

    def advance(self, number: int, turns: int) -> tuple[int, bool]:
        return number + 1, number + 1 == turns


def _seconds(run: Run, size: int) -> float:
    start = time.perf_counter()
    run(size)
    return time.perf_counter() - start


def _time_of_each(way: Way, seconds: float) -> list[float]:
    """A sample is a run that takes at least a fifth of the trial, divided by its size."""
    with way() as run:
        run(size := 8)
        while _seconds(run, size) < seconds / 5:
            size *= 2
        times: list[float] = []
        while sum(times) < seconds:
            times.append(_seconds(run, size))
    return [took / size for took in times]


def rates(name: str, ways: Mapping[str, Way], effort: Effort) -> Iterator[Row]:
    found = interleave({label: partial(_time_of_each, way) for label, way in ways.items()}, effort)
    ours = found.pop("tensorwire")
    for rival, theirs in found.items():
        yield Row.of_rates(name, 1 / theirs.median, 1 / ours.median, rival)


@contextmanager
def _wired(actors: list[Any], *parts: Callable[..., None], channels: int) -> Iterator[list[Any]]:
    """Each actor runs its part on all the channels, until they are closed."""

    def serve(player: Any, part: Callable[..., None], wires: list[Channel]) -> None:
        with suppress(ChannelClosedError):
            part(player, *wires)

    with ExitStack() as stack:
        wires = [stack.enter_context(Channel()) for _ in range(channels)]
        pairs = zip(actors, parts, strict=True)
        serving = [actor.__ray_call__.remote(serve, part, wires) for actor, part in pairs]
        yield wires
    ray.get(serving)


def unordered(effort: Effort) -> Iterator[Row]:
    """What an echo pays for being free to overtake."""
    with workers(1) as (actor,):
        shape = chain_of([actor])
        candidates = {
            ".remote()": partial(repeat, lambda: ray.get(actor.echo.remote(1)), 1),
            "ordered": latency(OURS, shape, 1),
            "unordered": latency(OURS, shape, 1, ordered=False),
        }
        plain, *ours = (trials.median for trials in interleave(candidates, effort).values())
        for kind, took in zip(("ordered", "unordered"), ours, strict=True):
            yield Row.of_times(f"echo, {kind}", plain, took, ".remote()")


@contextmanager
def _graph_stream(actors: list[Any]) -> Iterator[Run]:
    def shape(engine: ModuleType, items: Any) -> Any:
        return chain_of(actors[1:])(engine, actors[0].numbers.bind(items))

    with compiled(OURS, shape) as graph:
        yield lambda items: check([*graph.execute(items)], [*range(items)])


def _plain_stream(actors: list[Any], items: int) -> None:
    source, second, third = actors
    results: list[int] = []
    refs: deque[Any] = deque()
    for ref in source.numbers.remote(items):
        refs.append(third.echo.remote(second.echo.remote(ref)))
        if len(refs) == _WINDOW:
            results.append(ray.get(refs.popleft()))
    check(results + ray.get(list(refs)), [*range(items)])


@contextmanager
def _wired_stream(actors: list[Any]) -> Iterator[Run]:
    def produce(player: Any, orders: Channel, output: Channel, *_: Channel) -> None:
        while True:
            for item in player.numbers(orders.read()):
                output.write(item)

    def relay(position: int, player: Any, *wires: Channel) -> None:
        read, write = wires[position].read, wires[position + 1].write
        while True:
            write(player.echo(read()))

    with _wired(actors, produce, partial(relay, 1), partial(relay, 2), channels=4) as wires:

        def run(items: int) -> None:
            wires[0].write(items)
            read = wires[-1].read
            check([read() for _ in range(items)], [*range(items)])

        yield run


def streams(effort: Effort) -> Iterator[Row]:
    """Integers from a generator, through two more actors, to a `for` loop in the driver."""
    with workers(3, Player) as actors:
        ways = {
            ".remote()": partial(nullcontext, partial(_plain_stream, actors)),
            "Channels": partial(_wired_stream, actors),
            "tensorwire": partial(_graph_stream, actors),
        }
        yield from rates("stream through 3 actors, items per second", ways, effort)


def _loop_of(step: Any, reply: Any) -> Callable[[ModuleType, Any], Any]:
    """Its input is the number of turns, and so is its result."""

    def shape(_: ModuleType, turns: Any) -> Any:
        with Loop(0) as loop:
            value, done = step.options(num_returns=2).bind(loop.state[0], turns)
            action = reply.bind(value)
            loop.repeat(action, until=done)
        return action.last()

    return shape


@contextmanager
def _graph_loop(env: Any, policy: Any) -> Iterator[Run]:
    with compiled(OURS, _loop_of(env.render, policy.act)) as graph:
        yield lambda turns: check(ray.get(graph.execute(turns)), turns)


def _plain_loop(env: Any, policy: Any, turns: int) -> None:
    """The driver passes the values on as refs, and reads only whether the loop has ended."""
    render, action, is_done = env.render.options(num_returns=2), 0, False
    while not is_done:
        frame, done = render.remote(action, turns)
        action, is_done = policy.act.remote(frame), ray.get(done)
    check(ray.get(action), turns)


@contextmanager
def _wired_loop(env: Any, policy: Any) -> Iterator[Run]:
    def render(player: Any, orders: Any, frames: Any, actions: Any, results: Any) -> None:
        while True:
            turns, action, is_done = orders.read(), 0, False
            while not is_done:
                frame, is_done = player.render(action, turns)
                frames.write(frame)
                action = actions.read()
            results.write(action)

    def act(player: Any, _orders: Any, frames: Any, actions: Any, _results: Any) -> None:
        while True:
            actions.write(player.act(frames.read()))

    with _wired([env, policy], render, act, channels=4) as (orders, _, _, results):

        def run(turns: int) -> None:
            orders.write(turns)
            check(results.read(), turns)

        yield run


def _loop_ways(actors: list[Any]) -> dict[str, Way]:
    return {
        ".remote()": partial(nullcontext, partial(_plain_loop, *actors)),
        "tensorwire": partial(_graph_loop, *actors),
    }


def loops(effort: Effort) -> Iterator[Row]:
    """A 49 KB array goes one way, and an integer comes back."""
    with workers(2, Player) as actors:
        ways = {**_loop_ways(actors), "Channels": partial(_wired_loop, *actors)}
        yield from rates("loop of 2 actors, turns per second", ways, effort)


def segments_received() -> dict[str, int]:
    """For each TCP socket of this process, the kernel's count of segments that brought data."""
    counts = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # closed since it was listed, or not TCP
            if (name := path.readlink().name).startswith("socket:"):
                with socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as same:
                    info = same.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _DATA_SEGMENTS_IN.size)
                (counts[name],) = _DATA_SEGMENTS_IN.unpack(info)
    return counts


def _segments_during(way: Way, turns: int) -> int:
    with way() as run:
        run(1)
        before = segments_received()
        run(turns)
        return sum(after - before.get(name, 0) for name, after in segments_received().items())


def remote_loop(effort: Effort) -> Iterator[Row]:
    """The same loop, with both actors on another node than the driver. All that the driver hears
    of it comes by TCP, so the kernel counts it, together with Ray's own background traffic."""
    with two_nodes(), workers(2, Player, **REMOTE) as actors:
        ways = _loop_ways(actors)
        yield from rates("loop on another node, turns per second", ways, effort)
        for turns in (10, 1000):
            theirs, ours = (f"{_segments_during(way, turns):,}" for way in ways.values())
            name = f"TCP segments to the driver in {turns:,} turns"
            yield Row(name, theirs, ours, rival=".remote()")


def _few_and_many(name: str, found: Mapping[str, Trials], kind: str) -> Iterator[Row]:
    few, many = (found[f"{kind} {size}"].median for size in (FEW, MANY))
    for size, ours in ((FEW, few), (MANY, many)):
        theirs = found[f".remote() {size}"].median
        yield Row.of_times(f"{name}, {size:,} in flight", theirs, ours, ".remote()")
    yield Row.of_times(f"{name}, {MANY:,} in flight", few, many, f"{FEW} in flight")


def _at_both_sizes(trials: Mapping[str, Callable[..., Any]], effort: Effort) -> dict[str, Trials]:
    candidates = {
        f"{kind} {size}": partial(trial, size)
        for kind, trial in trials.items()
        for size in (FEW, MANY)
    }
    return interleave(candidates, effort)


async def time_per_call(call: Callable[[int], Awaitable[Any]], size: int, seconds: float) -> float:
    """`size` tasks each make one call after another. A call returns the number that it gets."""
    numbers = count()

    async def client(end: float) -> None:
        while True:
            check(await call(number := next(numbers)), number)
            if time.perf_counter() > end:
                return

    await client(time.perf_counter() + seconds / 5)
    first, start = next(numbers) + 1, time.perf_counter()
    await asyncio.gather(*(client(start + seconds) for _ in range(size)))
    return (time.perf_counter() - start) / (next(numbers) - first)


def turns(effort: Effort) -> Iterator[Row]:
    """The time for each turn, when many executions are in a loop that passes integers."""
    with workers(2, Player) as (first, second):
        advance = first.advance.options(num_returns=2)

        async def plain_loop(start: int) -> int:
            number, is_done = start, False
            while not is_done:
                value, done = advance.remote(number, start + _RAY_TURNS)
                number, is_done = second.echo.remote(value), await done
            return int(await number) - _RAY_TURNS

        def plain(size: int, seconds: float) -> list[float]:
            return [asyncio.run(time_per_call(plain_loop, size, seconds)) / _RAY_TURNS]

        def ours(size: int, seconds: float) -> list[float]:
            def run(length: int) -> None:
                check(ray.get([graph.execute(length) for _ in range(size)]), [length] * size)

            times: list[float] = []
            with compiled(OURS, _loop_of(first.advance, second.echo)) as graph:
                run(_TURNS // 10)
                while sum(times) < seconds:
                    times.append(_seconds(run, _TURNS))
            return [took / (size * _TURNS) for took in times]

        found = _at_both_sizes({".remote()": plain, "tensorwire": ours}, effort)
        yield from _few_and_many("a turn", found, "tensorwire")


def awaited(effort: Effort) -> Iterator[Row]:
    """The time for each result of an echo, when many asyncio tasks each await their own."""
    with workers(1) as (actor,):

        def plain(size: int, seconds: float) -> list[float]:
            return [asyncio.run(time_per_call(actor.echo.remote, size, seconds))]

        def ours(size: int, seconds: float, **options: Any) -> list[float]:
            async def call(number: int) -> Any:
                return await (await graph.execute_async(number))

            with compiled(OURS, chain_of([actor]), **options) as graph:
                return [asyncio.run(time_per_call(call, size, seconds))]

        kinds = {"ordered": ours, "unordered": partial(ours, ordered=False)}
        found = _at_both_sizes({".remote()": plain, **kinds}, effort)
        for kind in kinds:
            yield from _few_and_many(f"awaited result, {kind}", found, kind)
