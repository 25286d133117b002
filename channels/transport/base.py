"""The channel behind one edge, as a runtime sees it.

Every edge has a ring, which carries its order, its back-pressure and its errors. A transport
decides what goes in the ring's messages and how the rest of a value travels: it subclasses
these classes, and its `ChannelType` creates them.
"""

from collections.abc import Callable
from typing import Any

from .._native._core import RingReader, RingWriter
from ..codec import Encoder, Message, decode
from ..codec.delivery import Delivery
from .shm.mesh import Mesh, Route


class EdgeWriter:
    def __init__(self, ring: RingWriter, encoder: Encoder) -> None:
        self.ring = ring
        self._encoder = encoder
        #: Makes the message for a value or a Failure.
        self.pack: Callable[[Any], Message] = encoder.encode

    @property
    def is_plain(self) -> bool:
        """Whether a small value's pickle can go straight on the ring, without `pack`."""
        is_stock = getattr(self.pack, "__func__", None) is Encoder.encode
        return is_stock and type(self) is EdgeWriter and type(self.ring) is RingWriter

    def withdraw(self, message: Message) -> None:
        """Undo `pack` for a message that will not be sent."""
        self._encoder.withdraw(message)

    def close(self) -> None:
        self._encoder.expire()


class EdgeReader:
    def __init__(self, ring: RingReader) -> None:
        self.ring = ring
        #: Gives the value or the Failure that a message stands for.
        self.unpack: Callable[[Message], Any] = decode


class EdgeChannel:
    """An edge whose values travel wholly through shared memory. Each end is opened once."""

    def __init__(self, route: Route, mesh: Mesh, device: str = "default") -> None:
        self.route = route
        self.mesh = mesh
        self._device = device

    def open_writer(self) -> EdgeWriter:
        encoder = Encoder(len(self.route.readers), self.mesh.namespace, Delivery(self._device))
        return EdgeWriter(self.mesh.ring_writer(self.route), encoder)

    def open_reader(self) -> EdgeReader:
        return EdgeReader(self.mesh.ring_reader(self.route))
