"""A call that is refused or interrupted, or a join that is given up, shifts no later one."""

import signal

import numpy as np
import pytest

from tensorwire.channels import ChannelBrokenError
from tensorwire.channels import collective as col
from tensorwire.channels.collective import backends, groups
from tests.collective import members
from tests.collective.members import SECONDS, add, all_fail, join, join_as, on, start
from tests.support.leaks import eventually
from tests.support.rays_communicator import Rendezvous


def send(value, name):
    col.send(np.array([value]), 1, name)
    return value


def receive(value, name):
    if value < 0:
        raise ValueError("bad batch")
    col.recv(received := np.array([0]), 0, name)
    return received.item()


def refuse(_index, name, call=col.allreduce, *arguments):
    with pytest.raises(ValueError, match=r"read-only.*copy it"):
        call(np.frombuffer(bytes(8)), *arguments, name)


@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_collective_that_one_member_refuses_ends_the_group(form, name, is_waiting):
    actors = form()
    waiting = start(actors[1:], add, name) if is_waiting else []
    on(actors[:1], refuse, name)
    all_fail(waiting, ChannelBrokenError, "on rank 0, allreduce was refused with ValueError")
    all_fail(start(actors, add, name), ChannelBrokenError, "read-only")


class NeverWaits(Rendezvous):
    """NCCL returns before its peers have called, and the simulated GPU does not."""

    def allreduce(self, *_):
        pass


def test_a_member_that_is_ahead_refuses_a_later_call(workers, name, monkeypatch):
    def add_and_refuse(index):
        add(index, name)
        refuse(index, name)

    def hear_of_the_refusal(_index):
        eventually(lambda: groups._memberships[name].pairing._peers[0].refusals)

    monkeypatch.setitem(backends._registered, "MINE", NeverWaits)
    col.create_collective_group(workers[:2], 2, [0, 1], "mine", name)
    ahead, behind = workers[:1], workers[1:2]
    on(ahead, add_and_refuse)
    on(behind, hear_of_the_refusal)
    on(behind, add_and_refuse)
    on(ahead, add_and_refuse)
    on(behind, refuse, name)  # not the call that rank 0 has refused, but the one before
    all_fail(start(behind, add, name), ChannelBrokenError, "on rank 1, allreduce was refused")


def test_a_refused_recv_does_not_leave_its_message_for_the_next(form, name):
    actors = form()
    on(actors[:1], send, name)
    on(actors[1:], refuse, name, col.recv, 0)
    all_fail(start(actors[1:], receive, name), ChannelBrokenError, "read-only")


def test_a_recv_does_not_wait_for_a_member_that_is_in_a_collective(form, name):
    stuck = start(form(), lambda rank: receive(0, name) if rank else add(rank, name))
    all_fail(stuck, ChannelBrokenError, "rank 0 called a collective")


def check_an_interrupt_ends_the_group(actors, name, call):
    def time_out(*_):
        raise TimeoutError

    def call_briefly(_index):
        member = groups._memberships[name]
        member.communicator()
        previous = signal.signal(signal.SIGALRM, lambda *a: member._call and time_out())
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            with pytest.raises(TimeoutError):
                call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    on(actors[:1], call_briefly)
    all_fail(start(actors[:1], lambda _index: call()), ChannelBrokenError, "TimeoutError")
    on(actors[1:], lambda _index: eventually(lambda: not col.is_group_initialized(name)))
    all_fail(start(actors[1:], add, name), ChannelBrokenError, "on rank 0")


@pytest.mark.parametrize(
    "backend, call",
    [("shm", "recv"), ("shm", "sum"), pytest.param("gloo", "sum", marks=pytest.mark.long)],
)
def test_a_call_that_a_time_out_has_interrupted_cannot_be_repeated(form, name, backend, call):
    calls = {"recv": lambda: col.recv(np.zeros(1), 1, name), "sum": lambda: add(0, name)}
    check_an_interrupt_ends_the_group(form(backend), name, calls[call])


def test_a_late_first_join_does_not_meet_a_second(workers, name):
    def round_(_index, rank, value):
        join(rank, 2, name)
        try:
            col.allreduce(array := np.array([value]), name)
            return array.item()
        finally:
            col.destroy_collective_group(name)

    on(workers[:1], join_as, 0, 2, name)
    on(workers[:1], members.leave, name)
    second = start(workers[:1], round_, 0, 30)
    all_fail(start(workers[1:2], round_, 1, 2), RuntimeError, "rank 0 gave up a join")
    second += start(workers[1:2], round_, 1, 30)
    assert members.ray.get(second, timeout=SECONDS) == [60, 60]


def test_members_that_all_try_again_come_to_the_same_join(workers, name):
    on(workers[:1], join_as, 0, 2, name)
    on(workers[:1], members.leave, name)
    on(workers[:1], join_as, 0, 2, name, gloo_timeout=50)
    on(workers[1:2], join_as, 1, 2, name)
    all_fail(start(workers[1:2], add, name), RuntimeError, "join again")
    all_fail(start(workers[:1], add, name), TimeoutError, "rank 1")
    assert on(workers[:2], members.join_and_add, 2, name) == [3, 3]
