"""Acts on a module once it has been imported, without importing it.

It is in this package because the command needs it before Ray is imported, and every other package
of ours imports Ray.
"""

import sys
from collections.abc import Callable, Collection
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(names: Collection[str], hook: Callable[[ModuleType], None]) -> None:
    """Calls `hook` once, with the first of these modules to be imported, when that is complete.
    The others do not count while it imports them."""
    if present := [name for name in names if sys.modules.get(name) is not None]:
        hook(import_module(present[0]))  # which waits for another thread that is importing it
    else:
        sys.meta_path.insert(0, _Finder(names, hook))


class _Finder:
    """It stays in `sys.meta_path`, as removing it could make another thread skip a finder."""

    def __init__(self, names: Collection[str], hook: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._hook = hook

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        names, self._names = self._names, ()
        try:
            specs = (finder.find_spec(name, path, target) for finder in _finders())
            spec: ModuleSpec | None = next(filter(None, specs), None)
        finally:
            self._names = names
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            names, self._names = self._names, ()
            try:
                loader.exec_module(module)
            except BaseException:
                self._names = names  # the program may try again
                raise
            self._hook(module)

        loader.exec_module = exec_module


def _finders() -> list[Any]:
    return [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
