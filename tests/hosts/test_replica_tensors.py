"""Tensor hints on edges between hosts that have replicas at one end, on simulated GPUs."""

import pytest

from tensorwire.dag import Replicas
from tests.accelerators.test_replicas import (
    Simulated,
    ask,
    communicators,
    count,
    is_stuck,
    outcome,
    plain,
    stick_recv,
    stick_send,
    violations,
)
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainActor

from .rig import DRIVER, ONE, TWO, Footprint, long, move_to


@pytest.fixture
def places(plain_driver):
    """The source, and a replica on each of two other hosts."""
    actors = [PlainActor(Simulated, gpu) for gpu in range(3)]
    for actor, address in zip(actors, (ONE, TWO, DRIVER), strict=True):
        actor.run(move_to, address)
    yield actors
    for actor in actors:
        actor.end()


@pytest.mark.parametrize("stick", [stick_recv, long(stick_send)])
def test_replicas_on_other_hosts_get_communicators_and_may_die_in_a_transfer(places, stick):
    source, victim, other = places
    replicas, footprint = Replicas([victim, other]), Footprint([source, other])

    def build(number):
        there = source.bind("make", number).with_tensor_transport()
        return source.bind("mean", replicas.increment.bind(there).with_tensor_transport())

    with plain(build) as graph:
        assert list(graph.map(range(10))) == list(range(1, 11))
        assert count([source], "send") == count([source], "recv") == 10
        ask(victim, stick)
        refs = [graph.execute(n) for n in range(10)]
        eventually(lambda: ask(victim, is_stuck))
        victim.process.kill()
        results = list(map(outcome, refs))
        assert 1 <= results.count(None) <= 3
        assert all(result in (None, n + 1) for n, result in enumerate(results))
        eventually(lambda: communicators(source) == 1)
    assert ask(source, violations) == []
    assert footprint.is_restored()
