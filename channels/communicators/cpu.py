"""A communicator for the processes of one host, on shared memory."""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from numpy import may_share_memory

from ..arguments import check_count
from ..errors import ChannelClosedError, ChannelError
from ..host.reduce_op import ReduceOp
from . import cpu_algorithms as algorithms
from . import ndarrays
from .base import TorchTensorAllocator
from .builtin import BuiltinCommunicator, abandoned
from .cpu_group import Group
from .cpu_join import join, new_id
from .cpu_messages import Messenger
from .host_buffers import Output, check_carried, in_place, read, wrap
from .host_pool import HostPool
from .host_reduce import Reducer, reducer_for

__all__ = ["CPUCommunicator"]

MAX_WORLD_SIZE = 256
#: Below this, malloc reuses memory well enough.
_POOLED_BYTES = 1 << 20


class CPUCommunicator(BuiltinCommunicator):
    """Carries torch, NumPy and CuPy arrays; those on a device pass through the host.

    `send` takes a snapshot, and waits only when the peer is far behind. Every collective waits
    for all members, and reduces in rank order. A collective that fails still counts as made, and
    leaves `recv_buf` undefined; the members can go on to their next one together.

    Outside a graph, pickle one `CPUCommunicator(world_size)` to each process and `initialize` it.
    """

    #: With no allocator, `recv` gives the shared memory itself, which saves a copy.
    _hands_over_memory = True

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
        check_count(world_size, "world_size", MAX_WORLD_SIZE)
        self._group: Group | None = None
        self._peers: Messenger | None = None
        self._pool: HostPool | None = None
        self._is_destroyed = False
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
            self._comm_id = new_id()
        if rank is not None:
            self.initialize(rank)

    @classmethod
    def generate_communicator_id(cls) -> str:
        """It holds the secret that lets a process into the group."""
        return new_id()

    def get_transport_name(self) -> str:
        return "cpu"

    def with_id(self, comm_id: Any, use_communication_streams: bool) -> "CPUCommunicator":
        twin = super().with_id(comm_id, use_communication_streams)
        twin._is_destroyed = False
        return twin

    def _join(self, rank: int) -> None:
        group, pool, unwanted = Group(rank, self._world_size), HostPool(), abandoned.get()

        def stops() -> bool:
            return self._is_destroyed or (unwanted is not None and unwanted.is_set())

        try:
            join(group, self._comm_id, self._timeout, stops)
            group.on_death, group.on_tick = partial(_report, weakref.ref(self)), pool.trim
            # A process that exits with its communicator alive has died, as far as peers know.
            weakref.finalize(self, _release, group, pool).atexit = False
            group.start()
        except BaseException:
            group.leave()
            raise
        self._group, self._pool, self._peers = group, pool, Messenger(group, self._timeout)
        if self._is_destroyed:
            self.destroy()

    def destroy(self) -> None:
        self._is_destroyed = True
        group, pool = self._group, self._pool
        if group is not None and pool is not None:
            _release(group, pool)

    def check_array(self, array: Any) -> None:
        check_carried(array)

    def allocate(self, like: Any, shape: Sequence[int]) -> Any:
        size = math.prod(shape) * like.itemsize
        is_pooled = size >= _POOLED_BYTES and ndarrays.device_of(like) == "cpu"
        if not is_pooled or self._pool is None or self._is_destroyed:
            return super().allocate(like, shape)
        library, dtype = ndarrays.library_of(like), ndarrays.dtype_name(like.dtype)
        return wrap(self._pool.take(size), library, tuple(shape), dtype)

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
        peer, shape, name = (
            self._check_peer(peer_rank),
            _check_shape(shape),
            ndarrays.dtype_name(dtype),
        )
        what = _contents(name, math.prod(shape))
        if allocator is None:
            is_torch = type(dtype).__module__ == ndarrays.TORCH
            library = ndarrays.TORCH if is_torch else ndarrays.NUMPY
            ndarrays.dtype_in(library, name)  # raises before a message is used up
            return wrap(self._messenger().receive(peer, what), library, shape, name)
        array = allocator(shape, dtype)
        output = Output(array, "what the allocator returns")
        output.expect(name, math.prod(shape))
        output.fill(self._messenger().receive(peer, what))
        return array

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        if self._allreduce_at_once(send_buf, recv_buf, op):
            return
        source, dtype = read(send_buf)
        call, reducer = _reduction("allreduce", dtype, len(source), ndarrays.as_reduce_op(op))
        output = Output(recv_buf, "recv_buf")
        output.expect(dtype, len(source))
        self._run(call, algorithms.reduce, source, output, reducer, None)

    def _allreduce_at_once(self, send_buf: Any, recv_buf: Any, op: ReduceOp) -> bool:
        """The short way for small, plain arrays. It sends just what the long way would."""
        peers, output = self._peers, in_place(recv_buf, True)
        if peers is None or output is None or type(op) is not ReduceOp:
            return False
        source = target = output[0]
        if target.nbytes > algorithms.DIRECT_BYTES // peers.size:
            return False
        if send_buf is not recv_buf:
            found = in_place(send_buf)
            if found is None or found[1] != output[1] or len(source := found[0]) != len(target):
                return False
            source = source.copy() if may_share_memory(source, target) else source
        call, reducer = _reduction("allreduce", output[1], len(target), op)
        made = peers.calls
        try:
            peers.begin(call)
            reducer(target, peers.swap([source] * peers.size, source.dtype))
        except BaseException as error:
            if peers.calls != made:
                peers.give_up(error)
            raise
        return True

    def reduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp, root: int) -> None:
        root, op = self._check_rank(root, "root"), ndarrays.as_reduce_op(op)
        source, dtype = read(send_buf)
        call, reducer = _reduction(f"reduce to rank {root}", dtype, len(source), op)
        output = None
        if root == self._joined_rank():
            output = Output(recv_buf, "recv_buf")
            output.expect(dtype, len(source))
        self._run(call, algorithms.reduce, source, output, reducer, root)

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        source, dtype = read(send_buf)
        call, reducer = _reduction("reducescatter", dtype, len(source), ndarrays.as_reduce_op(op))
        output = Output(recv_buf, "recv_buf")
        output.expect(dtype, self._share_of(len(source)))
        self._run(call, algorithms.reducescatter, source, output, reducer)

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        source, dtype = read(send_buf)
        output = Output(recv_buf, "recv_buf")
        output.expect(dtype, len(source) * self._world_size)
        call = b"allgather of " + _contents(dtype, len(source))
        self._run(call, algorithms.allgather, source, output)

    def alltoall(self, send_buf: Any, recv_buf: Any) -> None:
        source, dtype = read(send_buf)
        output = Output(recv_buf, "recv_buf")
        output.expect(dtype, self._share_of(len(source)) * self._world_size)
        call = b"alltoall of " + _contents(dtype, len(source))
        self._run(call, algorithms.alltoall, source, output)

    def broadcast(self, send_buf: Any, recv_buf: Any, root: int) -> None:
        root = self._check_rank(root, "root")
        source, output = None, Output(recv_buf, "recv_buf")
        if root == self._joined_rank():
            source, dtype = read(send_buf)
            output.expect(dtype, len(source))
        call = b"broadcast from rank %d of %s" % (
            root,
            _contents(output.dtype, len(output.elements)),
        )
        self._run(call, algorithms.broadcast, source, output, root)

    def _run(
        self,
        call: bytes,
        algorithm: Callable[..., None],
        source: Any,
        output: Output | None,
        *options: Any,
    ) -> None:
        peers, target = self._peers or self._messenger(), None
        if output is not None:
            source = None if source is None else output.apart_from(source)
            target = output.elements
        made = peers.calls
        try:
            peers.begin(call)
            algorithm(peers, source, target, *options)
        except BaseException as error:
            if peers.calls != made:
                peers.give_up(error)
            raise
        if output is not None:
            output.finish()

    def _messenger(self) -> Messenger:
        if self._peers is None:
            raise ChannelClosedError("this communicator has not joined its group; initialize it")
        return self._peers

    def _share_of(self, count: int) -> int:
        if count % self._world_size:
            raise ValueError(
                f"{self._world_size} members cannot share send_buf's {count} elements equally"
            )
        return count // self._world_size


@lru_cache(maxsize=1024)
def _contents(dtype: str, count: int) -> bytes:
    return f"{count} elements of {dtype}".encode()


@lru_cache(maxsize=1024)
def _reduction(name: str, dtype: str, count: int, op: ReduceOp) -> tuple[bytes, Reducer]:
    return f"{name} ({op.name}) of ".encode() + _contents(dtype, count), reducer_for(dtype, op)


def _check_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, (shape,) if isinstance(shape, int) else shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, not {shape!r}") from None
    if lengths and min(lengths) < 0:
        raise ValueError(f"shape cannot have a negative length, and is {lengths}")
    return lengths


def _release(group: Group, pool: HostPool) -> None:
    group.leave()
    pool.close()


def _report(owner: "weakref.ref[CPUCommunicator]", error: ChannelError) -> None:
    communicator = owner()
    if communicator is not None and communicator.on_failure is not None:
        communicator.on_failure(error)
