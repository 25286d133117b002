"""The links between the members that share a host.

Each writes one arena. Its ring 0 carries nothing, and is shut when the member leaves in good
order. Then come the lanes to each of the others. Each member alone holds one liveness pipe.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from ..._native._core import CLOSED, Arena, RingClosed, create_arena
from ...control.descriptors import Descriptor, new_eventfd
from ...control.group import Rendezvous
from ...control.monitor import PeerMonitor, liveness_pipe
from ...control.reactor import Reactor
from ..host.group import HostGroup
from ..host.links import DIED, LANES, Arenas, Link, direct_slots, state_of

__all__ = ["SharedMemory"]

_LEAVING_RING = 0
#: Members are at most one round apart, which leaves room to say that a call was given up.
_COLLECTIVE_SLOTS = 4


class SharedMemory:
    """`ranks` are this host's, in the order in which `rendezvous` numbers them."""

    def __init__(self, group: HostGroup, ranks: Sequence[int], rendezvous: Rendezvous) -> None:
        self._group, self._ranks = group, ranks
        self._stop_watching: Callable[[], None] = lambda: None
        own, size = rendezvous.rank, rendezvous.size
        with ExitStack() as given, ExitStack() as on_error:
            common, held = _provision(size, given) if rendezvous.is_leader else ([], [])
            descriptors = rendezvous.share(lambda member: [*common, held[member]])
            for descriptor in descriptors:
                given.callback(descriptor.close)

            def keep(descriptor: Descriptor) -> Descriptor:
                return on_error.enter_context(
                    closing(Descriptor.opened(os.dup, descriptor.fileno()))
                )

            others = [member for member in range(size) if member != own]
            self._held = keep(descriptors[-1])
            self._unwatched = {member: keep(descriptors[2 * size + member]) for member in others}
            self._arenas = Arenas(own, descriptors[: 2 * size])
            on_error.pop_all()
        arenas = self._arenas.by_writer

        def ring(writer: int, reader: int, lane: int) -> tuple[Arena, int]:
            return arenas[writer], len(LANES) * ((reader - writer) % size) - 1 + lane

        self.links = {
            ranks[peer]: [
                Link(ranks[peer], ring(own, peer, lane), ring(peer, own, lane)) for lane in LANES
            ]
            for peer in others
        }

    def start(self, reactor: Reactor) -> None:
        monitor: PeerMonitor[int] = PeerMonitor(reactor)
        self._stop_watching = partial(reactor.call_soon, monitor.close)
        reactor.call_soon(partial(self._watch, monitor))

    def _watch(self, monitor: PeerMonitor[int]) -> None:
        with suppress(KeyError):  # none is left; `leave` may take some too
            while True:
                member, pipe = self._unwatched.popitem()
                monitor.watch(self._ranks[member], pipe, self._on_hang_up)

    def trim(self) -> None:
        self._arenas.trim()

    def leave(self) -> None:
        self._arenas.own.shut(_LEAVING_RING, CLOSED)
        self._arenas.leave()
        self._held.close()  # after leaving, or the others would free the values held here
        with suppress(KeyError):
            while True:
                self._unwatched.popitem()[1].close()
        self._stop_watching()

    def _on_hang_up(self, rank: int) -> None:
        member, arenas = self._ranks.index(rank), self._arenas.by_writer
        with suppress(RingClosed):  # this member has left too
            if not arenas[member].state(_LEAVING_RING):
                self._group.lose(state_of(rank, DIED))
        for writer, arena in enumerate(arenas):
            arena.mark_dead((member - writer) % len(arenas))


def _provision(size: int, stack: ExitStack) -> tuple[list[Descriptor], list[Descriptor]]:
    """What all members get, and the end of a pipe for each to hold. They close with `stack`."""

    def own(descriptor: Descriptor) -> Descriptor:
        return stack.enter_context(closing(descriptor))

    slots = (direct_slots(size), _COLLECTIVE_SLOTS)
    rings = ((1, (1,)), *((count, (member,)) for member in range(1, size) for count in slots))
    arenas = [own(Descriptor.opened(create_arena, size, rings)) for _ in range(size)]
    notifiers = [own(new_eventfd()) for _ in range(size)]
    watched, held = zip(*([*map(own, liveness_pipe())] for _ in range(size)), strict=True)
    return [*arenas, *notifiers, *watched], list(held)
