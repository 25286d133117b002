"""`stats`: exact counts, and the bottleneck."""

import time
from functools import partial

import numpy as np
import pytest

from tensorwire.channels.transport.tcp import records
from tensorwire.dag import EdgeStats, InputNode, MultiOutputNode, allreduce, text
from tensorwire.dag.runtime.driver import observer
from tests.hosts.rig import MB
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

#: More than what describes a value, beside its data.
OVERHEAD = 300


@pytest.fixture(autouse=True)
def long_answer_timeout(monkeypatch):
    monkeypatch.setattr(observer, "ANSWER_SECONDS", MAX_WAIT)


def run(graph, inputs, **options):
    """An actor counts its last write a moment after the caller has the result."""
    list(graph.map(inputs, **options))
    eventually(lambda: all(actor.state == "idle" for actor in graph.status().actors))
    return graph.stats()


def slowly(seconds):
    return lambda value: (seconds and time.sleep(seconds)) or value


def stage(is_slow, _value):
    if is_slow:
        time.sleep(0.02)
    return bytes(100_000)


def check_counts(graph, transports, make=np.asarray):
    """Sizes are exact: twice the data adds just that many bytes."""
    small = run(graph, [make(np.zeros(MB, np.uint8))] * 5)
    graph.stats(reset=True)
    large = run(graph, [make(np.zeros(2 * MB, np.uint8))] * 5)
    assert [edge.transport for edge in large.edges] == transports
    assert {small.executions, large.executions, *(s.count for s in large.steps)} == {5}
    for before, edge in zip(small.edges, large.edges, strict=True):
        assert (before.count, edge.count, edge.queued) == (5, 5, 0)
        assert edge.bytes - before.bytes == 5 * MB and 0 <= before.bytes - 5 * MB < 5 * OVERHEAD
    sizes = [edge.bytes for edge in large.edges]
    assert [(step.bytes_in, step.bytes_out) for step in large.steps] == [
        (*sizes[:2],),
        (*sizes[1:],),
    ]


@pytest.mark.parametrize(("hint", "way"), [("shm", "shared memory"), ("nccl", "CPUCommunicator")])
def test_counts_and_bytes(workers, hint, way):
    with InputNode() as inp:
        output = workers[1].echo.bind(workers[0].echo.bind(inp).with_tensor_transport(hint))
    with output.compile() as graph:
        make = pytest.importorskip("torch").from_numpy if hint == "nccl" else np.asarray
        check_counts(graph, ["shared memory", way, "shared memory"], make)


def test_counts_and_bytes_between_hosts(actors):
    with InputNode() as inp:
        output = actors[2].bind("echo", actors[0].bind("echo", inp))
    with compile_plain(output) as graph:
        check_counts(graph, ["TCP"] * 3)


@pytest.mark.usefixtures("long_stop_timeout")
def test_before_any_run_after_a_reset_and_after_teardown(workers):
    with chain(workers[0].echo, workers[1].echo) as graph:
        fresh = graph.stats()
        assert (fresh.executions, fresh.seconds, fresh.bottleneck) == (0, 0, None)
        assert str(fresh).startswith("0 executions") and "bottleneck" not in str(fresh)
        assert run(graph, range(7)).executions == graph.stats(reset=True).executions == 7
        cleared = graph.stats()
        assert (cleared.steps, cleared.seconds, cleared.bottleneck) == (fresh.steps, 0, None)
        last = run(graph, range(3))
    after = graph.stats()
    assert (after.executions, after.steps[1].count) == (3, 3)
    assert [(e.count, e.bytes) for e in after.edges] == [(e.count, e.bytes) for e in last.edges]


def test_a_stuck_step_is_the_bottleneck_and_its_queue_grows(workers, gate):
    with chain(workers[0].echo, workers[1].obey) as graph:
        graph.execute(gate)
        gate.wait_until_reached()
        for number in range(3):
            graph.execute(number)
        eventually(lambda: graph.stats().edges[1].queued == 3)
        stats = eventually(lambda: (s := graph.stats()).steps[1].busy_share > 0.8 and s)
        assert stats.bottleneck == stats.steps[1] and stats.bottleneck.count == 0
        gate.open()
        graph.drain(MAX_WAIT)
        edge = run(graph, ()).edges[1]
        assert (edge.queued, edge.peak_queued, edge.mean_queued) == (0, 3, (1 + 3 + 2 + 1) / 4)


def check_slow_stage(graph, slow):
    run(graph, [0])
    graph.stats(reset=True)
    stats = run(graph, range(40), window=40)
    assert stats.bottleneck == stats.steps[slow], str(stats)
    assert f"bottleneck: Worker.apply on Worker#{slow + 1}" in str(stats)
    others = [actor for n, actor in enumerate(stats.actors) if n != slow]
    assert all(actor.busy_share < stats.bottleneck.busy_share / 2 for actor in others), str(stats)
    assert stats.bottleneck.seconds >= 40 * 0.02
    if slow:
        feeding = stats.edges[slow]
        assert feeding.blocked_seconds > feeding.write_seconds and feeding.mean_queued > 1


@pytest.mark.parametrize("slow", range(3))
def test_a_stage_made_slow_is_the_bottleneck(workers, tight, slow):
    with InputNode() as value:
        for n, actor in enumerate(workers[:3]):
            value = actor.apply.bind(partial(stage, n == slow), value)
    with value.compile() as graph:
        check_slow_stage(graph, slow)


def set_window(_instance, size):
    records.WINDOW_BYTES = size


def test_a_slow_stage_on_another_host_is_the_bottleneck(actors, tight, request, monkeypatch):
    for actor in actors:  # both ends of each edge must agree on it
        request.addfinalizer(partial(actor.run, set_window, records.WINDOW_BYTES))
        actor.run(set_window, 250_000)
    monkeypatch.setattr(records, "WINDOW_BYTES", 250_000)
    with InputNode() as value:
        for n, actor in enumerate((actors[0], actors[2], actors[3])):
            value = actor.bind("apply", partial(stage, n == 1), value)
    with compile_plain(value) as graph:
        check_slow_stage(graph, 1)


def test_the_slow_member_of_a_collective_is_the_bottleneck(workers):
    with InputNode() as inp:
        parts = [w.apply.bind(slowly(0.04 * n), inp) for n, w in enumerate(workers[:2])]
    with MultiOutputNode(allreduce.bind(parts)).compile() as graph:
        run(graph, [np.ones(4)])
        graph.stats(reset=True)
        stats = run(graph, [np.ones(4)] * 10)
    assert (stats.bottleneck.label, stats.bottleneck.actor) == ("Worker.apply", "Worker#2")
    assert stats.actors[0].busy_share < stats.actors[1].busy_share / 2


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.03)
        return int, ()


def test_an_edge_can_be_the_bottleneck(workers):
    with chain(workers[0].obey, workers[1].echo) as graph:
        run(graph, [SlowToPickle])
        graph.stats(reset=True)
        stats = run(graph, [SlowToPickle] * 10)
    assert isinstance(stats.bottleneck, EdgeStats) and stats.bottleneck == stats.edges[1]
    assert "bottleneck: moving Worker.obey on Worker#1" in str(stats)


def test_shares_are_of_the_time_from_the_first_actors_start_to_the_last_ones_end(workers):
    with InputNode() as value:
        for actor in workers[:3]:
            value = actor.apply.bind(slowly(0.2), value)
    with value.compile() as graph:
        stats = run(graph, [0])
    assert stats.seconds >= 0.55 and sum(step.busy_share for step in stats.steps) < 1.1


def test_numbers_and_tables():
    seconds = [0, 2.5e-6, 0.00099999, 0.25, 1, 4000]
    assert [*map(text.duration, seconds)] == ["0 µs", "2.5 µs", "1 ms", "250 ms", "1 s", "4,000 s"]
    assert [*map(text.size, [0, 1023, 1536, 5 * MB])] == ["0 B", "1023 B", "1.5 KB", "5 MB"]
    rows = [("name", "n"), ("模型", "10"), ("a\nb", "1")]
    assert text.table(rows, numeric=(1,)) == ["name   n", "模型  10", "a\\nb   1"]
