"""Ctrl-C at every point of a Gloo member's calls."""

import itertools

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError, ChannelTimeoutError

from .calls import receive, total
from .cpu_members import MAX_WAIT, begin
from .gloo_members import LARGE, assert_usable, group, on_loopback  # noqa: F401
from .interrupts import interrupted

pytest.importorskip("torch")


def until(member, has_come):
    peers = member._group.peers.values()
    assert member._group.changed.wait_for(lambda: all(map(has_come, peers)), MAX_WAIT)


@pytest.mark.parametrize("call", [total, lambda member: receive(member, 1)])
def test_an_interrupted_wait_holds_no_lock(call):
    def wait_in_vain():
        with pytest.raises(ChannelTimeoutError):
            call(first)

    with group(2, {0: 0.001}) as (first, second):
        for at in itertools.count():
            if not interrupted(wait_in_vain, at):
                break
            second.send(np.array([float(at)]), 0)
            first._peers.timeout = MAX_WAIT
            assert begin(receive, first, 1).result(MAX_WAIT) == at
            first._peers.timeout = 0.001


@pytest.mark.parametrize(("size", "count", "stride"), [(2, 2, 1), (3, LARGE // 8, 1), (2, 2, 2)])
def test_an_allreduce_in_place_can_be_repeated_wherever_it_is_interrupted(size, count, stride):
    with group(size, {0: MAX_WAIT}) as (first, *others):
        for at in itertools.count():
            array = np.full(count * stride, at + 1.0)[::stride]
            theirs = [begin(total, member, 1, count) for member in others]
            # With nothing to wait for, each round passes the same points.
            until(first, lambda peer: peer.pieces)
            was_interrupted = interrupted(lambda a=array: first.allreduce(a, a), at)
            if was_interrupted:
                first.allreduce(array, array)
            assert (array == at + size).all()
            assert [future.result(MAX_WAIT) for future in theirs] == [at + size] * (size - 1)
            if not was_interrupted:
                break
        assert_usable([first, *others])


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


OVERLAPS = {
    "read-only": (lambda member, x: member.allreduce(read_only(x), x), [2, 4, 6, 8]),
    "broadcast": (lambda member, x: member.broadcast(x[:3], x[1:], 0), [1, 1, 2, 3]),
    "allgather": (lambda member, x: member.allgather(x[2:], x), [3, 4, 3, 4]),
}


@pytest.mark.parametrize(("call", "result"), OVERLAPS.values(), ids=OVERLAPS)
def test_any_collective_that_overwrites_its_source_can_be_repeated(call, result):
    with group(2, {0: MAX_WAIT}) as (first, second):
        for at in itertools.count():
            array, theirs = np.arange(1.0, 5), begin(call, second, np.arange(1.0, 5))
            until(first, lambda peer: peer.pieces)
            if was_interrupted := interrupted(lambda a=array: call(first, a), at):
                call(first, array)
            theirs.result(MAX_WAIT)
            assert array.tolist() == result
            if not was_interrupted:
                break


def test_a_member_that_is_interrupted_as_it_fails_leaves_nobody_waiting():
    def fail():
        with pytest.raises(ChannelClosedError):
            first.send(value, 2)

    value = np.ones(1)
    for at in itertools.count():
        with group(3, {1: MAX_WAIT}) as (first, second, third):
            third.destroy()
            until(first, lambda peer: peer.rank == 1 or peer.cause)
            if not interrupted(fail, at, within="_check_present"):
                break
            fail()
            with pytest.raises(ChannelClosedError, match="rank 2"):
                receive(second, 0)


@pytest.mark.parametrize("allocator", [None, lambda *_: np.zeros(1)])
def test_an_interrupted_recv_loses_no_message(allocator):
    with group(2, {0: MAX_WAIT}) as (first, second):
        for at in itertools.count():
            for value in (at, -1):
                second.send(np.array([float(value)]), 0)
            until(first, lambda peer: len(peer.inbox) == 2)
            if not interrupted(lambda: first.recv((1,), "f8", 1, allocator), at):
                break
            assert (receive(first, 1), receive(first, 1)) == (at, -1)
