"""How the members of a collective tell each other what they bring. A vote is a VOTE header
(codec/wire.py) or a Failure, and may have elements as a second frame."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import msgpack

from ...channels.codec import Failure, Message, wire
from ...channels.communicators import ndarrays
from ...channels.shm.mesh import Mesh, Route

#: The library of an array, and whether it is on the host.
Home: TypeAlias = tuple[str, bool]
Shape: TypeAlias = tuple[int, ...]


@lru_cache(maxsize=1024)
def vote_for(brought: tuple[tuple[Any, Shape], ...], home: Home | None = None) -> bytes:
    layout = [(ndarrays.dtype_name(dtype), tuple(shape)) for dtype, shape in brought]
    return bytes([wire.VOTE, *msgpack.packb((layout, home))])


def header_of(vote: Message) -> Any:
    return vote if type(vote) is bytes else vote[0]


class Ballot:
    """The votes of one group. Its collectives come in one order everywhere, so they share it."""

    def __init__(self, routes: Sequence[Route], mesh: Mesh) -> None:
        self.party = mesh.party
        self.members = [route.writer for route in routes] or [mesh.party]
        self._own = [mesh.ring_writer(route) for route in routes if route.writer == mesh.party]
        self._readers: list[Any] = [
            None if route.writer == mesh.party else mesh.ring_reader(route) for route in routes
        ] or [None]

    def exchange(self, vote: Message, label: str) -> list[Any]:
        """Every member's, in order."""
        for ring in self._own:
            try:
                ring.send(vote)
            except MemoryError:
                vote = Failure.brief(label).message
                ring.send(vote)
        return [vote if ring is None else ring.receive() for ring in self._readers]
