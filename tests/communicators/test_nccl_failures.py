"""Errors, time-outs and the abort. The mock records any use of a freed handle as a violation,
which fails the test."""

import gc
import itertools
import random
import threading
import time
from concurrent import futures
from functools import partial
from unittest import mock

import pytest

from tensorwire.channels import ChannelBrokenError, ChannelClosedError, waiting
from tensorwire.channels.communicators.builtin import abandoned
from tensorwire.channels.communicators.nccl import events as nccl_events
from tensorwire.channels.communicators.nccl import handle as nccl_handle
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.platform.reduce_op import ReduceOp

from .interrupts import interrupted
from .members import begin
from .simulated_pair import MAX_WAIT, on_both, pair, until  # noqa: F401


def receive(me, communicator):
    return begin(communicator.recv, (1,), me.torch.float32, me.peer)


def leave_unfinished(me, communicator):
    me.faults.hold_streams = True
    x = me.torch.ones(1, device="sim")
    communicator.allreduce(x, x, ReduceOp.SUM)
    return x


def frees(me):
    return [call.name for call in me.calls("abort", "destroy")]


@on_both
def test_an_error_between_calls_aborts_and_fails_later_calls(me):
    communicator = me.join(size=1)
    x = leave_unfinished(me, communicator)
    me.faults.async_error = 6
    until(lambda: frees(me))
    assert "REMOTE_ERROR" in me.logged[0] and "undefined" in me.logged[1]
    communicator.destroy()
    with pytest.raises(ChannelBrokenError, match="REMOTE_ERROR") as caught:
        communicator.allreduce(x, x, ReduceOp.SUM)
    assert caught.value.__cause__.status == 6
    assert frees(me) == ["abort"]


def fails_between_calls_after_ctrl_c(me, at):
    communicator, freed = me.join(size=1), len(frees(me))
    handle = communicator._handle
    until(lambda: handle._is_idle and handle._wakeup._waiters and not handle._wakeup.is_set())
    was_interrupted = interrupted(handle.borrowed("a call").__enter__, at, within="_wake_watchdog")
    leave_unfinished(me, communicator)
    me.faults.async_error = 6
    until(lambda: len(frees(me)) > freed)
    me.faults.async_error = None
    return was_interrupted


@on_both
def test_errors_are_still_polled_wherever_ctrl_c_has_cut_the_watchers_waking_short(me):
    points = itertools.takewhile(partial(fails_between_calls_after_ctrl_c, me), itertools.count())
    assert list(points)


@on_both
def test_an_error_releases_a_call_that_is_inside_nccl(me):
    communicator = me.join()
    if me.rank == 0:
        received = receive(me, communicator)
        until(lambda: me.calls("recv"))
        me.faults.async_error = 2
        with pytest.raises(ChannelBrokenError, match="SYSTEM_ERROR"):
            received.result(MAX_WAIT)


@on_both
def test_a_thread_that_is_connecting_is_released_before_the_abort(me):
    """Its peer never comes, as if it had died unseen. An abort under the thread is a violation."""
    communicator = me.join()
    if me.rank == 0:
        received = receive(me, communicator)
        until(lambda: me.calls("recv"))
        with mock.patch.object(nccl_handle, "LEAVE_POLLS", 1):
            communicator.destroy()
        with pytest.raises(ChannelClosedError):
            received.result(MAX_WAIT)
        assert [call.name for call in me.calls("revoke", "abort")] == ["revoke", "abort"]


@on_both
def test_a_status_that_cupy_does_not_know_is_a_failure_too(me):
    communicator = me.join(size=1)
    communicator._handle._raw.allReduce = mock.Mock(side_effect=KeyError(8))
    with pytest.raises(ChannelBrokenError, match="allreduce raised KeyError: 8"):
        leave_unfinished(me, communicator)


@pytest.mark.parametrize("ending", ["error", "destroy", "timeout"])
@on_both
def test_recv_never_returns_an_unfinished_buffer(me, ending):
    """The abort completes the event that recv polls."""
    communicator = me.join()
    if me.rank == 1:
        communicator.send(me.tensor([1]), 0)
        return
    me.faults.hold_streams = True
    received = receive(me, communicator)
    until(lambda: communicator._handle.pending)
    if ending == "error":
        me.faults.async_error = 6
    elif ending == "timeout":
        communicator._handle._timeout = 0.05
    else:
        with mock.patch.object(nccl_handle, "DRAIN_SECONDS", 0.05):
            communicator.destroy()
    with pytest.raises(ChannelClosedError if ending == "destroy" else ChannelBrokenError):
        received.result(MAX_WAIT)


@on_both
def test_recv_looks_again_after_its_event(me):
    handle = me.join(size=1)._handle

    def aborted_meanwhile():
        handle.fail("a peer died")
        return True

    with pytest.raises(ChannelBrokenError, match="a peer died"):
        handle.wait(nccl_handle.Work("recv", 0, aborted_meanwhile))


@on_both
def test_the_timeout_ends_a_wait_for_a_silent_peer(me):
    communicator = me.join()
    communicator._handle._timeout = 0.1  # only now, since it would limit joining too
    if me.rank == 0:
        with pytest.raises(ChannelBrokenError, match=r"rank 1 did not finish within 0\.1 s"):
            receive(me, communicator).result(MAX_WAIT)


@on_both
def test_with_on_failure_the_abort_waits_for_destroy(me):
    communicator, reports = me.join(size=1), []
    communicator.on_failure = reports.append
    x = leave_unfinished(me, communicator)
    me.faults.async_error = 6
    until(lambda: reports)
    with pytest.raises(ChannelBrokenError, match="REMOTE_ERROR"):
        communicator.allreduce(x, x, ReduceOp.SUM)
    time.sleep(0.3)
    assert not frees(me) and not me.sim.current_stream().query()
    communicator.destroy()
    assert frees(me) == ["abort"]
    assert [type(report) for report in reports] == [ChannelBrokenError]


@pytest.mark.parametrize("raises", [False, True])
@on_both
def test_on_failure_may_destroy_or_raise(me, raises):
    communicator = me.join(size=1)
    communicator.on_failure = lambda _: 1 / 0 if raises else communicator.destroy()
    leave_unfinished(me, communicator)
    me.faults.async_error = 6
    until(lambda: frees(me))
    communicator.destroy()
    assert not any("unusable" in line for line in me.logged)


@on_both
def test_an_idle_communicator_is_not_polled(me):
    communicator, x = me.join(size=1), me.tensor([1])
    raw = communicator._handle._raw
    raw.check_async_error = polls = mock.Mock()
    leave_unfinished(me, communicator)
    until(lambda: polls.call_count > 2)
    me.faults.release()
    communicator.allreduce(x, x, ReduceOp.SUM)
    until(lambda: communicator._handle._is_idle and not communicator._handle.pending)
    before = polls.call_count
    time.sleep(0.2)
    assert polls.call_count == before


@on_both
def test_destroy_lets_enqueued_work_finish(me):
    communicator = me.join(size=1)
    leave_unfinished(me, communicator)
    with mock.patch.multiple(nccl_handle, DRAIN_SECONDS=MAX_WAIT, CLOSE_SECONDS=MAX_WAIT):
        destroyed = begin(communicator.destroy)
        with pytest.raises(futures.TimeoutError):
            destroyed.result(0.3)
        assert not frees(me)
        me.faults.release()
        destroyed.result(MAX_WAIT)
    assert frees(me) == ["abort"] and not me.logged


@on_both
def test_destroy_does_not_wait_for_ever_and_warns(me):
    communicator = me.join(size=1)
    leave_unfinished(me, communicator)
    with mock.patch.object(nccl_handle, "DRAIN_SECONDS", 0.1):
        communicator.destroy()
    assert frees(me) == ["abort"]
    assert "unfinished work (allreduce)" in me.logged[0]


@on_both
def test_destroy_gives_a_thread_inside_nccl_time_to_leave(me):
    communicator = me.join(size=1)
    me.faults.stick()
    call = begin(leave_unfinished, me, communicator)
    until(lambda: me.faults.stuck)
    with mock.patch.multiple(nccl_handle, LEAVE_POLLS=10**6, CLOSE_SECONDS=MAX_WAIT):
        destroyed = begin(communicator.destroy)
        until(lambda: communicator._handle._close_reason)
        time.sleep(0.2)
        assert not frees(me)
        me.faults.release()
        destroyed.result(MAX_WAIT)
    with pytest.raises(ChannelClosedError):
        call.result(MAX_WAIT)


@on_both
def test_a_thread_stuck_inside_nccl_is_reported_and_left_alone(me):
    communicator, other = me.join(size=1), me.join(size=1)
    me.faults.stick()
    call = begin(leave_unfinished, me, communicator)
    until(lambda: me.faults.stuck)
    with mock.patch.multiple(nccl_handle, LEAVE_POLLS=1, CLOSE_SECONDS=0.3):
        communicator.destroy()
        communicator.destroy()
    assert sum("unusable for NCCL" in line for line in me.logged) == 1
    assert not frees(me)
    for attempt in (NcclCommunicator.check_usable, lambda: leave_unfinished(me, other)):
        with pytest.raises(ChannelBrokenError, match="stuck inside allreduce"):
            attempt()
    me.faults.release()
    with pytest.raises(ChannelClosedError):
        call.result(MAX_WAIT)
    NcclCommunicator.check_usable()


@on_both
def test_neither_destroy_nor_the_collector_waits_for_a_stuck_abort(me):
    destroyed = me.join(size=1)
    me.join(size=1)
    me.faults.stick("abort", "destroy")
    me.communicators.pop()
    gc.collect()
    until(lambda: me.faults.stuck == 1)
    with mock.patch.object(nccl_handle, "CLOSE_SECONDS", 0.3):
        destroyed.destroy()
    until(lambda: me.faults.stuck == 2)
    assert frees(me) == ["abort", "abort"]
    assert "still inside NCCL's abort" in me.logged[0]


@on_both
def test_destroy_races_with_calls_and_with_itself(me):
    pauses = random.Random(me.rank)

    def keep_calling(communicator):
        x = me.torch.zeros(1, device="sim")
        while True:
            communicator.allreduce(x, x, ReduceOp.SUM)

    with mock.patch.object(nccl_handle, "LINGER_SECONDS", 0):
        for _ in range(30):
            communicator = me.join(size=1)
            caller = begin(keep_calling, communicator)
            time.sleep(pauses.random() / 100)
            for destroyed in [begin(communicator.destroy) for _ in range(3)]:
                destroyed.result(MAX_WAIT)
            with pytest.raises(ChannelClosedError):
                caller.result(MAX_WAIT)
    assert frees(me) == ["abort"] * 30


@pytest.mark.parametrize("ending", ["error", "destroy", "timeout"])
@on_both
def test_a_query_that_blocks_until_the_abort_does_not_prevent_it(me, ending):
    """As when another thread is loading a kernel, and so waits for NCCL's to end."""
    communicator, asked = me.join(size=1), threading.Event()

    def blocked_query():
        asked.set()
        until(lambda: frees(me))
        return True

    with mock.patch.object(nccl_events, "ANSWER_SECONDS", 0.01):
        communicator._handle.track("send", blocked_query, None)
        assert asked.wait(MAX_WAIT)
        if ending == "error":
            me.faults.async_error = 6
        elif ending == "timeout":
            communicator._handle._timeout = 0.01
        else:
            with mock.patch.object(nccl_handle, "DRAIN_SECONDS", 0.05):
                communicator.destroy()
        until(lambda: frees(me))
    assert "unfinished work (send)" in me.logged[-1]


@on_both
def test_the_abort_waits_for_a_poll_in_progress(me):
    communicator = me.join(size=1)
    handle, entered, resume = communicator._handle, threading.Event(), threading.Event()
    handle._raw.check_async_error = lambda: (entered.set(), resume.wait(MAX_WAIT))
    poll = begin(handle._poll)
    assert entered.wait(MAX_WAIT)
    handle.close_later()
    time.sleep(0.3)
    assert not frees(me)
    resume.set()
    poll.result(MAX_WAIT)
    until(lambda: frees(me))


@pytest.mark.parametrize("ending", ["abandoned", "destroy", "timeout"])
@on_both
def test_joining_can_be_given_up(me, ending):
    comm_id, unwanted = me.next_id()[:-1] + bytes([me.rank + 1]), threading.Event()
    communicator = NcclCommunicator(1, comm_id, timeout=0.1 if ending == "timeout" else None)
    me.faults.stick("init")
    with mock.patch.object(waiting, "FIRST_WARNING_SECONDS", 0.001):
        joined = begin(lambda: (abandoned.set(unwanted), communicator.initialize(0)))
        until(lambda: me.faults.stuck and "for the other members to join" in str(me.logged))
    {"abandoned": unwanted.set, "destroy": communicator.destroy, "timeout": int}[ending]()
    with pytest.raises(ChannelBrokenError if ending == "timeout" else ChannelClosedError):
        joined.result(MAX_WAIT)
    me.faults.release()
    until(lambda: frees(me) == ["abort"])


@on_both
def test_a_failure_to_join_has_its_cause(me):
    with pytest.raises(ChannelBrokenError, match=r"could not join.*INVALID_ARGUMENT"):
        NcclCommunicator(1, b"too short", 0)
