"""What a host group's calls give, for each algorithm, dtype and arrangement of buffers."""

import itertools
import os
import warnings
from functools import reduce

import numpy as np
import pytest

from tensorwire.channels.communicators import ndarrays
from tensorwire.channels.communicators.host.buffers import read
from tensorwire.channels.communicators.host.reduce import reducer_for
from tensorwire.channels.platform.reduce_op import ReduceOp
from tensorwire.channels.transport.shm import memory
from tests.support import leaks, scripts

from .members import GLOO, ONE_HOST, TWO_HOSTS, on_each, on_kinds

torch = pytest.importorskip("torch")
SUM = ReduceOp.SUM
#: Elements for each member: nothing, one round, two phases, and many rounds with a ragged end.
COUNTS = (0, 1, 1000, 20_001, 200_003)


def inputs(size, count):
    """Of mixed magnitudes, so that a sum in another order has other bits."""
    random = np.random.default_rng(count)
    scales = 10.0 ** random.integers(-3, 4, (size, count))
    return (random.standard_normal((size, count)) * scales).astype(np.float32)


def same_bits(found, expected):
    return found.tobytes() == np.asarray(expected).tobytes()


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(5, marks=pytest.mark.long)])
@pytest.mark.parametrize("in_place", [False, True])
def test_every_collective_is_exact_in_rank_order(kind, size, in_place):
    def check(member, rank):
        for count in COUNTS:
            given = inputs(size, count * size)
            total, own = reduce(np.add, given), slice(rank * count, (rank + 1) * count)
            root, whole = size - 1, slice(None)
            calls = [
                (member.allreduce, (SUM,), whole, whole, total),
                (member.reduce, (SUM, root), whole, whole, total if rank == root else None),
                (member.broadcast, (root,), whole, whole, given[root]),
                (member.reducescatter, (SUM,), whole, own, total[own]),
                (member.alltoall, (), whole, whole, given[:, own]),
                (member.allgather, (), own, whole, given.reshape(size, size, count).diagonal().T),
            ]
            for call, options, sent, received, expected in calls:
                source = given[rank].copy()
                target = source if in_place else np.full_like(source, 7)
                before = target.copy()
                call(source[sent], target[received], *options)
                assert same_bits(target[received], before if expected is None else expected), call
                assert in_place or same_bits(source, given[rank])

    with kind.group(size) as members:
        on_each(members, check)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("count", [12, 300_000])
def test_buffers_may_overlap_in_any_way(kind, size, count):
    given = inputs(size, count)

    def check(member, rank):
        for start in (0, 2, 10):
            space = np.zeros(count + 10, np.float32)
            space[5:-5] = given[rank]
            member.allreduce(space[5:-5], space[start : start + count], SUM)
            assert same_bits(space[start : start + count], reduce(np.add, given))
        for start in (0, 1, count):
            space = np.zeros(count * size, np.float32)
            space[start : start + count] = given[rank]
            member.allgather(space[start : start + count], space)
            assert same_bits(space, given)

    with kind.group(size) as members:
        on_each(members, check)


def test_any_layout_and_library_on_either_side(kind):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)

    def forms():
        with torch.inference_mode():
            inferred, strided = torch.tensor(values), torch.tensor(values.T.copy()).T
        negated = torch.complex(torch.tensor(values), -torch.tensor(values)).conj().imag
        unaligned = np.frombuffer(bytearray(97), np.float32, offset=1).reshape(4, 6)
        unaligned[...] = values
        return [
            *(
                np.asfortranarray(values),
                values.astype(">f4"),
                values[::-1].copy()[::-1],
                unaligned,
            ),
            *(torch.tensor(values, requires_grad=True), torch.nn.Parameter(torch.tensor(values))),
            *(inferred, strided, negated, torch.tensor(values.repeat(2, 1))[:, ::2]),
        ]

    def elements(array):
        return ndarrays.to_numpy(array).tolist()

    def check(member, rank):
        for source in forms():
            for target in forms():
                member.allreduce(source, target, SUM)
                assert (elements(source), elements(target)) == (
                    values.tolist(),
                    (2 * values).tolist(),
                )
            member.allreduce(source, source, SUM)
            member.send(source, 1 - rank)
            target = forms()[rank * 7]
            assert member.recv((4, 6), torch.float32, 1 - rank, lambda *_, t=target: t) is target
            assert elements(target) == (2 * values).tolist()
        scalar = torch.tensor(rank + 1.0)
        member.allreduce(scalar, scalar, "sum")
        assert scalar.item() == 3

    with kind.group(2) as members:
        on_each(members, check)


@on_kinds(TWO_HOSTS, GLOO)
@pytest.mark.parametrize("size", [2, 3])
def test_reductions_give_the_very_bytes_that_shared_memory_gives(kind, size):
    dtypes = (torch.bool, torch.int8, torch.uint16, torch.bfloat16, torch.float32)
    dtypes += (torch.float8_e4m3fn, torch.complex64)

    def run(member, rank):
        results, generator = [], torch.Generator().manual_seed(rank)
        for dtype, op, count in itertools.product(dtypes, ReduceOp, (7, 100_003)):
            source = (torch.rand(count, generator=generator) * 100).floor_().to(dtype)
            try:
                member.allreduce(source, source, op)
                results.append(source.view(torch.uint8).numpy().tobytes())
            except ValueError as error:
                results.append(str(error))
        return results

    with kind.group(size) as ours, ONE_HOST.group(size) as reference:
        is_same = on_each(ours, run) == on_each(reference, run)  # too long to print
        assert is_same


def test_messages_on_either_side_of_every_threshold_arrive_in_order(kind):
    sizes = [0, 1, *range((64 << 10) - 48, (64 << 10) + 2), 1 << 20, 0, 1]

    def run(member, rank):
        for number, size in enumerate(sizes):
            member.send(np.full(size, number + rank, "u1"), 1 - rank)
            received = member.recv(size, "u1", 1 - rank)
            assert received.flags.writeable and (received == number + 1 - rank).all()

    with kind.group(2) as members:
        on_each(members, run)


@on_kinds(TWO_HOSTS, GLOO)
def test_an_array_of_several_rounds_over_the_network(kind):
    given = inputs(3, 3_300_001)
    expected = reduce(np.add, given)
    with kind.group(3) as members:
        on_each(members, lambda member, rank: member.allreduce(given[rank], given[rank], SUM))
    assert all(same_bits(found, expected) for found in given)


def test_every_dtype_moves(kind):
    names = {str(d) for d in vars(torch).values() if isinstance(d, torch.dtype)}
    dtypes = [getattr(torch, name[6:]) for name in sorted(names) if not name.startswith("torch.q")]
    raw = torch.arange(64, dtype=torch.uint8) % 2
    with kind.group(2) as (first, second), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that some are experimental
        for dtype in dtypes:
            first.send(raw.view(dtype), 1)
            got = second.recv((64 // dtype.itemsize,), dtype, 0)
            assert got.dtype == dtype and torch.equal(got.view(torch.uint8), raw)
        for dtype in ("M8[s]", "m8[ns]", "S3", "U2", "g", "?"):
            value = np.array([1, 0, 25]).astype(dtype)
            first.send(value, 1)
            assert second.recv((3,), value.dtype, 0).tolist() == value.tolist()
            gathered = np.empty((2, 2, 3), value.dtype)
            on_each([first, second], lambda m, r, v=value, g=gathered: m.allgather(v, g[r]))
            assert (gathered == value).all()


@pytest.mark.parametrize(
    ("dtype", "op", "parts", "expected"),
    [
        ("bool", "SUM", [[1, 0, 0], [1, 1, 0]], [1, 1, 0]),
        ("bool", "PRODUCT", [[1, 0, 0], [1, 1, 0]], [1, 0, 0]),
        ("int8", "SUM", [[127], [1]], [-128]),
        (
            "int8",
            "AVG",
            [[127, -128, -1, -3], [127, -127, 0, -3], [126, -128, 0, 0]],
            [126, -127, 0, -2],
        ),
        ("uint64", "AVG", [[2**63 + 2], [2**62]], [2**62 + 2**61 + 1]),
        ("uint32", "MAX", [[2**32 - 1], [1]], [2**32 - 1]),
        ("float16", "SUM", [[2048, 6e4], [1, 6e4], [1, 0]], [2050, np.inf]),
        ("float16", "AVG", [[6e4], [6e4]], [6e4]),
        ("bfloat16", "SUM", [[256], [1], [1]], [258]),
        ("float8_e4m3fn", "SUM", [[16], [1], [1]], [18]),
        ("float32", "MAX", [[np.nan, 1], [1, np.nan], [2, 2]], [np.nan, np.nan]),
        ("bfloat16", "MIN", [[np.nan, 1], [1, np.nan]], [np.nan, np.nan]),
        ("float32", "SUM", [[3e38, np.inf], [3e38, -np.inf]], [np.inf, np.nan]),
        ("complex64", "AVG", [[complex(np.inf, 1)], [1 + 2j]], [complex(np.inf, 1.5)]),
        ("complex128", "PRODUCT", [[1 + 2j], [3j], [2]], [-12 + 6j]),
        ("complex32", "PRODUCT", [[1 + 2j], [3j]], [-6 + 3j]),
    ],
)
@pytest.mark.filterwarnings(
    "ignore:ComplexHalf", "error::RuntimeWarning", "error::DeprecationWarning"
)
def test_reductions_at_the_edges_of_their_dtypes(dtype, op, parts, expected):
    def tensor(values):
        exact = torch.tensor(values * 20_000, dtype=torch.uint64 if dtype == "uint64" else None)
        return exact.to(getattr(torch, dtype))

    def numbers(array):
        return repr(array[-len(expected) :].tolist()), repr(array[: len(expected)].tolist())

    for index in range(len(parts)):
        tensors = [tensor(part) for part in parts]
        elements = [read(each)[0] for each in tensors]
        with np.errstate(all="raise"):
            reducer_for(dtype, ReduceOp[op])(elements[index], elements)
        assert numbers(tensors[index]) == numbers(tensor(expected))


def test_bad_arguments_raise_before_anything_is_sent():
    good, frozen, freed = np.ones(4), np.ones(4), torch.ones(8, dtype=torch.float64)[4:]
    frozen.flags.writeable = False
    freed.untyped_storage().resize_(0)
    with ONE_HOST.group(2) as (member, peer):
        for kind, words, call, *arguments in [
            (TypeError, "list", member.allreduce, [1.0], good, SUM),
            (TypeError, "sparse", member.send, torch.eye(2).to_sparse(), 1),
            (TypeError, "meta", member.send, torch.ones(2, device="meta"), 1),
            (TypeError, "mask", member.send, np.ma.ones(2), 1),
            (TypeError, "object", member.send, np.array([None]), 1),
            (ValueError, "freed", member.allreduce, freed, good, SUM),
            (ValueError, "freed", member.allreduce, good, freed, SUM),
            (ValueError, "read-only", member.allreduce, good, frozen, SUM),
            (ValueError, "expanded", member.broadcast, None, torch.ones(1).expand(4), 1),
            (ValueError, "4 elements of float64", member.allreduce, good, np.ones(4, "i8"), SUM),
            (ValueError, "8 elements", member.allgather, good, good),
            (ValueError, "equally", member.alltoall, good[:3], good[:3]),
            (ValueError, "equally", member.reducescatter, good[:3], good[:1], SUM),
            (ValueError, "no meaning", member.allreduce, good > 0, good > 0, ReduceOp.AVG),
            (ValueError, "op must", member.allreduce, good, good, 0),
            (ValueError, "root", member.broadcast, good, good, 2),
            (ValueError, "itself", member.send, good, 0),
            (ValueError, "negative", member.recv, (-1,), "float64", 1),
            (TypeError, "shape", member.recv, (1.5,), "float64", 1),
            (ValueError, "allocator", member.recv, (2,), "float64", 1, lambda *_: good),
        ]:
            with pytest.raises(kind, match=words):
                call(*arguments)
        totals = np.zeros((2, 4))
        on_each([member, peer], lambda m, rank: m.allreduce(frozen, totals[rank], SUM))
        assert (totals == 2).all()


def test_sends_are_snapshots_that_pass_collectives_and_outlive_the_group(kind):
    value = np.zeros(1 << 18)
    with kind.group(2) as (first, second):
        for number in range(3):
            value[:] = number
            first.send(value, 1)
        on_each([first, second], lambda member, _: member.allreduce(np.ones(1), np.ones(1), SUM))
        first.destroy()
        held = [second.recv((512, 512), dtype, 0) for dtype in (torch.float64, "f8", np.float64)]
    assert [type(array) for array in held] == [torch.Tensor, np.ndarray, np.ndarray]
    held[0] += 5
    assert [float(array.mean()) for array in held] == [5, 1, 2]


def test_a_large_collective_takes_little_shared_memory_and_returns_it(monkeypatch):
    before = leaks.shared_bytes([os.getpid()])
    with ONE_HOST.group(3) as members:
        idle = leaks.shared_bytes([os.getpid()])
        on_each(members, lambda member, _: member.allreduce(a := np.ones(4 << 20), a, SUM))
        assert idle - before < 1 << 20
        assert 0 < leaks.shared_bytes([os.getpid()]) - idle < 8 << 20
        monkeypatch.setattr(memory, "IDLE_SECONDS", 0.0)
        leaks.eventually(lambda: leaks.shared_bytes([os.getpid()]) - idle < 64 << 10)


def test_a_results_memory_is_used_again_only_when_no_view_is_left(monkeypatch):
    def is_mapped(address):
        with open("/proc/self/maps") as maps:
            ranges = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in maps]
        return any(start <= address < stop for start, stop in ranges)

    like = torch.ones(1, dtype=torch.bfloat16)
    with ONE_HOST.group(1) as (member,):
        result = member.allocate(like, (1024, 32768)).fill_(3)
        assert (result.shape, result.dtype) == (
            (1024, 32768),
            like.dtype,
        ) and result.is_contiguous()
        address, view = result.data_ptr(), result[1]
        del result
        other = member.allocate(np.ones(1), (8 << 20,))
        other[:] = 0
        assert (view == 3).all()
        del view
        assert member.allocate(like, (32 << 20,)).data_ptr() == address
        monkeypatch.setattr(memory, "IDLE_SECONDS", 0.0)
        leaks.eventually(lambda: not is_mapped(address + (32 << 20)))
    assert not other.any()


def test_numpy_needs_no_torch():
    program = """if True:
        import sys, threading
        import numpy as np
        from tensorwire.channels.communicators.cpu.communicator import CPUCommunicator

        def run(rank):
            member, array = CPUCommunicator(3, comm_id, rank), np.array([2048 ** (not rank)], "f2")
            member.allreduce(array, array)
            totals.append(array.item())
            member.destroy()

        comm_id, totals = CPUCommunicator.generate_communicator_id(), []
        threads = [threading.Thread(target=run, args=(rank,)) for rank in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(totals, "torch" in sys.modules)
    """
    assert scripts.run("-c", program) == "[2050.0, 2050.0, 2050.0] False\n"
