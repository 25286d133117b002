"""The ways to make a distributed array."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...channels.regions import ONLY
from ..backends import as_host_array, check_dtype
from ..kernels import Call, OfPosition
from ..modes import PROD, REPLICA, SUM, Mode, check_mode
from ..plan import placement
from ..plan.layout import Layout
from ..plan.tracer import Tracer
from ..run.eager import perform
from . import operations
from .array import DistributedArray, unwrap
from .index_maps import check_shape, layout_of


def distributed_array(
    array: Any, index_map: Mapping[Any, Any], mode: Any = REPLICA
) -> DistributedArray:
    """Copies an array onto devices. `index_map` gives each device an index, or a list of them.

    A device is an actor's handle, or an integer for a worker that the library starts. Chunks may
    overlap and be strided, but must leave no gap."""
    is_ours = isinstance(array, (DistributedArray, Tracer))
    values = unwrap(array) if is_ours else as_host_array(array)
    mode = check_mode(mode, values.dtype)
    if isinstance(array, DistributedArray) and array.mode is mode:
        return DistributedArray(array._chunked).reshard(index_map)
    layout = layout_of(index_map, values.shape)
    owned = layout.firsts if mode in (SUM, PROD) else None
    return DistributedArray(perform(placement.place, values, layout, mode, owned))


def full(
    shape: Any,
    fill_value: Any,
    index_map: Mapping[Any, Any],
    dtype: Any = None,
    mode: Any = REPLICA,
) -> DistributedArray:
    """Made on the devices, as are the arrays of the functions below."""
    value, lengths = unwrap(fill_value), check_shape(shape)
    dtype = check_dtype(np.asarray(operations.sample_of(value)).dtype if dtype is None else dtype)
    mode = check_mode(mode, dtype)
    return filled(layout_of(index_map, lengths), value, dtype, mode)


def filled(
    layout: Layout, value: Any, dtype: np.dtype[Any], mode: Mode = REPLICA
) -> DistributedArray:
    result = perform(placement.allocate, layout, dtype, mode)
    operations.assign(result, value)
    return DistributedArray(result)


def zeros(
    shape: Any, index_map: Mapping[Any, Any], dtype: Any = float, mode: Any = REPLICA
) -> DistributedArray:
    return full(shape, np.zeros((), check_dtype(dtype)), index_map, dtype, mode)


def ones(
    shape: Any, index_map: Mapping[Any, Any], dtype: Any = float, mode: Any = REPLICA
) -> DistributedArray:
    return full(shape, np.ones((), check_dtype(dtype)), index_map, dtype, mode)


def from_function(
    function: Callable[..., Any],
    shape: Any,
    index_map: Mapping[Any, Any],
    dtype: Any = None,
    mode: Any = REPLICA,
) -> DistributedArray:
    """Element (i, j) is `function(i, j)`, which gets integer arrays that broadcast together.

    Without a `dtype`, it is first called once for the index 0, to learn it."""
    if not callable(function):
        raise TypeError(f"the function must be callable, not {function!r}")
    layout, kernel = layout_of(index_map, check_shape(shape)), OfPosition(function)
    if dtype is None:
        dtype = operations.probe(layout.devices[0], kernel, [ONLY] * len(layout.shape))[0]
    dtype = check_dtype(dtype)
    mode = check_mode(mode, dtype)
    return DistributedArray(perform(placement.from_function, kernel, layout, dtype, mode))


def from_chunks(
    supplier: Any,
    shape: Any,
    index_map: Mapping[Any, Any],
    dtype: Any = float,
    mode: Any = REPLICA,
    *,
    args: tuple[Any, ...] = (),
) -> DistributedArray:
    """Each chunk is a copy of `supplier(index, *args)`, called in its actor. `supplier` is the
    name of the actor's method, or a function, and `index` has a slice for each axis.

    Where chunks overlap in REPLICA, all get the values of the first in `index_map`. In other
    modes they are taken as they are, so in SUM they add up."""
    call, dtype = Call(supplier, tuple(args), {}), check_dtype(dtype)
    mode = check_mode(mode, dtype)
    layout = layout_of(index_map, check_shape(shape))
    return DistributedArray(perform(placement.from_chunks, call, layout, dtype, mode))
