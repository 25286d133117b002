"""Runs the compilers and checkers that the tests of the C core need."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = ROOT / "channels" / "_native"
DEADLINE = 240
REPORTED = 66
OPTIONS = {
    # Otherwise signalling a notifier counts as ordering, and hides what the atomics lack.
    "TSAN_OPTIONS": f"io_sync=0 halt_on_error=1 exitcode={REPORTED} atexit_sleep_ms=0",
    # The leak check fails where ptrace is forbidden.
    "ASAN_OPTIONS": "detect_leaks=0",
}


def lacking(what):
    """Skip, except in CI, where a check that does not run must not look like one that passed."""
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            lacking(f"{program} (apt-get install {program})")


def run(*command, check=False, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=DEADLINE, **options
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def launcher():
    """Older sanitizers cannot start when a kernel randomises many bits of each address."""
    command = ("setarch", os.uname().machine, "-R")
    return command if shutil.which("setarch") and not run(*command, "true").returncode else ()


def sanitizer_flags(folder, sanitizers):
    """For gcc, once they are seen to work here."""
    require("gcc")
    flags = ["-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    program = folder / "empty"
    empty = run("gcc", *flags, "-xc", "-", "-o", program, input="int main(void) { return 0; }")
    if empty.returncode or run(*launcher(), program, env=os.environ | OPTIONS).returncode:
        lacking(f"a gcc whose -fsanitize={sanitizers} works here")
    return flags


def altered_core(folder, name, old, new):
    """A copy of the core's sources, with one change."""
    core = shutil.copytree(CORE, folder / "core", ignore=shutil.ignore_patterns("*.so"))
    source = (core / name).read_text()
    assert source.count(old) == 1, f"{name} has changed: update this test's alteration"
    (core / name).write_text(source.replace(old, new))
    return core
