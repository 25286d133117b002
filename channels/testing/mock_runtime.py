"""Stands in for the part of the module `cupy.cuda.runtime` that shares memory between processes.

Shared memory lists the work on it that each process has enqueued and not yet seen finish. Another
process that touches those bytes is caught, unless an event orders it after that work. `calls`,
`faults`, `allocations`, `mappings`, `events` and `simulated_driver` are not CuPy's.
"""

import ctypes
import itertools
import mmap
import os
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from . import counts, findings, gpus, memory, shared_state, streams
from .binding_check import as_c
from .memory import Allocation, Region
from .shared_events import SharedEvent
from .shared_state import HANDLE, SharedFile
from .streams import MockStream

memcpyDeviceToDevice, memcpyDefault = 3, 4
cudaIpcMemLazyEnablePeerAccess = 1
eventDisableTiming, eventInterprocess = 2, 4

_INVALID_VALUE, _NO_MEMORY, _INVALID_DEVICE, _INVALID_CONTEXT = 1, 2, 101, 201
_NO_PEER_ACCESS, _INVALID_HANDLE, _NOT_READY, _NOT_PERMITTED = 217, 400, 600, 800
_STATUSES = {
    _INVALID_VALUE: "InvalidValue",
    _NO_MEMORY: "MemoryAllocation",
    _INVALID_DEVICE: "InvalidDevice",
    _INVALID_CONTEXT: "DeviceUninitialized",
    _NO_PEER_ACCESS: "PeerAccessUnsupported",
    _INVALID_HANDLE: "InvalidResourceHandle",
    _NOT_PERMITTED: "NotPermitted",
}
#: A device that is busy for so long is taken to wait for something that needs the GIL.
_FROZEN_SECONDS = 0.5

_Found = TypeVar("_Found")


class CUDARuntimeError(RuntimeError):
    def __init__(self, status: int, detail: str = "simulated") -> None:
        super().__init__(f"cudaError{_STATUSES.get(status, 'Unknown')}: {detail}")
        self.status, self._detail = status, detail

    def __reduce__(self) -> Any:
        return CUDARuntimeError, (self.status, self._detail)


class RuntimeCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


@dataclass
class Faults:
    deny_ipc_open: bool = False
    fail_malloc: bool = False


faults = Faults()
#: The latest calls in this process, oldest first.
calls: deque[RuntimeCall] = deque(maxlen=streams.LOG_LENGTH)


class _Shared(Allocation):
    """Its file's state has the tick of each access, by stream, bytes and whether it writes."""

    def __init__(self, file: SharedFile) -> None:
        mapping = mmap.mmap(file.descriptor, file.size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        super().__init__(address, file.size, gpus.current.index, mapping)
        self.file, self.openings = file, 1
        self.unfinished: dict[tuple[MockStream, int, int, bool], int] = {}

    def check(self, stream: MockStream, region: Region, writes: bool, name: str) -> None:
        super().check(stream, region, writes, name)
        with self.file.state() as accesses:
            for (other, start, stop, wrote), tick in accesses.items():
                if start >= region.stop or stop <= region.start or not (writes or wrote):
                    continue
                if other[0] == os.getpid() or stream.follows(other, tick):
                    continue
                # A dead process's work has ended, but what it wrote may be incomplete.
                if not writes or self.file.is_open_elsewhere(other[0]):
                    raise findings.record(
                        f"unordered {memory.verb(writes)}-after-{memory.verb(wrote)} between "
                        f"processes: {name} on {stream} touches bytes whose {memory.verb(wrote)} "
                        "neither process has waited for"
                    )

    def note(self, stream: MockStream, region: Region, writes: bool, name: str) -> None:
        super().note(stream, region, writes, name)
        place, tick = (region.start, region.stop, writes), stream.clock[stream]
        self.unfinished[(stream, *place)] = tick
        with self.file.state() as accesses:
            accesses[(shared_state.name_of(stream), *place)] = tick

    def forget_finished(self) -> None:
        done = [k for k, tick in self.unfinished.items() if tick <= streams.host_clock.get(k[0], 0)]
        if done:
            with self.file.state() as accesses:
                for key in done:
                    del self.unfinished[key], accesses[(shared_state.name_of(key[0]), *key[1:])]

    def close(self) -> None:
        memory.remove(self)
        self.backing.close()
        self.file.close()


_allocated: dict[int, _Shared] = {}
_opened: dict[int, _Shared] = {}
_events: dict[int, SharedEvent] = {}
_event_numbers = itertools.count(0x7000, 0x10)


def _forget_finished() -> None:
    for shared in (*_allocated.values(), *_opened.values()):
        shared.forget_finished()


streams.host_observers.append(_forget_finished)


def allocations() -> dict[int, int]:
    """The size of each `malloc` that has not been freed, by pointer."""
    with streams.lock:
        return {pointer: shared.size for pointer, shared in _allocated.items()}


def mappings() -> dict[int, int]:
    """The size of each opened handle that has not been closed, by pointer."""
    with streams.lock:
        return {pointer: shared.size for pointer, shared in _opened.items()}


def events() -> list[int]:
    """Those that were created or opened, and have not been destroyed."""
    with streams.lock:
        return list(_events)


def _log(name: str, *arguments: Any) -> None:
    calls.append(RuntimeCall(name, arguments))


def _find(table: dict[int, _Found], pointer: int, name: str, origin: str) -> _Found:
    _log(name, pointer)
    if (found := table.get(as_c("intptr_t", pointer))) is None:
        raise CUDARuntimeError(_INVALID_VALUE, f"{name} of {pointer:#x}, not a live {origin}")
    return found


def _stream(handle: int) -> MockStream:
    if (stream := streams.from_handle(as_c("intptr_t", handle), gpus.current.index)) is None:
        raise CUDARuntimeError(_INVALID_HANDLE, f"{handle:#x} is not a stream")
    return stream


def setDevice(device: int) -> None:
    _log("setDevice", device)
    if not 0 <= as_c("int", device) < len(gpus.ids):
        raise CUDARuntimeError(_INVALID_DEVICE, f"there is no GPU {device}")
    gpus.current.index = int(device)


def getDeviceCount() -> int:
    return len(gpus.ids)


def getDevice() -> int:
    return gpus.current.index


def malloc(size: int) -> int:
    _log("malloc", size)
    size = as_c("size_t", size)
    if faults.fail_malloc or size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        raise CUDARuntimeError(_NO_MEMORY, f"no room for {size} bytes")
    if not size:
        return 0
    shared = _Shared(SharedFile.create(size))
    ctypes.memset(shared.address, memory.POISON, size)
    with streams.lock:
        _allocated[shared.address] = shared
        memory.add(shared)
    return shared.address


def free(ptr: int) -> None:
    """Waits for the whole GPU, as CUDA's does."""
    if as_c("intptr_t", ptr) == 0:
        return
    with streams.lock:
        shared = _find(_allocated, ptr, "free", "malloc")
        streams.drain(shared.index or 0)
        del _allocated[ptr]
        if shared.file.is_open_elsewhere():
            findings.record(f"memory was freed while another process has it open ({shared})")
        shared.close()


def ipcGetMemHandle(devPtr: int) -> bytes:
    return _find(_allocated, devPtr, "ipcGetMemHandle", "malloc").file.handle


def _check_handle(name: str, handle: bytes) -> None:
    _log(name, handle)
    if type(handle) is not bytes:
        raise TypeError(f"handle must be bytes, not {type(handle).__name__}")
    if len(handle) != HANDLE.size:
        raise CUDARuntimeError(_INVALID_VALUE, f"a handle of {len(handle)} bytes")
    if faults.deny_ipc_open:
        raise CUDARuntimeError(_NOT_PERMITTED, "opening handles is denied")
    if HANDLE.unpack(handle)[0] == os.getpid():
        raise CUDARuntimeError(_INVALID_CONTEXT, "a process cannot open its own handle")


def _open(handle: bytes) -> SharedFile:
    if (file := SharedFile.open(handle)) is None:
        raise CUDARuntimeError(_INVALID_HANDLE, "it has been freed, or its process has ended")
    return file


def ipcOpenMemHandle(handle: bytes, flags: int = cudaIpcMemLazyEnablePeerAccess) -> int:
    _check_handle("ipcOpenMemHandle", handle)
    *_, gpu, size, _ = HANDLE.unpack(handle)
    if not size or flags != cudaIpcMemLazyEnablePeerAccess:
        raise CUDARuntimeError(_INVALID_VALUE, f"a handle for {size} bytes, with flags {flags}")
    if gpu != gpus.ids[gpus.current.index]:
        raise CUDARuntimeError(_NO_PEER_ACCESS, f"the memory is on another GPU, {gpu}")
    with streams.lock:
        for shared in _opened.values():
            if shared.file.handle == handle:
                shared.openings += 1
                return shared.address
        shared = _Shared(_open(handle))
        _opened[shared.address] = shared
        memory.add(shared)
    return shared.address


def ipcCloseMemHandle(devPtr: int) -> None:
    """CuPy keeps the GIL while this waits for the whole GPU. The simulated GPU needs the GIL, so
    where a real process would freeze, this records a violation and waits without it."""

    def is_idle() -> bool:
        own = (one for one in streams.all_streams() if one.device_index == gpus.current.index)
        return all(streams.is_complete(stream.clock) for stream in own)

    with streams.lock:
        if not streams.lock.wait_for(is_idle, _FROZEN_SECONDS):
            findings.record(
                "CuPy's ipcCloseMemHandle keeps the GIL while it waits for a busy GPU, so no "
                "thread can abort the work that it waits for"
            )
    _close_without_gil(devPtr)


def _close_without_gil(devPtr: int) -> None:
    with streams.lock:
        shared = _find(_opened, devPtr, "ipcCloseMemHandle", "ipcOpenMemHandle")
        shared.openings -= 1
        if not shared.openings:
            if shared.unfinished:  # CUDA does not promise the wait below
                findings.record(f"a handle was closed while a copy may still use it ({shared})")
            streams.drain(shared.index or 0)
            del _opened[devPtr]
            shared.close()


def memcpyAsync(dst: int, src: int, size: int, kind: int, stream: int) -> None:
    """Within device memory only."""
    _log("memcpyAsync", dst, src, size, kind, stream)
    dst, src, size = as_c("intptr_t", dst), as_c("intptr_t", src), as_c("size_t", size)
    if as_c("int", kind) not in (memcpyDeviceToDevice, memcpyDefault):
        raise CUDARuntimeError(_INVALID_VALUE, f"copies of kind {kind} are not simulated")
    queue = _stream(stream)
    if not size:
        return
    with streams.lock:  # so that no other thread unmaps either side
        read = memory.locate(src, size, False, "memcpyAsync")
        written = memory.locate(dst, size, True, "memcpyAsync")
        if abs(dst - src) < size:
            raise findings.record("the source and destination of memcpyAsync overlap")
        counts.total.kernels += 1
        memory.enqueue(
            queue, "memcpyAsync", [read, written], lambda: ctypes.memmove(dst, src, size)
        )


def _add_event(file: SharedFile, is_owner: bool) -> int:
    with streams.lock:
        _events[number := next(_event_numbers)] = SharedEvent(file, is_owner)
    return number


def eventCreateWithFlags(flags: int) -> int:
    """Interprocess events only."""
    _log("eventCreateWithFlags", flags)
    if ~as_c("int", flags) & (eventInterprocess | eventDisableTiming):
        raise CUDARuntimeError(_INVALID_VALUE, "it must be interprocess, and without timing")
    return _add_event(SharedFile.create(0), is_owner=True)


def ipcGetEventHandle(event: int) -> bytes:
    return _find(_events, event, "ipcGetEventHandle", "event").file.handle


def ipcOpenEventHandle(handle: bytes) -> int:
    _check_handle("ipcOpenEventHandle", handle)
    if HANDLE.unpack(handle)[3]:
        raise CUDARuntimeError(_INVALID_VALUE, "this is a handle for memory")
    return _add_event(_open(handle), is_owner=False)


def eventRecord(event: int, stream: int) -> None:
    with streams.lock:
        _find(_events, event, "eventRecord", "event").record(_stream(stream))


def eventQuery(event: int) -> int:
    """It is left out of `calls`, which polling would fill."""
    with streams.lock:
        if (found := _events.get(as_c("intptr_t", event))) is None:
            return _INVALID_HANDLE
        return 0 if found.query() else _NOT_READY


def eventSynchronize(event: int) -> None:
    with streams.lock:
        _find(_events, event, "eventSynchronize", "event").synchronize()


def streamWaitEvent(stream: int, event: int, flags: int = 0) -> None:
    with streams.lock:
        everything = (*_allocated.values(), *_opened.values())
        accesses = [memory.Access(shared, Region(0, shared.size), True) for shared in everything]
        _find(_events, event, "streamWaitEvent", "event").wait(_stream(stream), accesses)


def eventDestroy(event: int) -> None:
    with streams.lock:
        _find(_events, event, "eventDestroy", "event").destroy()
        del _events[event]


def _checked_query(event: int) -> int:
    if (status := eventQuery(event)) not in (0, _NOT_READY):
        raise CUDARuntimeError(status)
    return status


#: In place of transport/device/cuda_driver.py's `Driver`.
simulated_driver = SimpleNamespace(
    ipcGetMemHandle=ipcGetMemHandle,
    ipcOpenMemHandle=ipcOpenMemHandle,
    ipcCloseMemHandle=_close_without_gil,
    eventCreateWithFlags=eventCreateWithFlags,
    ipcGetEventHandle=ipcGetEventHandle,
    ipcOpenEventHandle=ipcOpenEventHandle,
    eventRecord=eventRecord,
    eventQuery=_checked_query,
    eventDestroy=eventDestroy,
)
