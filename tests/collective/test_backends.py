"""Which communicator a name comes to: on the CPU, on simulated GPUs, and by registration."""

import os
import signal
from importlib.util import find_spec

import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    CPUCommunicator,
    register_accelerator_context,
)
from tensorwire.channels import collective as col
from tensorwire.channels.collective import backends
from tensorwire.channels.testing import simulated_gpus
from tests.collective import members
from tests.collective.members import add, all_fail, join, on, start, transport
from tests.support.actors import chain
from tests.support.leaks import eventually
from tests.support.rays_communicator import Rendezvous


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(backends, "_registered", {})
    yield col.register_collective_backend
    for constant in backends._registered:
        delattr(col.Backend, constant)


def test_rays_spellings(register):
    assert [col.Backend(each) for each in ("nccl", "Gloo", "TORCH_GLOO", "shm")] == [
        col.Backend.NCCL,
        col.Backend.GLOO,
        col.Backend.GLOO,
        col.Backend.SHM,
    ]
    with pytest.raises(ValueError, match="no back end"):
        col.Backend("mine")
    assert col.gloo_available() and col.is_backend_available("shm")
    assert not col.is_backend_available("mine")
    register("mine", Rendezvous)
    assert col.is_backend_available("Mine") and col.Backend("mine") == col.Backend.MINE
    for taken in ("MINE", "gloo"):
        with pytest.raises(ValueError, match="already"):
            register(taken, Rendezvous)
    with pytest.raises(TypeError, match="not a Communicator"):
        register("other", dict)


def test_without_gpus_the_default_is_shared_memory(workers, name):
    on(workers[:2], lambda rank: col.init_collective_group(2, rank, group_name=name))
    assert on(workers[:2], transport, name) == ["CPUCommunicator"] * 2


def test_a_class_written_for_ray_reaches_the_actors(workers, name, register):
    class Local(Rendezvous):
        pass

    register("mine", Local)
    col.create_collective_group(workers[:3], 3, [0, 1, 2], "mine", name)
    assert on(workers[:3], transport, name) == ["Local"] * 3
    for form in ("torch", "torch transposed", "torch parameter", "numpy reversed"):
        assert on(workers[:3], members.exercise, name, form) == [0, 1, 2]
    assert on(workers[:3], members.exercise_odd_shapes, name) == [[7, 7]] * 3


def test_an_accelerator_contexts_class_stands_for_nccl(workers, name):
    register_accelerator_context("cpu", Rendezvous)
    col.create_collective_group(workers[:2], 2, [0, 1], group_name=name)
    assert on(workers[:2], transport, name) == ["Rendezvous"] * 2
    assert on(workers[:2], add, name) == [3, 3]
    on(workers[:2], members.leave, name)
    on(workers[:2], join, 2, name, "nccl")
    assert on(workers[:2], transport, name) == ["CPUCommunicator"] * 2


def test_the_context_of_a_graph_that_has_ended_does_not_choose_the_class(workers, name):
    register_accelerator_context("cpu", Rendezvous)
    with chain(workers[0].echo, workers[1].echo) as graph:
        assert graph.execute(1).get(members.SECONDS) == 1
    on(workers[:2], join, 2, name, "nccl")
    assert on(workers[:2], transport, name) == ["CPUCommunicator"] * 2


def test_a_constructor_that_raises_fails_every_member(workers, name, register):
    class Faulty(CPUCommunicator):
        def initialize(self, rank):
            if rank == 1:
                raise OSError("no such fabric")
            super().initialize(rank)

    register("faulty", Faulty)
    col.create_collective_group(workers[:2], 2, [0, 1], "faulty", name)
    first, second = start(workers[:2], add, name)
    all_fail([first], ChannelBrokenError, "rank 1 could not join: no such fabric")
    all_fail([second], OSError, "no such fabric")


@pytest.mark.parametrize("has_left", [False, True])
def test_a_death_that_the_communicator_cannot_see_is_found(
    ray, spawn, workers, name, register, has_left
):
    class Blind(Rendezvous):
        def allreduce(self, send_buf, recv_buf, op):
            eventually(lambda: self.closed, 300)

    register("blind", Blind)
    actors = [workers[0], spawn()]
    col.create_collective_group(actors, 2, [0, 1], "blind", name)
    on(actors, transport, name)
    if has_left:
        on(actors[1:], members.leave, name)
    assert on(actors[:1], members.status, name) == [(True, 0, 2)]
    waiting = start(actors[:1], add, name)
    ray.kill(actors[1])
    all_fail(waiting, ChannelBrokenError, "the process of rank 1")
    col.destroy_collective_group(name)


def pass_cupy_arrays(rank, name):
    """The calls that need neither CuPy's allocator nor its kernels."""
    from tests.communicators.test_nccl_cupy import cupy_on_a_mock_stream, over_host

    with cupy_on_a_mock_stream() as stream:
        arrays, hosts = zip(*(over_host([first + rank]) for first in (1, 10, 20)), strict=True)
        col.allreduce(arrays[0], name)
        col.broadcast(arrays[1], 1, name)
        (col.recv if rank else col.send)(arrays[2], 1 - rank, name)
        stream.synchronize()
    return [host.tolist() for host in hosts]


@pytest.mark.long
def test_nccl_on_simulated_gpus(spawn, workers, name):
    with simulated_gpus():
        own, other, sharing = spawn(num_gpus=1), spawn(num_gpus=0.5), spawn(num_gpus=0.5)
        for actors in ([other, sharing], [own, workers[0]]):
            on(actors, join, 2, name, "nccl")
            assert on(actors, transport, name) == ["CPUCommunicator"] * 2
            exercises = start(actors[:1], members.exercise, name, "device")
            assert on(actors[1:], members.exercise, name, "torch") == [1]
            assert members.ray.get(exercises) == [0]
            on(actors, members.leave, name)

        actors = [own, other]
        assert on(actors, lambda _index: col.nccl_available()) == [True, True]
        col.create_collective_group(actors, 2, [0, 1], col.Backend.NCCL, name)
        assert on(actors, transport, name) == ["NcclCommunicator"] * 2
        for form in ("device", "device transposed", "device parameter", "torch", "numpy reversed"):
            assert on(actors, members.exercise, name, form) == [0, 1]
        assert on(actors, members.exercise_odd_shapes, name) == [[7, 7]] * 2

        if find_spec("cupy"):
            assert on(actors, pass_cupy_arrays, name) == [[[3], [11], [20]]] * 2

        (pid,) = on([other], lambda _index: os.getpid())
        waiting = start([own], lambda _index: col.barrier(name))
        os.kill(pid, signal.SIGKILL)
        all_fail(waiting, ChannelBrokenError, "")
        col.destroy_collective_group(name)
