"""Calls `tensorwire.dag.install()` the moment the program has imported Ray."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

#: Ours import Ray while they load, and must be whole before `install` can be reached.
_WATCHED = ("ray", "tensorwire.channels", "tensorwire.dag")


class _Watcher:
    def __init__(self) -> None:
        self._is_busy = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _WATCHED or self._is_busy:
            return None
        self._is_busy = True
        try:
            spec = find_spec(name)
        finally:
            self._is_busy = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._is_busy = True
            try:
                loader.exec_module(module)
            finally:
                self._is_busy = False
            sys.meta_path.remove(self)
            _install()

        loader.exec_module = exec_module


def _install() -> None:
    import_module("tensorwire.dag").install()


def install_when_ray_is_imported() -> None:
    if sys.modules.get("ray") is not None:
        _install()
    else:
        sys.meta_path.insert(0, _Watcher())
