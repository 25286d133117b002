"""Times values that go to another process and back, through a compiled graph."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .findings import Finding, ok, size

_ARRAY_BYTES = 16 << 20
#: Each size is repeated for about this long, but at least three times.
_SECONDS = 0.25
#: No time-outs, as the doctor has its own.
GRAPH_OPTIONS = {"get_timeout": -1, "submit_timeout": -1}


class Echo:
    """An actor for either end. The end that starts a trip also times it, so one clock does."""

    def __init__(self) -> None:
        self._array: Any = None

    def start(self, is_large: bool) -> Any:
        if is_large and self._array is None:
            self._array = np.arange(_ARRAY_BYTES // 8, dtype=np.int64)
        self._sent = self._array if is_large else time.monotonic_ns()
        self._started = time.perf_counter()
        return self._sent

    def reflect(self, value: Any) -> Any:
        return value

    def finish(self, value: Any) -> float:
        seconds = time.perf_counter() - self._started
        if not np.array_equal(value, self._sent):
            raise ValueError("a value came back changed")
        return seconds


def measure(trip: Callable[[bool], float]) -> Finding:
    """`trip` sends a number or else the large array there and back, and returns the seconds."""
    latency, array_seconds = _median(trip, False), _median(trip, True)
    rate = 2 * _ARRAY_BYTES / array_seconds
    shown = f"{latency * 1e6:.0f} us" if latency < 1e-3 else f"{latency * 1e3:,.1f} ms"
    summary = f"round trip {shown}; {size(_ARRAY_BYTES)} arrays at {size(rate)}/s"
    return ok(summary, round_trip_seconds=latency, bytes_per_second=rate)


def _median(trip: Callable[[bool], float], is_large: bool) -> float:
    trip(is_large)  # the first one allocates
    times: list[float] = []
    end = time.monotonic() + _SECONDS
    while len(times) < 3 or time.monotonic() < end:
        times.append(trip(is_large))
    return statistics.median(times)
