"""Text generation with continuous batching, by a language model that is split over two Ray actors.

One execution of the graph generates a whole text: a loop runs between the actors, the KV caches
stay on them as its state, and the tokens stream to the driver. Requests arrive at random. Each
actor takes all that are waiting for it as one batch, so a request joins at its next pass and leaves
when its text is complete. Decoding is greedy.
"""

import argparse
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import local_ray  # before ray; in your own program, ray.init() is enough
import ray
import traffic
from screen import Screen
from split_model import Cache, Part, Tokenizer, is_greedy, load

from tensorwire.dag import CompiledDAG, DAGNode, InputNode, Loop, batched

MODEL = "distilbert/distilgpt2"
#: So many requests have caches at once. Others wait to enter the loop.
MAX_ACTIVE = 32
#: A batch is limited by its tokens, so that several long prompts do not hold up the others.
by_tokens = batched(max_size=256, size=lambda inputs, cache, length: len(inputs))


class Stage(Part):
    """Each argument is a list with an entry for each request in the batch, and so is the result."""

    @by_tokens
    def forward(self, inputs: list, caches: list, lengths: list[int]) -> list[tuple[Any, Cache]]:
        caches = [cache or Cache(length) for cache, length in zip(caches, lengths, strict=True)]
        return list(zip(self.run(inputs, caches), caches, strict=True))

    @by_tokens
    def sample(self, hidden: list, caches: list, lengths: list[int]) -> list[tuple]:
        results = self.forward(hidden, caches, lengths)
        return [(token, cache, self.is_complete(*token, cache)) for token, cache in results]


def bind_loop(forward: Any, sample: Any) -> DAGNode:
    """From a prompt and the length of the complete text, to the stream of new tokens."""
    with InputNode() as inp, Loop(inp.prompt, None, None, max_active=MAX_ACTIVE) as loop:
        tokens, near, far = loop.state  # the two caches never leave their actors
        hidden, near = forward.options(num_returns=2).bind(tokens, near, inp.length)
        token, far, done = sample.options(num_returns=3).bind(hidden, far, inp.length)
        loop.repeat(token, near, far, until=done)
    return token


async def generate(graph: CompiledDAG, request: traffic.Request) -> AsyncIterator[int]:
    async with await graph.execute_async(prompt=request.prompt, length=request.length) as stream:
        async for (token,) in stream:
            yield token


class ComparedStage(Stage):
    """Also runs the same code on one request at a time."""

    @batched(max_size=1)
    def forward_alone(self, inputs: list, caches: list, lengths: list[int]) -> list[tuple]:
        return self.forward(inputs, caches, lengths)

    @batched(max_size=1)
    def sample_alone(self, hidden: list, caches: list, lengths: list[int]) -> list[tuple]:
        return self.sample(hidden, caches, lengths)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="GPT-2 or Llama; a hub name or a folder")
    add("--prompt", action="append", help="repeat it for more requests (default: 16 prompts)")
    lengths = "each request asks for half to all of this (default: %(default)s)"
    add("--max-new-tokens", type=int, default=traffic.NEW_TOKENS, help=lengths)
    add("--seed", type=int, default=0, help="of the arrivals and lengths (default: %(default)s)")
    add("--threads", type=int, default=1, help="torch threads per actor (default: %(default)s)")
    args = parser.parse_args(argv)
    args.prompt = args.prompt or traffic.PROMPTS
    if args.max_new_tokens < 1:
        sys.exit("error: --max-new-tokens must be at least 1")
    if args.threads < 1:
        sys.exit("error: --threads must be at least 1")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        tokenizer = Tokenizer(args.model)
        prompts = [tokenizer.encode(prompt, args.max_new_tokens) for prompt in args.prompt]
        whole = load(args.model)  # first, so that only one process downloads
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"error: cannot run {args.model!r}: {reason}")
    requests = traffic.at_random(prompts, args.max_new_tokens, args.seed)

    print(f"Splitting {args.model} over two actors\n", flush=True)
    local_ray.start(log_to_driver=False)  # a log line would break the redrawn text
    stage = ray.remote(ComparedStage)
    first, second = (stage.remote(args.model, rank, 2, args.threads) for rank in (0, 1))

    with bind_loop(first.forward, second.sample).compile() as graph:
        screen = Screen(prompts, tokenizer.decode)
        shown = traffic.replay(requests, partial(generate, graph), screen.show)
        print(f"Timing the same {len(requests)} requests, with batches and without", flush=True)
        together = traffic.replay(requests, partial(generate, graph))
    with bind_loop(first.forward_alone, second.sample_alone).compile() as graph:
        alone = traffic.replay(requests, partial(generate, graph))

    for label, (_, rate, wait) in {"batched": together, "unbatched": alone}.items():
        speed = f"{rate:7.1f} tokens/s  {rate / alone.tokens_per_second:5.2f}x"
        print(f"  {label:<10}{speed}   median time to the first token {wait * 1e3:4.0f} ms")
    if not shown.tokens == together.tokens == alone.tokens:
        sys.exit("error: the batched tokens differ from the unbatched ones")
    if not all(map(partial(is_greedy, whole), prompts, alone.tokens)):
        sys.exit("error: the tokens differ from the model's own")
    print(f"All {sum(map(len, alone.tokens))} tokens equal the model's unbatched greedy output.")


if __name__ == "__main__":
    main()
