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
from .....channels.communicators.nccl.pending import PendingWork
from .....channels.control.reactor import Reactor
from .....channels.platform import current_host
from .....channels.transport.base import EdgeWriter
from ....compiler.flow import DRIVER
from ....compiler.mailbox import MailboxPlan
from ...lanes import Lane
from .edges import Edges
from .lane_devices import LaneDevices
from .lane_transfers import LaneTransfers
from .notices import Notices
from .reservations import Reservations

_Call = Callable[[], None]


@dataclass
class _Attached:
    lane: Lane
    writers: list[EdgeWriter]
    devices: LaneDevices | None
    is_detached: bool = False
    is_peer_dead: bool = False


class Lanes:
    def __init__(
        self,
        plan: MailboxPlan,
        process: int,
        mailbox: Mailbox,
        edges: Edges,
        notices: Notices,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`post` hands a call to the scheduler's thread."""
        self._plan, self._process, self._mailbox = plan, process, mailbox
        self._edges, self._notices, self._post = edges, notices, post
        self._lock = threading.Lock()
        #: By peer.
        self._lanes: dict[int, _Attached] = {}
        #: Of those that are attached and have a communicator. Only the scheduler's thread writes.
        self._transfers: dict[int, LaneTransfers] = {}
        #: Those of them that this replica's steps wait for.
        self.awaited: set[LaneTransfers] = set()
        #: The news of a death can come before the lane does.
        self._gone: set[int] = set()
        self._enabled: tuple[int, ...] = ()
        self._has_left = self._had_sent_references = self._is_replica = False

    @property
    def has_sent_references(self) -> bool:
        writers = (writer for one in self._lanes.copy().values() for writer in one.writers)
        return self._had_sent_references or any(one.has_sent_references for one in writers)

    @property
    def reservations(self) -> list[Reservations]:
        return [one.reservations for one in self._transfers.copy().values()]

    def _devices(self) -> list[LaneDevices]:
        return [one.devices for one in self._lanes.copy().values() if one.devices]

    @property
    def pending(self) -> list[PendingWork]:
        return [pending for one in self._devices() for pending in one.pending]

    @property
    def holds_devices(self) -> bool:
        """Whether any lane has a communicator, or IPC mappings, that it has not given up."""
        return not all(one.is_destroyed for one in self._devices())

    def is_ready(self, peer: int) -> bool | None:
        attached = self._lanes.get(peer)
        return None if attached is None or attached.devices is None else attached.devices.is_ready()

    def _open_carriers(
        self, lane: Lane, transfers: LaneTransfers | None = None
    ) -> tuple[tuple[Any, ...], list[EdgeWriter]]:
        carriers, writers, channels = [], [], lane.end.plan.channels
        for number, edge in enumerate(self._plan.edges):
            if edge.channel is not None and edge.channel in channels:
                plan = channels[edge.channel]
                end, writer = self._edges.open(number, edge, plan, lane.mesh, transfers)
                carriers.append((number, *end, writer and writer.pack))
                writers += [writer] if writer else []
        return tuple(carriers), writers

    def attach_home(self, lane: Lane) -> list[EdgeWriter]:
        """A replica's lane to the driver, before the scheduler has it. The caller closes it."""
        carriers, writers = self._open_carriers(lane)
        self._is_replica = True
        self._mailbox.attach_lane(DRIVER, 0, 0, None, None, carriers)
        return writers

    def add(self, lane: Lane, devices: LaneDevices | None) -> bool:
        """On any thread. Returns False if its peer has gone, or this actor."""
        end, outboxes = lane.end, self._edges.outboxes
        transfers = None
        if devices is not None and end.plan.group is not None:
            parts = self._process, self._mailbox, self._notices, self._post, self.awaited
            transfers = LaneTransfers(lane, devices, self._is_replica, *parts)
        carriers, writers = self._open_carriers(lane, transfers)
        link, reader = lane.open_link()

        def attach() -> None:
            outboxes.lanes.update(writer.ring for writer in writers)
            send = link
            if type(link) is not RingWriter:
                outboxes.lanes.add(link)
                send = outboxes.link_to(end.peer, link)
            self._mailbox.attach_lane(end.peer, end.pool, end.seed, send, reader, carriers)
            if transfers is not None:
                self._transfers[end.peer] = transfers

        with self._lock:
            if self._has_left or end.peer in self._gone:
                return False
            self._lanes[end.peer] = _Attached(lane, writers, devices)
            self._post(attach)
        return True

    def on_members(self, number: int, enabled: Sequence[int]) -> None:
        """On the scheduler's thread. The answer follows the news of all that it chose before."""
        self._enable(enabled)
        self._mailbox.notice(DRIVER, msgpack.packb((number, self._process)))

    def on_evicted(self, member: int) -> None:
        """On the scheduler's thread. `on_gone` may come after the next executions do."""
        with self._lock:
            self._gone.add(member)
        self._enable(self._enabled)

    def _enable(self, members: Sequence[int]) -> None:
        self._enabled = tuple(one for one in members if one not in self._gone)
        self._mailbox.enable(self._enabled)

    def on_transfer(self, peer: int, kind: str, *fields: Any) -> None:
        """On the scheduler's thread."""
        if (transfers := self._transfers.get(peer)) is not None:
            transfers.handlers[kind](*fields)

    def close_transfers(self) -> None:
        """On the scheduler's thread, once the mailbox is closed."""
        while self._transfers:
            self._transfers.popitem()[1].close()

    # On the reactor's thread. `on_progress` comes when a lane has given up something on its device.

    def start(self, peer: int, reactor: Reactor, on_cut_off: Callable[..., None]) -> None:
        if not self._has_left and peer in self._lanes and peer not in self._gone:
            self._lanes[peer].lane.start(reactor, on_cut_off)

    def on_gone(
        self, reactor: Reactor, on_progress: _Call, member: int, why: str, is_dead: bool
    ) -> None:
        with self._lock:
            self._gone.add(member)
            attached = self._lanes.get(member)

        def detach() -> None:
            self._mailbox.detach(member, current_host().death_error(why, ""))
            if (transfers := self._transfers.pop(member, None)) is not None:
                transfers.abandon()
            if attached is not None:
                self._edges.outboxes.forget(member, attached.writers)
                attached.is_detached = True
                reactor.call_soon(partial(self._close_if_unused, member))

        if attached is not None:
            attached.is_peer_dead = is_dead
            self._stop(reactor, on_progress, attached)
        self._post(detach)

    def _stop(self, reactor: Reactor, on_progress: _Call, attached: _Attached) -> None:
        def go_on() -> None:
            self._close_if_unused(attached.lane.end.peer)
            on_progress()

        if attached.devices is not None:
            attached.devices.stop(partial(reactor.call_soon, go_on))
        attached.lane.mesh.stop_sending()

    def _close_if_unused(self, peer: int) -> None:
        attached = self._lanes.get(peer)
        if attached is None or (attached.devices and not attached.devices.is_destroyed):
            return
        if attached.is_detached:
            self._close(peer)
        elif self._has_left:
            attached.lane.leave(attached.is_peer_dead)

    def _close(self, peer: int) -> None:
        self._had_sent_references = self.has_sent_references
        attached = self._lanes.pop(peer)
        attached.lane.close(attached.is_peer_dead)

    def tidy(self) -> None:
        for attached in self._lanes.copy().values():
            attached.lane.mesh.tidy()
            if attached.devices is not None:
                attached.devices.tick()

    def leave(self, reactor: Reactor, on_progress: _Call, dead: Sequence[int]) -> None:
        """A lane with a communicator or IPC mappings stays until it has given those up."""
        with self._lock:
            self._has_left = True
        for peer, attached in list(self._lanes.items()):
            attached.is_peer_dead |= peer in dead
            self._stop(reactor, on_progress, attached)
            self._close_if_unused(peer)

    def close(self) -> None:
        """After `leave`, once the scheduler's thread is done with the graph."""
        for peer in list(self._lanes):
            self._close(peer)
