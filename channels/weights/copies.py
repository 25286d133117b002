"""Copies between a process's own tensors and segments.

Both directions return steps to call. For tensors in host memory each is a built-in, so that no
Python code, and hence no signal handler, need run between the first and the last.
"""

import operator
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._native._core import copy_arrays
from ..regions import Index
from . import devices
from .dtypes import Dtype, as_tensor, dtype_of
from .states import Local

Step: TypeAlias = Callable[[], object]


class Move(NamedTuple):
    local: Local
    #: Of that.
    part: Index
    #: That part in a segment, and what it stands for.
    stored: Any
    dtype: Dtype


def to_segment(moves: Iterable[Move]) -> list[Step]:
    plain, steps, staged = [], [], []
    for (data, own_dtype, raw, _), index, stored, dtype in moves:
        if raw is not None and own_dtype == dtype:
            plain.append((stored, raw[(*index, ...)]))
        elif not isinstance(data, np.ndarray) and not data.is_cpu:
            staged.append((data.detach()[index], stored, dtype))
        elif not isinstance(data, np.ndarray):
            steps.append(partial(as_tensor(stored, dtype).copy_, data.detach()[index]))
        elif dtype.is_in_numpy:
            steps.append(partial(operator.setitem, stored, ..., data))
        else:
            steps.append(partial(_cast_in_torch, stored, dtype, data))
    return [*devices.steps(staged, devices.download), partial(copy_arrays, tuple(plain)), *steps]


def _cast_in_torch(stored: Any, dtype: Dtype, array: Any) -> None:
    own = np.array(array, array.dtype.name)  # torch takes no read-only, reversed or swapped array
    as_tensor(stored, dtype).copy_(as_tensor(own, dtype_of(own.dtype)))


def from_segments(moves: Iterable[Move]) -> list[Step]:
    """Whatever can fail does so now, and not in a step."""
    plain, steps, staged = [], [], []
    for (data, own_dtype, raw, _), index, stored, dtype in moves:
        if raw is not None and own_dtype == dtype:
            plain.append((raw[(*index, ...)], stored))
        elif isinstance(data, np.ndarray):
            source = stored if dtype.is_in_numpy else as_tensor(stored, dtype).float().numpy()
            source = source.astype(data.dtype, copy=False)  # it may warn, or raise, of overflow
            steps.append(partial(operator.setitem, data, (*index, ...), source))
        else:
            _check_cast(dtype.in_torch, data.dtype)
            target = _writable(data.detach())[index]
            if data.is_cpu:
                steps.append(partial(target.copy_, as_tensor(stored, dtype)))
            else:
                staged.append((target, stored, dtype))
    return [*devices.steps(staged, devices.upload), partial(copy_arrays, tuple(plain)), *steps]


@cache
def _check_cast(source: Any, target: Any) -> None:
    empty = partial(import_module("torch").empty, 1, device="cpu")
    empty(dtype=target).copy_(empty(dtype=source))


def _writable(tensor: Any) -> Any:
    """torch lets a tensor that was made in inference mode be changed only in that mode."""
    if not tensor.is_inference():
        return tensor
    alias = import_module("torch").empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
