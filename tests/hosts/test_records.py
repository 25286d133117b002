"""Both ends of a data connection, given what no sound peer would send."""

import socket
import struct

import pytest

from tensorwire.channels.transport.shm import memory
from tensorwire.channels.transport.tcp import records
from tensorwire.channels.transport.tcp.receiver import Inbound, Receiver
from tensorwire.channels.transport.tcp.sender import Sender
from tests.native.rig import BLOCK, Ring

from .rig import pattern


@pytest.fixture
def pair():
    one, other = socket.socketpair()
    with one, other:
        yield one, other


@pytest.fixture
def ring():
    with Ring(admit=memory.admit) as ring:
        yield ring


def record(kind, *numbers, tail=b"", route=0):
    body = struct.pack(f"<{len(numbers)}Q", *numbers) + tail
    return records.HEAD.pack(route, kind, len(body)) + body


MALFORMED = {
    "unknown route": record(records.BYTES, route=1),
    "unknown kind": record(9, 1, 0),
    "offer of bytes": record(records.BYTES | records.OFFERED, 1, 0),
    "no table": record(records.FRAMES),
    "no frames": record(records.FRAMES, 0),
    "more frames than lengths": record(records.FRAMES, 2**64 - 1, 0),
    "short body": record(records.FRAMES, 1, 5, tail=b"1234"),
    "end without a reason": record(records.END, 1),
    "huge ref key": record(records.TRACKED, 1, 2**50),
    "long body": record(records.TRACKED, 1, 5, tail=b"123456"),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_record_is_refused_after_the_sound_ones(pair, ring, fault):
    pair[0].sendall(record(records.BYTES, tail=b"sound") + MALFORMED[fault])
    with pytest.raises(ValueError, match="malformed record"):
        Receiver(pair[1], [Inbound(0, ring.writer, 4)]).read()
    assert [ring.reader.receive(0) for _ in range(2)] == [b"sound", None]


@pytest.mark.parametrize("length", [2**50, 2**62, 2**63 - 1, 2**63, 2**64 - 1])
def test_an_absurd_frame_takes_no_memory(pair, ring, length):
    receiver = Receiver(pair[1], [Inbound(0, ring.writer, 4)])
    pair[0].sendall(record(records.FRAMES, 1, length) + bytes(1000))
    pair[0].close()
    receiver.read()
    with pytest.raises(ConnectionResetError):
        receiver.read()
    assert ring.reader.receive(0) is None and ring.megabytes == 0


def test_a_stream_may_be_split_anywhere(pair, ring):
    frames = [b"head", pattern(BLOCK).tobytes(), b"", b"small", pattern(BLOCK + 1, 1).tobytes()]
    stream = b"".join(b for message in (frames, b"next") for b in records.encode(0, message)[0])
    receiver = Receiver(pair[1], [Inbound(0, ring.writer, 1000)])
    for cut in (*range(100), *range(BLOCK - 5, BLOCK + 100), *range(-30, 0)):
        for part in (stream[:cut], stream[cut:]):
            for start in range(0, len(part), BLOCK):
                pair[0].sendall(part[start : start + BLOCK])
                for _ in range(4):
                    receiver.read()
        assert list(map(bytes, ring.reader.receive(0))) == frames
        assert ring.reader.receive(0) == b"next"


def test_a_route_that_cannot_lose_a_message_reports_having_no_memory(pair):
    def refuse(_size):
        raise MemoryError("no room")

    with Ring(admit=refuse) as ring:
        pair[0].sendall(record(records.FRAMES, 1, 2**21))
        with pytest.raises(MemoryError, match="no room"):
            Receiver(pair[1], [Inbound(0, ring.writer, 4, tolerates_loss=False)]).read()
        assert ring.reader.receive(0) is None


@pytest.mark.parametrize(
    "credit",
    [
        *((1, records.CREDIT, 1), (0, records.CREDIT, 0), (0, records.CREDIT, 2)),
        *((0, records.ACCEPTED, 0), (0, records.BYTES, 1)),
    ],
)
def test_a_malformed_credit_ends_the_connection(pair, credit):
    sender = Sender(pair[0])
    sender.add_route(0, 1)
    sender.queue(0, b"first")
    pair[1].sendall(records.HEAD.pack(*credit))
    with pytest.raises(ConnectionAbortedError, match="malformed credit"):
        sender.read()
