"""Actors and drivers that die, pause or never start; and recovery."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode, MultiOutputNode
from tensorwire.dag.compat import cluster
from tensorwire.dag.runtime.driver import observer
from tests.support import leaks, scripts
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.faults import MB, Unloadable, crash, exit_actor, fatal_to_copy, stopped
from tests.support.leaks import eventually


class Victim(Worker):
    pass


class AsyncVictim(Worker):
    async def nothing(self):
        pass


@pytest.mark.parametrize("how", ["SIGKILL", "ray.kill"])
@pytest.mark.parametrize("state", ["computing", "waiting"])
def test_a_death_fails_every_waiter_and_spares_the_rest(ray, spawn, workers, gate, how, state):
    victim = spawn(Victim)
    pid = ray.get(victim.pid.remote())
    first, second = (victim, workers[0]) if state == "computing" else (workers[0], victim)
    graph = chain(first.obey, second.echo, workers[1].echo)
    finished, stuck = graph.execute(np.ones(MB)), graph.execute(gate)
    gate.wait_until_reached()
    eventually(finished.done)

    def fill():
        while True:
            graph.execute(0)

    with ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(stuck.get), pool.submit(fill), pool.submit(graph.drain)]
        os.kill(pid, signal.SIGKILL) if how == "SIGKILL" else ray.kill(victim)
        for waiter in waiters:
            with pytest.raises(
                ray.exceptions.ActorDiedError, match=rf"Victim \(pid {pid}"
            ) as caught:
                waiter.result(MAX_WAIT)
            assert caught.value.actor_id == victim._actor_id.hex()
    assert graph.is_teardown and finished.get().sum() == MB
    gate.open()
    with chain(workers[0].echo, workers[1].echo) as again:
        assert again.execute(1).get(MAX_WAIT) == 1


@pytest.mark.parametrize(
    ("kind", "order"), [(Victim, exit_actor), (AsyncVictim, exit_actor), (Victim, crash)]
)
def test_a_step_that_ends_its_actor_is_a_death(ray, spawn, workers, kind, order):
    victim = spawn(kind)
    pid = ray.get(victim.pid.remote())
    graph = chain(victim.obey, workers[0].echo)
    with pytest.raises(ray.exceptions.ActorDiedError, match=kind.__name__):
        graph.execute(order).get(MAX_WAIT)
    eventually(lambda: pid not in leaks.family())


def test_a_death_half_way_through_a_write_tears_no_message(ray, spawn, workers):
    graph = chain(spawn(Victim).obey, workers[0].record)
    with pytest.raises(ray.exceptions.ActorDiedError):
        graph.execute(fatal_to_copy).get(MAX_WAIT)
    assert ray.get(workers[0].history.remote()) == []


@pytest.mark.usefixtures("patient_teardown")
def test_a_result_held_after_its_writer_was_killed_keeps_only_its_own_memory(ray, spawn):
    writer, hoarder = spawn(Victim), spawn(Victim)
    with InputNode() as n:
        made = writer.apply.bind(lambda n: np.full(8 * MB, n, np.uint8), n)
        graph = MultiOutputNode([made, hoarder.record.bind(made)]).compile()
    held = [graph.execute(n)[0].get(MAX_WAIT) for n in range(6)][3]
    pids = ray.get([writer.pid.remote(), hoarder.pid.remote()])
    with suppress(ProcessLookupError), stopped(pids[1]):  # or it may stop in good order first
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: graph.is_teardown and leaks.shared_bytes() < 9 * MB)
    assert (held == 3).all()


def test_leaving_the_block_reports_a_death_that_nobody_has_seen(ray, spawn):
    with pytest.raises(ray.exceptions.ActorDiedError), chain(spawn(Victim).obey) as graph:
        graph.execute(lambda: os._exit(1))
    with chain(spawn(Victim).obey) as graph, pytest.raises(ray.exceptions.ActorDiedError):
        graph.execute(lambda: os._exit(1)).get(MAX_WAIT)


def test_a_paused_actor_is_not_taken_for_dead(ray, spawn, workers, caplog, monkeypatch):
    monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.5)
    victim = spawn(Victim)
    with chain(victim.echo, workers[0].echo) as graph:
        with stopped(ray.get(victim.pid.remote())):
            ref = graph.execute("late")
            with pytest.raises(TimeoutError):
                ref.get(0.1)
            eventually(lambda: "Its process is paused" in caplog.text)
            assert not graph.is_teardown
        assert ref.get(MAX_WAIT) == "late"


def test_an_actor_that_holds_the_gil_is_not_taken_for_dead(spawn):
    with chain(spawn(Victim).obey) as graph:
        ref = graph.execute(lambda: ctypes.PyDLL(None).sleep(3))
        with pytest.raises(TimeoutError):
            ref.get(0.1)
        assert ref.get(MAX_WAIT) == 0


def test_a_long_wait_says_who_is_stuck_and_in_what(workers, gate, caplog, monkeypatch):
    monkeypatch.setattr(observer, "ANSWER_SECONDS", MAX_WAIT)
    with InputNode() as x:
        output = workers[0].echo.bind(workers[1].obey.bind(workers[0].echo.bind(x)))
    with output.compile() as graph:
        graph.execute(gate)
        gate.wait_until_reached()
        monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.5)
        eventually(lambda: "is running" in caplog.text)
        _, culprit, *stack = caplog.records[-1].getMessage().splitlines()
        assert "is running Worker.obey" in culprit and "in obey" in stack[0]
        assert not any("waits for" in line for line in stack)
        gate.open()


def test_teardown_with_an_actor_paused(ray, spawn):
    victim = spawn(Victim)
    graph = chain(victim.record)
    graph.execute(np.ones(MB)).get(MAX_WAIT)
    with stopped(ray.get(victim.pid.remote())):
        graph.teardown()
    with chain(victim.echo) as again:
        assert again.execute(1).get(MAX_WAIT) == 1
    assert ray.get(victim.apply.remote(len, victim.history.remote())) == 1
    assert ray.get(victim.history.remote())[0].sum() == MB
    ray.kill(victim)  # it holds a value


DRIVER = """
    import os, sys, time
    import numpy as np
    from tests.support.actors import Gate, Worker, chain

    detached = ray.remote(Worker).options(name="detached", lifetime="detached").remote()
    graph = chain(ray.get_actor("borrowed").obey, detached.echo)
    held = graph.execute(np.ones(1 << 20)).get()
    gate = Gate(sys.argv[2], "driver")
    graph.execute(gate)
    gate.wait_until_reached()
    if sys.argv[1] == "killed":
        if os.fork() == 0:  # a child that outlives its parent must not hide the death
            os.closerange(0, 3)
            gate.pass_through()
            os._exit(0)
        os.kill(os.getpid(), 9)
    if sys.argv[1] == "shutdown":
        ray.shutdown()
        assert graph.is_teardown and held.sum() == 1 << 20
        graph.teardown()
        assert not ray.is_initialized()
"""


@pytest.mark.parametrize("ending", ["killed", "exits", "shutdown"])
def test_actors_outlive_their_driver(ray, spawn, tmp_path, ending):
    borrowed = spawn(name="borrowed")
    program = scripts.write(tmp_path, scripts.joining(ray), DRIVER)
    status = subprocess.call([sys.executable, program, ending, tmp_path], timeout=MAX_WAIT)
    detached = ray.get_actor("detached")
    try:
        assert status == (-signal.SIGKILL if ending == "killed" else 0)
        eventually(lambda: leaks.shared_bytes() == 0)  # although a step is still running
        with chain(borrowed.echo, detached.echo) as graph:
            assert graph.execute(1).get(MAX_WAIT) == 1
    finally:
        (tmp_path / "driver.open").touch()
        ray.kill(detached)
    eventually(lambda: ray.get(borrowed.apply.remote(leaks.our_threads)) == [])


def test_an_actor_that_failed_in_its_constructor(ray, spawn, workers):
    class Broken(Worker):
        def __init__(self):
            raise KeyError("no weights")

    with pytest.raises(ray.exceptions.ActorDiedError, match=r"Broken(.|\n)*no weights"):
        chain(workers[0].echo, spawn(Broken).echo)


def test_an_actor_that_cannot_be_scheduled_is_named_while_it_is_pending(
    ray, spawn, workers, caplog, monkeypatch
):
    monkeypatch.setattr(cluster, "FIRST_WARNING_SECONDS", 0.2)
    pending = spawn(Victim, resources={"widget": 3})
    with caplog.at_level(logging.WARNING), ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(chain, workers[0].echo, pending.echo)
        eventually(lambda: caplog.text.count("for the actor Victim, which") >= 2)
        assert leaks.shared_bytes() == 0
        ray.kill(pending)
        with pytest.raises(ray.exceptions.ActorDiedError):
            compiling.result(MAX_WAIT)


@pytest.mark.parametrize("fatal", [False, True])
def test_a_compilation_that_fails_half_way_leaves_nothing(ray, spawn, workers, fatal):
    with InputNode() as x:
        output = spawn(Victim).collect.bind(workers[0].echo.bind(x), Unloadable(fatal))
    error, text = (ray.exceptions.ActorDiedError, "Victim") if fatal else (ValueError, "a number")
    with pytest.raises(error, match=text):
        output.compile()
    eventually(lambda: leaks.shared_bytes() == 0)


def test_recover_wires_the_same_graph_up_again_and_replays_nothing(ray, spawn, workers):
    victim = spawn(Victim, max_restarts=2)
    with chain(workers[0].record, victim.obey) as graph:
        graph.recover(MAX_WAIT)  # healthy, so nothing happens
        pids = []
        for _ in range(2):
            finished = graph.execute(os.getpid)
            eventually(finished.done)
            lost = graph.execute(lambda: os._exit(1))
            with pytest.raises(ray.exceptions.ActorDiedError):
                lost.get(MAX_WAIT)
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(graph.recover, [MAX_WAIT] * 2))
            assert not graph.is_teardown and graph.execute("again").get(MAX_WAIT) == "again"
            with pytest.raises(ray.exceptions.ActorDiedError):
                lost.get()
            pids.append(finished.get())
        assert len(set(pids)) == 2
        assert ray.get(workers[0].apply.remote(len, workers[0].history.remote())) == 6
        with pytest.raises(ray.exceptions.ActorDiedError):
            graph.execute(lambda: os._exit(1)).get(MAX_WAIT)
        with pytest.raises(ray.exceptions.ActorDiedError):
            graph.recover(MAX_WAIT)  # no restarts are left
    with pytest.raises(ChannelClosedError, match="compile it again"):
        graph.recover()


def test_recover_can_time_out_and_be_tried_again(ray, spawn, gate, tmp_path):
    class SlowToRestart(Worker):
        def __init__(self):
            if (tmp_path / "started").exists():
                gate.pass_through()
            (tmp_path / "started").touch()

    with chain(spawn(SlowToRestart, max_restarts=1).obey) as graph:
        with pytest.raises(ray.exceptions.ActorDiedError):
            graph.execute(lambda: os._exit(1)).get(MAX_WAIT)
        with pytest.raises(TimeoutError, match="SlowToRestart"):
            graph.recover(timeout=0.3)
        gate.open()
        graph.recover(timeout=MAX_WAIT)
        assert graph.execute(time.time).get(MAX_WAIT) > 0


def test_teardown_ends_a_recover_that_is_waiting(spawn, gate):
    actor = spawn()
    graph = chain(actor.echo)
    actor.obey.remote(gate)
    gate.wait_until_reached()
    with ThreadPoolExecutor(1) as pool:
        recovering = pool.submit(graph.recover)
        assert not futures.wait([recovering], 0.3).done
        graph.teardown()
        with pytest.raises(ChannelClosedError, match="torn down"):
            recovering.result(MAX_WAIT)
