"""Marks a method or function that takes many calls at once."""

import inspect
import math
import numbers
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar

from ...channels.arguments import FOREVER, check_count

_MARK = "__tensorwire_batching__"
#: What a new function object does not get from its code.
_ATTRIBUTES = ("__module__", "__qualname__", "__doc__", "__kwdefaults__")
#: A larger one, such as `sys.maxsize`, means the same. Limits are multiples of it.
_MAX_SIZE = 2**48

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Batching:
    max_size: int
    max_wait: float
    size: Callable[..., float] | None
    key: Callable[..., Hashable] | None
    is_generator: bool


def batched(
    max_size: int,
    max_wait: float = 0.0,
    size: Callable[..., float] | None = None,
    key: Callable[..., Hashable] | None = None,
) -> Callable[[_Function], _Function]:
    """In a compiled graph, run this method or function once for all the calls that are waiting.

    Each argument is then a list with an entry for each call, and it returns a list as long. An
    exception in that list fails its own execution. A direct or `.remote()` call passes the lists.

    A call counts 1 toward `max_size`, or `size(*args)`. Only calls with equal `key(*args)` share a
    batch. A batch that is not full waits up to `max_wait` seconds for more calls.
    """
    if callable(max_size):
        raise TypeError("batched needs its arguments, as in @batched(max_size=16)")
    max_size = min(check_count(max_size, "max_size"), _MAX_SIZE)
    if isinstance(max_wait, bool) or not isinstance(max_wait, numbers.Real):
        raise TypeError(f"max_wait must be a number of seconds, not {max_wait!r}")
    if not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait must be finite, and 0 or more, not {max_wait!r}")
    max_wait = float(min(max_wait, FOREVER))
    for name, given in (("size", size), ("key", key)):
        if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
            raise TypeError(f"{name} must be a sync function of one call's arguments: {given!r}")

    def mark(function: Any) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(mark(function.__func__))
        if not isinstance(function, FunctionType):
            raise TypeError(
                f"@batched goes on a `def`, and below @ray.remote, but was given {function!r}"
            )
        body = inspect.unwrap(function)
        is_generator = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
        marked = _copy(function)
        setattr(marked, _MARK, Batching(max_size, max_wait, size, key, is_generator))
        return marked

    return mark


def _copy(function: FunctionType) -> FunctionType:
    """The original may be in use unbatched. A wrapper would hide whether it is async."""
    own = function.__code__, function.__globals__, function.__name__, function.__defaults__
    copy = FunctionType(*own, function.__closure__)
    # From Python 3.14, reading the annotations evaluates them, and their names may not exist yet.
    annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"
    for name in (*_ATTRIBUTES, annotations):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def batching_of(function: Any) -> Batching | None:
    """Under any decorators."""
    marked = inspect.unwrap(function, stop=lambda layer: hasattr(layer, _MARK))
    found = getattr(marked, _MARK, None)
    return found if isinstance(found, Batching) else None
