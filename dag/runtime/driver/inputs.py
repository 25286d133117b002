"""Matches the arguments of `execute` with the inputs that a graph uses."""

from collections.abc import Sequence
from typing import Any

from ...nodes.inputs import part_of, whole_input

_Key = int | str | None


class InputSignature:
    def __init__(self, keys: Sequence[_Key], positions: int) -> None:
        """None is the whole input. `positions` also counts those that no step uses."""
        self._keys = keys
        self._keywords = [key for key in keys if isinstance(key, str)]
        self._least = max((key + 1 for key in keys if isinstance(key, int)), default=0)
        self._most = max(positions, self._least)
        self._has_whole = None in keys
        if set(keys) == {None} and not positions:
            self._least = self._most = 1
        elif not keys or self._has_whole:
            self._most = max(self._most, 1)

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The value for each key."""
        missing = [name for name in self._keywords if name not in kwargs]
        if not missing and self._least <= len(args) <= self._most:
            return [
                whole_input(args, kwargs)
                if key is None
                else (kwargs[key] if isinstance(key, str) else args[key])
                for key in self._keys
            ]
        if self._has_whole and len(args) == 1 and not kwargs:
            return [args[0] if key is None else _part(args[0], key) for key in self._keys]
        if missing:
            raise ValueError(f"execute() needs the keyword argument(s) {', '.join(missing)}")
        expected = self._least if self._least == self._most else f"{self._least} to {self._most}"
        raise ValueError(
            f"execute() takes {expected} positional argument(s) for this graph, not {len(args)}"
        )


def _part(whole: Any, key: int | str) -> Any:
    try:
        return part_of(whole, key)
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"the graph uses input[{key!r}], but execute() was given no such argument, "
            f"and its one {type(whole).__name__} has no such part"
        ) from error
