"""The demo in examples/: its model code, its traffic, its screen and its graph."""

import os
import re
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest

from examples import screen, traffic
from tests.support import scripts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
split_model = pytest.importorskip("examples.split_model")
pytestmark = pytest.mark.usefixtures("hub_session")

SCRIPT = Path(__file__).parents[2] / "examples" / "pipeline_generate.py"
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module", autouse=True)
def threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def demo():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        return pytest.importorskip("pipeline_generate")


@pytest.fixture(scope="module")
def tokenizer():
    # Downloads before the leak check starts: the hub client keeps threads and connections.
    transformers.AutoConfig.from_pretrained(MODEL)
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def distilgpt2(tokenizer):
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    return MODEL


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def tiny_model(request, tmp_path_factory):
    """A folder with a random model of three layers, whose weights are large enough to matter."""
    config = transformers.AutoConfig.for_model(
        request.param,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def reference(name, requests, stop_token=None):
    """What transformers' own `generate` gives for each request."""
    model, texts = transformers.AutoModelForCausalLM.from_pretrained(name), []
    for prompt, new_tokens, _ in requests:
        output = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            do_sample=False,
            max_new_tokens=new_tokens,
            eos_token_id=stop_token,
        )
        texts.append(output[0, len(prompt) :].tolist())
    return texts


REQUESTS = [traffic.Request([3, 4, 5], 12), traffic.Request([6], 9), traffic.Request([7, 8], 1)]


@pytest.mark.parametrize("parts", [1, 2, 3, 5])
def test_sequences_that_join_and_leave_a_batch_get_their_own_tokens(tiny_model, parts):
    model = [split_model.Part(tiny_model, rank, parts) for rank in range(parts)]
    caches = [[split_model.Cache(request.length) for request in REQUESTS] for _ in model]
    inputs, texts = {}, [[] for _ in REQUESTS]
    for turn in range(12):
        if turn < len(REQUESTS):  # so a prompt shares a pass with the others' single tokens
            inputs[turn] = REQUESTS[turn].prompt
        data = list(inputs.values())
        for part, own in zip(model, caches, strict=True):
            data = part.run(data, [own[number] for number in inputs])
        for number, token in zip(list(inputs), data, strict=True):
            texts[number] += token
            inputs[number] = token
            if model[-1].is_complete(*token, caches[-1][number]):
                del inputs[number]
    assert not inputs and texts == reference(tiny_model, REQUESTS)
    assert [part.head is not None for part in model] == [False] * (parts - 1) + [True]
    later = {name for part in model[1:] if part.body for name, _ in part.body.named_parameters()}
    assert not later & {"wte.weight", "embed_tokens.weight"}


def test_the_check_of_greedy_tokens_can_fail(tiny_model):
    model, (prompt, *_) = split_model.load(tiny_model), REQUESTS[0]
    (tokens,) = reference(tiny_model, REQUESTS[:1])
    assert split_model.is_greedy(model, prompt, tokens)
    assert not split_model.is_greedy(model, prompt, [*tokens[:-1], tokens[-1] ^ 1])


@pytest.mark.long
def test_each_part_holds_only_its_share(distilgpt2):
    first, second = (split_model.Part(distilgpt2, rank, 2) for rank in (0, 1))
    assert (len(first.body.h), len(second.body.h)) == (5, 1)
    assert first.head is None and second.body.wte is None


@pytest.mark.parametrize(
    ("layers", "head", "counts"),
    [
        ([10] * 6, 54, [6, 0]),
        ([10] * 12, 54, [9, 3]),
        ([10] * 12, 54, [6, 6, 0]),
        ([10] * 4, 1, [2, 2]),
        ([10] * 2, 500, [2, 0, 0]),
        ([30, 10, 10], 10, [1, 2]),
        ([90, 1], 1, [1, 0, 1]),
        ([10] * 3, 54, [3]),
    ],
)
def test_layers_are_shared_by_cost(layers, head, counts):
    numbers = range(len(layers))
    parts = [
        numbers[split_model.share(layers, head, rank, len(counts))] for rank in range(len(counts))
    ]
    assert [len(part) for part in parts] == counts
    assert [number for part in parts for number in part] == list(numbers)


def watched(demo, ray, name, stop_token):
    """Two stages that count their caches."""

    class Watched(demo.Stage):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.stop_tokens = [stop_token]
            self.alive, self.started, self.largest = weakref.WeakValueDictionary(), 0, 0

        def run(self, inputs, caches):
            for cache in caches:
                assert cache.length == 0 or self.alive[id(cache)] is cache
                self.alive[id(cache)] = cache
                self.started += cache.length == 0
            self.largest = max(self.largest, len(caches))
            return super().run(inputs, caches)

        def counts(self):
            return self.started, len(self.alive), self.largest

    path = f"{SCRIPT.parent}{os.pathsep}{os.environ['PYTHONPATH']}"
    stage = ray.remote(runtime_env={"env_vars": {"PYTHONPATH": path}})(Watched)
    return [stage.remote(name, rank, 2) for rank in (0, 1)]


def check_graph(demo, ray, name, requests, stop_token):
    first, second = actors = watched(demo, ray, name, stop_token)
    try:
        with demo.bind_loop(first.forward, second.sample).compile() as graph:
            texts = traffic.replay(requests, partial(demo.generate, graph)).tokens
            graph.drain()
            counts = ray.get([actor.counts.remote() for actor in actors])
    finally:
        for actor in actors:
            ray.kill(actor)
    assert texts == reference(name, requests, stop_token)
    for started, left, largest_batch in counts:
        assert (started, left) == (len(requests), 0) and largest_batch > 1
    return texts


@pytest.mark.parametrize(
    "tiny_model", [pytest.param("gpt2", marks=pytest.mark.long), "llama"], indirect=True
)
def test_each_text_has_one_cache_on_each_actor_until_it_ends(demo, local_cluster, tiny_model):
    stop_token = reference(tiny_model, REQUESTS[:1])[0][3]
    texts = check_graph(demo, local_cluster, tiny_model, REQUESTS * 12, stop_token)
    assert len(texts[0]) <= 4 < len(texts[1])


@pytest.mark.long
def test_the_demos_tokens_equal_those_of_generate(demo, local_cluster, distilgpt2, tokenizer):
    texts = [*traffic.PROMPTS, "東京の天気は", "A", "and so on " * 100]
    requests = traffic.at_random([tokenizer.encode(text) for text in texts], 16)
    check_graph(demo, local_cluster, distilgpt2, requests, tokenizer.eos_token_id)


def test_the_traffic_is_seeded_and_of_mixed_lengths():
    requests, again, other = (traffic.at_random([[0]] * 200, 9, seed) for seed in (1, 1, 2))
    assert requests == again != other
    assert {request.new_tokens for request in requests} == {5, 6, 7, 8, 9}
    assert requests[-1].arrival == pytest.approx(200 * traffic.GAP, rel=0.2)


def show(tokenizer, capsys, *texts):
    """The output when the model continues each prompt "> " with one of these texts, in turns."""
    shown = screen.Screen([tokenizer.encode("> ")] * len(texts), tokenizer.decode)
    for turn in zip(*([*tokenizer.encode(text), None] for text in texts), strict=True):
        for event in enumerate(turn):
            shown.show(*event)
    return capsys.readouterr().out


def test_piped_text_is_whole_and_has_no_control_characters(tokenizer, capsys):
    output = show(tokenizer, capsys, *["🦊\x1b[2J\x9b\r\n"] * 2)
    assert output == "".join(rf"[{n}] > 🦊\x1b[2J\x9b\r\n" + "\n\n" for n in (1, 2))


def test_a_terminal_shows_texts_growing_within_the_screen(tokenizer, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "11")
    monkeypatch.setenv("LINES", "3")
    text = "🦊" * 20
    output = show(tokenizer, capsys, text, text, text)
    assert "\N{REPLACEMENT CHARACTER}" not in output
    rows, frames = [], []
    for erased, frame in re.findall(r"(?:\x1b\[(\d+)A\r\x1b\[J)?(.*?)\x1b\[\?7h", output, re.S):
        assert int(erased or 0) < 3
        del rows[len(rows) - int(erased or 0) :]
        rows += frame.replace("\x1b[?7l", "").splitlines()
        frames.append(list(rows))
    assert ["[1] > 🦊🦊", "[2] > 🦊"] in frames and ["[1] 🦊🦊🦊", "[2] 🦊🦊🦊"] in frames
    assert rows == [row for n in (1, 2, 3) for row in (f"[{n}] > {text}", "")]


FLAGS = ["--max-new-tokens", "3", "--prompt", "Hello", "--prompt", "Grüße", "--prompt", "Hello"]


def assert_generated(printed):
    texts = re.findall(r"^\[(\d)\] (Hello|Grüße)", printed, re.M)
    assert sorted(texts) == [("1", "Hello"), ("2", "Grüße"), ("3", "Hello")]
    for label in ("batched", "unbatched"):
        assert re.search(rf" {label} +[\d.]+ tokens/s .* first token +\d+ ms", printed)
    count = sum(request.new_tokens for request in traffic.at_random([[0]] * 3, 3))
    assert f"All {count} tokens equal the model's unbatched greedy output" in printed
    assert "\x1b" not in printed


@pytest.mark.long
def test_it_runs_a_tiny_model(local_cluster, tokenizer, tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, initializer_range=0.5)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_generated(scripts.run_on(local_cluster, SCRIPT, "--model", tmp_path, *FLAGS))


@pytest.mark.long
def test_the_script_runs(distilgpt2):
    assert_generated(scripts.run(SCRIPT, *FLAGS))


def error_of(demo, *flags):
    with pytest.raises(SystemExit) as caught:
        demo.main(list(flags))
    assert re.fullmatch("error: .+", caught.value.code)
    return caught.value.code


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-new-tokens", "0"], "--max-new-tokens must be at least 1"),
        (["--max-new-tokens", "-3"], "--max-new-tokens must be at least 1"),
        (["--threads", "0"], "--threads must be at least 1"),
        (["--prompt", "Hi", "--prompt", ""], "must not be empty"),
        (["--prompt", "\udcff"], "not valid text"),
        (["--prompt", "Hi", "--max-new-tokens", "1024"], "1 + 1024 tokens"),
    ],
)
def test_bad_flags(demo, tokenizer, flags, message):
    assert message in error_of(demo, *flags)


def test_an_unknown_model(demo, tmp_path):
    assert f"cannot run '{tmp_path}/missing'" in error_of(demo, "--model", f"{tmp_path}/missing")


@pytest.mark.parametrize(
    ("family", "layers", "message"),
    [("bert", 2, "its type is bert"), ("gpt2", 1, "two layers"), ("gpt2", 2, "model.safetensors")],
)
def test_a_model_that_cannot_run(demo, tokenizer, tmp_path, family, layers, message):
    transformers.AutoConfig.for_model(family, num_hidden_layers=layers).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert message in error_of(demo, "--model", str(tmp_path))
