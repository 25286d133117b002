"""The array library of one device.

Chunks are computed on by calling NumPy's functions, which CuPy's arrays take over. So a back end
only allocates, moves data in and out, and makes up for where CuPy differs.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from ..channels import AcceleratorContext
from ..channels.accelerator.context import is_plain_cpu


class Backend:
    """NumPy, in host memory."""

    xp: Any = np
    is_gpu = False

    def enter(self) -> None:
        """Called on the thread that is about to compute."""

    def from_host(self, array: Any) -> Any:
        return array

    def to_host(self, array: Any) -> Any:
        return array

    def adopt(self, value: Any) -> Any:
        """Whatever a user's function has returned, as one of this library's arrays."""
        return as_host_array(value)

    def lend(self, operand: Any) -> Any:
        """For a user's function, which by writing would change one copy and not the others."""
        if type(operand) is np.ndarray:
            operand = operand.view()
            operand.flags.writeable = False
        return operand

    def assign(self, array: Any, value: Any) -> None:
        """Casts as `array[...] = value` does."""
        array[...] = value

    def call(self, function: Any, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return function(*operands, **options)

    def call_ufunc(
        self,
        ufunc: np.ufunc,
        operands: Sequence[Any],
        outputs: tuple[Any, ...],
        options: Mapping[str, Any],
    ) -> None:
        """The caller has had NumPy check the dtypes and the options."""
        ufunc(*operands, out=outputs, **options)


class CupyBackend(Backend):
    """CuPy, on one GPU."""

    is_gpu = True

    def __init__(self, device: Any, xp: Any) -> None:
        """The device is torch's, and `xp` is CuPy."""
        self.xp = xp
        self._device = device
        self._torch: Any = import_module("torch")

    def enter(self) -> None:
        self.xp.cuda.Device(self._device.index).use()

    def from_host(self, array: Any) -> Any:
        if not array.ndim:  # CuPy would fill it, as in `assign`
            return self.xp.asarray(array.reshape(1)).reshape(())
        return self.xp.asarray(array)

    def to_host(self, array: Any) -> Any:
        return array.get()

    def adopt(self, value: Any) -> Any:
        if isinstance(value, self.xp.ndarray):
            return self.xp.asarray(value)  # which copies from another GPU
        if isinstance(value, self._torch.Tensor) and value.is_cuda:
            from ..channels.codec.cupy_arrays import copy_of  # only now, as it imports torch

            return copy_of(value.detach().resolve_conj().resolve_neg().to(self._device))
        return self.from_host(as_host_array(value))

    def lend(self, operand: Any) -> Any:
        """CuPy has no read-only arrays."""
        return operand.copy() if isinstance(operand, self.xp.ndarray) else operand

    def assign(self, array: Any, value: Any) -> None:
        if array.dtype.kind in "mMSU" or array.dtype.char in "gG":  # CuPy 13 allocates these
            raise ValueError(f"Unsupported dtype {array.dtype}")
        if isinstance(value, self.xp.ndarray):
            array[...] = value
        else:  # CuPy's assignment clears the bytes for any zero, and so loses the sign of -0.0
            np.copyto(array, np.asarray(value, array.dtype)[()])

    def call(self, function: Any, operands: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if function in (np.where, np.clip):  # CuPy's take no scalar in the first place
            operands = [self.adopt(operands[0]), *operands[1:]]
        return function(*operands, **options)

    def call_ufunc(
        self,
        ufunc: np.ufunc,
        operands: Sequence[Any],
        outputs: tuple[Any, ...],
        options: Mapping[str, Any],
    ) -> None:
        # Called directly, since CuPy's dispatch refuses two outputs.
        own = getattr(self.xp, ufunc.__name__, None)
        if own is None:  # it may be one of SciPy's
            own = getattr(import_module("cupyx.scipy.special"), ufunc.__name__, None)
        if own is None:
            raise TypeError(f"CuPy has no {ufunc.__name__}, so it cannot run on a GPU's chunks")
        is_typed = options.get("dtype") is not None or options.get("signature") is not None
        # CuPy 13 goes by a scalar's value, so int8 times numpy.int64(100) would overflow.
        if is_typed or any(isinstance(one, np.number) for one in operands):
            operands = _cast_for_loop(ufunc, operands, options)
        if "where" not in options:
            own(*operands, *outputs, casting="unsafe")
            return
        results = tuple(map(self.xp.empty_like, outputs))
        own(*operands, *results, casting="unsafe")
        for output, result in zip(outputs, results, strict=True):
            np.copyto(output, result, where=self.adopt(options["where"]))


def _cast_for_loop(
    ufunc: np.ufunc, operands: Sequence[Any], options: Mapping[str, Any]
) -> list[Any]:
    """To the dtypes in which NumPy would compute. CuPy takes no `signature`, and for a `dtype` the
    first loop with that result: `less(x, y, dtype=bool)` would compare x and y as booleans."""
    dtype = options.get("dtype")
    signature = options.get("signature") or (None,) * ufunc.nin + (dtype,) * ufunc.nout
    given = [
        np.dtype(bool) if type(one) is bool else getattr(one, "dtype", type(one))
        for one in operands
    ]
    loop = ufunc.resolve_dtypes(
        (*given, *[None] * ufunc.nout), signature=signature, casting="unsafe"
    )
    return [
        one.astype(dtype, copy=False) if hasattr(one, "astype") else dtype.type(one)
        for one, dtype in zip(operands, loop, strict=False)
    ]


def is_instance(value: Any, module: str, name: str) -> bool:
    """A library that is not imported has no objects here."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_host_array(value: Any) -> np.ndarray[Any, Any]:
    """Of a NumPy, CuPy or torch array, or anything else that NumPy takes. It may share memory."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a distributed array has no mask; pass the masked array's .filled()")
    if is_instance(value, "cupy", "ndarray"):
        value = value.get()
    elif is_instance(value, "torch", "Tensor"):
        value = value.numpy(force=True)
    array = np.asarray(value)
    return array.astype(check_dtype(array.dtype), copy=False)


def check_dtype(dtype: Any) -> np.dtype[Any]:
    """In this machine's byte order."""
    found: np.dtype[Any] = np.dtype(dtype)
    if found.hasobject or not found.itemsize or found.subdtype:
        raise TypeError(f"a distributed array needs elements of one fixed size, not {found}")
    return found if found.isnative else found.newbyteorder("=")


def choose() -> Backend:
    """CuPy in an actor that Ray has given a GPU, and NumPy elsewhere."""
    if is_plain_cpu():
        return Backend()
    context = AcceleratorContext.get()
    if context.module_name != "cuda" or not context.accelerator_count:
        return Backend()
    try:
        return CupyBackend(context.default_device(), import_module("cupy"))
    except ImportError as error:
        raise ImportError(
            "this actor has a GPU, where chunks are CuPy arrays, but CuPy cannot be imported; "
            "install tensorwire[cuda12] or tensorwire[cuda13]"
        ) from error
