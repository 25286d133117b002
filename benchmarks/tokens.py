"""The demo's model with a driver that submits each token, as it must with Ray Compiled Graph."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import ray

from examples import traffic
from examples.split_model import Cache, Part, Tokenizer

from .bare_pipes import piped
from .harness import OURS, RAY, Effort, check, compiled, interleave
from .rows import Row

MODEL, WIDTH, CONTEXT = "distilbert/distilgpt2", 768, 1024
#: For each prompt, in a trial of one second. No trial has more than the model has room for.
NEW_TOKENS, MOST_TOKENS = 32, 1000

#: A prompt's number, and the data for its next step. None ends the sequence.
Message = tuple[int, Any]
#: How `drive` submits a message, and gets its result.
Calls = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class KeyedStage(Part):
    """Without a loop, a stage keeps a table of caches, which the driver clears."""

    def __init__(self, rank: int, stages: int) -> None:
        super().__init__(MODEL, rank, stages)
        self._caches: dict[int, Cache] = {}
        self._times: list[float] = []

    def step(self, message: Message) -> Message:
        start = time.perf_counter()
        sequence, data = message
        cache = self._caches.pop(sequence, None) or Cache(CONTEXT)
        if data is not None:
            (data,), self._caches[sequence] = self.run([data], [cache]), cache
        self._times.append(time.perf_counter() - start)
        return sequence, data

    def times(self, last: int) -> list[float]:
        return self._times[-last:]


def drive(prompts: list[list[int]], count: int, calls: Calls) -> Iterator[Message]:
    """Yields each result. All prompts are in flight at once, and each gets `count` new tokens."""
    submit, get = calls
    left, refs = [count] * len(prompts), deque(map(submit, enumerate(prompts)))
    while refs:
        sequence, token = get(refs.popleft())  # a pipeline finishes its work in order
        if token is not None:
            left[sequence] -= 1
            refs.append(submit((sequence, token if left[sequence] else None)))
        yield sequence, token


def _of_first(results: Iterable[Message]) -> list[Message]:
    return [result for result in results if result[0] == 0]


class Comparison:
    """Every way to run the model must give the tokens that one process gives."""

    def __init__(self, stages: list[Any], whole: KeyedStage, count: int) -> None:
        self._stages, self._whole, self._count = stages, whole, count
        self._prompts = [Tokenizer(MODEL).encode(text, count) for text in traffic.PROMPTS[:2]]
        self._expected = [*drive(self._prompts, count, (whole.step, lambda result: result))]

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
        with self._running(way) as calls:
            driven = drive(self._prompts[:1], self._count, calls)
            arrivals = [(result, time.perf_counter()) for result in driven]
        results, moments = zip(*arrivals, strict=True)
        check([*results], _of_first(self._expected))
        gaps = [end - start for start, end in pairwise(moments)]
        inside = ray.get([stage.times.remote(len(gaps)) for stage in self._stages])
        # The last message ends the sequence, and is no token.
        return [gap - sum(times) for gap, *times in zip(gaps, *inside, strict=True)][:-1]

    def rate(self, way: str, _: float) -> list[float]:
        with self._running(way) as calls:
            deque(drive(self._prompts, 2, calls))  # warms up
            start = time.perf_counter()
            results = [*drive(self._prompts, self._count, calls)]
            took = time.perf_counter() - start
        check(results, self._expected)
        return [len(self._prompts) * self._count / took]


def tokens(effort: Effort) -> Iterator[Row]:
    """One torch thread in each process. Ray gets the better of its hinted and unhinted edges."""
    count = min(max(3, round(NEW_TOKENS * effort.seconds)), MOST_TOKENS)
    whole = KeyedStage(0, 1)  # first, so that only one process downloads
    stages = [ray.remote(num_cpus=0)(KeyedStage).remote(rank, 2) for rank in range(2)]
    try:
        comparison = Comparison(stages, whole, count)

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
        rates = medians(comparison.rate, *ways, "tensorwire")
        name = "distilgpt2, tokens per second with two prompts"
        for way in ways:
            yield Row.of_rates(name, rates[way], rates["tensorwire"], "Ray" if way == best else way)
    finally:
        for stage in stages:
            ray.kill(stage)
