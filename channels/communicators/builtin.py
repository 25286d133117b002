"""What tensorwire's own communicators have in common."""

import copy
import operator
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from ..arguments import check_count, check_timeout
from ..errors import ChannelClosedError
from . import ndarrays
from .base import Communicator

_Self = TypeVar("_Self", bound="BuiltinCommunicator")

#: Set when whoever is building a communicator no longer wants it, and has no object to destroy.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def _is_list_of_actors(value: object) -> bool:
    """Before CuPy 14, NCCL's id is a tuple too, of integers."""
    return isinstance(value, (list, tuple)) and not any(type(each) is int for each in value)


class BuiltinCommunicator(Communicator):
    """`cls(world_size, actor_handles)` makes one to give to a graph. With an id and a rank, the
    constructor joins the group, and returns once it can be used.

    `timeout` is how many seconds a call may wait for its peers; None is no limit.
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
    ) -> None:
        if actor_handles is None and _is_list_of_actors(comm_id):
            comm_id, actor_handles = None, comm_id
        self._world_size = check_count(world_size, "world_size")
        self._actor_handles = list(actor_handles or ())
        if self._actor_handles and len(self._actor_handles) != self._world_size:
            raise ValueError(f"world_size is {world_size}, with {len(self._actor_handles)} actors")
        self._comm_id = comm_id
        self._rank: int | None = None
        self._use_communication_streams = bool(use_communication_streams)
        self._timeout = check_timeout(timeout)
        #: If set, it is called, on any thread, with an error that is found between calls. The
        #: callee must then destroy the communicator, which otherwise aborts by itself.
        self.on_failure: Callable[[BaseException], None] | None = None
        if rank is not None:
            self.initialize(rank)

    def initialize(self, rank: int) -> None:
        rank = self._check_rank(rank, "rank")
        if self._rank is not None:
            if self._rank != rank:
                raise ValueError(f"this communicator has joined as rank {self._rank}, not {rank}")
            return
        if self._comm_id is None:
            raise ValueError(
                f"outside a graph, give every member the same comm_id, from one call of "
                f"{type(self).__name__}.generate_communicator_id()"
            )
        self.check_usable()
        self._join(rank)
        self._rank = rank

    @abstractmethod
    def _join(self, rank: int) -> None:
        """Gives up with ChannelClosedError once `abandoned` is set, where it can."""

    @classmethod
    def check_usable(cls) -> None:
        """Raise if this process cannot join a group, before its peers start to wait for it."""

    def check_array(self, array: Any) -> None:
        """Raise if this member cannot pass the array, before its peers start to wait for it."""

    def warm_up(self, pairs: Sequence[tuple[int, int]], collectives: bool) -> None:
        """Open the connections for these (sender, receiver) ranks. All members call it alike."""

    def allocate(self, like: Any, shape: Sequence[int]) -> Any:
        """Memory for a collective's result."""
        return ndarrays.empty_like(like, shape)

    def with_id(self: _Self, comm_id: Any, use_communication_streams: bool) -> _Self:
        """A copy for one launch of one graph, since an id serves once."""
        twin = copy.copy(self)
        twin._comm_id = comm_id
        twin._use_communication_streams |= use_communication_streams
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self._rank is not None:
            raise TypeError("a communicator that has joined its group cannot leave its process")
        return vars(self)

    def get_actor_handles(self) -> list[Any]:
        return list(self._actor_handles)

    def get_rank(self, actor: Any) -> int:
        try:
            return self._actor_handles.index(actor)
        except ValueError:
            raise ValueError(f"{actor} is not a member of this communicator") from None

    def get_self_rank(self) -> int | None:
        return self._rank

    def get_world_size(self) -> int:
        return self._world_size

    @property
    def recv_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @property
    def send_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _check_rank(self, rank: Any, name: str) -> int:
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} must be an integer, not {rank!r}")
        if not 0 <= rank < self._world_size:
            raise ValueError(f"{name} must be from 0 to {self._world_size - 1}, not {rank}")
        return operator.index(rank)

    def _check_peer(self, peer_rank: Any) -> int:
        peer = self._check_rank(peer_rank, "peer_rank")
        if peer == self._joined_rank():
            raise ValueError(f"rank {peer} cannot send to, or receive from, itself")
        return peer

    def _joined_rank(self) -> int:
        if self._rank is None:
            raise ChannelClosedError("this communicator has not joined its group; initialize it")
        return self._rank
