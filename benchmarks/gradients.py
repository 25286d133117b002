"""Allreduce of many small gradients: as a tree and as a bucket, beside packing them by hand."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch

from tensorwire.dag import InputNode, MultiOutputNode, allreduce

from .harness import Candidate, Effort, interleave, sample, workers
from .rows import Row

#: The weights and biases of 150 layers, 624 KB in all.
SHAPES = {
    f"layers.{layer}.{name}": shape
    for layer in range(150)
    for name, shape in (("weight", (32, 32)), ("bias", (16,)))
}
_SIZES = list(map(math.prod, SHAPES.values()))
_BY_HAND = "torch.cat, split"


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._gradients = {
            name: torch.full(shape, float(number))
            for number, (name, shape) in enumerate(SHAPES.items())
        }

    def echo(self, value: Any) -> Any:
        return value

    def tree(self, _: Any) -> dict[str, torch.Tensor]:
        return self._gradients

    def apply_tree(self, gradients: dict[str, torch.Tensor]) -> float:
        return self.apply_each(*gradients.values())

    def each(self, _: Any) -> tuple[torch.Tensor, ...]:
        return tuple(self._gradients.values())

    def apply_each(self, *gradients: torch.Tensor) -> float:
        return gradients[-1][-1].item() + gradients[len(gradients) // 2][0, 0].item()

    def flat(self, _: Any) -> torch.Tensor:
        return torch.cat([gradient.view(-1) for gradient in self._gradients.values()])

    def apply_flat(self, flat: torch.Tensor) -> float:
        parts = zip(flat.split(_SIZES), SHAPES.values(), strict=True)  # type: ignore[no-untyped-call]
        return self.apply_each(*[part.view(shape) for part, shape in parts])


def _as_tree(trainers: list[Any], start: Any) -> list[Any]:
    sums = allreduce.bind([trainer.tree.bind(start) for trainer in trainers])
    return [trainer.apply_tree.bind(own) for trainer, own in zip(trainers, sums, strict=True)]


def _as_bucket(trainers: list[Any], start: Any) -> list[Any]:
    nodes = [trainer.each.options(num_returns=len(SHAPES)).bind(start) for trainer in trainers]
    sums = allreduce.bind(zip(*nodes, strict=True))
    return [trainer.apply_each.bind(*own) for trainer, own in zip(trainers, sums, strict=True)]


def _by_hand(trainers: list[Any], start: Any) -> list[Any]:
    sums = allreduce.bind([trainer.flat.bind(start) for trainer in trainers])
    return [trainer.apply_flat.bind(own) for trainer, own in zip(trainers, sums, strict=True)]


def _candidate(bind: Callable[..., list[Any]], trainers: list[Any], ordered: bool) -> Candidate:
    expected = [2.0 * (len(SHAPES) - 1 + len(SHAPES) // 2)] * 2

    def trial(seconds: float) -> list[float]:
        with InputNode() as start:
            output = MultiOutputNode(bind(trainers, start))
        with output.compile(ordered=ordered) as graph:
            return sample(graph, expected, seconds)

    return trial


def gradients(effort: Effort) -> Iterator[Row]:
    ways = {_BY_HAND: _by_hand, "as a dict": _as_tree}
    with workers(2, Trainer) as trainers:
        for ordered, own in ((True, ways | {"as a bucket": _as_bucket}), (False, ways)):
            candidates = {name: _candidate(way, trainers, ordered) for name, way in own.items()}
            found = interleave(candidates, effort)
            by_hand = found.pop(_BY_HAND).median
            for name, trials in found.items():
                label = f"allreduce, {len(SHAPES)} small tensors {name}"
                label += "" if ordered else ", unordered"
                yield Row.of_times(label, by_hand, trials.median, _BY_HAND)
