"""Host groups whose members disagree, are late or are interrupted."""

import itertools
import os
import random
import signal
import time
from concurrent.futures import wait
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    ReduceOp,
    waiting,
)
from tests.support import leaks

from .interrupts import interrupted
from .members import (
    GLOO,
    LARGE,
    MAX_WAIT,
    ONE_HOST,
    TWO_HOSTS,
    assert_raised,
    assert_usable,
    begin,
    errors_of,
    has_heard,
    on_each,
    on_kinds,
    receive,
    total,
)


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
def test_members_that_disagree_all_hear_both_sides_and_go_on(kind, odd, words):
    with kind.group(3) as members:
        for error in errors_of(members, lambda m, rank: odd(m) if rank == 2 else total(m)):
            assert_raised(error, ValueError, words)
            assert_raised(error, ValueError, "allreduce (SUM) of 2 elements of float64")
        assert on_each(members, total) == [3] * 3


@pytest.mark.parametrize("wrong", [np.ones(LARGE), np.ones(2), np.ones(0), np.ones(1, "i8")])
def test_a_recv_of_the_wrong_thing_uses_up_one_message(kind, wrong):
    with kind.group(2) as (first, second):
        first.send(wrong, 1)
        first.send(np.array([5.0]), 1)
        with pytest.raises(ValueError, match=f"sent {len(wrong)} elements of {wrong.dtype}"):
            receive(second, 0)
        assert receive(second, 0) == 5


@on_kinds(ONE_HOST)
def test_a_recv_against_a_collective_is_a_disagreement(kind):
    def run(member, rank):
        total(member)
        return receive(member, 0) if rank == 2 else total(member)

    with kind.group(3) as members:
        for error in errors_of(members, run):
            assert_raised(
                error, ValueError, "rank 2 called recv of 1 elements of float64, and rank 0"
            )
        assert_usable(members)


@on_kinds(TWO_HOSTS, GLOO)
def test_a_collective_that_overtakes_a_send_is_no_disagreement(kind):
    def run(member):
        total(member)
        return receive(member, 0)[0], total(member)

    with kind.group(2) as (first, second):
        theirs = begin(lambda: (total(first), total(first)))
        ours = begin(run, second)
        leaks.eventually(lambda: first._peers.calls == 2)
        assert not wait([ours], 0.3).done
        first.send(np.array([5.0]), 1)  # to the peer, as if it had been slow on its way
        assert (ours.result(MAX_WAIT), theirs.result(MAX_WAIT)) == ((5, 2), (2, 2))


def test_a_long_wait_warns_at_doubling_intervals(kind, monkeypatch, caplog):
    with kind.group(2) as members:
        monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 0.05)
        late = begin(total, members[0])
        leaks.eventually(lambda: len(caplog.records) >= 3)
        assert total(members[1]) == late.result(MAX_WAIT) == 2
    for index, record in enumerate(caplog.records[:3]):
        assert "for rank 1 in collective 1 (allreduce" in record.getMessage()
        assert record.args[1] >= 0.05 * 2**index


def test_a_recv_or_send_that_timed_out_can_be_repeated(kind):
    with kind.group(2, {1: 0.05}) as (first, second):
        unused = np.zeros(1)
        with pytest.raises(ChannelTimeoutError, match="rank 0 to send"):
            second.recv((1,), "f8", 0, lambda *_: unused)
        first.send(np.array([5.0]), 1)
        with pytest.raises(ChannelTimeoutError, match="rank 0 to receive"):
            for sent in range(10_000):
                second.send(np.array([float(sent)]), 0)
        second._peers._timeout = None
        assert (receive(second, 0), unused) == (5, 0)
        last = begin(second.send, np.array([float(sent)]), 0)
        assert [receive(first, 1)[0] for _ in range(sent + 1)] == list(range(sent + 1))
        last.result(MAX_WAIT)


@pytest.mark.parametrize("count", [2, LARGE])
def test_a_collective_that_timed_out_fails_for_latecomers_too(kind, count):
    with kind.group(3, {0: 0.05}) as members:
        early = begin(total, members[1], 9, count)
        assert has_heard(members[0], 1, 1)
        with pytest.raises(ChannelTimeoutError, match="rank 2 in collective 1"):
            total(members[0], 9, count)
        assert_raised(early.exception(MAX_WAIT), ChannelTimeoutError, "rank 0 timed out")
        assert has_heard(members[2], 0, 2)
        with pytest.raises(ChannelTimeoutError, match="rank 0 timed out"):
            total(members[2], 9, count)
        assert_usable(members)


def test_a_member_catches_up_after_many_time_outs(kind):
    calls = 7 if kind is ONE_HOST else 30  # more than a ring, or a connection's window, holds
    with kind.group(2, {0: 0.001}) as members:
        members[0]._peers._brief = 0.001
        for _ in range(calls):
            with pytest.raises(ChannelTimeoutError):
                total(members[0], 9)
        members[0]._peers._timeout = None
        next_call = begin(total, members[0], 0)
        link, number = members[1]._group.collective[0], (calls + 1).to_bytes(8, "big")
        leaks.eventually(lambda: link.fetch(0.01) or (link.inbox and link.inbox[-1][0] > number))
        for _ in range(calls):
            with pytest.raises(ChannelError):
                total(members[1], 9)
        assert total(members[1], 1) == next_call.result(MAX_WAIT) == 1


@on_kinds(ONE_HOST, TWO_HOSTS)
def test_no_call_gets_another_calls_data_however_the_time_outs_fall(kind):
    def run(member, rank):
        chance, succeeded = random.Random(rank), 0
        for number in range(90):
            time.sleep(chance.choice([0, 0, 0, 0, 0.001, 0.04]))
            member._peers._timeout = chance.choice([0, 0.02, MAX_WAIT]) if number % 3 else MAX_WAIT
            member._peers._brief = min(member._peers._timeout, 0.001)
            try:
                assert total(member, number, (2, LARGE)[number % 5 == 0]) == 4 * number
                succeeded += 1
            except ChannelError as error:
                assert number % 3 and f"after {MAX_WAIT} s" not in str(error), error
        return succeeded

    with kind.group(4) as members:
        assert max(on_each(members, run)) < 90
        assert_usable(members)


def test_ctrl_c_fails_the_collective_for_all_and_the_next_works(kind):
    def interrupt(*_):
        raise KeyboardInterrupt

    def once_waiting(member):
        leaks.eventually(lambda: member._peers.calls)
        os.kill(os.getpid(), signal.SIGUSR1)

    def has_notice(member):
        (link,) = member._group.collective
        link.fetch(0)
        return any(b"!failed" in header for header, _ in link.inbox)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with kind.group(2) as members:
            begin(once_waiting, members[0])
            with pytest.raises(KeyboardInterrupt):
                total(members[0], 9)
            leaks.eventually(partial(has_notice, members[1]))
            with pytest.raises(ChannelError, match="rank 0 gave it up with KeyboardInterrupt"):
                total(members[1], 9)
            assert_usable(members)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@on_kinds(ONE_HOST, TWO_HOSTS)
@pytest.mark.parametrize(("step", "points"), [(1, 1), (2, 10)], ids=["in the core", "strided"])
def test_ctrl_c_at_any_point_of_a_collective_gives_no_wrong_result(kind, step, points):
    with kind.group(2) as (first, second):
        for at in itertools.count():
            array, theirs = np.full(2 * step, at + 1.0)[::step], begin(total, second)
            assert has_heard(first, 1, first._group.collective[0].reader.received + 1)
            was_interrupted = interrupted(partial(first.allreduce, array, array), at)
            if first._peers.calls < second._peers.calls:  # it had not begun
                first.allreduce(array, array)
            error = theirs.exception(MAX_WAIT)
            assert "KeyboardInterrupt" in str(error) if error else theirs.result() == at + 2
            assert_usable([first, second])
            if not was_interrupted:
                break
        assert at > points


def test_ctrl_c_at_any_point_of_a_send_delivers_all_of_it_or_none(kind):
    with kind.group(2) as (first, second):
        for at in itertools.count():
            was_interrupted = interrupted(partial(first.send, np.full(20_000, at), 1), at)
            first.send(np.full(20_000, -1), 1)
            while ((received := second.recv(20_000, int, 0)) != -1).any():
                assert (received == at).all()
            if not was_interrupted:
                break
        assert at > 5


@on_kinds(ONE_HOST)
def test_a_member_that_is_interrupted_as_it_fails_leaves_nobody_waiting(kind):
    def fail():
        with pytest.raises(ChannelClosedError):
            first.send(value, 2)

    value = np.ones(1)
    for at in itertools.count():
        with kind.group(3, {1: MAX_WAIT}) as (first, second, third):
            third.destroy()
            if not interrupted(fail, at, within="why_shut"):
                break
            fail()
            with pytest.raises(ChannelClosedError, match="rank 2"):
                receive(second, 0)
    assert at > 5
