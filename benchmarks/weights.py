"""GPT-2's weights, from two trainers that hold rows to two workers that hold columns."""

import os
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
import torch.distributed as dist

from tensorwire.channels import Shard, WeightChannel

from .harness import Candidate, Effort, check, interleave, medians, workers
from .hosts import LOCAL, REMOTE, two_nodes
from .rows import Row

_WIDTH = 768
_BLOCK = {
    **{f"ln_{n}.{name}": (_WIDTH,) for n in (1, 2) for name in ("weight", "bias")},
    **{
        f"{layer}.{name}": shape
        for layer, rows, columns in [
            ("attn.c_attn", _WIDTH, 3 * _WIDTH),
            ("attn.c_proj", _WIDTH, _WIDTH),
            ("mlp.c_fc", _WIDTH, 4 * _WIDTH),
            ("mlp.c_proj", 4 * _WIDTH, _WIDTH),
        ]
        for name, shape in [("weight", (rows, columns)), ("bias", (columns,))]
    },
}
SHAPES: dict[str, tuple[int, ...]] = {
    "wte.weight": (50257, _WIDTH),
    "wpe.weight": (1024, _WIDTH),
    **{f"h.{n}.{name}": shape for n in range(12) for name, shape in _BLOCK.items()},
    **{f"ln_f.{name}": (_WIDTH,) for name in ("weight", "bias")},
}
NBYTES = 4 * sum(int(np.prod(shape)) for shape in SHAPES.values())
ROWS, COLUMNS = 0, -1
#: Enough for each side to have reused all of its memory once.
_WARM_UP = 4

Box = list[tuple[int, int]]


def _box(shape: tuple[int, ...], axis: int | None, rank: int) -> Box:
    box = [(0, length) for length in shape]
    if axis is not None:
        box[axis] = shape[axis] * rank // 2, shape[axis] * (rank + 1) // 2
    return box


def _common(own: Box, other: Box) -> tuple[slice, ...]:
    """Where in `own` the elements of both are."""
    return tuple(
        slice(max(start, low) - start, max(min(stop, high) - start, 0))
        for (start, stop), (low, high) in zip(own, other, strict=True)
    )


@ray.remote(num_cpus=0)
class Holder:
    """A trainer or a worker. Each value tells the step, and its own place in the whole tensor."""

    def echo(self, value: Any) -> Any:
        return value

    def prepare(self, axis: int | None, rank: int) -> None:
        torch.set_num_threads(1)
        self.rank, self.boxes = rank, {name: _box(s, axis, rank) for name, s in SHAPES.items()}
        self.tensors = {name: self._expected(name, 0) for name in SHAPES}
        self.shards = {
            name: Shard(one, [start for start, _ in self.boxes[name]], SHAPES[name])
            for name, one in self.tensors.items()
        }

    def _expected(self, name: str, step: int) -> torch.Tensor:
        *rows, columns = (torch.arange(*axis, dtype=torch.float32) for axis in self.boxes[name])
        return rows[0][:, None] + (7 * columns + step) if rows else columns + step

    def train(self) -> None:
        for tensor in self.tensors.values():
            tensor += 1

    def has(self, step: int) -> bool:
        return all(
            torch.equal(one, self._expected(name, step)) for name, one in self.tensors.items()
        )

    def publish(self, channel: WeightChannel) -> float:
        channel.publish(self.shards, rank=self.rank)
        return time.monotonic()

    def load(self, channel: WeightChannel) -> None:
        channel.load(self.shards)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: one.numpy() for name, one in self.tensors.items()}

    def take_arrays(self, *trainers: dict[str, np.ndarray]) -> None:
        for name, own in self.arrays().items():
            for rank, arrays in enumerate(trainers):
                box, theirs = self.boxes[name], _box(SHAPES[name], ROWS, rank)
                own[_common(box, theirs)] = arrays[name][_common(theirs, box)]

    def state(self) -> dict[str, torch.Tensor]:
        return self.tensors

    def take_whole(self, whole: dict[str, torch.Tensor]) -> None:
        for name, own in self.tensors.items():
            own.copy_(whole[name][tuple(slice(*axis) for axis in self.boxes[name])])

    def join_gloo(self, store: str, rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)

    def exchange_by_gloo(self) -> None:
        """Each pair sends only the elements that they share, and all transfers overlap."""
        is_trainer, works = dist.get_rank() < 2, []
        for name, own in self.tensors.items():
            for rank in range(2):
                theirs = _box(SHAPES[name], COLUMNS if is_trainer else ROWS, rank)
                if (part := own[_common(self.boxes[name], theirs)]).numel():
                    is_sent = is_trainer and dist.isend(part.contiguous(), 2 + rank)
                    works.append(is_sent or dist.irecv(part, rank))
        for work in works:
            work.wait()  # type: ignore[union-attr]

    def time_a_copy(self) -> float:
        if not hasattr(self, "source"):
            self.source, self.target = np.ones((2, NBYTES), np.uint8)
        return _timed(lambda: np.copyto(self.target, self.source))

    def time_a_read(self, channel: WeightChannel) -> float:
        return _timed(channel.read)

    def time_a_get(self, refs: list[Any]) -> float:
        return _timed(lambda: ray.get(refs[0]))

    def await_version(self, channel: WeightChannel, version: int) -> float:
        _, state = channel.read(version=version)  # type: ignore[misc]
        arrived = time.monotonic()
        check(state["ln_f.bias"][-1].item(), _WIDTH - 1 + version)
        return arrived

    def listen(self) -> int:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.buffer = np.ones(NBYTES, np.uint8)
        return int(self.listener.getsockname()[1])

    def receive(self) -> float:
        with self.listener.accept()[0] as sock:
            check(sock.recv_into(self.buffer.data, NBYTES, socket.MSG_WAITALL), NBYTES)
        return time.monotonic()

    def send(self, port: int) -> float:
        with socket.create_connection(("127.0.0.1", port)) as sock:
            start = time.monotonic()
            for array in self.arrays().values():
                sock.sendall(array.data)
        return start


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result
    return seconds


def _repeating(trial: Callable[[], float], warm_up: int = _WARM_UP) -> Candidate:
    pending = iter(range(warm_up))

    def candidate(seconds: float) -> list[float]:
        for _ in pending:
            trial()
        times = [trial()]
        while sum(times) < seconds and len(times) < 20:
            times.append(trial())
        return times

    return candidate


def _on_all(actors: list[Any], method: str, *args: Any) -> list[Any]:
    return ray.get([getattr(actor, method).remote(*args) for actor in actors])


def weights(effort: Effort) -> Iterator[Row]:
    yield from _resharding(effort)
    yield from _reading(effort)


def _resharding(effort: Effort) -> Iterator[Row]:
    with (
        workers(4, Holder) as actors,
        WeightChannel(num_writers=2) as channel,
        tempfile.TemporaryDirectory() as folder,
    ):
        trainers, readers, steps = actors[:2], actors[2:], count(1)
        ray.get(
            [one.prepare.remote([ROWS, COLUMNS][n // 2], n % 2) for n, one in enumerate(actors)]
        )
        ray.get([one.join_gloo.remote(f"{folder}/store", n) for n, one in enumerate(actors)])

        def ours() -> None:
            _on_all(trainers, "publish", channel)
            _on_all(readers, "load", channel)

        def object_store() -> None:
            _on_all(readers, "take_arrays", *(trainer.arrays.remote() for trainer in trainers))

        def gather_and_broadcast() -> None:
            parts = _on_all(trainers, "state")
            whole = {name: torch.cat([part[name] for part in parts]) for name in SHAPES}
            _on_all(readers, "take_whole", ray.put(whole))

        def checked(move: Callable[[], object], warm_up: int = _WARM_UP) -> Candidate:
            timing = _repeating(lambda: _timed(move), warm_up)

            def candidate(seconds: float) -> list[float]:
                _on_all(trainers, "train")
                times = timing(seconds)
                check(_on_all(readers, "has", next(steps)), [True, True])
                return times

            return candidate

        candidates = {
            "object store": checked(object_store),
            "tensorwire": checked(ours),
            "Gloo": checked(lambda: _on_all(actors, "exchange_by_gloo"), 1),
            "gather, put": checked(gather_and_broadcast, 0),
            "one copy": _repeating(lambda: ray.get(readers[0].time_a_copy.remote()), 1),
        }
        yield from medians("GPT-2's weights, rows to columns", interleave(candidates, effort))


def _hold_all(actor: Any, channel: WeightChannel) -> None:
    actor.state = channel.read()[1]  # type: ignore[index]
    check(all(array.any() and array.min() >= 0 for array in actor.state.values()), True)


def _own_share(_actor: Any) -> int:
    """Of the weights' pages, each divided by the number of processes that map it."""
    mappings = re.split(r"^(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text(), flags=re.M)
    ours = "".join(one for one in mappings if "tensorwire-weights" in one)
    return 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", ours, re.M)))


def _publish_arrays(holder: Any, channel: WeightChannel) -> None:
    channel.publish(holder.arrays())


def _reading(effort: Effort) -> Iterator[Row]:
    with workers(2, Holder) as (trainer, reader), WeightChannel(keep=1) as channel:
        ray.get(trainer.prepare.remote(None, 0))
        ray.get(trainer.publish.remote(channel))
        stored = [trainer.arrays.remote()]
        candidates = {
            "object store": _repeating(lambda: ray.get(reader.time_a_get.remote(stored))),
            "tensorwire": _repeating(lambda: ray.get(reader.time_a_read.remote(channel))),
        }
        yield from medians("GPT-2's weights, read()", interleave(candidates, effort))
        ray.get(trainer.__ray_call__.remote(_publish_arrays, channel))
        ray.kill(trainer), ray.kill(reader)
        with workers(8) as eight:
            _on_all(eight, "__ray_call__", _hold_all, channel)
            used = sum(_on_all(eight, "__ray_call__", _own_share))
        sizes = (f"{size / 1e6:,.0f} MB" for size in (NBYTES, used))
        yield Row("GPT-2's weights, memory of 8 readers", *sizes, NBYTES / used, "one copy")


def remote_weights(effort: Effort) -> Iterator[Row]:
    with (
        two_nodes(),
        workers(1, Holder, **LOCAL) as (trainer,),
        workers(1, Holder, **REMOTE) as (reader,),
        WeightChannel() as channel,
    ):
        ray.get(trainer.prepare.remote(None, 0))
        port, versions = ray.get(reader.listen.remote()), count(1)

        def ours() -> float:
            ray.get(trainer.train.remote())
            waiting = reader.await_version.remote(channel, next(versions))
            published, arrived = ray.get([trainer.publish.remote(channel), waiting])
            return float(arrived - published)

        def raw() -> float:
            began, ended = ray.get([trainer.send.remote(port), reader.receive.remote()])
            return float(ended - began)

        found = interleave({"raw socket": _repeating(raw), "tensorwire": _repeating(ours)}, effort)
        yield from medians("GPT-2's weights, to another node", found)
