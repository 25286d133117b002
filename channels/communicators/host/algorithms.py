"""The collectives of a host group, as rounds of pieces of flat NumPy arrays.

Pieces are small enough to stay in cache from one member's copy to the next one's read, and they
bound the shared memory in use. Each round sends its part of `source` before it writes the same
part of `target`, so the two may be one. There is always a first round, to compare the calls.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from .messenger import Messenger
from .reduce import Reducer

__all__ = [
    "allgather",
    "alltoall",
    "broadcast",
    "is_direct",
    "piece_length",
    "reduce",
    "reducescatter",
]

_PIECE_BYTES = 256 << 10
#: What a member sends in one round, to all its peers together.
_ROUND_BYTES = 1 << 20
#: A round over a network costs far more, so its pieces are this many times larger.
_NETWORK_FACTOR = 16
#: Up to this much in all, sending whole arrays is quicker than a second round. They fit
#: in one piece.
_DIRECT_BYTES = 128 << 10


def piece_length(peers: Messenger, itemsize: int) -> int:
    piece_bytes = min(_PIECE_BYTES, _ROUND_BYTES // peers.size)
    piece_bytes *= _NETWORK_FACTOR if peers.uses_network else 1
    return max(1, piece_bytes // itemsize)


def _slices(peers: Messenger, array: Any, count: int, pieces: int = 1) -> Iterator[slice]:
    """They cover `count` elements, with this many pieces in each."""
    step = pieces * piece_length(peers, array.itemsize)
    return (slice(start, start + step) for start in range(0, count or 1, step))


def _split(array: Any, parts: int) -> list[Any]:
    edges = (len(array) * part // parts for part in range(parts + 1))
    return [array[start:stop] for start, stop in pairwise(edges)]


def is_direct(peers: Messenger, size: int) -> bool:
    """With two members, sharing out the work would move just as many bytes."""
    return peers.size <= 2 or size * peers.size <= _DIRECT_BYTES


def _only_to(peers: Messenger, root: int | None, piece: Any) -> list[Any]:
    if root is None:
        return [piece] * peers.size
    return [piece if rank == root else b"" for rank in range(peers.size)]


def reduce(peers: Messenger, source: Any, target: Any, reducer: Reducer, root: int | None) -> None:
    """To all members if there is no root. Those who get nothing have no target."""
    dtype = source.dtype
    if is_direct(peers, source.nbytes):
        for part in _slices(peers, source, len(source)):
            pieces = peers.swap(_only_to(peers, root, source[part]), dtype)
            if target is not None:
                reducer(target[part], pieces)
            del pieces  # so that the peers can use the same memory again
    else:
        for part in _slices(peers, source, len(source), peers.size):
            _reduce_shared(
                peers, source[part], target if target is None else target[part], reducer, root
            )


def _reduce_shared(
    peers: Messenger, source: Any, target: Any, reducer: Reducer, root: int | None
) -> None:
    """Each member reduces one share, and then the shares are gathered."""
    pieces = peers.swap(_split(source, peers.size), source.dtype)
    shares = [] if target is None else _split(target, peers.size)
    # What came from a peer is this member's own memory.
    own = shares[peers.rank] if shares else pieces[peers.rank - 1]
    reducer(own, pieces)
    pieces = peers.swap(_only_to(peers, root, own), source.dtype)
    for rank, share in enumerate(shares):
        if rank != peers.rank:
            share[...] = pieces[rank]


def reducescatter(peers: Messenger, source: Any, target: Any, reducer: Reducer) -> None:
    rows = source.reshape(peers.size, len(target))
    for part in _slices(peers, source, len(target)):
        reducer(target[part], peers.swap(list(rows[:, part]), source.dtype))


def allgather(peers: Messenger, source: Any, target: Any) -> None:
    rows = target.reshape(peers.size, len(source))
    for part in _slices(peers, source, len(source)):
        _place(peers, rows[:, part], peers.swap([source[part]] * peers.size, source.dtype))


def alltoall(peers: Messenger, source: Any, target: Any) -> None:
    shape = peers.size, len(source) // peers.size
    outgoing, incoming = source.reshape(shape), target.reshape(shape)
    for part in _slices(peers, source, shape[1]):
        _place(peers, incoming[:, part], peers.swap(list(outgoing[:, part]), source.dtype))


def _place(peers: Messenger, rows: Any, pieces: list[Any]) -> None:
    """This member's own comes first, because it may lie where another's belongs."""
    for step in range(peers.size):
        rows[peers.rank - step][...] = pieces[peers.rank - step]


def broadcast(peers: Messenger, source: Any, target: Any, root: int) -> None:
    """Only the root has a source."""
    size, dtype = peers.size, target.dtype
    if is_direct(peers, target.nbytes):
        for part in _slices(peers, target, len(target)):
            piece = b"" if source is None else source[part]
            target[part] = peers.swap([piece] * size, dtype)[root]
        return
    # The root deals out shares, which the others pass on, so that it does not copy for them all.
    for part in _slices(peers, target, len(target), size):
        dealt = [b""] * size if source is None else _split(source[part], size)
        own = peers.swap(dealt, dtype)[root]
        pieces = peers.swap([b"" if rank == root else own for rank in range(size)], dtype)
        if source is not None:
            target[part] = source[part]
        else:
            _place(peers, _split(target[part], size), pieces)
