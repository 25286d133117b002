"""Takes nested containers apart, and builds them again around other leaves."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

#: Members' containers match if they are of one category and have the same labels.
SEQUENCE, MAPPING, RECORD = "a list or tuple", "a dict", "a named tuple or dataclass"
#: None for a leaf. For a container: its class, its keys or None, and its children's structures.
Structure: TypeAlias = tuple[type, tuple[Any, ...] | None, tuple[Any, ...]] | None

_MAX_DEPTH = 100


class Flat(NamedTuple):
    structure: Structure
    leaves: list[Any]
    #: Of its defaultdicts. They are no part of the structure, which is compared and sent.
    factories: list[Any]


@lru_cache(maxsize=256)
def category_of(kind: type) -> str | None:
    """None for a leaf."""
    if issubclass(kind, Mapping):
        return MAPPING
    if dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return RECORD
    return SEQUENCE if issubclass(kind, (list, tuple)) else None


def flatten(tree: Any) -> Flat:
    leaves: list[Any] = []
    factories: list[Any] = []
    return Flat(_flatten(tree, leaves, factories, 0), leaves, factories)


def _flatten(tree: Any, leaves: list[Any], factories: list[Any], depth: int) -> Structure:
    kind: Any = type(tree)
    if (category := category_of(kind)) is None:
        leaves.append(tree)
        return None
    if depth == _MAX_DEPTH:
        raise ValueError(f"an input contains itself, or is nested more than {_MAX_DEPTH} deep")
    keys: tuple[Any, ...] | None
    if category is MAPPING:
        keys, values = tuple(tree), list(tree.values())
        if isinstance(tree, defaultdict):
            factories.append(tree.default_factory)
    elif isinstance(tree, (list, tuple)):
        keys, values = kind._fields if category is RECORD else None, list(tree)
    else:
        keys = tuple(field.name for field in dataclasses.fields(tree))
        values = [getattr(tree, name) for name in keys]
    if any(map(category_of, set(map(type, values)))):
        return kind, keys, tuple([_flatten(one, leaves, factories, depth + 1) for one in values])
    leaves += values
    return kind, keys, (None,) * len(values)


def rebuild(flat: Flat, leaves: Sequence[Any]) -> Any:
    """New containers like those of `flat`, with these leaves."""
    return _rebuild(flat.structure, iter(leaves), iter(flat.factories))


def _rebuild(structure: Structure, leaves: Iterator[Any], factories: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    factory = next(factories) if issubclass(kind, defaultdict) else None
    values = [next(leaves) if one is None else _rebuild(one, leaves, factories) for one in children]
    return make(kind, keys, values, factory)


def make(kind: Any, keys: Any, values: list[Any], factory: Any = None) -> Any:
    if keys is None:
        return kind(values)
    if category_of(kind) is MAPPING:
        items = dict(zip(keys, values, strict=True))
        if kind is dict:
            return items
        return kind(factory, items) if issubclass(kind, defaultdict) else kind(items)
    if issubclass(kind, tuple):
        return kind._make(values)
    record = object.__new__(kind)  # as pickle does, for its __init__ may take other arguments
    for name, value in zip(keys, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def labels_of(structure: Structure) -> list[str]:
    """What leads from a container to each child, as Python writes it: [0], ['key'] or .field."""
    assert structure is not None
    kind, keys, children = structure
    if keys is None:
        return [f"[{index}]" for index in range(len(children))]
    if category_of(kind) is RECORD:
        return [f".{name}" for name in keys]
    labels = [f"[{_show_key(key)}]" for key in keys]
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise ValueError(f"a dict has two keys that both read {twice}")
    return labels


def _show_key(key: Any) -> str:
    """The same text in every process, for keys that are equal."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, Integral) or (isinstance(key, float) and key.is_integer()):
        return str(int(key))
    if isinstance(key, float):
        return float.__repr__(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(_show_key, key))}{',' * (len(key) == 1)})"
    if isinstance(key, Enum):
        return f"{type(key).__name__}.{key.name}"
    if key is None or type(key) is bytes:
        return repr(key)
    raise TypeError(
        f"members match the keys of their dicts, and cannot match a {type(key).__name__}; "
        "use strings, numbers, enums or tuples of those"
    )


def paths_of(structure: Structure, path: str = "") -> Iterator[str]:
    """Of each leaf."""
    if structure is None:
        yield path
        return
    for label, child in zip(labels_of(structure), structure[2], strict=True):
        yield from paths_of(child, path + label)


def at(path: str, error: Exception) -> Exception:
    """The error, made to name the entry that it is about."""
    if not path:
        return error
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"at {path}: {error}")
