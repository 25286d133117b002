"""GlooCommunicator when members are late, are interrupted, leave or die."""

import gc
import os
import random
import signal
import time

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    GlooCommunicator,
)
from tensorwire.channels.communicators.gloo import group as gloo_group
from tests.support import leaks

from .calls import blocked, receive, total
from .cpu_members import MAX_WAIT, begin, errors_of, on_each
from .gloo_members import (
    LARGE,
    assert_raised,
    assert_usable,
    group,
    group_with_process,
    on_loopback,  # noqa: F401
    unjoined,
)

pytest.importorskip("torch")


def test_a_recv_or_send_that_timed_out_can_be_repeated():
    with group(2, {1: 0.05}) as (first, second):
        unused = np.zeros(1)
        with pytest.raises(ChannelTimeoutError, match="rank 0 to send"):
            second.recv((1,), "f8", 0, lambda *_: unused)
        first.send(np.array([5.0]), 1)
        with pytest.raises(ChannelTimeoutError, match="rank 0 to receive"):
            for sent in range(1000):
                second.send(np.full(50_000, sent), 0)
        second._peers.timeout = None
        assert (receive(second, 0), unused) == (5, 0)
        last = blocked(second.send, np.full(50_000, sent), 0)
        assert [first.recv(50_000, int, 1)[-1] for _ in range(sent + 1)] == list(range(sent + 1))
        last.result(MAX_WAIT)


@pytest.mark.parametrize("count", [2, LARGE])
def test_a_collective_that_timed_out_can_be_repeated_and_nobody_else_notices(count):
    with group(3, {0: 0.02}) as members:
        array, early = np.ones(count), begin(total, members[1], 2, count)
        for _ in range(3):
            with pytest.raises(ChannelTimeoutError, match="2 in collective 1"):
                members[0].allreduce(array, array)
        late = begin(total, members[2], 4, count)
        members[0]._peers.timeout = None
        assert (array == 1).all()
        members[0].allreduce(array, array)
        assert (array == 7).all() and early.result(MAX_WAIT) == late.result(MAX_WAIT) == 7
        assert_usable(members)


@pytest.mark.parametrize("count", [2, LARGE])
def test_collectives_that_were_given_up_fail_for_latecomers(count):
    with group(3, {0: 0.01}) as members:
        for value in (7, 8, 9):
            with pytest.raises(ChannelTimeoutError):
                total(members[0], value, count)
        members[0]._peers.timeout = None
        next_one = begin(total, members[0], 1, count)
        for member in members[1:]:
            leaks.eventually(lambda m=member: m._group.peers[0].latest == 4)
            assert list(member._group.peers[0].pieces) == [(4, 0)]
        for _ in range(3):
            for error in errors_of(members[1:], lambda m, _: total(m, 1, count)):
                assert_raised(error, ChannelError, "gave it up")
        assert on_each(members[1:], lambda m, _: total(m, 1, count)) == [3, 3]
        assert next_one.result(MAX_WAIT) == 3


def test_a_latecomer_does_not_use_the_elements_of_a_call_that_has_timed_out():
    with group(2, {0: 0.01}) as members:
        with pytest.raises(ChannelTimeoutError):
            total(members[0], 9)
        leaks.eventually(lambda: members[1]._group.peers[0].paused)
        late = blocked(total, members[1])
        members[0]._peers.timeout = None
        other = begin(total, members[0], 2)
        assert_raised(late.exception(MAX_WAIT), ChannelError, "rank 0 gave it up")
        assert total(members[1]) == other.result(MAX_WAIT) == 3


def test_repeating_until_it_works_is_right_however_the_time_outs_fall():
    def run(member, rank):
        chance, time_outs = random.Random(rank), 0
        for number in range(100):
            while True:
                time.sleep(chance.choice([0, 0, 0, 0.001, 0.005]))
                member._peers.timeout = chance.choice([0, 0.001, 0.01])
                try:
                    assert total(member, number, (2, 20_000)[number % 3 == 0]) == 4 * number
                    break
                except ChannelTimeoutError:
                    time_outs += 1
        return time_outs

    with group(4) as members:
        assert min(on_each(members, run)) > 0
        assert_usable(members)


def test_ctrl_c_ends_a_wait_and_the_call_can_be_repeated():
    def interrupt(*_):
        raise KeyboardInterrupt

    def once_waiting(member):
        leaks.eventually(lambda: member._group.changed._waiters)
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with group(2) as members:
            for call in (lambda: total(members[0], 0), lambda: receive(members[0], 1)):
                begin(once_waiting, members[0])
                with pytest.raises(KeyboardInterrupt):
                    call()
            members[1].send(np.array([5.0]), 0)
            assert receive(members[0], 1) == 5
            assert_usable(members)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_communicator_that_is_collected_leaves_in_good_order():
    comm_id = GlooCommunicator.generate_communicator_id()
    members = [unjoined(2, comm_id) for _ in range(2)]
    on_each(members, GlooCommunicator.initialize)
    waiting = blocked(receive, members[0], 1)
    members.pop()
    leaks.eventually(lambda: (gc.collect(), waiting.done())[1])
    assert_raised(waiting.exception(), ChannelClosedError, "rank 1")
    members[0].destroy()


def test_a_death_fails_even_those_who_wait_on_the_living():
    with group_with_process(3, 0, "member.send(np.array([5.0]), 1)") as (members, child):
        heard = []
        members[2].on_failure = heard.append
        leaks.eventually(lambda: members[1]._group.peers[0].inbox)
        waiters = [blocked(receive, members[1], 2), blocked(receive, members[2], 1)]
        child.kill()
        errors = [waiter.exception(MAX_WAIT) for waiter in waiters]
        errors += errors_of(members[1:], total)
        for error in (*errors, *leaks.eventually(lambda: heard)):
            assert_raised(error, ChannelBrokenError, "rank 0")
        assert receive(members[1], 0) == 5


#: Stops itself with large messages half sent and half received.
_FREEZE = """if True:
    import signal
    member.recv((1,), "f8", 0)
    member.send(np.ones(1 << 24), 0)
    time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGSTOP)
"""


def _freeze_in_mid_transfer(member, child):
    member.send(np.ones(1), 1)
    member.send(np.ones(1 << 25), 1)
    assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])


def test_a_death_in_the_middle_of_a_transfer_is_noticed():
    with group_with_process(2, 1, _FREEZE) as ((member, _), child):
        _freeze_in_mid_transfer(member, child)
        waiting = blocked(total, member)
        child.kill()
        assert_raised(waiting.exception(MAX_WAIT), ChannelBrokenError, "rank 1")


def test_destroy_needs_no_answer_from_a_frozen_peer(monkeypatch):
    monkeypatch.setattr(gloo_group, "_LINGER_SECONDS", 0.1)
    monkeypatch.setattr(gloo_group, "_SLOWEST_BYTES_PER_SECOND", 1e12)
    with group_with_process(2, 1, _FREEZE) as ((member, _), child):
        _freeze_in_mid_transfer(member, child)
        waiting = blocked(total, member)
        member.destroy()
        assert_raised(waiting.exception(MAX_WAIT), ChannelClosedError, "was destroyed")
        leaks.eventually(lambda: not any("gloo" in name for name in leaks.our_threads()))


def test_a_process_that_exits_with_calls_waiting_delivers_what_it_sent():
    code = """if True:
        import threading
        threading.Thread(target=member.recv, args=((1,), "f8", 0), daemon=True).start()
        never = GlooCommunicator(2)
        threading.Thread(target=never.initialize, args=(0,), daemon=True).start()
        member.send(np.full(1 << 23, 4.0), 0)
        sys.exit()
    """
    with group_with_process(2, 1, code) as ((member, _), child):
        assert child.wait(MAX_WAIT) == 0
        assert (member.recv(1 << 23, "f8", 1) == 4).all()
        with pytest.raises(ChannelBrokenError, match="rank 1 ended without destroying"):
            receive(member, 1)


def test_a_forked_child_is_no_member_and_exits_cleanly():
    code = """if True:
        if not os.fork():
            try:
                member.send(np.ones(1), 0)
            except Exception as error:
                member.destroy()
                print(type(error).__name__, flush=True)
            sys.exit()
        member.send(np.array([float(os.wait()[1])]), 0)
    """
    with group_with_process(2, 1, code) as ((member, _), child):
        assert child.stdout.readline() == "ChannelClosedError\n"
        assert begin(receive, member, 1).result(MAX_WAIT) == 0
