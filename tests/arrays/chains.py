"""Random chains of operations, which run alike on NumPy's arrays and on distributed ones.

A step is a function of the list of all arrays so far. It writes to one, or returns new ones.
"""

import operator

import numpy as np

from tensorwire import arrays
from tensorwire.arrays import REPLICA, DistributedArray

from .random_arrays import (
    DTYPES,
    key_giving,
    modes_for,
    random_index_map,
    random_key,
    random_shape,
    random_values,
)

UNARY = [np.negative, np.square, np.conj, np.logical_not, np.isnan, np.invert, np.floor, np.modf]
BINARY = [
    *[np.add, np.subtract, np.multiply] * 2,
    *[np.maximum, np.fmin, np.less, np.equal, np.bitwise_xor, np.logical_or, np.hypot],
    *[np.true_divide, np.floor_divide, np.divmod],
]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.ixor, operator.ifloordiv]
SCALARS = [True, 2, 3, -1, 0.5, 2j, np.int8(2), np.uint64(3), np.float32(2), np.timedelta64(2, "s")]


def is_ours(value):
    return isinstance(value, DistributedArray)


def is_scalar(value):
    return isinstance(value, (np.generic, arrays.DistributedScalar))


class Steps:
    """Draws steps for the arrays in `pool`, which are NumPy's."""

    def __init__(self, rng, pool, devices):
        self.rng, self.pool, self.devices = rng, pool, devices

    def draw(self):
        kinds = [name for name in vars(Steps) if name.startswith("step_")]
        number = self.rng.randrange(len(self.pool))
        return getattr(self, self.rng.choice(kinds))(number, self.pool[number].shape)

    def spread(self, shape, dtype=None):
        values = random_values(self.rng, shape, dtype)
        index_map = random_index_map(self.rng, shape, self.devices)
        mode = self.rng.choice([REPLICA, *modes_for(values.dtype)])
        return lambda p: (
            arrays.distributed_array(values, index_map, mode) if is_ours(p[0]) else values.copy()
        )

    def view(self, shape, dtype=None):
        """Of an array of the pool if one is large enough, so that operands alias."""
        rng, fitting = self.rng, []
        for number, array in enumerate(self.pool):
            order = rng.sample(range(array.ndim), array.ndim)
            seen = array.transpose(order).shape
            fits = len(seen) == len(shape) and all(map(operator.ge, seen, shape))
            if fits and dtype in (None, array.dtype.char):
                fitting.append((number, order, key_giving(rng, seen, shape)))
        if not fitting:
            return self.spread(shape, dtype)
        number, order, key = rng.choice(fitting)
        flip = (*(slice(None, None, rng.choice([1, 1, -1])) for _ in shape), ...)
        return lambda p: p[number].transpose(order)[key][flip]

    def operand(self, shape, dtype=None, may_grow=False):
        rng, style = self.rng, self.rng.random()
        if rng.random() < 0.4:
            shape = tuple(rng.choice([1, n, n]) for n in shape[rng.randint(0, len(shape)) :])
        if may_grow and len(shape) < 4 and rng.random() < 0.3:
            shape = (2, *(rng.randint(1, 3) if n == 1 else n for n in shape))
        if style < 0.15 and dtype is None:
            scalar = rng.choice(SCALARS)
            return lambda p: scalar
        if style < 0.3:
            values = random_values(rng, shape, dtype)
            return lambda p: values
        return (self.spread if style < 0.5 else self.view)(shape, dtype)

    def target(self, number):
        key = random_key(self.rng, self.pool[number].shape) if self.rng.random() < 0.6 else ...
        return key, self.pool[number][key].shape

    def step_unary(self, n, shape):
        ufunc = self.rng.choice(UNARY)
        return lambda p: ufunc(p[n])

    def step_binary(self, n, shape):
        ufunc, other = self.rng.choice(BINARY), self.operand(shape, may_grow=True)
        order = self.rng.choice([1, -1])
        return lambda p: ufunc(*(p[n], other(p))[::order])

    def step_out(self, n, _):
        key, shape = self.target(n)
        ufunc, left, right = self.rng.choice(BINARY[:-1]), self.operand(shape), self.operand(shape)
        mask = self.operand(shape, "?") if self.rng.random() < 0.5 else lambda p: True

        def step(p):
            out = p[n][key]
            assert ufunc(_read(left(p)), _read(right(p)), out=out, where=_read(mask(p))) is out

        return step

    def step_two_outs(self, n, shape):
        other, second = self.operand(shape), self.spread(shape, "f8")
        given = self.rng.random() < 0.5
        return lambda p: np.divmod(_read(other(p)), 3, out=(p[n], second(p) if given else None))[1]

    def step_in_place(self, n, _):
        key, shape = self.target(n)
        update, other = self.rng.choice(IN_PLACE), self.operand(shape)
        return lambda p: p[n].__setitem__(key, update(p[n][key], _read(other(p))))

    def step_assign(self, n, _):
        key, shape = self.target(n)
        value = self.operand(shape)
        return lambda p: p[n].__setitem__(key, _castable(value(p), p[n].dtype))

    def step_copyto(self, n, shape):
        value, mask = self.operand(shape), self.operand(shape, "?")
        return lambda p: np.copyto(p[n], _read(value(p)), where=_read(mask(p)))

    def step_view(self, n, shape):
        key = random_key(self.rng, shape)
        ndim = self.pool[n][key].ndim
        order = self.rng.sample(range(ndim), ndim) if self.rng.random() < 0.5 else range(ndim)
        return lambda p: p[n][key].transpose(tuple(order))

    def step_reduce(self, n, shape):
        rng = self.rng
        name = rng.choice(["sum", "sum", "prod", "min", "max", "all", "any", "mean"])
        axes = [a - rng.choice([0, len(shape)]) for a in range(len(shape)) if rng.random() < 0.5]
        options = {"axis": rng.choice([None, tuple(axes), *axes]), "keepdims": rng.random() < 0.4}
        dtype = self.pool[n].dtype
        if name in ("sum", "prod", "mean") and dtype.kind in "biuf" and rng.random() < 0.3:
            options["dtype"] = rng.choice([dtype, "f8", "c16"])
        if rng.random() < 0.8:
            return lambda p: getattr(np, name)(p[n], **options)
        expected = np.asarray(getattr(np, name)(self.pool[n], **options))
        out = self.spread(expected.shape, expected.dtype)
        return lambda p: getattr(p[n], name)(out=out(p), **options)

    def step_astype(self, n, shape):
        dtype = np.dtype(self.rng.choice(DTYPES))
        return lambda p: _castable(p[n], dtype).astype(dtype)

    def step_copy(self, n, shape):
        return lambda p: p[n].copy()

    def step_where(self, n, shape):
        mask, other = self.operand(shape, "?"), self.operand(shape, may_grow=True)
        return lambda p: np.where(mask(p), p[n], other(p))

    def step_matmul(self, n, shape):
        rng, is_left = self.rng, self.rng.random() < 0.5
        inner = shape[-1:] if is_left else shape[-2:][:1]
        batch = rng.choice([(), shape[:-2], (1,) * len(shape[:-2]), (2, *shape[:-2])[-2:]])
        outer = random_shape(rng, 1)
        matrix = (*batch, *inner, *outer) if is_left else (*batch, *outer, *inner)
        other_shape = rng.choice([inner, matrix, matrix])
        values = random_values(rng, other_shape)
        other = rng.choice([self.view(other_shape), self.spread(other_shape), lambda p: values])
        return lambda p: p[n] @ other(p) if is_left else other(p) @ p[n]

    def step_reshard(self, n, shape):
        index_map = random_index_map(self.rng, shape, self.devices)
        return lambda p: p[n].reshard(index_map) if is_ours(p[n]) else p[n].copy()

    def step_remake(self, n, shape):
        index_map = random_index_map(self.rng, shape, self.devices)
        mode = self.rng.choice(modes_for(self.pool[n].dtype))
        return lambda p: (
            arrays.distributed_array(p[n], index_map, mode) if is_ours(p[n]) else p[n].copy()
        )

    def step_change_mode(self, n, shape):
        mode = self.rng.choice(modes_for(self.pool[n].dtype))

        def step(p):
            return p[n].change_mode(mode) if is_ours(p[n]) and p[n].mode != mode else p[n].copy()

        return step

    def step_apply(self, n, shape):
        other = self.operand(shape)
        kernel = self.rng.choice([_first, _twice_less])
        return lambda p: (
            arrays.apply(kernel, p[n], other(p))
            if is_ours(p[n])
            else np.copy(kernel(p[n], other(p)))
        )

    def step_apply_out(self, n, shape):
        other = self.operand(shape)

        def step(p):
            if is_ours(p[n]):
                arrays.apply(_twice_less, p[n], other(p), out=p[n])
            else:
                np.copyto(p[n], _twice_less(p[n], other(p)))

        return step


def _first(a, b):
    return a


def _twice_less(a, b):
    return a + a - b


def _read(value):
    """The reference reads all before it writes, whatever overlaps NumPy notices."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _castable(value, dtype):
    """Refuses the casts whose results depend on the processor."""
    kind = np.result_type(value).kind
    if kind + dtype.kind not in ("fb", "cb", "ui", "iu") and not np.can_cast(
        np.result_type(value), dtype, "same_kind"
    ):
        raise TypeError
    return _read(value)


def advance(step, pool):
    results = step(pool)
    for result in results if isinstance(results, tuple) else [results]:
        if result is not None:
            pool.append(result[...] if is_scalar(result) else result)


def _is_exact(array):
    """Whether it holds only quarters, too small for any rounding to depend on the order."""
    if array.dtype.kind not in "fc":
        return array.dtype.kind not in "mM" or not np.isnat(array).any()
    parts = np.stack([array.real, array.imag]).astype(float)
    return bool(np.all(np.abs(parts) <= 100) and np.all(parts * 4 == np.round(parts * 4)))


def _replayed(steps, first):
    pool = [values.copy() for values in first]
    for step in steps:
        advance(step, pool)
    return pool


def random_chain(rng, first, devices, length):
    """Steps that NumPy accepts. One that rounds would make later ones differ, so its result is
    kept only if it is a new array, and never used again."""
    steps, inexact = [], []
    while len(steps) < length:
        pool = _replayed(steps, first)
        count = len(pool)
        try:
            step = Steps(rng, pool, devices).draw()
            advance(step, pool)
        except (TypeError, ValueError, OverflowError):
            continue
        if any(array.dtype.hasobject or array.size > 2000 or array.ndim > 4 for array in pool):
            continue
        if all(map(_is_exact, pool)):
            steps.append(step)
        elif all(map(np.array_equal, pool[:count], _replayed(steps, first))) and all(
            array.dtype.kind in "fc" and np.all(np.abs(array) < 1000) for array in pool[count:]
        ):
            inexact.append(step)
    return steps, inexact


def run_chain(chain, pool):
    steps, inexact = chain
    pool, extra = list(pool), []
    for step in steps:
        advance(step, pool)
    for step in inexact[-1:]:
        extra = list(pool)
        advance(step, extra)
    return extra or pool


def assert_same(array, expected):
    """In shape, dtype and value, and in every copy of every element."""
    expected = np.asarray(expected)
    assert is_ours(array)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    _assert_values(values := array.get(), expected)
    if array.mode is REPLICA:
        chunks = array.all_chunks()
        for device, indices in array.index_map.items():
            for index, chunk in zip(indices, chunks[device], strict=True):
                np.testing.assert_array_equal(chunk, values[(*index, ...)], strict=True)


def assert_same_kind(array, expected):
    assert is_scalar(array) == is_scalar(expected)


def _assert_values(actual, expected):
    assert (type(actual), actual.shape, actual.dtype) == (
        np.ndarray,
        expected.shape,
        expected.dtype,
    )
    if np.array_equal(actual, expected):
        return
    if expected.dtype.kind in "fc":
        tolerance = 8 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)
