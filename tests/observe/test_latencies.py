"""The percentiles of `stats`. Each bound comes from the test's own clock, so none needs speed."""

import math
import random
import time
from functools import partial

import pytest

from tensorwire.channels._native._core import Latencies
from tensorwire.dag import InputNode, MultiOutputNode
from tensorwire.dag.observe.latencies import Timings, latency_of
from tests.observe.flows import Stage, stream
from tests.observe.test_status import long_answer_timeout  # noqa: F401
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

pytestmark = pytest.mark.usefixtures("long_answer_timeout", "long_stop_timeout")
either_order = pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])
ERROR = 1 / 64
NAP = 0.05
SLEEP = partial(time.sleep, NAP)


def test_percentiles_are_within_the_stated_error_at_every_scale():
    chance, latencies = random.Random(0), Latencies()
    latencies.add(2**64 - 1)
    before = Timings(*latencies.read())
    waits = [*range(70), *(int(2 ** chance.uniform(0, 50)) for _ in range(930))]
    for ns in waits:
        latencies.add(ns)
    now, waits = Timings(*latencies.read()), sorted(waits)
    latency = latency_of(now, before)
    assert latency.count == 1000 and latency_of(now, now) is None
    for rank, ns in enumerate(waits, start=1):
        assert latency.percentile(rank / 10) == pytest.approx(ns / 1e9, rel=ERROR, abs=0)
    named = [latency.percentile(percent) for percent in (0, 50, 90, 99, 100)]
    assert named == [0, latency.p50, latency.p90, latency.p99, latency.max]
    for percent in (-1, 101, math.nan):
        with pytest.raises(ValueError, match="from 0 to 100"):
            latency.percentile(percent)


@either_order
def test_latencies_are_of_the_executions_that_succeeded_since_the_reset(plain, gate, ordered):
    with InputNode() as inp:
        output = plain().bind("obey", inp)
    with compile_plain(output, ordered=ordered) as graph:
        assert graph.stats().latency is None
        graph.execute(SLEEP).get(MAX_WAIT)
        assert graph.stats(reset=True).latency.count == 1 and graph.stats().latency is None
        took = []
        for order in [0] * 8 + [SLEEP] * 2:
            began = time.monotonic()
            graph.execute(order).get(MAX_WAIT)
            took.append(time.monotonic() - began)
        with pytest.raises(ValueError, match="no"):
            graph.execute(ValueError("no")).get(MAX_WAIT)
        ref = graph.execute(gate)
        gate.wait_until_reached()
        ref.cancel()
        gate.open()
        graph.drain(MAX_WAIT)
        latency = graph.stats().latency
        for number in range(100):  # nobody keeps these refs
            graph.execute(number)
    assert latency.count == 10 and 2 * NAP <= 10 * latency.mean <= sum(took)
    assert 0 < latency.p50 <= sorted(took)[4] * (1 + ERROR)
    assert NAP * (1 - ERROR) <= latency.p90 <= latency.p99 <= max(took) * (1 + ERROR)
    assert graph.stats().latency.count == 110 and "latency: mean" in str(graph.stats())


@either_order
def test_a_result_counts_from_when_its_last_part_arrived(workers, ray, gate, ordered):
    slow, fast = workers[:2]
    with InputNode() as inp:
        output = MultiOutputNode([slow.obey.bind(inp[0]), fast.obey.bind(inp[1])])
    with output.compile(ordered=ordered) as graph:
        began = time.monotonic()
        refs = graph.execute(gate, bytes(100_000))
        gate.wait_until_reached()
        time.sleep(NAP)
        gate.open()
        ray.get([slow.pid.remote(), fast.pid.remote()])  # a call waits for a step's write
        looked = time.monotonic() - began
        time.sleep(looked + NAP)
        assert refs[0].get(MAX_WAIT) == "passed"
        assert NAP <= graph.stats().latency.mean < 2 * looked + NAP


def test_first_items_count_from_when_they_arrived(plain, gate):
    with InputNode() as inp:
        output = stream(plain(Stage), inp)
    with compile_plain(output) as graph:
        began = time.monotonic()
        ref = graph.execute([SLEEP, gate])
        gate.wait_until_reached()  # the first item was sent before this step began
        sent = time.monotonic() - began
        time.sleep(NAP)
        gate.open()
        assert ref.get(MAX_WAIT) == [None, "passed"]
        stats = graph.stats(reset=True)
        assert graph.stats().streams[0].first_item_latency is None
    first = stats.streams[0].first_item_latency
    assert first.count == 1 and NAP <= first.mean <= sent
    assert stats.latency.mean >= first.mean + NAP
    assert first.p50 == first.p99 == pytest.approx(first.mean, rel=ERROR)


@either_order
def test_results_from_another_host_are_timed_on_the_drivers_clock(actors, ordered):
    with InputNode() as inp:
        output = actors[2].bind("obey", inp)
    with compile_plain(output, ordered=ordered) as graph:
        began = time.monotonic()
        graph.execute(SLEEP).get(MAX_WAIT)
        took = time.monotonic() - began
        assert NAP <= graph.stats().latency.mean <= took
