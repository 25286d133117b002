"""Exact byte counts, so that a needless transfer fails."""

import random

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import MAX, REPLICA, SUM, Traffic, distributed_array, replicate, split
from tests.support import scripts

from .chains import assert_same
from .random_arrays import random_index_map, random_shape, random_values

VALUES = np.arange(96.0).reshape(8, 12)
SHAPE = VALUES.shape


def moved(operation, *args):
    """The result, and the bytes between devices. None may go through the driver."""
    with arrays.count_traffic() as traffic:
        result = operation(*args)
    assert (traffic.from_driver, traffic.to_driver) == (0, 0)
    return result, traffic.between_devices


def mask_of(index_map, device, shape):
    mask = np.zeros(shape, bool)
    for index in index_map.get(device, []):
        mask[index] = True
    return mask


def lacking(wanted, held, shape):
    """How many elements the devices want and do not have."""
    return sum((mask_of(wanted, d, shape) & ~mask_of(held, d, shape)).sum() for d in wanted)


def random_pairs(actors, count):
    for seed in range(count):
        rng = random.Random(seed)
        values = random_values(rng, random_shape(rng, rng.randint(1, 3)), "i4")
        yield values, *(random_index_map(rng, values.shape, actors[:3]) for _ in range(2))


def test_only_missing_elements_move_and_each_once(actors):
    for values, old, new in random_pairs(actors, 30):
        x = distributed_array(values, old)
        y, count = moved(x.reshard, new)
        assert count == 4 * lacking(new, old, values.shape)
        total, count = moved(np.add, x, y)
        assert count == 4 * lacking(old, new, values.shape)
        assert moved(y.__iadd__, x)[1] == 4 * lacking(new, old, values.shape)
        assert_same(total, 2 * values)
        assert_same(y, 2 * values)


def test_equal_maps_move_nothing_even_with_updates_pending(actors):
    for values, old, new in random_pairs(actors, 15):
        x = distributed_array(values, old)
        reordered = dict(reversed(new.items()))
        y, z = x.reshard(new), x.reshard(reordered)
        result, count = moved(lambda y, z: np.where(y > 0, y * z, -z).astype("f4").copy(), y, z)
        assert count == moved(y.__imul__, z)[1] == moved(y.reshard, reordered)[1] == 0
        assert_same(result, np.where(values > 0, values**2, -values).astype("f4"))


def test_ordinary_arrays_reach_each_device_once_and_come_back_once(actors):
    for values, index_map, _ in random_pairs(actors, 15):
        with arrays.count_traffic() as traffic:
            distributed_array(values, index_map).get()
        assert traffic == Traffic(0, 4 * lacking(index_map, {}, values.shape), values.nbytes)


def test_reductions_and_leaving_replica_move_nothing(actors):
    for values, index_map, _ in random_pairs(actors, 10):
        if not values.size:  # which has no maximum
            continue
        x = distributed_array(values, index_map)
        assert moved(lambda x: (x.sum(0).sum(), x.max(-1).max(), x.any(0)), x)[1] == 0
        assert moved(lambda x: (x.change_mode(SUM).sum(dtype="i4"), x.change_mode(MAX)), x)[1] == 0


def test_a_reduction_is_combined_when_it_is_needed(actors):
    total = distributed_array(VALUES, split(SHAPE, actors)).sum(axis=0)
    assert total.mode is SUM
    result, count = moved(total.change_mode, REPLICA)
    assert count == 2 * (4 - 1) * total.nbytes
    assert moved(np.negative, total)[1] == count
    assert moved(total.reshard, {actors[0]: ()})[1] == 3 * total.nbytes
    assert moved(total.reshard, split(12, actors))[1] == 3 * total.nbytes
    assert moved(distributed_array, total, split(12, actors))[1] == 3 * total.nbytes
    assert_same(result, VALUES.sum(axis=0))
    assert moved(np.mean, distributed_array(VALUES, split(SHAPE, actors)), 0)[1] == count


def test_what_could_differ_is_computed_once_and_only_its_copies_move(actors):
    blocks = split(SHAPE, actors)
    grown = arrays.with_halo(blocks, SHAPE)
    x, copies = distributed_array(VALUES, grown), 8 * lacking(grown, blocks, SHAPE)
    assert moved(lambda: np.sqrt(x * x / 3 + x**2).clip(0, 9))[1] == 0
    assert moved(np.exp, distributed_array(VALUES, blocks))[1] == 0
    assert moved(np.exp, x)[1] == copies
    made, count = moved(arrays.from_function, lambda i, j: i * 12.0 + j, SHAPE, grown)
    assert count == copies
    assert_same(made, VALUES)


def test_an_operand_moves_at_its_own_size_and_once(actors):
    x = distributed_array(VALUES, split(SHAPE, actors * 2))
    row = distributed_array(VALUES[0], {actors[0]: ()})
    assert moved(np.add, row, x)[1] == 3 * row.nbytes
    assert moved(np.clip, x, row, row)[1] == 3 * row.nbytes
    with arrays.count_traffic() as traffic:
        x += VALUES[0]
    assert traffic == Traffic(from_driver=4 * row.nbytes)


def test_views_move_nothing_and_get_fetches_only_them(actors):
    x = distributed_array(VALUES, split(SHAPE, actors))
    view, count = moved(lambda: x.T[::-2, None, 1:])
    assert count == moved(np.sqrt, view)[1] == moved(view.fill, 0)[1] == 0
    with arrays.count_traffic() as traffic:
        view.get()
    assert traffic == Traffic(to_driver=6 * 7 * 8)


@pytest.mark.parametrize(
    ("left", "right", "elements"),
    [
        (1, 0, 0),
        (0, None, 0),
        (None, 1, 0),
        (None, None, 0),
        (None, 0, 0),
        (0, 1, 3 * 12 * 4),  # the smaller operand goes to the three devices that lack each part
        (0, 0, 3 * 8 * 12 // 4),  # or the left one is cut the other way
    ],
)
def test_matmul_moves_only_what_is_not_together(actors, left, right, elements):
    a, b = (
        distributed_array(v, replicate(actors) if axis is None else split(v.shape, actors, axis))
        for v, axis in ((VALUES, left), (VALUES.T[:, :4], right))
    )
    product, count = moved(np.matmul, a, b)
    assert count == 8 * elements
    assert_same(product, VALUES @ VALUES.T[:, :4])


def heat(u):
    u[1:-1, 1:-1] += (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4 - u[1:-1, 1:-1]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("grid", [(4, 1), (1, 4), (2, 2)])
def test_a_stencil_moves_only_the_halos(actors, grid, is_compiled):
    blocks = split(SHAPE, actors, grid=grid)
    grown = arrays.with_halo(blocks, SHAPE)
    expected, step = VALUES**2, arrays.compile(heat) if is_compiled else heat
    u = distributed_array(expected, grown)
    halos = sum(
        (mask_of(grown, d, SHAPE) & ~mask_of(blocks, d, SHAPE))[1:-1, 1:-1].sum() for d in actors
    )
    for _ in range(2):
        assert moved(step, u)[1] == 8 * halos
        heat(expected)
    assert_same(u, expected)


def test_arrays_are_made_on_their_devices(actors):
    index_map = arrays.with_halo(blocks := split(SHAPE, actors), SHAPE)
    for make, expected in [
        (lambda: arrays.zeros(SHAPE, index_map), np.zeros(SHAPE)),
        (lambda: arrays.full(SHAPE, 3, index_map, mode=SUM), np.full(SHAPE, 3)),
        (lambda: np.ones_like(arrays.ones(SHAPE, index_map)), np.ones(SHAPE)),
        (lambda: arrays.from_function(lambda i, j: i * 12.0 + j, SHAPE, blocks), VALUES),
    ]:
        array, count = moved(make)
        assert count == 0
        assert_same(array, expected)


LARGER_THAN_THE_DRIVER = """
    from pathlib import Path
    import numpy as np
    from tensorwire import arrays

    def work(rows, columns):
        shape, devices = (rows, columns), [0, 1]
        x = arrays.from_function(lambda i, j: i + 0.5 * j, shape, arrays.split(shape, devices))
        x *= 2
        x = x.reshard(arrays.split(shape, devices, axis=1))
        expected = rows * (rows - 1 + np.arange(columns))
        np.testing.assert_array_equal(x.sum(axis=0).get(), expected)
        assert x.max().item() == 2 * (rows - 1) + columns - 1
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    before = work(4, 4)
    print(work(8192, 6144) - before)
    arrays.stop_workers()
"""


@pytest.mark.long
def test_an_array_need_not_fit_in_the_driver(local_cluster, tmp_path):
    program = scripts.write(tmp_path, scripts.joining(local_cluster), LARGER_THAN_THE_DRIVER)
    growth, array_bytes = int(scripts.run(program).split()[-1]), 384 << 20
    assert growth < array_bytes / 16
