"""`max_buffered_results` on graphs with several outputs."""

import asyncio

import pytest

from tensorwire.dag import CapacityExceededError, InputNode, MultiOutputNode
from tests.support.actors import MAX_WAIT


@pytest.fixture
def graph(workers):
    with InputNode() as n:
        outputs = MultiOutputNode([workers[0].add.bind(n, step) for step in range(3)])
    with outputs.compile(max_buffered_results=2) as graph:
        yield graph


@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_execution_counts_once_until_each_output_is_read_or_dropped(graph, is_dropped):
    first, second, third = (graph.execute(n) for n in (10, 20, 30))
    refs = first[0], first[0], first[1], second[1]
    assert [ref.get(MAX_WAIT) for ref in refs] == [10, 10, 11, 21]
    with pytest.raises(CapacityExceededError, match="2 earlier executions"):
        third[0].get(MAX_WAIT)
    if is_dropped:
        del first[2]
    else:
        assert first[2].get(MAX_WAIT) == 12
    assert [ref.get(MAX_WAIT) for ref in third] == [30, 31, 32]


def test_unread_and_partly_read_executions_add_up_and_can_be_gone_back_to(graph):
    async def main():
        unread, partly, last = [await graph.execute_async(n) for n in (10, 20, 30)]
        assert await partly[0] == 20
        with pytest.raises(CapacityExceededError, match="2 earlier executions"):
            await last[0]
        assert await asyncio.gather(*unread) == [10, 11, 12]
        assert await last[0] == 30

    asyncio.run(asyncio.wait_for(main(), MAX_WAIT))


def test_the_outputs_of_one_execution_can_be_awaited_together(workers, gate):
    with InputNode() as order:
        outputs = MultiOutputNode([workers[0].obey.bind(order), 1])

    async def main(graph):
        both = asyncio.gather(*await graph.execute_async(gate))
        await asyncio.sleep(0)  # both now wait
        gate.open()
        assert (await both)[1] == 1

    with outputs.compile(max_buffered_results=1) as graph:
        asyncio.run(asyncio.wait_for(main(graph), MAX_WAIT))


def test_an_error_is_read_for_the_whole_execution(graph):
    executions = [graph.execute("no number") for _ in range(3)]
    for refs in executions:
        with pytest.raises(TypeError):
            refs[0].get(MAX_WAIT)
