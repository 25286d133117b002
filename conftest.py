"""One local Ray for all tests that ask for it, and a leak check around every test."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from examples import local_ray  # before anything imports Ray
from tests.support import children, leaks, nodes, ray_workers

# Actors and child processes import the tests' helpers. No stray call may start another Ray.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# Or Ray would spend several percent of the CPU on statistics, and on looking for new log files.
os.environ["REPORTER_UPDATE_INTERVAL_MS"] = "600000"
os.environ["RAY_LOG_MONITOR_MANY_FILES_THRESHOLD"] = "0"
# Or each of several hundred processes would compile the library and the tests anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Some tests run pytest. With this run's --basetemp, it would delete this run's files.
os.environ.pop("PYTEST_ADDOPTS", None)
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"):  # an xdist worker will need it, so start it early
        children.start_server()


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each of the tests' many collections would walk through torch


_rays_processes = set()


@pytest.fixture(scope="session")
def local_cluster():
    """The `ray` module, connected."""
    ray = pytest.importorskip("ray")
    cluster, others = None, leaks.family()
    with ray_workers.forking():
        if nodes.COUNT > 1:
            cluster = local_ray.start_nodes(nodes.COUNT, num_cpus=16, resources={"widget": 2})
        else:
            local_ray.start(num_cpus=16, resources={"widget": 2})
        # Ray opens some of its own descriptors and threads at the first call.
        ray.get(ray.remote(lambda: None).remote())
        _rays_processes.update(set(leaks.family()) - set(others))
        yield ray
        ray.shutdown()
        if cluster is not None:
            cluster.shutdown()


@pytest.fixture(autouse=True)
def no_leaks(request):
    """Fails a test that leaves threads or descriptors behind, or shared memory in any process."""
    uninvolved = _rays_processes
    if "local_cluster" in request.fixturenames:
        request.getfixturevalue("local_cluster")
        uninvolved = ()
    before = leaks.snapshot(uninvolved)
    yield
    if leaked := leaks.wait_for_release(before, without=uninvolved):
        pytest.fail(f"the test leaked {leaked}", pytrace=False)
