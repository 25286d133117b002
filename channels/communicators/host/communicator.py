"""What the communicators that work in host memory have in common: they check each call, say in
words what it is, and give flat NumPy arrays to the algorithms. A subclass connects the members."""

import math
import operator
import re
import uuid
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from ...arguments import check_count
from ...closing import CloseReason
from ...control import sockets
from ...control.descriptors import naming_limits
from ...control.group import Rendezvous, is_group_id
from ...control.rendezvous import NetworkConfig
from ...errors import ChannelClosedError
from ...platform.reduce_op import ReduceOp
from ...platform.store import Store, current_job, open_store
from .. import ndarrays
from ..base import TorchTensorAllocator
from ..builtin import BuiltinCommunicator, abandoned
from . import algorithms
from .bridge import Bridge
from .buffers import Output, check_carried, elements_dtype, read, wrap
from .group import HostGroup
from .messenger import Messenger, Plan
from .reduce import Reducer, on_buffers, reducer_for

#: A key in the store; the job whose store it is, as actors may belong to several; and settings.
_ID_ACROSS_HOSTS = re.compile(
    r"tensorwire-hosts-\w{32}:(?P<job>\w*):(?P<ports>[\d-]*):(?P<peer_timeout>[\d.]+)"
)
#: Below this, malloc reuses memory well enough.
_POOLED_BYTES = 1 << 20
#: After this long, `destroy` returns and what was sent is delivered in the background.
_DESTROY_SECONDS = 1.0

_Self = TypeVar("_Self", bound="HostCommunicator")


class HostCommunicator(BuiltinCommunicator):
    """In place of an id it takes a Rendezvous that has formed, which it then owns."""

    _store: Store | None = None
    _group: HostGroup | None = None
    _bridge: Bridge | None = None
    _peers: Messenger | None = None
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
        check_count(world_size, "world_size", self._most_members(comm_id))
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

    @classmethod
    def id_across_hosts(
        cls, port_range: Any = None, peer_timeout: float = sockets.DEFAULT_PEER_TIMEOUT
    ) -> str:
        """An id for members on any hosts. They meet in Ray's store, and while they join, each
        host listens on one port of the range."""
        ports = "" if port_range is None else "{}-{}".format(*sockets.check_port_range(port_range))
        seconds = sockets.check_peer_timeout(peer_timeout)
        return f"tensorwire-hosts-{uuid.uuid4().hex}:{current_job() or ''}:{ports}:{seconds}"

    @classmethod
    def _most_members(cls, comm_id: Any) -> int:
        return 1024

    def get_transport_name(self) -> str:
        return "cpu"

    def with_id(self: _Self, comm_id: Any, use_communication_streams: bool) -> _Self:
        twin = super().with_id(comm_id, use_communication_streams)
        twin._is_destroyed = False
        return twin

    @naming_limits()
    def _join(self, rank: int) -> None:
        rendezvous, unwanted, owner = self._rendezvous(rank), abandoned.get(), weakref.ref(self)
        rendezvous.is_cancelled = lambda: self._is_destroyed or bool(unwanted and unwanted.is_set())
        group = HostGroup(rank, self._world_size, partial(_report, owner))
        try:
            if self._world_size > 1:
                self._connect(group, rendezvous)
            else:
                rendezvous.gather()
                rendezvous.close()
            group.start(self)
        except BaseException as error:
            rendezvous.close(CloseReason.broken(f"rank {rank} could not join: {error!r}"))
            group.leave()
            self._bridge = None
            raise
        finally:
            rendezvous.is_cancelled = bool  # it must not keep the communicator alive
        self._group, self._peers = (
            group,
            Messenger(group, self._timeout, bool(self._bridge), _plan_allreduce),
        )
        if self._is_destroyed:
            self.destroy()

    def _rendezvous(self, rank: int) -> Rendezvous:
        comm_id, store = self._comm_id, None
        if isinstance(comm_id, Rendezvous):
            return comm_id
        if not (isinstance(comm_id, str) and self._is_id(comm_id)):
            name = type(self).__name__
            raise ValueError(f"comm_id must come from {name}.generate_communicator_id()")
        if self._store is not None:
            store = self._store
        elif not is_group_id(comm_id):
            found = _ID_ACROSS_HOSTS.fullmatch(comm_id)
            store = open_store(comm_id, found["job"] if found else None)
        size, timeout = self._world_size, self._timeout
        return Rendezvous(
            comm_id, rank, size, store=store, network=self._network(), timeout=timeout
        )

    def _is_id(self, comm_id: str) -> bool:
        return bool(comm_id)

    def _network(self) -> NetworkConfig:
        if (found := _ID_ACROSS_HOSTS.fullmatch(str(self._comm_id))) is None:
            return NetworkConfig()
        ports = sockets.check_port_range(found["ports"]) if found["ports"] else None
        return NetworkConfig(None, ports, float(found["peer_timeout"]))

    @abstractmethod
    def _connect(self, group: HostGroup, rendezvous: Rendezvous) -> None:
        """Add a transport for every peer. It succeeds on all members or on none."""

    def destroy(self) -> None:
        self._is_destroyed = True
        if self._group is not None:
            self._group.leave()
            if self._bridge is not None:
                self._bridge.wait_until_closed(_DESTROY_SECONDS)

    def allocate(self, like: Any, shape: Sequence[int]) -> Any:
        size = math.prod(shape) * like.itemsize
        is_pooled = size >= _POOLED_BYTES and ndarrays.device_of(like) == "cpu"
        if not is_pooled or self._group is None or self._is_destroyed:
            return super().allocate(like, shape)
        library, dtype = ndarrays.library_of(like), ndarrays.dtype_name(like.dtype)
        return wrap(self._group.pool.take(size), library, tuple(shape), dtype)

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
        """With no allocator, a torch tensor for a torch dtype, and otherwise a NumPy array. A call
        that times out or is interrupted leaves its message for the next."""
        peer, shape = self._check_peer(peer_rank), _check_shape(shape)
        name = ndarrays.dtype_name(dtype)
        words = _contents(name, math.prod(shape))
        if allocator is None:
            is_torch = type(dtype).__module__ == ndarrays.TORCH
            library = ndarrays.TORCH if is_torch else ndarrays.NUMPY
            ndarrays.dtype_in(library, name)  # raises before it waits
        else:
            array = allocator(shape, dtype)
            output = Output(array, "what the allocator returns")
            output.expect(name, math.prod(shape))
        peers = self._peers or self._messenger()
        while True:
            message = peers.peek(peer, words)
            if allocator is None:
                array = wrap(message[1], library, shape, name)
            else:
                output.fill(message[1])
            if peers.take(peer, message):
                return array

    def discard(self, shape: Sequence[int], dtype: str, peer_rank: int) -> None:
        """As `recv`, for a message that is not wanted."""
        peer, peers = self._check_peer(peer_rank), self._messenger()
        peers.take(peer, peers.peek(peer, _contents(dtype, math.prod(shape))))

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        source, dtype = read(send_buf)
        words, reducer = reduction_call("allreduce", dtype, len(source), ndarrays.as_reduce_op(op))
        output = _output(recv_buf, dtype, len(source))
        self._run(words, algorithms.reduce, source, output, reducer, None)

    def reduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp, root: int) -> None:
        root, op = self._check_rank(root, "root"), ndarrays.as_reduce_op(op)
        source, dtype = read(send_buf)
        words, reducer = reduction_call(f"reduce to rank {root}", dtype, len(source), op)
        output = _output(recv_buf, dtype, len(source)) if root == self._joined_rank() else None
        self._run(words, algorithms.reduce, source, output, reducer, root)

    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        source, dtype = read(send_buf)
        words, reducer = reduction_call(
            "reducescatter", dtype, len(source), ndarrays.as_reduce_op(op)
        )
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
        source, output = None, Output(recv_buf, "recv_buf")
        if root == self._joined_rank():
            source, dtype = read(send_buf)
            output.expect(dtype, len(source))
        contents = _contents(output.dtype, len(output.elements))
        words = b"broadcast from rank %d of %s" % (root, contents)
        self._run(words, algorithms.broadcast, source, output, root)

    def _run(
        self,
        call: bytes,
        algorithm: Callable[..., None],
        source: Any,
        output: Output | None,
        *options: Any,
    ) -> None:
        """One collective. `source` is None if this member sends no elements."""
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


def spans_hosts(comm_id: object) -> bool:
    return isinstance(comm_id, str) and _ID_ACROSS_HOSTS.fullmatch(comm_id) is not None


def _output(recv_buf: Any, dtype: str, count: int) -> Output:
    output = Output(recv_buf, "recv_buf")
    output.expect(dtype, count)
    return output


def _plan_allreduce(peers: Messenger, dtype: Any, size: int, op: Any) -> Plan | None:
    """For the core, which allreduces plain arrays of `size` bytes where that takes one phase."""
    name, seen_as = ndarrays.dtype_name(dtype), elements_dtype(dtype)
    itemsize, op = seen_as.itemsize, ndarrays.as_reduce_op(op)
    if not (itemsize and seen_as.isnative and algorithms.is_direct(peers, size)):
        return None
    words, reducer = reduction_call("allreduce", name, size // itemsize, op)
    return words, on_buffers(reducer, seen_as), itemsize * algorithms.piece_length(peers, itemsize)


def _report(owner: "weakref.ref[HostCommunicator]", error: BaseException) -> None:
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
