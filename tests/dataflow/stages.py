"""Actors for the tests of streams and loops, and sources that the tests can watch from outside."""

import asyncio
import functools
import itertools
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from tensorwire.dag import InputNode, Loop, MultiOutputNode
from tests.dag.helpers import repeat
from tests.support.actors import MAX_WAIT, Gate, Worker
from tests.support.leaks import eventually
from tests.support.nodes import next_place


class Journal:
    """Lines that any process can add, and that a test can read while every actor is busy."""

    def __init__(self, path):
        self.path = str(path)
        Path(path).touch()

    def note(self, line):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, f"{line}\n".encode())
        os.close(descriptor)

    def lines(self):
        return Path(self.path).read_text().splitlines()

    def wait_for(self, line):
        eventually(lambda: line in self.lines())


class Feed(Journal):
    """What a source is to give: an item for each order, as `Worker.obey` would. With no orders
    it counts for ever, in arrays of `size` bytes if there is a size."""

    def __init__(self, path, orders=None, size=None):
        super().__init__(path)
        self.orders, self.size = orders, size

    def indexes(self):
        return itertools.count() if self.orders is None else range(len(self.orders))

    def is_last(self, index):
        return self.orders is not None and index == len(self.orders) - 1

    def order(self, index):
        self.note("item")
        if self.orders is not None:
            return self.orders[index]
        return index if self.size is None else np.full(self.size, index % 256, np.uint8)

    def __iter__(self):
        self.note("opened")
        try:
            for index in self.indexes():
                yield obey(self.order(index))
        finally:
            self.note("closed")

    @property
    def made(self):
        return self.lines().count("item")

    @property
    def is_open(self):
        lines = self.lines()
        return lines.count("opened") > lines.count("closed")

    @property
    def is_closed(self):
        return "closed" in self.lines()


class Cache:
    """Loop state that cannot be pickled. It opens and closes a feed as a generator would."""

    def __init__(self, feed):
        self.lock = threading.Lock()
        feed.note("opened")
        weakref.finalize(self, _note_freeing, Journal(feed.path), threading.get_ident())


def _note_freeing(journal, maker):
    journal.note("closed" if threading.get_ident() == maker else "freed on another thread")


class Counted:
    """Notes each time that it arrives in another process."""

    def __init__(self, journal, sender=None):
        self.journal = journal
        if sender not in (None, os.getpid()):
            journal.note("sent")

    def __reduce__(self):
        return Counted, (self.journal, os.getpid())


def obey(order):
    return Worker.obey(None, order)


async def obey_async(order):
    if not isinstance(order, Gate):
        return obey(order)
    order._reached.touch()
    while not order._open.exists() and order._open.parent.exists():
        await asyncio.sleep(0.005)
    return "passed"


class Stage(Worker):
    def play(self, items):
        yield from items

    def generate(self, function, *args):
        yield from function(*args)

    def note(self, journal, line, *_):
        journal.note(line)
        return line

    def take_turn(self, index, cache, feed):
        cache = cache or Cache(feed)
        return obey(feed.order(index)), index, cache

    def decide(self, index, feed):
        return index + 1, feed.is_last(index)


class AsyncStage(Stage):
    async def play(self, feed):
        feed.note("opened")
        try:
            for index in feed.indexes():
                yield await obey_async(feed.order(index))
        finally:
            await asyncio.sleep(0)  # which only `aclose` or a cancelled task lets it do
            feed.note("closed")

    async def obey(self, order):
        return await obey_async(order)

    async def run(self, function, *args):
        return await function(*args)

    async def generate_async(self, function, *args):
        async for item in function(*args):
            yield item

    async def take_turn(self, index, cache, feed):
        cache = cache or Cache(feed)
        return await obey_async(feed.order(index)), index, cache

    async def read(self, items, count=None):
        taken = []
        async for item in items:
            taken.append(item)
            if len(taken) == count:
                break
        return taken


class MainThreadStage(Stage):
    steps_on_main_thread = True


def looping(keeper, decider, feed, **options):
    """A loop of two actors that gives the feed's items. `keeper` has a Cache as its state."""
    with Loop(0, None, **options) as loop:
        item, index, cache = keeper.take_turn.options(num_returns=3).bind(*loop.state, feed)
        index, is_last = decider.decide.options(num_returns=2).bind(index, feed)
        loop.repeat(index, cache, until=is_last)
    return item


def output_of(build):
    """`build` takes the input node, and returns the output or a list of them."""
    with InputNode() as inp:
        output = build(inp)
    return MultiOutputNode(output) if isinstance(output, list) else output


def compiled(build, **options):
    return output_of(build).compile(**{"get_timeout": MAX_WAIT, **options})


def take(ref, count):
    return [ref.next(MAX_WAIT) for _ in range(count)]


def read_until(error, ref, match=None):
    """The items that the stream gives before it raises."""
    items = []
    with pytest.raises(error, match=match):
        while True:
            items.append(ref.next(MAX_WAIT))
    return items


@functools.cache  # each folder that imports the fixtures would start its own
def _start(ray, kind, count):
    names = [f"{kind.__name__}-{n}" for n in range(count)]
    actors = [ray.remote(kind).options(name=name, **next_place()).remote() for name in names]
    ray.get([actor.pid.remote() for actor in actors])
    return actors


@pytest.fixture
def stages(ray):
    """Three sync actors that tests share, and that another driver finds as "Stage-0" and so on."""
    return _start(ray, Stage, 3)


@pytest.fixture
def async_stages(ray):
    """Two async actors that tests share."""
    return _start(ray, AsyncStage, 2)


@pytest.fixture
def new_feed(tmp_path):
    names = itertools.count()
    return lambda *args, **options: Feed(tmp_path / f"feed-{next(names)}", *args, **options)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
def source(request, stages, async_stages, spawn):
    """Turns a node that holds a Feed into a stream. It leaves `stages[2]` and `async_stages[1]`
    free. Its `actor` makes the items. Choose its kinds with `sources`."""
    place, _, construct = request.param.rpartition(" ")
    actor = {
        "": lambda: stages[0],
        "async": lambda: async_stages[0],
        "threaded": lambda: spawn(Stage, max_concurrency=4),
        "main-thread": lambda: spawn(MainThreadStage),
    }[place]()
    bind = {
        "generator": lambda feed: actor.play.bind(feed),
        "each": lambda feed: actor.echo.bind(feed).each(),
        "loop": lambda feed: looping(actor, stages[1], feed),
    }[construct]
    bind.actor = actor
    return bind


SOURCES = ("generator", "async generator", "each", "loop", "async loop")
OTHER_THREADS = ("threaded generator", "threaded loop", "main-thread generator", "main-thread loop")


def sources(*quick, long=SOURCES):
    """Runs a test with these kinds of `source`, and in the long suite with the others."""
    kinds = [*quick, *(repeat(kind) for kind in long if kind not in quick)]
    return pytest.mark.parametrize("source", kinds, indirect=True)
