"""Reads a graph's counters every few seconds, and publishes them as metrics.

All of it is on the reactor's thread, and none of it waits. So it needs no lock, and a graph's last
counts are out by the time that it has stopped.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from ....channels.control import reactor
from ...observe.metrics import Tally
from ...observe.places import Places
from ...observe.series import BUSY, Series
from ...observe.snapshot import Snapshot
from ..cluster import MetricSink
from .observer import Observer

_logger = logging.getLogger("tensorwire")


class MetricsReporter:
    """Of one launch of a graph. The sink is given increases, so its counters go on across launches,
    and add up the graphs that have one name."""

    def __init__(self, observer: Observer, result_table: Any, sink: MetricSink) -> None:
        self._observer, self._table, self._sink = observer, result_table, sink
        self._tally = Tally(observer.plan, time.monotonic_ns())
        self._due = 0.0
        self._is_reading = self._has_failed = False
        self._gauges: dict[Series, float] = {}
        #: The replicas that have left, and whose last counts have been taken.
        self._gone: set[int] = set()
        #: If the last reading found no work: how many executions there had been, and the processes.
        self._rest: tuple[int, Places] | None = None
        #: Whether the reading before it found the same, so that the busy shares are 0 too.
        self._is_idle = False

    def tick(self) -> None:
        if not self._is_reading and time.monotonic() >= self._due:
            self._guarded(self._refresh)

    def _refresh(self) -> None:
        self._due = time.monotonic() + self._sink.interval - reactor.TICK_SECONDS / 2
        if self._is_idle and self._rest == (self._table.submitted, self._observer.places):
            self._set_gauges()  # Ray drops those that are not set again
        else:
            self._is_reading = True
            self._observer.look_soon(self._gone, partial(self._on_reading, self._table.completed))

    def close(self) -> None:
        """Once the actors have sent their final counters."""
        self._guarded(lambda: self._count(self._observer.last_look(self._gone)))
        self._gauges = dict.fromkeys(self._gauges, 0)
        self._guarded(self._set_gauges)

    def _on_reading(self, completed: int, read: Callable[[], Snapshot]) -> None:
        """`completed` is from before the actors were asked, so their answers have all of those."""
        self._is_reading = False
        if self._observer.close_reason is None:
            self._guarded(lambda: self._publish(read(), completed))

    def _publish(self, snapshot: Snapshot, completed: int) -> None:
        self._count(snapshot)
        self._set_gauges()
        places, states = self._observer.places, snapshot.actor_states
        left = {process for process in states if snapshot.places[process].has_left}
        self._gone &= places.keys()
        self._gone |= {one for one in left if not self._observer.inquiries.is_connected(one)}
        is_known = all(state.answers or n in self._gone for n, state in states.items())
        rest = (completed, places) if is_known and completed == self._table.submitted else None
        self._is_idle, self._rest = rest is not None and rest == self._rest, rest

    def _count(self, snapshot: Snapshot) -> None:
        increases, gauges = self._tally.update(snapshot)
        self._gauges |= gauges
        for (metric, labels), increase in increases.items():
            self._sink.add(metric, (self._observer.name, *labels), increase)

    def _set_gauges(self) -> None:
        shared = []
        for (metric, labels), own in self._gauges.items():
            parts = _parts[key := (metric, (self._observer.name, *labels))]
            parts[self] = own
            shared.append((*key, max(parts.values()) if metric is BUSY else sum(parts.values())))
            if not own:
                del parts[self]
            if not parts:
                del _parts[key]
        for gauge in shared:  # only now, so that a failure leaves no stopped graph in `_parts`
            self._sink.set(*gauge)

    def _guarded(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                _logger.exception("could not publish the metrics of %r", self._observer.name)


#: Graphs that have one name share their gauges. This has each one's part, unless it is 0.
_parts: dict[Series, dict[MetricsReporter, float]] = defaultdict(dict)

os.register_at_fork(after_in_child=_parts.clear)
