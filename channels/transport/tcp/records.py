"""What a data connection carries: the messages of any number of routes, one way.

    record   route, kind, length of the body | body | each large frame
    body     for BYTES, the message
             for END, a control frame with the reason why the route has no more messages
             otherwise the count of frames, their lengths, and each small frame
    credit   route, kind, how many of its messages no longer count against the window

Credits go the other way, and are records with no body. So are the answers to an offer and to END,
and a reader's request to close the route.

Large frames come last, so that their memory is allocated before their first byte is read. If the
kind has the OFFERED bit, they wait for the reader's answer, and follow only if it has that memory.

A writer keeps within a window for each route, and a reader takes whatever comes. So a route
whose readers are slow holds up no other, and a writer never waits on a full socket for long.

_native/py/fast_path.c also reads and writes credits, and the records of short messages.
"""

import struct
from typing import Any, NamedTuple

from ..._native._core import INLINE_BYTES, LEASE_MIN_BYTES, RingReader, RingWriter, Window
from ...closing import CloseReason
from ...codec import Message
from ...control import framing

HEAD = struct.Struct("<IBQ")
#: TRACKED is a subclass of list, as for a ring.
BYTES, FRAMES, TRACKED, END = range(4)
OFFERED = 0x80
#: The kinds that a receiver sends.
CREDIT, ACCEPTED, REFUSED, DELIVERED, CLOSE = range(4, 9)
#: A message this long is offered. Sending it takes far longer than the round trip.
OFFER_BYTES = 256 << 20

#: The window is the route's capacity in messages, and this much, though always two messages.
#: Short messages count only towards the first.
WINDOW_BYTES = 64 << 20
MIN_WINDOW = 2


class Tracked(list[Any]):
    """In transit. Its references are its final readers' to fetch."""


class FastRoute(NamedTuple):
    """One end of a route, as a `FastPath` needs it."""

    fd: int
    #: Where it leaves what the socket has had no room for.
    unsent: bytearray
    route: int
    capacity: int
    window: Window
    ring: RingReader | RingWriter


def is_short(message: Message) -> bool:
    """Whether it fits in a ring's slot, so that passing it on needs no memory."""
    return type(message) is bytes and len(message) <= INLINE_BYTES


def encode(route: int, message: Message) -> tuple[list[Any], int]:
    """Buffers that share the message's memory, and their length."""
    if type(message) is bytes:
        if len(message) < LEASE_MIN_BYTES:
            return [HEAD.pack(route, BYTES, len(message)) + message], HEAD.size + len(message)
        message = [message]
    assert isinstance(message, list)
    lengths = [len(f) if type(f) is bytes else memoryview(f).nbytes for f in message]
    small, large, body = [], [], 8 + 8 * len(lengths)
    for frame, length in zip(message, lengths, strict=True):
        if length >= LEASE_MIN_BYTES:
            large.append(frame)
        elif length:
            small.append(frame)
            body += length
    head = HEAD.pack(route, FRAMES if type(message) is list else TRACKED, body)
    head += struct.pack(f"<Q{len(lengths)}Q", len(lengths), *lengths)
    return [head, *small, *large], len(head) + sum(lengths)


def as_offer(buffers: list[Any]) -> tuple[list[Any], list[Any]]:
    """An encoded message's buffers, as those of an offer and those that wait for the answer."""
    head, *frames = buffers
    route, kind, body = HEAD.unpack_from(head)
    offer = [HEAD.pack(route, kind | OFFERED, body) + head[HEAD.size :]]
    offer += [frame for frame in frames if memoryview(frame).nbytes < LEASE_MIN_BYTES]
    return offer, buffers[len(offer) :]


def decode(kind: int, body: bytes) -> tuple[list[Any], list[int]]:
    """The frames, with its length in place of each large one; and those lengths.

    Raises ValueError for a malformed body.
    """
    count = int.from_bytes(body[:8], "little")
    at, kind = 8 + 8 * count, kind & ~OFFERED
    if kind not in (FRAMES, TRACKED) or not count or at > len(body):
        raise ValueError("malformed record: its table of frames is wrong")
    frames: list[Any] = [] if kind == FRAMES else Tracked()
    large, view = [], memoryview(body)
    for length in struct.unpack_from(f"<{count}Q", body, 8):
        if length >= LEASE_MIN_BYTES:
            frames.append(length)
            large.append(length)
        else:
            frames.append(view[at : at + length])
            at += length
    if at != len(body):
        raise ValueError("malformed record: its frames do not add up to its body")
    if kind == TRACKED and type(frames[0]) is int:
        raise ValueError("malformed record: its first frame is too long for a ref key")
    return frames, large


def encode_end(route: int, reason: CloseReason) -> bytes:
    body = framing.pack(["end", *reason.to_wire()])
    return HEAD.pack(route, END, len(body)) + body


def decode_end(body: bytes) -> CloseReason:
    try:
        return CloseReason.from_wire(framing.unpack(body[framing.LENGTH.size :])[1:])
    except (ValueError, TypeError, IndexError):
        raise ValueError("malformed record: it ends a route and gives no reason") from None
