"""Turns arrays of any layout and dtype into the pointers and counts that NCCL takes.

Copies and conversions run on the same stream as the NCCL call. Temporaries are allocated on it
too, so the allocator may have them back at once.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .. import ndarrays
from ..ndarrays import NCCL_OPS, NCCL_TYPES, TORCH, Reduction
from .device import LaunchOrder, Side
from .handle import Handle, Work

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
        # An alias keeps the memory even if the caller points the tensor elsewhere, and no graph.
        held = [array.detach() for array in arrays] if self._side.library == TORCH else arrays
        self._work = self._handle.track(self._name, mark.is_done, held)

    def wait(self) -> None:
        if self._work is not None:
            self._handle.wait(self._work)

    def exchange(
        self, sends: Sequence[tuple[Any, int]], receives: Sequence[tuple[Any, int]]
    ) -> None:
        """Packed arrays and their peers. They advance together."""
        self._launch(
            *(
                (method, pointer, nbytes, _BYTE, peer)
                for method, transfers in (("send", sends), ("recv", receives))
                for array, peer in transfers
                for pointer, nbytes in [_span(array)]
                if nbytes
            )
        )

    def receive(self, buffer: Any, peer: int) -> None:
        with _filling(buffer) as target:
            self.exchange([], [(target, peer)])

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
        if recv_buf is None:
            source = ndarrays.packed(send_buf)
            self._launch((method, _span(source)[0], 0, *rest))
            return
        with _filling(recv_buf) as target:
            own_part = self._rank * _span(target)[1] if parts > 1 else 0
            source = _apart(send_buf, target, in_place_at=-own_part)
            self._launch((method, _span(source)[0], _span(target)[0], *rest))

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
        if not calls:
            return
        self._order.follow(self._handle, self._side, self._stream, self._address)
        with self._handle.borrowed(self._name) as raw:
            self._has_launched = True
            if len(calls) > 1:
                self._binding.groupStart()
            try:
                for method, *arguments in calls:
                    getattr(raw, method)(*arguments, self._address)
            finally:  # an open group would swallow this thread's later calls
                if len(calls) > 1:
                    self._binding.groupEnd()


def _span(array: Any) -> tuple[int, int]:
    """The address of its first element, and the size of its elements together."""
    if ndarrays.library_of(array) == TORCH:
        return array.data_ptr(), array.numel() * array.itemsize
    return array.data.ptr, array.nbytes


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
