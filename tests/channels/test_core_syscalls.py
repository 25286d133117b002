"""The system calls that the core makes for Pythons whose `os` lacks them, as conda's does."""

import os
import re
import select
import subprocess
from pathlib import Path

import pytest

from tensorwire.channels._native._core import memfd_create, pidfd_open

ROOT = Path(__file__).parents[2]


def test_a_memfd_has_its_name_and_is_closed_on_exec():
    with open(memfd_create("named"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:named (deleted)"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match="Invalid argument"):
        memfd_create("long" * 100)


def test_a_pidfd_tells_of_an_exit():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        pidfd = pidfd_open(child.pid)
        while_alive = select.select([pidfd], [], [], 0)[0]
    afterwards = select.select([pidfd], [], [], 0)[0]
    os.close(pidfd)
    assert (while_alive, afterwards) == ([], [pidfd])
    with pytest.raises(ProcessLookupError):
        pidfd_open(child.pid)


def test_the_library_does_not_look_for_them_in_os():
    sources = [
        path for name in ("channels", "dag", "arrays") for path in ROOT.glob(f"{name}/**/*.py")
    ]
    lacking = re.compile(r"\bos\.(memfd_create|MFD_|pidfd_open)")
    assert sources and not [path for path in sources if lacking.search(path.read_text())]
