"""A device buffer that two processes share by CUDA IPC, and the two events that order its use.

The writer owns all three, and records `filled` after its copies. The reader records `drained`
after its own. Each side asks the other's event on the host, and no stream waits for it: CUDA cannot
abort such a wait, so a death could stop the survivor's stream for good, or let it run on bytes that
were never written.

All calls need the device to be selected.
"""

import errno
import math
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...control.descriptors import not_inherited
from ..shm import memory
from . import cuda_driver

#: A sleep takes at least about this long, so a shorter wait spins.
_SPIN_SECONDS = 0.0002
_LONGEST_SLEEP = 0.001


class Handles(NamedTuple):
    memory: bytes
    filled: bytes
    drained: bytes


class _Buffer:
    pointer: int
    _filled: int
    _drained: int

    def __init__(self, runtime: Any) -> None:
        self._runtime, self._driver = runtime, cuda_driver.beside(runtime)
        self._used_at = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._used_at > memory.IDLE_SECONDS

    def _own(self, undo: ExitStack, event: int) -> int:
        undo.callback(self._driver.eventDestroy, event)
        return event

    def _copy(self, copies: Iterable[tuple[int, int, int]], stream: Any, event: int) -> None:
        copy, kind = self._runtime.memcpyAsync, self._runtime.memcpyDeviceToDevice
        queue, self._used_at = stream.cuda_stream, time.monotonic()
        try:
            for destination, source, size in copies:
                if size:
                    copy(destination, source, size, kind, queue)
        finally:
            self._driver.eventRecord(event, queue)

    def _await(self, event: int, stopped: threading.Event, seconds: float = math.inf) -> bool:
        """False if `stopped` came first, or the time ran out."""
        start = time.monotonic()
        while self._driver.eventQuery(event):
            waited = time.monotonic() - start
            sleep = 0 if waited < _SPIN_SECONDS else min(waited / 16, _LONGEST_SLEEP)
            if waited > seconds or stopped.wait(sleep):
                return False
        return True


class ExportedBuffer(_Buffer):
    def __init__(self, runtime: Any, size: int) -> None:
        super().__init__(runtime)
        self.size = size
        self.last_message = self.previous_message = 0
        driver = self._driver
        with ExitStack() as undo:
            self.pointer = runtime.malloc(size)
            undo.callback(runtime.free, self.pointer)
            self._filled = self._own(undo, driver.eventCreateWithFlags(cuda_driver.SHARED_EVENT))
            self._drained = self._own(undo, driver.eventCreateWithFlags(cuda_driver.SHARED_EVENT))
            events = map(driver.ipcGetEventHandle, (self._filled, self._drained))
            self.handles = Handles(driver.ipcGetMemHandle(self.pointer), *events)
            self._undo = undo.pop_all()

    def fill(self, tensors: list[Any], offsets: list[int], stream: Any) -> None:
        for tensor in tensors:  # which may be dropped before the stream gets to it
            tensor.record_stream(stream)
        places = zip(offsets, tensors, strict=False)
        copies = ((self.pointer + at, t.data_ptr(), t.nbytes) for at, t in places)
        self._copy(copies, stream, self._filled)

    def is_copying(self) -> bool:
        """It knows of the reader's copies only once a receipt covers them."""
        return any(map(self._driver.eventQuery, (self._drained, self._filled)))

    def await_copies(self, stopped: threading.Event, seconds: float) -> bool:
        return all(self._await(one, stopped, seconds) for one in (self._drained, self._filled))

    def free(self) -> None:
        """Waits for the device."""
        self._undo.close()


class ImportedBuffer(_Buffer):
    def __init__(self, runtime: Any, handles: Handles) -> None:
        super().__init__(runtime)
        self._stream: Any = None
        driver = self._driver
        with ExitStack() as undo:
            self.pointer = driver.ipcOpenMemHandle(handles.memory)
            undo.callback(driver.ipcCloseMemHandle, self.pointer)
            self._filled = self._own(undo, driver.ipcOpenEventHandle(handles.filled))
            self._drained = self._own(undo, driver.ipcOpenEventHandle(handles.drained))
            self._undo = undo.pop_all()

    def await_filled(self, stopped: threading.Event) -> bool:
        return self._await(self._filled, stopped)

    def await_drained(self, stopped: threading.Event) -> bool:
        return self._await(self._drained, stopped)

    def drain(self, tensors: list[Any], offsets: list[int], stream: Any) -> None:
        self._stream = stream
        places = zip(offsets, tensors, strict=False)
        copies = ((t.data_ptr(), self.pointer + at, t.nbytes) for at, t in places)
        self._copy(copies, stream, self._drained)

    def close(self) -> None:
        """Waits for the device."""
        with self._undo:
            if self._stream is not None:  # not the event, whose owner may have died
                self._stream.synchronize()


def try_lock(name: str) -> socket.socket | None:
    """A lock among the processes of this machine, or None if one has it. It is an abstract socket's
    address, so it needs no file, and the kernel gives it up when its holder dies."""
    lock = not_inherited(socket.socket(socket.AF_UNIX))
    try:
        lock.bind(f"\0tensorwire-ipc-{name}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock
