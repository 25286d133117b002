"""Pipeline-parallel text generation: a language model split over two Ray actors.

Each actor holds about half of the parameters, and the KV caches of its layers. Two prompts are in
flight, so that the first actor works on one while the second works on the other. Decoding is
greedy.
"""

import argparse
import shutil
import sys
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import local_ray  # before ray; in your own program, ray.init() is enough
import ray
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from tensorwire.dag import CompiledDAG, InputNode

IN_FLIGHT = 2
PROMPTS = ["The history of the city begins", "Once upon a time, a young engineer"]
# What each family calls its list of layers and its final norm.
FAMILIES = {"gpt2": ("h", "ln_f"), "llama": ("layers", "norm")}

# A sequence's number and its data: token ids into the first stage, hidden states between stages,
# the next token out of the last. None ends the sequence.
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
    """Part `rank` of a model cut into `stages` parts, with a KV cache for each sequence."""

    def __init__(self, name: str, rank: int, stages: int, threads: int = 1) -> None:
        torch.set_num_threads(threads)
        model = AutoModelForCausalLM.from_pretrained(name)
        layers_name, norm_name = FAMILIES[model.config.model_type]
        self.first, self.last = rank == 0, rank == stages - 1
        self.eos = model.generation_config.eos_token_id
        self.caches: defaultdict[int, DynamicCache] = defaultdict(DynamicCache)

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

    def forward(self, message: Message) -> Message:
        sequence, data = message
        if data is None:
            self.caches.pop(sequence, None)
            return message
        with torch.inference_mode():
            if self.body is not None:
                given = (
                    {"input_ids": torch.tensor([data])} if self.first else {"inputs_embeds": data}
                )
                output = self.body(**given, cache=self.caches[sequence], use_cache=True)
                data = output.last_hidden_state
            if self.head is None:
                return sequence, data
            # NumPy's argmax is several times as fast as torch's.
            return sequence, int(self.head(data[:, -1]).float().numpy().argmax())


def compile_pipeline(first: Any, second: Any) -> CompiledDAG:
    with InputNode() as tokens:
        hidden = first.forward.bind(tokens).with_tensor_transport()
        next_token = second.forward.bind(hidden)
    return next_token.experimental_compile()


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    max_new_tokens: int
    stop_tokens: list[int]


def generate(
    job: Job, submit: Callable[[Message], Any], get: Callable[[Any], Message] = ray.get
) -> Iterator[tuple[int, int | None]]:
    """Yield (prompt number, token) as tokens arrive, and (prompt number, None) at each end."""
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
            refs.append(submit((sequence, None if ended else [token])))
        yield sequence, token


def tokens_by_prompt(events: Iterable[tuple[int, int | None]]) -> dict[int, list[int]]:
    """The new tokens of each prompt."""
    tokens = defaultdict(list)
    for sequence, token in events:
        if token is not None:
            tokens[sequence].append(token)
    return dict(tokens)


def measure(job: Job, *calls: Callable[[Any], Any]) -> tuple[dict[int, list[int]], float]:
    """Warm up, then generate without printing. Returns the tokens and the tokens per second."""
    tokens_by_prompt(generate(replace(job, max_new_tokens=min(8, job.max_new_tokens)), *calls))
    start = time.perf_counter()
    tokens = tokens_by_prompt(generate(job, *calls))
    return tokens, sum(map(len, tokens.values())) / (time.perf_counter() - start)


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


def stream(job: Job, events: Iterable[tuple[int, int | None]], tokenizer: Any) -> None:
    """Print each text when it ends. On a terminal, show the unfinished ones growing below."""

    def text(sequence: int, tokens: list[int]) -> str:
        # All tokens at once, because one character may span several.
        decoded = tokenizer.decode(job.prompts[sequence] + tokens, skip_special_tokens=True)
        return f"[{sequence + 1}] {escape(decoded)}"

    unfinished: defaultdict[int, list[int]] = defaultdict(list)
    rows: list[str] = []
    for sequence, token in events:
        frame = f"\x1b[{len(rows)}A\r\x1b[J" if rows else ""  # erase the last frame
        if token is None:
            frame += text(sequence, unfinished.pop(sequence)) + "\n\n"
        else:
            unfinished[sequence].append(token)
        if sys.stdout.isatty():
            columns, lines = shutil.get_terminal_size()
            height = max(1, (lines - 1) // IN_FLIGHT - 1)  # what scrolls away cannot be erased
            rows = []
            for item in unfinished.items():
                whole_characters = text(*item).rstrip("\N{REPLACEMENT CHARACTER}")
                rows += [*wrap(whole_characters, columns)[-height:], ""]
            # With the terminal's own wrapping off, a misjudged width cannot add a row.
            frame += "\x1b[?7l" + "".join(f"{row}\n" for row in rows) + "\x1b[?7h"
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
        whole = Stage(args.model, 0, 1, args.threads)  # first, so that only one process downloads
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"error: cannot run {args.model!r}: {reason}")
    stop_tokens = [whole.eos] if isinstance(whole.eos, int) else whole.eos or []
    job = Job(prompts, args.max_new_tokens, stop_tokens)

    print(f"Splitting {args.model} over two actors\n", flush=True)
    local_ray.start(log_to_driver=False)  # a log line would break the redrawn text
    first, second = (ray.remote(Stage).remote(args.model, rank, 2, args.threads) for rank in (0, 1))

    results = {}
    with compile_pipeline(first, second) as graph:
        stream(job, generate(job, graph.execute), tokenizer)
        print(f"Timing with {args.threads} torch thread(s) per process, no batching, no printing")
        results["tensorwire graph"] = measure(job, graph.execute)
    results["plain .remote()"] = measure(
        job, lambda message: second.forward.remote(first.forward.remote(message))
    )
    results["single process"] = measure(job, whole.forward, lambda result: result)

    expected, baseline = results["single process"]
    for label, (_, rate) in results.items():
        print(f"  {label:<18}{rate:8.1f} tokens/s  {rate / baseline:5.2f}x")
    if differing := [label for label, (tokens, _) in results.items() if tokens != expected]:
        sys.exit(f"error: the tokens of {' and '.join(differing)} differ from a single process's")
    print(f"All three gave the same {sum(map(len, expected.values()))} tokens.")


if __name__ == "__main__":
    main()
