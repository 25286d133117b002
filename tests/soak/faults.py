"""Each fault strikes while the load runs, and returns when the service is whole again."""

import os
import signal
import time

import ray

from tests.chaos.trial import ask
from tests.support import faults, leaks
from tests.support.actors import MAX_WAIT

FAULTS = {}


def fault(weight):
    def register(function):
        FAULTS[function] = weight
        return function

    return register


def _kill(pid, rng):
    """The load is light, so a death would seldom strike a call unless some had piled up."""
    if rng.random() < 0.7:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(rng.uniform(0, 0.2))
    os.kill(pid, signal.SIGKILL)


def _wait_for_end(pid):
    leaks.eventually(lambda: pid not in leaks.family())


def _set_replicas(service, *actors):
    service.graph.set_replicas(service.models, actors, MAX_WAIT)


def _enlist(service):
    service.actors["recruit"] = service.new_model()
    _set_replicas(service, service.actors["veteran"], service.actors["recruit"])


@fault(4)
def replica_is_killed_and_restarts(world, rng):
    service = rng.choice(world.services)
    pid = service.pid("recruit")
    with service.deaths.one():
        _kill(pid, rng)
        _wait_for_end(pid)
        pids = {service.pid("veteran"), service.pid("recruit")}
        leaks.eventually(lambda: service.serving_pids() == pids)


@fault(2)
def replica_is_killed_for_good(world, rng):
    service = rng.choice(world.services)
    pid = service.pid("recruit")
    with service.deaths.one():
        ray.kill(service.actors["recruit"])
        _wait_for_end(pid)
        _enlist(service)


@fault(3)
def replica_is_replaced(world, rng):
    """The old one must end once its calls have, or the graph has kept its handle."""
    service = rng.choice(world.services)
    pid = service.pid("recruit")
    _enlist(service)
    _wait_for_end(pid)


@fault(3)
def replica_leaves_and_returns(world, rng):
    service = rng.choice(world.services)
    both = service.actors["veteran"], service.actors["recruit"]
    _set_replicas(service, rng.choice(both))
    time.sleep(rng.uniform(0, 0.2))
    _set_replicas(service, *both)


@fault(3)
def actor_is_killed_and_the_graph_recovers(world, rng):
    """Only in one of the graphs, since a recovery would hide what a graph has leaked."""
    service, role = world.mortal, rng.choice(["front", "back"])
    with service.deaths.one():
        _kill(service.pid(role), rng)
        leaks.eventually(lambda: service.graph.is_teardown)
        assert service.graph.recover(MAX_WAIT) == [service.actors[role]]


@fault(1)
def trainer_is_killed(world, rng):
    pid = ask(world.trainer, "pid")
    os.kill(pid, signal.SIGKILL)
    _wait_for_end(pid)
    version = world.load.published
    leaks.eventually(lambda: world.load.published > version)


@fault(4)
def actor_is_paused(world, rng):
    with faults.stopped(ask(rng.choice(list(world.actors().values())), "pid")):
        time.sleep(rng.uniform(0, 0.3))


@fault(2)
def graph_is_paused(world, rng):
    with rng.choice(world.services).graph.paused(midway=rng.random() < 0.5):
        time.sleep(rng.uniform(0, 0.1))


@fault(1)
def graph_is_inspected(world, rng):
    graph = rng.choice(world.services).graph
    assert str(graph.stats()) and str(graph.status())
