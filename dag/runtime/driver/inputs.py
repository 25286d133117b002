"""Matches the arguments of `execute` with the inputs that a graph uses."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...nodes.inputs import InputKey, label_of, part_of, whole_input


class InputSignature:
    def __init__(self, parts: Sequence[InputKey], positions: int) -> None:
        """`positions` also counts those that no step uses."""
        keys = self._keys = [part[0] if isinstance(part, tuple) else part for part in parts]
        self._paths = [(at, part) for at, part in enumerate(parts) if isinstance(part, tuple)]
        self._keywords = [key for key in keys if isinstance(key, str)]
        self._least = max((key + 1 for key in keys if isinstance(key, int)), default=0)
        self._most = max(positions, self._least)
        self._has_whole = None in keys
        if set(keys) == {None} and not positions:
            self._least = self._most = 1
        elif not keys or self._has_whole:
            self._most = max(self._most, 1)

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The value for each part."""
        values = self._arguments(args, kwargs)
        for at, path in self._paths:
            values[at] = _inner_part(values[at], path)
        return values

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        missing = [name for name in self._keywords if name not in kwargs]
        if not missing and self._least <= len(args) <= self._most:
            return [
                whole_input(args, kwargs)
                if key is None
                else (kwargs[key] if isinstance(key, str) else args[key])
                for key in self._keys
            ]
        if len(args) == 1 and not kwargs and self._may_hold_the_parts(args[0]):
            return [args[0] if key is None else _part(args[0], key) for key in self._keys]
        if missing:
            raise ValueError(f"execute() needs the keyword argument(s) {', '.join(missing)}")
        expected = self._least if self._least == self._most else f"{self._least} to {self._most}"
        raise ValueError(
            f"execute() takes {expected} positional argument(s) for this graph, not {len(args)}"
        )

    def _may_hold_the_parts(self, only: Any) -> bool:
        """An array's rows, or a text's letters, must not stand in for forgotten arguments."""
        return self._has_whole or not self._least or isinstance(only, (list, tuple, Mapping))


def _inner_part(value: Any, path: tuple[int | str, ...]) -> Any:
    for depth, key in enumerate(path[1:], start=1):
        try:
            value = part_of(value, key)
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"the graph uses {label_of(path)}, but the {type(value).__name__} that execute() "
                f"was given as {label_of(path[:depth])} has no part {key!r}"
            ) from error
    return value


def _part(whole: Any, key: int | str) -> Any:
    try:
        return part_of(whole, key)
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"the graph uses input[{key!r}], but execute() was given no such argument, "
            f"and its one {type(whole).__name__} has no such part"
        ) from error
