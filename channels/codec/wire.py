"""The message format.

A message is a list of frames, or bytes when there is one frame. Its first byte says what it is:

    tag      frame 0                          further frames
    PICKLE   a protocol 5 pickle              its out-of-band buffers
    TENSOR   tag, msgpack [dtype, shape]      the elements, in row-major order
    TUPLE    tag, the tensors' positions      a pickle with None for them; a TENSOR message for each
    BYTES    tag                              the bytes
    REF_KEY  tag, msgpack [job, key]          a PICKLE message that refers to the references
    FAILURE  tag, msgpack report (failures.py)

An edge whose tensors stay on a device adds frames of its own (transport/device/manifest.py). The
members of a collective exchange COLLECTIVE, msgpack [[[dtype, shape]], the root's library and
device] for one array, and otherwise TREES, msgpack [[layout, values] for each call]
(dag/runtime/worker/collectives/descriptions.py).

Peers compare VERSION when they connect. It covers this format, the control messages and the
layout of shared memory. Nothing in these formats is stored.
"""

from typing import Any, TypeAlias

import msgpack

from ..interrupts import is_interrupt

VERSION = 9

PICKLE = 0x80  # every pickle starts with this opcode
TENSOR = ord("T")
TUPLE = ord("U")
BYTES = ord("B")
REF_KEY = ord("R")
FAILURE = ord("F")
MANIFEST = ord("M")
COLLECTIVE = ord("V")
TREES = ord("W")

Message: TypeAlias = bytes | list[Any]


def read_header(frame: bytes, tag: int, *kinds: type | tuple[type, ...]) -> tuple[Any, ...]:
    """The fields that follow the tag. Raises ValueError unless they are of these kinds."""
    try:
        fields: tuple[Any, ...] = msgpack.unpackb(frame[1:], use_list=False)
        is_sound = frame[0] == tag and type(fields) is tuple and len(fields) == len(kinds)
    except Exception as error:
        if is_interrupt(error):
            raise
        is_sound = False
    if not (is_sound and all(map(isinstance, fields, kinds))):
        raise ValueError(f"malformed message: it starts with {bytes(frame[:32])!r}")
    return fields
