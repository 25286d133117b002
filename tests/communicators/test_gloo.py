"""What only GlooCommunicator does."""

import itertools
import multiprocessing
import os
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelError,
    ChannelTimeoutError,
    GlooCommunicator,
)
from tensorwire.channels.communicators.gloo import communicator
from tensorwire.channels.platform.store import open_store
from tensorwire.channels.testing.conformance import check_communicator, conformance_checks
from tests.support import children, leaks, scripts

from .members import (
    GLOO,
    LARGE,
    MAX_WAIT,
    assert_raised,
    begin,
    copies,
    errors_of,
    has_heard,
    listening,
    on_each,
    on_kinds,
    total,
)

pytest.importorskip("torch")


@pytest.mark.long
@pytest.mark.parametrize("world_size", [2, 3])
def test_it_conforms_for_torch_and_numpy(world_size, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_ADDRESS", "127.0.0.1")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: children.CONTEXT)
    passed = check_communicator(
        GlooCommunicator, world_size=world_size, libraries=("torch", "numpy"), peer_death=True
    )
    assert passed == list(conformance_checks())


@on_kinds(GLOO)
def test_a_collective_that_fails_part_way_leaves_its_buffer_alone_and_can_be_repeated(
    kind, monkeypatch
):
    def times_out_in_the_second_round(*arguments):
        if next(rounds) == 1:
            raise ChannelTimeoutError("rank 1 timed out")
        return swap(*arguments)

    arrays = np.ones((2, 1 << 20))
    with kind.group(2) as members:
        rounds, swap = itertools.count(), members[1]._peers.swap
        monkeypatch.setattr(members[1]._peers, "swap", times_out_in_the_second_round)
        for error in errors_of(members, lambda m, rank: m.allreduce(arrays[rank], arrays[rank])):
            assert_raised(error, ChannelTimeoutError, "rank 1 timed out")
        assert (arrays == 1).all()
        on_each(members, lambda member, rank: member.allreduce(arrays[rank], arrays[rank]))
        assert (arrays == 2).all()


@on_kinds(GLOO)
def test_a_repeat_is_never_paired_with_the_next_call_of_a_peer_that_completed(kind, monkeypatch):
    def times_out_once_the_peer_has_finished(*arguments):
        swap(*arguments)
        assert theirs.result(MAX_WAIT) == 2
        raise ChannelTimeoutError("rank 0 timed out")

    with kind.group(2) as members:
        theirs, swap = begin(total, members[1]), members[0]._peers.swap
        with monkeypatch.context() as patch, pytest.raises(ChannelTimeoutError):
            patch.setattr(members[0]._peers, "swap", times_out_once_the_peer_has_finished)
            total(members[0])
        for failures in (1, 2):
            for error in errors_of(members, total):
                assert_raised(error, ValueError, f"after {failures} that failed")


@on_kinds(GLOO)
def test_repeating_until_it_works_is_right_or_refused_however_the_time_outs_fall(kind):
    def run(member, rank):
        chance, time_outs = random.Random(rank), 0
        for number in range(30):
            array = np.full((2, 20_000)[number % 3 == 0], number)
            while True:
                time.sleep(chance.choice([0, 0, 0.001, 0.05]))
                try:
                    member.allreduce(array, array)
                    break
                except ChannelTimeoutError:
                    time_outs += 1
                except (ValueError, ChannelError):
                    member.destroy()
                    return time_outs
            assert (array == 3 * number).all()
        member.destroy()
        return time_outs

    with kind.group(3, dict.fromkeys(range(3), 0.03)) as members:
        assert any(on_each(members, run))


@on_kinds(GLOO)
def test_a_repeat_is_never_paired_with_the_next_call_of_a_peer_that_went_on(kind):
    with kind.group(2, {0: 0.05}) as members:
        with pytest.raises(ChannelTimeoutError):
            total(members[0], 1)
        assert has_heard(members[1], 0, 2)
        with pytest.raises(ChannelTimeoutError):
            total(members[1], 1)
        members[0]._peers._timeout = None
        for error in errors_of(members, lambda member, rank: total(member, 1 + rank)):
            assert_raised(error, ValueError, "as a repeat")


@on_kinds(GLOO)
def test_a_repeat_never_reduces_a_result_that_was_written_already(kind, monkeypatch):
    def interrupt_then_repeat(member, rank):
        array = arrays[rank]
        with pytest.raises(KeyboardInterrupt):
            member.allreduce(array, array)
        assert (array == 2).all()
        member.allreduce(array, np.empty(2))

    def finish(output):
        if any(output._array is array for array in arrays):
            raise KeyboardInterrupt

    arrays = list(np.ones((2, 2)))
    monkeypatch.setattr(communicator.Output, "finish", finish)
    with kind.group(2) as members:
        for error in errors_of(members, interrupt_then_repeat):
            assert_raised(error, ValueError, "was cut short as it wrote a result")


@on_kinds(GLOO)
def test_an_unknown_interface_is_named(kind, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    for error in errors_of(copies(kind.unjoined(2), 2), kind.join):
        assert_raised(error, ChannelError, "cannot listen on interface absent0")


class DiesOnceItHasAnAddress(GlooCommunicator):
    def _connect(self, group, rendezvous):
        def gather(value):
            values = real_gather(value)
            if isinstance(value, bytes):
                os.kill(os.getpid(), signal.SIGKILL)
            return values

        real_gather, rendezvous.gather = rendezvous.gather, gather
        super()._connect(group, rendezvous)


@on_kinds(GLOO)
def test_a_member_that_is_killed_as_gloo_connects_fails_its_peer(kind, monkeypatch):
    monkeypatch.setattr(communicator, "_CONNECT_SECONDS", 0.3)
    member = kind.unjoined(2)
    doomed = DiesOnceItHasAnAddress(2, member._comm_id, store=member._store)
    joining = begin(kind.join, member, 0)
    leaks.eventually(lambda: member._store.get(member._comm_id))  # it leads, so it hears all
    with kind.process(doomed, 1):
        error = joining.exception(MAX_WAIT)
    # Gloo chooses who calls whom, and a dying process can still be called.
    assert isinstance(error, ChannelBrokenError)
    assert re.search("cannot connect to its peers on 127.0.0.1|rank 1 has ended", str(error))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="generate_communicator_id"):
        GlooCommunicator(2, 7, 0)
    with pytest.raises(ValueError, match="same comm_id"):
        GlooCommunicator(2, rank=0)
    with pytest.raises(TypeError, match="store must have"):
        GlooCommunicator(2, store="here")


@on_kinds(GLOO)
def test_no_socket_or_native_thread_outlives_the_group(kind):
    def held():
        names = (leaks._read(path) for path in Path("/proc/self/task").glob("*/comm"))
        return listening(), sum("gloo" in name for name in names)

    before = leaks.eventually(lambda: not held()[1] and held())
    with kind.group(3) as members:
        assert on_each(members, lambda member, _: total(member, 1, LARGE)) == [3] * 3
        assert len(held()[0] - before[0]) == 3 and held()[1]
    leaks.eventually(lambda: held() == before)


@pytest.mark.long
def test_torch_is_needed_only_to_join():
    program = """if True:
        import sys
        from tensorwire.channels import GlooCommunicator
        member = GlooCommunicator(2)
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            member.check_usable()
        except ImportError as error:
            print(error)
    """
    assert "GlooCommunicator needs torch" in scripts.run("-c", program)


def test_the_users_own_group_and_environment_are_left_alone():
    program = """if True:
        import os, torch, torch.distributed as dist
        from tests.communicators.members import GLOO, assert_usable
        os.environ["TENSORWIRE_ADDRESS"] = "127.0.0.1"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        before = dict(os.environ)
        with GLOO.group(2) as members:
            assert not dist.is_initialized() and dict(os.environ) == before
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            assert_usable(members)
        with GLOO.group(2) as members:
            assert_usable(members)
        dist.all_reduce(value := torch.ones(1))
        print(value.item(), dist.get_world_size())
        dist.destroy_process_group()
    """
    assert scripts.run_forked(program).split()[-2:] == ["1.0", "1"]


def test_actors_meet_in_rays_store_and_listen_on_the_nodes_address(local_cluster):
    ray = local_cluster

    @ray.remote(num_cpus=0)
    class Member:
        def join(self, communicator, rank):
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
            before = listening()
            self.communicator = communicator
            communicator.initialize(rank)
            return listening() - before

        def total(self, value):
            return total(self.communicator, value)

    actors = [Member.remote() for _ in range(2)]
    communicator = GlooCommunicator(2, actors)
    store = open_store(communicator._comm_id)
    first = actors[0].join.remote(communicator, 0)
    leaks.eventually(lambda: store.get(communicator._comm_id))
    opened = ray.get([first, actors[1].join.remote(communicator, 1)], timeout=MAX_WAIT)
    address = np.array(ray.util.get_node_ip_address().split(".")[::-1], "u1").tobytes().hex()
    assert [[name.split(":")[0] for name in each] for each in opened] == [[address.upper()]] * 2
    assert ray.get([actor.total.remote(2) for actor in actors], timeout=MAX_WAIT) == [4, 4]
    assert store.get(communicator._comm_id) is None
    for actor in actors:
        ray.kill(actor)
