import sys

import pytest

from tensorwire.channels.platform import Host
from tests.support.actors import Gate

from .network import Network, Unavailable
from .rig import DRIVER, ONE, TWO, Footprint, actors_on


@pytest.fixture
def plain_driver(monkeypatch):
    """Whether or not another test has started Ray."""
    if "ray" in sys.modules:
        monkeypatch.setattr("tensorwire.channels.platform.ray_host.RAY_HOST", Host())
    monkeypatch.setenv("TENSORWIRE_ADDRESS", DRIVER)


@pytest.fixture(scope="package")
def _network():
    try:
        network = Network()
    except Unavailable as error:
        pytest.skip(f"this user cannot create network namespaces here: {error}")
    yield network
    network.close()


@pytest.fixture(scope="package")
def _loopback_pool():
    actors = actors_on(ONE, ONE, TWO, DRIVER)
    yield actors
    for actor in actors:
        actor.end()


def _forget(worker):
    worker.log.clear()


@pytest.fixture
def footprint(plain_driver, _loopback_pool):
    before = Footprint(_loopback_pool)
    yield before
    for actor in _loopback_pool:
        actor.run(_forget)
    assert before.is_restored()


@pytest.fixture
def actors(footprint, _loopback_pool):
    """Two on one host, one on another, and one on the driver's. They must be left as found."""
    return _loopback_pool


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
