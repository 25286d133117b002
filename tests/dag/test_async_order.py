"""The order of several graphs' executions on one async actor."""

import asyncio

import pytest

from tensorwire.dag import ResultTimeoutError
from tests.support.actors import MAX_WAIT, chain


class Box:
    def __init__(self):
        self.queue, self.log = asyncio.Queue(), []

    async def put(self, value):
        self.queue.put_nowait(value)

    async def take(self, _):
        return await self.queue.get()

    async def note(self, value):
        self.log.append(value)
        if value % 3:
            await asyncio.sleep(0.001 * (value % 2))

    async def flush(self):
        log, self.log = self.log, []
        return log


@pytest.fixture(scope="module")
def box(local_cluster):
    actor = local_cluster.remote(Box).remote()
    yield actor
    local_cluster.kill(actor)


def test_a_step_that_awaits_holds_up_no_other_graph(ray, box):
    with chain(box.take) as take, chain(box.put) as put:
        taken, _ = take.execute(0), put.execute(5)
        assert taken.get(MAX_WAIT) == 5
        taken = [take.execute(0), take.execute(0)]
        put.execute(6), put.execute(7)
        assert ray.get(taken, timeout=MAX_WAIT) == [6, 7]


def test_executions_start_in_the_order_of_submission(ray, box, workers):
    graphs = [chain(box.note), chain(workers[0].echo, box.note), chain(box.note)]
    for n in range(300):
        graphs[n * n // 7 % 3].execute(n)
    for graph in graphs:
        graph.teardown()
    assert ray.get(box.flush.remote()) == list(range(300))


def test_an_execution_waits_for_one_that_has_no_input_yet(ray, box, workers, gate):
    def late():
        gate.pass_through()
        return 1

    with chain(workers[0].obey, box.note) as first, chain(box.note) as second:
        first.execute(late)
        ref = second.execute(2)
        with pytest.raises(ResultTimeoutError, match="in another graph"):
            ref.get(0.2)
        gate.open()
    assert ray.get(box.flush.remote()) == [1, 2]
