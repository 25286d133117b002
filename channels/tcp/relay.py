"""The thread that serves a process's inlets, whatever its readers are doing."""

import select
from collections.abc import Callable, Mapping

from ..shm._core import RingClosed, wait
from .inlet import Inlet


def relay(inlets: Mapping[int, Inlet], on_end: Callable[[int, Exception], None]) -> None:
    """Returns once every connection has ended and its messages have landed, or the rings close.

    `inlets` is by peer. `on_end` is called once for each, with the peer and the reason.
    """
    open_inlets = {inlet.socket.fileno(): (peer, inlet) for peer, inlet in inlets.items()}
    #: Those with a backlog or a debt, which need more than to be read.
    burdened: set[Inlet] = set()
    with select.epoll() as sockets:
        for fd in open_inlets:
            sockets.register(fd, select.EPOLLIN)
        idle = (sockets.fileno(),)
        try:
            while open_inlets or burdened:
                if burdened:
                    _unburden(burdened, sockets)
                else:
                    wait(idle)
                for fd, _ in sockets.poll(0):
                    peer, inlet = open_inlets[fd]
                    try:
                        inlet.read()
                    except (OSError, ValueError, MemoryError) as error:
                        sockets.unregister(fd)
                        del open_inlets[fd]
                        on_end(peer, error)
                    if inlet.blocked or inlet.owed:
                        burdened.add(inlet)
        except RingClosed:
            pass


def _unburden(burdened: set[Inlet], sockets: select.epoll) -> None:
    rings = [landing.ring for inlet in burdened for landing in inlet.blocked.values()]
    # A socket with no room for credits is rare enough to be polled.
    wait((*rings, sockets.fileno()), 0.01 if any(inlet.owed for inlet in burdened) else None)
    for inlet in list(burdened):
        for landing in list(inlet.blocked.values()):
            inlet.publish(landing)
        if inlet.owed:
            inlet.pay()
        if not (inlet.blocked or inlet.owed):
            burdened.discard(inlet)
