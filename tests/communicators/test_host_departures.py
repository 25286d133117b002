"""Host groups whose members leave, die or are cut off."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelTimeoutError,
    waiting,
)
from tensorwire.channels._native import _core
from tensorwire.channels.communicators.cpu.shared_memory import SharedMemory
from tensorwire.channels.communicators.gloo import bridge as gloo_bridge
from tensorwire.channels.communicators.host import bridge, communicator
from tests.hosts import network
from tests.support import children, leaks

from .members import (
    GLOO,
    LARGE,
    MAX_WAIT,
    ONE_HOST,
    TWO_HOSTS,
    assert_raised,
    assert_usable,
    begin,
    blocked,
    copies,
    destroyed,
    errors_of,
    on_each,
    on_kinds,
    receive,
    total,
    use_plain_hosts,
    where,
)


def test_destroy_fails_local_waiters_and_cascades_to_the_others(kind):
    with kind.group(4) as members:
        waiters = [blocked(receive, members[rank], rank - 1) for rank in (1, 2, 3)]
        members[1].destroy()
        members[1].destroy()
        own, *others = (waiter.exception(MAX_WAIT) for waiter in waiters)
        assert_raised(own, ChannelClosedError, "was destroyed")
        for error in others:
            assert_raised(error, ChannelClosedError, "rank 1 has destroyed")
        for error in errors_of(members, total):
            assert_raised(error, ChannelClosedError, "rank 1")


def test_destroy_releases_a_collective_that_also_waits_for_another(kind):
    with kind.group(3) as members:
        waiter = blocked(total, members[0])
        members[2].destroy()
        assert_raised(waiter.exception(MAX_WAIT), ChannelClosedError, "rank 2")


@pytest.mark.parametrize("count", [2, LARGE])
def test_a_collective_completes_though_those_who_finish_first_leave(kind, count):
    def run(member, _):
        try:
            return total(member, 1, count)
        finally:
            member.destroy()

    for _ in range(5):
        with kind.group(4) as members:
            assert on_each(members, run) == [4] * 4


def test_destroy_at_any_moment_gives_only_its_own_error(kind):
    def run(member, _):
        while True:
            assert total(member, 1, LARGE) == total(member) == 3

    for trial in range(0, 20, 2):
        with kind.group(3) as members:
            running = [begin(run, member, None) for member in members]
            time.sleep(trial**2 / 20_000)
            members[trial % 3].destroy()
            for future in running:
                assert_raised(future.exception(MAX_WAIT), ChannelClosedError, f"rank {trial % 3}")


def test_destroy_releases_a_peer_that_waits_to_send(kind):
    def flood(member):
        while True:
            member.send(np.ones(1), 1)

    with kind.group(2) as (first, second):
        flooding = begin(flood, first)
        writer = first._group.direct[1].writer
        leaks.eventually(lambda: _core.wait((writer,), 0.05) is None)
        second.destroy()
        assert_raised(flooding.exception(MAX_WAIT), ChannelClosedError, "rank 1 has destroyed")


def test_all_that_a_send_accepted_can_be_received_after_a_destroy(kind, monkeypatch):
    monkeypatch.setattr(gloo_bridge, "direct_slots", lambda _: 4)
    with kind.group(2, {0: 0.2}) as (first, second):
        with pytest.raises(ChannelTimeoutError):
            for sent in range(10_000):
                first.send(np.array([float(sent)]), 1)
        first.destroy()
        if first._bridge is not None:  # so the sender could exit, though the receiver is idle
            leaks.eventually(lambda: first._bridge not in bridge._running)
        assert [receive(second, 0)[0] for _ in range(sent)] == list(range(sent))
        with pytest.raises(ChannelClosedError, match="rank 0 has destroyed"):
            receive(second, 0)


def test_a_communicator_that_is_collected_leaves_in_good_order(kind):
    members = copies(kind.unjoined(2), 2)
    on_each(members, kind.join)
    with destroyed(members):
        waiter = blocked(receive, members[0], 1)
        members.pop()
        leaks.eventually(lambda: (gc.collect(), waiter.done())[1])
        assert_raised(waiter.exception(), ChannelClosedError, "rank 1")


def send_two(member, _say):
    member.send(np.full(LARGE, 4.0), 1)
    member.send(np.array([5.0]), 1)


@pytest.mark.parametrize("victim", [0, 3])
def test_a_death_fails_even_those_who_wait_on_the_living(kind, victim):
    with kind.group_with_process(4, victim, send_two) as (members, child):
        heard = []
        members[2].on_failure = heard.append
        held = members[1].recv((LARGE,), "f8", victim)
        leaks.eventually(lambda: members[1]._group.direct[victim].reader.has_message)
        members[3 - victim].destroy()
        waiters = [blocked(receive, members[1], 2), blocked(receive, members[2], 1)]
        child.kill()
        errors = [waiter.exception(MAX_WAIT) for waiter in waiters]
        errors += errors_of(members[1:3], total)
        for error in (*errors, *leaks.eventually(lambda: heard)):
            assert_raised(error, ChannelBrokenError, f"rank {victim}")
        assert receive(members[1], victim) == 5
    assert (held == 4).all()


@on_kinds(ONE_HOST)
def test_a_death_heard_from_a_peer_is_not_replaced_by_an_earlier_departure(kind, monkeypatch):
    def never_reaches_rank_2(self, rank):
        if self._group.rank != 2:
            on_hang_up(self, rank)

    on_hang_up = SharedMemory._on_hang_up
    monkeypatch.setattr(SharedMemory, "_on_hang_up", never_reaches_rank_2)
    with kind.group_with_process(4, 0) as (members, child):
        assert child.hear() == "done"
        members[3].destroy()
        child.kill()
        for call in (lambda: receive(members[2], 1), lambda: total(members[2])):
            assert_raised(begin(call).exception(MAX_WAIT), ChannelBrokenError, "rank 0")


def fork_and_echo(member, say):
    if not os.fork():
        try:
            member.send(np.ones(1), 0)
        except ChannelClosedError:
            member.destroy()
            say(os.getpid())
        time.sleep(MAX_WAIT)
        os._exit(0)
    member.send(receive(member, 0), 0)


def test_a_forked_child_is_no_member_and_does_not_hide_a_death(kind):
    with kind.group_with_process(2, 1, fork_and_echo) as ((member, _), child):
        forked = child.hear()
        assert forked
        try:
            member.send(np.array([5.0]), 1)
            assert receive(member, 1) == 5
            child.kill()
            error = begin(receive, member, 1).exception(MAX_WAIT / 2)
            assert_raised(error, ChannelBrokenError, "rank 1")
        finally:
            os.kill(forked, signal.SIGKILL)


def stop_in_mid_transfer(member, say):
    receive(member, 0)
    member.send(np.ones(1 << 23), 0)
    time.sleep(0.005)
    os.kill(os.getpid(), signal.SIGSTOP)
    say(member.recv(1 << 23, "f8", 0).sum())


def pause_with_large_messages_under_way(member, child):
    member.send(np.ones(1), 1)
    leaks.eventually(lambda: ") T " in Path(f"/proc/{child.pid}/stat").read_text())
    member.send(np.ones(1 << 23), 1)


@on_kinds(TWO_HOSTS, GLOO)
def test_a_death_in_the_middle_of_a_transfer_is_noticed(kind):
    with kind.group_with_process(2, 1, stop_in_mid_transfer) as ((member, _), child):
        pause_with_large_messages_under_way(member, child)
        waiter = blocked(total, member)
        child.kill()
        assert_raised(waiter.exception(MAX_WAIT), ChannelBrokenError, "rank 1")


@on_kinds(TWO_HOSTS, GLOO)
def test_destroy_returns_and_delivers_when_a_paused_peer_goes_on(kind, monkeypatch, caplog):
    monkeypatch.setattr(communicator, "_DESTROY_SECONDS", 0)
    monkeypatch.setattr(bridge, "_EXIT_SECONDS", 0)
    with kind.group_with_process(2, 1, stop_in_mid_transfer) as ((member, _), child):
        pause_with_large_messages_under_way(member, child)
        waiter = blocked(receive_twice, member)
        monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 0.05)
        member.destroy()
        assert_raised(waiter.exception(MAX_WAIT), ChannelClosedError, "was destroyed")
        leaks.eventually(lambda: caplog.text.count("last messages to reach rank 1") > 1)
        os.kill(child.pid, signal.SIGCONT)
        assert child.hear() == 1 << 23
        leaks.eventually(lambda: "tensorwire-bridge" not in leaks.our_threads())


def receive_twice(member):
    for _ in range(2):
        member.recv(1 << 23, "f8", 1)


@on_kinds(TWO_HOSTS, GLOO)
def test_an_exit_stops_waiting_for_a_paused_peer_and_says_so(kind, monkeypatch, caplog):
    monkeypatch.setattr(bridge, "_EXIT_SECONDS", 0.1)
    monkeypatch.setattr(bridge, "_SLOWEST_BYTES_PER_SECOND", 1e12)
    with kind.group_with_process(2, 1, stop_in_mid_transfer) as ((member, _), child):
        pause_with_large_messages_under_way(member, child)
        begin(bridge._deliver_all).result(MAX_WAIT)
    assert "stopped waiting for its last messages to reach rank 1" in caplog.text


_EXITS = """if True:
    import os, pickle, sys, threading
    import numpy as np
    member, never = pickle.load(sys.stdin.buffer)
    member.initialize(1)
    if not os.fork():
        sys.exit()
    threading.Thread(target=member.recv, args=((1,), "f8", 0), daemon=True).start()
    threading.Thread(target=never.initialize, args=(0,), daemon=True).start()
    member.send(np.full(1 << 22, 4.0 + os.wait()[1]), 0)
"""


@pytest.mark.long
@on_kinds(TWO_HOSTS, GLOO)
def test_a_process_that_exits_with_calls_waiting_delivers_what_it_sent(kind, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", "127.0.0.1")
    member, never, heard = kind.unjoined(2), kind.unjoined(2), []
    with subprocess.Popen([sys.executable, "-c", _EXITS], stdin=subprocess.PIPE) as child:
        try:
            with child.stdin:
                pickle.dump((member, never), child.stdin)
            member.on_failure = heard.append
            begin(kind.join, member, 0).result(MAX_WAIT)
            assert child.wait(MAX_WAIT) == 0
            death = leaks.eventually(lambda: heard)[0]
            assert_raised(death, ChannelBrokenError, "rank 1 ended without destroying")
            assert (member.recv(1 << 22, "f8", 1) == 4).all()
            with pytest.raises(ChannelBrokenError, match="rank 1 ended without destroying"):
                receive(member, 1)
        finally:
            child.kill()
            member.destroy()
            never._store.delete(never._comm_id)


def send_and_return(kind, member):
    use_plain_hosts(pytest.MonkeyPatch())
    kind.join(member, 1)
    member.send(np.full(1 << 22, 4.0), 0)


@on_kinds(TWO_HOSTS, GLOO)
def test_a_child_of_multiprocessing_that_returns_delivers_what_it_sent(kind):
    member = kind.unjoined(2)
    child = children.CONTEXT.Process(target=send_and_return, args=(kind, member))
    child.start()
    try:
        begin(kind.join, member, 0).result(MAX_WAIT)
        child.join(MAX_WAIT)
        assert child.exitcode == 0 and (member.recv(1 << 22, "f8", 1) == 4).all()
    finally:
        child.kill()
        child.join()
        child.close()
        member.destroy()


@pytest.fixture(scope="module")
def cables():
    try:
        made = network.Network()
    except network.Unavailable as error:
        pytest.skip(str(error))
    yield made
    made.close()


@contextmanager
def group_on(kind, cables, hosts):
    """Rank 0 is the first to join."""

    def join(member, rank):
        if rank:
            leaks.eventually(lambda: member._store.get(member._comm_id))
        where.address, where.machine = network.ADDRESSES[hosts[rank]], hosts[rank]
        with network.inside(cables.names[hosts[rank]]):
            member.initialize(rank)

    members = copies(kind.unjoined(len(hosts), kind.new_id(peer_timeout=3)), len(hosts))
    with destroyed(members):
        on_each(members, join)
        assert_usable(members)
        yield members


@on_kinds(TWO_HOSTS, GLOO)
def test_a_lost_host_ends_every_wait_though_the_first_to_join_has_left(kind, cables):
    with group_on(kind, cables, ("driver", "one", "two", "two")) as (first, one, two, leaver):
        first.destroy()
        with cables.cut("one", "two"):
            waiters = [begin(receive, one, 2), begin(receive, two, 1)]
            leaver.destroy()
            for waiter in waiters:
                assert_raised(waiter.exception(MAX_WAIT), ChannelBrokenError, "or the connection")
            leaks.eventually(lambda: leaver._bridge not in bridge._running)
