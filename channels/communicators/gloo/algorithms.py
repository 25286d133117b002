"""The collectives of a Gloo group, on flat NumPy arrays.

A round trip between hosts is dear, so arrays go whole, in at most two steps. `source` is a
snapshot, and `target` is written only after the last step, so a call that fails leaves it alone.
"""

from typing import Any

import numpy as np

from ..host.reduce import Reducer
from .link import NOTHING
from .messages import Messenger

__all__ = ["allgather", "alltoall", "broadcast", "reduce", "reducescatter"]

#: Up to this much in all, sending whole arrays is quicker than a second step.
_DIRECT_BYTES = 256 << 10


def _is_direct(peers: Messenger, array: Any) -> bool:
    """With two members, sharing out the work would move just as many bytes."""
    return peers.size <= 2 or array.nbytes * peers.size <= _DIRECT_BYTES


def _only_to(peers: Messenger, root: int | None, piece: Any) -> list[Any]:
    return [piece if root in (None, rank) else NOTHING for rank in range(peers.size)]


def reduce(peers: Messenger, source: Any, target: Any, reducer: Reducer, root: int | None) -> None:
    """To all members if there is no root. Those who get nothing have no target."""
    if _is_direct(peers, source):
        pieces = peers.swap(_only_to(peers, root, source), source.dtype)
        if target is not None:
            reducer(target, pieces)
        return
    pieces = peers.swap(np.array_split(source, peers.size), source.dtype)
    share = peers.scratch(len(pieces[0]), source.dtype)
    reducer(share, pieces)
    shares = peers.swap(_only_to(peers, root, share), source.dtype)
    if target is not None:
        np.concatenate(shares, out=target)


def reducescatter(peers: Messenger, source: Any, target: Any, reducer: Reducer) -> None:
    reducer(target, peers.swap(list(source.reshape(peers.size, len(target))), source.dtype))


def allgather(peers: Messenger, source: Any, target: Any) -> None:
    np.concatenate(peers.swap([source] * peers.size, source.dtype), out=target)


def alltoall(peers: Messenger, source: Any, target: Any) -> None:
    rows = source.reshape(peers.size, len(source) // peers.size)
    np.concatenate(peers.swap(list(rows), source.dtype), out=target)


def broadcast(peers: Messenger, source: Any, target: Any, root: int) -> None:
    """Only the root's source has elements."""
    size, dtype = peers.size, target.dtype
    if _is_direct(peers, target):
        target[...] = peers.swap([source] * size, dtype)[root]
        return
    # The root deals out shares, which the others pass on, so that its link does not carry it all.
    own = peers.swap(np.array_split(source, size), dtype)[root]
    shares = peers.swap([NOTHING if rank == root else own for rank in range(size)], dtype)
    np.concatenate([source] if peers.rank == root else shares, out=target)
