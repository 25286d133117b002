"""A party's attachment to a mesh that spans hosts. Its routes have the same ends as on one host."""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..._native._core import RingClosed, RingReader, RingWriter
from ...codec import Message
from ...control.descriptors import Descriptor, naming_limits, not_inherited
from ...control.reactor import Reactor
from ..shm.mesh import Mesh, Route
from . import records
from .host_setup import EndpointSpec
from .receiver import Inlet, Landing
from .relay import Relay
from .sender import Outlet
from .wiring import CONTROL, DATA, KEEPALIVE, local_route, remote_route


def attach(spec: EndpointSpec, descriptors: Sequence[Descriptor], routes: Iterable[Route]) -> Mesh:
    is_local = not spec.keys
    return Mesh(spec.share, descriptors) if is_local else NetworkMesh(spec, descriptors, routes)


def _ignore(*_: object) -> None:
    pass


class NetworkMesh(Mesh):
    """`routes` has at least those that this party writes or reads."""

    def __init__(
        self, spec: EndpointSpec, descriptors: Sequence[Descriptor], routes: Iterable[Route]
    ) -> None:
        own = spec.share.descriptor_count
        ends = own + (spec.relay.descriptor_count if spec.relay else 0)
        self._relay: Mesh | None = None
        self._unstarted: Relay | None = None
        self._lock = threading.Lock()
        self._has_left = threading.Event()
        self._data: set[socket.socket] = set()
        self._threads_own: set[socket.socket] = set()
        self._outlets: dict[int, Outlet] = {}
        self._incoming: dict[int, socket.socket] = {}
        #: By the party at the other end. Whoever takes one out closes it.
        self.controls: dict[int, socket.socket] = {}
        #: By the pair of hosts.
        self._keepalives: dict[tuple[int, int], socket.socket] = {}
        self._reactor: Reactor | None = None
        self._crossing = [route for route in routes if route.remote]
        self._on_break: Callable[[int, Exception], None] = _ignore
        super().__init__(spec.share, descriptors[:own])
        try:
            if spec.relay is not None:
                self._relay = Mesh(spec.relay, descriptors[own:ends])
            for (kind, one, other), descriptor in zip(spec.keys, descriptors[ends:], strict=True):
                self._adopt(kind, one, other, descriptor)
            if self._incoming:  # now, so that a lack of descriptors fails the compile
                self._unstarted = Relay(self._inlets(), self._report)
                self.waits_in_core = False
        except BaseException:
            self.leave()
            self.close()
            raise

    def _adopt(self, kind: str, one: int, other: int, descriptor: Descriptor) -> None:
        sock = not_inherited(socket.socket())  # first, as Ctrl-C would leak a bare duplicate
        os.dup2(descriptor.fileno(), sock.fileno(), inheritable=False)
        peer = other if one == self.party else one
        if kind == CONTROL:
            self.controls[peer] = sock
        elif kind == KEEPALIVE:
            self._keepalives[one, other] = sock
        elif kind == DATA:
            self._data.add(sock)
            if one == self.party:
                self._outlets[peer] = Outlet(sock)
            else:
                self._incoming[peer] = sock

    def start(
        self,
        reactor: Reactor,
        on_break: Callable[[int, Exception], None],
        on_host_lost: Callable[[tuple[int, int]], None],
    ) -> None:
        """On the reactor's thread, as `close` must then be, and `on_host_lost` is. `on_break` is
        called on any thread, with the peer of a data connection that has ended."""
        self._reactor, self._on_break = reactor, on_break
        for pair, keepalive in self._keepalives.items():
            # With no events asked for, only a break is reported, and not an orderly close.
            reactor.watch(keepalive, partial(self._on_keepalive, pair, on_host_lost), events=0)
        try:
            if (relay := self._unstarted) is not None:
                self._start_thread("relay", relay.serve, self._incoming)
                self.wait, self._unstarted = relay.wait, None
            if self.party == self._share.driver:
                self._start_forwarder()
        except Exception as error:
            self._report(next(iter(self._incoming or self._outlets)), error)

    def _on_keepalive(
        self, pair: tuple[int, int], report: Callable[[tuple[int, int]], None]
    ) -> None:
        self._drop_keepalive(pair)
        report(pair)

    def _drop_keepalive(self, pair: tuple[int, int]) -> None:
        keepalive = self._keepalives.pop(pair)
        if self._reactor is not None:
            self._reactor.unwatch(keepalive)
        keepalive.close()

    def _inlets(self) -> dict[int, Inlet]:
        assert self._relay is not None
        landings: dict[int, dict[int, Landing]] = defaultdict(dict)
        for route in self._crossing:
            for readers in route.remote:
                if readers[0] == self.party:
                    ring = self._relay.ring_writer(remote_route(route, readers))
                    landings[route.writer][route.id] = Landing(
                        route.id, ring, route.capacity, route.tolerates_loss, len(readers)
                    )
        return {peer: Inlet(sock, landings[peer]) for peer, sock in self._incoming.items()}

    def _start_forwarder(self) -> None:
        assert self._relay is not None
        jobs = []
        for route in self._crossing:
            if route.writer == self.party:
                ring = self._relay.ring_reader(local_route(route, self.party), records.Tracked)
                jobs.append((route.id, ring, self._outlets_for(route)))
        self._start_thread("forwarder", partial(self._forward, jobs), self._sockets_out())

    def _forward(self, jobs: list[tuple[int, RingReader, dict[int, Outlet]]]) -> None:
        """A commit puts one message on every route. They go out together, and commit by commit,
        so that waiting for one route's window never keeps an earlier message back."""
        peer = next(iter(self._outlets))
        try:
            while True:
                for route, ring, outlets in jobs:
                    message: Any = ring.receive()
                    for peer, outlet in outlets.items():  # noqa: B007
                        outlet.queue(route, message)
                del message
                for peer, outlet in self._outlets.items():  # noqa: B007
                    outlet.flush()
        except RingClosed:
            pass
        except (OSError, ValueError, MemoryError) as error:
            self._report(peer, error)
        finally:
            for outlet in self._outlets.values():
                outlet.discard()

    def _sockets_out(self) -> dict[int, socket.socket]:
        return {peer: outlet.socket for peer, outlet in self._outlets.items()}

    def _start_thread(
        self, job: str, serve: Callable[[], None], sockets: dict[int, socket.socket]
    ) -> None:
        """The thread closes its sockets, once nothing can be blocked on them."""

        def run() -> None:
            try:
                with naming_limits():
                    serve()
            except BaseException as error:
                self._report(next(iter(sockets)), RuntimeError(f"its {job} failed: {error!r}"))
            self._has_left.wait()  # or the peer would blame us for a break that we only saw
            self._close(sockets.values())

        threading.Thread(target=run, name=f"tensorwire-{job}", daemon=True).start()
        self._threads_own.update(sockets.values())

    def _report(self, peer: int, error: Exception) -> None:
        if not self._has_left.is_set():
            self._on_break(peer, error)

    def _outlets_for(self, route: Route) -> dict[int, Outlet]:
        outlets = {readers[0]: self._outlets[readers[0]] for readers in route.remote}
        for outlet in outlets.values():
            outlet.add_route(route.id, route.capacity)
        return outlets

    def ring_writer(self, route: Route) -> Any:
        local = local_route(route, self._share.driver)
        ring = super().ring_writer(local) if local.readers else None
        if not route.remote or self.party == self._share.driver:
            return ring
        return _Fanout(route.id, ring, self._outlets_for(route), self._wait_out_break)

    def _wait_out_break(self, peer: int, error: Exception) -> None:
        """The driver finds the cause, and then stops everyone."""
        self._report(peer, error)
        self._has_left.wait()

    def tidy(self) -> None:
        if self._relay is not None:
            self._relay.tidy()
        super().tidy()

    def mark_dead(self, party: int) -> None:
        super().mark_dead(party)
        if self._relay is not None and party != self.party:
            self._relay.mark_dead(party)

    def leave(self) -> None:
        self._has_left.set()
        super().leave()
        if self._relay is not None:
            self._relay.leave()
        with self._lock:
            for sock in self._data:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._unstarted is not None:
            self._unstarted.close()
            self._unstarted = None
        self._close(self._data - self._threads_own)
        self._on_break = _ignore
        while self.controls:
            self.controls.popitem()[1].close()
        for pair in list(self._keepalives):
            self._drop_keepalive(pair)

    def _close(self, sockets: Iterable[socket.socket]) -> None:
        with self._lock:
            for sock in sockets:
                sock.close()


class _Fanout:
    """Sends as a ring's writer does: to this host's readers, and once to each other host."""

    def __init__(
        self,
        route: int,
        ring: RingWriter | None,
        outlets: dict[int, Outlet],
        on_break: Callable[[int, Exception], None],
    ) -> None:
        self._route = route
        self._ring = ring
        self._outlets = outlets
        self._on_break = on_break

    def send(self, message: Message) -> bool:
        if self._ring is not None:
            self._ring.send(message)  # first, as it alone can fail and leave the route usable
        for peer, outlet in self._outlets.items():
            try:
                outlet.queue(self._route, message)
                outlet.flush()
            except Exception as error:
                self._on_break(peer, error)
                raise RingClosed from None
        return True
