"""Channels under asyncio."""

import asyncio
import gc
import random
import socket
import threading
import time

import numpy as np
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelTimeoutError,
    wait_any_async,
)
from tests.channels.kinds import once_across, with_room_for
from tests.support.values import LONG, both_sizes, join_as_reader, peer, read, write


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LONG))


async def started(coroutine):
    """A task that has had time to go to sleep."""
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0.05)
    assert not task.done()
    return task


@both_sizes
def test_one_loop_may_be_at_both_ends(kind, size):
    async def produce():
        for number in range(100):
            await channel.write_async(np.full(size, number))
        channel.close()

    async def consume():
        return [(array.min(), array.max()) async for array in channel]

    async def main():
        return await asyncio.gather(produce(), consume())

    with with_room_for(kind, 1) as channel:
        assert run(main())[1] == [(number, number) for number in range(100)]


def test_writes_that_start_before_joining_keep_their_order(kind):
    async def main():
        await asyncio.gather(*map(channel.write_async, range(50)))
        return [await channel.read_async(once_across(kind, 0)) for _ in range(50)]

    with kind() as channel:
        assert run(main()) == list(range(50))


def test_a_write_does_not_overtake_those_that_wait_or_wait_for_those_that_gave_up(kind):
    async def main():
        await channel.write_async(0)
        first, cancelled, second = [await started(channel.write_async(n)) for n in (1, -1, 2)]
        cancelled.cancel()
        assert channel.read() == 0  # there is room now, and no task has seen it
        with pytest.raises(ChannelTimeoutError):
            await channel.write_async(-2, 0)
        third = asyncio.ensure_future(channel.write_async(3))
        assert [await channel.read_async() for _ in range(3)] == [1, 2, 3]
        await asyncio.gather(first, second, third)

    with with_room_for(kind, 1) as channel:
        run(main())


def test_another_process_wakes_the_loop(kind):
    async def main():
        reading = await started(inward.read_async())
        sender(write, "hello")
        assert await reading == "hello"
        await outward.write_async(1)
        writing = await started(outward.write_async(2))
        assert receiver(read) == 1
        await writing
        assert receiver(read) == 2

    with (
        kind() as inward,
        with_room_for(kind, 1) as outward,
        peer(inward) as sender,
        peer(outward) as receiver,
    ):
        run(main())


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_time_out_uses_nothing_up(kind, timeout):
    async def main():
        with pytest.raises(ChannelTimeoutError):
            await channel.read_async(timeout)
        await channel.write_async(1, timeout)
        with pytest.raises(ChannelTimeoutError):
            await channel.write_async(2, timeout)
        assert await channel.read_async(once_across(kind, timeout)) == 1
        assert await wait_any_async([channel], timeout) == []

    with with_room_for(kind, 1) as channel:
        run(main())


def test_a_call_that_is_cancelled_at_any_point_has_done_nothing(kind):
    chance = random.Random(0)

    async def try_briefly(coroutine):
        task = asyncio.ensure_future(coroutine)
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return [] if task.cancelled() else [task.result()]

    async def produce():
        for number in range(300):
            while not await try_briefly(channel.write_async(number)):
                time.sleep(0)  # a TcpChannel's threads need the GIL

    async def consume():
        seen = []
        while len(seen) < 300:
            seen += await try_briefly(channel.read_async())
        return seen

    async def main():
        return await asyncio.gather(produce(), consume())

    with with_room_for(kind, 1) as channel:
        assert run(main())[1] == list(range(300))


def test_a_waiting_write_has_taken_its_snapshot(kind):
    async def main():
        value = np.ones(100_000)
        await channel.write_async(0)
        writing = await started(channel.write_async(value))
        value[:] = 0
        await channel.read_async()
        await writing
        assert (await channel.read_async()).all()

    with with_room_for(kind, 1) as channel:
        run(main())


def test_tasks_of_several_loops_and_a_thread_get_a_value_each(kind):
    async def read_ten():
        seen.extend(await asyncio.gather(*(channel.read_async() for _ in range(10))))

    seen = []
    threads = [threading.Thread(target=lambda: run(read_ten())) for _ in range(2)]
    threads.append(threading.Thread(target=lambda: seen.append(channel.read(LONG))))
    with with_room_for(kind, 1) as channel:
        for thread in threads:
            thread.start()
        for number in range(21):
            channel.write(number, LONG)
        for thread in threads:
            thread.join()
    assert sorted(seen) == list(range(21))


def test_a_reader_that_always_finds_a_value_lets_other_tasks_run(kind):
    async def main():
        await channel.read_async()
        other = asyncio.ensure_future(asyncio.sleep(0))
        for _ in range(9):
            await channel.read_async()
        assert other.done()

    with kind() as channel:
        write(channel, None, *range(10))
        run(main())


def test_close_and_death_wake_tasks(kind):
    async def main():
        await full.write_async(0)
        reading, writing = await started(empty.read_async()), await started(full.write_async(1))
        empty.close()
        reader.kill()
        with pytest.raises(ChannelClosedError):
            await reading
        with pytest.raises(ChannelBrokenError):
            await writing

    with kind() as empty, with_room_for(kind, 1) as full, peer(full) as reader:
        reader(join_as_reader)
        run(main())


def test_wait_any_async_over_channels_and_sockets(kind):
    async def main():
        sources = [first, ours, second]
        waiting = await started(wait_any_async(sources))
        second.write(1)
        assert await waiting == [second]
        assert second.read(0) == 1
        waiters = [await started(wait_any_async(sources)) for _ in range(3)]
        waiters.pop().cancel()
        theirs.send(b"x")
        assert await asyncio.gather(*waiters) == [[ours], [ours]]
        closed = kind()
        closed.close()
        assert await wait_any_async([first, closed]) == [closed]
        with pytest.raises(TypeError):
            await wait_any_async(first)

    ours, theirs = socket.socketpair()
    with ours, theirs, kind() as first, kind() as second:
        run(main())


def test_wait_any_async_leaves_the_loops_own_use_of_a_socket_alone():
    async def main():
        receiving = await started(asyncio.get_running_loop().sock_recv(ours, 1))
        assert await wait_any_async([ours], 0.01) == []
        theirs.send(b"x")
        assert await receiving == b"x"

    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        run(main())


def test_a_loop_that_is_closed_on_a_waiting_task_is_freed(kind):
    with kind() as channel:
        channel.ensure_registered_as_reader()
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(started(channel.read_async()))
        loop.close()
        del loop
        gc.collect()
        channel.write(1)
        assert run(channel.read_async()) == 1
