"""The C core's Executor, driven directly."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from tensorwire.channels._native import _core
from tensorwire.dag.observe.readings import COUNTERS_NAME, CounterFile, Reading, events_in, peek
from tests.channels.test_core_result_table import Desk
from tests.native.rig import BLOCK, DEADLINE, Ring, start, start_asleep
from tests.support.faults import in_a_child
from tests.support.leaks import eventually

TOKEN = 2**63 + 5


@pytest.fixture
def fd():
    fd = _core.memfd_create(COUNTERS_NAME)
    yield fd
    os.close(fd)


def reading_of(executor):
    return Reading.parse(time.monotonic_ns(), executor.read())


def test_it_runs_the_actions_in_order_and_counts_them(fd):
    executor, seen = _core.Executor(fd, TOKEN, [None] * 2), []
    actions = (lambda log: log.append(executor.current),) * 2
    assert (reading_of(executor).first_ns, executor.current) == (0, None)
    for _ in range(3):
        executor.run(actions, seen)
    reading = reading_of(executor)
    assert seen == [0, 1] * 3 and (reading.finished, reading.current) == (3, None)
    assert [stats.times for stats in reading.op_stats] == [3, 3]
    assert reading.first_ns < reading.since_ns <= reading.now_ns
    executor.close()


def test_an_action_that_raises_stays_current_and_later_waits_are_not_its_own(fd):
    executor = _core.Executor(fd, TOKEN, [None] * 3)
    with pytest.raises(ValueError, match="literal"):
        executor.run((str, int, pytest.fail), "x")
    assert _core.wait((_core.Latch(),), 0.01) is None
    reading = reading_of(executor)
    assert (executor.current, reading.finished, reading.waited_ns) == (1, 0, 0)
    assert [stats.times for stats in reading.op_stats] == [1, 0, 0]


def test_waits_bytes_and_queue_depths(fd):
    with Ring() as ring:
        executor = _core.Executor(fd, TOKEN, [ring.reader, None])
        actions = (ring.reader.receive, lambda _: time.sleep(0.002))
        running = start_asleep(executor.run, actions, DEADLINE)
        blocked = reading_of(executor)
        assert blocked.is_blocked and blocked.current == 0 and blocked.waited_ns > 0
        ring.writer.send(b"12345")
        running.result(DEADLINE)
        running.thread.join()
        for message in (b"", [b"ab", bytes(BLOCK)], bytes(1000)):
            ring.writer.send(message)
        for _ in range(3):
            executor.run(actions, DEADLINE)
        read, slept = reading_of(executor).op_stats
        assert (read.bytes, read.queued_sum, read.queued_peak) == (BLOCK + 1007, 1 + 3 + 2 + 1, 3)
        assert read.ns >= read.waited_ns >= blocked.waited_ns
        assert slept.ns >= 4 * 2_000_000 and slept.waited_ns == 0
        executor.close()


def test_events_are_kept_only_while_it_records_and_up_to_the_limit(fd):
    executor = _core.Executor(fd, TOKEN, [None] * 2)
    executor.run((id, id), None)
    assert executor.record(3001) == b""
    for _ in range(2000):
        executor.run((id, id), None)
    events = list(events_in(executor.record(0)))
    assert [event[:2] for event in events] == [divmod(n, 2) for n in range(2, 3003)]
    assert events[0].start_ns <= events[0].end_ns == events[1].start_ns
    executor.run((id, id), None)
    assert executor.record(0) == b""


def test_it_is_read_from_outside_only_with_its_token(fd):
    executor, pid = _core.Executor(fd, TOKEN, [None]), os.getpid()
    executor.run((id,), None)
    files = [CounterFile(pid, fd, TOKEN), CounterFile(pid, fd, 1), CounterFile(pid, 1, TOKEN)]
    (_, data, is_paused, stack), *others = peek([*files, CounterFile(2**23, fd, TOKEN)], 0)
    assert (data, is_paused, stack, others) == (executor.read(), False, None, [None] * 3)


def test_closing_inside_an_action_lets_go_of_the_file_and_goes_on_counting(fd):
    def mappings():
        return Path("/proc/self/maps").read_text().count(COUNTERS_NAME)

    executor = _core.Executor(fd, TOKEN, [None] * 2)
    before = mappings()
    executor.run((_core.Executor.close,) * 2, executor)
    assert mappings() == before - 1 and reading_of(executor).finished == 1
    assert Reading.parse(0, os.pread(fd, 4096, 0)).finished == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_write_its_parents_file(fd):
    executor = _core.Executor(fd, TOKEN, [None])
    assert in_a_child(lambda: executor.run((id,), None) or reading_of(executor).finished == 1)()
    assert reading_of(executor).finished == 0


def test_it_keeps_the_readers_that_it_checked(fd):
    class Shifty(list):
        def __iter__(self):
            return iter([])

    _core.Executor(fd, TOKEN, Shifty([None])).run((id,), None)


def test_it_serves_each_tick_with_fresh_slots_until_the_latch_is_set(fd):
    changed, seen = _core.Latch(), []

    def note(slots):
        seen.append(slots.pop())
        if len(seen) == 3:
            changed.set()

    with Ring() as ring:
        executor = _core.Executor(fd, TOKEN, [None])
        for _ in range(4):
            ring.writer.send(b"")
        while executor.serve(changed, ring.reader, ring.reader, (note,), ["blank"]):
            pass
        assert seen == ["blank"] * 3
        executor.run_next(ring.reader, (note,), ["last"])
    with pytest.raises(_core.RingClosed):
        executor.run_next(ring.reader, (note,), [])
    assert (seen[3:], reading_of(executor).finished) == (["last"], 4)


def test_bad_arguments(fd):
    with pytest.raises(TypeError, match="RingReader or None"):
        _core.Executor(fd, TOKEN, [1])
    with pytest.raises(OSError, match="Bad file descriptor"):
        _core.Executor(-1, TOKEN, [])
    executor = _core.Executor(fd, TOKEN, [None])
    for actions in ((), (id, id), [id]):
        with pytest.raises(ValueError, match="tuple of the actions"):
            executor.run(actions, None)
    with pytest.raises(OverflowError):
        executor.record(-1)


# The actor's lock


@pytest.fixture
def lock():
    return _core.ActorLock(int)


def guarded(fd, lock, modes, rooms=None, is_own=False, on_state=id, on_error=None):
    executor = _core.Executor(fd, TOKEN, [None] * len(modes))
    executor.guard(lock, is_own, modes, rooms or ((),) * len(modes), on_state, on_error)
    return executor


def finish(*futures):
    for future in futures:
        future.thread.join(DEADLINE)
    return [future.result(0) for future in futures]


def test_the_lock_goes_to_its_waiters_in_order(lock):
    def take_a_turn(name):
        lock.acquire()
        turns.append(name)
        lock.release()

    turns = []
    lock.acquire(), lock.acquire()
    finish(start(lock.release))
    assert (lock.owner, lock.is_wanted) == (threading.get_ident(), False)
    waiters = [start_asleep(take_a_turn, n) for n in range(2)]
    assert lock.is_wanted
    lock.wake_waiters()
    lock.release()
    take_a_turn("again")
    finish(*waiters)
    assert (turns, lock.owner, lock.is_wanted) == ([0, 1, "again"], 0, False)


def test_a_waiter_that_raises_leaves_the_line():
    lock = _core.ActorLock(lambda: 1 / 0)
    lock.acquire()
    with pytest.raises(ZeroDivisionError):
        finish(start(lock.acquire))
    assert not lock.is_wanted
    lock.release()
    assert lock.owner == 0


def test_modes_say_what_is_locked_and_an_error_unlocks(fd, lock):
    def note(seen):
        seen.append(bool(lock.owner))

    rooms = (), ((2, lambda: note(seen)),), (), (), ()
    executor, seen = guarded(fd, lock, b"uslcu", rooms), []
    executor.run((note,) * 5, seen)
    assert seen == [False, False, True, True, True, False]
    with pytest.raises(TypeError):
        executor.run((id, int, id, id, id), seen)
    assert lock.owner == 0
    executor.close()


def test_each_state_is_passed_on_once_and_not_kept(fd, lock):
    state, seen = object(), []
    references = sys.getrefcount(state)
    executor = guarded(fd, lock, b"us", on_state=lambda new: seen.append(new is state))
    for lock.state in (None, state, state, None):
        executor.run((id, id), None)
    executor.close()
    assert (seen, sys.getrefcount(state)) == ([True], references)


def test_only_a_step_can_be_failed_and_only_its_first_error_counts(fd, lock):
    def fail_twice(accepted):
        accepted += _core.fail_step(first), _core.fail_step(KeyError())

    first, accepted, failed = ValueError(), [], []
    executor = guarded(fd, lock, b"ls", on_error=lambda _, *rest: failed.append(rest))
    executor.run((fail_twice,) * 2, accepted)
    assert (accepted, failed) == ([False, False, True, True], [(1, first)])
    assert not _core.fail_step(first)
    executor.close()


def test_closing_cancels_a_wait_and_unlocks_only_a_communicator(fd, lock):
    def close(executor):
        executor.close()
        seen.append(bool(lock.owner))

    executor, seen = guarded(fd, lock, b"s"), []
    lock.acquire()
    waiting = start_asleep(executor.run, (pytest.fail,), "it ran")
    assert reading_of(executor).is_queued
    executor.close()
    with pytest.raises(_core.RingClosed):
        finish(waiting)
    lock.release()
    for modes in (b"sl", b"cl"):
        executor = guarded(fd := _core.memfd_create(COUNTERS_NAME), lock, modes)
        os.close(fd)
        with pytest.raises(_core.RingClosed):
            executor.run((close, pytest.fail), executor)
    assert (seen, lock.owner) == ([True, False], 0)


def test_a_signal_that_ends_a_wait_for_the_actors_own_graph_ends_the_loan(fd, lock):
    def interrupt(_):
        eventually(lambda: lock.is_wanted)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert is_caught.wait(DEADLINE)

    executor, is_caught, ran = guarded(fd, lock, b"ss", is_own=True), threading.Event(), []
    before = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    lock.own_graphs = 1
    lock.acquire()
    try:
        with Desk() as desk:
            running = start_asleep(executor.run, (interrupt, lambda _: ran.append(True)), None)
            with pytest.raises(ZeroDivisionError):
                desk.commit().wait(DEADLINE)
        is_caught.set()
        eventually(lambda: ran or reading_of(executor).is_queued)
        assert (ran, lock.owner) == ([], threading.get_ident())
    finally:
        signal.signal(signal.SIGUSR1, before)
        lock.release()
    finish(running)
    assert (ran, lock.owner) == ([True], 0)
    executor.close()


def test_bad_arguments_for_the_lock(fd, lock):
    with pytest.raises(TypeError):
        _core.ActorLock()
    executor = _core.Executor(fd, TOKEN, [None])
    for wrong in ((None, False, b"s", ((),)), (lock, False, "s", ((),)), (lock, False, b"s", [()])):
        with pytest.raises(TypeError):
            executor.guard(*wrong, id, id)
    pairs = None, (), (0,), (0, id, id), (-1, id), (1, id), (2**70, id), ("0", id), [0, id]
    for wrong in ((b"", ((),)), (b"s", ()), (b"s", (None,)), *((b"s", ((p,),)) for p in pairs)):
        with pytest.raises(ValueError, match="covers each action"):
            executor.guard(lock, False, *wrong, id, id)
    executor.guard(lock, False, b"s", (((0, "not callable"),),), id, id)
    with pytest.raises(ValueError, match="comes first"):
        executor.guard(lock, False, b"s", ((),), id, id)
    with pytest.raises(TypeError, match="not callable"):
        executor.run((pytest.fail,), "it ran")
    executor.close()
