"""Copies between GPU tensors and messages, through pinned memory and on the current stream.

Neither direction waits for its copy. Where no pinned memory is left, a tensor takes torch's
blocking copy instead, which also holds back a host that is far ahead of its device.
"""

from typing import Any

import torch
from torch import Tensor

from .._native._core import copy_arrays, span_at
from ..accelerator import pinned

#: The types of device that are driven as CUDA is. "sim" is the test kit's.
CUDA_TYPES = ("cuda", "sim")


def download(tensor: Tensor, streams: set[Any]) -> Tensor:
    """A dense tensor's copy on the host, which is whole once `streams` have been waited for."""
    if not (size := tensor.nbytes) or (place := pinned.take(size)) is None:
        return tensor.cpu()
    streams.add(place.copy(place.bytes, _bytes_of(tensor)))
    memory = span_at(place.bytes.data_ptr(), size, place)
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided_(tensor.shape, tensor.stride())


def upload(
    device: torch.device,
    streams: set[Any] | None,
    memory: Any,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Tensor | None:
    """A dense tensor that is ready for the current stream, which is added to `streams`. None if it
    cannot come this way. `memory` is free as soon as this returns."""
    if device.type not in CUDA_TYPES or 0 in shape:
        return None
    # First, or pinning would make a CUDA context on the current GPU, which may be another.
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
    if (place := pinned.take(size := tensor.nbytes)) is None:
        return None
    copy_arrays(((span_at(place.bytes.data_ptr(), size, place), memory),))
    stream = place.copy(_bytes_of(tensor), place.bytes)
    if streams is not None:
        streams.add(stream)
    return tensor


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
