import itertools

import pytest

from tensorwire.channels import collective as col
from tensorwire.channels import unregister_accelerator_context
from tensorwire.channels.collective import backends
from tensorwire.channels.collective.declarations import Declarations
from tests.collective.members import add_from_own_host, join, leave, on
from tests.dag.conftest import _worker_pool, gate, new_gate, ray, spawn, workers
from tests.support.leaks import eventually, our_threads
from tests.support.rays_communicator import Rendezvous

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


@pytest.fixture
def form(workers, name, monkeypatch):
    """Puts the first `size` shared actors in the group."""

    def make(backend="shm", size=2):
        actors = workers[:size]
        if backend == "tcp":
            on(actors, add_from_own_host, name, "nccl")
        elif backend == "registered":
            monkeypatch.setitem(backends._registered, "MINE", Rendezvous)
            col.create_collective_group(actors, size, range(size), "mine", name)
        else:
            on(actors, join, size, name, backend)
        return actors

    return make


def _threads(_rank):
    return our_threads()
