"""Index arithmetic against brute force."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from tensorwire.arrays.plan.layout import Cell, Layout
from tensorwire.arrays.plan.windows import open_window
from tensorwire.channels import regions

from .random_arrays import random_key, random_shape

RANGES = [
    range(start, stop, step)
    for start in range(6)
    for stop in (*range(start + 1, 9), 25, 40)
    for step in (1, 2, 3, 4, 6, 7)
]


def points(*several):
    return Counter(point for region in several for point in itertools.product(*region))


def random_region(rng, shape):
    starts = [rng.randrange(length) for length in shape]
    return tuple(
        range(start, rng.randint(start + 1, length), rng.choice([1, 1, 2, 3, 5]))
        for start, length in zip(starts, shape, strict=True)
    )


def cases(count, most):
    rng = random.Random(most)
    for _ in range(count):
        shape = rng.choice([(), (90,), (12, 12), (5, 6, 7)])
        yield rng, shape, [random_region(rng, shape) for _ in range(rng.randint(most // 2, most))]


def test_meet_and_positions():
    for first, second in itertools.product(RANGES, RANGES):
        common = regions.meet(first, second)
        assert list(common) == sorted(set(first) & set(second))
        for inner, outer in itertools.product((common, common[::-1]), (first, first[::-1])):
            if inner:
                found = regions.positions(inner, outer)
                assert list(found) == [outer.index(number) for number in inner]
                assert outer[regions.as_slice(found)] == inner


def test_meet_with_large_coprime_steps():
    first, second = range(5, 10**7, 997), range(11, 10**7, 1009)
    assert list(regions.meet(first, second)) == sorted(set(first) & set(second))


def test_intersect_and_without():
    for _, _, (first, second, *_) in cases(1500, 4):
        common = regions.intersect(first, second)
        if common is None:
            assert not points(first) & points(second)
            continue
        assert points(common) == points(first) & points(second)
        rest = regions.without(first, common)
        assert all(map(all, rest))
        assert points(common, *rest) == points(first)


@pytest.mark.parametrize("most", [4, 60])
def test_cover_takes_each_element_from_its_first_offer(most):
    for rng, shape, offers in cases(100, most):
        wanted = rng.choice([regions.whole(shape), random_region(rng, shape)])
        taken, missing = regions.cover([wanted], list(enumerate(offers)))
        assert points(*missing, *(part for _, part in taken)) == points(wanted)
        first = {p: n for n, offer in reversed(list(enumerate(offers))) for p in points(offer)}
        assert all(first[point] == number for number, part in taken for point in points(part))
        assert not points(*missing).keys() & first.keys()
        assert regions.subtract([wanted], offers) == missing


def test_a_catalog_finds_all_overlaps_while_it_grows():
    for rng, shape, added in cases(25, 100):
        catalog, held = regions.Catalog(), []
        for region in added:
            catalog.regions.append(region)
            held.append(set(points(region)))
            asked = rng.choice([regions.whole(shape), *[random_region(rng, shape)] * 4])
            wanted = set(points(asked))
            found = [(n, set(points(part))) for n, part in catalog.overlapping(asked)]
            assert found == [(n, has & wanted) for n, has in enumerate(held) if has & wanted]


@pytest.mark.parametrize("chunks", [500, 1000])
def test_interleaved_chunks_are_not_compared_in_pairs(chunks, monkeypatch):
    compared, intersect = [], regions.intersect
    monkeypatch.setattr(regions, "intersect", lambda *both: compared.append(0) or intersect(*both))
    cells = [Cell(n % 4, (range(n, 10**7, chunks),)) for n in range(chunks)]
    layout = Layout((10**7,), cells)
    assert not regions.subtract([(range(10**7),)], (cell.region for cell in cells))
    assert not layout.has_overlaps
    assert layout.shares == [[cell.region] for cell in cells]
    assert 0 < len(compared) < 10 * chunks


@pytest.mark.parametrize("most", [2, 6, 40])
def test_layouts_count_each_element_once(most):
    for rng, shape, held in cases(60, most):
        held += rng.sample(held, len(held) // 2)
        layout = Layout(shape, [Cell(rng.randrange(3), region) for region in held])
        each = [set(points(region)) for region in held]
        assert layout.has_overlaps == (max(points(*held).values()) > 1)
        for number, own in enumerate(each):
            assert points(*layout.firsts[number]) == Counter(own.difference(*each[:number]))
            assert points(*layout.lasts[number]) == Counter(own.difference(*each[number + 1 :]))
            assert points(*layout.shares[number]).keys() <= own
            found = {n: set(points(part)) for n, part in layout.overlapping(held[number])}
            assert found == {n: own & other for n, other in enumerate(each) if own & other}
        assert points(*itertools.chain(*layout.shares)) == Counter(set().union(*each))


def test_devices_that_hold_the_same_region_share_it_evenly():
    layout = Layout((2, 10), [Cell(device, (range(2), range(10))) for device in range(4)])
    assert [sum(map(regions.size_of, own)) for own in layout.shares] == [6, 6, 4, 4]


def shown(window, base):
    index, order = window.as_steps(base.shape)
    view = base if index is None else base[index]
    return view if order is None else view.transpose(order)


def test_windows_show_what_numpys_views_do():
    rng = random.Random(0)
    for _ in range(3000):
        shape = random_shape(rng)
        view = base = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        window = open_window(shape)
        for _ in range(rng.randint(1, 3)):
            key = random_key(rng, view.shape)
            order = rng.sample(range(view[key].ndim), view[key].ndim)
            view, window = view[key].transpose(order), window.select(key).transpose(order)
            assert window.shape == view.shape
        if view.size:
            assert np.array_equal(shown(window, base), view)
            part = random_region(rng, view.shape)
            assert np.array_equal(shown(window.part(part), base), view[regions.as_index(part)])
        if base.size:
            held = random_region(rng, shape)
            chunk, seen = base[(*regions.as_index(held), ...)], window.onto(held)
            common = np.intersect1d(chunk, view)
            assert (seen is None) == (not common.size)
            if seen is not None:
                assert all(axis.step > 0 for axis in seen[0])
                assert regions.size_of(seen[0]) == common.size
                assert np.array_equal(shown(seen[1], chunk), view[regions.as_index(seen[0])])
