"""How a Gloo group forms, what it holds, and what it leaves behind."""

import os
import subprocess
import threading
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    GlooCommunicator,
)
from tensorwire.channels.communicators.builtin import abandoned
from tensorwire.channels.communicators.gloo import join as gloo_join
from tensorwire.channels.platform.store import FileStore, open_store
from tests.support import leaks, scripts

from .calls import blocked, total
from .cpu_members import MAX_WAIT, begin, errors_of, on_each
from .gloo_members import (
    LARGE,
    assert_raised,
    assert_usable,
    group,
    on_loopback,  # noqa: F401
    process,
    unjoined,
)

pytest.importorskip("torch")


@pytest.fixture
def comm_id():
    """The test must leave no key."""
    made = GlooCommunicator.generate_communicator_id()
    yield made
    assert not os.path.exists(FileStore(made).path)


def listening(pid="self"):
    """The addresses of the process's listening sockets, as the kernel prints them."""
    own = set(leaks.descriptors(pid).values())
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_a_time_out_names_the_missing_and_joining_can_be_repeated(comm_id):
    members = [unjoined(4, comm_id, timeout=0.2 if r == 0 else None) for r in range(4)]
    patient = begin(members[1].initialize, 1)
    leaks.eventually(FileStore(comm_id).keys)
    with pytest.raises(ChannelTimeoutError, match="ranks 2, 3 to join"):
        members[0].initialize(0)
    members[0]._timeout = None
    on_each(members, lambda member, rank: rank == 1 or member.initialize(rank))
    patient.result(MAX_WAIT)
    assert_usable(members)
    assert FileStore(comm_id).keys() == []
    on_each(members, lambda member, _: member.destroy())


@pytest.mark.parametrize("slow", [0, 1])
def test_keys_stay_until_the_slowest_member_has_read_them(comm_id, slow):
    may_look = threading.Event()

    class SlowStore(FileStore):
        def keys(self, prefix=""):
            may_look.wait(MAX_WAIT)
            return super().keys(prefix)

    members = [unjoined(2, comm_id), GlooCommunicator(2, comm_id, store=SlowStore(comm_id))]
    joining = [begin(members[0].initialize, 1 - slow), begin(members[1].initialize, slow)]
    assert not wait(joining, 0.5).done
    may_look.set()
    assert [future.result(MAX_WAIT) for future in joining] == [None, None]
    on_each(members, lambda member, _: member.destroy())


@pytest.mark.parametrize("by_destroy", [False, True])
def test_joining_can_be_stopped(comm_id, by_destroy):
    member, event = unjoined(2, comm_id), threading.Event()
    joining = blocked(lambda: (abandoned.set(event), member.initialize(1)))
    member.destroy() if by_destroy else event.set()
    assert_raised(joining.exception(MAX_WAIT), ChannelClosedError, "stopped")


def test_a_second_member_of_one_rank_is_refused_and_the_group_forms(comm_id):
    first, second, last = (unjoined(2, comm_id) for _ in range(3))
    rivals = {begin(member.initialize, 0): member for member in (first, second)}
    (refused,), (accepted,) = wait(rivals, MAX_WAIT, "FIRST_COMPLETED")
    assert_raised(refused.exception(), ValueError, "as rank 0")
    last.initialize(1)
    accepted.result(MAX_WAIT)
    assert_usable([rivals[accepted], last])
    on_each([first, second, last], lambda member, _: member.destroy())


def test_different_world_sizes_fail_both(comm_id):
    both_have_looked = threading.Barrier(2)

    class Store(FileStore):
        has_deleted = False

        def delete(self, key):
            if not self.has_deleted:
                self.has_deleted = True
                both_have_looked.wait(MAX_WAIT)
            super().delete(key)

    members = [GlooCommunicator(size, comm_id, store=Store(comm_id)) for size in (2, 3)]
    errors = errors_of(members, GlooCommunicator.initialize)
    assert_raised(errors[0], ValueError, "rank 0 has a world size of 2, and rank 1 of 3")
    assert_raised(errors[1], ValueError, "rank 1 has a world size of 3, and rank 0 of 2")


def test_a_member_that_was_killed_while_it_waited_fails_its_peer(comm_id, monkeypatch):
    monkeypatch.setattr(gloo_join, "_CONNECT_SECONDS", 0.3)
    with process(2, comm_id, 1):
        leaks.eventually(FileStore(comm_id).keys)
    with pytest.raises(ChannelBrokenError, match="cannot connect to its peers on interface lo"):
        unjoined(2, comm_id).initialize(0)


def test_an_unknown_interface_is_named(comm_id, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(ChannelError, match="cannot listen on interface absent0"):
        unjoined(2, comm_id).initialize(0)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="generate_communicator_id"):
        GlooCommunicator(2, 7, 0)
    with pytest.raises(ValueError, match="same comm_id"):
        GlooCommunicator(2, rank=0)
    with pytest.raises(TypeError, match="store must have"):
        GlooCommunicator(2, store="here")


def test_a_group_of_one_needs_no_id():
    member = GlooCommunicator(1, rank=0)
    assert total(member, 3) == 3
    member.destroy()
    with pytest.raises(ChannelClosedError):
        total(member)


def test_no_socket_or_native_thread_outlives_the_group():
    def held():
        names = (leaks._read(path) for path in Path("/proc/self/task").glob("*/comm"))
        return listening(), sum("gloo" in name for name in names)

    before = leaks.eventually(lambda: not held()[1] and held())
    with group(3) as members:
        assert on_each(members, lambda member, _: total(member, 1, LARGE)) == [3] * 3
        assert len(held()[0] - before[0]) == 3 and held()[1]
    leaks.eventually(lambda: held() == before)


def test_torch_is_needed_only_to_join():
    program = """if True:
        import sys
        from tensorwire.channels import GlooCommunicator
        member = GlooCommunicator(2)
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            member.check_usable()
        except ImportError as error:
            print(error)
    """
    assert "GlooCommunicator needs torch" in scripts.run("-c", program)


def test_the_users_own_group_and_environment_are_left_alone():
    program = """if True:
        import os, torch, torch.distributed as dist
        from tests.communicators.gloo_members import assert_usable, group
        before = dict(os.environ)
        with group(2) as members:
            assert not dist.is_initialized() and dict(os.environ) == before
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            assert_usable(members)
        with group(2) as members:
            assert_usable(members)
        dist.all_reduce(value := torch.ones(1))
        print(value.item(), dist.get_world_size())
        dist.destroy_process_group()
    """
    assert scripts.run("-c", program, stdin=subprocess.DEVNULL).split()[-2:] == ["1.0", "1"]


def test_actors_meet_in_rays_store_and_listen_on_the_nodes_address(local_cluster):
    ray = local_cluster

    @ray.remote(num_cpus=0)
    class Member:
        def join(self, communicator, rank):
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
            before = listening()
            self.communicator = communicator
            communicator.initialize(rank)
            return listening() - before

        def total(self, value):
            return total(self.communicator, value)

    actors = [Member.remote() for _ in range(2)]
    communicator = GlooCommunicator(2, actors)
    store = open_store(communicator._comm_id)
    first = actors[0].join.remote(communicator, 0)
    assert len(leaks.eventually(store.keys)) == 1
    opened = ray.get([first, actors[1].join.remote(communicator, 1)], timeout=MAX_WAIT)
    address = np.array(ray.util.get_node_ip_address().split(".")[::-1], "u1").tobytes().hex()
    assert [[name.split(":")[0] for name in each] for each in opened] == [[address.upper()]] * 2
    assert ray.get([actor.total.remote(2) for actor in actors], timeout=MAX_WAIT) == [4, 4]
    assert store.keys() == []
    for actor in actors:
        ray.kill(actor)
