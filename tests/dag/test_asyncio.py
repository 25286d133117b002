"""Graphs from asyncio, and asynchronous actors in graphs."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.channels._native import _core
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support.actors import MAX_WAIT, chain


async def ask(graph, value):
    return await (await graph.execute_async(value))


@pytest.mark.parametrize("options", [{}, {"enable_asyncio": True}])
def test_outputs_can_be_gathered_and_awaited_again(workers, options):
    with InputNode() as n:
        output = MultiOutputNode([workers[0].add.bind(n, 1), workers[1].add.bind(n, 2)])

    async def main():
        refs = await graph.execute_async(10)
        assert await asyncio.gather(*refs) == [11, 12] == [await ref for ref in refs]
        assert await graph.execute(0)[1] == 2

    with output.compile(**options) as graph:
        asyncio.run(main())


def test_many_tasks_on_several_loops_share_a_graph(workers):
    async def main(name):
        sent = [(name, n) for n in range(1000)]
        assert await asyncio.gather(*(ask(graph, value) for value in sent)) == sent

    with chain(workers[0].echo, workers[1].echo) as graph, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: asyncio.run(main(name)), "abc"))


def test_cancelled_requests_harm_no_other_and_the_loop_runs_on(ray, workers, gate):
    async def main():
        first = await graph.execute_async(gate)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(first, 0.05)
        tasks = [asyncio.create_task(ask(graph, n)) for n in range(200)]  # more than there is room
        await asyncio.sleep(0.1)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.sleep(0)
        gate.open()  # reached only if none of the waits above blocks the loop
        assert await asyncio.gather(*tasks[1::2]) == list(range(1, 200, 2))
        assert await first == "passed"

    with chain(workers[0].obey, workers[1].record) as graph:
        asyncio.run(main())
    ran = ray.get(workers[1].history.remote())[1:]
    assert ran == sorted(ran) and 198 not in ran


def test_a_busy_client_does_not_starve_other_tasks(workers):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0.01, "ran"))
        while not other.done():
            await ask(graph, 1)
        return other.result()

    with chain(workers[0].echo) as graph:
        assert asyncio.run(main()) == "ran"


def test_errors_time_outs_and_teardown_reach_tasks(ray, workers, gate):
    async def main():
        with pytest.raises(KeyError):
            await ask(graph, KeyError())
        stuck = await limited.execute_async(gate)
        with pytest.raises(ray.exceptions.RayChannelTimeoutError):
            await stuck
        with pytest.raises(ray.exceptions.RayChannelTimeoutError, match="submit_timeout"):
            while True:
                await limited.execute_async(0)
        waiters = [asyncio.create_task(ask(graph, gate)) for _ in range(100)]
        await asyncio.to_thread(graph.teardown)
        errors = await asyncio.gather(*waiters, return_exceptions=True)
        assert all(isinstance(error, ChannelClosedError) for error in errors)
        with pytest.raises(RuntimeError, match="torn down"):
            await graph.execute_async(0)

    graph = chain(workers[0].obey)
    limited = chain(workers[1].obey, get_timeout=0.05, submit_timeout=0.05)
    asyncio.run(main())
    gate.open()
    limited.teardown()


def test_pausing_from_a_task(ray, workers):
    async def main():
        await graph.execute_async("before")
        async with graph.paused():
            held = asyncio.create_task(ask(graph, "after"))
            await workers[0].record.remote("swap")
            with pytest.raises(RuntimeError, match="this task has paused"):
                await graph.execute_async(0)
        await held
        await graph.drain_async()

    with chain(workers[0].record) as graph:
        asyncio.run(main())
    assert ray.get(workers[0].history.remote()) == ["before", "swap", "after"]


def test_an_async_actors_steps_run_on_its_own_loops(ray, spawn):
    @ray.remote(concurrency_groups={"io": 2})
    class Service:
        async def wait_for_flag(self, _):
            self.flag = asyncio.Event()
            await self.flag.wait()
            return threading.get_ident()

        async def raise_flag(self):
            while not hasattr(self, "flag"):
                await asyncio.sleep(0.01)
            self.flag.set()
            return threading.get_ident()

        def plain(self, _):
            return threading.get_ident()

        @ray.method(concurrency_group="io")
        async def grouped(self, _):
            return threading.get_ident()

        async def fail(self, error):
            raise error

    actor = Service.remote()
    with InputNode() as x:
        methods = (actor.wait_for_flag, actor.plain, actor.grouped)
        output = MultiOutputNode([method.bind(x) for method in methods])
    with output.compile() as graph:
        refs = graph.execute(0)
        main, io = ray.get([actor.raise_flag.remote(), actor.grouped.remote(0)])
        assert ray.get(refs, timeout=MAX_WAIT) == [main, main, io] and main != io
    with chain(actor.fail) as graph:
        for error in (KeyError("k"), SystemExit(3), asyncio.CancelledError()):
            with pytest.raises(ray.exceptions.RayTaskError, match=type(error).__name__):
                graph.execute(error).get(MAX_WAIT)
    assert ray.get(actor.plain.remote(0)) == main


def test_a_result_wakes_only_the_tasks_that_wait_for_it(workers, gate, monkeypatch):
    def arm(sources):
        looks.append(None)
        return real_arm(sources)

    async def main():
        refs = [await graph.execute_async(x) for x in (gate, *[lambda: time.sleep(1e-3)] * 199)]
        futures = [ref.as_future() for ref in reversed(refs)]
        await asyncio.sleep(0.01)
        gate.open()
        done, _ = await asyncio.wait(futures)
        assert len(done) == 200 and futures[-1].result() == "passed"

    looks, real_arm = [], _core.arm
    monkeypatch.setattr(_core, "arm", arm)
    with chain(workers[0].obey, max_inflight_executions=200) as graph:
        asyncio.run(main())
    assert 200 <= len(looks) < 5 * 200


def test_a_failure_wakes_its_task_while_an_earlier_execution_is_stuck(workers, new_gate):
    async def main():
        first = graph.execute(stuck, 0)[0].as_future()
        second = graph.execute(0, fail_late)[0].as_future()
        await asyncio.sleep(0.01)
        late.open()
        with pytest.raises(KeyError):
            await asyncio.wait_for(second, MAX_WAIT)
        stuck.open()
        assert await first == "passed"

    def fail_late():
        late.pass_through()
        raise KeyError

    stuck, late = new_gate(), new_gate()
    with InputNode() as x:
        output = MultiOutputNode([workers[0].obey.bind(x[0]), workers[1].obey.bind(x[1])])
    with output.compile() as graph:
        asyncio.run(main())
