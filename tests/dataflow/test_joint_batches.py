"""Batched steps in lockstep, and collectives that run once for a batch."""

import random
import time
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import CPUCommunicator, collective
from tensorwire.dag import (
    CompileError,
    Loop,
    allgather,
    allreduce,
    alltoall,
    broadcast,
    lockstep,
    reduce,
    reducescatter,
)
from tests.dag.helpers import repeat
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually, our_threads

from .batchers import results, until_waiting
from .stages import Journal, compiled, read_until, take

#: So large that an allreduce does not travel with its headers.
LARGE = 20_000


def test_a_tensor_parallel_loop_runs_one_collective_for_each_batch(
    ray, batchers, batches, patch_in, journal
):
    original = CPUCommunicator.allreduce

    def counted(*args):
        journal.note("allreduce")
        return original(*args)

    def build(start):
        with Loop(start, start) as loop:
            shards = zip(batchers, loop.state, strict=True)
            totals = allreduce.bind([actor.patient.bind(state) for actor, state in shards])
            loop.repeat(*totals, until=batchers[1].apply.bind(lambda x: x[0] >= 32, totals[1]))
        return [total.last() for total in totals]

    patch_in(batchers[0], "tensorwire.channels:CPUCommunicator.allreduce", counted)
    starts = [np.append(1.0, np.arange(LARGE + n)) for n in range(3)]
    with compiled(build) as graph:
        for start, refs in zip(starts, list(map(graph.execute, starts)), strict=True):
            for ref in refs:
                np.testing.assert_array_equal(ref.get(), 32 * start)
    one, other = ([list(map(len, batch)) for batch in batches(actor)] for actor in batchers)
    assert one == other and list(map(len, one)) == [3] * 5
    assert len(journal.lines()) == 5
    ray.get([actor.forget.remote() for actor in batchers])  # the logs hold shared memory


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (allreduce, {}, lambda a, b: [a + b, a + b]),
        (reduce, {"root": 1}, lambda a, b: [None, a + b]),
        (broadcast, {"root": 1}, lambda a, b: [b, b]),
        (allgather, {}, lambda a, b: [np.concatenate([a, b])] * 2),
        (reducescatter, {}, lambda a, b: np.split(a + b, 2)),
        (alltoall, {}, lambda *own: np.concatenate([np.split(np.array(x), 2) for x in own], 1)),
    ],
)
def test_each_collective_gives_each_call_of_a_batch_its_own_result(
    batchers, kind, options, expected
):
    def build(x):
        return kind.bind([actor.patient.bind(x[n]) for n, actor in enumerate(batchers)], **options)

    arrays = [np.arange(12.0).reshape(4, 3), np.arange(2.0), np.arange(12).reshape(2, 6).T]
    arrays += [np.zeros((0, 2)), np.ones((2, 1, 2), np.float32), np.arange(8.0)[::2]]
    with compiled(build) as graph:
        first = (lambda a: None) if kind is broadcast else (lambda a: a)
        submitted = [graph.execute(first(array), array * 10) for array in arrays]
        for array, refs in zip(arrays, submitted, strict=True):
            for ref, own in zip(refs, expected(array, array * 10), strict=True):
                np.testing.assert_array_equal(ref.get(), own, strict=True)


def test_a_call_whose_inputs_do_not_fit_a_collective_fails_alone(batchers):
    def build(x):
        return allreduce.bind([actor.patient.bind(x[n]) for n, actor in enumerate(batchers)])[0]

    one = np.ones(1)
    pairs = [(one, np.ones(2)), (one, one), ("text", one), (KeyError(), one), (one, one)]
    with compiled(build) as graph:
        got = results([graph.execute(*pair) for pair in [*pairs, (one, one)]])
    assert got == [ValueError, 2, TypeError, KeyError, 2, 2]


class Stubborn(dict):
    def __init__(self):
        super().__init__(w=np.ones(1))


def test_the_trees_of_a_batch_share_one_collective_and_fail_alone(ray, batchers, patch_in, journal):
    original = CPUCommunicator.allreduce

    def counted(self, source, *rest):
        journal.note(len(source))
        return original(self, source, *rest)

    def build(x):
        sums = allreduce.bind([actor.patient.bind(x[n]) for n, actor in enumerate(batchers)])
        return [actor.echo.bind(total) for actor, total in zip(batchers, sums, strict=True)]

    patch_in(batchers[0], "tensorwire.channels:CPUCommunicator.allreduce", counted)
    big, one = np.ones(LARGE), np.ones(1)
    pairs = [({"w": big, "n": 1}, {"n": 2, "w": None}), (big, big), (None, [one, [big]])]
    sums = [{"w": big, "n": 3}, 2 * big, [one, [big]]]
    with compiled(build) as graph:
        for refs, total in zip([graph.execute(*pair) for pair in pairs], sums, strict=True):
            np.testing.assert_equal(results(refs), [total] * 2)
        assert journal.lines() == [str(3 * LARGE + 1)]
        pairs = [({"w": one}, {"w": big}), ({"w": one}, Stubborn), ({"w": one}, {"w": one})]
        unequal, stubborn, fine = [graph.execute(*pair)[1] for pair in pairs]
        with pytest.raises(ValueError, match=r"at \['w'\] .* has float64\[1\] and .*\[20000\]"):
            unequal.get()
        with pytest.raises(TypeError, match=r"Stubborn\.__init__"):
            stubborn.get()
        assert fine.get() == {"w": 2}
    ray.get([actor.forget.remote() for actor in batchers])  # the logs hold shared memory


def in_lockstep(methods, *columns):
    steps = [method.bind(*args) for method, *args in zip(methods, *columns, strict=True)]
    lockstep(steps)
    return steps


def test_a_batch_in_lockstep_waits_for_no_call_that_a_member_lacks(
    ray, batchers, async_stages, batches, gate
):
    def build(x):
        inputs = [x[0], async_stages[0].obey.bind(x[1])]
        return in_lockstep([actor.four for actor in batchers], inputs)

    with compiled(build) as graph:
        late, failed = graph.execute("passed", gate), graph.execute("failed", KeyError())
        assert results(graph.execute(1, 1)) == [1, 1] and results(failed) == [KeyError] * 2
        gate.open()
        assert results(late) == ["passed"] * 2
    assert batches(batchers[0]) == batches(batchers[1]) == [[1], ["passed"]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_in_lockstep_fits_the_size_and_key_of_every_member(batchers, batches, order):
    sized, keyed = batchers[::order]
    texts = ["a1", "b22222", "a3", "b4", "a5", 6, "b7", "a8"]
    with compiled(lambda x: in_lockstep([sized.by_size, keyed.by_key], [x, x])) as graph:
        got = [results(refs) for refs in list(map(graph.execute, texts))]
    assert got == [[TypeError if text == 6 else text] * 2 for text in texts]
    assert (ran := batches(sized)) == batches(keyed)
    assert all(len({text[0] for text in own}) == 1 and len("".join(own)) <= 6 for own in ran)


def test_a_cancelled_execution_leaves_the_batch_on_all_members(ray, batchers, batches):
    with compiled(lambda x: in_lockstep([a.patient for a in batchers], [x, x])) as graph:
        kept, cancelled = graph.execute(0), graph.execute("cancelled")
        until_waiting(ray, batchers[1], 2)
        cancelled[0].cancel()
        for actor in batchers:
            until_waiting(ray, actor, 1)
        assert list(map(results, [graph.execute(1), graph.execute(2), kept]))[2] == [0, 0]
    assert batches(batchers[0]) == batches(batchers[1]) == [[0, 1, 2]]


@pytest.fixture(params=["batchers", "async_batchers"])
def pair(request, ray):
    """Two actors in the named group "batch"."""
    actors = request.getfixturevalue(request.param)
    join = lambda rank: collective.init_collective_group(2, rank, "nccl", "batch")  # noqa: E731
    ray.get([actor.apply.remote(join, rank) for rank, actor in enumerate(actors)])
    yield actors
    ray.get([actor.apply.remote(collective.destroy_collective_group, "batch") for actor in actors])
    for actor in actors:
        eventually(lambda a=actor: "tensorwire-group" not in ray.get(a.apply.remote(our_threads)))


def add_up(journals, items):
    journals[0].note(items)
    totals = np.array(items)
    collective.allreduce(totals, "batch")
    return [KeyError() if total % 200 == 26 else total for total in totals.tolist()]


@pytest.mark.parametrize("seed", [0, *map(repeat, range(1, 6))])
def test_members_that_call_a_group_stay_in_step_through_cancels_errors_and_pauses(
    pair, stages, tmp_path, seed
):
    def build(x):
        items = stages[2].play.bind(x)
        inputs = [items, stages[1].echo.bind(items)]
        return in_lockstep([actor.call for actor in pair], [add_up] * 2, journals, inputs)

    journals, chance = [Journal(tmp_path / f"rank-{n}") for n in range(2)], random.Random(seed)
    with compiled(build, stream_buffer_items=8) as graph:
        failing = graph.execute(range(10, 50))
        cancelled = [graph.execute(range(n, n + 60)) for n in range(120, 1120, 100)]
        whole = {n: graph.execute(range(n, n + 60)) for n in range(2020, 2520, 100)}
        for refs in cancelled:
            take(refs[chance.randrange(2)], chance.randrange(12))
            refs[0].cancel()
        with graph.paused(midway=True):
            assert journals[0].lines() == journals[1].lines()
        assert [read_until(KeyError, ref) for ref in failing] == [[20, 22, 24]] * 2
        for n, refs in whole.items():
            assert results(refs) == [list(range(2 * n, 2 * n + 120, 2))] * 2
        graph.drain(MAX_WAIT)
    assert journals[0].lines() == journals[1].lines()
    assert any("," in line for line in journals[0].lines())


def test_steps_in_lockstep_are_all_batched_or_none(batchers):
    with pytest.raises(CompileError, match=r"Batcher\.four .* is batched and Batcher\.echo"):
        compiled(lambda x: in_lockstep([batchers[0].four, batchers[1].echo], [x, x]))


@pytest.mark.parametrize("slow", [0, 1])
def test_endless_batches_in_lockstep_starve_no_step_of_the_slower_member(batchers, batches, slow):
    def build(x):
        with Loop(x, x) as loop:
            orders = [nap if n == slow else None for n in range(2)]
            steps = in_lockstep([actor.four for actor in batchers], orders)
            loop.repeat(*steps, until=False)
        return steps[0].last()

    nap = partial(time.sleep, 0.005)
    with compiled(build) as endless, compiled(batchers[slow].echo.bind, ordered=False) as other:
        refs = [endless.execute(None) for _ in range(20)]
        eventually(lambda: len(batches(batchers[slow])) > 10)
        assert [other.execute(n).get(MAX_WAIT) for n in range(10)] == list(range(10))
        for ref in refs:
            ref.cancel()


@pytest.mark.parametrize("slow", [0, 1])
def test_endless_slow_steps_of_a_member_starve_no_batch_in_lockstep(batchers, slow):
    def build(x):
        with Loop(x) as loop:
            first = batchers[slow].apply.bind(nap, *loop.state)
            loop.repeat(second := batchers[slow].apply.bind(nap, first), until=False)
        return second.last()

    def nap(_):
        time.sleep(0.015)

    graph = compiled(lambda x: in_lockstep([actor.four for actor in batchers], [x, x]))
    with graph, compiled(build) as endless, endless.execute(0), endless.execute(0):
        assert [results(graph.execute(n)) for n in range(3)] == [[n, n] for n in range(3)]


@pytest.mark.parametrize("kind", ["batchers", "async_batchers"])
def test_state_in_lockstep_is_freed_however_its_execution_ends(request, new_feed, kind):
    def build(feed):
        with Loop(0, None, None, max_active=4) as loop:
            index, *caches = loop.state
            methods = [actor.take_turns.options(num_returns=3) for actor in actors]
            one, other = in_lockstep(methods, [index] * 2, caches, [feed] * 2)
            index, is_last = actors[1].decide_all.options(num_returns=2).bind(other[1], feed)
            loop.repeat(index, one[2], other[2], until=is_last)
        return one[0]

    actors = request.getfixturevalue(kind)
    feeds = [new_feed(orders) for orders in (None, [0, KeyError()], [0, 1, 2], None) * 2]
    with compiled(build) as graph:
        refs = list(map(graph.execute, feeds))
        for endless, failing, done, _ in (refs[:4], refs[4:]):
            assert take(endless, 2) == [0, 1] and done.get() == [0, 1, 2]
            assert read_until(KeyError, failing) == [0]
            endless.cancel()
        eventually(lambda: not any(feed.is_open for feed in feeds[:3] + feeds[4:7]))
    eventually(lambda: all(feed.is_closed and not feed.is_open for feed in feeds))
