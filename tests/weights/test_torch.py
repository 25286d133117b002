"""DTensors, FSDP2 and tensor parallelism, in real process groups on Gloo."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tensorwire.channels import Shard
from tests.support.actors import MAX_WAIT

MODEL = "distilbert/distilgpt2"
TOKENS = torch.tensor([[464, 6193, 1909, 318, 845, 4692, 11, 523]])


def on_all(processes, function, *args):
    with ThreadPoolExecutor(len(processes)) as threads:
        calls = [threads.submit(one.run, function, *args) for one in processes]
        return [call.result(MAX_WAIT) for call in calls]


def _join(_, store, pids):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank = pids.index(os.getpid())
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=len(pids))


def group_of(new_process, count, store):
    processes = [new_process() for _ in range(count)]
    on_all(processes, _join, store, [one.pid for one in processes])
    return processes


def _every_placement_to_every_other(_, channel):
    from torch.distributed import tensor as dt
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = dt.init_device_mesh("cpu", (2, 2))
    kinds = dt.Replicate(), dt.Shard(0), dt.Shard(1)
    placements = [(a, b) for a in kinds for b in kinds]
    placements += [(_StridedShard(0, split_factor=2), b) for b in kinds]
    wholes = {
        f"{shape} {n}": torch.arange(float(shape[0] * shape[1])).reshape(shape)
        for shape in [(8, 4), (7, 5), (1, 3)]
        for n in range(len(placements))
    }

    def spread(scale, shift):
        return {
            name: dt.distribute_tensor(
                scale * whole, mesh, placements[(n + shift) % len(placements)], src_data_rank=None
            )
            for n, (name, whole) in enumerate(wholes.items())
        }

    version = channel.publish(spread(1, 0), rank=dist.get_rank())
    read = channel.read(version=version)[1]
    assert all(torch.equal(read[name], whole) for name, whole in wholes.items())
    for shift in range(len(placements)):
        channel.load(target := spread(0, shift))
        for name, expected in spread(1, shift).items():
            assert torch.equal(target[name].to_local(), expected.to_local()), name
    unreduced = dt.DTensor.from_local(torch.ones(2), mesh, [dt.Partial(), dt.Replicate()])
    with pytest.raises(ValueError, match=r"'sum' has the placement Partial.*redistribute"):
        channel.publish({"sum": unreduced}, rank=dist.get_rank())
    return len(wholes)


@pytest.mark.long
def test_dtensors_on_a_2d_mesh_reshard_whatever_their_placements(
    new_channel, new_process, tmp_path
):
    processes = group_of(new_process, 4, tmp_path / "store")
    assert on_all(processes, _every_placement_to_every_other, new_channel(4)) == [36] * 4


def _mlp(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 12), torch.nn.Tanh(), torch.nn.Linear(12, 3))


def _publish_from_fsdp(_, channel, shape):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh, parallel

    mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")), _mlp(0)
    if shape[1] > 1:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tensor"], plan)
    fully_shard(model, mesh=mesh["data"])
    channel.publish(model.state_dict(), rank=dist.get_rank())


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6")
@pytest.mark.parametrize("shape", [(2, 1), pytest.param((2, 2), marks=pytest.mark.long)], ids=str)
def test_fsdp_publishes_its_state_dict_as_it_is(new_channel, new_process, tmp_path, shape):
    channel, served = new_channel(shape[0] * shape[1]), _mlp(1)
    trainers = group_of(new_process, shape[0] * shape[1], tmp_path / "store")
    on_all(trainers, _publish_from_fsdp, channel, shape)
    channel.load(served.state_dict())
    assert all(map(torch.equal, served.parameters(), _mlp(0).parameters()))


def _start_training(trainer):
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    trainer.model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    for module in (*trainer.model.transformer.h, trainer.model):
        fully_shard(module)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=1e-3)


def _train_and_publish(trainer, channel):
    trainer.model(TOKENS, labels=TOKENS).loss.backward()
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    channel.publish(trainer.model.state_dict(), rank=dist.get_rank())
    with torch.no_grad():
        logits = trainer.model(TOKENS).logits[0]
    trainer.model.reshard()
    return logits


def _start_serving(worker):
    """Each of two ranks has half of the heads, of the MLP and of the vocabulary, as in Megatron."""
    rank, state, own = dist.get_rank(), {}, {}

    def add(name, shape, axis=None, parts=1):
        size = shape[axis] // parts if axis is not None else 0
        start, stop = size * rank // 2, size * (rank + 1) // 2
        local = [parts * (stop - start) if n == axis else length for n, length in enumerate(shape)]
        own[name] = state[name] = torch.zeros(local)
        if axis is not None:
            state[name] = [
                Shard(part, [(n == axis) * (size * at + start) for n in range(len(shape))], shape)
                for at, part in enumerate(own[name].chunk(parts, axis))
            ]

    add("lm_head.weight", (50257, 768), 0)
    add("transformer.wte.weight", (50257, 768)), add("transformer.wpe.weight", (1024, 768))
    for name in ("weight", "bias"):
        add(f"transformer.ln_f.{name}", (768,))
    for block in (f"transformer.h.{n}" for n in range(6)):
        for name in ("ln_1.weight", "ln_1.bias", "ln_2.weight", "ln_2.bias"):
            add(f"{block}.{name}", (768,))
        for part, layer, width, parts in (("attn", "c_attn", 2304, 3), ("mlp", "c_fc", 3072, 1)):
            add(f"{block}.{part}.{layer}.weight", (768, width), 1, parts)
            add(f"{block}.{part}.{layer}.bias", (width,), 0, parts)
            add(f"{block}.{part}.c_proj.weight", (width // parts, 768), 0)
            add(f"{block}.{part}.c_proj.bias", (768,))
    worker.state, worker.own = state, own


def _load_and_serve(worker, channel, version):
    assert channel.load(worker.state, version=version) == version
    functional = torch.nn.functional

    def of(layer):
        return [worker.own.get(f"transformer.{layer}.{name}") for name in ("weight", "bias")]

    def widened(hidden, norm, layer):
        weight, bias = of(layer)
        return functional.layer_norm(hidden, (768,), *of(norm)) @ weight + bias

    def summed(inner, layer):
        weight, bias = of(layer)
        dist.all_reduce(total := inner @ weight)
        return total + bias

    hidden = of("wte")[0][TOKENS[0]] + of("wpe")[0][: TOKENS.shape[1]]
    for block in (f"h.{n}" for n in range(6)):
        fused = widened(hidden, f"{block}.ln_1", f"{block}.attn.c_attn")
        heads = fused.view(-1, 3, 6, 64).permute(1, 2, 0, 3)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + summed(attended.transpose(0, 1).flatten(1), f"{block}.attn.c_proj")
        inner = widened(hidden, f"{block}.ln_2", f"{block}.mlp.c_fc")
        hidden = hidden + summed(functional.gelu(inner, approximate="tanh"), f"{block}.mlp.c_proj")
    return functional.layer_norm(hidden, (768,), *of("ln_f")) @ worker.own["lm_head.weight"].T


@pytest.mark.long
def test_a_tensor_parallel_distilgpt2_has_the_logits_of_its_fsdp_trainers(
    new_channel, new_process, tmp_path
):
    pytest.importorskip("transformers")
    channel, earlier = new_channel(2, keep=1), None
    trainers, workers = (group_of(new_process, 2, tmp_path / name) for name in "ab")
    on_all(trainers, _start_training), on_all(workers, _start_serving)
    for version in (1, 2):
        expected, _ = on_all(trainers, _train_and_publish, channel)
        logits = torch.cat(on_all(workers, _load_and_serve, channel, version), dim=1)
        torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-4)
        assert earlier is None or (logits - earlier).abs().max() > 0.1
        earlier = logits
    assert channel.status().nbytes < 2 * 1.001 * 4 * 81_912_576  # the tied head is written once
