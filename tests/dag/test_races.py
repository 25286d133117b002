"""Orders of events that are rare in use, each forced to happen."""

import asyncio
import errno
import socket
import sys
import threading
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.channels.control import listener as listener_module
from tensorwire.channels.control.reactor import Reactor
from tensorwire.channels.transport.base import EdgeWriter
from tensorwire.dag import InputNode, MultiOutputNode
from tensorwire.dag.runtime import protocol
from tensorwire.dag.runtime.driver import supervisor
from tensorwire.dag.runtime.worker import thread_state
from tests.dag.helpers import plain_chain
from tests.hosts import rig
from tests.support import faults, leaks
from tests.support.actors import MAX_WAIT, chain
from tests.support.faults import MB
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain


def one_step(actor, method="echo", **options):
    return plain_chain((actor, method), **options)


def on_reactor(graph, call):
    graph._session.supervisor._reactor.call_soon(call)


def in_thread(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    return thread


def finishes(thread):
    thread.join(MAX_WAIT / 4)
    return not thread.is_alive()


def filled(n):
    return np.full(8 * MB, n, np.uint8)


def raise_error(*_):
    raise ZeroDivisionError("put here by the test")


def break_method(_instance, kind, name):
    setattr(kind, name, raise_error)


# Deaths


@pytest.mark.parametrize("address", [rig.DRIVER, "127.0.0.2"], ids=["local", "remote"])
def test_survivors_free_the_memory_of_every_actor_that_died(plain, monkeypatch, address):
    # The second death counts only while the graph is still stopping.
    monkeypatch.setattr("tensorwire.dag.runtime.driver.supervisor.STOP_SECONDS", MAX_WAIT)
    monkeypatch.setenv("TENSORWIRE_ADDRESS", rig.DRIVER)
    first, writer, survivor = plain(), plain(), plain()
    for actor in (first, writer, survivor):
        actor.run(rig.move_to, address)
    with InputNode() as n:
        made = writer.bind("apply", filled, n)
        kept = survivor.bind("apply", len, survivor.bind("record", made))
        graph = compile_plain(MultiOutputNode([first.bind("echo", n), kept]))
    for n in range(6):
        graph.execute(n)[0].get(MAX_WAIT)
    survivor.run(keep_only, 3)
    with faults.stopped(writer.process.pid):
        first.process.kill()
        eventually(lambda: graph.is_teardown)
        writer.process.kill()
    graph.teardown()
    eventually(lambda: leaks.shared_bytes([survivor.process.pid]) < 9 * MB, MAX_WAIT / 4)
    assert survivor.run(holds_only, 3)


def keep_only(instance, n):
    instance.log[:] = [instance.log[n]]


def holds_only(instance, n):
    return bool((instance.log[0] == n).all())


def test_a_failure_heard_after_the_end_does_not_hide_its_cause(plain, gate):
    graph = one_step(plain(), "obey", teardown_timeout=0)
    ref = graph.execute(gate)
    gate.wait_until_reached()
    watch = graph._session.supervisor
    watch.close("the cause")
    on_reactor(graph, partial(watch._on_message, 1, [protocol.FAILED, 0, b"late"]))
    graph.teardown()
    with pytest.raises(ChannelClosedError, match="the cause"):
        ref.get(MAX_WAIT)


@pytest.mark.parametrize("code", [errno.ENOBUFS, errno.ENOMEM, errno.ETOOMANYREFS])
def test_a_send_that_the_kernel_puts_off_is_not_a_death(plain, monkeypatch, code):
    actor, refusals = plain(), [code, code]
    send = socket.socket.sendmsg

    def sendmsg(sock, *args):
        if refusals:
            raise OSError(refusals.pop(), "not now")
        return send(sock, *args)

    monkeypatch.setattr(socket.socket, "sendmsg", sendmsg)
    with one_step(actor) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
    assert not refusals


def test_closing_a_listener_closes_a_connection_that_has_sent_no_request(plain):
    with one_step(plain()) as graph, socket.socket(socket.AF_UNIX) as client:
        listener, reactor = listener_module.Listener(), graph._session.supervisor._reactor
        reactor.call_soon(partial(listener.open, reactor, raise_error, raise_error))
        client.settimeout(MAX_WAIT / 4)
        client.connect(f"\0{listener.credentials.name}")
        listener_module.prove(client, listener.credentials)
        reactor.call_soon(listener.close)
        assert client.recv(1) == b""


# The actor's scheduler


def test_a_graph_that_cannot_be_closed_harms_no_other(plain):
    actor = plain()
    actor.run(break_method, EdgeWriter, "close")
    with one_step(actor) as staying:
        one_step(actor).teardown()
        assert staying.execute(1).get(MAX_WAIT / 4) == 1


def test_a_scheduler_that_cannot_start_says_why(plain):
    actor = plain()
    actor.run(break_method, thread_state.ThreadFollower, "follow")
    with pytest.raises(Exception, match="put here by the test"), one_step(actor) as graph:
        graph.execute(1).get(MAX_WAIT / 4)
    eventually(lambda: not actor.run(threads_of), MAX_WAIT / 4)


def threads_of(_instance):
    return leaks.our_threads()


def hold_the_reactor(_instance, gate):
    Reactor._current.call_soon(gate.pass_through)


def test_an_actor_that_hears_late_of_a_teardown_keeps_the_order(plain, new_gate, monkeypatch):
    """As one that is paused, or holds the GIL, for longer than teardown waits."""
    monkeypatch.setattr(supervisor, "STOP_SECONDS", 0.01)
    actor, in_step, in_reactor = plain(), new_gate(), new_gate()
    with plain_chain((actor, "obey"), (actor, "record")) as staying:
        leaving = one_step(actor, "record", teardown_timeout=0)
        staying.execute(in_step)
        in_step.wait_until_reached()
        actor.run(hold_the_reactor, in_reactor)
        in_reactor.wait_until_reached()
        leaving.execute("earlier")
        leaving.teardown()
        assert leaving._session.supervisor.stopped.wait(MAX_WAIT)
        later = staying.execute("later")
        in_step.open()
        later.get(MAX_WAIT)
        assert actor.call("history") == ["passed", "earlier", "later"]
        in_reactor.open()


class Waiter:
    def __init__(self):
        self.log, self.released = [], False

    async def step(self, waits):
        self.log.append("began")
        while waits and not self.released:
            await asyncio.sleep(0.01)
        self.log.append("ended")

    async def release(self):
        self.released = True

    async def block(self, gate):
        gate.pass_through()

    async def history(self):
        return self.log


def test_a_step_that_is_awaiting_at_teardown_goes_on_and_holds_up_no_graph(ray, spawn):
    actor = spawn(Waiter)
    graph = chain(actor.step, teardown_timeout=0)
    ref = graph.execute(True)
    eventually(lambda: ray.get(actor.history.remote()))
    graph.teardown()
    with pytest.raises(ChannelClosedError):
        ref.get(MAX_WAIT)
    with chain(actor.step) as graph:
        graph.execute(False).get(MAX_WAIT / 4)
    actor.release.remote()
    eventually(lambda: ray.get(actor.history.remote()) == ["began", "began", "ended", "ended"])


@pytest.mark.usefixtures("long_stop_timeout")
def test_a_step_that_waits_for_a_blocked_event_loop_never_begins_after_teardown(ray, spawn, gate):
    actor = spawn(Waiter)
    graph = chain(actor.step, teardown_timeout=0)
    blocking = actor.block.remote(gate)
    gate.wait_until_reached()
    graph.execute(False)
    graph.teardown()
    gate.open()
    ray.get(blocking)
    with chain(actor.step) as graph:
        graph.execute(False).get(MAX_WAIT)
    assert ray.get(actor.history.remote()) == ["began", "ended"]


# The driver's threads, finalizers and children


def test_teardown_from_a_finalizer_on_the_control_thread_does_not_wait(plain, monkeypatch):
    graph, done = one_step(plain()), threading.Event()
    monkeypatch.setattr(supervisor, "STOP_SECONDS", MAX_WAIT)
    on_reactor(graph, lambda: (graph.teardown(), done.set()))
    assert done.wait(MAX_WAIT / 4)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_control_thread_survives_any_exception(plain):
    actor = plain()
    with one_step(actor) as graph:
        on_reactor(graph, sys.exit)
        actor.process.kill()
        eventually(lambda: graph.is_teardown, MAX_WAIT / 4)
    eventually(lambda: Reactor._current is None)


def interrupt_after(action, name):
    """Raise KeyboardInterrupt as the first built-in of this name returns, as a signal would."""

    def profile(_frame, event, function):
        if event == "c_return" and function.__name__ == name:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("name", ["acquire", "__enter__"])
def test_an_interrupted_recover_keeps_no_lock(plain, name):
    with one_step(plain()) as graph:
        interrupt_after(graph.recover, name)
        assert finishes(in_thread(graph.recover))


@pytest.mark.parametrize("name", ["acquire", "__enter__"])
def test_an_interrupted_wait_for_the_end_keeps_no_lock(plain, name):
    graph = one_step(plain())
    stopped = graph._session.supervisor.stopped
    interrupt_after(partial(stopped.wait, 0), name)
    assert finishes(in_thread(graph.teardown))
    assert stopped.wait(MAX_WAIT)


def test_a_pause_that_ends_does_not_lift_one_that_begins(plain):
    class ResultTable:
        """Lets a second pause begin just before the first one's end is applied."""

        def __getattr__(self, name):
            return getattr(result_table, name)

        def hold(self, holds):
            if not holds and not others:
                others.append(in_thread(lambda: (second.__enter__(), entered.set())))
                entered.wait(0.5)
            lifted.append(entered.is_set() and not holds)
            result_table.hold(holds)

    with one_step(plain()) as graph:
        result_table, second = graph._session.result_table, graph.paused()
        others, lifted, entered = [], [], threading.Event()
        with graph.paused():
            graph._session.result_table = ResultTable()
        assert finishes(others[0])
        assert not any(lifted)
        second.__exit__()


def test_a_task_inside_its_threads_pause_is_refused(plain):
    refused = pytest.raises(RuntimeError, match="has paused the graph")
    with one_step(plain(), submit_timeout=MAX_WAIT / 4) as graph, graph.paused(), refused:
        asyncio.run(graph.execute_async(1))


def test_a_forked_child_cannot_end_or_take_its_parents_actors(plain):
    def child():
        graph.teardown(kill_actors=True)
        with pytest.raises(ChannelClosedError, match="forked child"):
            graph.recover()
        return True

    with one_step(plain()) as graph:
        assert faults.in_a_child(child)()
        assert graph.execute(1).get(MAX_WAIT) == 1


def test_stopping_all_graphs_while_others_start(plain):
    actor, starting = plain(), []

    def profile(frame, event, _arg):
        # Python code that walks the live graphs lets another thread add one half way.
        if event == "return" and frame.f_code.co_name == "__iter__" and not starting:
            starting.append(one_step(actor))

    graphs = [one_step(actor), one_step(actor)]
    sys.setprofile(profile)
    try:
        supervisor.close_all("all were stopped")
    finally:
        sys.setprofile(None)
        for graph in starting:
            graph.teardown()
    assert all(graph.is_teardown for graph in graphs)


def test_a_graph_that_stops_as_another_starts_is_not_kept(plain):
    def profile(frame, event, function):
        is_linking = frame.f_code is supervisor.Supervisor.start.__code__
        if is_linking and event == "c_call" and function.__name__ == "append":
            first.teardown()

    actor = plain()
    first = one_step(actor)
    sys.setprofile(profile)
    try:
        second = one_step(actor)
    finally:
        sys.setprofile(None)
    with second:
        assert first.is_teardown
        assert second._session.result_table.neighbours == []


def test_a_teardown_just_before_recover_starts_the_graph_leaves_nothing(plain, monkeypatch):
    start = supervisor.Supervisor.start

    def start_late(self):
        self.close("torn down by another thread")
        assert self.stopped.wait(MAX_WAIT)
        return start(self)

    graph = one_step(plain())
    graph._launcher.close("as after a death")
    monkeypatch.setattr(supervisor.Supervisor, "start", start_late)
    with graph, pytest.raises(ChannelClosedError, match="by another thread"):
        graph.recover()
    assert not supervisor._live
    eventually(lambda: Reactor._current is None, MAX_WAIT / 4)


@pytest.mark.parametrize("way", ["sync", "async", "unpicklable"])
def test_an_execution_that_is_refused_gives_its_references_back(ray, workers, monkeypatch, way):
    withdrawn = []
    monkeypatch.setattr(EdgeWriter, "withdraw", lambda _, message: withdrawn.append(message))
    with InputNode() as both:
        output = MultiOutputNode([workers[0].echo.bind(both[0]), workers[1].echo.bind(both[1])])
    bad = threading.Lock() if way == "unpicklable" else faults.larger_than_any_machine()
    with output.compile() as graph, pytest.raises((TypeError, MemoryError)):
        if way == "async":
            asyncio.run(graph.execute_async([ray.put(1)], bad))
        else:
            graph.execute([ray.put(1)], bad)
    assert "Registered" in [type(message).__name__ for message in withdrawn]


# Scale


def test_ten_thousand_tasks_of_which_half_are_cancelled(ray, workers, gate):
    async def request(n):
        return await (await graph.execute_async(n))

    async def main():
        graph.execute(gate)
        tasks = [asyncio.create_task(request(n)) for n in range(10_000)]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        gate.open()
        return await asyncio.gather(*tasks[1::2])

    with chain(workers[0].obey) as graph:
        assert asyncio.run(main()) == list(range(1, 10_000, 2))


def test_two_hundred_threads_are_all_answered_by_a_teardown(plain):
    graph, ends, busy = one_step(plain()), [], threading.Semaphore(0)

    def ask(n):
        try:
            while graph.execute(n).get(MAX_WAIT) == n:
                busy.release()
        except ChannelClosedError:
            ends.append(n)

    threads = [in_thread(partial(ask, n)) for n in range(200)]
    assert all(busy.acquire(timeout=MAX_WAIT) for _ in range(2000))
    threads += [in_thread(graph.teardown) for _ in range(3)]
    assert all(map(finishes, threads))
    assert sorted(ends) == list(range(200))
