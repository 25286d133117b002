"""Times a graph's GPU edge beside raw NCCL between the same two processes. It needs no Ray.

Each figure is the time for one tensor, in a stream of them that ends with a synchronisation.
With one GPU, the two processes share it by time slices, and NCCL joins them by loopback TCP.
"""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from tensorwire.channels import NcclCommunicator
from tensorwire.channels.communicators.nccl import cupy_binding
from tensorwire.dag import InputNode
from tests.gpu import rig
from tests.support.plain_cluster import PlainActor, compile_plain

SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "64 MB": 64 << 20}


class End:
    def __init__(self, gpu: int) -> None:
        rig.use_gpu(gpu)
        self.tensor: Any = None
        self.raw: Any = None

    def prepare(self, size: int) -> None:
        self.tensor = torch.ones(size, dtype=torch.uint8, device="cuda")

    def new_id(self) -> Any:
        return NcclCommunicator.generate_communicator_id()

    def join(self, comm_id: Any, rank: int) -> None:
        self.raw = cupy_binding.nccl().NcclCommunicator(2, comm_id, rank)

    def run_raw(self, count: int, rank: int) -> None:
        stream, nccl = torch.cuda.current_stream(), cupy_binding.nccl()
        call = self.raw.recv if rank else self.raw.send
        pointer, size = self.tensor.data_ptr(), self.tensor.numel()
        for _ in range(count):
            call(pointer, size, nccl.NCCL_UINT8, 1 - rank, stream.cuda_stream)
        stream.synchronize()

    def produce(self, _: bool) -> Any:
        return self.tensor

    def consume(self, tensor: Any, is_last: bool) -> int | None:
        return int(tensor[-1].item()) if is_last else None


def on_both(ends: list[PlainActor], method: str, argument: Any) -> None:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: ends[rank].call(method, argument, rank), range(2)))


def each_takes(run: Callable[[int], None], count: int, rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        run(count)
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[1:])


def time_edge(ends: list[PlainActor], transport: Any, count: int, rounds: int) -> float:
    with InputNode() as is_last:
        sent = ends[0].bind("produce", is_last)
        sent.with_tensor_transport(transport, static_shape=True, direct_return=True)
        output = ends[1].bind("consume", sent, is_last)

    def run(count: int) -> None:
        (last,) = deque(graph.map([False] * (count - 1) + [True], window=32), maxlen=1)
        if last != 1:
            raise AssertionError(f"expected 1, got {last!r}")

    with compile_plain(output) as graph:
        return each_takes(run, count, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="tensors in a trial (200)")
    parser.add_argument("--rounds", type=int, default=5, help="trials (5)")
    arguments = parser.parse_args()
    effort = arguments.count, arguments.rounds
    if min(effort) < 1:
        parser.error("--count and --rounds must be positive")
    if rig.IS_REAL and (why := rig.unusable_hardware()):
        parser.exit(1, f"There is no GPU to measure: {why}\n")
    hardware = f"{1 + rig.second_gpu()} x {torch.cuda.get_device_name()}" if rig.IS_REAL else None
    print(hardware or "SIMULATED GPUs: these figures say nothing about hardware")

    writer, reader, neighbour = (PlainActor(End, gpu) for gpu in (0, rig.second_gpu(), 0))
    ends = [writer, reader]
    try:
        on_both(ends, "join", writer.call("new_id"))
        print("\n| tensor | raw NCCL | NCCL edge | edge / raw | IPC edge |\n|---|--:|--:|--:|--:|")
        for name, size in SIZES.items():
            for end in ends:
                end.call("prepare", size)
            raw = each_takes(partial(on_both, ends, "run_raw"), *effort)
            edge = time_edge(ends, rig.nccl_among(ends), *effort)
            ipc = time_edge([writer, neighbour], "auto", *effort)
            raw_us, edge_us, ipc_us = (f"{seconds * 1e6:.1f} µs" for seconds in (raw, edge, ipc))
            print(f"| {name} | {raw_us} | {edge_us} | {edge / raw:.2f} | {ipc_us} |", flush=True)
    finally:
        for actor in (writer, reader, neighbour):
            actor.end()


if __name__ == "__main__":
    main()
