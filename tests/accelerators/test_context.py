"""AcceleratorContext: its default, registration, and how that reaches the actors."""

import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tensorwire.channels import (
    AcceleratorContext,
    Communicator,
    CPUCommunicator,
    NcclCommunicator,
    is_accelerator_context_registered,
    register_accelerator_context,
    unregister_accelerator_context,
)
from tensorwire.channels.accelerator.context import arrival_device
from tests.accelerators.test_edges import calls_on, edge
from tests.support import scripts
from tests.support.actors import MAX_WAIT, chain
from tests.support.rays_communicator import Rendezvous


def registration(_=None):
    context = AcceleratorContext.get()
    return is_accelerator_context_registered(), context.module_name, context.communicator_cls


DEFAULT = False, "cpu", CPUCommunicator


def test_without_a_gpu_it_is_one_cpu_context_whose_methods_all_work():
    with ThreadPoolExecutor(8) as pool:
        (context,) = set(pool.map(lambda _: AcceleratorContext.get(), range(64)))
    assert registration() == DEFAULT
    assert context.accelerator_count == 0 and context.current_stream() is None
    assert context.get_accelerator_devices() == [torch.device("cpu")]
    with context.get_device_context(torch.device("cpu")):
        assert context.create_event().query()
    alone = context.create_communicator(1, context.generate_communicator_id(), 0, ["me"])
    assert (type(alone), alone.get_self_rank()) == (CPUCommunicator, 0)
    alone.destroy()


def test_where_torch_has_cuda_it_is_nccl(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert registration() == (False, "cuda", NcclCommunicator)


def test_cuda_may_be_registered_without_a_gpu_and_undone():
    register_accelerator_context(torch_module_name="cuda", communicator_cls=Rendezvous)
    assert registration() == (True, "cuda", Rendezvous)
    context = AcceleratorContext.get()
    assert (context.accelerator_count, context.current_stream()) == (0, None)
    unregister_accelerator_context()
    assert registration() == DEFAULT


@pytest.mark.parametrize(
    ("name", "kind", "error", "text"),
    [
        ("warp", Rendezvous, ModuleNotFoundError, "no device module 'warp'"),
        ("cuda:0", Rendezvous, TypeError, "such as 'cuda'"),
        ("cpu", CPUCommunicator(1, ["me"]), TypeError, "must be a class"),
        ("cpu", dict, TypeError, "lacks get_rank"),
        ("cpu", type("Half", (Communicator,), {}), TypeError, "lacks allgather"),
    ],
)
def test_a_bad_registration_is_refused_and_changes_nothing(name, kind, error, text):
    with pytest.raises(error, match=text):
        register_accelerator_context(name, kind)
    assert registration() == DEFAULT


def test_a_registration_reaches_the_actors_and_so_does_undoing_it(ray, workers):
    register_accelerator_context("cpu", Rendezvous)
    with edge(*workers[:2], "nccl") as earlier:
        assert earlier.execute(registration).get() == (True, "cpu", Rendezvous)
        unregister_accelerator_context()
        with chain(workers[0].obey) as later:
            assert later.execute(registration).get(MAX_WAIT) == DEFAULT
        calls_on(ray, workers[0])
        earlier.execute(torch.ones(3)).get()
        assert calls_on(ray, workers[0]) == [("send", (3,), 1)]


def test_a_registration_with_rays_own_function_counts_and_is_visible_there(ray, workers):
    from ray.experimental.channel import accelerator_context as rays

    def as_ray_sees_it():
        return rays.is_accelerator_context_registered()

    rays.register_accelerator_context("cpu", Rendezvous)
    with edge(*workers[:2], "nccl") as graph:
        assert "Rendezvous of" in str(graph.plan) and graph.execute(as_ray_sees_it).get()
    unregister_accelerator_context()
    with edge(*workers[:2], "nccl") as graph:
        assert not graph.execute(as_ray_sees_it).get() and not as_ray_sees_it()


def test_an_actor_gets_its_own_registration_back_when_the_graph_ends(ray, workers):
    def register_with_ray(kind):
        from ray.experimental.channel import accelerator_context as rays

        rays.register_accelerator_context("cpu", kind)

    actor = workers[0]
    ray.get(actor.obey.remote(lambda: register_with_ray(NcclCommunicator)))
    try:
        register_accelerator_context("cpu", Rendezvous)
        with chain(actor.obey) as graph:
            assert graph.execute(registration).get(MAX_WAIT) == (True, "cpu", Rendezvous)
        assert ray.get(actor.obey.remote(registration)) == (True, "cpu", NcclCommunicator)
    finally:
        ray.get(actor.obey.remote(unregister_accelerator_context))


def test_a_module_that_ray_does_not_know_has_its_own_devices(ray, workers):
    def count():
        # A vendor's package adds its module to torch as an attribute.
        torch.widget = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 3)
        try:
            return AcceleratorContext("widget", Rendezvous).accelerator_count
        finally:
            del torch.widget

    assert ray.get(workers[0].obey.remote(count)) == 3


def test_a_registration_that_an_actor_cannot_load_matters_only_if_it_is_needed(
    workers, monkeypatch
):
    monkeypatch.setattr(torch, "widget", types.SimpleNamespace(), raising=False)
    register_accelerator_context("widget", Rendezvous)
    with chain(workers[0].echo) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
    with pytest.raises(ModuleNotFoundError, match="no device module 'widget'"):
        edge(*workers[:2], "nccl")


@pytest.mark.parametrize("is_registered", [False, True])
def test_an_actor_that_ray_gave_no_gpu_uses_none_that_it_can_see(ray, workers, is_registered):
    def look():
        with mock.patch.object(torch.cuda, "is_available", lambda: True):  # as on a node with GPUs
            if is_registered:
                register_accelerator_context("cuda", Rendezvous)
            try:
                context = AcceleratorContext.get()
                devices = arrival_device("cuda"), arrival_device("gpu"), context.default_device()
                return list(map(str, devices)), context.current_stream()
            finally:
                unregister_accelerator_context()

    assert ray.get(workers[0].obey.remote(look)) == (["cpu"] * 3, None)


def test_a_driver_uses_the_gpu_that_it_sees(ray, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert arrival_device("cuda") == arrival_device("gpu") == torch.device("cuda", 0)


LOGICAL_GPUS = """
    import os
    from examples import local_ray
    import ray
    from tensorwire.channels import AcceleratorContext
    from tensorwire.channels.platform import current_host

    local_ray.start(num_cpus=2, num_gpus=4)

    @ray.remote(num_gpus=1)
    class Probe:
        def look(self, visible):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
            try:
                return current_host().assigned_devices("cuda")
            except RuntimeError as error:
                return str(error)

        def gpu(self):
            return str(ray.get_gpu_ids()[0])

        def module_name(self):
            import torch
            return AcceleratorContext.get().module_name

    first, second = Probe.remote(), Probe.remote()
    own, actor = max(((ray.get(a.gpu.remote()), a) for a in (first, second)), key=str)
    assert ray.get(actor.module_name.remote()) == "cpu"
    found = ray.get([actor.look.remote(visible) for visible in (own, f"7,{own}", None, "7")])
    assert found[:3] == [{0: own}, {1: own}, {int(own): own}], found
    assert f"GPU {own}, but CUDA_VISIBLE_DEVICES is '7'" in found[3]
    assert current_host().assigned_devices("cuda") is None
    print("fine")
"""


@pytest.mark.long
def test_rays_gpu_ids_become_torchs_indexes_with_or_without_the_variable():
    assert "fine" in scripts.run_forked(LOGICAL_GPUS)


def test_importing_channels_imports_neither_torch_nor_cupy():
    code = (
        "import sys, tensorwire.dag, tensorwire.channels.testing\n"
        "tensorwire.channels.AcceleratorContext.get()\n"
        "print([name for name in ('torch', 'cupy') if name in sys.modules])"
    )
    assert scripts.run("-c", code) == "[]\n"
