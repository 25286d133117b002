"""Streams pause when their readers lag, memory stays bounded, and `execute` waits for room."""

import asyncio
import gc
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tensorwire.dag import CapacityExceededError, as_completed, wait
from tests.dag.helpers import repeat
from tests.support import leaks
from tests.support.actors import MAX_WAIT
from tests.support.faults import MB
from tests.support.leaks import eventually

from .stages import compiled, sources, take


def let_others_run(graph, new_feed):
    """Actors take ready steps in turn, so a stream that had room would advance as far as this."""
    assert graph.execute(new_feed(range(300))).get() == list(range(300))


@sources("generator", "async generator", long=["each"])
def test_an_unread_stream_pauses_at_its_count_and_resumes_when_it_is_read(source, new_feed):
    with compiled(source) as graph:
        ref = graph.execute(feed := new_feed())
        eventually(lambda: feed.made >= 64)
        let_others_run(graph, new_feed)
        assert feed.made <= 64
        assert take(ref, 100) == list(range(100))
        let_others_run(graph, new_feed)
        assert 100 <= feed.made <= 164


@sources("generator", long=["loop"])
def test_a_pause_reaches_back_to_the_source(source, stages, async_stages, new_feed):
    async def relay(items):
        async for item in items:
            yield item

    def build(feed):
        flattened = stages[2].generate.bind(lambda item: [item], stages[1].echo.bind(source(feed)))
        return async_stages[1].generate_async.bind(relay, flattened.iterator())

    with compiled(build, stream_buffer_items=2) as graph:
        ref = graph.execute(feed := new_feed())
        let_others_run(graph, new_feed)
        assert feed.made <= 4 * (2 + 1)  # on each edge, and in the hands of its writer
        assert take(ref, 100) == list(range(100))


@pytest.mark.parametrize("limit", [None, repeat(4 * MB), 1])
def test_an_unread_stream_of_large_items_stays_within_its_bytes_and_one_item(
    stages, new_feed, limit
):
    with compiled(stages[0].play.bind, stream_buffer_bytes=limit) as graph:
        most, before = (limit or 16 * MB) // MB + 1, leaks.shared_bytes()
        ref = graph.execute(feed := new_feed(size=MB))
        eventually(lambda: feed.made >= max(most - 2, 1))
        let_others_run(graph, new_feed)
        assert feed.made <= most
        assert leaks.shared_bytes() - before < (most + 1) * MB
        assert [ref.next(MAX_WAIT)[-1] for _ in range(40)] == list(range(40))


def test_the_slowest_reader_sets_the_pace(stages, new_feed, gate):
    def build(inp):
        items = stages[0].play.bind(inp)
        return [items, stages[1].apply.bind(lambda _: gate.pass_through(), items).last()]

    with compiled(build, stream_buffer_items=4) as graph, compiled(stages[0].play.bind) as other:
        fast, _slow = graph.execute(feed := new_feed(range(100)))
        assert take(fast, 4) == [0, 1, 2, 3]
        let_others_run(other, new_feed)
        assert feed.made <= 5
        gate.open()
        assert fast.get() == list(range(4, 100))


def test_a_paused_stream_is_a_stall_only_for_those_who_wait_on_it(
    stages, new_feed, caplog, monkeypatch, frequent_ticks
):
    with compiled(stages[0].play.bind) as graph, ThreadPoolExecutor(1) as pool:
        ref = graph.execute(feed := new_feed(range(100)))
        eventually(lambda: feed.made >= 64)
        monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.05)
        time.sleep(0.3)  # several ticks, in which nothing may be logged
        assert not caplog.messages
        draining = pool.submit(graph.drain, MAX_WAIT)
        eventually(lambda: caplog.messages)
        assert not draining.done() and ref.get() == list(range(100))
        draining.result(MAX_WAIT)


def test_while_a_caller_waits_on_one_ref_the_other_outputs_do_not_pause(stages):
    def build(inp):
        items = stages[0].play.bind(inp)
        return [items, stages[1].echo.bind(items), stages[2].apply.bind(len, items.collect())]

    async def by_awaiting():
        first, second, count = await graph.execute_async(items)
        return [item async for item in second], await count, await first

    async def by_awaiting_the_value():
        first, second, count = await graph.execute_async(items)
        return await count, await first, await second

    items = list(range(100))
    with compiled(build, stream_buffer_items=2) as graph:
        for order in itertools.permutations(range(3)):
            refs = graph.execute(items)
            got = {index: refs[index].get() for index in order}
            assert got == {0: items, 1: items, 2: 100}
        first, second, _count = graph.execute(items)
        assert take(second, 100) == list(first) == items
        assert asyncio.run(by_awaiting()) == (items, 100, items)
        assert asyncio.run(by_awaiting_the_value()) == (100, items, items)


def test_wait_finishes_a_stream_that_is_longer_than_its_buffer(stages):
    with compiled(stages[0].play.bind) as graph:
        (ref,), _ = wait([graph.execute(range(200))], timeout=MAX_WAIT)
        assert ref.get(0) == list(range(200))
        refs = [graph.execute(range(200)) for _ in range(2)]
        assert [ref.get(0) for ref in as_completed(refs, MAX_WAIT)] == [list(range(200))] * 2


def memory_in_use():
    gc.collect()
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return sys.getallocatedblocks(), (resident - shared) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(("count", "buffer"), [(1000, 2), repeat(10_000, None)])
def test_cancelled_endless_streams_leave_memory_flat(ray, stages, count, buffer):
    def cancel_many(count):
        for number in range(count):
            ref = graph.execute(number)
            if number % 3:  # the others are cancelled before they begin
                assert ref.next(MAX_WAIT) == number
            if number % 2:  # the others are dropped
                ref.cancel()
            del ref
            if number % 50 == 0:  # so that the peak does not depend on the machine's load
                graph.drain(MAX_WAIT)
        graph.drain(MAX_WAIT)
        in_actors = ray.get([actor.apply.remote(memory_in_use) for actor in stages[:2]])
        return [memory_in_use(), *in_actors], leaks.shared_bytes()

    def build(start):
        return stages[1].echo.bind(stages[0].generate.bind(itertools.count, start))

    with compiled(build, stream_buffer_items=buffer) as graph:
        before, shared_before = cancel_many(300)
        between, _ = cancel_many(count)
        after, shared_after = cancel_many(count)
    for readings in zip(before, between, after, strict=True):
        blocks, sizes = zip(*readings, strict=True)
        assert blocks[1] - blocks[0] < 500
        # A leak grows in both rounds. Ray's export of metrics takes memory too, but seldom.
        assert min(sizes[1] - sizes[0], sizes[2] - sizes[1]) < MB
    assert shared_after - shared_before < MB


# Room for executions


def test_execute_waits_while_1024_executions_are_running(async_stages):
    async def hold(is_held):
        if is_held:
            await asyncio.Event().wait()

    async def main():
        refs = [await graph.execute_async(True) for _ in range(1024)]
        try:
            waiting = asyncio.create_task(graph.execute_async(True))
            assert not (await asyncio.wait([waiting], timeout=0.1))[0]
            refs[0].cancel()
            refs.append(await asyncio.wait_for(waiting, MAX_WAIT))
        finally:
            for ref in refs:
                ref.cancel()

    with compiled(lambda x: async_stages[0].run.bind(hold, x), ordered=False) as graph:
        asyncio.run(main())
        assert graph.execute(False).get() is None


def test_an_execution_whose_output_stream_is_full_does_not_count_as_running(stages):
    options = {"stream_buffer_items": 2, "submit_timeout": MAX_WAIT}
    with compiled(lambda n: stages[0].generate.bind(itertools.count, n), **options) as graph:
        refs = [graph.execute(number) for number in range(1100)]
        assert [take(ref, 3) for ref in refs] == [[n, n + 1, n + 2] for n in range(1100)]


def test_max_inflight_executions_counts_paused_streams_too(stages, new_feed):
    with compiled(stages[0].play.bind, max_inflight_executions=2) as graph:
        feeds = new_feed(range(100)), new_feed()
        finite, endless = map(graph.execute, feeds)
        eventually(lambda: all(feed.made >= 64 for feed in feeds))
        with pytest.raises(CapacityExceededError):
            graph.execute([])
        assert finite.get() == list(range(100))
        endless.cancel()
        graph.drain(MAX_WAIT)
        assert [ref.get() for ref in (graph.execute([1]), graph.execute([2]))] == [[1], [2]]
