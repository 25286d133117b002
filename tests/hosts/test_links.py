"""Cut and slow links, and peers that only seem lost, between network namespaces."""

import ctypes
import os
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import ChannelError
from tensorwire.channels.control.sockets import set_peer_timeout
from tensorwire.dag import InputNode, Replicas
from tensorwire.dag.runtime.driver import losses
from tests.native.rig import isolated
from tests.support import leaks
from tests.support.actors import MAX_WAIT, Worker
from tests.support.faults import stopped
from tests.support.plain_cluster import PlainActor, compile_plain

from .network import ADDRESSES, inside
from .rig import MB, Footprint, actors_on, bytes_received, fan_out, long, pattern, pipeline

PEER_TIMEOUT = 3
LONGER = PEER_TIMEOUT + 1


def _take_address(_instance, address):
    os.environ["TENSORWIRE_ADDRESS"] = address


@pytest.fixture(scope="module")
def _pool(_network):
    pool, hosts = [], ("one", "one", "two", "driver")
    try:
        for host in hosts:
            with inside(_network.names[host]):
                pool.append(PlainActor(Worker))
        for actor, host in zip(pool, hosts, strict=True):
            actor.run(_take_address, ADDRESSES[host])
        yield pool
    finally:
        for actor in pool:
            actor.end()


@pytest.fixture
def network(_network, plain_driver, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", ADDRESSES["driver"])
    monkeypatch.setenv("TENSORWIRE_PEER_TIMEOUT", str(PEER_TIMEOUT))
    with inside(_network.names["driver"]):
        yield _network


@pytest.fixture
def footprint(network, _pool):
    before = Footprint(_pool)
    yield before
    assert before.is_restored()


@pytest.fixture
def actors(footprint, _pool):
    """Two on host one, one on host two, and one on the driver's."""
    return _pool


def naming(actor, host):
    return rf"pid {actor.process.pid} on {re.escape(ADDRESSES[host])}"


def errors_of(*waits):
    """They wait at the same time."""
    with ThreadPoolExecutor(len(waits)) as threads:
        errors = [future.exception() for future in [threads.submit(w, MAX_WAIT) for w in waits]]
    assert [type(error) for error in errors] == [ChannelError] * len(waits)
    return [str(error) for error in errors]


def own_pid(_):
    return os.getpid()


def error_of(ref):
    try:
        ref.get()
    except ChannelError as error:
        return error


def wait_for_traffic(actor=None):
    def received():
        return sum((bytes_received() if actor is None else actor.run(bytes_received)).values())

    before = received()
    leaks.eventually(lambda: received() > before + MB // 4)


@pytest.mark.parametrize("harm", ["cut", long("unplugged")])
def test_an_idle_graph_notices_a_lost_link_to_the_driver(
    network, actors, footprint, harm, monkeypatch
):
    # The cut host may time out first and stop, and `b` then reports its connection to `neighbour`.
    # The driver holds such a report back while it waits for a better cause.
    monkeypatch.setattr(losses, "_CAUSE_SECONDS", MAX_WAIT)
    a, neighbour, b, local = actors
    with pipeline(a, neighbour, b, local) as graph:
        assert graph.execute(pattern(MB)).get(MAX_WAIT).size == MB
        with getattr(network, harm)("one", "driver"):
            leaks.eventually(lambda: graph.is_teardown)
            named = naming(a, "one") + r".* cannot be reached from the driver on 192\.0\.2\.1: "
            with pytest.raises(ChannelError, match=named + "its host, or the link") as raised:
                graph.execute(1)
            assert re.findall(r"pid (\d+)", str(raised.value)) == [str(a.process.pid)]
            assert footprint.is_restored(*actors)


@pytest.mark.parametrize("ends", [("one", "driver"), long(("one", "two"))], ids="-".join)
def test_a_graph_goes_on_without_a_replica_that_is_cut_off(network, actors, ends):
    a, _, b, local = actors
    with InputNode() as value:
        output = Replicas([a, local]).apply.bind(own_pid, b.bind("echo", value))
    with compile_plain(output, get_timeout=MAX_WAIT) as graph:
        assert set(graph.map(range(20))) == {a.process.pid, local.process.pid}
        with network.cut(*ends):
            refs = [graph.execute(n) for n in range(20)]
            graph.drain(MAX_WAIT)
            errors = [error for ref in refs if (error := error_of(ref)) is not None]
            assert 0 < len(errors) < len(refs)
            assert all(re.search(naming(a, "one"), str(error)) for error in errors)
            assert set(graph.map(range(20))) == {local.process.pid}
        leaks.eventually(lambda: a.process.pid in graph.map(range(10)))


@pytest.mark.long
def test_a_cut_in_large_messages_to_and_from_the_driver(network, actors, footprint):
    a, neighbour, b, _ = actors
    with InputNode() as size:
        back = neighbour.bind("apply", pattern, size)
    with (
        fan_out(b, a) as sending,
        compile_plain(back) as receiving,
        network.slowed("one", "driver", bytes_per_second=2 * MB),
    ):
        incoming = receiving.execute(32 * MB)
        wait_for_traffic()
        refs = [sending.execute(pattern(32 * MB))[0] for _ in range(2)]
        wait_for_traffic(a)
        with network.cut("one", "driver"):
            *errors, last = errors_of(*(ref.get for ref in refs), sending.drain, incoming.get)
            assert all(re.search(naming(a, "one") + ".* from the driver", e) for e in errors)
            assert re.search(naming(neighbour, "one"), last)
            assert footprint.is_restored()


@pytest.mark.parametrize("size", [long(0), 32 * MB], ids=["idle", "in a large message"])
def test_a_cut_between_two_actors_only(network, actors, footprint, size):
    a, _, b, local = actors
    with pipeline(local, a, b) as graph, network.slowed("one", "two", bytes_per_second=2 * MB):
        assert graph.execute(1).get(MAX_WAIT) == 1
        refs = []
        if size:
            refs.append(graph.execute(pattern(size)))
            wait_for_traffic(b)
            refs.append(graph.execute(2))
        with network.cut("one", "two"):
            if size:
                errors = errors_of(refs[0].get, refs[1].get, graph.drain)
            else:
                leaks.eventually(lambda: graph.is_teardown)
                errors = errors_of(graph.execute)
            for error in errors:
                assert re.search(naming(a, "one"), error)
                assert re.search(naming(b, "two"), error)
                assert "cannot be reached" in error
            assert footprint.is_restored(*actors)
            with pipeline(a, local, b) as detour:
                assert detour.execute(3).get(MAX_WAIT) == 3


def test_an_actor_that_gives_up_first_is_not_taken_for_dead(network, actors, footprint):
    """The link comes back after only one end has timed out."""
    a = actors[0]
    with pipeline(a) as graph:
        for keepalive in graph._session.supervisor._mesh._keepalives.values():
            set_peer_timeout(keepalive, 600)
            keepalive.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 600)
        with network.cut("one", "driver"):
            assert footprint.is_restored(a)
        leaks.eventually(lambda: graph.is_teardown)
        with pytest.raises(ChannelError, match=naming(a, "one") + ".* cannot be reached"):
            graph.execute(1)


def test_a_short_cut_loses_nothing(network, actors):
    a, _, b, _ = actors
    with pipeline(a, b, peer_timeout=60) as graph:
        with network.cut("one", "driver"):
            ref = graph.execute(pattern(8 * MB))
            time.sleep(0.5)
            assert not ref.done()
        assert np.array_equal(ref.get(MAX_WAIT), pattern(8 * MB))


@pytest.mark.long
def test_a_slow_link_does_not_fail(network, actors):
    with InputNode() as value:
        output = actors[0].bind("apply", np.sum, value)
    with compile_plain(output) as graph, network.slowed("one", "driver", bytes_per_second=2 * MB):
        value, start = pattern(LONGER * 2 * MB), time.monotonic()
        assert graph.execute(value).get(MAX_WAIT) == value.sum()
        assert time.monotonic() - start > PEER_TIMEOUT, "the link was not slow"


def test_a_result_that_is_on_the_wire_outlives_its_actor(network, actors):
    with inside(network.names["one"]):
        doomed = PlainActor(Worker)
    doomed.run(_take_address, ADDRESSES["one"])
    value = pattern(20_000)
    # The small news of the death passes the result, which takes a while on this link.
    with (
        pipeline(doomed, method="obey") as graph,
        network.slowed("one", "driver", bytes_per_second=50_000),
    ):
        sent, fatal = graph.execute(partial(pattern, 20_000)), graph.execute(partial(os._exit, 1))
        with pytest.raises(ChannelError, match="died"):
            fatal.get(MAX_WAIT)
        assert np.array_equal(sent.get(0), value)
    doomed.end()


def hold_the_gil(value):
    if isinstance(value, str):
        ctypes.PyDLL(None).sleep(LONGER)
    return value


@pytest.mark.long
def test_a_busy_peer_and_a_paused_one_do_not_fail(actors):
    busy, paused, writer, _ = actors
    with InputNode() as inp:
        to_busy = busy.bind("apply", hold_the_gil, inp)
    values = [pattern(16 * MB, seed) for seed in range(3)]
    with (
        compile_plain(to_busy) as first,
        pipeline(writer, paused) as second,
        pipeline(paused) as third,
    ):
        with stopped(paused.process.pid):
            held = first.execute("hold")
            refs = [[g.execute(value) for value in values] for g in (first, second, third)]
            assert held.get(MAX_WAIT) == "hold"
        for own in refs:
            assert all(map(np.array_equal, [ref.get(MAX_WAIT) for ref in own], values))


def pause_the_driver():
    """In a process of its own, as a shell would take the tests' pause for Ctrl-Z."""
    with inside(os.environ["ACTORS_NAMESPACE"]):
        (actor,) = actors_on(ADDRESSES["one"])
    with InputNode() as seed:
        output = actor.bind("apply", _late_pattern, seed)
    with compile_plain(output) as graph:
        refs, pid = [graph.execute(seed) for seed in range(3)], os.getpid()
        pause = f"kill -STOP {pid}; sleep {LONGER}; kill -CONT {pid}"
        subprocess.run(["sh", "-c", pause], check=True)
        for seed, ref in enumerate(refs):
            assert np.array_equal(ref.get(MAX_WAIT), pattern(16 * MB, seed))


def _late_pattern(seed):
    time.sleep(0.2)
    return pattern(16 * MB, seed)


@pytest.mark.long  # as for a paused actor
def test_a_paused_driver_does_not_fail(network):
    isolated(pause_the_driver, ACTORS_NAMESPACE=network.names["one"])


@pytest.mark.parametrize(
    ("harm", "source", "target"),
    [long("cut", "one", "driver"), ("unplugged", "two", "one")],
)
def test_an_unreachable_peer_fails_compilation(network, actors, footprint, harm, source, target):
    a, _, b, local = actors
    message = f"{ADDRESSES[source]} cannot reach {ADDRESSES[target]} on port 20123"
    with getattr(network, harm)(source, target):
        with pytest.raises(ConnectionError, match=message) as kept:
            pipeline(local, a, b, port_range=20123)
        assert footprint.is_restored(), kept
    with pipeline(local, a, b, port_range=20123) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
