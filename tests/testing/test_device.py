"""The simulated device computes as the CPU does, and refuses what CUDA refuses."""

import copy
import ctypes
import io
import pickle
import warnings
from importlib import import_module

import pytest

from tensorwire.channels.accelerator.context import AcceleratorContext
from tensorwire.channels.communicators.nccl import cupy_binding
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.testing import MockStream, Violation, current_simulation, simulate_gpu
from tests.support import scripts

from .processes import MAX_WAIT, GpuProcess, in_background, on_gpu, only_violation

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def gpu():
    with GpuProcess(4, 7) as process:
        yield process


def test_importing_the_kit_changes_nothing():
    scripts.run(
        "-c",
        "import sys, tensorwire.channels.testing as kit; kit.MockStream().synchronize()\n"
        "assert not {'torch', 'cupy', 'pytest'} & set(sys.modules)",
    )


@pytest.mark.parametrize(
    ("ids", "error"),
    [(("0",), TypeError), ((True,), TypeError), ((-1,), ValueError), ((1, 1), ValueError)],
)
def test_bad_ids_register_nothing(ids, error):
    with pytest.raises(error, match="GPU ids"):
        simulate_gpu(*ids)
    assert not hasattr(torch, "sim")
    with pytest.raises(RuntimeError, match="simulate_gpu"):
        current_simulation()


@on_gpu
def test_what_simulate_gpu_puts_in_place(gpu):
    assert simulate_gpu(4, 7) is gpu and gpu.gpu_ids == (4, 7)
    with pytest.raises(RuntimeError, match="already simulates"):
        simulate_gpu()
    assert (cupy_binding.nccl(), cupy_binding.runtime()) == (gpu.nccl, gpu.runtime)
    context = AcceleratorContext.get()
    assert (context.module_name, context.communicator_cls) == ("sim", NcclCommunicator)
    assert torch.sim.is_available() and torch.sim.device_count() == 2
    assert [torch.sim.get_device_properties(i).uuid[-2:] for i in (0, 1)] == ["04", "07"]
    with pytest.raises(RuntimeError, match="no GPU 2"):
        torch.zeros(1, device="sim:2")


@on_gpu
def test_the_current_device_and_stream_belong_to_a_thread(gpu):
    def current():
        return torch.zeros(1, device="sim").device.index, torch.sim.current_stream()

    side = torch.sim.Stream(device=1)
    assert type(side) is MockStream and side.device == torch.device("sim:1") and side.cuda_stream
    with torch.sim.stream(side):
        assert current() == (1, side)
        assert in_background(current).result(MAX_WAIT) == (0, torch.sim.default_stream(0))
    with torch.sim.device("sim:1"):
        assert current() == (1, torch.sim.default_stream(1))
    assert current() == (0, torch.sim.default_stream(0))


@on_gpu
def test_cuda_means_the_simulated_device_on_any_thread(gpu):
    def make():
        host, saved = torch.ones(2), io.BytesIO()
        torch.save({"x": host}, saved)
        saved.seek(0)
        with torch.device("cuda"):
            by_default = torch.ones(2)
        return [
            by_default,
            host.cuda(),
            host.to("cuda", torch.float32),
            host.to(device=torch.device("cuda:0")),
            host.to(0),
            host.pin_memory().cuda(non_blocking=True),
            host.new_ones(2, device="cuda"),
            torch.ones_like(host, device="cuda"),
            torch.tensor([1.0, 1.0], device="cuda"),
            torch.load(saved, map_location="cuda")["x"],
            torch.nn.LayerNorm(2).cuda().weight,
            torch.nn.LayerNorm(2, device="cuda").weight,
        ]

    plain = type(torch.empty(0, device="sim"))
    for tensor in in_background(make).result(MAX_WAIT):
        assert type(tensor) is plain and tensor.is_cuda and not tensor.is_cpu
        assert tensor.device == torch.device("sim:0") and tensor.tolist() == [1, 1]
    assert torch.cuda.is_available() and torch.cuda.Stream is MockStream


@on_gpu
def test_memory_is_real_and_starts_poisoned(gpu):
    fresh = torch.empty(4, device="sim")
    assert fresh.isnan().all() and torch.empty_like(fresh, dtype=torch.int8).tolist() == [-1] * 4
    tensor = torch.zeros(2, 3, dtype=torch.uint8, device="sim")
    ctypes.memset(tensor[1].data_ptr(), 7, 2)
    assert tensor.tolist() == [[0, 0, 0], [7, 7, 0]]
    assert tensor.as_strided((2,), (2,), 1).tolist() == [0, 7]
    assert tensor.resize_(8).tolist() == [0, 0, 0, 7, 7, 0, 255, 255]
    assert ctypes.string_at(tensor.data_ptr() + 3, 2) == b"\7\7"
    before = torch.sim.memory_allocated()
    del tensor
    assert torch.sim.memory_allocated() == before - 8


@on_gpu
def test_every_dtype_goes_there_and_back(gpu):
    raw = torch.arange(64, dtype=torch.uint8) % 2
    checked = 0
    for dtype in {each for each in vars(torch).values() if isinstance(each, torch.dtype)}:
        if str(dtype).startswith("torch.q"):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            there = raw.view(dtype).to("sim")
            assert there.dtype == torch.empty(2, dtype=dtype, device="sim").dtype == dtype
            for tensor in (there, pickle.loads(pickle.dumps(there))):
                assert torch.equal(tensor.cpu().view(torch.uint8), raw), dtype
                assert torch.equal(tensor.view(torch.uint8).cpu(), raw), dtype
        checked += 1
    assert checked > 20


PROGRAMS = [
    lambda x: x.t()[1:].contiguous() @ x,
    lambda x: x.clone().t_().unsqueeze_(0).mul_(2),
    lambda x: torch.add(x, 1, out=x.new_empty(0)),
    lambda x: torch.cat(x.split(1)[::-1]).max(1).indices,
    lambda x: x[x > 0] + x[[0, 1], [1, 2]].sum() + torch.tensor(2.0),
    lambda x: torch.complex(x, x).conj().imag,
    lambda x: torch.complex(x, x).conj() * 2,
    lambda x: x.new_empty(0).set_(x.untyped_storage(), 1, (2,), (2,)),
    lambda x: x[:1].expand(3, 4).reshape(-1).to(torch.bfloat16),
    lambda x: torch.nn.functional.conv2d(x[None, None], x[None, None, :2, :2]),
    lambda x: torch.nn.functional.scaled_dot_product_attention(x[None], x[None], x[None]),
    lambda x: torch._foreach_add([x, x], 1)[1],
    lambda x: torch.tensor([x[0, 0], x[1, 1]], device=x.device),
    lambda x: torch.asarray(x[1], dtype=torch.float64, copy=True, device=x.device),
    lambda x: torch.rand(2, device=x.device, generator=torch.Generator(x.device).manual_seed(1)),
    lambda x: copy.deepcopy(x.t()),
    lambda x: pickle.loads(pickle.dumps(x[:, 1:])),
]


@pytest.mark.parametrize("inference", [False, True])
@on_gpu
def test_operations_give_what_the_cpu_gives(gpu, inference):
    host = torch.randn(3, 4)
    there = host.to("sim:1")
    with torch.inference_mode(inference):
        for program in PROGRAMS:
            for operand in (there, there.clone()):
                result = program(operand)
                assert result.device == there.device
                torch.testing.assert_close(result.cpu(), program(host))


@on_gpu
def test_what_cuda_refuses(gpu):
    there, host = torch.ones(2, device="sim"), torch.ones(2)
    for wrong in (
        lambda: there + host,
        lambda: there + there.to("sim:1"),
        lambda: torch.cat([host, there]),
        lambda: torch.tensor(1.0).add_(there.sum()),
        lambda: host[there.long()],
    ):
        with pytest.raises(RuntimeError, match="same device"):
            wrong()
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        there.numpy()


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@on_gpu
def test_training_matches_the_cpu(gpu, optimizer):
    def train(device):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)]
        layers[2].weight = layers[0].weight
        model, batch = (
            torch.nn.Sequential(*layers[:2], torch.nn.Tanh(), layers[2]),
            torch.rand(8, 4),
        )
        layers[0].bias.requires_grad_(False)
        stepper = getattr(torch.optim, optimizer)(model.parameters(), lr=0.1)
        model.to(device)
        assert layers[2].weight is layers[0].weight
        for _ in range(3):
            stepper.zero_grad()
            model(batch.to(device)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            stepper.step()
        saved = io.BytesIO()
        torch.save(model.state_dict(), saved)
        saved.seek(0)
        twin = copy.deepcopy(model)
        twin.load_state_dict(torch.load(saved))
        return twin.cpu().state_dict()

    with torch.sim.stream(torch.sim.Stream(1)):
        torch.testing.assert_close(train("cuda"), train("cpu"))


@on_gpu
def test_an_error_in_a_backward_pass_reaches_the_caller(gpu):
    leaf, weight = torch.ones(2, device="sim", requires_grad=True), torch.ones(2, device="sim")
    checkpoint = import_module("torch.utils.checkpoint").checkpoint
    checkpoint(torch.mul, leaf, leaf, use_reentrant=False).sum().backward()
    assert leaf.grad.tolist() == [2, 2]
    loss, side = (leaf * weight).sum(), MockStream()
    torch.sim.synchronize()
    with side:
        weight.data.add_(1)
    with pytest.raises(Violation):
        loss.backward()
    only_violation("read-after-write")
    side.synchronize()
    leaf.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        leaf.sum().backward()


def make_parameter():
    return torch.nn.Parameter(torch.arange(6.0, device="sim").view(2, 3).t())


def test_a_tensor_reaches_a_process_without_the_device_on_the_cpu(gpu):
    parameter = gpu.call(make_parameter)
    assert type(parameter) is torch.nn.Parameter and parameter.is_cpu and parameter.requires_grad
    assert parameter.tolist() == [[0, 3], [1, 4], [2, 5]] and not hasattr(torch, "sim")


def check_distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    tokens, loss = model.generate(prompt, **options), model(prompt, labels=prompt).loss.item()
    model.to("cuda")
    assert model.generate(prompt.cuda(), **options).tolist() == tokens.tolist()
    there = model(prompt.cuda(), labels=prompt.cuda()).loss
    there.backward()
    assert there.item() == pytest.approx(loss, rel=1e-4)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.grad.device.type == "sim"


@pytest.mark.long
def test_distilgpt2_runs(gpu):
    pytest.importorskip("transformers")
    gpu.call(check_distilgpt2)
