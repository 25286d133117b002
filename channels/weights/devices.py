"""Copies between an accelerator and segments, through two blocks of the pinned memory.

While the device copies to or from one block, the processor fills or empties the other. The copies
go on the caller's current stream, after the work that is queued there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._native._core import copy_arrays
from ..accelerator import pinned
from ..accelerator.context import device_module
from ..accelerator.pinned import BLOCK_BYTES
from ..regions import as_index, share_out, whole
from .dtypes import Dtype
from .layouts import aligned

#: A tensor on a device, its place in a segment, and the dtype that it has there.
Staged: TypeAlias = tuple[Any, Any, Dtype]


class _Batch(NamedTuple):
    """What one block takes at a time."""

    #: Each tensor on the device with its place in the block.
    on_device: list[tuple[Any, Any]]
    #: Each place in the block with its place in the segment.
    on_host: list[tuple[Any, Any]]
    copied: Any
    #: Keeps others from the block.
    holder: pinned.Place | None


def steps(moves: list[Staged], copy: Callable[..., None]) -> list[Callable[[], None]]:
    by_device: dict[Any, list[Staged]] = defaultdict(list)
    for move in moves:
        by_device[move[0].device] += _cut(*move)
    return [partial(copy, device, _batches(device, own)) for device, own in by_device.items()]


def _cut(tensor: Any, stored: Any, dtype: Dtype) -> Iterator[Staged]:
    if stored.nbytes <= BLOCK_BYTES:
        yield tensor, stored, dtype
        return
    for region in share_out(whole(stored.shape), -(-stored.nbytes // BLOCK_BYTES)):
        yield from _cut(tensor[as_index(region)], stored[as_index(region)], dtype)


def _batches(device: Any, moves: list[Staged]) -> list[_Batch]:
    module = device_module(device.type)
    size = min(BLOCK_BYTES, sum(aligned(stored.nbytes) for _, stored, _ in moves))
    blocks: list[tuple[Any, pinned.Place | None]] = []
    batches: list[_Batch] = []
    used = size
    for tensor, stored, dtype in moves:
        if used + stored.nbytes > size:
            if len(blocks) < 2:
                blocks.append(_block(size))
            block, holder = blocks[len(batches) % 2]
            batches.append(_Batch([], [], module.Event(), holder))
            used = 0
        place = block[used : used + stored.nbytes]
        batches[-1].on_device.append((tensor, place.view(dtype.in_torch).view(stored.shape)))
        batches[-1].on_host.append((np.ndarray(stored.shape, stored.dtype, place.numpy()), stored))
        used += aligned(stored.nbytes)
    return batches


def _block(size: int) -> tuple[Any, pinned.Place | None]:
    """With ordinary memory the same copies are right, but the host may wait for each."""
    if (place := pinned.take(size)) is not None:
        return place.bytes, place
    torch = import_module("torch")
    return torch.empty(size, dtype=torch.uint8, device="cpu"), None


def download(device: Any, batches: list[_Batch]) -> None:
    stream = device_module(device.type).current_stream(device)
    try:
        for batch, before in zip([*batches, None], [None, *batches], strict=True):
            if batch is not None:
                for tensor, place in batch.on_device:
                    place.copy_(tensor, non_blocking=True)
                batch.copied.record(stream)
            if before is not None:
                before.copied.synchronize()
                copy_arrays(tuple((stored, place) for place, stored in before.on_host))
    except BaseException:
        stream.synchronize()  # before others get the blocks
        raise


def upload(device: Any, batches: list[_Batch]) -> None:
    """When it returns, the weights are there for any stream. It may be repeated."""
    stream = device_module(device.type).current_stream(device)
    try:
        for number, batch in enumerate(batches):
            if number >= 2:
                batches[number - 2].copied.synchronize()
            copy_arrays(tuple(batch.on_host))
            for tensor, place in batch.on_device:
                tensor.copy_(place, non_blocking=True)
            batch.copied.record(stream)
    finally:
        stream.synchronize()
