"""The metrics that a graph has, in Prometheus's terms. docs/observing.md describes them.

A histogram is three counters. Ray's own would take a call for each execution, in the driver and
again in Ray's agent, and could not be given the buckets that the core has already filled.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias


class Metric(NamedTuple):
    name: str
    description: str
    #: Every metric also has "graph", which comes first.
    labels: tuple[str, ...] = ()

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


#: A metric, and the values of its labels.
Series: TypeAlias = tuple[Metric, tuple[str, ...]]


class Histogram:
    def __init__(
        self, name: str, subject: str, labels: tuple[str, ...], bounds: Sequence[float]
    ) -> None:
        """The bounds are the same in every driver, so that buckets can be added up."""
        self.bucket = Metric(f"{name}_bucket_total", f"{subject}: buckets.", (*labels, "le"))
        self.sum = Metric(f"{name}_sum_total", f"{subject}: sum.", labels)
        self.count = Metric(f"{name}_count_total", f"{subject}: count.", labels)
        self._bounds = *bounds, math.inf
        self._texts = *(repr(float(bound)) for bound in bounds), "+Inf"

    def totals(
        self, counts: Iterable[tuple[float, int]], total: float, *labels: str
    ) -> Iterator[tuple[Series, float]]:
        """`counts` has each value with its count. The highest bucket comes first, so that an export
        half way through an update never finds it below a lower one."""
        buckets = [0] * len(self._bounds)
        for value, count in counts:
            buckets[bisect_left(self._bounds, value)] += count
        for text, count in reversed(list(zip(self._texts, accumulate(buckets), strict=True))):
            yield (self.bucket, (*labels, text)), count
        yield (self.sum, labels), total
        yield (self.count, labels), sum(buckets)


_STEP = "step", "actor"
#: From 10 µs to 500 s.
_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 3) for digits in (1, 2.5, 5)]

EXECUTIONS = Metric("executions_total", "Executions that were submitted.")
ERRORS = Metric("errors_total", "Executions that failed, or that the graph's end cut short.")
CANCELS = Metric("cancels_total", "Executions that were cancelled, also by a deadline.")
LATENCY = Histogram("latency_seconds", "The latency of successful executions", (), _SECONDS)
FIRST_ITEM = Histogram("first_item_seconds", "The time to a first item", ("stream",), _SECONDS)
ITEMS = Metric("stream_items_total", "Items that have reached the driver.", ("stream",))
CALLS = Metric("step_calls_total", "Calls of a step, or items of a generator.", _STEP)
STEP_SECONDS = Metric("step_seconds_total", "Time spent in a step.", _STEP)
BATCH_SIZE = Histogram("batch_size", "The calls in a batch", _STEP, [2**n for n in range(11)])
BYTES = Metric("transport_bytes_total", "Bytes that edges have carried.", ("transport",))

GRAPHS = Metric("running_graphs", "Graphs of this name that are running.")
RUNNING = Metric("running_executions", "Executions that are submitted and not finished.")
BUSY = Metric("step_busy_ratio", "A step's busy share since the last reading.", _STEP)
EDGE_QUEUE = Metric("edge_queue_depth", "Messages that wait on an edge.", ("edge", "reader"))
BATCH_QUEUE = Metric("batch_queue_depth", "Calls that wait for a batch.", _STEP)
REPLICA_QUEUE = Metric("replica_queue_depth", "Unfinished calls of a group of replicas.", _STEP)
REPLICAS = Metric("replicas", "Replicas that are in the graph.", _STEP)
