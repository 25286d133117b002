"""Ctrl-C at every point of a Gloo member's calls."""

import gc
import itertools
import sys

import numpy as np
import pytest

from tensorwire.channels import ChannelTimeoutError

from .calls import receive, total
from .cpu_members import PATIENCE, begin
from .gloo_members import LARGE, assert_usable, group, on_loopback  # noqa: F401

pytest.importorskip("torch")


def interrupted(action, at):
    """Raises KeyboardInterrupt where a signal's handler could: as the `at`-th function is
    entered, or a built-in one returns. Gives whether it got that far."""
    counter = itertools.count()

    def on_event(frame, event, _arg):
        is_finalizer = frame.f_code.co_name == "__del__"
        if event in ("call", "c_return") and not is_finalizer and next(counter) == at:
            raise KeyboardInterrupt

    gc.disable()  # finalizers would swallow it
    try:
        sys.setprofile(on_event)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def until(member, has_come):
    peers = member._group.peers.values()
    assert member._group.changed.wait_for(lambda: all(map(has_come, peers)), PATIENCE)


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
            first._peers.timeout = PATIENCE
            assert begin(receive, first, 1).result(PATIENCE) == at
            first._peers.timeout = 0.001


@pytest.mark.parametrize(("size", "count", "stride"), [(2, 2, 1), (3, LARGE // 8, 1), (2, 2, 2)])
def test_an_allreduce_in_place_can_be_repeated_wherever_it_is_interrupted(size, count, stride):
    with group(size, {0: PATIENCE}) as (first, *others):
        for at in itertools.count():
            array = np.full(count * stride, at + 1.0)[::stride]
            theirs = [begin(total, member, 1, count) for member in others]
            # With nothing to wait for, each round passes the same points.
            until(first, lambda peer: peer.pieces)
            was_interrupted = interrupted(lambda a=array: first.allreduce(a, a), at)
            if was_interrupted:
                first.allreduce(array, array)
            assert (array == at + size).all()
            assert [future.result(PATIENCE) for future in theirs] == [at + size] * (size - 1)
            if not was_interrupted:
                break
        assert_usable([first, *others])


@pytest.mark.parametrize("allocator", [None, lambda *_: np.zeros(1)])
def test_an_interrupted_recv_loses_no_message(allocator):
    with group(2, {0: PATIENCE}) as (first, second):
        for at in itertools.count():
            for value in (at, -1):
                second.send(np.array([float(value)]), 0)
            until(first, lambda peer: len(peer.inbox) == 2)
            if not interrupted(lambda: first.recv((1,), "f8", 1, allocator), at):
                break
            assert (receive(first, 1), receive(first, 1)) == (at, -1)
