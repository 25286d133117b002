"""Replicas that join, leave, die and restart while their graph runs."""

import os
import signal
import threading

import numpy as np
import pytest
from ray.exceptions import ActorDiedError

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode, Loop, Replicas
from tensorwire.dag.compat.cluster import RayCluster
from tensorwire.dag.runtime.driver import threads
from tensorwire.dag.runtime.driver.replicas import scaler
from tensorwire.dag.runtime.driver.replicas.joiner import Joiner
from tensorwire.dag.runtime.worker import graph_worker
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
    assert "of the step Replica.where died" in caplog.text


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


@pytest.mark.long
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


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


@pytest.mark.long
def test_the_first_replicas_end_once_they_are_replaced(ray, members):
    replicas = Replicas([ray.remote(Replica).remote()])
    with InputNode() as inp:
        output = replicas.where.bind(inp)
    with output.compile(get_timeout=MAX_WAIT) as graph:
        pid, _ = graph.execute(0).get()
        graph.set_replicas(replicas, members[:1])
        eventually(lambda: not is_alive(pid))
    with output.compile(get_timeout=MAX_WAIT) as graph:
        assert graph.execute(1).get() == (*pids_of(ray, members[:1]), 1)


def test_a_change_that_is_overtaken_does_not_undo_the_later_one(ray, members, gate, monkeypatch):
    replicas, has_begun = Replicas(members[:1]), threading.Event()
    with compiled(lambda inp: replicas.where.bind(inp)) as graph:
        members[1].obey.remote(gate)
        gate.wait_until_reached()
        locate = Joiner.locate
        monkeypatch.setattr(Joiner, "locate", lambda *args: has_begun.set() or locate(*args))
        slow = threads.start("test", lambda: graph.set_replicas(replicas, members[1:2]))
        assert has_begun.wait(MAX_WAIT)
        graph.set_replicas(replicas, members[:1])
        gate.open()
        slow.result(MAX_WAIT)
        assert graph.execute(0).get() == (*pids_of(ray, members[:1]), 0)


def test_a_change_brings_back_a_replica_that_an_earlier_one_removes(ray, members, monkeypatch):
    replicas, is_joining, may_join = Replicas(members[:1]), threading.Event(), threading.Event()
    join, turn = Joiner.join, scaler.Scaler._turn

    def slow_join(*args):
        is_joining.set()
        assert may_join.wait(MAX_WAIT)
        join(*args)

    with compiled(lambda inp: replicas.where.bind(inp)) as graph:
        monkeypatch.setattr(Joiner, "join", slow_join)
        first = threads.start("test", lambda: graph.set_replicas(replicas, members[1:2]))
        assert is_joining.wait(MAX_WAIT)
        monkeypatch.setattr(scaler.Scaler, "_turn", lambda *args: may_join.set() or turn(*args))
        graph.set_replicas(replicas, members[:1])
        first.result(MAX_WAIT)
        assert graph.execute(0).get() == (*pids_of(ray, members[:1]), 0)


def test_calls_that_a_pause_holds_do_not_run_on_a_new_replica(members, journal, gate):
    replicas = Replicas(members[:1])
    with compiled(lambda inp: replicas.noting.bind(journal, inp)) as graph:
        refs = [graph.execute(order) for order in (gate, *range(8))]
        gate.wait_until_reached()
        holds, processes = graph._session.supervisor.holds, graph._session.supervisor.processes

        def open_once_held():
            eventually(lambda: holds.below)
            holds.is_still(processes)  # which waits for the replica to answer
            gate.open()

        opener = threads.start("test", open_once_held)
        with graph.paused(midway=True):
            before = journal.lines()
            graph.set_replicas(replicas, members[1:2])
            eventually(lambda: holds.is_still(processes))
            assert journal.lines() == before
        opener.result(MAX_WAIT)
        assert [ref.get() for ref in refs] == ["passed", *range(8)]


@pytest.mark.parametrize("newcomer", ["set", repeat("restarted")])
def test_a_stuck_replica_can_be_replaced_while_a_newcomer_waits_for_it(
    ray, members, stages, spawn, gate, monkeypatch, newcomer
):
    monkeypatch.setattr(scaler, "_RESTART_SECONDS", 0.2)
    front = spawn(Replica, max_restarts=1) if newcomer == "restarted" else stages[0]
    firsts, seconds, (pid,) = Replicas([front]), Replicas(members[:1]), pids_of(ray, [front])
    call, is_waiting = RayCluster.call, threading.Event()

    def noting_call(cluster, function, calls, timeout):
        if any(actor == members[0] for actor, *_ in calls):
            is_waiting.set()
        return call(cluster, function, calls, timeout)

    with compiled(lambda inp: seconds.obey.bind(firsts.echo.bind(inp))) as graph:
        stuck = graph.execute(gate)
        gate.wait_until_reached()
        eventually(lambda: len(open_items(graph)) == 1)
        monkeypatch.setattr(RayCluster, "call", noting_call)
        if newcomer == "set":
            change = threads.start("test", lambda: graph.set_replicas(firsts, stages[1:2]))
        else:
            os.kill(pid, signal.SIGKILL)
        assert is_waiting.wait(MAX_WAIT)
        graph.set_replicas(seconds, members[1:2], timeout=10)
        if newcomer == "set":
            change.result(MAX_WAIT)
        eventually(lambda: answers(graph))
        gate.open()
        assert stuck.get() == "passed"


def answers(graph):
    try:
        return graph.execute(True).get()
    except ActorDiedError:
        return False


def test_a_replica_keeps_trying_to_rejoin_on_one_thread(members, monkeypatch, caplog):
    monkeypatch.setattr(scaler, "_RETRY_SECONDS", (0.001, 0.001))
    join, attempts = Joiner.join, []

    def cut_off(member):
        graph._session.supervisor.on_cut_off(member, None)
        eventually(lambda: member not in graph._session.roster.members)

    def failing_join(joiner, member, *args):
        join(joiner, member, *args)
        attempts.append(threading.current_thread())
        if len(attempts) < 8:
            cut_off(member.id)
            raise ConnectionResetError("the link is still down")

    with compiled(lambda inp: Replicas(members[:1]).echo.bind(inp)) as graph:
        monkeypatch.setattr(Joiner, "join", failing_join)
        cut_off(*graph._session.roster.members)
        eventually(lambda: answers(graph))
    assert len(attempts) == 8 and len(set(attempts)) == 1
    assert caplog.text.count("cannot rejoin") == 1


def test_a_replica_that_is_cut_off_leaves_the_graphs_references_alone(ray, members):
    def note_expiries(_):
        graph_worker.expiries, graph_worker.expire_as_usual = [], graph_worker.expire
        graph_worker.expire = graph_worker.expiries.append

    def take_expiries(_):
        graph_worker.expire = graph_worker.expire_as_usual
        return graph_worker.expiries

    def cut_off(_):
        supervisor._leader.drop(member)
        supervisor._on_gone(member, "was cut off")

    with compiled(lambda inp: Replicas(members[:1]).echo.bind(inp)) as graph:
        supervisor, (member,) = graph._session.supervisor, graph._session.roster.members
        ray.get(members[0].__ray_call__.remote(note_expiries))
        try:
            supervisor.with_reactor(cut_off)
            eventually(lambda: member not in graph._session.roster.members and answers(graph))
            graph.status()
        finally:
            expiries = ray.get(members[0].__ray_call__.remote(take_expiries))
        assert expiries == []


@pytest.mark.parametrize("chosen_by", ["actor", repeat("replica")], indirect=True)
def test_no_call_goes_to_a_replica_whose_loss_is_known(ray, members, chosen_by, monkeypatch):
    with compiled(lambda inp: Replicas(members[:2]).where.bind(chosen_by(inp))) as graph:
        supervisor, roster, late = graph._session.supervisor, graph._session.roster, []
        monkeypatch.setattr(roster, "on_death", lambda _: None)
        monkeypatch.setattr(supervisor, "dismiss_replica", lambda *news: late.append(news))
        (lost,) = (one.id for one in roster.members.values() if one.actor == members[0])
        supervisor.on_cut_off(lost, None)
        eventually(lambda: late)
        assert {pid for pid, _ in graph.map(range(20))} == set(pids_of(ray, members[1:2]))
        supervisor.with_reactor(lambda _: type(supervisor).dismiss_replica(supervisor, *late[0]))
