"""The two modules of CuPy that reach the GPU. The test kit substitutes its own."""

import ctypes
import os
import warnings
from importlib import import_module
from typing import Any

_INSTALL_CUPY = (
    "pip install 'tensorwire[cuda12]' or 'tensorwire[cuda13]', to match `torch.version.cuda`"
)
_INSTALL_NCCL = (
    "install a CUDA build of torch, which brings NCCL. Only if you use no torch, "
    "pip install nvidia-nccl-cu12 or nvidia-nccl-cu13, to match CuPy"
)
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
        raise ImportError(f"CuPy cannot be imported ({error}); {_INSTALL_CUPY}") from error


def nccl() -> Any:
    """`cupy.cuda.nccl`. Raises ImportError, with the fix, if it cannot be used."""
    module = _load("nccl")
    if not module.available:
        raise ImportError(f"CuPy cannot find the NCCL library; {_INSTALL_NCCL}")
    return module


def revoke(communicator: Any) -> None:
    """Ends a handle's kernels, and the waits of a thread inside it, without freeing it. CuPy lacks
    this call. It does nothing before NCCL 2.28."""
    if _substitutes.get("nccl") is not None:
        communicator.revoke()
        return
    library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)  # the one that CuPy has loaded
    if hasattr(library, "ncclCommRevoke") and hasattr(communicator, "comm"):
        library.ncclCommRevoke(ctypes.c_void_p(communicator.comm), 0)


def runtime() -> Any:
    """`cupy.cuda.runtime`."""
    return _load("runtime")
