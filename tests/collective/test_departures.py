"""What the others see when a member leaves, or the driver ends a group."""

import multiprocessing
import sys
import threading
from unittest import mock

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.channels import collective as col
from tensorwire.channels.collective import groups
from tensorwire.channels.collective.notes import Notes
from tensorwire.channels.platform.ray_members import this_worker
from tests.collective import members
from tests.collective.members import add, all_fail, join, join_and_add, on, start, status
from tests.communicators.members import begin
from tests.support import scripts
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


def receive_late(_index, name, gate):
    """The gate is reached once the steward has asked Ray who is dead."""
    value, membership = np.zeros(1), groups._memberships[name]
    with mock.patch.object(membership, "_look", wraps=membership._look) as look:
        receiving = begin(col.recv, value, 1, name)
        eventually(lambda: look.call_count > 1 or receiving.done())
    gate.pass_through()
    receiving.result(members.SECONDS)
    return value.item()


@BACKENDS
def test_a_pair_goes_on_when_a_member_who_has_left_ends(ray, spawn, workers, name, gate, backend):
    actors = [*workers[:2], spawn()]
    on(actors, join_and_add, 3, name, backend)
    (leaver,) = on(actors[2:], lambda index: members.leave(index, name) or this_worker())
    ray.kill(actors[2])
    eventually(leaver.has_ended)
    receiving = start(actors[:1], receive_late, name, gate)
    gate.wait_until_reached()
    gate.open()
    on(actors[1:2], lambda _index: col.send(np.array([5.0]), 0, name))
    assert ray.get(receiving, timeout=members.SECONDS) == [5]


def doze(index, name):
    add(index, name)
    membership = groups._memberships[name]
    eventually(lambda: membership._wake._cond._waiters)
    return membership


def patiently():
    return mock.patch(f"{col.__name__}.membership._NEWS_SECONDS", members.SECONDS)


def doze_and_ask(index, name, gate):
    doze(index, name)
    gate.pass_through()
    with patiently():
        return status(index, name)


def test_a_busy_member_sees_that_its_idle_group_was_created_anew(ray, workers, name, gate):
    col.create_collective_group(workers[:1], 1, [0], "shm", name)
    busy = start(workers[:1], doze_and_ask, name, gate)
    gate.wait_until_reached()
    col.destroy_collective_group(name)
    col.create_collective_group(workers[:2], 2, [1, 0], "shm", name)
    gate.open()
    assert ray.get(busy, timeout=members.SECONDS) == [(True, 1, 2)]
    assert on(workers[:2], add, name) == [3, 3]


def test_a_saved_handle_sees_that_its_idle_group_was_destroyed(workers, name, gate):
    def doze_and_call(index):
        handle = col.get_group_handle(name)
        doze(index, name)
        gate.pass_through()
        with patiently():
            handle.barrier()

    col.create_collective_group(workers[:1], 1, [0], "shm", name)
    busy = start(workers[:1], doze_and_call)
    gate.wait_until_reached()
    col.destroy_collective_group(name)
    gate.open()
    all_fail(busy, ChannelClosedError, "was destroyed")


def test_an_idle_group_works_while_rays_control_service_is_silent(workers, name):
    def add_in_silence(index):
        store, answer = doze(index, name)._notes.store, threading.Event()
        with mock.patch.object(store, "get", lambda _key: answer.wait()):
            try:
                return begin(add, index, name).result(members.SECONDS / 2)
            finally:
                answer.set()

    col.create_collective_group(workers[:2], 2, [0, 1], "shm", name)
    assert on(workers[:2], add_in_silence) == [3, 3]


def test_a_forked_child_is_told_its_rank_in_an_idle_group(spawn, name):
    def ask_in_a_child(index):
        doze(index, name)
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
        membership = col.get_group_handle(name)._membership
        with mock.patch.object(membership, "_warn") as after_a_look:
            eventually(lambda: after_a_look.called or membership.failure)
        gate.pass_through()
        return add(index, name)

    def put_and_stall(notes, key, *args):
        put(notes, key, *args)
        if key.startswith("place/") and not early:
            early.extend(start(workers[:1], see_a_gap))
            gate.wait_until_reached()

    put, early = Notes.put, []
    with mock.patch.object(Notes, "put", put_and_stall):
        col.create_collective_group(workers[:2], 2, [0, 1], "shm", name)
    gate.open()
    assert ray.get(early + start(workers[1:2], add, name), timeout=members.SECONDS) == [3, 3]


def join_until_ctrl_c(_index, name):
    put = Notes.put

    def put_and_interrupt(*args, **options):
        put(*args, **options)
        raise KeyboardInterrupt

    with mock.patch.object(Notes, "put", put_and_interrupt), pytest.raises(KeyboardInterrupt):
        join(0, 2, name)


def test_an_interrupted_join_keeps_no_seat(workers, name):
    on(workers[:1], join_until_ctrl_c, name)
    assert not Notes(name).store.keys()
    assert on(workers[:2], join_and_add, 2, name) == [3, 3]


def test_destroy_removes_the_keys_of_actors_killed_as_they_met(ray, spawn, name, gate):
    actors = [spawn(), spawn()]
    start(actors[1:], lambda _index: gate.pass_through())
    gate.wait_until_reached()
    col.create_collective_group(actors, 2, [0, 1], "shm", name)
    eventually(lambda: Notes(name).store.keys("card/"))
    for actor in actors:
        ray.kill(actor)
    col.destroy_collective_group(name)
    assert not Notes(name).store.keys()


def test_the_actors_of_another_job_are_refused(ray, spawn, name, tmp_path):
    on([spawn(name="elsewhere", namespace="groups")], lambda _index: None)
    program = f"""
        from tensorwire.channels import collective
        try:
            actors = [ray.get_actor("elsewhere", "groups")]
            collective.create_collective_group(actors, 1, [0], "shm", {name!r})
        except RuntimeError as error:
            print(error)
    """
    assert "another Ray job" in scripts.run(scripts.write(tmp_path, scripts.joining(ray), program))
