"""Opens a party's Mailbox from its plan. The driver and the actors each say how their edges end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...channels._native._core import WANTS_ROUTE, Mailbox, RingWriter
from ...channels.codec import Message, decode
from ...channels.codec.copies import decode_copy
from ...channels.transport.base import EdgeChannel
from ...channels.transport.shm.mesh import Mesh
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Dataflow, Edge, MailboxPlan
from ..compiler.plan import ChannelPlan


class EdgeEnd(NamedTuple):
    """`Mailbox` in _core.pyi describes the fields."""

    inlines: bool = False
    announces: bool = True
    carrier: Any = None
    on_arrival: Callable[[Any], Any] | None = None


def is_stock(channel: EdgeChannel) -> bool:
    """Whether its messages are ordinary ones, which may as well go with their envelopes."""
    return type(channel) is EdgeChannel


def decoder_for(edge: Edge) -> Callable[[Message], Any]:
    """Each port that a message reaches gets a value of its own."""
    return decode_copy if edge.taps[1:] else decode


def size_of(message: Message) -> int:
    if type(message) is bytes:
        return len(message)
    frames: Any = message
    return sum(memoryview(frame).nbytes for frame in frames)


def detached(message: Message) -> Message:
    """It no longer shares memory with its value."""
    if isinstance(message, list):
        message[:] = map(bytes, message)  # in place, as its class tells whether it has references
    return message


class Identity(NamedTuple):
    """Whose mailbox it is."""

    dataflow: Dataflow
    party: int
    process: int

    @property
    def pools(self) -> tuple[Any, ...]:
        """As the mailbox takes them."""
        pools = self.dataflow.pools
        own = self.dataflow.pool_of(self.party)
        role = 0 if own is None else 1 + own.takes_items
        awaited = self.dataflow.awaited
        rows = tuple(
            (one.party, one.limit, one.is_keyed, one.party in awaited, one.chooser == self.party)
            for one in pools
        )
        return ((self.process, self.party, role, rows),) if pools else ()


def open_peers(
    plan: MailboxPlan,
    channels: Mapping[int, ChannelPlan] | Sequence[ChannelPlan],
    mesh: Mesh,
    link_to: Callable[[int, Any], Any],
    roles: Mapping[int, tuple[bool, bool, bool]],
) -> list[tuple[Any, ...]]:
    """`link_to` gets a party and a writer that is no ring, and returns a function to send with.
    `roles` says of a party whether it has blocks, whether results wait for it, and whether it
    hears of each execution's end."""
    peers = []
    for link in plan.links:
        writer = None if link.outgoing is None else mesh.ring_writer(channels[link.outgoing].route)
        if writer is not None and type(writer) is not RingWriter:
            writer = link_to(link.peer, writer)
        reader = None if link.incoming is None else mesh.ring_reader(channels[link.incoming].route)
        has_blocks, is_awaited, hears_of_ends = roles.get(link.peer, (False, False, False))
        peers.append((writer, reader, has_blocks, is_awaited, link.peer, hears_of_ends))
    return peers


def open_mailbox(
    plan: MailboxPlan,
    channels: Mapping[int, ChannelPlan] | Sequence[ChannelPlan],
    mesh: Mesh,
    peers: Sequence[tuple[Any, ...]],
    ends: Sequence[EdgeEnd],
    blocks: Sequence[tuple[Any, ...]],
    stream_buffer: tuple[int, int],
    identity: Identity,
) -> Mailbox:
    peer_of = {link.peer: number for number, link in enumerate(plan.links)}
    index_of = {pool.party: index for index, pool in enumerate(identity.dataflow.pools)}

    def parties_of(edge: Edge) -> Sequence[int]:
        if edge.channel is None or edge.far_party is not None:
            return ()
        route = channels[edge.channel].route
        return (route.writer,) if edge.taps else route.readers

    edges = tuple(
        (
            *(_number(edge.channel), _number(edge.block)),
            tuple(map(peer_of.__getitem__, parties_of(edge))),
            *(edge.taps, edge.is_stream, edge.is_back_edge),
            *end,
            *(_number(edge.far_party), edge.is_window, _number(edge.route_port)),
            -1 if edge.route_of is None else index_of[edge.route_of],
        )
        for edge, end in zip(plan.edges, ends, strict=True)
    )
    ports = tuple(
        (port.mode, WANTS_ROUTE if port.is_route else _number(port.wanted)) for port in plan.ports
    )
    alarm = mesh.alarm if identity.party == DRIVER else None
    layout = tuple(peers), edges, ports, tuple(blocks)
    return Mailbox(*layout, *stream_buffer, alarm, *identity.pools)


def _number(value: int | None) -> int:
    return -1 if value is None else value
