"""The functions that run on chunks. They are made in the driver, and pickled to the actors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from ..channels.regions import Shape
from .backends import Backend, check_dtype

Arrays = tuple[Any, ...]
Kinds = Sequence[tuple[Shape, Any]]


#: Ufuncs that only add, compare or move the parts of a number.
_EXACT_FOR_COMPLEX = {
    *(np.add, np.subtract, np.negative, np.positive, np.conjugate, np.isnan, np.isinf, np.isfinite),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.minimum, np.maximum, np.fmin, np.fmax),
}
#: IEEE 754 fixes their results. The last bit of others, such as `exp`, depends on the processor,
#: and on the loop that NumPy picks for the strides and length of a piece.
_EXACT_FOR_REAL = _EXACT_FOR_COMPLEX | {
    *(np.multiply, np.true_divide, np.square, np.sqrt, np.reciprocal),
    *(np.floor_divide, np.remainder, np.fmod, np.divmod, np.modf),
    *(np.absolute, np.fabs, np.sign, np.signbit, np.copysign, np.heaviside, np.isnat),
    *(np.floor, np.ceil, np.trunc, np.rint, np.gcd, np.lcm),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift),
}


class Kernel:
    def is_exact(self, kinds: set[str]) -> bool:
        """Whether it is sure to give one result for equal elements of dtypes of these kinds."""
        return False

    def write(self, backend: Backend, operands: Arrays, outputs: Arrays) -> None:
        raise NotImplementedError

    def make(self, backend: Backend, operands: Arrays, kinds: Kinds) -> Sequence[Any]:
        """New arrays, which share memory with nothing."""
        outputs = tuple([backend.xp.empty(shape, dtype) for shape, dtype in kinds])
        self.write(backend, operands, outputs)
        return outputs


@dataclass(frozen=True)
class Ufunc(Kernel):
    ufunc: np.ufunc
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the last operand is the ufunc's `where`.
    is_masked: bool = False

    def is_exact(self, kinds: set[str]) -> bool:
        if self.ufunc is np.power:
            return kinds <= set("biu")
        return self.ufunc in (_EXACT_FOR_COMPLEX if "c" in kinds else _EXACT_FOR_REAL)

    def write(self, backend: Backend, operands: Arrays, outputs: Arrays) -> None:
        options = self.options
        if self.is_masked:
            operands, options = operands[:-1], {**options, "where": operands[-1]}
        backend.call_ufunc(self.ufunc, operands, outputs, options)


class Assign(Kernel):
    """Casts as `array[...] = value` does. A second operand is a mask."""

    def is_exact(self, kinds: set[str]) -> bool:
        return True

    def write(self, backend: Backend, operands: Arrays, outputs: Arrays) -> None:
        value, *mask = operands
        if mask:
            where = backend.adopt(mask[0])
            np.copyto(outputs[0], backend.adopt(value), casting="unsafe", where=where)
        else:
            backend.assign(outputs[0], value)


ASSIGN = Assign()


@dataclass(frozen=True)
class Function(Kernel):
    """A function that returns its results, which is all that a user's has to do."""

    function: Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it is known to leave its operands alone, and to return new arrays.
    is_trusted: bool = False

    def is_exact(self, kinds: set[str]) -> bool:
        if self.function is np.isclose:  # which takes absolute values
            return "c" not in kinds
        return any(self.function is one for one in (np.where, np.clip, np.round, np.real, np.imag))

    def _call(self, backend: Backend, operands: Arrays) -> list[Any]:
        lent = operands if self.is_trusted else list(map(backend.lend, operands))
        results = backend.call(self.function, lent, self.options)
        results = results if isinstance(results, tuple) else (results,)
        if any(result is None for result in results):
            raise TypeError(f"{_name_of(self.function)} must return its result, and returned None")
        return list(map(backend.adopt, results))

    def dtypes(self, backend: Backend, samples: Arrays) -> list[Any]:
        return [check_dtype(result.dtype) for result in self._call(backend, samples)]

    def write(self, backend: Backend, operands: Arrays, outputs: Arrays) -> None:
        self._store(self._call(backend, operands), outputs)

    def make(self, backend: Backend, operands: Arrays, kinds: Kinds) -> Sequence[Any]:
        results = self._call(backend, operands)
        if self.is_trusted and [(r.shape, r.dtype) for r in results] == list(kinds):
            owners = [r.base is None and (backend.is_gpu or r.flags.writeable) for r in results]
            if all(owners) and not any(r is operand for r in results for operand in operands):
                return results
        outputs = tuple(backend.xp.empty(shape, dtype) for shape, dtype in kinds)
        self._store(results, outputs)
        return outputs

    def _store(self, results: Sequence[Any], outputs: Arrays) -> None:
        name = _name_of(self.function)
        if len(results) != len(outputs):
            raise ValueError(f"{name} returned {len(results)} result(s), not {len(outputs)}")
        for result, output in zip(results, outputs, strict=True):
            if not self._fits(result.shape, output.shape):
                raise ValueError(
                    f"{name} returned shape {result.shape} for elements of shape {output.shape}; "
                    "it must work element by element"
                )
            np.copyto(output, result, casting="same_kind")

    def _fits(self, returned: Shape, wanted: Shape) -> bool:
        return returned == wanted or (self.is_trusted and _broadcasts(returned, wanted))


@dataclass(frozen=True)
class OfPosition(Function):
    """Its operands are ranges, which its function gets as an open grid of indices."""

    def _call(self, backend: Backend, operands: Arrays) -> list[Any]:
        grid = [
            backend.xp.arange(axis.start, axis.stop, axis.step).reshape(
                [-1 if other == number else 1 for other in range(len(operands))]
            )
            for number, axis in enumerate(operands)
        ]
        return super()._call(backend, tuple(grid))

    def _fits(self, returned: Shape, wanted: Shape) -> bool:
        return _broadcasts(returned, wanted)


def _broadcasts(shape: Shape, wanted: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    return len(shape) <= len(wanted) and all(length in (1, full) for length, full in pairs)


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", None) or repr(function))


@dataclass(frozen=True)
class Reduce(Kernel):
    #: Of the arrays' method.
    method: str
    axes: tuple[int, ...]
    options: Mapping[str, Any]
    #: What the elements are cast to first, if they are accumulated in a wider dtype than that.
    cast_to: Any = None

    def write(self, backend: Backend, operands: Arrays, outputs: Arrays) -> None:
        (array,) = operands
        if self.cast_to is not None:
            array = array.astype(self.cast_to, copy=False)
        reduced = getattr(array, self.method)(axis=self.axes, keepdims=True, **self.options)
        outputs[0][...] = reduced.reshape(outputs[0].shape)


@dataclass(frozen=True)
class Matmul(Kernel):
    #: What the elements are cast to first. The result's dtype may be wider.
    cast_to: Any

    def make(self, backend: Backend, operands: Arrays, kinds: Kinds) -> Sequence[Any]:
        ((_, dtype),) = kinds
        cast = (one.astype(self.cast_to, copy=False).astype(dtype, copy=False) for one in operands)
        return [np.matmul(*map(_for_blas, cast))]


def _for_blas(matrices: Any) -> Any:
    """NumPy before 2.3 multiplies others in a plain loop, a hundred times slower."""
    strides = matrices.strides[-2:]
    return matrices if matrices.itemsize in strides and min(strides) > 0 else matrices.copy()


@dataclass(frozen=True)
class CupyKernel:
    """An ElementwiseKernel, by its source: one that has been compiled cannot be pickled."""

    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Any) -> "CupyKernel":
        if any(parameter.raw for parameter in kernel.params):
            raise TypeError(
                f"the kernel {kernel.name} has a raw parameter, which could reach only one chunk"
            )
        inputs, outputs = (
            ", ".join(f"{p.ctype if p.dtype is None else p.dtype.name} {p.name}" for p in side)
            for side in (kernel.in_params, kernel.out_params)
        )
        arguments = (inputs, outputs, kernel.operation, kernel.name, kernel.reduce_dims)
        return cls(arguments, (("preamble", kernel.preamble), *kernel.kwargs.items()))

    def __call__(self, *operands: Any) -> Any:
        if any(isinstance(operand, np.ndarray) for operand in operands):
            raise TypeError(f"{self} is an ElementwiseKernel, and this device is not a GPU")
        kernel = _built(self)
        # Outputs that were given come last. The kernel may read them, and take its types from them.
        return kernel(*operands[: kernel.nin], *(out.copy() for out in operands[kernel.nin :]))

    def __repr__(self) -> str:
        return str(self.arguments[3])


@lru_cache(maxsize=256)
def _built(kernel: CupyKernel) -> Any:
    return import_module("cupy").ElementwiseKernel(*kernel.arguments, **dict(kernel.options))


@dataclass(frozen=True)
class Call:
    """Of one of the actor's own methods, by name, or of a function."""

    target: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not (isinstance(self.target, str) or callable(self.target)):
            raise TypeError(f"expected a method's name or a function, not {self.target!r}")

    def on(self, find_method: Callable[[str], Callable[..., Any]], *first: Any) -> Any:
        function = find_method(self.target) if isinstance(self.target, str) else self.target
        return function(*first, *self.args, **self.kwargs)

    def __str__(self) -> str:
        return self.target if isinstance(self.target, str) else _name_of(self.target)
