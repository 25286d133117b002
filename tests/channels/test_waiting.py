"""The library's event, and its way to time a long wait."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tensorwire.channels import ChannelTimeoutError, waiting
from tensorwire.channels.waiting import Event, SlowWait
from tests.support import scripts
from tests.support.leaks import eventually
from tests.support.values import LONG

ALMOST_DUE = """
    from tensorwire.channels.waiting import Event

    event = Event()
    for number in range(20_000):
        event.set()
        assert event.wait()
        event.clear()
        assert not event.wait(number % 5 * 1e-6 + 1e-9)
"""


def test_a_time_out_that_passes_as_the_wait_begins_still_ends_it():
    scripts.run_forked(ALMOST_DUE, timeout=LONG)


def test_set_wakes_every_waiter_though_it_is_cleared_at_once():
    event = Event()
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(event.wait, LONG) for _ in range(3)]
        eventually(lambda: len(event._waiters) == 3)
        event.set()
        event.clear()
        assert [wait.result() for wait in waits] == [True] * 3
    assert not event.is_set() and not event.wait(0)


def test_no_wake_up_from_several_setters_is_lost():
    event, items, start = Event(), [], threading.Barrier(3)

    def write():
        start.wait(LONG)
        for number in range(5000):
            items.append(number)
            event.set()

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write) for _ in range(3)]
        while len(items) < 15000:
            assert event.wait(LONG)
            event.clear()
        assert [writer.result() for writer in writers] == [None] * 3


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(waiting, "time", clock)
    return clock


def test_a_slow_wait_warns_whenever_it_has_doubled(clock, caplog):
    wait, sleeps = SlowWait("rank 0"), []
    for _ in range(4):
        sleeps.append(wait.seconds_left("rank 1"))
        clock.now += sleeps[-1]
    assert sleeps == [30, 30, 60, 120]
    assert caplog.messages == [f"Rank 0 has waited {s} s for rank 1." for s in (30, 60, 120)]


def test_a_late_look_warns_once(clock, caplog):
    wait = SlowWait("a graph", waited=45, warn_after=10)
    assert [wait.seconds_left("an actor") for _ in range(2)] == [45, 45]
    assert caplog.messages == ["A graph has waited 45 s for an actor."]


def test_a_time_out_names_who_waited_for_what(clock, caplog):
    wait = SlowWait("rank 0", timeout=2.5)
    assert wait.seconds_left("rank 1") == 2.5
    clock.now += 2.5
    with pytest.raises(ChannelTimeoutError, match=r"^rank 0 timed out after 2.5 s, .* rank 2$"):
        wait.seconds_left("rank 2")
    assert not caplog.messages


def test_until_returns_once_the_event_is_set_and_otherwise_times_out(caplog):
    event = Event()
    with pytest.raises(ChannelTimeoutError, match="waiting for a reply"):
        SlowWait("a reader", timeout=0.01).until(event, lambda: "a reply")
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(SlowWait("a reader", LONG, warn_after=0.01).until, event, lambda: "it")
        eventually(lambda: "A reader has waited" in caplog.text)
        event.set()
        wait.result()
