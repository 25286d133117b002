import itertools

import pytest

from tests.support.actors import MAX_WAIT, Gate, Worker
from tests.support.nodes import next_place


@pytest.fixture
def ray(local_cluster):
    return local_cluster


@pytest.fixture(scope="session")
def _worker_pool(local_cluster):
    return [local_cluster.remote(Worker).options(**next_place()).remote() for _ in range(4)]


@pytest.fixture
def workers(ray, _worker_pool):
    """Four actors with empty logs. Tests share them, since each takes a second to start."""
    ray.get([actor.__ray_call__.remote(lambda self: self.log.clear()) for actor in _worker_pool])
    return _worker_pool


@pytest.fixture
def spawn(ray):
    """Starts an actor that the test may harm, and that ends with it."""
    started = []

    def start(kind=Worker, *args, **options):
        started.append(ray.remote(kind).options(**next_place() | options).remote(*args))
        return started[-1]

    yield start
    for actor in started:
        ray.kill(actor)


@pytest.fixture
def patient_teardown(monkeypatch):
    """For tests that need every actor to have stopped, however loaded the machine is."""
    monkeypatch.setattr("tensorwire.dag.runtime.driver.supervisor.STOP_SECONDS", MAX_WAIT)


@pytest.fixture
def new_gate(tmp_path):
    """Every gate is opened when the test ends, so no shared actor stays stuck."""
    gates, names = [], itertools.count()

    def make():
        gates.append(Gate(tmp_path, next(names)))
        return gates[-1]

    yield make
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()
