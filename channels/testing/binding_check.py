"""Holds the mocks' arguments to what CuPy's compiled functions accept."""

import ctypes
import operator
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

_POINTER_BITS = 8 * ctypes.sizeof(ctypes.c_void_p)
_RANGES = {
    "int": range(-(1 << 31), 1 << 31),
    "intptr_t": range(-(1 << _POINTER_BITS - 1), 1 << _POINTER_BITS - 1),
    "size_t": range(1 << _POINTER_BITS),
}


def as_c(kind: str, value: Any) -> int:
    """Raises TypeError or OverflowError, as a compiled function would."""
    number: int = operator.index(value)
    if number not in _RANGES[kind]:
        raise OverflowError(f"{number} does not fit a C {kind}")
    return number


@cache
def real_nccl() -> Any:
    """`cupy.cuda.nccl`, or None where CuPy or NCCL is missing."""
    with suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = import_module("cupy.cuda.nccl")
        return module if module.available else None
    return None


def check_with_real_nccl(method: str, *args: Any, **kwargs: Any) -> None:
    """Make the call on a real communicator that has no handle. CuPy converts the arguments, or
    raises TypeError or OverflowError; NCCL then refuses the handle before it does anything."""
    if (nccl := real_nccl()) is not None:
        hollow = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator)
        with suppress(nccl.NcclError):
            getattr(hollow, method)(*args, **kwargs)
