"""The edge interface and the relay, over real sockets and rings in one process."""

import queue
import socket
from contextlib import ExitStack

import pytest

from tensorwire.channels import ChannelBrokenError
from tensorwire.channels._native._core import CLOSED, RingClosed, wait
from tensorwire.channels.closing import CloseReason
from tensorwire.channels.codec import Encoder
from tensorwire.channels.transport.base import EdgeReader, EdgeWriter
from tensorwire.channels.transport.tcp import records
from tensorwire.channels.transport.tcp.receiver import Inbound, Receiver
from tensorwire.channels.transport.tcp.relay import Outbound, Relay
from tensorwire.channels.transport.tcp.sender import Sender
from tensorwire.channels.transport.tcp.writer import TcpWriter
from tensorwire.channels.waiting import Event
from tests.native.rig import DEADLINE, MB, Ring

from .rig import pattern

CAPACITY = 4


class Parts:
    """Makes what a test needs, and closes it afterwards."""

    def __init__(self, stack):
        self._stack = stack
        self.lost = queue.Queue()

    def ring(self, capacity=CAPACITY):
        return self._stack.enter_context(Ring(capacity))

    def connection(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            ends = socket.create_connection(server.getsockname()), server.accept()[0]
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return map(self._stack.enter_context, ends)

    def relay(self):
        relay = Relay(lambda peer, _error: self.lost.put(peer))
        self._stack.callback(relay.close)
        relay.start()
        return relay

    def edge(self, transport):
        """Both ends, and a function that starts whatever carries the messages."""
        ring = self.ring()
        if transport == "ring":
            return EdgeWriter(ring.writer, Encoder(1, "")), EdgeReader(ring.reader), lambda: None
        ours, theirs = self.connection()
        sender = Sender(ours)
        sender.add_route(0, CAPACITY)
        writer = TcpWriter(0, None, {1: sender}, lambda peer, _: self.lost.put(peer), Event())
        receiver = Receiver(theirs, [Inbound(0, ring.writer, CAPACITY)])
        relay = self.relay()
        ends = EdgeWriter(writer, Encoder(1, "")), EdgeReader(ring.reader)
        return *ends, lambda: (relay.add(0, receiver), relay)[1]

    def bridge(self, source, target, window, reason=None, **callbacks):
        """From one ring to another. Returns the relay at the source."""
        ours, theirs = self.connection()
        sender, sending = Sender(ours), self.relay()
        sending.add("target", sender)
        sending.forward(
            Outbound(0, source.reader, [sender], window, reason and (lambda: reason), **callbacks)
        )
        self.ends = queue.Queue()
        consumer = None if window else target.reader
        inbound = Inbound(0, target.writer, CAPACITY, on_end=self.ends.put, consumer=consumer)
        self.receiver, self.receiving = Receiver(theirs, [inbound]), self.relay()
        self.receiving.add("source", self.receiver)
        return sending


@pytest.fixture
def parts():
    with ExitStack() as stack:
        yield Parts(stack)


def until(attempt, end):
    while not attempt():
        assert wait(end.sources, DEADLINE) is not None


@pytest.mark.parametrize("transport", ["ring", "tcp"])
def test_a_full_edge_returns_at_once_and_is_ready_when_credit_returns(parts, transport):
    writer, reader, start = parts.edge(transport)
    assert not reader.poll() and reader.try_receive() is None
    assert writer.poll() and wait(writer.sources, 0) is not None
    assert all(writer.try_send(writer.pack(number)) for number in range(CAPACITY))
    assert writer.flush()
    assert not writer.poll() and not writer.try_send(writer.pack("refused"))
    assert wait(writer.sources, 0) is None
    start()
    until(reader.poll, reader)
    assert reader.unpack(reader.try_receive()) == 0
    until(lambda: writer.try_send(writer.pack(CAPACITY)), writer)
    for number in range(1, CAPACITY + 1):
        until(reader.poll, reader)
        assert reader.unpack(reader.try_receive()) == number


def test_a_message_that_fills_the_socket_is_taken_at_once_and_flushed_later(parts):
    writer, reader, start = parts.edge("tcp")
    value = pattern(32 * MB)
    assert writer.try_send(writer.pack(value))
    assert not writer.flush() and not writer.poll()
    start()
    until(writer.flush, writer)
    until(reader.poll, reader)
    assert (reader.unpack(reader.try_receive()) == value).all()


def test_a_broken_edge_is_reported_and_raises_without_waiting(parts):
    writer, _, start = parts.edge("tcp")
    start().close()
    with pytest.raises(RingClosed):
        while True:
            until(lambda: writer.try_send(b"message"), writer)
    assert parts.lost.get_nowait() == 1


def test_one_relay_carries_large_messages_both_ways_at_once(parts):
    relays, pairs = (parts.relay(), parts.relay()), []
    for sending, receiving in (relays, relays[::-1]):
        source, target, (ours, theirs) = parts.ring(), parts.ring(), parts.connection()
        sending.add(0, sender := Sender(ours))
        sending.forward(Outbound(0, source.reader, [sender], CAPACITY))
        receiving.add(0, Receiver(theirs, [Inbound(0, target.writer, CAPACITY)]))
        pairs.append((source, target))
    for seed, (source, _) in enumerate(pairs):
        assert source.writer.send([pattern(16 * MB, seed)], 0)
    for seed, (_, target) in enumerate(pairs):
        assert bytes(target.reader.receive(DEADLINE)[0]) == pattern(16 * MB, seed).tobytes()


def test_the_reason_for_a_shut_follows_the_last_message_and_then_the_loss(parts):
    source, target, delivered = parts.ring(), parts.ring(1), Event()
    reason = CloseReason.broken("rank 3 died", 3)
    sending = parts.bridge(source, target, 2 * CAPACITY, reason, on_delivered=delivered.set)
    for number in range(CAPACITY):
        source.writer.send(b"%d" % number)
    source.arenas[0].shut(0, CLOSED)
    assert delivered.wait(DEADLINE)
    sending.close()
    for number in range(CAPACITY - 1):
        assert parts.ends.empty() and parts.lost.empty()
        assert target.reader.receive(DEADLINE) == b"%d" % number
    assert parts.ends.get(timeout=DEADLINE) == ("rank 3 died", ChannelBrokenError, 3)
    assert target.reader.receive(0) == b"%d" % (CAPACITY - 1)
    assert parts.lost.get(timeout=DEADLINE) == "source"


def test_a_malformed_record_is_reported_though_earlier_messages_wait_for_room(parts):
    target, relay, (ours, theirs) = parts.ring(1), parts.relay(), parts.connection()
    records_sent = [records.encode(route, b"message")[0][0] for route in (0, 0, 1)]
    ours.sendall(b"".join(records_sent))
    relay.add("source", Receiver(theirs, [Inbound(0, target.writer, CAPACITY)]))
    assert parts.lost.get(timeout=DEADLINE) == "source"


def test_with_no_window_a_message_keeps_its_room_until_it_is_read(parts):
    source, target = parts.ring(), parts.ring()
    parts.bridge(source, target, None)
    assert all(source.writer.send(b"%d" % number, 0) for number in range(CAPACITY))
    for number in range(2 * CAPACITY):
        assert not source.writer.send(b"too many", 0.01)
        assert target.reader.receive(DEADLINE) == b"%d" % number
        assert source.writer.send(b"%d" % (number + CAPACITY), DEADLINE)


def test_a_receiver_can_ask_for_a_close_and_drops_what_its_shut_ring_refuses(parts):
    source, target, asked = parts.ring(), parts.ring(), Event()
    parts.bridge(source, target, CAPACITY, on_close_request=asked.set)
    target.arenas[0].shut(0, CLOSED)
    assert all(source.writer.send(b"dropped", DEADLINE) for _ in range(5 * CAPACITY))
    parts.receiving.request_close(parts.receiver, 0)
    assert asked.wait(DEADLINE) and parts.lost.empty()


def test_a_reader_cannot_release_a_slot_that_it_does_not_hold(parts):
    ring = parts.ring()
    ring.reader.holds_slots = True
    ring.pass_on(b"message")
    ring.reader.release(1)
    for count in (0, 2):
        with pytest.raises(ValueError, match="holds no slot"):
            ring.reader.release(count)
