"""Runs strict mypy on the source. mypy needs the namespace package on disk, so this links it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = {"channels": "channels", "dag": "dag", "cli": "dag/cli", "arrays": "arrays"}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        namespace = Path(folder, "tensorwire")
        namespace.mkdir()
        command = [sys.executable, "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml")]
        command += ["--cache-dir", str(ROOT / ".mypy_cache")]
        for package, source in PACKAGES.items():
            (namespace / package).symlink_to(ROOT / source)
            command += ["-p", f"tensorwire.{package}"]
        return subprocess.call(command, cwd=folder, env={**os.environ, "MYPYPATH": folder})


if __name__ == "__main__":
    sys.exit(main())
