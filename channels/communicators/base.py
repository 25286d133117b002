"""The interface that moves arrays within a group of processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from ..platform.reduce_op import ReduceOp
from . import ndarrays

#: Given a shape and a dtype, returns the tensor to receive into.
TorchTensorAllocator: TypeAlias = Callable[[tuple[int, ...], Any], Any]
#: A tensor's shape and dtype.
Outline: TypeAlias = tuple[tuple[int, ...], Any]


class Communicator(ABC):
    """One member's end of a group. The abstract methods are those of Ray's class.

    A graph builds a registered class with `(world_size, comm_id, rank, actor_handles, stream,
    use_communication_streams)`, or copies an instance to each member and calls `initialize`.
    Either happens on all members at once, so it may block. From then on one thread uses it, in
    an order that all members share, and any call may wait for its peers. Only `destroy` comes
    from another thread.

    A graph passes contiguous tensors, whose shapes and dtypes it has checked across members.
    Work on a device is ordered on the current stream.
    """

    @abstractmethod
    def initialize(self, rank: int) -> None:
        """Join the group, in the member's own process."""

    @abstractmethod
    def get_actor_handles(self) -> list[Any]: ...

    @abstractmethod
    def get_rank(self, actor: Any) -> int:
        """Peers are addressed by this, whatever rank a member was built with."""

    @abstractmethod
    def get_self_rank(self) -> int | None: ...

    def get_world_size(self) -> int:
        return len(self.get_actor_handles())

    @abstractmethod
    def send(self, value: Any, peer_rank: int) -> None:
        """The peer gets what `value` holds at this point of the current stream."""

    @abstractmethod
    def recv(
        self,
        shape: Sequence[int],
        dtype: Any,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> Any:
        """The peer's next tensor, complete, and so safe to read from any stream."""

    @property
    @abstractmethod
    def recv_stream(self) -> AbstractContextManager[Any]:
        """Makes current the stream for receives that overlap computation."""

    @property
    @abstractmethod
    def send_stream(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def allgather(self, send_buf: Any, recv_buf: Any) -> None:
        """Fill `recv_buf` with every member's `send_buf`, in rank order."""

    @abstractmethod
    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp) -> None:
        """The two buffers may be one."""

    @abstractmethod
    def reducescatter(self, send_buf: Any, recv_buf: Any, op: ReduceOp) -> None:
        """Reduce, and give each member the equal part that has its rank."""

    @abstractmethod
    def destroy(self) -> None:
        """Fail calls in progress, and later ones, with ChannelError. It may be repeated."""

    @abstractmethod
    def get_transport_name(self) -> str: ...

    @classmethod
    @abstractmethod
    def generate_communicator_id(cls) -> Any:
        """Called on the first member. The others get the result, so it must pickle."""

    # The rest have defaults built from the above. Override them where the hardware does better.

    def broadcast(self, send_buf: Any, recv_buf: Any, root: int) -> None:
        """Fill every `recv_buf` with the root's `send_buf`. The others' are not looked at."""
        _check_root(self, root)
        if self.get_self_rank() != root:
            _receive_into(self, recv_buf, root)
            return
        source = ndarrays.packed(send_buf)
        for peer in range(self.get_world_size()):
            if peer != root:
                self.send(source, peer)
        ndarrays.copy(recv_buf, source)

    def reduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp, root: int) -> None:
        """Only the root's `recv_buf` is filled. The others' are not looked at."""
        _check_root(self, root)
        is_root = self.get_self_rank() == root
        self.allreduce(send_buf, recv_buf if is_root else ndarrays.empty_like(send_buf), op)

    def alltoall(self, send_buf: Any, recv_buf: Any) -> None:
        """Part j of member i's `send_buf` becomes part i of member j's `recv_buf`."""
        rank, size = self.get_self_rank(), self.get_world_size()
        assert rank is not None
        length, rest = divmod(count := ndarrays.describe(send_buf).count, size)
        if rest:
            raise ValueError(f"alltoall cannot split {count} elements among {size} members")
        outgoing = ndarrays.packed(send_buf).reshape(size, length)
        incoming = ndarrays.empty_like(outgoing)
        # Pairs exchange in one order everywhere, the lower rank sending first, as sends may block.
        for peer in range(size):
            if peer == rank:
                ndarrays.copy(incoming[peer], outgoing[peer])
                continue
            if rank < peer:
                self.send(outgoing[peer], peer)
            _receive_into(self, incoming[peer], peer)
            if rank > peer:
                self.send(outgoing[peer], peer)
        ndarrays.copy(recv_buf, incoming)

    def enqueue_recv(
        self,
        shape: Sequence[int],
        dtype: Any,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> Any:
        """As `recv`, but the result need only be ready for later work on the current stream."""
        return self.recv(shape, dtype, peer_rank, allocator)

    def send_many(self, values: Sequence[Any], peer_ranks: Sequence[int]) -> None:
        """The tensors of one message, in order, to each of its readers."""
        for peer in peer_ranks:
            for value in values:
                self.send(value, peer)

    def recv_many(
        self,
        outlines: Sequence[Outline],
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
        waits: bool = True,
    ) -> list[Any]:
        """The tensors of one message: as from `recv` if it `waits`, and else `enqueue_recv`."""
        receive = self.recv if waits else method_of(self, "enqueue_recv")
        return [receive(shape, dtype, peer_rank, allocator) for shape, dtype in outlines]


def _check_root(communicator: Communicator, root: int) -> None:
    if root not in range(size := communicator.get_world_size()):
        raise ValueError(f"root must be from 0 to {size - 1}, not {root!r}")


def _receive_into(communicator: Communicator, buffer: Any, peer: int) -> None:
    def allocate(_shape: object, _dtype: object) -> Any:
        return buffer if ndarrays.is_packed(buffer) else ndarrays.empty_like(buffer)

    received = communicator.recv(tuple(buffer.shape), buffer.dtype, peer, allocate)
    if received is not buffer:  # a communicator may ignore the allocator
        ndarrays.copy(buffer, received)


def missing_methods(kind: type) -> list[str]:
    """What keeps a class from being a communicator. It need not derive from ours."""
    needed = ("get_rank", "get_self_rank", "send", "recv", "destroy")
    absent = [name for name in needed if not callable(getattr(kind, name, None))]
    return absent or sorted(getattr(kind, "__abstractmethods__", ()))


def is_communicator(value: object) -> bool:
    return not isinstance(value, type) and not missing_methods(type(value))


def method_of(communicator: Any, name: str) -> Callable[..., Any]:
    """With our default, if the communicator derives from Ray's class, which lacks the method."""
    if isinstance(communicator, Communicator) or name in Communicator.__abstractmethods__:
        return getattr(communicator, name)  # type: ignore[no-any-return]
    return getattr(Communicator, name).__get__(communicator)  # type: ignore[no-any-return]
