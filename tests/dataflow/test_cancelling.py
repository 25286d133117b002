"""Cancelling executions of unordered graphs."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.dag import wait
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually

from .stages import OTHER_THREADS, SOURCES, compiled, obey_async, read_until, sources, take

Cancelled = pytest.importorskip("ray.exceptions").TaskCancelledError


@sources(*SOURCES, long=OTHER_THREADS)
def test_cancel_closes_the_source_drops_unread_items_and_spares_other_executions(
    source, stages, new_feed, caplog
):
    with compiled(lambda feed: stages[2].echo.bind(source(feed)), stream_buffer_items=4) as graph:
        ref, other = graph.execute(feed := new_feed()), graph.execute(new_feed(range(20)))
        assert take(ref, 3) == [0, 1, 2]
        eventually(lambda: feed.made >= 8)
        ref.cancel()
        assert ref.done() and read_until(Cancelled, ref) == []
        with pytest.raises(Cancelled):
            ref.get()
        ref.cancel()
        assert other.get() == list(range(20))
        graph.drain(MAX_WAIT)
        assert feed.is_closed
    assert not caplog.messages


def test_cancel_never_blocks_and_every_waiter_hears_at_once(ray, stages, new_feed, gate):
    async def by_iterating():
        return [item async for item in stream]

    def build(feed):
        items = stages[0].play.bind(feed)
        return [items, items.last()]

    pid = ray.get(stages[0].pid.remote())
    with compiled(build) as graph, ThreadPoolExecutor(4) as pool:
        stream, plain = graph.execute(feed := new_feed([gate, 1]))
        waiters = [pool.submit(plain.get), pool.submit(list, stream)]
        waiters.append(pool.submit(asyncio.run, by_iterating()))
        waiting = pool.submit(wait, [plain])
        gate.wait_until_reached()
        with stopped(pid):
            plain.cancel()
            assert {type(waiter.exception(MAX_WAIT)) for waiter in waiters} == {Cancelled}
            assert waiting.result(MAX_WAIT) == ([plain], [])
        gate.open()
        graph.drain(MAX_WAIT)
        assert feed.is_closed


def test_cancel_does_nothing_to_a_finished_execution(stages):
    def build(inp):
        items = stages[0].play.bind(inp)
        return [items, items.last()]

    with compiled(build) as graph:
        stream, plain = graph.execute([1, 2])
        graph.drain(MAX_WAIT)
        stream.cancel()
        assert (plain.get(), stream.get()) == (2, [1, 2])


def test_a_running_sync_step_finishes_and_steps_that_have_not_begun_are_skipped(
    stages, journal, gate
):
    def work(name):
        gate.pass_through()
        journal.note(f"{name} finished")
        return name

    a, b, _ = stages
    with compiled(lambda x: b.note.bind(journal, a.apply.bind(work, x)), ordered=False) as graph:
        running = graph.execute("running")
        gate.wait_until_reached()
        queued, kept = graph.execute("queued"), graph.execute("kept")
        queued.cancel()
        running.cancel()
        with pytest.raises(TimeoutError):
            graph.drain(0.05)
        gate.open()
        assert kept.get() == "kept"
    assert journal.lines() == ["running finished", "kept finished", "kept"]


def test_items_that_wait_for_a_step_are_skipped(stages, journal, new_feed, gate):
    def work(item):
        journal.note(item)
        gate.pass_through()

    with compiled(lambda x: stages[1].apply.bind(work, stages[0].play.bind(x))) as graph:
        ref = graph.execute(feed := new_feed())
        gate.wait_until_reached()
        eventually(lambda: feed.made >= 64)
        ref.cancel()
        eventually(lambda: feed.is_closed)
        gate.open()
        graph.drain(MAX_WAIT)
    assert journal.lines() == ["0"]


@pytest.mark.parametrize("waits_in", ["a step", "a generator", "an iterator"])
def test_an_async_step_gets_cancelled_error(
    stages, async_stages, new_feed, journal, gate, waits_in
):
    async def work(source):
        try:
            journal.note("began")
            await (anext(source) if waits_in == "an iterator" else obey_async(gate))
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            journal.note("cancelled")
            raise

    async def generate(source):
        yield await work(source)

    def build(feed):
        if waits_in == "a generator":
            return actor.generate_async.bind(generate, feed)
        source = stages[0].play.bind(feed).iterator() if waits_in == "an iterator" else feed
        return actor.run.bind(work, source)

    actor = async_stages[0]
    with compiled(build, ordered=False) as graph:
        ref = graph.execute(new_feed([gate]))
        journal.wait_for("began")
        ref.cancel()
        journal.wait_for("cancelled")
        gate.open()


def test_drain_waits_for_a_generators_finally_and_an_error_there_harms_nobody(stages, gate, caplog):
    def generate(fails):
        try:
            while fails:
                yield "item"
        finally:
            gate.pass_through()
            if fails:
                raise KeyError("in finally")

    with compiled(lambda x: stages[0].generate.bind(generate, x)) as graph:
        with graph.execute(True) as ref:
            ref.next(MAX_WAIT)
        gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            graph.drain(0.02)
        gate.open()
        assert graph.execute(False).get() == [] and read_until(Cancelled, ref) == []
        eventually(lambda: "in finally" in caplog.text)


@sources("generator")
def test_leaving_a_refs_block_or_dropping_every_ref_of_a_stream_cancels(source, stages, new_feed):
    async def use(feed):
        refs = await graph.execute_async(feed)
        async with refs[0] as stream:
            async for _ in stream:
                break
        return refs

    def build(feed):
        items = source(feed)
        return [items, items.last()]  # which never leaves the stream

    with compiled(build) as graph:
        feeds = new_feed(), new_feed(), new_feed()
        left = graph.execute(feeds[0])
        with left[0] as stream:
            assert stream.next(MAX_WAIT) == 0
        for refs in (left, asyncio.run(use(feeds[1]))):
            with pytest.raises(Cancelled):
                refs[1].get()
        dropped = graph.execute(feeds[2])
        take(dropped[0], 1)
        del dropped
        graph.drain(MAX_WAIT)
        assert all(feed.is_closed for feed in feeds)


def test_a_loop_over_a_ref_that_breaks_drops_it(stages, new_feed):
    async def use(feed):
        async for _ in await graph.execute_async(feed):
            break

    with compiled(stages[0].play.bind) as graph:
        for _ in graph.execute(feed := new_feed()):
            break
        asyncio.run(use(other := new_feed()))
        graph.drain(MAX_WAIT)
        assert feed.is_closed and other.is_closed


def test_dropping_a_plain_ref_or_cancelling_a_task_that_awaits_one_does_not_cancel(
    stages, new_feed, gate
):
    async def give_up(ref):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ref, 0.02)

    with compiled(lambda feed: stages[0].play.bind(feed).last()) as graph:
        graph.execute(feed := new_feed([gate, *range(200)]))
        asyncio.run(give_up(kept := graph.execute(new_feed([gate, "end"]))))
        gate.open()
        assert kept.get() == "end"
        graph.drain(MAX_WAIT)
        assert feed.made == 201


def test_a_task_that_is_cancelled_while_it_waits_for_an_item_loses_none(stages):
    async def main():
        items, stream = [], aiter(await graph.execute_async(range(300)))
        patience = itertools.cycle(range(7))
        while len(items) < 300:
            task = asyncio.ensure_future(anext(stream))
            for _ in range(next(patience)):
                await asyncio.sleep(0)
            if not task.cancel():
                items.append(task.result())
        return items

    with compiled(stages[0].play.bind, stream_buffer_items=1) as graph:
        assert asyncio.run(asyncio.wait_for(main(), MAX_WAIT)) == list(range(300))
