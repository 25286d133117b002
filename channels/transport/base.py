"""The channel behind one edge, as a runtime sees it.

Every edge has a ring, which carries its order, its back-pressure and its errors. A transport
decides what goes in the ring's messages and how the rest of a value travels: it subclasses
these classes, and its `ChannelType` creates them.

Either end can be polled without blocking, whether its peers are on this host or another. When a
call says "not now", wait for the end's `sources` with `_core.wait`, and ask again.
"""

from collections.abc import Callable
from typing import Any

from .._native._core import RingReader, RingWriter, wait
from ..codec import Encoder, Message, decode
from ..codec.delivery import Delivery
from .shm.mesh import Mesh, Route
from .tcp.writer import TcpWriter


class EdgeWriter:
    #: Of the last value that was packed, those that its message leaves out.
    bytes_beside = 0

    def __init__(self, ring: RingWriter, encoder: Encoder) -> None:
        self.ring = ring
        self._tcp = ring if isinstance(ring, TcpWriter) else None
        self._encoder = encoder
        #: Makes the message for a value or a Failure.
        self.pack: Callable[[Any], Message] = encoder.encode

    @property
    def is_plain(self) -> bool:
        """Whether a small value's pickle can go straight on the ring, without `pack`."""
        is_stock = getattr(self.pack, "__func__", None) is Encoder.encode
        return is_stock and type(self) is EdgeWriter and type(self.ring) is RingWriter

    @property
    def sources(self) -> tuple[Any, ...]:
        """What to wait for after `poll`, `try_send` or `flush` has returned False."""
        return (self.ring,) if self._tcp is None else self._tcp.sources

    def poll(self) -> bool:
        """Whether `try_send` would take a message."""
        return wait((self.ring,), 0) is not None if self._tcp is None else self._tcp.poll()

    def try_send(self, message: Message) -> bool:
        """Take the message if there is room. Its memory must not change until `flush` is true."""
        if self._tcp is None:
            return self.poll() and self.ring.send(message, 0)
        return self._tcp.try_send(message)

    def flush(self) -> bool:
        """Go on writing what was taken, and return whether it has all gone."""
        return self._tcp is None or self._tcp.flush()

    def withdraw(self, message: Message) -> None:
        """Undo `pack` for a message that will not be sent."""
        self._encoder.withdraw(message)

    @property
    def has_sent_references(self) -> bool:
        return self._encoder.registered


class EdgeReader:
    def __init__(self, ring: RingReader) -> None:
        self.ring = ring
        #: Gives the value or the Failure that a message stands for.
        self.unpack: Callable[[Message], Any] = decode

    @property
    def sources(self) -> tuple[Any, ...]:
        """Messages from another host come through a ring too."""
        return (self.ring,)

    def poll(self) -> bool:
        """Whether `try_receive` would give a message, or raise because the edge is shut."""
        return wait(self.sources, 0) is not None

    def try_receive(self) -> Message | None:
        return self.ring.receive(0)


class EdgeChannel:
    """An edge whose values travel wholly through shared memory. Each end is opened once."""

    def __init__(self, route: Route, mesh: Mesh, device: str = "default") -> None:
        self.route = route
        self.mesh = mesh
        self._device = device

    def open_encoder(self) -> Encoder:
        return Encoder(len(self.route.readers), self.mesh.namespace, Delivery(self._device))

    def open_writer(self) -> EdgeWriter:
        return EdgeWriter(self.mesh.ring_writer(self.route), self.open_encoder())

    def open_reader(self) -> EdgeReader:
        return EdgeReader(self.mesh.ring_reader(self.route))
