"""Named groups in executions that are cancelled, or that could overlap on an async actor."""

import asyncio

import numpy as np

from tensorwire.channels import collective as col
from tensorwire.dag import InputNode, MultiOutputNode
from tests.collective.members import SECONDS, join, leave, on
from tests.support.actors import Worker


def total(value, name):
    col.allreduce(array := np.array([value]), name)
    return array.item()


def test_a_member_does_not_wait_for_a_step_that_a_cancel_has_skipped(ray, form, name, new_gate):
    def enter(order):
        order[0].pass_through()
        return total(order[1], name)

    actors, late, early = form(), new_gate(), new_gate()
    early.open()
    with InputNode() as x:
        held = actors[0].obey.bind(x[0])
        outputs = [
            actors[0].apply.bind(total, x[1], name).after(held),
            actors[1].apply.bind(enter, (early, x[1])),
        ]
    with MultiOutputNode(outputs).compile() as graph:
        with graph.execute(late, 100)[0]:
            late.wait_until_reached()
            early.wait_until_reached()
        graph.stats()  # by its answer, each actor has heard
        late.open()
        assert ray.get(graph.execute(0, 1), timeout=SECONDS) == [2, 2]


class AsyncMember(Worker):
    async def total_after(self, seconds, value, name):
        await asyncio.sleep(seconds)
        return total(value, name)


def test_an_async_members_graphs_make_their_calls_in_order(ray, workers, spawn, name):
    def graph_of(seconds):
        with InputNode() as x:
            steps = [
                actors[0].total_after.bind(seconds, x, name),
                actors[1].apply.bind(total, x, name),
            ]
        return MultiOutputNode(steps).compile()

    actors = [spawn(AsyncMember), workers[0]]
    on(actors, join, 2, name, "shm")
    with graph_of(0.05) as slow, graph_of(0) as quick:
        assert ray.get([*slow.execute(1), *quick.execute(10)], timeout=SECONDS) == [2, 2, 20, 20]
    on(actors[:1], leave, name)
