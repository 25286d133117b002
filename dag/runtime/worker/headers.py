"""How the members of a collective tell each other what they bring. A vote is a VOTE header
(codec/wire.py) or a Failure, and may have elements as a second frame."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import msgpack

from ....channels.codec import Failure, Message, wire
from ....channels.communicators import ndarrays
from ....channels.transport.shm.mesh import Mesh, Route
from ...compiler.plan import MAX_OPEN_BALLOT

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
    """The votes of one group. Its collectives come in one order everywhere, so they share it.

    `routes` has those that this member writes or reads. In a large group only the first member
    hears everyone, and it answers with nothing if they agree, and else with their headers.
    """

    def __init__(self, members: Sequence[int], routes: Sequence[Route], mesh: Mesh) -> None:
        self.party = mesh.party
        self.members = members
        self.is_open = len(members) <= MAX_OPEN_BALLOT
        self._own = [mesh.ring_writer(route) for route in routes if route.writer == mesh.party]
        self._readers: list[Any] = [
            None if route.writer == mesh.party else mesh.ring_reader(route) for route in routes
        ] or [None]

    def exchange(self, vote: Message, label: str) -> list[Any]:
        """Every member's, in order."""
        if self.is_open:
            return self._hear(self._cast(vote, label))
        if self.party == self.members[0]:
            headers = [bytes(header_of(other)) for other in self._hear(vote)]
            answer = msgpack.packb(headers) if len(set(headers)) > 1 else b""
            answer = header_of(self._cast(answer, label))
        else:
            vote = self._cast(vote, label)
            answer = bytes(header_of(self._readers[0].receive()))
        if not answer or answer[0] == wire.FAILURE:
            return [answer or vote] * len(self.members)
        return msgpack.unpackb(answer)  # type: ignore[no-any-return]

    def _cast(self, vote: Message, label: str) -> Message:
        """Returns what was sent."""
        for ring in self._own:
            try:
                ring.send(vote)
            except MemoryError:
                vote = Failure.brief(label).message
                ring.send(vote)
        return vote

    def _hear(self, own: Message) -> list[Any]:
        return [own if ring is None else ring.receive() for ring in self._readers]
