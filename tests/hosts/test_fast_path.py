"""Short messages that pass the relay's thread by, and all that must still be left to it."""

import errno
import os
import queue
import random
import signal
import socket
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from tensorwire.channels._native._core import CLOSED, INLINE_BYTES, linger, wait
from tensorwire.channels.transport.tcp import records
from tensorwire.channels.transport.tcp.receiver import Inbound, Receiver
from tensorwire.channels.transport.tcp.relay import Outbound, Relay
from tensorwire.channels.transport.tcp.sender import Sender
from tests.native.rig import DEADLINE, MB, Ring, new_notifier, start, start_asleep
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

from .rig import long, pattern, pipeline
from .test_records import MALFORMED

SHORT, LONG = b"s" * INLINE_BYTES, b"l" * (INLINE_BYTES + 1)


def record(message, route=0):
    return b"".join(records.encode(route, message)[0])


def credit(count):
    return records.HEAD.pack(0, records.CREDIT, count)


def take(sock, length):
    return sock.recv(length, socket.MSG_WAITALL)


class Party:
    """A relay with a fast path, and the test as its peer. What is written to `out` comes from each
    of `readers`, and what is sent to `writer` comes from `into`."""

    def __init__(self, stack, capacity=4, reads_long=False, hosts=1):
        own, relays = new_notifier(), new_notifier()
        self.out = stack.enter_context(Ring(capacity, notifiers=(own, relays)))
        self.into = stack.enter_context(Ring(capacity, notifiers=(relays, own)))
        self.out.writer.is_relayed = True
        self.lost = queue.Queue()
        self.relay = Relay(lambda _peer, error: self.lost.put(error))
        stack.callback(self.relay.close)
        self.relay.open_fast_path(own, reads_long)
        self.path = self.relay._fast_path
        pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(1 + hosts)]
        (ours, self.writer), *sending = pairs
        self.relay.add(0, Receiver(ours, [Inbound(0, self.into.writer, capacity)]))
        self.readers = [theirs for _, theirs in sending]
        self.senders = [Sender(ours) for ours, _ in sending]
        if hosts:
            outbound = Outbound(0, self.out.reader, self.senders, capacity)
            for sender in self.senders:
                self.relay.add(0, sender)
            self.relay.forward(outbound)
        self.relay._subscription.clear()  # so its thread works once, and then sleeps
        self.relay.start()
        eventually(lambda: self.path.is_open)

    def waiter(self, timeout=DEADLINE):
        future = start(self.into.reader.receive, timeout)
        eventually(lambda: self.path.is_taken)
        return future


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def in_python(monkeypatch):
    """Counts the calls that a fast path spares, by the name of the thread."""
    calls = Counter()

    def counted(method):
        def call(*args):
            calls[threading.current_thread().name] += 1
            return method(*args)

        return call

    for owner, name in ((Sender, "queue"), (Sender, "read"), (Receiver, "read")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    return calls


def test_short_messages_and_their_credits_need_no_python(stack, in_python):
    party = Party(stack, hosts=2)
    stack.enter_context(party.relay._lock)  # which keeps its thread out
    for number, message in enumerate([b"", b"one", SHORT] * 4, 1):
        assert party.out.writer.send(message, 0)
        waiter = party.waiter()
        for reader in party.readers:
            assert take(reader, len(record(message))) == record(message)
            reader.sendall(credit(number))
        party.writer.sendall(record(message))
        assert waiter.result(DEADLINE) == message
        if number % 2 == 0:
            assert take(party.writer, records.HEAD.size) == credit(number)
    assert not in_python


def test_an_event_loop_that_lingers_reads_too(stack, in_python):
    party = Party(stack)
    with party.relay._lock:
        party.writer.sendall(record(b"message"))
        assert linger((party.into.reader,), 0)
    assert party.into.reader.receive(0) == b"message" and not in_python


def test_the_window_holds_short_messages_back(stack):
    party = Party(stack)
    sent = [b"%d" % number for number in range(8)]
    assert all(party.out.writer.send(message, 0) for message in sent)
    assert not party.out.writer.send(b"too many", 0.05)
    (reader,), size = party.readers, len(record(b"0"))
    assert reader.recv(MB) == b"".join(map(record, sent[:4]))
    reader.sendall(credit(4))
    assert take(reader, 4 * size) == b"".join(map(record, sent[4:]))


def test_what_a_full_socket_refuses_is_sent_later_and_in_order(stack):
    party = Party(stack, capacity=256, hosts=2)
    party.senders[0].socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    sent = [bytes([number]) * INLINE_BYTES for number in range(100)] + [LONG, b"last"]
    assert all(party.out.writer.send(message, 0) for message in sent)
    stream = b"".join(map(record, sent))
    assert [take(reader, len(stream)) for reader in party.readers] == [stream] * 2


def test_credits_that_a_full_socket_refuses_are_sent_later(stack):
    party = Party(stack, capacity=2)
    (receiver,) = (end for end in party.relay._peers if isinstance(end, Receiver))
    receiver.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    count = 0
    while party.path.is_open:
        waiter = party.waiter()
        party.writer.sendall(record(b"message"))
        assert waiter.result(DEADLINE) == b"message"
        count += 1
    credits = b"".join(map(credit, range(1, count + 1)))
    assert take(party.writer, len(credits)) == credits


@pytest.mark.parametrize("reads_long", [False, True])
def test_a_stream_of_any_messages_may_be_split_anywhere(stack, reads_long):
    party, choose = Party(stack, reads_long=reads_long, hosts=0), random.Random(1)
    kinds = [b"", b"tiny", SHORT] * 20 + [LONG, [b"head", pattern(MB // 8).tobytes()]]
    sent = [choose.choice(kinds) for _ in range(600)]
    received = start(lambda: [party.into.reader.receive() for _ in sent])
    stream = memoryview(b"".join(map(record, sent)))
    while stream:
        stream = stream[party.writer.send(stream[: choose.choice([5, 13, 500, 6000])]) :]
        os.sched_yield()
    messages = received.result(DEADLINE)
    assert [m if type(m) is bytes else list(map(bytes, m)) for m in messages] == sent


@pytest.mark.parametrize(
    ("reads_long", "timeout", "is_left"),
    [(True, None, False), (True, DEADLINE, True), (False, None, True)],
)
def test_only_a_wait_with_no_time_out_reads_a_long_message(
    stack, in_python, reads_long, timeout, is_left
):
    party = Party(stack, reads_long=reads_long, hosts=0)
    waiter = party.waiter(timeout)
    party.writer.sendall(record(LONG))
    assert waiter.result(DEADLINE) == LONG
    assert list(in_python) == ["tensorwire-relay" if is_left else waiter.thread.name]


def test_the_path_opens_again_some_time_after_a_long_message(stack):
    party = Party(stack, capacity=64)
    party.out.writer.send(LONG)
    assert take(party.readers[0], len(record(LONG))) == record(LONG)
    assert not party.path.is_open
    for _ in range(20):
        party.out.writer.send(SHORT)
        assert take(party.readers[0], len(record(SHORT))) == record(SHORT)
    eventually(lambda: party.path.is_open)


def test_a_signal_handler_that_waits_holds_up_no_message(stack, in_python):
    party = Party(stack, reads_long=True, hosts=0)

    def handler(*_):
        assert not party.path.is_taken
        party.writer.sendall(record(LONG))
        eventually(lambda: party.into.reader.has_message)
        raise KeyboardInterrupt

    def interrupt():
        eventually(lambda: party.path.is_taken)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
    start(interrupt)
    with pytest.raises(KeyboardInterrupt):
        party.into.reader.receive()
    assert party.into.reader.receive(0) == LONG and list(in_python) == ["tensorwire-relay"]


def test_a_waiter_that_leaves_hands_the_sockets_back_for_another(stack):
    party = Party(stack)
    cue, other_end = map(stack.enter_context, socket.socketpair())
    first = start(wait, (cue, party.into.reader))
    eventually(lambda: party.path.is_taken)
    second = start_asleep(party.into.reader.receive)
    other_end.close()
    assert first.result(DEADLINE) == 0
    party.writer.sendall(record(b"message"))
    assert second.result(DEADLINE) == b"message"


@pytest.mark.parametrize("fault", [*MALFORMED, "end"])
def test_a_waiter_leaves_a_fault_to_be_reported_after_the_sound_messages(stack, fault):
    party = Party(stack)
    waiter = party.waiter()
    party.writer.sendall(record(b"sound") + MALFORMED.get(fault, b""))
    party.writer.close()
    assert waiter.result(DEADLINE) == b"sound"
    error = party.lost.get(timeout=DEADLINE)
    assert type(error) is (ConnectionResetError if fault == "end" else ValueError)
    assert party.into.reader.receive(0) is None


@pytest.mark.parametrize("reply", [credit(0), credit(2), record(b"")])
def test_a_waiter_leaves_a_malformed_credit_to_be_reported(stack, reply):
    party = Party(stack)
    party.out.writer.send(b"first")
    waiter = party.waiter()
    party.readers[0].sendall(reply)
    assert "malformed credit" in str(party.lost.get(timeout=DEADLINE))
    party.writer.sendall(record(b"the other connection lives"))
    assert waiter.result(DEADLINE) == b"the other connection lives"


def test_a_waiter_leaves_a_sockets_error_to_be_reported(stack):
    party = Party(stack, capacity=2)
    waiter = party.waiter()
    party.writer.sendall(record(b"first"))
    assert waiter.result(DEADLINE) == b"first"
    waiter = party.waiter()
    party.writer.close()  # with a credit unread, which resets the connection
    assert party.lost.get(timeout=DEADLINE).errno == errno.ECONNRESET
    party.into.arenas[0].shut(0, CLOSED)
    assert waiter.exception(DEADLINE)


def test_a_send_that_fails_is_reported(stack):
    party = Party(stack)
    party.readers[0].shutdown(socket.SHUT_RD)  # which the relay's thread cannot see
    assert party.out.writer.send(b"lost", 0)
    assert type(party.lost.get(timeout=DEADLINE)) is BrokenPipeError


def test_a_relay_can_close_while_a_waiter_has_its_sockets(stack):
    party = Party(stack)
    waiter = party.waiter()
    party.relay.close()
    assert party.writer.recv(1) == b""
    assert party.out.writer.send(b"goes nowhere", 0)
    party.into.arenas[0].shut(0, CLOSED)
    assert waiter.exception(DEADLINE) and party.lost.empty()


@pytest.mark.parametrize("ordered", [True, False])
def test_a_driver_sends_short_inputs_itself(actors, in_python, ordered):
    with pipeline(actors[0], ordered=ordered) as graph:

        def needs_no_relay():
            in_python.clear()
            assert graph.execute(7).get(MAX_WAIT) == 7
            return not in_python

        eventually(needs_no_relay)


@pytest.mark.parametrize(("ordered", "calls"), [(True, 150), (False, 150), long(True, 5000)])
def test_threads_that_mix_short_and_long_values_each_get_their_own(actors, ordered, calls):
    def call(seed):
        choose = random.Random(seed)
        for _ in range(calls):
            sizes = choose.choices([8, 2000, 100_000], [300, 2, 1], k=choose.choice([1, 1, 1, 9]))
            values = list(map(choose.randbytes, sizes))
            refs = list(map(graph.execute, values))
            assert [ref.get(MAX_WAIT) for ref in refs] == values

    with pipeline(actors[0], actors[2], ordered=ordered) as graph:
        others = [start(call, seed) for seed in range(2)]
        call(2)
        for other in others:
            other.result(DEADLINE)
