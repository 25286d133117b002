"""A communicator for processes on any hosts, over torch's Gloo."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..arguments import check_count
from ..errors import ChannelClosedError, ChannelError
from ..host.reduce_op import ReduceOp
from ..host.store import Store
from . import gloo_algorithms as algorithms
from . import ndarrays
from .base import TorchTensorAllocator
from .builtin import BuiltinCommunicator, abandoned
from .cpu import _check_shape, _contents, _reduction
from .gloo_group import Group
from .gloo_join import distributed, join, new_id
from .gloo_link import NOTHING
from .gloo_messages import Messenger
from .host_buffers import Output, check_carried, read, wrap

__all__ = ["GlooCommunicator"]

#: A member has a socket and a thread for each peer.
MAX_WORLD_SIZE = 1024


class GlooCommunicator(BuiltinCommunicator):
    """Carries torch, NumPy and CuPy arrays; those on a device pass through the host. Results are
    those of CPUCommunicator. The traffic is neither encrypted nor authenticated.

    `send` takes a snapshot, and waits only when the peer is far behind. Every collective waits
    for all members, and reduces in rank order.

    A call that times out leaves its buffers alone, and can be repeated. If a member follows a
    timed-out collective with a different one, or with different elements, the first counts as
    made, and fails with ChannelError on those who have not finished it.

    Outside a graph, pickle one `GlooCommunicator(world_size)` to each process and `initialize` it.
    The members meet in `store`: by default Ray's, or without Ray one that serves this machine.
    """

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
        store: Store | None = None,
    ) -> None:
        check_count(world_size, "world_size", MAX_WORLD_SIZE)
        if store is not None and not all(hasattr(store, it) for it in Store.__abstractmethods__):
            raise TypeError(f"store must have set, get, delete and keys, and is {store!r}")
        self._store = store
        self._group: Group | None = None
        self._peers: Messenger | None = None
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
        return new_id()

    @classmethod
    def check_usable(cls) -> None:
        distributed()

    def get_transport_name(self) -> str:
        return "cpu"

    def with_id(self, comm_id: Any, use_communication_streams: bool) -> "GlooCommunicator":
        twin = super().with_id(comm_id, use_communication_streams)
        twin._is_destroyed = False
        return twin

    def _join(self, rank: int) -> None:
        group, unwanted = Group(rank, self._world_size), abandoned.get()

        def stops() -> bool:
            return self._is_destroyed or (unwanted is not None and unwanted.is_set())

        group.on_death = partial(_report, weakref.ref(self))
        try:
            join(group, self._comm_id, self._store, self._timeout, stops)
            weakref.finalize(self, group.begin_to_leave).atexit = False
        except BaseException:
            group.leave()
            raise
        self._group, self._peers = group, Messenger(group, self._timeout)
        if self._is_destroyed:
            self.destroy()

    def destroy(self) -> None:
        """What has been sent is still delivered, in the background if that takes long."""
        self._is_destroyed = True
        if self._group is not None:
            self._group.leave()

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
        words, reducer = _reduction("allreduce", dtype, len(source), ndarrays.as_reduce_op(op))
        output = _output(recv_buf, dtype, len(source))
        self._run(words, algorithms.reduce, source, output, reducer, None)

    def reduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp, root: int) -> None:
        root, op = self._check_rank(root, "root"), ndarrays.as_reduce_op(op)
        source, dtype = read(send_buf)
        words, reducer = _reduction(f"reduce to rank {root}", dtype, len(source), op)
        output = _output(recv_buf, dtype, len(source)) if root == self._joined_rank() else None
        self._run(words, algorithms.reduce, source, output, reducer, root)

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        source, dtype = read(send_buf)
        words, reducer = _reduction("reducescatter", dtype, len(source), ndarrays.as_reduce_op(op))
        output = _output(recv_buf, dtype, self._share_of(len(source)))
        self._run(words, algorithms.reducescatter, source, output, reducer)

    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        source, dtype = read(send_buf)
        output = _output(recv_buf, dtype, len(source) * self._world_size)
        words = b"allgather of " + _contents(dtype, len(source))
        self._run(words, algorithms.allgather, source, output)

    def alltoall(self, send_buf: Any, recv_buf: Any) -> None:
        source, dtype = read(send_buf)
        output = _output(recv_buf, dtype, self._share_of(len(source)) * self._world_size)
        words = b"alltoall of " + _contents(dtype, len(source))
        self._run(words, algorithms.alltoall, source, output)

    def broadcast(self, send_buf: Any, recv_buf: Any, root: int) -> None:
        root = self._check_rank(root, "root")
        source, output = NOTHING, Output(recv_buf, "recv_buf")
        if root == self._joined_rank():
            source, dtype = read(send_buf)
            output.expect(dtype, len(source))
        contents = _contents(output.dtype, len(output.elements))
        words = b"broadcast from rank %d of %s" % (root, contents)
        self._run(words, algorithms.broadcast, source.view(output.elements.dtype), output, root)

    def _run(
        self,
        words: bytes,
        algorithm: Callable[..., None],
        source: Any,
        output: Output | None,
        *options: Any,
    ) -> None:
        peers, target = self._messenger(), None if output is None else output.elements
        peers.run(words, source, lambda snapshot: algorithm(peers, snapshot, target, *options))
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


def _output(recv_buf: Any, dtype: str, count: int) -> Output:
    output = Output(recv_buf, "recv_buf")
    output.expect(dtype, count)
    return output


def _report(owner: "weakref.ref[GlooCommunicator]", error: ChannelError) -> None:
    communicator = owner()
    if communicator is not None and communicator.on_failure is not None:
        communicator.on_failure(error)
