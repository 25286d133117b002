"""Joining, leaving, dying, and using a name again."""

import os
import signal
from unittest import mock

import numpy as np
import pytest

from tensorwire.channels import ChannelBrokenError, ChannelClosedError, ChannelError
from tensorwire.channels import collective as col
from tensorwire.channels.collective.declarations import Declarations
from tensorwire.channels.communicators.host.buffers import Output
from tests.collective import members
from tests.collective.members import (
    add,
    add_from_own_host,
    all_fail,
    join,
    join_and_add,
    join_as,
    on,
    start,
    status,
)
from tests.support import scripts
from tests.support.leaks import eventually

OUTSIDE = (False, -1, -1)


def test_members_may_join_one_after_another_and_a_pair_needs_no_third(workers, name):
    for rank in (2, 0, 1):
        on([workers[rank]], join_as, rank, 3, name, "nccl")
        assert on([workers[rank]], status, name) == [(True, rank, 3)]

    assert on(workers[:2], members.pass_on, name) == [5, 5]
    eventually(lambda: not Declarations(name).store.keys())


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_name_serves_again_at_once(workers, name, backend):
    def rounds(index):
        sums = []
        for number in range(6):
            sums.append(join_and_add((index + number) % 3, 3, name, backend))
            col.destroy_collective_group(name)
        return sums, status(index, name)

    assert on(workers[:3], rounds) == [([6] * 6, OUTSIDE)] * 3


def test_a_process_is_in_several_groups(workers, name):
    on(workers[:3], join, 3, name)
    col.create_collective_group(workers[1:3], 2, [1, 0], "shm", name + "/pair")
    assert on(workers[1:3], status, name + "/pair") == [(True, 1, 2), (True, 0, 2)]
    assert on(workers[1:3], add, name + "/pair") == [3, 3]
    col.destroy_collective_group(name + "/pair")
    assert on(workers[:3], add, name) == [6, 6, 6]


def test_tasks_can_be_members(ray, name):
    @ray.remote
    def member(rank):
        try:
            return join_and_add(rank, 2, name)
        finally:
            col.destroy_collective_group(name)

    assert ray.get([member.remote(0), member.remote(1)], timeout=120) == [3, 3]


def test_the_environment_can_name_a_group(workers, name):
    def from_environment(rank):
        fields = {"group_name": name, "rank": rank, "world_size": 2, "backend": "shm"}
        with pytest.MonkeyPatch.context() as patch:
            for field, value in fields.items():
                patch.setenv(f"collective_{field}", str(value))
            col.barrier(name)
        return add(rank, name)

    assert on(workers[:2], from_environment) == [3, 3]


def test_a_missing_member_is_named_to_all_and_the_name_serves_again(workers, name):
    on(workers[:1], join_as, 3, 4, name)
    on(workers[:1], members.await_connection, name)
    on(workers[1:2], join_as, 1, 4, name, gloo_timeout=300)
    on(workers[1:2], members.await_connection, name)
    all_fail(start(workers[1:2], add, name), TimeoutError, "waiting for ranks 0, 2 to join")
    all_fail(start(workers[:1], add, name), TimeoutError, "waiting for ranks 0, 2 to join")
    assert on(workers[:2], status, name) == [OUTSIDE] * 2
    assert on(workers[:2], join_and_add, 2, name) == [3, 3]


def test_gloo_waits_for_its_members_in_init(workers, name):
    alone = start(workers[:1], join, 2, name, "gloo", gloo_timeout=300)
    all_fail(alone, TimeoutError, "waiting for rank 1 to join")
    assert not Declarations(name).store.keys()


@pytest.mark.parametrize(
    "second, complaint",
    [
        ((1, 3, "shm"), "rank 0 has a world size of 2, and rank 1 of 3"),
        ((1, 2, "nccl"), "rank 0 has the back end shm, and rank 1 has nccl"),
        ((0, 2, "shm"), "two members have joined as rank 0"),
    ],
)
def test_members_that_disagree_are_told_how(workers, name, second, complaint):
    on(workers[:1], join_as, 0, 2, name)
    on(workers[1:2], join_as, *second[:2], name, second[2])
    all_fail(start(workers[:2], add, name), RuntimeError, complaint)
    assert on(workers[:2], join_and_add, 2, name) == [3, 3]


def test_across_hosts_shm_is_refused_and_nccl_falls_back_on_tcp(workers, name):
    refused = start(workers[:2], add_from_own_host, name, "shm")
    all_fail(refused, ValueError, "ranks 0 and 1 are on different")
    assert on(workers[:2], add_from_own_host, name, "nccl") == [(3, "CPUCommunicator")] * 2


def interrupt_recv(_index, name):
    """Just as it has taken its message."""
    interrupt = mock.patch.object(Output, "fill", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        members.pass_on(_index, name)


def test_across_hosts_a_repeat_of_an_interrupted_call_is_refused(workers, name):
    on(workers[:2], add_from_own_host, name, "nccl")
    for _ in range(2):
        on(workers[:1], members.pass_on, name)
    on(workers[1:2], interrupt_recv, name)
    repeat = start(workers[1:2], lambda _index: col.recv(np.zeros(1, int), 0, name))
    all_fail(repeat, ChannelBrokenError, "cut short by KeyboardInterrupt")
    all_fail(start(workers[:1], add, name), ChannelError, "rank 1")


def test_the_keys_of_killed_members_mislead_nobody(ray, spawn, workers, name):
    doomed = [spawn(), spawn()]
    on(doomed, join, 3, name, "nccl")
    eventually(lambda: Declarations(name).store.keys("leader/"))
    for pid in on(doomed, lambda _index: os.getpid()):
        os.kill(pid, signal.SIGKILL)
    assert on(workers[:3], join_and_add, 3, name) == [6, 6, 6]


@pytest.mark.parametrize("backend", ["shm", pytest.param("gloo", marks=pytest.mark.long)])
def test_a_death_fails_the_others_and_the_group_can_be_created_anew(
    ray, spawn, workers, name, backend
):
    actors = [*workers[:2], spawn()]
    col.create_collective_group(actors, 3, [0, 1, 2], backend, name)
    assert on(actors, add, name) == [6, 6, 6]
    waiting = start(actors[:2], add, name)
    ray.kill(actors[2])
    all_fail(waiting, ChannelBrokenError, "rank")
    all_fail(start(actors[:2], add, name), ChannelBrokenError, "rank")
    col.create_collective_group(workers[:3], 3, [2, 1, 0], backend, name)
    assert on(workers[:3], add, name) == [6, 6, 6]


def test_a_restarted_actor_takes_its_rank_in_a_group_that_has_not_formed(ray, spawn, workers, name):
    actors = [spawn(max_restarts=1, max_task_retries=-1), *workers[:2]]
    for rank in (0, 1):
        on([actors[rank]], join_as, rank, 3, name)
        on([actors[rank]], members.await_connection, name)
    (pid,) = on(actors[:1], lambda _index: os.getpid())
    os.kill(pid, signal.SIGKILL)
    for rank in (0, 2):
        on([actors[rank]], join_as, rank, 3, name)
    assert on(actors, add, name) == [6, 6, 6]


def test_an_actor_that_dies_before_it_joins_is_named(ray, spawn, workers, name, gate):
    late = spawn()
    start([late], lambda _index: gate.pass_through())
    gate.wait_until_reached()
    col.create_collective_group([workers[0], late], 2, [0, 1], "shm", name, 600_000)
    ray.kill(late)
    all_fail(start(workers[:1], add, name), ChannelBrokenError, "rank 1 of group")
    col.destroy_collective_group(name)


def test_a_busy_actor_joins_at_its_first_call(ray, workers, name, gate):
    early = start(workers[:1], lambda index: (gate.pass_through(), add(index, name))[1])
    gate.wait_until_reached()
    col.create_collective_group(workers[:2], 2, [1, 0], "shm", name)
    with pytest.raises(RuntimeError, match="already"):
        col.create_collective_group(workers[2:], 2, [0, 1], "shm", name)
    gate.open()
    assert ray.get(early + start(workers[1:2], add, name), timeout=120) == [3, 3]
    on(workers[:2], members.leave, name)
    col.create_collective_group(workers[2:], 2, [0, 1], "shm", name)
    assert on(workers[2:], add, name) == [3, 3]


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_the_driver_ends_a_group_whose_members_are_all_stuck(workers, name, new_gate, backend):
    gates = [new_gate(), new_gate()]

    def wait_for_the_other(rank):
        col.barrier(name)
        gates[rank].pass_through()
        col.recv(np.zeros(1), 1 - rank, name)

    col.create_collective_group(workers[:2], 2, [0, 1], backend, name)
    stuck = start(workers[:2], wait_for_the_other)
    for gate in gates:
        gate.wait_until_reached()
        gate.open()
    col.destroy_collective_group(name)
    all_fail(stuck, ChannelClosedError if backend == "shm" else ChannelError, "")
    assert on(workers[:2], status, name) == [OUTSIDE] * 2
    col.destroy_collective_group(name)


def test_a_group_does_not_keep_its_actors_alive(ray, name):
    actor = ray.remote(type("Member", (), {})).remote()
    col.create_collective_group([actor], 1, [0], "shm", name)
    (pid,) = on([actor], lambda index: (add(index, name), os.getpid())[1])
    del actor
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    col.destroy_collective_group(name)


def test_a_bad_list_of_members_creates_nothing(workers, name):
    a, b = workers[:2]
    for kind, match, arguments in [
        (RuntimeError, "2 actors and 1 ranks", ([a, b], 2, [0])),
        (RuntimeError, "world_size is 3", ([a, b], 3, [0, 1])),
        (RuntimeError, "each of 0 to 1 once", ([a, b], 2, [1, 1])),
        (RuntimeError, "only one rank", ([a, a], 2, [0, 1])),
        (RuntimeError, "no back end", ([a, b], 2, [0, 1], "mpi")),
        (TypeError, "actor handles", ([a, "b"], 2, [0, 1])),
    ]:
        with pytest.raises(kind, match=match):
            col.create_collective_group(*arguments, group_name=name)
    assert not Declarations(name).store.keys()


@pytest.mark.long
def test_another_job_has_names_of_its_own_and_cannot_use_our_actors(
    ray, spawn, workers, name, tmp_path
):
    on([spawn(name="elsewhere", namespace="groups")], lambda _index: None)
    on(workers[:1], join, 2, name)
    program = f"""
        from tensorwire.channels import collective
        from tests.collective.members import join_and_add, on
        from tests.support.actors import Worker
        print("sums", on([ray.remote(Worker).remote() for _ in "ab"], join_and_add, 2, {name!r}))
        try:
            actors = [ray.get_actor("elsewhere", "groups")]
            collective.create_collective_group(actors, 1, [0], "shm", "other")
        except RuntimeError as error:
            print(error)
    """
    printed = scripts.run_forked(scripts.write(tmp_path, scripts.joining(ray), program))
    assert "sums [3.0, 3.0]" in printed and "another Ray job" in printed
    on(workers[1:2], join_as, 1, 2, name)
    assert on(workers[:2], add, name) == [3, 3]
