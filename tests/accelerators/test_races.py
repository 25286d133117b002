"""Setups that are cut short, messages that are lost, and odd states of a process."""

import os
import threading
import time
import uuid

import pytest
import torch

from tensorwire.channels.platform import current_host
from tensorwire.channels.testing import current_simulation, simulated_gpus
from tensorwire.channels.transport.device import manifest
from tensorwire.dag import InputNode
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.leaks import eventually
from tests.support.rays_communicator import CALLS, Rendezvous, instance, take_calls


def edge(writer, reader, transport="auto"):
    """The writer obeys its input, and the reader returns what it gets."""
    with InputNode() as inp:
        sent = writer.obey.bind(inp).with_tensor_transport(transport)
        return reader.echo.bind(sent).compile(get_timeout=MAX_WAIT)


@pytest.fixture(scope="module")
def sharing(local_cluster):
    """Two actors on one simulated GPU."""
    with simulated_gpus() as gpus:
        actors = [local_cluster.remote(Worker).options(num_gpus=0.5).remote() for _ in range(2)]
        local_cluster.get([actor.pid.remote() for actor in actors])
        yield actors
        violations = gpus.violations()
        for actor in actors:
            local_cluster.kill(actor)
    assert violations == []


class WaitsForAFailedPeer(Rendezvous):
    def initialize(self, rank):
        if rank:
            self.gate.wait_until_reached()
            raise KeyError("no link")
        self.gate.pass_through()
        while not self.closed:
            time.sleep(0.005)
        raise ConnectionError("destroyed")


def test_an_instance_that_waits_for_a_failed_peer_is_released(ray, workers, gate):
    def is_setting_up():
        return any(thread.name == "tensorwire-setup" for thread in threading.enumerate())

    communicator = instance(workers[:2], WaitsForAFailedPeer)
    communicator.gate = gate
    gate.open()
    with pytest.raises(KeyError, match="no link"):
        edge(*workers[:2], communicator)
    eventually(lambda: not ray.get(workers[0].apply.remote(is_setting_up)))


class NotesItsDevice(Rendezvous):
    def destroy(self):
        CALLS.append(("device", torch.cuda.current_device()))
        super().destroy()


def test_a_communicator_is_destroyed_with_its_device_current(ray, sharing, spawn):
    actor = spawn(Worker, num_gpus=2)
    ray.get(actor.apply.remote(lambda: torch.cuda.set_device(1)))
    edge(actor, sharing[0], instance([actor, sharing[0]], NotesItsDevice)).teardown()
    calls = []
    eventually(
        lambda: calls.extend(ray.get(actor.apply.remote(take_calls))) or ("destroy",) in calls
    )
    assert ("device", 1) in calls


def test_a_view_of_freed_storage_fails_one_execution(workers):
    def freed_view():
        view = torch.ones(1000)[10:]
        view.untyped_storage().resize_(0)
        return view

    with edge(*workers[:2], "nccl") as graph:
        for order in (freed_view, lambda: [freed_view()]):
            with pytest.raises(ValueError, match="storage freed"):
                graph.execute(order).get()
        assert graph.execute(lambda: torch._efficientzerotensor(2)).get().tolist() == [0, 0]


def test_ipc_carries_dtypes_that_numpy_cannot_name(sharing):
    def packed_floats():
        return torch.arange(4, dtype=torch.uint8, device="cuda").view(torch.float4_e2m1fn_x2)

    with edge(*sharing) as graph:
        assert "CUDA IPC" in str(graph.plan)
        for _ in range(2):  # through the host, and then by IPC
            got = graph.execute(packed_floats).get()
            assert got.dtype == torch.float4_e2m1fn_x2
            assert got.view(torch.uint8).tolist() == [0, 1, 2, 3]


def test_ipc_is_tried_again_when_its_first_message_was_not_sent(ray, sharing):
    def fail_next_message():
        def assemble(*_):
            manifest.assemble = original
            raise MemoryError("no room")

        original, manifest.assemble = manifest.assemble, assemble

    def copies():
        return sum(call.name == "memcpyAsync" for call in current_simulation().runtime.calls)

    with edge(*sharing) as graph:
        before = ray.get(sharing[1].apply.remote(copies))
        ray.get(sharing[0].apply.remote(fail_next_message))
        with pytest.raises(MemoryError):
            graph.execute(lambda: torch.ones(2, device="cuda")).get()
        for _ in range(2):
            assert graph.execute(lambda: torch.ones(2, device="cuda")).get().tolist() == [1, 1]
        assert ray.get(sharing[1].apply.remote(copies)) == before + 1


def test_an_actor_that_chose_its_own_gpu_takes_tensors_on_an_unhinted_edge(ray, sharing, spawn):
    def choose_a_gpu():
        os.environ["CUDA_VISIBLE_DEVICES"] = f"GPU-{uuid.uuid4()}"
        host = current_host()  # Ray has no resource for the simulated device, as it has for CUDA
        host.assigned_devices = lambda _: type(host).assigned_devices(host, "cuda")

    reader = spawn(Worker, num_gpus=1)
    ray.get(reader.apply.remote(choose_a_gpu))
    with InputNode() as inp:
        output = reader.apply.bind(lambda tensor: tensor.is_cuda, sharing[0].obey.bind(inp))
    with output.compile(get_timeout=MAX_WAIT) as graph:
        assert graph.execute(lambda: torch.ones(2, device="cuda")).get() is True


def test_an_incomplete_class_registered_with_ray_matters_only_if_it_is_needed(workers):
    from ray.experimental.channel import accelerator_context, communicator

    class Incomplete(communicator.Communicator):
        pass

    accelerator_context.register_accelerator_context("cpu", Incomplete)
    with chain(workers[0].echo) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
    with pytest.raises(TypeError, match="Incomplete is not a Communicator"):
        edge(*workers[:2], "nccl")
