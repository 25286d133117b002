"""How the ranks of a group find each other: on one host by an id, and between hosts by a store."""

import os
import signal
import socket
import threading
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelTimeoutError,
)
from tensorwire.channels.closing import CloseReason
from tensorwire.channels.control.descriptors import Descriptor
from tensorwire.channels.control.group import Rendezvous, is_group_id, new_group_id
from tensorwire.channels.control.rendezvous import NetworkConfig
from tensorwire.channels.errors import MismatchError
from tensorwire.channels.platform import Host, current_host
from tensorwire.channels.platform.store import FileStore
from tests.communicators.members import MAX_WAIT, begin
from tests.support import children
from tests.support.leaks import descriptors, eventually

LOOPBACK = NetworkConfig("127.0.0.1")


class Members:
    """Makes the members of one group."""

    def __init__(self, has_store):
        self.id, self.made = new_group_id(), []
        self.store = FileStore(self.id) if has_store else None

    def __call__(self, rank, size, **options):
        member = Rendezvous(self.id, rank, size, store=self.store, network=LOOPBACK, **options)
        self.made.append(member)
        return member

    def formed(self, size):
        members = [self(rank, size) for rank in range(size)]
        joining = [waiting(member) for member in members[:-1]]
        assert results([*joining, begin(members[-1].gather)]) == [[None] * size] * size
        return members

    @contextmanager
    def process(self, rank, size, **options):
        """A member that has come, in a process that the test may harm."""
        has_come = children.CONTEXT.Event()
        arguments = self.id, self.store, rank, size, options, has_come
        child = children.CONTEXT.Process(target=run_member, args=arguments)
        child.start()
        try:
            assert has_come.wait(MAX_WAIT)
            yield child
        finally:
            child.kill()
            child.join()
            child.close()


def run_member(group_id, store, rank, size, options, has_come):
    lingers = options.pop("lingers", False)
    member = Rendezvous(group_id, rank, size, store=store, **{"network": LOOPBACK} | options)
    joining = waiting(member)
    has_come.set()
    joining.result()
    if lingers:
        member.close(linger=True)
    threading.Event().wait()


@pytest.fixture(params=["one host", pytest.param("store", marks=pytest.mark.long), "tcp"])
def members(request, monkeypatch):
    if request.param == "tcp":  # each look at the placement finds another machine
        here, host = Host().placement(), type(current_host())
        monkeypatch.setattr(host, "placement", lambda _: replace(here, machine=new_group_id()))
    made = Members(request.param != "one host")
    yield made
    for member in made.made:
        member.close()
    assert made.store is None or not os.path.exists(made.store.path)


def waiting(member, value=None):
    joining = begin(member.gather, value)
    eventually(lambda: member._connection or joining.done())
    return joining


def results(futures):
    return [future.result(MAX_WAIT) for future in futures]


def one_error(futures, kind):
    errors = [future.exception(MAX_WAIT) for future in futures]
    assert [type(error) for error in errors] == [kind] * len(errors)
    (message,) = set(map(str, errors))
    return message


def test_gathers_give_every_value_by_rank_whoever_leads(members):
    def run(member):
        return [member.gather([member.rank, number]) for number in range(3)]

    group = [members(rank, 8) for rank in range(8)]
    expected = [[[rank, number] for rank in range(8)] for number in range(3)]
    assert results([begin(run, member) for member in group]) == [expected] * 8
    assert len({member.leader for member in group}) == 1
    assert sum(member.is_leader for member in group) == 1


def test_a_large_value_arrives_though_the_leader_closes_at_once(members):
    leader, other, value = members(0, 2), members(1, 2), bytes(4 << 20)
    first = waiting(leader, value)
    first.add_done_callback(lambda _: leader.close())
    assert other.gather() == first.result(MAX_WAIT) == [value, None]


def test_a_group_of_one_opens_nothing(members):
    before = descriptors()
    assert members(0, 1).gather("alone") == ["alone"]
    assert set(descriptors()) <= set(before)


def test_a_port_is_open_only_with_a_store_and_only_while_the_group_forms(members):
    leader = members(0, 2)
    joining = waiting(leader)
    address = leader._coordinator._leader.address
    assert (address.endpoint is None) == (members.store is None)
    results([joining, begin(members(1, 2).gather)])
    with socket.socket(socket.AF_UNIX) as sock, pytest.raises(ConnectionRefusedError):
        sock.connect(f"\0{address.credentials.name}")
    assert not leader._coordinator._leader._listeners


@pytest.mark.parametrize("hurried", [1, 3])
def test_a_time_out_names_the_missing_to_all(members, hurried):
    group = {rank: members(rank, 4, timeout=0.01, is_named=True) for rank in (3, 1)}
    joining = [waiting(member) for member in group.values()]
    assert not wait(joining, 0.1).done
    group[hurried].start_clock()
    message = one_error(joining, ChannelTimeoutError)
    assert f"rank {hurried} timed out after 0.01 s, waiting for ranks 0, 2 to join" in message


def test_a_later_gather_times_out_too(members):
    first, second = members.formed(2)
    first.timeout = 0.01
    with pytest.raises(ChannelTimeoutError, match="waiting for rank 1"):
        first.gather()
    with pytest.raises(ChannelTimeoutError, match="rank 0 timed out"):
        second.gather()


def test_different_world_sizes_fail_all(members):
    joining = [waiting(members(1, 3)), waiting(members(2, 3)), begin(members(0, 2).gather)]
    assert one_error(joining, MismatchError) == "rank 0 has a world size of 2, and rank 1 of 3"


def test_a_second_member_of_one_rank_is_refused_and_the_group_forms(members):
    first = waiting(members(0, 2), "first")
    with pytest.raises(MismatchError, match="two members have joined as rank 0"):
        members(0, 2).gather("second")
    assert results([first, begin(members(1, 2).gather)]) == [["first", None]] * 2


def test_in_a_named_group_a_second_member_of_one_rank_fails_all(members):
    joining = [waiting(members(rank, 3, is_named=True)) for rank in (0, 1, 1)]
    assert one_error(joining, MismatchError) == "two members have joined as rank 1"


@pytest.mark.parametrize("quitter", [0, 1])
def test_a_member_that_is_cancelled_fails_the_others(members, quitter):
    stops = [threading.Event(), threading.Event()]
    joining = [waiting(members(rank, 3, is_cancelled=stops[rank].is_set)) for rank in (0, 1)]
    stops[quitter].set()
    assert "was stopped" in one_error([joining.pop(quitter)], ChannelClosedError)
    assert f"rank {quitter} could not join" in one_error(joining, ChannelBrokenError)


@pytest.mark.parametrize("leads", [False, True])
def test_a_death_fails_those_who_wait(members, leads):
    joining = [] if leads else [waiting(members(0, 4))]
    with members.process(1, 4):
        joining += [waiting(members(2, 4))]
    assert "the process of rank 1 has ended" in one_error(joining, ChannelBrokenError)


@pytest.mark.parametrize("leads", [False, True])
@pytest.mark.parametrize("dies", [False, True])
def test_in_a_named_group_one_that_goes_early_can_be_replaced(members, leads, dies):
    def join(rank):
        return waiting(members(rank, 4, is_named=True), rank)

    joining = [] if leads else [join(0)]
    if dies:
        with members.process(1, 4, is_named=True):
            joining += [join(2)]
    else:
        gone, leaver = join(1), members.made[-1]
        joining += [join(2)]
        leaver.close()
        one_error([gone], ChannelClosedError)
    joining += [join(rank) for rank in ((0, 1, 3) if leads else (1, 3))]
    assert results(joining) == [[0, 1, 2, 3]] * 4


def test_a_dead_leader_does_not_block_the_id(members):
    with members.process(0, 4):
        pass
    joining = [begin(members(rank, 4).gather, rank) for rank in range(4)]
    assert results(joining) == [[0, 1, 2, 3]] * 4


def test_of_two_leaders_the_one_in_the_store_remains():
    members = Members(has_store=True)
    first, second = members(0, 3), members(1, 3)
    joining = [waiting(first), waiting(second)]
    elsewhere = Members(has_store=True)
    rival = elsewhere(2, 3)
    joining += [waiting(rival)]
    members.store.set(members.id, elsewhere.store.get(elsewhere.id))
    assert results(joining) == [[None] * 3] * 3
    assert first.leader == second.leader == 2
    members.store.delete(members.id)
    for member in (first, second, rival):
        member.close()


def test_a_paused_leader_does_not_put_off_the_time_out(members):
    with members.process(0, 2) as leader:
        pause(leader.pid)
        with pytest.raises(ChannelTimeoutError, match="the leader of its group to answer"):
            members(1, 2, timeout=0.1).gather()
    if members.store is not None:
        members.store.delete(members.id)


def pause(pid):
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/stat"))
    eventually(lambda: all(") T " in each.read_text() for each in threads))


def test_in_a_named_group_a_leader_that_does_not_answer_is_replaced_and_then_follows():
    members = Members(has_store=True)
    hasty = NetworkConfig("127.0.0.1", peer_timeout=0.1)
    with members.process(0, 2, is_named=True, network=hasty) as leader:
        pause(leader.pid)
        joining = waiting(member := members(1, 2, is_named=True), "second")
        os.kill(leader.pid, signal.SIGCONT)
        assert joining.result(MAX_WAIT) == [None, "second"] and member.is_leader
        member.close()


def test_departures_are_heard_from_the_first_and_after_the_leader_has_closed(members):
    leader, early, late, last = members.formed(4)
    heard = []
    leader.close()
    eventually(lambda: last._departures)
    last.watch(lambda rank, reason: heard.append((rank, reason.is_clean, reason.message)))
    early.close(CloseReason.broken("no memory"))
    eventually(lambda: len(heard) == 2)
    assert heard == [(0, True, "rank 0 has left its group"), (1, False, "no memory")]
    with pytest.raises(ChannelClosedError, match="rank 0 has left"):
        late.gather()


@pytest.mark.parametrize("leads", [False, True])
@pytest.mark.parametrize("lingers", [False, True])
def test_the_end_of_a_process_is_heard(members, leads, lingers):
    member, heard = members(0, 2), []
    joining = None if leads else waiting(member)
    with members.process(1, 2, lingers=lingers):
        (joining or begin(member.gather)).result(MAX_WAIT)
        member.watch(lambda rank, reason: heard.append((rank, reason.error_type)))
        eventually(lambda: len(heard) == lingers and not (members.store and members.store.keys()))
    eventually(lambda: len(heard) > lingers)
    assert heard == [(1, ChannelClosedError)] * lingers + [(1, ChannelBrokenError)]


def test_members_that_linger_let_go_when_the_last_has_closed(members):
    group = members.formed(3)
    for member in group:
        member.close(linger=True)
    eventually(lambda: all(member._connection.closed for member in group))


def test_ids_are_told_from_other_values():
    assert is_group_id(new_group_id())
    assert not any(map(is_group_id, ("name", b"bytes", 5, new_group_id()[:-2])))


def test_the_leader_shares_descriptors_with_the_members_on_its_host(members):
    def run(member):
        received = member.share(given.__getitem__ if member.is_leader else None)
        return received, [os.eventfd_read(each.fileno()) for each in received]

    group = members.formed(3)
    given = [[Descriptor.opened(os.eventfd, 1 + rank) for _ in range(210)] for rank in range(3)]
    outcomes = results([begin(run, member) for member in group])
    for member, (received, counts) in zip(group, outcomes, strict=True):
        is_local = member._connection.socket.family == socket.AF_UNIX
        assert counts == [1 + member.rank] * 210 * is_local
        for descriptor in (*received, *given[member.rank]):
            descriptor.close()
