"""Faults that strike the replicas of a random graph, which has batches and priorities too."""

import gc
import os
import signal
import time
from contextlib import contextmanager

import ray
from ray.exceptions import ActorDiedError, TaskCancelledError

from tensorwire.channels import ChannelClosedError
from tests.dataflow.programs import bind_method, random_program
from tests.dataflow.random_replicas import (
    AsyncMember,
    Fleet,
    Member,
    Replicated,
    finish,
    replicate,
)
from tests.support import faults, leaks

from .faults import fault
from .trial import ask, new_actor

IS_ASYNC = (False, True, False)


class Uncollected:
    def __init__(self, journal):
        super().__init__(journal)
        gc.disable()  # as in a Subject


class Replica(Uncollected, Member):
    pass


class AsyncReplica(Uncollected, AsyncMember):
    pass


class RayFleet(Fleet):
    death = ActorDiedError
    ask = staticmethod(ask)

    def __init__(self, folder):
        super().__init__(folder, IS_ASYNC, (False, True))
        for actor in self.actors:
            ask(actor, "pid")

    def start(self, is_async, journal):
        return new_actor(AsyncReplica if is_async else Replica, journal)

    def bind(self, actor, *call):
        return bind_method(self.actors[actor], *call)

    def compile(self, output, **options):
        return output.compile(**options)

    def restart(self, actor):
        os.kill(ask(actor, "pid"), signal.SIGKILL)


@contextmanager
def _replicated(trial, stays_up=True):
    """Afterwards no call has been lost or has run twice."""
    flow = None
    while flow is None or flow.graph is None:
        program = random_program(trial.rng, str(trial.rng.getrandbits(32)), IS_ASYNC)
        if replicate(program, trial.rng, IS_ASYNC).pools:
            flow = Replicated(trial.fleet, program, trial.rng)
    with flow.graph:
        yield flow
        if stays_up:
            flow.run(4)
        trial.checked += finish(trial.fleet, [flow])["checked"]


@fault(4)
def replica_is_killed_and_restarts(trial):
    with _replicated(trial) as flow:
        victim = flow.victim()
        flow.run(10, lambda: flow.restart(victim), flow.fleet.death)


@fault(3)
def replica_is_killed_during_a_change(trial):
    with _replicated(trial) as flow:
        flow.run(10, flow.restart_during_a_change, flow.fleet.death)


@fault(3)
def replica_is_killed_for_good(trial):
    with _replicated(trial) as flow:
        victim = flow.victim()
        pid = ask(victim, "pid")
        flow.run(10, lambda: ray.kill(victim), flow.fleet.death)
        leaks.eventually(lambda: pid not in leaks.family())
        flow.run(3, or_fails_with=flow.fleet.death)
        flow.replace(victim)


@fault(4)
def replica_is_paused(trial):
    def pause():
        with faults.stopped(pid):
            time.sleep(trial.rng.uniform(0, 0.1))

    with _replicated(trial) as flow:
        pid = ask(flow.victim(), "pid")
        flow.run(10, pause)


@fault(6)
def replicas_change_under_load(trial):
    with _replicated(trial) as flow:
        for _ in range(3):
            flow.run(10, flow.set_replicas)


@fault(2)
def teardown_while_replicas_work(trial):
    with _replicated(trial, stays_up=False) as flow:
        flow.run(10, flow.graph.teardown, (TaskCancelledError, ChannelClosedError))
