"""The C core's rings and waiting, driven directly."""

import gc
import os
import resource
import select
import signal
import sys
import threading
from contextlib import ExitStack

import pytest

from tensorwire.channels._native import _core
from tests.native.rig import (
    BLOCK,
    DEADLINE,
    MB,
    Ring,
    Tracked,
    isolated,
    new_notifier,
    start,
    start_asleep,
)

SIZES = [0, 1, 463, 464, 465, 479, 480, 481, 4096, BLOCK - 1, BLOCK, BLOCK + 1, MB + 1]


def frames_of(message):
    return [bytes(frame) for frame in message]


@pytest.mark.parametrize("readers", [1, 3])
def test_messages_of_every_size_arrive_whole(readers):
    with Ring(readers=readers) as ring:
        for size in SIZES:
            data = os.urandom(size)
            ring.writer.send(data)
            ring.writer.send([data])
            ring.writer.send([b"head", data, b"", data[::-1]])
            for reader in ring.readers:
                plain = reader.receive()
                assert plain == data if size < BLOCK else frames_of(plain) == [data]
                assert frames_of(reader.receive()) == [data]
                assert frames_of(reader.receive()) == [b"head", data, b"", data[::-1]]


def test_a_message_may_have_thousands_of_frames():
    frames = [os.urandom(BLOCK if i % 500 == 0 else i % 40) for i in range(5000)]
    with Ring() as ring:
        assert frames_of(ring.pass_on(frames)) == frames


def test_a_tracked_message_is_built_without_running_python_code():
    calls = []

    class Noisy(list):
        def __init__(self, frames):
            calls.append(frames)

    with Ring(tracked=Noisy) as ring:
        message = ring.pass_on(Tracked([b"a", b"b"]))
        assert (type(message), message, calls) == (Noisy, [b"a", b"b"], [])
        assert type(ring.pass_on([b"a"])) is list


def test_receiving_leaves_the_collector_as_it_was():
    with Ring() as ring:
        ring.pass_on([b"a"])
        assert gc.isenabled()
        gc.disable()
        try:
            ring.pass_on([b"a"])
            assert not gc.isenabled()
        finally:
            gc.enable()


def test_the_slowest_reader_decides_when_there_is_room():
    with Ring(capacity=2, readers=2) as ring:
        fast, slow = ring.readers
        assert [ring.writer.send(b"x", 0) for _ in range(3)] == [True, True, False]
        assert [fast.receive(0) for _ in range(3)] == [b"x", b"x", None]
        sending = start_asleep(ring.writer.send, b"y")
        assert slow.receive(0) == b"x"
        assert sending.result(DEADLINE)
        assert not ring.writer.send(b"z", 0.01)


@pytest.mark.parametrize(
    ("size", "queued"), [(1000, 64), (BLOCK, 16), (BLOCK + 1, 16), (2 * BLOCK, 8), (2 * MB, 4)]
)
def test_the_byte_budget_bounds_the_queue_but_always_admits_four(size, queued):
    with Ring(capacity=64, budget=16 * BLOCK) as ring:
        message, sent = [bytes(size)], 0
        while ring.writer.send(message, 0):
            sent += 1
        assert sent == queued
        for _ in range(150):  # round the ring twice, one in for each one out
            ring.reader.receive(0)
            assert [ring.writer.send(message, 0) for _ in range(2)] == [True, False]


def test_held_values_do_not_count_against_the_budget():
    with Ring(budget=BLOCK) as ring:
        held = [ring.pass_on([bytes([i]) * BLOCK]) for i in range(50)]
        assert [frames_of(m) for m in held] == [[bytes([i]) * BLOCK] for i in range(50)]


def test_the_alarm_rings_only_for_its_reader():
    alarm = new_notifier()
    subscription = alarm.subscribe()
    with Ring(capacity=1, readers=2, alarm=(alarm, 1)) as ring:
        ring.writer.send(b"x")
        ring.readers[1].receive()
        assert not ring.writer.send(b"y", 0)
        assert not select.select([subscription], [], [], 0)[0]
        ring.readers[0].receive()
        ring.writer.send(b"y")
        assert not ring.writer.send(b"z", 0)
        assert select.select([subscription], [], [], 0)[0]
    subscription.close()
    alarm.close()


def test_a_prepared_is_a_snapshot_sent_once_by_its_own_writer():
    with Ring() as ring, Ring() as other:
        data = bytearray(b"a" * BLOCK)
        prepared = ring.writer.stage([data])
        data[:] = b"b" * BLOCK
        with pytest.raises(ValueError, match="sent once"):
            other.writer.send(prepared)
        assert frames_of(ring.pass_on(prepared)) == [b"a" * BLOCK]
        with pytest.raises(ValueError, match="sent once"):
            ring.writer.send(prepared)


@pytest.mark.parametrize("message", [None, "text", [], (b"a",), [b"a", 1], bytearray(b"a")])
def test_a_bad_message_sends_nothing(message):
    with Ring() as ring:
        with pytest.raises(TypeError):
            ring.writer.send(message)
        assert ring.reader.receive(0) is None


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs __buffer__")
def test_a_frame_that_empties_its_list_is_an_error():
    class Vandal:
        def __buffer__(self, flags):
            message.clear()
            return memoryview(b"x")

    message = [Vandal(), *(bytes(100) for _ in range(1000))]
    with Ring() as ring, pytest.raises(IndexError):
        ring.writer.send(message)


@pytest.mark.parametrize(
    ("members", "rings"),
    [
        (0, ()),
        (-1, ()),
        (2**32 + 2, ((1, (1,)),)),
        (2, ((0, (1,)),)),
        (2, ((2**32 + 1, (1,)),)),
        (2, ((1, ()),)),
        (2, ((1, (0,)),)),
        (2, ((1, (2,)),)),
        (2, ((1, (1, 1)),)),
    ],
)
def test_a_bad_shape_is_refused(members, rings):
    with pytest.raises(ValueError, match="members"):
        _core.create_arena(members, rings)


def test_a_file_that_is_no_arena_is_refused(tmp_path):
    with (tmp_path / "file").open("w+b") as file, pytest.raises(OSError, match="Protocol"):
        _core.Arena(file.fileno(), 0, (), id)


def test_a_member_opens_its_end_of_a_ring_once():
    with Ring() as ring:
        with pytest.raises(ValueError, match="already"):
            _core.RingWriter(ring.arenas[0], 0, 0)
        with pytest.raises(ValueError, match="already"):
            _core.RingReader(ring.arenas[1], 0, Tracked)
        with pytest.raises(TypeError, match="subclass of list"):
            _core.RingReader(ring.arenas[1], 0, dict)


def test_what_was_sent_before_a_shut_is_still_received():
    with Ring() as ring:
        ring.writer.send(b"last")
        ring.arenas[0].shut(0, _core.CLOSED)
        ring.arenas[1].shut(0, _core.BROKEN)
        assert ring.arenas[1].state(0) == _core.CLOSED
        with pytest.raises(_core.RingClosed):
            ring.writer.send(b"late")
        assert ring.reader.receive() == b"last"
        with pytest.raises(_core.RingClosed):
            ring.reader.receive()


@pytest.mark.parametrize("how", ["shut", "leave"])
def test_every_sleeper_is_woken_by_the_end(how):
    with Ring(capacity=1, readers=2) as ring:
        ring.pass_on(b"x")
        sleepers = [start_asleep(ring.reader.receive) for _ in range(3)]
        sleepers += [start_asleep(ring.writer.send, [bytes(MB)]) for _ in range(3)]
        if how == "shut":
            ring.arenas[2].shut(0, _core.CLOSED)
        else:
            ring.__exit__()
        assert [type(s.exception(DEADLINE)) for s in sleepers] == [_core.RingClosed] * 6


def test_threads_that_share_both_ends_lose_nothing_and_keep_order():
    def produce(name):
        for i in range(500):
            ring.writer.send([bytes([name]), i.to_bytes(2, "big") * (BLOCK if i % 9 == 0 else 1)])

    def consume():
        messages = (ring.reader.receive(DEADLINE) for _ in range(500))
        return [(name[0], int.from_bytes(bytes(body)[-2:], "big")) for name, body in messages]

    with Ring(capacity=2) as ring:
        producers = [start(produce, name) for name in range(4)]
        taken = [c.result(DEADLINE) for c in [start(consume) for _ in range(4)]]
        assert [p.result(DEADLINE) for p in producers] == [None] * 4
    assert sorted(pair for pairs in taken for pair in pairs) == [
        (name, i) for name in range(4) for i in range(500)
    ]
    for pairs in taken:
        for name in range(4):
            own = [pair for pair in pairs if pair[0] == name]
            assert own == sorted(own)


def test_wait_names_the_first_ready_source_among_many():
    with ExitStack() as stack:
        rings = [stack.enter_context(Ring()) for _ in range(6)]
        pipe = os.pipe()
        for fd in pipe:
            stack.callback(os.close, fd)
        latch = _core.Latch()
        sources = (latch, *(ring.reader for ring in rings), pipe[0])
        assert _core.wait(sources, 0.01) is None

        waiting = start_asleep(_core.wait, sources)
        rings[4].writer.send(b"x")
        assert waiting.result(DEADLINE) == 5
        rings[4].reader.receive()

        waiting = start_asleep(_core.wait, sources)
        os.write(pipe[1], b"x")
        assert waiting.result(DEADLINE) == 7
        os.read(pipe[0], 1)

        waiting = start_asleep(_core.wait, sources)
        latch.set()
        rings[2].notifiers[1].interrupt()
        assert waiting.result(DEADLINE) == 0


def test_an_armed_source_makes_each_subscription_readable_until_cleared():
    with Ring() as ring:
        subscriptions = [ring.notifiers[1].subscribe() for _ in range(2)]
        assert not _core.arm((ring.reader,))
        assert select.select(subscriptions, [], [], 0)[0] == []
        ring.writer.send(b"x")
        assert select.select(subscriptions, [], [], 0)[0] == subscriptions
        subscriptions[0].clear()
        assert select.select(subscriptions, [], [], 0)[0] == subscriptions[1:]
        assert _core.arm((ring.reader,))
        for subscription in subscriptions:
            subscription.close()


def interrupt_a_wait():
    # The signal goes to another thread, so that nothing breaks the main one's sleep.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    with Ring() as ring:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            ring.reader.receive()
        print(ring.pass_on(b"usable").decode())


def test_ctrl_c_ends_a_wait():
    assert isolated(interrupt_a_wait) == "usable"


def wait_without_descriptors():
    with Ring() as ring:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        with pytest.raises(OSError, match="Too many open files"):
            ring.notifiers[1].subscribe()
        with pytest.raises(OSError, match="Too many open files"):
            _core.create_arena(1, ())
        threading.Timer(0.1, ring.writer.send, [b"woken"]).start()
        print(start(ring.reader.receive).result(DEADLINE).decode())


def test_waiting_works_when_descriptors_run_out():
    assert isolated(wait_without_descriptors) == "woken"


def test_spans_view_and_fill_memory_and_keep_their_owner():
    numpy = pytest.importorskip("numpy")
    array = numpy.zeros(4, "uint8")
    references = sys.getrefcount(array)
    spans = _core.span_of(array), _core.span_at(array.ctypes.data, 4, array)
    assert sys.getrefcount(array) == references + 2
    _core.copy_to(array.ctypes.data, 4, b"abcd")
    assert frames_of(spans) == [b"abcd"] * 2
    with pytest.raises(ValueError, match="3 bytes into 4"):
        _core.copy_to(array.ctypes.data, 4, b"abc")
    with pytest.raises(ValueError, match="no 4 bytes"):
        _core.span_at(0, 4, None)
    del spans
    assert sys.getrefcount(array) == references


def test_parts_are_packed_by_rows_and_unpacked_again_and_sizes_are_checked():
    numpy = pytest.importorskip("numpy")
    whole, first, second = bytearray(6), b"abcd", numpy.array(list(b"xy"), "uint8")
    _core.copy_parts(whole, 2, (first, 0, second.ctypes.data), (2, 0, 1), True)
    assert whole == b"abxcdy"
    _core.copy_parts(b"123456", 2, (out := bytearray(4), second), (2, 1), False)
    assert (out, bytes(second)) == (b"1245", b"36")
    misfits = [(2, (first,), (1,)), (1, (first, first), (4, 4)), (1, (0,), (1,)), (0, (), ())]
    for arguments in (*misfits, (1, (first,), ()), (1, (first,), (-1,))):
        with pytest.raises(ValueError):
            _core.copy_parts(whole, *arguments, True)
    with pytest.raises(BufferError):
        _core.copy_parts(whole, 1, (first,), (4,), False)
