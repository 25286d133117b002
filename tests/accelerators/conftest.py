import pytest

from tensorwire.channels import unregister_accelerator_context
from tests.dag.conftest import (
    _worker_pool,
    gate,
    long_stop_timeout,
    new_gate,
    patch_in,
    plain,
    ray,
    spawn,
    workers,
)

__all__ = [
    "_worker_pool",
    "gate",
    "long_stop_timeout",
    "new_gate",
    "patch_in",
    "plain",
    "ray",
    "spawn",
    "workers",
]


@pytest.fixture(autouse=True)
def _no_registration():
    yield
    unregister_accelerator_context()
