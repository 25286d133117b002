"""However a graph stops, it finishes the work that it has accepted, or says what it cut short."""

import asyncio
import gc
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import CompiledDAG
from tensorwire.dag.runtime.driver import stopping
from tests.support import scripts
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually

from .helpers import plain_chain, repeat


def is_refusing(graph):
    return graph._session.result_table.refuses


def calls_waiting(graph):
    return len(graph._session.result_table.pending())


def open_once_refusing(graph, gate):
    thread = threading.Thread(target=lambda: (eventually(lambda: is_refusing(graph)), gate.open()))
    thread.start()
    return thread


def test_teardown_refuses_new_calls_and_finishes_those_that_have_begun(ray, workers, gate):
    graph = chain(workers[0].obey, workers[0].record)
    refs = [graph.execute(order) for order in (gate, *range(64))]
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(graph.execute, "waited") for _ in range(3)]
        eventually(lambda: calls_waiting(graph) == 3)
        teardown = pool.submit(graph.teardown)
        eventually(lambda: is_refusing(graph))
        for late in (1, [bytes(1000)]):  # the fast path, and the other
            with pytest.raises(ChannelClosedError, match="torn down"):
                graph.execute(late)
        gate.open()
        teardown.result(MAX_WAIT)
    expected = ["passed", *range(64), *["waited"] * 3]
    assert ray.get([*refs, *(call.result() for call in waiting)]) == expected
    assert ray.get(workers[0].history.remote()) == expected


@pytest.mark.parametrize("how", ["drain_async", "drain", "teardown", "teardown in a thread"])
def test_tasks_that_wait_for_room_are_finished_even_if_their_loop_is_blocked(workers, gate, how):
    graph = chain(workers[0].obey)

    async def call(order):
        return await (await graph.execute_async(order))

    async def main():
        calls = [asyncio.create_task(call(order)) for order in (gate, *range(200))]
        await asyncio.sleep(0)
        assert calls_waiting(graph) > 100
        calls.pop().cancel()
        await asyncio.sleep(0)
        gate.open()
        if how == "drain_async":
            await graph.drain_async()
        elif how == "teardown in a thread":
            await asyncio.to_thread(graph.teardown)
        else:
            getattr(graph, how)()
        assert graph.status().completed == 200
        graph.teardown(kill_actors=False)
        return await asyncio.gather(*calls)

    assert asyncio.run(main()) == ["passed", *range(199)]


def test_a_signal_handler_can_tear_down_the_graph_whose_execute_it_interrupted(workers, gate):
    graph = chain(workers[0].obey, teardown_timeout=-1)
    refs = [graph.execute(order) for order in (gate, *range(64))]

    def signal_once_waiting():
        eventually(lambda: calls_waiting(graph))
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: (gate.open(), graph.teardown()))
    with ThreadPoolExecutor(1) as pool, pytest.raises(ChannelClosedError, match="torn down"):
        pool.submit(signal_once_waiting)
        graph.execute("never accepted")
    signal.signal(signal.SIGUSR1, before)
    assert refs[-1].get(0) == 63


@pytest.mark.parametrize("stop", [CompiledDAG.teardown, lambda _: stopping.stop_all("torn down")])
def test_stopping_inside_a_pause_does_not_wait_for_the_calls_that_it_holds(workers, stop):
    graph = chain(workers[0].echo, teardown_timeout=-1)
    with ThreadPoolExecutor(1) as pool, graph.paused():
        held = pool.submit(graph.execute, 1)
        eventually(lambda: calls_waiting(graph))
        graph.drain()
        stop(graph)
        assert isinstance(held.exception(MAX_WAIT), ChannelClosedError)


def test_a_finalizer_on_the_control_thread_can_tear_down(workers, gate):
    graph = chain(workers[0].obey)
    ref = graph.execute(gate)
    graph._session.supervisor._reactor.call_soon(graph.teardown)
    eventually(lambda: is_refusing(graph))
    assert graph.status().actors[0].answers
    gate.open()
    assert ref.get(MAX_WAIT) == "passed"
    eventually(lambda: graph.is_teardown)


class Clock:
    """Makes the driver think that the time-out has passed, however long a wait has really been."""

    def __init__(self, monkeypatch):
        self.asked = threading.Semaphore(0)
        self.go_on = threading.Semaphore(0)
        self._real = stopping.wait
        monkeypatch.setattr(stopping, "wait", self._wait)

    def _wait(self, sources, _):
        self.asked.release()
        assert self.go_on.acquire(timeout=MAX_WAIT)
        return self._real(sources, 0)


@pytest.mark.parametrize("queued_behind_another_graph", [False, True])
def test_each_step_that_ends_is_progress(plain, new_gate, monkeypatch, queued_behind_another_graph):
    actor, (first, second), timeout = plain(), (new_gate(), new_gate()), 1.0
    busy = plain_chain((actor, "obey"), (actor, "obey"), teardown_timeout=timeout)
    busy.execute(partial(_pass_and_give, first, second))
    graph = busy
    if queued_behind_another_graph:
        graph = plain_chain((actor, "echo"), teardown_timeout=timeout)
        graph.execute(0)
    clock = Clock(monkeypatch)
    with busy, ThreadPoolExecutor(1) as pool:
        teardown = pool.submit(graph.teardown)
        assert clock.asked.acquire(timeout=MAX_WAIT)
        time.sleep(timeout)
        first.open()
        second.wait_until_reached()
        clock.go_on.release()  # the time is up, and no execution has finished, but a step has
        eventually(lambda: teardown.done() or clock.asked.acquire(blocking=False))
        assert not graph.is_teardown
        second.open()
        graph.drain()
        clock.go_on.release(10)
        teardown.result(MAX_WAIT)


def test_a_result_is_progress_even_if_no_actor_can_be_asked(plain, new_gate, monkeypatch):
    (first, second), timeout = (new_gate(), new_gate()), 1.0
    graph = plain_chain((plain(), "obey"), teardown_timeout=timeout)
    refs, clock = [graph.execute(first), graph.execute(second)], Clock(monkeypatch)
    monkeypatch.setattr(graph._session.observer, "last_progress", lambda *_: -math.inf)
    with ThreadPoolExecutor(1) as pool:
        teardown = pool.submit(graph.teardown)
        assert clock.asked.acquire(timeout=MAX_WAIT)
        time.sleep(timeout)
        first.open()
        refs[0].get(MAX_WAIT)
        clock.go_on.release()
        eventually(lambda: teardown.done() or clock.asked.acquire(blocking=False))
        second.open()
        assert refs[1].get(MAX_WAIT) == "passed"
        clock.go_on.release(10)


def _pass_and_give(gate, value):
    gate.pass_through()
    return value


def test_work_that_makes_no_progress_is_cut_and_logged_while_other_graphs_run(
    workers, gate, caplog
):
    stuck, shared, *_ = workers
    graph = chain(shared.echo, stuck.obey, teardown_timeout=0.2)
    refs = [graph.execute(order) for order in (0, gate, 2, 3)]
    gate.wait_until_reached()
    with chain(shared.echo) as other, ThreadPoolExecutor(1) as pool:
        teardown = pool.submit(graph.teardown)
        while not teardown.done():
            other.execute(0).get(MAX_WAIT)
    (line,) = [line for line in caplog.messages if "unfinished" in line]
    assert "executions 1 to 3 unfinished, because the compiled graph was torn down" in line
    assert "held up by" in line and ".obey" in line
    assert refs[0].get() == 0
    with pytest.raises(ChannelClosedError):
        refs[1].get()


def _with_error(graph, error):
    with pytest.raises(type(error)), graph:
        raise error


def _after_ctrl_c(graph):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        graph.teardown()


@pytest.mark.parametrize(
    "stop",
    [
        lambda graph: _with_error(graph, KeyError()),
        repeat(lambda graph: _with_error(graph, SystemExit(1))),
        lambda graph: graph.teardown(kill_actors=True),
        _after_ctrl_c,
    ],
)
def test_these_do_not_wait_for_a_stuck_step(plain, gate, caplog, monkeypatch, stop):
    monkeypatch.setattr("tensorwire.dag.runtime.driver.supervisor.STOP_SECONDS", 0.05)
    graph = plain_chain((plain(), "obey"), teardown_timeout=-1)
    graph.execute(gate)
    stop(graph)
    assert graph.is_teardown and "execution 0 unfinished" in caplog.text


@pytest.mark.parametrize("ending", [SystemExit, GeneratorExit])
def test_a_clean_exit_from_the_block_finishes_the_work(workers, gate, monkeypatch, ending):
    monkeypatch.setattr("tensorwire.dag.graph.QUICK_SECONDS", 0)
    graph = chain(workers[0].obey)
    ref, opener = graph.execute(gate), open_once_refusing(graph, gate)
    _with_error(graph, ending())
    opener.join()
    assert ref.get(0) == "passed"


def test_a_death_that_cuts_dropped_executions_is_logged(plain, caplog):
    graph = plain_chain((plain(), "obey"))
    graph.execute(partial(os._exit, 1))
    gc.collect()
    eventually(lambda: "execution 0 unfinished, because its actor" in caplog.text)
    graph.teardown()


_SLOW_ROWS = """
    import functools, time
    from tests.support.actors import chain

    def slowly(row):
        time.sleep(0.02)
        return row

    graph = chain(ray.get_actor("worker-0").obey, ray.get_actor("worker-1").record)
    for row in range(10):
        graph.execute(functools.partial(slowly, row))
"""


@pytest.mark.parametrize("ending", ["", repeat("del graph"), "ray.shutdown()"])
def test_a_program_that_ends_finishes_its_work(ray, workers, tmp_path, ending):
    scripts.run_forked(scripts.write(tmp_path, scripts.joining(ray), _SLOW_ROWS, ending))
    assert ray.get(workers[1].history.remote()) == list(range(10))


@pytest.mark.long
def test_a_real_interpreter_finishes_its_work_but_not_after_a_crash(ray, workers, gate, tmp_path):
    scripts.run(scripts.write(tmp_path, scripts.joining(ray), _SLOW_ROWS))
    assert ray.get(workers[1].history.remote()) == list(range(10))
    crash = f"""
        from tests.support.actors import Gate, chain
        graph = chain(ray.get_actor("worker-0").obey, teardown_timeout=-1)
        graph.execute(Gate({str(tmp_path)!r}, 0))
        raise KeyError
    """
    with pytest.raises(AssertionError, match="execution 0 unfinished, because the program"):
        scripts.run(scripts.write(tmp_path, scripts.joining(ray), crash))
