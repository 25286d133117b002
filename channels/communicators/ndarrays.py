"""What the communicators know of arrays: torch's, NumPy's and CuPy's, their dtypes, and how
NCCL reduces them. No library is imported before one of its arrays is met."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from enum import Enum
from functools import lru_cache
from importlib import import_module
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..platform.reduce_op import ReduceOp

TORCH, NUMPY, CUPY = "torch", "numpy", "cupy"

#: The dtypes that NCCL reduces on every GPU, and its numbers for them.
NCCL_TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
NCCL_OPS = {ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3, ReduceOp.AVG: 4}

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_FLOATS = {"float16", "bfloat16", "float32", "float64", "float128"}
_TINY_FLOATS = {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_SAME_SIZE_INTEGER = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


class Description(NamedTuple):
    library: str
    pointer: int
    shape: tuple[int, ...]
    #: In bytes.
    strides: tuple[int, ...]
    count: int  # type: ignore[assignment]  # hides tuple.count
    #: As all three libraries spell it: "float32", "bool", "bfloat16".
    dtype: str
    itemsize: int
    #: "cpu", or such as "cuda:0".
    device: str

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize


def library_of(array: object) -> str:
    """Raises TypeError for anything but an array."""
    return _library_of(type(array))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _library_of(kind: type) -> str:
    for library, name in ((TORCH, "Tensor"), (NUMPY, "ndarray"), (CUPY, "ndarray")):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    raise TypeError(f"expected a torch tensor, or a NumPy or CuPy array, not a {kind.__name__}")


@lru_cache(maxsize=256)
def dtype_name(dtype: Any) -> str:
    """For a dtype of any of the libraries, or its name. Byte order is left out."""
    if type(dtype).__module__ == TORCH:
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and (dtype in _TINY_FLOATS or dtype in ("bfloat16", "complex32")):
        return dtype
    found = import_module(NUMPY).dtype(dtype)
    if found.hasobject or found.fields is not None:
        raise TypeError(f"a communicator carries plain elements, and not those of dtype {found}")
    return str(found.newbyteorder("="))


@lru_cache(maxsize=256)
def dtype_in(library: str, name: str) -> Any:
    try:
        found = getattr(import_module(TORCH), name) if library == TORCH else name
        return found if library == TORCH else import_module(NUMPY).dtype(found)
    except (AttributeError, TypeError):
        raise TypeError(f"{library} has no dtype {name}") from None


def describe(array: Any) -> Description:
    library = library_of(array)
    shape, size, dtype = tuple(array.shape), array.itemsize, dtype_name(array.dtype)
    if library == TORCH:
        _check_strided(array)
        strides = tuple(stride * size for stride in array.stride())
        pointer, count = array.data_ptr(), array.numel()
    else:
        strides, count = array.strides, array.size
        pointer = array.data.ptr if library == CUPY else array.__array_interface__["data"][0]
    return Description(library, pointer, shape, strides, count, dtype, size, device_of(array))


def device_of(array: Any) -> str:
    library = library_of(array)
    if library == TORCH:
        return "cpu" if array.is_cpu else str(array.device)
    return "cpu" if library == NUMPY else f"cuda:{array.device.id}"


def _check_strided(tensor: Any) -> None:
    if tensor.layout is not sys.modules[TORCH].strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            "a communicator carries dense tensors, not sparse, nested or quantized ones"
        )
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no elements to carry")


def check_not_freed(tensor: Any) -> None:
    """Sharded training resizes storages to nothing, which leaves their views only an offset."""
    if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize):
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")


def check_not_expanded(array: Any, name: str) -> None:
    """For an array that is to be written."""
    found = describe(array)
    axes = zip(found.shape, found.strides, strict=True)
    if found.count and any(length > 1 and not stride for length, stride in axes):
        raise ValueError(f"{name} is an expanded view, whose elements share their memory")
    if found.count and _overlaps_itself(found):
        raise ValueError(f"{name} is a view whose elements overlap in memory")


def _overlaps_itself(array: Description) -> bool:
    """Two elements that meet have a first axis on which their indexes differ."""
    pairs = zip(array.strides, array.shape, strict=True)
    axes, reach = sorted((abs(stride), length) for stride, length in pairs if length > 1), 0
    for index, (stride, length) in enumerate(axes):
        if stride < reach + array.itemsize:
            strides, shape = zip(*reversed(axes[: index + 1]), strict=True)
            first = array._replace(shape=(1, *shape[1:]), strides=strides)
            rest = first._replace(pointer=array.pointer + stride, shape=(length - 1, *shape[1:]))
            if _share_memory(first, rest):
                return True
        reach += stride * (length - 1)
    return False


def check_apart(arrays: Sequence[Any], name: str) -> None:
    """For arrays that are all to be written. They may interleave, as the columns of a matrix do."""
    spans = sorted(
        (found.device, *_bounds(found), index, found)
        for index, found in enumerate(map(describe, arrays))
        if found.count and found.pointer
    )
    for position, (device, _, stop, index, one) in enumerate(spans, 1):
        for other_device, start, _, other_index, other in islice(spans, position, None):
            if other_device != device or start >= stop:
                break
            if _share_memory(one, other):
                first, second = sorted((index, other_index))
                raise ValueError(
                    f"{name}[{first}] and {name}[{second}] share memory, so they cannot both hold "
                    f"a result; make a separate array for each"
                )


def _share_memory(one: Description, other: Description) -> bool:
    """NumPy works it out from the addresses and reads nothing, so this serves for any device."""
    numpy = import_module(NUMPY)

    def outline(array: Description) -> Any:
        layout = {"shape": array.shape, "strides": array.strides, "typestr": f"V{array.itemsize}"}
        interface = {"version": 3, "data": (array.pointer, True), **layout}
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(numpy.shares_memory(outline(one), outline(other)))


def is_packed(array: Any) -> bool:
    """Whether its memory is exactly its elements, in row-major order and native byte order."""
    if library_of(array) == TORCH:
        _check_strided(array)
        return bool(array.is_contiguous()) and not (array.is_conj() or array.is_neg())
    return bool(array.flags.c_contiguous and array.dtype.isnative)


def packed(array: Any) -> Any:
    """Its own memory if that is packed, and otherwise a packed copy. Never part of autograd."""
    if library_of(array) == TORCH:
        array = array.detach() if array.requires_grad else array
        _check_strided(array)
        check_not_freed(array)
    elif hasattr(array, "mask"):
        raise TypeError("a communicator cannot carry a masked array's mask; fill it first")
    return array if is_packed(array) else snapshot(array)


def snapshot(array: Any) -> Any:
    """A packed copy."""
    duplicate = empty_like(array)
    copy(duplicate, array)
    return duplicate


def empty(library: str, shape: Sequence[int], dtype: Any, device: Any = "cpu") -> Any:
    """CuPy allocates on its current device."""
    dtype = dtype_in(library, dtype_name(dtype))
    if library == TORCH:
        return sys.modules[TORCH].empty(tuple(shape), dtype=dtype, device=device)
    return import_module(library).empty(tuple(shape), dtype)


def empty_like(array: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
    """Packed, and of the same library and device."""
    library = library_of(array)
    shape, dtype = array.shape if shape is None else shape, array.dtype if dtype is None else dtype
    if library == CUPY:
        with array.device:
            return empty(CUPY, shape, dtype)
    return empty(library, shape, dtype, array.device if library == TORCH else "cpu")


def reinterpreted(array: Any, dtype: str) -> Any:
    """A flat view of a packed array's memory, as another dtype."""
    library = library_of(array)
    if library != TORCH:
        return array.reshape(-1).view(dtype_in(library, dtype))
    if not array.numel():
        return empty_like(array, (0,), dtype)
    # Strides of axes of length 1 are arbitrary, and `view` would refuse some.
    flat = array.detach().as_strided((array.numel(),), (1,))
    return flat.view(dtype_in(TORCH, dtype))


def converted(array: Any, dtype: str) -> Any:
    """The same numbers in another dtype, packed."""
    library = library_of(array)
    target = dtype_in(library, dtype)
    return packed(array.to(target) if library == TORCH else array.astype(target, copy=False))


def copy(destination: Any, source: Any) -> None:
    """Between any two libraries, devices and layouts, on the current stream. The dtypes and the
    numbers of elements must be equal. The two may overlap."""
    to, of = describe(destination), describe(source)
    if (to.dtype, to.count) != (of.dtype, of.count):
        raise ValueError(
            f"cannot copy {of.count} elements of {of.dtype} into {to.count} of {to.dtype}"
        )
    if to.library != NUMPY and to != of and _may_overlap(to, of):  # NumPy sees to that
        source = snapshot(source)
    with destination.device if to.library == CUPY else nullcontext():  # CuPy works on the current
        if to.library != of.library:
            source = _as_library(to.library, source)
        source = source if to.shape == of.shape else packed(source).reshape(to.shape)
        if to.library == TORCH:
            _copy_tensor(destination.detach(), source.detach())
        else:
            destination[...] = source


def _bounds(array: Description) -> tuple[int, int]:
    spans = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return array.pointer + below, array.pointer + above + array.itemsize


def _may_overlap(one: Description, other: Description) -> bool:
    if not one.count or not one.pointer or one.device != other.device:
        return False
    (start, stop), (other_start, other_stop) = _bounds(one), _bounds(other)
    return start < other_stop and other_start < stop


def _copy_tensor(destination: Any, source: Any) -> None:
    integer = _SAME_SIZE_INTEGER.get(source.itemsize)
    is_lazy = source.is_conj() or source.is_neg() or destination.is_conj() or destination.is_neg()
    if integer and not is_lazy:  # torch cannot copy some of its dtypes
        dtype = dtype_in(TORCH, integer)
        destination, source = destination.view(dtype), source.view(dtype)
    if destination.is_inference():
        with sys.modules[TORCH].inference_mode():
            destination.copy_(source)
    else:
        destination.copy_(source)


def _as_library(library: str, array: Any) -> Any:
    """Shares memory where it can. DLPack orders the two libraries' current streams."""
    module, array = import_module(library), packed(array)
    if library != NUMPY and device_of(array) != "cpu":
        return module.from_dlpack(array)
    host = to_numpy(array)
    if library == TORCH:
        return module.from_numpy(host if host.flags.writeable else host.copy())
    return module.asarray(host)


def to_numpy(array: Any) -> Any:
    """On the host, sharing memory if it is there already."""
    library = library_of(array)
    if library == TORCH:
        dtype_in(NUMPY, dtype_name(array.dtype))
        return array.numpy(force=True) if array.is_cpu else array.detach().cpu().numpy(force=True)
    return array if library == NUMPY else array.get()


def as_reduce_op(op: object) -> ReduceOp:
    """By name, because the enums of Ray, NCCL and torch number their operations differently."""
    if type(op) is ReduceOp:
        return op
    is_named = isinstance(op, Enum) or type(op).__module__.startswith("torch.")
    name = str(getattr(op, "name", "") if is_named else op).upper()
    name = {"PROD": "PRODUCT", "MEAN": "AVG"}.get(name, name)
    if not (is_named or isinstance(op, str)) or name not in ReduceOp.__members__:
        raise ValueError(f"op must be a ReduceOp ({', '.join(ReduceOp.__members__)}), not {op!r}")
    return ReduceOp[name]


@lru_cache(maxsize=256)
def check_reducible(dtype: str, op: ReduceOp) -> None:
    """Raises ValueError if the operation has no meaning for the dtype."""
    if dtype == "bool":
        has_meaning = op is not ReduceOp.AVG
    elif dtype in _COMPLEX_PARTS:
        has_meaning = op not in (ReduceOp.MAX, ReduceOp.MIN)
    else:
        has_meaning = dtype in _INTEGERS or dtype in _FLOATS or dtype in _TINY_FLOATS
    if not has_meaning:
        raise ValueError(f"{op.name} has no meaning for elements of dtype {dtype}")


class Reduction(NamedTuple):
    """How NCCL gets the right result for a dtype and an operation."""

    #: "view" the memory as `dtype`; "convert" to it and back; or "gather" and reduce locally.
    method: str
    dtype: str
    op: ReduceOp
    #: Whether the result is then divided by the number of members: toward zero, for integers.
    divides: bool = False


@lru_cache(maxsize=256)
def reduction_for(dtype: str, op: ReduceOp) -> Reduction:
    check_reducible(dtype, op)
    if dtype == "bool":  # a sum would leave bytes above 1
        is_any = op in (ReduceOp.SUM, ReduceOp.MAX)
        return Reduction("view", "uint8", ReduceOp.MAX if is_any else ReduceOp.MIN)
    if dtype in _COMPLEX_PARTS:
        if op is ReduceOp.PRODUCT:
            return Reduction("gather", dtype, op)
        return Reduction("view", _COMPLEX_PARTS[dtype], op)
    if dtype in _TINY_FLOATS:
        return Reduction("convert", "float32", op)
    if op is ReduceOp.AVG and dtype in _INTEGERS and dtype != "uint64":
        return Reduction("convert", "int64", ReduceOp.SUM, divides=True)  # so the sum does not wrap
    if dtype in ("int16", "uint16"):
        return Reduction("convert", "int32", op)
    return Reduction("view", dtype, op)
