"""The public Channel, which needs neither a graph nor Ray."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from ..arguments import Deadline, check_count, check_timeout
from ..codec import Claimable, Encoder, Message, decode
from ..control.descriptors import explain
from ..control.door import Invitation
from ..errors import ChannelClosedError, ChannelTimeoutError
from ..types import ChannelType, SharedMemoryType
from . import _core
from .async_wait import wait_async
from .mesh import Route
from .seats import WRITER, CreatorSeat, Seat, ask_creator, take_seat

MAX_READERS = 4096

_Source = TypeVar("_Source")


class Channel:
    """A queue in shared memory from one process to `num_readers` others on the same host.

    Create it in any process, and pass it to the others as an argument. The first process to
    write is the writer; each process that reads is one reader, and sees every value in order.
    The creator must be alive when the others first use it. Threads and tasks may share it.

        channel = Channel()
        channel.write({"step": 1})    # in one process
        channel.read()                # in another

    A timeout is in seconds; None or -1 waits for ever. A call that times out or is cancelled
    has done nothing. Ctrl-C leaves a value written wholly or not at all, and may lose the one
    value that `read` was rebuilding.
    """

    def __init__(self, num_readers: int = 1, typ: ChannelType | None = None) -> None:
        readers = check_count(num_readers, "num_readers", MAX_READERS)
        typ = SharedMemoryType() if typ is None else typ
        if not isinstance(typ, SharedMemoryType):
            raise TypeError(f"typ must be a SharedMemoryType, which carries any value, not {typ!r}")
        route = typ.adjust(Route(0, WRITER, tuple(range(1, readers + 1))))
        try:
            creator = CreatorSeat(self, route)
        except OSError as error:
            raise explain(error) from None
        self._set_up(route, creator.invitation)
        self._seats.append(creator)
        creator.start()

    def _set_up(self, route: Route, invitation: Invitation) -> None:
        self._route = route
        self._invitation = invitation
        self._forget_seats()
        _in_this_process[invitation.name] = self

    def _forget_seats(self) -> None:
        self._joining = threading.Lock()
        self._seats: list[Seat] = []
        self._writing: tuple[_core.RingWriter, Encoder, Seat] | None = None
        self._reading: tuple[_core.RingReader, Seat] | None = None
        self._finalizer = weakref.finalize(self, _review, self._seats)
        self._finalizer.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._route, self._invitation)

    def __repr__(self) -> str:
        return f"Channel(num_readers={len(self._route.readers)})"

    def _join_as_writer(self) -> tuple[_core.RingWriter, Encoder, Seat]:
        with self._joining:
            if self._writing is None:
                seat = take_seat(self, self._route, self._invitation, "write")
                ring = _core.RingWriter(seat.arena, 0, self._route.queued_bytes)
                seat.start()
                self._seats.append(seat)
                self._writing = ring, Encoder(len(self._route.readers), self._invitation.name), seat
            return self._writing

    def _join_as_reader(self) -> tuple[_core.RingReader, Seat]:
        with self._joining:
            if self._reading is None:
                seat = take_seat(self, self._route, self._invitation, "read")
                ring = _core.RingReader(seat.arena, 0, Claimable)
                seat.has_unfinished = lambda: ring.ticket is not None
                seat.start()
                self._seats.append(seat)
                self._reading = ring, seat
            return self._reading

    def ensure_registered_as_writer(self) -> None:
        """Join now, rather than at the first write. From then on readers notice our death."""
        self._join_as_writer()

    def ensure_registered_as_reader(self) -> None:
        """Join now, rather than at the first read. From then on the writer notices our death."""
        self._join_as_reader()

    def write(self, value: Any, timeout: float | None = None) -> None:
        """Send a snapshot of `value`, waiting while the slowest reader's queue is full."""
        seconds = None if timeout is None else check_timeout(timeout)
        ring, encoder, seat = self._writing or self._join_as_writer()
        message = encoder.encode(value)
        try:
            if ring.send(message, seconds):
                return
            error: Exception = _no_room(timeout)
        except _core.RingClosed:
            error = seat.why_shut()
        encoder.withdraw(message)
        raise error

    async def write_async(self, value: Any, timeout: float | None = None) -> None:
        deadline = Deadline(check_timeout(timeout))
        ring, encoder, seat = self._writing or await asyncio.to_thread(self._join_as_writer)
        message = encoder.encode(value)
        try:
            parcel = ring.stage(message)
            while not ring.send(parcel, 0):
                if deadline.passed:
                    raise _no_room(timeout)
                await wait_async((ring,), (seat.bell,), deadline.left())
        except (_core.RingClosed, ChannelTimeoutError, asyncio.CancelledError) as error:
            encoder.withdraw(message)
            if isinstance(error, _core.RingClosed):
                raise seat.why_shut() from None
            raise

    def read(self, timeout: float | None = None) -> Any:
        """The next value. After a close or a death, what was written is still read first."""
        message = self._receive(None if timeout is None else check_timeout(timeout))
        if message is None:
            raise _no_value(timeout)
        return decode(message)

    async def read_async(self, timeout: float | None = None) -> Any:
        deadline = Deadline(check_timeout(timeout))
        ring, seat = self._reading or await asyncio.to_thread(self._join_as_reader)
        while True:
            await wait_async((ring,), (seat.bell,), deadline.left())
            if (message := self._receive(0)) is not None:
                return decode(message)
            if deadline.passed:
                raise _no_value(timeout)

    def _receive(self, seconds: float | None) -> Message | None:
        ring, seat = self._reading or self._join_as_reader()
        try:
            return ring.receive(seconds)
        except _core.RingClosed:
            raise seat.why_shut() from None

    def __iter__(self) -> Iterator[Any]:
        """Read until the channel is closed."""
        with suppress(ChannelClosedError):
            while True:
                yield self.read()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with suppress(ChannelClosedError):
            while True:
                yield await self.read_async()

    def close(self) -> None:
        """Close the channel for every process. Values already written can still be read."""
        seats = list(self._seats)
        if not seats:
            with suppress(ChannelClosedError):
                ask_creator(self._invitation, "close")
        for seat in seats:
            seat.close()
        for seat in seats:
            seat.wait_until_left()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_in_this_process: "weakref.WeakValueDictionary[str, Channel]" = weakref.WeakValueDictionary()
_arriving = threading.Lock()


def _arrive(route: Route, invitation: Invitation) -> Channel:
    """However often a channel is passed to a process, it is one object there, with one seat."""
    with _arriving:
        channel = _in_this_process.get(invitation.name)
        if channel is None:
            channel = Channel.__new__(Channel)
            channel._set_up(route, invitation)
        return channel


def _review(seats: list[Seat]) -> None:
    for seat in seats:
        seat.review()


def _no_room(timeout: float | None) -> ChannelTimeoutError:
    return ChannelTimeoutError(f"the channel stayed full for {timeout} s: a reader is behind")


def _no_value(timeout: float | None) -> ChannelTimeoutError:
    return ChannelTimeoutError(f"nothing was written to the channel within {timeout} s")


def _forget_parent() -> None:
    global _arriving
    _arriving = threading.Lock()
    for channel in list(_in_this_process.values()):
        channel._finalizer.detach()
        channel._forget_seats()


os.register_at_fork(after_in_child=_forget_parent)


def _waitable(source: Any) -> tuple[Any, _core.Bell | int]:
    if isinstance(source, Channel):
        ring, seat = source._reading or source._join_as_reader()
        return ring, seat.bell
    fd = source.fileno() if hasattr(source, "fileno") else source
    if not isinstance(fd, int) or fd < 0:
        raise TypeError(f"can wait for a Channel or an open file descriptor, not {source!r}")
    return fd, fd


def _ready(sources: list[_Source], waitables: tuple[Any, ...]) -> list[_Source]:
    pairs = zip(sources, waitables, strict=True)
    return [source for source, waitable in pairs if _core.wait((waitable,), 0) is not None]


def _prepare(sources: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if not sources:
        raise ValueError("there is nothing to wait for: sources is empty")
    waitables, targets = zip(*map(_waitable, sources), strict=True)
    return waitables, targets


def wait_any(sources: Iterable[_Source], timeout: float | None = None) -> list[_Source]:
    """The sources that can be read without waiting; empty if time runs out first.

    A source is a Channel, which this process joins as a reader, or a descriptor or an object
    with `fileno`. A closed or broken channel counts as ready: reading it raises at once.
    """
    deadline = Deadline(check_timeout(timeout))
    sources = list(sources)
    waitables, _ = _prepare(sources)
    while _core.wait(waitables, deadline.left()) is not None:
        if ready := _ready(sources, waitables):
            return ready
    return []


async def wait_any_async(sources: Iterable[_Source], timeout: float | None = None) -> list[_Source]:
    """`wait_any` for asyncio."""
    deadline = Deadline(check_timeout(timeout))
    sources = list(sources)
    for source in sources:
        if isinstance(source, Channel) and source._reading is None:
            await asyncio.to_thread(source._join_as_reader)
    waitables, targets = _prepare(sources)
    while True:
        await wait_async(waitables, targets, deadline.left())
        if (ready := _ready(sources, waitables)) or deadline.passed:
            return ready
