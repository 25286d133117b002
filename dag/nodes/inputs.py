"""The nodes that stand for the arguments of `execute`."""

import numbers
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

from ..errors import InputKeyError
from .base import DAGNode

_open_blocks: ContextVar[tuple["InputNode", ...]] = ContextVar("open_blocks", default=())


def current_input() -> "InputNode | None":
    """The innermost `with InputNode()` of this thread or task."""
    # A task or thread that was started inside a block inherits it, and may outlive it.
    return next((node for node in reversed(_open_blocks.get()) if node._depth), None)


class InputNode(DAGNode):
    """The argument of `execute`. With several, `inp[0]` is a positional one, and `inp["k"]` and
    `inp.k` are the keyword k. Inside its `with` block, every `bind` makes a tensorwire node."""

    def __init__(self, *args: Any, input_type: Any = None, **kwargs: Any) -> None:
        if args or kwargs:
            raise ValueError("InputNode takes no values; give them to execute()")
        self._parts: dict[int | str, InputAttributeNode] = {}
        self._depth = 0
        self._input_type = input_type
        super().__init__("input")

    def __enter__(self) -> "InputNode":
        self._depth += 1
        _open_blocks.set((*_open_blocks.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        # Not by depth alone, since another thread may be in a block of the same node.
        blocks = list(_open_blocks.get())[::-1]
        if self in blocks:
            blocks.remove(self)
        _open_blocks.set(tuple(node for node in reversed(blocks) if node._depth))

    def __getitem__(self, key: int | str) -> "InputAttributeNode":
        if isinstance(key, numbers.Integral) and int(key) >= 0:
            key = int(key)
        elif not isinstance(key, str):
            raise InputKeyError(f"an input is selected by a position from 0 or a name, not {key!r}")
        if key not in self._parts:
            self._parts[key] = InputAttributeNode(self, key)
        return self._parts[key]

    def __getattr__(self, name: str) -> "InputAttributeNode":
        if name.startswith("_"):  # libraries probe for such names
            raise AttributeError(f"InputNode has no attribute {name!r}; write inp[{name!r}]")
        return self[name]

    def __iter__(self) -> NoReturn:
        raise TypeError("an InputNode cannot be unpacked; write inp[0], inp[1] and so on")

    def _copy_with(self, value_of: Callable[[DAGNode], Any]) -> "InputNode":
        copy = super()._copy_with(value_of)
        copy._parts = {}
        return copy

    def get_result_type(self) -> str | None:
        return _type_name(self._input_type)


class InputAttributeNode(DAGNode):
    """One argument of `execute`."""

    def __init__(self, dag_input_node: InputNode, key: int | str) -> None:
        self._key = key
        super().__init__(f"input[{key!r}]", (), {}, {}, {"dag_input_node": dag_input_node})
        self._depend_on(dag_input_node)

    @property
    def key(self) -> int | str:
        return self._key

    @property
    def _input(self) -> InputNode:
        return self._other["dag_input_node"]  # type: ignore[no-any-return]

    def _origins(self) -> list[DAGNode]:
        return [self, *self._children()]

    def get_result_type(self) -> str | None:
        types = self._input._input_type
        return _type_name(types.get(self._key)) if isinstance(types, dict) else None


def _type_name(kind: Any) -> str | None:
    return f"{kind.__module__}.{kind.__qualname__}" if isinstance(kind, type) else None


class DAGInputData:
    """The whole input, when `execute` was given anything but one positional argument."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args = args
        self._kwargs = kwargs

    def __getitem__(self, key: int | str) -> Any:
        return self._kwargs[key] if isinstance(key, str) else self._args[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._kwargs:
            raise AttributeError(f"execute() was given no keyword {name!r}")
        return self._kwargs[name]

    def __repr__(self) -> str:
        return f"DAGInputData(args={self._args!r}, kwargs={self._kwargs!r})"


def whole_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)


def part_of(whole: Any, key: int | str) -> Any:
    by_attribute = isinstance(key, str) and not isinstance(whole, (Mapping, DAGInputData))
    return getattr(whole, str(key)) if by_attribute and hasattr(whole, str(key)) else whole[key]
