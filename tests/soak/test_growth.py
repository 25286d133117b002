"""The soak run's verdict fails on a leak of each kind, and not on a noisy host."""

import os
import random

import pytest

from . import growth, plants
from .growth import HOST, LATENCY, WINDOWS
from .readings import held_by

KEY = "graph", LATENCY


def _grown_here(each_window):
    windows = []
    try:
        for _ in range(WINDOWS):
            each_window()
            windows.append({("driver", kind): held for kind, held in held_by(os.getpid()).items()})
    finally:
        plants.release()
    return [kind for _, kind in growth.grown(windows)]


@pytest.mark.parametrize("kind", growth.SLACK)
def test_a_planted_leak_is_noticed(kind):
    assert kind in _grown_here(plants.PLANTS[kind])


def test_what_is_released_is_no_leak():
    assert not _grown_here(lambda: (plants.release(), plants.leak_everything()))


@pytest.mark.parametrize(
    "figures",
    [
        [10, 50, 90] + [100] * 12,
        [100] * 10 + [300, 300, 100, 300, 300],
        [100, 100, 100, 20] + [100] * 11,
    ],
    ids=["warm-up", "bursts", "one low window"],
)
def test_memory_that_levels_off_is_no_leak(figures):
    assert not growth.grown([{("driver", "private MB"): figure} for figure in figures])


def test_a_window_leaves_out_a_burst():
    assert growth.typical([{"a": 3}, {"a": 90}, {"a": 4}]) == {"a": 4}


def _latencies(own, host):
    return [{KEY: a * b, HOST: b} for a, b in zip(own, host, strict=True)]


def test_a_busy_host_is_not_a_slower_graph():
    steady, rng = [10] * WINDOWS, random.Random(0)
    assert not growth.grown(_latencies(steady, [1] * 8 + [6] * 7))
    assert not growth.grown([{KEY: 10, HOST: host} for host in [6] * 8 + [1] * 7])
    for _ in range(200):
        own = [10 * rng.uniform(0.7, 1.4) for _ in steady]
        assert not growth.grown(_latencies(own, rng.choices([1, 3, 10], k=WINDOWS)))


@pytest.mark.parametrize("host", [[1] * WINDOWS, [1, 1, 5] * 5, [1] * 8 + [6] * 7])
def test_a_slower_graph_is_noticed(host):
    windows = _latencies([10 + 10 * number for number in range(WINDOWS)], host)
    assert growth.grown(windows) == [KEY]
    assert "GREW" in growth.table(windows)
