"""Gives actors GPUs that Ray did not assign: simulated ones, or a real one by its number."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

#: Runs in the actor before its constructor, given its class's name and its GPU ids.
Prepare = Callable[[str, list[int]], None]

#: Ray counts resources in ten-thousandths.
_WHOLE = 10_000


class _GpuAllocator:
    """Hands out GPUs as one endless node would."""

    def __init__(self) -> None:
        #: For each GPU, the share of each actor on it.
        self._gpus: list[dict[str, int]] = []

    def choose(self, amount: float) -> list[int]:
        if amount > 1 and amount != int(amount):
            raise ValueError(f"num_gpus above 1 must be a whole number, not {amount}")
        for shares in self._gpus:
            for actor_id in [each for each in shares if _is_dead(each)]:
                del shares[actor_id]
        count = max(1, int(amount))
        used = [sum(shares.values()) for shares in self._gpus] + [0] * count
        fitting = [gpu for gpu, taken in enumerate(used) if taken + _share(amount) <= _WHOLE]
        return sorted(fitting, key=lambda gpu: -used[gpu])[:count]

    def take(self, gpu_ids: list[int], amount: float, actor_id: str) -> None:
        self._gpus += [{} for _ in range(len(self._gpus), max(gpu_ids) + 1)]
        if not any(actor_id in shares for shares in self._gpus):  # as with get_if_exists
            for gpu in gpu_ids:
                self._gpus[gpu][actor_id] = _share(amount)

    def forget(self) -> None:
        self._gpus.clear()


def _share(amount: float) -> int:
    return min(_WHOLE, int(amount * _WHOLE))


def _is_dead(actor_id: str) -> bool:
    return bool(ray._private.state.actors(actor_id).get("State") == "DEAD")


def _prepare_actor(prepare: Prepare, name: str, gpu_ids: list[int]) -> None:
    worker = ray._private.worker.global_worker
    if worker.mode != ray.WORKER_MODE or worker.actor_id.is_nil():
        return  # a copy of the actor's object is being made, here or elsewhere
    if worker.actors.get(worker.actor_id) is not None:
        return
    _assign(gpu_ids)
    prepare(name, gpu_ids)


def take_gpu(position: int) -> None:
    """In an actor that has not used CUDA yet: use this one of its node's GPUs."""
    visible = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
    _assign([visible[position] if visible else position])


def _assign(gpu_ids: Sequence[int | str]) -> None:
    worker = ray._private.worker.global_worker
    original = worker.get_accelerator_ids_for_accelerator_resource

    def get_ids(resource_name: str, resource_regex: str) -> Any:
        return list(gpu_ids) if resource_name == "GPU" else original(resource_name, resource_regex)

    worker.get_accelerator_ids_for_accelerator_resource = get_ids
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpu_ids))


def _prepared(actor_class: Any, prepare: Prepare, gpu_ids: list[int]) -> Any:
    """A subclass, since Ray calls `__new__` before it even unpickles the arguments."""
    base = actor_class.__ray_metadata__.modified_class.__ray_actor_class__

    class Prepared(base):  # type: ignore[misc,valid-type]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            _prepare_actor(prepare, base.__name__, gpu_ids)
            if base.__new__ is object.__new__:
                return object.__new__(cls)
            return base.__new__(cls, *args, **kwargs)

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Prepared, attribute, getattr(base, attribute))
    return ray.actor._make_actor(Prepared, dict(actor_class._default_options))


@contextmanager
def pretend_gpus(prepare: Prepare) -> Iterator[None]:
    """Actors that this process creates meanwhile are given GPU ids, and ask Ray for no GPU."""
    original = ray.actor.ActorClass._remote
    allocator, lock = _GpuAllocator(), threading.RLock()

    def _remote(actor_class: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if not (amount := options.get("num_gpus")):
            return original(actor_class, args, kwargs, **options)
        options.update(num_gpus=None, accelerator_type=None)
        with lock:
            if not ray.is_initialized():
                allocator.forget()
            gpu_ids = allocator.choose(amount)
            actor = original(_prepared(actor_class, prepare, gpu_ids), args, kwargs, **options)
            allocator.take(gpu_ids, amount, actor._actor_id.hex())
        return actor

    ray.actor.ActorClass._remote = _remote
    try:
        yield
    finally:
        ray.actor.ActorClass._remote = original
