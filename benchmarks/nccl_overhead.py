"""The Python time that an NCCL edge spends on a message of many tensors. It needs no GPU.

Both ends of a real edge, and two real NcclCommunicators, run in this one thread. NCCL's calls and
CUDA's streams are functions that do nothing, and the tensors are on the CPU. So what is left is
tensorwire's own work, and torch's allocation of the tensors that arrive.

    make bench-nccl-overhead
"""

import argparse
import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from tensorwire.channels import AcceleratorContext, NcclCommunicator
from tensorwire.channels.communicators.nccl import communicator, cupy_binding
from tensorwire.channels.communicators.nccl.device import TorchSide
from tensorwire.channels.transport.device.communicator import (
    TensorOptions,
    TensorReceiver,
    TensorSender,
)
from tensorwire.channels.transport.device.resources import Accelerator, GroupMember

TENSORS = 300


def _nothing(*_: Any) -> None:
    pass


def _edge() -> tuple[TensorSender, TensorReceiver]:
    handle = SimpleNamespace(send=_nothing, recv=_nothing, abort=_nothing)
    handle.check_async_error = _nothing
    nccl = SimpleNamespace(available=True, groupStart=_nothing, groupEnd=_nothing)
    nccl.NcclCommunicator = lambda *_: handle
    cupy_binding.substitute(nccl, None)
    stream, event = SimpleNamespace(cuda_stream=0), SimpleNamespace(record=_nothing)
    event.query = lambda: True
    cuda = SimpleNamespace(device=nullcontext, current_stream=lambda: stream, Event=lambda: event)
    ring = SimpleNamespace(received_bytes=0)
    mesh: Any = SimpleNamespace(namespace="", ring_writer=_nothing, ring_reader=lambda _: ring)
    route: Any = SimpleNamespace(writer=0, readers=(1,))
    ends: list[Any] = []
    for rank, kind in enumerate((TensorSender, TensorReceiver)):
        accelerator = Accelerator(AcceleratorContext("cpu", NcclCommunicator), False)
        side = TorchSide(cuda, torch.device("cpu"))
        with mock.patch.object(communicator, "find_device", return_value=side):
            accelerator.groups[0] = GroupMember(NcclCommunicator(2, b"", rank), {0: 0, 1: 1})
        ends.append(kind(route, mesh, accelerator, 0, TensorOptions("default", False, False)))
    return ends[0], ends[1]


def measure(copies: bool, count: int) -> dict[str, float]:
    """Milliseconds, at best. With `copies` the writer takes a snapshot, as unordered graphs do."""
    sender, receiver = _edge()
    sender.copies = copies
    value = {f"layer{number}.weight": torch.ones(16, 16) for number in range(TENSORS)}
    rounds: list[list[float]] = []
    for _ in range(count):
        times = [time.thread_time()]
        message = sender.pack(value)
        times.append(time.thread_time())
        sender.transmit()
        times.append(time.thread_time())
        arrival: Any = receiver.unpack(message)
        times.append(time.thread_time())
        assert len(arrival.finish()) == TENSORS
        rounds.append([*times, time.thread_time()])
    return {
        name: min(times[at + 1] - times[at] for times in rounds) * 1e3
        for at, name in enumerate(("pack", "send", "receive", "rebuild"))
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nccl_overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="messages (200)")
    if (count := parser.parse_args().rounds) < 1:
        parser.error("--rounds must be positive")
    for copies in (False, True):
        parts = measure(copies, count)
        shown = ", ".join(f"{name} {ms:.2f}" for name, ms in parts.items())
        print(f"{TENSORS} tensors{', copied' * copies}: {sum(parts.values()):.2f} ms ({shown})")
