"""An actor's lanes, if it is a replica or talks to some.

A lane is opened in a Ray call, and watched by the reactor. Only the scheduler's thread attaches it
to the mailbox or detaches it, among its events, so that it is done before any later block runs.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgpack

from .....channels._native._core import Mailbox, RingWriter
from .....channels.control.reactor import Reactor
from .....channels.platform import current_host
from .....channels.transport.base import EdgeWriter
from ....compiler.flow import DRIVER
from ....compiler.mailbox import MailboxPlan
from ...lanes import Lane
from .edges import Edges


@dataclass
class _Attached:
    lane: Lane
    writers: list[EdgeWriter]


class Lanes:
    def __init__(
        self,
        plan: MailboxPlan,
        process: int,
        mailbox: Mailbox,
        edges: Edges,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`post` hands a call to the scheduler's thread."""
        self._plan, self._process, self._mailbox = plan, process, mailbox
        self._edges, self._post = edges, post
        self._lock = threading.Lock()
        #: By peer.
        self._lanes: dict[int, _Attached] = {}
        #: The news of a death can come before the lane does.
        self._gone: set[int] = set()
        self._has_left = self._had_sent_references = False

    @property
    def has_sent_references(self) -> bool:
        writers = (writer for one in self._lanes.copy().values() for writer in one.writers)
        return self._had_sent_references or any(one.has_sent_references for one in writers)

    def _open_carriers(self, lane: Lane) -> tuple[tuple[Any, ...], list[EdgeWriter]]:
        carriers, writers, channels = [], [], lane.end.plan.channels
        for number, edge in enumerate(self._plan.edges):
            if edge.channel is not None and edge.channel in channels:
                end, writer = self._edges.open(number, edge, channels[edge.channel], lane.mesh)
                carriers.append((number, *end, writer and writer.pack))
                writers += [writer] if writer else []
        return tuple(carriers), writers

    def attach_home(self, lane: Lane) -> list[EdgeWriter]:
        """A replica's lane to the driver, before the scheduler has it. The caller closes it."""
        carriers, writers = self._open_carriers(lane)
        self._mailbox.attach_lane(DRIVER, 0, 0, None, None, carriers)
        return writers

    def add(self, lane: Lane) -> bool:
        """On any thread. Returns False if its peer has gone, or this actor."""
        end, outboxes = lane.end, self._edges.outboxes
        carriers, writers = self._open_carriers(lane)
        link, reader = lane.open_link()

        def attach() -> None:
            outboxes.lanes.update(writer.ring for writer in writers)
            send = link
            if type(link) is not RingWriter:
                outboxes.lanes.add(link)
                send = outboxes.link_to(end.peer, link)
            self._mailbox.attach_lane(end.peer, end.pool, end.seed, send, reader, carriers)

        with self._lock:
            if self._has_left or end.peer in self._gone:
                return False
            self._lanes[end.peer] = _Attached(lane, writers)
            self._post(attach)
        return True

    def on_members(self, number: int, enabled: Sequence[int]) -> None:
        """On the scheduler's thread. The answer follows the news of all that it chose before."""
        self._mailbox.enable(tuple(enabled))
        self._mailbox.notice(DRIVER, msgpack.packb((number, self._process)))

    # On the reactor's thread.

    def start(self, peer: int, reactor: Reactor, on_cut_off: Callable[..., None]) -> None:
        if not self._has_left and peer in self._lanes and peer not in self._gone:
            self._lanes[peer].lane.start(reactor, on_cut_off)

    def on_gone(self, reactor: Reactor, member: int, why: str, is_dead: bool) -> None:
        with self._lock:
            self._gone.add(member)
            attached = self._lanes.get(member)

        def detach() -> None:
            self._mailbox.detach(member, current_host().death_error(why, ""))
            if attached is not None:
                self._edges.outboxes.forget(member, attached.writers)
                reactor.call_soon(partial(self._close, member, is_dead))

        if attached is not None:
            attached.lane.mesh.stop_sending()
        self._post(detach)

    def _close(self, peer: int, is_dead: bool) -> None:
        self._had_sent_references = self.has_sent_references
        if (attached := self._lanes.pop(peer, None)) is not None:
            attached.lane.close(is_dead)

    def tidy(self) -> None:
        for attached in self._lanes.copy().values():
            attached.lane.mesh.tidy()

    def leave(self, dead: Sequence[int]) -> None:
        with self._lock:
            self._has_left = True
        for peer, attached in self._lanes.items():
            attached.lane.leave(peer in dead)

    def close(self) -> None:
        """After `leave`, once the scheduler's thread is done with the graph."""
        for peer in list(self._lanes):
            self._close(peer, False)
