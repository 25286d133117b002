"""The example and the benchmark of distributed arrays."""

import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from tests.support import scripts

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_heat_equals_numpy_moves_only_halos_and_is_drawn(local_cluster, tmp_path):
    picture = tmp_path / "heat.png"
    flags = ("--size=50", "--steps=40", "--devices=3", f"--output={picture}")
    printed = scripts.run_on(local_cluster, ROOT / "examples" / "heat.py", *flags)
    assert "equals NumPy's" in printed
    assert f"each moves {2 * 2 * 48 * 8:,} of" in printed  # two seams, both ways
    assert len(np.unique(imread(picture).reshape(-1, 4), axis=0)) > 100


@pytest.mark.long
def test_the_benchmark_checks_and_times_our_engines(local_cluster):
    program = """
from benchmarks import arrays
arrays.find_spec = lambda module: None
print(*arrays.measure(arrays.SIDES["64 KB"], 1, 0.001)["heat step"])
"""
    assert scripts.run_forked(scripts.joining(local_cluster) + program) == "tensorwire compiled\n"


@pytest.mark.long
def test_the_benchmark_checks_and_times_every_engine():
    flags = ("--sizes", "64 KB", "--rounds=1", "--seconds=0.001")
    printed = scripts.run("-m", "benchmarks.arrays", *flags, cwd=ROOT)
    assert "| tensorwire | compiled | DTensor | Dask | Dask, threads |" in printed
    assert len(re.findall(r"(?:\| [\d.]+ [µm]?s ){5}\|", printed)) == 5
