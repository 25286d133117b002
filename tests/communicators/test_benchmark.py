"""CPUCommunicator's benchmark, between Ray actors."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import scripts

pytest.importorskip("torch")


@pytest.mark.long
def test_the_benchmark_times_every_engine():
    pytest.importorskip("ray")
    command = ("-m", "benchmarks", "collectives", "--rounds=1", "--seconds=0.01")
    printed = scripts.run(*command, cwd=Path(__file__).parents[2])
    rivals = re.findall(r"allreduce.* (\w+) \| +[\d.]+ [µm]?s \| +[\d.]+ [µm]?s \|", printed)
    assert rivals == ["Gloo"] * 6 + ["MPICH"] * (14 if find_spec("mpi4py") else 0)
