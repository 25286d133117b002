"""A compiled function never replays an argument as it was in an earlier call."""

import collections
import functools
import logging
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import distributed_array, split

from .chains import assert_same

DATA = np.arange(1, 5)


class Box:
    def __init__(self, value):
        self.value = value

    def read(self):
        return self.value


class Slotted:
    __slots__ = ("value",)
    __init__ = Box.__init__


class Forgetful(Box):
    def __getstate__(self):
        return {}


@dataclass(frozen=True)
class Frozen:
    value: object


def put(box, value):
    box.value = value


def closure_of(box):
    return lambda: box.value


def in_a_cycle(box):
    box.itself = box
    return box


#: How to make an argument of a Box, and how to read the Box's value from it.
HOLDERS = [
    (lambda box: box, lambda one: one.value),
    (in_a_cycle, lambda one: one.itself.value),
    (lambda box: [{"key": Frozen(box)}], lambda one: one[0]["key"].value.value),
    (lambda box: {box: 0}, lambda one: next(iter(one)).value),
    (lambda box: Box(collections.deque([box])), lambda one: one.value[0].value),
    (lambda box: box.read, lambda one: one()),
    (closure_of, lambda one: one()),
    (lambda box: functools.partial(Box.read, box), lambda one: one()),
    (lambda box: type("Settings", (), {"box": box}), lambda one: one.box.value),
    (lambda box: type("Settings", (), {"box": box})(), lambda one: one.box.value),
    (lambda box: Forgetful(box), lambda one: one.value.value),
    (lambda box: Slotted(box), lambda one: one.value.value),
]


@pytest.mark.parametrize(("hold", "read"), HOLDERS)
def test_a_change_inside_an_argument_is_seen(hold, read):
    traces, box = [], Box(1)
    function, given = arrays.compile(lambda one: traces.append(0) or read(one)), hold(box)
    assert [function(given), function(given), len(traces)] == [1, 1, 1]
    box.value = 2
    assert [function(given), function(given), len(traces)] == [2, 2, 2]


def test_a_change_to_the_elements_of_an_array_or_tensor_is_seen():
    torch = pytest.importorskip("torch")
    for values in (np.ones(4)[::2], torch.ones(2)):
        function, box = arrays.compile(lambda one: float(one.value.sum())), Box(values)
        assert function(box) == 2
        values[0] = 5
        assert function(box) == 6
    function = arrays.compile(lambda tensor: float(tensor.sum()))
    assert [function(values), function(values.add_(1))] == [6, 8]


def test_equal_arguments_that_differ_are_told_apart():
    function = arrays.compile(lambda one: repr(one))
    for pair in [
        (Frozen(1), Frozen(1.0)),
        (Frozen(0.0), Frozen(-0.0)),
        (frozenset([1]), frozenset([True])),
        ({1: 0}, {1.0: 0}),
        (slice(1), slice(1.0)),
        (range(0), range(3, 3)),
        (np.timedelta64(1, "s"), np.timedelta64(1000, "ms")),
    ]:
        assert list(map(function, pair)) == list(map(repr, pair))


def test_an_argument_that_the_function_advances():
    for make, advance in [
        (lambda: np.random.default_rng(0), lambda rng: rng.random()),
        (lambda: random.Random(0), lambda rng: rng.random()),
        (lambda: (number for number in range(9)), next),
        (lambda: Box([3, 2, 1]), lambda box: box.value.pop()),
    ]:
        function, ours, plain = arrays.compile(lambda one, f=advance: f(one)), make(), make()
        assert [function(ours) for _ in range(3)] == [advance(plain) for _ in range(3)]
    box, function = Box(0), arrays.compile(lambda box: put(box, 1))
    for _ in range(2):
        box.value = 0
        function(box)
        assert box.value == 1


def test_bound_arguments_count_too():
    box = Box(1)
    bound = [box.read, functools.partial(Box.read, box), lambda one=box: one.value]
    functions = list(map(arrays.compile, bound))
    assert [function() for function in functions] == [1, 1, 1]
    box.value = 2
    assert [function() for function in functions] == [2, 2, 2]


def test_a_method_sees_its_instance_and_keeps_its_graph_where_it_can(actors):
    class Model:
        def __init__(self):
            self.u, self.v = (distributed_array(one, split(4, actors[:2])) for one in (DATA, -DATA))
            self.rate, self.steps = 2, 0
            self.handles = actors, threading.Lock(), logging.getLogger("model")
            self.other = arrays.compile(lambda: None)

        @arrays.compile
        def step(self):
            traces.append(self.steps)
            return arrays.apply(np.negative, self.u * self.rate, dtype=int)

    traces, model = [], Model()
    model.step(), model.other()
    graph = model.step.graph
    assert_same(model.step(), -2 * DATA)
    assert traces == [0]
    for sign in (-1, 1) * 10:  # more often than there may be versions
        model.u, model.v, model.steps = model.v, model.u, model.steps + 1
        assert_same(model.step(), -2 * sign * DATA)
    assert model.step.graph is graph
    model.rate = 3
    assert_same(model.step(), -3 * DATA)
    model.step.teardown()


def test_a_kernel_that_reads_an_argument(actors):
    x, box = distributed_array(DATA, split(4, actors[:2])), Box(0)
    step = arrays.compile(lambda a, box: arrays.apply(lambda b: b * box.value, a, dtype=int))
    for box.value in (2, 3):
        assert_same(step(x, box), DATA * box.value)


def test_a_scalar_is_not_mistaken_for_an_array_of_no_dimensions(actors):
    @arrays.compile
    def bump(total):
        total += 1
        return total

    scalar = distributed_array(DATA, {actors[0]: ()})[0]
    array = scalar[...]
    assert [one.item() for one in (bump(array), bump(scalar), array, scalar)] == [2, 2, 2, 1]
