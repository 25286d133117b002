"""Cancelling executions of ordered graphs."""

import asyncio
import gc
import logging
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ray.exceptions import TaskCancelledError

from tensorwire.dag import InputNode, MultiOutputNode, allreduce, as_completed, lockstep, wait
from tests.support.actors import MAX_WAIT, chain


def cancel_everywhere(graph, *refs):
    """Returns once every actor has heard, as `stats` asks them over the same connections."""
    for ref in refs:
        ref.cancel()
    graph.stats()


def test_waiters_hear_at_once_and_steps_that_have_not_begun_are_skipped(ray, workers, gate):
    with InputNode() as x:
        first = workers[0].obey.bind(x)
        outputs = [workers[0].record.bind(first), workers[1].record.bind(first)]
    with MultiOutputNode(outputs).compile() as graph, ThreadPoolExecutor(1) as pool:
        running, kept, queued, last = (graph.execute(x) for x in (gate, 1, 2, 3))
        gate.wait_until_reached()
        waiter = pool.submit(queued[1].get)
        cancel_everywhere(graph, queued[0], running[1], queued[0])
        assert type(waiter.exception(MAX_WAIT)) is TaskCancelledError
        assert wait([kept[0], queued[0]], timeout=0) == ([queued[0]], [kept[0]])
        assert next(as_completed([kept[0], running[0]])) is running[0]
        gate.open()
        assert ray.get([*kept, *last]) == [1, 1, 3, 3]
        for ref in running:
            with pytest.raises(TaskCancelledError, match="execution 0 was cancelled"):
                ray.get(ref)
    assert ray.get([actor.history.remote() for actor in workers[:2]]) == [[1, 3], [1, 3]]


def test_an_execution_that_has_finished_keeps_its_outcome(workers):
    with chain(workers[0].obey) as graph:
        good, bad = graph.execute(1), graph.execute(KeyError())
        graph.drain()
        good.cancel()
        bad.cancel()
        assert good.get() == 1
        with pytest.raises(KeyError):
            bad.get()
    good.cancel()
    assert good.get() == 1


def test_leaving_a_block_cancels_but_cancelling_a_task_does_not(ray, workers, gate):
    async def main():
        kept = await graph.execute_async("kept")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(kept.as_future(), 0.01)
        async with await graph.execute_async("left") as ref:
            futures = [kept.as_future(), ref.as_future()]
            await asyncio.sleep(0.01)
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        assert done == {futures[1]} and type(futures[1].exception()) is TaskCancelledError
        graph.stats()
        gate.open()
        assert await futures[0] == "kept"

    with chain(workers[0].obey, workers[0].record) as graph:
        with graph.execute(gate) as ref:
            gate.wait_until_reached()
        with pytest.raises(TaskCancelledError):
            ref.get()
        asyncio.run(main())
    assert ray.get(workers[0].history.remote()) == ["kept"]


def test_nothing_is_logged_of_a_cancelled_execution(workers, gate, caplog):
    def fail_late():
        gate.pass_through()
        raise KeyError

    with caplog.at_level(logging.WARNING, "tensorwire"):
        with chain(workers[0].obey, workers[1].echo) as graph:
            with graph.execute(fail_late), graph.execute(KeyError()):
                gate.wait_until_reached()
            gate.open()  # the actor may or may not have heard
        gc.collect()
    assert not caplog.records


def test_cancelling_is_not_reading(workers, gate):
    with chain(workers[0].obey, max_buffered_results=1, max_inflight_executions=3) as graph:
        first, second, third = (graph.execute(x) for x in (gate, 1, 2))
        third.cancel()
        with pytest.raises(TaskCancelledError):
            third.get()
        with pytest.raises(Exception, match="max_inflight_executions"):
            graph.execute(3)
        gate.open()
        with pytest.raises(Exception, match="max_buffered_results"):
            second.get()
        assert [first.get(), second.get(), graph.execute(3).get()] == ["passed", 1, 3]


def test_an_async_step_gets_cancelled_error_once(ray, spawn):
    class Sleeper:
        def __init__(self):
            self.log, self.has_begun = [], asyncio.Event()

        async def sleep(self, seconds):
            self.has_begun.set()
            try:
                await asyncio.sleep(seconds)
            except asyncio.CancelledError:
                await asyncio.sleep(0.1)
                self.log.append("cleaned up")
                raise
            return seconds

        async def history(self):
            await self.has_begun.wait()
            return self.log

    actor = spawn(Sleeper)
    with chain(actor.sleep) as graph:
        refs = [graph.execute(seconds) for seconds in (MAX_WAIT, MAX_WAIT, 0.01)]
        ray.get(actor.history.remote())
        cancel_everywhere(graph, refs[0])
        refs[1].cancel()
        assert refs[2].get(MAX_WAIT / 2) == 0.01
    assert ray.get(actor.history.remote())[:1] == ["cleaned up"]


def test_a_member_that_waits_in_a_collective_skips_it_with_the_others(ray, workers, gate):
    with InputNode() as x:
        late = workers[0].obey.bind(x[0])
        parts = [workers[0].echo.bind(x[1]).after(late), workers[1].echo.bind(x[1])]
        sums = allreduce.bind(parts, transport="cpu")
        outputs = [actor.record.bind(one) for actor, one in zip(workers, sums, strict=False)]
    with MultiOutputNode(outputs).compile() as graph:
        refs = graph.execute(gate, np.ones(1))
        gate.wait_until_reached()
        cancel_everywhere(graph, refs[0])
        gate.open()
        for n in range(200):  # the cancel reaches each member at some other point
            graph.execute(0, np.full(10_000, -1.0))[0].cancel()
            assert [one[0] for one in ray.get(graph.execute(0, np.full(1, n)))] == [2 * n] * 2
    for log in ray.get([actor.history.remote() for actor in workers[:2]]):
        assert [one[0] for one in log if one[0] >= 0] == list(range(0, 400, 2))


def _traced_bytes(_actor=None):
    tracemalloc.start()
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def test_the_ref_of_a_cancelled_execution_holds_no_result(workers, gate):
    def make_late():
        gate.pass_through()
        return bytes(60_000)

    with chain(workers[0].obey) as graph:
        with graph.execute(make_late) as ref:
            gate.wait_until_reached()
        try:
            before = _traced_bytes()
            gate.open()
            graph.drain()
            assert ref.done() and _traced_bytes() - before < 30_000
        finally:
            tracemalloc.stop()


def test_an_actor_forgets_cancelled_executions(ray, workers):
    def churn():
        for n in range(2000):
            graph.execute(n).cancel()
        graph.stats()
        assert graph.execute("last").get() == "last"
        return ray.get(workers[1].__ray_call__.remote(_traced_bytes))

    with chain(workers[0].echo, workers[1].echo) as graph:
        try:
            ray.get(workers[1].__ray_call__.remote(_traced_bytes))
            before, after = churn(), churn()
        finally:
            ray.get(workers[1].__ray_call__.remote(lambda _: tracemalloc.stop()))
    assert after - before < 20_000


def test_steps_in_lockstep_all_run(ray, workers, gate):
    async def main():
        futures = [graph.execute(gate, n)[0].as_future() for n in (1, 2)]
        with graph.execute(0, 3)[0] as ref:
            future = ref.as_future()
            await asyncio.sleep(0.01)
        with pytest.raises(TaskCancelledError):
            await asyncio.wait_for(future, MAX_WAIT)
        graph.stats()
        gate.open()
        assert await asyncio.gather(*futures) == [1, 2]

    with InputNode() as x:
        held = workers[0].obey.bind(x[0])
        lockstep(steps := [workers[0].record.bind(x[1]), workers[1].record.bind(x[1])])
    with MultiOutputNode(steps).compile(also=[held]) as graph:
        asyncio.run(main())
    assert ray.get([actor.history.remote() for actor in workers[:2]]) == [[1, 2, 3]] * 2


def test_steps_that_may_call_torch_distributed_all_run(ray, workers, gate, tmp_path):
    def join(rank):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)

    def add(value):
        dist.all_reduce(total := torch.tensor([value]))
        return total.item()

    pair = workers[:2]
    ray.get([actor.apply.remote(join, rank) for rank, actor in enumerate(pair)])
    try:
        with InputNode() as x:
            held = workers[2].obey.bind(x[0])
            late = workers[2].echo.bind(x[1]).after(held)
            outputs = [pair[0].apply.bind(add, late), pair[1].apply.bind(add, x[1])]
        with MultiOutputNode(outputs).compile() as graph:
            refs = graph.execute(gate, 100)
            gate.wait_until_reached()
            cancel_everywhere(graph, refs[0])
            gate.open()
            assert ray.get(graph.execute(0, 1), timeout=MAX_WAIT / 4) == [2, 2]
            with pytest.raises(TaskCancelledError):
                refs[1].get()
    finally:
        ray.get([actor.apply.remote(dist.destroy_process_group) for actor in pair])
