"""For pytest: `pytest_plugins = ["tensorwire.channels.testing.plugin"]`."""

from collections.abc import Iterator

import pytest

from . import simulation

__all__ = ["simulated_gpus"]


@pytest.fixture
def simulated_gpus() -> Iterator[simulation.SimulatedGpus]:
    """Actors that the test creates with `num_gpus` get simulated GPUs. Violations fail it."""
    with simulation.simulated_gpus() as actors:
        yield actors
