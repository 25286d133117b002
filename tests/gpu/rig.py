"""Processes with a GPU each: a real one under `make test-gpu`, and else a simulated one."""

import os
import subprocess
import sys
from functools import cache

import torch

from tensorwire.channels import NcclCommunicator, testing
from tensorwire.dag import InputNode
from tests.support.actors import MAX_WAIT, Worker
from tests.support.plain_cluster import compile_plain

IS_REAL = os.environ.get("TENSORWIRE_TEST_GPU") == "1"
DEVICE = "cuda" if IS_REAL else "sim"


@cache
def unusable_hardware():
    check = "from tensorwire.channels import NcclCommunicator as C; C.check_usable()"
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    return done.stderr.strip().rpartition("\n")[2] if done.returncode else None


def second_gpu():
    return 1 if not IS_REAL or torch.cuda.device_count() > 1 else 0


def use_gpu(index):
    if not IS_REAL:
        testing.simulate_gpu(index)
        return
    if not second_gpu():
        # NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own.
        os.environ["NCCL_HOSTID"] = f"tensorwire-{os.getpid()}"
        os.environ.setdefault("NCCL_MAX_CTAS", "4")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(index)


def use_gpu_of_rank(rank):
    use_gpu(rank and second_gpu())


def nccl_among(actors):
    """With one GPU the compiler would not pick NCCL, so it is given."""
    return "nccl" if second_gpu() else NcclCommunicator(len(actors), actors)


class GpuActor(Worker):
    def __init__(self, gpu):
        super().__init__()
        use_gpu(gpu)
        self.buffer = torch.zeros(1 << 16, device="cuda")

    def to_gpu(self, value, form=None):
        if isinstance(value, BaseException):
            raise value
        if isinstance(value, dict):
            return {
                key: item if key == "host" else self.to_gpu(item) for key, item in value.items()
            }
        return value.cuda() if form is None else form(value.cuda())

    def report(self, value):
        """Where each tensor is, and its elements."""
        if isinstance(value, dict):
            return {key: self.report(item) for key, item in value.items()}
        return value.device.type, value.cpu()

    def refill(self, number):
        return self.buffer.fill_(number)

    def extremes(self, *tensors):
        return [(tensor.min().item(), tensor.max().item()) for tensor in tensors]

    def take_violations(self):
        return [] if IS_REAL else testing.violations(clear=True)


def edge(writer, reader, transport, options=None, **hint):
    """Takes a value and a function of it to apply on the GPU, and reports what arrives."""
    with InputNode() as inp:
        sent = writer.bind("to_gpu", inp[0], inp[1])
        if transport is not None:
            sent.with_tensor_transport(transport, **hint)
        return compile_plain(reader.bind("report", sent), get_timeout=MAX_WAIT, **options or {})
