"""What the simulated memory and events that cross between processes have in common.

Each is a memfd, which holds a small pickled state. A stream of another process is a key of this
one's clocks, like its own streams, so one rule orders work within and between processes.
"""

import fcntl
import os
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from .._native._core import memfd_create
from . import gpus, streams
from .streams import Clock, MockStream

#: A stream's process, GPU index and handle.
StreamName: TypeAlias = tuple[int, int, int]

_NAME = "tensorwire-simulated-gpu"
#: Process, descriptor, GPU, size, and the random end of the memfd's name.
HANDLE = struct.Struct("<QQQQ32s")
_FLOCK = struct.Struct("hhqqi4x")
_PIDS = 1 << 22


class SharedFile:
    """Its first `size` bytes are its user's, and the state follows. Byte 0's lock guards the state.
    Each process locks the byte of its pid, which shows who has the file open and is alive."""

    def __init__(self, descriptor: int, handle: bytes) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self.descriptor, self.handle = descriptor, handle
        self.size: int = HANDLE.unpack(handle)[3]
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, os.getpid())

    @classmethod
    def create(cls, size: int) -> "SharedFile":
        token = os.urandom(16).hex()
        descriptor = memfd_create(f"{_NAME}-{token}")
        os.ftruncate(descriptor, size)
        gpu = gpus.ids[gpus.current.index]
        return cls(descriptor, HANDLE.pack(os.getpid(), descriptor, gpu, size, token.encode()))

    @classmethod
    def open(cls, handle: bytes) -> "SharedFile | None":
        """The number may have been reused, so the file is named before it is opened."""
        pid, number, *_, token = HANDLE.unpack(handle)
        try:
            with open(os.open(f"/proc/{pid}/fd/{number}", os.O_PATH), "rb", buffering=0) as pinned:
                path = f"/proc/self/fd/{pinned.fileno()}"
                if os.readlink(path).encode().startswith(f"/memfd:{_NAME}-".encode() + token):
                    return cls(os.open(path, os.O_RDWR), handle)
        except OSError:
            pass
        return None

    def _lock(self, command: int, kind: int, start: int, length: int = 1) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self.descriptor, command, request))[0])

    def is_open_elsewhere(self, pid: int | None = None) -> bool:
        """In that process, or in any."""
        place = (1, _PIDS) if pid is None else (pid, 1)
        return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *place) != fcntl.F_UNLCK

    @contextmanager
    def state(self) -> Iterator[dict[Any, Any]]:
        """To read or change."""
        with streams.lock:
            self._lock(fcntl.F_OFD_SETLKW, fcntl.F_WRLCK, 0)
            try:
                length = os.fstat(self.descriptor).st_size - self.size
                state = pickle.loads(os.pread(self.descriptor, length, self.size)) if length else {}
                yield state
                os.pwrite(self.descriptor, pickle.dumps(state), self.size)
            finally:
                self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0)

    def close(self) -> None:
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, _PIDS + 1)  # a mapping keeps it open
        self._file.close()


def name_of(stream: MockStream | StreamName) -> StreamName:
    if isinstance(stream, MockStream):
        return os.getpid(), stream.device_index, stream.cuda_stream
    return stream


def key_of(name: StreamName) -> Any:
    """For this process's clocks."""
    pid, index, handle = name
    return streams.from_handle(handle, index) if pid == os.getpid() else name


def exported(clock: Clock) -> dict[StreamName, int]:
    return {name_of(stream): tick for stream, tick in clock.items()}


def imported(clock: dict[StreamName, int]) -> Clock:
    return {key_of(name): tick for name, tick in clock.items()}
