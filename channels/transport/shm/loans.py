"""Arrays that are born in shared memory, so that sending them copies nothing."""

import math
import operator
from collections.abc import Iterable
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from ..._native._core import LEASE_MIN_BYTES, Arena, RingClosed

__all__ = ["shared_empty"]

#: The arena that the running step's results are written to.
lender: ContextVar[Arena | None] = ContextVar("lender", default=None)


def shared_empty(shape: int | Iterable[int], dtype: Any = float) -> Any:
    """An uninitialised CPU tensor for a torch dtype, and otherwise a NumPy array.

    Made in a graph's step and returned, it reaches readers on that host with no copy. If the actor
    keeps it, or a view of it, it is copied like any other. Anywhere else it is an ordinary
    buffer."""
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them, not {shape!r}") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape cannot have a negative length, and is {lengths}")
    if type(dtype).__module__ == "torch":
        torch = import_module("torch")
        memory = _borrow(math.prod(lengths) * dtype.itemsize)
        if memory is None:
            return torch.empty(lengths, dtype=dtype, device="cpu")
        tensor = torch.frombuffer(memory, dtype=dtype)
        return tensor if len(lengths) == 1 else tensor.resize_(lengths)  # a view has a base
    numpy = import_module("numpy")
    dtype = numpy.dtype(dtype)
    memory = None if dtype.hasobject else _borrow(math.prod(lengths) * dtype.itemsize)
    return numpy.empty(lengths, dtype) if memory is None else numpy.ndarray(lengths, dtype, memory)


def _borrow(size: int) -> Any:
    """A small one is quicker to copy."""
    arena = lender.get()
    if arena is None or size < LEASE_MIN_BYTES:
        return None
    try:
        return arena.lend(size)
    except RingClosed:
        return None
