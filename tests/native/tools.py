"""Runs the compilers and checkers that the tests of the C core need."""

import os
import shutil
import subprocess

import pytest

DEADLINE = 240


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
