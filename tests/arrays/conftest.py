import gc
import threading

import numpy as np
import pytest

from tensorwire.arrays import zeros
from tensorwire.arrays.run import sweeper


class Holder:
    """A user's actor, which knows nothing of arrays."""

    def ping(self):
        return "pong"


@pytest.fixture(scope="session", autouse=True)
def short_linger():
    """Or the leak check after each test would wait for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweeper, "LINGER_SECONDS", 0.05)
        patch.setattr(sweeper, "_SWEEP_SECONDS", 0.01)
        yield


@pytest.fixture(autouse=True)
def sweeper_has_finished():
    """The leak check would wait for that too, but with a full garbage collection at each look."""
    yield
    for thread in threading.enumerate():
        if thread.name == "tensorwire-arrays":
            thread.join(0.2)


@pytest.fixture(scope="package")
def actors(local_cluster):
    """Four that the tests share. Those that kill an actor make their own."""
    handles = [local_cluster.remote(num_cpus=0)(Holder).remote() for _ in range(4)]
    local_cluster.get([handle.ping.remote() for handle in handles])
    # Ray opens its connections, and the actors import the library, before any leak check.
    assert np.all(zeros(1, dict.fromkeys(handles, ())).get() == 0)
    yield handles
    gc.collect()
    for handle in handles:
        local_cluster.kill(handle)
