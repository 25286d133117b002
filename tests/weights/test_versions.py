"""Which versions exist, which one a reader gets, and what they cost in memory."""

import asyncio
import gc
import itertools
import os
import pickle
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelTimeoutError,
    VersionGoneError,
    WeightChannel,
)
from tensorwire.channels.transport.shm import memory
from tensorwire.channels.weights import member, publishing
from tests.hosts.rig import DRIVER
from tests.support import leaks
from tests.support.actors import MAX_WAIT
from tests.support.faults import in_a_child, no_collections, stopped
from tests.support.leaks import eventually

from .rig import copies_in_memory, is_equal, model, sharded


def publish(channel, rank, step, **options):
    return channel.publish(sharded(model(step), 0, rank), rank=rank, **options)


def load(channel, **options):
    version = channel.load(target := model(-1), **options)
    assert is_equal(target, model(-1 if version is None else version))
    return version


def test_a_version_exists_once_all_writers_have_published_it(new_channel):
    channel = new_channel(2)
    assert publish(channel, 1, 1) == 1
    assert load(channel, timeout=0) is channel.read(timeout=0) is None
    assert channel.status().pending == {1: (0,)}
    with pytest.raises(
        ChannelTimeoutError, match="a first version, and rank 0 has never published"
    ):
        load(channel, timeout=0.01)
    assert publish(channel, 0, 1) == load(channel, timeout=0) == 1
    assert (
        load(channel, newer_than=1, timeout=0) is load(channel, newer_than=1, timeout=0.01) is None
    )


def test_a_reader_gets_the_newest_or_the_one_that_it_names(new_channel):
    channel = new_channel(keep=2)
    for step in (0, 10, 30):
        assert channel.publish(model(step), version=torch.tensor(step)) == step
    assert [load(channel), load(channel, version=10), load(channel, newer_than=0)] == [30, 10, 30]
    for gone in (0, 20):
        with pytest.raises(VersionGoneError, match=f"version {gone} is gone.* now holds 10, 30"):
            load(channel, version=gone)
    with pytest.raises(ValueError, match="version 30 exists and the numbers must rise"):
        channel.publish(model(30), version=30)
    with ThreadPoolExecutor(2) as threads:
        waits = [
            threads.submit(load, channel, **one) for one in ({"version": 31}, {"newer_than": 30})
        ]
        assert channel.publish(model(31)) == 31
        assert [wait.result(MAX_WAIT) for wait in waits] == [31, 31]


def test_a_writer_that_runs_ahead_neither_waits_nor_fills_the_memory(new_channel):
    channel = new_channel(2, keep=2)
    assert [publish(channel, 0, step) for step in range(1, 21)] == list(range(1, 21))
    assert list(channel.status().pending) == [1, 19, 20] and copies_in_memory() <= 2
    assert [publish(channel, 1, step) for step in range(1, 21)] == list(range(1, 21))
    assert channel.status().versions == (19, 20) and load(channel, version=19) == 19


def test_a_writer_that_is_always_behind_still_completes_versions(new_channel):
    channel, seen = new_channel(2, keep=1), set()
    for step in range(1, 30):
        publish(channel, 0, step)
        if step > 5:
            publish(channel, 1, step - 5)
            seen.add(load(channel, timeout=0))
    assert len(seen) >= 4


def test_a_version_that_one_writer_passes_over_is_dropped(new_channel):
    channel = new_channel(2)
    publish(channel, 0, 1, version=1), publish(channel, 1, 2, version=2)
    assert channel.status().pending == {2: (0,)}


def test_a_restarted_writer_must_give_the_version(new_channel, new_process):
    channel, first, second = new_channel(2), new_process(), new_process()
    for step in (1, 2):
        first.call("publish", channel, step, 0, rank=1)
    publish(channel, 0, 1)
    with pytest.raises(
        ValueError, match=f"pid {first.pid} .* has published version 2 as that rank"
    ):
        second.call("publish", channel, 2, 0, rank=1, version=2)
    first.kill()
    eventually(lambda: not channel.status().writers[1].is_alive)
    assert load(channel) == second.call("load", channel) == 1
    with pytest.raises(ChannelTimeoutError, match=rf"rank 1 \(pid {first.pid} .*has exited"):
        load(channel, version=2, timeout=0.01)
    with pytest.raises(ValueError, match="rank 1 must give version="):
        second.call("publish", channel, 2, 0, rank=1)
    second.call("publish", channel, 2, 0, rank=1, version=2)
    assert second.call("publish", channel, 3, 0, rank=1) == 3
    assert [publish(channel, 0, 2), load(channel), publish(channel, 0, 3), load(channel)] == [
        2,
        2,
        3,
        3,
    ]


def _publish_and_die(_, channel, step):
    def die(moves):
        next(iter(moves)).stored[...] = 0
        os.kill(os.getpid(), signal.SIGKILL)

    publishing.to_segment = die
    channel.publish(model(step))


def test_a_writer_that_dies_while_it_writes_leaves_the_last_whole_version(new_channel, new_process):
    channel, writer = new_channel(keep=1), new_process()
    for step in (1, 2, 3):
        writer.call("publish", channel, step)
    with pytest.raises(EOFError):
        writer.run(_publish_and_die, channel, 4)
    assert new_process().call("load", channel) == 3
    eventually(lambda: copies_in_memory() == 1)
    assert channel.publish(model(4), version=4) == load(channel) == 4


def test_after_a_publish_fails_its_writer_must_give_the_version(new_channel, monkeypatch):
    channel = new_channel(2)
    with (
        monkeypatch.context() as patch,
        pytest.raises(MemoryError, match="a version of the weights"),
    ):
        patch.setattr(memory, "_headrooms", lambda: [(1000, "the test's limit")])
        publish(channel, 0, 1)
    with pytest.raises(ValueError, match="its last publish failed"):
        publish(channel, 0, 2)
    assert publish(channel, 0, 1, version=1) == publish(channel, 1, 1) == load(channel) == 1


def test_memory_is_the_kept_versions_one_more_and_those_that_reads_hold(new_channel, on):
    channel, (reader, _) = new_channel(keep=2), on[DRIVER]
    for step in range(1, 10):
        channel.publish(model(step))
        assert reader.call("load", channel) == step
        assert copies_in_memory() == min(step, 3)
    reader.call("hold", channel)
    for step in range(10, 20):
        channel.publish(model(step))
    assert copies_in_memory() == 4
    reader.call("forget")
    eventually(lambda: copies_in_memory() == 3)
    channel.close()
    assert copies_in_memory() == 0
    for use in (channel.status, channel.read, lambda: reader.call("load", channel)):
        with pytest.raises(ChannelClosedError):
            use()


def test_readers_share_one_copy(new_channel, new_process):
    channel, readers = new_channel(), [new_process() for _ in range(8)]
    channel.publish(model(1))
    assert [reader.call("hold", channel) for reader in readers] == [1] * 8
    assert copies_in_memory() == 1
    for reader in readers:
        with open(f"/proc/{reader.pid}/smaps") as file:
            mapped = [one for one in file.read().split("/memfd:")[1:] if "weights" in one[:20]]
        copied = [int(one.partition("Anonymous:")[2].split()[0]) for one in mapped]
        assert copied == [0]


def test_paused_and_dead_readers_hold_up_nothing(new_channel, new_process):
    channel, paused, dead = new_channel(keep=1), new_process(), new_process()
    channel.publish(model(1))
    assert paused.call("load", channel) == dead.call("hold", channel) == 1
    dead.kill()
    with stopped(paused.pid):
        for step in range(2, 30):
            channel.publish(model(step))
        assert copies_in_memory() == 2
        assert [(one.pid, one.loaded) for one in channel.status().readers] in (
            [(paused.pid, 1)],
            [(paused.pid, None)],
        )
    assert paused.call("load", channel, newer_than=1, timeout=0) == 29


def test_status_says_how_far_each_process_has_come(new_channel, on):
    channel, (early, late) = new_channel(), on[DRIVER]
    for step, reader in ((1, early), (2, late)):
        channel.publish(model(step))
        reader.call("load", channel)
    status = late.run(_status, channel)
    assert {one.pid: one.loaded for one in status.readers} == {early.pid: 1, late.pid: 2}
    assert status.versions == (1, 2) and [one.pid for one in status.writers] == [os.getpid()]
    assert f"reader (pid {early.pid} on {DRIVER}) loaded 1" in str(status)


def _status(_, channel):
    return channel.status()


def _load_for_long(peer, channel, axis, last):
    versions = [0]
    while versions[-1] < last:
        versions.append(peer.load(channel, axis, 1, newer_than=versions[-1]))
    return versions


def test_no_load_mixes_two_versions_while_writers_race_on(new_channel, on):
    channel, readers = new_channel(2, keep=1), [one[0] for one in on.values()] + on[DRIVER][1:]
    with ThreadPoolExecutor(6) as threads:
        loads = [
            threads.submit(reader.run, _load_for_long, channel, axis, 60)
            for reader, axis in zip(readers, [None, -1, 0, -1], strict=True)
        ]
        list(threads.map(lambda rank: [publish(channel, rank, n) for n in range(1, 61)], (0, 1)))
        for versions in (one.result(MAX_WAIT) for one in loads):
            assert versions == sorted(set(versions)) and versions[-1] == 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["copied", "cast"])
@no_collections()
def test_an_interrupted_load_has_changed_nothing(new_channel, dtype):
    channel, rng, outcomes = new_channel(), random.Random(0), set()
    channel.publish({str(n): torch.ones(30_000) for n in range(60)})
    target = {str(n): torch.zeros(30_000, dtype=dtype) for n in range(60)}
    began = channel.load(target) and time.perf_counter()
    seconds = channel.load(target) and time.perf_counter() - began
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in itertools.count():
            version = ends = None
            torch._foreach_zero_(list(target.values()))
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + rng.random() * seconds)
                version = channel.load(target)
                eventually(lambda: False)  # one long sleep would not notice a pending signal
            except KeyboardInterrupt:
                ends = {one[end].item() for one in target.values() for end in (0, -1)}
            assert ends == {version or 0}
            outcomes.add(version)
            if attempt >= 40 and len(outcomes) == 2:
                break
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_tasks_wait_without_blocking_the_loop_and_can_be_cancelled(new_channel):
    channel, cancelled, target = new_channel(), model(0), model(0)

    async def main():
        calls = channel.load_async(cancelled), channel.load_async(target), channel.read_async()
        first, *others = map(asyncio.create_task, calls)
        assert await channel.load_async(target, newer_than=0, timeout=0.01) is None
        first.cancel()
        await asyncio.to_thread(channel.publish, model(1))
        return await asyncio.gather(*others)

    loaded, (read, state) = asyncio.run(main())
    assert loaded == read == 1 and is_equal(target, state) and is_equal(cancelled, model(0))


def test_a_target_may_get_other_memory_while_its_load_waits(new_channel):
    channel = new_channel()
    replaced, resized, freed = (torch.nn.Parameter(torch.zeros(1000)) for _ in range(3))

    async def main():
        loads = [
            asyncio.create_task(channel.load_async({"w": one}))
            for one in (replaced, resized, freed)
        ]
        await asyncio.sleep(0)
        replaced.data = torch.zeros(1000)
        resized.untyped_storage().resize_(1 << 20)
        freed.untyped_storage().resize_(0)
        await asyncio.to_thread(channel.publish, {"w": torch.ones(1000)})
        return await asyncio.gather(*loads, return_exceptions=True)

    *versions, error = asyncio.run(main())
    assert versions == [1, 1] and replaced.sum() == resized.sum() == 1000
    assert isinstance(error, ValueError) and "'w' has had its memory freed" in str(error)


def _close(_, channel):
    channel.close()


def test_any_process_can_close_it_and_that_wakes_those_who_wait(new_channel, on):
    channel, (waiter, closer) = new_channel(), on[DRIVER]
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(waiter.call, "load", channel)
        eventually(lambda: channel.status().readers)
        closer.run(_close, channel)
        assert isinstance(waiting.exception(MAX_WAIT), ChannelClosedError)


def _create_and_publish(peer):
    peer.channel = WeightChannel()
    peer.channel.publish(model(1))
    return peer.channel


def test_the_last_version_outlives_a_writer_that_is_the_creator(new_process):
    creator = new_process()
    with creator.run(_create_and_publish) as channel:
        assert load(channel) == 1
        creator.kill()
        with pytest.raises(ChannelBrokenError, match=rf"creator \(pid {creator.pid} .*has exited"):
            load(channel, newer_than=1)
        assert load(channel) == 1
        with pytest.raises(ChannelBrokenError, match="has exited"):
            new_process().call("load", channel)


def test_a_channel_that_was_never_passed_on_is_freed_when_dropped(plain_driver):
    channel = WeightChannel()
    channel.publish(model(1))
    del channel
    eventually(lambda: copies_in_memory() == 0 and not leaks.our_threads())


def test_a_process_stops_being_a_reader_long_after_it_drops_the_channel(plain_driver, monkeypatch):
    monkeypatch.setattr(member, "LINGER_SECONDS", 0)
    first = WeightChannel()
    first.publish(model(1))
    assert load(first) == 1
    passed = pickle.dumps(first)
    joined = first._member
    del first
    gc.collect()
    eventually(lambda: not joined.fetcher.is_reading)
    with pickle.loads(passed) as second:
        assert not second.status().readers and second.publish(model(2)) == load(second) == 2


def test_a_forked_child_is_a_process_of_its_own(new_channel):
    channel = new_channel()
    channel.publish(model(1))

    def check():
        with pytest.raises(ValueError, match="must give version="):
            channel.publish(model(2))
        return load(channel) == 1 and channel.publish(model(2), version=2) == 2

    assert in_a_child(check)()
    assert load(channel) == 2


def test_threads_share_it(new_channel):
    channel, barrier = new_channel(keep=8), threading.Barrier(4)

    def work(_):
        barrier.wait()
        return [channel.publish({"w": np.ones(9)}) for _ in range(10)], channel.read()[0]

    with ThreadPoolExecutor(4) as threads:
        numbers, read = zip(*threads.map(work, range(4)), strict=True)
    assert sorted(itertools.chain(*numbers)) == list(range(1, 41)) and max(read) == 40
