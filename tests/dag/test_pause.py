"""`paused()` covers every graph of this driver that has one of the actors."""

import asyncio
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually


def is_held(graph):
    return len(graph._session.result_table.pending())


def test_other_graphs_are_drained_and_held_for_all_but_the_caller(ray, workers, gate):
    a, b, c, _ = workers
    graph, other, unrelated = chain(a.echo), chain(b.obey, a.record), chain(c.echo)
    with graph, other, unrelated, ThreadPoolExecutor(3) as pool:
        other.execute(gate)
        with pytest.raises(TimeoutError, match=r"(?s)another graph.*running Worker.obey"):
            graph.paused(0.05).__enter__()
        gate.open()
        with graph.paused(), chain(a.record) as new:
            assert ray.get(a.history.remote()) == ["passed"]
            held = [pool.submit(one.execute, "held") for one in (other, new)]
            eventually(lambda: is_held(other) and is_held(new))
            assert pool.submit(unrelated.execute, 1).result(MAX_WAIT).get(MAX_WAIT) == 1
            refs = [other.execute(n) for n in range(200)]  # more than there is room for
            assert ray.get(refs) == [*range(200)] and not futures.wait(held, 0).done
            new.drain()
            assert ray.get(a.history.remote()) == ["passed", *range(200)]
        assert held[0].result(MAX_WAIT).get(MAX_WAIT) == "held"


def test_the_work_of_a_dropped_graph_is_waited_for(workers, gate):
    with chain(workers[0].echo) as graph:
        dropped = chain(workers[1].obey, workers[0].record)
        dropped.execute(gate)
        supervisor = dropped._session.supervisor
        del dropped
        with pytest.raises(TimeoutError, match="another graph"):
            graph.paused(0).__enter__()
        gate.open()
        with graph.paused():
            assert supervisor.result_table.completed == 1
    assert supervisor.stopped.wait(MAX_WAIT)


def test_a_task_and_its_children_pass_the_tasks_that_it_holds(ray, workers, gate):
    a, b, *_ = workers

    async def ask(value):
        return await (await other.execute_async(value))

    async def held_request(paused):
        await paused.wait()
        return await ask("held")

    async def main():
        held = asyncio.create_task(held_request(paused := asyncio.Event()))
        await other.execute_async(gate)
        with pytest.raises(TimeoutError, match="another graph"):
            await graph.paused(0.05).__aenter__()
        gate.open()
        async with graph.paused():
            paused.set()
            while not is_held(other):
                await asyncio.sleep(0)
            assert await asyncio.gather(*map(ask, range(200))) == [*range(200)]
            assert not held.done()
        assert await held == "held"

    with chain(a.echo) as graph, chain(b.obey, a.record) as other:
        asyncio.run(main())
    history = ray.get(a.history.remote())
    assert (history[0], history[-1], len(history)) == ("passed", "held", 202)


def test_another_task_cannot_pass_a_pause_by_blocking_the_loop(ray, workers):
    async def blocking_request(paused):
        await paused.wait()
        other.execute("passed")

    async def main():
        request = asyncio.create_task(blocking_request(paused := asyncio.Event()))
        async with graph.paused():
            paused.set()
            with pytest.raises(RuntimeError, match="another task of this thread has paused"):
                await request
            assert other.execute("own").get(MAX_WAIT) == "own"

    with chain(workers[0].echo) as graph, chain(workers[0].record) as other:
        asyncio.run(main())
    assert ray.get(workers[0].history.remote()) == ["own"]


@pytest.mark.parametrize("is_async", [False, True])
def test_to_pause_one_graph_is_no_way_past_the_pause_of_another(ray, workers, is_async):
    def request():
        with other.paused():
            return asyncio.run(graph.execute_async("held")) if is_async else graph.execute("held")

    actor = workers[0]
    with chain(actor.record) as graph, chain(actor.echo) as other, ThreadPoolExecutor(1) as pool:
        with graph.paused():
            held = pool.submit(request)
            eventually(lambda: held.done() or is_held(graph))
            assert ray.get(actor.history.remote()) == [] and not held.done()
        assert held.result(MAX_WAIT).get(MAX_WAIT) == "held"
