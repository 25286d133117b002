"""Opens a party's Mailbox from its plan. The driver and the actors each say how their edges end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...channels._native._core import Mailbox, RingWriter
from ...channels.codec import Message, decode
from ...channels.codec.copies import decode_copy
from ...channels.transport.base import EdgeChannel
from ...channels.transport.shm.mesh import Mesh
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Edge, MailboxPlan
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


def open_mailbox(
    plan: MailboxPlan,
    channels: Mapping[int, ChannelPlan] | Sequence[ChannelPlan],
    mesh: Mesh,
    ends: Sequence[EdgeEnd],
    blocks: Sequence[tuple[Any, ...]],
    stream_buffer: tuple[int, int],
    link_to: Callable[[int, Any], Any],
    roles: Mapping[int, tuple[bool, bool]],
) -> Mailbox:
    """`link_to` gets a peer's number and a writer that is no ring, and returns a function to send
    with. `roles` says of a party whether it has blocks, and whether results wait for it."""
    peer_of = {link.peer: number for number, link in enumerate(plan.links)}
    peers = []
    for number, link in enumerate(plan.links):
        writer = None if link.outgoing is None else mesh.ring_writer(channels[link.outgoing].route)
        if writer is not None and type(writer) is not RingWriter:
            writer = link_to(number, writer)
        reader = None if link.incoming is None else mesh.ring_reader(channels[link.incoming].route)
        peers.append((writer, reader, *roles.get(link.peer, (False, False))))

    def parties_of(edge: Edge) -> Sequence[int]:
        if edge.channel is None:
            return ()
        route = channels[edge.channel].route
        return (route.writer,) if edge.taps else route.readers

    edges = tuple(
        (
            -1 if edge.channel is None else edge.channel,
            -1 if edge.block is None else edge.block,
            tuple(map(peer_of.__getitem__, parties_of(edge))),
            *(edge.taps, edge.is_stream, edge.is_back_edge),
            *end,
        )
        for edge, end in zip(plan.edges, ends, strict=True)
    )
    ports = tuple((port.mode, -1 if port.wanted is None else port.wanted) for port in plan.ports)
    alarm = mesh.alarm if mesh.party == DRIVER else None
    return Mailbox(tuple(peers), edges, ports, tuple(blocks), *stream_buffer, alarm)
