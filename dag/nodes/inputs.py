"""The nodes that stand for the arguments of `execute`."""

import numbers
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias, TypeVar

from ..errors import InputKeyError
from .base import STREAM_OPERATIONS, DAGNode, StreamNode

#: What selects a part of the input: a position, a keyword, or a path of keys that starts with one.
#: None is the whole input.
InputKey: TypeAlias = int | str | tuple[int | str, ...] | None
_Input = TypeVar("_Input", bound="_HasParts")

_open_blocks: ContextVar[tuple["InputNode", ...]] = ContextVar("open_blocks", default=())


def current_input() -> "InputNode | None":
    """The innermost `with InputNode()` of this thread or task."""
    # A task or thread that was started inside a block inherits it, and may outlive it.
    return next((node for node in reversed(_open_blocks.get()) if node._depth), None)


def label_of(key: InputKey) -> str:
    path = key if isinstance(key, tuple) else () if key is None else (key,)
    return "input" + "".join(f"[{part!r}]" for part in path)


class _HasParts(DAGNode):
    _parts: dict[int | str, "InputAttributeNode"]
    _path: tuple[int | str, ...]

    def __getattribute__(self, name: str) -> Any:
        # `inp.last` is the keyword of that name. Calling that node gives the stream operation.
        return self[name] if name in STREAM_OPERATIONS else super().__getattribute__(name)

    def __getitem__(self, key: int | str) -> "InputAttributeNode":
        if isinstance(key, numbers.Integral) and (int(key) >= 0 or self._path):
            key = int(key)
        elif not isinstance(key, str):
            index = "an index" if self._path else "a position from 0"
            raise InputKeyError(f"an input is selected by {index} or a name, not {key!r}")
        if key not in self._parts:
            self._parts[key] = InputAttributeNode(self, key)
        return self._parts[key]

    def __getattr__(self, name: str) -> "InputAttributeNode":
        if name.startswith("_"):  # libraries probe for such names
            kind = type(self).__name__
            raise AttributeError(f"{kind} has no attribute {name!r}; write inp[{name!r}]")
        return self[name]

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"an {type(self).__name__} cannot be unpacked; write inp[0], inp[1] and so on"
        )

    def _copy_with(self: _Input, value_of: Callable[[DAGNode], Any]) -> _Input:
        copy = super()._copy_with(value_of)
        copy._parts = {}
        return copy

    def _all_parts(self) -> list["InputAttributeNode"]:
        """At any depth."""
        parts = list(self._parts.values())
        for part in parts:
            parts += part._parts.values()
        return parts


class InputNode(_HasParts):
    """The argument of `execute`. With several, `inp[0]` is a positional one, and `inp["k"]` and
    `inp.k` are the keyword k. Inside its `with` block, every `bind` makes a tensorwire node."""

    def __init__(self, *args: Any, input_type: Any = None, **kwargs: Any) -> None:
        if args or kwargs:
            raise ValueError("InputNode takes no values; give them to execute()")
        self._parts, self._path = {}, ()
        self._depth = 0
        self._has_lockstep = False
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

    def get_result_type(self) -> str | None:
        return _type_name(self._input_type)


class InputAttributeNode(_HasParts):
    """One argument of `execute`, or an item or attribute of one, such as `inp["batch"][0]`."""

    def __init__(self, dag_input_node: _HasParts, key: int | str) -> None:
        self._parts, self._path = {}, (*dag_input_node._path, key)
        super().__init__(label_of(self._path), (), {}, {}, {"dag_input_node": dag_input_node})
        self._depend_on(dag_input_node)

    @property
    def key(self) -> int | str:
        return self._path[-1]

    @property
    def _input_key(self) -> InputKey:
        return self._path if self._path[1:] else self.key

    @property
    def _input(self) -> _HasParts:
        """What it is a part of."""
        return self._other["dag_input_node"]  # type: ignore[no-any-return]

    def _origins(self) -> list[DAGNode]:
        return [self, *(origin for whole in self._children() for origin in whole._origins())]

    def __getattr__(self, name: str) -> "InputAttributeNode":
        if name in ("bind", "remote"):
            raise AttributeError(f"{self!r} stands for a value, which has no .{name} until it runs")
        return super().__getattr__(name)

    def __call__(self, *args: Any, **kwargs: Any) -> StreamNode:
        if args or kwargs or self.key not in STREAM_OPERATIONS:
            raise TypeError(f"{self!r} stands for a value, which cannot be called until it runs")
        return StreamNode(str(self.key), self._input)

    def get_result_type(self) -> str | None:
        types = self._input._input_type if isinstance(self._input, InputNode) else None
        return _type_name(types.get(self.key)) if isinstance(types, dict) else None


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
    # A str is no record with a "title", nor a list one with a "count".
    is_record = not isinstance(whole, (Mapping, DAGInputData, str, bytes, list))
    by_attribute = isinstance(key, str) and is_record and type(whole) is not tuple
    return getattr(whole, str(key)) if by_attribute and hasattr(whole, str(key)) else whole[key]
