"""Turns a user's nested mapping into named blocks, and back."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..imported import imported
from ..regions import Region, Shape, whole
from .dtypes import dtype_of
from .layouts import Entry, Path
from .shards import Shard, is_dtensor, shards_of


class Block(NamedTuple):
    """A tensor or array of this process, which holds one region of an entry."""

    name: str
    region: Region
    data: Any

    @property
    def identity(self) -> Hashable:
        """Equal for tied weights."""
        data = self.data
        if isinstance(data, np.ndarray):
            return data.__array_interface__["data"][0], data.dtype, data.strides, self.region
        memory = data.data_ptr() or id(data), data.device, data.is_conj(), data.is_neg()
        return memory, data.dtype, data.stride(), self.region


@dataclass
class State:
    entries: dict[str, Entry] = field(default_factory=dict)
    #: None of them is empty.
    blocks: list[Block] = field(default_factory=list)


def flatten(mapping: Any, is_target: bool) -> State:
    """An entry's name is its keys joined by dots, so nesting makes no difference to it."""
    if not isinstance(mapping, Mapping):
        raise TypeError(
            "the weights must be a mapping of names to tensors, such as model.state_dict(), not "
            f"a {type(mapping).__name__}"
        )
    state = State()
    for path, value in _leaves(mapping, ()):
        name = ".".join(map(str, path))
        if name in state.entries:
            raise ValueError(f"two entries are named {name!r}, once their keys are joined by dots")
        model, shape, pieces = _split(name, value, is_target)
        is_torch = not isinstance(model, np.ndarray)
        state.entries[name] = Entry(path, is_torch, dtype_of(model.dtype), shape)
        state.blocks += [Block(name, region, data) for region, data in pieces if all(region)]
    return state


def _leaves(mapping: Mapping[Any, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for key, value in mapping.items():
        if not isinstance(key, (str, int, np.integer)):
            raise TypeError(f"the keys of weights must be strings or integers, not {key!r}")
        path = (*above, str.__str__(key) if isinstance(key, str) else int(key))
        if isinstance(value, Mapping):
            yield from _leaves(value, path)
        else:
            yield path, value


def _split(name: str, value: Any, is_target: bool) -> tuple[Any, Shape, list[tuple[Region, Any]]]:
    """Something with the entry's dtype, its whole shape, and its blocks."""
    is_list = isinstance(value, (list, tuple)) and value and set(map(type, value)) == {Shard}
    if isinstance(value, Shard):
        return value.local, value.shape, [(value.region, _checked(name, value.local, is_target))]
    if is_dtensor(value):
        shards, model, shape = list(shards_of(name, value)), value, tuple(value.shape)
    elif is_list:
        shards, model, shape = value, value[0].local, value[0].shape
        if len({(one.shape, dtype_of(one.local.dtype)) for one in shards}) > 1:
            raise ValueError(f"the shards of {name!r} differ in their dtype or whole shape")
    else:
        data = _checked(name, value, is_target)
        return data, tuple(data.shape), [(whole(data.shape), data)]
    return model, shape, [(one.region, _checked(name, one.local, is_target)) for one in shards]


def _checked(name: str, value: Any, is_target: bool) -> Any:
    torch = imported("torch")
    if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not is_target):
        data, strides = np.asarray(value), value.strides
        fault = _fault_of_array(value, is_target)
    elif torch is not None and isinstance(value, torch.Tensor):
        fault = _fault_of_tensor(value, torch)
        data, strides = (value, ()) if fault else (value.detach(), value.stride())
    else:
        raise TypeError(
            f"the entry {name!r} is a {type(value).__name__}, and must be a tensor, a NumPy array, "
            "a DTensor, a Shard or a list of Shards"
        )
    is_repeated = 0 in strides and any(
        length > 1 and not stride for length, stride in zip(data.shape, strides, strict=True)
    )
    if fault is None and is_target and is_repeated and all(data.shape):
        fault = "is expanded, so its elements share memory and cannot be loaded"
    if fault is not None:
        raise ValueError(f"the entry {name!r} {fault}")
    return data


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
