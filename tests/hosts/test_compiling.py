"""Ports, unknown clients, options and interruptions while a graph's hosts are being connected."""

import gc
import itertools
import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tensorwire.channels import ChannelError
from tensorwire.channels.control import sockets
from tensorwire.channels.control.listener import Credentials, prove
from tensorwire.channels.control.reactor import Reactor
from tensorwire.dag import CompiledDAG, DAGContext, InputNode, MultiOutputNode
from tensorwire.dag.runtime.driver import supervisor
from tests.dag.test_interrupts import interrupted
from tests.native.rig import start
from tests.support import leaks
from tests.support.actors import MAX_WAIT
from tests.support.faults import out_of_descriptors, stopped
from tests.support.plain_cluster import compile_plain
from tests.support.ports import free_ports

from .rig import DRIVER, ONE, TWO, WatchedCluster, actors_on, listeners, long, pattern, pipeline

PORTS = free_ports(4)


@pytest.fixture
def short_stop(monkeypatch):
    """A failed compile waits to hear that a remote actor has stopped, though it never joined."""
    monkeypatch.setattr(supervisor, "STOP_SECONDS", 0.02)


def watched(actors, hook, **options):
    with InputNode() as value:
        for actor in actors:
            value = actor.bind("echo", value)
    return CompiledDAG._on_cluster(WatchedCluster(hook), value, **options)


@pytest.mark.parametrize("source", ["option", "context", "environment"])
def test_each_host_listens_on_its_address_in_the_range_while_compiling(actors, source, monkeypatch):
    before, seen, options = listeners(), [], {}
    if source == "option":
        options["port_range"] = PORTS
    elif source == "context":
        monkeypatch.setattr(DAGContext, "_current", DAGContext(port_range=(PORTS[0], PORTS[-1])))
    else:
        monkeypatch.setenv("TENSORWIRE_PORT_RANGE", f"{PORTS[0]}-{PORTS[-1]}")

    def everyones():
        return [*(listeners() - before), *(e for actor in actors for e in actor.run(listeners))]

    with watched(actors, lambda _: seen.append(everyones()), **options) as graph:
        assert sorted(address for address, _ in seen[-1]) == [DRIVER, ONE, TWO]
        assert all(port in PORTS for _, port in seen[-1])
        leaks.eventually(lambda: not everyones())
        assert graph.execute(1).get(MAX_WAIT) == 1


def test_a_graph_on_one_host_listens_on_no_port(actors):
    before, seen = listeners(), []
    with watched(actors[3:], lambda _: seen.append(listeners() | actors[3].run(listeners))):
        assert seen and all(now == before for now in seen)


def test_one_port_serves_graph_after_graph(actors):
    with ExitStack() as live:
        graphs = [live.enter_context(pipeline(*actors, port_range=PORTS[0])) for _ in range(3)]
        assert [graph.execute(1).get(MAX_WAIT) for graph in graphs] == [1] * 3


def test_a_full_range_is_named(actors, monkeypatch):
    monkeypatch.setattr(sockets, "_PORT_WAIT_SECONDS", 0.1)
    with (
        socket.create_server((DRIVER, PORTS[0])),
        pytest.raises(OSError, match=f"from {PORTS[0]} to {PORTS[0]} is in use on {DRIVER}"),
    ):
        pipeline(*actors, port_range=PORTS[0])


def test_clients_without_the_secret_are_refused_and_do_no_harm(actors):
    refused = []

    def try_to_connect(endpoint):
        idle.enter_context(socket.create_connection(endpoint, MAX_WAIT)).sendall(b"half")
        socket.create_connection(endpoint, MAX_WAIT).close()
        with pytest.raises(ConnectionError):
            prove(socket.create_connection(endpoint, MAX_WAIT), Credentials())
        with socket.create_connection(endpoint, MAX_WAIT) as sock:
            sock.sendall(pattern(1000).tobytes())
            heard = b""
            with suppress(ConnectionResetError):
                while data := sock.recv(1000):
                    heard += data
            assert len(heard) <= 36, "more than the greeting"
        refused.append(endpoint[0])

    def hook(call):
        if call == "_dial":
            for endpoint in listeners().union(*(actor.run(listeners) for actor in actors)):
                if endpoint[0] in (DRIVER, ONE, TWO):
                    try_to_connect(endpoint)

    with ExitStack() as idle, watched(actors, hook) as graph:
        assert sorted(refused) == [DRIVER, ONE, TWO]
        assert graph.execute(1).get(MAX_WAIT) == 1


BAD_OPTIONS = {
    "port_range": [0, 65536, (5, 4), (1, 2, 3), (), "ports", "1-", True, 1.5, range(1, 9, 2), "-5"],
    "peer_timeout": [0, 2.9, -1, 86_401, float("inf"), float("nan"), "soon", True],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, bad in BAD_OPTIONS.items() for value in bad]
)
def test_a_bad_option_is_named(_loopback_pool, monkeypatch, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        pipeline(_loopback_pool[0], **{name: value})
    with pytest.raises((ValueError, TypeError), match=f"DAGContext.{name}"):
        DAGContext(**{name: value})
    monkeypatch.setenv(f"TENSORWIRE_{name.upper()}", str(value))
    with pytest.raises(ValueError, match=f"TENSORWIRE_{name.upper()}"):
        pipeline(_loopback_pool[0])


@pytest.mark.parametrize(
    "value", [(7, 9), [7, 9], range(7, 10), "7-9", " 7 : 9 ", "7,9", (np.int64(7), np.int64(9))]
)
def test_ways_to_write_a_range(value):
    assert sockets.check_port_range(value) == (7, 9)


@pytest.mark.parametrize("who", ["driver", "first on its host", long("second on its host")])
def test_running_out_of_descriptors_is_named_and_leaves_nothing(actors, footprint, short_stop, who):
    pids = [os.getpid(), *(actor.process.pid for actor in actors)]
    pid = pids[["driver", "first on its host", "second on its host"].index(who)]
    for spare in itertools.count(1):
        try:
            with out_of_descriptors(pid, spare):
                graph = pipeline(*actors[:3])
                assert graph.execute(1).get(MAX_WAIT) == 1
            break
        except (OSError, ChannelError) as error:
            assert "ulimit -n" in str(error), f"with {spare} to spare"
            assert footprint.is_restored(), error
    graph.teardown()
    assert spare > 5


def finish_sending_descriptors(_worker):
    done = threading.Event()
    Reactor._current.call_soon(done.set)
    assert done.wait(MAX_WAIT)


def test_a_paused_neighbour_does_not_hide_a_death(actors):
    """The first actor on a host has made all of that host's connections."""
    first, (victim,) = actors[0], actors_on(ONE)

    class Pausing(WatchedCluster):
        def call(self, function, calls, timeout):
            answers = super().call(function, calls, timeout)
            if function.__name__ == "join":
                first.run(finish_sending_descriptors)
                pause.enter_context(stopped(first.process.pid))
            return answers

    with InputNode() as value:
        output = victim.bind("echo", first.bind("echo", value))
    with ExitStack() as pause, CompiledDAG._on_cluster(Pausing(id), output) as graph:
        ref, pid = graph.execute(1), victim.process.pid
        victim.end()
        with pytest.raises(ChannelError, match=rf"pid {pid} on {ONE}.* died"):
            ref.get(MAX_WAIT)


@pytest.mark.parametrize("stride", [25, long(5)])
def test_an_interrupted_compile_leaves_nothing(actors, footprint, short_stop, stride):
    graphs = []
    for at in itertools.count(0, stride):
        if not interrupted(lambda: graphs.append(pipeline(actors[0])), at, anywhere=False):
            break
        if at % 100 == 0:
            gc.collect()
            assert footprint.is_restored(), f"at or before instruction {at}"
    with graphs.pop() as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1 and at > 100


def _number(value):
    return int(value[0])


def test_an_interrupted_execution_runs_wholly_or_not_at_all(actors):
    a, _, b, _ = actors
    with InputNode() as inp:
        firsts = [actor.bind("apply", _number, inp[i]) for i, actor in enumerate((a, b))]
        output = MultiOutputNode([a.bind("record", firsts[0]), b.bind("record", firsts[1])])
    with compile_plain(output) as graph, pipeline(b, a) as other:
        for at in itertools.count():
            if not interrupted(lambda n=at: graph.execute([n], np.full(20_000, n)), at):
                break
            assert [ref.get(MAX_WAIT) for ref in graph.execute([-1], [-1])] == [-1, -1]
            assert start(other.execute, at).result(MAX_WAIT).get(MAX_WAIT) == at
    ran = a.call("history")
    assert ran == b.call("history")
    assert 1 < len(set(ran) - {-1}) < at


def test_a_real_signal_ends_a_wait_for_room(actors, gate):
    with pipeline(actors[0], method="obey") as graph:
        refs = [graph.execute(gate)]
        main = threading.main_thread().ident
        timer = threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT))
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                for number in itertools.count():
                    refs.append(graph.execute(number))
        finally:
            timer.join()
            signal.signal(signal.SIGINT, handler)
        gate.open()
        assert [ref.get(MAX_WAIT) for ref in refs] == ["passed", *range(len(refs) - 1)]
