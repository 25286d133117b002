"""A tensor goes from one actor to another, which reads its last element."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import ray

from .harness import OURS, Effort, interleave, interleave_graphs, latency, medians, repeat, workers
from .rows import Row

SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "64 MB": 64 << 20}


def tensor_edge(
    actors: list[Any], hinted: bool, _: ModuleType, value: Any, is_new: bool = False
) -> Any:
    tensor = (actors[0].produce_new if is_new else actors[0].produce).bind(value)
    return actors[1].consume.bind(tensor.with_tensor_transport() if hinted else tensor)


def _copies(actor: Any, seconds: float) -> list[float]:
    """Of the actor's tensor, into memory that is reused."""
    source = actor.produce(None).numpy()
    return repeat(partial(np.copyto, np.empty_like(source), source), None, seconds)


def tensors(effort: Effort) -> Iterator[Row]:
    with workers(2) as actors:

        def one_copy(seconds: float) -> list[float]:
            return list(ray.get(actors[0].__ray_call__.remote(_copies, seconds / 2)))

        shapes = [partial(tensor_edge, actors, hinted) for hinted in (False, True)]
        for name, size in SIZES.items():
            ray.get([actor.prepare.remote(size) for actor in actors])
            floor = {"one plain copy": one_copy} if name == "64 MB" else {}
            found = interleave_graphs(shapes, 1.0, effort, floor)
            yield from medians(f"tensor, actor to actor, {name}", found)
            if not floor:
                found = interleave_graphs([partial(s, is_new=True) for s in shapes], 1.0, effort)
                yield from medians(f"new tensor, actor to actor, {name}", found)


def shared(effort: Effort) -> Iterator[Row]:
    """A new tensor from `shared_empty` in each execution, beside one that has to be copied."""
    with workers(2) as actors:

        def in_place(elements: int, _: ModuleType, value: Any) -> Any:
            return actors[1].consume.bind(actors[0].produce_shared.bind(elements, value))

        for name, size in SIZES.items():
            ray.get([actor.prepare.remote(size) for actor in actors])
            candidates = {
                "ordinary tensor": latency(OURS, partial(tensor_edge, actors, True), 1.0),
                "tensorwire": latency(OURS, partial(in_place, size // 4), 1.0),
            }
            yield from medians(
                f"shared_empty, actor to actor, {name}", interleave(candidates, effort)
            )
