"""Pinned host memory, and the asynchronous copies that use it.

Nothing tells the simulation when the host touches its own memory. So the target of a copy holds
poison until the host has seen the copy finish, and at that point any change to the source or the
target is a finding.
"""

import ctypes
import weakref
from dataclasses import dataclass
from typing import Any

from . import counts, findings, streams
from .memory import POISON, verb
from .streams import MockStream


@dataclass(eq=False)
class _Copy:
    start: int
    stop: int
    stream: MockStream
    tick: int
    #: What the host's bytes must stay as.
    expected: bytes
    #: For a copy to the host, the address of what arrives.
    arrival: int | None
    owners: Any


#: The end of each pinned range, by its start.
_ranges: dict[int, int] = {}
_copies: list[_Copy] = []


def register(pointer: int, size: int, owner: Any = None) -> None:
    """As `cudaHostRegister` does. With an owner, the memory is pinned until that is collected."""
    with streams.lock:
        counts.total.pinned_allocations += 1
        _ranges[pointer] = pointer + size
    if owner is not None:
        weakref.finalize(owner, _ranges.pop, pointer, None)


def unregister(pointer: int) -> None:
    with streams.lock:
        for copy in _overlapping(pointer, _ranges.pop(pointer)):
            _copies.remove(copy)
            findings.record(f"host memory was unpinned while a copy on {copy.stream} may use it")


def contains(pointer: int, size: int) -> bool:
    return any(start <= pointer <= stop - size for start, stop in _ranges.copy().items())


def is_busy() -> bool:
    return bool(_copies)


def check_readable(pointer: int, size: int, name: str) -> None:
    for copy in _overlapping(pointer, pointer + size):
        if copy.arrival is not None:
            raise findings.record(
                f"{name} read pinned memory before the copy to it on {copy.stream} was known to "
                "have finished"
            )


def prepare(stream: MockStream, pointer: int, size: int, writes: bool) -> None:
    """Before any copy that touches these host bytes. An earlier one must come first."""
    with streams.lock:
        for copy in _overlapping(pointer, pointer + size):
            wrote = copy.arrival is not None
            if not (writes or wrote):
                continue
            if not stream.follows(copy.stream, copy.tick):
                raise findings.record(
                    f"unordered {verb(writes)}-after-{verb(wrote)} of pinned memory: a copy on "
                    f"{stream} does not wait for one on {copy.stream}"
                )
            if wrote:
                streams.wait_unseen({copy.stream: copy.tick})
            if copy in _copies:
                _copies.remove(copy)
                _finish(copy)


def begin_read(stream: MockStream, pointer: int, size: int, owner: Any) -> None:
    """The stream's latest work copies these bytes to the device."""
    _begin(stream, pointer, size, None, owner)


def begin_write(stream: MockStream, pointer: int, size: int, arrival: int, owners: Any) -> None:
    """The stream's latest work fills `arrival` with what these bytes are to hold."""
    ctypes.memset(pointer, POISON, size)
    _begin(stream, pointer, size, arrival, owners)


def _begin(stream: MockStream, pointer: int, size: int, arrival: int | None, owners: Any) -> None:
    with streams.lock:
        place = pointer, pointer + size, stream, stream.clock[stream]
        _copies.append(_Copy(*place, ctypes.string_at(pointer, size), arrival, owners))


def _overlapping(start: int, stop: int) -> list[_Copy]:
    return [copy for copy in _copies if max(start, copy.start) < min(stop, copy.stop)]


def _finish(copy: _Copy) -> None:
    size = copy.stop - copy.start
    if ctypes.string_at(copy.start, size) != copy.expected:
        findings.defer(
            f"the host changed pinned memory before the copy "
            f"{'from' if copy.arrival is None else 'to'} it on {copy.stream} was known to have "
            "finished"
        )
    if copy.arrival is not None:
        ctypes.memmove(copy.start, copy.arrival, size)


def _finish_seen() -> None:
    copies, _copies[:] = _copies[:], []
    for copy in copies:
        if copy.tick <= streams.host_clock.get(copy.stream, 0):
            _finish(copy)
        else:
            _copies.append(copy)


streams.host_observers.append(_finish_seen)
