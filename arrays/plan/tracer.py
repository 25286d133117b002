"""The ordinary numbers and arrays among a compiled function's arguments, whose values change from
call to call. While the function is traced, a Tracer stands for each. Arithmetic on it is recorded,
and repeated in the driver before each call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NoReturn

import numpy as np

from ..backends import as_host_array

LEAKED = (
    "this stands for an argument only while arrays.compile() traces its function; return it from "
    "that function to keep its value"
)

_numbers = count()


class Tape:
    def __init__(self) -> None:
        #: How each Tracer comes about: its number, a function or None for an argument, that
        #: function's arguments, and the kind of its value.
        self.entries: list[tuple[int, Callable[..., Any] | None, Any, Any, Any]] = []
        self.is_finished = False


def kind_of(value: Any) -> tuple[Any, ...]:
    """All that a plan may depend on."""
    return type(value), getattr(value, "shape", ()), getattr(value, "dtype", None)


class Tracer:
    def __init__(
        self, tape: Tape, sample: Any, function: Any = None, args: Any = (), kwargs: Any = None
    ) -> None:
        self._tape = tape
        self._number = next(_numbers)
        self.sample = sample
        if isinstance(sample, np.ndarray):  # which may be the caller's
            self.sample = sample.view()
            self.sample.flags.writeable = False
        self.shape: tuple[int, ...] = np.shape(sample)
        self.ndim, self.size = len(self.shape), np.size(sample)
        self.dtype = np.asarray(sample).dtype
        tape.entries.append((self._number, function, args, kwargs or {}, kind_of(sample)))

    def scalar(self, values: Mapping[int, Any]) -> Any:
        if self._number not in values:
            raise RuntimeError(LEAKED)
        return values[self._number]

    def part(self, index: Any, values: Mapping[int, Any]) -> Any:
        return as_host_array(self.scalar(values))[index]

    def _derive(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if any(hasattr(one, "index_map") for one in given):
            return NotImplemented  # the distributed array takes over
        if self._tape.is_finished:
            raise RuntimeError(LEAKED)
        if kwargs.get("out") is not None:
            _refuse_writing()
        sample = _call(function, args, kwargs, lambda tracer: tracer.sample)
        if any(sample is one for one in given if isinstance(one, np.ndarray)):
            _refuse_writing()  # it was `out`, given by position
        if not isinstance(sample, (np.ndarray, np.generic, int, float, complex)):
            name = getattr(function, "__name__", function)
            raise TypeError(
                f"{name} of a compiled function's argument must give one array or number"
            )
        named = {name: _snapshot(one) for name, one in kwargs.items()}
        return Tracer(self._tape, sample, function, _snapshot(args), named)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(hasattr(one, "index_map") for one in kwargs.get("out", ())):
            return NotImplemented
        if method == "at":
            _refuse_writing()
        return self._derive(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size, np.result_type):
            return _call(function, args, kwargs, lambda tracer: tracer.sample)
        return self._derive(function, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._derive(operator.getitem, self, key)

    def __len__(self) -> int:
        return len(self.sample)

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "real", "imag"):
            return self._derive(getattr, self, name)
        if name not in _METHODS:
            raise AttributeError(f"an argument of a compiled function has no attribute {name!r}")
        return lambda *args, **kwargs: self._derive(_call_method, self, name, *args, **kwargs)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "the value of a compiled function's float or array argument changes from call to call, "
            "so it can be used only with operators and NumPy's functions; to branch on it or "
            "convert it, pass an int or close over it"
        )

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __array__ = _refuse
    __hash__ = _refuse

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a compiled function's float or array argument changes from call to call, so a "
            "function that runs on the actors cannot close over it; pass it to apply() instead"
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        _refuse_writing()

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape}, dtype={self.dtype})"


_METHODS = {"astype", "conj", "copy", "max", "mean", "min", "prod", "reshape", "sum", "transpose"}


def _refuse_writing() -> NoReturn:
    raise TypeError(
        "a compiled function cannot write to an ordinary array; make a new one, as `a = a + b` does"
    )


def _snapshot(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _call(function: Any, args: Any, kwargs: Any, value_of: Callable[[Tracer], Any]) -> Any:
    def filled(one: Any) -> Any:
        if type(one) in (list, tuple):
            return type(one)(map(filled, one))
        return value_of(one) if isinstance(one, Tracer) else one

    return function(*map(filled, args), **{name: filled(one) for name, one in kwargs.items()})


def replay(tape: Tape, arguments: Sequence[Any]) -> dict[int, Any]:
    """The value of every Tracer, by its number. The tape begins with the arguments."""
    values = {entry[0]: value for entry, value in zip(tape.entries, arguments, strict=False)}
    for number, function, args, kwargs, kind in tape.entries[len(values) :]:
        values[number] = _call(function, args, kwargs, lambda tracer: tracer.scalar(values))
        if kind_of(values[number]) != kind:
            raise ValueError(
                f"{getattr(function, '__name__', function)} gave another shape or type than when "
                "the function was compiled; compute that outside, and pass it in"
            )
    return values


def _add_operators() -> None:
    def forward(function: Any) -> Any:
        return lambda *args: args[0]._derive(function, *args)

    def reflected(function: Any) -> Any:
        return lambda right, left: right._derive(function, left, right)

    def in_place(tracer: Tracer, _: Any) -> Any:
        """The plain operator replaces a number. An array's other names would miss that."""
        return _refuse_writing() if isinstance(tracer.sample, np.ndarray) else NotImplemented

    for name in "neg pos abs invert lt le gt ge eq ne".split():  # noqa: SIM905
        setattr(Tracer, f"__{name}__", forward(getattr(operator, f"__{name}__")))
    for name in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
        setattr(Tracer, f"__{name}__", forward(getattr(operator, f"__{name}__")))
        setattr(Tracer, f"__r{name}__", reflected(getattr(operator, f"__{name}__")))
        setattr(Tracer, f"__i{name}__", in_place)


_add_operators()
