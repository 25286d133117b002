"""Percentiles, from the histograms of channels/_native/exec/latencies.h."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from .. import text


class Timings(NamedTuple):
    """Of the waits since a graph began, on the driver's clock."""

    #: By the middle of each bucket, how many waits are in it.
    counts: Mapping[int, int] = {}
    sum_ns: int = 0
    peak_ns: int = 0
    now_ns: int = 0
    #: The rest is of all executions, also those that fail. How many are running now.
    running: int = 0
    #: For how long they have run, added up.
    running_ns: int = 0
    #: For how long the driver has known of any that was running.
    periods_ns: int = 0
    #: How many have not succeeded. One that is cancelled counts at once, while it is running.
    failed: int = 0
    cancelled: int = 0


@dataclass(frozen=True)
class LatencyStats:
    """In seconds. The mean is exact, and the others are within 1.6%."""

    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    #: Each is a time, and how many waits took that long. The shortest comes first.
    histogram: tuple[tuple[float, int], ...] = field(repr=False)

    def percentile(self, percent: float) -> float:
        """The shortest time that at least this percentage of the waits did not exceed."""
        if not 0 <= percent <= 100:
            raise ValueError(f"a percentile must be from 0 to 100, not {percent!r}")
        return _percentile(self.histogram, percent)

    def __str__(self) -> str:
        names = "mean", "p50", "p90", "p99", "max"
        return ", ".join(f"{name} {text.duration(getattr(self, name))}" for name in names)


def _percentile(histogram: tuple[tuple[float, int], ...], percent: float) -> float:
    ranks = list(accumulate(count for _, count in histogram))
    rank = math.ceil(round(percent * ranks[-1] / 100, 6))  # 99.9 is not exact as a float
    return histogram[bisect_left(ranks, rank)][0]


def latency_of(now: Timings, before: Timings) -> LatencyStats | None:
    """Of the waits that ended between the two, if there were any."""
    counts = ((ns, count - before.counts.get(ns, 0)) for ns, count in sorted(now.counts.items()))
    histogram = tuple((min(ns, now.peak_ns) / 1e9, count) for ns, count in counts if count > 0)
    if not histogram:
        return None
    count = sum(count for _, count in histogram)
    p50, p90, p99, most = (_percentile(histogram, percent) for percent in (50, 90, 99, 100))
    mean = (now.sum_ns - before.sum_ns) / count / 1e9
    return LatencyStats(count, mean, p50, p90, p99, most, histogram)
