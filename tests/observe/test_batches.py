"""What the reports say of batched steps."""

import asyncio
import io
from contextlib import contextmanager

import pytest

from tensorwire.dag import InputNode, MultiOutputNode, batched
from tensorwire.dag.observe.node_sketch import sketch_nodes
from tensorwire.dag.observe.text_drawing import to_text
from tests.observe.test_bottleneck import once
from tests.observe.test_profile import Trace, _every_actor_starts_in_time, path  # noqa: F401
from tests.observe.test_status import long_answer_timeout  # noqa: F401
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.leaks import eventually

pytestmark = pytest.mark.usefixtures("long_answer_timeout", "long_stop_timeout")


class Model(Worker):
    @batched(max_size=4)
    def forward(self, orders):
        return [self.obey(order) for order in orders]

    @batched(max_size=2, max_wait=3600)
    def patient(self, values):
        return values


class AsyncModel:
    @batched(max_size=4)
    async def forward(self, orders):
        return [await asyncio.to_thread(Worker().obey, order) for order in orders]


@pytest.fixture(scope="module")
def models(local_cluster):
    actors = {kind: local_cluster.remote(kind).remote() for kind in (Model, AsyncModel)}
    yield actors
    for actor in actors.values():
        local_cluster.kill(actor)


@contextmanager
def stuck_in_second_batch(graph, new_gate):
    """Execution 0 was a batch. 1 to 3 are the next, and 4 and 5 wait."""
    first, second = new_gate(), new_gate()
    refs = [graph.execute(first)]
    first.wait_until_reached()
    refs += map(graph.execute, (1, second, 3))
    eventually(lambda: graph.stats().batches[0].waiting == 3)
    first.open()
    second.wait_until_reached()
    refs += map(graph.execute, (4, 5))
    eventually(lambda: graph.stats().batches[0].waiting == 2)
    try:
        yield
    finally:
        second.open()
    assert [ref.get(MAX_WAIT) for ref in refs] == ["passed", 1, "passed", 3, 4, 5]


@pytest.mark.parametrize("kind", [Model, AsyncModel])
def test_sizes_waiting_calls_blame_and_spans(models, new_gate, path, kind):  # noqa: F811
    label = f"{kind.__name__}.forward"
    with chain(models[kind].forward) as graph:
        with graph.profile(path):
            with stuck_in_second_batch(graph, new_gate):
                stats = once(graph, label) if kind is Model else graph.stats()
                inside, behind = (graph._session.observer.status(number) for number in (3, 5))
            graph.drain(MAX_WAIT)
        (batches,) = graph.stats(reset=True).batches
        assert (graph.stats().batches[0].count, graph.stats().batches[0].sizes) == (0, {})
    assert (batches.label, batches.max_size, batches.waiting) == (label, 4, 0)
    assert (batches.sizes, batches.mean_size, batches.full) == ({1: 1, 2: 1, 3: 1}, 2, 0)
    assert stats.batches[0].seconds == stats.steps[0].seconds > 0
    assert "1: 1, 3: 1" in str(stats) and "1: 1, 3: 1" in str(inside)
    (culprit,) = inside.culprits
    assert culprit.activity == f"is running {label} for a batch with execution 3"
    assert "forward" in culprit.stack and inside.steps[0].activity == "is running in a batch"
    (culprit,) = behind.culprits
    assert culprit.activity == (
        f"has yet to run {label} for execution 5, "
        f"as it is running {label} for a batch with execution 1"
    )
    spans = [span["args"] for span in Trace(path).spans if span["name"] == label]
    found = sorted((one["executions"], one["calls"]) for one in spans)
    assert found == [([0], 1), ([1, 2, 3], 3), ([4, 5], 2)]


def test_a_batch_that_waits_to_fill_says_so(models):
    with chain(models[Model].patient) as graph:
        ref = graph.execute(0)
        status = eventually(
            lambda: (s := graph.status()).batches[0].waiting and "max_wait" in str(s) and s
        )
        assert "waits up to 3,600 s (max_wait) for the batch to fill" in status.culprits[0].activity
        assert status.steps[0].activity == "waits for a batch"
        assert [graph.execute(1).get(MAX_WAIT), ref.get(MAX_WAIT)] == [1, 0]
        assert graph.stats().batches[0].full == 1


def test_a_busy_step_whose_batches_have_room_gives_way_to_one_without(models, workers, gate):
    with InputNode() as inp:
        output = MultiOutputNode([models[Model].forward.bind(inp[0]), workers[0].obey.bind(inp[1])])
    with output.compile() as graph:
        graph.execute(gate, 0)
        assert "most of its batches have room" in str(once(graph, "Model.forward"))
        graph.execute(0, gate)
        stats = once(graph, "Worker.obey", share=0.8)
        assert stats.actors[0].busy_share > stats.actors[1].busy_share
        gate.open()


def test_plans_and_pictures_show_the_limits(models):
    with InputNode() as inp:
        output = models[Model].patient.bind(inp.each())
    with output.compile() as graph:
        graph.explain(plan := io.StringIO())
        picture = graph.visualize(format="ascii")
    assert (
        "for each item of input.each(), in batches of up to 2 that wait 3,600 s" in plan.getvalue()
    )
    assert "Model.patient, each item, batches of 2" in picture
    assert "Model.patient, each item, batches of 2" in to_text(sketch_nodes(output))
