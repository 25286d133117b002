"""Replicas that join, leave, die and restart while their graph runs."""

import os
import signal
import threading

import numpy as np
import pytest
from ray.exceptions import ActorDiedError

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode, Loop, Replicas
from tests.dag.helpers import repeat
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

from .replicas import Replica, pids_of
from .stages import compiled, read_until, take


@pytest.fixture(params=["driver", "actor", repeat("replica")])
def chosen_by(request, stages):
    return {
        "driver": lambda node: node,
        "actor": lambda node: stages[0].echo.bind(node),
        "replica": lambda node: Replicas(stages[:2]).echo.bind(node),
    }[request.param]


def count_members(graph):
    return len(graph._session.roster.members)


def test_no_call_is_lost_or_run_twice_while_the_members_change(ray, members, chosen_by, journal):
    replicas, results, stop = Replicas(members[:1]), [], threading.Event()

    def numbers():
        yield from iter(lambda: None if stop.is_set() else next(counter), None)

    counter = iter(range(10**9))
    with compiled(lambda inp: replicas.noting.bind(journal, chosen_by(inp))) as graph:
        caller = threading.Thread(target=lambda: results.extend(graph.map(numbers())))
        caller.start()
        for actors in (members, members[1:], members[:1], members[2:]):
            graph.set_replicas(replicas, actors)
            count = len(results)
            eventually(lambda count=count: len(results) > count + 50)
        stop.set()
        caller.join()
    lines = [line.split() for line in journal.lines()]
    assert results == list(range(len(results)))
    assert sorted(int(number) for _, number in lines) == results
    assert {int(pid) for pid, _ in lines} == set(pids_of(ray, members))


def test_a_new_replica_takes_the_calls_held_back_and_an_old_one_finishes(
    ray, members, chosen_by, gate
):
    replicas, (old, new, _) = Replicas(members[:1]), pids_of(ray, members)
    with compiled(lambda inp: replicas.where.bind(chosen_by(inp))) as graph:
        count, stuck = count_members(graph), graph.execute(gate)
        gate.wait_until_reached()
        refs = [graph.execute(n) for n in range(10)]
        graph.set_replicas(replicas, members[1:2])
        assert graph.execute(10).get() == (new, 10)
        assert count_members(graph) == count + 1
        gate.open()
        assert stuck.get() == (old, "passed")
        assert sum(ref.get()[0] == new for ref in refs) >= 7
        eventually(lambda: count_members(graph) == count)


def test_an_endless_stream_moves_to_the_new_replicas(ray, members, stages, new_feed):
    replicas, (old, new, _) = Replicas(members[:1]), pids_of(ray, members)
    with compiled(lambda inp: replicas.where.bind(stages[0].play.bind(inp))) as graph:
        stream = graph.execute(new_feed())
        assert take(stream, 5) == [(old, n) for n in range(5)]
        graph.set_replicas(replicas, members[1:2])
        items = take(stream, 200)
        assert [value for _, value in items] == list(range(5, 205))
        assert items[-1][0] == new
        eventually(lambda: count_members(graph) == 1)


def test_a_death_fails_only_the_calls_that_the_replica_had(
    ray, members, spawn, chosen_by, gate, caplog
):
    doomed = spawn(Replica)
    replicas, (pid,) = Replicas([doomed]), pids_of(ray, [doomed])
    with compiled(lambda inp: replicas.where.bind(chosen_by(inp))) as graph:
        finished = graph.execute(np.arange(100_000))
        graph.drain()
        stuck = graph.execute(gate)
        gate.wait_until_reached()
        graph.set_replicas(replicas, [doomed, members[0]])
        refs = [graph.execute(n) for n in range(20)]
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ActorDiedError, match=rf"replica Replica \(pid {pid} "):
            stuck.get()
        failed = 0
        for n, ref in enumerate(refs):
            try:
                assert ref.get()[1] == n
            except ActorDiedError:
                failed += 1
        assert failed <= 3 and not graph.is_teardown
        assert finished.get()[1].sum() == np.arange(100_000).sum()
        assert graph.execute("after").get()[1] == "after"
    assert "Executions that fail with it" in caplog.text


def test_with_none_left_executions_fail_until_one_restarts(ray, spawn, chosen_by, gate):
    actor = spawn(Replica, max_restarts=1)
    replicas, (pid,) = Replicas([actor]), pids_of(ray, [actor])

    def served_by():
        try:
            return graph.execute(0).get()[0]
        except ActorDiedError:
            return None

    with compiled(lambda inp: replicas.where.bind(chosen_by(inp))) as graph:
        refs = [graph.execute(order) for order in (gate, *range(6))]
        gate.wait_until_reached()
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ActorDiedError):
            refs[0].get()
        eventually(served_by)
        os.kill(second := served_by(), signal.SIGKILL)
        assert second != pid
        eventually(lambda: not served_by())
        with pytest.raises(ActorDiedError, match="has no live replica"):
            graph.execute(0).get()
        graph.drain(MAX_WAIT)
        graph.set_replicas(replicas, [spawn(Replica)])
        assert served_by()


def open_items(graph):
    graph._session.mailbox.exchange()
    return [item for one in graph._session.mailbox.live() for *_, item in one.calls()]


def test_a_stream_outlives_a_replica_that_has_none_of_its_items(
    ray, members, async_stages, spawn, new_feed, gate
):
    doomed = spawn(Replica)
    replicas, (pid,) = Replicas([doomed, members[0]]), pids_of(ray, [doomed])
    with compiled(lambda inp: replicas.echo.bind(async_stages[0].play.bind(inp))) as graph:
        stream = graph.execute(new_feed([*range(10), gate, *range(10)]))
        assert take(stream, 10) == list(range(10))
        eventually(lambda: not open_items(graph))
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: count_members(graph) == 1)
        gate.open()
        assert stream.get() == ["passed", *range(10)]


def test_a_stream_gives_the_items_before_one_whose_replica_died(ray, stages, spawn, gate):
    doomed = spawn(Replica)
    (pid,) = pids_of(ray, [doomed])
    with compiled(lambda inp: Replicas([doomed]).obey.bind(stages[0].play.bind(inp))) as graph:
        stream = graph.execute([*range(10), gate, *range(100)])
        gate.wait_until_reached()
        eventually(lambda: min(open_items(graph), default=0) == 10)
        os.kill(pid, signal.SIGKILL)
        assert read_until(ActorDiedError, stream) == list(range(10))
        graph.drain(MAX_WAIT)


def test_a_dead_replicas_place_in_a_loop_is_given_to_another(ray, members, spawn):
    doomed = spawn(Replica)
    replicas, (pid,) = Replicas([doomed]), pids_of(ray, [doomed])

    def build(limit):
        with Loop(None, max_active=1) as loop:
            seen, state, done = replicas.count_on.options(num_returns=3).bind(*loop.state, limit)
            loop.repeat(state, until=done)
        return seen

    with compiled(build) as graph:
        endless, waiting = graph.execute(10**9), graph.execute(3)
        take(endless, 3)
        graph.set_replicas(replicas, [doomed, members[0]])
        os.kill(pid, signal.SIGKILL)
        read_until(ActorDiedError, endless)
        assert [count for *_, count in waiting.get()] == [1, 2, 3]


def test_a_choosers_death_strands_no_call_on_the_next_replicas(ray, members, stages, spawn, gate):
    doomed = spawn(Replica)
    firsts, (pid,) = Replicas([doomed]), pids_of(ray, [doomed])

    def build(inp):
        return Replicas(members[:1]).obey.bind(firsts.echo.bind(inp))

    with compiled(build) as graph:
        passed_on = graph.execute(gate)
        gate.wait_until_reached()
        eventually(lambda: len(open_items(graph)) == 1)
        others = [graph.execute(n) for n in range(5)]
        eventually(lambda: len(open_items(graph)) >= 4)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ActorDiedError):
            others[-1].get()
        gate.open()
        assert passed_on.get() == "passed"
        graph.drain(MAX_WAIT)


def test_a_change_that_fails_changes_nothing(ray, members, stages, spawn):
    replicas, dead = Replicas(members[:1]), spawn(Replica)
    ray.kill(dead)
    with compiled(lambda inp: replicas.where.bind(inp)) as graph:
        with pytest.raises(ActorDiedError):
            graph.set_replicas(replicas, [members[1], dead])
        with pytest.raises(AttributeError, match="has no method 'where'"):
            graph.set_replicas(replicas, stages[:1])
        with pytest.raises(ValueError, match="no step of this graph"):
            graph.set_replicas(Replicas(members), members)
        with pytest.raises(ValueError, match="at least one"):
            graph.set_replicas(replicas, [])
        assert {pid for pid, _ in graph.map(range(20))} == set(pids_of(ray, members[:1]))
    with pytest.raises(ChannelClosedError):
        graph.set_replicas(replicas, members)


def test_recovery_keeps_the_replicas_that_were_last_set(ray, members, spawn):
    front, replicas = spawn(Replica, max_restarts=1), Replicas(members[:1])
    with InputNode() as inp:
        output = replicas.where.bind(front.echo.bind(inp))
    with output.compile(get_timeout=MAX_WAIT) as graph:
        graph.set_replicas(replicas, members[1:2])
        os.kill(*pids_of(ray, [front]), signal.SIGKILL)
        eventually(lambda: graph.is_teardown)
        assert graph.recover() == [front]
        assert graph.execute(1).get() == (*pids_of(ray, members[1:2]), 1)
