"""Makes NCCL open its connections, which it otherwise does inside the first call that needs each.

Such a call blocks its thread until the peers have made theirs. NCCL has a connection for each
direction between two ranks, and a set for each algorithm, which it chooses by a call's size.
"""

from collections.abc import Sequence
from typing import Any

from ...platform.reduce_op import ReduceOp
from .calls import Call
from .device import Side

#: Only rings, which a broadcast opens, are first chosen above this size.
LARGEST_BYTES = 64 << 20
_SMALLEST_BYTES, _FACTOR = 1 << 10, 4
#: NVLink SHARP is never chosen for some other types.
_DTYPE, _ITEMSIZE = "float32", 4


def scratch(side: Side, size: int, collectives: bool) -> Any:
    """Memory for all the calls. What it holds does not matter."""
    return side.empty((LARGEST_BYTES // _ITEMSIZE * collectives + 2 * size,), _DTYPE)


def open_pairs(call: Call, memory: Any, rank: int, pairs: Sequence[tuple[int, int]]) -> None:
    sends = [(memory[2 * b : 2 * b + 1], b) for a, b in pairs if a == rank != b]
    receives = [(memory[2 * a + 1 : 2 * a + 2], a) for a, b in pairs if b == rank != a]
    call.exchange(sends, receives)


def open_algorithms(call: Call, memory: Any, rank: int, size: int) -> None:
    call.broadcast(memory[:1], memory[:1], 0)
    nbytes = _SMALLEST_BYTES
    while nbytes <= LARGEST_BYTES:
        length = -(-nbytes // (_ITEMSIZE * size))
        whole, own = memory[: length * size], memory[length * rank : length * (rank + 1)]
        call.reduce("allReduce", whole, whole, ReduceOp.SUM)
        call.reduce("reduceScatter", whole, own, ReduceOp.SUM)
        call.allgather(own, whole)
        nbytes *= _FACTOR
