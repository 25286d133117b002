"""Ray's in-place calls, on a communicator."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from ..communicators import ndarrays
from ..communicators.base import method_of
from ..communicators.builtin import BuiltinCommunicator
from ..communicators.host.buffers import check_carried
from ..errors import MismatchError
from ..platform.reduce_op import ReduceOp
from .backends import REGISTERED
from .membership import Membership

__all__ = ["GroupHandle"]

_Method = TypeVar("_Method", bound=Callable[..., None])


def _interruptible(method: _Method) -> _Method:
    @wraps(method)
    def call(self: "GroupHandle", *args: Any, **kwargs: Any) -> None:
        try:
            method(self, *args, **kwargs)
        except BaseException as error:
            self._membership.end_if_interrupted(method.__name__, error)
            raise

    return cast(_Method, call)


class _Preparation:
    """Around all that can fail before a call is made, so that the peers hear that it never is."""

    __slots__ = ("_is_collective", "_membership", "_name")

    def __init__(self, membership: Membership, name: str, is_collective: bool = True) -> None:
        self._membership, self._name, self._is_collective = membership, name, is_collective

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._membership.refuse(self._name, error, self._is_collective)


class GroupHandle:
    """One member's handle. Every call checks its arguments before it waits for anyone."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    def __repr__(self) -> str:
        return f"Group({self.group_name!r}, rank {self.rank} of {self.world_size})"

    @property
    def rank(self) -> int:
        return self._membership.rank

    @property
    def world_size(self) -> int:
        return self._membership.world_size

    @property
    def group_name(self) -> str:
        return self._membership.name

    def backend(self) -> str:
        """As it was asked for. `communicator` shows what that has come to."""
        return self._membership.backend.info.backend

    @property
    def communicator(self) -> Any:
        """Waits for the group to form."""
        return self._membership.communicator()

    @_interruptible
    def allreduce(self, tensor: Any, op: Any = ReduceOp.SUM) -> None:
        with _Preparation(self._membership, "allreduce"):
            _check_array(tensor)
            op = _check_op(op, tensor)
            _check_writable(tensor, "tensor")
            buffer = self._reachable(tensor)
        self._collective("allreduce", buffer, buffer, op)
        _copy_back(tensor, buffer)

    @_interruptible
    def reduce(self, tensor: Any, dst_rank: int = 0, op: Any = ReduceOp.SUM) -> None:
        with _Preparation(self._membership, "reduce"):
            _check_array(tensor)
            root, op = self._check_rank(dst_rank, "dst_rank"), _check_op(op, tensor)
            if root == self.rank:
                _check_writable(tensor, "tensor")
            buffer = self._reachable(tensor)
        self._collective("reduce", buffer, buffer if root == self.rank else None, op, root)
        if root == self.rank:
            _copy_back(tensor, buffer)

    @_interruptible
    def broadcast(self, tensor: Any, src_rank: int = 0) -> None:
        with _Preparation(self._membership, "broadcast"):
            _check_array(tensor)
            root = self._check_rank(src_rank, "src_rank")
            if root == self.rank:
                source = tensor if _is_writable(tensor) else ndarrays.snapshot(tensor)
                buffer = self._reachable(source)
            else:
                _check_writable(tensor, "tensor")
                buffer = self._reachable(tensor, is_read=False)
        self._collective("broadcast", buffer, buffer, root)
        if root != self.rank:
            _copy_back(tensor, buffer)

    @_interruptible
    def allgather(self, tensor_list: Sequence[Any], tensor: Any) -> None:
        with _Preparation(self._membership, "allgather"):
            self._check_parts(tensor_list, tensor)
            for part in tensor_list:
                _check_writable(part, "an array of tensor_list")
            ndarrays.check_apart(tensor_list, "tensor_list")
            source = self._reachable(tensor)
            whole, parts = self._stack_like(source)
        self._collective("allgather", source, whole)
        for target, part in zip(tensor_list, parts, strict=True):
            ndarrays.copy(target, part)

    @_interruptible
    def reducescatter(
        self, tensor: Any, tensor_list: Sequence[Any], op: Any = ReduceOp.SUM
    ) -> None:
        with _Preparation(self._membership, "reducescatter"):
            self._check_parts(tensor_list, tensor)
            op = _check_op(op, tensor)
            _check_writable(tensor, "tensor")
            buffer = self._reachable(tensor, is_read=False)
            whole, parts = self._stack_like(buffer)
            for part, source in zip(parts, tensor_list, strict=True):
                ndarrays.copy(part, source)
        self._collective("reducescatter", whole, buffer, op)
        _copy_back(tensor, buffer)

    @_interruptible
    def send(self, tensor: Any, dst_rank: int) -> None:
        peer = self._check_peer(dst_rank, "dst_rank")
        name = f"send to rank {peer}"
        with _Preparation(self._membership, name, is_collective=False):
            _check_array(tensor)
            buffer, communicator = self._reachable(tensor), self.communicator
        contents = tuple(buffer.shape), ndarrays.dtype_name(buffer.dtype)
        admit = partial(self._membership.pairing.before_send, name, peer, *contents)
        self._run(name, buffer, admit, partial(communicator.send, buffer, peer))

    @_interruptible
    def recv(self, tensor: Any, src_rank: int) -> None:
        peer = self._check_peer(src_rank, "src_rank")
        name = f"recv from rank {peer}"
        with _Preparation(self._membership, name, is_collective=False):
            _check_array(tensor)
            _check_writable(tensor, "tensor")
            buffer, communicator = self._reachable(tensor, is_read=False), self.communicator

        def receive() -> None:
            shape = tuple(buffer.shape)
            _copy_back(tensor, communicator.recv(shape, buffer.dtype, peer, lambda *_: buffer))

        self._run(name, buffer, partial(self._membership.pairing.before_recv, name, peer), receive)

    @_interruptible
    def barrier(self) -> None:
        with _Preparation(self._membership, "barrier"):
            communicator, is_on_host = self.communicator, self._membership.is_on_host
            # On the host it is empty, so that a peer's allreduce of one number is a disagreement.
            token = np.zeros(0) if is_on_host else self._reachable(np.zeros(1, np.float32))

        def synchronize() -> None:
            communicator.allreduce(token, token, ReduceOp.SUM)
            if not is_on_host:
                token.item()  # on a device, the call has only been enqueued

        admit = partial(self._membership.pairing.before_collective, "barrier")
        self._run("barrier", token, admit, synchronize)

    def _collective(self, name: str, array: Any, *arguments: Any) -> None:
        work = partial(method_of(self.communicator, name), array, *arguments)
        self._run(name, array, partial(self._membership.pairing.before_collective, name), work)

    def _run(
        self, name: str, array: Any, admit: Callable[[], None], work: Callable[[], None]
    ) -> None:
        membership = self._membership
        if membership.transport != REGISTERED:
            membership.run(name, admit, work)
            return
        # As in graphs, a registered class gets no empty tensor.
        is_skipped = 0 in array.shape and not isinstance(self.communicator, BuiltinCommunicator)
        with membership.backend.selected():
            membership.run(name, admit, (lambda: None) if is_skipped else work)

    def _reachable(self, array: Any, is_read: bool = True) -> Any:
        """The array, or a stand-in on this member's device if the communicator cannot take it."""
        communicator, membership = self.communicator, self._membership
        if membership.is_on_host:
            return array
        if isinstance(communicator, BuiltinCommunicator):
            try:
                communicator.check_array(array)
                return array
            except ValueError:
                pass
        elif membership.backend.takes_as_is(array):
            return array.detach().reshape(array.shape or (1,))
        staged = membership.backend.empty(array.shape or (1,), array.dtype)
        if is_read:
            ndarrays.copy(staged, array)
        return staged

    def _stack_like(self, part: Any) -> tuple[Any, list[Any]]:
        """One part for each member, joined on axis 0: the whole, and views of the parts."""
        length, *rest = part.shape or (1,)
        communicator, shape = self.communicator, (self.world_size * length, *rest)
        is_ours = isinstance(communicator, BuiltinCommunicator)
        whole = (communicator.allocate if is_ours else ndarrays.empty_like)(part, shape)
        return whole, [whole[i * length : (i + 1) * length] for i in range(self.world_size)]

    def _check_rank(self, rank: Any, name: str) -> int:
        if not hasattr(rank, "__index__"):
            raise TypeError(f"{name} must be an integer, not {rank!r}")
        if not 0 <= rank < self.world_size:
            raise ValueError(f"{name} must be from 0 to {self.world_size - 1}, not {rank}")
        return operator.index(rank)

    def _check_peer(self, rank: Any, name: str) -> int:
        if (peer := self._check_rank(rank, name)) == self.rank:
            raise RuntimeError(f"{name} is {peer}, which is this member's own rank")
        return peer

    def _check_parts(self, tensor_list: Sequence[Any], tensor: Any) -> None:
        _check_array(tensor)
        if not isinstance(tensor_list, (list, tuple)):
            raise RuntimeError(f"tensor_list must be a list, not a {type(tensor_list).__name__}")
        if len(tensor_list) != self.world_size:
            raise RuntimeError(
                f"tensor_list must have an array for each of the {self.world_size} members, "
                f"and has {len(tensor_list)}"
            )
        for index, part in enumerate(tensor_list):
            _check_array(part)
            if _contents(part) != _contents(tensor):
                raise MismatchError(
                    f"tensor has {_contents(tensor)}, and tensor_list[{index}] {_contents(part)}"
                )


def _check_array(tensor: object) -> None:
    try:
        ndarrays.library_of(tensor)
    except TypeError as error:
        raise RuntimeError(str(error)) from None  # Ray's type
    check_carried(tensor)


def _contents(array: Any) -> str:
    return f"{math.prod(array.shape)} elements of {ndarrays.dtype_name(array.dtype)}"


def _check_op(op: object, array: Any) -> ReduceOp:
    found = ndarrays.as_reduce_op(op)
    ndarrays.check_reducible(ndarrays.dtype_name(array.dtype), found)
    return found


def _check_writable(array: Any, name: str) -> None:
    if ndarrays.library_of(array) == ndarrays.NUMPY and not array.flags.writeable:
        raise ValueError(
            f"{name} is read-only, as a NumPy array that Ray passes to an actor is, so it cannot "
            f"take the result; copy it, as in `array = array.copy()`, and pass the copy"
        )
    if not ndarrays.is_packed(array):
        ndarrays.check_not_expanded(array, name)


def _is_writable(array: Any) -> bool:
    try:
        _check_writable(array, "tensor")
    except ValueError:
        return False
    return True


def _copy_back(array: Any, buffer: Any) -> None:
    if buffer is not array and ndarrays.describe(buffer) != ndarrays.describe(array):
        ndarrays.copy(array, buffer)
