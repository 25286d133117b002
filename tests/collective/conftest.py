import itertools

import pytest

from tensorwire.channels import unregister_accelerator_context
from tensorwire.channels.collective.declarations import Declarations
from tests.collective.members import leave, on
from tests.dag.conftest import _worker_pool, gate, new_gate, ray, spawn, workers
from tests.support.leaks import eventually, our_threads

__all__ = ["_worker_pool", "gate", "new_gate", "ray", "spawn", "workers"]

_numbers = itertools.count()


@pytest.fixture
def name(workers):
    """A group's name. The shared actors leave it afterwards, and keep no key or thread of it."""
    name = f"group/{next(_numbers)}"
    yield name
    unregister_accelerator_context()
    on(workers, leave, name)
    eventually(lambda: not Declarations(name).store.keys())
    eventually(lambda: "tensorwire-group" not in itertools.chain(*on(workers, _threads)))


def _threads(_rank):
    return our_threads()
