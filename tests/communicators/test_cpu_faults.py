"""CPUCommunicator when members are late, are interrupted, leave or die."""

import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import wait

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
)
from tensorwire.channels.communicators.builtin import abandoned
from tensorwire.channels.communicators.cpu.communicator import CPUCommunicator
from tensorwire.channels.communicators.cpu.group import Group
from tests.support import leaks

from .calls import blocked, receive, total
from .cpu_members import MAX_WAIT, begin, copies, errors_of, group, group_with_process, on_each
from .gloo_members import LARGE, assert_raised


def assert_usable(members):
    expected = [sum(range(len(members)))] * len(members)
    assert on_each(members, total) == expected


def patient(members):
    for member in members:
        member._peers._timeout = None
    return members


def test_a_recv_against_a_collective_is_a_disagreement():
    def run(member, rank):
        total(member)
        return receive(member, 0) if rank == 2 else total(member)

    with group(3) as members:
        for error in errors_of(members, run):
            assert_raised(
                error, ValueError, "rank 2 called recv of 1 elements of float64, and rank 0"
            )
        assert_usable(members)


def test_a_recv_or_send_that_timed_out_can_be_repeated():
    with group(2, {1: 0.05}) as (first, second):
        with pytest.raises(ChannelTimeoutError, match="rank 0 to send"):
            receive(second, 0)
        first.send(np.array([5.0]), 1)
        assert receive(second, 0) == 5
        with pytest.raises(ChannelTimeoutError, match="rank 0 to receive"):
            for sent in range(10_000):
                second.send(np.array([float(sent)]), 0)
        assert receive(first, 1) == 0
        second.send(np.array([float(sent)]), 0)
        assert [receive(first, 1)[0] for _ in range(sent)] == list(range(1, sent + 1))


@pytest.mark.parametrize("count", [2, LARGE])
def test_a_collective_that_timed_out_fails_for_latecomers_too(count):
    with group(3, {0: 0.05}) as members:
        waiting = begin(total, members[1], 9, count)
        leaks.eventually(lambda: members[0]._group.collective[0].reader.sequence is not None)
        with pytest.raises(ChannelTimeoutError, match="rank 2 in collective 1"):
            total(members[0], 9, count)
        assert_raised(waiting.exception(MAX_WAIT), ChannelTimeoutError, "rank 0 timed out")
        with pytest.raises(ChannelTimeoutError, match="rank 0 timed out"):
            total(members[2], 9, count)
        assert_usable(patient(members))


def test_a_member_catches_up_after_more_time_outs_than_a_ring_holds():
    with group(2, {0: 0.03}) as members:
        for _ in range(7):
            with pytest.raises(ChannelTimeoutError):
                total(members[0], 9)
        for _ in range(7):
            with pytest.raises(ChannelError):
                total(members[1], 9)
        assert_usable(patient(members))


def test_no_call_gets_another_calls_data_however_the_time_outs_fall():
    def run(member, rank):
        chance, succeeded = random.Random(rank), 0
        for number in range(150):
            time.sleep(chance.choice([0, 0, 0, 0, 0.001, 0.04]))
            member._peers._timeout = chance.choice([0, 0.02, MAX_WAIT]) if number % 3 else MAX_WAIT
            member._peers._brief = min(member._peers._timeout, 0.001)
            try:
                assert total(member, number, (2, LARGE)[number % 5 == 0]) == 4 * number
                succeeded += 1
            except ChannelError as error:
                assert number % 3 and f"after {MAX_WAIT} s" not in str(error), error
        return succeeded

    with group(4) as members:
        assert max(on_each(members, run)) < 150
        assert_usable(patient(members))


def test_ctrl_c_fails_the_collective_for_all_and_the_next_works():
    def interrupt(*_):
        raise KeyboardInterrupt

    def once_waiting(member):
        leaks.eventually(lambda: member._peers.calls)
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with group(2) as members:
            begin(once_waiting, members[0])
            with pytest.raises(KeyboardInterrupt):
                total(members[0], 9)
            with pytest.raises(ChannelError, match="rank 0 gave it up with KeyboardInterrupt"):
                total(members[1], 9)
            assert_usable(members)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_communicator_that_is_collected_leaves_in_good_order():
    members = copies(CPUCommunicator(2), 2)
    on_each(members, CPUCommunicator.initialize)
    waiting = blocked(receive, members[0], 1)
    members.pop()
    leaks.eventually(lambda: (gc.collect(), waiting.done())[1])
    assert_raised(waiting.exception(), ChannelClosedError, "rank 1")
    members[0].destroy()


@pytest.mark.parametrize("victim", [0, 3])
def test_a_death_fails_even_those_who_wait_on_the_living(victim):
    code = f"member.send(np.full({LARGE}, 4.0), 1); member.send(np.array([5.0]), 1)"
    with group_with_process(4, victim, code) as (members, child):
        heard = []
        members[2].on_failure = heard.append
        held = members[1].recv((LARGE,), "f8", victim)
        assert child.stdout.readline() == "done\n"
        members[3 - victim].destroy()
        waiters = [blocked(receive, members[1], 2), blocked(receive, members[2], 1)]
        child.kill()
        errors = [waiter.exception(MAX_WAIT) for waiter in waiters]
        errors += errors_of(members[1:3], total)
        for error in (*errors, *leaks.eventually(lambda: heard)):
            assert_raised(error, ChannelBrokenError, f"rank {victim}")
        assert receive(members[1], victim) == 5
    assert (held == 4).all()


def test_a_death_heard_from_a_peer_is_not_replaced_by_an_earlier_departure(monkeypatch):
    def never_reaches_rank_2(self, reactor, peer):
        (Group._forget if self.rank == 2 else on_hang_up)(self, reactor, peer)

    on_hang_up = Group._on_hang_up
    monkeypatch.setattr(Group, "_on_hang_up", never_reaches_rank_2)
    with group_with_process(4, 0, "") as (members, child):
        assert child.stdout.readline() == "done\n"
        members[3].destroy()
        child.kill()
        for call in (lambda: receive(members[2], 1), lambda: total(members[2])):
            assert_raised(begin(call).exception(MAX_WAIT), ChannelBrokenError, "rank 0")


def test_a_forked_child_is_no_member_and_does_not_hide_a_death():
    code = """if True:
        if not os.fork():
            try:
                member.send(np.ones(1), 0)
            except Exception as error:
                member.destroy()
                print(type(error).__name__, flush=True)
            sys.stdin.read()
            os._exit(0)
        member.send(member.recv((1,), "f8", 0), 0)
    """
    with group_with_process(2, 1, code) as ((member, _), child):
        assert child.stdout.readline() == "ChannelClosedError\n"
        member.send(np.array([5.0]), 1)
        assert receive(member, 1) == 5
        child.kill()
        assert_raised(begin(receive, member, 1).exception(MAX_WAIT), ChannelBrokenError, "rank 1")


@pytest.mark.parametrize("hurried", [0, 1])
def test_joining_times_out_on_all_and_names_the_missing(hurried):
    comm_id = CPUCommunicator.generate_communicator_id()
    members = [CPUCommunicator(4, comm_id, timeout=3 if r == hurried else None) for r in (0, 1)]
    for error in errors_of(members, CPUCommunicator.initialize):
        assert_raised(error, ChannelTimeoutError, "ranks 2, 3 to join")


def test_joining_without_rank_0_times_out():
    with pytest.raises(ChannelTimeoutError, match="rank 0 to join"):
        CPUCommunicator(2, timeout=0.05).initialize(1)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("by_destroy", [False, True])
def test_joining_can_be_stopped(rank, by_destroy):
    member, event = CPUCommunicator(2), threading.Event()
    joining = blocked(lambda: (abandoned.set(event), member.initialize(rank)))
    member.destroy() if by_destroy else event.set()
    assert_raised(joining.exception(MAX_WAIT), ChannelClosedError, "stopped")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_second_member_of_one_rank_is_refused_and_the_group_forms(rank):
    first, second, other, last = copies(CPUCommunicator(3), 4)
    rivals = {begin(member.initialize, rank): member for member in (first, second)}
    joining = begin(other.initialize, 1 - rank)
    (refused,), (accepted,) = wait(rivals, MAX_WAIT, "FIRST_COMPLETED")
    assert_raised(refused.exception(), ValueError, f"as rank {rank}")
    last.initialize(2)
    accepted.result(MAX_WAIT), joining.result(MAX_WAIT)
    assert_usable([rivals[accepted], other, last])
    with open("/proc/net/unix") as sockets:
        assert first._comm_id.partition(":")[0] not in sockets.read()
    for member in (first, second, other, last):
        member.destroy()


def test_different_world_sizes_fail_both():
    comm_id = CPUCommunicator.generate_communicator_id()
    for error in errors_of([2, 3], lambda size, rank: CPUCommunicator(size, comm_id, rank)):
        assert_raised(error, ValueError, "rank 0 has a world size of 2, and rank 1 of 3")


def test_bad_construction_is_refused():
    with pytest.raises(ValueError, match="at most 256"):
        CPUCommunicator(257)
    for comm_id in ("name", b"bytes", 5, CPUCommunicator.generate_communicator_id()[:-2]):
        with pytest.raises(ValueError, match="generate_communicator_id"):
            CPUCommunicator(2, comm_id, 1)
    with pytest.raises(ValueError, match="same comm_id"):
        CPUCommunicator(2, rank=0)
    with pytest.raises(ChannelClosedError, match="initialize"):
        total(CPUCommunicator(2))


def test_many_members():
    with group(16) as members:
        assert on_each(members, lambda member, rank: total(member, rank, LARGE)) == [120] * 16
