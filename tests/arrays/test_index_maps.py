"""Index maps as users write them, and the helpers that make them."""

import random
import re

import numpy as np
import pytest

from tensorwire.arrays import (
    distributed_array,
    make_2d_index_map,
    replicate,
    split,
    with_halo,
    zeros,
)

from .chains import assert_same

S = np.s_


def held(index_map, values):
    return {key: [values[index].tolist() for index in own] for key, own in index_map.items()}


@pytest.mark.parametrize("axis", [0, 1, -1, np.int64(1)])
@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_split_is_numpys_array_split(axis, count):
    values = np.arange(35).reshape(5, 7)
    parts = np.array_split(values, count, axis)
    expected = {n: [part.tolist()] for n, part in enumerate(parts) if part.size}
    assert held(split(values.shape, range(count), axis), values) == expected


def test_split_into_a_grid_with_a_device_twice():
    values = np.arange(6).reshape(2, 3)
    expected = {"a": [[[0, 1]], [[5]]], "b": [[[2]]], "c": [[[3, 4]]]}
    assert held(split([2, 3], "abca", grid=(2, 2)), values) == expected


def test_halos_stop_at_the_edges():
    grid = split((4, 6), "abcd", grid=(2, 2))
    assert with_halo(grid, (4, 6))["b"] == [S[0:3:1, 2:6:1]]
    assert with_halo(grid, (4, 6), (0, 2))["c"] == [S[2:4:1, 0:5:1]]
    assert with_halo(grid, (4, 6), np.int8(9))["d"] == [S[0:4:1, 0:6:1]]
    assert with_halo(grid, (4, 6), 0) == grid


def test_make_2d_index_map():
    assert make_2d_index_map([0, 2, 3], np.array([0, 1, 4]), [[{0}, {0, 1}], [1, [2]]]) == {
        0: [S[0:2, 0:1], S[0:2, 1:4]],
        1: [S[0:2, 1:4], S[2:3, 0:1]],
        2: [S[2:3, 1:4]],
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split(4, []), "no device"),
        (lambda: split(4, "ab", 1), "axis 1 is out of bounds"),
        (lambda: split(-4, "ab"), "negative length"),
        (lambda: split((4, 4), "abc", grid=(2, 2)), "does not fit 3 devices"),
        (lambda: split((4, 4), "ab", 1, grid=2), "not both"),
        (lambda: with_halo({0: ()}, (4, 4), -1), "width must be a count"),
        (lambda: with_halo({0: ()}, (4, 4), (1,)), "each of 2 axes"),
        (lambda: with_halo({0: S[::2]}, 4), "strided"),
        (lambda: make_2d_index_map([1, 2], [0, 1], [[0]]), "i_partitions must start at 0"),
        (lambda: make_2d_index_map([0, 1], [0, 2, 2], [[0, 0]]), "j_partitions must"),
        (lambda: make_2d_index_map([0, 1], [0, 1, 2], [[0]]), "1 rows of 2 blocks"),
    ],
)
def test_helpers_refuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("index_map", "error", "message"),
    [
        ({0: S[:2], 1: S[3:]}, ValueError, "no device holds [2:3, 0:4], 4 of"),
        ({0: S[:, ::2]}, ValueError, "no device holds [0:6, 1:2] and 1 other region(s), 12 of"),
        ({0: S[::2], 1: 5}, ValueError, "no device holds [1:4:2, 0:4]"),
        ({0: []}, ValueError, "no device holds [0:6, 0:4]"),
        ({0: [(), S[3:1]]}, ValueError, "selects nothing on axis 0"),
        ({0: S[::-1]}, ValueError, "step on axis 0 is negative"),
        ({0: S[::0]}, ValueError, "step cannot be zero"),
        ({0: S[:, 4]}, IndexError, "index 4 is outside axis 1"),
        ({0: S[:, :, :]}, IndexError, "3 indices"),
        ({0: None}, IndexError, "None cannot"),
        ({0: 1.0}, IndexError, "not float"),
        ({0: S[:1.5]}, TypeError, "index_map gives device 0"),
        ({}, ValueError, "names no device"),
        ([()], TypeError, "it is a list"),
        ({"left": ()}, TypeError, "a device is an actor's handle or an integer"),
        ({-1: ()}, ValueError, "cannot be negative"),
    ],
)
def test_bad_maps_are_refused(index_map, error, message):
    with pytest.raises(error, match=re.escape(message)):
        zeros((6, 4), index_map)


def test_a_gap_is_counted_exactly():
    rng = random.Random(0)
    for _ in range(200):
        indices = [
            tuple(slice(rng.randrange(1, n), None, rng.randint(1, 4)) for n in (9, 11))
            for _ in range(rng.choice([2, 30]))
        ]
        is_gap = np.ones((9, 11), bool)
        for index in indices:
            is_gap[index] = False
        with pytest.raises(ValueError, match=f", {is_gap.sum()} of the elements"):
            zeros((9, 11), {0: indices})


def test_indices_are_padded_sorted_and_keep_their_axis(actors):
    a, b = actors[:2]
    values = np.arange(12).reshape(4, 3)
    array = distributed_array(values, {a: [-1, np.int64(0)], b: S[np.int8(1) : -1, ...]})
    assert array.index_map == {a: [S[0:1:1, 0:3:1], S[3:4:1, 0:3:1]], b: [S[1:3:1, 0:3:1]]}
    assert array.devices == [a, b]
    assert_same(array, values)


def test_the_helpers_maps_are_accepted(actors):
    values = np.arange(20.0).reshape(4, 5)
    a, b = actors[:2]
    for index_map in (
        replicate(actors),
        with_halo(split(values.shape, actors, grid=(2, 2)), values.shape),
        make_2d_index_map([0, 1, 4], [0, 5], [[{a, b}], [{b}]]),
    ):
        array = distributed_array(values, index_map)
        assert held(array.index_map, values) == held(index_map, values)
        assert_same(array, values)
    assert_same(zeros((0, 3), split((0, 3), actors)), np.zeros((0, 3)))
