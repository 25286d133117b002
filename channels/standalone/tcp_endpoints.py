"""The writer and the readers of a TcpChannel. Each has a connection to the creator:

    to it     "write" | "read", address, port | "close"      the first request
              "shut", state, reason                          before leaving in good order
    from it   "seat", number, what is known of the other side | "taken" | "shut", ...
              "reader", number, address, port                to the writer, which dials it
              "shut", state, reason                          to the writer, which tells the readers
              "writer"                                       to readers: expect a call
              "end", state, reason                           to readers: expect none

Values go straight from the writer to each reader, so the creator is not needed once all have
joined. A reader's ring is shut only after its last value, and so it is the writer that ends them.
"""

import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from .._native import _core
from ..codec import Encoder, Fetchable, release_dropped
from ..control import sockets
from ..control.connection import Connection
from ..control.descriptors import Descriptor, explain, naming_limits
from ..control.listener import Listener
from ..control.sockets import Endpoint
from ..errors import ChannelBrokenError
from ..transport.shm import memory
from .endpoints import (
    SETTLE_SECONDS,
    WRITER,
    CreatorSeat,
    Ending,
    ReaderSeat,
    Seat,
    WriterSeat,
    log_refusal,
    occupant,
)
from .intake import Intake
from .links import Porch, TcpOrigin
from .outbox import Outbox, new_notifier

FIRST_WARNING_SECONDS = 30.0
#: The threads of an Outbox and an Intake.
_CARRIERS = ("tensorwire-send", "tensorwire-receive")

_logger = logging.getLogger("tensorwire")


@contextmanager
def warning_if_long(waiter: str, awaited: Callable[[], str]) -> Iterator[None]:
    """For a wait with no limit. The warning comes again whenever its length has doubled."""
    done = threading.Event()

    def warn() -> None:
        waited, pause = 0.0, FIRST_WARNING_SECONDS
        while not done.wait(pause):
            waited = pause = waited + pause
            _logger.warning("%s a TcpChannel has waited %.0f s for %s.", waiter, waited, awaited())

    thread = threading.Thread(target=warn, name="tensorwire-warn", daemon=True)
    try:
        if not sys.is_finalizing():  # it would never start
            with suppress(RuntimeError):
                thread.start()
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()


def _name_creator(origin: TcpOrigin) -> str:
    return f"its creator at {origin.endpoint}"


class NetworkSeat(Seat):
    """`close` and the waits are for any thread. The rest is for the reactor's."""

    origin: TcpOrigin

    def __init__(self, owner: object, origin: TcpOrigin) -> None:
        super().__init__(owner, origin)
        #: Nothing more is to be heard from the other side about a close.
        self._settled = threading.Event()

    @property
    def state(self) -> int:
        return self.ending.state

    def tick(self) -> None:
        if not self._left.is_set():
            self._catch_up()
            if not self._may_leave():
                return
            self._remember_ending()
            self._give_up()
            self._owner = None
        self._retire()
        self._settled.set()
        self._left.set()

    def _can_wait(self) -> bool:
        """A finalizer may close on a thread that does the work, or after all of those stopped."""
        is_carrier = threading.current_thread().name in _CARRIERS
        return not (is_carrier or self._reactor.is_this_thread() or sys.is_finalizing())

    def _tick_soon(self) -> None:
        self._reactor.call_soon(self.tick)

    def _catch_up(self) -> None:
        raise NotImplementedError

    def _give_up(self) -> None:
        raise NotImplementedError

    def _retire(self) -> None:
        self._reactor.dismiss(self)


class TcpWriter(NetworkSeat, WriterSeat):
    def __init__(
        self, owner: object, origin: TcpOrigin, sock: socket.socket, joined: list[list[Any]]
    ) -> None:
        super().__init__(owner, origin)
        self._socket, self._joined = sock, joined
        self._creator: Connection | None = None
        self._outbox = Outbox(origin, self._tick_soon)
        self.ring, self.notifier = self._outbox.ring, self._outbox.notifier
        self.encoder = Encoder(len(self._route.readers), origin.credentials.name)
        self._unserved = set(self._route.readers)
        #: The seat under which the outbox lists the values that it leaves with the creator.
        self._heir: int | None = None

    @property
    def ending(self) -> Ending:
        return self._outbox.ending

    def _watch(self) -> None:
        self._creator = Connection(self._reactor, self._socket)
        self._creator.on_message, self._creator.on_lost = self._on_message, self._on_creator_lost
        self.tick()

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == "shut":
            self._outbox.shut(Ending(*message[1:]))
        else:
            # Not called yet: the next message may say that it has closed, and so need not answer.
            self._joined.append(message)
            self._tick_soon()

    def _call_readers(self) -> None:
        while self._joined:
            _, seat, *endpoint = self._joined.pop()
            if seat in self._unserved:
                self._unserved.remove(seat)
                self._outbox.feed(seat, Endpoint(*endpoint))

    def _on_creator_lost(self) -> None:
        self._call_readers()
        if self._unserved:
            self._outbox.shut(_orphaned(self.origin, min(self._unserved)))

    def _catch_up(self) -> None:
        self._call_readers()
        self._outbox.trim()
        if self.state == _core.OPEN or self._creator is None or self._settled.is_set():
            return
        self._outbox.shut(self.ending)  # Ctrl-C may have cut `close` short
        self._creator.send(["shut", *self.ending])
        if self._unserved and not self._creator.closed:
            self._heir = min(self._unserved)
            self._outbox.hand_over(sorted(self._unserved))
        self._unserved.clear()
        self._settled.set()

    def _may_leave(self) -> bool:
        return self._settled.is_set() and not self._outbox.sending

    def _give_up(self) -> None:
        self._outbox.leave()
        if self._creator is not None:
            self._creator.close()

    def _retire(self) -> None:
        if not self._outbox.serving:
            super()._retire()
            self.encoder.expire()

    def close(self) -> None:
        self._owner = None
        self._outbox.shut(Ending(_core.CLOSED))

    def wait_until_left(self) -> None:
        """With no limit: the values are nowhere else, and this process may exit next."""
        if self._can_wait():
            with warning_if_long("Closing", self._name_awaited):
                self._left.wait()
            super().wait_until_left()

    def _name_awaited(self) -> str:
        creator = _name_creator(self.origin)
        seats = sorted(self._outbox.sending)
        names = [creator if seat == self._heir else occupant(seat, self._route) for seat in seats]
        return f"its values to reach {', '.join(names) or creator}"


class TcpReader(NetworkSeat, ReaderSeat):
    def __init__(
        self,
        owner: object,
        origin: TcpOrigin,
        sock: socket.socket,
        listener: Listener,
        number: int,
        has_writer: bool,
    ) -> None:
        super().__init__(owner, origin)
        self._socket, self._listener, self._has_writer = sock, listener, has_writer
        self._porch = Porch(number, origin.peer_timeout)
        self._creator: Connection | None = None
        self._intake: Intake | None = None
        self._ending: Ending | None = None
        self._is_closed_here = self._has_told = False
        self._notifiers = new_notifier(), new_notifier()
        shape = ((self._route.capacity, (1,)),)
        with closing(Descriptor.opened(_core.create_arena, 2, shape)) as memfd:
            self._arenas = [
                _core.Arena(memfd.fileno(), member, self._notifiers, memory.admit)
                for member in (0, 1)
            ]
        self._landing = _core.RingWriter(self._arenas[0], 0, self._route.queued_bytes)
        self.ring, self.notifier = (
            _core.RingReader(self._arenas[1], 0, Fetchable),
            self._notifiers[1],
        )

    @property
    def ending(self) -> Ending:
        return self._ending or Ending(_core.CLOSED if self._is_closed_here else _core.OPEN)

    def _watch(self) -> None:
        self._creator = Connection(self._reactor, self._socket)
        self._creator.on_message, self._creator.on_lost = self._on_message, self._on_creator_lost
        self._listener.open(self._reactor, self._on_request, log_refusal)

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == "writer":
            self._has_writer = True
        else:
            self._end_if_unlinked(Ending(*message[1:]))

    def _on_creator_lost(self) -> None:
        if self._intake is None:
            # A writer that has our address may be about to call.
            grace = self.origin.peer_timeout if self._has_writer else 0
            ending = _orphaned(self.origin, WRITER)
            self._reactor.call_later(grace, partial(self._end_if_unlinked, ending))

    def _end_if_unlinked(self, ending: Ending) -> None:
        if self._intake is None and self._ending is None:
            self._close_listener()
            self._end(ending)

    def _on_request(self, guest: Connection, request: list[Any]) -> None:
        if (link := self._porch.admit(guest, request)) is None:
            return
        self._close_listener()
        ring = self.ring
        try:
            self._intake = Intake(
                self.origin, link, self._landing, lambda: ring.received, self._end
            )
        except (OSError, RuntimeError) as error:
            link.close()
            self._end(cannot_receive(error))
        self.tick()

    def _close_listener(self) -> None:
        self._listener.close()
        self._porch.close()

    def _end(self, ending: Ending) -> None:
        """On any thread."""
        self._ending = self._ending or ending
        self._arenas[0].shut(0, self.state)
        self._settled.set()
        self.review()

    def has_unfinished(self) -> bool:
        return self._ending is None or self.ring.sequence is not None

    def _catch_up(self) -> None:
        self._listener.tick()
        self._arenas[0].trim(memory.IDLE_SECONDS, self._route.keep_bytes)
        release_dropped()
        if self._intake is not None and self._is_closed_here:
            self._intake.ask_to_close()
        elif self._intake is not None:
            self._intake.nudge()
        if self.state != _core.OPEN and self._creator is not None and not self._has_told:
            self._has_told = True
            self._creator.send(["shut", *self.ending])

    def _may_leave(self) -> bool:
        return self._has_told and super()._may_leave()

    def _give_up(self) -> None:
        self._close_listener()
        if self._intake is not None:
            self._intake.stop()
        if self._creator is not None:
            self._creator.close()
        for arena in self._arenas:
            arena.leave()
        for notifier in self._notifiers:
            notifier.close()

    def close(self) -> None:
        self._is_closed_here = True
        self._owner = None
        self.review()

    def wait_until_left(self) -> None:
        if self._can_wait():
            self._settled.wait(SETTLE_SECONDS)
            super().wait_until_left()


def _orphaned(origin: TcpOrigin, seat: int) -> Ending:
    return Ending(
        _core.BROKEN + seat,
        f"{occupant(seat, origin.route)} had not joined when the channel's creator exited, or "
        f"its host ({origin.endpoint.address}) was lost",
    )


def cannot_receive(error: Exception) -> Ending:
    cause = explain(error) if isinstance(error, OSError) else error
    return Ending(_core.BROKEN + WRITER, f"the writer's values cannot be received: {cause}")


def ask_creator(
    origin: TcpOrigin, kind: str, make_terms: Callable[[], Iterable[Any]] = tuple
) -> tuple[socket.socket, list[Any]]:
    origin.check_not_left(CreatorSeat.role)  # its port may be anyone's by now
    waiter = "Closing" if kind == "close" else "Joining"
    try:
        with warning_if_long(waiter, partial(_name_creator, origin)):
            return origin.call(origin.endpoint, lambda: [kind, *make_terms()])
    except ConnectionError as error:
        was_refused = isinstance(error.__context__, ConnectionError)
        if (was_refused and origin.is_visible) or origin.has_exited:
            raise origin.why_absent() from None
        # From afar, a creator that has closed and gone looks like one that cannot be reached.
        raise origin.known_ending() or ChannelBrokenError(
            f"the process that created the channel has left it, or is out of reach: {error}"
        ) from None
    except RuntimeError:
        if origin.has_exited:  # so what seemed another release is a stranger on its port
            raise origin.why_absent() from None
        raise


@naming_limits()
def take_seat(role: str, owner: object, origin: TcpOrigin) -> Seat:
    origin.check_not_left(role)
    listeners: list[Listener] = []

    def listen() -> Endpoint:
        """Only once the creator has answered. If it had left, we could get its port, and then
        call a listener of our own that nobody serves yet."""
        listener, endpoint = sockets.listen(origin.own_address(), origin.port_range)
        listeners.append(on_error.enter_context(closing(Listener(origin.credentials, listener))))
        return endpoint

    with ExitStack() as on_error:
        sock, reply = ask_creator(origin, role, listen if role == ReaderSeat.role else tuple)
        on_error.enter_context(sock)
        origin.check_seated(role, reply)
        sockets.set_peer_timeout(sock, origin.peer_timeout)
        seat: Seat
        if role == ReaderSeat.role:
            seat = TcpReader(owner, origin, sock, listeners[0], *reply[1:])
        else:
            seat = TcpWriter(owner, origin, sock, reply[2])
        seat.start()
        on_error.pop_all()
    return seat
