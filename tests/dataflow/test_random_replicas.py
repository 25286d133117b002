"""The random graphs of test_random.py on replicas, with batches and priorities."""

import random
from collections import Counter

import pytest

from tensorwire.channels.platform import Host
from tensorwire.dag import CompiledDAG
from tests.dag.helpers import repeat
from tests.hosts import rig
from tests.support.plain_cluster import PlainActor

from .programs import random_program
from .random_replicas import AsyncMember, Fleet, Member, Replicated, finish, replicate
from .test_random import IS_ASYNC, HasLoop, _Cluster, _only_the_steps_errors_are_logged  # noqa: F401


class ReplicaDied(Exception):
    """In place of Ray's ActorDiedError."""


def death_error(_host, message, _actor_id):
    return ReplicaDied(message)


class PlainMember(Member):
    def __init__(self, journal, address):
        super().__init__(journal)
        if address is not None:
            rig.move_to(self, address)


class PlainAsyncMember(HasLoop, PlainMember, AsyncMember):
    pass


class PlainFleet(Fleet):
    death = ReplicaDied

    def __init__(self, folder, spans_hosts):
        addresses = rig.ONE, rig.ONE, rig.TWO, rig.DRIVER, rig.DRIVER, rig.TWO
        self._addresses = iter(addresses if spans_hosts else ())
        super().__init__(folder, IS_ASYNC, (False, True))

    def start(self, is_async, journal):
        kind = PlainAsyncMember if is_async else PlainMember
        return PlainActor(kind, journal, next(self._addresses, None))

    def ask(self, actor, method):
        return actor.call(method)

    def bind(self, actor, method, returns, args, kwargs):
        actor = self.actors[actor]
        return actor.bind_as_declared(
            method, args, kwargs, {"num_returns": 2} if returns > 1 else {}
        )

    def compile(self, output, **options):
        return CompiledDAG._on_cluster(_Cluster(), output, **options)

    def restart(self, actor):
        actor.restart()

    def end(self):
        for actor in self.actors:
            actor.end()


def exercise(fleet, seed, has_faults):
    rng = random.Random(seed)
    program = random_program(rng, str(seed), IS_ASYNC, rng.choice([3, 6, 6, 10]))
    if not replicate(program, rng, IS_ASYNC).pools:
        return Counter()
    flow = Replicated(fleet, program, rng)
    if flow.graph is None:
        return Counter(refused=1)
    with flow.graph:
        flow.run(8)
        if has_faults:
            flow.run(5, flow.set_replicas)
            victim = flow.victim()
            flow.run(5, lambda: flow.restart(victim), fleet.death)
            flow.run(5, flow.restart_during_a_change, fleet.death)
        flow.run(3)
        return finish(fleet, [flow]) + Counter(compiled=1)


@pytest.mark.parametrize(
    ("seeds", "has_faults", "spans_hosts"),
    [
        (range(12), False, False),
        (range(1000, 1004), True, False),
        (range(2000, 2003), True, True),
        repeat(range(12, 60), False, False),
        repeat(range(1004, 1020), True, False),
        repeat(range(2003, 2015), True, True),
    ],
    ids=str,
)
def test_replicas_change_no_result(plain, monkeypatch, tmp_path, seeds, has_faults, spans_hosts):
    monkeypatch.setattr(Host, "death_error", death_error)
    if spans_hosts:
        monkeypatch.setenv("TENSORWIRE_ADDRESS", rig.DRIVER)
    fleet = PlainFleet(tmp_path, spans_hosts)
    try:
        counts = sum((exercise(fleet, seed, has_faults) for seed in seeds), Counter())
    finally:
        fleet.end()
    assert counts["refused"] < counts["compiled"] and counts["checked"] > 5 * len(seeds)
