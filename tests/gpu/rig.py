"""Processes with a GPU each.

TENSORWIRE_TEST_GPU is "real" under `make test-gpu`, for this machine's one or two GPUs. Without it
there are two simulated GPUs, and with "one-simulated" all processes share one.
"""

import gc
import os
import subprocess
import sys
from functools import cache

import torch

from tensorwire.channels import NcclCommunicator, testing
from tensorwire.channels.transport.device.cuda_ipc import IpcReader
from tensorwire.dag import InputNode
from tests.support.actors import MAX_WAIT, Worker
from tests.support.plain_cluster import PlainActor, compile_plain

_SETTING = os.environ.get("TENSORWIRE_TEST_GPU", "")
if _SETTING not in ("", "real", "one-simulated"):
    raise ValueError(f"TENSORWIRE_TEST_GPU must be real or one-simulated, not {_SETTING!r}")
IS_REAL = _SETTING == "real"
DEVICE = "cuda" if IS_REAL else "sim"
#: An H100's fastest clock. On a slower GPU a stall is longer.
_CYCLES_PER_SECOND = 2e9


@cache
def unusable_hardware():
    check = "import torch; torch.zeros(1, device='cuda')\n"
    check += "from tensorwire.channels import NcclCommunicator as C; C.check_usable()"
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    return done.stderr.strip().rpartition("\n")[2] if done.returncode else None


def second_gpu():
    """Its index, or 0 if there is only one."""
    return int(torch.cuda.device_count() > 1 if IS_REAL else _SETTING != "one-simulated")


def use_gpu(index):
    """Before any call of NCCL, which reads its settings once in a process."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if not second_gpu():
        # NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own.
        # Between hosts it uses no shared memory or CUDA IPC, and the rest leaves it only sockets.
        os.environ["NCCL_HOSTID"] = f"tensorwire-{os.getpid()}"
        os.environ.update(NCCL_NET="Socket", NCCL_NET_PLUGIN="none", NCCL_MNNVL_ENABLE="0")
    if IS_REAL:
        torch.cuda.set_device(index)
    else:
        testing.simulate_gpu(index)


def use_cupy(actor):
    if not IS_REAL:
        from tests.gpu import strict_cupy

        strict_cupy.install(actor)


def start(kind, *arguments):
    """CUDA cannot be used after a fork if any import in the fork server has touched it."""
    return PlainActor(kind, *arguments, fresh=IS_REAL)


def stall(seconds):
    """Later work on the current stream waits: on a real GPU for about that long, and on the
    simulated one until `resume`."""
    if IS_REAL:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
    else:
        torch.cuda.current_stream().hold()


def resume():
    if not IS_REAL:
        torch.cuda.current_stream().release()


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

    def counts(self):
        return testing.current_simulation().counts

    def mapped_buffers(self):
        return sum(len(end._buffers) for end in gc.get_objects() if type(end) is IpcReader)

    def take_violations(self):
        return [] if IS_REAL else testing.violations(clear=True)


def edge(writer, reader, transport, options=None, **hint):
    """Takes a value and a function of it to apply on the GPU, and reports what arrives."""
    with InputNode() as inp:
        sent = writer.bind("to_gpu", inp[0], inp[1])
        if transport is not None:
            sent.with_tensor_transport(transport, **hint)
        return compile_plain(reader.bind("report", sent), get_timeout=MAX_WAIT, **options or {})
