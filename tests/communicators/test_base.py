"""The interface's defaults, on a communicator whose send waits for its receive."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import product

import numpy
import pytest

from tensorwire.channels.communicators import base
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.platform.reduce_op import ReduceOp

MAX_WAIT = 30


class Foreign:
    """As one written for Ray: not ours by descent, and deaf to the allocator."""

    send_stream = recv_stream = nullcontext()

    def __init__(self, rank, size, wires):
        self.rank, self.size, self.wires = rank, size, wires

    def get_actor_handles(self):
        return list(range(self.size))

    def get_world_size(self):
        return self.size

    def get_rank(self, actor):
        return actor

    def get_self_rank(self):
        return self.rank

    def send(self, value, peer_rank):
        assert value.flags.c_contiguous
        taken = queue.Queue()
        self.wires[self.rank, peer_rank].put((value, taken))
        taken.get(timeout=MAX_WAIT)

    def recv(self, shape, dtype, peer_rank, allocator=None):
        value, taken = self.wires[peer_rank, self.rank].get(timeout=MAX_WAIT)
        result = self.allocate(shape, dtype, allocator)
        assert result.flags.c_contiguous
        result[...] = value.reshape(shape)
        taken.put(None)
        return result

    def allocate(self, shape, dtype, allocator):
        return numpy.empty(shape, dtype)

    def allreduce(self, send_buf, recv_buf, op):
        total = numpy.zeros_like(recv_buf)
        for root in range(self.size):
            base.method_of(self, "broadcast")(send_buf, recv_buf, root)
            total += recv_buf
        recv_buf[...] = total

    def destroy(self):
        pass


class Derived(Foreign, base.Communicator):
    initialize = allgather = reducescatter = get_transport_name = generate_communicator_id = None

    def allocate(self, shape, dtype, allocator):
        return allocator(shape, dtype)


@pytest.fixture(params=list(product([Foreign, Derived], [1, 2, 4])), ids=str)
def everyone(request):
    """Calls a method on all members at once, with a transposed input and output."""
    kind, size = request.param
    wires = {pair: queue.Queue() for pair in product(range(size), repeat=2)}

    def call(name, *extras):
        def member(rank):
            out = numpy.full((3, size), -1).T
            base.method_of(kind(rank, size, wires), name)(call.inputs[rank], out, *extras)
            return out

        with ThreadPoolExecutor(size) as pool:
            return numpy.stack(list(pool.map(member, range(size))))

    call.inputs = numpy.arange(size * 3 * size).reshape(size, 3, size).transpose(0, 2, 1)
    return call


def test_broadcast(everyone):
    for root, expected in enumerate(everyone.inputs):
        assert (everyone("broadcast", root) == expected).all()


def test_reduce_fills_only_the_roots_buffer(everyone):
    results = everyone("reduce", ReduceOp.SUM, len(everyone.inputs) - 1)
    assert (results[-1] == everyone.inputs.sum(0)).all()
    assert (results[:-1] == -1).all()


def test_alltoall_does_not_deadlock(everyone):
    assert (everyone("alltoall") == everyone.inputs.transpose(1, 0, 2)).all()


def test_the_defaults_refuse_what_would_hang():
    member, x = Derived(0, 2, {}), numpy.ones(3)
    with pytest.raises(ValueError, match="root must be from 0 to 1, not 2"):
        member.broadcast(x, x, 2)
    with pytest.raises(ValueError, match="root must be from 0 to 1, not -1"):
        member.reduce(x, x, ReduceOp.SUM, -1)
    with pytest.raises(ValueError, match="cannot split 3 elements among 2"):
        member.alltoall(x, x)


def test_what_counts_as_a_communicator():
    assert base.is_communicator(Foreign(0, 1, {}))
    assert not base.is_communicator(Foreign) and not base.is_communicator("nccl")
    assert "allgather" in base.missing_methods(base.Communicator)


def test_a_tuple_of_integers_is_an_id_and_not_the_actors():
    assert NcclCommunicator(2, tuple(range(128))).get_actor_handles() == []
    assert NcclCommunicator(2, ("a", "b")).get_actor_handles() == ["a", "b"]
    with pytest.raises(ValueError, match="world_size is 3, with 2 actors"):
        NcclCommunicator(3, ["a", "b"])
    with pytest.raises(ValueError, match="same comm_id"):
        NcclCommunicator(2, ["a", "b"]).initialize(0)
