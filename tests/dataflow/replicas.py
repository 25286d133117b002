"""Actors and helpers for the tests of Replicas."""

import os

import pytest

from tensorwire.dag import batched

from .stages import Stage, _start, obey


class Replica(Stage):
    def where(self, order=None, *_):
        """Its pid, with what `obey` gives."""
        return os.getpid(), obey(order)

    def noting(self, journal, order):
        """It notes the call first, so that a call which runs twice is seen."""
        journal.note(f"{os.getpid()} {order if isinstance(order, int) else 'order'}")
        return obey(order)

    def pair(self, *values):
        return values

    def double(self, value):
        return 2 * value

    def spell(self, count):
        for index in range(count):
            yield os.getpid(), index

    def count_on(self, state, limit):
        """The state cannot be pickled, and remembers where it was made."""
        state = state or {"pid": os.getpid(), "count": 0, "file": (one for one in ())}
        state["count"] += 1
        return (state["pid"], os.getpid(), state["count"]), state, state["count"] >= limit

    @batched(max_size=4)
    def together(self, orders):
        return [(os.getpid(), len(orders), obey(order)) for order in orders]


@pytest.fixture
def members(ray):
    """Three actors that tests share."""
    return _start(ray, Replica, 3)


def pids_of(ray, actors):
    return ray.get([actor.pid.remote() for actor in actors])
