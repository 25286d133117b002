"""One member's links to its peers, whatever carries them, and how they close.

G1  A member that fails because another went shuts all its rings, so nobody waits on it.
G2  What was published stays readable, whatever has been shut.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from ..._native._core import OPEN, RingClosed
from ...closing import CloseReason
from ...control.reactor import Reactor
from ...errors import ChannelClosedError
from .links import COLLECTIVE, DIRECT, LEFT, Link, reason_of, state_of
from .pool import HostPool

__all__ = ["HostGroup", "Transport"]


class Transport(Protocol):
    """Carries the links to some of the peers."""

    #: By peer, and then by lane.
    links: dict[int, list[Link]]

    def start(self, reactor: Reactor) -> None:
        """From then on it reports each death to the group's `lose`."""

    def trim(self) -> None: ...

    def leave(self) -> None:
        """Waits for nothing. The links have been shut."""


class HostGroup:
    """Add a transport for every peer, and then `start`. After a failure, `leave`."""

    def __init__(self, rank: int, size: int, on_death: Callable[[BaseException], None]) -> None:
        self.rank, self.size = rank, size
        self.transports: list[Transport] = []
        self.pool = HostPool()
        #: By peer.
        self.direct: dict[int, Link] = {}
        #: Starting with the next rank, so that members do not all turn to the same one.
        self.collective: list[Link] = []
        self.has_left = False
        self._on_death = on_death
        self._reactor: Reactor | None = None
        self._death: CloseReason | None = None
        #: A peer may pass on a death before this member sees it.
        self._heard_death: CloseReason | None = None

    def add(self, transport: Transport) -> None:
        self.transports.append(transport)
        for peer, lanes in transport.links.items():
            self.direct[peer] = lanes[DIRECT]
            self.collective.append(lanes[COLLECTIVE])
        self.collective.sort(key=lambda link: (link.rank - self.rank) % self.size)

    def start(self, owner: object) -> None:
        """It leaves when `owner` is collected. A process that exits before that has died."""
        self._reactor = Reactor.serving(self)
        self._finalizer = self._reactor.call_when_collected(owner, self.leave)
        for transport in self.transports:
            transport.start(self._reactor)

    def why_shut(self, link: Link | None) -> BaseException:
        """For a call that met RingClosed. It passes the news on (G1)."""
        try:
            state = OPEN if self.has_left or link is None else link.state()
        except RingClosed:
            state = OPEN
        if state == OPEN:
            cause = "was destroyed" if self.has_left else "belongs to the process that joined"
            return ChannelClosedError(f"the communicator of rank {self.rank} {cause}")
        self._shut(state)
        if not (reason := reason_of(state)).is_clean:
            self._heard_death = reason
        return (self._death or self._heard_death or reason).error()

    def lose(self, state: int, reason: CloseReason | None = None) -> None:
        """A peer has died or is out of reach, which fails every call. For any thread."""
        if self._death is None and not self.has_left:
            self._death = reason = reason or reason_of(state)
            self._shut(state)
            self._on_death(reason.error())

    def report_exit(self, state: int) -> None:
        """A peer's process has delivered all that it sent, and ended without leaving. No other
        link is shut, as those who are slower may still be finishing their last collective."""
        if self._death is None and not self.has_left:
            self._on_death(reason_of(state).error())

    def leave(self) -> None:
        """Waits for nothing, so it is safe on any thread."""
        self.has_left = True
        self._shut(state_of(self.rank, LEFT))
        for transport in self.transports:
            transport.leave()
        for link in (*self.direct.values(), *self.collective):
            link.inbox.clear()
            link.overflow.clear()
        self.pool.close()
        if self._reactor is not None:
            self._reactor.call_soon(partial(self._reactor.dismiss, self))

    def tick(self) -> None:
        for transport in self.transports:
            transport.trim()
        for link in self.collective:
            link.flush_notice()
        self.pool.trim()

    def _shut(self, state: int) -> None:
        for link in (*self.direct.values(), *self.collective):
            link.shut(state)
