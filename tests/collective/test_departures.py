"""What the others see when a member leaves, or the driver ends a group."""

import multiprocessing
import os
import sys
import threading
from unittest import mock

import pytest

from tensorwire.channels import ChannelBrokenError, ChannelClosedError
from tensorwire.channels import collective as col
from tensorwire.channels.collective import groups, membership
from tensorwire.channels.collective.declarations import Declarations, dead_ranks
from tests.collective import members
from tests.collective.members import add, all_fail, join, join_and_add, on, start, status
from tests.communicators.members import begin
from tests.support.leaks import eventually

OUTSIDE = (False, -1, -1)
BACKENDS = pytest.mark.parametrize("backend", ["shm", "gloo"])


@BACKENDS
def test_a_call_that_needs_a_member_who_has_left_frees_the_name(workers, name, backend):
    on(workers[:2], join_and_add, 2, name, backend)
    on(workers[1:2], members.leave, name)
    all_fail(start(workers[:1], add, name), ChannelClosedError, "rank 1")
    assert on(workers[:1], status, name) == [OUTSIDE]
    assert on(workers[:2], join_and_add, 2, name, backend) == [3, 3]


@BACKENDS
def test_a_pair_goes_on_when_the_leader_has_left_and_ended(ray, spawn, workers, name, backend):
    def lead(_index):
        members.join(2, 3, name, backend)
        add(2, name)
        col.destroy_collective_group(name)
        return os.getpid()

    leaver = spawn()
    leading = start([leaver], lead)
    eventually(Declarations(name).store.keys)
    on(workers[:2], join_and_add, 3, name, backend)
    (pid,) = ray.get(leading, timeout=members.SECONDS)
    ray.kill(leaver)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert on(workers[:2], members.pass_on, name) == [5, 5]


def test_what_a_member_sent_before_it_died_is_received(ray, spawn, workers, name):
    actors = [spawn(), workers[0]]
    on(actors, join_and_add, 2, name)
    on(actors[:1], members.pass_on, name)
    ray.kill(actors[0])
    on(actors[1:], lambda _index: eventually(groups._memberships[name].is_lost))
    assert on(actors[1:], members.pass_on, name) == [5]
    all_fail(start(actors[1:], add, name), ChannelBrokenError, "rank 0")
    assert on(workers[:2], join_and_add, 2, name) == [3, 3]


def go_idle(index, name):
    add(index, name)
    member = groups._memberships[name]
    member._used_at -= 60
    eventually(lambda: member._is_asleep and member._wake._waiters)
    return member


@pytest.fixture
def no_confirmation(monkeypatch):
    """The driver does not wait for busy actors to confirm that they have left."""
    monkeypatch.setattr(groups, "_CONFIRM_SECONDS", 0)


def patiently():
    return mock.patch.object(membership, "_REFRESH_SECONDS", members.SECONDS)


def go_idle_and_ask(index, name, gate):
    go_idle(index, name)
    gate.pass_through()
    with patiently():
        return status(index, name)


@pytest.mark.usefixtures("no_confirmation")
def test_a_busy_member_sees_that_its_idle_group_was_created_anew(ray, workers, name, gate):
    col.create_collective_group(workers[:1], 1, [0], "shm", name)
    busy = start(workers[:1], go_idle_and_ask, name, gate)
    gate.wait_until_reached()
    col.destroy_collective_group(name)
    col.create_collective_group(workers[:2], 2, [1, 0], "shm", name)
    gate.open()
    assert ray.get(busy, timeout=members.SECONDS) == [(True, 1, 2)]
    assert on(workers[:2], add, name) == [3, 3]


@pytest.mark.usefixtures("no_confirmation")
def test_a_saved_handle_sees_that_its_idle_group_was_destroyed(workers, name, gate):
    def go_idle_and_call(index):
        handle = col.get_group_handle(name)
        go_idle(index, name)
        gate.pass_through()
        with patiently():
            handle.barrier()

    col.create_collective_group(workers[:1], 1, [0], "shm", name)
    busy = start(workers[:1], go_idle_and_call)
    gate.wait_until_reached()
    col.destroy_collective_group(name)
    gate.open()
    all_fail(busy, ChannelClosedError, "was destroyed")


def test_an_idle_group_works_while_rays_control_service_is_silent(workers, name):
    def add_in_silence(index):
        store, answer = go_idle(index, name)._declarations.store, threading.Event()
        with mock.patch.object(store, "get", lambda _key: answer.wait()):
            try:
                return begin(add, index, name).result(members.SECONDS / 2)
            finally:
                answer.set()

    col.create_collective_group(workers[:2], 2, [0, 1], "shm", name)
    assert on(workers[:2], add_in_silence) == [3, 3]


def test_a_forked_child_is_told_its_rank_in_an_idle_group(spawn, name):
    def ask_in_a_child(index):
        go_idle(index, name)
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=lambda: sys.exit(10 + col.get_rank(name)))
        with patiently():
            child.start()
        child.join(members.SECONDS / 2)
        child.kill()
        return child.exitcode

    actors = [spawn()]
    col.create_collective_group(actors, 1, [0], "shm", name)
    assert on(actors, ask_in_a_child) == [10]
    col.destroy_collective_group(name)


def test_a_member_that_leaves_before_the_group_forms_fails_early_and_late_ones(workers, name, gate):
    late = start(workers[2:3], lambda index: gate.pass_through() or add(index, name))
    gate.wait_until_reached()
    col.create_collective_group(workers[:3], 3, [0, 1, 2], "shm", name, gloo_timeout=-1)
    on(workers[1:2], members.leave, name)
    all_fail(start(workers[:1], add, name), ChannelClosedError, "rank 1 left")
    gate.open()
    all_fail(late, ChannelClosedError, "1 left")


def test_a_member_that_comes_while_its_group_is_being_created_waits(ray, workers, name, gate):
    def see_a_gap(index):
        member = col.get_group_handle(name)._membership
        with mock.patch.object(member, "_check_peers", wraps=member._check_peers) as check:
            eventually(lambda: check.call_count > 1 or member.failure)
        gate.pass_through()
        return add(index, name)

    def set_and_stall(store, key, *args):
        original(store, key, *args)
        if key.startswith("rank/") and not early:
            early.extend(start(workers[:1], see_a_gap))
            gate.wait_until_reached()

    kind, early = type(Declarations(name).store), []
    original = kind.set
    with mock.patch.object(kind, "set", set_and_stall):
        col.create_collective_group(workers[:2], 2, [0, 1], "shm", name)
    gate.open()
    assert ray.get(early + start(workers[1:2], add, name), timeout=members.SECONDS) == [3, 3]


def join_until_ctrl_c(_index, name):
    start_thread = membership._start

    def start_and_interrupt(target):
        start_thread(target)
        eventually(Declarations(name).store.keys)
        raise KeyboardInterrupt

    interrupting = mock.patch.object(membership, "_start", start_and_interrupt)
    with interrupting, pytest.raises(KeyboardInterrupt):
        join(0, 2, name)


def test_an_interrupted_join_does_not_keep_its_rank(workers, name):
    on(workers[:1], join_until_ctrl_c, name)
    eventually(lambda: not Declarations(name).store.keys())
    on(workers[1:2], join_until_ctrl_c, name)
    assert on(workers[:2], join_and_add, 2, name) == [3, 3]


@pytest.mark.usefixtures("no_confirmation")
def test_destroy_removes_the_keys_of_a_leader_that_was_killed(ray, spawn, workers, name, gate):
    actors = [spawn(), workers[0]]
    start(actors[1:], lambda _index: gate.pass_through())
    gate.wait_until_reached()
    col.create_collective_group(actors, 2, [0, 1], "shm", name)
    eventually(lambda: Declarations(name).store.keys("leader/"))
    ray.kill(actors[0])
    eventually(lambda: dead_ranks(Declarations(name).assignments()))
    col.destroy_collective_group(name)
    assert not Declarations(name).store.keys()
