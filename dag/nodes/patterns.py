"""An argument with holes in it, such as `{"parts": [a, b], "scale": 2}` where a and b are nodes.

A pattern is a leaf, or a Container of patterns. Each stage has its own leaves: nodes and Constants
after `bind`, values in the compiler, slot numbers in a Plan.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

Pattern: TypeAlias = Any

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


@dataclass(frozen=True)
class Container:
    """A dict's items alternate keys and values. For a subclass, the first item is a shell: a
    named tuple's class, or an emptied copy of the list or dict."""

    kind: str
    items: tuple[Pattern, ...]
    has_shell: bool = False


def capture(value: Any, as_leaf: Callable[[Any], Any]) -> Pattern:
    """`as_leaf` returns the leaf for an object, or None. What has no leaves is one Constant."""
    return _capture(value, as_leaf, {})


def _capture(value: Any, as_leaf: Callable[[Any], Any], seen: dict[int, Pattern]) -> Pattern:
    if type(value) in _ATOMS:
        return Constant(value)
    if (leaf := as_leaf(value)) is not None:
        return leaf
    if not isinstance(value, (list, tuple, dict)):
        return Constant(value)
    # Each container is searched once: shared or cyclic ones have exponentially many paths.
    if id(value) in seen:
        return seen[id(value)]
    constant = seen[id(value)] = Constant(value)
    parts = list(chain.from_iterable(value.items()) if isinstance(value, dict) else value)
    if _ATOMS.issuperset(map(type, parts)):
        return constant
    items = [_capture(part, as_leaf, seen) for part in parts]
    if all(type(item) is Constant for item in items):
        return constant
    kind = next(base for base in (list, tuple, dict) if isinstance(value, base))
    shell = [] if type(value) is kind else [Constant(_shell(value))]
    # The constant stays in `seen` too, so that no other object takes the value's id.
    seen[id(constant)] = constant
    captured = seen[id(value)] = Container(kind.__name__, (*shell, *items), has_shell=bool(shell))
    return captured


def _shell(container: Any) -> Any:
    if isinstance(container, tuple):
        return type(container)
    emptied = copy.copy(container)
    emptied.clear()
    return emptied


def leaves(patterns: Iterable[Pattern]) -> Iterator[Any]:
    for pattern in patterns:
        if type(pattern) is Container:
            yield from leaves(pattern.items)
        else:
            yield pattern


def replace_leaves(pattern: Pattern, replace: Callable[[Any], Any]) -> Pattern:
    if type(pattern) is not Container:
        return replace(pattern)
    items = tuple(replace_leaves(item, replace) for item in pattern.items)
    return Container(pattern.kind, items, pattern.has_shell)


def assemble(pattern: Pattern, value_of: Callable[[Any], Any]) -> Any:
    if type(pattern) is not Container:
        return value_of(pattern)
    items = [assemble(item, value_of) for item in pattern.items]
    shell = items.pop(0) if pattern.has_shell else None
    if pattern.kind == "tuple":
        return tuple(items) if shell is None else getattr(shell, "_make", shell)(items)
    if pattern.kind == "list":
        container = [] if shell is None else copy.copy(shell)
        container.extend(items)
        return container
    mapping = {} if shell is None else copy.copy(shell)
    for key, item in zip(items[::2], items[1::2], strict=True):
        mapping[key] = item
    return mapping


def render(pattern: Pattern, text_of: Callable[[Any], str]) -> str:
    if type(pattern) is not Container:
        return text_of(pattern)
    texts = [render(item, text_of) for item in pattern.items[pattern.has_shell :]]
    if pattern.kind == "dict":
        return "{" + ", ".join(map("{}: {}".format, texts[::2], texts[1::2])) + "}"
    return ("[{}]" if pattern.kind == "list" else "({})").format(", ".join(texts))
