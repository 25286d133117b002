"""examples/http_server.py in a process of its own, with tiny random models and a real client."""

import json
import os
import re
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import pytest

from tests.support import leaks, scripts

torch = pytest.importorskip("torch")
httpx = pytest.importorskip("httpx2")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
split_model = pytest.importorskip("examples.split_model")

SCRIPT = Path(__file__).parents[2] / "examples" / "http_server.py"
#: A request for so many tokens outlasts any test.
ENDLESS = 1_000_000
MAX_REQUESTS = 3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folders of two versions of a model, whose tokens are single bytes."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {byte: number for number, byte in enumerate(sorted(bytewise.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, tokenizers.decoders.ByteLevel()
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=ENDLESS + 100,
        initializer_range=0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    folders = [str(tmp_path_factory.mktemp("model")) for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folders


def is_from(model, prompt, tokens):
    encoded = split_model.Tokenizer(model).encode(prompt, 0)
    return split_model.is_greedy(split_model.load(model), encoded, tokens)


class Server:
    def __init__(self, process, output):
        self.process = process
        leaks.eventually(lambda: "http" in output("stdout") or not process.is_alive(), 120)
        assert process.is_alive(), output("stderr")
        self.port = int(re.search(r"http://127.0.0.1:(\d+)", output("stdout"))[1])
        self.output = output

    def client(self):
        url = f"http://127.0.0.1:{self.port}"
        return httpx.Client(base_url=url, timeout=90, trust_env=False, verify=False)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def serving(ray, model):
    flags = ("--model", model, "--port=0", f"--max-requests={MAX_REQUESTS}")
    with scripts.started_on(ray, SCRIPT, *flags) as (process, output):
        yield Server(process, output)


@contextmanager
def post(client, prompt, count):
    """Gives the status and the events. Leaving the block disconnects, unless all have been read."""

    def events():
        lines = response.iter_lines()
        for name, data, gap in zip(lines, lines, lines, strict=True):
            assert gap == ""
            yield name.removeprefix("event: "), json.loads(data.removeprefix("data: "))

    body = {"prompt": prompt, "max_new_tokens": count}
    with client.stream("POST", "/generate", json=body) as response:
        yield response, events()


def ids(events):
    return [fields["id"] for name, fields in events if name == "token"]


class TestOneServer:
    """The last test stops it."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, local_cluster, models):
        before = leaks.snapshot()
        with serving(local_cluster, models[0]) as server:
            yield server
        assert not leaks.wait_for_release(before)

    @pytest.fixture
    def no_leaks(self):
        """A running graph maps memory as it needs it, so the check is around the server's life."""

    @pytest.fixture
    def client(self, server):
        with server.client() as client:
            yield client

    def test_it_streams_the_models_tokens_and_their_text(self, client, models):
        with post(client, "Grüße\n", 60) as (response, events):
            *tokens, (last, summary) = events
        assert response.headers["content-type"].startswith("text/event-stream")
        assert len(ids(tokens)) == 60 and is_from(models[0], "Grüße\n", ids(tokens))
        assert (last, summary["model"]) == ("done", models[0])
        pieces = "".join(fields["text"] for _, fields in tokens)
        assert "Grüße\n" + pieces == summary["text"].rstrip("\N{REPLACEMENT CHARACTER}")

    @pytest.mark.parametrize(
        ("body", "status", "message"),
        [
            (b"", 400, "not JSON"),
            (b"\xff{", 400, "not JSON"),
            pytest.param(b"[" * 100_000, 400, "not JSON", id="deep"),
            (b"[]", 400, "must be an object"),
            (b'{"prompt": "a", "top_k": 1}', 400, "only prompt and max_new_tokens"),
            (b"{}", 400, "must not be empty"),
            (b'{"prompt": ["a"]}', 400, "prompt must be of type str"),
            (rb'{"prompt": "\udcff"}', 400, "not valid text"),
            (b'{"prompt": "a", "max_new_tokens": true}', 400, "must be of type int"),
            (b'{"prompt": "a", "max_new_tokens": 0}', 400, "at least 1"),
            (b'{"prompt": "a", "max_new_tokens": 9999999}', 400, "context length"),
            pytest.param(b" " * (2**20 + 1), 413, "larger than", id="large"),
        ],
    )
    def test_a_bad_request_is_told_why(self, client, body, status, message):
        response = client.post("/generate", content=body)
        assert response.status_code == status and message in response.json()["error"]

    def test_overload_is_refused_until_a_disconnect_cancels_an_execution(self, client):
        def status():
            return client.post("/generate", json={"prompt": "a", "max_new_tokens": 1}).status_code

        def is_accepted():
            response, events = stack.enter_context(post(client, "a", ENDLESS))
            return response.status_code == 200 and next(events) and held.append(events) is None

        held = []
        for _ in range(2):  # the second time, every place must have been given back
            with ExitStack() as stack:
                for _ in range(MAX_REQUESTS):
                    leaks.eventually(is_accepted)
                # No place will ever be free, so an answer shows that the request did not wait.
                refused = client.post("/generate", json={"prompt": "a"})
                assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        leaks.eventually(lambda: status() == 200)

    def test_a_model_that_cannot_load_leaves_the_old_one(self, client, models, tmp_path):
        response = client.put("/model", json={"model": str(tmp_path)})
        assert response.status_code == 400 and "cannot load" in response.json()["error"]
        with post(client, "a", 20) as (_, events):
            assert is_from(models[0], "a", ids(events))

    @pytest.mark.long
    def test_a_swap_mixes_no_versions_and_sigterm_loses_no_request(self, server, client, models):
        old, new = models
        with ExitStack() as stack:
            _, before = stack.enter_context(post(client, "one", ENDLESS))
            tokens, is_swapped = ids(islice(before, 5)), threading.Event()

            def read_along():  # so that the last of these tokens are made after the swap
                while not is_swapped.is_set():
                    tokens.extend(ids(islice(before, 1)))
                tokens.extend(ids(islice(before, 200)))

            (reader := threading.Thread(target=read_along)).start()
            try:
                assert client.put("/model", json={"model": new}).json() == {"model": new}
            finally:
                is_swapped.set()
                reader.join()
            _, endless = stack.enter_context(post(client, "two", ENDLESS))
            _, finite = stack.enter_context(post(client, "three", 300))

            os.kill(server.process.pid, signal.SIGTERM)
            leaks.eventually(lambda: not server.is_listening())
            *whole, (last, summary) = finite
            assert (len(whole), last, summary["model"]) == (300, "done", new)
            assert len(going_on := ids(islice(endless, 500))) == 500
            assert len(ids(islice(before, 500))) == 500 and server.process.is_alive()
        server.process.join(60)
        assert server.process.exitcode == 0 and "Traceback" not in server.output("stderr")
        assert is_from(old, "one", tokens) and not is_from(new, "one", tokens)
        assert is_from(new, "two", going_on) and is_from(new, "three", ids(whole))


@pytest.mark.long
def test_an_actors_death_ends_its_replies_with_an_error_and_a_swap_mends_it(local_cluster, models):
    ray = local_cluster

    def stages():
        actors = ray._private.state.actors(actor_state_name="ALIVE").values()
        return {actor["Pid"] for actor in actors if actor["ActorClassName"] == "Stage"}

    others = stages()
    with serving(ray, models[0]) as server, server.client() as client:
        with post(client, "a", ENDLESS) as (_, events):
            next(events)
            os.kill(min(stages() - others), signal.SIGKILL)
            *_, (last, fields) = events
        assert last == "error" and "died" in fields["error"]
        assert client.post("/generate", json={"prompt": "a"}).status_code == 500
        assert client.put("/model", json={"model": models[1]}).status_code == 200
        with post(client, "a", 20) as (_, events):
            assert is_from(models[1], "a", ids(events))
        leaks.eventually(lambda: len(stages() - others) == 2)
        assert "Traceback" not in server.output("stderr")
