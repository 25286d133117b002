"""Notices that a peer has gone. The kernel tells, so a paused process is never taken for dead."""

import os
import select
import socket
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from .._native._core import pidfd_open
from .descriptors import Descriptor
from .reactor import Reactor

__all__ = ["PeerMonitor", "liveness_pipe", "open_process"]

_Peer = TypeVar("_Peer", bound=Hashable)


def open_process(pid: int) -> Descriptor | None:
    """A pidfd. None if there is no such process in this PID namespace, or no pidfd here."""
    try:
        return Descriptor.opened(pidfd_open, pid)
    except OSError:
        return None


def liveness_pipe() -> tuple[Descriptor, Descriptor]:
    """The end to watch, and the end for the peer alone to hold. Unlike a pidfd it can be handed
    out before the peer has joined, and it also hangs up if the peer leaves, or never comes."""
    watched, held = map(Descriptor, os.pipe())
    return watched, held


class PeerMonitor(Generic[_Peer]):
    """For the reactor's thread. Iterating gives the peers that are still watched."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._sources: dict[_Peer, Descriptor | socket.socket] = {}

    def watch(
        self, peer: _Peer, source: Descriptor | socket.socket, on_lost: Callable[[_Peer], None]
    ) -> None:
        """Takes over `source`, and calls `on_lost` once. On one host the source is a pidfd or a
        liveness pipe. Between hosts it is a keepalive connection (`sockets.set_peer_timeout`),
        which reports a lost host and not an orderly close."""

        def lose() -> None:
            self.forget(peer)
            on_lost(peer)

        self._sources[peer] = source
        self._reactor.watch(source, lose, 0 if isinstance(source, socket.socket) else select.POLLIN)

    def forget(self, peer: _Peer) -> None:
        if (source := self._sources.pop(peer, None)) is not None:
            self._reactor.unwatch(source)
            source.close()

    def close(self) -> None:
        for peer in self:
            self.forget(peer)

    def __iter__(self) -> Iterator[_Peer]:
        return iter(tuple(self._sources))

    def __len__(self) -> int:
        return len(self._sources)
