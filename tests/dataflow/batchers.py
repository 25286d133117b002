"""Actors with batched steps, which note each batch that they run."""

import asyncio
import threading

import numpy as np
import pytest

from tensorwire.dag import batched
from tests.support.actors import Gate
from tests.support.leaks import eventually

from .stages import Cache, Stage, _start, obey, obey_async


def obeyed(order):
    """An exception is returned, unless it is in a tuple."""
    if isinstance(order, tuple) and isinstance(order[0], BaseException):
        raise order[0]
    return order if isinstance(order, BaseException) else obey(order)


class Batcher(Stage):
    def _note(self, orders):
        self.log.append(["gate" if isinstance(one, Gate) else one for one in orders])

    def _obey(self, orders):
        self._note(orders)
        return list(map(obeyed, orders))

    def forget(self):
        self.log.clear()

    @batched(max_size=4)
    def four(self, orders):
        return self._obey(orders)

    @batched(max_size=128)
    def many(self, orders):
        return self._obey(orders)

    @batched(max_size=3, max_wait=1000)
    def patient(self, orders):
        return self._obey(orders)

    @batched(max_size=20, max_wait=1000)
    def twenty(self, orders):
        return self._obey(orders)

    @batched(max_size=8, max_wait=0.05)
    def brief(self, orders):
        return self._obey(orders)

    @batched(max_size=6, size=len)
    def by_size(self, texts):
        return self._obey(texts)

    @batched(max_size=2, max_wait=1000, key=lambda text: text[0])
    def by_key(self, texts):
        return self._obey(texts)

    @batched(max_size=64)
    def call(self, functions, *columns, **named):
        """Calls the first call's function with the other lists."""
        return functions[0](*columns, **named)

    @batched(max_size=16)
    def take_turns(self, indexes, caches, feeds):
        self._note(indexes)
        caches = [cache or Cache(feed) for cache, feed in zip(caches, feeds, strict=True)]
        items = [obeyed(feed.order(index)) for index, feed in zip(indexes, feeds, strict=True)]
        rows = zip(items, indexes, caches, strict=True)
        return [row[0] if isinstance(row[0], BaseException) else row for row in rows]

    @batched(max_size=16)
    def decide_all(self, indexes, feeds):
        self._note(indexes)
        return list(map(self.decide, indexes, feeds))

    @batched(max_size=4)
    def is_on_main_thread(self, values):
        return [threading.current_thread() is threading.main_thread()] * len(values)


class AsyncBatcher(Batcher):
    @batched(max_size=4)
    async def four(self, orders):
        self._note(orders)
        try:
            return [await obey_async(o) if isinstance(o, Gate) else obeyed(o) for o in orders]
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise

    @batched(max_size=2, key=type)
    async def by_type(self, orders):
        return [await obey_async(order) for order in orders]

    @batched(max_size=2)
    def into_buffer(self, values, buffer=np.zeros((2, 1))):  # noqa: B008
        buffer[: len(values), 0] = values
        return buffer[: len(values)]

    @batched(max_size=2)
    async def into_list(self, values, kept=[]):  # noqa: B006
        kept[:] = [[value] for value in values]
        return kept

    async def obey(self, order):
        return await obey_async(order)


class MainThreadBatcher(Batcher):
    steps_on_main_thread = True


def _fresh(ray, kind, count):
    actors = _start(ray, kind, count)
    ray.get([actor.forget.remote() for actor in actors])
    return actors


@pytest.fixture
def batchers(ray):
    """Two sync actors with empty logs, which tests share."""
    return _fresh(ray, Batcher, 2)


@pytest.fixture
def async_batchers(ray):
    return _fresh(ray, AsyncBatcher, 2)


@pytest.fixture
def main_thread_batchers(ray):
    return _fresh(ray, MainThreadBatcher, 1)


def busy(actor, gate):
    """Holds a sync actor in a call, so that all that is sent meanwhile is there when it ends."""
    ref = actor.obey.remote(gate)
    gate.wait_until_reached()
    return ref


def count_waiting(_actor):
    """In an actor: how many calls wait for a batch."""
    from tensorwire.dag.runtime.worker.scheduler import Scheduler

    programs = [graph.program for one in list(Scheduler._all.values()) for graph in one._graphs]
    counts = [one.batch_counts() for one in programs if not one.is_ordered]
    return sum(waiting for own in counts for _, waiting in own.values())


def until_waiting(ray, actor, count):
    eventually(lambda: ray.get(actor.__ray_call__.remote(count_waiting)) == count)


def results(refs):
    """With the class of an error in its place."""

    def result(ref):
        try:
            return ref.get()
        except Exception as error:
            return type(getattr(error, "cause", error))

    return list(map(result, refs))


@pytest.fixture
def batches(ray):
    return lambda actor: ray.get(actor.history.remote())


@pytest.fixture
def together(new_gate):
    """Executes all of the inputs while the actor is busy. `execute` takes one of them."""

    def run(actor, graph, inputs, execute=None):
        busy(actor, gate := new_gate())
        refs = list(map(execute or graph.execute, inputs))
        graph.status()  # which the actor answers after they have crossed any network
        gate.open()
        return refs

    return run
