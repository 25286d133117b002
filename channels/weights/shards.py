"""Where a process's piece of a tensor lies in the whole."""

import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any

from ..regions import Region, Shape, describe


class Shard:
    """The block `local` of a tensor whose whole shape is `shape`. It begins at `offset`.

    Shard(weight, offset=(0, 384 * rank), shape=(768, 768))    # 384 of the columns
    """

    __slots__ = ("local", "offset", "shape")

    def __init__(self, local: Any, offset: Sequence[int], shape: Sequence[int]) -> None:
        if not hasattr(local, "shape") or is_dtensor(local):
            raise TypeError(f"a Shard holds a tensor or NumPy array, not a {type(local).__name__}")
        self.local = local
        self.offset, self.shape = _indexes(offset, "offset"), _indexes(shape, "shape")
        if not len(local.shape) == len(self.offset) == len(self.shape):
            raise ValueError(
                f"a Shard of shape {tuple(local.shape)} needs one number for each axis in its "
                f"offset {self.offset} and in the whole shape {self.shape}"
            )
        if any(axis.stop > length for axis, length in zip(self.region, self.shape, strict=True)):
            raise ValueError(
                f"a Shard of shape {tuple(local.shape)} at {self.offset} does not fit in the "
                f"whole shape {self.shape}"
            )

    @property
    def region(self) -> Region:
        ends = map(operator.add, self.offset, self.local.shape)
        return tuple(map(range, self.offset, ends))

    def __repr__(self) -> str:
        return f"Shard({describe(self.region) if all(self.region) else 'empty'} of {self.shape})"


def _indexes(value: Any, name: str) -> Shape:
    try:
        numbers = tuple(map(operator.index, value if hasattr(value, "__iter__") else [value]))
    except TypeError:
        raise TypeError(f"a Shard's {name} must be integers, not {value!r}") from None
    if min(numbers, default=0) < 0:
        raise ValueError(f"a Shard's {name} cannot be negative: {numbers}")
    return numbers


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "placements") and hasattr(value, "to_local")


def shards_of(name: str, dtensor: Any) -> Iterator[Shard]:
    """The blocks that this process has. There are several if FSDP has sharded a sharded axis."""
    mesh, shape = dtensor.device_mesh, tuple(dtensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        return
    axes = [[range(length)] for length in shape]
    for placement, count, own in zip(dtensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(
                f"the DTensor {name!r} has the placement {placement!r}, so no process has its "
                "values yet; redistribute it first"
            )
        stripes, runs = int(getattr(placement, "split_factor", 1)), axes[placement.dim]
        cut = (_chunk(_chunk(runs, stripes, stripe), count, own) for stripe in range(stripes))
        axes[placement.dim] = [run for part in cut for run in part]
    local, expected = dtensor.to_local().detach(), tuple(sum(map(len, runs)) for runs in axes)
    if tuple(local.shape) != expected and (local.numel() or all(expected)):
        raise ValueError(
            f"the DTensor {name!r} has the local shape {tuple(local.shape)}, and its placements "
            f"give {expected}; describe it with Shard"
        )
    placed = [list(zip(runs, accumulate(map(len, runs)), strict=True)) for runs in axes]
    for block in product(*placed) if local.numel() else ():
        index = tuple(slice(end - len(run), end) for run, end in block)
        yield Shard(local[index], [run.start for run, _ in block], shape)


def _chunk(runs: list[range], count: int, number: int) -> list[range]:
    """As `torch.chunk` cuts the runs when they are laid end to end. It may give nothing."""
    size = -(-sum(map(len, runs)) // count)
    start, taken = number * size, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]
