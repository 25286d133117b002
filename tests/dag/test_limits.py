"""Running out of memory or descriptors, forks, and connections without the secret."""

import ctypes
import os
import resource
import signal
import socket
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError, ChannelError
from tensorwire.channels.control.listener import Credentials
from tensorwire.channels.control.rendezvous import LeaderAddress, connect
from tensorwire.channels.transport.shm import memory
from tensorwire.dag import InputNode
from tensorwire.dag.compat.cluster import RayCluster
from tensorwire.dag.runtime.worker import graph_worker
from tests.dag.helpers import plain_chain
from tests.support import leaks
from tests.support.actors import MAX_WAIT, chain
from tests.support.faults import (
    MB,
    in_a_child,
    larger_than_any_machine,
    limited,
    out_of_descriptors,
)


def test_a_message_larger_than_memory_is_refused_and_the_graph_goes_on(workers):
    with chain(workers[0].obey, workers[1].echo) as graph:
        limit = r"bytes of shared memory, and [\d,]+ are left under th"
        with pytest.raises(MemoryError, match=limit):
            graph.execute(larger_than_any_machine())
        with pytest.raises(MemoryError, match=limit + r"(.|\n)*sending its result"):
            graph.execute(larger_than_any_machine).get(MAX_WAIT)
        assert graph.execute(np.ones(MB)).get(MAX_WAIT).sum() == MB


@pytest.mark.parametrize("version", [1, 2])
def test_a_cgroups_limit_is_named_and_its_page_cache_counts_as_free(tmp_path, monkeypatch, version):
    own = {1: "7:cpu,memory:/pod/box\n", 2: "0::/pod/box\n"}[version]
    pod = tmp_path / ("memory/pod" if version == 1 else "pod")
    (pod / "box").mkdir(parents=True)
    limit, usage = {
        1: ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        2: ("memory.max", "memory.current"),
    }[version]
    (pod / "box" / limit).write_text("max\n" if version == 2 else f"{2**63 - 4096}\n")
    (pod / limit).write_text(f"{100 * MB}\n")
    (pod / usage).write_text(f"{90 * MB}\n")
    (pod / "memory.stat").write_text(f"anon 1\ninactive_file {20 * MB}\nactive_file 0\n")
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_limited_cgroups", memory._limited_cgroups.__wrapped__)
    memory.admit(30 * MB)
    with pytest.raises(MemoryError, match="cgroup limit of 104,857,600 bytes"):
        memory.admit(31 * MB)


def test_when_the_kernel_refuses_every_block_the_error_still_arrives(plain):
    actor = plain()
    actor.call("apply", signal.signal, signal.SIGXFSZ, signal.SIG_IGN)
    with plain_chain((actor, "obey"), (plain(), "echo")) as graph:
        with limited(actor.process.pid, resource.RLIMIT_FSIZE, 32 * MB):
            with pytest.raises(MemoryError) as caught:
                graph.execute(partial(np.ones, MB)).get(MAX_WAIT)
            assert "Worker.obey" in str(caught.value.__cause__)
            assert graph.execute("small").get(MAX_WAIT) == "small"
        assert graph.execute(partial(np.ones, MB)).get(MAX_WAIT).sum() == MB


def address_space(pid):
    with open(f"/proc/{pid}/statm") as statm:
        return int(statm.read().split()[0]) * resource.getpagesize()


@pytest.mark.long
@pytest.mark.parametrize("who", ["actor", "driver"])
def test_a_reader_that_cannot_map_a_message_fails_only_that_execution(plain, who):
    actor = plain()
    pid = os.getpid() if who == "driver" else actor.process.pid
    with plain_chain((plain(), "obey"), (actor, "echo")) as graph:
        graph.execute(0).get(MAX_WAIT)
        with limited(pid, resource.RLIMIT_AS, address_space(pid) + 200 * MB):
            with pytest.raises(MemoryError, match="ulimit -v"):
                graph.execute(partial(np.zeros, 400 * MB, np.uint8)).get(MAX_WAIT)
            assert graph.execute(1).get(MAX_WAIT) == 1


@pytest.fixture
def steps(plain):
    """Not on Ray's actors, whose own calls stall when descriptors run out."""
    return [(plain(), "echo"), (plain(), "echo")]


def test_a_running_graph_needs_no_new_descriptors(steps):
    with plain_chain(*steps) as graph:
        graph.execute(np.ones(1)).get(MAX_WAIT)
        with out_of_descriptors(steps[0][0].process.pid), out_of_descriptors(os.getpid()):
            found = [graph.execute(np.ones(n * MB)).get(MAX_WAIT).sum() for n in (1, 2)]
        assert found == [MB, 2 * MB]


@pytest.mark.parametrize("who", ["actor", "driver"])
def test_compiling_with_too_few_descriptors_names_the_limit(steps, who):
    pid = os.getpid() if who == "driver" else steps[1][0].process.pid
    plain_chain(*steps).teardown()
    for spare in range(100):  # so each descriptor that compiling opens is refused once
        leaks.eventually(lambda: leaks.shared_bytes() == 0)
        try:
            with out_of_descriptors(pid, spare):
                graph = plain_chain(*steps)
            break
        except OSError as error:
            assert "ulimit -n" in str(error), f"with {spare} to spare"
    with graph:
        assert graph.execute(1).get(MAX_WAIT) == 1 and spare > 3


def test_an_actors_first_array_needs_no_descriptor(ray, spawn):
    actor = spawn()
    pid, _ = ray.get([actor.pid.remote(), actor.apply.remote(np.ones, 1)])  # it has NumPy
    with chain(actor.obey) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
        with out_of_descriptors(pid):
            assert graph.execute(partial(np.ones, 3)).get(MAX_WAIT).sum() == 3


def test_a_forked_driver_keeps_its_values_and_harms_nothing(workers):
    with chain(workers[0].echo) as graph:
        held = graph.execute(np.full(MB, 7, np.uint8)).get(MAX_WAIT)
        kept = graph.execute(np.full(MB, 8, np.uint8)).get(MAX_WAIT)

        def check():
            was_right = (held == 7).all() and (kept == 8).all()
            kept[:] = 0
            with pytest.raises(ChannelClosedError, match="forked child"):
                graph.execute(1)
            graph.teardown()
            return was_right and not leaks.shared_bytes([os.getpid()])

        finish = in_a_child(check)
        held[:] = 1
        held = None
        for n in range(20):
            assert (graph.execute(np.full(MB, n, np.uint8)).get(MAX_WAIT) == n).all()
        assert finish() and (kept == 8).all()
        assert graph.execute(1).get(MAX_WAIT) == 1


def test_a_step_may_run_a_data_loader_over_what_it_received(workers):
    import torch

    def load(rows):
        loader = torch.utils.data.DataLoader(
            rows, 64, num_workers=2, multiprocessing_context="fork"
        )
        return sum(int(batch.sum()) for batch in loader)

    with InputNode() as rows, workers[0].apply.bind(load, rows).compile() as graph:
        refs = [graph.execute(torch.full((256, 1024), n)) for n in range(3)]
        assert [ref.get(MAX_WAIT) for ref in refs] == [n * 256 * 1024 for n in range(3)]


def fork_and_die(gate, runs_hooks):
    if (os.fork if runs_hooks else ctypes.PyDLL(None).fork)() == 0:
        gate.pass_through()
    os._exit(0)


@pytest.mark.parametrize("runs_hooks", [True, False], ids=["os.fork", "C fork"])
def test_an_actors_child_does_not_hide_its_death(plain, gate, runs_hooks):
    graph = plain_chain((plain(), "obey"))
    with pytest.raises(ChannelError, match="died"):
        graph.execute(partial(fork_and_die, gate, runs_hooks)).get(MAX_WAIT)


def send_raw(credentials, payload):
    """Send `payload` to the graph's own listener. Returns the bytes and descriptors sent back."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(MAX_WAIT)
        sock.connect(f"\0{credentials.name}")
        sock.sendall(payload)
        sock.shutdown(socket.SHUT_WR)
        answer, descriptors = b"", []
        while True:
            try:
                data, fds, _, _ = socket.recv_fds(sock, 4096, 16)
            except ConnectionResetError:
                data, fds = b"", []
            if not data:
                return answer, descriptors
            answer, descriptors = answer + data, descriptors + fds


def test_bad_connections_get_nothing_and_the_graph_goes_on(workers, monkeypatch):
    seen, silent = [], socket.socket(socket.AF_UNIX)
    call = RayCluster.call

    def connect_before_the_actors_do(self, function, calls, timeout):
        if function is graph_worker.join:
            seen.append(credentials := calls[0][2][0].leader.credentials)
            silent.connect(f"\0{credentials.name}")
            for payload in (b"", b"\x80\x05K\x01.", bytes(64), os.urandom(4000)):
                answer, descriptors = send_raw(credentials, payload)
                assert len(answer) <= 36 and not descriptors  # only the greeting
            with pytest.raises(ConnectionError):
                connect(LeaderAddress(Credentials(credentials.name)), ["join", 1])
            for request in (["join", 99], ["join", [1]], ["join"], ["stop", []]):
                with pytest.raises(ConnectionError):
                    connect(LeaderAddress(credentials), request)
        return call(self, function, calls, timeout)

    monkeypatch.setattr(RayCluster, "call", connect_before_the_actors_do)
    with silent, chain(workers[0].echo) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
        with pytest.raises(ConnectionRefusedError):  # once all have joined, there is no listener
            connect(LeaderAddress(seen[0]), ["join", 1])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_open_a_graphs_memory(workers):
    with chain(workers[0].echo) as graph:
        arenas = [
            path
            for pid in leaks.family()
            for path, target in leaks.descriptors(pid).items()
            if target.startswith(leaks.ARENA)
        ]

        def check():
            os.setgid(65534)
            os.setuid(65534)
            for path in arenas:
                with pytest.raises(PermissionError):
                    os.open(path, os.O_RDONLY)
            return True

        assert len(arenas) == 5 and in_a_child(check)()
        assert graph.execute(1).get(MAX_WAIT) == 1
