"""Gives a channel to every value that leaves the party that makes it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...channels import ChannelType, SharedMemoryType
from ...channels.host import Placement
from ...channels.shm.memory import DEFAULT_CAPACITY
from ...channels.shm.mesh import Route
from ..errors import CompileError
from .flow import DRIVER, Flow, Value
from .plan import CLOCK, ChannelPlan

#: Actors' channels share this many slots, so a graph with thousands of edges stays small.
_SLOT_BUDGET = 16384
_MIN_CAPACITY = 4
#: Past this many unfinished executions, `execute` waits even under a higher in-flight limit.
_MAX_INPUT_CAPACITY = 4096


@dataclass(frozen=True)
class Sizing:
    max_inflight_executions: int | None = None
    buffer_size_bytes: int | None = None


def route(
    flow: Flow, placements: Sequence[Placement], sizing: Sizing
) -> dict[Value | None, ChannelPlan]:
    """In channel order. The clock, which carries no value, has the key None."""
    readers = _remote_readers(flow)
    capacity = max(_MIN_CAPACITY, min(DEFAULT_CAPACITY, _SLOT_BUDGET // len(readers)))
    channels: dict[Value | None, ChannelPlan] = {}

    def add(value: Value | None, label: str, shape: Route, hint: ChannelType) -> None:
        if shape.writer == DRIVER:
            shape = _deepen_input(shape, len(flow.actors), sizing)
        try:
            chosen = hint.resolve(placements[shape.writer], [placements[r] for r in shape.readers])
        except ValueError as error:
            raise CompileError(f"cannot carry {label}: {error}") from None
        channels[value] = ChannelPlan(label, chosen.adjust(shape), chosen)

    plain, keep = SharedMemoryType(), sizing.buffer_size_bytes or 0
    channels[None] = None  # type: ignore[assignment]  # first in order, but last to complain
    for value, parties in readers.items():
        shape = Route(
            len(channels), flow.producer(value), tuple(parties), capacity, keep_bytes=keep
        )
        add(value, flow.describe(value), shape, flow.hints.get(value, plain))
    add(None, "clock", Route(CLOCK, DRIVER, tuple(range(1, len(flow.actors) + 1))), plain)
    return channels


def _remote_readers(flow: Flow) -> dict[Value, dict[int, None]]:
    readers: dict[Value, dict[int, None]] = defaultdict(dict)
    for step in flow.steps:
        for operand in step.operands():
            if type(operand) is Value and flow.producer(operand) != step.party:
                readers[operand][step.party] = None
    for value in flow.results():
        readers[value][DRIVER] = None
    return readers


def _deepen_input(shape: Route, actors: int, sizing: Sizing) -> Route:
    """Deep enough to fill the pipeline, and to accept all that the user's limit allows."""
    limit = sizing.max_inflight_executions
    capacity = min(max(DEFAULT_CAPACITY, 2 * actors, limit or 0), _MAX_INPUT_CAPACITY)
    return replace(shape, capacity=capacity, queued_bytes=2**62 if limit else shape.queued_bytes)
