"""Channels between plain processes: start methods, many readers, closing, deaths and forks."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tensorwire.channels import (
    Channel,
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
    SharedMemoryType,
    wait_any,
)
from tensorwire.channels import channel as channel_module
from tensorwire.channels.standalone import creator as creator_module
from tensorwire.channels.standalone.endpoint import ChannelEndpoint
from tests.channels.kinds import create, public_name
from tests.support import leaks
from tests.support.values import (
    LONG,
    MB,
    close,
    drain,
    join_as_reader,
    peer,
    read,
    write,
)

ONE_SLOT = SharedMemoryType(num_shm_buffers=1)

# A script, because classes of __main__ are the point, and the start methods' helper processes last.
SCRIPT = """
import dataclasses, multiprocessing, sys
import numpy as np
from tensorwire import channels

@dataclasses.dataclass
class Point:
    where: np.ndarray

def double(point):
    return Point(point.where * 2)

def serve(requests, replies):
    with replies:
        for function, point in requests:
            assert type(point) is Point and function is double
            replies.write(function(point))

if __name__ == "__main__":
    requests, replies = (getattr(channels, sys.argv[2])() for _ in range(2))
    context = multiprocessing.get_context(sys.argv[1])
    child = context.Process(target=serve, args=(requests, replies))
    child.start()
    with requests:
        for size in (1, 1_000_000):
            requests.write((double, Point(np.ones(size))))
    print([(type(point) is Point, int(point.where.sum())) for point in replies])
    child.join()
    ray = sys.modules.get("ray")
    print(child.exitcode, "torch" in sys.modules, bool(ray and ray.is_initialized()))
"""


@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.long)]
)
def test_a_script_keeps_its_classes_and_starts_neither_torch_nor_ray(kind, method, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, script, method, public_name(kind)],
        capture_output=True,
        text=True,
        timeout=LONG,
    )
    assert (done.stdout, done.stderr) == ("[(True, 2), (True, 2000000)]\n0 False False\n", "")


def test_every_reader_sees_every_value_in_order(kind):
    sent = [bytes([number]) * (number**3 % 90_001) for number in range(200)]
    with kind(12, SharedMemoryType(num_shm_buffers=4)) as channel, ExitStack() as stack:
        readers = [stack.enter_context(peer(channel)) for _ in range(12)]
        for reader in readers:
            reader.start(drain)
        write(channel, None, *sent)
        channel.close()
        assert all(reader.result() == sent for reader in readers)


def read_and_add(channel, held, amount):
    array = channel.read(LONG)
    held.setdefault("arrays", []).append(array)
    array[: len(array) // 2] += amount  # the other half stays on whatever pages it came in


def contents(channel, held):
    return [np.unique(array).tolist() for array in held["arrays"]]


@pytest.mark.parametrize("size", [100, 10_000, 100_000, 4 * MB])
def test_readers_do_not_see_each_others_writes_or_later_values(kind, size):
    with kind(3, ONE_SLOT) as channel, ExitStack() as stack:
        readers = {amount: stack.enter_context(peer(channel)) for amount in (1, 2, 3)}
        for value in (10, 20, 30):
            channel.write(np.full(size, value, "u1"), LONG)
            for amount, reader in readers.items():
                reader(read_and_add, amount)
        channel.close()
        for amount, reader in readers.items():
            assert reader(contents) == [[value, value + amount] for value in (10, 20, 30)]


def test_the_slowest_reader_holds_the_writer_back_even_before_it_joins(kind):
    with kind(2, ONE_SLOT) as channel, peer(channel) as slow:
        channel.write(1)
        assert channel.read() == 1
        with pytest.raises(ChannelTimeoutError):
            channel.write(2, 0.05)
        assert slow(read) == 1
        channel.write(2, LONG)
        assert slow(read) == channel.read() == 2


def test_a_second_writer_and_a_spare_reader_are_refused(kind):
    with kind() as channel, peer(channel) as other:
        channel.write(1)
        assert channel.read() == 1
        with pytest.raises(ChannelError, match="one writer"):
            other(write, 2)
        with pytest.raises(ChannelError, match="larger num_readers"):
            other(read)
        channel.write(3)
        assert channel.read() == 3


@pytest.mark.parametrize("closer", ["creator", "writer", "reader", "bystander"])
def test_any_process_may_close_and_late_readers_still_drain(kind, closer):
    with (
        kind(2) as channel,
        peer(channel) as writer,
        peer(channel) as reader,
        peer(channel) as late,
        peer(channel) as bystander,
    ):
        sent = ["small", bytes(MB)]
        writer(write, *sent)
        reader(join_as_reader)
        if closer == "creator":
            channel.close()
        else:
            {"writer": writer, "reader": reader, "bystander": bystander}[closer](close)
        for process in (writer, bystander):
            with pytest.raises(ChannelClosedError):
                process(write, "more")
        if kind is not Channel:
            writer(close)  # or what it has written may still be on its way
        writer.kill()
        assert reader(drain) == late(drain) == sent
        leaks.eventually(lambda: leaks.shared_bytes() == 0)


def drain_later(_, held, pickled):
    return list(pickle.loads(pickled))


def test_a_late_reader_gets_the_values_of_a_channel_that_was_closed_and_dropped(kind):
    with peer(None) as late:
        with kind() as channel:
            pickled = pickle.dumps(channel)
            write(channel, None, 1, 2)
        del channel
        assert late(drain_later, pickled) == [1, 2]


def test_a_dropped_channel_does_not_wait_for_ever_for_its_readers(kind, monkeypatch, caplog):
    monkeypatch.setattr(creator_module, "_LATE_READER_SECONDS", 0.1)
    with kind(2) as channel:
        pickle.dumps(channel)
        channel.write(np.ones(MB, "u1"))
        channel.write(bytes(8 * MB))
        held = channel.read()
    del channel
    leaks.eventually(lambda: leaks.shared_bytes([os.getpid()]) < 2 * MB)
    assert held.all()
    assert "1 reader(s) had not joined" in caplog.text


def has_left(process):
    return lambda: leaks.our_kinds(process.process.pid)[leaks.ARENA] == 0


def test_a_reader_that_gets_a_finished_channel_again_does_not_join_twice(kind):
    with peer(None) as first, peer(None) as second, kind(2) as channel:
        channel.write("once")
        channel.close()
        assert first(drain_later, pickle.dumps(channel)) == ["once"]
        leaks.eventually(has_left(first))
        assert first(drain_later, pickle.dumps(channel)) == []
        assert second(drain_later, pickle.dumps(channel)) == ["once"]


def read_later(_, held, pickled):
    return pickle.loads(pickled).read(LONG)


def test_a_reader_that_gets_a_broken_channel_again_is_told_why(kind):
    with peer(None) as reader, kind() as channel, peer(channel) as writer:
        writer(write, 1)
        assert reader(read_later, pickle.dumps(channel)) == 1
        writer.kill()
        leaks.eventually(lambda: leaks.shared_bytes() == 0)
        with pytest.raises(ChannelBrokenError, match="the writer exited"):
            reader(drain_later, pickle.dumps(channel))


@pytest.mark.parametrize("joined", [True, False])
def test_a_killed_writers_values_are_read_and_then_its_death_is_raised(kind, joined):
    with kind() as channel, peer(channel) as writer:
        if joined:
            channel.ensure_registered_as_reader()
        writer(write, "small", np.ones(MB), bytes(16 * MB))
        if kind is Channel:
            writer.kill()
        small, held, _ = (channel.read(LONG) for _ in range(3))
        writer.kill()  # over TCP, only what has crossed survives it
        with pytest.raises(ChannelBrokenError, match="the writer exited"):
            list(channel)
        assert wait_any([channel], 0) == [channel]
        leaks.eventually(lambda: leaks.shared_bytes() < 9 * MB)
        assert (small, held.sum()) == ("small", MB)


def write_for_ever(channel, held):
    for number in range(10**9):
        channel.write(np.full(number % 5 * 50_000 + 1, number))


def test_a_writer_killed_in_full_flow_leaves_only_whole_values(kind):
    with kind() as channel, peer(channel) as writer:
        writer.start(write_for_ever)
        with pytest.raises(ChannelBrokenError):
            for number, array in enumerate(channel):
                assert (array == number).all()
                if number == 100:
                    writer.signal(signal.SIGKILL)
        assert number >= 100


def test_a_killed_reader_fails_the_writer_and_the_other_readers(kind):
    with kind(2, ONE_SLOT) as channel, peer(channel) as doomed, peer(channel) as other:
        channel.write(np.ones(MB))
        doomed(read_and_add, 1)
        other(read)
        channel.write(2)
        assert other(read) == 2
        other.start(read)
        threading.Timer(0.05, doomed.signal, [signal.SIGKILL]).start()
        for wait in (lambda: channel.write(3, LONG), other.result):
            with pytest.raises(ChannelBrokenError, match="reader 1 of 2 exited"):
                wait()
        leaks.eventually(lambda: leaks.shared_bytes() == 0)


def test_those_who_join_after_a_death_are_told_of_it(kind):
    with kind(2) as channel, peer(channel) as doomed, peer(channel) as watcher:
        doomed(join_as_reader)
        watcher.start(read)
        doomed.kill()
        with pytest.raises(ChannelBrokenError):
            watcher.result()
        for use in (lambda: channel.write(1), lambda: watcher(write, 1)):
            with pytest.raises(ChannelBrokenError, match="reader 1 of 2 exited"):
                use()


def never_leave(channel, held):
    """As if the control thread were held up, and had not yet noted how the channel ended."""
    ChannelEndpoint._may_leave = lambda self: False


def close_and_drop(_, held):
    held.pop("channel").close()


def test_a_reader_that_saw_a_death_is_told_of_it_when_it_writes(kind):
    """The creator has left, which alone would look like a close."""
    with (
        peer(None) as creator,
        creator(create, kind, 2) as channel,
        peer(channel) as doomed,
        peer(channel) as watcher,
    ):
        doomed(join_as_reader)
        watcher(never_leave)
        watcher(join_as_reader)
        doomed.kill()
        with pytest.raises(ChannelBrokenError):
            watcher(read)
        creator(close_and_drop)
        leaks.eventually(has_left(creator))
        with pytest.raises(ChannelBrokenError, match="reader 1 of 2 exited"):
            watcher(write, 1)


def test_the_creator_is_not_needed_once_all_have_joined(kind):
    with peer(None) as creator, creator(create, kind) as channel, peer(channel) as writer:
        writer(write, 1)
        assert channel.read(LONG) == 1
        creator.kill()
        writer(write, bytes(MB))
        writer(close)
        assert list(channel) == [bytes(MB)]


@pytest.mark.parametrize("end", ["reader", "writer"])
def test_nobody_waits_for_a_member_that_a_killed_creator_cannot_admit(kind, end):
    with peer(None) as creator, creator(create, kind, 1, ONE_SLOT) as channel:
        getattr(channel, f"ensure_registered_as_{end}")()
        creator.kill()
        with pytest.raises(ChannelBrokenError, match="had not joined"):
            channel.read(LONG) if end == "reader" else write(channel, None, 1, 2)


def test_joining_after_the_creator_was_killed_is_not_taken_for_a_close(kind):
    with peer(None) as creator, creator(create, kind) as channel:
        creator.signal(signal.SIGKILL)  # and not reaped
        os.waitid(os.P_PID, creator.process.pid, os.WEXITED | os.WNOWAIT)
        for use in (lambda: list(channel), lambda: channel.write(1)):
            with pytest.raises(ChannelBrokenError, match="exited before this one joined"):
                use()
        assert wait_any([channel], 0) == [channel]


def test_joining_after_the_creator_has_closed_is_a_close(kind):
    with peer(None) as creator, creator(create, kind) as channel, peer(channel) as closer:
        closer(close)
        leaks.eventually(has_left(creator))
        assert list(channel) == []


def test_a_paused_creator_cannot_hold_up_a_time_out_or_lose_the_place(kind, monkeypatch):
    monkeypatch.setattr(channel_module, "_JOIN_SECONDS", 0.01)
    with peer(None) as creator, creator(create, kind) as channel:
        creator.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, creator.process.pid, os.WSTOPPED)
        for use in (
            channel.read,
            lambda t: channel.write(0, t),
            lambda t: asyncio.run(channel.read_async(t)),
        ):
            with pytest.raises(ChannelTimeoutError, match="has not answered"):
                use(0.01)
        assert wait_any([channel], 0.01) == []
        creator.signal(signal.SIGCONT)
        channel.write(1, LONG)
        assert channel.read(LONG) == 1


def read_until_interrupted(channel, held):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        return channel.read()
    except KeyboardInterrupt:
        return "interrupted"


def test_ctrl_c_ends_a_wait_and_leaves_the_channel_usable(kind):
    with kind() as channel, peer(channel) as reader:
        assert reader(read_until_interrupted) == "interrupted"
        channel.write(1)
        assert reader(read) == 1


def write_under_fire(channel, held, count):
    """Returns the numbers whose `write` was not interrupted."""

    def interrupt(*_):
        if held.pop("is_writing", False):
            raise KeyboardInterrupt

    channel.ensure_registered_as_writer()
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    finished = []
    for number in range(count):
        value = np.full(number % 3 * 100_000 + 1, number)
        with suppress(KeyboardInterrupt):
            held["is_writing"] = True
            channel.write(value)
            held["is_writing"] = False
            finished.append(number)
    signal.setitimer(signal.ITIMER_REAL, 0)
    channel.close()
    return finished


def test_ctrl_c_leaves_each_value_written_wholly_or_not_at_all(kind):
    with kind(1, ONE_SLOT) as channel, peer(channel) as writer:
        writer.start(write_under_fire, 300)
        seen = []
        for array in channel:
            seen.append(int(array[0]))
            assert np.array_equal(array, np.full(seen[-1] % 3 * 100_000 + 1, seen[-1]))
        finished = writer.result()
    assert len(finished) < 300
    assert seen == sorted({*seen, *finished})


def add_in_place(arrays, held, amount):
    for array in arrays:
        array += amount


def values_of(arrays, held):
    return [np.unique(array).tolist() for array in arrays]


@pytest.mark.parametrize("readers", [1, 2])
def test_values_held_across_a_fork_stay_right_and_private(kind, readers):
    sizes = (100, 100_000, 2 * MB)
    with kind(readers) as channel:
        channel.write([np.full(size, 10, "u1") for size in sizes])
        arrays = channel.read()
        with peer(arrays) as child:
            add_in_place(arrays, None, 1)
            assert child(values_of) == [[10]] * 3
            child(add_in_place, 5)
            assert values_of(arrays, None) == [[11]] * 3
            arrays.clear()
            channel.write([np.full(size, 99, "u1") for size in sizes])
            assert values_of(channel.read(), None) == [[99]] * 3
            channel.close()
            assert child(values_of) == [[15]] * 3
        if readers == 2:
            with peer(channel) as late:
                assert values_of(late(read), None) == [[10]] * 3


def fork_a_sleeper(channel, held):
    channel.write("written")
    if (pid := os.fork()) == 0:
        threading.Event().wait(LONG)
        os._exit(0)
    return pid


def test_a_forked_child_neither_hides_its_parents_death_nor_passes_for_it(kind):
    with kind() as channel, peer(channel) as writer:
        first, second = writer(fork_a_sleeper), writer(fork_a_sleeper)
        try:
            os.kill(first, signal.SIGKILL)
            writer(write, "alive")
            assert [channel.read(LONG) for _ in range(3)] == ["written", "written", "alive"]
            writer.kill()
            with pytest.raises(ChannelBrokenError):
                channel.read(LONG / 2)
        finally:
            os.kill(second, signal.SIGKILL)
