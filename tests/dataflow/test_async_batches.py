"""Batched steps on an async actor, whose batches are tasks of its event loop."""

import pytest

from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

from .batchers import results, until_waiting
from .stages import compiled


def test_an_async_step_gathers_while_a_batch_runs_and_overlaps_full_ones(
    ray,
    async_batchers,
    batches,
    gate,
):
    actor = async_batchers[0]
    with compiled(actor.four.bind) as graph:
        first = graph.execute(gate)
        gate.wait_until_reached()
        refs = [graph.execute(order) for order in (0, KeyError(), 2, 3, 4, (IndexError(),))]
        assert results(refs[:4]) == [0, KeyError, 2, 3]
        until_waiting(ray, actor, 2)
        gate.open()
        assert results([first, *refs[4:]]) == ["passed", IndexError, IndexError]
    assert list(map(len, batches(actor))) == [1, 4, 2]


def test_an_async_batch_is_cancelled_only_with_the_last_of_its_executions(
    ray,
    async_batchers,
    batches,
    new_gate,
):
    actor = async_batchers[0]
    with compiled(actor.four.bind) as graph:
        for cancels_all in (False, True):
            first, second = new_gate(), new_gate()
            graph.execute(first)
            first.wait_until_reached()
            refs = [graph.execute(second), graph.execute(1)]
            until_waiting(ray, actor, 2)
            first.open()
            second.wait_until_reached()
            refs[0].cancel()
            if cancels_all:
                refs[1].cancel()
            else:
                graph.status()
                second.open()
                assert refs[1].get() == 1
            graph.drain(MAX_WAIT)
    assert batches(actor) == [["gate"], ["gate", 1]] * 2 + ["cancelled"]


def block_the_loop(actor, gate):
    actor.apply.remote(gate.pass_through)
    gate.wait_until_reached()


def until_gathered(graph, count):
    """Needs no Ray call, which a blocked loop would not answer."""

    def gathered():
        (batches,) = graph.stats().batches
        return batches.waiting + sum(size * times for size, times in batches.sizes.items())

    eventually(lambda: gathered() == count)


@pytest.mark.parametrize("method", ["into_buffer", "into_list"])
def test_the_next_batch_does_not_change_the_results_of_the_last(async_batchers, gate, method):
    actor = async_batchers[0]
    with compiled(getattr(actor, method).bind) as graph:
        block_the_loop(actor, gate)
        refs = [graph.execute(n) for n in range(7)]
        until_gathered(graph, 7)
        gate.open()
        assert [row[0] for row in results(refs)] == list(range(7))


def test_a_running_batch_holds_up_no_call_with_another_key(async_batchers, gate):
    with compiled(async_batchers[0].by_type.bind) as graph:
        first = graph.execute(gate)
        gate.wait_until_reached()
        assert graph.execute("rare").get() == "rare"
        gate.open()
        assert first.get() == "passed"


def test_a_cancelled_call_leaves_a_batch_that_waits_for_the_loop(async_batchers, batches, gate):
    def submit_batch(values):
        before, refs = graph.stats().batches[0].count, list(map(graph.execute, values))
        eventually(lambda: graph.stats().batches[0].count > before)
        return refs

    actor = async_batchers[0]
    with compiled(actor.four.bind) as graph:
        block_the_loop(actor, gate)
        refs = submit_batch([0]) + submit_batch([1, 2, 3, 4])
        refs.pop(2).cancel()
        refs += submit_batch([5, 6, 7, 8])  # which arrives after the cancellation
        gate.open()
        assert results(refs) == [0, 1, 3, 4, 5, 6, 7, 8]
    assert batches(actor) == [[0], [1, 3, 4], [5, 6, 7, 8]]
