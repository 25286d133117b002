"""Actors and drivers that die, pause or never start; and recovery."""

import asyncio
import errno
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError, ChannelError
from tensorwire.dag import DeadlineExceededError, InputNode, MultiOutputNode, SubmitTimeoutError
from tensorwire.dag.compat import cluster
from tensorwire.dag.runtime.driver import observer
from tests.dag.helpers import gil_trap, plain_chain
from tests.support import leaks, scripts
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.faults import MB, Unloadable, crash, exit_actor, fatal_to_copy, stopped
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain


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


@pytest.mark.parametrize("cause", ["dropped result", "dropped graph", "exit_actor"])
def test_a_death_is_noticed_while_a_ray_call_hangs(ray, spawn, workers, monkeypatch, cause):
    """Each cause has the control thread ask for a Ray call."""
    victim, sender = spawn(Victim), spawn() if cause == "exit_actor" else workers[0]
    pid, watched, graph = ray.get(victim.pid.remote()), chain(victim.echo), chain(sender.obey)
    unread = graph.execute([ray.put(1)]) if cause == "dropped graph" else None
    graph.drain()
    callers, released, submit = [], threading.Event(), ray.actor.ActorHandle._actor_method_call

    def hang(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            callers.append(threading.current_thread().name)
            released.wait(2 * MAX_WAIT)
        return submit(*args, **kwargs)

    monkeypatch.setattr(ray.actor.ActorHandle, "_actor_method_call", hang)
    try:
        if unread is None:
            graph.execute(exit_actor if cause == "exit_actor" else [ray.put(1)])
        else:
            graph = unread = None
        eventually(lambda: gc.collect() >= 0 and callers)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: watched.is_teardown)
    finally:
        released.set()
    assert set(callers) == {"tensorwire-ray"}
    if graph is not None:
        graph.teardown()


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


@pytest.mark.usefixtures("long_stop_timeout")
def test_a_result_held_after_its_writer_was_killed_keeps_only_its_own_memory(plain):
    writer, hoarder = plain(), plain()
    with InputNode() as n:
        made = writer.bind("apply", np.full, 8 * MB, n, np.uint8)
        graph = compile_plain(MultiOutputNode([made, hoarder.bind("record", made)]))
    held = [graph.execute(n)[0].get(MAX_WAIT) for n in range(6)][3]
    pids = [writer.process.pid, hoarder.process.pid]
    with suppress(ProcessLookupError), stopped(pids[1]):  # or it may stop in good order first
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: graph.is_teardown and leaks.shared_bytes() < 9 * MB)
    assert (held == 3).all()


def test_leaving_the_block_reports_a_death_that_nobody_has_seen(plain):
    with pytest.raises(ChannelError, match="died"), plain_chain((plain(), "obey")) as graph:
        graph.execute(partial(os._exit, 1))
    with plain_chain((plain(), "obey")) as graph, pytest.raises(ChannelError, match="died"):
        graph.execute(partial(os._exit, 1)).get(MAX_WAIT)


@pytest.mark.usefixtures("frequent_ticks")
def test_a_paused_actor_is_not_taken_for_dead(ray, workers, caplog, monkeypatch):
    monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.5)
    victim = workers[1]
    with chain(victim.echo, workers[0].echo) as graph:
        with stopped(ray.get(victim.pid.remote())):
            ref = graph.execute("late")
            with pytest.raises(TimeoutError):
                ref.get(0.1)
            eventually(lambda: "Its process is paused" in caplog.text)
            assert not graph.is_teardown
        assert ref.get(MAX_WAIT) == "late"


@pytest.mark.usefixtures("frequent_ticks")
def test_an_actor_that_holds_the_gil_is_not_taken_for_dead(workers, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.5)
    with chain(workers[0].obey) as graph:
        with gil_trap(tmp_path) as trap:
            ref = graph.execute(trap)
            with pytest.raises(TimeoutError):
                ref.get(0.1)
            eventually(lambda: "holds the GIL" in caplog.text)
            assert not graph.is_teardown
        assert ref.get(MAX_WAIT) is None


@pytest.mark.usefixtures("frequent_ticks")
def test_a_long_wait_says_who_is_stuck_and_in_what(workers, gate, caplog, monkeypatch):
    monkeypatch.setattr(observer, "ANSWER_SECONDS", MAX_WAIT)
    with InputNode() as x:
        output = workers[0].echo.bind(workers[1].obey.bind(workers[0].echo.bind(x)))
    with output.compile() as graph:
        graph.execute(gate)
        gate.wait_until_reached()
        monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.1)
        eventually(lambda: "is running" in caplog.text)
        _, culprit, *stack = caplog.records[-1].getMessage().splitlines()
        assert "is running Worker.obey" in culprit and "in obey" in stack[0]
        assert not any("waits for" in line for line in stack)
        gate.open()


def test_teardown_with_an_actor_paused(ray, workers):
    victim = workers[0]
    graph = chain(victim.record)
    graph.execute(np.ones(MB)).get(MAX_WAIT)
    with stopped(ray.get(victim.pid.remote())):
        graph.teardown()
    with chain(victim.echo) as again:
        assert again.execute(1).get(MAX_WAIT) == 1
    assert ray.get(victim.apply.remote(len, victim.history.remote())) == 1
    assert ray.get(victim.history.remote())[0].sum() == MB
    ray.get(victim.__ray_call__.remote(lambda self: self.log.clear()))  # it holds a value


DRIVER = """
    import os, sys, time
    import numpy as np
    from tests.support.actors import Gate, Worker, chain

    options = {"name": sys.argv[3], "lifetime": "detached", "get_if_exists": True}
    second = ray.remote(Worker).options(**options).remote()
    graph = chain(ray.get_actor("worker-0").obey, second.echo, teardown_timeout=0.1)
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


@pytest.mark.long
@pytest.mark.parametrize(
    ("fate", "name"), [("killed", "worker-1"), ("exits", "its-own"), ("shutdown", "worker-1")]
)
def test_actors_outlive_their_driver(ray, workers, tmp_path, fate, name):
    """The first actor is borrowed. The second is too, or is a detached one of that driver's."""
    program = scripts.write(tmp_path, scripts.joining(ray), DRIVER)
    status = subprocess.call([sys.executable, program, fate, tmp_path, name], timeout=MAX_WAIT)
    second = ray.get_actor(name)
    try:
        assert status == (-signal.SIGKILL if fate == "killed" else 0)
        eventually(lambda: leaks.shared_bytes() == 0)  # although a step is still running
        (tmp_path / "driver.open").touch()
        with chain(workers[0].echo, second.echo) as graph:
            assert graph.execute(1).get(MAX_WAIT) == 1
    finally:
        (tmp_path / "driver.open").touch()
        if name == "its-own":
            ray.kill(second)
    eventually(lambda: ray.get(workers[0].apply.remote(leaks.our_threads)) == [])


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
    reader = spawn(Victim) if fatal else workers[1]
    with InputNode() as x:
        output = reader.collect.bind(workers[0].echo.bind(x), Unloadable(fatal))
    error, text = (ray.exceptions.ActorDiedError, "Victim") if fatal else (ValueError, "a number")
    with pytest.raises(error, match=text):
        output.compile()
    eventually(lambda: leaks.shared_bytes() == 0)


def test_recover_wires_the_same_graph_up_again_and_replays_nothing(ray, spawn, workers):
    victim = spawn(Victim, max_restarts=2)
    with chain(workers[0].record, victim.obey) as graph:
        assert graph.recover(MAX_WAIT) == []  # healthy, so nothing happens
        pids = []
        for _ in range(2):
            finished = graph.execute(os.getpid)
            eventually(finished.done)
            lost = graph.execute(lambda: os._exit(1))
            with pytest.raises(ray.exceptions.ActorDiedError):
                lost.get(MAX_WAIT)
            with ThreadPoolExecutor(2) as pool:
                assert sorted(pool.map(graph.recover, [MAX_WAIT] * 2), key=len) == [[], [victim]]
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


@pytest.mark.long
def test_recover_can_time_out_and_be_tried_again(ray, spawn, gate, tmp_path):
    class SlowToRestart(Worker):
        def __init__(self):
            if (tmp_path / "started").exists():
                gate.pass_through()
            (tmp_path / "started").touch()

    actor = spawn(SlowToRestart, max_restarts=1)
    with chain(actor.obey) as graph:
        with pytest.raises(ray.exceptions.ActorDiedError):
            graph.execute(lambda: os._exit(1)).get(MAX_WAIT)
        with pytest.raises(TimeoutError, match="SlowToRestart"):
            graph.recover(timeout=0.3)
        with ThreadPoolExecutor(3) as pool:
            recovering = pool.submit(graph.recover, MAX_WAIT)
            eventually(lambda: graph._recoveries)
            calls = [
                pool.submit(graph.execute, 1),
                pool.submit(asyncio.run, graph.execute_async(2)),
            ]
            with pytest.raises(DeadlineExceededError, match="to recover"):
                graph.options(deadline=0.05).execute(3)
            assert not any(call.done() for call in calls)
            gate.open()
            assert recovering.result(MAX_WAIT) == [actor]
            assert [call.result(MAX_WAIT).get(MAX_WAIT) for call in calls] == [1, 2]
        assert graph.execute(time.time).get(MAX_WAIT) > 0


@pytest.mark.parametrize("ordered", [True, False])
def test_calls_that_wait_for_a_recovery_time_out_or_get_its_error(
    plain, monkeypatch, gate, ordered
):
    def fail_to_launch(_):
        gate.pass_through()
        raise OSError(errno.EMFILE, "no descriptors are left")

    async def main(graph):
        recovering = asyncio.create_task(graph.recover_async())
        await asyncio.sleep(0)
        with pytest.raises(SubmitTimeoutError, match="did not recover within"):
            await graph.execute_async(1)
        with pytest.raises(SubmitTimeoutError, match="did not recover within"):
            graph.execute(1)
        monkeypatch.setattr(graph, "_settings", replace(graph._settings, submit_timeout=None))
        calls = [asyncio.create_task(graph.execute_async(n)) for n in range(2)]
        await asyncio.sleep(0)
        gate.open()
        return await asyncio.gather(recovering, *calls, return_exceptions=True)

    with InputNode() as value:
        graph = compile_plain(plain().bind("echo", value), ordered=ordered, submit_timeout=0.05)
    graph._launcher.close("as after a death")
    with monkeypatch.context() as patch:
        patch.setattr(graph._launcher, "launch", fail_to_launch)
        errors = asyncio.run(main(graph))
    assert [error.errno for error in errors] == [errno.EMFILE] * 3
    with graph:
        assert graph.recover(MAX_WAIT) == [] and graph.execute(1).get(MAX_WAIT) == 1


def test_teardown_ends_a_recover_that_is_waiting(workers, gate):
    actor = workers[0]
    graph = chain(actor.echo)
    actor.obey.remote(gate)
    gate.wait_until_reached()
    with ThreadPoolExecutor(1) as pool:
        recovering = pool.submit(graph.recover)
        assert not futures.wait([recovering], 0.3).done
        graph.teardown()
        with pytest.raises(ChannelClosedError, match="torn down"):
            recovering.result(MAX_WAIT)
