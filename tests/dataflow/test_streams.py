"""Making streams, running steps on their items, reading them, and their errors."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

from .stages import (
    Counted,
    Stage,
    compiled,
    read_until,
    sources,
    take,
)

VARIABLE = contextvars.ContextVar("variable", default="unset")


# Reading


@sources("generator", "async generator", "each", "loop", long=["async loop", "threaded generator"])
def test_every_way_to_read_a_stream_gives_its_items_in_order(ray, source, new_feed):
    items = [None, 0, "", [], *range(150)]  # more than an edge holds

    async def by_iterating():
        return [item async for item in await graph.execute_async(feed)]

    async def by_awaiting():
        return await (await graph.execute_async(feed))

    feed = new_feed(items)
    with compiled(source) as graph:
        assert list(graph.execute(feed)) == items
        assert take(graph.execute(feed), len(items)) == items
        assert graph.execute(feed).get() == ray.get(graph.execute(feed)) == items
        assert asyncio.run(by_iterating()) == asyncio.run(by_awaiting()) == items
        assert list(graph.map([feed, new_feed([1])])) == [items, [1]]
        graph.drain(MAX_WAIT)
        assert not feed.is_open


@sources("generator", "async loop")
def test_items_arrive_before_the_end_and_a_time_out_uses_none_up(source, new_feed, gate):
    with compiled(source) as graph:
        ref = graph.execute(new_feed([0, 1, 2, gate, 4]))
        assert ref.next(MAX_WAIT) == 0
        gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            ref.get(0.02)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(ref, 0.02))
        assert take(ref, 2) == [1, 2] and not ref.done()
        with pytest.raises(TimeoutError):
            ref.next(0.02)
        gate.open()
        assert ref.get() == ["passed", 4] and ref.done()
        assert ref.get() == list(ref) == []
        with pytest.raises(StopIteration):
            ref.next(0)


def test_many_threads_and_tasks_each_get_their_own_stream(stages):
    def items(number):
        return [(number, index) for index in range(number * 7 % 100)]

    async def read(number):
        return [item async for item in await graph.execute_async(items(number))]

    async def read_all():
        return await asyncio.gather(*map(read, range(60)))

    a, b, _ = stages
    with compiled(lambda x: b.echo.bind(a.play.bind(x))) as graph, ThreadPoolExecutor(6) as pool:
        by_threads = pool.map(lambda number: list(graph.execute(items(number))), range(60))
        assert asyncio.run(read_all()) == list(by_threads) == list(map(items, range(60)))


def test_threads_that_share_a_ref_share_out_its_items(stages):
    with compiled(stages[0].play.bind) as graph, ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(list, [graph.execute(range(2000))] * 3, timeout=MAX_WAIT))
    assert all(share == sorted(share) for share in shares)
    assert sorted(item for share in shares for item in share) == list(range(2000))


# Sources


def test_a_generator_with_an_integer_num_returns_gives_that_many_values(stages):
    a, b, _ = stages
    with compiled(lambda x: b.add.bind(*a.play.options(num_returns=2).bind(x))) as graph:
        assert graph.execute([3, 4]).get() == 7


def test_functions_and_the_actors_of_class_bind_make_and_take_streams(ray):
    @ray.remote(num_cpus=0)
    def count(stop):
        yield from range(stop)

    @ray.remote(num_cpus=0)
    async def twice(item):
        for _ in range(2):
            await asyncio.sleep(0)
            yield item

    @ray.remote(num_cpus=0)
    async def running_total(items):
        total = 0
        async for item in items:
            yield (total := total + item)

    def build(stop):
        totals = running_total.bind(twice.bind(count.bind(stop)).iterator())
        return ray.remote(Stage).bind().generate.bind(lambda n: [n, -n], totals)

    with compiled(build) as graph:
        assert graph.execute(3).get() == [0, 0, 0, 0, 1, -1, 2, -2, 4, -4, 6, -6]


@pytest.mark.parametrize("maker", ["driver", "actor"])
def test_each_gives_the_items_of_any_iterable(stages, maker):
    def build(inp):
        value = inp[0] if maker == "driver" else stages[0].echo.bind(inp[0])
        return stages[1].echo.bind(value.each())

    with compiled(build) as graph:
        for value in ([1, [2]], (), "ab", {"key": 1}, range(200), np.arange(3), iter([5, 6])):
            expected = [5, 6] if hasattr(value, "__next__") else list(value)
            assert graph.execute(value).get() == expected
        with pytest.raises(TypeError, match=r"each\(\) needs a value to iterate over"):
            graph.execute(3).get()
        assert graph.execute([3]).get() == [3]


# Steps for each item


def test_a_step_runs_for_each_item_and_its_other_arguments_are_sent_once(stages, journal):
    a, b, c = stages

    def build(inp):
        other = b.apply.bind(Counted, journal)
        return c.apply.bind(lambda n, x, y: (n, type(x), y), a.play.bind(inp[0]), other, inp[1])

    with compiled(build) as graph:
        assert graph.execute(range(100), "y").get() == [(n, Counted, "y") for n in range(100)]
        assert journal.lines() == ["sent"]
        assert graph.execute([], "y").get() == []


def test_a_container_from_outside_the_stream_is_copied_for_each_item(stages):
    def append(item, *lists):
        for each in lists:
            each.append(item)
        return lists

    a, b, _ = stages
    with compiled(lambda x: b.apply.bind(append, a.play.bind(x[0]), x[1], [])) as graph:
        assert graph.execute([1, 2], [0]).get() == [([0, 1], [1]), ([0, 2], [2])]


@pytest.mark.parametrize("place", ["same actor", "another", "async"])
def test_a_generator_on_a_stream_is_flattened_and_can_filter(stages, async_stages, place):
    actor = {"same actor": stages[0], "another": stages[1], "async": async_stages[0]}[place]
    counts = [0, 2, 0, 0, 150, 1, 0]
    with compiled(lambda x: actor.generate.bind(range, stages[0].play.bind(x))) as graph:
        assert graph.execute(counts).get() == [n for count in counts for n in range(count)]
        assert graph.execute([0] * 200).get() == graph.execute([]).get() == []


def test_streams_of_one_scope_are_paired(stages, async_stages):
    a, b, c = stages

    def build(inp):
        items = a.play.bind(inp)
        tens, ones = b.apply.options(num_returns=2).bind(divmod, items, 10)
        return c.collect.bind(items, [tens, async_stages[0].obey.bind(ones)], last=ones)

    with compiled(build) as graph:
        expected = [((n, [n // 10, n % 10]), {"last": n % 10}) for n in range(200)]
        assert graph.execute(range(200)).get() == expected


# From a stream to one value


@sources("loop")
def test_collect_and_last_give_one_value_to_a_step_or_the_caller(source, stages, new_feed):
    def build(feed):
        items = source(feed)
        ends = [items.collect(), items.last()]
        return [*ends, stages[2].collect.bind(*ends), stages[2].echo.bind(ends[0].each())]

    items = list(range(200))
    with compiled(build) as graph:
        got = [ref.get() for ref in graph.execute(new_feed(items))]
    assert got == [items, 199, ((items, 199), {}), items]


def test_an_empty_stream_collects_to_an_empty_list_and_has_no_last_item(stages):
    a, b, _ = stages
    with compiled(lambda x: b.echo.bind(a.play.bind(x).collect())) as graph:
        assert graph.execute([]).get() == []
    with compiled(lambda x: b.echo.bind(a.play.bind(x).last())) as graph:
        with pytest.raises(Exception, match=r"empty|no item"):
            graph.execute([]).get()
        assert graph.execute([None]).get() is None


@sources("generator", "loop")
def test_last_sends_no_other_item(source, stages, new_feed):
    with compiled(lambda feed: stages[2].echo.bind(source(feed).last())) as graph:
        assert graph.execute(new_feed([threading.Lock, threading.Lock, "end"])).get() == "end"


@sources("generator")
def test_an_async_step_runs_once_on_an_iterator(source, async_stages, new_feed, journal):
    async def pairs(items):
        journal.note("ran")
        async for first in items:
            yield first, await anext(items, None)

    def build(feed):
        return async_stages[1].generate_async.bind(pairs, source(feed).iterator())

    with compiled(build) as graph:
        got = graph.execute(new_feed(range(201))).get()
    assert got == [*((n, n + 1) for n in range(0, 200, 2)), (200, None)]
    assert journal.lines() == ["ran"]


def test_one_step_can_merge_the_iterators_of_two_sources(stages, async_stages):
    async def one_then_the_other(first, second):
        return [item async for item in second] + [item async for item in first]

    def build(inp):
        streams = [stages[n].play.bind(inp[n]).iterator() for n in range(2)]
        return async_stages[0].run.bind(one_then_the_other, *streams)

    with compiled(build) as graph:
        assert graph.execute(range(200, 400), range(200)).get() == list(range(400))
        assert graph.execute([], []).get() == []


# Leaving a stream


@sources("generator", "async generator", "loop")
def test_a_step_that_returns_early_closes_the_source_and_that_is_no_error(
    source, stages, async_stages, new_feed, caplog
):
    def build(inp):
        return async_stages[1].read.bind(stages[2].echo.bind(source(inp[0])).iterator(), inp[1])

    with compiled(build) as graph:
        for count in (1, 100):
            assert graph.execute(feed := new_feed(), count).get() == list(range(count))
            graph.drain(MAX_WAIT)
            assert feed.is_closed
    assert not caplog.messages


def test_a_step_that_never_reads_its_iterator_leaves_the_stream(stages, async_stages, new_feed):
    async def ignore(_items):
        return "ignored"

    def build(feed):
        return async_stages[0].run.bind(ignore, stages[0].play.bind(feed).iterator())

    with compiled(build) as graph:
        assert graph.execute(feed := new_feed()).get() == "ignored"
        graph.drain(MAX_WAIT)
        assert not feed.is_open


@sources("generator")
def test_the_source_is_closed_only_when_its_last_reader_has_left(
    source, stages, async_stages, new_feed, caplog
):
    def build(feed):
        items = source(feed)
        return [items, stages[2].echo.bind(items), async_stages[1].read.bind(items.iterator(), 3)]

    with compiled(build) as graph:
        first, second, early = graph.execute(feed := new_feed())
        assert take(first, 200) == list(range(200))
        del first
        assert take(second, 600) == list(range(600)) and feed.is_open
        del second
        assert early.get() == [0, 1, 2]
        graph.drain(MAX_WAIT)
        assert feed.is_closed
    assert not caplog.messages


def test_a_step_for_each_item_runs_while_its_source_has_any_reader(stages, journal):
    def build(inp):
        items = stages[0].play.bind(inp)
        return [items, stages[1].note.bind(journal, items)]

    with compiled(build) as graph:
        kept = graph.execute(range(300))[0]
        assert kept.get() == list(range(300))
        graph.drain(MAX_WAIT)
    assert journal.lines() == list(map(str, range(300)))


# Errors


@sources("generator", "async generator", "each", "loop")
def test_an_error_takes_the_place_of_its_item(source, stages, new_feed, gate):
    """It is raised while a later step is still at the first item."""

    def build(inp):
        return stages[2].apply.bind(lambda n, g: g.pass_through() or n, source(inp[0]), inp[1])

    with compiled(build) as graph:
        ref = graph.execute(feed := new_feed([0, 1, 2, KeyError("third"), 4]), gate)
        eventually(lambda: feed.made == 4)
        gate.open()
        assert read_until(KeyError, ref, "third") == [0, 1, 2]
        assert read_until(KeyError, ref, "third") == []
        assert read_until(KeyError, graph.execute(new_feed([KeyError()]), gate)) == []
        assert graph.execute(new_feed([5]), gate).get() == [5]
        graph.drain(MAX_WAIT)
        assert feed.made == 4 and feed.is_closed


@sources("generator", "loop")
def test_a_later_steps_error_ends_all_else_at_once_but_not_the_items_before_it(
    source, stages, async_stages, new_feed, gate
):
    def fail_at_three(item):
        return 6 // (3 - item)

    def build(inp):
        checked = async_stages[1].apply.bind(fail_at_three, source(inp[0]))
        slow = stages[2].apply.bind(lambda n: gate.pass_through() or n, checked)
        return [slow, stages[1].play.bind(inp[1]).last()]

    with compiled(build) as graph:
        stream, plain = graph.execute(feed := new_feed(), unrelated := new_feed())
        with pytest.raises(ZeroDivisionError):
            plain.get()
        eventually(lambda: feed.is_closed and not unrelated.is_open)
        gate.open()
        assert read_until(ZeroDivisionError, stream) == [2, 3, 6]
        graph.drain(MAX_WAIT)
        assert not unrelated.is_open


def test_an_error_reaches_collect_last_and_an_iterator(stages, async_stages, new_feed, journal):
    async def watch(items):
        async for item in items:
            journal.note(item)
        journal.note("ended")

    readers = [
        lambda items: stages[1].note.bind(journal, items.collect()),
        lambda items: stages[1].note.bind(journal, items.last()),
        lambda items: async_stages[0].run.bind(watch, items.iterator()),
    ]
    for reader in readers:
        with compiled(lambda feed, reader=reader: reader(stages[0].play.bind(feed))) as graph:
            with pytest.raises(KeyError, match="second"):
                graph.execute(new_feed([0, 1, KeyError("second")])).get()
            graph.drain(MAX_WAIT)
    assert journal.lines() == ["0", "1"]


def test_a_failure_before_a_stream_fails_it_and_opens_nothing(stages, new_feed):
    a, b, c = stages
    with compiled(lambda x: c.echo.bind(b.play.bind(a.obey.bind(x)))) as graph:
        assert read_until(KeyError, graph.execute(KeyError())) == []
        assert graph.execute([1]).get() == [1]


def test_an_error_of_a_flattened_generator_follows_the_items_that_it_gave(stages, new_feed):
    a, b, c = stages
    with compiled(lambda x: c.echo.bind(b.play.bind(a.play.bind(x)))) as graph:
        never = new_feed([4])
        ref = graph.execute([[0, 1], new_feed([2, KeyError(), 3]), never])
        assert read_until(KeyError, ref) == [0, 1, 2]
        graph.drain(MAX_WAIT)
    assert never.lines() == []


def test_a_step_that_raises_stop_iteration_does_not_end_the_stream_in_silence(stages):
    a, b, _ = stages
    with compiled(lambda x: b.obey.bind(a.play.bind(x))) as graph:
        items = []
        with pytest.raises(Exception, match="StopIteration"):
            items.extend(graph.execute([0, StopIteration(), 2]))
        assert items == [0]


def test_an_error_that_nobody_reads_is_logged(stages, new_feed, caplog, long_stop_timeout):
    with compiled(stages[0].play.bind) as graph:
        ref = graph.execute(new_feed([0, KeyError("unseen")]))
        graph.drain(MAX_WAIT)
        del ref
        eventually(lambda: "unseen" in caplog.text)


# A generator's own state


def observe():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return VARIABLE.get(), *modes, (torch.ones(1, 1) @ torch.ones(1, 1)).dtype.itemsize


def under(name):
    modes = {"no_grad": torch.no_grad, "inference": torch.inference_mode}
    token = VARIABLE.set(name)
    with modes.get(name, lambda: torch.autocast("cpu"))():
        for _ in range(8):
            yield observe()
    VARIABLE.reset(token)
    yield observe()


async def under_async(name):
    for item in under(name):
        yield item


@pytest.mark.parametrize("kind", ["sync", "sync in an async actor", "async"])
def test_each_generator_has_its_own_context_variables_and_torch_modes(stages, async_stages, kind):
    def build(name):
        if kind == "async":
            return actor.generate_async.bind(under_async, name)
        return actor.generate.bind(under, name)

    actor = stages[0] if kind == "sync" else async_stages[0]
    plain = ("unset", True, False, 4)
    expected = {
        "no_grad": (False, False, 4),
        "inference": (False, True, 4),
        "autocast": (True, False, 2),
    }
    with (
        compiled(build, stream_buffer_items=1) as graph,
        compiled(actor.obey.bind) as ordered,
        compiled(actor.obey.bind, ordered=False) as unordered,
    ):
        refs = {name: graph.execute(name) for name in expected}
        abandoned = graph.execute("inference")
        for _ in range(8):
            for name, ref in refs.items():
                assert ref.next(MAX_WAIT) == (name, *expected[name])
            assert ordered.execute(observe).get() == unordered.execute(observe).get() == plain
        assert [ref.get() for ref in refs.values()] == [[plain]] * 3
        abandoned.cancel()
        graph.drain(MAX_WAIT)
        assert unordered.execute(observe).get() == plain


def test_a_later_step_of_the_actor_gets_an_item_before_the_generator_makes_the_next(stages, gate):
    def slow_third():
        yield from (1, 2)
        gate.pass_through()

    actor = stages[0]
    with compiled(lambda _: actor.echo.bind(actor.generate.bind(slow_third))) as graph:
        for _ in range(3):  # a first item may take long enough to end the generator's run anyway
            gate._open.unlink(missing_ok=True)
            ref = graph.execute()
            try:
                assert take(ref, 2) == [1, 2]
            finally:
                gate.open()
            assert ref.get() == []


def test_neither_drain_nor_execute_waits_for_a_reader_who_has_had_the_error(stages):
    def one_and_an_error():
        yield 200
        raise KeyError("no more")

    def build(_):
        return stages[1].generate.bind(range, stages[0].generate.bind(one_and_an_error))

    with compiled(build, max_inflight_executions=1, submit_timeout=MAX_WAIT) as graph:
        refs = []
        for _ in range(2):
            refs.append(graph.execute())
            with pytest.raises(KeyError):
                refs[-1].get()
        graph.drain(MAX_WAIT)
        assert [read_until(KeyError, ref) for ref in refs] == [[*range(200)]] * 2
