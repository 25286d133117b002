"""Restarts, pauses and broken connections, each at the moment when it does most harm."""

import os
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest

from tensorwire.channels import ChannelBrokenError, VersionGoneError
from tensorwire.channels.weights import boards, fetcher, member, origin, publishing, transfers
from tests.hosts.rig import DRIVER, ONE, TWO
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually

from .rig import copies_in_memory, is_equal, model, reset_connection, sharded


def end(channel, *processes):
    pids = {process.pid for process in processes}
    for process in processes:
        process.kill()
    eventually(lambda: not any(w.is_alive for w in channel.status().writers if w.pid in pids))


def _set(_, module, name, value):
    setattr(import_module(f"tensorwire.channels.weights.{module}"), name, value)


def test_a_restarted_job_is_not_paired_with_what_the_last_one_left(new_channel, new_process, on):
    channel, old = new_channel(2), [new_process(), new_process()]
    for rank, writer in enumerate(old):
        writer.call("publish", channel, 1, 0, rank=rank)
    old[1].call("publish", channel, 77, 0, rank=1)
    end(channel, *old)
    for rank, writer in enumerate(on[DRIVER]):
        assert channel.status().versions == (1,)
        writer.call("publish", channel, 2, 0, rank=rank, version=2)
    assert is_equal(channel.read(version=2)[1], model(2))


def test_each_part_can_come_from_a_process_that_then_exits(new_channel, new_process):
    channel = new_channel(2)
    for step, rank in ((1, 0), (1, 1), (2, 0), (2, 1)):
        (writer := new_process()).call("publish", channel, step, 0, rank=rank, version=step)
        end(channel, writer)
    assert is_equal(channel.read(version=2, timeout=0)[1], model(2))


def test_a_publish_that_is_interrupted_at_its_end_ends_the_count(new_channel, monkeypatch):
    channel, ask = new_channel(2), member.Member.ask

    def interrupted(self, slow, kind, *args, **options):
        result = yield from ask(self, slow, kind, *args, **options)
        if kind == origin.FILLED:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(member.Member, "ask", interrupted)
        channel.publish(model(1), rank=0)
    with pytest.raises(ValueError, match=r"last publish failed.* reached version 1"):
        channel.publish(model(1), rank=0)
    assert [channel.publish(model(2), rank=0, version=2), channel.publish(model(3), rank=0)] == [
        2,
        3,
    ]


def _fail_to_publish(_, channel):
    def failing(moves):
        view = next(iter(moves)).stored
        raise RuntimeError(f"cannot fill {view.shape}")

    publishing.to_segment = failing
    with pytest.raises(RuntimeError) as raised:
        channel.publish(model(4))
    channel.status()
    eventually(lambda: copies_in_memory() <= 1)
    return "".join(
        traceback.TracebackException.from_exception(raised.value, capture_locals=True).format()
    )


@pytest.mark.parametrize("earlier", [1, 3], ids=["fresh", "reused"])
def test_the_traceback_of_a_publish_holds_no_memory_and_is_safe_to_print(
    new_channel, new_process, earlier
):
    channel, writer = new_channel(keep=1), new_process()
    for step in range(earlier):
        writer.call("publish", channel, step)
    assert "view = array([[0, 0" in writer.run(_fail_to_publish, channel)


def _die_once_it_is_written(_, channel, coordinator):
    def write(moves):
        pause.__enter__()
        return to_segment(moves)

    def send(self, request):
        sending(self, request)
        if request.message[0] == origin.FILLED:
            signal.raise_signal(signal.SIGKILL)

    to_segment, publishing.to_segment = publishing.to_segment, write
    pause = stopped(coordinator)
    sending, member.Member._send = member.Member._send, send
    channel.publish(model(2))


def test_a_version_that_dies_with_its_writer_evicts_nothing(new_process):
    creator, writer = new_process(), new_process()
    with creator.call("create", keep=1) as channel:
        writer.call("publish", channel, 1)
        with pytest.raises(EOFError):
            writer.run(_die_once_it_is_written, channel, creator.pid)
        writer.process.join()
        os.kill(creator.pid, signal.SIGCONT)
        eventually(lambda: not channel.status().writers[0].is_alive)
        assert is_equal(channel.read()[1], model(1))


def _publish_across_a_reset(_, channel):
    def write(moves):
        publishing.to_segment = to_segment
        reset_connection(None, channel)
        return to_segment(moves)

    to_segment, publishing.to_segment = publishing.to_segment, write
    return channel.publish(model(1))


def test_a_publish_that_a_reset_has_undone_says_so(new_channel, on):
    channel, writer = new_channel(), on[ONE][0]
    with pytest.raises(ChannelBrokenError, match="publish it again"):
        writer.run(_publish_across_a_reset, channel)
    assert writer.call("publish", channel, 1) == on[DRIVER][0].call("load", channel) == 1


def _load_from_a_backlog(peer, channel):
    """It takes each board slowly, as a busy interpreter would."""
    published, from_wire = threading.Event(), boards.Board.from_wire

    def slowly(*args):
        published.wait(MAX_WAIT)
        time.sleep(0.05)
        return from_wire(*args)

    boards.Board.from_wire = slowly
    peer.go = lambda: published.set() or peer.load(channel, timeout=0)


def test_a_reader_that_is_several_boards_behind_loads_the_newest(new_channel, new_process):
    channel, reader = new_channel(keep=8), new_process()
    channel.publish(model(1))
    assert reader.call("load", channel) == 1
    channel.status()
    reader.run(_load_from_a_backlog, channel)
    for step in range(2, 6):
        channel.publish(model(step))
    assert reader.call("go") == 5


def test_a_paused_creator_does_not_stop_loads_on_other_hosts(new_process):
    creator, reader = new_process(), new_process(ONE)
    with creator.call("create") as channel:
        channel.publish(model(1))
        assert reader.call("load", channel) == 1
        reader.run(_set, "loading", "_PATIENCE_SECONDS", 0.05)
        with ThreadPoolExecutor(1) as thread, stopped(creator.pid):
            assert thread.submit(reader.call, "load", channel, timeout=None).result(20) == 1


def _cut_off(peer, channel):
    def unreachable(*_):
        raise ConnectionError("no route")

    connect, member.connect = member.connect, unreachable
    peer.kept.append(channel)
    joined = channel._joined()
    joined.soon(lambda: joined._connection.socket.shutdown(2))
    with pytest.raises(ChannelBrokenError, match="no route"):
        channel.read(newer_than=1)
    member.connect = connect


def test_a_process_joins_again_after_the_creator_was_out_of_reach(new_channel, on):
    channel, reader = new_channel(), on[ONE][0]
    channel.publish(model(1))
    assert reader.call("load", channel) == 1
    reader.run(_cut_off, channel)
    channel.publish(model(2))
    eventually(lambda: reader.call("load", channel) == 2, 20)


def _fail_fetches(_, failures, seconds):
    """Each fetch takes this long, and a reader's patience is 0.2 s."""
    fetch, left = transfers.Client.fetch, iter(range(failures))

    def failing(*args):
        time.sleep(seconds)
        if next(left, None) is not None:
            raise ConnectionError("no route")
        fetch(*args)

    transfers.Client.fetch, fetcher._GIVE_UP_SECONDS = failing, 0.2 - 3


def test_readers_that_fail_to_fetch_in_turns_still_give_up(new_channel, new_process):
    channel, readers = new_channel(peer_timeout=3), [new_process(ONE), new_process(ONE)]
    for reader in readers:
        reader.run(_fail_fetches, 10**6, 0.05)
        reader.call("load", channel, timeout=0)
    channel.publish(model(1))
    with ThreadPoolExecutor(2) as threads:
        for load in [threads.submit(one.call, "load", channel, timeout=20) for one in readers]:
            assert isinstance(load.exception(), ChannelBrokenError)


@pytest.mark.long
def test_one_failure_before_a_slow_fetch_is_no_error(new_channel, new_process):
    channel, reader = new_channel(peer_timeout=3), new_process(ONE)
    reader.run(_fail_fetches, 1, 0.4)
    channel.publish(model(1))
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(reader.call, "load", channel)
        eventually(lambda: channel.status() and load.done())  # each wakes the load
        assert load.result() == 1


def _load_without_threads(peer, channel):
    def refusing(call):
        raise RuntimeError("can't start new thread")

    start, fetcher._start = fetcher._start, refusing
    try:
        with pytest.raises(ChannelBrokenError, match="can't start new thread"):
            peer.load(channel, timeout=20)
    finally:
        fetcher._start = start


def test_a_reader_that_can_start_no_thread_says_so_and_recovers(new_channel, on):
    channel, reader = new_channel(), on[ONE][0]
    channel.publish(model(1))
    reader.run(_load_without_threads, channel)
    channel.publish(model(2))
    eventually(lambda: channel.status().readers[0].arrived == 2)
    assert reader.call("load", channel) == 2


def test_what_is_left_of_a_version_can_be_loaded(new_channel, new_process, on):
    channel, lost, reader = new_channel(2), new_process(ONE), on[TWO][0]
    lost.call("publish", channel, 1, 0, rank=0)
    channel.publish(sharded(model(1), 0, 1), rank=1)
    end(channel, lost)
    with pytest.raises(VersionGoneError, match="version 1 is lost"):
        reader.call("load", channel, 0, 0)
    assert reader.call("load", channel, 0, 1, timeout=20) == 1


def _plan_late(_):
    plan = fetcher.Fetcher._plan
    fetcher.Fetcher._plan = lambda *args: time.sleep(0.005) or plan(*args)


def test_polling_for_an_older_version_has_it_fetched(new_channel, new_process):
    channel, reader = new_channel(), new_process(ONE)
    reader.run(_plan_late)
    channel.publish(model(1)), channel.publish(model(2))
    assert reader.call("load", channel) == 2
    assert eventually(lambda: reader.call("load", channel, version=1, timeout=0), 10) == 1


def _end_program(_, channel):
    joined = channel._joined()
    joined.run(publishing.wait_for_readers(joined))
    os._exit(0)


def test_a_writer_that_ends_first_waits_for_the_version_to_be_completed(new_channel, new_process):
    channel, first, target = new_channel(2), new_process(ONE), model(0)
    assert channel.load(target, timeout=0) is None
    first.call("publish", channel, 1, 0, rank=0)
    first.run(_set, "publishing", "_EXIT_SECONDS", MAX_WAIT)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(first.run, _end_program, channel)
        first.process.join(0.3)
        channel.publish(sharded(model(1), 0, 1), rank=1)
    assert channel.load(target) == 1 and is_equal(target, model(1))


def _pause_when_it_comes(_):
    transfers._receive = lambda *_: signal.raise_signal(signal.SIGSTOP)


@pytest.mark.long
def test_a_reader_that_is_paused_in_a_transfer_does_not_keep_a_writer_from_ending(
    new_channel, new_process
):
    channel, writer, reader = new_channel(), new_process(ONE), new_process(TWO)
    shapes = {"w": (4_000_000,)}  # more than the sockets hold
    reader.run(_pause_when_it_comes)
    reader.call("load", channel, shapes=shapes, timeout=0)
    writer.call("publish", channel, 1, shapes=shapes)
    eventually(lambda: ") T " in Path(f"/proc/{reader.pid}/stat").read_text())
    writer.run(_set, "publishing", "_EXIT_SECONDS", 1)
    with ThreadPoolExecutor(1) as thread:
        ending = thread.submit(writer.run, _end_program, channel)
        try:
            assert isinstance(ending.exception(transfers.STALL_SECONDS / 2), EOFError)
        finally:
            reader.kill()
