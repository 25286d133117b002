"""Turns arrays of any layout and dtype into the pointers and counts that NCCL takes.

Copies and conversions run on the same stream as the NCCL call. Temporaries are allocated on it
too, so the allocator may have them back at once.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from ...platform.reduce_op import ReduceOp
from .. import ndarrays
from ..ndarrays import NCCL_OPS, NCCL_TYPES, TORCH, Reduction
from .device import LaunchOrder, Side
from .handle import Handle
from .pending import Work

_BYTE = NCCL_TYPES["uint8"]


class Call:
    """One call of a communicator, whose arguments have been checked. Its device is selected."""

    def __init__(
        self,
        name: str,
        binding: Any,
        handle: Handle,
        side: Side,
        order: LaunchOrder,
        rank: int,
        size: int,
    ) -> None:
        self._name, self._binding, self._handle = name, binding, handle
        self._side, self._order, self._rank, self._size = side, order, rank, size
        self._stream, self._address = side.current_stream()
        self._has_launched = False
        self._moved_bytes = 0
        self._work: Work | None = None

    def finish(self, arrays: Sequence[Any]) -> None:
        """After the last copy, so that the event covers every use of the caller's arrays."""
        if not self._has_launched:
            return
        try:
            mark = self._side.mark(self._stream)
        except RuntimeError as error:
            self._handle.fail(f"the device failed during {self._name}: {error}", error)
            return
        self._order.note(self._handle, self._address, mark)
        held = self._side.keepers(arrays)
        nbytes = self._moved_bytes or sum(array.nbytes for array in arrays)
        nbytes = self._handle.pending.weigh(nbytes, self._side.allocations(arrays))
        self._work = self._handle.track(self._name, mark.is_done, held, nbytes)

    def wait(self) -> None:
        if self._work is not None:
            self._handle.wait(self._work)

    def send(self, arrays: Sequence[Any], peers: Sequence[int]) -> None:
        """Packed arrays. They advance together."""
        self._transfer("send", arrays, peers)

    def receive(self, buffers: Sequence[Any], peer: int, are_packed: bool) -> None:
        with ExitStack() as copies:
            if not are_packed:
                buffers = [copies.enter_context(_filling(buffer)) for buffer in buffers]
            self._transfer("recv", buffers, (peer,))

    def _transfer(self, method: str, arrays: Sequence[Any], peers: Sequence[int]) -> None:
        """As `_launch`, with less work for each array."""
        is_torch = self._side.library == TORCH
        spans = [
            (array.data_ptr() if is_torch else array.data.ptr, nbytes)
            for array in arrays
            if (nbytes := array.nbytes)
        ]
        self._moved_bytes = sum([nbytes for _, nbytes in spans])
        if count := len(spans) * len(peers):
            with self._launching(count) as raw:
                call, stream = getattr(raw, method), self._address
                for peer in peers:
                    for pointer, nbytes in spans:
                        call(pointer, nbytes, _BYTE, peer, stream)

    def exchange(
        self, sends: Sequence[tuple[Any, int]], receives: Sequence[tuple[Any, int]]
    ) -> None:
        """Packed arrays that are not empty, and their peers. They advance together."""
        self._launch(
            *(
                (method, *_span(array), _BYTE, peer)
                for method, transfers in (("send", sends), ("recv", receives))
                for array, peer in transfers
            )
        )

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        if not _span(send_buf)[1]:
            return
        with _filling(recv_buf) as target:
            source = _apart(send_buf, target, in_place_at=self._rank * _span(send_buf)[1])
            pointer, nbytes = _span(source)
            self._launch(("allGather", pointer, _span(target)[0], nbytes, _BYTE))

    def broadcast(self, send_buf: Any, recv_buf: Any, root: int) -> None:
        if not _span(recv_buf)[1]:
            return
        with _filling(recv_buf) as target:
            source = _apart(send_buf, target, in_place_at=0) if root == self._rank else target
            self._launch(("broadcast", _span(source)[0], *_span(target), _BYTE, root))

    def alltoall(self, send_buf: Any, recv_buf: Any) -> None:
        part = _span(send_buf)[1] // self._size
        if not part:
            return
        with _filling(recv_buf) as target:
            source = _apart(send_buf, target, in_place_at=None)
            starts = ("send", _span(source)[0]), ("recv", _span(target)[0])
            self._launch(
                *(
                    (method, start + peer * part, part, _BYTE, peer)
                    for peer in range(self._size)
                    for method, start in starts
                )
            )

    def reduce(self, method: str, send_buf: Any, recv_buf: Any, op: object, *root: int) -> None:
        """Any of NCCL's three reductions. `recv_buf` is None on a member that gets nothing."""
        dtype = ndarrays.dtype_name(send_buf.dtype)
        plan = ndarrays.reduction_for(dtype, ndarrays.as_reduce_op(op))
        if not _span(send_buf)[1]:
            return
        if plan.method == "view":
            self._reduce_natively(method, send_buf, recv_buf, plan, root)
            return
        if recv_buf is not None:
            ndarrays.check_not_expanded(recv_buf, "the receiving buffer")
        if plan.method == "gather":
            result = self._multiply_locally(send_buf, is_scattered=method == "reduceScatter")
        else:
            source = ndarrays.converted(ndarrays.packed(send_buf), plan.dtype)
            result = None if recv_buf is None else ndarrays.empty_like(recv_buf, dtype=plan.dtype)
            self._reduce_natively(method, source, result, plan, root)
        if recv_buf is not None:
            if plan.divides:  # toward zero, with what both libraries have
                result = result.reshape(-1)
                result = (result + (result < 0) * (self._size - 1)) // self._size
            ndarrays.copy(recv_buf, ndarrays.converted(result, dtype))

    def _reduce_natively(
        self, method: str, send_buf: Any, recv_buf: Any, plan: Reduction, root: tuple[int, ...]
    ) -> None:
        parts = self._size if method == "reduceScatter" else 1
        is_pairs = ndarrays.dtype_name(send_buf.dtype).startswith("complex")
        count = math.prod(send_buf.shape) * (2 if is_pairs else 1) // parts
        rest = count, NCCL_TYPES[plan.dtype], NCCL_OPS[plan.op], *root
        with nullcontext() if recv_buf is None else _filling(recv_buf) as target:
            if target is None:
                source = ndarrays.packed(send_buf)
            else:
                own_part = self._rank * _span(target)[1] if parts > 1 else 0
                source = _apart(send_buf, target, in_place_at=-own_part)
            call = method, _span(source)[0], _address(target), *rest
            if plan.op not in (ReduceOp.MAX, ReduceOp.MIN) or "float" not in plan.dtype:
                self._launch(call)
                return
            # NCCL would drop a NaN, so a second reduction finds where any member has one.
            is_nan = source != source
            has_nan = None if target is None else ndarrays.empty_like(target, dtype="bool")
            flags = _span(is_nan)[0], _address(has_nan), count, _BYTE, NCCL_OPS[ReduceOp.MAX]
            self._launch(call, (method, *flags, *root))
            if target is not None:
                where = import_module(self._side.library).where
                result = where(has_nan, math.nan, ndarrays.packed(target))
                ndarrays.copy(target, ndarrays.converted(result, plan.dtype))

    def _multiply_locally(self, send_buf: Any, is_scattered: bool) -> Any:
        """The product of complex numbers, which is the one reduction that NCCL cannot help with."""
        count = math.prod(send_buf.shape)
        factors = ndarrays.empty_like(send_buf, (self._size, count))
        self.allgather(send_buf, factors)
        if is_scattered:
            factors = factors.reshape(self._size, self._size, -1)[:, self._rank]
        if ndarrays.dtype_name(factors.dtype) == "complex32":
            factors = ndarrays.converted(factors, "complex64")
        return functools.reduce(operator.mul, (factors[rank] for rank in range(self._size)))

    def _launch(self, *calls: tuple[Any, ...]) -> None:
        """Each is a method's name and its arguments, without the stream."""
        if calls:
            with self._launching(len(calls)) as raw:
                for method, *arguments in calls:
                    getattr(raw, method)(*arguments, self._address)

    @contextmanager
    def _launching(self, count: int) -> Iterator[Any]:
        """CuPy's handle, for so many calls, which become one launch."""
        self._order.follow(self._handle, self._side, self._stream, self._address)
        with self._handle.borrowed(self._name) as raw:
            self._has_launched = True
            if count > 1:
                self._binding.groupStart()
            try:
                yield raw
            finally:  # an open group would swallow this thread's later calls
                if count > 1:
                    self._binding.groupEnd()


def _span(array: Any) -> tuple[int, int]:
    """The address of its first element, and the size of its elements together."""
    if ndarrays.library_of(array) == TORCH:
        return array.data_ptr(), array.numel() * array.itemsize
    return array.data.ptr, array.nbytes


def _address(array: Any) -> int:
    return 0 if array is None else _span(array)[0]


@contextmanager
def _filling(buffer: Any) -> Iterator[Any]:
    """Packed memory, whose contents end up in `buffer`."""
    target = buffer
    if not ndarrays.is_packed(buffer):
        ndarrays.check_not_expanded(buffer, "the receiving buffer")
        target = ndarrays.empty_like(buffer)
    yield target
    if target is not buffer:
        ndarrays.copy(buffer, target)


def _apart(array: Any, target: Any, in_place_at: int | None) -> Any:
    """Packed, and clear of the target unless it starts at the one offset where NCCL allows that."""
    source = ndarrays.packed(array)
    (start, length), (target_start, target_length) = _span(source), _span(target)
    overlaps = start < target_start + target_length and target_start < start + length
    return ndarrays.snapshot(source) if overlaps and start - target_start != in_place_at else source
