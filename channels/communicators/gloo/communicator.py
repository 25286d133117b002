"""A communicator for processes on any hosts, over torch's Gloo."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ...platform.store import Store
from ..base import TorchTensorAllocator
from ..host.buffers import Output, read
from ..host.communicator import HostCommunicator
from . import algorithms as algorithms
from .group import Group
from .join import distributed, join, new_id
from .link import NOTHING
from .messages import Messenger

__all__ = ["GlooCommunicator"]

#: A member has a socket and a thread for each peer.
MAX_WORLD_SIZE = 1024


class GlooCommunicator(HostCommunicator):
    """Carries torch, NumPy and CuPy arrays; those on a device pass through the host. Results are
    those of CPUCommunicator. The traffic is neither encrypted nor authenticated.

    `send` takes a snapshot, and waits only when the peer is far behind. Every collective waits
    for all members, and reduces in rank order.

    A call that times out leaves its buffers alone, and can be repeated. So can a collective or a
    `recv` that is interrupted, though its result may have been written. If a member follows such
    a collective with a different one, or with different elements, the first counts as made, and
    fails with ChannelError on those who have not finished it.

    Outside a graph, pickle one `GlooCommunicator(world_size)` to each process and `initialize` it.
    The members meet in `store`: by default Ray's, or without Ray one that serves this machine.
    """

    _max_world_size = MAX_WORLD_SIZE
    _algorithms = algorithms
    _group: Group | None = None

    def __init__(self, *args: Any, store: Store | None = None, **kwargs: Any) -> None:
        if store is not None and not all(hasattr(store, it) for it in Store.__abstractmethods__):
            raise TypeError(f"store must have set, get, delete and keys, and is {store!r}")
        self._store = store
        super().__init__(*args, **kwargs)

    @classmethod
    def generate_communicator_id(cls) -> str:
        return new_id()

    @classmethod
    def check_usable(cls) -> None:
        distributed()

    def _join(self, rank: int) -> None:
        group = Group(rank, self._world_size)
        group.on_death = self._death_reporter()
        try:
            join(group, self._comm_id, self._store, self._timeout, self._stop_check())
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

    def has_left(self, rank: int) -> bool:
        """Whether that peer has said that it makes no more calls."""
        return self._group is not None and self._group.peers[rank].cause is not None

    def recv(
        self,
        shape: Sequence[int],
        dtype: Any,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> Any:
        array = super().recv(shape, dtype, peer_rank, allocator)
        self._peers.use_up(self._check_peer(peer_rank))
        return array

    def _run(
        self,
        words: bytes,
        algorithm: Callable[..., None],
        send_buf: Any,
        source: Any,
        output: Output | None,
        *options: Any,
    ) -> None:
        peers, target = self._messenger(), None if output is None else output.elements
        source = NOTHING.view(target.dtype) if source is None and target is not None else source

        def compute(snapshot: Any) -> None:
            algorithm(peers, snapshot, target, *options)
            if output is not None:
                output.finish()

        peers.run(words, source, compute, partial(_restore, send_buf))


def _restore(send_buf: Any, before: Any) -> None:
    """Put back elements that a result has overwritten. A repeat of the call would otherwise count
    as a new one, and be paired with the peers' next."""
    if len(before) and not np.array_equal(before, read(send_buf)[0].view(np.uint8)):
        with suppress(ValueError):  # NumPy may refuse
            if isinstance(send_buf, np.ndarray) and not send_buf.flags.writeable:
                send_buf = send_buf.view()
                send_buf.flags.writeable = True
            Output(send_buf, "send_buf").fill(before)
