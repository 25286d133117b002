"""Control messages: a length, then a msgpack list whose first item says what it is.

A frame of length 0 only carries descriptors, for the message that follows it.
"""

import struct
from typing import Any

import msgpack

LENGTH = struct.Struct("!Q")
#: The kernel takes 253 in one call.
DESCRIPTORS_PER_FRAME = 200


def pack(message: list[Any]) -> bytes:
    body: bytes = msgpack.packb(message, unicode_errors="backslashreplace")
    return LENGTH.pack(len(body)) + body


def unpack(body: bytes | bytearray) -> list[Any]:
    """Raises ValueError for anything but a control message."""
    try:
        message = msgpack.unpackb(body)
    except Exception as error:
        raise ValueError(f"malformed control message: {error!r}") from None
    if not (isinstance(message, list) and message and isinstance(message[0], str)):
        raise ValueError("malformed control message: not a list that starts with its kind")
    return message


def take_message(received: bytearray) -> list[Any] | None:
    """Remove the first message from `received`, if it is all there."""
    if len(received) < LENGTH.size:
        return None
    end = LENGTH.size + LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    body = received[LENGTH.size : end]
    del received[:end]
    return unpack(body)
