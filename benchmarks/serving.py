"""Replicas and batches, with steps that do nothing or sleep."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import ray
from ray.util import ActorPool

from tensorwire.dag import Replicas, batched

from .dataflow import Run, rates, time_per_call
from .harness import OURS, Effort, Shape, check, compiled, interleave, workers
from .rows import Row

CLIENTS = 64


@ray.remote(num_cpus=0)
class Server:
    def echo(self, value: Any) -> Any:
        return value

    def sleep(self, value: Any, seconds: float) -> Any:
        time.sleep(seconds)
        return value

    @batched(max_size=CLIENTS)
    def echo_all(self, values: list[Any]) -> list[Any]:
        return values


@ray.remote(num_cpus=0)
class BatchingActor:
    """The calls that arrive in one turn of its event loop are answered as one batch."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Any, asyncio.Future[Any]]] = []

    async def echo(self, value: Any) -> Any:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer)
        self._waiting.append((value, future := loop.create_future()))
        return await future

    def _answer(self) -> None:
        batch, self._waiting = self._waiting, []
        for value, future in batch:
            future.set_result(value)


@contextmanager
def _mapping(shape: Shape, **options: Any) -> Iterator[Run]:
    with compiled(OURS, shape) as graph:
        yield lambda calls: check([*graph.map(range(calls), **options)], [*range(calls)])


def replicas(effort: Effort) -> Iterator[Row]:
    with workers(3, Server) as actors:

        def pool(calls: int) -> None:
            results = ActorPool(actors).map(lambda actor, n: actor.echo.remote(n), range(calls))
            check([*results], [*range(calls)])

        ways = {
            "ActorPool": partial(nullcontext, pool),
            "tensorwire": partial(_mapping, lambda _, n: Replicas(actors).echo.bind(n)),
        }
        yield from rates("map over 3 replicas, calls per second", ways, effort)


def batches(effort: Effort) -> Iterator[Row]:
    from . import serve_peer  # only here, or every actor of this module would import Serve

    def clients(call: Callable[[int], Awaitable[Any]], seconds: float) -> list[float]:
        return [1 / asyncio.run(time_per_call(call, CLIENTS, seconds))]

    with (
        serve_peer.running(serve_peer.Echo.bind()) as handle,
        workers(1, BatchingActor) as (actor,),
        workers(1, Server) as (server,),
        compiled(OURS, lambda _, value: server.echo_all.bind(value)) as graph,
    ):

        async def execute(number: int) -> Any:
            return await (await graph.execute_async(number))

        calls = {"async actor": actor.echo.remote, "Serve": handle.remote, "tensorwire": execute}
        found = interleave({name: partial(clients, call) for name, call in calls.items()}, effort)
    name, ours = f"{CLIENTS} clients, batched, requests per second", found.pop("tensorwire").median
    for rival, trials in found.items():
        yield Row.of_rates(name, trials.median, ours, rival)


def uneven(effort: Effort) -> Iterator[Row]:
    """The ideal is measured, because a sleep of 1 ms takes longer than that."""
    with workers(10, Server) as (first, last, *middle):

        def pipeline(_: ModuleType, value: Any) -> Any:
            slow = Replicas(middle).sleep.bind(first.sleep.bind(value, 0.001), 0.008)
            return last.sleep.bind(slow, 0.001)

        ways = {
            "one 1 ms step": partial(_mapping, lambda _, value: first.sleep.bind(value, 0.001)),
            "tensorwire": partial(_mapping, pipeline),
        }
        # A run must be long, or filling the pipeline would be a large part of it.
        longer = Effort(effort.rounds, effort.seconds * 4)
        yield from rates("1, 8 and 1 ms with 8 replicas, calls per second", ways, longer)
