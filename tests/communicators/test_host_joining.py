"""How a host group forms, what it holds, and what it leaves behind."""

import os
import socket
import threading
import time
from concurrent.futures import wait

import numpy as np
import pytest

from tensorwire import dag
from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelTimeoutError,
    CPUCommunicator,
    ReduceOp,
)
from tensorwire.channels.communicators.builtin import abandoned
from tensorwire.channels.communicators.cpu.shared_memory import SharedMemory
from tensorwire.channels.communicators.host import bridge
from tensorwire.channels.control import sockets
from tensorwire.channels.control.group import Rendezvous
from tensorwire.channels.platform.store import FileStore
from tests.hosts import rig
from tests.support import leaks
from tests.support.plain_cluster import compile_plain
from tests.support.ports import free_ports

from .members import (
    GLOO,
    LARGE,
    MAX_WAIT,
    ONE_HOST,
    TWO_HOSTS,
    assert_raised,
    assert_usable,
    begin,
    blocked,
    copies,
    destroyed,
    errors_of,
    listening,
    on_each,
    on_kinds,
    total,
    where,
)


@pytest.mark.parametrize("came", [(1, 3), pytest.param((0, 1), marks=pytest.mark.long)])
def test_a_time_out_names_the_missing_on_all_and_joining_can_be_repeated(kind, came):
    members = copies(kind.unjoined(4), 4)
    missing = ", ".join(str(rank) for rank in range(4) if rank not in came)
    with destroyed(members):
        patient = blocked(kind.join, members[came[0]], came[0])
        members[came[1]]._timeout = 2
        hurried = begin(kind.join, members[came[1]], came[1])
        for joining in (patient, hurried):
            error = joining.exception(MAX_WAIT)
            assert_raised(error, ChannelTimeoutError, f"ranks {missing} to join")
        members[came[1]]._timeout = None
        on_each(members, kind.join)
        assert_usable(members)
    assert not os.path.exists(FileStore(members[0]._comm_id).path)


@pytest.mark.parametrize("by_destroy", [False, True])
def test_joining_can_be_stopped(kind, by_destroy):
    member, event = kind.unjoined(2), threading.Event()
    joining = blocked(lambda: (abandoned.set(event), member.initialize(1)))
    member.destroy() if by_destroy else event.set()
    assert_raised(joining.exception(MAX_WAIT), ChannelClosedError, "stopped")
    assert not os.path.exists(FileStore(member._comm_id).path)


def test_a_second_member_of_one_rank_is_refused_and_the_group_forms(kind):
    first, second, last = members = copies(kind.unjoined(2), 3)
    with destroyed(members):
        rivals = {begin(kind.join, member, 0): member for member in (first, second)}
        (refused,), (accepted,) = wait(rivals, MAX_WAIT, "FIRST_COMPLETED")
        assert_raised(refused.exception(), ValueError, "as rank 0")
        begin(kind.join, last, 1).result(MAX_WAIT), accepted.result(MAX_WAIT)
        assert_usable([rivals[accepted], last])
        with open("/proc/net/unix") as table:
            assert first._comm_id.partition(":")[0] not in table.read()


def test_different_world_sizes_fail_both(kind):
    comm_id = kind.new_id()
    for error in errors_of([kind.unjoined(size, comm_id) for size in (2, 3)], kind.join):
        assert_raised(error, ValueError, "world size of")


def test_a_member_that_cannot_connect_fails_the_others(kind, monkeypatch):
    def fail_on_rank_2(member, group, rendezvous):
        if group.rank == 2:
            rendezvous.gather(["host 0", ""])
            raise OSError("no room")
        connect(member, group, rendezvous)

    connect = kind.cls._connect
    monkeypatch.setattr(kind.cls, "_connect", fail_on_rank_2)
    *others, own = errors_of(copies(kind.unjoined(3), 3), kind.join)
    assert_raised(own, OSError, "no room")
    for error in others:
        assert_raised(error, ChannelBrokenError, "rank 2 could not join: OSError('no room')")


@on_kinds(TWO_HOSTS)
def test_a_member_that_cannot_share_its_hosts_memory_is_named_by_its_own_rank(kind, monkeypatch):
    def fail_on_rank_3(memory, group, ranks, rendezvous):
        if group.rank == 3:
            rendezvous.close()
            time.sleep(0.1)  # so that rank 1 hears from its own host first
            raise OSError("no room")
        share(memory, group, ranks, rendezvous)

    share = SharedMemory.__init__
    monkeypatch.setattr(SharedMemory, "__init__", fail_on_rank_3)
    *others, own = errors_of(copies(kind.unjoined(4), 4), kind.join)
    assert_raised(own, OSError, "no room")
    for error in others:
        assert_raised(error, ChannelBrokenError, "rank 3 could not join: OSError('no room')")


def test_a_rendezvous_that_has_formed_serves_as_the_id(kind):
    def join(_, rank):
        rendezvous = Rendezvous(key, rank, 3, store=FileStore(key))
        kind.join(None, rank)
        rendezvous.gather()
        members[rank] = kind.cls(3, rendezvous, rank)

    key, members = kind.new_id(), [None] * 3
    with destroyed(members):
        on_each(members, join)
        assert_usable(members)


def test_a_group_of_one_needs_no_id(kind):
    member, array = kind.cls(1, rank=0), np.array([3, -3])
    member.allreduce(array, array, ReduceOp.AVG)
    assert (array.tolist(), member.get_transport_name()) == ([3, -3], "cpu")
    member.destroy()
    with pytest.raises(ChannelClosedError):
        total(member)


@on_kinds(ONE_HOST, TWO_HOSTS)
def test_many_members(kind):
    with kind.group(12) as members:
        assert on_each(members, lambda member, rank: total(member, rank, LARGE)) == [66] * 12


@on_kinds(ONE_HOST)
def test_a_group_on_one_host_opens_no_port(kind, monkeypatch):
    monkeypatch.setattr(sockets, "listen", lambda *_: pytest.fail("a port was opened"))
    with kind.group(3) as members:
        assert_usable(members)


@on_kinds(TWO_HOSTS)
def test_one_port_of_the_range_serves_all_the_members_of_a_host(kind, monkeypatch):
    def listen(address, ports):
        sock, endpoint = real_listen(address, ports)
        opened.add(endpoint.port)
        return sock, endpoint

    def join(member, rank):
        where.address = f"127.0.78.{1 + rank % 2}"
        kind.join(member, rank)

    opened, real_listen, before = set(), sockets.listen, listening()
    with socket.create_server(("127.0.0.1", 0)) as holder:  # no other test is given this port
        port = holder.getsockname()[1]
        monkeypatch.setattr(sockets, "listen", listen)
        members = copies(kind.unjoined(6, kind.new_id(port_range=port)), 6)
        with destroyed(members):
            on_each(members, join)
            assert_usable(members)
            holder.close()
            assert opened == {port} and leaks.eventually(lambda: listening() <= before)


def test_bad_construction_is_refused():
    with pytest.raises(ValueError, match="at most 256"):
        CPUCommunicator(257)
    for comm_id in ("name", b"bytes", 5, CPUCommunicator.generate_communicator_id()[:-2]):
        with pytest.raises(ValueError, match="generate_communicator_id"):
            CPUCommunicator(2, comm_id, 1)
    with pytest.raises(ValueError, match="at most 1,024"):
        CPUCommunicator(1025, CPUCommunicator.id_across_hosts())
    for setting in ("port_range", "peer_timeout"):
        with pytest.raises(ValueError, match=setting):
            CPUCommunicator.id_across_hosts(**{setting: 0})
    with pytest.raises(ValueError, match="same comm_id"):
        CPUCommunicator(2, rank=0)
    with pytest.raises(ChannelClosedError, match="initialize"):
        total(CPUCommunicator(2))


@on_kinds(GLOO)
def test_two_members_may_race_for_the_only_port(kind, monkeypatch):
    def listen(address, ports):
        both_would_lead.wait(MAX_WAIT)
        monkeypatch.setattr(sockets, "listen", real_listen)
        try:
            return real_listen(address, ports)
        except OSError:
            leaks.eventually(lambda: members[0]._store.get(members[0]._comm_id))
            raise

    both_would_lead, real_listen = threading.Barrier(2), sockets.listen
    monkeypatch.setattr(sockets, "listen", listen)
    monkeypatch.setattr(sockets, "_PORT_WAIT_SECONDS", 0.2)
    members = copies(kind.unjoined(2, kind.new_id(port_range=free_ports(1))), 2)
    with destroyed(members):
        on_each(members, kind.join)
        assert_usable(members)


def record_ports(_instance):
    def listen(address, ports):
        sockets.asked.append(ports)
        return real_listen(address, ports)

    real_listen, sockets.listen, sockets.asked = sockets.listen, listen, []


def what_the_graph_used(_instance):
    (running,) = bridge._running
    return type(running).__name__, set(sockets.asked), running._network.peer_timeout


@on_kinds(TWO_HOSTS)
def test_a_graph_joins_its_hosts_over_tcp_with_its_own_settings(kind):
    ports, actors = free_ports(2), rig.actors_on(rig.ONE, rig.TWO)
    try:
        for actor in actors:
            actor.run(record_ports)
        with dag.InputNode() as count:
            sums = dag.allreduce.bind([actor.bind("apply", np.ones, count) for actor in actors])
        with compile_plain(dag.MultiOutputNode(sums), port_range=ports, peer_timeout=7) as graph:
            assert all((ref.get(MAX_WAIT) == 2).all() for ref in graph.execute(LARGE))
            for actor in actors:
                assert actor.run(what_the_graph_used) == ("TcpBridge", {(ports[0], ports[1])}, 7)
    finally:
        for actor in actors:
            actor.end()
