"""Which calls a batched step gets together, and what each gets back."""

import asyncio
import functools
import sys
import threading

import numpy as np
import pytest

from tensorwire.dag import CompileError, Loop, Replicas, batched, cond
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

from .batchers import Batcher, busy, results, until_waiting
from .stages import compiled, output_of, read_until, take


@pytest.fixture
def actor(batchers):
    return batchers[0]


def test_a_batch_takes_all_that_waits_and_a_lone_call_does_not_wait(
    actor, batches, together, capsys
):
    with compiled(actor.four.bind) as graph:
        assert graph.execute("alone").get() == "alone"
        assert results(together(actor, graph, range(10))) == list(range(10))
        graph.explain()
        assert "since Batcher.four is batched" in capsys.readouterr().out
    assert batches(actor) == [["alone"], [0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_map_keeps_enough_in_flight_to_fill_a_batch(actor):
    with compiled(actor.twenty.bind) as graph:
        assert list(graph.map(range(40))) == list(range(40))


def test_a_method_may_reorder_empty_and_keep_its_lists(actor, together):
    def rearrange(values, others):
        values.reverse()
        rearrange.kept = doubled = tuple(2 * value for value in reversed(values))
        values.clear()
        others[:] = doubled
        return others

    with compiled(lambda x: actor.call.bind(rearrange, x, x)) as graph:
        assert results(together(actor, graph, range(5))) == [0, 2, 4, 6, 8]


def test_a_direct_or_remote_call_passes_the_lists_itself(ray, actor):
    assert ray.get(actor.four.remote([1, 2, 3, 4, 5])) == Batcher().four([1, 2, 3, 4, 5])


def test_a_batch_takes_several_items_of_several_streams(ray, actor, stages, batches):
    with compiled(lambda x: actor.patient.bind(stages[0].play.bind(x))) as graph:
        first = graph.execute("ab")
        until_waiting(ray, actor, 2)
        second = graph.execute("wxyz")
        assert results([first, second]) == [list("ab"), list("wxyz")]
    assert batches(actor) == [list("abw"), list("xyz")]


def test_a_long_stream_keeps_its_order_through_two_batched_steps(batchers, stages):
    a, b = batchers
    with compiled(lambda x: b.four.bind(a.many.bind(stages[0].play.bind(x)))) as graph:
        ranges = [range(n, 300 * n) for n in range(4)]
        assert results([graph.execute(one) for one in ranges]) == list(map(list, ranges))


def test_items_that_are_made_on_the_same_actor_are_batched_as_they_were(actor):
    def reuse(count):
        buffer = np.zeros(1)
        for buffer[0] in range(count):
            yield buffer

    with compiled(lambda x: actor.patient.bind(actor.generate.bind(reuse, x))) as graph:
        assert np.concatenate(graph.execute(9).get()).tolist() == list(range(9))


def test_a_result_is_sent_before_the_next_batch_can_change_it(actor, stages):
    def into_buffer(items, buffer=np.zeros((64, 1))):  # noqa: B008
        buffer[: len(items), 0] = items
        return buffer[: len(items)]

    def build(x):
        return actor.call.bind(into_buffer, stages[0].play.bind(x))

    with compiled(build, stream_buffer_items=4) as graph:
        got = results([graph.execute(range(n, n + 40)) for n in (0, 100)])
    assert np.concatenate(got).ravel().tolist() == [*range(40), *range(100, 140)]


def test_an_unread_stream_pauses_through_a_batched_step(actor, stages, new_feed):
    feed = new_feed()
    graph = compiled(lambda x: actor.many.bind(stages[0].play.bind(x)), stream_buffer_items=4)
    with graph, graph.execute(feed) as paused:
        eventually(lambda: feed.made >= 8)
        assert graph.execute(range(100)).get() == list(range(100))
        assert feed.made == 8
        assert take(paused, 20) == list(range(20))


def test_each_argument_is_a_list_with_an_entry_of_its_own_for_each_call(actor, together):
    def describe(values, constants, *, named):
        for value, constant in zip(values, constants, strict=True):
            constant.append(value)
        return [(constants[n], named[n], len(values)) for n in range(len(values))]

    def build(x):
        return list(actor.call.options(num_returns=3).bind(describe, x, [], named={"x": x}))

    with compiled(build) as graph:
        got = list(map(results, together(actor, graph, [1, 2])))
    assert got == [[[1], {"x": 1}, 2], [[2], {"x": 2}, 2]]


def test_size_counts_toward_the_limit_and_a_larger_call_runs_alone(actor, batches, together):
    texts = ["aa", "bbb", "cc", "d" * 9, "", "eeee", "ff", "g"]
    with compiled(actor.by_size.bind) as graph:
        assert results(together(actor, graph, texts)) == texts
    assert batches(actor) == [["aa", "bbb"], ["cc"], ["d" * 9], ["", "eeee", "ff"], ["g"]]


def test_only_calls_with_one_key_share_a_batch_and_a_full_one_overtakes(actor, batches):
    with compiled(actor.by_key.bind) as graph:
        waiting, *others = map(graph.execute, ["a1", "b1", "b2"])
        assert results(others) == ["b1", "b2"]
        assert results([graph.execute("a2"), waiting]) == ["a2", "a1"]
    assert batches(actor) == [["b1", "b2"], ["a1", "a2"]]


def test_an_item_does_not_overtake_one_of_its_stream_for_its_key(ray, actor, batches):
    with compiled(lambda x: actor.by_key.bind(x.each())) as graph:
        mixed = graph.execute(["a1", "b1", "b2"])
        until_waiting(ray, actor, 2)
        assert results([graph.execute(["a2"]), mixed]) == [["a2"], ["a1", "b1", "b2"]]
    assert batches(actor) == [["a1", "a2"], ["b1", "b2"]]


def test_other_steps_run_while_a_batch_waits_and_its_time_runs_out(ray, actor, batches):
    with compiled(actor.patient.bind) as patient, compiled(actor.brief.bind) as brief:
        first = patient.execute(1)
        until_waiting(ray, actor, 1)
        assert brief.execute("late").get() == "late"
        assert results([patient.execute(2), patient.execute(3), first]) == [2, 3, 1]
    with compiled(actor.brief.bind) as alone:
        assert alone.execute("alone").get() == "alone"
    assert batches(actor) == [["late"], [1, 2, 3], ["alone"]]


def test_branches_batch_the_calls_and_items_that_chose_them(actor, batches, together):
    def choose(x):
        return cond(x, lambda: actor.patient.bind(x), lambda: "no")

    with compiled(choose) as graph:
        assert results(together(actor, graph, [1, 0, 2, 0, 3])) == [1, "no", 2, "no", 3]
    with compiled(lambda x: choose(x.each())) as graph:
        items = [0, 4, 0, 0, 5, 6, 0, 7, 8, 0, 9, 0]
        assert graph.execute(items).get() == [item or "no" for item in items]
    assert batches(actor) == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_an_actors_steps_run_in_bind_order_around_a_batch(actor, batches, together):
    def build(x):
        return [actor.record.bind(x[0]), actor.four.bind(x[1]), actor.record.bind(x[2])]

    with compiled(lambda x: build(x["of"])) as graph:
        for refs in together(actor, graph, [{"of": "aAx"}, {"of": "bBy"}]):
            results(refs)
    assert batches(actor) == ["a", "b", ["A", "B"], "x", "y"]


def test_a_backlog_of_batches_starves_no_other_graph(actor, batches, gate):
    with compiled(actor.four.bind) as one, compiled(actor.record.bind, ordered=False) as other:

        def endless(_):
            with Loop(0) as loop:
                loop.repeat(step := actor.call.bind(list, *loop.state), until=False)
            return step.last()

        with compiled(endless) as third, third.execute(0):
            assert [one.execute(n).get() + other.execute(n).get() for n in range(3)] == [0, 2, 4]


@pytest.mark.parametrize("length", [1, 1000])
def test_a_batchs_results_are_all_sent_before_the_next_step(
    ray, batchers, batches, together, gate, length
):
    """The results outnumber a ring's usual slots, and the longer ones need one each."""
    a, b = batchers

    def build(x):
        return [b.many.bind(a.many.bind(x[0])), a.obey.bind(x[1])]

    texts = [str(n) * length for n in range(100)]
    with compiled(lambda x: build(x["of"])) as graph:
        submitted = together(a, graph, [{"of": (text, gate)} for text in texts])
        eventually(lambda: sum(map(len, batches(b))) == len(texts))
        gate.open()
        assert results(refs[0] for refs in submitted) == texts
    assert batches(a) == [texts] and sum(batches(b), []) == texts  # noqa: RUF017


# Errors


def test_a_raised_error_fails_its_batch_and_a_returned_one_its_call(actor, together):
    orders = [1, KeyError(), 3, 4, 5, (IndexError(),), 7, 8, 9]
    with compiled(actor.four.bind) as graph:
        refs = together(actor, graph, orders)
        for ref in refs[4:8]:
            with pytest.raises(IndexError, match="in obeyed"):
                ref.get()
        assert results([*refs[:4], refs[8]]) == [1, KeyError, 3, 4, 9]


def test_an_error_takes_its_items_place(actor):
    with compiled(lambda x: actor.patient.bind(x.each())) as graph:
        ref = graph.execute([0, 1, 2, 3, KeyError(), 5])
        assert read_until(KeyError, ref, "item 4") == [0, 1, 2, 3]


class Table:
    """As a DataFrame: its length is that of its rows, but it gives the names of its columns."""

    columns = "x", "y", "z"

    def __len__(self):
        return 3

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda values: values[1:], ValueError, "batch of length 3, .* list of length 2"),
        (lambda values: None, TypeError, "must return a list .* one NoneType"),
        (lambda values: "abc", TypeError, "must return a list .* one str"),
        (lambda values: Table(), TypeError, "must return a list .* one Table"),
    ],
)
def test_a_result_that_is_no_list_of_the_right_length_fails_the_batch(
    actor, together, function, error, words
):
    with compiled(lambda x: actor.call.bind(function, x)) as graph:
        for ref in together(actor, graph, range(3)):
            with pytest.raises(error, match=words):
                ref.get()


def test_an_entry_that_cannot_be_split_or_sent_fails_only_its_call(actor, together):
    def pairs(sizes):
        return [(size,) * size if size else (threading.Lock(), 0) for size in sizes]

    with compiled(lambda x: actor.call.options(num_returns=2).bind(pairs, x)[0]) as graph:
        assert results(together(actor, graph, [2, 3, 0, 2])) == [2, ValueError, TypeError, 2]


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


def test_an_error_in_size_key_or_loading_fails_only_its_call(actor, stages, batches, together):
    with compiled(actor.by_size.bind) as graph:
        refs = together(actor, graph, ["a", 5, Unloadable(), "b"])
        with pytest.raises(TypeError, match="finding its size"):
            refs.pop(1).get()
        assert results(refs) == ["a", ZeroDivisionError, "b"]
    with compiled(actor.by_key.bind) as graph:
        refs = together(actor, graph, ["a1", "", [[]], "a2"])
        assert results(refs) == ["a1", IndexError, TypeError, "a2"]
    assert batches(actor) == [["a", "b"], ["a1", "a2"]]
    with compiled(lambda x: actor.by_size.bind(x.each())) as graph:
        assert read_until(TypeError, graph.execute(["a", "b", 5, "c"]), "item 2") == ["a", "b"]


# Leaving a batch


def test_a_cancelled_failed_or_late_execution_leaves_a_waiting_batch(
    ray, actor, stages, batches, gate
):
    def build(x):
        return [actor.patient.bind(x[0]), stages[0].obey.bind(x[1])]

    def fail_later():
        gate.pass_through()
        raise KeyError

    with compiled(build) as graph:
        cancelled, failing = graph.execute("cancelled", 0), graph.execute("failed", fail_later)
        until_waiting(ray, actor, 2)
        cancelled[0].cancel()
        gate.open()
        assert results(failing) == [KeyError] * 2
        until_waiting(ray, actor, 0)
        with pytest.raises(TimeoutError):
            graph.options(deadline=0.1).execute("late", 0)[0].get()
        graph.drain(MAX_WAIT)
        assert results([graph.execute(n, 0)[0] for n in range(3)]) == [0, 1, 2]
    assert batches(actor) == [[0, 1, 2]]


def test_a_call_that_is_cancelled_while_the_actor_is_busy_does_not_run(actor, batches, gate):
    with compiled(actor.four.bind) as graph:
        busy(actor, gate)
        refs = [graph.execute(n) for n in range(3)]
        refs.pop(1).cancel()
        graph.status()
        gate.open()
        assert results(refs) == [0, 2]
    assert batches(actor) == [[0, 2]]


def test_a_pause_holds_the_calls_that_wait(ray, batchers, batches, new_feed):
    keeper, decider = batchers
    with compiled(lambda feed: decoding(keeper, decider, feed).last()) as graph:
        refs = [graph.execute(new_feed()) for _ in range(20)]
        for _ in range(3):
            with graph.paused(midway=True):
                before = list(map(batches, batchers))
                assert list(map(batches, batchers)) == before
            eventually(lambda: len(batches(decider)) > len(before[1]))  # noqa: B023
        for ref in refs:
            ref.cancel()


def test_teardown_finishes_the_calls_that_wait(actor):
    with compiled(actor.brief.bind) as graph:
        refs = [graph.execute(n) for n in range(3)]
    assert results(refs) == [0, 1, 2]


# Loops


def decoding(keeper, decider, feed, **options):
    with Loop(0, None, **options) as loop:
        item, index, cache = keeper.take_turns.options(num_returns=3).bind(*loop.state, feed)
        index, is_last = decider.decide_all.options(num_returns=2).bind(index, feed)
        loop.repeat(index, cache, until=is_last)
    return item


def test_a_loop_across_two_actors_keeps_its_batches_whole(ray, batchers, batches, new_feed):
    keeper, decider = batchers
    feeds = [new_feed(list(range(10 + n))) for n in range(8)]
    with compiled(lambda feed: decoding(keeper, decider, feed)) as graph:
        refs = [graph.execute(feed) for feed in feeds]
        assert results(refs) == [feed.orders for feed in feeds]
    sizes = [list(map(len, batches(actor))) for actor in batchers]
    assert sum(sizes[0]) == sum(sizes[1]) == 108
    # Executions that start apart may stay apart, one group on each actor and one on its way.
    assert len(sizes[1]) <= len(sizes[0]) <= 3 * 17


@pytest.mark.parametrize("kind", ["batchers", "async_batchers", "main_thread_batchers"])
def test_state_stays_itself_and_is_freed_before_its_place_is_given_away(
    request,
    batchers,
    new_feed,
    journal,
    kind,
):
    keeper = request.getfixturevalue(kind)[0]
    endings = [[0, 1, 2], [0, KeyError()], None, [0, (IndexError(),)], [0]]
    feeds = [new_feed(orders) for orders in endings]
    for feed in feeds:
        feed.path = journal.path
    with compiled(lambda feed: decoding(keeper, batchers[1], feed, max_active=1)) as graph:
        done, returned, cancelled, raised, last = map(graph.execute, feeds)
        assert take(cancelled, 3) == [0, 1, 2]
        cancelled.cancel()
        assert read_until(KeyError, returned) == read_until(IndexError, raised) == [0]
        assert results([done, last]) == [[0, 1, 2], [0]]
        graph.drain(MAX_WAIT)
        assert [line for line in journal.lines() if line != "item"] == ["opened", "closed"] * 5


@pytest.mark.parametrize("kind", ["batchers", "async_batchers"])
def test_state_is_freed_at_teardown(request, batchers, new_feed, kind):
    keeper, feeds = request.getfixturevalue(kind)[0], [new_feed() for _ in range(3)]
    with compiled(lambda feed: decoding(keeper, batchers[1], feed)) as graph:
        refs = list(map(graph.execute, feeds))
        assert [take(ref, 2) for ref in refs] == [[0, 1]] * 3
    eventually(lambda: all(feed.is_closed for feed in feeds))


# Kinds of step


def test_a_batch_runs_on_the_main_thread_if_the_actor_asks(main_thread_batchers):
    with compiled(main_thread_batchers[0].is_on_main_thread.bind) as graph:
        assert list(graph.map(range(6))) == [True] * 6


def test_functions_and_the_actors_of_class_nodes_are_batched(ray):
    def passed_on(function):
        return functools.wraps(function)(lambda values: function(values))

    three = batched(max_size=3, max_wait=1000)

    @ray.remote(num_cpus=0)
    @three
    def count(values):
        return [(value, len(values)) for value in values]

    @ray.remote(num_cpus=0)
    @three
    @passed_on
    async def count_later(values):
        await asyncio.sleep(0)
        return [(*value, len(values)) for value in values]

    def build(x):
        return ray.remote(num_cpus=0)(Batcher).bind().patient.bind(count_later.bind(count.bind(x)))

    with compiled(build) as graph:
        assert results([graph.execute(n) for n in range(3)]) == [(n, 3, 3) for n in range(3)]


def test_a_handle_from_another_process_is_batched(ray, stages):
    def make(batched=batched):
        @ray.remote(num_cpus=0)
        class Made:
            @batched(max_size=2, max_wait=1000)
            def count(self, values):
                return [len(values)] * len(values)

        return Made.remote()

    actor = ray.get(stages[0].apply.remote(make))
    with compiled(actor.count.bind) as graph:
        assert results([graph.execute(0), graph.execute(0)]) == [2, 2]


@pytest.mark.parametrize("ordered", [True, False])
def test_a_decorator_that_the_driver_cannot_see_is_refused(actor, monkeypatch, ordered):
    monkeypatch.setattr("tensorwire.dag.compat.adopt.method_body", lambda *_: None)
    with pytest.raises(CompileError, match="four is batched in its actor"):
        compiled(actor.four.bind, ordered=ordered)


def test_what_cannot_be_batched_does_not_compile(ray, actor, async_batchers):
    @ray.remote
    @batched(max_size=2)
    def generate(values):
        yield values

    @ray.remote
    @batched(max_size=2)
    def anything(*columns):
        return columns

    for build, words in (
        (generate.bind, "generator, which cannot be batched"),
        (generate.options(num_returns=1).bind, "generator, which cannot be batched"),
        (lambda x: async_batchers[0].four.bind(x.each().iterator()), "cannot take an iterator"),
        (lambda x: anything.bind(), "needs an argument"),
    ):
        with pytest.raises(CompileError, match=words):
            output_of(build).compile()
    with pytest.raises(CompileError, match=r"ordered=True, since Batcher\.four is batched"):
        compiled(actor.four.bind, ordered=True)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"max_size": 0}, ValueError, "max_size must be a positive integer"),
        ({"max_size": 1.5}, ValueError, "max_size must be a positive integer"),
        ({"max_size": len}, TypeError, "needs its arguments"),
        ({"max_wait": -1}, ValueError, "max_wait must be finite"),
        ({"max_wait": float("inf")}, ValueError, "max_wait must be finite"),
        ({"max_wait": "1"}, TypeError, "max_wait must be a number"),
        ({"size": 3}, TypeError, "size must be a sync function"),
        ({"key": asyncio.sleep}, TypeError, "key must be a sync function"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        batched(**{"max_size": 2, **arguments})


class Boundless:
    @batched(max_size=sys.maxsize)
    def any_size(self, values):
        return values

    @batched(max_size=2, max_wait=sys.float_info.max)
    def any_wait(self, values):
        return values


@pytest.mark.parametrize("method", ["any_size", "any_wait"])
def test_the_largest_numbers_mean_no_limit(plain, method):
    step = getattr(Replicas([plain(Boundless)]), method)
    with compile_plain(output_of(step.bind)) as graph:
        assert list(graph.options(deadline=sys.maxsize).map(range(4))) == [0, 1, 2, 3]
        assert graph.recover(timeout=sys.maxsize) == []


def test_the_decorator_takes_functions_and_leaves_the_original_unbatched(ray, actor):
    def function(values, scale=2, *, more=1):
        return [value * scale + more for value in values]

    with pytest.raises(TypeError, match=r"below @ray\.remote"):
        batched(2)(ray.remote(function))
    with pytest.raises(TypeError, match="goes on a `def`"):
        batched(2)(functools.partial(function))
    assert batched(2)(staticmethod(function))([1]) == [3] and not vars(function)


def test_a_death_fails_the_calls_that_run_and_those_that_wait(ray, spawn, gate):
    actor = spawn(Batcher)
    with compiled(actor.patient.bind) as graph:
        refs = [graph.execute(order) for order in (gate, 1, 2, 3)]
        gate.wait_until_reached()
        ray.kill(actor)
        for ref in refs:
            with pytest.raises(ray.exceptions.RayActorError):
                ref.get()
