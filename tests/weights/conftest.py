import pytest

from tensorwire.channels import WeightChannel
from tests.hosts.conftest import _network, plain_driver
from tests.hosts.rig import DRIVER, ONE, TWO

from .rig import process_on

__all__ = ["_network", "plain_driver"]


@pytest.fixture
def new_channel(plain_driver):
    channels = []
    yield lambda *args, **options: channels.append(WeightChannel(*args, **options)) or channels[-1]
    for channel in channels:
        channel.close()


@pytest.fixture
def new_process(plain_driver):
    """For a test that kills or pauses it."""
    processes = []
    yield lambda address=DRIVER: processes.append(process_on(address)) or processes[-1]
    for process in processes:
        process.end()


@pytest.fixture(scope="package")
def _pool():
    pool = {address: [process_on(address), process_on(address)] for address in (DRIVER, ONE, TWO)}
    yield pool
    for processes in pool.values():
        for process in processes:
            process.end()


@pytest.fixture
def on(plain_driver, _pool):
    """Two processes on each host, by its address."""
    yield _pool
    for processes in _pool.values():
        for process in processes:
            process.call("forget")
