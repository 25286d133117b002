"""A short cut for a list, tuple or dict of ordinary tensors, such as a model's weights.

The pickler would spend several times as long on each. The tensors come last among those that
travel beside the message.
"""

import sys
from collections import OrderedDict
from typing import Any

from ...codec.delivery import arrived

#: Below this the pickler is as quick.
_FEWEST = 4
_ATOMS = {str, int}


def take_tensors(value: Any, device: str | None) -> tuple[Any, list[Any]] | None:
    """What to pickle in its place, and its tensors, which are packed. None for any other value."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind not in (dict, OrderedDict, list, tuple) or len(value) < _FEWEST or not torch:
        return None
    tensors = list(value if kind in (list, tuple) else value.values())
    if set(map(type, tensors)) != {torch.Tensor} or len(set(map(id, tensors))) < len(tensors):
        return None
    home, strided = torch.device(device), torch.strided
    for tensor in tensors:
        if (
            tensor.device != home
            or tensor.layout is not strided
            or tensor.requires_grad
            or tensor.__dict__
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
            or not tensor.is_contiguous()
            or tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize  # it has no memory
        ):
            return None
    if kind in (list, tuple):
        return _Loaded(_sequence, kind, len(tensors)), tensors
    attributes = vars(value) if kind is OrderedDict else {}
    if not (set(map(type, value)) <= _ATOMS and _are_only_versions(attributes)):
        return None
    return _Loaded(_mapping, kind, list(value), attributes), tensors


def _are_only_versions(attributes: dict[str, Any]) -> bool:
    """As a state dict has for its modules. Anything else might refer to the tensors."""
    modules = attributes.get("_metadata", {})
    return (
        attributes.keys() <= {"_metadata"}
        and type(modules) in (dict, OrderedDict)
        and set(map(type, modules.values())) <= {dict}
        and {type(note) for notes in modules.values() for note in notes.values()} <= _ATOMS
    )


class _Loaded:
    """It is loaded as the function's result."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _sequence(kind: type, count: int) -> Any:
    return kind(arrived.get()[-count:])


def _mapping(kind: type, keys: list[Any], attributes: dict[str, Any]) -> Any:
    mapping = kind(zip(keys, arrived.get()[-len(keys) :], strict=True))
    if attributes:
        vars(mapping).update(attributes)
    return mapping
