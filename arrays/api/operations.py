"""NumPy's rules for calls on distributed operands: dtypes, `out=`, masks and user kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends import as_host_array, check_dtype, is_instance
from ..kernels import ASSIGN, CupyKernel, Function, Kernel, Ufunc
from ..modes import REPLICA, SUM
from ..plan import elementwise, placement, reductions
from ..plan.chunked import ChunkedArray
from ..plan.device import Device
from ..plan.products import matmul
from ..plan.tracer import Tracer
from ..run import eager
from ..run.eager import perform

_UFUNC_OPTIONS = {"dtype", "casting", "signature"}
#: They choose a memory order or a subclass, which a distributed array does not show.
_WITHOUT_EFFECT = {"order", "subok"}
_TEXT_OR_RECORD = set("SUV")
_PYTHON_NUMBERS = (bool, int, float, complex)


def as_operand(value: Any) -> Any:
    """Python's numbers stay what they are, since NumPy promotes them by other rules."""
    if isinstance(value, (ChunkedArray, Tracer, np.generic)) or type(value) in _PYTHON_NUMBERS:
        return value
    array = as_host_array(value)
    return array if array.ndim else array[()]


def sample_of(operand: Any, length: int = 0) -> Any:
    """What NumPy needs to choose a dtype."""
    if isinstance(operand, Tracer):
        operand = operand.sample
    if not isinstance(operand, (ChunkedArray, np.ndarray)):
        return operand
    return np.ones([length] * max(len(operand.shape), 1 - length), operand.dtype)


def _empty_samples(operands: Sequence[Any]) -> list[Any]:
    samples = map(sample_of, operands)
    return [one.reshape(0) if isinstance(one, np.ndarray) else one for one in samples]


def call_ufunc(
    ufunc: np.ufunc,
    operands: Sequence[Any],
    outs: Sequence[ChunkedArray | None],
    options: Mapping[str, Any],
) -> list[ChunkedArray]:
    options = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
    mask = options.pop("where", True)
    if unknown := options.keys() - _UFUNC_OPTIONS:
        raise TypeError(f"{ufunc.__name__} of a distributed array does not take {min(unknown)}=")
    if ufunc is np.matmul:
        return [_call_matmul(operands, outs[0], options)]
    if ufunc.signature is not None:
        raise TypeError(f"{ufunc.__name__} is not supported for distributed arrays")
    if ufunc is np.power and not options and _is_square(*operands):  # as NumPy's `**` does
        ufunc, operands = np.square, operands[:1]
    dtypes = _ufunc_dtypes(ufunc, operands, outs, options)
    masks = _masks(mask)
    if masks and None in outs:
        raise TypeError("where= needs out=, or the other elements would be undefined")
    can_fail = ufunc is np.power and not masks and dtypes[0].kind == "i"  # on a negative exponent
    if len(outs) == 1 and outs[0] is not None and not can_fail:
        kernel = Ufunc(ufunc, options, bool(masks))
        perform(elementwise.write, kernel, [*operands, *masks], outs[0], bool(masks))
        return [outs[0]]
    return _deliver(Ufunc(ufunc, options), operands, dtypes, outs, masks)


def _is_square(base: Any, exponent: Any) -> bool:
    is_two = type(exponent) in (int, float) and exponent == 2
    return is_two and isinstance(base, ChunkedArray) and base.dtype.kind in "fc"


def _ufunc_dtypes(
    ufunc: np.ufunc,
    operands: Sequence[Any],
    outs: Sequence[ChunkedArray | None],
    options: Mapping[str, Any],
) -> list[Any]:
    samples = _empty_samples(operands)
    given = tuple(None if out is None else np.empty(0, out.dtype) for out in outs)
    results = ufunc(*samples, out=given, **options)
    return [check_dtype(result.dtype) for result in (results if ufunc.nout > 1 else [results])]


def _masks(mask: Any) -> list[Any]:
    """The operand that `where=` adds, if any."""
    if mask is True or mask is np.True_:
        return []
    if np.asarray(sample_of(mask)).dtype != np.bool_:
        raise TypeError("where= must be boolean")
    return [mask]


def _deliver(
    kernel: Kernel,
    operands: Sequence[Any],
    dtypes: Sequence[Any],
    outs: Sequence[ChunkedArray | None],
    masks: Sequence[Any] = (),
) -> list[ChunkedArray]:
    """The outputs that were given are assigned once every device has its results. They may differ
    in layout, and a kernel that fails on one device must leave them as they were."""
    given = [out for out in outs if out is not None]
    if len({out.shape for out in given}) > 1:
        raise ValueError(f"the outputs differ in shape: {[out.shape for out in given]}")
    if given:
        elementwise.result_shape([*operands, *masks], given[0])
    results = perform(
        elementwise.compute, kernel, operands, dtypes, given[0].layout if given else None
    )
    if masks and any(getattr(masks[0], "storage", None) is out.storage for out in given[:-1]):
        masks = [perform(placement.copy, masks[0])]
    for out, result in zip(outs, results, strict=True):
        if out is not None:
            perform(elementwise.write, ASSIGN, [result, *masks], out, bool(masks))
    return [out or result for out, result in zip(outs, results, strict=True)]


def _call_matmul(
    operands: Sequence[Any], out: ChunkedArray | None, options: Mapping[str, Any]
) -> ChunkedArray:
    if not all(map(elementwise.shape_of_operand, operands)):
        raise ValueError("matmul needs operands of at least one dimension; for a scalar, use *")
    if not any(isinstance(operand, ChunkedArray) for operand in operands):
        raise TypeError("one of matmul's operands must be a distributed array")
    dtype = np.matmul(*(np.empty((0, 0), operand.dtype) for operand in operands), **options).dtype
    return into(
        perform(matmul, operands[0], operands[1], dtype), out, options.get("casting", "same_kind")
    )


def reduce(
    array: ChunkedArray,
    method: str,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: Any,
    out: ChunkedArray | None,
) -> ChunkedArray:
    if method in ("sum", "prod"):
        dtype = _accumulated_as(array, dtype, out)
    return into(perform(reductions.reduce, array, method, axes, keepdims, dtype), out, "unsafe")


def average(
    array: ChunkedArray,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: Any,
    out: ChunkedArray | None = None,
    ddof: float = 0,
    widens_float16: bool = False,
) -> ChunkedArray:
    """The sum over the count, in the dtypes that NumPy's `mean` and `var` use."""
    final = None
    if dtype is None and array.dtype.kind in "biu":
        dtype = np.float64
    elif dtype is None and array.dtype == np.float16 and widens_float16:
        dtype, final = np.float32, array.dtype
    stored_as = None if out is None else out.dtype
    count = max(math.prod(array.shape[axis] for axis in axes) - ddof, 0)
    dtype, final = _accumulated_as(array, dtype, out), final if out is None else None
    result = perform(reductions.divided_sum, array, axes, keepdims, dtype, count, stored_as, final)
    return into(result, out)


def _accumulated_as(array: ChunkedArray, dtype: Any, out: ChunkedArray | None) -> Any:
    if dtype is None and out is not None and array.dtype.kind in "biufc":
        return np.result_type(array.dtype, out.dtype)  # NumPy's rule
    return dtype


def component(array: ChunkedArray, name: str) -> ChunkedArray:
    """The "real" or "imag" part."""
    if array.dtype.kind != "c" and name == "real":
        return array
    if array.dtype.kind == "c" and (array.mode in (REPLICA, SUM) or array.holds_values):
        return array.component(name)
    # NumPy's zeros are read-only too. And no chunk of a product holds a factor of its real part.
    return call_numpy(getattr(np, name), [array]).read_only()


def into(
    result: ChunkedArray, out: ChunkedArray | None, casting: Any = "same_kind"
) -> ChunkedArray:
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, and the result {result.shape}")
    check_cast(result.dtype, out.dtype, casting)
    perform(elementwise.write, ASSIGN, [result], out)
    return out


def check_cast(source: Any, target: Any, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"cannot cast {source} to {target} by the rule {casting!r}")


def assign(target: ChunkedArray, value: Any, mask: Any = True) -> None:
    if target.is_same_as(value):  # as after `array[key] += 1`
        return
    while len(shape := elementwise.shape_of_operand(value)) > len(target.shape) and shape[0] == 1:
        value = value.select(0) if isinstance(value, ChunkedArray) else as_operand(value[0])
    if not isinstance(value, (ChunkedArray, Tracer, np.ndarray)):
        cell = np.empty((), target.dtype)
        cell[...] = value  # so that one that does not fit fails here
        value = cell[()]
    masks = _masks(mask)
    if value.dtype != target.dtype and {value.dtype.kind, target.dtype.kind} & _TEXT_OR_RECORD:
        # Only some of the elements may fail to convert, so none is written until all have.
        _deliver(ASSIGN, [value], [target.dtype], [target], masks)
        return
    perform(elementwise.write, ASSIGN, [value, *masks], target, bool(masks))


def call_numpy(
    function: Callable[..., Any], operands: Sequence[Any], **options: Any
) -> ChunkedArray:
    """One of NumPy's that works element by element, and is no ufunc."""
    dtype = check_dtype(function(*_empty_samples(operands), **options).dtype)
    return perform(
        elementwise.compute, Function(function, options, is_trusted=True), operands, [dtype]
    )[0]


def call_kernel(
    function: Any, operands: Sequence[Any], outs: Sequence[ChunkedArray], dtype: Any
) -> list[ChunkedArray]:
    is_cupys = is_instance(function, "cupy", "ElementwiseKernel")
    if not callable(function):
        raise TypeError(f"the kernel must be callable, not {function!r}")
    distributed = [one for one in (*operands, *outs) if isinstance(one, ChunkedArray)]
    if not distributed:
        raise TypeError("one of the operands must be a distributed array")
    kernel = Function(CupyKernel.of(function), is_trusted=True) if is_cupys else Function(function)
    operands = [*operands, *outs] if is_cupys else operands
    if outs and dtype is not None:
        raise TypeError("give out= or dtype=, not both")
    if outs or dtype is not None:
        given = [out.dtype for out in outs] or (dtype if isinstance(dtype, tuple) else [dtype])
        dtypes = list(map(check_dtype, given))
    else:
        elementwise.result_shape(operands)
        dtypes = probe(
            distributed[0].layout.devices[0], kernel, [sample_of(one, 1) for one in operands]
        )
    return _deliver(kernel, operands, dtypes, outs or [None] * len(dtypes))


def probe(device: Device, kernel: Function, samples: Sequence[Any]) -> list[Any]:
    """On a device, since the driver may lack what the function needs."""
    script = eager.new_script()
    script.emit(device, "probe", kernel, samples)
    dtypes: list[Any] = eager.run(script)[device][0]
    return dtypes
