"""Dtypes by name, whichever library has them. NumPy stores those that it lacks as integers."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

_IN_NUMPY = {np.dtype(code).name for code in "?bhiqBHIQefdgFDG"}


class Dtype(NamedTuple):
    name: str
    itemsize: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_in_numpy(self) -> bool:
        return self.name in _IN_NUMPY

    @property
    def storage(self) -> str:
        return self.name if self.is_in_numpy else f"i{self.itemsize}"

    @property
    def in_torch(self) -> Any:
        if (dtype := getattr(import_module("torch"), self.name, None)) is None:
            raise TypeError(f"this release of torch has no {self.name}")
        return dtype


@cache
def dtype_of(dtype: Any) -> Dtype:
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return Dtype(name, dtype.itemsize)


def check_float(dtype: Any) -> Dtype:
    """For `publish(dtype=)`."""
    found = dtype
    if isinstance(dtype, str) and dtype.removeprefix("torch.").startswith(("bfloat", "float8_")):
        found = getattr(import_module("torch"), dtype.removeprefix("torch."), None)
    elif type(dtype).__module__ != "torch":
        try:
            found = np.dtype(dtype.removeprefix("torch.") if isinstance(dtype, str) else dtype)
        except (TypeError, ValueError):
            found = None
    if not (hasattr(found, "itemsize") and dtype_of(found).is_float):
        raise TypeError(f"dtype must be a floating-point dtype of torch or NumPy, not {dtype!r}")
    return dtype_of(found)


def as_tensor(array: Any, dtype: Dtype) -> Any:
    """It shares the memory of `array`, which has the dtype's storage."""
    tensor = import_module("torch").from_numpy(array)
    return tensor if dtype.is_in_numpy else tensor.view(dtype.in_torch)
