"""An edge between two processes on one GPU, which NCCL refuses. Tensors go through device buffers
that the writer exports by CUDA IPC, or through the ring's host memory where that fails.

    writer   copy into a free buffer, wait for the copy, send [number, buffer, handle]
    reader   open the buffer, copy out, wait for the copy, send a receipt
    receipt  [whether IPC works, the last number drained, the buffers that are open]

I1  A buffer is reused only once a receipt covers its last message.
I2  A buffer is freed only once its reader has closed it, or has stopped.
I3  Until a receipt says that IPC works, tensors go through the host, so a refusal loses nothing.
I4  A reader that stops says that IPC no longer works, and that no buffer is open.

Each side waits for its own stream on the host. Two processes share a GPU by time slices anyway, and
a shared event could leave a survivor's stream waiting for a dead peer.
"""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import msgpack

from ..._native._core import RingClosed, span_of
from ...arguments import Deadline
from ...codec import Failure, Message
from ...communicators import ndarrays
from ...communicators.nccl import cupy_binding
from ..base import EdgeReader, EdgeWriter
from ..shm import memory
from ..shm.mesh import Mesh, Route
from . import manifest
from .communicator import TensorOptions
from .resources import Accelerator

_ALIGNMENT = 256
#: CUDA carves smaller allocations out of one block, which a process can open only once.
_MIN_BUFFER_BYTES = 2 << 20
_POLL_SECONDS = 0.002

_logger = logging.getLogger("tensorwire")


@dataclass
class _Buffer:
    pointer: int
    used_at: float
    size: int = 0
    handle: bytes = b""
    last_message: int = 0

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self.used_at > memory.IDLE_SECONDS


def _offsets(tensors: list[Any]) -> list[int]:
    """Of each tensor in a buffer, and then of their end."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
    return offsets


class IpcEnd(ABC):
    """Closing and freeing may wait for the device, so they are for a thread that can block."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._lock = threading.Lock()
        self._buffers: dict[int, _Buffer] = {}
        self._closed = threading.Event()
        accelerator.ipc_ends.append(self)

    @contextmanager
    def _runtime(self) -> Iterator[Any]:
        runtime = cupy_binding.runtime()
        with self._accelerator.selected():
            runtime.setDevice(int(self._accelerator.device.partition(":")[2]))
            yield runtime

    def _copy(self, copies: list[tuple[int, int, int]]) -> None:
        with self._runtime() as runtime:
            stream = self._accelerator.context.current_stream()
            for destination, source, size in copies:
                if size:
                    kind = runtime.memcpyDeviceToDevice
                    runtime.memcpyAsync(destination, source, size, kind, stream.cuda_stream)
            stream.synchronize()

    def has_idle(self) -> bool:
        return any(buffer.is_idle for buffer in list(self._buffers.values()))

    @abstractmethod
    def trim(self) -> None: ...

    def stop(self) -> None:
        self._closed.set()

    def release(self, patience: float) -> None:  # noqa: B027
        pass


class IpcWriter(EdgeWriter, IpcEnd):
    def __init__(
        self,
        route: Route,
        receipts: Route,
        mesh: Mesh,
        accelerator: Accelerator,
        options: TensorOptions,
    ) -> None:
        self._splitter = options.splitter(route, mesh, accelerator)
        EdgeWriter.__init__(self, mesh.ring_writer(route), self._splitter.encoder)
        IpcEnd.__init__(self, accelerator)
        self.pack = self._pack
        self._receipts = mesh.ring_reader(receipts)
        self._numbers = count(1)
        #: None until the reader has tried.
        self._works: bool | None = None
        self._drained = 0
        self._open_in_reader: list[int] = []

    def _pack(self, value: Any) -> Message:
        if type(value) is Failure:
            return value.message
        split = self._splitter.split(value)
        try:
            with self._lock:
                self._read_receipts()
                is_on_device, note = bool(self._works), None
                if split.tensors:
                    note = self._copy_to_buffer(split.tensors if is_on_device else [])
            frames = [] if note and is_on_device else list(map(_host_bytes, split.tensors))
        except BaseException:
            self.withdraw(split.rest or b"")
            raise
        self._splitter.fix_layout(split.layout)
        self.bytes_beside = 0 if frames else sum(tensor.nbytes for tensor in split.tensors)
        return manifest.assemble(split.rest, split.layout, frames, note)

    def _read_receipts(self) -> bool:
        """Returns whether more can come."""
        try:
            while (receipt := self._receipts.receive(0)) is not None:
                self._works, self._drained, self._open_in_reader = msgpack.unpackb(receipt)
        except RingClosed:
            return False
        return True

    def _copy_to_buffer(self, tensors: list[Any]) -> tuple[int, int, bytes] | None:
        """With no tensors, this is a buffer for the reader to try. Every message offers it
        until there is a receipt, since any one may fail to be sent. None means the host."""
        if self._closed.is_set() or self._works is False:
            return None
        *offsets, size = _offsets(tensors)
        fitting = [
            (buffer.size, name)
            for name, buffer in self._buffers.items()
            if buffer.size >= size and (not size or buffer.last_message <= self._drained)
        ]
        number = next(self._numbers)
        name = min(fitting)[1] if fitting else number
        if not fitting and not self._export(name, size):
            return None
        buffer = self._buffers[name]
        places = zip(offsets, tensors, strict=True)
        self._copy([(buffer.pointer + at, t.data_ptr(), t.nbytes) for at, t in places])
        buffer.last_message, buffer.used_at = number, time.monotonic()
        return number, name, buffer.handle

    def _export(self, name: int, wanted: int) -> bool:
        step = max(_MIN_BUFFER_BYTES, 1 << max(wanted.bit_length() - 3, 0))
        size = max(1, -(-wanted // step)) * step
        try:
            with self._runtime() as runtime:
                pointer = runtime.malloc(size)
                try:
                    handle = bytes(runtime.ipcGetMemHandle(pointer))
                except BaseException:
                    runtime.free(pointer)
                    raise
        except Exception as error:
            if self._works is None:  # later, it is only short of memory
                self._works = False
                _warn_of_fallback(error)
            return False
        self._buffers[name] = _Buffer(pointer, time.monotonic(), size, handle)
        return True

    def trim(self) -> None:
        with self._lock:
            self._read_receipts()
            for name, buffer in list(self._buffers.items()):
                is_drained = buffer.last_message <= self._drained
                if buffer.is_idle and is_drained and name not in self._open_in_reader:
                    self._free(name)

    def release(self, patience: float) -> None:
        deadline = Deadline(patience)
        with self._lock:
            while self._buffers and not deadline.passed and self._read_receipts():
                if self._works is False and not self._open_in_reader:
                    break
                time.sleep(_POLL_SECONDS)
            for name in list(self._buffers):
                self._free(name)

    def _free(self, name: int) -> None:
        with self._runtime() as runtime:
            runtime.free(self._buffers.pop(name).pointer)


class IpcReader(EdgeReader, IpcEnd):
    def __init__(self, route: Route, receipts: Route, mesh: Mesh, accelerator: Accelerator) -> None:
        EdgeReader.__init__(self, mesh.ring_reader(route))
        IpcEnd.__init__(self, accelerator)
        self.unpack = self._unpack
        self._receipts = mesh.ring_writer(receipts)
        self._works = True
        self._drained = 0
        self._has_pending_receipt = False
        #: A buffer also fails to open if its writer has died. So many seconds are left for that
        #: news, which is the better cause, to stop this end.
        self.patience = 0.0

    def _unpack(self, message: Message) -> Any:
        parts = manifest.take_apart(message)
        if isinstance(parts, Failure):
            return parts
        with self._lock:
            try:
                tensors = [self._allocate(*entry) for entry in parts.layout or ()]
                if parts.note:
                    self._drain(parts.note, [] if parts.frames else tensors)
                if not parts.frames:
                    self.ring.received_bytes += sum(tensor.nbytes for tensor in tensors)
            finally:
                if parts.note:
                    self._drained = parts.note[0]
                    self._send_receipt()
        for tensor, frame in zip(tensors, parts.frames, strict=False):
            if tensor.numel():
                ndarrays.copy(ndarrays.reinterpreted(tensor, "uint8"), _as_array(frame))
        return manifest.rejoin(parts.rest, tensors)

    def _allocate(self, name: str, shape: tuple[int, ...]) -> Any:
        dtype = ndarrays.dtype_in(ndarrays.TORCH, name)  # NumPy does not know all of the names
        return ndarrays.empty(ndarrays.TORCH, shape, dtype, self._accelerator.device)

    def _drain(self, note: tuple[int, int, bytes], tensors: list[Any]) -> None:
        _, name, handle = note
        if self._closed.is_set():
            raise RingClosed
        try:
            if name not in self._buffers:
                with self._runtime() as runtime:
                    self._buffers[name] = _Buffer(runtime.ipcOpenMemHandle(handle), 0)
        except Exception as error:
            if self._closed.wait(self.patience if self._works else 0):
                raise RingClosed from None
            if self._works:
                _warn_of_fallback(error)
            self._works = False
            if tensors:
                raise
            return
        buffer = self._buffers[name]
        buffer.used_at = time.monotonic()
        places = zip(_offsets(tensors), tensors, strict=False)
        self._copy([(t.data_ptr(), buffer.pointer + at, t.nbytes) for at, t in places])

    def _send_receipt(self) -> None:
        """Each receipt replaces all before it, so one that finds no room can wait."""
        receipt = msgpack.packb((self._works, self._drained, list(self._buffers)))
        self._has_pending_receipt = False
        with suppress(RingClosed):
            self._has_pending_receipt = not self._receipts.send(receipt, 0)

    def has_idle(self) -> bool:
        return self._has_pending_receipt or super().has_idle()

    def trim(self) -> None:
        with self._lock:
            for name in [name for name, buffer in self._buffers.items() if buffer.is_idle]:
                self._close(name)
            self._send_receipt()

    def stop(self) -> None:
        super().stop()
        with self._lock:
            for name in list(self._buffers):
                self._close(name)
            self._works = False
            self._send_receipt()

    def release(self, patience: float) -> None:
        deadline = Deadline(patience)
        while self._has_pending_receipt and not deadline.passed:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self._send_receipt()

    def _close(self, name: int) -> None:
        with self._runtime() as runtime:
            runtime.ipcCloseMemHandle(self._buffers.pop(name).pointer)


def _host_bytes(tensor: Any) -> Any:
    return span_of(ndarrays.to_numpy(ndarrays.reinterpreted(tensor, "uint8")))


def _as_array(frame: Any) -> Any:
    import numpy as np

    return np.frombuffer(frame, np.uint8)


def _warn_of_fallback(error: Exception) -> None:
    _logger.warning(
        "Two actors share a GPU, but CUDA IPC is not available (%s). Their tensors go through "
        "host memory, which is slower.",
        error,
    )
