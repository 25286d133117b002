"""The C core's Meter, driven directly."""

import os
import time
from pathlib import Path

import pytest

from tensorwire.channels.shm import _core
from tensorwire.dag.observe.readings import METER_NAME, MeterFile, Reading, events_in, peek
from tests.native.rig import BLOCK, DEADLINE, Ring, start_asleep
from tests.support.faults import in_a_child

TOKEN = 2**63 + 5


@pytest.fixture
def fd():
    fd = os.memfd_create(METER_NAME)
    yield fd
    os.close(fd)


def reading_of(meter):
    return Reading.parse(time.monotonic_ns(), meter.read())


def test_it_runs_the_actions_in_order_and_counts_them(fd):
    meter, seen = _core.Meter(fd, TOKEN, [None] * 2), []
    actions = (lambda log: log.append(meter.current),) * 2
    assert (reading_of(meter).first_ns, meter.current) == (0, None)
    for _ in range(3):
        meter.run(actions, seen)
    reading = reading_of(meter)
    assert seen == [0, 1] * 3 and (reading.finished, reading.current) == (3, None)
    assert [tally.times for tally in reading.tallies] == [3, 3]
    assert reading.first_ns < reading.since_ns <= reading.now_ns
    meter.close()


def test_an_action_that_raises_stays_current_and_later_waits_are_not_its_own(fd):
    meter = _core.Meter(fd, TOKEN, [None] * 3)
    with pytest.raises(ValueError, match="literal"):
        meter.run((str, int, pytest.fail), "x")
    assert _core.wait((_core.Latch(),), 0.01) is None
    reading = reading_of(meter)
    assert (meter.current, reading.finished, reading.waited_ns) == (1, 0, 0)
    assert [tally.times for tally in reading.tallies] == [1, 0, 0]


def test_waits_bytes_and_queue_depths(fd):
    with Ring() as ring:
        meter = _core.Meter(fd, TOKEN, [ring.reader, None])
        actions = (ring.reader.receive, lambda _: time.sleep(0.002))
        running = start_asleep(meter.run, actions, DEADLINE)
        blocked = reading_of(meter)
        assert blocked.is_blocked and blocked.current == 0 and blocked.waited_ns > 0
        ring.writer.send(b"12345")
        running.result(DEADLINE)
        running.thread.join()
        for message in (b"", [b"ab", bytes(BLOCK)], bytes(1000)):
            ring.writer.send(message)
        for _ in range(3):
            meter.run(actions, DEADLINE)
        read, slept = reading_of(meter).tallies
        assert (read.bytes, read.queued_sum, read.queued_peak) == (BLOCK + 1007, 1 + 3 + 2 + 1, 3)
        assert read.ns >= read.waited_ns >= blocked.waited_ns
        assert slept.ns >= 4 * 2_000_000 and slept.waited_ns == 0
        meter.close()


def test_events_are_kept_only_while_it_records_and_up_to_the_limit(fd):
    meter = _core.Meter(fd, TOKEN, [None] * 2)
    meter.run((id, id), None)
    assert meter.record(3001) == b""
    for _ in range(2000):
        meter.run((id, id), None)
    events = list(events_in(meter.record(0)))
    assert [event[:2] for event in events] == [divmod(n, 2) for n in range(2, 3003)]
    assert events[0].start_ns <= events[0].end_ns == events[1].start_ns
    meter.run((id, id), None)
    assert meter.record(0) == b""


def test_it_is_read_from_outside_only_with_its_token(fd):
    meter, pid = _core.Meter(fd, TOKEN, [None]), os.getpid()
    meter.run((id,), None)
    files = [MeterFile(pid, fd, TOKEN), MeterFile(pid, fd, 1), MeterFile(pid, 1, TOKEN)]
    (_, data, is_paused, stack), *others = peek([*files, MeterFile(2**23, fd, TOKEN)], 0)
    assert (data, is_paused, stack, others) == (meter.read(), False, None, [None] * 3)


def test_closing_inside_an_action_lets_go_of_the_file_and_goes_on_counting(fd):
    def mappings():
        return Path("/proc/self/maps").read_text().count(METER_NAME)

    meter = _core.Meter(fd, TOKEN, [None] * 2)
    before = mappings()
    meter.run((_core.Meter.close,) * 2, meter)
    assert mappings() == before - 1 and reading_of(meter).finished == 1
    assert Reading.parse(0, os.pread(fd, 4096, 0)).finished == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_write_its_parents_file(fd):
    meter = _core.Meter(fd, TOKEN, [None])
    assert in_a_child(lambda: meter.run((id,), None) or reading_of(meter).finished == 1)()
    assert reading_of(meter).finished == 0


def test_it_keeps_the_readers_that_it_checked(fd):
    class Shifty(list):
        def __iter__(self):
            return iter([])

    _core.Meter(fd, TOKEN, Shifty([None])).run((id,), None)


def test_it_serves_each_tick_with_fresh_slots_until_the_latch_is_set(fd):
    changed, seen = _core.Latch(), []

    def note(slots):
        seen.append(slots.pop())
        if len(seen) == 3:
            changed.set()

    with Ring() as ring:
        meter = _core.Meter(fd, TOKEN, [None])
        for _ in range(4):
            ring.writer.send(b"")
        while meter.serve(changed, ring.reader, ring.reader, (note,), ["blank"]):
            pass
        assert seen == ["blank"] * 3
        meter.take_turn(ring.reader, (note,), ["last"])
    with pytest.raises(_core.RingClosed):
        meter.take_turn(ring.reader, (note,), [])
    assert (seen[3:], reading_of(meter).finished) == (["last"], 4)


def test_bad_arguments(fd):
    with pytest.raises(TypeError, match="RingReader or None"):
        _core.Meter(fd, TOKEN, [1])
    with pytest.raises(OSError, match="Bad file descriptor"):
        _core.Meter(-1, TOKEN, [])
    meter = _core.Meter(fd, TOKEN, [None])
    for actions in ((), (id, id), [id]):
        with pytest.raises(ValueError, match="tuple of the actions"):
            meter.run(actions, None)
    with pytest.raises(OverflowError):
        meter.record(-1)
