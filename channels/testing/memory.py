"""Simulated device memory: what is allocated, and which streams have touched which bytes."""

import bisect
import ctypes
from collections import deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy

from . import backlog, findings, streams
from .streams import MockStream

#: Fresh memory holds this: NaN as a float, and -1 as a signed integer.
POISON = 0xFF


class Region(NamedTuple):
    """Bytes of an allocation. With a shape, only some of those from `start` to `stop`."""

    start: int
    stop: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def overlaps(self, other: "Region") -> bool:
        if max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        return bool(numpy.shares_memory(self._outline(), other._outline()))

    def _outline(self) -> Any:
        """An array with this layout, at an address that is never read."""
        interface = {
            "data": (4096 + self.start, True),
            "shape": self.shape or (self.stop - self.start,),
            "strides": self.strides or None,
            "typestr": "|u1",
            "version": 3,
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))


class Allocation:
    """`backing` keeps the host memory valid. `index` is its GPU, or None for any."""

    def __init__(self, address: int, size: int, index: int | None, backing: Any) -> None:
        self.address, self.size, self.index, self.backing = address, size, index, backing
        #: For each stream, the tick and name of the last read and write of each region.
        self.accesses: dict[MockStream, dict[tuple[Region, bool], tuple[int, str]]] = {}
        self.latest: streams.Clock = {}
        #: How many reads, and how many writes, are in the backlog.
        self.postponed = [0, 0]

    def check(self, stream: MockStream, region: Region, writes: bool, name: str) -> None:
        for other, latest in self.latest.items():
            if stream.follows(other, latest):
                continue
            for (earlier, wrote), (tick, what) in self.accesses[other].items():
                if (writes or wrote) and not stream.follows(other, tick):  # noqa: SIM102
                    if region.overlaps(earlier):
                        raise findings.record(
                            f"unordered {verb(writes)}-after-{verb(wrote)}: {name} on {stream} "
                            f"does not wait for {what} on {other} ({self})"
                        )

    def note(self, stream: MockStream, region: Region, writes: bool, name: str) -> None:
        if self.latest.get(stream, 0) <= streams.host_clock.get(stream, 0):
            self.accesses[stream] = {}
        self.latest[stream] = tick = stream.clock[stream]
        self.accesses[stream][region, writes] = tick, name

    def __repr__(self) -> str:
        return f"{self.size} bytes at {self.address:#x}"


def verb(writes: bool) -> str:
    return "write" if writes else "read"


class Access(NamedTuple):
    allocation: Allocation
    region: Region
    writes: bool

    def bytes(self) -> memoryview:
        start, stop = self.region[:2]
        memory = (ctypes.c_char * (stop - start)).from_address(self.allocation.address + start)
        memory.backing = self.allocation.backing  # type: ignore[attr-defined]
        return memoryview(memory).cast("B")


def enqueue(
    stream: MockStream,
    name: str,
    accesses: Iterable[Access],
    action: Callable[[], object] | None = None,
) -> None:
    """A piece of work, which `action` does: now, or once its memory is ready. Without an action
    the caller does it next, and so waits here for the memory."""

    def step() -> bool:
        if action is not None:
            action()
        return True

    accesses = list(accesses)
    with streams.lock:
        declare(stream, name, accesses)
        if is_behind(stream, accesses):
            if action is not None:
                postpone(backlog.Work(stream, step), accesses)
                return
            streams.wait_unseen(stream.clock)
        step()


def is_behind(stream: MockStream, accesses: Iterable[Access]) -> bool:
    """Whether work with these accesses may depend on something in the backlog."""
    return any(
        allocation.postponed[True] or (writes and allocation.postponed[False])
        for allocation, _, writes in accesses
    ) and not streams.is_complete(stream.clock)


def postpone(work: backlog.Work, accesses: list[Access]) -> None:
    def count(change: int) -> None:
        for allocation, _, writes in accesses:
            allocation.postponed[writes] += change

    with streams.lock:
        count(1)
        work.on_finish.append(lambda: count(-1))
        backlog.add(work)


def declare(stream: MockStream, name: str, accesses: Iterable[Access]) -> None:
    """Count one piece of work. Raises Violation if it may race with another stream's."""
    findings.raise_deferred()
    accesses = [access for access in accesses if access.region.stop > access.region.start]
    with streams.lock:
        for allocation, region, writes in accesses:
            allocation.check(stream, region, writes, name)
        stream.enqueue(name)
        for allocation, region, writes in accesses:
            allocation.note(stream, region, writes, name)


_addresses: list[int] = []
_live: dict[int, Allocation] = {}
# Destructors run at any point, even within `add`, so they only leave word here.
_removed: deque[Allocation] = deque()


def _sweep() -> None:
    while _removed:
        allocation = _removed.popleft()
        if _live.get(allocation.address) is allocation:
            del _live[allocation.address]
            del _addresses[bisect.bisect_left(_addresses, allocation.address)]


def add(allocation: Allocation) -> None:
    with streams.lock:
        _sweep()
        if allocation.size:
            if allocation.address not in _live:
                bisect.insort(_addresses, allocation.address)
            _live[allocation.address] = allocation


def remove(allocation: Allocation) -> None:
    _removed.append(allocation)


def live_allocations() -> list[Allocation]:
    with streams.lock:
        _sweep()
        return list(_live.values())


def locate(pointer: int, size: int, writes: bool, name: str) -> Access:
    """Raises Violation unless all the bytes lie in one live allocation."""
    with streams.lock:
        _sweep()
        position = bisect.bisect_right(_addresses, pointer)
        allocation = _live[_addresses[position - 1]] if position else None
    what = f"{name} would {verb(writes)} {size} bytes at {pointer:#x}"
    if allocation is None or pointer >= allocation.address + allocation.size:
        raise findings.record(f"{what}, which is not live device memory")
    start = pointer - allocation.address
    if start + size > allocation.size:
        raise findings.record(f"{what}, past the end of its allocation ({allocation})")
    return Access(allocation, Region(start, start + size), writes)


class CachedBlock:
    """Owns an allocation as torch's caching allocator does. That reuses a freed block at once
    for the stream that allocated it, and knows of other streams only by `record_stream`."""

    def __init__(self, allocation: Allocation, stream: MockStream, name: str) -> None:
        self.own(allocation, stream, name)

    def own(self, allocation: Allocation, stream: MockStream, name: str) -> None:
        self.allocation, self.stream = allocation, stream
        self.recorded = {stream}
        add(allocation)
        if allocation.size:
            # Even `empty` counts as a write: earlier work on the stream may still use the block.
            with streams.lock:
                allocation.note(stream, Region(0, allocation.size), True, name)

    def __del__(self, remove: Any = _removed.append) -> None:
        remove(self.allocation)
        for stream, tick in list(self.allocation.latest.items()):
            if not any(own.follows(stream, tick) for own in self.recorded):
                _, name = max(self.allocation.accesses[stream].values())
                findings.defer(
                    f"unordered free: memory allocated on {self.stream} was freed while {name} "
                    f"on {stream} may still use it; call record_stream, or wait for that stream "
                    f"first ({self.allocation})"
                )
