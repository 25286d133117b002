"""Gives a graph's metrics to `ray.util.metrics`.

Recording only changes a table in this process, which a thread of Ray's sends to the node's agent.
It never waits, and never starts Ray. Without `ray[default]` there is no agent to receive it.
"""

from typing import Any

import ray
from ray.util.metrics import Counter, Gauge

from ...channels.platform.running import is_ray_running
from ..observe.series import Metric

#: Ray puts "ray_" before this.
_PREFIX = "tensorwire_"
_LONGEST_INTERVAL = 5.0


class RayMetrics:
    def __init__(self) -> None:
        self._made: dict[Metric, Any] = {}

    @property
    def interval(self) -> float:
        """Ray forgets a gauge at each export, so there must be a reading between any two."""
        return min(float(ray._config.metrics_report_interval_ms()) / 2000, _LONGEST_INTERVAL)

    def add(self, metric: Metric, labels: tuple[str, ...], increase: float) -> None:
        if not is_ray_running():
            return
        counter, tags = self._instrument(metric), _tags(metric, labels)
        if increase:
            counter.inc(increase, tags)
        else:  # `inc` refuses 0, but `rate` misses the first increase of a series that had none
            counter._record(0, tags)

    def set(self, metric: Metric, labels: tuple[str, ...], value: float) -> None:
        if is_ray_running():
            self._instrument(metric).set(value, _tags(metric, labels))

    def _instrument(self, metric: Metric) -> Any:
        if metric not in self._made:
            kind, keys = Counter if metric.is_counter else Gauge, ("graph", *metric.labels)
            self._made[metric] = kind(_PREFIX + metric.name, metric.description, keys)
        return self._made[metric]


def _tags(metric: Metric, labels: tuple[str, ...]) -> dict[str, str]:
    """Ray takes only ASCII. With Python's escapes, texts that differ stay different."""
    escaped = (label.encode("unicode_escape").decode() for label in labels)
    return dict(zip(("graph", *metric.labels), escaped, strict=True))


RAY_METRICS = RayMetrics()
