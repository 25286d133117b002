"""NumPy's functions for distributed arrays, with NumPy's argument names."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import check_dtype
from . import operations
from .array import DistributedArray, DistributedScalar, unsupported, unwrap, unwrap_out, wrap
from .creation import filled
from .index_maps import check_axes

_functions = DistributedArray._functions


def _implements(*functions: Any) -> Callable[[Any], Any]:
    def register(implementation: Any) -> Any:
        _functions.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _distributed(value: Any) -> DistributedArray:
    if not isinstance(value, DistributedArray):
        raise TypeError(
            f"the first argument must be a distributed array, not {type(value).__name__}"
        )
    return value


def _as_method(name: str) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: getattr(_distributed(a), name)(*args, **kwargs)


for _name in ("sum", "prod", "mean", "min", "max", "all", "any", "astype"):
    if hasattr(np, _name):
        _functions[getattr(np, _name)] = _as_method(_name)
_functions.update({np.amin: _as_method("min"), np.amax: _as_method("max")})


@_implements(np.copy)
def _copy(a: Any, order: Any = None, subok: bool = False) -> DistributedArray:
    """An array, even of a scalar."""
    return DistributedArray(_distributed(a)._chunked).copy()


def _of_description(function: Any) -> Callable[..., Any]:
    """For a function that looks only at shapes and dtypes."""

    def blank(one: Any) -> Any:
        is_ours = isinstance(one, DistributedArray)
        return np.broadcast_to(np.zeros((), one.dtype), one.shape) if is_ours else one

    return lambda *args, **kwargs: function(
        *map(blank, args), **{name: blank(one) for name, one in kwargs.items()}
    )


for _function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    _functions[_function] = _of_description(_function)


def _elementwise(function: Any, *operands: Any, out: Any = None, **options: Any) -> Any:
    target = unwrap_out(out)
    if not any(isinstance(one, DistributedArray) for one in operands):
        raise TypeError("one of the operands must be a distributed array")
    given = [None if one is None else unwrap(one) for one in operands]
    result = operations.into(operations.call_numpy(function, given, **options), target)
    return wrap([result], [out])


@_implements(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise unsupported("numpy.where without its two choices")
    return DistributedArray(_elementwise(np.where, condition, *choices)._chunked)  # never a scalar


@_implements(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return _elementwise(np.clip, a, low, high, out=out)


@_implements(np.round, np.around)
def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    sample = np.empty(0, _distributed(a).dtype)
    if out is None and np.round(sample, decimals) is sample:  # integers, before NumPy 2.4
        return a
    return _elementwise(np.round, a, out=out, decimals=decimals)


_functions[np.real] = lambda val: val.real
_functions[np.imag] = lambda val: val.imag


@_implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _elementwise(np.isclose, a, b, rtol, atol, equal_nan=equal_nan)


@_implements(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(_isclose(*args, **kwargs).all())


@_implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if np.shape(a1) != np.shape(a2):
        return False
    same = np.equal(a1, a2)
    return bool((same | np.not_equal(a1, a1) & np.not_equal(a2, a2) if equal_nan else same).all())


@_implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target, value = unwrap_out(dst), unwrap(src)
    assert target is not None
    sample = operations.sample_of(value)
    np.copyto(np.empty(np.shape(sample), target.dtype), sample, casting)
    operations.assign(target, value, unwrap(where))


@_implements(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if np.ndim(b) > 2:
        raise unsupported("numpy.dot with a second operand of more than two dimensions")
    return (np.matmul if np.ndim(a) and np.ndim(b) else np.multiply)(a, b, out=out)


@_implements(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    axes, target = check_axes(axis, _distributed(a).ndim), unwrap_out(out)
    deviations = a - DistributedArray(operations.average(a._chunked, axes, True, dtype))
    squares = np.square(deviations if a.dtype.kind != "c" else deviations.real)
    if a.dtype.kind == "c":
        squares += np.square(deviations.imag)
    return wrap([operations.average(squares._chunked, axes, keepdims, dtype, target, ddof)], [out])


@_implements(np.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *rest: Any, **named: Any
) -> Any:
    variance = _var(a, axis, dtype, out, *rest, **named)
    if isinstance(variance, DistributedScalar):
        return np.sqrt(variance).astype(variance.dtype, copy=False)
    return np.sqrt(variance, out=variance)


@_implements(np.transpose)
def _transpose(a: DistributedArray, axes: Any = None) -> DistributedArray:
    return a.transpose(axes)


@_implements(np.swapaxes)
def _swapaxes(a: DistributedArray, axis1: int, axis2: int) -> DistributedArray:
    first, second = (check_axes(operator.index(axis), a.ndim)[0] for axis in (axis1, axis2))
    order = list(range(a.ndim))
    order[first], order[second] = second, first
    return a.transpose(order)


@_implements(np.moveaxis)
def _moveaxis(a: DistributedArray, source: Any, destination: Any) -> DistributedArray:
    moved, places = check_axes(source, a.ndim), check_axes(destination, a.ndim)
    if len(moved) != len(places):
        raise ValueError(f"moveaxis cannot move {len(moved)} axes to {len(places)} places")
    chosen = dict(zip(places, moved, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved)
    return a.transpose([chosen[n] if n in chosen else next(others) for n in range(a.ndim)])


@_implements(np.flip)
def _flip(m: DistributedArray, axis: Any = None) -> DistributedArray:
    axes = check_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


@_implements(np.expand_dims)
def _expand_dims(a: DistributedArray, axis: Any) -> DistributedArray:
    ndim = a.ndim + (len(axis) if isinstance(axis, (tuple, list)) else 1)
    axes = check_axes(axis, ndim)
    return a[(*(None if each in axes else slice(None) for each in range(ndim)), ...)]


@_implements(np.squeeze)
def _squeeze(a: DistributedArray, axis: Any = None) -> DistributedArray:
    axes = [n for n in check_axes(axis, a.ndim) if axis is not None or a.shape[n] == 1]
    if any(a.shape[each] != 1 for each in axes):
        raise ValueError(f"only axes of length 1 can be squeezed, and the shape is {a.shape}")
    key = tuple(0 if each in axes else slice(None) for each in range(a.ndim))
    return type(a)(a._chunked.select(key))


@_implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    dtype = check_dtype(a.dtype if dtype is None else dtype)
    return filled(_distributed(a)._chunked.layout, unwrap(fill_value), dtype)


@_implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, np.zeros((), a.dtype if dtype is None else dtype), dtype)


@_implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None) -> Any:
    return _full_like(a, np.ones((), a.dtype if dtype is None else dtype), dtype)


def matmul(a: Any, b: Any, out: Any = None) -> DistributedArray:
    """As `numpy.matmul` and `@`. The result's mode is SUM, except for float16."""
    if not (isinstance(a, DistributedArray) or isinstance(b, DistributedArray)):
        raise TypeError("one of matmul's operands must be a distributed array")
    result: DistributedArray = np.matmul(a, b, out=out)
    return result
