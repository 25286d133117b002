"""The allreduce and the reductions that the C core makes, beside the long way and NumPy."""

import itertools
from functools import reduce

import numpy as np
import pytest

from tensorwire.channels import ReduceOp
from tensorwire.channels.communicators.host.communicator import HostCommunicator
from tensorwire.channels.communicators.host.reduce import reducer_for

from .members import ONE_HOST, TWO_HOSTS, assert_raised, errors_of, on_each, on_kinds

torch = pytest.importorskip("torch")
UFUNCS = {"SUM": np.add, "AVG": np.add, "PRODUCT": np.multiply}
UFUNCS |= {"MAX": np.maximum, "MIN": np.minimum}
FORMS = (np.copy, torch.tensor, lambda values: values.repeat(2)[::2])


def inputs(size, count, dtype):
    """Floats include infinities, and NaNs whose bits differ from member to member."""
    random = np.random.default_rng(count)
    bits = random.integers(0, 256, (size, count * np.dtype(dtype).itemsize), np.uint8)
    if "int" in dtype:
        return bits.view(dtype)
    values = random.standard_normal((size, count)) * 10.0 ** random.integers(-3, 4, (size, count))
    values, kinds = values.astype(dtype), random.integers(0, 12, (size, count))
    values[kinds < 2], values[kinds == 2] = np.inf, -np.inf
    integer = f"u{values.itemsize}"
    values.view(integer)[kinds == 0] |= bits.view(integer)[kinds == 0] | 1
    return values


def expected(given, op):
    with np.errstate(all="ignore"):
        total = reduce(UFUNCS[op], given.astype("f4") if given.dtype == "f2" else given)
        return (total / len(given) if op == "AVG" else total).astype(given.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_the_cores_reductions_are_numpys_at_any_length_and_alignment(dtype):
    ops = [op for op in UFUNCS if op != "AVG" or "float" in dtype]
    for op, size, count in itertools.product(ops, (1, 2, 3), (0, 1, 15, 16, 35, 1001)):
        given, results = inputs(size, count, dtype), set()
        for index, offset in itertools.product(range(size), (0, 1)):
            space = np.frombuffer(bytearray(bytes(offset) + given.tobytes()), dtype, offset=offset)
            parts = list(space.reshape(size, count))
            reducer_for(dtype, ReduceOp[op])(parts[index], parts)
            results.add(parts[index].tobytes())
        (result,) = results
        np.testing.assert_array_equal(np.frombuffer(result, dtype), expected(given, op))


@pytest.mark.parametrize("op", UFUNCS)
def test_every_bfloat16_is_rounded_as_torch_rounds_it(op):
    def widened(bits):
        return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16).float().numpy()

    random = np.random.default_rng(0)
    given = np.stack([random.permutation(1 << 16)[:-3].astype(np.uint16) for _ in range(3)])
    given[1, ::2] = given[0, ::2] ^ random.integers(0, 512, len(given[0, ::2]), np.uint16)
    for parts in (given[:2], given):
        result = np.empty_like(parts[0])
        reducer_for("bfloat16", ReduceOp[op])(result, list(parts))
        rounded = torch.from_numpy(expected(widened(parts), op)).bfloat16().float().numpy()
        np.testing.assert_array_equal(widened(result), rounded)


def test_a_reducer_refuses_parts_that_do_not_fit():
    reducer, out = reducer_for("float64", ReduceOp.SUM), np.zeros(4)
    for parts in ([], [np.ones(4), np.ones(3)], [np.ones(4), np.ones(8)[::2]]):
        with pytest.raises(ValueError):
            reducer(out, parts)
    assert not out.any()


@on_kinds(ONE_HOST, TWO_HOSTS)
@pytest.mark.parametrize(
    ("size", "counts"), [(2, (1, 1001, 70_001)), (3, (1, 1001, 70_001)), (9, (35,))]
)
def test_members_get_the_same_bits_whichever_way_each_takes(kind, size, counts):
    cases = itertools.product(counts, ("float32", "float16"), ("SUM", "AVG", "MAX"))
    cases = [(inputs(size, count, dtype), op) for count, dtype, op in cases]

    def run(member, rank):
        results = []
        for turn, (given, op) in enumerate(cases):
            source = FORMS[(rank + turn) % 3](given[rank])
            target = FORMS[turn // 3 % 3](given[0]) if rank % 2 else source
            member.allreduce(source, target, ReduceOp[op])
            results.append(np.asarray(target))
        return results

    with kind.group(size) as members:
        for (given, op), *results in zip(cases, *on_each(members, run), strict=True):
            assert len({result.tobytes() for result in results}) == 1
            np.testing.assert_array_equal(results[0], expected(given, op))


@on_kinds(ONE_HOST)
def test_plain_arrays_of_many_kinds_in_turn_all_stay_in_the_core(kind, monkeypatch):
    def run(member, rank):
        for count, dtype, op, form in 2 * list(cases):
            given = np.arange(3 * count, dtype=dtype).reshape(3, count)
            source, target = form(given[rank]), form(given[0])
            member.allreduce(source, target if count % 2 else source, ReduceOp[op])
            assert (np.asarray(target if count % 2 else source) == expected(given, op)).all()

    cases = list(itertools.product(range(1, 9), ("f4", "u1", "f2"), ("SUM", "MIN"), FORMS[:2]))
    monkeypatch.delattr(HostCommunicator, "_run")
    with kind.group(3) as members:
        on_each(members, run)


@on_kinds(ONE_HOST)
def test_the_core_and_the_long_way_find_that_they_disagree(kind):
    def run(member, rank):
        array = FORMS[rank](np.ones(4, "f4" if rank < 2 else "i4"))
        member.allreduce(array, array)

    with kind.group(3) as members:
        for error in errors_of(members, run):
            assert_raised(error, ValueError, "4 elements of float32")
            assert_raised(error, ValueError, "4 elements of int32")
