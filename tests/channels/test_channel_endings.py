"""A reader gets all that `write` accepted, or an error, however the channel or a program ends."""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tensorwire.channels import (
    Channel,
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    SharedMemoryType,
    wait_any,
    waiting,
)
from tensorwire.channels.control import listener
from tensorwire.channels.control.connection import Connection
from tensorwire.channels.standalone import creator as creator_module
from tensorwire.channels.standalone import endpoint
from tests.channels.kinds import AllRemote, create, with_room_for
from tests.channels.test_channel_processes import close_and_drop, drain_later, has_left, read_later
from tests.channels.test_channel_races import before_first_call
from tests.channels.test_channel_tcp import pause
from tests.dag.test_interrupts import interrupted
from tests.support import faults, leaks, scripts
from tests.support.children import CONTEXT
from tests.support.values import LONG, MB, both_sizes, drain, join_as_reader, peer, read, write

pytestmark = pytest.mark.usefixtures("on_loopback")


def read_until_broken(channel, match):
    values = []
    with pytest.raises(ChannelBrokenError, match=match):
        values.extend(channel)
    return values


def produce(channel):
    for number in range(4):
        channel.write(np.full(MB, number))


def produce_after_the_main_thread(channel):
    def run():
        threading.main_thread().join()
        produce(channel)

    channel.ensure_registered_as_writer()
    threading.Thread(target=run).start()


@pytest.mark.parametrize("joined", [True, False], ids=["early", "late"])
@pytest.mark.parametrize("target", [produce, produce_after_the_main_thread])
def test_a_child_that_returns_without_closing_delivers_its_values(kind, target, joined):
    with kind() as channel:
        if joined:
            channel.ensure_registered_as_reader()
        child = CONTEXT.Process(target=target, args=(channel,))
        child.start()
        child.join(LONG)
        assert child.exitcode == 0
        child.close()
        values = read_until_broken(channel, "the writer exited without closing")
        assert [array.max() for array in values] == [0, 1, 2, 3]


SCRIPT = """
import multiprocessing, os, sys
from tensorwire import channels

def consume(channel, has_ended):
    os.read(has_ended, 1)
    try:
        for value in channel:
            print(len(value))
    except channels.ChannelBrokenError as error:
        print(error)

shared, remote = channels.Channel(), channels.TcpChannel()
has_ended, ending = os.pipe()
multiprocessing.get_context("fork").Process(
    target=lambda: [consume(channel, has_ended) for channel in (remote, shared)]
).start()
for channel in (shared, remote):
    channel.write(bytes(1 << 20))
os.write(ending, b"!!")
"""


def test_a_script_that_just_ends_serves_its_late_readers_and_lets_them_end(tmp_path):
    printed = scripts.run(scripts.write(tmp_path, SCRIPT), timeout=LONG)
    assert printed == f"{MB}\nthe writer exited without closing the channel\n" * 2


def create_and_produce(kind, pipe, seconds):
    creator_module._EXIT_SECONDS = seconds
    pipe.send(channel := kind())
    channel.write(1)
    channel.close()
    pipe.send("returning")


@pytest.mark.parametrize("in_time", [True, False])
def test_a_creator_whose_program_ends_waits_a_while_for_its_readers(kind, in_time, capfd):
    ours, theirs = CONTEXT.Pipe()
    child = CONTEXT.Process(target=create_and_produce, args=(kind, theirs, LONG * in_time))
    child.start()
    with ours, theirs, ours.recv() as channel:
        ours.recv()
        child.join(0.1 if in_time else LONG)
        if in_time:
            assert list(channel) == [1]
        else:
            assert read_until_broken(channel, "exited before this one joined") == []
            assert "1 reader(s) had not joined" in capfd.readouterr().err
    child.join(LONG)
    child.close()


class Producer:
    def produce(self, channel):
        produce(channel)
        return os.getpid()


@pytest.mark.parametrize("how", ["actor", "task"])
def test_a_ray_worker_that_ends_without_closing_delivers_its_values(local_cluster, how):
    ray = local_cluster
    with AllRemote() as channel:
        if how == "actor":
            pid = ray.get(ray.remote(Producer).remote().produce.remote(channel))
        else:
            task = ray.remote(max_calls=1)(lambda channel: Producer().produce(channel))
            pid = ray.get(task.remote(channel))
        leaks.eventually(lambda: not leaks.descriptors(pid))
        values = read_until_broken(channel, "the writer exited without closing")
        assert [array.max() for array in values] == [0, 1, 2, 3]


def count_accepted(_, held, pickled):
    channel, value = pickle.loads(pickled), bytes(400)
    for count in itertools.count():
        try:
            channel.write(value)
        except ChannelClosedError:
            return count


def test_a_write_that_races_a_close_is_either_read_or_refused(monkeypatch):
    """The pause often finds the writer between its look at the state and its publishing."""
    monkeypatch.setattr(endpoint, "SETTLE_SECONDS", 0)
    with peer(None) as writer:
        for _ in range(20):
            with with_room_for(Channel, 1 << 14) as channel:
                writer.start(count_accepted, pickle.dumps(channel))
                wait_any([channel], LONG)
                pause(writer)
                channel.close()
                received = len(list(channel))
                writer.signal(signal.SIGCONT)
                assert (writer.result(), list(channel)) == (received, [])


def run_without_waiting(coroutine):
    """For one whose value has come already. asyncio's own code is not under test."""
    with suppress(StopIteration):
        coroutine.send(None)
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return stop.value
    raise AssertionError("it had to wait")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@both_sizes
@pytest.mark.parametrize("is_async", [False, True], ids=["read", "read_async"])
def test_ctrl_c_anywhere_in_a_read_leaves_its_value_the_next(kind, size, is_async):
    def read_one():
        seen.append(run_without_waiting(channel.read_async()) if is_async else channel.read())

    async def main():
        for at in itertools.count():
            write(channel, None, np.full(size, at), "next")
            wait_any([channel], LONG)
            was_interrupted = interrupted(read_one, at, anywhere=False)
            if was_interrupted:
                assert wait_any([channel], 0) == [channel]
                read_one()
            assert ((seen.pop() == at).all(), channel.read(LONG)) == (True, "next")
            if not was_interrupted:
                return at

    seen = []
    with kind() as channel:
        assert asyncio.run(main()) > 5


class SignalsWhenLoaded:
    def __reduce__(self):
        return signal_self, ()


def signal_self():
    signal.raise_signal(signal.SIGUSR1)
    return "loaded"


@pytest.mark.parametrize("error", [SystemExit, TimeoutError])
def test_a_signal_handlers_exception_uses_up_neither_a_value_nor_an_iterator(kind, error):
    def handle(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise error

    channel = kind()
    with channel:
        write(channel, None, SignalsWhenLoaded())
    values, before = iter(channel), signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(error):
            next(values)
        assert list(values) == ["loaded"]
    finally:
        signal.signal(signal.SIGUSR1, before)


class StopsWhenLoaded:
    def __reduce__(self):
        return next, (iter(()),)


def test_a_value_that_cannot_be_loaded_raises_once_and_is_not_the_end(kind):
    with kind() as channel:
        write(channel, None, faults.Unloadable(), StopsWhenLoaded(), "last")
    with pytest.raises(ValueError, match="not a number"):
        list(channel)
    with pytest.raises(ChannelError, match="could not be loaded"):
        list(channel)
    assert list(channel) == ["last"]


def test_an_async_iterator_goes_on_after_a_cancellation(kind):
    async def main():
        values = aiter(channel)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(values), 0.01)
        channel.write(1)
        return await anext(values, "the end")

    with kind() as channel:
        assert asyncio.run(main()) == 1


def fail_inside(channel, held):
    with suppress(RuntimeError), channel:
        raise RuntimeError("no more \0\ud800 data" + "!" * 5000)


@pytest.mark.parametrize("who", ["creator", "writer", "reader", "bystander"])
def test_an_exception_that_leaves_the_block_is_named_after_the_values(kind, who):
    with kind(3) as channel, ExitStack() as stack:
        names = ("writer", "reader", "bystander", "early", "late")
        peers = {name: stack.enter_context(peer(channel)) for name in names}
        peers["writer"](write, 1, 2)
        assert [peers["reader"](read), peers["early"](read)] == [1, 1]
        fail_inside(channel, None) if who == "creator" else peers[who](fail_inside)
        assert [peers["early"](read), peers["late"](read), peers["late"](read)] == [2, 1, 2]
        for name, *call in (("early", drain), ("late", drain), ("writer", write, 3)):
            with pytest.raises(ChannelBrokenError, match="with RuntimeError: no more"):
                peers[name](*call)


def test_a_remote_readers_exception_reaches_the_writer_without_the_creator():
    with peer(None) as creator, creator(create, AllRemote) as channel, peer(channel) as reader:
        channel.write(1)
        assert reader(read) == 1
        creator.kill()
        reader(fail_inside)
        with pytest.raises(ChannelBrokenError, match="reader 1 of 1"):
            write(channel, None, *range(1000))


@pytest.mark.parametrize("error", [SystemExit(), SystemExit(0), GeneratorExit()], ids=repr)
def test_leaving_the_block_on_purpose_is_a_close(error):
    with pytest.raises(type(error)), Channel() as channel:
        channel.write(1)
        raise error
    assert list(channel) == [1]


def write_and_give_up(_, held):
    creator_module._LATE_READER_SECONDS = 0
    held["channel"].write(1)
    close_and_drop(_, held)


def fail_and_drop(_, held):
    fail_inside(held.pop("channel"), held)


@pytest.mark.parametrize(
    ("leave", "words"), [(write_and_give_up, "discarded"), (fail_and_drop, "no more")]
)
def test_a_reader_that_comes_after_the_creator_has_left_hears_the_bad_news(kind, leave, words):
    with peer(None) as creator, creator(create, kind) as channel:
        creator(leave)
        leaks.eventually(has_left(creator))
        assert read_until_broken(channel, words) == []


def write_and_close(channel, held):
    with channel:
        channel.write(1)


def test_a_writers_own_close_does_not_hide_that_its_values_died_with_the_creator(kind):
    with peer(None) as creator, creator(create, kind) as channel:
        write_and_close(channel, None)
        creator.kill()
        assert read_until_broken(channel, "exited before this one joined") == []


def read_one_and_close(_, held, pickled):
    with pickle.loads(pickled) as channel:
        return channel.read(LONG)


def test_a_reader_that_dropped_unread_values_does_not_find_a_clean_end_later(kind):
    with peer(None) as reader, kind() as channel:
        write(channel, None, 1, 2)
        assert reader(read_one_and_close, pickle.dumps(channel)) == 1
        leaks.eventually(has_left(reader))
        with pytest.raises(ChannelBrokenError, match="before it had read all"):
            reader(read_later, pickle.dumps(channel))


def test_a_death_while_a_joining_writers_descriptors_are_queued_is_not_a_close(monkeypatch):
    def flush_after_the_death(connection):
        monkeypatch.setattr(Connection, "_flush", flush)
        doomed.kill()
        creator._reactor.call_later(0.1, connection._flush)

    flush = Connection._flush
    with Channel() as channel, peer(channel) as doomed, peer(channel) as writer:
        (creator,) = channel._endpoints
        doomed(join_as_reader)
        monkeypatch.setattr(Connection, "_flush", flush_after_the_death)
        with pytest.raises(ChannelBrokenError, match="reader 1 of 1 exited"):
            writer(write, 1)


def test_a_joiner_that_a_crowd_pushes_out_tries_again(monkeypatch):
    def push_out():
        with socket.socket(socket.AF_UNIX) as other:
            other.connect(f"\0{channel._origin.name}")
            other.recv(1)

    monkeypatch.setattr(listener, "_MAX_PENDING", 1)
    with Channel() as channel:
        channel.write(1)
        before_first_call(monkeypatch, listener, "_exchange_proofs", push_out)
        assert channel.read(LONG) == 1


def test_a_wait_for_a_peer_that_has_not_joined_is_logged(kind, monkeypatch, caplog):
    def logged():
        return {record.getMessage().partition(" s for ")[2] for record in caplog.records}

    with kind() as unwritten, kind(3, SharedMemoryType(num_shm_buffers=1)) as full, kind() as idle:
        monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 1e-9)
        unwritten.ensure_registered_as_reader()
        full.write(1)
        idle.write(1)
        assert full.read(LONG) == 1
        leaks.eventually(lambda: logged() >= {"the writer to join.", "2 reader(s) to join."})
    assert "1 reader(s) to join." not in logged()


def test_a_channel_that_no_other_process_has_is_freed_when_it_is_dropped(kind):
    before = leaks.our_kinds()
    with faults.no_collections():
        for reads in range(3):
            channel = kind()
            write(channel, None, 1, bytes(MB))
            for _ in range(reads):
                channel.read(LONG)
        del channel
        leaks.eventually(lambda: not leaks.our_kinds() - before and not leaks.our_threads())


def test_a_channel_that_was_passed_on_stays_open_when_it_is_dropped(kind):
    with peer(None) as reader:
        channel = kind()
        channel.write(1)
        pickled = pickle.dumps(channel)
        del channel
        assert reader(read_later, pickled) == 1
        with pickle.loads(pickled) as channel:
            channel.write(2)
        assert reader(drain_later, pickled) == [2]
