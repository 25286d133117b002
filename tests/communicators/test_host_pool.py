"""The private memory that large results of CPU and Gloo groups are lent."""

import _thread
import gc
import itertools
import operator
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tensorwire.channels.communicators.host import pool as host_pool
from tensorwire.channels.communicators.host.pool import HostPool
from tensorwire.channels.transport.shm import memory
from tests.support import sizes

from .interrupts import interrupted

MB = 1 << 20


@pytest.fixture
def blocks(monkeypatch):
    """Those that are mapped."""
    mapped = weakref.WeakSet()

    class Watched(host_pool._Block):
        def __init__(self, size):
            super().__init__(size)
            mapped.add(self)

    monkeypatch.setattr(host_pool, "_Block", Watched)
    return mapped


def take(pool):
    return np.frombuffer(pool.take(MB), np.uint8)


def test_a_ctrl_c_that_is_pending_as_a_result_is_dropped_is_raised():
    """As after a long `x = x + 1`, no Python code runs between the signal and the drop."""
    pool = HostPool()
    held = [take(pool)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map(operator.methodcaller("__call__"), [_thread.interrupt_main, held.clear]))
            take(pool)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not held


def test_ctrl_c_at_any_point_of_a_take_leaks_no_block(blocks, monkeypatch):
    monkeypatch.setattr(memory, "IDLE_SECONDS", -1.0)
    pool = HostPool()
    for at in itertools.count():
        [take(pool) for _ in range(3)]
        was_cut = interrupted(partial(take, pool), at)
        pool.trim()
        assert not blocks, at
        if not was_cut:
            break
    assert at > 5


def test_a_collection_in_the_middle_of_a_take_does_not_use_up_a_ctrl_c():
    class Cycle:
        def __init__(self):
            self.itself = self

    def collect_and_take():
        garbage.clear()
        gc.collect(1)
        take(pool)

    pool, finalized = HostPool(), []
    take(pool)
    for at in itertools.count():
        garbage = [Cycle()]
        weakref.finalize(garbage[0], finalized.append, at)
        if not interrupted(collect_and_take, at):
            break
    assert at > 5 and finalized and gc.isenabled()


def test_a_block_is_kept_for_a_while_and_lent_again(blocks):
    pool = HostPool()
    take(pool)[:] = 7
    pool.trim()
    assert len(blocks) == 1
    assert (take(pool) == 7).all()


@pytest.mark.parametrize("series", sizes.SERIES)
def test_sizes_that_vary_take_little_memory_and_soon_no_new_blocks(blocks, series):
    def take_all():
        for size in sizes.SERIES[series]:
            np.frombuffer(pool.take(size), np.uint8)[size - 1] = 1
            assert sum(block.size for block in blocks) <= 2 * sizes.LARGEST

    pool = HostPool()
    for _ in range(sizes.ROUNDS):
        take_all()
    settled = weakref.WeakSet(blocks)
    take_all()
    assert settled == blocks


@pytest.mark.parametrize("ending", ["closed", "collected"])
def test_a_result_outlives_its_pool_and_pins_only_its_own_block(blocks, ending):
    pool = HostPool()
    kept, early, late = take(pool), take(pool), take(pool)
    kept[:] = 3
    del early
    if ending == "closed":
        pool.close()
    else:
        del pool
    del late
    assert len(blocks) == 1 and (kept == 3).all()
    del kept
    assert not blocks


def test_a_take_that_a_close_overtakes_leaks_no_block(blocks, monkeypatch):
    pool, make = HostPool(), host_pool._Block
    monkeypatch.setattr(host_pool, "_Block", lambda size: pool.close() or make(size))
    result = take(pool)
    result[:] = 1
    assert len(blocks) == 1
    del result
    assert not blocks


def test_threads_are_never_lent_one_block_at_once(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_SECONDS", 0.001)
    pool = HostPool()

    def churn(mark):
        for _ in range(300):
            (mine := take(pool))[:] = mark
            pool.trim()
            assert (mine == mark).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
