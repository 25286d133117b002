"""A communicator for the processes of one host, on shared memory."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from numpy import may_share_memory

from ...platform.reduce_op import ReduceOp
from .. import ndarrays
from ..host import algorithms as algorithms
from ..host.buffers import Output, in_place, wrap
from ..host.communicator import HostCommunicator, reduction_call
from ..host.pool import HostPool
from .group import Group
from .join import join, new_id
from .messages import Messenger

__all__ = ["CPUCommunicator"]

MAX_WORLD_SIZE = 256
#: Below this, malloc reuses memory well enough.
_POOLED_BYTES = 1 << 20


class CPUCommunicator(HostCommunicator):
    """Carries torch, NumPy and CuPy arrays; those on a device pass through the host.

    `send` takes a snapshot, and waits only when the peer is far behind. Every collective waits
    for all members, and reduces in rank order. A collective that fails still counts as made, and
    leaves `recv_buf` undefined; the members can go on to their next one together.

    Outside a graph, pickle one `CPUCommunicator(world_size)` to each process and `initialize` it.
    """

    #: With no allocator, `recv` gives the shared memory itself, which saves a copy.
    _hands_over_memory = True
    _max_world_size = MAX_WORLD_SIZE
    _algorithms = algorithms
    _group: Group | None = None
    _pool: HostPool | None = None

    @classmethod
    def generate_communicator_id(cls) -> str:
        """It holds the secret that lets a process into the group."""
        return new_id()

    def _join(self, rank: int) -> None:
        group, pool = Group(rank, self._world_size), HostPool()
        try:
            join(group, self._comm_id, self._timeout, self._stop_check())
            group.on_death, group.on_tick = self._death_reporter(), pool.trim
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

    def allocate(self, like: Any, shape: Sequence[int]) -> Any:
        size = math.prod(shape) * like.itemsize
        is_pooled = size >= _POOLED_BYTES and ndarrays.device_of(like) == "cpu"
        if not is_pooled or self._pool is None or self._is_destroyed:
            return super().allocate(like, shape)
        library, dtype = ndarrays.library_of(like), ndarrays.dtype_name(like.dtype)
        return wrap(self._pool.take(size), library, tuple(shape), dtype)

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        if not self._allreduce_at_once(send_buf, recv_buf, op):
            super().allreduce(send_buf, recv_buf, op)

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
        call, reducer = reduction_call("allreduce", output[1], len(target), op)
        made = peers.calls
        try:
            peers.begin(call)
            reducer(target, peers.swap([source] * peers.size, source.dtype))
        except BaseException as error:
            if peers.calls != made:
                peers.give_up(error)
            raise
        return True

    def _run(
        self,
        words: bytes,
        algorithm: Callable[..., None],
        send_buf: Any,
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
            peers.begin(words)
            algorithm(peers, source, target, *options)
        except BaseException as error:
            if peers.calls != made:
                peers.give_up(error)
            raise
        if output is not None:
            output.finish()


def _release(group: Group, pool: HostPool) -> None:
    group.leave()
    pool.close()
