"""What the reports say of replicas, while they join, leave and die."""

import io
import logging
import re

import pytest

from tensorwire.channels import waiting
from tensorwire.dag import InputNode, MultiOutputNode, Replicas, cond
from tensorwire.dag.observe.node_sketch import sketch_nodes
from tensorwire.dag.observe.text_drawing import to_text
from tests.dataflow.replicas import members, pids_of  # noqa: F401
from tests.dataflow.stages import compiled
from tests.observe.test_bottleneck import once
from tests.observe.test_profile import Trace, _every_actor_starts_in_time, path  # noqa: F401
from tests.observe.test_status import long_answer_timeout  # noqa: F401
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

pytestmark = pytest.mark.usefixtures("long_answer_timeout", "long_stop_timeout")


@pytest.fixture(params=["driver", "actor"])
def chosen_by(request, workers):
    return workers[3].echo.bind if request.param == "actor" else lambda node: node


def pool_of(graph):
    return graph.stats().pools[-1]


def blame(graph, execution):
    return [(one.name, one.activity) for one in graph._session.observer.status(execution).culprits]


def test_shares_queues_and_who_holds_up_each_call(ray, workers, chosen_by, new_gate):
    gates, pids = [new_gate(), new_gate()], set(pids_of(ray, workers[:2]))
    with compiled(lambda inp: Replicas(workers[:2]).obey.bind(chosen_by(inp))) as graph:
        refs = [graph.execute(order) for order in (*gates, 2, 3, 4, 5, 6)]
        for gate in gates:
            gate.wait_until_reached()
        pool = eventually(lambda: (pool := pool_of(graph)).held_back == 3 and pool)
        assert [(one.calls, one.share, one.queued) for one in pool.replicas] == [(2, 0.5, 2)] * 2
        assert {one.pid for one in pool.replicas} == pids
        names = [f"{pool.actor}.1", f"{pool.actor}.2"]
        assert [one.name for one in pool.replicas] == names and graph.status().pools[
            0
        ].held_back == 3
        stats = once(graph, "Worker.obey")
        assert f"bottleneck: Worker.obey on {pool.actor} (2 replicas), which is" in str(stats)

        ((first, running),) = blame(graph, 0)
        assert first in names and running == "is running Worker.obey for execution 0"
        ((_, queued),) = blame(graph, 2)
        assert queued.startswith("has yet to run Worker.obey for execution 2, as it is running")
        held = dict(blame(graph, 6))
        assert sorted(held) == names
        assert held[first] == f"has no room for Worker.obey of execution 6, as it {running}"
        with pytest.raises(TimeoutError, match=r"held up by:\n.*\.[12] \(pid"):
            refs[6].get(0.05)

        gates[1].open()
        assert refs[6].get(MAX_WAIT) == 6
        gates[0].open()
        graph.drain(MAX_WAIT)
    stats = graph.stats()
    shares = {one.name: (one.calls, one.share, one.queued) for one in stats.pools[0].replicas}
    assert shares.pop(first) == (2, 2 / 7, 0) and [*shares.values()] == [(5, 5 / 7, 0)]
    assert [(step.count, step.bytes_out > 0) for step in stats.steps] == [(7, True)] * len(
        stats.steps
    )
    assert {(edge.count, edge.queued) for edge in stats.edges} == {(7, 0)}
    assert stats.latency.count == 7


def test_a_replicated_stage_is_measured_against_all_its_replicas(workers, gate):
    def build(inp):
        single = workers[3].obey.options(name="single").bind(inp[1])
        return MultiOutputNode([Replicas(workers[:3]).obey.bind(inp[0]), single])

    with compiled(build) as graph:
        graph.execute(gate, 0), graph.execute(gate, gate)
        eventually(lambda: [one.queued for one in pool_of(graph).replicas].count(1) == 2)
        stats = once(graph, "single", share=0.8)
        replicated = next(step for step in stats.steps if step.label == "Worker.obey")
        assert replicated.busy_share <= 2 / 3
        eventually(lambda: sum(one.busy_share > 0.8 for one in pool_of(graph).replicas) == 2)
        gate.open()


def test_a_replica_that_its_keys_overload_is_named(workers, gate):
    with compiled(lambda inp: Replicas(workers[:3], key=inp[0]).obey.bind(inp[1])) as graph:
        for order in (gate, 1, 2):
            graph.execute("same", order)
        stats = once(graph, "Worker.obey", share=0.25)
        assert "its keys spread the calls unevenly" in str(stats)
        (busy,) = [one.name for one in stats.pools[0].replicas if one.calls]
        assert f"bottleneck: Worker.obey on {busy}, which" in str(stats)
        assert [name for name, _ in blame(graph, 2)] == [busy]
        gate.open()


def test_an_actor_in_two_pools_is_not_shared_with_another_graph(workers, gate):
    replicas = Replicas(workers[:1])

    def build(inp):
        return replicas.obey.bind(workers[1].echo.bind(replicas.echo.bind(inp)))

    with compiled(build) as graph:
        graph.execute(gate)
        stats = once(graph, "Worker.obey", share=0.8)
        eventually(lambda: all(one.other_graphs_share < 0.1 for one in graph.stats().actors))
        assert len(stats.pools) == 2
        gate.open()


def test_items_are_traced_to_their_replicas(workers, members, gate):  # noqa: F811
    def build(inp):
        return workers[0].echo.bind(Replicas(members[:2]).where.bind(inp.each()))

    with compiled(build) as graph:
        ref = graph.execute([0, gate, 2])
        gate.wait_until_reached()
        ref.next(MAX_WAIT)
        expected = ["is running Replica.where for item 1 of execution 0"]
        eventually(lambda: [activity for _, activity in blame(graph, 0)] == expected)
        status = graph.status()
        assert "window" not in str(status) and "waits for Replica.where from Replica#" in str(
            status
        )
        gate.open()
        assert len(ref.get()) == 2


def test_each_replica_has_its_own_batches(members, gate):  # noqa: F811
    with compiled(Replicas(members[:1]).together.bind) as graph:
        graph.execute(gate)
        gate.wait_until_reached()
        refs = [graph.execute(number) for number in range(9)]
        stats = graph.stats()
        assert (stats.batches[0].actor, stats.batches[0].waiting) == ("Replica#1.1", 7)
        assert stats.pools[0].held_back == 2
        gate.open()
        assert refs[0].get()[1] == 4


def test_figures_and_a_profile_go_on_through_changes_and_deaths(ray, workers, spawn, path):  # noqa: F811
    replicas, mortal = Replicas(workers[:1]), spawn()
    with compiled(replicas.echo.bind) as graph:
        with (
            pytest.warns(UserWarning, match=r"nothing from Worker#1\.3, which died"),
            graph.profile(path),
        ):
            list(graph.map(range(3)))
            graph.set_replicas(replicas, [workers[1], mortal])
            eventually(lambda: any(one.has_left for one in pool_of(graph).replicas))
            ray.kill(mortal)
            eventually(lambda: [one.name for one in graph.status().actors] == ["Worker#1.2"])
            list(graph.map(range(5)))
            graph.drain(MAX_WAIT)
        stats = graph.stats(reset=True)
        found = [(one.name, one.calls, one.has_left) for one in stats.pools[0].replicas]
        assert found == [("Worker#1.1", 3, True), ("Worker#1.2", 5, False)]
        assert stats.steps[0].count == 8 and "has left" in str(stats)
        assert [(one.name, one.calls) for one in pool_of(graph).replicas] == [("Worker#1.2", 0)]
        graph.explain(plan := io.StringIO())
    assert "Worker#1 (1 replica): driver chooses one by load for each execution" in plan.getvalue()
    assert "Worker#1.2 (pid" in plan.getvalue() and "Worker#1.1" not in plan.getvalue()
    there = {("driver", "Worker#1.1"): 3, ("driver", "Worker#1.2"): 5}
    assert Trace(path).arrows == there | {(to, start): n for (start, to), n in there.items()}


def test_the_log_names_a_replica_that_is_stuck(workers, gate, frequent_ticks, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 0.2)
    with caplog.at_level(logging.WARNING), compiled(Replicas(workers[:2]).obey.bind) as graph:
        graph.execute(gate)
        eventually(lambda: "is running Worker.obey for execution 0" in caplog.text)
        assert "Worker#1." in caplog.text
        gate.open()


def test_the_transport_follows_where_the_replicas_are(actors):
    replicas = Replicas([actors[3]])
    with InputNode() as inp:
        output = replicas.echo.bind(inp)
    with compile_plain(output) as graph:
        ways = [graph.stats().edges[0].transport]
        for chosen in (actors[2:], actors[2:3]):
            graph.set_replicas(replicas, chosen)
            eventually(lambda chosen=chosen: len(graph.status().actors) == len(chosen))
            assert list(graph.map(range(4))) == [0, 1, 2, 3]
            ways.append(graph.stats().edges[0].transport)
        assert "Worker#1 (1 replica), host 1" in graph.visualize(format="ascii")
    assert ways == ["shared memory", "shared memory or TCP", "TCP"]
    stats = graph.stats()
    assert stats.latency.count == stats.steps[0].count == 8


def test_pictures_show_the_replicas_their_key_and_their_branch(workers):
    with InputNode() as inp:
        replicas = Replicas(workers[:2], key=workers[2].record.bind(inp))
        output = cond(workers[2].echo.bind(inp), lambda: replicas.obey.bind(inp), lambda: 0)
    with output.compile() as graph:
        pictures = graph.visualize(format="ascii"), to_text(sketch_nodes(output))
    for picture in pictures:
        assert "Worker#2 (2 replicas)" in picture and "replica for" not in picture
        assert re.search(r"key: \d Worker.record", picture), picture
        assert re.search(r"if true: \d (Worker.echo|test)", picture), picture
