"""CPUCommunicator with arrays on a simulated device, and its benchmark between Ray actors."""

import re
from multiprocessing import resource_tracker
from pathlib import Path

import pytest

from tensorwire.channels.communicators.cpu import CPUCommunicator
from tensorwire.channels.testing import check_communicator, simulate_gpu
from tests.support import scripts

pytest.importorskip("torch")


@pytest.fixture(scope="module", autouse=True)
def _resource_tracker():
    """multiprocessing keeps a pipe from its first child on, which is no test's leak."""
    resource_tracker.ensure_running()


def test_device_arrays_pass_through_the_host():
    # With no allocator, nothing says which device is meant, and the array stays on the host.
    skip = ["recv_without_allocator", "collective_large"]
    passed = check_communicator(CPUCommunicator, "sim", setup=simulate_gpu, skip=skip)
    assert {"collective_layouts", "collective_on_current_stream", "send_layouts"} <= set(passed)


def test_the_benchmark_times_both_engines():
    pytest.importorskip("ray")
    command = ("-m", "benchmarks", "collectives", "--rounds=1", "--seconds=0.01")
    printed = scripts.run(*command, cwd=Path(__file__).parents[2])
    assert "Gloo |" in printed
    assert len(re.findall(r"allreduce.*\| +[\d.]+ [µm]?s \| +[\d.]+ [µm]?s \|", printed)) == 3
