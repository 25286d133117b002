"""Streams, loops and branches between hosts."""

import operator
import zlib

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError, ChannelError
from tensorwire.channels.platform.error_types import TaskCancelledError
from tensorwire.dag import Loop, allreduce, cond
from tests.dataflow.stages import Feed, Stage, output_of, read_until, take
from tests.support import leaks
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainActor, compile_plain

from .rig import DRIVER, MB, ONE, TWO, Footprint, bytes_received, move_to, pattern
from .test_traffic import received_during


def stages_on(*addresses):
    actors = [PlainActor(Stage) for _ in addresses]
    for actor, address in zip(actors, addresses, strict=True):
        actor.run(move_to, address)
    return actors


@pytest.fixture(scope="module")
def _pool():
    actors = stages_on(ONE, ONE, TWO, DRIVER)
    yield actors
    for actor in actors:
        actor.end()


@pytest.fixture
def stages(plain_driver, _pool):
    """Two on one host, one on another, and one on the driver's. They must be left as found."""
    before = Footprint(_pool)
    yield _pool
    assert before.is_restored()


def compiled(build, **options):
    return compile_plain(output_of(build), get_timeout=MAX_WAIT, **options)


def playing(actor, items):
    return actor.bind("play", items, num_returns="streaming")


def looping(keeper, decider, feed, **options):
    with Loop(0, None, **options) as loop:
        item, index, cache = keeper.bind("take_turn", *loop.state, feed, num_returns=3)
        index, is_last = decider.bind("decide", index, feed, num_returns=2)
        loop.repeat(index, cache, until=is_last)
    return item


@pytest.fixture(params=["generator", "loop"])
def source(request, stages):
    if request.param == "loop":
        return lambda feed: looping(stages[0], stages[2], feed, max_active=2)
    return lambda feed: playing(stages[0], feed)


def test_items_of_all_sizes_cross_in_order_and_an_error_takes_its_place(stages, source, tmp_path):
    def build(feed):
        items = source(feed)
        sums = [actor.bind("apply", zlib.crc32, items) for actor in stages[1:]]
        return [items, stages[2].bind("apply", max, sums), sums[0].collect()]

    items = [pattern(size, size) for size in [0, 1, 500, 70_000, 3 * MB, *range(150), MB]]
    checksums = list(map(zlib.crc32, items))
    with compiled(build) as graph:
        failing = graph.execute(Feed(tmp_path / "failing", [*items[:5], {}.popitem, b""]))
        direct, *others = graph.execute(Feed(tmp_path / "fine", items))
        assert [ref.get() for ref in others] == [checksums] * 2
        assert list(map(zlib.crc32, direct)) == checksums
        assert read_until(KeyError, failing[1]) == checksums[:5]


@pytest.mark.parametrize("size", [None, MB])
def test_an_unread_stream_pauses_and_holds_up_no_other_on_its_connection(stages, tmp_path, size):
    with compiled(lambda feed: playing(stages[0], feed)) as graph:
        most = 17 if size else 64
        ref = graph.execute(feed := Feed(tmp_path / "unread", size=size))
        eventually(lambda: feed.made >= most - 2)
        assert graph.execute(range(1000)).get() == list(range(1000))
        assert feed.made <= most
        assert leaks.shared_bytes() < 2 * (most + 2) * MB  # each host may have blocks for them
        assert [np.max(ref.next(MAX_WAIT)) for _ in range(70)] == list(range(70))


def test_cancel_and_teardown_close_a_source_on_another_host(stages, source, tmp_path):
    with compiled(lambda feed: stages[2].bind("echo", source(feed))) as graph:
        for number in range(10):
            with graph.execute(feed := Feed(tmp_path / f"feed-{number}", size=MB // 4)) as ref:
                take(ref, number % 3)
            assert read_until(TaskCancelledError, ref) == []
            graph.drain(MAX_WAIT)
            assert not feed.is_open
        take(ref := graph.execute(feed := Feed(tmp_path / "last", size=MB)), 1)
    eventually(lambda: feed.is_closed)
    read_until((ChannelClosedError, TaskCancelledError), ref)


@pytest.mark.parametrize("decider", [1, 2], ids=["one host", "two hosts"])
def test_a_turn_sends_nothing_to_the_driver(stages, tmp_path, decider):
    def received_in(turns):
        before = bytes_received()
        assert graph.execute(Feed(tmp_path / "feed", range(turns))).get() == turns - 1
        return sum(count - before.get(sock, 0) for sock, count in bytes_received().items())

    with compiled(lambda feed: looping(stages[0], stages[decider], feed).last()) as graph:
        assert 0 < received_in(1000) < 1000


def test_a_value_from_outside_crosses_once_and_only_to_the_chosen_branch(stages):
    a, _, b, local = stages

    def build(inp):
        large = local.bind("apply", pattern, 4 * MB)
        items = playing(a, inp[1])
        return cond(
            inp[0],
            lambda: b.bind("apply", operator.getitem, large, items).last(),
            lambda: items.last(),
        )

    def run(test):
        assert graph.execute(test, range(100)).get() == (pattern(4 * MB)[99] if test else 99)
        graph.drain(MAX_WAIT)

    with compiled(build) as graph:
        assert received_during(lambda: run(False), [b]) < MB
        assert 4 * MB < received_during(lambda: run(True), [b]) < 5 * MB


def test_a_frozen_host_in_the_branch_that_is_not_chosen_holds_up_nothing(stages):
    a, _, b, _ = stages

    def build(inp):
        value = a.bind("echo", inp)
        return cond(value, lambda: a.bind("add", value, 1), lambda: b.bind("echo", value))

    with compiled(build) as graph:
        with stopped(b.process.pid):
            assert list(graph.map(range(1, 200))) == list(range(2, 201))
        assert graph.execute(0).get() == 0


def test_a_collective_in_a_loop_spans_hosts(stages):
    def build(start):
        with Loop(*[start] * 4, max_turns=10) as loop:
            parts = [actor.bind("echo", x) for actor, x in zip(stages, loop.state, strict=True)]
            totals = allreduce.bind(parts)
            loop.repeat(*totals, until=stages[2].bind("apply", operator.not_, totals[2]))
        return totals[0]

    with compiled(build) as graph:
        refs = [graph.execute(np.array([n])) for n in range(4)]
        refs.pop().cancel()
        got = [[item.item() for item in ref] for ref in refs]
    assert got == [[0], *([n << 2 * turn for turn in range(1, 11)] for n in (1, 2))]


def test_a_death_on_one_host_closes_the_sources_on_another(stages, source, tmp_path):
    (victim,) = stages_on(TWO)
    try:
        with compiled(lambda feed: victim.bind("echo", source(feed))) as graph:
            take(ref := graph.execute(feed := Feed(tmp_path / "feed", size=MB)), 3)
            victim.process.kill()
            items = [item[-1] for item in read_until(ChannelError, ref, "died")]
            assert items == list(range(3, 3 + len(items)))
            eventually(lambda: feed.is_closed)
    finally:
        victim.end()
