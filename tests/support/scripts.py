"""Runs whole programs, for what cannot be seen from inside the test process."""

import subprocess
import sys
import textwrap
from pathlib import Path

#: Starts a Ray of the program's own.
OWN_RAY = "from examples import local_ray\nimport ray\nlocal_ray.start()\n"


def joining(ray):
    """Connects the program to the tests' Ray, as a second driver."""
    address = ray.get_runtime_context().gcs_address
    namespace = ray.get_runtime_context().namespace
    return (
        "from examples import local_ray\nimport ray\nlocal_ray.send_notices_to_stderr()\n"
        f"ray.init({address!r}, namespace={namespace!r}, logging_level='ERROR')\n"
    )


def write(folder, *parts, name="program.py"):
    path = Path(folder, name)
    path.write_text("".join(textwrap.dedent(part) for part in parts))
    return path


def run(*command, python=sys.executable, timeout=280, **options):
    """Returns what it printed. It must succeed."""
    words = [str(word) for word in (python, *command)]
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    except subprocess.TimeoutExpired as hang:
        printed = b"\n".join(filter(None, [hang.stdout, hang.stderr])).decode(errors="replace")
        raise AssertionError(f"{hang}\n{printed}") from None
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
