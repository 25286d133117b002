"""The two modules of CuPy that reach the GPU. The test kit substitutes its own."""

import warnings
from importlib import import_module
from typing import Any

_ADVICE = "install CuPy and NCCL for your CUDA, such as `pip install cupy-cuda13x nvidia-nccl-cu13`"
_substitutes: dict[str, Any] = {}


def substitute(nccl: Any, runtime: Any) -> None:
    """None brings back CuPy's."""
    _substitutes.update(nccl=nccl, runtime=runtime)


def _load(name: str) -> Any:
    if _substitutes.get(name) is not None:
        return _substitutes[name]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that NCCL is missing, which we say better
            return import_module(f"cupy.cuda.{name}")
    except ImportError as error:
        raise ImportError(f"CuPy cannot be imported ({error}); {_ADVICE}") from error


def nccl() -> Any:
    """`cupy.cuda.nccl`. Raises ImportError, with the fix, if it cannot be used."""
    module = _load("nccl")
    if not module.available:
        raise ImportError(f"CuPy cannot find the NCCL library; {_ADVICE}")
    return module


def runtime() -> Any:
    """`cupy.cuda.runtime`."""
    return _load("runtime")
