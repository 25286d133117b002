"""The C core's blocks: leases, trimming, departures, forks and exhaustion."""

import ctypes
import gc
import mmap
import os
import resource
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tensorwire.channels._native import _core
from tests.native.rig import BLOCK, DEADLINE, MB, Ring, isolated, start
from tests.support import sizes
from tests.support.leaks import ARENA, eventually

MAX_LEASES = 16384
MAX_CACHED = 8192


def filled(value, size=MB):
    return [bytes([value]) * size]


def is_filled(message, value, size=MB):
    return bytes(message[0]) == bytes([value]) * size


def mappings_of(ring):
    inode = str(os.fstat(ring.file.fileno()).st_ino)
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum(ARENA in line and line.split()[4] == inode for line in lines)


@contextmanager
def limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_released_block_is_reused_and_a_held_one_is_not():
    with Ring() as ring:
        held = ring.pass_on(filled(1))
        assert type(held[0]) is _core.Lease
        for value in range(2, 20):
            assert is_filled(ring.pass_on(filled(value)), value)
        assert is_filled(held, 1)
        assert ring.megabytes == 2


@pytest.mark.parametrize("size", [BLOCK, MB])
def test_no_reader_sees_anothers_writes_or_the_next_message(size):
    with Ring(readers=3) as ring:
        ring.writer.send(filled(1, size))
        held = []
        for value, reader in enumerate(ring.readers, 2):
            held.append(reader.receive())
            assert is_filled(held[-1], 1, size)
            memoryview(held[-1][0])[0] = value
        for _ in range(5):
            ring.writer.send(filled(9, size))
            assert all(is_filled(reader.receive(), 9, size) for reader in ring.readers)
        assert [bytes(m[0]) for m in held] == [bytes([v]) + b"\1" * (size - 1) for v in (2, 3, 4)]


def test_a_block_that_was_mapped_twice_leaves_one_mapping():
    with Ring() as ring:
        ring.writer.takes_loans, before = True, mappings_of(ring)
        loan = ring.arenas[0].lend(MB)
        ring.writer.stage([loan]).put(0, 0, b"x")
        del loan
        assert mappings_of(ring) == before + 1


def test_a_dropped_prepared_gives_its_blocks_back():
    with Ring() as ring:
        for value in range(10):
            ring.writer.stage(filled(value))
        assert ring.megabytes == 1


@pytest.mark.parametrize("series", sizes.SERIES)
def test_sizes_that_vary_take_little_memory_and_soon_no_new_blocks(series):
    def send_all():
        for size in sizes.SERIES[series]:
            assert is_filled(ring.pass_on(filled(size % 251, size)), size % 251, size)
            assert ring.megabytes * MB <= 2 * sizes.LARGEST
        return os.fstat(ring.file.fileno()).st_size  # each new block lengthens the file

    with Ring() as ring:
        assert any(send_all() == send_all() for _ in range(sizes.ROUNDS))


def test_trimming_spares_what_is_held_queued_recent_or_to_be_kept():
    with Ring() as ring:
        held = [ring.pass_on(filled(value)) for value in range(6)]
        ring.writer.send(filled(9))
        del held[1:]
        for idle, keep, left in [
            (1e6, 0, 7),
            (float("inf"), 0, 7),
            (0, 2**64 - 1, 7),
            (0, 2 * MB, 4),
            (0, 0, 2),
        ]:
            ring.arenas[0].trim(idle, keep)
            assert ring.megabytes == left
        assert is_filled(held[0], 0) and is_filled(ring.reader.receive(), 9)
        with pytest.raises(ValueError, match="below 0"):
            ring.arenas[0].trim(-1, 0)


def test_a_cached_mapping_never_shows_a_trimmed_block():
    with Ring() as ring:
        for value, size in enumerate([MB, MB, BLOCK, 3 * MB], 1):
            assert is_filled(ring.pass_on(filled(value, size)), value, size)
            ring.arenas[0].trim(0, 0)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_after_all_have_left_a_held_value_pins_only_its_block(order):
    with Ring() as ring:
        held = [ring.pass_on(filled(value)) for value in range(5)]
        ring.writer.send(filled(9))
        prepared = ring.writer.stage(filled(9))
        del held[2:]
        for member in order:
            ring.arenas[member].leave()
        ring.arenas[0].mark_dead(1)  # too late: it left in good order
        assert ring.megabytes == 2
        del held[0], prepared
        assert ring.megabytes == 1
        assert is_filled(held[0], 1)
        del held
        assert (ring.megabytes, mappings_of(ring)) == (0, 0)


def test_a_dead_readers_blocks_are_freed_unless_another_needs_them():
    with Ring(readers=2) as ring:
        for value in range(3):
            ring.writer.send(filled(value))
        doomed = [ring.readers[1].receive() for _ in range(3)]
        ring.reader.receive()
        held = ring.reader.receive()
        ring.arenas[0].leave()
        assert ring.megabytes == len(doomed)
        ring.arenas[1].mark_dead(2)
        assert ring.megabytes == 2
        assert is_filled(held, 1) and is_filled(ring.reader.receive(), 2)


@pytest.mark.parametrize("messages", [1, 5, 23])
def test_a_killed_writer_leaves_whole_messages_and_no_memory(messages):
    assert isolated(kill_a_writer, MESSAGES=str(messages)) == "0"


def kill_a_writer():
    with Ring() as ring:
        # The child gets its own attachment: the one that it inherits is closed at the fork.
        eventfd = os.eventfd(0)
        notifier = _core.Notifier(eventfd)
        reader_arena = _core.Arena(ring.file.fileno(), 1, (notifier, notifier), id)
        reader = _core.RingReader(reader_arena, 0, list)
        if not (pid := os.fork()):
            notifier = _core.Notifier(eventfd)
            arena = _core.Arena(ring.file.fileno(), 0, (notifier, notifier), id)
            writer = _core.RingWriter(arena, 0, 2**60)
            for value in range(200):
                writer.send(filled(value, MB * (1 + value % 7)))
                arena.trim(0, 0)
            os._exit(0)

        def check(message):
            value = reader.received - 1
            assert is_filled(message, value, MB * (1 + value % 7))

        try:
            for _ in range(int(os.environ["MESSAGES"])):
                check(reader.receive(DEADLINE))
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        reader_arena.mark_dead(0)
        while reader.has_message:
            check(reader.receive(0))
        reader_arena.leave()
        print(ring.megabytes)


def test_leaving_while_threads_send_receive_and_trim_frees_everything():
    def until_closed(step):
        with suppress(_core.RingClosed):
            while True:
                step()

    def receive(ring):
        assert is_filled(ring.reader.receive(), 7, 2 * MB)

    def send(ring):
        ring.writer.send(message)
        ring.arenas[0].trim(0, 0)

    message = filled(7, 2 * MB)
    for attempt in range(10):
        with Ring() as ring:
            steps = [lambda r=ring: send(r), lambda r=ring: receive(r)] * 2
            threads = [start(until_closed, step) for step in steps]
            eventually(lambda r=ring: r.reader.received)
            for arena in ring.arenas[:: 1 if attempt % 2 else -1]:
                arena.leave()
            assert [thread.result(DEADLINE) for thread in threads] == [None] * 4
            assert (ring.megabytes, mappings_of(ring)) == (0, 0)


def test_admit_may_leave_the_arena():
    with Ring(admit=lambda _: ring.arenas[0].leave()) as ring:
        with pytest.raises(_core.RingClosed):
            ring.writer.send([bytes(1000), bytes(BLOCK), bytes(MB)])
        assert ring.megabytes == 0


def test_a_refused_block_is_tried_again_after_freeing_idle_ones():
    with admitting(8, []) as ring:
        ring.pass_on([bytes(MB)] * 6)
        held = ring.pass_on(filled(1, 6 * MB))
        with pytest.raises(MemoryError, match="over the limit"):
            ring.writer.send([bytes(MB), bytes(4 * MB)])
        assert is_filled(ring.pass_on(filled(2)), 2) and is_filled(held, 1, 6 * MB)


def admitting(megabytes, asked):
    """A ring with that much memory."""

    def admit(size):
        asked.append(size)
        if ring.megabytes + size / MB > megabytes:
            raise MemoryError("over the limit")

    ring = Ring(admit=admit)
    return ring


@pytest.mark.parametrize("size", [BLOCK, 2 * MB])
@pytest.mark.parametrize("frame", [bytes, int], ids=["whole", "blank"])
def test_frames_that_fit_one_by_one_but_not_together_take_no_memory(frame, size):
    asked = []
    with admitting(8, asked) as ring:
        with pytest.raises(MemoryError, match="over the limit"):
            ring.writer.stage([frame(size)] * (10 * MB // size))
        assert ring.megabytes == 0 and 10 * MB <= asked[0] < 10 * MB + BLOCK


def test_a_message_is_not_refused_for_memory_that_it_has_or_can_reuse():
    asked = []
    with admitting(13, asked) as ring:
        ring.writer.takes_loans = True
        ring.pass_on([bytes(MB)] * 6)
        loan = ring.arenas[0].lend(4 * MB)
        assert len(ring.pass_on([bytes(2 * MB), *[bytes(MB)] * 6, loan])) == 8
        asked.clear()
        ring.pass_on([bytes(2 * MB), *[bytes(MB)] * 6])
        assert asked == []


def test_absurd_lengths_do_not_add_up_to_a_small_one():
    with admitting(8, []) as ring:
        with pytest.raises(MemoryError, match="over the limit"):
            ring.writer.stage([2 * MB, *[2**62] * 4])
        assert ring.megabytes == 0


def pass_the_file_size_limit():
    with Ring() as ring:
        size = os.fstat(ring.file.fileno()).st_size
        with limited(resource.RLIMIT_FSIZE, size + 40 * MB):
            with pytest.raises(MemoryError, match="ulimit -f"):
                ring.writer.send([bytes(64 * MB)])
            print(ring.megabytes, is_filled(ring.pass_on(filled(1)), 1))


def test_a_message_over_the_file_size_limit_spoils_no_other():
    assert isolated(pass_the_file_size_limit) == "0 True"


def run_out_of_address_space():
    small, large = [bytes(BLOCK - 1)] * 256, bytes(16 * MB)
    with Ring() as ring:
        for message in ([b"head", large, large], [*small, large], b"next"):
            ring.writer.send(message)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        with limited(resource.RLIMIT_AS, used + 8 * MB):
            for _ in range(2):
                with pytest.raises(MemoryError, match="ulimit -v"):
                    ring.reader.receive()
        ring.arenas[0].trim(0, 0)
        print(ring.reader.receive().decode(), ring.megabytes)


def test_a_message_that_cannot_be_mapped_is_consumed_and_its_blocks_released():
    assert isolated(run_out_of_address_space) == "next 0"


@pytest.mark.long
def test_past_the_limit_on_leases_values_are_copied():
    def tag(i):
        return i.to_bytes(4, "big")

    gc.collect()  # other tests' leases count too
    frame = bytearray(BLOCK)
    with Ring() as idle, Ring() as busy:
        held = []
        for i in range(MAX_LEASES + 100):
            frame[-4:] = tag(i)
            held += idle.pass_on([frame])
        assert type(held[-1]) is bytearray
        assert MAX_LEASES - 100 < sum(type(value) is _core.Lease for value in held) <= MAX_LEASES
        assert all(memoryview(value)[-4:] == tag(i) for i, value in enumerate(held))
        del held
        assert mappings_of(idle) <= MAX_CACHED + 2

        # However full the first arena left the cache of mappings, a second gets its share.
        held = [busy.pass_on([frame]) for _ in range(MAX_CACHED // 2 + 1)]
        assert type(held[0][0]) is _core.Lease
        del held
        assert mappings_of(idle) == 2


@pytest.mark.skipif(
    "TENSORWIRE_HUGE_TESTS" not in os.environ, reason="takes 5 GB; set TENSORWIRE_HUGE_TESTS"
)
def test_a_frame_and_an_offset_may_pass_four_gigabytes():
    size, marks = 2**32 + 5, (0, 2**31 - 1, 2**31, 2**32 - 1, 2**32 + 4)
    with Ring() as ring, mmap.mmap(-1, size, mmap.MAP_PRIVATE) as huge:
        for value, at in enumerate(marks, 1):
            huge[at] = value
        first, second = map(memoryview, ring.pass_on([huge, *filled(9)]))
        assert (len(first), [first[at] for at in marks]) == (size, [1, 2, 3, 4, 5])
        assert is_filled([second], 9)


def fork_with_held_values():
    with Ring(readers=2) as ring:
        ring.writer.send(filled(1))
        private = ring.readers[1].receive()
        ring.reader.receive()
        ring.writer.send(filled(2))
        ring.readers[1].receive()
        shared = ring.reader.receive()
        go, let_go = os.pipe()
        if not (pid := os.fork()):
            os.close(let_go)
            os.read(go, 1)
            with pytest.raises(_core.RingClosed):
                ring.writer.send(b"from the child")
            intact = is_filled(private, 1) and is_filled(shared, 2)
            memoryview(shared[0])[1] = 8
            os._exit(0 if intact else 1)
        memoryview(shared[0])[0] = 7
        for _ in range(4):
            ring.writer.send(filled(9) * 2)
            assert all(is_filled(reader.receive(), 9) for reader in ring.readers)
        ring.arenas[0].trim(0, 0)
        os.close(let_go)
        print(os.waitpid(pid, 0)[1], bytes(shared[0])[:2].hex(), is_filled(private, 1))


def test_after_a_fork_each_side_has_its_own_copy_of_a_held_value():
    assert isolated(fork_with_held_values) == "0 0702 True"


def drop_everything_in_a_child_without_hooks():
    ring = Ring()
    held = ring.pass_on(filled(1))
    if not (pid := ctypes.PyDLL(None).fork()):
        del held, ring
        os._exit(0)
    os.waitpid(pid, 0)
    with ring:
        ring.writer.send(filled(2))
        ring.writer.send(filled(3))
        ring.arenas[1].mark_dead(0)
        print(is_filled(held, 1), is_filled(ring.reader.receive(), 2))


def test_a_childs_destructors_leave_the_parents_arena_alone():
    assert isolated(drop_everything_in_a_child_without_hooks) == "True True"


def end_leases_from_within_the_fork_hook():
    class Admit:
        def __call__(self, size):
            pass

        def __del__(self):
            del others[:]

    with Ring(admit=Admit()) as ring:
        last_of_its_arena = ring.pass_on(filled(1))
    with Ring() as ring:
        others = [ring.pass_on(filled(2)) for _ in range(3)]
        _core.before_fork()
        _core.after_fork_in_parent()
        print(others, is_filled(last_of_its_arena, 1))


def test_leases_may_end_while_a_fork_is_prepared():
    assert isolated(end_leases_from_within_the_fork_hook) == "[] True"


def test_sending_and_receiving_leak_no_references():
    frame, small = bytes(BLOCK), b"small message"

    def exercise():
        ring.pass_on(small)
        ring.pass_on([small, frame] * 5)
        ring.writer.stage([frame])
        _core.wait((ring.reader,) * 5, 1e-6)
        with suppress(TypeError):
            ring.writer.send([frame, None])

    with Ring() as ring:
        watched = (frame, small, ring.writer, ring.reader, *ring.arenas, *ring.notifiers)
        before = list(map(sys.getrefcount, watched))
        for _ in range(20):
            exercise()
        after = list(map(sys.getrefcount, watched))
        assert after == before


@pytest.mark.parametrize("size", [32 * MB, 33 * MB + 1, 70 * MB - 1])
def test_a_copy_that_threads_share_is_whole(size):
    data = os.urandom(251) * (size // 251 + 1)
    with Ring() as ring:
        assert bytes(ring.pass_on([memoryview(data)[:size]])[0]) == data[:size]
