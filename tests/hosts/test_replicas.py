"""Replicas and batches between hosts."""

import re
import zlib

import numpy as np
import pytest

from tensorwire.channels import ChannelError
from tensorwire.dag import Loop, Replicas
from tests.dataflow.replicas import Replica
from tests.dataflow.stages import Feed, take
from tests.support import certificates
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainActor

from .rig import DRIVER, MB, ONE, TWO, Footprint, bytes_received, move_to, pattern
from .test_dataflow import compiled, playing
from .test_tls import environment
from .test_traffic import received_during


def replicas_on(*addresses):
    actors = [PlainActor(Replica) for _ in addresses]
    for actor, address in zip(actors, addresses, strict=True):
        actor.run(move_to, address)
    return actors


def checksum_of(placed):
    return zlib.crc32(placed[1])


def after(turn):
    return turn[2] + 1


def pids_of(actors):
    return {actor.process.pid for actor in actors}


@pytest.fixture(scope="module")
def _pool():
    actors = replicas_on(ONE, TWO, DRIVER, ONE, TWO)
    yield actors
    for actor in actors:
        actor.end()


@pytest.fixture
def members(plain_driver, _pool):
    """One on each of two hosts, and one on the driver's. They must be left as found."""
    before = Footprint(_pool)
    yield _pool[:3]
    assert before.is_restored()


@pytest.fixture
def others(members, _pool):
    """One on each of the two hosts."""
    return _pool[3:]


@pytest.fixture(params=["driver", "actor", "replica"])
def chosen_by(request, others):
    return {
        "driver": lambda node: node,
        "actor": lambda node: others[0].bind("echo", node),
        "replica": lambda node: Replicas(others).echo.bind(node),
    }[request.param]


@pytest.mark.parametrize("uses_tls", [False, True])
def test_values_of_all_sizes_go_through_replicas(members, others, chosen_by, uses_tls, tmp_path):
    def build(inp):
        placed = Replicas(members).where.bind(chosen_by(inp))
        return [placed, others[1].bind("apply", checksum_of, placed)]

    values = [pattern(size, size) for size in [0, 1, 500, 70_000, 3 * MB, *range(150), MB]]
    variables = certificates.issue(tmp_path) if uses_tls else {}
    with environment(variables, *members, *others), compiled(build) as graph:
        results = list(graph.map(values))
    for value, ((_, returned), checksum) in zip(values, results, strict=True):
        assert np.array_equal(returned, value) and checksum == zlib.crc32(value)
    assert {pid for (pid, _), _ in results} == pids_of(members)


def test_a_value_crosses_only_to_the_host_of_its_replica(members, chosen_by):
    def run():
        assert list(graph.map([pattern(MB)] * 8)) == [MB] * 8

    with compiled(lambda inp: Replicas(members).apply.bind(len, chosen_by(inp))) as graph:
        assert 0 < received_during(run, members) < 9 * MB


def test_choosing_for_the_items_of_a_stream_sends_no_value_to_the_driver(members, others, tmp_path):
    def build(feed):
        lengths = Replicas(members[:2]).apply.bind(len, playing(others[0], feed))
        return others[1].bind("apply", sum, lengths.collect())

    with compiled(build) as graph:
        before = bytes_received()
        feed = Feed(tmp_path / "feed", [pattern(100_000)] * 40)
        assert graph.execute(feed).get() == 40 * 100_000
        assert sum(n - before.get(sock, 0) for sock, n in bytes_received().items()) < 50_000


def test_a_loop_is_batched_on_replicas(members, others):
    def build(inp):
        with Loop(inp, max_turns=20) as loop:
            turn = Replicas(members[:2]).together.bind(*loop.state)
            loop.repeat(others[0].bind("apply", after, turn))
        return turn

    with compiled(build) as graph:
        streams = [graph.execute(100 * n) for n in range(12)]
        turns = [stream.get() for stream in streams]
    assert [[value for *_, value in one] for one in turns] == [
        list(range(100 * n, 100 * n + 20)) for n in range(12)
    ]
    assert {pid for one in turns for pid, *_ in one} == pids_of(members[:2])


def test_a_stream_moves_from_host_to_host(members, others, tmp_path):
    replicas, count = Replicas(members[:1]), 0
    with compiled(lambda feed: replicas.where.bind(playing(others[0], feed))) as graph:
        stream = graph.execute(Feed(tmp_path / "feed", size=100_000))
        for member in (members[1], members[2], members[0]):
            graph.set_replicas(replicas, [member])
            items = take(stream, 150)
            assert [value[0] for _, value in items] == [n % 256 for n in range(count, count + 150)]
            assert items[-1][0] == member.process.pid
            count += 150


def test_a_frozen_replica_holds_up_only_its_own_calls(members, chosen_by):
    replicas = Replicas(members)
    with compiled(lambda inp: replicas.apply.bind(len, chosen_by(inp))) as graph:
        with stopped(members[0].process.pid):
            refs = [graph.execute(pattern(9 * MB))]
            refs += [graph.execute(pattern(n)) for n in range(1, 30)]
            eventually(lambda: sum(ref.done() for ref in refs) >= 26)
        assert [ref.get() for ref in refs] == [9 * MB, *range(1, 30)]


def test_a_death_on_another_host_fails_only_that_replicas_calls(members, chosen_by, gate):
    (doomed,) = replicas_on(TWO)
    replicas = Replicas([doomed])
    try:
        with compiled(lambda inp: replicas.obey.bind(chosen_by(inp))) as graph:
            finished = graph.execute(pattern(MB))
            graph.drain(MAX_WAIT)
            stuck = graph.execute(gate)
            gate.wait_until_reached()
            graph.set_replicas(replicas, [doomed, members[1]])
            doomed.process.kill()
            with pytest.raises(ChannelError, match=f"pid {doomed.process.pid} on {re.escape(TWO)}"):
                stuck.get()
            assert np.array_equal(finished.get(), pattern(MB))
            assert list(graph.map(range(50))) == list(range(50))
    finally:
        doomed.end()
