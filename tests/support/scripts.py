"""Runs whole programs, for what cannot be seen from inside the test process."""

import atexit
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

from . import children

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


def _as_main(path, arguments, folder):
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        with open(Path(folder, name), "w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(path))
    try:
        runpy.run_path(path, run_name="__main__")
    finally:
        atexit._run_exitfuncs()


@contextmanager
def _started(script, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = script.absolute() if isinstance(script, Path) else write(folder, script)
        words = [str(word) for word in arguments]
        for name in ("stdout", "stderr"):
            Path(folder, name).touch()
        child = children.CONTEXT.Process(target=_as_main, args=(str(path), words, folder))
        child.start()
        try:
            yield child, lambda name: Path(folder, name).read_text()
        finally:
            child.kill()
            child.join()
            child.close()


def run_forked(script, *arguments, timeout=280):
    """Like `run`, for a script's path or text, but in a child of the fork server. That has imported
    torch, Ray and tensorwire already, and does not finalize its interpreter."""
    with _started(script, *arguments) as (child, output):
        child.join(timeout)
        status, stdout, stderr = child.exitcode, output("stdout"), output("stderr")
    problem = f"no end in {timeout} s" if status is None else f"exit status {status}"
    assert status == 0, f"{problem}\n{stdout}\n{stderr}"
    return stdout


#: Ray lets actors import from the folder of the script that the driver has when it joins.
_AS_THE_PROGRAM = """
import runpy, sys

del sys.argv[0]
if sys.argv[0].endswith(".py"):
    sys.path.insert(0, sys.argv[0].rpartition("/")[0])
"""
_ON_JOINED_RAY = """
local_ray.start = lambda **options: None
sys.modules["local_ray"] = local_ray
if sys.argv[0].endswith(".py"):
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def run_on(ray, program, *arguments):
    """Runs an example's path or a benchmark's module on the tests' Ray, in place of its own."""
    return run_forked(_AS_THE_PROGRAM + joining(ray) + _ON_JOINED_RAY, program, *arguments)


def started_on(ray, program, *arguments):
    """Like `run_on`, for a block. Gives the process, and a function that reads its "stdout" or
    "stderr" so far. The process is killed at the end."""
    return _started(_AS_THE_PROGRAM + joining(ray) + _ON_JOINED_RAY, program, *arguments)
