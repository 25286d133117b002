"""The GPU benchmarks run."""

import re
from pathlib import Path

import pytest

from benchmarks import gpu, nccl_overhead
from tests.gpu.rig import IS_REAL
from tests.support import scripts


def test_every_row_is_timed_and_a_simulation_says_so(capsys):
    pytest.importorskip("cupy")
    gpu.main(["--count=2", "--rounds=1", "--tensors=4", "--kb=4"])
    printed = capsys.readouterr().out
    assert printed.startswith("SIMULATED") != IS_REAL
    rows = [
        (line.split(" | ")[0], line.count("µs")) for line in printed.splitlines() if "µs" in line
    ]
    one, many, cupy = "| tensor of 4 KB", "| dict of 4 tensors of 4 KB", "| CuPy array of 4 KB"
    assert rows == [(one, 3), (many, 3), (cupy, 3), (one, 4), (many, 4)]


def test_the_python_time_of_a_dict_is_measured():
    printed = scripts.run_forked(Path(nccl_overhead.__file__), "--rounds=1")
    assert re.findall(r"^300 tensors(.*): [\d.]+ ms", printed, re.MULTILINE) == ["", ", copied"]
