"""The numbers of a tree. They travel in the headers, and every member reduces them itself, with
Python's arithmetic, in which integers are exact."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .....channels import ReduceOp


def is_number(value: Any) -> bool:
    is_numeric = isinstance(value, (int, float, complex, np.number, np.bool_))
    return is_numeric and not isinstance(value, np.timedelta64)


def plain(number: Any) -> Any:
    """Of a class that every member can unpickle."""
    if isinstance(number, np.generic):
        return number.dtype.type(number)
    kinds: tuple[type, ...] = bool, int, float, complex
    return next(kind(number) for kind in kinds if isinstance(number, kind))


def reduce(numbers: Sequence[Any], op: ReduceOp) -> Any:
    """One from each member, or None. The result has the NumPy type that they share, if it fits."""
    brought = [number for number in numbers if number is not None]
    exact = [number.item() if isinstance(number, np.generic) else number for number in brought]
    try:
        result = _combine(exact, op, len(numbers))
    except OverflowError as error:
        raise ValueError(f"the {op.name} of the members' numbers overflows: {error}") from None
    kind = type(brought[0])
    if set(map(type, brought)) != {kind} or type(result) is not type(exact[0]):
        return result
    if issubclass(kind, np.integer) and not np.iinfo(kind).min <= result <= np.iinfo(kind).max:
        return result
    with np.errstate(all="ignore"):
        return kind(result)


def _combine(numbers: list[Any], op: ReduceOp, members: int) -> Any:
    if op is ReduceOp.SUM:
        return sum(numbers)
    if op is ReduceOp.AVG:
        return sum(numbers) / members
    if op is ReduceOp.PRODUCT:
        return math.prod(numbers)
    if any(isinstance(number, (complex, np.complexfloating)) for number in numbers):
        raise ValueError(f"{op.name} has no meaning for a complex number")
    nans = [number for number in numbers if number != number]  # as in arrays, a NaN wins
    return nans[0] if nans else (max if op is ReduceOp.MAX else min)(numbers)
