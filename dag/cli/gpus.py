"""Checks of the GPUs, and of the libraries that reach them. None takes memory on a GPU."""

import ctypes
import os
import re
import shutil
import sys
from collections import Counter
from glob import glob
from importlib import import_module
from importlib.metadata import distributions

from .findings import Finding, describe, failed, ok, size, warning
from .software import folder_of, release

INSTALL_CUPY = "Install one CuPy, cupy-cuda12x or cupy-cuda13x, to match `torch.version.cuda`."
INSTALL_NCCL = (
    "Install a CUDA build of torch, which brings NCCL. Only if you use no torch, install "
    "nvidia-nccl-cu12 or nvidia-nccl-cu13, to match CuPy."
)
ENLARGE_SHM = "Enlarge /dev/shm, or start the container with `--shm-size=1g --ulimit memlock=-1`."
#: NCCL's guide advises a size of 1 GB, of which other programs may use a part.
_AMPLE_SHM = 512 << 20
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


def _cuda_of_torch() -> int | None:
    """The major version. The check of torch has imported it, unless it is missing or broken."""
    version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    return int(version.partition(".")[0]) if version else None


def cupy(gpus: int) -> Finding:
    if not gpus:
        return ok(f"{'installed, but ' if folder_of('cupy') else ''}not needed without a GPU")
    wanted = _cuda_of_torch()
    advice = f"Run `pip install cupy-cuda{wanted}x`." if wanted else INSTALL_CUPY
    if not folder_of("cupy"):
        return warning(f"not installed, {_THROUGH_HOST}", advice)
    try:
        module = import_module("cupy")
        built_for = module.cuda.driver.get_build_version() // 1000
        if wanted and built_for != wanted:
            summary = f"{module.__version__} is for CUDA {built_for}, and torch for CUDA {wanted}"
            return warning(summary, f"Uninstall cupy-cuda{built_for}x. {advice}")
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
        return warning("cannot be reached without CuPy", "Fix CuPy first.")
    if len(wheels := _nccl_wheels()) > 1:
        summary = f"{' and '.join(wheels)} have overwritten each other's files"
        advice = (
            f"Run `pip uninstall {' '.join(wheels)}`. Then repeat the command that installed "
            "torch, which restores its own."
        )
        return warning(summary, advice)
    if not binding.available:
        return warning(f"CuPy cannot find it, {_THROUGH_HOST}", INSTALL_NCCL)
    code = binding.get_version()
    version = f"{code // 10000}.{code // 100 % 100}.{code % 100}"
    return ok(version, version=version)


def _nccl_wheels() -> list[str]:
    names = (f"nvidia-nccl-cu{major}" for major in (12, 13))
    return [name for name in names if any(distributions(name=name))]


def shm(gpus: int) -> Finding:
    if not gpus:
        return ok("not needed without a GPU")
    free = shutil.disk_usage("/dev/shm").free
    if free < _AMPLE_SHM:
        summary = f"only {size(free)} free, so NCCL may fail to connect"
        return warning(summary, ENLARGE_SHM, free_bytes=free)
    return ok(f"{size(free)} free for NCCL", free_bytes=free)
