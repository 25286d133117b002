"""Real `cupy.ndarray` objects over host memory, through the mock NCCL.

Without a driver CuPy can describe, slice and reshape an array, and nothing else. So its streams,
events and device selection are replaced here, and whatever needs its allocator or a kernel is not
run: arrays that are not contiguous, converted dtypes, MAX and MIN of floats, and recv
without an allocator.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy
import pytest

from tensorwire.channels import ChannelBrokenError
from tensorwire.channels.communicators.nccl import cupy_binding
from tensorwire.channels.communicators.nccl import device as nccl_device
from tensorwire.channels.communicators.nccl import handle as nccl_handle
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.platform.reduce_op import ReduceOp
from tensorwire.channels.testing import MockEvent, MockStream, Simulation

from .simulated_pair import on_both, pair, until  # noqa: F401

cupy = pytest.importorskip("cupy")


def over_host(values, dtype="float32", device=0):
    """A CuPy array, and the NumPy array that shows its memory."""
    host = numpy.array(values, dtype)
    Simulation().register_memory(host.ctypes.data, host.nbytes, host)
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device)
    return cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0)), host


class Event(MockEvent):
    made = []  # noqa: RUF012

    def __init__(self, block=False, disable_timing=False, interprocess=False):
        super().__init__()
        self.made.append(self)
        self.ptr = len(self.made)


def query(address):
    return 0 if Event.made[address - 1].query() else 600


@contextmanager
def cupy_on_a_mock_stream():
    stream = MockStream()
    stream.ptr, stream.is_capturing = stream.cuda_stream, bool
    parts = {"Event": Event, "Device": nullcontext, "get_current_stream": lambda: stream}
    with (
        mock.patch.multiple(cupy.cuda, **parts),
        mock.patch.object(cupy.cuda.runtime, "eventQuery", query),
        mock.patch.dict(nccl_device._orders, clear=True),
    ):
        yield stream
        until(lambda: not any(handle.pending for handle in list(nccl_handle._live)))


@on_both
def test_every_call_carries_cupy_arrays_on_cupys_stream(me):
    with cupy_on_a_mock_stream() as stream:
        communicator, first = me.join(), 10 * me.rank
        x, _ = over_host([first + 1, first + 2])
        for name, length, extras, expected in [
            ("allreduce", 2, [ReduceOp.AVG], [6, 7]),
            ("allgather", 4, [], [1, 2, 11, 12]),
            ("reducescatter", 1, [ReduceOp.PRODUCT], [[11], [24]][me.rank]),
            ("broadcast", 2, [1], [11, 12]),
            ("reduce", 2, [ReduceOp.SUM, 0], [[12, 14], [0, 0]][me.rank]),
            ("alltoall", 2, [], [[1, 11], [2, 12]][me.rank]),
        ]:
            out, shown = over_host([0] * length)
            getattr(communicator, name)(x, out, *extras)
            stream.synchronize()
            assert shown.tolist() == expected, name
        pairs, shown = over_host([0, 1j, 2], "complex64")
        communicator.allreduce(pairs[1:], pairs[1:], ReduceOp.SUM)
        stream.synchronize()
        assert shown.tolist() == [0, 2j, 4]
        buffer, shown = over_host([first - 3, 7], "int16")
        if me.rank == 0:
            communicator.send(buffer, 1)
        else:
            assert communicator.recv((2,), numpy.int16, 0, lambda *_: buffer) is buffer
        assert shown.tolist() == [-3, 7]
    used = {call.stream for call in me.calls("send", "recv", "allReduce", "allGather", "reduce")}
    assert used == {stream.ptr}


@on_both
def test_another_device_and_mixed_libraries_are_refused(me):
    communicator = me.join()
    with pytest.raises(ValueError, match=r"on cuda:0.*on cuda:1"):
        communicator.check_array(over_host([1], device=1)[0])
    with pytest.raises(TypeError, match="not one of each"):
        communicator.allreduce(over_host([1])[0], me.tensor([1]), ReduceOp.SUM)


@on_both
def test_the_launch_order_spans_both_libraries(me):
    with (
        cupy_on_a_mock_stream() as stream,
        mock.patch.object(cupy_binding.runtime(), "streamWaitEvent", create=True) as wait,
        mock.patch.object(MockEvent, "cuda_event", 0x70, create=True),
    ):
        first, second = me.join(), me.join()
        array, tensor = over_host([1])[0], me.tensor([1])
        for communicator, x in ((first, tensor), (second, array), (first, tensor)):
            communicator.allreduce(x, x, ReduceOp.SUM)
    assert wait.call_args_list == [mock.call(stream.ptr, 0x70), mock.call(0, len(Event.made))]


@on_both
def test_a_failed_device_ends_a_wait_for_a_cupy_event(me):
    handle, mark = me.join(size=1)._handle, nccl_device.Mark("cupy", Event())
    with (
        mock.patch.object(cupy.cuda.runtime, "eventQuery", lambda _: 700),
        pytest.raises(ChannelBrokenError, match=r"device failed during recv.*IllegalAddress"),
    ):
        handle.wait(nccl_handle.Work("recv", 0, mark.is_done))


def test_the_real_nccl_can_revoke_a_handle_of_cupys():
    nccl = pytest.importorskip("cupy.cuda.nccl")
    library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    library.ncclCommRevoke = revoke = mock.Mock(wraps=library.ncclCommRevoke)
    with mock.patch.object(ctypes, "CDLL", return_value=library):
        cupy_binding.revoke(nccl.NcclCommunicator.__new__(nccl.NcclCommunicator))
    ((handle, flags),) = [call.args for call in revoke.call_args_list]
    assert (handle.value, flags) == (None, 0)


def gather_without_torch():
    from tensorwire.channels.testing import gpus, mock_nccl

    gpus.ids[:] = [0]
    cupy_binding.substitute(mock_nccl, mock.Mock(getDeviceCount=lambda: 1, getDevice=lambda: 0))
    with cupy_on_a_mock_stream():
        comm_id = NcclCommunicator.generate_communicator_id()
        communicator = NcclCommunicator(1, comm_id, 0, None, None, True)
        out, shown = over_host([0])
        with communicator.send_stream:
            communicator.allgather(over_host([5])[0], out)
    print(shown.item())
    return communicator


def test_cupy_alone_is_enough_and_the_exit_frees_the_handle():
    script = f"""
import atexit, sys
sys.modules["torch"] = None
atexit.register(lambda: print(mock_nccl.calls[-1].name))
from tensorwire.channels.testing import mock_nccl
from {__name__} import gather_without_torch
communicator = gather_without_torch()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout.split(), done.returncode) == (["5.0", "abort"], 0), done.stderr
