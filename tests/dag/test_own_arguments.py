"""A step's arguments are its own to change, as those of a Ray call are."""

import os
import threading
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch

from tensorwire.channels.codec.copies import of_constant
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import leaks
from tests.support.actors import MAX_WAIT, Worker
from tests.support.faults import MB, Unloadable
from tests.support.leaks import eventually
from tests.support.places import place_of
from tests.support.plain_cluster import compile_plain

Pair = namedtuple("Pair", "left right")


class Editor(Worker):
    def bump(self, array):
        array += 1
        return int(array.max())

    def keep(self, array):
        self.log.append(array)
        return place_of(array)

    def forget(self):
        self.log.clear()

    def maxima(self):
        return [int(array.max()) for array in self.log]

    def fork(self, array):
        if not (child := os.fork()):
            self.log[-1] += 1
            os._exit(0)
        os.waitpid(child, 0)
        return self.bump(array)

    def are_same(self, first, second, both):
        return first is second, first is both[0], both[0] is both[1]


@pytest.mark.parametrize("size", [8, 100 << 10, MB])
def test_no_step_sees_anothers_changes_to_a_value_from_another_process(workers, size):
    def bump(value):
        array = value["array"] if isinstance(value, dict) else value
        array += 1
        return int(array.sum())

    a, b, *_ = workers
    with InputNode() as x:
        relayed = b.echo.bind(x)  # so that `x` has two readers, and this has one
        steps = [a.apply.bind(bump, value) for value in [x, relayed] * 3]
    with MultiOutputNode(steps).compile() as graph:
        for zeros in (np.zeros(size, np.uint8), torch.zeros(size, dtype=torch.uint8)):
            for value in (zeros, {"array": zeros, "actor": a}):
                assert [ref.get(MAX_WAIT) for ref in graph.execute(value)] == [size] * 6
        with pytest.raises(ValueError, match="loading its value in Worker"):
            graph.execute(Unloadable())[0].get(MAX_WAIT)


def test_each_argument_is_a_copy_but_a_result_on_the_same_actor_is_not(plain):
    editor = plain(Editor)
    with InputNode() as x:
        own = editor.bind("echo", x)
        steps = [editor.bind("are_same", value, value, [value, value]) for value in (x, own)]
    with compile_plain(MultiOutputNode(steps)) as graph:
        found = [ref.get(MAX_WAIT) for ref in graph.execute([])]
    assert found == [(False, False, True), (True, True, True)]


@pytest.mark.parametrize("last", ["bump", "fork"])
def test_a_large_value_is_shared_until_it_is_written_to(plain, last):
    editor = plain(Editor)
    with InputNode() as x:
        steps = [editor.bind(method, x) for method in ("keep", "keep", last)]
    with compile_plain(MultiOutputNode(steps)) as graph:
        for n in range(0, 40, 10):
            first, second, bumped = (r.get(MAX_WAIT) for r in graph.execute(np.full(MB, n, "u1")))
            assert first == second and first[0] and bumped == n + 1
    assert editor.call("maxima") == [0, 0, 10, 10, 20, 20, 30, 30]
    editor.call("forget")
    eventually(lambda: leaks.shared_bytes() == 0)


def test_the_memory_of_copies_is_reused(plain):
    editor = plain(Editor)
    with InputNode() as x:
        steps = [editor.bind("bump", x) for _ in range(3)]
    with compile_plain(MultiOutputNode(steps)) as graph:
        for n in range(20):
            assert [r.get(MAX_WAIT) for r in graph.execute(np.full(MB, n, "u1"))] == [n + 1] * 3
        assert leaks.shared_bytes() < 4 * MB


def test_containers_that_are_constants_are_fresh_for_each_step(ray, workers):
    def edit(options, stops, nested):
        seen = repr((options, stops, nested))
        options.pop("factor"), stops.add(len(stops)), nested[1]["inner"][0].append(0)
        return seen

    options, stops, inner = {"factor": 5}, {7}, {"inner": ([1],)}
    with InputNode() as x:
        steps = [workers[0].apply.bind(edit, options, stops, [x, inner]) for _ in range(2)]
    with MultiOutputNode(steps).compile() as graph:
        for n in range(2):
            assert ray.get(graph.execute(n)) == [repr((options, stops, [n, inner]))] * 2


def test_a_constants_copy_keeps_its_types_its_shape_and_its_other_objects():
    weights, twice = np.zeros(3), [1]
    constant = OrderedDict(
        pair=Pair(twice, weights),
        again=twice,
        table=defaultdict(list, key=[weights]),
        queue=deque([bytearray(b"x")], 3),
    )
    constant["itself"] = constant
    first, second = (of_constant(constant).take() for _ in range(2))
    assert repr(first) == repr(constant)
    assert first["itself"] is first and first["again"] is first["pair"].left is not twice
    assert first["pair"].right is first["table"]["key"][0] is weights
    first["table"]["key"].clear(), first["queue"][0].clear(), first["again"].clear()
    assert repr(second) == repr(constant) != repr(first)
    for unchangeable in (weights, (1, ("a", weights)), frozenset([1]), len):
        assert of_constant(unchangeable) is unchangeable


class Settings(dict):
    def __getattr__(self, name):
        return self[name]

    def __reduce__(self):
        return Settings, (dict(self),)


class Batches(list):
    def refill(self):
        return []


def test_a_subclass_of_a_container_is_copied_without_the_objects_that_it_holds():
    settings = of_constant(Settings(sizes=[1])).take
    settings().sizes.clear()
    assert settings().sizes == [1]

    batches = Batches([1])
    batches.weights, batches.lock, batches.seen = np.zeros(3), threading.Lock(), []
    copy = of_constant(batches).take()
    assert type(copy) is Batches and copy == [1] and copy.seen is not batches.seen
    assert copy.weights is batches.weights and copy.lock is batches.lock

    table = defaultdict(batches.refill, key=[])
    assert of_constant(table).take().default_factory.__self__ is batches
