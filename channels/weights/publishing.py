"""A writer's side of one version."""

from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache

from ..arguments import Deadline
from ..errors import ChannelBrokenError, ChannelError
from ..regions import Region
from ..waiting import SlowWait
from . import origin as words
from .buffers import Buffer, new_stamp
from .copies import Move, to_segment
from .dtypes import Dtype
from .layouts import CACHED, Layout
from .member import Member, Waiting
from .states import Local, Outline, State
from .status import WeightStatus
from .transfers import progress

#: How long a writer whose program has ended waits for other hosts to begin fetching from it.
_EXIT_SECONDS = 5.0


@lru_cache(CACHED)
def _offer(outline: Outline, dtype: Dtype | None) -> tuple[Layout, list[int]]:
    """All that this writer could write, with the number of each chunk's local."""
    entries = outline.entries
    if dtype is not None:
        entries = {
            name: entry._replace(dtype=dtype) if entry.dtype.is_float else entry
            for name, entry in entries.items()
        }
    chunks: dict[Hashable, tuple[list[str], Region, int]] = {}
    for name, region, number in outline.blocks:
        key = number, region, entries[name].shape
        chunks.setdefault(key, ([], region, number))[0].append(name)
    layout = Layout.of(entries, (chunk[:2] for chunk in chunks.values()))
    return layout, [number for *_, number in chunks.values()]


@lru_cache(CACHED)
def _share(offer: Layout, own: tuple[int, ...]) -> Layout:
    return offer.only(own)


def publish(
    member: Member, state: State, rank: int, version: int | None, dtype: Dtype | None
) -> int:
    offer, numbers = _offer(state.outline, dtype)
    slow, stamp, disconnections = (
        SlowWait("a publish of weights"),
        new_stamp(),
        member.disconnections,
    )
    number, has_failed = None, rank in member.failed_ranks
    try:
        asking = member.ask(slow, words.PART, stamp, rank, version, has_failed, offer.packed)
        number, own, spare = member.run(asking)
        if own is not None:  # or else another writer is far ahead, or has passed over this version
            data = [state.locals[numbers[index]] for index in own]
            buffer = _write(member, spare, stamp, _share(offer, tuple(own)), data)
            filled = (None, None) if buffer is None else (buffer.name, buffer.fileno())
            was_taken = member.run(member.ask(slow, words.FILLED, stamp, *filled, kept=buffer))
            if not was_taken and member.disconnections != disconnections:
                raise ChannelBrokenError(
                    f"the connection to {member.origin.description} broke while version {number} "
                    "was being written; publish it again"
                )
            member.published = number
        member.failed_ranks.discard(rank)
        return int(number)
    except BaseException as error:
        if number is not None or not isinstance(error, ValueError):  # a refusal changes nothing
            member.failed_ranks.add(rank)
        member.abandon(stamp)
        raise


def _write(
    member: Member, spare: str | None, stamp: int, layout: Layout, data: list[Local]
) -> Buffer | None:
    if not layout.nbytes:
        return None
    with member.holdings.filling(spare, stamp, layout.nbytes) as (buffer, memory):
        for step in to_segment(
            Move(own, (), chunk.view(memory), chunk.dtype)
            for own, chunk in zip(data, layout.chunks, strict=True)
        ):
            step()
    return buffer


def wait_for_readers(member: Member) -> Waiting[None]:
    """At the end of a program, whose last version may be in no other process's memory."""
    origin, published = member.origin, member.published
    if published is None or (member.host == origin.host and member.pid != origin.creator.pid):
        return  # the creator holds it
    deadline, before = Deadline(_EXIT_SECONDS), progress()
    with suppress(ChannelError, TimeoutError):
        while not deadline.passed:
            asking = member.ask(SlowWait("", deadline.left()), words.STATUS)
            if not _is_awaited(member, published, WeightStatus.from_wire((yield from asking))):
                return
            if (now := progress()) - before:
                deadline, before = Deadline(_EXIT_SECONDS), now
            pause = Deadline(0.02)
            while not pause.passed:
                yield pause.left_up_to(1)


def _is_awaited(member: Member, published: int, status: WeightStatus) -> bool:
    """The other writers may be just about to complete it."""
    dead = {one.rank for one in status.writers if not one.is_alive}
    is_coming = published in status.pending and dead.isdisjoint(status.pending[published])
    last = published if is_coming else min(published, max(status.versions, default=-1))
    return any(
        last > (-1 if one.arrived is None else one.arrived)
        for one in status.readers
        if (one.pid, one.address) != (member.pid, member.placement.address)
    )
