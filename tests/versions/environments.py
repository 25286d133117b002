"""The environments of `make test-versions`, and how they are installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "versions"
PROJECT = (ROOT / "pyproject.toml").read_text()
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "setuptools>=74.1")


def allowed(package):
    """Its requirement in pyproject.toml. An installer takes the newest release in it."""
    return re.search(rf'"({package}>=[^"]*)"', PROJECT)[1]


def oldest(package):
    return allowed(package).partition(",")[0].replace(">=", "==")


class Environment(NamedTuple):
    python: str
    ray: str
    torch: str
    numpy: str
    msgpack: str = allowed("msgpack")

    @property
    def folder(self):
        return FOLDER / self.python

    @property
    def interpreter(self):
        return self.folder / "bin" / "python"

    def install(self):
        """Once, and again when its requirements change."""
        stamp, wanted = self.folder / "requirements.txt", "\n".join((*self, *TEST_TOOLS))
        if stamp.exists() and stamp.read_text() == wanted:
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        # conda-forge has torch for the CPU, where PyPI's brings several GB of CUDA libraries.
        create = [_conda(), "create", "--quiet", "--yes", "--prefix", self.folder]
        channel = ["--override-channels", "--channel", "conda-forge"]
        packages = [f"python={self.python}", f"py{self.torch}[build=cpu_*]", self.numpy, "pip"]
        subprocess.run([*create, *channel, *packages], check=True)
        self._pip(self.ray, self.msgpack, *TEST_TOOLS)
        stamp.write_text(wanted)

    def install_tensorwire(self):
        """A copy, as a user has. The C is compiled again only if it has changed."""
        self._pip("--no-deps", "--no-build-isolation", "--force-reinstall", ROOT)

    def _pip(self, *arguments):
        command = [self.interpreter, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
        subprocess.run(command, check=True, env={**os.environ, "PIP_ROOT_USER_ACTION": "ignore"})


def _conda():
    found = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    return found or sys.exit("make test-versions needs micromamba, mamba or conda on PATH")


ENVIRONMENTS = (
    Environment("3.10", oldest("ray"), oldest("torch"), oldest("numpy"), oldest("msgpack")),
    Environment("3.11", "ray==2.53.0", "torch==2.6.0", "numpy==1.26.4"),
    Environment("3.12", "ray==2.56.1", "torch==2.8.0", "numpy==2.1.3"),
    # Only a new torch can simulate GPUs, which must work on the oldest Ray too.
    Environment("3.13", oldest("ray"), allowed("torch"), allowed("numpy")),
    Environment("3.14", allowed("ray"), allowed("torch"), allowed("numpy")),
)
