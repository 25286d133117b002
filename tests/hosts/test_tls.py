"""With RAY_USE_TLS, nothing of ours can be read on the wire, unless the user has opted in."""

import mmap
import os
import select
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelError,
    CPUCommunicator,
    GlooCommunicator,
    NcclCommunicator,
    TcpChannel,
)
from tensorwire.channels.collective.backends import NCCL, MemberInfo, choose_transport
from tensorwire.channels.communicators.nccl import cupy_binding
from tensorwire.channels.control import tls
from tensorwire.channels.platform import Host
from tensorwire.cli import encryption
from tensorwire.dag import CompileError, InputNode, MultiOutputNode, allreduce
from tests.accelerators.test_placement import (
    CPU,
    GPU0,
    GPU1,
    NPU0,
    NPU1,
    carriers,
    collectives,
    edge,
    plan_on,
)
from tests.channels.kinds import AllRemote
from tests.communicators import members
from tests.dag.test_compiler import step
from tests.support import certificates, faults, scripts
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

from .network import capturing, inside
from .rig import DRIVER, MB, ONE, TWO, Footprint, actors_on, pattern, pipeline

MARKER = b"a secret of ours"
OPT_IN = "TENSORWIRE_ALLOW_UNENCRYPTED"
SIZES = [1, 40, 5_000, MB // 8]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return certificates.issue(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return certificates.issue(tmp_path_factory.mktemp("theirs"))


def _update_environment(_instance, variables):
    os.environ.update(variables)


@contextmanager
def environment(variables, *actors):
    """Of this process and the actors."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as undo:
        for name, value in variables.items():
            patch.setenv(name, value)
        for actor in actors:
            actor.run(_update_environment, variables)
            undo.callback(actor.run, _update_environment, dict.fromkeys(variables, ""))
        yield


def on_both(actors, function, *args):
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(it.run, function, rank, *args) for rank, it in enumerate(actors)]
        return [call.result(MAX_WAIT) for call in calls]


# On the wire


@pytest.fixture(scope="module")
def _pair(_network):
    with inside(_network.names["driver"]):
        pair = actors_on(ONE, TWO)
    yield pair
    for actor in pair:
        actor.end()


@pytest.fixture
def pair(_network, _pair, plain_driver):
    """Two hosts and the driver's, which all use the loopback of one namespace."""
    with inside(_network.names["driver"]):
        before = Footprint(_pair)
        yield _pair
        assert before.is_restored()


def _fail(value):
    raise KeyError(value)


def through_a_graph(pair):
    with pipeline(*pair, get_timeout=MAX_WAIT) as graph:
        refs = [graph.execute(MARKER * size) for size in SIZES]
        assert [ref.get() for ref in refs] == [MARKER * size for size in SIZES]
    with InputNode() as value:
        failing = pair[0].bind("apply", _fail, value)
    graph = compile_plain(failing, get_timeout=MAX_WAIT)
    with graph, pytest.raises(KeyError, match=MARKER.decode()):
        graph.execute(MARKER).get()


def _use_channel(_instance, rank, channel):
    with channel:
        if rank:
            return list(channel)
        for size in SIZES:
            channel.write(MARKER * size, MAX_WAIT)


def through_a_channel(pair):
    with TcpChannel(address=DRIVER) as channel:
        assert on_both(pair, _use_channel, channel)[1] == [MARKER * size for size in SIZES]


def _marked(rank=0):
    return np.frombuffer(MARKER * SIZES[-1], np.uint8) * np.uint8(not rank)


def through_a_collective(pair):
    with InputNode() as ranks:
        parts = [actor.bind("apply", _marked, ranks[i]) for i, actor in enumerate(pair)]
        output = pair[1].bind("apply", len, allreduce.bind(parts)[1])
    with compile_plain(output, get_timeout=MAX_WAIT) as graph:
        assert graph.execute(0, 1).get() == len(_marked())


@pytest.mark.parametrize("send", [through_a_graph, through_a_channel, through_a_collective])
@pytest.mark.parametrize("uses_tls", [False, True], ids=["clear", "tls"])
def test_traffic_can_be_read_only_without_tls(_network, pair, ours, send, uses_tls):
    with environment(ours if uses_tls else {}, *pair), capturing(_network.names["driver"]) as seen:
        send(pair)
    assert len(seen) > len(MARKER) * SIZES[-1]
    assert (MARKER in seen, b"welcome" in seen) == (not uses_tls, not uses_tls)


ON_TWO_NODES = f"""
from examples import local_ray
import os
import numpy as np
import pytest
import ray
from tensorwire.channels import collective as col
import tensorwire.dag
from tests.project.doctor import doctor, troubles
from tests.support import nodes
from tests.support.actors import Worker, chain

def join(_, rank, backend):
    col.init_collective_group(2, rank, backend, backend)
    array = np.frombuffer(b"in a group" * 1000, np.uint8) * np.uint8(rank)
    col.allreduce(array, backend)
    return array.tobytes()

def in_group(backend):
    return ray.get([a.__ray_call__.remote(join, rank, backend) for rank, a in enumerate(actors)])

cluster = local_ray.start_nodes(2)
try:
    actors = [ray.remote(Worker).options(num_cpus=0, **nodes.on(n)).remote() for n in (0, 1)]
    with chain(actors[1].echo, actors[0].echo, get_timeout={MAX_WAIT}) as graph:
        assert graph.execute({MARKER} * 10_000).get() == {MARKER} * 10_000
    assert in_group("nccl") == [b"in a group" * 1000] * 2  # with no GPU, it is on the CPU
    if os.environ.get("RAY_USE_TLS"):
        with pytest.raises(RuntimeError, match="{OPT_IN}"):
            in_group("gloo")
        places = doctor("--address", cluster.address)
        assert not troubles(places.pop("links")) and not troubles(places.pop("cluster"))
        assert [found["encryption"]["data"]["encrypted"] for found in places.values()] == [True] * 3
finally:
    ray.shutdown()
    cluster.shutdown()
"""


@pytest.mark.long
@pytest.mark.parametrize("uses_tls", [False, True], ids=["clear", "tls"])
def test_two_ray_nodes_can_be_overheard_only_without_tls(_network, ours, tmp_path, uses_tls):
    pytest.importorskip("ray")
    namespace = _network.names["driver"]
    with environment(ours if uses_tls else {}), capturing(namespace) as seen, inside(namespace):
        scripts.run(scripts.write(tmp_path, ON_TWO_NODES))
    assert (MARKER in seen, b"in a group" * 100 in seen) == (not uses_tls, not uses_tls)


def test_messages_of_every_shape_arrive_whole(actors, ours):
    sizes = [0, 16_383, 16_384, MB // 4 + 1, 9 * MB, 1]
    values = [[pattern(length, size) for length in (size, 70_000, 3)] for size in sizes]
    with environment(ours, *actors), pipeline(*actors, get_timeout=MAX_WAIT) as graph:
        for ref, sent in zip([graph.execute(value) for value in values], values, strict=True):
            assert all(map(np.array_equal, ref.get(), sent))
        assert "Worker" in str(graph.status())


def test_a_value_whose_memory_cannot_be_read_gives_an_error_and_spares_the_actor(actors, ours):
    with InputNode() as order:
        output = actors[0].bind("obey", order)
    with environment(ours, actors[0]), compile_plain(output) as graph:  # noqa: SIM117
        with pytest.raises(ChannelError, match="Bad address"):
            graph.execute(faults.fatal_to_copy).get(MAX_WAIT)
    assert actors[0].call("echo", 1) == 1


def test_a_channel_that_outlives_its_certificate_uses_the_new_one(ours, theirs, plain_driver):
    with environment(ours), AllRemote(address="127.0.0.1") as channel, environment(theirs):
        channel.write(1)
        assert channel.read(MAX_WAIT) == 1


# Mistakes


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"RAY_USE_TLS": "0"}, r"the process at \S+ uses TLS, and this process does not"),
        ({"RAY_TLS_SERVER_KEY": ""}, "RAY_TLS_SERVER_KEY must be set"),
        ({"RAY_TLS_CA_CERT": "no such.crt"}, "RAY_TLS_CA_CERT is 'no such.crt', which is not a"),
        ({"RAY_TLS_CA_CERT": __file__}, "cannot load RAY_TLS_CA_CERT"),
        (["RAY_TLS_SERVER_KEY"], "cannot load RAY_TLS_SERVER_CERT .*KEY_VALUES_MISMATCH"),
        (["RAY_TLS_CA_CERT"], r"the certificate of the process at \S+ is not accepted here"),
        (["RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"], "our certificate is refused .*UNKNOWN_CA"),
    ],
)
def test_a_host_that_is_set_up_wrongly_fails_the_compile(actors, ours, theirs, change, told):
    """A list names the files that it takes from another CA."""
    if isinstance(change, list):
        change = {name: theirs[name] for name in change}
    with environment(ours, actors[0]):
        actors[0].run(_update_environment, change)
        with pytest.raises(RuntimeError, match=told):
            pipeline(actors[0])


def test_an_actor_whose_certificate_differs_from_its_hosts_is_refused(actors, ours, theirs, caplog):
    with environment(ours, *actors[:2]):
        actors[1].run(_update_environment, {n: theirs[n] for n in theirs if "SERVER" in n})
        with pytest.raises(ChannelError), pipeline(*actors[:2], get_timeout=MAX_WAIT) as graph:
            graph.execute(1).get()
    assert "the certificate of another host is not accepted" in caplog.text


def test_a_process_with_tls_never_falls_back_to_clear_text(actors, ours):
    with environment(ours, *actors[:2]):
        os.environ["RAY_USE_TLS"] = "0"
        with pytest.raises(RuntimeError, match="this process uses TLS, and the process at"):
            pipeline(actors[0])
        actors[0].run(_update_environment, {"RAY_USE_TLS": "0"})  # it dials for its neighbour
        with pytest.raises(RuntimeError, match="this process uses TLS, and the rest of the graph"):
            pipeline(*actors[:2])


def test_the_doctor_says_whether_traffic_is_encrypted(ours, theirs):
    assert encryption.examine().data == {"encrypted": False}
    with environment({**ours, "RAY_USE_TLS": "True"}):
        found = encryption.examine()
        assert (found.status, found.data) == ("ok", {"encrypted": True})
        with environment({OPT_IN: "1"}):
            assert encryption.examine().status == "warning"
        os.environ["RAY_TLS_CA_CERT"] = theirs["RAY_TLS_CA_CERT"]
        with pytest.raises(ssl.SSLCertVerificationError):
            encryption.examine()


# One connection


@contextmanager
def connected(ours, proof=b"client", client_context=None):
    one, other = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with (
        environment(ours),
        tls.TlsSocket(one, client_context or tls.context(False), (proof, b"server")) as client,
        tls.TlsSocket(other, tls.context(True), (b"server", b"client")) as server,
    ):
        with pytest.raises(BlockingIOError):
            client.send(b"too early")
        for end in (server, client, server):
            with suppress(BlockingIOError):
                end.recv(1)
        yield client, server


def test_bytes_that_count_as_sent_arrive_and_poll_sees_them_all(ours):
    sent, received, data = 0, bytearray(), pattern(2 * MB).tobytes()
    with connected(ours) as (client, server):
        while sent < len(data):
            with suppress(BlockingIOError):
                while sent < len(data):
                    sent += client.sendmsg([data[sent : sent + 7], data[sent + 7 :]])
            while select.select([server], [], [], 0)[0]:
                with suppress(BlockingIOError):
                    received += server.recv(1)
            assert len(received) >= sent
    assert received == data


@pytest.mark.parametrize(("start", "end"), [(0, None), (100, 1), (mmap.PAGESIZE, None)])
def test_the_lost_end_of_a_mapped_file_is_refused_with_nothing_sent(ours, tmp_path, start, end):
    """`end` counts from the first byte that cannot be read."""
    with open(tmp_path / "file", "w+b") as file, connected(ours) as (client, server):
        file.truncate(3 * mmap.PAGESIZE)
        view = memoryview(mmap.mmap(file.fileno(), 0))
        file.truncate(mmap.PAGESIZE)
        with pytest.raises(OSError, match="Bad address"):
            client.sendmsg([b"head", view[start : end and mmap.PAGESIZE + end]])
        assert client.sendmsg([view[:0], view[1 : mmap.PAGESIZE]]) == mmap.PAGESIZE - 1
        assert server.recv(1) == bytes(mmap.PAGESIZE - 1)


def test_a_certificate_does_not_stand_in_for_the_secret(ours):
    with connected(ours, b"a guess") as (client, server):
        client.send(b"a pickle")
        with pytest.raises(ConnectionRefusedError, match="secret"):
            server.recv(100)


def test_a_client_with_no_certificate_is_refused(ours):
    anonymous = ssl.create_default_context(cafile=ours["RAY_TLS_CA_CERT"])
    anonymous.check_hostname = False
    with pytest.raises(ssl.SSLError, match="CERTIFICATE"), connected(ours, b"client", anonymous):
        pass


# Communicators that open their own connections


def strict(place, machine):
    return replace(place, machine=machine, requires_tls=True)


@pytest.mark.parametrize(("first", "second"), [(GPU0, GPU1), (NPU0, NPU1)])
def test_a_graph_crosses_hosts_unencrypted_only_if_allowed(first, second):
    name = first.communicator or "NcclCommunicator"
    apart = {"A": strict(first, "one"), "B": replace(second, machine="two")}
    for output in (edge("nccl"), collectives()):
        with pytest.raises(CompileError, match=f"{name} sends between hosts.*{OPT_IN}=1"):
            plan_on(apart, output)
        for writer in (strict(first, "two"), replace(first, machine="one")):
            assert [group.name for group in plan_on({**apart, "A": writer}, output).groups] == [
                name
            ]
    with pytest.warns(UserWarning, match=f"through host memory.*{OPT_IN}=1"):
        assert not plan_on(apart, edge("auto")).groups


def test_the_cpu_communicator_needs_no_opt_in():
    plan = plan_on({"A": strict(CPU, "one"), "B": strict(CPU, "two")}, edge("nccl"))
    assert carriers(plan, "A.f") == {"B": CPUCommunicator.__name__}


def test_edges_that_each_stay_on_a_host_need_no_opt_in():
    places = dict(zip("ABCD", map(strict, [GPU0, GPU1] * 2, "1122"), strict=True))
    with InputNode() as inp:
        ends = [
            step(b, "g", step(a, "f", inp).with_tensor_transport("nccl")) for a, b in ("AB", "CD")
        ]
    assert [g.spans_hosts for g in plan_on(places, MultiOutputNode(ends)).groups] == [False] * 2


def test_a_named_group_takes_nccl_across_hosts_only_if_allowed(ours):
    def choose(*machines):
        return choose_transport([MemberInfo(NCCL, m, gpu=str(i)) for i, m in enumerate(machines)])

    with environment(ours):
        assert choose("one", "one") == NCCL
        with pytest.raises(RuntimeError, match=OPT_IN):
            choose("one", "two")
        with environment({OPT_IN: "1"}):
            assert choose("one", "two") == NCCL


def test_nccl_joins_a_group_from_another_host_only_if_allowed(ours, monkeypatch):
    members.use_plain_hosts(monkeypatch)
    monkeypatch.setattr(
        cupy_binding, "nccl", lambda: type("", (), {"get_unique_id": lambda: b"id"})
    )
    with environment(ours):
        member = NcclCommunicator(2, NcclCommunicator.generate_communicator_id())
        assert member._checked_id() == b"id"
        elsewhere = replace(Host().placement(), machine="elsewhere")
        monkeypatch.setattr(Host, "placement", lambda _: elsewhere)
        for each in (member, NcclCommunicator(2, b"id")):
            with pytest.raises(RuntimeError, match=OPT_IN):
                each._checked_id()
            with environment({OPT_IN: "1"}):
                assert each._checked_id() == b"id"


def test_gloo_crosses_hosts_only_if_allowed(ours, monkeypatch):
    pytest.importorskip("torch")
    members.use_plain_hosts(monkeypatch)
    with environment(ours):
        refused = members.copies(members.GLOO.unjoined(2), 2)
        for error in members.errors_of(refused, members.GLOO.join):
            members.assert_raised(error, RuntimeError, f"{OPT_IN}=1")
        with members.Kind("one host", GlooCommunicator, 1).group(2) as group:
            members.assert_usable(group)
        with environment({OPT_IN: "1"}), members.GLOO.group(2) as group:
            members.assert_usable(group)
