"""What crosses between hosts, and when."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from tensorwire.channels import ChannelBrokenError, VersionGoneError
from tensorwire.channels.weights import coordinator, transfers
from tests.hosts.network import ADDRESSES, capturing, inside
from tests.hosts.rig import DRIVER, ONE, TWO, move_to
from tests.hosts.test_tls import environment
from tests.support import certificates, children
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually

from .rig import NBYTES, Peer, Process, copies_in_memory, is_equal, model, reset_connection, sharded


@pytest.fixture
def sent(monkeypatch):
    """The lengths of all that this process sends to other hosts."""
    lengths, runs = [], transfers._runs

    def counting(*args):
        for run in runs(*args):
            lengths.append(len(run))
            yield run

    monkeypatch.setattr(transfers, "_runs", counting)
    return lengths


def has_arrived(channel, version):
    return all(reader.arrived == version for reader in channel.status().readers)


@pytest.mark.parametrize("uses_tls", [False, True])
def test_rows_on_one_host_become_columns_on_others(new_channel, on, tmp_path, uses_tls):
    shapes = {"wide": (3, 1_500_000), "tall": (300_000, 5), "bias": (13,), "whole": (1, 1)}
    readers = on[TWO][0], on[DRIVER][0]
    with environment(certificates.issue(tmp_path) if uses_tls else {}, *on[ONE], *readers):
        channel = new_channel(2)
        for step in (1, 2):
            for rank, writer in enumerate(on[ONE]):
                writer.call("publish", channel, step, 0, shapes, rank=rank)
            for rank, reader in enumerate(readers):
                assert reader.call("load", channel, -1, rank, shapes) == step
        assert is_equal(channel.read()[1], model(2, shapes))


@pytest.mark.parametrize(
    ("shards", "share"),
    [([(-1, 0), (-1, 0)], 0.5), ([(-1, 0), (-1, 1)], 1), ([(-1, 0), (0, 0)], 0.75)],
    ids=["the same", "disjoint", "overlapping"],
)
def test_only_what_a_host_needs_crosses_once_and_before_the_load(
    new_channel, on, sent, shards, share
):
    channel, readers = new_channel(), list(zip(on[ONE], shards, strict=True))
    assert [one.call("load", channel, *shard, timeout=0) for one, shard in readers] == [None] * 2
    assert len(channel.status().readers) == 2
    for step in range(1, 6):
        channel.publish(model(step))
        eventually(lambda step=step: has_arrived(channel, step))
        before = sum(sent)
        assert [one.call("load", channel, *shard, timeout=0) for one, shard in readers] == [
            step
        ] * 2
        assert sum(sent) == before == pytest.approx(step * share * NBYTES, rel=0.01)
    assert copies_in_memory() <= 3 + 3 * share + 0.1


def _read_tied(_, channel):
    state = channel.read()[1]
    return state["in"] is state["out"]


def test_tied_weights_cross_once(new_channel, on, sent):
    channel, tied = new_channel(), np.ones(100_000)
    channel.publish({"in": tied, "out": tied})
    assert on[ONE][0].run(_read_tied, channel) and sum(sent) == tied.nbytes


def test_an_older_version_is_fetched_for_a_reader_that_names_it(new_channel, on):
    channel, (first, second) = new_channel(keep=3), on[ONE]
    for step in (1, 2, 3):
        channel.publish(model(step))
    assert [first.call("load", channel, -1, 0), second.call("load", channel, -1, 1, version=1)] == [
        3,
        1,
    ]


@pytest.fixture
def held_up(monkeypatch):
    """Each transfer from this process begins, and then waits to be released."""
    begun, released, runs = threading.Semaphore(0), threading.Semaphore(0), transfers._runs

    def waiting(*args):
        begun.release()
        assert released.acquire(timeout=MAX_WAIT)
        yield from runs(*args)

    monkeypatch.setattr(transfers, "_runs", waiting)
    yield lambda: begun.acquire(timeout=MAX_WAIT), released.release
    released.release(100)


def test_a_slow_link_gives_whole_versions_though_newer_ones_evict_them(new_channel, on, held_up):
    channel, (reader, _), (wait_for_start, release) = new_channel(keep=1), on[ONE], held_up
    channel.publish(model(1))
    assert reader.call("load", channel, timeout=0) is None and wait_for_start()
    for step in range(2, 6):
        channel.publish(model(step))
    release()
    assert wait_for_start()
    assert reader.call("load", channel, newer_than=0, timeout=0) == 1
    release()
    assert reader.call("load", channel) == 5
    eventually(lambda: copies_in_memory() <= 4)


@pytest.mark.parametrize("harm", ["dies", "is paused"])
def test_a_reader_fetches_for_itself_if_its_neighbour_stops(
    new_channel, new_process, on, held_up, harm, monkeypatch
):
    monkeypatch.setattr(coordinator, "_SILENT_SECONDS", 0.5)
    channel, neighbour, (wait_for_start, release) = new_channel(), new_process(ONE), held_up
    channel.publish(model(1))
    assert neighbour.call("load", channel, timeout=0) is None and wait_for_start()
    if harm == "dies":
        neighbour.kill()
    with nullcontext() if harm == "dies" else stopped(neighbour.pid):
        release(2)
        assert on[ONE][0].call("load", channel) == 1
    if harm == "is paused":
        assert neighbour.call("load", channel) == 1


def test_a_dead_writers_neighbour_serves_its_shards(new_channel, new_process, on):
    channel, writers = new_channel(2), [new_process(ONE), on[ONE][0]]
    for rank, writer in enumerate(writers):
        writer.call("publish", channel, 1, 0, rank=rank)
    channel.status()  # so the neighbour has heard of the version
    writers[0].kill()
    assert on[TWO][0].call("load", channel, -1, 1) == 1


def test_when_a_writers_host_is_lost_its_version_lives_on_where_it_was_copied(
    new_channel, new_process, on
):
    channel, writer = new_channel(), new_process(ONE)
    writer.call("publish", channel, 1)
    assert on[TWO][0].call("load", channel, -1, 0) == 1
    writer.kill()
    eventually(lambda: not channel.status().writers[0].is_alive)
    assert (
        on[TWO][1].call("load", channel, -1, 0) == on[DRIVER][0].call("load", channel, -1, 0) == 1
    )
    with pytest.raises(VersionGoneError, match="version 1 is lost"):
        on[DRIVER][1].call("load", channel, -1, 1)
    assert channel.publish(model(2), version=2) == on[TWO][1].call("load", channel, -1, 1) == 2


def _publish_and_return(channel, address):
    move_to(None, address)
    channel.publish(model(1))


def test_a_writers_program_ends_only_once_its_last_version_has_crossed(new_channel):
    channel, target = new_channel(), sharded(model(0), -1, 0)
    assert channel.load(target, timeout=0) is None
    writer = children.CONTEXT.Process(target=_publish_and_return, args=(channel, ONE))
    writer.start()
    writer.join(MAX_WAIT)
    writer.close()
    assert channel.load(target, timeout=0) == 1 and is_equal(target, sharded(model(1), -1, 0))


def test_a_process_whose_connection_is_reset_joins_again_as_itself(new_channel, on):
    channel, writer, reader = new_channel(), on[ONE][0], on[TWO][0]
    assert writer.call("publish", channel, 1) == reader.call("load", channel) == 1
    writer.run(reset_connection, channel), reader.run(reset_connection, channel)
    assert on[DRIVER][0].call("load", channel) == 1
    assert writer.call("publish", channel, 2) == reader.call("load", channel) == 2


def _take_address(_, address):
    os.environ["TENSORWIRE_ADDRESS"] = address


@pytest.fixture
def across(_network, new_channel, monkeypatch):
    """A channel, a writer and a reader, in three network namespaces."""
    monkeypatch.setenv("TENSORWIRE_ADDRESS", ADDRESSES["driver"])
    processes = []
    for host in ("one", "two"):
        with inside(_network.names[host]):
            processes.append(Process(Peer))
        processes[-1].run(_take_address, ADDRESSES[host])
    with inside(_network.names["driver"]), new_channel(peer_timeout=3) as channel:
        yield channel, *processes
    for process in processes:
        process.end()


@pytest.mark.long
def test_a_cut_between_writer_and_reader_is_an_error_until_it_is_mended(_network, across):
    channel, writer, reader = across
    assert writer.call("publish", channel, 1) == reader.call("load", channel) == 1
    with _network.cut("one", "two"), ThreadPoolExecutor(1) as thread:
        writer.call("publish", channel, 2)
        error = thread.submit(reader.call, "load", channel).exception(MAX_WAIT)
        assert isinstance(error, ChannelBrokenError) and "cannot reach 192.0.2.2" in str(error)
        assert reader.call("load", channel, version=1) == 1
    eventually(lambda: has_arrived(channel, 2))
    assert reader.call("load", channel) == 2


def _publish_text(_, channel, text):
    channel.publish({"text": np.frombuffer(text, np.uint8)})


def _read_text(_, channel):
    return channel.read()[1]["text"].tobytes()


@pytest.mark.long
@pytest.mark.parametrize("uses_tls", [False, True])
def test_weights_can_be_overheard_only_without_tls(
    _network, new_channel, new_process, tmp_path, uses_tls
):
    namespace, text = _network.names["driver"], b"these weights are secret" * 10
    with environment(certificates.issue(tmp_path) if uses_tls else {}), inside(namespace):
        writer, reader = new_process(ONE), new_process(TWO)
        with capturing(namespace) as seen, new_channel() as channel:
            writer.run(_publish_text, channel, text)
            assert reader.run(_read_text, channel) == text
    assert (text in seen) != uses_tls
