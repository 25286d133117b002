"""A writer's side of one version."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from ..arguments import Deadline
from ..errors import ChannelError
from ..waiting import SlowWait
from . import origin as words
from .buffers import new_stamp
from .copies import Move, to_segment
from .dtypes import Dtype
from .layouts import Layout
from .member import Member, Waiting
from .states import State
from .status import WeightStatus
from .transfers import is_sending

#: How long a writer whose program has ended waits for other hosts to begin fetching from it.
_EXIT_SECONDS = 5.0


def _offer(state: State, dtype: Dtype | None) -> tuple[Layout, list[Any]]:
    """All that this writer could write, with the data of each chunk."""
    entries = state.entries
    if dtype is not None:
        entries = {
            name: entry._replace(dtype=dtype) if entry.dtype.is_float else entry
            for name, entry in entries.items()
        }
    chunks: dict[Hashable, tuple[list[str], Any, Any]] = {}
    for block in state.blocks:
        key = block.identity, entries[block.name].shape
        chunks.setdefault(key, ([], block.region, block.data))[0].append(block.name)
    layout = Layout.of(entries, (chunk[:2] for chunk in chunks.values()))
    return layout, [data for *_, data in chunks.values()]


def publish(
    member: Member, state: State, rank: int, version: int | None, dtype: Dtype | None
) -> int:
    offer, data = _offer(state, dtype)
    slow, stamp = SlowWait("a publish of weights"), new_stamp()
    try:
        asking = member.ask(slow, words.PART, stamp, rank, version, offer.packed)
        number, own, spare = member.run(asking)
        if own is None:  # another writer is far ahead, or has passed over this version
            return int(number)
        layout, buffer = offer if len(own) == len(offer.chunks) else offer.only(own), None
        if layout.nbytes:
            with member.holdings.filling(spare, stamp, layout.nbytes) as (buffer, memory):
                for step in to_segment(
                    Move(data[index], (), chunk.view(memory, chunk.region), chunk.dtype)
                    for index, chunk in zip(own, layout.chunks, strict=True)
                ):
                    step()
        filled = (None, None) if buffer is None else (buffer.name, buffer.fileno())
        member.run(member.ask(slow, words.FILLED, stamp, *filled, kept=buffer))
    except BaseException:
        member.abandon(stamp)
        raise
    member.published = number
    return int(number)


def wait_for_readers(member: Member) -> Waiting[None]:
    """At the end of a program, whose last version may be in no other process's memory."""
    deadline = Deadline(_EXIT_SECONDS)
    while member.published is not None and not deadline.passed:
        with suppress(ChannelError, TimeoutError):
            asking = member.ask(SlowWait("", deadline.left()), words.STATUS)
            status = WeightStatus.from_wire((yield from asking))
            last = min(member.published, max(status.versions, default=-1))
            if any(last > (-1 if one.arrived is None else one.arrived) for one in status.readers):
                deadline = Deadline(_EXIT_SECONDS) if is_sending() else deadline
                pause = Deadline(0.02)
                while not pause.passed:
                    yield pause.left_up_to(1)
                continue
        return
