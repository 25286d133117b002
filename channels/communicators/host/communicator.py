"""What the communicators that work in host memory have in common: they check each call, say in
words what it is, and give flat NumPy arrays to their own algorithms."""

import math
import operator
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar, TypeVar

from ...arguments import check_count
from ...errors import ChannelClosedError, ChannelError
from ...platform.reduce_op import ReduceOp
from .. import ndarrays
from ..base import TorchTensorAllocator
from ..builtin import BuiltinCommunicator, abandoned
from .buffers import Output, check_carried, read, wrap
from .reduce import Reducer, reducer_for

_Self = TypeVar("_Self", bound="HostCommunicator")


class HostCommunicator(BuiltinCommunicator):
    _max_world_size: ClassVar[int]
    #: A module with a function for each collective.
    _algorithms: Any
    #: Sends and receives, once the group is joined.
    _peers: Any = None
    _is_destroyed = False

    def __init__(
        self,
        world_size: int,
        comm_id: Any = None,
        rank: int | None = None,
        actor_handles: Sequence[Any] | None = None,
        cuda_stream: Any = None,
        use_communication_streams: bool = False,
        *,
        timeout: float | None = None,
    ) -> None:
        check_count(world_size, "world_size", self._max_world_size)
        super().__init__(
            world_size,
            comm_id,
            None,
            actor_handles,
            cuda_stream,
            use_communication_streams,
            timeout=timeout,
        )
        if self._comm_id is None and (rank is None or self._world_size == 1):
            self._comm_id = self.generate_communicator_id()
        if rank is not None:
            self.initialize(rank)

    def get_transport_name(self) -> str:
        return "cpu"

    def with_id(self: _Self, comm_id: Any, use_communication_streams: bool) -> _Self:
        twin = super().with_id(comm_id, use_communication_streams)
        twin._is_destroyed = False
        return twin

    def _stop_check(self) -> Callable[[], bool]:
        """For joining: whether to give up."""
        unwanted = abandoned.get()
        return lambda: self._is_destroyed or (unwanted is not None and unwanted.is_set())

    def _death_reporter(self) -> Callable[[ChannelError], None]:
        """It does not keep the communicator alive."""
        return partial(_report, weakref.ref(self))

    def check_array(self, array: Any) -> None:
        check_carried(array)

    def send(self, value: Any, peer_rank: int) -> None:
        peer = self._check_peer(peer_rank)
        elements, dtype = read(value)
        self._messenger().send(peer, _contents(dtype, len(elements)), elements)

    def recv(
        self,
        shape: Sequence[int],
        dtype: Any,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> Any:
        """With no allocator, a torch tensor for a torch dtype, and otherwise a NumPy array."""
        peer, shape = self._check_peer(peer_rank), _check_shape(shape)
        name = ndarrays.dtype_name(dtype)
        words = _contents(name, math.prod(shape))
        if allocator is None:
            is_torch = type(dtype).__module__ == ndarrays.TORCH
            library = ndarrays.TORCH if is_torch else ndarrays.NUMPY
            ndarrays.dtype_in(library, name)  # raises before a message is used up
            return wrap(self._messenger().receive(peer, words), library, shape, name)
        array = allocator(shape, dtype)
        output = Output(array, "what the allocator returns")
        output.expect(name, math.prod(shape))
        output.fill(self._messenger().receive(peer, words))
        return array

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        source, dtype = read(send_buf)
        words, reducer = reduction_call("allreduce", dtype, len(source), ndarrays.as_reduce_op(op))
        output = _output(recv_buf, dtype, len(source))
        self._run(words, self._algorithms.reduce, send_buf, source, output, reducer, None)

    def reduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp, root: int) -> None:
        root, op = self._check_rank(root, "root"), ndarrays.as_reduce_op(op)
        source, dtype = read(send_buf)
        words, reducer = reduction_call(f"reduce to rank {root}", dtype, len(source), op)
        output = _output(recv_buf, dtype, len(source)) if root == self._joined_rank() else None
        self._run(words, self._algorithms.reduce, send_buf, source, output, reducer, root)

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        source, dtype = read(send_buf)
        words, reducer = reduction_call(
            "reducescatter", dtype, len(source), ndarrays.as_reduce_op(op)
        )
        output = _output(recv_buf, dtype, self._share_of(len(source)))
        self._run(words, self._algorithms.reducescatter, send_buf, source, output, reducer)

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        source, dtype = read(send_buf)
        output = _output(recv_buf, dtype, len(source) * self._world_size)
        words = b"allgather of " + _contents(dtype, len(source))
        self._run(words, self._algorithms.allgather, send_buf, source, output)

    def alltoall(self, send_buf: Any, recv_buf: Any) -> None:
        source, dtype = read(send_buf)
        output = _output(recv_buf, dtype, self._share_of(len(source)) * self._world_size)
        words = b"alltoall of " + _contents(dtype, len(source))
        self._run(words, self._algorithms.alltoall, send_buf, source, output)

    def broadcast(self, send_buf: Any, recv_buf: Any, root: int) -> None:
        root = self._check_rank(root, "root")
        source, output = None, Output(recv_buf, "recv_buf")
        if root == self._joined_rank():
            source, dtype = read(send_buf)
            output.expect(dtype, len(source))
        contents = _contents(output.dtype, len(output.elements))
        words = b"broadcast from rank %d of %s" % (root, contents)
        self._run(words, self._algorithms.broadcast, send_buf, source, output, root)

    @abstractmethod
    def _run(
        self,
        words: bytes,
        algorithm: Callable[..., None],
        send_buf: Any,
        source: Any,
        output: Output | None,
        *options: Any,
    ) -> None:
        """One collective. `source` has `send_buf`'s elements, or is None if none are sent."""

    def _messenger(self) -> Any:
        if self._peers is None:
            raise ChannelClosedError("this communicator has not joined its group; initialize it")
        return self._peers

    def _share_of(self, count: int) -> int:
        if count % self._world_size:
            raise ValueError(
                f"{self._world_size} members cannot share send_buf's {count} elements equally"
            )
        return count // self._world_size


def _output(recv_buf: Any, dtype: str, count: int) -> Output:
    output = Output(recv_buf, "recv_buf")
    output.expect(dtype, count)
    return output


def _report(owner: "weakref.ref[HostCommunicator]", error: ChannelError) -> None:
    communicator = owner()
    if communicator is not None and communicator.on_failure is not None:
        communicator.on_failure(error)


@lru_cache(maxsize=1024)
def _contents(dtype: str, count: int) -> bytes:
    return f"{count} elements of {dtype}".encode()


@lru_cache(maxsize=1024)
def reduction_call(name: str, dtype: str, count: int, op: ReduceOp) -> tuple[bytes, Reducer]:
    return f"{name} ({op.name}) of ".encode() + _contents(dtype, count), reducer_for(dtype, op)


def _check_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, (shape,) if isinstance(shape, int) else shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, not {shape!r}") from None
    if lengths and min(lengths) < 0:
        raise ValueError(f"shape cannot have a negative length, and is {lengths}")
    return lengths
