"""These tests need no Ray. `make test-gpu` runs them on a real GPU; otherwise they run on the
simulated one, where a missing wait is an error and not a matter of luck."""

import pytest

from tests.gpu.rig import IS_REAL, GpuActor, second_gpu, start, unusable_hardware


def pytest_report_header():
    return f"tests/gpu: on {1 + second_gpu()} {'REAL' if IS_REAL else 'simulated'} GPU(s)"


@pytest.fixture(scope="session", autouse=True)
def _hardware():
    if IS_REAL and (why := unusable_hardware()):
        pytest.exit(f"there is no GPU to test on: {why}", 1)


@pytest.fixture(scope="module")
def actor_class():
    return GpuActor


@pytest.fixture(scope="module")
def _actors(actor_class):
    actors = [start(actor_class, gpu) for gpu in (0, 0, second_gpu())]
    for actor in actors:
        actor.call("echo", None)
    yield actors
    for actor in actors:
        actor.end()


@pytest.fixture
def actors(_actors):
    """The first two share a GPU. The third has another, if there is one."""
    yield _actors
    assert [actor.call("take_violations") for actor in _actors] == [[], [], []]
