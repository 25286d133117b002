"""The public TcpChannel. It is a Channel whose seats are joined by sockets."""

from typing import Any

from ..control import sockets
from ..platform import current_host
from ..transport.shm.mesh import Route
from ..types import ChannelType
from . import tcp_endpoints as seats
from .channel import Channel
from .endpoints import CreatorSeat, Seat
from .links import TcpOrigin
from .tcp_creator import TcpCreator


class TcpChannel(Channel):
    """A Channel whose processes may be on different hosts. Its traffic is not encrypted.

    The creator listens on `address`, which defaults to this host's. Each reader listens too,
    until the writer has called it: on `address` if it is on the creator's host, else on its own
    host's. All ports come from `port_range`. A host that is silent for `peer_timeout` seconds
    breaks the channel, and a process that is only paused does not.

    A value is sent after `write` has returned. So the writer's `close` waits until all have
    arrived, and a writer that exits without closing may lose those that had not.
    """

    _origin: TcpOrigin

    def __init__(
        self,
        num_readers: int = 1,
        typ: ChannelType | None = None,
        *,
        address: str | None = None,
        port_range: Any = None,
        peer_timeout: float = sockets.DEFAULT_PEER_TIMEOUT,
    ) -> None:
        self._settings = (
            current_host().address() if address is None else _check_address(address),
            None if port_range is None else sockets.check_port_range(port_range),
            sockets.check_peer_timeout(peer_timeout),
        )
        super().__init__(num_readers, typ)

    def _create(self, route: Route) -> CreatorSeat:
        return TcpCreator(self, route, *self._settings)

    def _take_seat(self, role: str) -> Seat:
        return seats.take_seat(role, self, self._origin)

    def _ask_creator_to_close(self) -> None:
        seats.ask_creator(self._origin, "close")[0].close()

    @staticmethod
    def _class_on_arrival() -> type[Channel]:
        return TcpChannel

    def __repr__(self) -> str:
        origin = self._origin
        return f"TcpChannel(num_readers={len(origin.route.readers)}, at {origin.endpoint})"


def _check_address(address: object) -> str:
    if not isinstance(address, str):
        raise TypeError(f"address must be a host name or an IP address, not {address!r}")
    name = address.strip().strip("[]")
    if not name.strip("0.:*"):
        raise ValueError(f"address must be one that others can dial, not the wildcard {address!r}")
    return name
