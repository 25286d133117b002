"""An actor takes higher priorities first, and the oldest first among equals."""

import pytest

from tensorwire.dag import Loop, lockstep
from tests.support.leaks import eventually

from .batchers import busy, count_waiting, results, until_waiting
from .stages import AsyncStage, compiled

#: Each name has its priority, and they are in the order of execution.
PRIORITIES = {"low": -5, "a": 0, "high": 3, "b": 0, "top": 32767, "least": -32768, "also high": 3}
IN_ORDER = ["top", "high", "also high", "a", "b", "low", "least"]


def by_name(graph):
    return lambda name: graph.options(priority=PRIORITIES[name]).execute(name)


def test_ready_steps_run_by_priority(batchers, batches, together):
    actor = batchers[0]
    with compiled(actor.record.bind, ordered=False) as graph:
        assert results(together(actor, graph, PRIORITIES, by_name(graph))) == list(PRIORITIES)
    assert batches(actor) == IN_ORDER


def test_a_later_actor_knows_the_priority(batchers, stages, batches, gate):
    actor = batchers[0]
    with compiled(lambda x: actor.record.bind(stages[0].echo.bind(x)), ordered=False) as graph:
        busy(actor, gate)
        refs = list(map(by_name(graph), PRIORITIES))
        eventually(lambda: graph.stats().steps[0].count == len(refs))
        graph.status()
        gate.open()
        results(refs)
    assert batches(actor) == IN_ORDER


def test_the_steps_and_batches_of_several_graphs_run_by_priority(batchers, batches, gate):
    actor = batchers[0]
    one, other = (compiled(actor.record.bind, ordered=False) for _ in range(2))
    with one, other, compiled(actor.four.bind) as third:
        first = third.execute(gate)
        gate.wait_until_reached()
        graphs = {"top": other, "high": one, "also high": one, "a": third, "b": third, "low": one}

        def execute(name):
            ref = by_name(graph := graphs.get(name, other))(name)
            graph.status()
            return ref

        refs = list(map(execute, PRIORITIES))
        gate.open()
        results([first, *refs])
    assert batches(actor) == [["gate"], *IN_ORDER[:3], ["a", "b"], *IN_ORDER[5:]]


def test_a_batch_takes_the_highest_priorities(batchers, batches, together):
    actor = batchers[0]
    with compiled(actor.four.bind) as graph:
        results(together(actor, graph, PRIORITIES, by_name(graph)))
    assert batches(actor) == [IN_ORDER[:4], IN_ORDER[4:]]


def compiled_in_lockstep(actors, method):
    def build(x):
        lockstep(steps := [getattr(actor, method).bind(x) for actor in actors])
        return steps

    return compiled(build, ordered=False)


def test_a_batch_in_lockstep_takes_the_highest_priorities(ray, batchers, batches, gate):
    with compiled_in_lockstep(batchers, "four") as graph:
        busy(batchers[1], gate)
        submitted = list(map(by_name(graph), PRIORITIES))
        until_waiting(ray, batchers[0], len(submitted))
        gate.open()
        list(map(results, submitted))
    assert batches(batchers[0]) == batches(batchers[1]) == [IN_ORDER[:4], IN_ORDER[4:]]


@pytest.mark.parametrize("member", [0, 1])
def test_a_batch_in_lockstep_is_not_held_up_by_a_lower_one_that_is_starved(ray, batchers, member):
    def endless(x):
        with Loop(x) as loop:
            loop.repeat(step := batchers[member].echo.bind(*loop.state), until=False)
        return step.last()

    one, other = (compiled_in_lockstep(batchers, "four") for _ in range(2))
    with one, other, compiled(endless) as third:
        with third.execute(0):
            eventually(lambda: third.stats().steps[0].count)
            low = by_name(one)("low")
            for actor in batchers:
                eventually(lambda a=actor: low[0].done() or count_waiting_in(ray, a))
            for graph in (other, one):
                assert results(by_name(graph)("high")) == ["high"] * 2
        assert results(low) == ["low"] * 2


def count_waiting_in(ray, actor):
    return ray.get(actor.__ray_call__.remote(count_waiting))


def count_requests(_actor):
    from tensorwire.dag.runtime.worker.unordered.reservations import _reservation

    return len(_reservation._queue)


def test_an_actors_reservation_goes_to_the_highest_priority(ray, async_batchers, batches, gate):
    def most_requests():
        return max(ray.get([one.__ray_call__.remote(count_requests) for one in async_batchers]))

    holder, graph = (compiled_in_lockstep(async_batchers, name) for name in ("obey", "record"))
    with holder, graph:
        submitted = [holder.options(priority=-9).execute(gate)]
        gate.wait_until_reached()
        submitted += map(by_name(graph), PRIORITIES)
        eventually(lambda: most_requests() == len(submitted))
        gate.open()
        list(map(results, submitted))
    assert list(map(batches, async_batchers)) == [IN_ORDER] * 2


def test_a_free_place_in_a_loop_goes_to_the_highest_priority(batchers, async_stages, batches, gate):
    def build(x):
        with Loop(x, max_active=1) as loop:
            name = batchers[0].record.bind(async_stages[0].obey.bind(*loop.state))
            loop.repeat(name, until=name)
        return name.last()

    with compiled(build) as graph:
        first = graph.execute(gate)
        gate.wait_until_reached()
        refs = list(map(by_name(graph), PRIORITIES))
        eventually(lambda: len(graph.status().loops[0].waiting) == len(refs))
        refs.pop(2).cancel()
        eventually(lambda: len(graph.status().loops[0].waiting) == len(refs))
        gate.open()
        results([first, *refs])
    assert batches(batchers[0]) == ["passed", *(name for name in IN_ORDER if name != "high")]


class Narrow(AsyncStage):
    async def record(self, order):
        self.log.append(await self.obey(order))


def count_waiting_for_a_place(_actor):
    from tensorwire.dag.runtime.worker.unordered.tasks import _places

    return sum(not entry[2].done() for places in _places.values() for entry in places._waiting)


def test_a_free_place_on_an_async_actor_goes_to_the_highest_priority(ray, spawn, batches, gate):
    actor = spawn(Narrow, max_concurrency=1)

    def until_queued(count):
        eventually(lambda: ray.get(actor.__ray_call__.remote(count_waiting_for_a_place)) == count)

    with compiled(actor.record.bind, ordered=False) as graph:
        first = graph.execute(gate)
        gate.wait_until_reached()
        refs = list(map(by_name(graph), PRIORITIES))
        until_queued(7)
        refs.pop(4).cancel()
        until_queued(6)
        gate.open()
        results([first, *refs])
    assert batches(actor) == ["passed", *IN_ORDER[1:]]
