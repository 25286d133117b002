"""Says which of a program's operations run under its actor's lock.

The lock is held from a step until its results have been copied out, and never while waiting for an
input or for room. A peer may be calling this actor, and would then wait for ever.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ....channels._native._core import RingClosed, RingWriter, wait
from ....channels.transport.base import EdgeWriter
from ....channels.transport.device.resources import Accelerator
from ...compiler.plan import Await, CollectiveOp, Compute, Operation, Read, Receive, Send, Write


def modes_of(operations: Sequence[Operation]) -> bytes:
    """channels/_native/exec/executor.c names the letters."""
    first = sends_by_first_transfer(operations)
    return b"".join(b"c" if at in first else _mode(one) for at, one in enumerate(operations))


def sends_by_first_transfer(operations: Sequence[Operation]) -> dict[int, list[int]]:
    """The positions of each step's SENDs, by that of the first SEND or RECEIVE after the step."""
    sends: dict[int, list[int]] = {}
    first = None
    for position, operation in enumerate(operations):
        if isinstance(operation, Compute):
            first = None
        elif isinstance(operation, (Send, Receive)) and first is None:
            first = position
        if isinstance(operation, Send) and first is not None:
            sends.setdefault(first, []).append(position)
    return sends


def _mode(operation: Operation) -> bytes:
    if isinstance(operation, (Send, CollectiveOp)):
        return b"c"
    if isinstance(operation, (Read, Await)):
        return b"u"
    return b"s" if isinstance(operation, Compute) else b"l"


def rooms_of(
    operations: Sequence[Operation], writers: Sequence[EdgeWriter], accelerator: Accelerator | None
) -> tuple[Any, ...]:
    """For each step, the writes of its results, and of the collectives that follow it at once: a
    call must not come between it and them. Room in a channel depends on earlier executions alone,
    so to wait for it this early cannot deadlock. Nor can a wait for room on the GPU, which depends
    on calls that have been made."""
    rooms: list[list[Any]] = [[] for _ in operations]
    makers: dict[int, int] = {}
    unused, step = iter(writers), None
    for position, operation in enumerate(operations):
        if isinstance(operation, Compute):
            if step is None or not isinstance(operation, CollectiveOp):
                step = position
            makers.update(dict.fromkeys(operation.fills, step))
        elif isinstance(operation, (Read, Await)):
            step = None
        elif isinstance(operation, Write):
            rooms[makers[operation.slot]].append((position, _room(next(unused))))
        if accelerator is not None and isinstance(operation, (Send, CollectiveOp)):
            before = makers[operation.slot] if isinstance(operation, Send) else step
            rooms[before or 0].append((position, accelerator.wait_for_room))
    return tuple(map(tuple, rooms))


def _room(writer: EdgeWriter) -> RingWriter | Callable[[], None]:
    def wait_for_room() -> None:
        try:
            while not writer.poll():
                wait(writer.sources)
        except RingClosed:
            pass  # the write finds that too, and deals with it

    return writer.ring if type(writer.ring) is RingWriter else wait_for_room
