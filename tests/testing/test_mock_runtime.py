"""The mock of CUDA IPC, between real processes."""

import inspect
import re

import pytest

from tensorwire.channels.testing import MockStream, Violation, violations
from tensorwire.channels.testing import mock_runtime as runtime
from tensorwire.channels.transport.device.cuda_driver import NOT_READY, SHARED_EVENT, Driver
from tests.support import leaks

from .processes import GpuProcess, in_background, on_gpu, only_violation

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def gpu():
    with GpuProcess(0) as process:
        yield process


@pytest.fixture(scope="module")
def importer():
    """Its device 0 is the exporter's GPU, and its device 1 another."""
    with GpuProcess(0, 1) as process:
        yield process


def copy(destination, source, size, stream=0):
    runtime.memcpyAsync(destination, source, size, runtime.memcpyDeviceToDevice, stream)


def export():
    pointer = runtime.malloc(8)
    return pointer, runtime.ipcGetMemHandle(pointer)


def write(pointer, values):
    source = torch.empty(len(values), dtype=torch.uint8, device="sim")
    source.copy_(torch.tensor(values), non_blocking=True)
    copy(pointer, source.data_ptr(), len(values))


def read(pointer, size, wait=True):
    target = torch.empty(size, dtype=torch.uint8, device="sim")
    copy(target.data_ptr(), pointer, size)
    return target.tolist() if wait else None


def finish():
    torch.sim.current_stream().synchronize()


def violates(text, function, *args):
    with pytest.raises(Violation):
        function(*args)
    only_violation(text)


def records(text, function, *args):
    function(*args)
    only_violation(text)


def status_of(function, *args):
    with pytest.raises(runtime.CUDARuntimeError) as caught:
        function(*args)
    return caught.value.status


@pytest.fixture
def shared(gpu, importer):
    """The same eight bytes, as the exporter's pointer and the importer's."""
    ours, handle = gpu.call(export)
    assert len(handle) == 64
    theirs = importer.call(runtime.ipcOpenMemHandle, handle)
    assert gpu.call(runtime.allocations) == {ours: 8}
    assert importer.call(runtime.mappings) == {theirs: 8}
    yield ours, theirs
    importer.call(finish)
    importer.call(runtime.ipcCloseMemHandle, theirs)
    gpu.call(runtime.free, ours)
    assert gpu.call(runtime.allocations) == importer.call(runtime.mappings) == {}


def test_a_reader_must_follow_the_writers_host(gpu, importer, shared):
    ours, theirs = shared
    gpu.call(write, ours, [1, 2])
    importer.call(violates, "read-after-write between processes", read, theirs + 1, 2)
    assert importer.call(read, theirs + 2, 1) == [255]
    gpu.call(finish)
    assert importer.call(read, theirs, 3) == [1, 2, 255]


def test_a_writer_must_follow_the_readers_host(gpu, importer, shared):
    ours, theirs = shared
    importer.call(read, theirs, 4, wait=False)
    gpu.call(violates, "write-after-read between processes", write, ours + 3, [1])
    gpu.call(write, ours + 4, [2])
    importer.call(finish)
    gpu.call(write, ours + 3, [1])
    assert gpu.call(read, ours + 3, 2) == [1, 2]


def export_event():
    event = runtime.eventCreateWithFlags(SHARED_EVENT)
    return event, runtime.ipcGetEventHandle(event)


@pytest.fixture
def event(gpu, importer):
    """The same event, as the exporter's and the importer's."""
    ours, handle = gpu.call(export_event)
    theirs = importer.call(runtime.ipcOpenEventHandle, handle)
    yield ours, theirs
    importer.call(runtime.eventDestroy, theirs)
    gpu.call(runtime.eventDestroy, ours)


def hold():
    torch.sim.current_stream().hold()


def release():
    torch.sim.current_stream().release()


def completes(event):
    """A finished event says "not yet" at most four times."""
    return any(runtime.eventQuery(event) == 0 for _ in range(5))


def is_idle():
    return any(torch.sim.current_stream().query() for _ in range(5))


def test_a_wait_is_for_the_last_record_at_the_time_of_the_call(gpu, importer, shared, event):
    importer.call(runtime.streamWaitEvent, 0, event[1])
    gpu.call(write, shared[0], [1])
    gpu.call(runtime.eventRecord, event[0], 0)
    importer.call(violates, "read-after-write between processes", read, shared[1], 1)
    importer.call(runtime.streamWaitEvent, 0, event[1])
    gpu.call(write, shared[0] + 1, [2])
    gpu.call(runtime.eventRecord, event[0], 0)
    assert importer.call(read, shared[1], 1) == [1]
    importer.call(violates, "read-after-write between processes", read, shared[1] + 1, 1)


def test_an_importer_can_record_and_a_query_orders_only_once_true(gpu, importer, shared, event):
    importer.call(hold)
    importer.call(read, shared[1], 1, wait=False)
    importer.call(runtime.eventRecord, event[1], 0)
    assert not gpu.call(completes, event[0])
    importer.call(release)
    assert gpu.call(runtime.eventQuery, event[0]) == NOT_READY
    gpu.call(violates, "write-after-read between processes", write, shared[0], [1])
    gpu.call(runtime.eventSynchronize, event[0])
    gpu.call(write, shared[0], [1])


def test_a_stream_that_waits_for_a_dead_process_stays_stuck(gpu):
    ours, handle = gpu.call(export_event)
    with GpuProcess(0) as waiter:
        theirs = waiter.call(runtime.ipcOpenEventHandle, handle)
        with GpuProcess(0) as doomed:
            doomed.call(hold)
            doomed.call(runtime.eventRecord, doomed.call(runtime.ipcOpenEventHandle, handle), 0)
            waiter.call(runtime.streamWaitEvent, 0, theirs)
        assert not (waiter.call(is_idle) or waiter.call(completes, theirs))
    gpu.call(runtime.eventDestroy, ours)


def test_an_event_must_stay_alive_in_its_exporter(gpu, importer):
    assert gpu.call(status_of, runtime.eventCreateWithFlags, runtime.eventInterprocess) == 1
    ours, handle = gpu.call(export_event)
    assert gpu.call(status_of, runtime.ipcOpenEventHandle, handle) == 201
    theirs = importer.call(runtime.ipcOpenEventHandle, handle)
    gpu.call(runtime.eventDestroy, ours)
    importer.call(violates, "exporter has destroyed", runtime.eventQuery, theirs)
    importer.call(runtime.eventDestroy, theirs)
    assert importer.call(status_of, runtime.ipcOpenEventHandle, handle) == 400


def close_on_a_busy_gpu(handle):
    pointer, side = runtime.ipcOpenMemHandle(handle), MockStream()
    side.hold()
    closed = in_background(runtime.ipcCloseMemHandle, pointer)
    leaks.eventually(violations)
    only_violation("keeps the GIL")
    assert not closed.done()
    side.release()
    closed.result()


def test_closing_a_handle_waits_for_the_whole_gpu_and_cupy_keeps_the_gil(gpu, importer):
    pointer, handle = gpu.call(export)
    importer.call(close_on_a_busy_gpu, handle)
    gpu.call(runtime.free, pointer)


def open_while_denied(handle):
    runtime.faults.deny_ipc_open = True
    try:
        runtime.ipcOpenMemHandle(handle)
    finally:
        runtime.faults.deny_ipc_open = False


def test_who_may_open_a_handle(gpu, importer):
    pointer, handle = gpu.call(export)
    assert gpu.call(status_of, runtime.ipcOpenMemHandle, handle) == 201
    assert importer.call(status_of, runtime.ipcOpenMemHandle, handle[1:]) == 1
    assert importer.call(status_of, open_while_denied, handle) == 800
    importer.call(runtime.setDevice, 1)
    assert importer.call(status_of, runtime.ipcOpenMemHandle, handle) == 217
    importer.call(runtime.setDevice, 0)
    gpu.call(runtime.free, pointer)
    successor, _ = gpu.call(export)
    assert importer.call(status_of, runtime.ipcOpenMemHandle, handle) == 400
    gpu.call(runtime.free, successor)


def test_only_a_live_importer_forbids_a_free(gpu):
    (first, first_handle), (second, second_handle) = gpu.call(export), gpu.call(export)
    with GpuProcess(0) as doomed:
        mapped = doomed.call(runtime.ipcOpenMemHandle, first_handle)
        gpu.call(records, "another process has it open", runtime.free, first)
        doomed.call(read, mapped, 8, wait=False)
        doomed.call(records, "a copy may still use it", runtime.ipcCloseMemHandle, mapped)
        doomed.call(read, doomed.call(runtime.ipcOpenMemHandle, second_handle), 8, wait=False)
    gpu.call(write, second, [1])
    gpu.call(runtime.free, second)
    assert not any("memfd" in each for each in leaks.descriptors(gpu.pid).values())


@on_gpu
def test_bounds_streams_and_failures(gpu):
    pointer, side = runtime.malloc(8), MockStream()
    violates("past the end", write, pointer + 7, [1, 2])
    violates("overlap", copy, pointer, pointer + 1, 2)
    write(pointer, [1])
    violates("read-after-write", copy, pointer + 4, pointer, 1, side.cuda_stream)
    side.wait_stream(torch.sim.current_stream())
    copy(pointer + 4, pointer, 1, side.cuda_stream)
    assert side.log[-1] == "memcpyAsync"
    assert runtime.calls[-1] == ("memcpyAsync", (pointer + 4, pointer, 1, 3, side.cuda_stream))
    assert status_of(copy, pointer + 4, pointer, 1, 12345) == 400
    with pytest.raises(TypeError):
        copy(pointer + 4, pointer, 1, side)
    runtime.free(pointer)
    violates("not live", read, pointer, 1)
    assert status_of(runtime.free, pointer) == status_of(runtime.ipcCloseMemHandle, pointer) == 1
    assert status_of(runtime.setDevice, 1) == 101
    runtime.faults.fail_malloc = True
    assert status_of(runtime.malloc, 8) == 2
    runtime.faults.fail_malloc = False


def test_names_and_numbers_are_those_of_cupy():
    real = pytest.importorskip("cupy.cuda.runtime")
    functions = ("malloc", "free", "memcpyAsync", "setDevice", "getDevice", "getDeviceCount")
    of_the_driver = {name for name in vars(Driver) if not name.startswith("_")}
    assert of_the_driver == set(vars(runtime.simulated_driver))
    waits = ("eventSynchronize", "streamWaitEvent")
    for name in (*functions, *waits, *of_the_driver):
        declared = re.sub(r"=\w+", "", getattr(real, name).__doc__.splitlines()[0])
        ours = inspect.signature(getattr(runtime, name))
        assert list(ours.parameters) == re.findall(r"(\w+)[,)]", declared)
    for name in ("memcpyDeviceToDevice", "memcpyDefault", "cudaIpcMemLazyEnablePeerAccess"):
        assert getattr(runtime, name) == getattr(real, name)
    assert real.eventInterprocess | real.eventDisableTiming == SHARED_EVENT
    assert str(real.CUDARuntimeError(NOT_READY)).startswith("cudaErrorNotReady")
    for status in (1, 2, 101, 201, 217, 400, 800):
        ours, theirs = runtime.CUDARuntimeError(status), real.CUDARuntimeError(status)
        assert (ours.status, str(ours).split(":")[0]) == (theirs.status, str(theirs).split(":")[0])
