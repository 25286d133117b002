"""The copies of an element agree, bit for bit."""

import os

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import MAX, REPLICA, distributed_array, replicate

from .chains import assert_same

S = np.s_


def assert_agree(array):
    assert array.mode is REPLICA and array._chunked.layout.has_overlaps
    assert_same(array, array.get())  # which compares every copy


def noise(like):
    return np.random.default_rng().random(np.shape(like))


@pytest.fixture(params=["whole", "ragged"])
def index_map(request, actors):
    ragged = {actors[0]: [S[:5], S[3:7]], actors[1]: S[::2], actors[2]: S[4:]}
    return replicate(actors[:3]) if request.param == "whole" else ragged


def test_random_functions(index_map):
    x = arrays.from_function(noise, 9, index_map)
    supplied = arrays.from_chunks(lambda index: noise(np.empty(9)[index]), 9, index_map)
    both = arrays.apply(lambda a: (noise(a), noise(a)), x)
    compiled = arrays.compile(lambda a: arrays.apply(noise, a, dtype=float))
    for array in (x, supplied, *both, compiled(x), arrays.apply(noise, x, out=x.copy())):
        assert_agree(array)
        assert len(set(array.get())) == 9


def test_the_first_supplier_of_an_element_gives_its_value(actors):
    index_map = {actors[1]: S[:2], actors[0]: S[1:]}
    x = arrays.from_chunks(lambda _: [os.getpid()] * 2, 3, index_map, int)
    pids = x.call_on_chunks(lambda *_: os.getpid())
    assert_same(x, pids[actors[1]] * 2 + pids[actors[0]])


def test_a_function_is_drawn_once_in_other_modes_too(actors):
    x = arrays.from_function(lambda i: os.getpid(), 2, replicate(actors[:2]), mode=MAX)
    (pid,) = x.call_on_chunks(lambda *_: os.getpid())[actors[0]]
    assert [own[0].tolist() for own in x.all_chunks().values()] == [[pid] * 2, [-(2**63)] * 2]


def test_results_that_depend_on_numpys_choice_of_loop(actors):
    """One device reads its operand backwards, and the other is sent it in order. With AVX-512 or
    FMA, NumPy then rounds them differently."""
    values = np.random.default_rng(0).random(400)
    for data, ufunc in [(values, np.exp), (values, np.tan), (values + 1j / values, np.square)]:
        backwards = distributed_array(data, {actors[0]: ()})[::-1]
        out = distributed_array(data, replicate(actors[:2]))
        assert_agree(ufunc(backwards, out=out))
        np.testing.assert_allclose(out.get(), ufunc(data[::-1]), rtol=1e-14)
    assert_agree(out * backwards)


@pytest.mark.parametrize("reader", ["all_chunks", "eager", "compiled"])
def test_a_compiled_function_that_fails_on_one_device(actors, reader):
    def picky(a):
        if a.max() > 0:
            raise ZeroDivisionError
        return a

    @arrays.compile
    def step(weights, data):
        arrays.apply(picky, data, dtype=int)
        weights += 1

    weights = arrays.zeros(2, replicate(actors[:2]))
    with pytest.raises(ZeroDivisionError):
        step(weights, distributed_array([0, 1], arrays.split(2, actors[:2])))
    read = {
        "all_chunks": lambda a: a,
        "eager": np.negative,
        "compiled": arrays.compile(np.negative),
    }
    assert_agree(read[reader](weights))
    with arrays.count_traffic() as traffic:
        weights += 1
    assert traffic.between_devices == 0
