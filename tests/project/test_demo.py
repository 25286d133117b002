"""The pipeline-parallel generator in examples/."""

import importlib.util
import re
import sys
import weakref
from pathlib import Path

import pytest

from tests.support import scripts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("hub_session")

SCRIPT = Path(__file__).parents[2] / "examples" / "pipeline_generate.py"
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def demo():
    # Kept out of sys.modules, so that actors get its class by value, as from a script.
    spec = importlib.util.spec_from_file_location("pipeline_generate", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        spec.loader.exec_module(module)
    yield module
    torch.set_num_threads(threads)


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
        initializer_range=0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def reference(name, job):
    """What transformers' own `generate` gives for each prompt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = {}
    for number, prompt in enumerate(job.prompts):
        output = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            do_sample=False,
            max_new_tokens=job.max_new_tokens,
            eos_token_id=job.stop_tokens or None,
        )
        tokens[number] = output[0, len(prompt) :].tolist()
    return tokens


@pytest.mark.long
def test_greedy_tokens_equal_those_of_generate(demo, local_cluster, distilgpt2, tokenizer):
    ray = local_cluster
    texts = [*demo.PROMPTS, demo.PROMPTS[0], "東京の天気は", "A"]
    job = demo.Job([tokenizer.encode(text) for text in texts], 16, [tokenizer.eos_token_id])
    actors = [ray.remote(demo.Stage).remote(distilgpt2, rank, 2) for rank in (0, 1)]
    try:
        with demo.compile_loop(*actors, job) as graph:
            tokens = demo.generate(graph, job)
    finally:
        for actor in actors:
            ray.kill(actor)
    assert tokens == reference(distilgpt2, job)


def job_that_stops_early(demo, name):
    prompts = [[3, 4, 5], [6], [7, 8]]
    return demo.Job(prompts, 12, [reference(name, demo.Job(prompts, 12, []))[0][3]])


@pytest.mark.parametrize(
    "tiny_model", [pytest.param("gpt2", marks=pytest.mark.long), "llama"], indirect=True
)
def test_each_text_has_one_cache_on_each_actor_until_it_ends(demo, local_cluster, tiny_model):
    class Watched(demo.Stage):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.alive, self.alive_at_each_start = weakref.WeakValueDictionary(), []

        def forward(self, data, cache):
            assert cache is None or self.alive[id(cache)] is cache
            data, after = super().forward(data, cache)
            if cache is None:
                self.alive[id(after)] = after
                self.alive_at_each_start.append(len(self.alive))
            return data, after

        def counts(self):
            return len(self.alive_at_each_start), max(self.alive_at_each_start), len(self.alive)

    ray, job, shown = local_cluster, job_that_stops_early(demo, tiny_model), []
    actors = [ray.remote(Watched).remote(tiny_model, rank, 2) for rank in (0, 1)]
    try:
        with demo.compile_loop(*actors, job) as graph:
            tokens = demo.generate(graph, job, lambda *event: shown.append(event))
            graph.drain()
            for started, most, left in ray.get([actor.counts.remote() for actor in actors]):
                assert (started, left) == (3, 0) and most <= demo.IN_FLIGHT
    finally:
        for actor in actors:
            ray.kill(actor)
    assert tokens == demo.tokens_by_prompt(shown) == reference(tiny_model, job)
    assert tokens == demo.generate_alone(tiny_model, job)
    assert len(tokens[0]) <= 4 < max(map(len, tokens.values()))


def test_driven_sequences_stop_at_eos_and_free_their_caches(demo, tiny_model):
    job = job_that_stops_early(demo, tiny_model)
    first, second = (demo.KeyedStage(tiny_model, rank, 2) for rank in (0, 1))
    cached = []

    def submit(message):
        cached.append(len(first.caches))
        return first.step(message)

    tokens = demo.tokens_by_prompt(demo.drive(job, submit, second.step))
    assert tokens == reference(tiny_model, job)
    assert len(tokens[0]) <= 4 < max(map(len, tokens.values()))
    assert max(cached) == 2
    assert not first.caches and not second.caches


@pytest.mark.long
def test_each_stage_holds_only_its_part(demo, distilgpt2):
    first, second = (demo.Stage(distilgpt2, rank, 2) for rank in (0, 1))
    assert len(first.body.h) == 6
    assert first.head is None
    assert second.body is None
    assert demo.cost(second.head) / demo.cost(first.body.h) == pytest.approx(0.91, abs=0.01)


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
def test_layers_are_shared_by_cost(demo, layers, head, counts):
    numbers = range(len(layers))
    parts = [numbers[demo.share(layers, head, rank, len(counts))] for rank in range(len(counts))]
    assert [len(part) for part in parts] == counts
    assert [number for part in parts for number in part] == list(numbers)


@pytest.mark.parametrize("stages", [1, 3, 5])
def test_any_number_of_stages_gives_the_same_tokens(demo, tiny_model, stages):
    job = demo.Job([[3, 4, 5], [6]], 8, [])
    parts = [demo.KeyedStage(tiny_model, rank, stages) for rank in range(stages)]

    def submit(message):
        for part in parts:
            message = part.step(message)
        return message

    tokens = demo.tokens_by_prompt(demo.drive(job, submit, lambda result: result))
    assert tokens == reference(tiny_model, job)
    later = [name for part in parts[1:] if part.body for name, _ in part.body.named_parameters()]
    assert parts[-1].head is not None and all(part.head is None for part in parts[:-1])
    assert not {"wte.weight", "embed_tokens.weight"} & set(later)


def show(demo, tokenizer, capsys, *texts):
    """The output when the model continues each prompt "> " with one of these texts."""
    replies = [tokenizer.encode(text) for text in texts]
    job = demo.Job([tokenizer.encode("> ")] * len(texts), len(replies[0]), [])

    def submit(message):
        sequence, data = message
        return sequence, None if data is None else replies[sequence].pop(0)

    screen = demo.Screen(job, tokenizer)
    for event in demo.drive(job, submit, lambda result: result):
        screen.show(*event)
    return capsys.readouterr().out


def test_piped_text_is_whole_and_has_no_control_characters(demo, tokenizer, capsys):
    output = show(demo, tokenizer, capsys, *["🦊\x1b[2J\x9b\r\n"] * 2)
    assert output == "".join(rf"[{n}] > 🦊\x1b[2J\x9b\r\n" + "\n\n" for n in (1, 2))


def test_a_terminal_shows_texts_growing_within_the_screen(demo, tokenizer, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("LINES", "8")
    text = "🦊" * 20
    output = show(demo, tokenizer, capsys, text, text, text)
    assert "\N{REPLACEMENT CHARACTER}" not in output
    screen, frames = [], []
    for erased, frame in re.findall(r"(?:\x1b\[(\d+)A\r\x1b\[J)?(.*?)\x1b\[\?7h", output, re.S):
        assert int(erased or 0) < 8
        del screen[len(screen) - int(erased or 0) :]
        screen += frame.replace("\x1b[?7l", "").splitlines()
        frames.append(list(screen))
    assert ["[1] > 🦊🦊", "🦊", "", "[2] > 🦊🦊", "🦊", ""] in frames
    assert screen == [row for n in (1, 2, 3) for row in (f"[{n}] > {text}", "")]


FLAGS = ["--max-new-tokens", "3", "--prompt", "Hello", "--prompt", "Grüße", "--prompt", "Hello"]


def assert_generated(printed):
    texts = re.findall(r"^\[(\d)\] (Hello|Grüße)", printed, re.M)
    assert sorted(texts) == [("1", "Hello"), ("2", "Grüße"), ("3", "Hello")]
    for label in ("tensorwire loop", "plain .remote()", "single process"):
        assert re.search(rf"{re.escape(label)} +[\d.]+ tokens/s", printed)
    assert "All 9 tokens equal the model's own greedy output" in printed
    assert "\x1b" not in printed


def test_it_runs_a_tiny_model(demo, local_cluster, tokenizer, tmp_path, monkeypatch, capsys):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, initializer_range=0.5)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(demo.local_ray, "start", lambda **options: None)
    demo.main(["--model", str(tmp_path), *FLAGS])
    assert_generated(capsys.readouterr().out)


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
