"""The decoders under fuzz. Given any bytes, each must give a sound value or raise ValueError.

Pickle streams are left out: loading one runs code by design, which is why only a peer that has
proved the secret can send one.
"""

import mmap
import struct
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import msgpack

from tensorwire.channels.codec import Failure, decode, failures, wire
from tensorwire.channels.control import framing
from tests.native.rig import BLOCK, Ring


def control(data):
    """The stream of a control connection, arriving in two parts."""
    received = bytearray()
    with suppress(ValueError):
        for part in (data[: len(data) // 2], data[len(data) // 2 :]):
            received += part
            while (message := framing.take_message(received)) is not None:
                assert isinstance(message[0], str)


_NO_UNPICKLING = SimpleNamespace(loads=lambda _: KeyError())


def frames(data):
    """A message of one or two frames: a length, frame 0, frame 1."""
    cut = 1 + (data[0] if data else 0)
    head, body = data[1:cut], data[cut:]
    if head[:1] == bytes([wire.PICKLE]):
        return
    try:
        value = decode([bytearray(head), bytearray(body)] if body else head)
    except ValueError:
        return
    if type(value) is Failure:
        with mock.patch.object(failures, "pickle", _NO_UNPICKLING):
            assert isinstance(value.error(), BaseException)
    else:
        assert (len(value) if type(value) is bytes else value.nbytes) == len(body)


_MARK = b"\xa5mark\x5a"
#: Where a slot's label starts, counted back from the mark, which follows three frame entries.
_LABEL_BEFORE_MARK = 24 + 3 * 16


def slot(data):
    """A real slot, with its label and frame table then overwritten at (offset, byte) pairs."""
    with Ring() as ring, mmap.mmap(ring.file.fileno(), mmap.PAGESIZE) as memory:
        ring.writer.send([_MARK, bytes(BLOCK), bytes(BLOCK)])
        ring.writer.send([bytes(1000), bytes(BLOCK)])
        label = memory.find(_MARK) - _LABEL_BEFORE_MARK
        for offset, byte in zip(data[::2], data[1::2], strict=False):
            memory[label + offset % _LABEL_BEFORE_MARK] = byte
        for _ in range(2):
            with suppress(ValueError):
                message = ring.reader.receive(0)
                for frame in message if isinstance(message, list) else [message]:
                    assert len(bytes(frame)) <= BLOCK
        ring.writer.send(b"next")
        assert ring.reader.receive(0) == b"next"


def _frames_seed(tag, header, body=b""):
    head = bytes([tag]) + msgpack.packb(header)
    return struct.pack("B", len(head)) + head + body


#: Each target, with well-formed inputs to start from.
TARGETS = {
    control: [framing.pack(["stop", [1, 2]]) + framing.pack(["failed", 7, b"report"])],
    frames: [
        _frames_seed(wire.TENSOR, ["float32", [2, 3]], bytes(24)),
        _frames_seed(wire.TENSOR, ["bool", []], b"\1"),
        _frames_seed(wire.FAILURE, ["step", "Traceback \n", 1, "here", "KeyError", b"pickle"]),
        b"\1Bbytes",
    ],
    slot: [b"", b"\x08\x02"],
}
