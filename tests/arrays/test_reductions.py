"""Reductions accumulate, divide and round where NumPy's do."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorwire.arrays import REPLICA, SUM, distributed_array, replicate, split

from .chains import assert_same_kind

METHODS = ["sum", "prod", "mean", "var", "std", "min", "max", "all", "any"]


def assert_identical(result, expected):
    assert_array_equal(result.get(), expected, strict=True)
    assert_same_kind(result, expected)


def test_float16_is_accumulated_in_float32(actors):
    values = np.repeat(np.array([100, -100], "f2"), 1000)
    factors = np.array([2**10, 2**10, 2**-10, 2**-10], "f2")
    ones = np.ones(2000, "f2")
    for data, call in [
        (values, np.sum),
        (values, np.mean),
        (values, lambda a: a @ ones),
        (values, lambda a: np.dot(ones, a)),
        (factors, np.prod),
        (np.array([2048, 1, 1, 0], "f2"), np.sum),
        (np.array([2049.0, 0, -2048, 0]), lambda a: a.sum(dtype="f2")),
        (values.astype("f8") + 0.01, lambda a: np.matmul(a, ones, dtype="f2")),
    ]:
        for mode in (REPLICA, SUM):
            x = distributed_array(data, split(data.shape, actors[:2]), mode)
            assert_identical(call(x), call(data))


def test_a_mean_is_divided_once(actors):
    for values in (np.full(10, 7), np.full(10, 7, "f4"), np.full(3, 5e-324), np.arange(7) * 1j):
        x = distributed_array(values, split(values.shape, actors[:3]))
        assert_identical(x.mean(), values.mean())
        assert_identical(x.var(), values.var())


def test_out_takes_part_in_choosing_the_accumulator(actors):
    for values, dtype in [(np.array([[2**24], [1]], "f4"), "f8"), (np.array([[1.5], [4.0]]), "i8")]:
        x = distributed_array(values, split(values.shape, actors[:2]))
        for method in ("sum", "mean", "var"):
            out = np.zeros(1, dtype)
            result = getattr(x, method)(0, out=distributed_array(out, replicate(actors[:2])))
            assert_identical(result, getattr(values, method)(0, out=out))


@pytest.mark.parametrize(
    "dtype",
    [
        *["?", "i1", "f2", "c8"],
        *(
            pytest.param(one, marks=pytest.mark.long)
            for one in ("u1", "i8", "u8", "f4", "f8", "c16")
        ),
    ],
)
def test_every_reduction_is_exact_where_numpys_is(actors, dtype):
    """The means are whole numbers, so that only a division or a root can round."""
    values = np.array([[1, 2, 3], [2, 5, 2], [3, 2, 4]])
    if dtype == "?":
        values = np.array([[1, 0], [1, 1]])
    values = (values + 1j * values.T if dtype[0] == "c" else values).astype(dtype)
    index_map = {actors[0]: np.s_[:2], actors[1]: np.s_[1:]}
    for mode, method in itertools.product((REPLICA, SUM), METHODS):
        x = distributed_array(values, index_map, mode)
        for call in (
            lambda a, method=method: getattr(a, method)(0),
            lambda a, method=method: getattr(a[:, 1], method)(),
        ):
            print(mode, method)
            assert_identical(call(x), call(values))


def test_every_reader_combines_copies_in_one_order(actors):
    values = np.array([1e30, -1e30, 1.0])
    total = distributed_array(values, split(3, actors[:3])).sum()
    readers = [total, *(distributed_array(total, {actor: ()}) for actor in actors[:3])]
    assert [reader.item() for reader in readers] == [values.sum()] * 4
