"""Compiling, stopping and recovering from asyncio."""

import asyncio
import os

import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import CompiledDAG, CompileError, InputNode, as_completed, wait
from tensorwire.dag.runtime.driver.supervisor import running
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.leaks import eventually


def node_of(method):
    with InputNode() as x:
        return method.bind(x)


def test_the_loop_runs_while_a_graph_starts_and_stops(ray, workers, new_gate):
    async def main():
        loop, gates = asyncio.get_running_loop(), [new_gate() for _ in range(3)]
        workers[0].obey.remote(gates[0])
        loop.call_later(0.05, gates[0].open)
        async with await node_of(workers[0].obey).compile_async() as graph:
            ref = await graph.execute_async(gates[1])
            loop.call_later(0.05, gates[1].open)
        assert graph.is_teardown and await ref == "passed"
        graph = await node_of(workers[0].obey).experimental_compile_async(get_timeout=MAX_WAIT)
        ref = await graph.execute_async(gates[2])
        loop.call_later(0.05, gates[2].open)
        await graph.teardown_async()
        assert graph.is_teardown and await ref == "passed"
        with InputNode() as x:
            output, _unused = workers[0].echo.bind(x), workers[0].echo.bind(x)
        with pytest.raises(CompileError, match="also"):
            await output.compile_async()

    asyncio.run(main())


def test_a_cancelled_task_leaves_no_graph(ray, workers, gate, monkeypatch):
    async def cancelled(call):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(call, 0.05)

    async def use():
        async with chain(workers[1].obey) as graph:
            kept.append(graph)
            graph.execute(gate)

    def start_late(graph, *args):
        try:
            start(graph, *args)
            gate.pass_through()
        finally:
            kept.append(graph)

    before, kept, start = set(running()), [], CompiledDAG._start
    workers[0].obey.remote(gate)
    asyncio.run(cancelled(use()))
    assert kept.pop().is_teardown
    monkeypatch.setattr(CompiledDAG, "_start", start_late)
    asyncio.run(cancelled(node_of(workers[0].echo).compile_async()))
    eventually(lambda: kept)  # it has given up on the busy actor

    async def cancel_once_running():
        task = asyncio.create_task(node_of(workers[2].echo).compile_async())
        while set(running()) <= before:
            await asyncio.sleep(0.01)
        await cancelled(task)

    asyncio.run(cancel_once_running())
    gate.open()
    eventually(lambda: len(kept) == 2 and set(running()) <= before)


def test_teardown_in_a_pause_does_not_wait_for_the_calls_that_it_holds(workers):
    async def main():
        async with graph.paused():
            held = asyncio.create_task(graph.execute_async(0))
            await asyncio.sleep(0.01)
            await graph.teardown_async()
        with pytest.raises(ChannelClosedError):
            await held

    graph = chain(workers[0].echo, teardown_timeout=-1)
    asyncio.run(main())


class Driver:
    def double(self, x):
        return 2 * x

    def run(self, itself):
        async def main():
            async with await node_of(itself.double).compile_async() as graph:
                first = await (await graph.execute_async(1))
                await graph.recover_async()
                unread = await graph.execute_async(2)
                await graph.teardown_async()
            return first, await unread

        return main() if isinstance(self, AsyncDriver) else asyncio.run(main())


class AsyncDriver(Driver):
    async def run(self, itself):
        return await Driver.run(self, itself)


@pytest.mark.parametrize("kind", [AsyncDriver, Driver])
def test_an_actor_can_be_in_its_own_graph(ray, spawn, kind):
    actor = spawn(kind)
    assert ray.get(actor.run.remote(actor), timeout=MAX_WAIT) == (2, 4)


def test_recovering(ray, spawn):
    async def main():
        async with await node_of(actor.obey).compile_async() as graph:
            with pytest.raises(ray.exceptions.ActorDiedError):
                await graph.execute(lambda: os._exit(1))
            recovery = asyncio.create_task(graph.recover_async(MAX_WAIT))
            await asyncio.sleep(0)
            assert not recovery.done()
            await recovery
            assert await graph.execute(1) == 1

    actor = spawn(Worker, max_restarts=1)
    asyncio.run(main())


def test_refs_of_ordered_and_unordered_graphs_are_waited_for_together(workers, gate):
    async def main():
        async with (
            await node_of(workers[0].obey).compile_async() as ordered,
            await node_of(workers[1].obey).compile_async(ordered=False) as unordered,
        ):
            stuck, early = ordered.execute(gate), unordered.execute("early")
            assert await early.as_future() == "early"
            held, dropped = unordered.execute(gate), unordered.execute("dropped")
            assert wait([stuck, held, early], num_returns=2, timeout=0.01)[0] == [early]
            finishing = as_completed([stuck, held, dropped, early], MAX_WAIT)
            assert next(finishing) is early
            dropped.cancel()
            assert next(finishing) is dropped
            gate.open()
            assert set(finishing) == {stuck, held}

    asyncio.run(main())
