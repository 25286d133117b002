"""Lets a workload import the examples, which are scripts that import each other by bare names."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from . import local_ray

FOLDER = str(Path(local_ray.__file__).parent)


def example(name: str) -> ModuleType:
    sys.modules.setdefault("local_ray", local_ray)
    if FOLDER not in sys.path:
        sys.path.append(FOLDER)
    return import_module(name)
