"""Serves a process's inlets, whatever its readers are doing.

A thread of its own does that, except while a reader is idle in `wait`: that one then reads the
sockets itself, which spares each message a change of threads.
"""

import os
import select
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from ..._native._core import RingClosed, wait
from ...control.descriptors import new_eventfd
from .receiver import Inlet

_EVENTS = 64


class Relay:
    """`inlets` is by peer. `on_end` is called once for each, with the peer and the reason."""

    def __init__(
        self, inlets: Mapping[int, Inlet], on_end: Callable[[int, Exception], None]
    ) -> None:
        self._open = {inlet.socket.fileno(): (peer, inlet) for peer, inlet in inlets.items()}
        self._on_end = on_end
        #: Those with a backlog or a debt, which need more than to be read.
        self._burdened: set[Inlet] = set()
        #: Held to touch an inlet. It also guards the next two.
        self._lock = threading.Lock()
        self._is_over = False
        self._users = 1
        with ExitStack() as on_error:
            self._sockets = on_error.enter_context(select.epoll())
            for fd in self._open:
                self._sockets.register(fd, select.EPOLLIN)
            #: What the thread sleeps on: the sockets, unless a reader has them, and the nudge.
            self._alarms = on_error.enter_context(select.epoll())
            self._nudge = on_error.enter_context(closing(new_eventfd()))
            self._alarms.register(self._sockets, select.EPOLLIN)
            self._alarms.register(self._nudge, select.EPOLLIN | select.EPOLLET)
            on_error.pop_all()

    def close(self) -> None:
        """In place of `serve`."""
        self._leave(ends=True)

    def serve(self) -> None:
        """Returns once all connections have ended and their messages landed, or the rings close."""
        try:
            while True:
                with self._lock:
                    self._pump()
                    if not (self._open or self._burdened):
                        return
                    rings = [it.ring for inlet in self._burdened for it in inlet.blocked.values()]
                    has_debts = any(inlet.owed for inlet in self._burdened)
                if rings or has_debts:  # a socket with no room for credits is rare enough to poll
                    wait((*rings, self._alarms.fileno()), 0.01 if has_debts else None)
                # It sleeps at once. Spinning would only take the core from the rings' readers.
                self._alarms.poll(0 if rings or has_debts else -1, 2)
        except RingClosed:
            pass
        finally:
            self._leave(ends=True)

    def wait(self, sources: tuple[Any, ...]) -> int | None:
        """As the core's, for one thread that Ctrl-C cannot reach."""
        if (ready := wait(sources, 0)) is not None:
            return ready
        with self._lock:
            takes_over = not (self._is_over or self._burdened)
            self._users += takes_over
        if takes_over:
            sockets, is_plain = self._sockets.fileno(), False
            try:
                self._alarms.modify(sockets, 0)
                while (ready := wait((*sources, sockets))) == len(sources):
                    with self._lock:
                        if self._is_over:
                            break
                        self._pump()
                        if self._burdened or not self._open:
                            break
                else:
                    is_plain = True
                    return ready
            finally:
                self._alarms.modify(sockets, select.EPOLLIN)
                if not is_plain:
                    os.eventfd_write(self._nudge.fileno(), 1)
                self._leave(ends=False)
        return wait(sources)

    def _pump(self) -> None:
        for inlet in tuple(self._burdened):
            for landing in tuple(inlet.blocked.values()):
                inlet.publish(landing)
            if inlet.owed:
                inlet.pay()
            if not (inlet.blocked or inlet.owed):
                self._burdened.discard(inlet)
        for fd, _ in self._sockets.poll(0, _EVENTS):
            peer, inlet = self._open[fd]
            try:
                inlet.read()
            except (OSError, ValueError, MemoryError) as error:
                self._sockets.unregister(fd)
                del self._open[fd]
                self._on_end(peer, error)
            if inlet.blocked or inlet.owed:
                self._burdened.add(inlet)

    def _leave(self, ends: bool) -> None:
        """The last user closes."""
        with self._lock:
            self._users -= 1
            if ends:
                self._is_over, self._open, self._burdened = True, {}, set()
            if not self._users:
                for descriptor in (self._alarms, self._sockets, self._nudge):
                    descriptor.close()
