"""Seeded chains of operations give what NumPy gives, run one by one and compiled."""

import random

import numpy as np
import pytest

from tensorwire import arrays

from .chains import assert_same, random_chain, run_chain
from .random_arrays import random_array, random_shape, random_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def long(*starts):
    return [pytest.param(start, marks=pytest.mark.long) for start in starts]


def draw(seed, actors):
    rng = random.Random(seed)
    devices = actors[: rng.choice([2, 2, 3, 4])]
    shape = random_shape(rng)
    first = [random_values(rng, shape), random_values(rng, shape, rng.choice(["i8", "f8"]))]
    spread = [random_array(rng, values, devices) for values in first]
    return first, spread, random_chain(rng, first, devices, 10)


def assert_all_same(results, expected):
    for result, values in zip(results, expected, strict=True):
        assert_same(result, values)


def assert_nothing_else_is_shared(results, expected):
    """Each array is changed in turn, and only its views may follow."""
    for number, pair in enumerate(zip(results, expected, strict=True)):
        for array in pair:
            array[(slice(None, None, 2),) * array.ndim] = np.array(number + 1).astype(array.dtype)
    assert_all_same(results, expected)


def check_one_by_one(seed, actors):
    first, spread, chain = draw(seed, actors)
    results, expected = run_chain(chain, spread), run_chain(chain, first)
    if seed % 2:  # reading applies pending updates, so the others are changed unread
        assert_all_same(results, expected)
    assert_nothing_else_is_shared(results, expected)


def check_compiled(seed, actors):
    first, spread, chain = draw(seed, actors)
    traces = []

    @arrays.compile
    def compiled(*given):
        traces.append(None)
        return run_chain(chain, given)

    results, expected = [], []
    try:
        for _ in range(3):
            results += compiled(*(array.copy() for array in spread))
            expected += run_chain(chain, [values.copy() for values in first])
    finally:
        compiled.teardown()
    assert len(traces) == 1
    assert_all_same(results[-len(results) // 3 :], expected[-len(results) // 3 :])
    assert_nothing_else_is_shared(results, expected)


@pytest.mark.parametrize("start", [0, *long(10, 20, 30)])
def test_chains_equal_numpys(actors, start):
    for seed in range(start, start + 10):
        print("seed", seed)
        check_one_by_one(seed, actors)


@pytest.mark.parametrize("start", [1000, *long(1006)])
def test_compiled_chains_equal_numpys(actors, start):
    for seed in range(start, start + 6):
        print("seed", seed)
        check_compiled(seed, actors)
