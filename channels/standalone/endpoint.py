"""What the creator, the writer and the readers of a channel have in common: when they leave.

Processes that share the ring watch each other's liveness pipes. The creator holds the pipe of a
member that has not joined, so nobody waits for a process that can no longer come.
"""

import logging
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from .._native import _core
from ..closing import CloseReason
from ..control.descriptors import Descriptor
from ..control.monitor import PeerMonitor
from ..control.reactor import Reactor
from ..waiting import Event, SlowWait
from .origin import WRITE, Origin
from .ring import CLOSED, ChannelRing, loss_of

#: The longest that `close` waits for anything but the delivery of values.
SETTLE_SECONDS = 2.0
#: With the reactor's, the threads that a close may have to wait for.
_OWN_THREADS = ("tensorwire-relay", "tensorwire-dial", "tensorwire-join", "tensorwire-warn")

_logger = logging.getLogger("tensorwire")

#: The endpoints of this process that have not left. One may outlive its Channel.
present: "set[ChannelEndpoint]" = set()
os.register_at_fork(after_in_child=present.clear)


def log_refusal(error: OSError) -> None:
    _logger.warning("A process is waiting to join a channel: %s", error)


class ChannelEndpoint:
    """One role in one process. It closes when its `owner`, the Channel, is collected.

    The methods up to `wait_until_left` are for any thread, and the rest for the reactor's.
    """

    role: str

    def __init__(
        self,
        owner: object,
        origin: Origin,
        channel_ring: ChannelRing,
        watched: Mapping[int, Descriptor],
        held: Sequence[Descriptor],
    ) -> None:
        """`watched` has the peers' liveness pipes. `held` is closed on leaving."""
        self.origin, self._channel_ring = origin, channel_ring
        self.notifier: _core.Notifier = channel_ring.notifier
        self._watched, self._held = watched, held
        self._owner: Any = owner
        self._is_open = self._is_closed_here = False
        #: Whether another process may have the channel.
        self.is_shared = False
        self._wait_for_peer: SlowWait | None = None
        self._since_dropped: SlowWait | None = None
        #: Nothing more is to be heard from the other side about a close.
        self._settled = Event()
        self._left = Event()

    def start(self) -> None:
        self._reactor = Reactor.serving(self)
        self._owner_ref = self._reactor.call_when_collected(self._owner, self.tick)
        self._owner = None
        self._monitor: PeerMonitor[int] = PeerMonitor(self._reactor)
        present.add(self)
        self._reactor.call_soon(self._open)

    def note_shared(self) -> None:
        """Keep the owner until it is closed here. It may be passed to this process again."""
        self.is_shared, self._owner, self._since_dropped = True, self._owner_ref(), None
        if self._is_closed_here or self._left.is_set():  # afterwards, as `close` may be running
            self._owner = None

    @property
    def reason(self) -> CloseReason | None:
        return self._channel_ring.reason

    def why_shut(self) -> BaseException:
        self.review()
        return (self.reason or CLOSED).error()

    def close(self, reason: CloseReason = CLOSED) -> None:
        self._is_closed_here, self._owner = True, None
        self._close(reason)

    def _close(self, reason: CloseReason) -> None:
        self._shut(reason)

    def _shut(self, reason: CloseReason) -> None:
        self._channel_ring.shut(reason)
        self.review()

    def review(self) -> None:
        """Leave now, rather than at the next tick, if there is nothing more to do."""
        if self._is_open or not self._left.is_set():
            self._reactor.call_soon(self.tick)

    def has_unfinished(self) -> bool:
        """Whether a shut channel still has a use here, for as long as the Channel is kept."""
        return False

    def _wait_until_sent(self) -> None:
        """With no limit: the values are nowhere else, and this process may exit next."""

    def finish_before_exit(self, began: float) -> None:
        """Deliver the values that would end with this process. A time limit counts from `began`,
        so that those of several channels do not add up."""

    def wait_until_left(self) -> None:
        # A finalizer may close on a thread that does the work, or after all of those have stopped.
        is_own_thread = threading.current_thread().name in _OWN_THREADS
        if is_own_thread or self._reactor.is_this_thread() or sys.is_finalizing():
            return
        self._settled.wait(SETTLE_SECONDS)
        self._wait_until_sent()
        if not self.has_unfinished():
            self._left.wait(SETTLE_SECONDS)
            self._reactor.wait_if_idle(SETTLE_SECONDS)

    def _open(self) -> None:
        self._is_open = True
        for peer, pipe in self._watched.items():
            self._monitor.watch(peer, pipe, self._on_hang_up)
        self.review()

    def _on_hang_up(self, peer: int) -> None:
        self._shut(loss_of(peer, self.origin.route))  # unless it was closed first
        self._channel_ring.arena.mark_dead(peer)

    def tick(self) -> None:
        if not self._is_open:
            return
        if not self._left.is_set():
            self._channel_ring.trim()
            if self._owner_ref() is None and not self._is_closed_here:
                self.close()  # no other process has it, or it would have been kept
            reason = self.reason
            self._warn_of_absence(self._name_absent() if reason is None else None)
            self._warn_if_dropped()
            self._update(reason)
            if reason is None or not self._may_leave():
                return
            self._note_departure(reason)
            self._leave()
            present.discard(self)
        if not self._keeps_references():
            self._is_open = False
            self._release()
        self._left.set()

    def _name_absent(self) -> str | None:
        """Who has not joined, if calls here must wait for that."""
        return None

    def _warn_of_absence(self, absent: str | None) -> None:
        """From here, so that it covers every way to wait, and costs the calls nothing."""
        if absent is None:
            self._wait_for_peer = None
            return
        self._wait_for_peer = self._wait_for_peer or SlowWait(f"a channel's {self._title}")
        self._wait_for_peer.seconds_left(f"{absent} to join")

    @property
    def _title(self) -> str:
        return "writer" if self.role == WRITE else "reader"

    def _name_harm_of_dropping(self) -> str | None:
        """What follows if the program never uses or closes the channel here again."""
        return None

    def _is_dropped(self) -> bool:
        """Whether only the endpoints hold the owner. Since they do, no weak reference can tell."""
        if (owner := self._owner) is None:
            return False
        keepers = sum(endpoint._owner is owner for endpoint in owner._endpoints)
        return sys.getrefcount(self._owner) <= keepers + 2  # `owner`, and the argument

    def _warn_if_dropped(self) -> None:
        """As by a Ray task that has returned. It is no close, as a later call may bring it back."""
        harm = self._name_harm_of_dropping() if self._is_dropped() else None
        wait = self._since_dropped = (self._since_dropped or SlowWait("")) if harm else None
        if wait is not None and wait.take_warning():
            _logger.warning(
                "A channel's %s (pid %d) dropped it %.0f s ago without closing it, so %s. Close "
                "it, as `with channel:` does, or keep the Channel if you will use it again.",
                self._title,
                os.getpid(),
                wait.waited,
                harm,
            )

    def _note_departure(self, reason: CloseReason) -> None:
        self.origin.note_departure(self.role, reason)

    def _update(self, reason: CloseReason | None) -> None:
        """Do what is due, and tell whoever must hear that the channel is shut."""
        if reason is not None:
            self._settled.set()

    def _may_leave(self) -> bool:
        return not (self.has_unfinished() and self._owner_ref() is not None)

    def _leave(self) -> None:
        self._channel_ring.leave()
        for descriptor in self._held:  # afterwards, or the others would free the values held here
            descriptor.close()
        self._owner = None
        self._settled.set()

    def _keeps_references(self) -> bool:
        """After leaving: whether some reader may still fetch references through this process."""
        return False

    def _release(self) -> None:
        self._monitor.close()
        self._reactor.dismiss(self)
