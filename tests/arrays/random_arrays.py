"""Random values, layouts and indices. `rng` is a `random.Random`."""

import itertools
import math

import numpy as np

from tensorwire.arrays import MAX, MIN, PROD, REPLICA, SUM, distributed_array

DTYPES = "? i1 i2 i4 i8 u1 u2 u8 f2 f4 f8 f8 c8 c16 M8[s] m8[s]".split()  # noqa: SIM905


def random_shape(rng, ndim=None):
    ndim = rng.choice([0, 1, 1, 2, 2, 2, 3]) if ndim is None else ndim
    return tuple(0 if rng.random() < 0.03 else rng.randint(1, 7) for _ in range(ndim))


def random_values(rng, shape, dtype=None):
    """Small whole numbers, so that the order of additions does not show."""
    dtype = np.dtype(rng.choice(DTYPES) if dtype is None else dtype)
    low, high = {"b": (0, 1), "u": (0, 5)}.get(dtype.kind, (-4, 4))

    def draw():
        return np.array([rng.randint(low, high) for _ in range(math.prod(shape))], int)

    return (draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype).reshape(shape)


def _cuts(rng, length):
    """Slices that cover an axis: whole, interleaved, or blocks that may overlap."""
    style = rng.random()
    if length < 2 or style < 0.3:
        return [slice(None)]
    if style < 0.55:
        step = rng.randint(2, min(length, 3))
        return [slice(start, None, step) for start in range(step)]
    bounds = sorted({0, length, rng.randrange(length), rng.randrange(length)})
    return [slice(low, high + (rng.random() < 0.3)) for low, high in itertools.pairwise(bounds)]


def random_index_map(rng, shape, devices):
    blocks = list(itertools.product(*(_cuts(rng, length) for length in shape)))
    for _ in range(rng.choice([0, 0, 1, 3]) if all(shape) else 0):
        extra = tuple(slice(rng.randrange(length), None, rng.randint(1, 3)) for length in shape)
        blocks.append(rng.choice([extra, extra, (), rng.choice(blocks)]))
    rng.shuffle(blocks)
    index_map = {}
    for block in blocks:
        index_map.setdefault(rng.choice(devices), []).append(block)
    return index_map


def modes_for(dtype):
    return [REPLICA, MIN, MAX, *{"M": [], "m": [SUM]}.get(dtype.kind, [SUM, PROD])]


def random_array(rng, values, devices):
    mode = rng.choice([REPLICA, *modes_for(values.dtype)])
    return distributed_array(values, random_index_map(rng, values.shape, devices), mode)


def random_slice(rng, length):
    def bound():
        return rng.choice([None, None, rng.randint(-length - 1, length + 1)])

    for _ in range(3):  # few of them empty
        found = slice(bound(), bound(), rng.choice([None, 1, 2, 3, -1, -1, -2]))
        if range(length)[found]:
            break
    return found


def random_key(rng, shape):
    key = []
    for length in shape[: rng.randint(0, len(shape) + 2)]:
        if rng.random() < 0.1:
            key.append(None)
        is_integer = length and rng.random() < 0.2
        key.append(rng.randrange(-length, length) if is_integer else random_slice(rng, length))
    return (*key, ..., None) if rng.random() < 0.1 else (*key, ...)


def key_giving(rng, shape, wanted):
    """A slice of each axis that has the wanted length."""
    key = []
    for length, count in zip(shape, wanted, strict=True):
        step = rng.choice([s for s in (1, 1, 2) if (count - 1) * s < length])
        start = rng.randint(0, length - max((count - 1) * step + 1, 0))
        key.append(slice(start, start + count * step, step))
    return (*key, ...)
