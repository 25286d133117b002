import functools
import itertools
import pkgutil

import pytest

from tensorwire.channels.platform import Host
from tests.support.actors import MAX_WAIT, Gate, Worker
from tests.support.nodes import next_place
from tests.support.plain_cluster import PlainActor


@pytest.fixture
def ray(local_cluster):
    return local_cluster


@functools.cache  # each folder that imports the fixture would start its own
def _start_workers(ray):
    kind = ray.remote(Worker)
    return [kind.options(name=f"worker-{n}", **next_place()).remote() for n in range(4)]


@pytest.fixture(scope="session")
def _worker_pool(local_cluster):
    return _start_workers(local_cluster)


def _reset(worker):
    worker.log.clear()


@pytest.fixture
def workers(ray, _worker_pool):
    """Four actors with empty logs, which another driver finds as "worker-0" and so on.

    Tests share them. One that harms an actor uses `spawn`."""
    ray.get([actor.__ray_call__.remote(_reset) for actor in _worker_pool])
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
def plain(monkeypatch):
    """Starts an actor that is a plain process, in milliseconds. The test may patch or harm it.

    There is then no cloudpickle, and errors are not Ray's."""
    # If Ray is running, the driver would count as a host apart from these actors.
    monkeypatch.setattr("tensorwire.channels.platform.ray_host.RAY_HOST", Host())
    monkeypatch.setenv("TENSORWIRE_ADDRESS", "127.0.0.1")
    started = []

    def start(kind=Worker):
        started.append(PlainActor(kind))
        return started[-1]

    yield start
    for actor in started:
        actor.end()


@pytest.fixture
def patch_in(ray):
    """As `monkeypatch.setattr` with a dotted name, in a shared actor."""
    undo = []

    def replace(actor, path, value):
        prefix, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(prefix)
        vars(actor).setdefault("replaced", []).append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def patch(actor, path, value):
        ray.get(actor.__ray_call__.remote(replace, path, value))
        undo.append(actor)

    yield patch
    ray.get([a.__ray_call__.remote(lambda actor: setattr(*actor.replaced.pop())) for a in undo])


@pytest.fixture
def frequent_ticks(monkeypatch):
    """The driver's housekeeping, which includes the stall log, does not wait a second."""
    monkeypatch.setattr("tensorwire.channels.control.reactor.TICK_SECONDS", 0.05)


@pytest.fixture
def long_stop_timeout(monkeypatch):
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
