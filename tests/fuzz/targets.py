"""The decoders under fuzz. Given any bytes, each must give a sound value or raise ValueError.

Pickle streams are left out: loading one runs code by design, which is why only a peer that has
proved the secret can send one. The C core's loader of plain pickles runs none, and is fuzzed.
"""

import io
import mmap
import pickle
import select
import socket
import struct
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import msgpack

from tensorwire.channels._native._core import FastPath, dump_plain, linger
from tensorwire.channels.closing import CloseReason
from tensorwire.channels.codec import Failure, decode, failures, wire
from tensorwire.channels.control import framing
from tensorwire.channels.transport.tcp import records
from tensorwire.channels.transport.tcp.receiver import Inbound, Receiver
from tests.native import mailboxes
from tests.native.rig import BLOCK, MB, Ring, read_in_c


def control(data):
    """The stream of a control connection, arriving in two parts."""
    received = bytearray()
    with suppress(ValueError):
        for part in (data[: len(data) // 2], data[len(data) // 2 :]):
            received += part
            while (message := framing.take_message(received)) is not None:
                assert isinstance(message[0], str)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        raise AssertionError("the plain loader took a pickle that names code")


def _outline(value):
    """Branches as the loader did, which guides a fuzzer that cannot see into C."""
    if type(value) is dict:
        return "dict", [(_outline(key), _outline(item)) for key, item in value.items()]
    if type(value) is list:
        return "list", [_outline(item) for item in value]
    if type(value) is tuple:
        return "tuple", [_outline(item) for item in value]
    if type(value) is float:
        return "float", struct.pack("d", value)
    return repr(value)


def plain(data):
    """A pickle, which the C core must decline, or load as pickle does and write back the same."""
    if (value := read_in_c(data)) is NotImplemented:
        return
    assert _outline(value) == _outline(_DataUnpickler(io.BytesIO(data)).load())
    if (again := dump_plain(value)) is not None:
        assert _outline(pickle.loads(again)) == _outline(value)


_NO_UNPICKLING = SimpleNamespace(loads=lambda _: KeyError())


def frames(data):
    """A message of one or two frames: a length, frame 0, frame 1."""
    cut = 1 + (data[0] if data else 0)
    head, body = data[1:cut], data[cut:]
    if head[:1] == bytes([wire.PICKLE]):
        plain(head)
        return
    if head[:1] == bytes([wire.TUPLE]) and body and read_in_c(body) is NotImplemented:
        return  # its second frame is a pickle, and only a plain one is safe to load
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


def _admit_little(size):
    if size > MB:
        raise MemoryError("over the limit")


@contextmanager
def _fast_path(reader, ring):
    """Gives a function that lets the C core read what it will, as a waiter does."""
    with select.epoll() as sockets, select.epoll() as wakeups, Ring() as idle:
        sockets.register(reader.socket, select.EPOLLIN)
        wakeups.register(sockets, select.EPOLLIN)
        with closing(FastPath(sockets.fileno(), wakeups.fileno(), ring.notifiers[0])) as path:
            path.serve(idle.notifiers[1], None)
            path.set_routes(tuple(reader.fast_routes()))

            def read():
                path.is_open = reader.is_flushed and not reader.is_mid_message
                linger((idle.reader,), 0)

            yield read


def receiver(data):
    """The stream of a data connection, in two parts, with enough after it to fill large frames."""
    parts = [data[: len(data) // 2], data[len(data) // 2 :], *[b"\xff" * (BLOCK // 2)] * 5]
    writing, reading = socket.socketpair()
    with writing, reading, Ring(admit=_admit_little) as ring:
        inbound = Inbound(0, ring.writer, 4)
        reader = Receiver(reading, [inbound])
        with suppress(ValueError), _fast_path(reader, ring) as read_short:
            for part in parts:
                writing.sendall(part)
                while select.select([reading], [], [], 0)[0]:
                    if len(data) % 2:
                        read_short()
                    reader.read()
        while (message := ring.reader.receive(0)) is not None:
            frames = list(map(bytes, message)) if isinstance(message, list) else [message]
            if frames[0][:1] != bytes([wire.FAILURE]):
                assert sum(map(len, frames)) <= sum(map(len, parts))
                assert all(frame in b"".join(parts) for frame in frames)
            reader.flush()
        assert not inbound.backlog
        ring.writer.send(b"next")
        assert ring.reader.receive(0) == b"next"


def envelopes(data):
    """Eight bytes for each envelope, which goes in two pieces to a party in mid-stream."""
    with mailboxes.Pair(capacity=16) as pair, suppress(ValueError, pickle.UnpicklingError):
        streams = [pair.submit(items) for items in ([*range(9)], [bytes(BLOCK)] * 2)]
        pair.settle()
        for fields in struct.iter_unpack("8B", data[: len(data) // 8 * 8]):
            how, kind, execution, channel, index, shift, weight, cut = fields
            payload = dump_plain([index] * (how >> 4)) if kind != mailboxes.BESIDE else b""
            index, weight = ((number << shift % 64) % 2**64 for number in (index, weight))
            sent = mailboxes.envelope(kind % 9, execution, channel % 3, index, weight, payload)
            ring, mailbox = (pair.down, pair.actor) if how & 1 else (pair.up, pair.driver)
            for piece in (sent[:cut], sent[cut:]):
                mailbox.exchange()
                assert ring.writer.send(piece, 0)
            for _ in range(1 + (how >> 1 & 1)):
                pair.step()
                pair.driver.exchange()
            if how & 4 and (token := streams[0].peek(0)) is not None:
                assert isinstance(token[2], (bytes, list))
                del streams[0][0, token[0], 1]
            if how & 8:
                streams[execution % 2].keep_all()
        assert pair.driver.completed + len(pair.driver.live()) == len(streams)


def _envelopes_seed(how, *kinds_and_channels):
    return b"".join(
        bytes([how, kind, at % 3, channel, 4 + at, 0, 9, 5 * at])
        for at, (kind, channel) in enumerate(kinds_and_channels)
    )


def _receiver_seed(*messages):
    """Without the large frames of the last."""
    buffers = [buffer for message in messages for buffer in records.encode(0, message)[0]]
    return b"".join(buffer for buffer in buffers if len(buffer) < BLOCK)


def _frames_seed(tag, header, body=b""):
    head = bytes([tag]) + msgpack.packb(header)
    return struct.pack("B", len(head)) + head + body


_PLAIN_SEEDS = [
    dump_plain((None, True, -1, 2**40, 2.5, "text", b"bytes")),
    dump_plain({"key": [1, {}], (2, ()): False}),
    dump_plain([[[[[[[[0]]]]]]]]),
]

#: Each target, with well-formed inputs to start from.
TARGETS = {
    control: [framing.pack(["stop", [1, 2]]) + framing.pack(["failed", 7, b"report"])],
    envelopes: [
        _envelopes_seed(0x24, *((kind, mailboxes.OUTPUT) for kind in (0, 1, 2, 3, 6, 7))),
        _envelopes_seed(0x2F, (4, 1), (4, 1), (0, 0), (5, 0), (1, 0), (3, 0), (2, 0), (7, 0)),
    ],
    frames: [
        _frames_seed(wire.TENSOR, ["float32", [2, 3]], bytes(24)),
        _frames_seed(wire.TENSOR, ["bool", []], b"\1"),
        _frames_seed(wire.FAILURE, ["step", "Traceback \n", 1, "here", "KeyError", b"pickle"]),
        b"\1Bbytes",
        bytes([2, wire.TUPLE, 0]) + dump_plain([None, 1]),
        *(bytes([len(seed)]) + seed for seed in _PLAIN_SEEDS[:2]),
    ],
    plain: _PLAIN_SEEDS,
    slot: [b"", b"\x08\x02"],
    receiver: [
        _receiver_seed(b"", b"bytes", [b"head", b"", b"body"], *[b"more"] * 4),
        _receiver_seed(b"last") + records.encode_end(0, CloseReason("closed")),
        _receiver_seed(records.Tracked([b"head", bytes(BLOCK), b"small", bytes(BLOCK + 1)])),
    ],
}
