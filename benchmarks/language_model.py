"""The demo's pipeline: what a token costs outside the model, and tokens per second."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import ray

from . import local_ray
from .bare_pipes import piped
from .harness import OURS, RAY, Effort, check, compiled, interleave
from .rows import Row

sys.modules.setdefault("local_ray", local_ray)  # a script imports it by this name
from examples import pipeline_generate as example  # noqa: E402

MODEL, WIDTH = "distilbert/distilgpt2", 768
#: For each prompt, in a trial of one second. No trial has more than the model has room for.
NEW_TOKENS, MOST_TOKENS = 32, 1000

#: How `drive` submits a message, and gets its result.
Calls = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class TimedStage(example.KeyedStage):
    def __init__(self, rank: int) -> None:
        super().__init__(MODEL, rank, 2)
        self._times: list[float] = []

    def step(self, message: example.Message) -> example.Message:
        start = time.perf_counter()
        result = super().step(message)
        self._times.append(time.perf_counter() - start)
        return result

    def times(self, last: int) -> list[float]:
        return self._times[-last:]


class Comparison:
    """Every way to run the model must give the tokens that one process gives."""

    def __init__(self, stages: list[Any], whole: example.KeyedStage, job: example.Job) -> None:
        self._stages, self._whole, self._job = stages, whole, job
        self._expected = example.tokens_by_prompt(example.drive(job, whole.step, lambda x: x))

    def _shape(self, hinted: bool, _: ModuleType, tokens: Any) -> Any:
        hidden = self._stages[0].step.bind(tokens)
        return self._stages[1].step.bind(hidden.with_tensor_transport() if hinted else hidden)

    @contextmanager
    def _running(self, way: str) -> Iterator[Calls]:
        first, second = self._stages
        if way == "one process":
            yield self._whole.step, lambda result: result
        elif way == ".remote()":
            yield lambda message: second.step.remote(first.step.remote(message)), ray.get
        elif way == "bare pipes":
            with piped(self._stages, WIDTH) as calls:
                yield calls
        else:
            shape = partial(self._shape, way != "Ray, unhinted")
            with compiled(OURS if way == "tensorwire" else RAY, shape) as graph:
                yield graph.execute, ray.get

    def outside(self, way: str, _: float) -> list[float]:
        """With one prompt: from each token to the next, less the time inside both stages."""
        job = replace(self._job, prompts=self._job.prompts[:1])
        with self._running(way) as calls:
            arrivals = [(event, time.perf_counter()) for event in example.drive(job, *calls)]
        events, moments = zip(*arrivals, strict=True)
        check(example.tokens_by_prompt(events), {0: self._expected[0]})
        gaps = [end - start for start, end in pairwise(moments)]
        inside = ray.get([stage.times.remote(len(gaps)) for stage in self._stages])
        # The last message ends the sequence, and is no token.
        return [gap - sum(times) for gap, *times in zip(gaps, *inside, strict=True)][:-1]

    def rate(self, way: str, _: float) -> list[float]:
        with self._running(way) as calls:
            example.tokens_by_prompt(example.drive(replace(self._job, max_new_tokens=2), *calls))
            start = time.perf_counter()
            tokens = example.tokens_by_prompt(example.drive(self._job, *calls))
            took = time.perf_counter() - start
        check(tokens, self._expected)
        return [sum(map(len, tokens.values())) / took]

    def rate_of_loop(self, _: float) -> list[float]:
        with example.compile_loop(*self._stages, self._job) as graph:
            with graph.execute(self._job.prompts[0]) as warm_up:
                check(warm_up.next(), self._expected[0][0])
            graph.drain()
            tokens, rate = example.measure(partial(example.generate, graph, self._job))
        check(tokens, self._expected)
        return [rate]


def demo(effort: Effort) -> Iterator[Row]:
    """One torch thread in each process. Ray gets the better of its hinted and unhinted edges."""
    count = min(max(3, round(NEW_TOKENS * effort.seconds)), MOST_TOKENS)
    _, prompts = example.prepare(MODEL, example.PROMPTS, count)
    whole = example.KeyedStage(MODEL, 0, 1)  # first, so that only one process downloads
    stages = [ray.remote(num_cpus=0)(TimedStage).remote(rank) for rank in range(2)]
    try:
        comparison = Comparison(stages, whole, example.Job(prompts, count, stop_tokens=[]))

        def medians(measure: Callable[[str, float], list[float]], *ways: str) -> dict[str, float]:
            found = interleave({way: partial(measure, way) for way in ways}, effort)
            return {way: trials.median for way, trials in found.items()}

        ray.get([stage.times.remote(1) for stage in stages])
        hints = ("Ray, hinted", "Ray, unhinted")
        others = (".remote()", "bare pipes")
        times = medians(comparison.outside, *hints, *others, "tensorwire")
        best = min(hints, key=times.__getitem__)
        name = "distilgpt2, time per token outside the model"
        for rival, way in (("Ray", best), *zip(others, others, strict=True)):
            yield Row.of_times(name, times[way], times["tensorwire"], rival)

        ways = (best, ".remote()", "one process")
        candidates = {way: partial(comparison.rate, way) for way in (*ways, "tensorwire")}
        found = interleave({**candidates, "loop": comparison.rate_of_loop}, effort)
        name, ours = "distilgpt2, tokens per second with two prompts", found["tensorwire"].median
        for way in ways:
            theirs, rival = found[way].median, "Ray" if way == best else way
            yield Row(name, f"{theirs:.1f}", f"{ours:.1f}", ours / theirs, rival)
        name, looped = "distilgpt2, tokens per second in a Loop", found["loop"].median
        yield Row(name, f"{ours:.1f}", f"{looped:.1f}", looped / ours, "no Loop")
    finally:
        for stage in stages:
            ray.kill(stage)
