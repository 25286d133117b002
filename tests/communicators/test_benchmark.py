"""CPUCommunicator's benchmark, between Ray actors."""

import re
from pathlib import Path

import pytest

from tests.support import scripts

pytest.importorskip("torch")


@pytest.mark.long
def test_the_benchmark_times_both_engines():
    pytest.importorskip("ray")
    command = ("-m", "benchmarks", "collectives", "--rounds=1", "--seconds=0.01")
    printed = scripts.run(*command, cwd=Path(__file__).parents[2])
    assert "Gloo |" in printed
    assert len(re.findall(r"allreduce.*\| +[\d.]+ [µm]?s \| +[\d.]+ [µm]?s \|", printed)) == 6
