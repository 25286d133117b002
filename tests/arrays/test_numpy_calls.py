"""NumPy's functions, ordinary variations of input, and the ways to make and read chunks."""

import copy
import warnings

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import MAX, MIN, PROD, REPLICA, SUM, DistributedArray, distributed_array

from .chains import assert_same, assert_same_kind

S = np.s_
VALUES = (np.arange(24.0).reshape(4, 6) * 7 % 24 - 11) / 4
OTHER = VALUES[::-1].copy()


@pytest.fixture
def index_map(actors):
    return {actors[0]: [S[:3, ::2], S[2:]], actors[1]: S[:, 1::2]}


def written(call):
    return lambda a: (call(own := a.copy()), own)[1]


#: By the function of NumPy's that they are for.
CALLS = {
    **{
        function: [function, lambda a, f=function: f(a, -1, keepdims=True)]
        for function in (np.sum, np.prod, np.mean, np.min, np.max, np.amin, np.amax, np.all, np.any)
    },
    **{
        function: [
            function,
            lambda a, f=function: f(a + 1j * a[::-1], (0,), ddof=1, keepdims=True),
            lambda a, f=function: f(a.astype("f4"), 1, ddof=np.int64(1)),
            lambda a, f=function: f(a > 0, axis=0, out=a[0].copy()),
        ]
        for function in (np.var, np.std)
    },
    **{
        function: [lambda a, f=function: f(a, 1), lambda a, f=function: f(a, out=a.copy())]
        for function in (np.round, np.around)
    },
    **{f: [f, lambda a, f=f: f(a + 2j)] for f in (np.real, np.imag, np.iscomplexobj, np.isrealobj)},
    **{f: [f, lambda a, f=f: f(a=a)] for f in (np.shape, np.ndim, np.size, np.copy)},
    **{f: [f, lambda a, f=f: f(a.T[1:], "i2")] for f in (np.zeros_like, np.ones_like)},
    np.empty_like: [lambda a: np.empty_like(a, bool) & False],
    np.full_like: [lambda a: np.full_like(a, 2.5, int), lambda a: np.full_like(a, OTHER[0])],
    np.result_type: [lambda a: np.result_type(a, 1j)],
    np.where: [lambda a: np.where(a, 1, 2.5), lambda a: np.where(OTHER > 0, a[0], [7])],
    np.clip: [
        lambda a: np.clip(a, -1, 1),
        lambda a: np.clip(a, None, a[0]),
        lambda a: np.clip(OTHER, a, 2, out=a.copy()),
    ],
    np.isclose: [
        lambda a: np.isclose(a, OTHER, atol=3),
        lambda a: np.isclose(a, 0, atol=abs(OTHER)),
        lambda a: np.isclose(a * np.nan, np.nan, equal_nan=True),
    ],
    np.allclose: [lambda a: np.allclose(a, VALUES + 1e-9), lambda a: np.allclose(a, OTHER)],
    np.array_equal: [
        lambda a: np.array_equal(VALUES.tolist(), a),
        lambda a: np.array_equal(a, a.T),
        lambda a: np.array_equal(a * np.nan, a * np.nan),
        lambda a: np.array_equal(a * np.nan, a * np.nan, equal_nan=True),
    ],
    np.copyto: [written(lambda a: np.copyto(a, [1], where=OTHER[0] > 0))],
    np.dot: [lambda a: np.dot(a, a.T), lambda a: np.dot(a[0], OTHER[1]), lambda a: np.dot(2, a)],
    np.transpose: [np.transpose, lambda a: np.transpose(a[None], np.array([2, 0, 1]))],
    np.swapaxes: [lambda a: np.swapaxes(a[None], 0, -1)],
    np.moveaxis: [
        lambda a: np.moveaxis(a[None], 0, -1),
        lambda a: np.moveaxis(a[None], range(2), [2, 0]),
    ],
    np.flip: [np.flip, lambda a: np.flip(a, -1)],
    np.expand_dims: [lambda a: np.expand_dims(a, (0, -1)), lambda a: np.expand_dims(a, 1)],
    np.squeeze: [lambda a: np.squeeze(a[:1, None]), lambda a: np.squeeze(a[:1, None], 1)],
    **({np.astype: [lambda a: np.astype(a, "f2")]} if hasattr(np, "astype") else {}),
}


def assert_gives_the_same(call, array, values):
    result, expected = call(array), call(values.copy())
    if isinstance(expected, (np.ndarray, np.generic)):
        assert_same(result, expected)
        assert_same_kind(result, expected)
    else:
        assert (type(result), result) == (type(expected), expected)


@pytest.mark.parametrize("mode", [REPLICA, SUM])
def test_every_function_equals_numpys(index_map, mode):
    x = distributed_array(VALUES, index_map)
    assert CALLS.keys() == DistributedArray._functions.keys()
    for function, calls in CALLS.items():
        print(function.__name__)
        for call in calls:
            assert_gives_the_same(call, x.change_mode(mode), VALUES)


def test_methods_operators_and_conversions(index_map):
    x = distributed_array(VALUES, index_map)
    for number, call in enumerate(
        [
            lambda a: a.clip(0, 1) + a.round(1) + a.conj() + a.real + a.imag + a.std() + a.var(0),
            lambda a: a.swapaxes(0, 1).dot(a)[None].squeeze(),
            lambda a: (2 - a) / 4 % 3 + abs(-a) ** 2 // 1 + 2 ** +a.round(),
            lambda a: ~(a > 0) | (a == OTHER) & (a >= OTHER),
            lambda a: divmod(a.astype(int) << 2, 3)[1],
            lambda a: np.add.reduce(a) + np.maximum.reduce(a, None),
            lambda a: np.add(a, 1, dtype="f4"),
            lambda a: np.matmul(a, a.T, dtype="f4"),
            lambda a: np.matmul(OTHER, a.T, out=a[:, :4].copy()),
            lambda a: (a.size, a.ndim, a.nbytes, a.itemsize, len(a), 0.25 in a, 99 in a),
            lambda a: (float(a.sum()), int(a[0, 0]), complex(a[1, 1]), bool(a[:1, 0])),
            lambda a: (a.max().item(), f"{a.min():.1f}", [float(row.sum()) for row in a]),
            lambda a: copy.deepcopy(a) + copy.copy(a),
            lambda a: a.astype(str) == "0.25",
            lambda a: a.astype(str).astype(float),
            lambda a: (a * 4).astype(int).astype("m8[s]").mean(0),
            lambda a: a.astype("m8[s]").sum(0, out=a[0].astype("m8[s]")),
            lambda a: a.astype("i1").sum(0, out=a[0].astype("i1")),
            written(lambda a: a.fill(3)),
            written(lambda a: a.__setitem__(0, OTHER[None, None, 1])),
            written(lambda a: a.__setitem__(S[1:], a[:-1])),
            written(lambda a: a[:, :4].__iadd__(a[:, :4].T)),
            written(lambda a: a.__imatmul__(np.eye(6)[::-1])),
            written(lambda a: np.modf(OTHER, out=(a, a.copy()))),
        ]
    ):
        print(number)
        assert_gives_the_same(call, x, VALUES)


def test_counts_too_large_for_float16(actors):
    values = np.zeros(80000, "f2")
    values[::100] = 1
    x = distributed_array(values, arrays.split(values.shape, actors))
    assert_same(x.mean(), np.float16(0.01))
    assert_same(x.var(), np.float16(0.0099))


@pytest.mark.parametrize("mode", [SUM, PROD, MIN, MAX])
def test_modes_keep_special_values(actors, mode):
    values = np.array([np.inf, -np.inf, np.nan, -0.0, 0.0, 1e308])
    x = distributed_array(values, arrays.replicate(actors[:2]), mode)
    for result in (x, x.change_mode(REPLICA), x.reshard(arrays.split(6, actors[1:3]))):
        assert repr(result.get()) == repr(values)


def test_which_copy_keeps_the_value(actors):
    a, b = actors[:2]
    index_map = {a: S[:2], b: S[1:]}

    def chunks(array):
        return [own[0].tolist() for own in array.all_chunks().values()]

    assert chunks(distributed_array([2, 3, 4], index_map, SUM)) == [[2, 3], [0, 4]]
    assert chunks(distributed_array([2, 3, 4], index_map, PROD)) == [[2, 3], [1, 4]]
    assert chunks(distributed_array([2, 3, 4], index_map).change_mode(SUM)) == [[2, 0], [3, 4]]


def test_what_cupy_gets_wrong(actors):
    values = np.arange(8).reshape(2, 4)
    x = distributed_array(values, {actors[0]: np.int32(0), actors[1]: -1})
    assert_same(x.sum(axis=-1), values.sum(axis=-1))
    assert_same((x > 5).max(axis=0), (values > 5).max(axis=0))
    assert_same(x.min(axis=(0, 1)), values.min())
    names = ["replica", None, "Sum", "MAX"]
    assert [x.change_mode(name).mode for name in names] == [REPLICA, REPLICA, SUM, MAX]


def test_variations_of_an_ordinary_array(index_map):
    x = distributed_array(VALUES, index_map)
    torch = pytest.importorskip("torch")
    read_only = VALUES.copy()
    read_only.flags.writeable = False
    for given in (
        VALUES.tolist(),
        np.asfortranarray(VALUES),
        np.repeat(VALUES, 2, axis=1)[:, ::2],
        OTHER[::-1],
        VALUES.astype(">f8"),
        read_only,
        torch.tensor(VALUES, requires_grad=True),
    ):
        made = distributed_array(given, index_map)
        made += given
        made[0] = given[0]
        assert_same(made - x * given, np.vstack([VALUES[:1], 2 * VALUES[1:]]) - VALUES**2)
    stretched = distributed_array(np.broadcast_to(VALUES[0], VALUES.shape), index_map)
    stretched += x
    assert_same(stretched, VALUES[0] + VALUES)


def test_numpy_integers_and_scalars(index_map):
    x = distributed_array(VALUES, index_map)
    one = np.int64(1)
    assert_same(x[one, np.uint8(2) :: one].sum(np.int8(-1)), VALUES[1, 2:].sum())
    assert_same(np.float32(2) * x + np.array(1), 2 * VALUES + 1)
    assert_same(arrays.full(np.array([4, 6]), np.int8(3), index_map), np.full((4, 6), 3, "i1"))
    assert_same(arrays.ones([4, 6], index_map, ">i4"), np.ones((4, 6), "i4"))
    assert_same(np.add(x, 1, where=np.True_), VALUES + 1)


def test_the_driver_shares_no_memory_with_an_array(actors):
    given = VALUES.copy()
    x = distributed_array(given, {actors[0]: ()})
    given[...] = 0
    x.get()[...] = 1
    x.all_chunks()[actors[0]][0][...] = 2
    assert_same(x, VALUES)


@pytest.mark.parametrize("mode", list(arrays.Mode))
def test_from_function(index_map, mode):
    def made(function, **options):
        return arrays.from_function(function, (4, 6), index_map, mode=mode, **options)

    assert_same(made(lambda i, j: i * 6 + j), np.arange(24).reshape(4, 6))
    assert_same(made(lambda i, j: j, dtype="f4"), np.indices((4, 6), "f4")[1])
    assert_same(made(lambda i, j: 2.5), np.full((4, 6), 2.5))


def test_from_chunks_takes_them_as_they_are(index_map):
    values, copies = VALUES, np.zeros(VALUES.shape)
    for index in (S[:3, ::2], S[2:], S[:, 1::2]):
        copies[index] += 1
    for mode, expected in ((REPLICA, 2 * values), (SUM, 2 * values * copies)):
        x = arrays.from_chunks(lambda i, k: k * values[i], (4, 6), index_map, mode=mode, args=(2,))
        assert_same(x, expected)


@pytest.mark.parametrize("mode", [REPLICA, SUM])
def test_call_on_chunks_shows_the_values(index_map, mode):
    x = distributed_array(VALUES, index_map)
    view = x.change_mode(mode).T[::-1]
    results = view.call_on_chunks(lambda chunk, i, a, b: (i, (chunk * a + b).tolist()), 2, b=1)
    assert results == {
        device: [(index, (VALUES.T[::-1][index] * 2 + 1).tolist()) for index in indices]
        for device, indices in view.index_map.items()
    }


def test_apply_with_several_results(index_map):
    x = distributed_array(VALUES, index_map)

    def both(a, b):
        return a + b, a > b

    total, is_more = arrays.apply(both, x, OTHER[0])
    assert_same(total, VALUES + OTHER[0])
    assert_same(is_more, OTHER[0] < VALUES)
    arrays.apply(both, 1, x, out=(total, is_more))
    assert_same(total, VALUES + 1)
    assert_same(is_more, VALUES < 1)
    assert_same(arrays.apply(lambda a: a, x, dtype="f4"), VALUES.astype("f4"))


def test_floating_point_errors_follow_errstate(index_map):
    x = distributed_array(VALUES, index_map)
    positive = abs(x) + 1
    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        positive / 0
    assert [warning.filename for warning in caught] == [__file__]
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError, match="invalid value"):
        np.sqrt(x)
    with np.errstate(under="raise"), pytest.raises(FloatingPointError, match="underflow"):
        x * 1e-300 * 1e-300
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x * 1e-300 * 1e-300
        with np.errstate(divide="ignore"):
            assert_same(positive / 0, np.full(x.shape, np.inf))
