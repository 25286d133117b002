"""Descriptions of arrays, copies between them, and the tables of dtypes and operations."""

from enum import Enum
from itertools import product

import numpy
import pytest

from tensorwire.channels.communicators import ndarrays
from tensorwire.channels.communicators.ndarrays import Reduction
from tensorwire.channels.platform.reduce_op import ReduceOp

torch = pytest.importorskip("torch")

MAKERS = {"numpy": numpy.array, "torch": torch.tensor}
LAYOUTS = {
    "plain": lambda x: x[:2, :3],
    "transposed": lambda x: x.T[:2, :3],
    "rows": lambda x: x[2:],
}


def test_the_three_libraries_describe_one_memory_alike():
    cupy = pytest.importorskip("cupy")
    host = numpy.zeros((4, 6), "int16")
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, 3)
    device = cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))
    arrays = {"numpy": host, "torch": torch.from_numpy(host), "cupy": device}
    for library, array in arrays.items():
        where = "cuda:3" if library == "cupy" else "cpu"
        expected = library, host.ctypes.data + 12, (3, 3), (4, 12), 9, "int16", 2, where
        assert ndarrays.describe(array[1:, ::2].T) == expected
        assert ndarrays.is_packed(array[1:]) and not ndarrays.is_packed(array.T)


@pytest.mark.parametrize(("to", "of"), list(product(MAKERS, repeat=2)))
def test_copy_between_libraries_and_layouts(to, of):
    values = numpy.arange(12).reshape(4, 3).tolist()
    for lay_to, lay_of in product(LAYOUTS.values(), repeat=2):
        whole, source = MAKERS[to]([[-1] * 3] * 4), lay_of(MAKERS[of](values))
        ndarrays.copy(lay_to(whole), source)
        assert lay_to(whole).tolist() == source.tolist()
        assert (whole == -1).sum() == 6


@pytest.mark.parametrize("library", MAKERS)
def test_copy_within_one_memory(library):
    square, line = MAKERS[library]([[1, 2], [3, 4]]), MAKERS[library]([1, 2, 3, 4])
    ndarrays.copy(square, square.T)
    ndarrays.copy(line[1:], line[:-1])
    assert (square.tolist(), line.tolist()) == ([[1, 3], [2, 4]], [1, 1, 2, 3])


def test_copy_from_awkward_sources():
    frozen = numpy.broadcast_to(numpy.float32(2), (2,))
    for source, expected in [
        (numpy.array([1, 2], ">f4"), [1, 2]),
        (numpy.array([1, 2], "f4")[::-1], [2, 1]),
        (frozen, [2, 2]),
        (torch.tensor([[1.0], [2.0]], requires_grad=True), [1, 2]),
        (torch.tensor([1j, 2j]).conj().imag, [-1, -2]),
    ]:
        for destination in (torch.zeros(2), numpy.zeros(2, "f4"), numpy.zeros(2, ">f4")):
            ndarrays.copy(destination, source)
            assert destination.tolist() == expected


def test_copy_into_parameters_and_inference_tensors():
    with torch.inference_mode():
        frozen = torch.zeros(())
    for destination in (frozen, torch.nn.Parameter(torch.zeros(()))):
        ndarrays.copy(destination, torch.ones(()))
        assert destination.item() == 1


def test_copy_refuses_a_misfit():
    with pytest.raises(ValueError, match="2 elements of float64 into 2 of float32"):
        ndarrays.copy(torch.zeros(2), numpy.zeros(2))
    with pytest.raises(ValueError, match="3 elements of float32 into 2"):
        ndarrays.copy(torch.zeros(2), torch.zeros(3))


def test_packed_copies_only_when_it_must():
    plain = torch.tensor([1j, 2])
    assert ndarrays.packed(plain) is plain
    lazy = ndarrays.packed(plain.conj())
    assert ndarrays.reinterpreted(lazy, "float32").tolist() == [0, -1, 2, 0]
    assert not ndarrays.packed(torch.ones(2, requires_grad=True)).requires_grad
    assert ndarrays.packed(numpy.array([1], ">i2")).tobytes() == numpy.int16(1).tobytes()


@pytest.mark.parametrize("shape", [(), (0, 2), (1, 1), (2, 3)])
def test_reinterpreted_covers_every_byte(shape):
    for array in (torch.zeros(shape), numpy.zeros(shape, "f4")):
        flat = ndarrays.reinterpreted(array, "uint8")
        flat[...] = 0x40
        assert flat.shape == (4 * numpy.prod(shape, dtype=int),)
        assert (array > 3).all()


def test_what_is_not_a_plain_array_is_refused():
    freed = torch.ones(8)
    part, strided = freed[4:], freed[1::2]
    freed.untyped_storage().resize_(0)
    for kind, match, value in [
        (TypeError, "not a list", [1]),
        (TypeError, "dense", torch.ones(2).to_sparse()),
        (TypeError, "meta device", torch.ones(2, device="meta")),
        (TypeError, "plain elements", numpy.array([None])),
        (TypeError, "mask", numpy.ma.array([1])),
        (ValueError, "storage freed", freed),
        (ValueError, "storage freed", part),
        (ValueError, "storage freed", strided),
    ]:
        with pytest.raises(kind, match=match):
            ndarrays.describe(ndarrays.packed(value))
    with pytest.raises(TypeError, match="numpy has no dtype bfloat16"):
        ndarrays.to_numpy(torch.ones(1, dtype=torch.bfloat16))


def test_operations_are_matched_by_name_and_never_by_number():
    other = Enum("ReduceOp", {"MIN": 2, "MAX": 3})
    for spelling in (other.MIN, torch.distributed.ReduceOp.MIN, "min", ReduceOp.MIN):
        assert ndarrays.as_reduce_op(spelling) is ReduceOp.MIN
    for wrong in (3, None, "median", torch.distributed.ReduceOp.BXOR):
        with pytest.raises(ValueError, match="must be a ReduceOp"):
            ndarrays.as_reduce_op(wrong)


def test_the_numbers_are_those_of_the_real_binding():
    nccl = pytest.importorskip("cupy.cuda.nccl")
    for name, number in ndarrays.NCCL_TYPES.items():
        assert getattr(nccl, f"NCCL_{name.upper()}") == number
    for op in ReduceOp:
        assert getattr(nccl, f"NCCL_{op.name[:4]}") == ndarrays.NCCL_OPS[op]


@pytest.mark.parametrize(
    ("dtype", "op", "expected"),
    [
        ("bfloat16", "AVG", ("view", "bfloat16", "AVG", False)),
        ("bool", "SUM", ("view", "uint8", "MAX", False)),
        ("bool", "PRODUCT", ("view", "uint8", "MIN", False)),
        ("int8", "AVG", ("convert", "int64", "SUM", True)),
        ("uint16", "MAX", ("convert", "int32", "MAX", False)),
        ("complex64", "SUM", ("view", "float32", "SUM", False)),
        ("complex64", "PRODUCT", ("gather", "complex64", "PRODUCT", False)),
        ("float8_e5m2", "MIN", ("convert", "float32", "MIN", False)),
        ("uint32", "SUM", ("view", "uint32", "SUM", False)),
        ("uint64", "AVG", ("view", "uint64", "AVG", False)),
    ],
)
def test_how_a_dtype_is_reduced(dtype, op, expected):
    method, carrier, real_op, divides = expected
    plan = Reduction(method, carrier, ReduceOp[real_op], divides)
    assert ndarrays.reduction_for(dtype, ReduceOp[op]) == plan


@pytest.mark.parametrize(("dtype", "op"), [("bool", "AVG"), ("complex64", "MAX"), ("<U3", "SUM")])
def test_a_reduction_without_meaning_is_refused(dtype, op):
    with pytest.raises(ValueError, match="has no meaning"):
        ndarrays.reduction_for(dtype, ReduceOp[op])


def test_outputs_are_refused_exactly_when_two_of_their_elements_meet():
    chance, numbers, verdicts = numpy.random.default_rng(0), numpy.arange(200), set()

    def view():
        shape, strides = chance.integers(0, 4, 3), 8 * chance.integers(-7, 8, 3)
        return numpy.lib.stride_tricks.as_strided(
            numbers[chance.integers(70, 130) :], shape, strides
        )

    def is_refused(check, *arguments):
        try:
            check(*arguments, "output")
        except ValueError:
            return True
        return False

    for _ in range(1000):
        one, other = view(), view()
        repeats, meets = len(set(one.flat)) < one.size, bool(set(one.flat) & set(other.flat))
        assert is_refused(ndarrays.check_not_expanded, one) == repeats
        assert is_refused(ndarrays.check_apart, [one, numpy.ones(2), other]) == meets
        verdicts.add((repeats, meets))
    assert len(verdicts) == 4
