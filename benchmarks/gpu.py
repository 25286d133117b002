"""Times a graph's GPU edges beside raw NCCL, and its host copies beside torch's. It needs no Ray.

Each figure is the time for one value, in a stream of them that ends with a synchronisation.
With one GPU, the two processes share it by time slices, and NCCL joins them by loopback TCP.
"""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from tensorwire.channels import NcclCommunicator
from tensorwire.channels.codec import Encoder, decode
from tensorwire.channels.communicators.nccl import cupy_binding
from tensorwire.dag import InputNode
from tests.gpu import rig
from tests.support.plain_cluster import PlainActor, compile_plain

#: A trial of large values has fewer of them.
TRIAL_BYTES = 1 << 30
#: The first run also compiles CuPy's kernels and opens NCCL's connections.
TIMEOUT = 120


class Value(NamedTuple):
    size: int
    #: Above 1, it is a dict.
    tensors: int = 1
    is_cupy: bool = False

    def __str__(self) -> str:
        size = f"{self.size >> 20} MB" if self.size >> 20 else f"{self.size >> 10} KB"
        if self.tensors > 1:
            return f"dict of {self.tensors} tensors of {size}"
        return f"{'CuPy array' if self.is_cupy else 'tensor'} of {size}"


class Effort(NamedTuple):
    values: int
    rounds: int

    def each_takes(self, value: Value, run: Callable[[int], object]) -> float:
        count = max(1, min(self.values, TRIAL_BYTES // (value.size * value.tensors)))
        times = []
        for _ in range(self.rounds + 1):
            start = time.perf_counter()
            run(count)
            times.append((time.perf_counter() - start) / count)
        return statistics.median(times[1:])


def arrays_in(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else [value]


class End:
    def __init__(self, gpu: int) -> None:
        rig.use_gpu(gpu)
        rig.use_cupy(self)
        self.value: Any = None
        self.raw: Any = None

    def prepare(self, value: Value) -> None:
        self.tensors = [
            torch.ones(value.size, dtype=torch.uint8, device="cuda") for _ in range(value.tensors)
        ]
        named = {f"layer{number}.weight": tensor for number, tensor in enumerate(self.tensors)}
        self.value = named if value.tensors > 1 else self.tensors[0]
        if value.is_cupy:
            self.value = import_module("cupy").asarray(self.value.cpu().numpy())

    def new_id(self) -> Any:
        return NcclCommunicator.generate_communicator_id()

    def join(self, comm_id: Any, rank: int) -> None:
        self.raw = cupy_binding.nccl().NcclCommunicator(2, comm_id, rank)

    def run_raw(self, count: int, rank: int) -> None:
        stream, nccl = torch.cuda.current_stream(), cupy_binding.nccl()
        call = self.raw.recv if rank else self.raw.send
        rest = nccl.NCCL_UINT8, 1 - rank, stream.cuda_stream
        calls = [(tensor.data_ptr(), tensor.numel(), *rest) for tensor in self.tensors]
        for _ in range(count):
            nccl.groupStart()
            for arguments in calls:
                call(*arguments)
            nccl.groupEnd()
        stream.synchronize()

    def produce(self, _: bool) -> Any:
        return self.value

    def consume(self, value: Any, is_last: bool) -> int | None:
        if not is_last:
            return None
        element = arrays_in(value)[-1][-1]
        return int((element if torch.is_tensor(element) else element.get()).item())

    def prepare_copies(self) -> None:
        self.encoder = Encoder(1, "benchmark")
        self.message = [bytearray(frame) for frame in self.encoder.encode(self.value)]
        self.on_host = [tensor.cpu() for tensor in self.tensors]

    def run_copies(self, to_host: bool, is_pinned: bool, count: int) -> None:
        """The pinned copies are those of an edge without a hint, so they include its pickling."""
        for _ in range(count):
            if is_pinned:
                _ = self.encoder.encode(self.value) if to_host else decode(self.message)
            else:
                _ = [t.cpu() for t in self.tensors] if to_host else [t.cuda() for t in self.on_host]
        torch.cuda.synchronize()


def on_both(ends: list[PlainActor], method: str, argument: Any) -> None:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: ends[rank].call(method, argument, rank), range(2)))


def time_edge(ends: list[PlainActor], transport: Any, value: Value, effort: Effort) -> float:
    with InputNode() as is_last:
        sent = ends[0].bind("produce", is_last)
        sent.with_tensor_transport(transport, static_shape=True, direct_return=value.tensors == 1)
        output = ends[1].bind("consume", sent, is_last)

    def run(count: int) -> None:
        (last,) = deque(graph.map([False] * (count - 1) + [True], window=32), maxlen=1)
        if last != 1:
            raise AssertionError(f"expected 1, got {last!r}")

    with compile_plain(output, get_timeout=TIMEOUT) as graph:
        return effort.each_takes(value, run)


def print_heading(*columns: str) -> None:
    print(f"\n| value | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")


def print_row(value: Value, *cells: str) -> None:
    print(f"| {value} | {' | '.join(cells)} |", flush=True)


def in_microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs"


def compare(theirs: float, ours: float) -> tuple[str, str, str]:
    return in_microseconds(theirs), in_microseconds(ours), f"{ours / theirs:.2f}"


def report_edges(actors: list[PlainActor], values: list[Value], effort: Effort) -> None:
    writer, reader, neighbour = actors
    ends = [writer, reader]
    on_both(ends, "join", writer.call("new_id"))
    print_heading("raw NCCL", "NCCL edge", "edge / raw", "IPC edge")
    for value in values:
        for end in ends:
            end.call("prepare", value)
        raw = effort.each_takes(value, partial(on_both, ends, "run_raw"))
        edge = time_edge(ends, rig.nccl_among(ends), value, effort)
        ipc = time_edge([writer, neighbour], "auto", value, effort)
        print_row(value, *compare(raw, edge), in_microseconds(ipc))


def report_copies(actor: PlainActor, values: list[Value], effort: Effort) -> None:
    print_heading(".cpu()", "pinned", "pinned / plain", ".cuda()", "pinned", "pinned / plain")
    for value in values:
        actor.call("prepare", value)
        actor.call("prepare_copies")
        times = [
            effort.each_takes(value, partial(actor.call, "run_copies", to_host, is_pinned))
            for to_host in (True, False)
            for is_pinned in (False, True)
        ]
        print_row(value, *compare(*times[:2]), *compare(*times[2:]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="most values in a trial (200)")
    parser.add_argument("--rounds", type=int, default=5, help="trials (5)")
    parser.add_argument("--tensors", type=int, default=300, help="in the dict (300)")
    parser.add_argument(
        "--kb", type=int, nargs="+", default=[4, 1024, 65536], help="sizes (4 1024 65536)"
    )
    arguments = parser.parse_args(argv)
    effort = Effort(arguments.count, arguments.rounds)
    if min(*effort, arguments.tensors, *arguments.kb) < 1:
        parser.error("--count, --rounds, --tensors and --kb must be positive")
    if rig.IS_REAL and (why := rig.unusable_hardware()):
        parser.exit(1, f"There is no GPU to measure: {why}\n")
    hardware = f"{1 + rig.second_gpu()} x {torch.cuda.get_device_name()}" if rig.IS_REAL else None
    print(hardware or "SIMULATED GPUs: these figures say nothing about hardware")

    sizes = [kb << 10 for kb in arguments.kb]
    tensors = [*map(Value, sizes), Value(min(sizes), arguments.tensors)]
    actors = [rig.start(End, gpu) for gpu in (0, rig.second_gpu(), 0)]
    try:
        report_edges(actors, tensors + [Value(size, is_cupy=True) for size in sizes], effort)
        report_copies(actors[0], tensors, effort)
    finally:
        for actor in actors:
            actor.end()


if __name__ == "__main__":
    main()
