import sys
from functools import partial

import pytest

from tensorwire.channels.transport.shm.mesh import Route
from tests.dag.conftest import (
    _worker_pool,
    frequent_ticks,
    gate,
    long_stop_timeout,
    new_gate,
    patch_in,
    plain,
    ray,
    spawn,
    workers,
)
from tests.hosts.conftest import _loopback_pool, actors, footprint, plain_driver

__all__ = [
    "_loopback_pool",
    "_worker_pool",
    "actors",
    "footprint",
    "frequent_ticks",
    "gate",
    "long_stop_timeout",
    "new_gate",
    "patch_in",
    "plain",
    "plain_driver",
    "ray",
    "spawn",
    "workers",
]


@pytest.fixture
def tight(monkeypatch):
    """A few values of 100 KB fill an edge, so that its writer waits before the driver does."""
    router = sys.modules["tensorwire.dag.compiler.route"]
    monkeypatch.setattr(router, "Route", partial(Route, queued_bytes=250_000))
