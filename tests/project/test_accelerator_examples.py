"""The examples of accelerator edges and collectives: on CPUs, and on simulated GPUs."""

import importlib.util
import re
from collections import Counter
from pathlib import Path

import pytest

from tensorwire.channels import is_accelerator_context_registered
from tensorwire.channels.testing import simulated_gpus
from tests.support import scripts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("hub_session")

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("tensor_parallel", "data_parallel", "pipeline_1f1b", "custom_accelerator")
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def examples():
    # Kept out of sys.modules, so that actors get their classes by value, as from a script.
    modules = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        for name in NAMES:
            spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
            modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(modules[name])
    return modules


@pytest.fixture(scope="module")
def common(examples):
    return examples["data_parallel"].common


@pytest.fixture
def run(examples, common, local_cluster, monkeypatch, capsys):
    """Runs an example's `main` on the tests' Ray, and returns what it printed."""

    def run(name, *flags, gpus=0):
        monkeypatch.setattr(common, "start_ray", lambda: gpus)
        with simulated_gpus():
            examples[name].main([str(flag) for flag in flags])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def tokenizer():
    # Before the leak check starts: the hub client keeps threads and connections.
    transformers.AutoConfig.from_pretrained(MODEL)
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def distilgpt2(examples, tokenizer):
    examples["tensor_parallel"].generate_alone(MODEL, [0], 1)


@pytest.fixture(scope="module")
def tiny_gpt2(tokenizer, tmp_path_factory):
    """Its 5 heads split unevenly, and its weights and biases are large enough to matter."""
    config = transformers.GPT2Config(
        n_embd=40, n_head=5, n_layer=2, n_inner=51, scale_attn_by_inverse_layer_idx=True
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if ".ln_" not in name:
            torch.nn.init.normal_(parameter, std=0.3)
    folder = tmp_path_factory.mktemp("gpt2")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.long
def test_tensor_parallel_on_cpus(run, distilgpt2):
    printed = run("tensor_parallel", "--max-new-tokens=16")
    assert "2 actor(s) on the CPU" in printed and "by CPUCommunicator" in printed
    assert "'The history of the city begins with the arrival of the first settlers" in printed
    assert "All 16 token(s) equal a single process's" in printed


@pytest.mark.long
def test_tensor_parallel_on_simulated_gpus(run, tiny_gpt2):
    printed = run("tensor_parallel", "--model", tiny_gpt2, "--max-new-tokens=12", gpus=2)
    assert "2 actor(s) on one GPU each" in printed and "by NcclCommunicator" in printed
    assert "All 12 token(s) equal a single process's" in printed


def test_shards_hold_a_part_each_and_add_up_to_the_model(examples, tiny_gpt2):
    shards = [examples["tensor_parallel"].Shard(tiny_gpt2, rank, 3, "cpu") for rank in range(3)]
    assert [shard.cache.shape[2] for shard in shards] == [2, 2, 1]
    assert [len(shard.body.h[0].mlp.c_proj.weight) for shard in shards] == [17, 17, 17]
    tokens = [5, 900, 17, 40000, 3, 77]
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(tiny_gpt2)(
            torch.tensor([tokens])
        ).logits[0]
    for start, end in ((0, 3), (3, 4), (4, 6), (0, 2)):  # the last starts again on a used cache
        hidden = shards[0].embed(tokens[start:end], start)
        for layer in range(2):
            hidden = sum(shard.attention(layer, hidden, start) for shard in shards)
            hidden = sum(shard.mlp(layer, hidden) for shard in shards)
        logit, token = max(shard.best_token(hidden) for shard in shards)
        assert token == expected[end - 1].argmax()
        assert logit == pytest.approx(expected[end - 1].max().item(), abs=1e-4)


def assert_trained(printed):
    first, last = re.search(r"The loss went from (\S+) to (\S+) in 6 step", printed).groups()
    assert float(last) < 0.95 * float(first)
    assert float(re.search(r"equal a single process's, to within (\S+)\.", printed)[1]) < 1e-5


@pytest.mark.parametrize(
    ("actors", "gpus", "where", "transport"),
    [
        (3, 0, "the CPU", "CPUCommunicator"),
        pytest.param(2, 2, "one GPU each", "NcclCommunicator", marks=pytest.mark.long),
        pytest.param(2, 1, "1/2 of a GPU each", "CPUCommunicator", marks=pytest.mark.long),
    ],
)
def test_data_parallel(run, actors, gpus, where, transport):
    printed = run("data_parallel", "--actors", actors, "--steps=6", gpus=gpus)
    assert f"{actors} actor(s) on {where}" in printed and f"by {transport}\n" in printed
    assert_trained(printed)


@pytest.mark.long
@pytest.mark.parametrize(
    ("stages", "gpus", "where", "transport"),
    [
        pytest.param(2, 0, "the CPU", "CPUCommunicator", marks=pytest.mark.long),
        (3, 3, "one GPU each", "NcclCommunicator"),
        (2, 1, "1/2 of a GPU each", "CUDA IPC"),
    ],
)
def test_pipeline_1f1b(run, stages, gpus, where, transport):
    printed = run("pipeline_1f1b", "--stages", stages, "--steps=6", gpus=gpus)
    assert f"{stages} actor(s) on {where}" in printed and f"by {transport}\n" in printed
    assert f"held at most {list(range(stages, 0, -1))} at once" in printed
    assert_trained(printed)


def test_the_schedule_is_the_textbook_one(examples):
    passes = list(examples["pipeline_1f1b"].schedule(3, 4))
    assert [" ".join(f"{d[0]}{n}" for d, s, n in passes if s == stage) for stage in range(3)] == [
        "f0 f1 f2 b0 f3 b1 b2 b3",
        "f0 f1 b0 f2 b1 f3 b2 b3",
        "f0 b0 f1 b1 f2 b2 f3 b3",
    ]


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 1), (1, 3), (4, 1), (4, 2), (5, 9)])
def test_each_microbatch_goes_there_and_back(examples, stages, microbatches):
    passes = list(examples["pipeline_1f1b"].schedule(stages, microbatches))
    path = [("forward", stage) for stage in range(stages)]
    path += [("backward", stage) for stage in reversed(range(stages))]
    assert Counter(n for _, _, n in passes) == dict.fromkeys(range(microbatches), 2 * stages)
    for microbatch in range(microbatches):
        assert [(d, stage) for d, stage, n in passes if n == microbatch] == path


@pytest.mark.long
def test_the_custom_accelerator_runs_and_conforms():
    printed = scripts.run(EXAMPLES / "custom_accelerator.py", "--conformance")
    assert "by SocketCommunicator\n" in printed
    assert "Both results equal a single process's" in printed
    assert re.search(r"passed \d\d+ conformance checks", printed)


@pytest.mark.long
def test_the_custom_allreduce_on_simulated_gpus(run):
    printed = run("custom_accelerator", gpus=2)
    assert "2 actor(s) on one GPU each" in printed and "by SocketCommunicator\n" in printed
    assert "Both results equal a single process's" in printed
    assert not is_accelerator_context_registered()


def exit_of(example, *flags):
    with pytest.raises(SystemExit) as caught:
        example.main(list(flags))
    return caught.value.code


@pytest.mark.parametrize("error", [1e-3, float("nan")])
@pytest.mark.parametrize("part", ["losses", "weights"])
@pytest.mark.parametrize("name", ["data_parallel", "pipeline_1f1b"])
def test_wrong_training_is_an_error(examples, common, monkeypatch, name, part, error):
    def train(model, batches, *_, gpus):
        model = torch.nn.Sequential(*model)
        right, wrong = (common.train_alone(model, batches) for _ in range(2))
        getattr(wrong, part)[-1] += error
        return [right, wrong] if name == "data_parallel" else wrong

    monkeypatch.setattr(common, "start_ray", lambda: 0)
    monkeypatch.setattr(examples[name], "train", train)
    assert f"from a single process's by {error:.1e}" in exit_of(examples[name], "--steps=2")


def test_other_wrong_results_are_errors(examples, common, monkeypatch, tiny_gpt2):
    generating, custom = examples["tensor_parallel"], examples["custom_accelerator"]
    monkeypatch.setattr(common, "start_ray", lambda: 0)
    monkeypatch.setattr(generating, "generate", lambda *_: [1, 2])
    monkeypatch.setattr(custom, "compute", lambda inputs, gpus: [8 * inputs, 6 * inputs])
    flags = ("--model", tiny_gpt2, "--max-new-tokens=2")
    assert "a single process gave" in exit_of(generating, *flags)
    assert "differ from a single process's" in exit_of(custom)


@pytest.mark.parametrize("name", NAMES)
def test_help(examples, capsys, name):
    assert exit_of(examples[name], "--help") == 0
    assert "default: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("tensor_parallel", "--actors=0", "--actors: must be a whole number of at least 1"),
        ("tensor_parallel", "--actors=13", "12 heads, too few for 13 actors"),
        ("tensor_parallel", "--max-new-tokens=1024", "6 + 1024 tokens"),
        ("tensor_parallel", "--prompt=", "the prompt has no tokens"),
        ("tensor_parallel", "--prompt=\udcff", "can't encode"),
        ("tensor_parallel", f"--model={EXAMPLES}", "cannot run"),
        ("data_parallel", "--steps=-1", "--steps: must be a whole number"),
        ("data_parallel", "--actors=5", "96 is not a multiple of --actors 5"),
        ("pipeline_1f1b", "--stages=1.5", "--stages: must be a whole number"),
        ("pipeline_1f1b", "--batch-size=4", "4 is not a multiple of --microbatches 6"),
        ("custom_accelerator", "--elements=many", "--elements: must be a whole number"),
    ],
)
def test_bad_flags(examples, tokenizer, capsys, name, flag, message):
    code = exit_of(examples[name], flag)
    assert code and message in f"{code}{capsys.readouterr().err}"
