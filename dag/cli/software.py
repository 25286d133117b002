"""Checks of what is installed."""

import platform
import re
import runpy
import shutil
import subprocess
import sys
from importlib import import_module, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from .findings import Finding, failed, ok, warning

INSTALL = "Install tensorwire with pip, in the Python that runs here."
REBUILD = "Reinstall tensorwire with this Python. Building it needs a C compiler and Python.h."
_OLDEST_NUMPY = (1, 25)
_RAY_CHECK = "platform/ray_versions.py"


def reinstall(name: str) -> str:
    return (
        f"Repair it until `python -c 'import {name}'` works, "
        f"as with `pip install --force-reinstall {name}`."
    )


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(version unknown)"


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def folder_of(package: str) -> Path | None:
    """Without importing it."""
    try:
        spec = find_spec(package)
    except ModuleNotFoundError:
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def names_in(package: str, file: str) -> dict[str, Any]:
    """Runs one file of a package that may be too broken to import."""
    return runpy.run_path(f"{folder_of(package)}/{file}")


def tensorwire(wanted: str | None) -> Finding:
    advice = f"Install tensorwire {wanted} in this node's Python, {sys.executable}."
    if not (folder_of("tensorwire.dag") and folder_of("tensorwire.channels")):
        return failed("not installed", advice if wanted else INSTALL)
    version = installed_version("tensorwire")
    if wanted not in (None, version):
        return failed(f"{version}, and the driver has {wanted}", advice, version=version)
    return ok(version, version=version)


def python() -> Finding:
    version = platform.python_version()
    return ok(f"{version} ({sys.executable})", version=version)


def numpy() -> Finding:
    advice = "Run `pip install 'numpy>={}.{}'`.".format(*_OLDEST_NUMPY)
    if not folder_of("numpy"):
        return failed("not installed", advice)
    version = import_module("numpy").__version__
    if release(version) < _OLDEST_NUMPY:
        return failed(f"{version} is too old", advice, version=version)
    return ok(version, version=version)


def ray() -> Finding:
    if not folder_of("ray"):
        return failed("not installed", "Run `pip install ray`.")
    version = import_module("ray").__version__
    if (ours := folder_of("tensorwire.channels")) and (ours / _RAY_CHECK).exists():
        try:
            names_in("tensorwire.channels", _RAY_CHECK)["check_ray"]()
        except ImportError as error:
            problem, _, advice = str(error).rpartition("; ")
            return failed(problem, f"{advice[:1].upper()}{advice[1:]}.", version=version)
    return ok(version, version=version)


def core() -> Finding:
    """Loaded on its own, as its package would import Ray, and could fail for that reason."""
    folder = f"{folder_of('tensorwire.channels')}/_native"
    spec = PathFinder.find_spec("tensorwire.channels._native._core", [folder])
    if spec is None or spec.origin is None:
        return failed(f"there is none for Python {platform.python_version()} in {folder}", REBUILD)
    module_from_spec(spec)
    return ok(Path(spec.origin).name, path=spec.origin)


def graphviz() -> Finding:
    dot = shutil.which("dot")
    if dot is None:
        return ok("not installed; only SVG and PNG pictures need it")
    done = subprocess.run([dot, "-V"], input="", capture_output=True, text=True, errors="replace")
    version = re.search(r"version (\S+)", done.stderr)
    if done.returncode or not version:
        said = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        return warning(f"{dot} does not work: {said}", "Reinstall Graphviz, to draw pictures.")
    return ok(version[1], version=version[1])
