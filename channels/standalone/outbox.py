"""The source's half of a TcpChannel: a ring in this process, and a thread for each sink.

Each reader is two members of the ring. One takes a message to send it. The other, its gate, takes
the message when the reader has read it. So the ring is full when a shared one would be, and it
keeps the values of readers that have not joined.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from .._native import _core
from ..control import framing
from ..control.descriptors import Descriptor, explain, new_eventfd
from ..control.sockets import Endpoint
from ..transport.shm import memory
from ..transport.tcp import records
from .endpoints import WRITER, Ending, occupant
from .links import CLOSE, CREATOR, ENDING, LANDED, READ, VALUES, Link, TcpOrigin

#: Messages that are ready go out in one call, up to about this much.
_BATCH_BYTES = 1 << 18


def new_notifier() -> _core.Notifier:
    with closing(new_eventfd()) as eventfd:
        return _core.Notifier(eventfd.fileno())


class Outbox:
    """`shut` is for any thread, and `on_change` is called on any."""

    def __init__(self, origin: TcpOrigin, on_change: Callable[[], None]) -> None:
        route = origin.route
        self._origin, self._on_change = origin, on_change
        members = tuple(range(1, 2 * len(route.readers) + 1))
        shape = ((route.capacity, members),)
        self._memfd = Descriptor.opened(_core.create_arena, len(members) + 1, shape)
        self.notifier = new_notifier()
        self._notifiers = (self.notifier, *[new_notifier()] * len(members))
        self._arena = self._attach(WRITER)
        self.ring = _core.RingWriter(self._arena, 0, route.queued_bytes)
        self._endings: list[Ending] = []
        #: The seats whose values have not all landed.
        self.sending: set[int] = set()
        #: Those, and the seats that may yet claim references.
        self.serving: set[int] = set()
        self._progress = threading.Condition()

    def _attach(self, member: int) -> _core.Arena:
        return _core.Arena(self._memfd.fileno(), member, self._notifiers, memory.admit)

    @property
    def ending(self) -> Ending:
        return self._endings[0] if self._endings else Ending(_core.OPEN)

    def shut(self, ending: Ending) -> None:
        """The first ending stands."""
        if not self._endings:
            self._endings.append(ending)
        self._arena.shut(0, self.ending.state)
        self._on_change()

    def feed(self, seat: int, endpoint: Endpoint) -> None:
        self._start(seat, endpoint, [seat])

    def hand_over(self, seats: list[int]) -> None:
        """Leave the values with the creator, for readers that have not joined."""
        self._start(seats[0], self._origin.endpoint, [CREATOR, seats])

    def _start(self, seat: int, endpoint: Endpoint, request: list[Any]) -> None:
        self.sending.add(seat)
        self.serving.add(seat)
        arguments = (seat, endpoint, request)
        thread = threading.Thread(None, self._serve, "tensorwire-send", arguments, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            self._fail(seat, error)
            self._finish(seat, self.sending, self.serving)

    def _serve(self, seat: int, endpoint: Endpoint, request: list[Any]) -> None:
        try:
            with closing(Link.dial(self._origin, endpoint, *request)) as link:
                sender = _Sender(self, link)
                try:
                    self._deliver(seat, sender)
                except (ConnectionError, TimeoutError):
                    self.shut(self._origin.loss_of(seat, endpoint.address))
                    return
                if sender.has_sent_references:
                    self._finish(seat, self.sending)
                    sender.wait_for_hang_up()
        except Exception as error:
            self._fail(seat, error)
        finally:
            self._finish(seat, self.sending, self.serving)

    def _deliver(self, seat: int, sender: "_Sender") -> None:
        with ExitStack() as attached:
            ends = []
            for member in (2 * seat - 1, 2 * seat):
                arena = self._attach(member)
                attached.callback(arena.leave)
                ends.append(_core.RingReader(arena, 0, records.Tracked))
            sender.deliver(*ends)

    def _fail(self, seat: int, error: Exception) -> None:
        cause = explain(error) if isinstance(error, OSError) else error
        who = occupant(seat, self._origin.route)
        self.shut(Ending(_core.BROKEN + seat, f"{who} exited, or cannot be sent to: {cause}"))

    def _finish(self, seat: int, *groups: set[int]) -> None:
        with self._progress:
            for group in groups:
                group.discard(seat)
            self._progress.notify_all()
        self._on_change()

    def wait_until_sent(self) -> None:
        with self._progress:
            self._progress.wait_for(lambda: not self.sending)

    def trim(self) -> None:
        self._arena.trim(memory.IDLE_SECONDS, self._origin.route.keep_bytes)

    def leave(self) -> None:
        """Once nothing is being sent."""
        self._arena.leave()
        self._memfd.close()
        for notifier in self._notifiers[:2]:
            notifier.close()


class _Sender:
    def __init__(self, outbox: Outbox, link: Link) -> None:
        self._outbox, self._link = outbox, link
        self._notes = b""
        self._has_landed = False
        self.has_sent_references = False

    def deliver(self, ring: _core.RingReader, gate: _core.RingReader) -> None:
        """Returns when the sink has every value, and the ending."""
        try:
            with suppress(_core.RingClosed):
                while True:
                    self._link.wait(ring)
                    self._hear(gate)
                    self._send_ready(ring)
            self._link.send(records.encode(ENDING, framing.pack(["end", *self._outbox.ending]))[0])
            while not self._has_landed:
                self._link.wait()
                self._hear(gate)
        except OSError as error:
            with suppress(OSError):
                self._hear(gate)  # a reader that closed before it went has not broken anything
            raise ConnectionError from error

    def _send_ready(self, ring: _core.RingReader) -> None:
        batch, size = [], 0
        message = ring.receive(0)
        while message is not None:
            self.has_sent_references |= type(message) is records.Tracked
            buffers, length = records.encode(VALUES, message)
            batch += [b if type(b) is bytes else memoryview(b) for b in buffers]
            size += length
            message = ring.receive(0) if size < _BATCH_BYTES and ring.sequence is not None else None
        self._link.send(batch)

    def _hear(self, gate: _core.RingReader | None) -> None:
        try:
            data = self._link.socket.recv(1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("the other process closed the connection")
        data = self._notes + data
        whole = len(data) - len(data) % records.HEAD.size
        self._notes = data[whole:]
        for note, _, count in records.HEAD.iter_unpack(data[:whole]):
            if note == READ and gate is not None:
                while gate.received < count and gate.sequence is not None:
                    gate.receive(0)
            elif note == CLOSE:
                self._outbox.shut(Ending(_core.CLOSED))
            elif note == LANDED:
                self._has_landed = True

    def wait_for_hang_up(self) -> None:
        with suppress(OSError):
            while True:
                self._link.wait()
                self._hear(None)
