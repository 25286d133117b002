"""Channels within one process: queueing, time-outs, closing, threads, memory and arguments."""

import copy
import gc
import math
import os
import pickle
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelClosedError,
    ChannelTimeoutError,
    SharedMemoryType,
    TorchTensorType,
    wait_any,
)
from tensorwire.channels.transport.shm import memory
from tests.channels.kinds import AllRemote, once_across, public_name, with_room_for
from tests.support import leaks
from tests.support.values import LONG, MB, both_sizes, through


def own_bytes():
    return leaks.shared_bytes([os.getpid()])


@pytest.fixture
def short_idle_time(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_SECONDS", 0.1)


@both_sizes
@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_time_out_uses_nothing_up(kind, size, timeout):
    with with_room_for(kind, 2) as channel:
        for number in range(3):
            with pytest.raises(ChannelTimeoutError, match="nothing was written"):
                channel.read(timeout)
            channel.write(np.full(size, number), once_across(kind, timeout))
            channel.write("second", once_across(kind, timeout))
            with pytest.raises(TimeoutError, match="stayed full"):
                channel.write(np.full(size, -1), timeout)
            assert (channel.read(once_across(kind, timeout)) == number).all()
            assert channel.read(once_across(kind, timeout)) == "second"


def test_a_failed_write_keeps_neither_its_value_nor_its_memory(kind):
    value = np.ones(8 * MB, "u1")
    watched = weakref.ref(value)
    gc.disable()
    try:
        with with_room_for(kind, 1) as channel:
            channel.write(0)
            for _ in range(10):
                with pytest.raises(ChannelTimeoutError):
                    channel.write(value, 0)
            assert own_bytes() < 9 * MB
        del value
        assert watched() is None
    finally:
        gc.enable()


def test_a_full_channel_holds_the_writer_until_there_is_room(kind):
    with ThreadPoolExecutor() as pool, with_room_for(kind, 1) as channel:
        channel.write(1)
        writing = pool.submit(channel.write, 2)
        with pytest.raises(ChannelTimeoutError):
            channel.write(3, 0.05)
        assert not writing.done()
        assert [channel.read(LONG), channel.read(LONG)] == [1, 2]


def test_queued_bytes_are_limited_too(kind):
    value = bytes(memory.QUEUED_BYTES // 8)
    with kind() as channel:
        for _ in range(8):
            channel.write(value, 0)
        with pytest.raises(ChannelTimeoutError):
            channel.write(value, 0)
        channel.read()
        channel.write(value, once_across(kind, 0))


def test_close_wakes_every_waiter(kind):
    with ThreadPoolExecutor() as pool, kind() as empty, with_room_for(kind, 1) as full:
        full.write(0)
        waiters = [pool.submit(empty.read), pool.submit(empty.read), pool.submit(full.write, 1)]
        assert wait_any([empty], 0.05) == []
        empty.close()
        full.close()
        assert [type(waiter.exception(LONG)) for waiter in waiters] == [ChannelClosedError] * 3


@pytest.mark.parametrize("joined", [True, False])
def test_values_are_drained_after_close(kind, joined):
    channel = kind()
    if joined:
        channel.ensure_registered_as_reader()
    channel.write("small")
    channel.write(np.ones(MB))
    channel.close()
    channel.close()
    with pytest.raises(ChannelClosedError):
        channel.write("more")
    small, large = channel
    assert (small, large.sum()) == ("small", MB)
    assert list(channel) == []
    with pytest.raises(ChannelClosedError):
        channel.read(0)


def test_a_channel_that_was_closed_unused_refuses_both_ends(kind):
    channel = kind()
    channel.close()
    for use in (channel.read, lambda: channel.write(1), channel.ensure_registered_as_writer):
        with pytest.raises(ChannelClosedError):
            use()


@pytest.mark.parametrize("reads", [0, 1])
def test_a_closed_channel_that_is_dropped_half_read_is_freed(kind, reads):
    channel = kind()
    for _ in range(2):
        channel.write(bytes(MB))
    channel.close()
    for _ in range(reads):
        channel.read()
    del channel
    leaks.eventually(lambda: own_bytes() == 0)


def test_closing_while_others_join_ends_them_all(kind):
    with ThreadPoolExecutor() as pool:
        for _ in range(100):
            channel = kind()
            reading = pool.submit(list, channel)
            writing = pool.submit(channel.write, 1)
            pool.submit(channel.close).result(LONG)
            assert isinstance(writing.exception(LONG), ChannelClosedError | None)
            assert reading.result(LONG) == ([] if writing.exception() else [1])


def test_threads_share_both_ends(kind):
    def produce(name):
        for number in range(300):
            channel.write((name, number, np.full(20_000 if number % 7 == 0 else 2, number)))

    def consume():
        seen = []
        for name, number, array in channel:
            assert (array == number).all()
            seen.append((name, number))
        return seen

    with ThreadPoolExecutor(6) as pool, with_room_for(kind, 3) as channel:
        consumers = [pool.submit(consume) for _ in range(3)]
        list(pool.map(produce, "abc", timeout=LONG))
        channel.close()
        seen = [consumer.result(LONG) for consumer in consumers]
    everything = [(name, number) for name in "abc" for number in range(300)]
    assert sorted(item for some in seen for item in some) == everything
    for some, name in ((some, name) for some in seen for name in "abc"):
        numbers = [number for sender, number in some if sender == name]
        assert numbers == sorted(numbers)


def test_held_values_never_block_the_channel_and_outlive_it(kind):
    with with_room_for(kind, 1) as channel:
        held = []
        for number in range(200):
            channel.write(np.full(10_000, number), once_across(kind, 0))
            held.append(channel.read(once_across(kind, 0)))
    for number, array in enumerate(held):
        array += 1
        assert (array == number + 1).all()


def test_a_held_value_pins_only_its_own_block(kind):
    with kind() as channel:
        channel.write([np.full(4 * MB, number, "u1") for number in range(5)])
        channel.write(np.ones(8 * MB, "u1"))
        held = channel.read()[2][:10]
    del channel
    leaks.eventually(lambda: own_bytes() < 5 * MB)
    assert held.tolist() == [2] * 10
    del held
    leaks.eventually(lambda: own_bytes() == 0)


@pytest.mark.usefixtures("short_idle_time")
def test_memory_falls_back_after_a_large_message(kind):
    with kind() as channel:
        channel.write(bytes(64 * MB))
        assert own_bytes() >= 64 * MB
        channel.read()
        leaks.eventually(lambda: own_bytes() < MB)


@pytest.mark.usefixtures("short_idle_time")
def test_buffer_size_is_what_stays_ready_and_not_a_limit(kind):
    with kind(typ=SharedMemoryType(buffer_size_bytes=4 * MB)) as channel:
        for size in (4 * MB, 32 * MB):
            channel.write(bytes(size))
            assert len(channel.read()) == size
        ends = 2 if kind is AllRemote else 1
        leaks.eventually(lambda: own_bytes() < ends * 5 * MB)
        assert own_bytes() >= ends * 4 * MB


def test_a_channel_is_one_object_in_a_process_and_can_be_sent(kind):
    with kind(2) as channel:
        assert copy.deepcopy(channel) is pickle.loads(pickle.dumps(channel)) is channel
        assert through([channel])[0] is channel
        assert repr(channel).startswith(f"{public_name(kind)}(num_readers=2")


def test_wait_any_gives_the_ready_sources_in_order_and_consumes_nothing(kind):
    ours, theirs = socket.socketpair()
    with ours, theirs, kind() as first, kind() as second:
        sources = [first, ours, second, ours.fileno()]
        assert wait_any(sources, 0) == wait_any(iter(sources), 0.01) == []
        second.write(1)
        assert wait_any(sources) == wait_any(sources, 0) == [second]
        theirs.send(b"x")
        assert wait_any(sources) == sources[1:]
        assert (second.read(0), ours.recv(1)) == (1, b"x")
        assert wait_any(sources, 0) == []


@pytest.mark.parametrize("event", ["write", "close", "send"])
def test_wait_any_wakes(kind, event):
    ours, theirs = socket.socketpair()
    channels = [kind() for _ in range(6)]
    actions = {
        "write": lambda: channels[5].write(1),
        "close": channels[5].close,
        "send": lambda: theirs.send(b"x"),
    }
    later = threading.Timer(0.1, actions[event])
    with ours, theirs:
        later.start()
        assert wait_any([*channels, ours], LONG) == [ours if event == "send" else channels[5]]
        later.join()
    for channel in channels:
        channel.close()


def test_wait_any_counts_a_channel_that_was_closed_before_joining_as_ready(kind):
    with kind() as idle, kind() as closed:
        closed.close()
        assert wait_any([idle, closed], LONG) == [closed]


def test_wait_any_refuses_bad_sources_without_reading_anything(kind):
    with kind() as channel, open(__file__) as file:
        channel.write("kept")
        channel.close()
        for sources in (channel, file, [channel, "text"], [-1], [True], [None], 3):
            with pytest.raises(TypeError):
                wait_any(sources, 0)
        with pytest.raises(ValueError, match="empty"):
            wait_any([])
        assert (channel.read(), file.tell()) == ("kept", 0)


@pytest.mark.parametrize("count", [0, -1, 1.5, "1", True, None, math.nan, math.inf, 5000])
def test_bad_reader_counts(kind, count):
    with pytest.raises(ValueError, match="num_readers"):
        kind(count)


@pytest.mark.parametrize("typ", ["shm", SharedMemoryType, TorchTensorType()], ids=repr)
def test_bad_types(kind, typ):
    with pytest.raises(TypeError, match="SharedMemoryType"):
        kind(typ=typ)


def test_timeouts_good_and_bad(kind):
    for timeout in (None, -1, math.inf, 1e300, 0, np.float32(5)):
        with kind() as channel:
            channel.write(timeout, timeout)
            assert wait_any([channel], timeout or once_across(kind, 0)) == [channel]
            assert channel.read(timeout) == timeout
    with kind() as channel:
        for bad, error in (
            (-2, ValueError),
            (math.nan, ValueError),
            ("1", TypeError),
            (True, TypeError),
        ):
            for call in (
                channel.read,
                lambda t: channel.write(0, t),
                lambda t: wait_any([channel], t),
            ):
                with pytest.raises(error, match="timeout"):
                    call(bad)
        assert wait_any([channel], 0) == []
