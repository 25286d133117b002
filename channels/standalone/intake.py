"""The sink's half of a TcpChannel: a thread that puts what arrives in a ring in this process."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import cast

from .._native import _core
from ..control import framing
from ..transport.tcp import records
from ..transport.tcp.receiver import Inbound, Receiver
from .endpoints import WRITER, Ending
from .links import CLOSE, ENDING, LANDED, READ, VALUES, Link, TcpOrigin
from .outbox import new_notifier

#: The source goes by what has been read, so the inlet's own credits are of no use to it.
_NO_WINDOW = 2**62
_RETRY_SECONDS = 0.01


class _EndingSlot:
    """Takes a ring's place on the route that carries the ending."""

    ending: Ending | None = None

    def stage(self, message: bytes) -> bytes:
        return message

    def send(self, message: bytes, _timeout: float) -> bool:
        self.ending = Ending(*framing.unpack(message[framing.LENGTH.size :])[1:])
        return True


class Intake:
    """`ring` has the same limits as the source's, so there is room for whatever is sent.
    `on_end` is called once, on the thread, after the last value has landed."""

    def __init__(
        self,
        origin: TcpOrigin,
        link: Link,
        ring: _core.RingWriter,
        count_read: Callable[[], int],
        on_end: Callable[[Ending], None],
    ) -> None:
        self._origin, self._link, self._ring = origin, link, ring
        self._count_read, self._on_end = count_read, on_end
        self._slot = _EndingSlot()
        self._is_closing = False
        self._stopped = threading.Event()
        self._notifier = new_notifier()
        self._nudges = self._notifier.subscribe()
        self._source = "unknown"
        with suppress(OSError):
            self._source = link.socket.getpeername()[0]
        threading.Thread(target=self._run, name="tensorwire-receive", daemon=True).start()

    def nudge(self) -> None:
        """Have the source told what has been read, so that it can free it."""
        self._notifier.interrupt()

    def ask_to_close(self) -> None:
        self._is_closing = True
        self.nudge()

    def stop(self) -> None:
        self._stopped.set()
        self.nudge()

    def _run(self) -> None:
        with closing(self._link), closing(self._notifier), closing(self._nudges):
            try:
                self._land()
            except (OSError, _core.RingClosed):
                ending = self._origin.loss_of(WRITER, self._source)
            except Exception as error:
                ending = Ending(_core.BROKEN + WRITER, f"a value could not be received: {error}")
            else:
                ending = Ending(_core.CLOSED)  # stopped, unless the slot says otherwise
            self._on_end(self._slot.ending or ending)
            if self._slot.ending is not None:
                self._stopped.wait()  # the writer keeps references for as long as the link lasts

    def _land(self) -> None:
        slot = cast(_core.RingWriter, self._slot)
        landings = {
            route: Inbound(route, ring, _NO_WINDOW, tolerates_loss=False)
            for route, ring in ((VALUES, self._ring), (ENDING, slot))
        }
        inlet = Receiver(self._link.socket, landings.values())
        told, has_asked = 0, False
        while self._slot.ending is None and not self._stopped.is_set():
            # Looked at before the count: if the source is full, we tell it or wait for a read.
            room = (self._ring,) if _core.wait((self._ring,), 0) is None else ()
            if (count := self._count_read()) > told:
                inlet._unsent += records.HEAD.pack(READ, 0, told := count)
            if self._is_closing and not has_asked:
                inlet._unsent += records.HEAD.pack(CLOSE, 0, 0)
                has_asked = True
            if inlet._unsent:
                inlet._send()
            self._link.wait(self._nudges, *room, timeout=_RETRY_SECONDS if inlet._unsent else None)
            self._nudges.clear()
            inlet.read()
            if inlet.is_backlogged:
                raise ValueError("the writer sent more than the channel holds")
        if self._slot.ending is not None:
            self._link.send([inlet._unsent + records.HEAD.pack(LANDED, 0, 0)])
