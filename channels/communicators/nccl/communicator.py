"""Moves torch tensors and CuPy arrays between GPUs, through CuPy's binding of NCCL."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from ...arguments import Deadline
from ...control import tls
from ...errors import ChannelClosedError
from ...platform import current_host
from ...platform.reduce_op import ReduceOp
from .. import ndarrays
from ..base import Outline, TorchTensorAllocator
from ..builtin import BuiltinCommunicator, abandoned
from ..ndarrays import CUPY, TORCH
from . import cupy_binding, warm_up
from .calls import Call
from .device import CupySide, OwnStream, Side, TorchSide, find_device, launch_order
from .handle import POLL_SECONDS, Handle, check_nothing_stuck
from .pending import PendingWork

__all__ = ["NcclCommunicator"]


@dataclass(frozen=True)
class _IdOnHost:
    """NCCL's own id does not tell a member whether its group spans hosts."""

    comm_id: Any
    machine: str


class NcclCommunicator(BuiltinCommunicator):
    """Each call is enqueued on the current stream of its arrays' library. Only `recv` waits
    for the GPU, until the host is too far ahead of it: pending.py has the limits.

    After an error or a time-out every call raises ChannelBrokenError, and the group is finished.
    Arrays may have any layout and dtype. Their sizes must agree across members: NCCL cannot tell.
    """

    #: An owner that turns this off must wait for room in `pending` itself.
    waits_for_room = True
    _handle: Handle | None = None
    _is_destroyed = False
    _own_send: OwnStream | None = None
    _own_recv: OwnStream | None = None

    @classmethod
    def generate_communicator_id(cls) -> Any:
        comm_id = cupy_binding.nccl().get_unique_id()
        if tls.is_enabled():
            return _IdOnHost(comm_id, current_host().placement().machine)
        return comm_id

    def get_transport_name(self) -> str:
        return "accelerator"

    @classmethod
    def check_usable(cls) -> None:
        cupy_binding.nccl()
        if _asks_for_non_blocking(os.environ.get("NCCL_COMM_BLOCKING", "")):
            raise RuntimeError(
                "NCCL_COMM_BLOCKING=0 asks for NCCL's non-blocking mode, which CuPy cannot drive; "
                "unset it"
            )
        find_device()
        check_nothing_stuck()

    def _checked_id(self) -> Any:
        comm_id, machine = self._comm_id, None
        if isinstance(comm_id, _IdOnHost):
            comm_id, machine = comm_id.comm_id, comm_id.machine
        may_cross = self._world_size > 1 and tls.is_required()
        if may_cross and machine != current_host().placement().machine:
            raise RuntimeError(
                f"{tls.refusal('NCCL')}. Members on one host need only an id that "
                "NcclCommunicator.generate_communicator_id() made on that host"
            )
        return comm_id

    def _join(self, rank: int) -> None:
        binding, self._side = cupy_binding.nccl(), find_device()
        self._binding, self._order = binding, launch_order(self._side.index)
        if self._use_communication_streams and isinstance(self._side, TorchSide):
            self._own_send, self._own_recv = OwnStream(self._side), OwnStream(self._side)
        arguments, this = (self._world_size, self._checked_id(), rank), weakref.ref(self)
        label = f"the NCCL communicator (rank {rank} of {self._world_size})"
        handle = Handle(label, self._timeout, lambda: getattr(this(), "on_failure", None))
        self._handle = handle
        if self._is_destroyed:
            raise ChannelClosedError(f"{label} was destroyed")
        weakref.finalize(self, handle.close_later)
        handle.open(
            lambda: binding.NcclCommunicator(*arguments), self._side.select, abandoned.get()
        )

    def destroy(self) -> None:
        """From any thread. Returns within seconds, even if NCCL does not."""
        self._is_destroyed = True
        if self._handle is not None:
            self._handle.close()

    @property
    def pending(self) -> PendingWork:
        """The calls that its GPU has not finished. `destroy` gives them only a moment."""
        self._joined_rank()
        assert self._handle is not None
        return self._handle.pending

    def report_aborts(self, on_abort: Callable[[str], None]) -> None:
        """It is called, on any thread, with the names of calls that are about to be aborted."""
        self._joined_rank()
        assert self._handle is not None
        self._handle.on_abort = on_abort

    def with_id(self, comm_id: Any, use_communication_streams: bool) -> "NcclCommunicator":
        twin = super().with_id(comm_id, use_communication_streams)
        twin._is_destroyed = False
        return twin

    @property
    def send_stream(self) -> AbstractContextManager[Any]:
        return self._own_send or nullcontext()

    @property
    def recv_stream(self) -> AbstractContextManager[Any]:
        return self._own_recv or nullcontext()

    def check_array(self, array: Any) -> None:
        self._side_of(array)

    def send(self, value: Any, peer_rank: int) -> None:
        self.send_many((value,), (peer_rank,))

    def send_many(
        self, values: Sequence[Any], peer_ranks: Sequence[int], are_alike: bool = False
    ) -> None:
        """In one NCCL group. `are_alike` promises packed tensors on one device, which spares all
        but the first their checks."""
        peers = list(map(self._check_peer, peer_ranks))
        name = f"send to rank {', '.join(map(str, peers))}"
        side, are_packed = self._common_side(name, values[:1] if are_alike else values)
        with self._call_on(side, name, values) as call:
            sources = values if are_packed else list(map(ndarrays.packed, values))
            call.send(sources, peers)

    def recv(
        self,
        shape: Sequence[int],
        dtype: Any,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> Any:
        """Without an allocator, a torch dtype gives a tensor and a NumPy dtype a CuPy array."""
        return self.recv_many([(tuple(shape), dtype)], peer_rank, allocator, waits=True)[0]

    def enqueue_recv(
        self,
        shape: Sequence[int],
        dtype: Any,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> Any:
        return self.recv_many([(tuple(shape), dtype)], peer_rank, allocator, waits=False)[0]

    def recv_many(
        self,
        outlines: Sequence[Outline],
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
        waits: bool = True,
    ) -> list[Any]:
        """In one NCCL group."""
        name = f"recv from rank {(peer := self._check_peer(peer_rank))}"
        self._open_handle()
        side, are_packed = self._side, True
        libraries = set(map(self._library_for, {dtype for _, dtype in outlines}))
        if allocator is None and isinstance(side, TorchSide) and libraries == {TORCH}:
            buffers = side.empty_tensors(outlines)
            held: Sequence[Any] = ()  # they were allocated on the stream that fills them
        else:
            with self._side.select():
                held = buffers = [(allocator or self._empty)(*outline) for outline in outlines]
            side, are_packed = self._common_side(name, buffers)
            for buffer, outline in zip(buffers, outlines, strict=True):
                _check_allocated(buffer, *outline)
        with self._call_on(side, name, held) as call:
            if self._own_recv is not None and side.library == TORCH:
                self._own_recv.share_with_outer(buffers)
            call.receive(buffers, peer, are_packed)
        if waits:
            call.wait()
        return buffers

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        with self._call("allreduce", send_buf, recv_buf) as call:
            _check_fit("allreduce", send_buf, recv_buf)
            call.reduce("allReduce", send_buf, recv_buf, op)

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        with self._call("reducescatter", send_buf, recv_buf) as call:
            _check_fit("reducescatter", send_buf, recv_buf, parts=self._world_size)
            call.reduce("reduceScatter", send_buf, recv_buf, op)

    def reduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp, root: int) -> None:
        root = self._check_rank(root, "root")
        arrays = (send_buf, recv_buf) if root == self._joined_rank() else (send_buf,)
        with self._call("reduce", *arrays) as call:
            _check_fit("reduce", send_buf, arrays[-1])
            call.reduce("reduce", send_buf, recv_buf if root == self._rank else None, op, root)

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        with self._call("allgather", send_buf, recv_buf) as call:
            _check_fit("allgather", send_buf, recv_buf, copies=self._world_size)
            call.allgather(send_buf, recv_buf)

    def broadcast(self, send_buf: Any, recv_buf: Any, root: int) -> None:
        root = self._check_rank(root, "root")
        arrays = (send_buf, recv_buf) if root == self._joined_rank() else (recv_buf,)
        with self._call("broadcast", *arrays) as call:
            _check_fit("broadcast", arrays[0], recv_buf)
            call.broadcast(send_buf if root == self._rank else None, recv_buf, root)

    def alltoall(self, send_buf: Any, recv_buf: Any) -> None:
        with self._call("alltoall", send_buf, recv_buf) as call:
            _check_fit("alltoall", send_buf, recv_buf)
            if (count := math.prod(send_buf.shape)) % self._world_size:
                raise ValueError(
                    f"alltoall cannot split {count} elements among {self._world_size} members"
                )
            call.alltoall(send_buf, recv_buf)

    def warm_up(self, pairs: Sequence[tuple[int, int]], collectives: bool) -> None:
        rank, size = self._joined_rank(), self._world_size
        edges = sorted(
            {(self._check_rank(a, "rank"), self._check_rank(b, "rank")) for a, b in pairs}
        )
        memory = warm_up.scratch(self._side, size, collectives)
        with self._call("warm-up", memory) as call:
            warm_up.open_pairs(call, memory, rank, edges)
            if collectives:
                warm_up.open_algorithms(call, memory, rank, size)
        call.wait()

    def _empty(self, shape: Sequence[int], dtype: Any) -> Any:
        return self._side_for(self._library_for(dtype)).empty(shape, dtype)

    def _library_for(self, dtype: Any) -> str:
        if isinstance(dtype, str):
            return self._side.library
        return TORCH if type(dtype).__module__ == TORCH else CUPY

    def _side_for(self, library: str) -> Side:
        if library == self._side.library:
            return self._side
        if library == CUPY:
            return CupySide(self._side.index)
        raise ValueError(
            "NCCL cannot carry torch tensors here, because this build of torch sees no GPU"
            if library == TORCH
            else f"NCCL carries arrays on {self._side.name}, and a NumPy array is on the host"
        )

    def _side_of(self, array: Any) -> Side:
        self._joined_rank()
        found = ndarrays.describe(array)
        side = self._side_for(found.library)
        if found.device != side.name:
            raise ValueError(
                f"this member's NCCL communicator is on {side.name}, "
                f"and cannot carry an array on {found.device}; move it there"
            )
        if found.library == TORCH:
            ndarrays.check_not_freed(array)
        return side

    def _open_handle(self) -> Handle:
        self._joined_rank()
        assert self._handle is not None
        self._handle.check()
        return self._handle

    def _common_side(self, name: str, arrays: Sequence[Any]) -> tuple[Side, bool]:
        """Checks the arrays. The second result is true only if all are packed."""
        self._open_handle()
        if all(map(self._side.takes_as_is, arrays)):
            return self._side, True
        side, *others = map(self._side_of, arrays)
        if any(other.library != side.library for other in others):
            raise TypeError(f"{name} needs torch tensors or CuPy arrays, not one of each")
        return side, False

    def _call(self, name: str, *arrays: Any) -> AbstractContextManager[Call]:
        return self._call_on(self._common_side(name, arrays)[0], name, arrays)

    @contextmanager
    def _call_on(self, side: Side, name: str, arrays: Sequence[Any]) -> Iterator[Call]:
        """On the right device and stream, one thread at a time, and watched from then on."""
        handle = self._open_handle()
        if self.waits_for_room:
            handle.wait_for_room()
        deadline = Deadline(self._timeout)
        while not self._order.lock.acquire(timeout=POLL_SECONDS):
            check_nothing_stuck()
            if deadline.passed:
                handle.fail(f"{name} waited {self._timeout:g} s for another thread's NCCL call")
            handle.check()
        try:
            with side.select():
                if side.is_capturing():  # a captured event cannot be watched
                    raise RuntimeError(f"{name} cannot be captured in a CUDA graph")
                place = self._joined_rank(), self._world_size
                call = Call(name, self._binding, handle, side, self._order, *place)
                try:
                    yield call
                finally:
                    call.finish(arrays)
        finally:
            self._order.lock.release()
        handle.check()


def _asks_for_non_blocking(setting: str) -> bool:
    try:
        return int(setting, 16) == 0
    except ValueError:
        return False


def _check_allocated(buffer: Any, shape: Sequence[int], dtype: Any) -> None:
    found, name = ndarrays.describe(buffer), ndarrays.dtype_name(dtype)
    if (found.count, found.dtype) != (math.prod(shape), name):
        raise ValueError(
            f"the allocator gave shape {found.shape} of {found.dtype}, for shape {shape} of {name}"
        )


def _check_fit(name: str, send_buf: Any, recv_buf: Any, copies: int = 1, parts: int = 1) -> None:
    sent, received = ndarrays.dtype_name(send_buf.dtype), ndarrays.dtype_name(recv_buf.dtype)
    if sent != received:
        raise ValueError(f"{name} has a send_buf of {sent} and a recv_buf of {received}")
    count, room = math.prod(send_buf.shape), math.prod(recv_buf.shape)
    if count % parts:
        raise ValueError(f"{name} cannot split {count} elements among {parts} members")
    if count * copies // parts != room:
        raise ValueError(
            f"{name} of {count} elements needs a recv_buf of {count * copies // parts}, not {room}"
        )
