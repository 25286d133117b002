"""What a graph's metrics count, and that no counter falls. A dictionary stands in for Ray."""

import asyncio
import gc
import os
import signal
import time
import weakref
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest

from tensorwire.dag import CompiledDAG, InputNode, Replicas, batched
from tensorwire.dag.observe import series
from tensorwire.dag.runtime.driver import observer as observing
from tests.support.actors import MAX_WAIT, Worker
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainCluster

pytestmark = pytest.mark.usefixtures("long_stop_timeout")
either_order = pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])
OBEY = "Model.obey", "Model#1"


class Model(Worker):
    def spell(self, count):
        yield from range(count)

    @batched(max_size=4)
    def together(self, orders):
        return list(map(self.obey, orders))


class Sink:
    interval = 0

    def __init__(self):
        self.values, self.readings, self.faults = defaultdict(int), 0, []

    def add(self, metric, labels, increase):
        if increase < 0 or not metric.is_counter or len(labels) != 1 + len(metric.labels):
            self.faults.append((metric, labels, increase))
        self.values[metric, labels] += increase

    def set(self, metric, labels, value):
        if value < 0 or metric.is_counter or len(labels) != 1 + len(metric.labels):
            self.faults.append((metric, labels, value))
        self.values[metric, labels] = value
        self.readings += metric is series.GRAPHS

    def get(self, metric, *labels, graph="g"):
        return self.values.get((metric, (graph, *labels)))

    def reaches(self, value, metric, *labels):
        eventually(lambda: self.get(metric, *labels) == value)

    def wait_for_readings(self, count=2):
        end = self.readings + count
        eventually(lambda: self.readings >= end)

    def outcomes(self):
        metrics = series.EXECUTIONS, series.LATENCY.count, series.ERRORS, series.CANCELS
        return tuple(map(self.get, metrics))

    def gauges(self):
        return [value for (metric, _), value in self.values.copy().items() if not metric.is_counter]


@pytest.fixture
def sink(monkeypatch, caplog):
    monkeypatch.setattr("tensorwire.channels.control.reactor.TICK_SECONDS", 0.02)
    yield (sink := Sink())
    assert not sink.faults
    assert not [one for one in caplog.get_records("call") if "metrics" in one.getMessage()]


def compiled(sink, on, method="obey", name="g", **options):
    cluster = PlainCluster()
    cluster.metric_sink = sink
    with InputNode() as given:
        is_pool = isinstance(on, Replicas)
        bind = on.__getattr__(method).bind if is_pool else partial(_bind, on, method)
        return CompiledDAG._on_cluster(cluster, bind(given), name=name, **options)


def _bind(actor, method, given):
    return actor.bind_as_declared(method, (given,), {}, {})


def test_a_histogram_is_cumulative_and_a_bound_is_in_its_own_bucket():
    totals = list(series.Histogram("h", "", (), [1, 2.5]).totals([(1, 3), (2, 4), (9, 1)], 20))
    assert [(metric.name, *labels, total) for (metric, labels), total in totals] == [
        ("h_bucket_total", "+Inf", 8),
        ("h_bucket_total", "2.5", 7),
        ("h_bucket_total", "1.0", 3),
        ("h_sum_total", 20),
        ("h_count_total", 8),
    ]


@either_order
def test_each_execution_has_one_outcome(plain, sink, gate, ordered):
    with compiled(sink, plain(Model), ordered=ordered) as graph:
        eventually(lambda: sink.outcomes() == (0, 0, 0, 0))  # so that `rate` sees the first
        assert list(graph.map([1, 2, 3])) == [1, 2, 3]
        for size in (1, 100_000):
            with pytest.raises(ValueError):
                graph.execute(ValueError("x" * size)).get(MAX_WAIT)
        held, cancelled = graph.execute(gate), graph.execute(ValueError())
        gate.wait_until_reached()
        cancelled.cancel()
        cancelled.cancel()
        kept = graph.options(deadline=0.02).execute(4)
        graph.options(deadline=0.02).execute(5)  # whose ref is dropped
        sink.reaches(3, series.CANCELS)
        gate.open()
        held.get(MAX_WAIT)
        held.cancel()  # too late
    assert kept.done() and sink.outcomes() == (9, 4, 2, 3)


@either_order
def test_the_counts_are_those_of_stats_whatever_is_reset(plain, sink, ordered):
    with compiled(sink, plain(Model), ordered=ordered) as graph:
        list(graph.map([partial(time.sleep, 0.011), bytes(50_000)]))
        first = graph.stats(reset=True)
        sink.reaches(2, series.CALLS, *OBEY)
        list(graph.map(range(5)))
    both = first, graph.stats()
    assert sink.outcomes() == (7, 7, 0, 0) and sink.get(series.CALLS, *OBEY) == 7
    moved = sum(edge.bytes for stats in both for edge in stats.edges)
    assert sink.get(series.BYTES, "shared memory") == moved > 100_000
    seconds = sum(stats.steps[0].seconds for stats in both)
    assert sink.get(series.STEP_SECONDS, *OBEY) == pytest.approx(seconds, rel=0.01)
    waited = sum(stats.latency.mean * stats.latency.count for stats in both)
    assert sink.get(series.LATENCY.sum) == pytest.approx(waited)
    quick = sum(n for stats in both for took, n in stats.latency.histogram if took <= 0.01)
    assert sink.get(series.LATENCY.bucket, "0.01") == quick < 7
    assert sink.get(series.LATENCY.bucket, "+Inf") == 7


@either_order
def test_gauges_follow_the_load_and_end_at_zero(plain, sink, gate, ordered):
    actor = plain(Model)
    graph = compiled(sink, actor, ordered=ordered)
    refs = [graph.execute(order) for order in (gate, 1, 2)]
    eventually(lambda: (sink.get(series.BUSY, *OBEY) or 0) > 0.9)
    sink.reaches(2, series.EDGE_QUEUE, "input", "Model#1")
    assert (sink.get(series.RUNNING), sink.get(series.GRAPHS)) == (3, 1)
    refs[2].cancel()
    actor.process.kill()
    eventually(lambda: graph.is_teardown)
    graph.teardown()
    assert sink.outcomes() == (3, 0, 2, 1) and set(sink.gauges()) == {0}


def test_an_idle_graph_asks_its_actors_nothing_and_keeps_its_gauges(plain, sink, monkeypatch):
    with compiled(sink, plain(Model)) as graph:
        graph.execute(partial(time.sleep, 0.05)).get(MAX_WAIT)
        sink.reaches(1, series.CALLS, *OBEY)
        eventually(lambda: graph._session.supervisor.metrics._is_idle)
        assert sink.get(series.BUSY, *OBEY) == 0 and sum(sink.gauges()) == 1
        with monkeypatch.context() as patch:
            patch.delattr(observing.Observer, "look_soon")
            sink.wait_for_readings()
        graph.execute(1).get(MAX_WAIT)
        sink.reaches(2, series.CALLS, *OBEY)


def test_streams_count_first_items_and_one_that_is_left_is_cancelled(plain, sink):
    with compiled(sink, plain(Model), "spell") as graph:
        assert [list(graph.execute(count)) for count in (3, 0)] == [[0, 1, 2], []]
        sink.reaches(3, series.ITEMS, "Model.spell")
        with pytest.raises(TypeError):
            list(graph.execute("three"))
        assert next(iter(graph.execute(10**9))) == 0
        sink.reaches(1, series.CANCELS)
        unread = graph.execute(10**9)
        sink.reaches(3, series.FIRST_ITEM.count, "Model.spell")
    assert sink.outcomes() == (5, 2, 1, 2) and unread
    assert sink.get(series.FIRST_ITEM.bucket, "Model.spell", "+Inf") == 3


def test_a_stream_that_fails_is_an_error_whichever_news_of_it_comes_first(plain, sink):
    with compiled(sink, plain(Model), "spell") as graph:
        for _ in range(100):
            with pytest.raises(TypeError):
                list(graph.execute("three"))
    assert sink.outcomes() == (100, 0, 100, 0)


def test_batches_give_their_sizes_and_their_queue(plain, sink, gate):
    step = "Model.together", "Model#1"
    with compiled(sink, plain(Model), "together") as graph:
        graph.execute(gate)
        gate.wait_until_reached()
        for order in range(7):
            graph.execute(order)
        sink.reaches(7, series.BATCH_QUEUE, *step)
        gate.open()
    sizes = series.BATCH_SIZE
    assert [sink.get(sizes.bucket, *step, le) for le in ("1.0", "2.0", "4.0")] == [1, 1, 3]
    assert (sink.get(sizes.sum, *step), sink.get(sizes.count, *step)) == (8, 3)


def test_counts_go_on_after_recover(plain, sink):
    with compiled(sink, actor := plain(Model)) as graph:
        list(graph.map(range(5)))
        sink.reaches(5, series.CALLS, *OBEY)
        actor.restart()
        graph.recover(MAX_WAIT)
        list(graph.map(range(2)))
        sink.reaches(1, series.GRAPHS)
    assert sink.outcomes() == (7, 7, 0, 0) and sink.get(series.CALLS, *OBEY) == 7


def test_counts_stay_when_replicas_die_leave_and_are_forgotten(plain, sink, gate, monkeypatch):
    monkeypatch.setattr(observing, "_REMEMBERED", 1)
    actors = [plain(Model) for _ in range(3)]
    with compiled(sink, pool := Replicas(actors[:1])) as graph:
        for number in (1, 2):
            list(graph.map([bytes(10_000)] * 3))
            graph.set_replicas(pool, [actors[number]])
            sink.reaches(3 * number, series.CALLS, *OBEY)
        graph.set_replicas(pool, actors[1:])
        sink.reaches(2, series.REPLICAS, *OBEY)
        list(graph.map(range(4)))
        sink.reaches(10, series.CALLS, *OBEY)
        actors[1].process.kill()
        sink.reaches(1, series.REPLICAS, *OBEY)
        refs = [graph.execute(order) for order in (gate, 1, 2, 3)]
        sink.reaches(4, series.REPLICA_QUEUE, *OBEY)
        eventually(lambda: sink.get(series.BUSY, *OBEY) > 0.9)
        gate.open()
    assert refs and sink.outcomes() == (14, 14, 0, 0) and sink.get(series.CALLS, *OBEY) == 14
    assert 120_000 < sink.get(series.BYTES, "shared memory") < 125_000


def test_a_queue_is_still_right_when_the_replica_that_fed_it_has_left(plain, sink, gate):
    cluster, first, second = PlainCluster(), Replicas([plain(Model)]), Replicas([plain(Model)])
    cluster.metric_sink = sink
    with InputNode() as given:
        output = second.obey.bind(first.echo.bind(given))
    with CompiledDAG._on_cluster(cluster, output, name="g") as graph:
        list(graph.map(range(5)))
        graph.set_replicas(first, [plain(Model)])
        eventually(lambda: graph._session.supervisor.metrics._gone)
        graph.execute(gate)
        gate.wait_until_reached()
        graph.execute(1)
        try:
            eventually(lambda: graph.stats().pools[1].replicas[0].queued == 2)
            sink.reaches(2, series.REPLICA_QUEUE, "Model.obey", "Model#2")
        finally:
            gate.open()


@either_order
@pytest.mark.parametrize("is_far", [False, True], ids=["near", "far"])
def test_a_silent_actor_is_not_counted_twice(plain, sink, monkeypatch, ordered, is_far):
    monkeypatch.setattr(observing, "ANSWER_SECONDS", 0.02)
    if is_far:  # so that its counters cannot be read from outside either
        monkeypatch.setattr(observing, "peek", lambda files, _: [None] * len(files))
    with compiled(sink, actor := plain(Model), ordered=ordered) as graph:
        list(graph.map([bytes(10_000)] * 3))
        sink.reaches(3, series.CALLS, *OBEY)
        os.kill(actor.process.pid, signal.SIGSTOP)
        try:
            threads = Path(f"/proc/{actor.process.pid}/task").glob
            eventually(lambda: all(") T " in one.read_text() for one in threads("*/stat")))
            graph.execute(1)
            sink.wait_for_readings(3)
            assert (sink.get(series.EXECUTIONS), sink.get(series.CALLS, *OBEY)) == (4, 3)
        finally:
            os.kill(actor.process.pid, signal.SIGCONT)
    assert sink.get(series.CALLS, *OBEY) == 4
    moved = sum(edge.bytes for edge in graph.stats().edges)
    assert sink.get(series.BYTES, "shared memory") == moved


def test_graphs_of_one_name_are_added_up(plain, sink, gate):
    with compiled(sink, plain(Model)) as first, compiled(sink, plain(Model), name="other") as other:
        with compiled(sink, plain(Model)) as second:
            first.execute(gate)
            list(second.map(range(2)))
            other.execute(1)
            sink.reaches(2, series.GRAPHS)
            sink.reaches(1, series.RUNNING)
            eventually(lambda: sink.get(series.BUSY, *OBEY) > 0.9)
        assert (sink.get(series.GRAPHS), sink.get(series.RUNNING)) == (1, 1)
        gate.open()
    assert sink.outcomes() == (3, 3, 0, 0) and sink.get(series.EXECUTIONS, graph="other") == 1


def test_a_dropped_graph_is_freed_and_its_last_counts_are_published(plain, sink):
    graph = compiled(sink, plain(Model))
    sink.wait_for_readings()
    graph.execute(1).get(MAX_WAIT)
    observer = weakref.ref(graph._session.observer)
    del graph
    eventually(lambda: (gc.collect(), observer() is None)[1])
    assert sink.outcomes() == (1, 1, 0, 0) and set(sink.gauges()) == {0}


def test_a_sink_that_fails_is_logged_once_and_harms_nothing(plain, sink, caplog):
    broken, calls = Sink(), []
    broken.add = lambda *_: calls.append(1) or 1 / 0
    with compiled(broken, plain(Model)) as graph:
        eventually(lambda: graph.execute(1).get(MAX_WAIT) and calls[2:])
    assert caplog.messages == ["could not publish the metrics of 'g'"]
    caplog.clear()


def test_an_option_or_a_variable_turns_them_off(plain, sink, monkeypatch):
    actor = plain(Model)
    compiled(sink, actor, metrics=False).teardown()
    monkeypatch.setenv("TENSORWIRE_METRICS", "0")
    compiled(sink, actor).teardown()
    assert not sink.values
    compiled(sink, actor, metrics=True).teardown()
    assert sink.outcomes() == (0, 0, 0, 0)


class Sleeper:
    async def obey(self, gate):
        await asyncio.to_thread(gate.pass_through)


def test_an_async_step_is_busy_for_its_share_of_the_places(spawn, sink, gate, monkeypatch):
    monkeypatch.setattr("tensorwire.dag.compat.cluster.RAY_METRICS", sink)
    with InputNode() as given:
        output = spawn(Sleeper, max_concurrency=4).obey.bind(given)
    with output.compile(name="g", ordered=False) as graph:
        graph.execute(gate)
        graph.execute(gate)
        gate.wait_until_reached()
        eventually(lambda: 0.4 < (sink.get(series.BUSY, "Sleeper.obey", "Sleeper#1") or 0) < 0.6)
        gate.open()
    assert sink.get(series.CALLS, "Sleeper.obey", "Sleeper#1") == 2
