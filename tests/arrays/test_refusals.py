"""What is unsupported or wrong raises, gathers nothing and changes nothing."""

import operator
import pickle

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import distributed_array

from .chains import assert_same

VALUES = np.arange(24).reshape(4, 6)
LAST_IS_BAD = np.array([["1"] * 6] * 3 + [["one"] * 6])


def put(x, key, value):
    x[key] = value


def by_protocol(ufunc, method, **options):
    """NumPy 2.4 never releases the operand of a `reduce` or `accumulate` whose override raises."""
    return lambda x: x.__array_ufunc__(ufunc, method, x, **options)


UNSUPPORTED = [
    (np.asarray, TypeError, "never gathered"),
    (lambda x: np.array([x, x]), TypeError, "never gathered"),
    (lambda x: x + [x[0]], TypeError, "never gathered"),  # noqa: RUF005
    (lambda x: put(VALUES.copy(), ..., x), TypeError, "never gathered"),
    (lambda x: VALUES[x[0, :2]], TypeError, "never gathered"),
    (lambda x: operator.iadd(VALUES.copy(), x), TypeError, "would gather"),
    (lambda x: x.sum(0, out=np.zeros(6)), TypeError, "would gather"),
    (lambda x: np.copyto(VALUES.copy(), x), TypeError, "would gather"),
    (np.sort, TypeError, "numpy.sort is not supported"),
    (np.argmax, TypeError, "numpy.argmax is not supported"),
    (np.linalg.norm, TypeError, "numpy.linalg.norm is not supported"),
    (lambda x: np.concatenate([VALUES, x]), TypeError, "concatenate is not supported"),
    (np.where, TypeError, "without its two choices"),
    (by_protocol(np.add, "accumulate"), TypeError, "add.accumulate is not supported"),
    (by_protocol(np.subtract, "reduce"), TypeError, "subtract.reduce is not supported"),
    (lambda x: np.add.at(x, 0, 1), TypeError, "add.at is not supported"),
    (by_protocol(np.add, "reduce", initial=1), TypeError, "with initial="),
    (lambda x: np.sum(x, where=x > 1), TypeError, "where"),
    (lambda x: np.add(x, 1, where=x > 1), TypeError, "where= needs out="),
    (lambda x: np.matmul(x, x.T, where=False), TypeError, "where"),
    (lambda x: np.matmul(x, x, axes=[(0, 1), (1, 0), (0, 1)]), TypeError, "does not take axes="),
    (lambda x: np.dot(x, x.T[None]), TypeError, "more than two dimensions"),
    (lambda x: x.reshape(24), AttributeError, "ndarray.reshape is not supported"),
    (lambda x: x.tolist(), AttributeError, "ndarray.tolist is not supported"),
    (lambda x: setattr(x, "imag", 0), ValueError, "read-only"),
    (lambda x: x[[0, 1]], IndexError, "not list"),
    (lambda x: x[True], IndexError, "not bool"),
    (lambda x: x[VALUES > 1], IndexError, "use numpy.where"),
    (lambda x: put(x, x > 1, 0), IndexError, "use numpy.where"),
    (pickle.dumps, TypeError, "cannot be pickled"),
    (bool, ValueError, "no truth value"),
    (float, ValueError, "must have one element"),
]

WRONG = [
    (lambda x: x + x.T, ValueError, r"\(4, 6\), \(6, 4\) do not broadcast"),
    (lambda x: operator.iadd(x[0], x), ValueError, r"do not broadcast to \(6,\)"),
    (lambda x: operator.iadd(x, 0.5), TypeError, "Cannot cast"),
    (lambda x: operator.iadd(x, None), TypeError, "not object"),
    (lambda x: operator.iadd(x, np.ma.masked_less(VALUES, 3)), TypeError, "has no mask"),
    (lambda x: np.add(x, 1, out=x, where=x), TypeError, "must be boolean"),
    (lambda x: np.divmod(x[0], 2, out=(x, x[0])), ValueError, "outputs differ in shape"),
    (lambda x: np.copyto(x, 0.5), TypeError, "Cannot cast"),
    (lambda x: put(x, 0, [1, 2]), ValueError, "do not broadcast"),
    (lambda x: put(x, 0, "one"), ValueError, "one"),
    (lambda x: put(x, 0, 2**70), OverflowError, "too large"),
    (lambda x: x.fill(VALUES[0]), ValueError, "takes one value"),
    (lambda x: x[4], IndexError, "index 4 is outside axis 0"),
    (lambda x: x[0, 0, 0], IndexError, "3 indices"),
    (lambda x: x[..., ...], IndexError, "one ellipsis"),
    (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
    (lambda x: x.sum((0, -2)), ValueError, "one axis twice"),
    (lambda x: x.sum(0.0), TypeError, "an axis is an integer"),
    (lambda x: x.sum(0, out=x), ValueError, r"out has shape \(4, 6\)"),
    (lambda x: x[:0].max(0), ValueError, "zero-size"),
    (lambda x: x.transpose(0), ValueError, "each of the 2 axes"),
    (lambda x: np.squeeze(x, 0), ValueError, "length 1"),
    (lambda x: np.moveaxis(x, (0, 1), 0), ValueError, "2 axes to 1"),
    (lambda x: len(x[0, 0]), TypeError, "no length"),
    (lambda x: x @ x, ValueError, "cannot multiply the shapes"),
    (lambda x: x @ 2, ValueError, "at least one dimension"),
    (lambda x: arrays.matmul(VALUES, VALUES.T), TypeError, "must be a distributed array"),
    (lambda x: x.astype(object), TypeError, "not object"),
    (lambda x: x.astype("i1", casting="safe"), TypeError, "by the rule 'safe'"),
    (lambda x: x.change_mode("mean"), ValueError, "mode must be one of"),
    (lambda x: x.astype("M8[s]").change_mode("sum"), TypeError, "SUM has no meaning"),
    (lambda x: x.reshard({x.devices[0]: 0}), ValueError, r"no device holds \[1:4, 0:6\]"),
    (lambda x: arrays.DistributedArray(VALUES), TypeError, "distributed_array"),
    (lambda x: arrays.apply(3, x), TypeError, "must be callable"),
    (lambda x: arrays.apply(abs, VALUES), TypeError, "must be a distributed array"),
    (lambda x: arrays.apply(abs, x, out=x, dtype=int), TypeError, "not both"),
    (lambda x: arrays.zeros(1.5, x.index_map), TypeError, "a shape is an integer"),
    (lambda x: x.call_on_chunks(3), TypeError, "a method's name or a function"),
]

#: Most of these fail on only one of the devices.
FAILING_ON_DEVICES = [
    (lambda x: arrays.apply(lambda a: a.sum(), x), ValueError, "element by element"),
    (lambda x: arrays.apply(lambda a: None, x), TypeError, "must return its result"),
    (lambda x: arrays.apply(lambda a: a.__iadd__(1), x, out=x), ValueError, "read-only"),
    (lambda x: arrays.apply(lambda a: a / 2, x, out=x), TypeError, "Cannot cast"),
    (lambda x: arrays.apply(lambda a: np.ones(20, int)[a], x, out=x), IndexError, "out of bounds"),
    (lambda x: operator.ipow(x, 20 - x), ValueError, "negative integer powers"),
    (lambda x: put(x, ..., LAST_IS_BAD), ValueError, "one"),
    (lambda x: x.call_on_chunks(lambda chunk, _: chunk.fill(0)), ValueError, "read-only"),
    (lambda x: arrays.from_chunks(lambda _: [1], x.shape, x.index_map), ValueError, "shape"),
    (
        lambda x: arrays.from_function(lambda i, j: np.ones(9), x.shape, x.index_map),
        ValueError,
        "returned shape",
    ),
]


@pytest.mark.parametrize("mode", ["replica", "sum"])
@pytest.mark.parametrize(
    "cases", [UNSUPPORTED, WRONG, FAILING_ON_DEVICES], ids=["unsupported", "wrong", "on devices"]
)
def test_refusals(actors, cases, mode):
    x = distributed_array(VALUES, {actors[0]: np.s_[:3], actors[1]: np.s_[1:]}, mode)
    for number, (call, error, message) in enumerate(cases):
        print(number, message)
        with arrays.count_traffic() as traffic, pytest.raises(error, match=message):
            call(x)
        assert traffic.to_driver == 0
        assert_same(x, VALUES)


def test_describing_an_array_reads_nothing(actors):
    x = distributed_array(VALUES, {actors[0]: [0, np.s_[1:]]})
    with arrays.count_traffic() as traffic:
        text = f"{x}"
    assert text == "DistributedArray(shape=(4, 6), dtype=int64, mode=REPLICA, chunks=2, devices=1)"
    assert traffic == arrays.Traffic()
