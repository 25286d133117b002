"""Checks of the GPUs, and of the libraries that reach them. None takes memory on a GPU."""

import ctypes
import os
import re
from collections import Counter
from glob import glob
from importlib import import_module

from .findings import Finding, describe, failed, ok, warning
from .software import folder_of, release

INSTALL_CUPY = "Install the one CuPy that suits your CUDA, as with `pip install cupy-cuda13x`."
INSTALL_NCCL = "Install NCCL for your CUDA, as with `pip install nvidia-nccl-cu13`."
_THROUGH_HOST = "so tensors go between GPUs through host memory"
_OLDEST_TORCH = (2, 4)
_CUDA_ERROR_NO_DEVICE = 100


def devices() -> Finding:
    """Asks the driver itself, so that the answer does not depend on torch or CuPy."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return _none_usable(f"the driver does not load ({error})")
    count = ctypes.c_int()
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _CUDA_ERROR_NO_DEVICE):
        return _none_usable(f"the driver gives CUDA error {status}")
    if not count.value:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        reason = "" if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"
        return ok(f"none{reason}", count=0)
    names: Counter[str] = Counter()
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        names[name.value.decode(errors="replace")] += 1
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    listed = ", ".join(f"{number} x {name}" for name, number in names.items())
    newest = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return ok(f"{listed}; the driver runs CUDA up to {newest}", count=count.value)


def _none_usable(reason: str) -> Finding:
    if not glob("/dev/nvidia[0-9]*"):
        return ok("none", count=0)
    advice = "Repair the NVIDIA driver until `nvidia-smi` works. Give a container `--gpus all`."
    return warning(f"this machine has one, but {reason}", advice, count=0)


def torch(gpus: int) -> Finding:
    if not folder_of("torch"):
        if gpus:
            advice = "Run `pip install torch`. Edges keep only torch's tensors on the GPU."
            return warning(f"not installed, {_THROUGH_HOST}", advice)
        return ok("not installed; only torch's tensors need it")
    module = import_module("torch")
    version = str(module.__version__)
    if release(version) < _OLDEST_TORCH:
        advice = "Run `pip install 'torch>={}.{}'`.".format(*_OLDEST_TORCH)
        return warning(f"{version} is too old", advice, version=version)
    if gpus and module.version.cuda is None:
        advice = "Install a build of torch for CUDA."
        return warning(f"{version} is built without CUDA, beside a GPU", advice, version=version)
    if gpus and not module.cuda.is_available():
        advice = "Update the NVIDIA driver, or install a torch for the CUDA that it runs."
        summary = f"{version}, for CUDA {module.version.cuda}, cannot use the GPU"
        return warning(summary, advice, version=version)
    return ok(version, version=version)


def cupy(gpus: int) -> Finding:
    if not gpus:
        return ok(f"{'installed, but ' if folder_of('cupy') else ''}not needed without a GPU")
    if not folder_of("cupy"):
        return warning(f"not installed, {_THROUGH_HOST}", INSTALL_CUPY)
    try:
        module = import_module("cupy")
        module.cuda.runtime.getDeviceCount()
    except Exception as error:
        return warning(f"does not work, {_THROUGH_HOST}: {describe(error)}", INSTALL_CUPY)
    return ok(module.__version__, version=module.__version__)


def nccl(gpus: int) -> Finding:
    setting = os.environ.get("NCCL_COMM_BLOCKING", "")
    if re.fullmatch(r"\s*[-+]?(0[xX])?0+\s*", setting):
        severity = failed if gpus else warning
        summary = f"NCCL_COMM_BLOCKING={setting} asks for a mode that CuPy cannot drive"
        return severity(summary, "Unset NCCL_COMM_BLOCKING.")
    if not gpus:
        return ok("not needed without a GPU")
    try:
        binding = import_module("cupy.cuda.nccl")
    except ImportError:
        return warning("cannot be reached without CuPy", f"Fix CuPy first. {INSTALL_NCCL}")
    if not binding.available:
        return warning(f"CuPy cannot find it, {_THROUGH_HOST}", INSTALL_NCCL)
    code = binding.get_version()
    version = f"{code // 10000}.{code // 100 % 100}.{code % 100}"
    return ok(version, version=version)
