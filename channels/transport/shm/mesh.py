"""The shared memory of a group of processes, called parties, that are joined by routes.

Each party has one notifier, and one arena for all the routes that it writes. One party provisions
them and hands each of the others its `Share`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ..._native._core import (
    Arena,
    Notifier,
    RingReader,
    RingWriter,
    Subscription,
    create_arena,
)
from ...codec import Fetchable, release_dropped
from ...control.descriptors import Descriptor, new_eventfd
from . import memory

#: The notifier that writers signal when the driver has let their ring fill up, or when they have
#: sent it references.
_ALARM = -1


def relay_of(party: int) -> int:
    """The party as which a process publishes what reaches it from other hosts."""
    return -2 - party


@dataclass(frozen=True)
class Route:
    """One writer's queue to its readers."""

    id: int
    writer: int
    readers: tuple[int, ...]
    capacity: int = memory.DEFAULT_CAPACITY
    queued_bytes: int = memory.QUEUED_BYTES
    #: Idle memory that the writer keeps for this route, rather than return it.
    keep_bytes: int = 0
    #: The readers that are on other hosts than the writer, host by host.
    remote: tuple[tuple[int, ...], ...] = ()
    #: Whether a Failure can replace a message that only some hosts have no memory for.
    tolerates_loss: bool = True


@dataclass
class Share:
    """What one party needs. Its descriptors are its arenas', then its notifiers', in these
    orders."""

    party: int
    driver: int
    namespace: str
    arenas: dict[int, tuple[int, ...]] = field(default_factory=dict)  # writer -> members
    notifiers: dict[int, None] = field(default_factory=dict)
    rings: dict[int, int] = field(default_factory=dict)  # route -> index in its arena

    @property
    def descriptor_count(self) -> int:
        return len(self.arenas) + len(self.notifiers)


def provision(
    routes: Iterable[Route], driver: int, namespace: str, on_error: ExitStack
) -> dict[int, tuple[Share, list[Descriptor]]]:
    """Allocate everything. A descriptor closes once no party's list has it, or with `on_error`:
    an exception's traceback would keep it open."""
    by_writer = defaultdict(list)
    for route in routes:
        by_writer[route.writer].append(route)
    shares: dict[int, Share] = {}
    memfds = {}
    for writer, own in by_writer.items():
        members = tuple(dict.fromkeys([writer, *(party for r in own for party in r.readers)]))
        index = {party: member for member, party in enumerate(members)}
        rings = tuple((r.capacity, tuple(index[party] for party in r.readers)) for r in own)
        memfds[writer] = Descriptor.opened(create_arena, len(members), rings)
        on_error.callback(memfds[writer].close)
        for party in members:
            share = shares.setdefault(party, Share(party, driver, namespace))
            share.arenas[writer] = members
            share.notifiers.update(dict.fromkeys(members if party == writer else (party, writer)))
        if driver in members[1:]:
            shares[writer].notifiers[_ALARM] = shares[driver].notifiers[_ALARM] = None
        for ring, route in enumerate(own):
            for party in (writer, *route.readers):
                shares[party].rings[route.id] = ring
    notifiers = {}
    for party in (*shares, _ALARM):
        notifiers[party] = new_eventfd()
        on_error.callback(notifiers[party].close)
    return {
        party: (
            share,
            [*map(memfds.__getitem__, share.arenas), *map(notifiers.__getitem__, share.notifiers)],
        )
        for party, share in shares.items()
    }


class Mesh:
    """One party's attachment to its share."""

    def __init__(
        self,
        share: Share,
        descriptors: Sequence[Descriptor],
        home: "Mesh | None" = None,
        may_be_home: bool = False,
    ) -> None:
        """With a `home`, this party sleeps on the notifier and the alarm that it has there, and
        they include those of this mesh. So one wait covers meshes that come and go."""
        self.party = share.party
        self.namespace = share.namespace
        self._share = share
        #: This party's `Accelerator`, if it has edges that stay on a device.
        self.accelerator: Any = None
        self._keep_bytes = 0
        self._arenas: dict[int, Arena] = {}
        self._notifiers: dict[int, Notifier] = {}
        #: The home's notifiers, each with the one here that it includes.
        self._included: dict[Notifier, Notifier] = {}
        try:
            self._attach([descriptor.fileno() for descriptor in descriptors], home, may_be_home)
        except BaseException:
            self.leave()
            raise
        self.notifier = self._notifiers[share.party]

    def _attach(self, fds: list[int], home: "Mesh | None", may_be_home: bool) -> None:
        share = self._share
        own = (self.party, _ALARM) if self.party == share.driver else (self.party,)
        for party, fd in zip(share.notifiers, fds[len(share.arenas) :], strict=True):
            notifier = self._notifiers[party] = Notifier(fd, may_be_home and party in own)
            if home is not None and party in own:
                outer = home.alarm if party == _ALARM else home.notifier
                outer.include(notifier)
                self._included[outer], self._notifiers[party] = notifier, outer
        for (writer, members), fd in zip(share.arenas.items(), fds, strict=False):
            notifiers = tuple(map(self._notifiers.get, members))
            self._arenas[writer] = Arena(fd, members.index(self.party), notifiers, memory.admit)

    @property
    def own_arena(self) -> Arena | None:
        return self._arenas.get(self.party)

    def ring_writer(self, route: Route) -> RingWriter:
        arena, ring = self._arenas[self.party], self._share.rings[route.id]
        self._keep_bytes += route.keep_bytes
        if self._share.driver not in route.readers:
            return RingWriter(arena, ring, route.queued_bytes)
        driver = route.readers.index(self._share.driver)
        return RingWriter(arena, ring, route.queued_bytes, self._notifiers[_ALARM], driver)

    def ring_reader(self, route: Route, tracked: type[list[Any]] = Fetchable) -> RingReader:
        first = next((readers[0] for readers in route.remote if self.party in readers), None)
        writer = route.writer if first is None else relay_of(first)
        return RingReader(self._arenas[writer], self._share.rings[route.id], tracked)

    @property
    def alarm(self) -> Notifier:
        return self._notifiers[_ALARM]

    def subscribe_to_alarm(self) -> Subscription:
        return self.alarm.subscribe()

    def tidy(self) -> None:
        if self.party in self._arenas:
            self._arenas[self.party].trim(memory.IDLE_SECONDS, min(self._keep_bytes, 2**60))
        release_dropped()

    def mark_dead(self, party: int) -> None:
        for writer, arena in self._arenas.items():
            members = self._share.arenas[writer]
            for member in (party, relay_of(party)) if party != self.party else ():
                if member in members:
                    arena.mark_dead(members.index(member))

    def stop_sending(self) -> None:
        """Release a writer that waits for a peer on another host. What has come stays readable."""

    def leave(self) -> None:
        """Fail this party's waiters, and free all but the values that it still holds."""
        for arena in self._arenas.values():
            arena.leave()
        for notifier in self._notifiers.values():
            if (inner := self._included.get(notifier)) is not None:
                notifier.exclude(inner)
            (inner or notifier).close()

    def close(self) -> None:
        """After `leave`, once no end is in use. Shared memory has nothing more to give up."""
