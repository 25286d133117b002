"""What is a view in NumPy is a view, and what is a value is a value."""

import operator
import random

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import PROD, REPLICA, SUM, distributed_array, replicate, split

from .chains import assert_same, assert_same_kind
from .programs import random_program, run
from .random_arrays import modes_for, random_index_map, random_values
from .test_properties import long

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")


def draw(seed, actors, may_raise):
    rng, first, spread = random.Random(seed), {}, {}
    dtype = np.dtype(rng.choice(["i8", "f8", "c16"]))
    for name, ndim in (("a", 1), ("b", 2)):
        values = first[name] = random_values(rng, [rng.randint(2, 5) for _ in range(ndim)], dtype)
        mode = rng.choice([REPLICA, SUM] if dtype.kind == "c" else [REPLICA, *modes_for(dtype)])
        spread[name] = distributed_array(values, random_index_map(rng, values.shape, actors), mode)
    program = random_program(rng, first, 10, may_raise)
    print(f"# seed {seed}, {dtype}", *program, sep="\n")
    return first, spread, program


def assert_all_same(names, expected):
    assert names.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(names[name], values)


def change_each(names, expected):
    """So that any memory that two of them share shows."""
    program = [f"{name} += {100 << number}" for number, name in enumerate(expected)]
    (names, raised), (expected, expected_to_raise) = run(program, names), run(program, expected)
    assert raised == expected_to_raise
    assert_all_same(names, expected)
    for name, values in expected.items():
        assert_same_kind(names[name], values)


def check_one_by_one(seed, actors):
    first, spread, program = draw(seed, actors, may_raise=True)
    (names, raised), (expected, expected_to_raise) = run(program, spread), run(program, first)
    assert raised == expected_to_raise
    change_each(names, expected)


def check_compiled(seed, actors):
    first, spread, program = draw(seed, actors, may_raise=False)
    compiled = arrays.compile(lambda names: run(program, names)[0])
    try:
        for _ in range(2):
            names, expected = compiled(spread), run(program, first)[0]
            change_each(names, expected)
    finally:
        compiled.teardown()


@pytest.mark.parametrize("start", [0, *long(*range(12, 120, 12))])
def test_programs_equal_numpys(actors, start):
    for seed in range(start, start + 12):
        check_one_by_one(seed, actors[:2])


@pytest.mark.parametrize("start", [1000, *long(1004, 1008, 1012)])
def test_compiled_programs_equal_numpys(actors, start):
    for seed in range(start, start + 4):
        check_compiled(seed, actors[:2])


def test_an_element_is_a_value(actors):
    a = distributed_array([1, 2, 3, 4], split(4, actors[:2]))
    a[0], a[3] = a[3], a[0]
    total = first = a[0]
    for element in a[1:]:
        total += element / 2
    assert_same(a, [4, 2, 3, 1])
    assert (first.item(), total.item()) == (4, 7.0)
    a[0, ...][...] = 9
    assert_same(a, [9, 2, 3, 1])
    for write in (lambda: first.fill(0), lambda: np.add(1, 1, out=first), lambda: a.sum(out=first)):
        with pytest.raises(TypeError, match="scalar, which cannot be written to"):
            write()


def test_a_record_is_a_view(actors):
    values = np.array([(1, 2.0), (3, 4.0)], "i4,f8")
    x = distributed_array(values, split(2, actors[:2]))
    records = x[0], values[0]
    x[0], values[0] = x[1], values[1]
    assert_same(*records)


def test_parts_that_cannot_be_views_refuse_writes(actors):
    x = distributed_array([1 + 2j, 3], replicate(actors[:2]), PROD)
    zeros = x.change_mode(REPLICA).real.imag
    for part, expected in [(x.real, [1.0, 3]), (x.imag, [2.0, 0]), (zeros, [0.0, 0])]:
        with pytest.raises(ValueError, match="read-only"):
            operator.iadd(part.T[::-1], 1)
        assert_same(operator.iadd(part.copy(), 1), np.add(expected, 1))


def test_a_mask_is_read_before_any_output_is_written(actors):
    mask, other = (distributed_array([one, False], split(2, actors[:2])) for one in (True, False))
    np.divmod([1, 1], 2, out=(mask, other), where=mask, casting="unsafe")
    assert (mask.get().tolist(), other.get().tolist()) == ([False, False], [True, False])
