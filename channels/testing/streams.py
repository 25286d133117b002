"""Streams and events as vector clocks.

Work runs at once, on the caller's thread, unless it needs the result of something in the backlog.
What a real GPU would be free to reorder is tracked instead: each stream counts its work in ticks,
and its clock holds the latest tick of every stream that is certain to finish first. The host's
clock holds what this process has seen finish.
"""

import itertools
import os
import random
import threading
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

from . import counts, findings, gpus

Clock: TypeAlias = dict["MockStream", int]
LOG_LENGTH = 10_000

#: Guards all clocks and access records, and is notified when unfinished work ends.
lock = threading.Condition(threading.RLock())
host_clock: Clock = {}
#: Called, under the lock, whenever the host has waited.
host_observers: list[Callable[[], None]] = []
#: The tick of each stream's oldest work in the backlog.
unfinished_from: Clock = {}

_handles = itertools.count(0x1000, 0x10)
_streams: dict[int, "MockStream"] = {}
_defaults: dict[int, "MockStream"] = {}
_held_from: Clock = {}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, MockStream] = {}
        self.entered: list[StreamContext] = []


_thread = _PerThread()


class State:
    device_synchronizations = 0
    slow_queries: int | None = None
    lag_seconds = 0.002
    seed = int(os.environ.get("TENSORWIRE_SIM_SEED", "0"))


def merge(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


def is_held(clock: Clock) -> bool:
    return any(clock.get(stream, 0) >= tick for stream, tick in _held_from.items())


def is_complete(clock: Clock) -> bool:
    is_behind = any(clock.get(stream, 0) >= tick for stream, tick in unfinished_from.items())
    return not (is_behind or is_held(clock))


def wait_unseen(clock: Clock) -> None:
    """Wait for work, in a way that the program may not rely on: it orders nothing."""
    with lock:
        clock = dict(clock)
        lock.wait_for(lambda: is_complete(clock))


def _synchronize(*clocks: Clock) -> None:
    with lock:
        counts.total.host_synchronizations += 1
        for clock in clocks:
            _observe(clock, block=True)


def _observe(clock: Clock, block: bool) -> bool:
    """Whether the work has finished. If so, all that the host does from now on comes after it."""
    with lock:
        clock = dict(clock)
        if not lock.wait_for(lambda: is_complete(clock), None if block else 0):
            return False
        merge(host_clock, clock)
        for observer in host_observers:
            observer()
        return True


class MockStream:
    """Stands in for `torch.cuda.Stream`. `log` names the latest things enqueued, oldest first.

    As with torch's own, no stream waits for the default stream unless told to.
    """

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device_index = gpus.index_of(device)
        self.priority = priority
        self.cuda_stream = next(_handles)
        self.clock: Clock = {self: 0}
        self._refusals = self._drawn = 0
        self._dice: dict[tuple[int, str], random.Random] = {}
        self._finished: Clock = {}
        self._log: deque[str] = deque(maxlen=LOG_LENGTH)
        _streams[self.cuda_stream] = self

    @property
    def device(self) -> Any:
        return import_module("torch").device(gpus.DEVICE_TYPE, self.device_index)

    @property
    def log(self) -> list[str]:
        with lock:
            return list(self._log)

    def enqueue(self, name: str) -> None:
        """Count one piece of work."""
        with lock:
            self.clock[self] += 1
            self._log.append(name)

    def dice(self, purpose: str) -> random.Random:
        """One for each purpose, so that how often a program polls changes nothing else."""
        key = State.seed, purpose
        if key not in self._dice:
            self._dice[key] = random.Random(f"{key} {gpus.ids} {self}")
        return self._dice[key]

    def follows(self, other: "MockStream", tick: int) -> bool:
        """Whether work enqueued now is certain to start after that tick of the other stream."""
        return tick <= self.clock.get(other, 0) or tick <= host_clock.get(other, 0)

    def wait_event(self, event: "MockEvent") -> None:
        with lock:
            merge(self.clock, event.clock)
            self._log.append(f"wait for {event.stream or 'an event that was never recorded'}")

    def wait_stream(self, stream: "MockStream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "MockEvent | None" = None) -> "MockEvent":
        event = event or MockEvent()
        with lock:
            event.stream, event.clock = self, dict(self.clock)
            self._log.append("record event")
            counts.total.events += 1
        return event

    def synchronize(self) -> None:
        findings.raise_deferred()
        _synchronize(self.clock)

    def query(self) -> bool:
        return self._poll(self.clock)

    def _poll(self, clock: Clock) -> bool:
        with lock:
            merge(self._finished, host_clock)
            if any(tick > self._finished.get(stream, 0) for stream, tick in clock.items()):
                if not is_complete(clock):
                    return False
                if not self._refusals:
                    exact = State.slow_queries
                    self._drawn = self.dice("queries").randint(1, 4) if exact is None else exact
                if self._refusals < self._drawn:
                    self._refusals += 1
                    return False
                self._refusals = 0
                merge(self._finished, self.clock)
            return _observe(clock, block=False)

    def hold(self) -> None:
        """Keep the stream busy, and with it all that waits for it, until `release` or until an
        NCCL communicator of this process is aborted."""
        with lock:
            self.enqueue("hold")
            _held_from.setdefault(self, self.clock[self])

    def release(self) -> None:
        with lock:
            _held_from.pop(self, None)
            lock.notify_all()

    def __enter__(self) -> "MockStream":
        _thread.entered.append(StreamContext(self))
        _thread.entered[-1].__enter__()
        return self

    def __exit__(self, *_error: object) -> None:
        _thread.entered.pop().__exit__()

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be pickled: it belongs to its process")

    def __repr__(self) -> str:
        name = f"stream {self.cuda_stream:#x}" if self.cuda_stream else "the default stream"
        return f"{name} of {gpus.DEVICE_TYPE}:{self.device_index}"


class MockEvent:
    """Stands in for `torch.cuda.Event`. Until recorded it is complete, and orders nothing."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.stream: MockStream | None = None
        self.clock: Clock = {}

    def record(self, stream: MockStream | None = None) -> None:
        (stream or current_stream()).record_event(self)

    def wait(self, stream: MockStream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return self.stream is None or self.stream._poll(self.clock)

    def synchronize(self) -> None:
        findings.raise_deferred()
        _synchronize(self.clock)

    def elapsed_time(self, end_event: "MockEvent") -> float:
        """Simulated milliseconds: one for each piece of work in between."""
        return float(sum(end_event.clock.values()) - sum(self.clock.values()))


class StreamContext:
    """Makes a stream and its GPU current. None changes nothing."""

    def __init__(self, stream: MockStream | None) -> None:
        self.stream = stream
        self._previous: list[MockStream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous += [current_stream(), current_stream(self.stream.device_index)]
            set_stream(self.stream)

    def __exit__(self, *_error: object) -> None:
        if self.stream is not None:
            set_stream(self._previous.pop())
            set_stream(self._previous.pop())


def default_stream(device: Any = None) -> MockStream:
    index = gpus.index_of(device)
    with lock:
        if index not in _defaults:
            _defaults[index] = MockStream(index)
            _defaults[index].cuda_stream = 0
        return _defaults[index]


def current_stream(device: Any = None) -> MockStream:
    index = gpus.index_of(device)
    return _thread.streams.get(index) or default_stream(index)


def set_stream(stream: MockStream | None) -> None:
    if stream is not None:
        gpus.current.index = stream.device_index
        _thread.streams[stream.device_index] = stream


def from_handle(handle: int, index: int) -> MockStream | None:
    """The stream with this `cuda_stream`, where 0 is the default stream of GPU `index`."""
    return _streams.get(handle) if handle else default_stream(index)


def all_streams() -> list[MockStream]:
    return list(_streams.values())


def join(streams: list[MockStream]) -> None:
    """Make each wait for all."""
    with lock:
        for stream in streams[1:]:
            merge(streams[0].clock, stream.clock)
        for stream in streams[1:]:
            merge(stream.clock, streams[0].clock)


def drain(index: int) -> None:
    _synchronize(*(stream.clock for stream in all_streams() if stream.device_index == index))


def synchronize(device: Any = None) -> None:
    findings.raise_deferred()
    with lock:
        State.device_synchronizations += 1
    drain(gpus.index_of(device))


def release_all() -> None:
    with lock:
        _held_from.clear()
        lock.notify_all()
