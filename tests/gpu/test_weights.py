"""A WeightChannel between GPUs."""

import signal
import time

import pytest
import torch

from tensorwire.channels import Shard, WeightChannel
from tensorwire.channels.weights import devices
from tests.gpu.rig import DEVICE
from tests.support.actors import MAX_WAIT

SHAPE = 300, 200


@pytest.fixture
def channel():
    with WeightChannel(2, address="127.0.0.1") as channel:
        yield channel


def whole(step):
    return torch.arange(60_000.0).reshape(SHAPE) % 97 + step


def publish(_actor, channel, rank, step, dtype=None):
    """The values are made on a stream of their own, and overwritten as soon as it returns."""
    devices.BLOCK_BYTES = 20_000  # so that each block is used many times
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = whole(step - 1)[150 * rank : 150 * (rank + 1)].cuda() + 1
        state = {
            "w": Shard(rows, (150 * rank, 0), SHAPE),
            "tied": Shard(rows, (150 * rank, 0), SHAPE),
        }
        state |= {"steps": torch.tensor(step).cuda(), "host": torch.ones(3)}
        version = channel.publish(state, rank=rank, dtype=dtype)
        rows.zero_()
    return version


def load(_actor, channel, dtype):
    """Another stream reads the columns as soon as it returns."""
    devices.BLOCK_BYTES = 20_000
    fused, steps = torch.zeros(300, 160, dtype=dtype, device="cuda"), torch.tensor(0).cuda()
    state = {
        "w": Shard(fused[:, :80], (0, 120), SHAPE),
        "tied": Shard(fused[:, 80:], (0, 0), SHAPE),
    }
    version = channel.load({**state, "steps": steps}, timeout=MAX_WAIT)
    with torch.cuda.stream(torch.cuda.Stream()):
        return version, fused.device.type, fused.float().cpu(), steps.item()


@pytest.mark.parametrize(
    ("sent", "kept"),
    [(None, torch.float32), (torch.bfloat16, torch.float32), (None, torch.float16)],
)
def test_rows_on_two_gpus_become_columns_on_a_third(actors, channel, sent, kept):
    for step in (1, 2):
        assert [actors[rank].run(publish, channel, rank, step, sent) for rank in (0, 1)] == [
            step
        ] * 2
        version, device, fused, steps = actors[2].run(load, channel, kept)
        assert (version, device, steps) == (step, DEVICE, step)
        assert torch.equal(fused, torch.cat([whole(step)[:, 120:], whole(step)[:, :80]], 1))
    _, state = channel.read()
    assert torch.equal(state["w"].float(), whole(2)) and state["w"] is state["tied"]


def watch_copies(_actor, channel):
    copies, copy = [], torch.Tensor.copy_

    def watched(target, source, non_blocking=False):
        if target.is_cpu != source.is_cpu:
            copies.append((non_blocking, (target if target.is_cpu else source).is_pinned()))
        return copy(target, source, non_blocking)

    state = {str(n): torch.ones(10, device="cuda") for n in range(5)}
    torch.Tensor.copy_ = watched
    try:
        channel.publish(state, rank=0), channel.publish({}, rank=1), channel.load(state)
    finally:
        del torch.Tensor.copy_
    return copies


def test_every_copy_is_asynchronous_and_pinned(actors, channel):
    assert actors[0].run(watch_copies, channel) == [(True, True)] * 10


def load_with_ctrl_c(_actor, channel):
    devices.BLOCK_BYTES, copy, calls = 20_000, devices.copy_arrays, []

    def interrupted(pairs):
        calls.append(None)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        copy(pairs)

    target, version = torch.zeros(SHAPE, device="cuda"), None
    previous, devices.copy_arrays = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        interrupted,
    )
    try:
        version = channel.load({"w": target})
        for _ in range(1000):
            time.sleep(0.01)
    except KeyboardInterrupt:
        return version, target.cpu()
    finally:
        devices.copy_arrays = copy
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_in_the_middle_of_a_load_comes_after_it(actors, channel):
    channel.publish({"w": whole(1)}, rank=0), channel.publish({}, rank=1)
    version, loaded = actors[0].run(load_with_ctrl_c, channel)
    assert version == 1 and torch.equal(loaded, whole(1))
