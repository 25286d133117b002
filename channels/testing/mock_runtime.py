"""Stands in for the part of the module `cupy.cuda.runtime` that shares memory between processes.

Memory is a memfd. The kernel's byte-range locks stand for work that a process has enqueued and
not yet seen finish, so another process that touches those bytes is caught, and a death clears
them. `calls`, `faults`, `allocations` and `mappings` are not CuPy's.
"""

import ctypes
import fcntl
import mmap
import os
import struct
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import findings, gpus, memory, streams
from .binding_check import as_c
from .memory import Allocation, Region
from .streams import MockStream

memcpyDeviceToDevice, memcpyDefault = 3, 4
cudaIpcMemLazyEnablePeerAccess = 1

_INVALID_VALUE, _NO_MEMORY, _INVALID_DEVICE, _INVALID_CONTEXT = 1, 2, 101, 201
_NO_PEER_ACCESS, _INVALID_HANDLE, _NOT_PERMITTED = 217, 400, 800
_STATUSES = {
    _INVALID_VALUE: "InvalidValue",
    _NO_MEMORY: "MemoryAllocation",
    _INVALID_DEVICE: "InvalidDevice",
    _INVALID_CONTEXT: "DeviceUninitialized",
    _NO_PEER_ACCESS: "PeerAccessUnsupported",
    _INVALID_HANDLE: "InvalidResourceHandle",
    _NOT_PERMITTED: "NotPermitted",
}
_NAME = "tensorwire-simulated-gpu"
#: Process, descriptor, GPU, size, and the random end of the memfd's name.
_HANDLE = struct.Struct("<QQQQ32s")
_FLOCK = struct.Struct("hhqqi4x")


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
    def __init__(self, descriptor: int, size: int, handle: bytes) -> None:
        mapping = mmap.mmap(descriptor, size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        super().__init__(address, size, gpus.current.index, mapping)
        self.descriptor, self.handle = descriptor, handle
        self.openings = 1
        self.unfinished: dict[tuple[bool, Region, MockStream], int] = {}

    def lock(self, kind: int, start: int, stop: int, command: int = fcntl.F_OFD_SETLK) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, stop - start, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self.descriptor, command, request))[0])

    def check(self, stream: MockStream, region: Region, writes: bool, name: str) -> None:
        super().check(stream, region, writes, name)
        theirs = self.lock(_lock_kind(writes), region.start, region.stop, fcntl.F_OFD_GETLK)
        if theirs != fcntl.F_UNLCK:
            earlier = memory.verb(theirs == fcntl.F_WRLCK)
            raise findings.record(
                f"unordered {memory.verb(writes)}-after-{earlier} between processes: {name} on "
                f"{stream} touches bytes whose {earlier} the other process has not waited for"
            )

    def note(self, stream: MockStream, region: Region, writes: bool, name: str) -> None:
        super().note(stream, region, writes, name)
        self.unfinished[writes, region, stream] = stream.clock[stream]
        self._lock_unfinished()

    def unlock_finished(self) -> None:
        done = [k for k, tick in self.unfinished.items() if tick <= streams.host_clock.get(k[2], 0)]
        for key in done:
            del self.unfinished[key]
            self.lock(fcntl.F_UNLCK, key[1].start, key[1].stop)
        if done:
            self._lock_unfinished()

    def _lock_unfinished(self) -> None:
        # Writes come last, since a later lock replaces an earlier one.
        for writes, region, _ in sorted(self.unfinished, key=lambda key: key[0]):
            self.lock(_lock_kind(writes), region.start, region.stop)

    def close(self) -> None:
        memory.remove(self)
        self.lock(fcntl.F_UNLCK, 0, self.size + 1)
        self.backing.close()
        os.close(self.descriptor)


def _lock_kind(writes: bool) -> int:
    return fcntl.F_WRLCK if writes else fcntl.F_RDLCK


_allocated: dict[int, _Shared] = {}
_opened: dict[int, _Shared] = {}


def _unlock_finished() -> None:
    for shared in (*_allocated.values(), *_opened.values()):
        shared.unlock_finished()


streams.host_observers.append(_unlock_finished)


def allocations() -> dict[int, int]:
    """The size of each `malloc` that has not been freed, by pointer."""
    with streams.lock:
        return {pointer: shared.size for pointer, shared in _allocated.items()}


def mappings() -> dict[int, int]:
    """The size of each opened handle that has not been closed, by pointer."""
    with streams.lock:
        return {pointer: shared.size for pointer, shared in _opened.items()}


def _log(name: str, *arguments: Any) -> None:
    calls.append(RuntimeCall(name, arguments))


def _find(table: dict[int, _Shared], pointer: int, name: str, origin: str) -> _Shared:
    _log(name, pointer)
    if (shared := table.get(as_c("intptr_t", pointer))) is None:
        raise CUDARuntimeError(_INVALID_VALUE, f"{name} of {pointer:#x}, not a live {origin}")
    return shared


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
    token = os.urandom(16).hex()
    descriptor = os.memfd_create(f"{_NAME}-{token}")
    os.ftruncate(descriptor, size)
    gpu = gpus.ids[gpus.current.index]
    handle = _HANDLE.pack(os.getpid(), descriptor, gpu, size, token.encode())
    shared = _Shared(descriptor, size, handle)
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
        # Each importer locks the byte after the end.
        theirs = shared.lock(fcntl.F_WRLCK, shared.size, shared.size + 1, fcntl.F_OFD_GETLK)
        if theirs != fcntl.F_UNLCK:
            findings.record(f"memory was freed while another process has it open ({shared})")
        shared.close()


def ipcGetMemHandle(devPtr: int) -> bytes:
    return _find(_allocated, devPtr, "ipcGetMemHandle", "malloc").handle


def ipcOpenMemHandle(handle: bytes, flags: int = cudaIpcMemLazyEnablePeerAccess) -> int:
    _log("ipcOpenMemHandle", handle)
    if type(handle) is not bytes:
        raise TypeError(f"handle must be bytes, not {type(handle).__name__}")
    if len(handle) != _HANDLE.size or flags != cudaIpcMemLazyEnablePeerAccess:
        raise CUDARuntimeError(_INVALID_VALUE, f"a handle of {len(handle)} bytes, flags {flags}")
    if faults.deny_ipc_open:
        raise CUDARuntimeError(_NOT_PERMITTED, "opening handles is denied")
    pid, number, gpu, size, token = _HANDLE.unpack(handle)
    if pid == os.getpid():
        raise CUDARuntimeError(_INVALID_CONTEXT, "a process cannot open its own handle")
    if gpu != gpus.ids[gpus.current.index]:
        raise CUDARuntimeError(_NO_PEER_ACCESS, f"the memory is on another GPU, {gpu}")
    with streams.lock:
        for shared in _opened.values():
            if shared.handle == handle:
                shared.openings += 1
                return shared.address
        shared = _Shared(_reopen(f"/proc/{pid}/fd/{number}", token), size, handle)
        shared.lock(fcntl.F_RDLCK, size, size + 1)
        _opened[shared.address] = shared
        memory.add(shared)
    return shared.address


def _reopen(path: str, token: bytes) -> int:
    """The number may have been reused, so the file is named before it is opened."""
    try:
        with os.fdopen(os.open(path, os.O_PATH), "rb", buffering=0) as pinned:
            own_path = f"/proc/self/fd/{pinned.fileno()}"
            if os.readlink(own_path).encode().startswith(f"/memfd:{_NAME}-".encode() + token):
                return os.open(own_path, os.O_RDWR)
    except OSError:
        pass
    raise CUDARuntimeError(_INVALID_HANDLE, "the memory has been freed, or its process has ended")


def ipcCloseMemHandle(devPtr: int) -> None:
    with streams.lock:
        shared = _find(_opened, devPtr, "ipcCloseMemHandle", "ipcOpenMemHandle")
        shared.openings -= 1
        if not shared.openings:
            if shared.unfinished:
                findings.record(f"a handle was closed while a copy may still use it ({shared})")
            del _opened[devPtr]
            shared.close()


def memcpyAsync(dst: int, src: int, size: int, kind: int, stream: int) -> None:
    """Within device memory only."""
    _log("memcpyAsync", dst, src, size, kind, stream)
    dst, src, size = as_c("intptr_t", dst), as_c("intptr_t", src), as_c("size_t", size)
    if as_c("int", kind) not in (memcpyDeviceToDevice, memcpyDefault):
        raise CUDARuntimeError(_INVALID_VALUE, f"copies of kind {kind} are not simulated")
    queue = streams.from_handle(as_c("intptr_t", stream), gpus.current.index)
    if queue is None:
        raise CUDARuntimeError(_INVALID_HANDLE, f"{stream:#x} is not a stream")
    if not size:
        return
    with streams.lock:  # so that no other thread unmaps either side
        read = memory.locate(src, size, False, "memcpyAsync")
        written = memory.locate(dst, size, True, "memcpyAsync")
        if abs(dst - src) < size:
            raise findings.record("the source and destination of memcpyAsync overlap")
        memory.enqueue(queue, "memcpyAsync", [read, written])
        ctypes.memmove(dst, src, size)
