"""Turns a user's nested mapping into named blocks, and back.

A program passes much the same mapping again and again. So each call only looks at its tensors, and
what follows from their names and shapes is an `Outline`, which is worked out once.
"""

import operator
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._native._core import span_at
from ..imported import imported
from ..regions import Region, Shape
from .dtypes import Dtype, dtype_of
from .layouts import CACHED, Entry, Path
from .shards import Shard, is_dtensor, shards_of

#: The offset and shape of a block, and its number.
_Place: TypeAlias = tuple[Shape, Shape, int]
#: An entry's path, whether it is torch's, its own dtype object, its whole shape and its blocks.
_Leaf: TypeAlias = tuple[Path, bool, Any, Shape, tuple[_Place, ...]]


class Block(NamedTuple):
    """One region of an entry, which a tensor or array of this process holds."""

    name: str
    region: Region
    #: Among the state's locals. It is the same for tied weights.
    number: int


class Outline:
    """Equal outlines are usually one object, so plans can be cached by identity."""

    def __init__(self, leaves: tuple[_Leaf, ...]) -> None:
        self.entries: dict[str, Entry] = {}
        #: None of them is empty.
        self.blocks: list[Block] = []
        for path, is_torch, dtype, shape, places in leaves:
            if (name := _name(path)) in self.entries:
                raise ValueError(
                    f"two entries are named {name!r}, once their keys are joined by dots"
                )
            self.entries[name] = Entry(path, is_torch, dtype_of(dtype), tuple(shape))
            self.blocks += [
                Block(name, tuple(map(range, offset, map(operator.add, offset, own))), number)
                for offset, own, number in places
                if all(own)
            ]

    @cached_property
    def needs(self) -> dict[tuple[str, Shape, Region], None]:
        """As a target."""
        return {(name, self.entries[name].shape, region): None for name, region, _ in self.blocks}


_outline = lru_cache(CACHED)(Outline)


class Local(NamedTuple):
    """A tensor or array of the user's."""

    data: Any
    dtype: Dtype
    #: Its memory as an array, if its rows can be copied as they are.
    raw: Any
    #: Of a tensor, which may be given other memory while a load waits.
    address: int = 0


class State(NamedTuple):
    outline: Outline
    locals: list[Local]

    @property
    def has_moved(self) -> bool:
        return any(one.address and one.address != one.data.data_ptr() for one in self.locals)


def flatten(mapping: Any, is_target: bool) -> State:
    if not isinstance(mapping, Mapping):
        raise TypeError(
            "the weights must be a mapping of names to tensors, such as model.state_dict(), not "
            f"a {type(mapping).__name__}"
        )
    leaves: list[_Leaf] = []
    found: list[Local] = []
    numbers: dict[Hashable, int] = {}
    torch = imported("torch")
    for path, value in _leaves(mapping, ()):
        model, shape, pieces = _split(path, value)
        places = []
        for offset, data in pieces:
            local, identity = _examine(path, data, is_target, torch)
            if (number := numbers.setdefault(identity, len(found))) == len(found):
                found.append(local)
            places.append((offset, data.shape, number))
        is_torch = not isinstance(model, (np.ndarray, np.generic))
        leaves.append((path, is_torch, model.dtype, shape, tuple(places)))
    return State(_outline(tuple(leaves)), found)


def _name(path: Path) -> str:
    """Nesting makes no difference to it."""
    return ".".join(map(str, path))


def _leaves(mapping: Mapping[Any, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for key, value in mapping.items():
        if not isinstance(key, (str, int, np.integer)):
            raise TypeError(f"the keys of weights must be strings or integers, not {key!r}")
        path = (*above, str.__str__(key) if isinstance(key, str) else int(key))
        if isinstance(value, Mapping):
            yield from _leaves(value, path)
        else:
            yield path, value


def _split(path: Path, value: Any) -> tuple[Any, Shape, list[tuple[Shape, Any]]]:
    """Something with the entry's dtype, its whole shape, and its blocks with their offsets."""
    if isinstance(value, Shard):
        return value.local, value.shape, [(value.offset, value.local)]
    if is_dtensor(value):
        shards, model, shape = list(shards_of(_name(path), value)), value, value.shape
    elif isinstance(value, (list, tuple)) and value and set(map(type, value)) == {Shard}:
        shards, model, shape = list(value), value[0].local, value[0].shape
        if len({(one.shape, dtype_of(one.local.dtype)) for one in shards}) > 1:
            raise ValueError(f"the shards of {_name(path)!r} differ in their dtype or whole shape")
    else:
        shape = getattr(value, "shape", ())
        return value, shape, [((0,) * len(shape) if isinstance(shape, tuple) else (), value)]
    return model, shape, [(one.offset, one.local) for one in shards]


def _examine(path: Path, value: Any, is_target: bool, torch: Any) -> tuple[Local, Hashable]:
    """Also gives what is equal for tied weights."""
    if torch is not None and isinstance(value, torch.Tensor):
        fault, describe = _fault_of_tensor(value, torch), _describe_tensor
    elif isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not is_target):
        fault, describe = _fault_of_array(value, is_target), _describe_array
    else:
        raise TypeError(
            f"the entry {_name(path)!r} is a {type(value).__name__}, and must be a tensor, a NumPy "
            "array, a DTensor, a Shard or a list of Shards"
        )
    if fault is None:
        local, memory, strides = describe(value, torch)
        shape = value.shape
        is_repeated = 0 in strides and any(
            length > 1 and not stride for length, stride in zip(shape, strides, strict=True)
        )
        if not (is_target and is_repeated and all(shape)):
            return local, (memory, local.dtype, shape, strides)
        fault = "is expanded, so its elements share memory and cannot be loaded"
    raise ValueError(f"the entry {_name(path)!r} {fault}")


def _describe_array(value: Any, _: Any, /) -> tuple[Local, Hashable, Shape]:
    array = np.asarray(value)
    is_native, strides = array.dtype.isnative, array.strides
    has_rows = is_native and (not strides or strides[-1] == array.itemsize)
    local = Local(array, dtype_of(array.dtype), array if has_rows else None)
    return local, (array.__array_interface__["data"][0], is_native), strides


def _describe_tensor(tensor: Any, torch: Any, /) -> tuple[Local, Hashable, Shape]:
    address, strides, dtype = tensor.data_ptr(), tensor.stride(), dtype_of(tensor.dtype)
    is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    has_rows = is_plain and address and (not strides or strides[-1] == 1)
    if not (has_rows and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
        memory = address or id(tensor), tensor.device, tensor.is_conj(), tensor.is_neg()
        return Local(tensor, dtype, None, address), memory, strides
    # Not `numpy()`, after which torch could never resize or free the storage.
    extent, (shape, storage, steps) = _raw_form(tensor.shape, strides, dtype)
    span: Any = span_at(address, extent, tensor.untyped_storage())
    raw = np.ndarray(shape, storage, span, 0, steps)
    return Local(tensor, dtype, raw, address), address, strides


@lru_cache(4096)
def _raw_form(shape: Shape, strides: Shape, dtype: Dtype) -> tuple[int, tuple[Shape, Any, Shape]]:
    """The bytes from a tensor's first element to its last, and its form in NumPy's terms."""
    steps = tuple(stride * dtype.itemsize for stride in strides)
    extent = dtype.itemsize + sum(map(operator.mul, steps, shape)) - sum(steps)
    return extent if all(shape) else 0, (tuple(shape), np.dtype(dtype.storage), steps)


def _fault_of_array(array: Any, is_target: bool) -> str | None:
    if array.dtype.kind not in "biufc" or not dtype_of(array.dtype).is_in_numpy:
        return f"has the dtype {array.dtype}, and must hold numbers of one of NumPy's own types"
    if hasattr(array, "mask"):
        return "is a masked array, whose mask would be lost"
    return "is read-only" if is_target and not array.flags.writeable else None


def _fault_of_tensor(tensor: Any, torch: Any) -> str | None:
    if tensor.is_meta:
        return "is on the meta device, and has no memory"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "is sparse, quantized or nested, and must be a dense tensor"
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return "has had its memory freed, as FSDP does to a parameter outside its forward pass"
    return None


def nest(entries: Mapping[str, Entry], values: Mapping[str, Any]) -> dict[Any, Any]:
    """With the keys that the writers used."""
    nested: dict[Any, Any] = {}
    for name, entry in entries.items():
        level: Any = nested
        for key in entry.path[:-1]:
            level = level.setdefault(key, {}) if isinstance(level, dict) else None
        if not isinstance(level, dict) or entry.path[-1] in level:
            return dict(values)  # one writer has a tensor where another has a mapping
        level[entry.path[-1]] = values[name]
    return nested
