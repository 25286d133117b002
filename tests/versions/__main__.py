"""python -m tests.versions [3.10 ...] [pytest's arguments, in place of suite.txt]"""

import os
import re
import subprocess
import sys
from pathlib import Path

from .environments import ENVIRONMENTS, ROOT

OLDEST_SIMULATOR = (2, 13)
#: What the installers have chosen.
DESCRIBE = """
import platform
from importlib.metadata import version
packages = [f"{name} {version(name)}" for name in ("ray", "torch", "numpy", "msgpack")]
print(f"Python {platform.python_version()}", *packages, sep=", ")
"""


def suite(versions):
    """A test that is named runs even if it is marked long. A file runs without those."""
    text = Path(__file__).with_name("suite.txt").read_text()
    if tuple(map(int, re.search(r"torch (\d+)\.(\d+)", versions).groups())) < OLDEST_SIMULATOR:
        text = text.partition("[where torch can simulate a GPU]")[0]
    return ["-m", "", "-p", "tests.versions.selection", *re.findall(r"^tests/.*", text, re.M)]


def main(words):
    chosen = [one for one in ENVIRONMENTS if one.python in words] or ENVIRONMENTS
    arguments = [word for word in words if word not in {one.python for one in chosen}]
    os.environ["PYTHONNOUSERSITE"] = "1"  # conda's Pythons see ~/.local
    outcomes = {}
    for environment in chosen:
        environment.install()
        environment.install_tensorwire()
        python = environment.interpreter
        versions = subprocess.check_output([python, "-c", DESCRIBE], text=True).strip()
        print(versions, flush=True)
        command = [python, "-m", "pytest", "-q", *(arguments or suite(versions))]
        outcomes[versions] = subprocess.run(command, cwd=ROOT).returncode
    for versions, status in outcomes.items():
        print("FAILED" if status else "passed", versions)
    return any(outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
