"""The demo's requests, beside the same graph unbatched and the same model code on Ray Serve."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray

from .harness import Effort, check
from .rows import Row
from .scripts import example

generation, traffic = example("pipeline_generate"), example("traffic")


class Stage(generation.ComparedStage):
    """Defined here, so that its actors import this module, and then find the examples too."""


def demo(effort: Effort) -> Iterator[Row]:
    """A trial of one second is the demo's own traffic, and a shorter one asks for fewer tokens."""
    from . import serve_peer  # only here, or the stages would import Serve

    model, most = generation.MODEL, max(2, round(traffic.NEW_TOKENS * min(effort.seconds, 1)))
    tokenizer = generation.Tokenizer(model)
    requests = traffic.at_random([tokenizer.encode(text, most) for text in traffic.PROMPTS], most)
    whole = generation.load(model)  # first, so that only one process downloads
    stage = ray.remote(num_cpus=0)(Stage)
    first, second = (stage.remote(model, rank, 2) for rank in (0, 1))
    application = serve_peer.First.bind(model, serve_peer.Second.bind(model))

    with (
        serve_peer.running(application) as handle,
        generation.bind_loop(first.forward, second.sample).compile() as together,
        generation.bind_loop(first.forward_alone, second.sample_alone).compile() as alone,
    ):
        streaming = handle.options(stream=True)
        ways = {
            "unbatched": partial(generation.generate, alone),
            "Serve": lambda request: streaming.remote(request.prompt, request.length),
            "tensorwire": partial(generation.generate, together),
        }
        found: dict[str, list[Any]] = {name: [] for name in ways}
        for way in ways.values():
            traffic.replay([each._replace(new_tokens=4) for each in requests], way)  # warms up
        for _ in range(effort.rounds):
            for name, way in ways.items():
                found[name].append(traffic.replay(requests, way))
                check(found[name][-1].tokens, found["unbatched"][0].tokens)
    ray.kill(first)
    ray.kill(second)
    for request, tokens in zip(requests, found["unbatched"][0].tokens, strict=True):
        check(generation.is_greedy(whole, request.prompt, tokens), True)

    for field, name, make in (
        ("tokens_per_second", "tokens per second", Row.of_rates),
        ("first_token", "time to the first token", Row.of_times),
    ):
        figures = {way: statistics.median(getattr(o, field) for o in found[way]) for way in ways}
        ours = figures.pop("tensorwire")
        for rival, theirs in figures.items():
            yield make(f"distilgpt2, 16 requests, {name}", theirs, ours, rival)
