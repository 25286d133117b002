"""The steps of random programs. A result depends only on the arguments, and each call is logged.

Values are integers, or arrays or lists of them, whose high bits are their execution's number.
"""

import asyncio
import hashlib
import importlib
import itertools
import random
import time
import zlib
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tests.support.random_graphs import StepFailed

SHIFT = 40
MASK = (1 << SHIFT) - 1


class Traits(NamedTuple):
    name: str
    #: "int", "array", "list", or "flag", which is true one time in `count`.
    form: str = "int"
    #: The elements of an array.
    size: int = 0
    #: The most items of a list or a stream. None is endless, or a flag that is never true.
    count: int | None = 0
    at_least: int = 0
    #: One result in this many is an error. 0 is none.
    failure_odds: int = 0
    #: How many items it reads of an iterator. None is all.
    limit: int | None = None
    is_slow: bool = False
    #: Whether an array is a torch tensor, which goes to other actors through a communicator.
    is_tensor: bool = False


def digest(value):
    """Equal for equal values, whatever memory they are in."""
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(digest, value)]
    if isinstance(value, dict):
        return {key: digest(item) for key, item in value.items()}
    if hasattr(value, "shape"):
        return type(value).__name__, zlib.crc32(np.asarray(value))
    return value


def hash_of(*values):
    return int.from_bytes(hashlib.sha1(repr(digest(values)).encode()).digest()[:5], "big")


def execution_of(value):
    """0 for a constant."""
    if isinstance(value, dict):
        return execution_of(list(value.values()))
    if isinstance(value, (list, tuple)):
        return max(map(execution_of, value), default=0)
    if hasattr(value, "shape"):
        return int(value[0]) >> SHIFT
    return value >> SHIFT if isinstance(value, int) else 0


def _length(traits, key):
    return max(traits.at_least, key % (traits.count + 1))


def result(traits, *arguments):
    key, tag = hash_of(traits.name, arguments), execution_of(arguments) << SHIFT
    if traits.failure_odds and (key >> 16) % traits.failure_odds == 0:
        raise StepFailed(traits.name)
    if traits.form == "flag":
        return traits.count is not None and key % traits.count == 0
    if traits.form == "list":
        return [tag | hash_of(key, index) for index in range(_length(traits, key))]
    if traits.form == "array":
        array = np.arange(1, traits.size + 1) * key & MASK | tag
        return importlib.import_module("torch").from_numpy(array) if traits.is_tensor else array
    return tag | key


def items(traits, *arguments):
    key = execution_of(arguments) << SHIFT | hash_of(traits.name, arguments)
    for index in itertools.count() if traits.count is None else range(_length(traits, key)):
        yield result(traits, key, index)


class Call(NamedTuple):
    name: str
    execution: int
    #: Of the arguments, less any iterators and local state.
    key: int
    start: int
    end: int


class Local:
    """Loop state that cannot leave its actor. Its life is logged as a call with no key."""

    def __init__(self, actor, name, execution):
        self.turns = 0
        self._life = actor.logged(f"{name} state", execution, None)
        self._life.__enter__()

    def __del__(self):
        self._life.__exit__(None, None, None)

    def __reduce__(self):
        raise TypeError("local state was pickled")


def _delay(traits):
    return random.choice([0, 0, 0.0002, 0.002]) if traits.is_slow else 0


class Steps:
    def __init__(self):
        self.calls, self.unfinished = [], []

    def take_calls(self):
        calls, self.calls = self.calls, []
        return calls

    def get_unfinished(self):
        """The steps, generators and loop states that have begun and not ended."""
        return list(self.unfinished)

    @contextmanager
    def logged(self, name, execution, key):
        start = time.monotonic_ns()  # one clock, since the tests' hosts are on one machine
        self.unfinished.append((name, execution))
        try:
            yield
        finally:
            self.calls.append(Call(name, execution, key, start, time.monotonic_ns()))
            self.unfinished.remove((name, execution))

    def _logged(self, traits, args, kwargs):
        return self.logged(traits.name, execution_of((args, kwargs)), hash_of(args, kwargs))

    def call(self, traits, /, *args, **kwargs):
        with self._logged(traits, args, kwargs):
            if delay := _delay(traits):
                time.sleep(delay)
            return result(traits, args, kwargs)

    def generate(self, traits, /, *args, **kwargs):
        with self._logged(traits, args, kwargs):
            for item in items(traits, args, kwargs):
                if delay := _delay(traits):
                    time.sleep(delay)
                yield item

    def keep(self, traits, state, /, *args, **kwargs):
        """Counts the turns in `state`, which starts as a constant, an empty list."""
        with self._logged(traits, args, kwargs):
            if not state:
                state.append(Local(self, traits.name, execution_of((args, kwargs))))
            state[0].turns += 1
            return result(traits, args, kwargs, state[0].turns), state


class AsyncSteps(Steps):
    async def call_async(self, traits, /, *args, **kwargs):
        with self._logged(traits, args, kwargs):
            await asyncio.sleep(_delay(traits))
            return result(traits, args, kwargs)

    async def generate_async(self, traits, /, *args, **kwargs):
        with self._logged(traits, args, kwargs):
            for item in items(traits, args, kwargs):
                await asyncio.sleep(_delay(traits))
                yield item

    async def _read(self, traits, iterators):
        for iterator in iterators:
            taken = 0
            while taken != traits.limit:
                try:
                    yield await anext(iterator)
                except StopAsyncIteration:
                    break
                taken += 1
                await asyncio.sleep(_delay(traits))

    async def fold(self, traits, count, /, *args, **kwargs):
        """The first `count` arguments are iterators, which it reads one after the other."""
        iterators, args = args[:count], args[count:]
        with self._logged(traits, args, kwargs):
            keys = [hash_of(item) async for item in self._read(traits, iterators)]
            return result(traits, args, kwargs, list(map(str, keys)))

    async def relay(self, traits, count, /, *args, **kwargs):
        """As `fold`, with a result for each item."""
        iterators, args = args[:count], args[count:]
        with self._logged(traits, args, kwargs):
            async for item in self._read(traits, iterators):
                yield result(traits, args, kwargs, item)
