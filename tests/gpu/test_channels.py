"""Channels and communicators on a GPU, outside a graph."""

import pytest
import torch

from tensorwire.channels import Channel, CPUCommunicator, NcclCommunicator
from tensorwire.channels.testing import check_communicator
from tests.gpu.rig import DEVICE, IS_REAL, use_gpu_of_rank
from tests.support.actors import MAX_WAIT


def write(_actor, channel):
    layer = torch.nn.Linear(3, 2).cuda()
    channel.write([layer, torch.arange(6).cuda()[::2]])
    return layer.weight.detach().cpu()


def read(_actor, channel):
    layer, strided = channel.read(MAX_WAIT)
    assert isinstance(layer.weight, torch.nn.Parameter) and layer.weight.requires_grad
    return layer.weight.device.type, layer.weight.detach().cpu(), strided.tolist()


def test_a_channel_carries_device_tensors_and_parameters(actors):
    with Channel() as channel:
        weight = actors[0].run(write, channel)
        device, got, strided = actors[2].run(read, channel)
    assert (device, strided) == (DEVICE, [0, 2, 4]) and torch.equal(got, weight)


@pytest.mark.long
@pytest.mark.parametrize("kind", [NcclCommunicator, CPUCommunicator])
def test_communicators_conform_with_device_arrays(kind):
    libraries = ("torch", "cupy") if IS_REAL else ("torch",)
    # With no allocator to say otherwise, a CPUCommunicator's tensors arrive on the CPU.
    skip = ["recv_without_allocator"] if kind is CPUCommunicator else []
    passed = check_communicator(
        kind, DEVICE, setup=use_gpu_of_rank, libraries=libraries, skip=skip, timeout=240
    )  # CuPy compiles each kernel when it is first used
    assert any("allreduce" in name for name in passed)
