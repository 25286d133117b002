"""What crosses between hosts, and how much of it waits."""

import itertools
import os
import zlib

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError, ChannelError, ChannelTimeoutError
from tensorwire.channels._native._core import LEASE_MIN_BYTES
from tensorwire.channels.transport.shm import memory
from tensorwire.channels.transport.tcp.records import OFFER_BYTES, WINDOW_BYTES
from tensorwire.dag import InputNode, MultiOutputNode
from tests.dag.test_random_graphs import exercise
from tests.support import leaks
from tests.support.actors import MAX_WAIT
from tests.support.faults import fatal_to_copy, larger_than_any_machine, stopped
from tests.support.plain_cluster import PlainActor, compile_plain
from tests.support.random_graphs import Mixer

from .rig import MB, ONE, TWO, actors_on, bytes_received, fan_out, long, move_to, pattern, pipeline


def received_during(action, actors):
    """By these actors together. Neighbours share a socket, which counts once."""

    def counts():
        return {k: v for actor in actors for k, v in actor.run(bytes_received).items()}

    before = counts()
    action()
    return sum(count - before.get(sock, 0) for sock, count in counts().items())


def spoil(array):
    """Returns the checksum that it had."""
    checksum = zlib.crc32(array)
    array[:] = 0
    return checksum


@pytest.mark.parametrize("from_an_actor", [False, True])
def test_a_large_value_for_several_readers_on_one_host_crosses_once(actors, from_an_actor):
    *readers, writer, local = actors
    with InputNode() as value:
        source = writer.bind("echo", value) if from_an_actor else value
        output = MultiOutputNode([r.bind("apply", spoil, source) for r in (*readers, local)])
    value = pattern(8 * MB)

    def run():
        assert [ref.get(MAX_WAIT) for ref in graph.execute(value)] == [zlib.crc32(value)] * 3

    with compile_plain(output) as graph:
        assert 8 * MB < received_during(run, readers) < 8 * MB + 4096


def wait_then_size(value):
    return value.size if isinstance(value, np.ndarray) else value.pass_through()


@pytest.mark.parametrize("size", [1, pytest.param(16 * MB, marks=pytest.mark.long)])
def test_back_pressure_bounds_memory_behind_a_stuck_reader(actors, gate, size):
    with fan_out(actors[0], function=wait_then_size, submit_timeout=1) as graph:
        graph.execute(gate)
        gate.wait_until_reached()
        # A ring on each host, and the window between them.
        most = min(3 * memory.DEFAULT_CAPACITY, (2 * memory.QUEUED_BYTES + WINDOW_BYTES) // size)
        value, refs = pattern(size), []
        with pytest.raises(ChannelTimeoutError):
            while len(refs) <= most + 3:
                refs += graph.execute(value)
        # Both hosts may have blocks for the window, and the value that found no room had one.
        window = min(memory.DEFAULT_CAPACITY, WINDOW_BYTES // size)
        assert leaks.shared_bytes() < (most + window + 1) * size + 4 * MB
        gate.open()
        assert {ref.get(MAX_WAIT) for ref in refs} == {size}


def test_teardown_frees_what_was_waiting_to_be_sent(actors, footprint):
    a, _, b, _ = actors
    graph = fan_out(a, b, teardown_timeout=0)
    with stopped(a.process.pid), stopped(b.process.pid):
        (ref, _) = graph.execute(pattern(64 * MB))
        graph.teardown()
        with pytest.raises(ChannelClosedError):
            ref.get(MAX_WAIT)
    assert footprint.is_restored(), graph


def xor(*arrays):
    return np.bitwise_xor.reduce(arrays)


def test_large_messages_in_both_directions_and_in_cycles(actors):
    """Each is larger than the sockets' buffers, and everyone writes before anyone reads."""
    size, seeds = 12 * MB, range(len(actors))
    with InputNode() as start:
        values = [a.bind("apply", pattern, size, start[seed]) for seed, a in enumerate(actors)]
        for _ in range(2):
            values = [actor.bind("apply", xor, *values[:3]) for actor in actors]
    with compile_plain(MultiOutputNode(values[1:3]), also=[]) as graph:
        submitted = [graph.execute(*(n + seed for seed in seeds)) for n in range(4)]
        for n, refs in enumerate(submitted):
            expected = xor(*(pattern(size, n + seed) for seed in range(3)))
            assert all(np.array_equal(ref.get(MAX_WAIT), expected) for ref in refs)


def checksums(*arrays):
    return list(map(zlib.crc32, arrays))


def test_many_routes_of_one_connection_read_in_the_opposite_order(actors):
    a, _, b, _ = actors
    count, size = 48, 2 * MB
    assert count * size > WINDOW_BYTES
    with InputNode() as inp:
        written = [a.bind("echo", inp[index]) for index in reversed(range(count))]
        output = b.bind("apply", checksums, *[b.bind("echo", node) for node in written[::-1]])
    values = [pattern(size, seed) for seed in range(count)]
    with compile_plain(output) as graph:
        refs = [graph.execute(*values) for _ in range(3)]
        assert [ref.get(MAX_WAIT) for ref in refs] == [checksums(*values)] * 3


def test_values_of_awkward_sizes(actors):
    edges = [0, 480, LEASE_MIN_BYTES, 2 * LEASE_MIN_BYTES, 512 << 10]
    sizes = [edge + step for edge in edges for step in range(-48, 3) if edge + step >= 0]
    values = [pattern(size, size) for size in sizes]
    with pipeline(*actors) as graph:
        for value, result in zip(values, graph.map(values), strict=True):
            assert np.array_equal(result, value) and result.flags.writeable
        values = [value.tobytes() for value in values]
        assert list(graph.map(values)) == values


GRID = pattern(4 * MB).view(np.uint32).reshape(1024, 1024)
MANY_FRAMES = {
    "small": lambda: [pattern(5000 + n % 7, n) for n in range(3000)],
    "large": lambda: [pattern(LEASE_MIN_BYTES + n % 3, n) for n in range(1100)],
    "mixed": lambda: [pattern([0, 70_000, 1, 65_535, 0][n % 5], n) for n in range(1500)],
    "empty": lambda: [np.empty((0, n)) for n in range(2000)],
    "layouts": lambda: [
        *(GRID, GRID.T, GRID[::2, ::-1], GRID[:40].T, np.array(1.5), GRID.astype(">u4")),
        *(GRID.view("datetime64[s]"), GRID.view("u2,u2"), GRID.view(np.float16) > 0),
    ],
}


@pytest.mark.parametrize("kind", ["small", long("large"), "mixed", "empty", "layouts"])
def test_values_of_many_frames(actors, kind):
    def described(arrays):
        return [(array.dtype, array.shape, zlib.crc32(array.tobytes())) for array in arrays]

    value = MANY_FRAMES[kind]()
    with pipeline(actors[0], actors[2]) as graph:
        for ref in [graph.execute(value) for _ in range(2)]:
            assert described(ref.get(MAX_WAIT)) == described(value)


def checksums_of_list(arrays):
    return checksums(*arrays)


def set_headroom(_instance, size):
    vars(memory).setdefault("_real_headrooms", memory._headrooms)
    memory._headrooms = (lambda: [(size, "the test's limit")]) if size else memory._real_headrooms


@pytest.mark.parametrize("from_an_actor", [False, True])
def test_no_memory_on_the_receiving_host_fails_one_execution(actors, from_an_actor):
    poor, _, other, _ = actors
    large = [pattern(MB), pattern(16 * MB), pattern(100), pattern(MB)]
    with pipeline(*[other] * from_an_actor, poor) as graph:
        poor.run(set_headroom, 4 * MB)
        try:
            before, failed, after = map(graph.execute, [pattern(MB), large, pattern(MB, 1)])
            with pytest.raises(MemoryError, match="the test's limit"):
                failed.get(MAX_WAIT)
            assert np.array_equal(before.get(MAX_WAIT), pattern(MB))
            assert np.array_equal(after.get(MAX_WAIT), pattern(MB, 1))
        finally:
            poor.run(set_headroom, None)
        assert all(map(np.array_equal, graph.execute(large).get(MAX_WAIT), large))


@pytest.mark.long
@pytest.mark.parametrize("from_an_actor", [long(False), True])
def test_a_huge_value_crosses_only_to_a_host_with_memory_for_it(actors, from_an_actor):
    poor, _, rich, _ = actors
    with InputNode() as value:
        value = actors[3].bind("echo", value) if from_an_actor else value
        output = MultiOutputNode([a.bind("apply", checksums_of_list, value) for a in (poor, rich)])
    small, huge = [pattern(MB)], [pattern(100), pattern(OFFER_BYTES), pattern(MB, 1)]
    with compile_plain(output) as graph:

        def send_and_be_refused():
            before, (refused, _), after = map(graph.execute, [small, huge, small])
            with pytest.raises(MemoryError, match="the test's limit"):
                refused.get(MAX_WAIT)
            assert [ref.get(MAX_WAIT) for ref in before + after] == [checksums(*small)] * 4

        poor.run(set_headroom, 4 * MB)
        try:
            assert received_during(send_and_be_refused, [poor]) < 3 * MB
        finally:
            poor.run(set_headroom, None)
        assert [ref.get(MAX_WAIT) for ref in graph.execute(huge)] == [checksums(*huge)] * 2


def test_a_huge_value_reaches_one_host_while_the_next_is_paused(actors):
    first, _, paused, _ = actors
    with fan_out(first, paused) as graph:
        with stopped(paused.process.pid):
            refs = graph.execute(pattern(OFFER_BYTES))
            leaks.eventually(lambda: sum(first.run(bytes_received).values()) > OFFER_BYTES)
        assert [ref.get(MAX_WAIT) for ref in refs] == [OFFER_BYTES] * 2


@pytest.mark.long
@pytest.mark.parametrize("from_an_actor", [False, long(True)])
def test_a_reader_that_dies_before_it_answers_an_offer_fails_the_waiter(actors, from_an_actor):
    (doomed,) = actors_on(TWO)
    try:
        with InputNode() as value:
            source = actors[0].bind("echo", value) if from_an_actor else value
            output = doomed.bind("apply", len, source)
        with compile_plain(output) as graph:
            with stopped(doomed.process.pid):
                ref = graph.execute(pattern(OFFER_BYTES))
                with pytest.raises(ChannelTimeoutError):
                    ref.get(3)
                doomed.process.kill()
            with pytest.raises(ChannelError, match=f"pid {doomed.process.pid}.* died"):
                ref.get(MAX_WAIT)
    finally:
        doomed.end()


@pytest.mark.parametrize("to_an_actor", [False, True])
def test_a_result_too_large_for_any_host_fails_at_once(actors, to_an_actor):
    with InputNode() as order:
        result = actors[0].bind("obey", order)
        result = actors[2].bind("echo", result) if to_an_actor else result
    with compile_plain(result) as graph:
        for _ in range(3):  # more than the window holds
            with pytest.raises(MemoryError, match="are left under"):
                graph.execute(larger_than_any_machine).get(MAX_WAIT)
        assert graph.execute(1).get(MAX_WAIT) == 1


def test_a_send_that_fails_half_way_tears_no_message_and_gives_the_cause(actors):
    writer, _, reader, _ = actors
    with InputNode() as order:
        output = reader.bind("record", writer.bind("obey", order))
    with compile_plain(output) as graph, pytest.raises(ChannelError, match="Bad address"):
        graph.execute(fatal_to_copy).get(MAX_WAIT)
    assert reader.call("history") == []
    assert writer.call("echo", 1) == 1


def test_random_graphs(plain_driver):
    mixers = [PlainActor(Mixer) for _ in range(3)]

    def bind(actor, returns, args, kwargs):
        return mixers[actor].bind("mix", *args, num_returns=returns, **kwargs)

    layouts = list(itertools.product([os.environ["TENSORWIRE_ADDRESS"], ONE, TWO], repeat=3))[1::2]
    try:
        for seed, layout in enumerate(layouts):
            for mixer, address in zip(mixers, layout, strict=True):
                mixer.run(move_to, address)
                mixer.call("reset")
            exercise(seed, bind, compile_plain, lambda: [m.call("get_state") for m in mixers])
    finally:
        for mixer in mixers:
            mixer.end()
