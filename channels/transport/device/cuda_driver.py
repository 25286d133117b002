"""The calls for CUDA IPC during which CuPy keeps the GIL, made on NVIDIA's driver without it.

Closing a handle waits for the whole device, and the other calls can block behind a thread that
does. If the device runs an NCCL kernel whose peer has died, only an abort ends that wait, and the
abort needs the GIL. The names and arguments are those of `cupy.cuda.runtime`.
"""

import ctypes
from ctypes import byref, c_char_p, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

#: The driver and the runtime number these alike.
OUT_OF_MEMORY, NOT_READY = 2, 600
#: Interprocess, and without timing, which that requires.
SHARED_EVENT = 4 | 2
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class DriverError(RuntimeError):
    #: As CuPy's errors have it.
    status = 0


class Driver:
    """The thread must have selected its device with the runtime's `setDevice`."""

    def __init__(self, path: str = "libcuda.so.1") -> None:
        self._library = ctypes.CDLL(path)

    def _call(self, function: str, *arguments: Any, tolerated: int = 0) -> int:
        status: int = getattr(self._library, function)(*arguments)
        if status and status != tolerated:
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            what = (name.value or b"an error").decode()
            error = DriverError(f"{function} gave {what} ({status})")
            error.status = status
            raise error
        return status

    def ipcGetMemHandle(self, devPtr: int) -> bytes:
        handle = _Handle()
        self._call("cuIpcGetMemHandle", byref(handle), c_uint64(devPtr))
        return bytes(handle)

    def ipcOpenMemHandle(self, handle: bytes) -> int:
        pointer, flags = c_uint64(), c_uint(_LAZY_PEER_ACCESS)
        self._call("cuIpcOpenMemHandle_v2", byref(pointer), _Handle.from_buffer_copy(handle), flags)
        return pointer.value

    def ipcCloseMemHandle(self, devPtr: int) -> None:
        self._call("cuIpcCloseMemHandle", c_uint64(devPtr))

    def eventCreateWithFlags(self, flags: int) -> int:
        event = c_void_p()
        self._call("cuEventCreate", byref(event), c_uint(flags))
        return event.value or 0

    def ipcGetEventHandle(self, event: int) -> bytes:
        handle = _Handle()
        self._call("cuIpcGetEventHandle", byref(handle), c_void_p(event))
        return bytes(handle)

    def ipcOpenEventHandle(self, handle: bytes) -> int:
        event = c_void_p()
        self._call("cuIpcOpenEventHandle", byref(event), _Handle.from_buffer_copy(handle))
        return event.value or 0

    def eventRecord(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", c_void_p(event), c_void_p(stream))

    def eventQuery(self, event: int) -> int:
        """0, or NOT_READY."""
        return self._call("cuEventQuery", c_void_p(event), tolerated=NOT_READY)

    def eventDestroy(self, event: int) -> None:
        self._call("cuEventDestroy_v2", c_void_p(event))


@cache
def beside(runtime: Any) -> Driver:
    """The driver under `cupy.cuda.runtime`. The test kit's runtime brings its own."""
    return getattr(runtime, "simulated_driver", None) or Driver()
