"""How the members of a collective tell each other what they bring. A header is a COLLECTIVE or
TREES message (codec/wire.py) or a Failure, and may have elements as a second frame."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import msgpack

from .....channels.codec import Failure, Message, wire
from .....channels.communicators import ndarrays
from .....channels.transport.shm.mesh import Mesh, Route
from ....compiler.plan import MAX_DIRECT_HEADERS

#: The library of an array, and whether it is on the host.
Home: TypeAlias = tuple[str, bool]
Shape: TypeAlias = tuple[int, ...]

_LATE_SECONDS = 0.005


@lru_cache(maxsize=1024)
def make_header(brought: tuple[tuple[Any, Shape], ...], home: Home | None = None) -> bytes:
    layout = [(ndarrays.dtype_name(dtype), tuple(shape)) for dtype, shape in brought]
    return bytes([wire.COLLECTIVE, *msgpack.packb((layout, home))])


def first_frame(header: Message) -> Any:
    return header if type(header) is bytes else header[0]


def first_failure(members: Sequence[int], frames: Sequence[bytes]) -> Failure | None:
    failed = [pair for pair in zip(members, frames, strict=True) if pair[1][0] == wire.FAILURE]
    return Failure(min(failed)[1]) if failed else None


class HeaderExchange:
    """The headers of one group. Its collectives come in one order everywhere, so they share it.

    `routes` has those that this member writes or reads. In a large group only the first member
    hears everyone, and it answers with nothing if they agree, and else with their headers.
    """

    def __init__(self, members: Sequence[int], routes: Sequence[Route], mesh: Mesh) -> None:
        self.party = mesh.party
        self.members = members
        self.is_direct = len(members) <= MAX_DIRECT_HEADERS
        self._own = [mesh.ring_writer(route) for route in routes if route.writer == mesh.party]
        self._readers: list[Any] = [
            None if route.writer == mesh.party else mesh.ring_reader(route) for route in routes
        ] or [None]

    def exchange(self, header: Message, label: str, on_late: Callable[[], bool]) -> list[Any]:
        """Every member's, in order. While one is late, it calls `on_late` until that is true."""
        if self.is_direct:
            return self._receive(self._send(header, label), self._readers, on_late)
        if self.party == self.members[0]:
            received = self._receive(header, self._readers, on_late)
            frames = [bytes(first_frame(other)) for other in received]
            answer = msgpack.packb(frames) if len(set(frames)) > 1 else b""
            answer = first_frame(self._send(answer, label))
        else:
            header = self._send(header, label)
            answer = bytes(first_frame(self._receive(header, self._readers[:1], on_late)[0]))
        if not answer or answer[0] == wire.FAILURE:
            return [answer or header] * len(self.members)
        return msgpack.unpackb(answer)  # type: ignore[no-any-return]

    def _send(self, header: Message, label: str) -> Message:
        """Returns what was sent."""
        for ring in self._own:
            try:
                ring.send(header)
            except MemoryError:
                header = Failure.brief(label).message
                ring.send(header)
        return header

    @staticmethod
    def _receive(own: Message, rings: list[Any], on_late: Callable[[], bool]) -> list[Any]:
        headers = []
        timeout: float | None = _LATE_SECONDS
        for ring in rings:
            while (header := own if ring is None else ring.receive(timeout)) is None:
                timeout = None if on_late() else timeout
            headers.append(header)
        return headers
