"""Hooks a module of Ray's without importing it, for those that import torch and CuPy."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._hook = hook

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._hook(module)

        loader.exec_module = exec_module


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    if sys.modules.get(name) is not None:
        hook(import_module(name))  # which waits for another thread that is importing it
    else:
        sys.meta_path.insert(0, _Finder(name, hook))
