"""Reads an actor's counters. channels/_native/exec/executor.c has the layout."""

import os
import re
import shutil
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...channels.arguments import Deadline

COUNTERS_NAME = "tensorwire-counters"
_HEADER = struct.Struct("17Q")
_EVENT = struct.Struct("7Q")
_SIX_WORDS = struct.Struct("6Q")
#: In the headings of py-spy's dump.
_WANTED_THREADS = re.compile("tensorwire-steps|gil|MainThread")


class OpStats(NamedTuple):
    """Of one operation, over all executions."""

    times: int = 0
    ns: int = 0
    waited_ns: int = 0
    bytes: int = 0
    #: Of the messages that were queued whenever one was read.
    queued_sum: int = 0
    queued_peak: int = 0

    @classmethod
    def total(cls, parts: Sequence["OpStats"]) -> "OpStats":
        sums = cls._make(map(sum, zip(*parts, strict=True)))
        return sums._replace(queued_peak=max(part.queued_peak for part in parts))


class Others(NamedTuple):
    """What else an actor has done since it began to run a graph."""

    graphs_ns: int = 0
    #: The waits of other graphs for other actors, in which they keep this graph's thread.
    behind_ns: int = 0
    calls_ns: int = 0


_NO_OTHERS = Others()


class Event(NamedTuple):
    execution: int
    operation: int
    start_ns: int
    end_ns: int
    waited_ns: int
    #: When its last wait ended.
    woken_ns: int
    item: int = 0


def events_in(recorded: bytes) -> Iterator[Event]:
    return map(Event._make, _EVENT.iter_unpack(recorded))


@dataclass(frozen=True)
class Reading:
    """Times are on the actor's clock."""

    now_ns: int
    finished: int
    first_ns: int
    #: The operation in progress, by its position in the actor's plan.
    current: int | None
    since_ns: int
    is_blocked: bool
    #: By the operation in progress, so far.
    waited_ns: int
    op_stats: tuple[OpStats, ...]
    #: Whether the operation waits for a call of the actor, or another driver's step, to end.
    is_queued: bool
    #: Of the operation in progress, or the last.
    execution: int = 0
    item: int = 0
    #: In an unordered graph: when a step that is in no stream or loop last began or ended.
    progress_ns: int = 0
    #: Until the last operation ended, and until now.
    others: Others = _NO_OTHERS
    latest_others: Others = _NO_OTHERS

    @classmethod
    def parse(cls, now_ns: int, data: bytes) -> "Reading":
        _, finished, first_ns, current, since_ns, *waits = _HEADER.unpack_from(data)
        blocked_ns, waited_ns, is_queued, execution, item, progress_ns, *rest = waits
        others, latest = Others._make(rest[:3]), Others._make(map(max, rest[:3], rest[3:]))
        now_ns = max(now_ns, since_ns, blocked_ns)
        op_stats = tuple(map(OpStats._make, _SIX_WORDS.iter_unpack(data[_HEADER.size :])))
        waited_ns += now_ns - blocked_ns if blocked_ns else 0
        position = current - 1 if current else None
        begun = now_ns, finished, first_ns, position, since_ns, bool(blocked_ns), waited_ns
        return cls(*begun, op_stats, bool(is_queued), execution, item, progress_ns, others, latest)


class CounterFile(NamedTuple):
    """Where an actor's counters can be read from outside, on its own host."""

    pid: int
    fd: int
    token: int


def peek(files: list[CounterFile], spy_seconds: float) -> list[Any]:
    """For each file: the time, its bytes, whether its process is paused, and that process's stack;
    or None. It asks nothing of those processes."""
    deadline = Deadline(spy_seconds)
    return [_peek(CounterFile(*file), deadline) for file in files]


def _peek(file: CounterFile, deadline: Deadline) -> Any:
    path = Path(f"/proc/{file.pid}/fd/{file.fd}")
    try:
        if COUNTERS_NAME not in os.readlink(path):  # in a container, the pid may be another's
            return None
        data = path.read_bytes()
        state = Path(f"/proc/{file.pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError:
        return None
    if len(data) < _HEADER.size or _HEADER.unpack_from(data)[0] != file.token:
        return None
    return time.monotonic_ns(), data, state in (b"T", b"t"), _spy_on(file.pid, deadline.left())


def _spy_on(pid: int, seconds: float | None) -> str | None:
    """The stacks of a process that cannot tell them, if py-spy is installed and allowed."""
    program = shutil.which("py-spy") if seconds else None
    if program is None:
        return None
    command = [program, "dump", "--nonblocking", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    threads = done.stdout.decode(errors="replace").split("\nThread ")[1:]
    wanted = [one for one in threads if _WANTED_THREADS.search(one.partition("\n")[0])]
    return "\n".join(f"Thread {one.rstrip()}" for one in wanted) or None
