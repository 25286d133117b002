"""What CPUCommunicator and GlooCommunicator do alike when members disagree, are late or leave."""

import time

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError, ReduceOp
from tensorwire.channels.communicators.cpu import group as cpu_group
from tests.support import leaks

from . import cpu_members, gloo_members
from .calls import blocked, receive, total
from .cpu_members import MAX_WAIT, begin, errors_of, on_each
from .gloo_members import LARGE, assert_raised, on_loopback  # noqa: F401


@pytest.fixture(params=["cpu", "gloo"])
def group(request):
    if request.param == "cpu":
        return cpu_members.group
    pytest.importorskip("torch")
    return gloo_members.group


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda m: total(m, count=LARGE), f"{LARGE} elements"),
        (lambda m: total(m, dtype="i8"), "int64"),
        (lambda m: total(m, op=ReduceOp.MAX), "MAX"),
        (lambda m: m.broadcast(np.ones(2), np.ones(2), 2), "broadcast from rank 2"),
        (lambda m: m.allgather(np.ones(0), np.ones(0)), "allgather of 0"),
    ],
)
def test_members_that_disagree_all_hear_both_sides_and_go_on(group, odd, words):
    with group(3) as members:
        for error in errors_of(members, lambda m, rank: odd(m) if rank == 2 else total(m)):
            assert_raised(error, ValueError, words)
            assert_raised(error, ValueError, "allreduce (SUM) of 2 elements of float64")
        assert on_each(members, total) == [3] * 3


@pytest.mark.parametrize("wrong", [np.ones(LARGE), np.ones(2), np.ones(0), np.ones(1, "i8")])
def test_a_recv_of_the_wrong_thing_uses_up_one_message(group, wrong):
    with group(2) as (first, second):
        first.send(wrong, 1)
        first.send(np.array([5.0]), 1)
        with pytest.raises(ValueError, match=f"sent {len(wrong)} elements of {wrong.dtype}"):
            receive(second, 0)
        assert receive(second, 0) == 5


def test_a_long_wait_warns_at_doubling_intervals(group, monkeypatch, caplog):
    with group(2) as members:
        monkeypatch.setattr(cpu_group, "FIRST_WARNING_SECONDS", 0.05)
        waiting = begin(total, members[0])
        leaks.eventually(lambda: len(caplog.records) >= 3)
        assert total(members[1]) == waiting.result(MAX_WAIT) == 2
    for index, record in enumerate(caplog.records[:3]):
        assert "for rank 1 in collective 1 (allreduce" in record.getMessage()
        assert record.args[1] >= 0.05 * 2**index


def test_destroy_fails_local_waiters_and_cascades_to_the_others(group):
    with group(4) as members:
        waiters = [blocked(receive, members[rank], rank - 1) for rank in (1, 2, 3)]
        members[1].destroy()
        members[1].destroy()
        own, *others = (waiter.exception(MAX_WAIT) for waiter in waiters)
        assert_raised(own, ChannelClosedError, "was destroyed")
        for error in others:
            assert_raised(error, ChannelClosedError, "rank 1 has destroyed")
        for error in errors_of(members, total):
            assert_raised(error, ChannelClosedError, "rank 1")


def test_destroy_releases_a_collective_that_also_waits_for_another(group):
    with group(3) as members:
        waiting = blocked(total, members[0])
        members[2].destroy()
        assert_raised(waiting.exception(MAX_WAIT), ChannelClosedError, "rank 2")


@pytest.mark.parametrize("count", [2, LARGE])
def test_a_collective_completes_though_those_who_finish_first_leave(group, count):
    def run(member, _):
        try:
            return total(member, 1, count)
        finally:
            member.destroy()

    for _ in range(10):
        with group(4) as members:
            assert on_each(members, run) == [4] * 4


def test_destroy_at_any_moment_gives_only_its_own_error(group):
    def run(member, _):
        while True:
            assert total(member, 1, LARGE) == total(member) == 3

    for trial in range(20):
        with group(3) as members:
            running = [begin(run, member, None) for member in members]
            time.sleep(trial**2 / 20_000)
            members[trial % 3].destroy()
            for future in running:
                assert_raised(future.exception(MAX_WAIT), ChannelClosedError, f"rank {trial % 3}")
