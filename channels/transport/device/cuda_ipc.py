"""An edge between two processes on one GPU, which NCCL refuses. Tensors go through device buffers
that the writer exports by CUDA IPC, or through the ring's host memory where that fails.

    writer   enqueue copies into a free buffer, send [number, buffer, its handles, the edge's lock]
    reader   open the buffer, see it filled, enqueue copies out of it, send a receipt
    receipt  [whether IPC works, the last number drained, the buffers that are open]

I1  A buffer is reused only once a receipt covers its last message, and its events are complete.
I2  A buffer is freed only once its reader has closed it, or has died. While the edge runs, receipts
    tell. They end with the graph, so the reader also holds a lock for as long as it has buffers,
    and a writer that has stopped takes that lock to free them.
I3  Until a receipt says that IPC works, tensors go through the host, so a refusal loses nothing.
I4  The reader copies out of one buffer at a time, so the ring bounds their number. The writer must
    not wait for the reader's stream instead: it holds its actor's lock, and that stream may wait
    for a third actor, which is calling this one.
"""

import logging
import math
import secrets
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any, TypeAlias

import msgpack

from ..._native._core import RingClosed, span_of
from ...accelerator.context import device_module
from ...codec import Failure, Message
from ...communicators import ndarrays
from ...communicators.nccl import cupy_binding
from ..base import EdgeReader, EdgeWriter
from ..shm.mesh import Mesh, Route
from . import manifest
from .communicator import TensorOptions
from .cuda_driver import OUT_OF_MEMORY
from .ipc_buffers import ExportedBuffer, Handles, ImportedBuffer, try_lock
from .resources import Accelerator

_Note: TypeAlias = tuple[int, int, Handles, str]

_ALIGNMENT = 256
#: CUDA carves smaller allocations out of one block, which a process can open only once.
_MIN_BUFFER_BYTES = 2 << 20
#: The longest that the writer waits for copies to leave a buffer (I4).
_COPY_SECONDS = 1.0
#: While the GPU is full, the time between two warnings, and two tries at emptying torch's cache.
_SHORTAGE_SECONDS = 30.0
_LOCK_POLL_SECONDS = 0.02

_logger = logging.getLogger("tensorwire")


def _offsets(tensors: list[Any]) -> list[int]:
    """Of each tensor in a buffer, and then of their end."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
    return offsets


class IpcEnd(ABC):
    """Closing and freeing wait for the device, so they are for a thread that can block."""

    _buffers: dict[int, Any]

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._lock = threading.Lock()
        self._buffers = {}
        self._stopped = threading.Event()
        accelerator.ipc_ends.append(self)

    @contextmanager
    def _runtime(self) -> Iterator[Any]:
        runtime = cupy_binding.runtime()
        with self._accelerator.selected():
            runtime.setDevice(int(self._accelerator.device.partition(":")[2]))
            yield runtime

    def has_idle(self) -> bool:
        return any(buffer.is_idle for buffer in list(self._buffers.values()))

    @abstractmethod
    def trim(self) -> None: ...

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:  # noqa: B027
        pass

    def release(self) -> None:  # noqa: B027
        pass


class IpcWriter(EdgeWriter, IpcEnd):
    _buffers: dict[int, ExportedBuffer]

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
        self._lock_name = secrets.token_hex(16)
        self._can_export = True
        #: None until the reader has tried.
        self._works: bool | None = None
        self._drained = 0
        self._open_in_reader: list[int] = []
        self._shortages, self._warned_at = 0, -float("inf")

    def _pack(self, value: Any) -> Message:
        if type(value) is Failure:
            return value.message
        split = self._splitter.split(value)
        size = sum(tensor.nbytes for tensor in split.tensors)
        try:
            with self._lock:
                self._read_receipts()
                is_on_device, note = bool(self._works), None
                if size:
                    note = self._copy_to_buffer(split.tensors if is_on_device else [])
            is_done = not size or (note and is_on_device)
            frames = [] if is_done else _download(split.tensors)
        except BaseException:
            self._encoder.withdraw(split.rest)
            raise
        self._splitter.fix_layout(split.layout)
        self.bytes_beside = 0 if frames else size
        return manifest.assemble(split.rest, split.layout, frames, note)

    def withdraw(self, message: Message) -> None:
        """No receipt will come for it, so each would keep a buffer."""
        super().withdraw(message)
        parts = manifest.take_apart(list(message)) if isinstance(message, list) else None
        if isinstance(parts, manifest.Parts) and parts.note:
            number, name, *_ = parts.note
            with self._lock:
                if (buffer := self._buffers.get(name)) and buffer.last_message == number:
                    buffer.last_message = buffer.previous_message

    def _read_receipts(self) -> None:
        with suppress(RingClosed):
            while (receipt := self._receipts.receive(0)) is not None:
                self._works, self._drained, self._open_in_reader = msgpack.unpackb(receipt)

    def _copy_to_buffer(self, tensors: list[Any]) -> _Note | None:
        """With no tensors, this is a buffer for the reader to try. Every message offers it
        until there is a receipt, since any one may fail to be sent. None means the host."""
        if self._stopped.is_set() or self._works is False or not self._can_export:
            return None
        offsets, number = _offsets(tensors), next(self._numbers)
        with ExitStack() as selection:
            try:
                runtime = selection.enter_context(self._runtime())
                name = self._choose_buffer(runtime, offsets[-1])
            except Exception as error:
                self._can_export, name = False, None
                _warn_of_fallback(error)
            if name is None:
                return None
            buffer = self._buffers[name]
            buffer.fill(tensors, offsets, self._accelerator.context.current_stream())
            buffer.previous_message, buffer.last_message = buffer.last_message, number
        return number, name, buffer.handles, self._lock_name

    def _choose_buffer(self, runtime: Any, wanted: int) -> int | None:
        """None if the GPU has no room. Names begin at 1."""
        if not wanted and self._buffers:
            return next(iter(self._buffers))
        step = max(_MIN_BUFFER_BYTES, 1 << max(wanted.bit_length() - 3, 0))
        size = max(1, -(-wanted // step)) * step
        name = (
            self._find_free(wanted, most_copying=1)
            or self._export(runtime, size)
            or self._find_free(wanted, most_copying=0)
        )
        if name is None and time.monotonic() - self._warned_at >= _SHORTAGE_SECONDS:
            # torch keeps what it frees, and gives that back only when it runs short itself.
            device_module(self._accelerator.context.module_name).empty_cache()
            if (name := self._export(runtime, size)) is None:
                self._warned_at = time.monotonic()
                _warn_of_shortage(self._accelerator.device, size, self._shortages + 1)
        self._shortages += name is None
        return name

    def _find_free(self, size: int, most_copying: int) -> int | None:
        """The smallest that fits. If more than `most_copying` of those that have been read are
        still busy, it waits a while for the oldest. It never waits for a receipt."""
        copying = {}
        for name, buffer in sorted(self._buffers.items(), key=lambda item: item[1].size):
            if buffer.size >= size and buffer.last_message <= self._drained:
                if not buffer.is_copying():
                    return name
                copying[name] = buffer.last_message
        if len(copying) <= most_copying:
            return None
        oldest = min(copying, key=copying.__getitem__)
        return oldest if self._buffers[oldest].await_copies(self._stopped, _COPY_SECONDS) else None

    def _export(self, runtime: Any, size: int) -> int | None:
        try:
            self._buffers[name := next(self._numbers)] = ExportedBuffer(runtime, size)
        except Exception as error:
            if getattr(error, "status", None) != OUT_OF_MEMORY:
                raise
            return None
        return name

    def trim(self) -> None:
        with self._lock:
            self._read_receipts()
            unused = [
                self._buffers.pop(name)
                for name, buffer in list(self._buffers.items())
                if buffer.is_idle
                and buffer.last_message <= self._drained
                and name not in self._open_in_reader
            ]
        self._free(unused)

    def release(self) -> None:
        self.stop()
        with self._lock:
            buffers, self._buffers = list(self._buffers.values()), {}
        if buffers:
            while (readers_lock := try_lock(self._lock_name)) is None:
                time.sleep(_LOCK_POLL_SECONDS)
            with readers_lock:
                self._free(buffers)

    def _free(self, buffers: list[ExportedBuffer]) -> None:
        for buffer in buffers:
            with self._runtime():
                buffer.free()


class IpcReader(EdgeReader, IpcEnd):
    _buffers: dict[int, ImportedBuffer]

    def __init__(self, route: Route, receipts: Route, mesh: Mesh, accelerator: Accelerator) -> None:
        EdgeReader.__init__(self, mesh.ring_reader(route))
        IpcEnd.__init__(self, accelerator)
        self.unpack = self._unpack
        self._receipts = mesh.ring_writer(receipts)
        self._works = True
        self._drained = 0
        #: The name of the buffer that it last copied out of.
        self._draining = 0
        self._has_pending_receipt = False
        self._edges_lock: socket.socket | None = None
        #: A buffer also fails if its writer has died. So many seconds are left for that news,
        #: which is the better cause, to stop this end.
        self.patience = 0.0

    def _unpack(self, message: Message) -> Any:
        parts = manifest.take_apart(message)
        if isinstance(parts, Failure):
            return parts
        layout = parts.layout or ()
        with self._lock:
            try:
                tensors = [] if parts.frames else [self._allocate(*entry) for entry in layout]
                if parts.note:
                    self._drain(parts.note, tensors)
                self.ring.received_bytes += sum(tensor.nbytes for tensor in tensors)
            finally:
                if parts.note:
                    self._drained = parts.note[0]
                    self._send_receipt()
        for entry, frame in zip(layout, parts.frames, strict=False):
            tensors.append(self._upload(frame, *entry))
        return manifest.rejoin(parts.rest, tensors)

    def _upload(self, frame: Any, name: str, shape: tuple[int, ...]) -> Any:
        import numpy as np
        import torch

        from ...codec import staging

        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        device = torch.device(self._accelerator.device)
        if (tensor := staging.upload(device, None, frame, name, shape, strides)) is None:
            tensor = self._allocate(name, shape)
            if tensor.numel():
                ndarrays.copy(ndarrays.reinterpreted(tensor, "uint8"), np.frombuffer(frame, "u1"))
        return tensor

    def _allocate(self, name: str, shape: tuple[int, ...]) -> Any:
        dtype = ndarrays.dtype_in(ndarrays.TORCH, name)  # NumPy does not know all of the names
        return ndarrays.empty(ndarrays.TORCH, shape, dtype, self._accelerator.device)

    def _drain(self, note: _Note, tensors: list[Any]) -> None:
        _, name, handles, lock_name = note
        if self._stopped.is_set():
            raise RingClosed
        self._edges_lock = self._edges_lock or try_lock(lock_name)
        if self._edges_lock is None:  # the writer has stopped, and is freeing its buffers
            raise RingClosed
        try:
            with self._runtime() as runtime:
                if (buffer := self._buffers.get(name)) is None:
                    buffer = self._buffers[name] = ImportedBuffer(runtime, Handles(*handles))
                last = self._buffers.get(self._draining)
                if last and not last.await_drained(self._stopped):
                    raise RingClosed
                if not buffer.await_filled(self._stopped):
                    raise RingClosed
                self._draining = name
                buffer.drain(tensors, _offsets(tensors), self._accelerator.context.current_stream())
        except Exception as error:
            if self._stopped.wait(self.patience if self._works else 0):
                raise RingClosed from None
            if self._works:
                _warn_of_fallback(error)
            self._works = False
            if tensors:
                raise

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

    def close(self) -> None:
        # A device that has failed refuses every call, and the writer must not wait for ever.
        with self._lock, ExitStack() as closing:
            if self._edges_lock is not None:
                closing.callback(self._edges_lock.close)
            for name in self._buffers:
                closing.callback(self._close, name)

    def _close(self, name: int) -> None:
        with self._runtime():
            self._buffers.pop(name).close()


def _download(tensors: list[Any]) -> list[Any]:
    from ...codec import staging  # only now, as it imports torch

    streams: set[Any] = set()
    copies = [staging.download(ndarrays.reinterpreted(t, "uint8"), streams) for t in tensors]
    for stream in streams:
        stream.synchronize()
    return [span_of(ndarrays.to_numpy(copy)) for copy in copies]


def _warn_of_fallback(error: Exception) -> None:
    _logger.warning(
        "Two actors share a GPU, but CUDA IPC is not available (%s). Their tensors go through "
        "host memory, which is slower.",
        error,
    )


def _warn_of_shortage(device: str, size: int, messages: int) -> None:
    _logger.warning(
        "%s has no room for a CUDA IPC buffer of %d MB, so a message goes through host memory, "
        "which is slower (%d so far on this edge). Leave more of the GPU's memory free.",
        device,
        size >> 20,
        messages,
    )
