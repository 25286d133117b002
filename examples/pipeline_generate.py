"""Pipeline-parallel text generation: a language model split over two Ray actors.

Each actor holds about half of the parameters. One execution of the graph generates a whole text: a
loop runs between the actors, the KV caches stay on them as its state, and the tokens stream to the
driver. Two prompts are in the loop at once, so that the first actor works on one while the second
works on the other. Decoding is greedy.
"""

import argparse
import asyncio
import shutil
import sys
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, starmap
from typing import Any

import local_ray  # before ray; in your own program, ray.init() is enough
import ray
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
)
from transformers.utils.logging import disable_progress_bar

from tensorwire.dag import CompiledDAG, InputNode, Loop

IN_FLIGHT = 2
PROMPTS = ["The history of the city begins", "Once upon a time, a young engineer"]
# What each family calls its list of layers and its final norm.
FAMILIES = {"gpt2": ("h", "ln_f"), "llama": ("layers", "norm")}

#: The new tokens of each prompt, by the prompt's number.
Tokens = dict[int, list[int]]
#: Without a loop: a prompt's number, and the data for its next step. None ends the sequence.
Message = tuple[int, Any]


def cost(module: torch.nn.Module) -> int:
    """Making a token reads every parameter once."""
    return sum(parameter.numel() for parameter in module.parameters())


def share(layer_costs: list[int], head_cost: int, rank: int, stages: int) -> slice:
    """The layers of stage `rank`. The last stage also has the head, so it gets fewer, or none."""
    before = [0, *accumulate(layer_costs)]

    def cut(stage: int) -> int:
        ideal = (before[-1] + head_cost) * stage / stages
        # The first stage keeps a layer, whose cache tells it the position.
        return stage and min(range(1, len(before)), key=lambda layer: abs(before[layer] - ideal))

    return slice(cut(rank), cut(rank + 1))


class Stage:
    """Part `rank` of a model cut into `stages` parts."""

    def __init__(self, name: str, rank: int, stages: int, threads: int = 1) -> None:
        torch.set_num_threads(threads)
        model = AutoModelForCausalLM.from_pretrained(name)
        layers_name, norm_name = FAMILIES[model.config.model_type]
        self.first, self.last = rank == 0, rank == stages - 1
        self.eos = model.generation_config.eos_token_id

        body = model.base_model
        head = torch.nn.Sequential(getattr(body, norm_name), model.get_output_embeddings())
        setattr(body, norm_name, torch.nn.Identity())
        layers = getattr(body, layers_name)
        layers = layers[share([cost(layer) for layer in layers], cost(head), rank, stages)]
        setattr(body, layers_name, layers)
        # The model takes its position from layer 0 of the cache, so each stage counts from 0.
        for index, layer in enumerate(layers):
            for module in layer.modules():
                if hasattr(module, "layer_idx"):
                    module.layer_idx = index
        if not self.first:
            body.set_input_embeddings(None)
            if hasattr(body, "wpe"):  # GPT-2 would add its position embeddings again
                zeros = torch.zeros(model.config.n_positions, 1, dtype=model.dtype)
                body.wpe = torch.nn.Embedding.from_pretrained(zeros)
        self.body = body if layers else None
        self.head = head if self.last else None

    @torch.inference_mode()
    def forward(self, data: Any, cache: DynamicCache | None) -> tuple[Any, DynamicCache]:
        """The first stage takes a prompt or a token, and the last gives the next token. Between
        stages go hidden states. A sequence starts with no cache."""
        cache = DynamicCache() if cache is None else cache
        if self.body is not None:
            name = "input_ids" if self.first else "inputs_embeds"
            given = {name: torch.tensor(data).view(1, -1) if self.first else data}
            data = self.body(**given, cache=cache, use_cache=True).last_hidden_state
        if self.head is None:
            return data, cache
        # NumPy's argmax is several times as fast as torch's.
        return int(self.head(data[:, -1]).float().numpy().argmax()), cache

    def sample(
        self, hidden: torch.Tensor, cache: DynamicCache | None, stop_tokens: list[int]
    ) -> tuple[int, DynamicCache, bool]:
        token, cache = self.forward(hidden, cache)
        return token, cache, token in stop_tokens


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    max_new_tokens: int
    stop_tokens: list[int]


def compile_loop(first: Any, second: Any, job: Job) -> CompiledDAG:
    """A graph from a prompt to the stream of its new tokens."""
    limits = {"max_active": IN_FLIGHT, "max_turns": job.max_new_tokens}
    with InputNode() as prompt, Loop(prompt, None, None, **limits) as loop:
        tokens, near, far = loop.state  # the two caches never leave their actors
        hidden, near = first.forward.options(num_returns=2).bind(tokens, near)
        token, far, done = second.sample.options(num_returns=3).bind(
            hidden.with_tensor_transport(), far, job.stop_tokens
        )
        loop.repeat(token, near, far, until=done)
    return token.compile()


def generate(
    graph: CompiledDAG, job: Job, show: Callable[[int, int | None], None] = lambda *_: None
) -> Tokens:
    """Calls `show(prompt number, token)` as tokens arrive, and with None at the end of a text."""

    async def follow(sequence: int, prompt: list[int]) -> list[int]:
        tokens = []
        async with await graph.execute_async(prompt) as stream:
            async for token in stream:
                tokens.append(token)
                show(sequence, token)
        show(sequence, None)
        return tokens

    async def follow_all() -> list[list[int]]:
        return await asyncio.gather(*starmap(follow, enumerate(job.prompts)))

    return dict(enumerate(asyncio.run(follow_all())))


class KeyedStage(Stage):
    """For comparison. Without a loop, a stage keeps a table of caches, which the driver clears."""

    def __init__(self, name: str, rank: int, stages: int, threads: int = 1) -> None:
        super().__init__(name, rank, stages, threads)
        self.caches: dict[int, DynamicCache] = {}

    def step(self, message: Message) -> Message:
        sequence, data = message
        cache = self.caches.pop(sequence, None)
        if data is not None:
            data, self.caches[sequence] = self.forward(data, cache)
        return sequence, data


def drive(
    job: Job, submit: Callable[[Message], Any], get: Callable[[Any], Message] = ray.get
) -> Iterator[Message]:
    """For comparison, the driver submits every token. Yields what `generate` would show."""
    waiting = deque(enumerate(job.prompts))
    counts = [0] * len(job.prompts)
    refs: deque[Any] = deque()
    while waiting or refs:
        while waiting and len(refs) < IN_FLIGHT:
            refs.append(submit(waiting.popleft()))
        sequence, token = get(refs.popleft())  # a pipeline finishes its work in order
        if token is not None:
            counts[sequence] += 1
            ended = token in job.stop_tokens or counts[sequence] == job.max_new_tokens
            refs.append(submit((sequence, None if ended else token)))
        yield sequence, token


def tokens_by_prompt(events: Iterable[Message]) -> Tokens:
    tokens = defaultdict(list)
    for sequence, token in events:
        if token is not None:
            tokens[sequence].append(token)
    return dict(tokens)


def generate_alone(name: str, job: Job) -> Tokens:
    """The model's own greedy output, from transformers in this process."""
    model = AutoModelForCausalLM.from_pretrained(name)
    # In place of the model's settings, which may ask for sampling or penalties.
    model.generation_config = GenerationConfig(
        max_new_tokens=job.max_new_tokens, eos_token_id=job.stop_tokens or None, pad_token_id=0
    )
    tokens = {}
    for sequence, prompt in enumerate(job.prompts):
        inputs = torch.tensor([prompt])
        output = model.generate(inputs, attention_mask=torch.ones_like(inputs))
        tokens[sequence] = output[0, len(prompt) :].tolist()
    return tokens


def measure(run: Callable[[], Tokens]) -> tuple[Tokens, float]:
    """The tokens, and the tokens per second."""
    start = time.perf_counter()
    tokens = run()
    return tokens, sum(map(len, tokens.values())) / (time.perf_counter() - start)


def measure_driven(job: Job, *calls: Callable[[Any], Any]) -> tuple[Tokens, float]:
    warm_up = replace(job, max_new_tokens=min(8, job.max_new_tokens))
    tokens_by_prompt(drive(warm_up, *calls))
    return measure(lambda: tokens_by_prompt(drive(job, *calls)))


def escape(text: str) -> str:
    """Spell out control characters, so that a model cannot send commands to the terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)


def wrap(text: str, columns: int) -> list[str]:
    rows, used = [""], 0
    for character in text:
        width = 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if used + width > columns:
            rows.append("")
            used = 0
        rows[-1] += character
        used += width
    return rows


class Screen:
    """Prints each text when it ends. On a terminal, shows the unfinished ones growing below."""

    def __init__(self, job: Job, tokenizer: Any) -> None:
        self.prompts, self.tokenizer = job.prompts, tokenizer
        self.unfinished: defaultdict[int, list[int]] = defaultdict(list)
        self.rows: list[str] = []

    def text(self, sequence: int, tokens: list[int]) -> str:
        # All tokens at once, because one character may span several.
        decoded = self.tokenizer.decode(self.prompts[sequence] + tokens, skip_special_tokens=True)
        return f"[{sequence + 1}] {escape(decoded)}"

    def show(self, sequence: int, token: int | None) -> None:
        frame = f"\x1b[{len(self.rows)}A\r\x1b[J" if self.rows else ""  # erase the last frame
        if token is None:
            frame += self.text(sequence, self.unfinished.pop(sequence)) + "\n\n"
        else:
            self.unfinished[sequence].append(token)
        if sys.stdout.isatty():
            columns, lines = shutil.get_terminal_size()
            texts = max(IN_FLIGHT, len(self.unfinished))
            height = max(1, (lines - 1) // texts - 1)  # what scrolls away cannot be erased
            self.rows = []
            for item in self.unfinished.items():
                whole_characters = self.text(*item).rstrip("\N{REPLACEMENT CHARACTER}")
                self.rows += [*wrap(whole_characters, columns)[-height:], ""]
            # With the terminal's own wrapping off, a misjudged width cannot add a row.
            frame += "\x1b[?7l" + "".join(f"{row}\n" for row in self.rows) + "\x1b[?7h"
        print(frame, end="", flush=True)


def prepare(name: str, prompts: list[str], max_new_tokens: int) -> tuple[Any, list[list[int]]]:
    """The tokenizer and the encoded prompts. Raises ValueError if the model cannot run them."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in FAMILIES:
        raise ValueError(f"its type is {config.model_type}; supported: {', '.join(FAMILIES)}")
    if config.num_hidden_layers < 2:
        raise ValueError("it needs at least two layers to be split")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    encoded = [tokenizer.encode(prompt, verbose=False) for prompt in prompts]
    for number, tokens in enumerate(encoded, 1):
        if not tokens:
            raise ValueError(f"its tokenizer gives no tokens for prompt {number}")
        if len(tokens) + max_new_tokens > config.max_position_embeddings:
            raise ValueError(
                f"prompt {number} needs {len(tokens)} + {max_new_tokens} tokens, "
                f"and the context length is {config.max_position_embeddings}"
            )
    return tokenizer, encoded


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="GPT-2 or Llama; a hub name or a folder")
    add("--prompt", action="append", help="repeat it for more prompts")
    add("--max-new-tokens", type=int, default=48, help="per prompt (default: %(default)s)")
    add("--threads", type=int, default=1, help="torch threads per process (default: %(default)s)")
    args = parser.parse_args(argv)
    args.prompt = args.prompt or PROMPTS
    if args.max_new_tokens < 1:
        sys.exit("error: --max-new-tokens must be at least 1")
    if args.threads < 1:
        sys.exit("error: --threads must be at least 1")
    if "" in args.prompt:
        sys.exit("error: --prompt must not be empty")
    if any(unicodedata.category(c) == "Cs" for c in "".join(args.prompt)):
        sys.exit("error: --prompt has bytes that are not valid text")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        tokenizer, prompts = prepare(args.model, args.prompt, args.max_new_tokens)
        # First, so that only one process downloads.
        whole = KeyedStage(args.model, 0, 1, args.threads)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"error: cannot run {args.model!r}: {reason}")
    stop_tokens = [whole.eos] if isinstance(whole.eos, int) else whole.eos or []
    job = Job(prompts, args.max_new_tokens, stop_tokens)

    print(f"Splitting {args.model} over two actors\n", flush=True)
    local_ray.start(log_to_driver=False)  # a log line would break the redrawn text
    stage = ray.remote(KeyedStage)
    first, second = (stage.remote(args.model, rank, 2, args.threads) for rank in (0, 1))

    results = {}
    with compile_loop(first, second, job) as graph:
        shown = generate(graph, job, Screen(job, tokenizer).show)
        print(f"Timing with {args.threads} torch thread(s) per process, no batching, no printing")
        results["tensorwire loop"] = measure(partial(generate, graph, job))
    results["plain .remote()"] = measure_driven(
        job, lambda message: second.step.remote(first.step.remote(message))
    )
    results["single process"] = measure_driven(job, whole.step, lambda result: result)

    _, baseline = results["single process"]
    for label, (_, rate) in results.items():
        print(f"  {label:<18}{rate:8.1f} tokens/s  {rate / baseline:5.2f}x")
    disable_progress_bar()  # the model loads a second time
    expected = generate_alone(args.model, job)
    outputs = {"the printed text": shown, **{label: each for label, (each, _) in results.items()}}
    if differing := [label for label, tokens in outputs.items() if tokens != expected]:
        sys.exit(f"error: the tokens of {' and '.join(differing)} differ from the model's own")
    print(f"All {sum(map(len, expected.values()))} tokens equal the model's own greedy output.")


if __name__ == "__main__":
    main()
