"""What `stats` names as the bottleneck.

Most tests hold the culprit at a gate. Its share then grows until it is named, on any machine.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial

import pytest

from tensorwire.dag import InputNode, Loop, MultiOutputNode, OtherWork
from tensorwire.dag.observe.readings import OpStats, Reading
from tensorwire.dag.observe.snapshot import ActorState
from tensorwire.dag.observe.stats import stats_of
from tests.observe.flows import Stage, stream
from tests.observe.test_status import long_answer_timeout  # noqa: F401
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

pytestmark = pytest.mark.usefixtures("long_answer_timeout", "long_stop_timeout")
either_order = pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])


def once(graph, label, share=0.6):
    """The stats, once this is the bottleneck by a margin."""

    def named():
        stats = graph.stats()
        worst = stats.bottleneck
        return worst and worst.label == label and worst.busy_share > share and stats

    stats = eventually(named)
    assert "in flight" not in str(stats)
    return stats


def with_times(graph, milliseconds):
    """The stats of a graph whose one actor had spent 100 ms, and so long in each step."""
    snapshot = graph._session.observer.look_at(())
    operations = graph.plan.actors[0].operations
    spent = [milliseconds(one) if hasattr(one, "method") else 0 for one in operations]
    counters = tuple(OpStats(1, ms * 10**6) for ms in spent)
    reading = Reading(10**9, 1, 1, None, 1 + 10**8, False, 0, counters, False)
    state = ActorState(reading, mailbox=snapshot.actor_states[1].mailbox)
    return stats_of(replace(snapshot, actor_states={1: state}), None)


@either_order
@pytest.mark.parametrize("are_named", [False, True])
def test_the_steps_of_one_method_are_added_up(workers, ordered, are_named):
    with InputNode() as inp:
        names = [f"part {n}" if are_named else None for n in range(8)]
        parts = [workers[0].echo.options(name=name).bind(inp) for name in names]
        output = workers[0].collect.bind(parts)
    with output.compile(ordered=ordered) as graph:
        stats = with_times(graph, lambda step: 10 if step.method == "echo" else 15)
    worst = stats.bottleneck
    assert (worst.label, worst.count) == ("Worker.echo", 8)
    assert (worst.seconds, worst.busy_share) == pytest.approx((0.08, 0.8))
    assert "bottleneck: Worker.echo (8 steps) on Worker#1, which is 95% busy" in str(stats)


@pytest.mark.parametrize(
    ("ordered", "other_is_ordered"), [(True, True), (False, False), (False, True)]
)
def test_another_graph_is_named_until_it_is_out_of_the_figures(
    workers, gate, ordered, other_is_ordered
):
    actor = workers[0]
    with (
        chain(actor.echo, ordered=ordered) as graph,
        chain(actor.obey, ordered=other_is_ordered) as other,
    ):
        graph.execute(0).get(MAX_WAIT)
        other.execute(gate)
        gate.wait_until_reached()
        ref = graph.execute(1)
        stats = once(graph, "other graphs")
        assert "bottleneck: other graphs on Worker#1" in str(stats) and "is shared" in str(stats)
        assert other.stats().bottleneck.label == "Worker.obey"
        gate.open()
        ref.get(MAX_WAIT)
        assert (
            graph.stats().actors[0].other_graphs_share * graph.stats().seconds > stats.seconds / 2
        )
        other.execute(partial(time.sleep, 0.02)).get(MAX_WAIT)
        eventually(lambda: other.status().actors[0].state == "idle")
        graph.stats(reset=True)
        graph.execute(2).get(MAX_WAIT)
        assert graph.stats().actors[0].other_graphs_share == 0


def test_a_graph_that_keeps_the_thread_while_it_waits_is_named(workers, gate):
    slow, shared = workers[:2]
    graph, both = chain(shared.echo), chain(slow.echo, shared.echo)
    with graph, both, chain(slow.obey, shared.echo) as other:
        graph.execute(0).get(MAX_WAIT), both.execute(0).get(MAX_WAIT)
        other.execute(gate), graph.execute(1), both.execute(1)
        assert once(graph, "other graphs").bottleneck.actor == "Worker#1"
        # Both of this one's actors are held up, but only the first is at work.
        eventually(lambda: min(one.other_graphs_share for one in both.stats().actors) > 0.6)
        assert both.stats().bottleneck.actor == "Worker#1"
        gate.open()


@either_order
def test_remote_calls_are_named(workers, ray, gate, ordered):
    with chain(workers[0].echo, ordered=ordered) as graph:
        graph.execute(0).get(MAX_WAIT)
        call = workers[0].obey.remote(gate)
        gate.wait_until_reached()
        ref = graph.execute(1)
        once(graph, ".remote() calls")
        gate.open()
        ray.get(call), ref.get(MAX_WAIT)
        eventually(lambda: graph.status().actors[0].state == "idle")
        before = graph.stats()
        ray.get(workers[0].obey.remote(partial(time.sleep, 0.02)))
        # The figures end with the graph's last work.
        busy = [one.actors[0].calls_share * one.seconds for one in (before, graph.stats())]
        assert busy[0] == pytest.approx(busy[1]) and busy[0] > 0


def drive_own_graph(_instance, actor, gate):
    with chain(actor.obey) as graph:
        graph.execute(gate).get(MAX_WAIT)
        return graph.stats()


def test_a_call_that_waits_for_its_actors_own_graph_is_not_work(workers, ray, gate):
    call = workers[0].__ray_call__.remote(drive_own_graph, workers[0], gate)
    gate.wait_until_reached()
    time.sleep(0.1)
    gate.open()
    stats = ray.get(call)
    assert stats.actors[0].calls_share * stats.seconds <= stats.seconds - 0.1


@either_order
def test_a_driver_that_leaves_the_graph_idle_is_named(plain, ordered):
    with InputNode() as inp:
        output = plain().bind("echo", inp)
    with compile_plain(output, ordered=ordered) as graph:
        began = time.monotonic()
        graph.execute(0).get(MAX_WAIT)

        def after_a_gap():
            time.sleep(2 * (time.monotonic() - began))
            graph.execute(0).get(MAX_WAIT)
            return isinstance((stats := graph.stats()).bottleneck, OtherWork) and stats

        stats = eventually(after_a_gap)
    assert stats.bottleneck.label == "the driver" and stats.mean_running <= 0.5
    assert "the driver, which leaves the graph idle" in str(stats)


def test_a_driver_that_is_slow_to_read_a_stream_is_named(plain):
    with InputNode() as inp:
        output = stream(plain(Stage), inp)
    with compile_plain(output, stream_buffer_items=8) as graph:
        with graph.execute(None):
            assert "slow to read Stage.items" in str(once(graph, "the driver"))
        graph.drain(MAX_WAIT)
        graph.stats(reset=True)
        for number in graph.execute(range(24)):
            if number in (0, 4, 8, 12):
                eventually(lambda: graph.status().paused)
            time.sleep(0.005)
        stats = graph.stats()
    assert stats.actors[0].busy_share >= 0.5 or "slow to read Stage.items" in str(stats)


def test_an_idle_graph_blames_nobody(workers, ray):
    with chain(workers[0].echo) as graph, chain(workers[0].echo) as other:
        graph.execute(0).get(MAX_WAIT)
        eventually(lambda: graph.status().actors[0].state == "idle")
        graph.stats(reset=True)
        ray.get(workers[0].echo.remote(other.execute(0).get(MAX_WAIT)))
        stats = graph.stats()
    assert (stats.bottleneck, stats.diagnosis, stats.latency) == (None, (), None)
    assert stats.actors[0].other_graphs_share == stats.actors[0].calls_share == 0


class Server:
    async def wait(self, gate):
        await asyncio.to_thread(gate.pass_through) if gate else None

    async def compute(self, gate):
        gate.pass_through() if gate else None

    async def forward(self, value):
        return value


@pytest.fixture(scope="module")
def server(local_cluster):
    actor = local_cluster.remote(Server).options(max_concurrency=4).remote()
    yield actor
    local_cluster.kill(actor)


def test_async_steps_that_await_are_measured_against_their_places(server, workers, gate):
    with InputNode() as inp:
        output = MultiOutputNode([server.wait.bind(inp[0]), workers[0].obey.bind(inp[1])])
    with output.compile(ordered=False) as graph:
        graph.execute(gate, None)
        gate.wait_until_reached()
        graph.stats(reset=True)  # or the time that the loop took to wake could outweigh the step
        stats = eventually(lambda: 0.2 < (s := graph.stats()).steps[0].busy_share <= 0.25 and s)
        assert stats.bottleneck == stats.steps[0] and "more executions in flight" in str(stats)
        graph.execute(gate, gate)  # it has the most time in steps, and places to spare
        once(graph, "Worker.obey")
        for _ in range(3):
            graph.execute(gate, None)
        eventually(lambda: graph.stats(reset=True).steps[0].busy_share > 0.9)
        with chain(server.forward, ordered=False) as other:
            other.execute(0)
            once(other, "other graphs")
            gate.open()


def test_an_async_step_that_blocks_its_loop_is_named(server, gate):
    with chain(server.compute, ordered=False) as graph, chain(server.wait, ordered=False) as other:
        graph.execute(gate)
        gate.wait_until_reached()
        other.execute(None)
        once(graph, "Server.compute")
        once(other, "other graphs")
        gate.open()


def test_a_call_that_blocks_the_loop_is_named(server, gate):
    with chain(server.forward, ordered=False) as graph:
        server.compute.remote(gate)
        gate.wait_until_reached()
        graph.execute(0)
        once(graph, ".remote() calls")
        gate.open()


def test_an_ordered_graph_that_waits_its_turn_on_an_async_actor_names_the_other(server, gate):
    with chain(server.forward) as graph, chain(server.compute) as other:
        graph.execute(0).get(MAX_WAIT)
        other.execute(gate), graph.execute(1)
        once(graph, "other graphs")
        gate.open()


def test_a_full_loop_is_named_in_the_advice(server, gate):
    with InputNode() as inp, Loop(inp, max_active=1, max_turns=1) as loop:
        loop.repeat(result := server.wait.bind(*loop.state))
    with result.last().compile() as graph:
        refs = [graph.execute(gate) for _ in range(3)]
        eventually(lambda: "raise the max_active of Loop" in str(graph.stats()))
        gate.open()
        assert [ref.get(MAX_WAIT) for ref in refs] == [None] * 3
