"""The array that users hold."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...channels.regions import Shape
from ..backends import check_dtype
from ..kernels import ASSIGN, Call
from ..modes import REPLICA, Mode, check_mode
from ..plan import elementwise, placement
from ..plan.chunked import ChunkedArray
from ..plan.tracer import Tracer
from ..plan.windows import is_advanced, is_element
from ..run import readback
from ..run.eager import perform, refuse_tracing
from . import operations
from .index_maps import IndexMap, check_axes, index_map_of, layout_of

_REDUCTIONS = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
    np.logical_and: "all",
    np.logical_or: "any",
}


class DistributedArray(NDArrayOperatorsMixin):
    """An array whose chunks live on actors. Make one with `distributed_array`, `zeros` or the like.

    NumPy's operators, ufuncs and common functions work on it, and return when the actors have
    finished. Nothing reaches the driver unless asked for, as by `get`.
    """

    #: What `__array_function__` does for each of NumPy's functions.
    _functions: ClassVar[dict[Any, Callable[..., Any]]] = {}

    def __init__(self, chunked: ChunkedArray) -> None:
        if not isinstance(chunked, ChunkedArray):
            raise TypeError("make a DistributedArray with distributed_array(array, index_map)")
        self._chunked = chunked

    @property
    def shape(self) -> Shape:
        return self._chunked.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._chunked.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Of the elements, each counted once."""
        return self.size * self.itemsize

    @property
    def mode(self) -> Mode:
        return self._chunked.mode

    @property
    def index_map(self) -> IndexMap:
        """For each device, the index of each of its chunks: a slice for every axis."""
        return index_map_of(self._chunked.layout)

    @property
    def devices(self) -> list[Any]:
        return [device.key for device in self._chunked.layout.devices]

    def get(self) -> np.ndarray[Any, Any]:
        """A NumPy copy, in the driver."""
        refuse_tracing("get()")
        values: np.ndarray[Any, Any] = readback.get(self._chunked)
        return values

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(
                f"a number must have one element, and this array has shape {self.shape}"
            )
        refuse_tracing("making a number")
        return self.get().item()

    def all_chunks(self) -> dict[Any, list[np.ndarray[Any, Any]]]:
        """NumPy copies of the chunks as they are stored, listed as in `index_map`."""
        refuse_tracing("all_chunks()")
        return readback.all_chunks(self._chunked)

    def call_on_chunks(self, reader: Any, /, *args: Any, **kwargs: Any) -> dict[Any, list[Any]]:
        """Calls `reader(chunk, index, *args, **kwargs)` in each chunk's actor, and returns the
        results, listed as in `index_map`. `reader` is a function, or names the actor's method.

        The chunk has the array's values in any mode. It is lent: do not write to it, and copy it
        to keep it."""
        refuse_tracing("call_on_chunks()")
        call = Call(reader, args, kwargs)
        values = self if self._chunked.holds_values else self.change_mode(REPLICA)
        return readback.call_on_chunks(values._chunked, call)

    def change_mode(self, mode: Any) -> "DistributedArray":
        """The same values in another mode, or this very array if it has that mode."""
        mode = check_mode(mode, self.dtype)
        if mode is self.mode:
            return self
        return type(self)(perform(placement.change_mode, self._chunked, mode))

    def reshard(self, index_map: Mapping[Any, Any]) -> "DistributedArray":
        """A copy in another layout and the same mode."""
        layout = layout_of(index_map, self.shape)
        return type(self)(perform(placement.reshard, self._chunked, layout))

    def copy(self, order: Any = None) -> "DistributedArray":
        return type(self)(perform(placement.copy, self._chunked))

    def astype(
        self, dtype: Any, *, casting: Any = "unsafe", copy: bool = True
    ) -> "DistributedArray":
        operations.check_cast(self.dtype, dtype, casting)
        target = check_dtype(np.empty(0, self.dtype).astype(dtype).dtype)
        if target == self.dtype and not copy:
            return self
        (result,) = perform(elementwise.compute, ASSIGN, [self._chunked], [target])
        return type(self)(result)

    def transpose(self, *axes: Any) -> "DistributedArray":
        """A view."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = check_axes(given, self.ndim)[:: -1 if given is None else 1]
        if len(order) != self.ndim:
            raise ValueError(f"transpose needs each of the {self.ndim} axes once, not {given!r}")
        return type(self)(self._chunked.transpose(order))

    @property
    def T(self) -> "DistributedArray":
        return self.transpose()

    @property
    def real(self) -> "DistributedArray":
        """A view, as is `imag`."""
        return type(self)(operations.component(self._chunked, "real"))

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> "DistributedArray":
        return type(self)(operations.component(self._chunked, "imag"))

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    def conj(self, out: Any = None, /) -> Any:
        """The array itself if it is real, as in NumPy."""
        sample = np.empty(1, self.dtype)
        return self if out is None and sample.conj() is sample else np.conj(self, out=out)

    conjugate = conj

    def __getitem__(self, key: Any) -> "DistributedArray":
        """A view, or a scalar if there is an integer for each axis."""
        selected = self._chunked.select(key)
        if not selected.shape and is_element(key, self.ndim):
            is_record = self.dtype.names is not None  # NumPy's one scalar that is a view
            return DistributedScalar(selected if is_record else perform(placement.copy, selected))
        if is_advanced(key) or isinstance(self, DistributedScalar):
            selected = perform(placement.copy, selected)
        return DistributedArray(selected)

    def __setitem__(self, key: Any, value: Any) -> None:
        operations.assign(_writable(self).select(key), unwrap(value))

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError(f"fill() takes one value, not an array of shape {np.shape(value)}")
        self[...] = value

    def _reduce(self, method: str, axis: Any, dtype: Any, out: Any, keepdims: bool) -> Any:
        target, axes = unwrap_out(out), check_axes(axis, self.ndim)
        if method == "mean":
            result = operations.average(
                self._chunked, axes, keepdims, dtype, target, widens_float16=True
            )
        else:
            result = operations.reduce(self._chunked, method, axes, keepdims, dtype, target)
        return wrap([result], [out])

    def sum(
        self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        return self._reduce("sum", axis, dtype, out, keepdims)

    def prod(
        self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        return self._reduce("prod", axis, dtype, out, keepdims)

    def mean(
        self, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        return self._reduce("mean", axis, dtype, out, keepdims)

    def min(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return self._reduce("min", axis, None, out, keepdims)

    def max(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return self._reduce("max", axis, None, out, keepdims)

    def all(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return self._reduce("all", axis, None, out, keepdims)

    def any(self, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return self._reduce("any", axis, None, out, keepdims)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outs = options.pop("out", None) or (None,) * ufunc.nout
        if not all(map(_is_known, inputs)):
            return NotImplemented
        if method == "reduce" and ufunc in _REDUCTIONS and inputs[0] is self:
            axis, dtype = options.pop("axis", 0 if self.ndim else None), options.pop("dtype", None)
            keepdims = options.pop("keepdims", False)
            if options:
                raise unsupported(f"numpy.{ufunc.__name__}.reduce with {min(options)}=")
            return self._reduce(_REDUCTIONS[ufunc], axis, dtype, outs[0], keepdims)
        if method != "__call__":
            raise unsupported(f"numpy.{ufunc.__name__}.{method}")
        if "where" in options:
            options["where"] = unwrap(options["where"])
        targets = list(map(unwrap_out, outs))
        return wrap(operations.call_ufunc(ufunc, list(map(unwrap, inputs)), targets, options), outs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, (DistributedArray, np.ndarray, Tracer)) for kind in types):
            return NotImplemented
        if function not in self._functions:
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return self._functions[function](*args, **kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """CuPy's ufuncs and ElementwiseKernels call this in place of running."""
        if not hasattr(kernel, "in_params"):
            function = getattr(np, kernel.name.removeprefix("cupy_"), None)
            if function is None:
                raise unsupported(kernel.name)
            return function(*args, **kwargs)
        if kwargs:
            raise unsupported(f"an ElementwiseKernel with {min(kwargs)}=")
        return apply(kernel, *args[: kernel.nin], out=args[kernel.nin :] or None)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["DistributedArray"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"an array of shape {self.shape} has no truth value; use any() or all()"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a distributed array is never gathered in silence; call its get()")

    def __copy__(self) -> "DistributedArray":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "DistributedArray":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a distributed array belongs to the process that made it, and cannot be pickled; "
            "use get(), or call_on_chunks() to give an actor its chunks"
        )

    def __getattr__(self, name: str) -> Any:
        """Methods that only stand for one of NumPy's functions."""
        if name in _FORWARDED:
            return partial(getattr(np, name), self)
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise AttributeError(str(unsupported(f"ndarray.{name}")))
        raise AttributeError(f"a distributed array has no attribute {name!r}")

    def __repr__(self) -> str:
        layout = self._chunked.layout
        return (
            f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, "
            f"mode={self.mode.name}, chunks={len(layout.cells)}, devices={len(layout.devices)})"
        )


class DistributedScalar(DistributedArray):
    """What is a scalar in NumPy, such as an element or a total. It stays on its devices, and never
    changes: `total += 1` makes a new one. `total[...]` is a copy that can be written to."""


for _name in "add sub mul matmul truediv floordiv mod pow lshift rshift and xor or".split():  # noqa: SIM905
    setattr(DistributedScalar, f"__i{_name}__", getattr(DistributedArray, f"__{_name}__"))

_FORWARDED = {"clip", "dot", "round", "squeeze", "std", "swapaxes", "var"}


def _is_known(value: Any) -> bool:
    """Or else it has ufuncs of its own, and may know what to do."""
    override = getattr(type(value), "__array_ufunc__", np.ndarray.__array_ufunc__)
    is_cupys = type(value).__module__.partition(".")[0] == "cupy"
    return (
        override is np.ndarray.__array_ufunc__
        or isinstance(value, (DistributedArray, Tracer))
        or is_cupys
    )


def unsupported(what: str) -> TypeError:
    return TypeError(f"{what} is not supported for distributed arrays; get() gives a NumPy copy")


def unwrap(value: Any) -> Any:
    return value._chunked if isinstance(value, DistributedArray) else operations.as_operand(value)


def unwrap_out(out: Any) -> ChunkedArray | None:
    if out is not None and not isinstance(out, DistributedArray):
        raise TypeError(
            f"the output must be a distributed array, not {type(out).__name__}: writing there "
            "would gather the result. Use get() to do that"
        )
    return None if out is None else _writable(out)


def _writable(array: DistributedArray) -> ChunkedArray:
    if isinstance(array, DistributedScalar):
        raise TypeError(
            "this is a scalar, which cannot be written to, as in NumPy; scalar[...] is a copy that "
            "can, and array[i, ...] is a view of an element"
        )
    window = array._chunked.window
    if window is not None and window.is_read_only:
        raise ValueError(
            "this array is read-only: it is the imaginary part of a real array, or a part of a "
            "complex one in PROD, MIN or MAX mode; write to its copy()"
        )
    return array._chunked


def wrap(results: Sequence[ChunkedArray], outs: Sequence[Any] = ()) -> Any:
    """A new result of no dimensions is a scalar, as those of NumPy's ufuncs are."""
    arrays = [
        (DistributedArray if result.shape else DistributedScalar)(result) if out is None else out
        for result, out in zip(results, outs or [None] * len(results), strict=True)
    ]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def apply(kernel: Any, /, *operands: Any, out: Any = None, dtype: Any = None) -> Any:
    """Runs a function that works element by element, or a CuPy ElementwiseKernel, on the chunks.

    It gets pieces of the operands that broadcast together, and returns an array or a tuple of
    them. Each element is computed once, and sent to its other copies. Unless `dtype` or
    `out` is given, it is first called once on ones, to learn its result's dtype."""
    outs = () if out is None else out if isinstance(out, tuple) else (out,)
    targets = [target for target in map(unwrap_out, outs) if target is not None]
    if len(targets) < len(outs):
        raise TypeError("out= must give an array for every result")
    return wrap(operations.call_kernel(kernel, list(map(unwrap, operands)), targets, dtype), outs)
