"""The public Channel and TcpChannel, which need neither a graph nor Ray."""

import asyncio
import copy
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from concurrent import futures
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias

from ._native import _core
from .arguments import Deadline, check_count, check_timeout
from .closing import CloseReason
from .codec import Message, decode
from .control import sockets
from .control.descriptors import naming_limits
from .control.rendezvous import NetworkConfig
from .errors import ChannelBrokenError, ChannelClosedError, ChannelError, ChannelTimeoutError
from .exiting import at_exit
from .finalizers import on_collection
from .interrupts import is_interrupt
from .standalone.creator import Creator
from .standalone.endpoint import ChannelEndpoint, present
from .standalone.members import Reader, Writer, join
from .standalone.origin import CLOSE, CREATE, READ, WRITE, Origin
from .standalone.ring import CLOSED, WRITER, failure_of
from .transport.shm.async_wait import TaskQueues, wait_async
from .transport.shm.mesh import Route
from .types import ChannelType, SharedMemoryType

__all__ = ["Channel", "TcpChannel"]

MAX_READERS = 4096
#: Joining is given this long whatever the timeout, so that a first `read(timeout=0)` works.
_JOIN_SECONDS = 5.0

_Attempt: TypeAlias = "futures.Future[Any]"


class Channel:
    """A queue in shared memory from one process to `num_readers` others on the same host.

    Create it in any process, and pass it to the others as an argument. The first process to
    write is the writer; each process that reads is one reader, and sees every value in order.
    The creator must be alive when the others first use it. Threads and tasks may share it.
    Close it when done: once it has been passed on, dropping it leaves it open for the other copies.

        channel = Channel()
        channel.write({"step": 1})    # in one process
        channel.read()                # in another

    A timeout is in seconds; None or -1 waits for ever. A call that times out or is cancelled
    has done nothing. Ctrl-C leaves a value written wholly or not at all, and one that was being
    read is still the next. An exception that leaves `with channel:` breaks the channel, so that
    the others do not take it for the end of the values.
    """

    #: How the creator listens for other hosts, if it does.
    _network: NetworkConfig | None = None
    #: Whether another process may have it.
    _is_shared = False

    def __init__(self, num_readers: int = 1, typ: ChannelType | None = None) -> None:
        readers = check_count(num_readers, "num_readers", MAX_READERS)
        typ = SharedMemoryType() if typ is None else typ
        if not isinstance(typ, SharedMemoryType):
            raise TypeError(f"typ must be a SharedMemoryType, which carries any value, not {typ!r}")
        route = typ.adjust(Route(0, WRITER, tuple(range(1, readers + 1))))
        with naming_limits():
            creator = Creator(self, route, self._network)
        self._set_up(creator.origin)
        creator.start()
        self._endpoints.append(creator)

    def _set_up(self, origin: Origin) -> None:
        self._origin = origin
        self._forget_endpoints()
        forget = partial(_in_this_process.pop, origin.name, None)
        _in_this_process[origin.name] = on_collection(self, forget)

    def _forget_endpoints(self) -> None:
        self._joining = threading.Lock()
        self._attempts: dict[str, weakref.ref[_Attempt]] = {}
        self._closed_here: CloseReason | None = None
        self._queues = TaskQueues()
        self._endpoints: list[ChannelEndpoint] = []
        self._writer: Writer | None = None
        self._reader: Reader | None = None

    def _note_shared(self) -> None:
        self._is_shared = True
        for endpoint in self._endpoints:
            endpoint.note_shared()

    def __reduce__(self) -> tuple[Any, ...]:
        self._note_shared()
        return _arrive, (self._origin, self._class_on_arrival())

    @staticmethod
    def _class_on_arrival() -> "type[Channel]":
        """No constructor runs there, so a subclass must ask to arrive as itself."""
        return Channel

    def __repr__(self) -> str:
        return f"Channel(num_readers={len(self._origin.route.readers)})"

    def _start_joining(self, role: str) -> _Attempt:
        """On a thread of its own: a caller that gave up halfway would lose its place for good."""
        attempt = self._attempts[role]() if role in self._attempts else None
        if attempt is None or attempt.done():
            attempt = futures.Future()
            attempt.set_running_or_notify_cancel()
            threading.Thread(
                target=self._run_join, args=(role, attempt), name="tensorwire-join", daemon=True
            ).start()
            self._attempts[role] = weakref.ref(attempt)
        return attempt

    def _run_join(self, role: str, attempt: _Attempt) -> None:
        try:
            with self._joining:
                endpoint = next((it for it in self._endpoints if it.role == role), None)
                if endpoint is None:
                    endpoint = join(role, self, self._origin)
                    self._endpoints.append(endpoint)
                    if self._is_shared:
                        endpoint.note_shared()
                    setattr(self, "_writer" if role == WRITE else "_reader", endpoint)
            if self._closed_here is not None:
                endpoint.close(self._closed_here)
            attempt.set_result(endpoint)
        except ChannelClosedError as error:  # which is also what a creator that has left looks like
            reasons = filter(None, [it.reason for it in self._endpoints])
            broken = (reason.error() for reason in reasons if not reason.is_clean)
            attempt.set_result(next(broken, copy.copy(error)))
        except ChannelError as error:
            attempt.set_result(copy.copy(error))  # without the traceback, which holds the channel
        except BaseException as error:
            attempt.set_exception(error)

    def _join(self, role: str, deadline: Deadline) -> Any:
        attempt = self._start_joining(role)
        futures.wait([attempt], _time_to_join(deadline))
        return _outcome(attempt)

    async def _join_async(self, role: str, deadline: Deadline) -> Any:
        attempt = self._start_joining(role)
        done = asyncio.wrap_future(attempt)
        try:
            await asyncio.wait([done], timeout=_time_to_join(deadline))
        finally:
            if not done.cancel():
                done.exception()  # or asyncio would log it too
        return _outcome(attempt)

    def ensure_registered_as_writer(self) -> None:
        """Join now, rather than at the first write. From then on readers notice our death."""
        if self._writer is None:
            self._join(WRITE, Deadline(None))

    def ensure_registered_as_reader(self) -> None:
        """Join now, rather than at the first read. From then on the writer notices our death."""
        if self._reader is None:
            self._join(READ, Deadline(None))

    def write(self, value: Any, timeout: float | None = None) -> None:
        """Send a snapshot of `value`, waiting while the slowest reader's queue is full."""
        seconds = None if timeout is None else check_timeout(timeout)
        if (writer := self._writer) is None:
            deadline = Deadline(seconds)
            writer, seconds = self._join(WRITE, deadline), deadline.left()
        message = writer.encoder.encode(value)
        try:
            if not writer.ring.send(message, seconds):
                raise _no_room(timeout)
        except _UNSENT as error:
            _withdraw(writer, message, error)
            raise

    async def write_async(self, value: Any, timeout: float | None = None) -> None:
        """`write` for asyncio. One loop's values go in the order of the calls."""
        deadline = Deadline(check_timeout(timeout))
        if (writer := self._writer) is not None:
            await self._send_async(writer, value, timeout, deadline, None)
            return
        with self._queues.enter() as queued:
            writer = await self._join_async(WRITE, deadline)
            await self._send_async(writer, value, timeout, deadline, queued)

    async def _send_async(
        self,
        writer: Writer,
        value: Any,
        timeout: float | None,
        deadline: Deadline,
        queued: "asyncio.Future[None] | None",
    ) -> None:
        message = writer.encoder.encode(value)
        try:
            prepared = writer.ring.stage(message)
            if not self._queues and writer.ring.send(prepared, 0):
                return
            with self._queues.enter() if queued is None else nullcontext(queued) as ours:
                if not ours.done():
                    await asyncio.wait([ours], timeout=deadline.left())
                while not (ours.done() and writer.ring.send(prepared, 0)):
                    if deadline.passed or not ours.done():
                        raise _no_room(timeout)
                    await wait_async((writer.ring,), (writer.notifier,), deadline.left())
        except _UNSENT as error:
            prepared = b""  # the traceback would keep its blocks
            _withdraw(writer, message, error)
            raise

    def read(self, timeout: float | None = None) -> Any:
        """The next value. After a close or a death, what was written is still read first."""
        seconds = None if timeout is None else check_timeout(timeout)
        if (reader := self._reader) is None:
            deadline = Deadline(seconds)
            reader, seconds = self._join(READ, deadline), deadline.left()
        taken: list[Message] = []
        try:
            reader.ring.receive_into(taken, seconds)
            value = decode(taken[0]) if taken else None
        except BaseException as error:
            try:
                _fail_read(reader, taken, error)
            finally:
                reader.ring.put_back(taken)
            raise
        if not taken:
            raise _no_value(timeout)
        return value  # with no call since the `try`, after which Python could raise Ctrl-C

    async def read_async(self, timeout: float | None = None) -> Any:
        deadline = Deadline(check_timeout(timeout))
        reader = self._reader or await self._join_async(READ, deadline)
        taken: list[Message] = []
        while True:
            await wait_async((reader.ring,), (reader.notifier,), deadline.left())
            try:
                reader.ring.receive_into(taken, 0)
                value = decode(taken[0]) if taken else None
            except BaseException as error:
                try:
                    _fail_read(reader, taken, error)
                finally:
                    reader.ring.put_back(taken)
                raise
            if taken:
                return value
            if deadline.passed:
                raise _no_value(timeout)

    def __iter__(self) -> Iterator[Any]:
        """Read until the channel is closed."""
        return _Values(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _Values(self)

    def close(self) -> None:
        """Close the channel for every process. Values already written can still be read."""
        self._close(CLOSED)

    def _close(self, reason: CloseReason) -> None:
        self._closed_here = self._closed_here or reason
        endpoints = list(self._endpoints)
        if not endpoints:
            with suppress(ChannelClosedError, ChannelBrokenError):
                self._origin.ask_creator([CLOSE, *reason.to_wire()])  # it answers that it is closed
        for endpoint in endpoints:
            endpoint.close(reason)
        for endpoint in reversed(endpoints):  # the creator last: the others may leave it work
            endpoint.wait_until_left()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        is_success = isinstance(error, SystemExit) and error.code in (None, 0)
        if error is None or is_success or isinstance(error, GeneratorExit):
            self.close()
        else:
            self._close(failure_of(error))


class _Values:
    """Not a generator. That would end at Ctrl-C or a cancellation, as if the channel had closed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __iter__(self) -> "_Values":
        return self

    def __next__(self) -> Any:
        try:
            return self._channel.read()
        except ChannelClosedError:
            raise StopIteration from None

    def __aiter__(self) -> "_Values":
        return self

    async def __anext__(self) -> Any:
        try:
            return await self._channel.read_async()
        except ChannelClosedError:
            raise StopAsyncIteration from None


class TcpChannel(Channel):
    """A Channel whose processes may be on different hosts. It uses TLS if RAY_USE_TLS is set.

    The creator listens on `address`, which defaults to this host's. A reader shares the writer's
    memory if both are on the creator's host and the writer has joined first. Any other reader
    listens until the writer has called it: on `address` if it is on the creator's host, else on
    its own host's. All ports come from `port_range`. A host that is silent for `peer_timeout`
    seconds breaks the channel, and a process that is only paused does not.

    A value is sent after `write` has returned. So the writer's `close` waits until all have
    arrived, and so does the end of its program.
    """

    def __init__(
        self,
        num_readers: int = 1,
        typ: ChannelType | None = None,
        *,
        address: str | None = None,
        port_range: Any = None,
        peer_timeout: float = sockets.DEFAULT_PEER_TIMEOUT,
    ) -> None:
        self._network = NetworkConfig(
            None if address is None else sockets.check_address(address),
            None if port_range is None else sockets.check_port_range(port_range),
            sockets.check_peer_timeout(peer_timeout),
        )
        super().__init__(num_readers, typ)

    @staticmethod
    def _class_on_arrival() -> type[Channel]:
        return TcpChannel

    def __repr__(self) -> str:
        origin = self._origin
        return f"TcpChannel(num_readers={len(origin.route.readers)}, at {origin.address.endpoint})"


# Not a WeakValueDictionary, whose callback is Python code, and so would swallow Ctrl-C.
_in_this_process: dict[str, weakref.ref[Channel]] = {}
_arriving = threading.Lock()


def _arrive(origin: Origin, kind: type[Channel]) -> Channel:
    """However often a channel is passed to a process, it is one object there, which joins once."""
    with _arriving:
        channel = ref() if (ref := _in_this_process.get(origin.name)) else None
        if channel is None:
            channel = kind.__new__(kind)
            channel._set_up(origin)
        channel._note_shared()
        return channel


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


def _withdraw(writer: Writer, message: Message, error: BaseException) -> None:
    writer.encoder.withdraw(message)
    if isinstance(error, _core.RingClosed):
        raise writer.why_shut() from None


def _fail_read(reader: Reader, taken: list[Message], error: BaseException) -> None:
    """Drops a message that can never be decoded, and may raise a better error. The caller puts
    any other back, since a second Ctrl-C could land on entry here."""
    if not is_interrupt(error):
        taken.clear()
    if isinstance(error, _core.RingClosed):
        raise reader.why_shut() from None
    if isinstance(error, (StopIteration, StopAsyncIteration, ChannelClosedError)):
        raise ChannelError(f"a value could not be loaded: {error!r}") from error  # not the end


def _no_room(timeout: float | None) -> ChannelTimeoutError:
    return ChannelTimeoutError(f"the channel stayed full for {timeout} s: a reader is behind")


def _no_value(timeout: float | None) -> ChannelTimeoutError:
    return ChannelTimeoutError(f"nothing was written to the channel within {timeout} s")


def _channels() -> list[Channel]:
    # Unlike iterating, this is safe while other threads add channels.
    return [channel for ref in _in_this_process.copy().values() if (channel := ref()) is not None]


def _finish_before_exit() -> None:
    kept = _channels()  # or a creator would leave as soon as its writer had
    for role in (WRITE, CREATE):  # a writer may leave the creator work
        began = time.monotonic()
        for endpoint in present.copy():
            if endpoint.role == role:
                endpoint.finish_before_exit(began)
    kept.clear()


def _share_with_child() -> None:
    for channel in _channels():
        channel._note_shared()


def _forget_parent() -> None:
    global _arriving
    _arriving = threading.Lock()
    for channel in _channels():
        channel._forget_endpoints()


os.register_at_fork(before=_share_with_child, after_in_child=_forget_parent)
at_exit(_finish_before_exit)
