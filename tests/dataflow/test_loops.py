"""Loops: their turns, their state, and their places."""

import operator
import os
import threading

import numpy as np
import pytest

from tensorwire.dag import InputNode, Loop
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually

from .stages import Cache, Counted, Journal, compiled, looping, read_until, take


@pytest.mark.parametrize("places", ["one actor", "three", "async"])
def test_each_turn_gets_the_state_of_the_last_and_gives_an_item(stages, async_stages, places):
    actors = {"one actor": stages[:1] * 3, "three": stages, "async": [*async_stages, stages[0]]}
    a, b, c = actors[places]

    def build(inp):
        with Loop(inp[0], 1) as loop:
            previous, current = loop.state
            following = b.obey.bind(a.add.bind(previous, current))
            loop.repeat(current, following, until=c.apply.bind(operator.ge, following, inp[1]))
        return [following, previous, c.apply.bind(sum, following.collect())]

    with compiled(build) as graph:
        long, short = graph.execute(0, 10), graph.execute(5, 0)
        assert [ref.get() for ref in short] == [[6], [5], 6]
        assert [ref.get() for ref in long] == [[1, 2, 3, 5, 8, 13], [0, 1, 1, 2, 3, 5], 32]


def test_a_loop_ends_at_until_or_max_turns_whichever_comes_first(stages, new_feed):
    with compiled(lambda feed: looping(*stages[:2], feed, max_turns=3)) as graph:
        for orders, turns in (([0], 1), ([0, 1], 2), ([0, 1, 2], 3), (None, 3)):
            assert graph.execute(feed := new_feed(orders)).get() == list(range(turns))
            graph.drain(MAX_WAIT)
            assert feed.made == turns


def test_one_loop_can_follow_another_and_two_can_run_side_by_side(stages):
    a, b, c = stages

    def doubling(actor, start, turns):
        with Loop(start, max_turns=turns) as loop:
            value = actor.add.bind(*loop.state * 2)
            loop.repeat(value, until=b.apply.bind(operator.not_, value))
        return value.last()

    with compiled(lambda x: b.add.bind(doubling(c, doubling(a, x, 3), 2), doubling(a, x, 1))) as g:
        assert list(g.map(range(20))) == [34 * n for n in range(20)]


def test_no_turn_passes_through_the_driver(ray, stages, spawn, new_feed, gate):
    def start(instance):
        instance.graph = compiled(lambda feed: looping(a, b, feed).last())
        instance.ref = instance.graph.execute(feed)
        return os.getpid()

    def finish(instance):
        with instance.graph:
            return instance.ref.get()

    a, b, _ = stages
    driver, feed = spawn(), new_feed([gate, *range(1000)])
    pid = ray.get(driver.__ray_call__.remote(start))
    gate.wait_until_reached()
    with stopped(pid):
        gate.open()
        eventually(lambda: feed.made == 1001)
    assert ray.get(driver.__ray_call__.remote(finish), timeout=MAX_WAIT) == 999


def test_a_value_from_outside_is_sent_once(stages, journal):
    a, b, c = stages

    def build(stop):
        outside = c.apply.bind(Counted, journal)
        with Loop(0) as loop:
            count = a.apply.bind(lambda n, _: n + 1, *loop.state, outside)
            loop.repeat(count, until=b.apply.bind(operator.eq, count, stop))
        return count.last()

    with compiled(build) as graph:
        assert graph.execute(100).get() == 100
    assert journal.lines() == ["sent"]


def test_constants_in_the_initial_state_are_copied_for_each_execution(stages):
    def grow(items, array, item):
        items.append(item)
        array += item
        return items, array, len(items) == 3

    def build(item):
        with Loop([], np.zeros(1, int)) as loop:
            *state, done = stages[0].apply.options(num_returns=3).bind(grow, *loop.state, item)
            loop.repeat(*state, until=done)
        return [node.last() for node in state]

    with compiled(build) as graph:
        for n, (items, array) in enumerate([graph.execute(n) for n in range(5)]):
            assert (items.get(), array.get().tolist()) == ([n] * 3, [3 * n])


def test_the_next_state_may_be_a_constant_an_outside_value_or_the_same_state(stages):
    def build(inp):
        with Loop("a", "b", inp[0], max_turns=3) as loop:
            seen = stages[0].add.bind(0)
            joined = stages[1].apply.bind("".join, list(loop.state))
            loop.repeat("c", inp[1], loop.state[2], until=seen)
        return joined

    with compiled(build) as graph:
        assert graph.execute("x", "y").get() == ["abx", "cyx", "cyx"]


def test_no_step_starts_a_turn_before_until_is_known_to_be_false(stages, journal, gate):
    a, b, c = stages

    def build(inp):
        with Loop(0) as loop:
            count = a.add.bind(a.note.bind(journal, *loop.state), 1)
            stateless = c.note.bind(journal, "stateless")
            loop.repeat(count, until=b.apply.bind(lambda n: gate.pass_through() or n == 2, count))
        return [count, stateless]

    with compiled(build) as graph, compiled(lambda x: c.echo.bind(a.play.bind(x))) as other:
        counts, stateless = graph.execute(None)
        assert (counts.next(MAX_WAIT), stateless.next(MAX_WAIT)) == (1, "stateless")
        assert other.execute(range(200)).get() == list(range(200))
        assert sorted(journal.lines()) == ["0", "stateless"]
        gate.open()
        assert (counts.get(), stateless.get()) == ([2], ["stateless"])
    assert sorted(journal.lines()) == ["0", "1", "stateless", "stateless"]


class Verdict:
    """It has a truth only where it was made, and cannot be sent."""

    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def __bool__(self):
        return bool(self.value)


def test_until_is_passed_to_bool_where_it_is_made(stages):
    a, b, _ = stages

    def build(verdicts):
        with Loop(0) as loop:
            count = a.add.bind(*loop.state, 1)
            done = b.apply.bind(lambda n, all: Verdict(all[n - 1]), count, verdicts)
            loop.repeat(count, until=done)
        return count

    with compiled(build) as graph:
        assert graph.execute([0, "", [], None, np.zeros(1), "yes"]).get() == [1, 2, 3, 4, 5, 6]
        assert read_until(ValueError, graph.execute([0, np.ones(2)]), "ambiguous")[0] == 1


def test_a_node_has_no_truth_of_its_own(stages):
    with InputNode() as inp, pytest.raises(TypeError):
        bool(stages[0].echo.bind(inp))


def test_state_of_one_actor_is_the_object_itself_and_each_execution_has_its_own(stages):
    def keep(state):
        state = state or [threading.Lock()]
        return state, id(state)

    def build(_):
        with Loop(None, max_turns=100) as loop:
            state, identity = stages[0].apply.options(num_returns=2).bind(keep, *loop.state)
            loop.repeat(state, until=stages[1].apply.bind(operator.not_, identity))
        return identity

    with compiled(build) as graph:
        refs = [graph.execute(None) for _ in range(3)]
        firsts = [ref.next(MAX_WAIT) for ref in refs]
        assert len(set(firsts)) == 3
        assert [ref.get() for ref in refs] == [[first] * 99 for first in firsts]


@pytest.mark.parametrize("keeper", ["sync", "async"])
def test_state_is_dropped_on_the_step_thread_before_the_place_is_given_to_another(
    stages, async_stages, new_feed, journal, keeper
):
    """Whether its execution ends, fails on either actor, or is cancelled. The refs stay."""
    actor = stages[0] if keeper == "sync" else async_stages[0]
    feeds = [new_feed(orders) for orders in (None, [0, 1], [0, KeyError()], [0, 1, 2], [0])]
    feeds[3].is_last = operator.truediv  # the other actor's step raises TypeError
    for feed in feeds:
        feed.path = journal.path
    with compiled(lambda feed: looping(actor, stages[1], feed, max_active=1)) as graph:
        refs = [graph.execute(feed) for feed in feeds]
        take(refs[0], 3)
        refs[0].cancel()
        assert refs[1].get() == [0, 1] and read_until(KeyError, refs[2]) == [0]
        read_until(TypeError, refs[3])
        assert refs[4].get() == [0]
        graph.drain(MAX_WAIT)
        assert [line for line in journal.lines() if line != "item"] == ["opened", "closed"] * 5


def test_state_on_every_actor_is_dropped_before_the_place_is_given_to_another(stages, tmp_path):
    def keep(cache, journal, _):
        return cache or Cache(journal), False

    def build(_):
        with Loop(None, None, None, max_active=1, max_turns=2) as loop:
            caches, done = [], None
            for actor, cache in zip(stages, loop.state, strict=True):
                cache, done = actor.apply.options(num_returns=2).bind(keep, cache, journal, done)
                caches.append(cache)
            loop.repeat(*caches, until=done)
        return done.last()

    journal = Journal(tmp_path / "caches")
    with compiled(build) as graph:
        assert list(graph.map(range(30))) == [False] * 30
    assert journal.lines() == (["opened"] * 3 + ["closed"] * 3) * 30


def test_at_most_max_active_executions_are_in_the_loop_and_the_others_enter_in_turn(
    ray, stages, new_feed
):
    with compiled(lambda feed: looping(*stages[:2], feed, max_active=2)) as graph:
        feeds = [new_feed() for _ in range(5)]
        refs = [graph.execute(feed) for feed in feeds]
        assert take(refs[0], 200) == take(refs[1], 200)
        assert [feed.is_open for feed in feeds] == [True, True, False, False, False]
        refs[2].cancel()  # while it waits
        refs[1].cancel()
        assert take(refs[3], 200) == list(range(200))  # refs[0] is paused, and keeps its place
        assert [feed.is_open for feed in feeds] == [True, False, False, True, False]
        assert feeds[2].lines() == feeds[4].lines() == []


@pytest.mark.parametrize("asked", [0, 1], ids=["stream", "plain ref"])
def test_an_execution_whose_error_was_raised_leaves_its_place_and_keeps_its_items(stages, asked):
    def count(index, bad):
        if index == bad:
            raise KeyError(index)
        return index + 1

    def build(bad):
        with Loop(0, max_active=1, max_turns=8) as loop:
            loop.repeat(index := stages[0].apply.bind(count, *loop.state, bad))
            items = stages[1].echo.bind(index)
        return [items, items.last()]

    with compiled(build, stream_buffer_items=4) as graph:
        failed, following = graph.execute(6), graph.execute(None)
        eventually(failed[1].done)
        with pytest.raises(KeyError):
            failed[asked].get(MAX_WAIT)
        assert following[1].get(MAX_WAIT) == 8
        assert read_until(KeyError, failed[0]) == [1, 2, 3, 4, 5, 6]


def test_a_failure_before_the_loop_takes_no_place(stages, new_feed):
    a, b, c = stages
    with compiled(lambda x: looping(a, b, c.obey.bind(x), max_active=1)) as graph:
        refs = [graph.execute(order) for order in (KeyError(), KeyError(), new_feed([7]))]
        assert refs[2].get() == [7]
        assert read_until(KeyError, refs[0]) == read_until(KeyError, refs[1]) == []
