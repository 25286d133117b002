"""The public Channel, which needs neither a graph nor Ray."""

import asyncio
import copy
import os
import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent import futures
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias, TypeVar

from .._native import _core
from ..arguments import Deadline, check_count, check_timeout
from ..codec import Message, decode
from ..control.descriptors import explain
from ..errors import ChannelBrokenError, ChannelClosedError, ChannelError, ChannelTimeoutError
from ..transport.shm.async_wait import Lines, wait_async
from ..transport.shm.mesh import Route
from ..types import ChannelType, SharedMemoryType
from .endpoints import WRITER, CreatorSeat, Origin, ReaderSeat, Seat, WriterSeat
from .shm_endpoints import SharedCreator, ask_creator, take_seat

MAX_READERS = 4096
#: Joining is given this long whatever the timeout, so that a first `read(timeout=0)` works.
_JOIN_SECONDS = 5.0

_Seat = TypeVar("_Seat", ReaderSeat, WriterSeat)
_Attempt: TypeAlias = "futures.Future[Any]"
_Source = TypeVar("_Source")


class Channel:
    """A queue in shared memory from one process to `num_readers` others on the same host.

    Create it in any process, and pass it to the others as an argument. The first process to
    write is the writer; each process that reads is one reader, and sees every value in order.
    The creator must be alive when the others first use it. Threads and tasks may share it.
    Close it when done: one that is merely dropped stays open, for the copies in other processes.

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
            creator = self._create(route)
        except OSError as error:
            raise explain(error) from None
        self._set_up(creator.origin)
        creator.start()
        self._seats.append(creator)

    # These three are all that depends on what carries the values.

    def _create(self, route: Route) -> CreatorSeat:
        return SharedCreator(self, route)

    def _take_seat(self, role: str) -> Seat:
        return take_seat(role, self, self._origin)

    def _ask_creator_to_close(self) -> None:
        ask_creator(self._origin, "close")

    def _set_up(self, origin: Origin) -> None:
        self._origin = origin
        self._forget_seats()
        _in_this_process[origin.credentials.name] = self

    def _forget_seats(self) -> None:
        self._joining = threading.Lock()
        self._attempts: weakref.WeakValueDictionary[type, _Attempt] = weakref.WeakValueDictionary()
        self._closed_here = False
        self._lines = Lines()
        self._seats: list[Seat] = []
        self._writer: WriterSeat | None = None
        self._reader: ReaderSeat | None = None
        self._finalizer = weakref.finalize(self, _review, self._seats)
        self._finalizer.atexit = False

    def _note_shared(self) -> None:
        for seat in self._seats:
            if isinstance(seat, CreatorSeat):
                seat.is_shared = True

    def __reduce__(self) -> tuple[Any, ...]:
        self._note_shared()
        return _arrive, (self._origin, self._class_on_arrival())

    @staticmethod
    def _class_on_arrival() -> "type[Channel]":
        """No constructor runs there, so a subclass must ask to arrive as itself."""
        return Channel

    def __repr__(self) -> str:
        return f"Channel(num_readers={len(self._origin.route.readers)})"

    def _start_joining(self, kind: type[_Seat]) -> _Attempt:
        """On a thread of its own: a caller that gave up halfway would lose the seat for good."""
        attempt = self._attempts.get(kind)
        if attempt is None or attempt.done():
            attempt = futures.Future()
            attempt.set_running_or_notify_cancel()
            threading.Thread(
                target=self._sit_down, args=(kind, attempt), name="tensorwire-join", daemon=True
            ).start()
            self._attempts[kind] = attempt
        return attempt

    def _sit_down(self, kind: type[_Seat], attempt: _Attempt) -> None:
        try:
            with self._joining:
                seat: Seat | None = next((s for s in self._seats if s.role == kind.role), None)
                if seat is None:
                    seat = self._take_seat(kind.role)
                    self._seats.append(seat)
                    setattr(self, "_writer" if kind is WriterSeat else "_reader", seat)
            if self._closed_here:
                seat.close()
            attempt.set_result(seat)
        except ChannelClosedError as error:  # which is also what a creator that has left looks like
            broken = (seat.why_shut() for seat in self._seats if seat.state >= _core.BROKEN)
            attempt.set_result(next(broken, copy.copy(error)))
        except ChannelError as error:
            attempt.set_result(copy.copy(error))  # without the traceback, which holds the channel
        except BaseException as error:
            attempt.set_exception(error)

    def _join(self, kind: type[_Seat], deadline: Deadline) -> _Seat:
        attempt = self._start_joining(kind)
        futures.wait([attempt], _time_to_join(deadline))
        seat: _Seat = _outcome(attempt)
        return seat

    async def _join_async(self, kind: type[_Seat], deadline: Deadline) -> _Seat:
        attempt = self._start_joining(kind)
        done = asyncio.wrap_future(attempt)
        try:
            await asyncio.wait([done], timeout=_time_to_join(deadline))
        finally:
            if not done.cancel():
                done.exception()  # or asyncio would log it too
        seat: _Seat = _outcome(attempt)
        return seat

    def ensure_registered_as_writer(self) -> None:
        """Join now, rather than at the first write. From then on readers notice our death."""
        if self._writer is None:
            self._join(WriterSeat, Deadline(None))

    def ensure_registered_as_reader(self) -> None:
        """Join now, rather than at the first read. From then on the writer notices our death."""
        if self._reader is None:
            self._join(ReaderSeat, Deadline(None))

    def write(self, value: Any, timeout: float | None = None) -> None:
        """Send a snapshot of `value`, waiting while the slowest reader's queue is full."""
        seconds = None if timeout is None else check_timeout(timeout)
        if (seat := self._writer) is None:
            deadline = Deadline(seconds)
            seat, seconds = self._join(WriterSeat, deadline), deadline.left()
        message = seat.encoder.encode(value)
        try:
            if not seat.ring.send(message, seconds):
                raise _no_room(timeout)
        except _UNSENT as error:
            _withdraw(seat, message, error)
            raise

    async def write_async(self, value: Any, timeout: float | None = None) -> None:
        """`write` for asyncio. One loop's values go in the order of the calls."""
        deadline = Deadline(check_timeout(timeout))
        if (seat := self._writer) is not None:
            await self._send_async(seat, value, timeout, deadline, None)
            return
        with self._lines.place() as turn:
            seat = await self._join_async(WriterSeat, deadline)
            await self._send_async(seat, value, timeout, deadline, turn)

    async def _send_async(
        self,
        seat: WriterSeat,
        value: Any,
        timeout: float | None,
        deadline: Deadline,
        turn: "asyncio.Future[None] | None",
    ) -> None:
        message = seat.encoder.encode(value)
        try:
            prepared = seat.ring.stage(message)
            if not self._lines and seat.ring.send(prepared, 0):
                return
            with self._lines.place() if turn is None else nullcontext(turn) as ours:
                if not ours.done():
                    await asyncio.wait([ours], timeout=deadline.left())
                while not (ours.done() and seat.ring.send(prepared, 0)):
                    if deadline.passed or not ours.done():
                        raise _no_room(timeout)
                    await wait_async((seat.ring,), (seat.notifier,), deadline.left())
        except _UNSENT as error:
            prepared = b""  # the traceback would keep its blocks
            _withdraw(seat, message, error)
            raise

    def read(self, timeout: float | None = None) -> Any:
        """The next value. After a close or a death, what was written is still read first."""
        seconds = None if timeout is None else check_timeout(timeout)
        if (seat := self._reader) is None:
            deadline = Deadline(seconds)
            seat, seconds = self._join(ReaderSeat, deadline), deadline.left()
        if (message := _receive(seat, seconds)) is None:
            raise _no_value(timeout)
        return decode(message)

    async def read_async(self, timeout: float | None = None) -> Any:
        deadline = Deadline(check_timeout(timeout))
        seat = self._reader or await self._join_async(ReaderSeat, deadline)
        while True:
            await wait_async((seat.ring,), (seat.notifier,), deadline.left())
            if (message := _receive(seat, 0)) is not None:
                return decode(message)
            if deadline.passed:
                raise _no_value(timeout)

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
        self._closed_here = True
        seats = list(self._seats)
        if not seats:
            with suppress(ChannelClosedError, ChannelBrokenError):
                self._ask_creator_to_close()
        for seat in seats:
            seat.close()
        for seat in reversed(seats):  # the creator last: the others may leave it work
            seat.wait_until_left()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_in_this_process: "weakref.WeakValueDictionary[str, Channel]" = weakref.WeakValueDictionary()
_arriving = threading.Lock()


def _arrive(origin: Origin, kind: type[Channel]) -> Channel:
    """However often a channel is passed to a process, it is one object there, with one seat."""
    with _arriving:
        channel = _in_this_process.get(origin.credentials.name)
        if channel is None:
            channel = kind.__new__(kind)
            channel._set_up(origin)
        return channel


def _review(seats: list[Seat]) -> None:
    for seat in seats:
        seat.review()


def _time_to_join(deadline: Deadline) -> float | None:
    left = deadline.left()
    return None if left is None else min(max(left, _JOIN_SECONDS), threading.TIMEOUT_MAX)


def _outcome(attempt: _Attempt) -> Any:
    if not attempt.done():
        raise ChannelTimeoutError("the process that created the channel has not answered yet")
    if isinstance(outcome := attempt.result(), ChannelError):
        raise copy.copy(outcome)  # callers must not share a traceback
    return outcome


#: Not Ctrl-C, which may come just after a message was sent.
_UNSENT = (_core.RingClosed, ChannelTimeoutError, MemoryError, asyncio.CancelledError)


def _withdraw(seat: WriterSeat, message: Message, error: BaseException) -> None:
    seat.encoder.withdraw(message)
    if isinstance(error, _core.RingClosed):
        raise seat.why_shut() from None


def _receive(seat: ReaderSeat, seconds: float | None) -> Message | None:
    try:
        return seat.ring.receive(seconds)
    except _core.RingClosed:
        raise seat.why_shut() from None


def _no_room(timeout: float | None) -> ChannelTimeoutError:
    return ChannelTimeoutError(f"the channel stayed full for {timeout} s: a reader is behind")


def _no_value(timeout: float | None) -> ChannelTimeoutError:
    return ChannelTimeoutError(f"nothing was written to the channel within {timeout} s")


def _channels() -> list[Channel]:
    # Unlike iterating, this is safe while other threads add channels.
    return [channel for ref in _in_this_process.valuerefs() if (channel := ref()) is not None]


def _share_with_child() -> None:
    for channel in _channels():
        channel._note_shared()


def _forget_parent() -> None:
    global _arriving
    _arriving = threading.Lock()
    for channel in _channels():
        channel._finalizer.detach()
        channel._forget_seats()


os.register_at_fork(before=_share_with_child, after_in_child=_forget_parent)

_SHUT = (ChannelClosedError, ChannelBrokenError)


class _Sources:
    """What `wait_any` was given, with the ring or the descriptor behind each."""

    def __init__(self, sources: Iterable[Any]) -> None:
        if isinstance(sources, Channel) or hasattr(sources, "fileno"):
            raise TypeError(f"sources must be a list; iterating over {sources!r} would read it")
        self._sources = list(sources)
        if not self._sources:
            raise ValueError("there is nothing to wait for: sources is empty")
        self._keys = [s if isinstance(s, Channel) else _descriptor(s) for s in self._sources]
        self.unjoined = [k for k in self._keys if isinstance(k, Channel) and k._reader is None]
        #: Channels that ended before this process could join them.
        self.shut: set[Channel] = set()

    def resolve(self) -> tuple[tuple[Any, ...], list[_core.Notifier | int]]:
        """What to wait on, and what wakes it. Call after joining."""
        self._waitables: list[Any] = []
        targets: list[_core.Notifier | int] = []
        for key in self._keys:
            if isinstance(key, int):
                self._waitables.append(key)
                targets.append(key)
            elif key._reader is not None:
                self._waitables.append(key._reader.ring)
                targets.append(key._reader.notifier)
            else:
                self._waitables.append(latch := _core.Latch())
                if key in self.shut:
                    latch.set()
        return tuple(self._waitables), targets

    def ready(self) -> list[Any]:
        pairs = zip(self._sources, self._waitables, strict=True)
        return [source for source, waitable in pairs if _core.wait((waitable,), 0) is not None]


def _descriptor(source: Any) -> int:
    fd = source.fileno() if hasattr(source, "fileno") else source
    if not isinstance(fd, int) or isinstance(fd, bool) or fd < 0:
        raise TypeError(f"can wait for a Channel or an open file descriptor, not {source!r}")
    return fd


def wait_any(sources: Iterable[_Source], timeout: float | None = None) -> list[_Source]:
    """The sources that can be read without waiting; empty if time runs out first.

    A source is a Channel, which this process joins as a reader, or a descriptor or an object
    with `fileno`. A closed or broken channel counts as ready: reading it raises at once.
    """
    deadline = Deadline(check_timeout(timeout))
    watched = _Sources(sources)
    for channel in watched.unjoined:
        try:
            channel._join(ReaderSeat, deadline)
        except _SHUT:
            watched.shut.add(channel)
        except ChannelTimeoutError:
            break  # time is up, but the others may be ready
    waitables, _ = watched.resolve()
    while _core.wait(waitables, deadline.left()) is not None:
        if ready := watched.ready():
            return ready
    return []


async def wait_any_async(sources: Iterable[_Source], timeout: float | None = None) -> list[_Source]:
    """`wait_any` for asyncio."""
    deadline = Deadline(check_timeout(timeout))
    watched = _Sources(sources)
    for channel in watched.unjoined:
        try:
            await channel._join_async(ReaderSeat, deadline)
        except _SHUT:
            watched.shut.add(channel)
        except ChannelTimeoutError:
            break
    waitables, targets = watched.resolve()
    while True:
        await wait_async(waitables, targets, deadline.left())
        if (ready := watched.ready()) or deadline.passed:
            return ready
