"""GlooCommunicator keeps the contract, and gives CPUCommunicator's results."""

import itertools
from multiprocessing import resource_tracker

import numpy as np
import pytest

from tensorwire.channels import GlooCommunicator, ReduceOp
from tensorwire.channels.communicators.gloo.link import INLINE_BYTES
from tensorwire.channels.testing.conformance import check_communicator, conformance_checks
from tests.support import leaks

from . import cpu_members
from .cpu_members import on_each
from .gloo_members import LARGE, group, on_loopback  # noqa: F401

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module", autouse=True)
def _resource_tracker():
    """multiprocessing keeps a pipe from its first child on, which is no test's leak."""
    resource_tracker.ensure_running()


def test_it_conforms_for_torch_and_numpy():
    passed = check_communicator(
        GlooCommunicator, world_size=3, libraries=("torch", "numpy"), peer_death=True
    )
    assert passed == list(conformance_checks())


@pytest.mark.parametrize("size", [2, 3])
def test_reductions_give_the_very_bytes_that_shared_memory_gives(size):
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

    with group(size) as ours, cpu_members.group(size) as reference:
        is_same = on_each(ours, run) == on_each(reference, run)  # too long to print
        assert is_same


def test_messages_on_either_side_of_every_threshold_arrive_in_order():
    sizes = [n + step for n in (1, INLINE_BYTES, 1 << 20) for step in (-1, 0, 1)] * 3

    def run(member, rank):
        for number, size in enumerate(sizes):
            member.send(np.full(size, number + rank, "u1"), 1 - rank)
            received = member.recv(size, "u1", 1 - rank)
            assert received.flags.writeable and (received == number + 1 - rank).all()

    with group(2) as members:
        on_each(members, run)


def test_a_one_way_stream_keeps_only_a_bounded_backlog():
    def run(member, rank):
        for number in range(3000):
            if rank:
                assert member.recv((), "i8", 0) == number
            else:
                member.send(np.array(number), 1)

    with group(2) as members:
        on_each(members, run)
        leaks.eventually(lambda: len(members[0]._group.peers[1].link._unconfirmed) < 200)


@pytest.mark.parametrize("count", [4, LARGE])
def test_buffers_may_overlap(count):
    def run(member, rank):
        memory = np.arange(3 * count + 1.0) + rank
        member.allgather(memory[1 : count + 1], memory[:-1])
        return memory[:-1]

    expected = np.concatenate([np.arange(1.0, count + 1) + rank for rank in range(3)])
    with group(3) as members:
        assert all((found == expected).all() for found in on_each(members, run))
