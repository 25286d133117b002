"""A process that comes to a channel too late, or walks away from it, causes no silent loss."""

import logging
import pickle
from types import SimpleNamespace

import pytest

from tensorwire.channels import Channel, ChannelBrokenError, ChannelClosedError, waiting
from tensorwire.channels import channel as channel_module
from tensorwire.channels.standalone import creator as creator_module
from tensorwire.channels.standalone import origin
from tests.channels.test_channel_endings import read_until_broken
from tests.channels.test_channel_processes import read_later
from tests.support import leaks
from tests.support.values import LONG, drain, peer, read, write

pytestmark = pytest.mark.usefixtures("on_loopback")


def wait_for_the_creator_to_leave(channel):
    assert channel._endpoints[0]._left.wait(LONG)


@pytest.mark.parametrize("is_closed", [False, True], ids=["open", "closed"])
def test_the_retry_of_a_reader_that_died_does_not_find_a_clean_end(kind, is_closed):
    with kind() as channel, peer(channel) as first, peer(channel) as retry:
        write(channel, None, 1, 2)
        assert first(read) == 1
        if is_closed:
            channel.close()
        first.kill()
        wait_for_the_creator_to_leave(channel)
        words = "other process.* read" if is_closed else "reader 1 of 1 exited"
        with pytest.raises(ChannelBrokenError, match=words):
            retry(drain)
        with pytest.raises(ChannelClosedError if is_closed else ChannelBrokenError):
            retry(write, 3)
        assert read_until_broken(channel, words) == []


def test_a_channel_that_was_closed_unused_is_empty_wherever_it_is_passed_later(kind):
    with peer(None) as reader:
        with kind() as channel:
            pass
        wait_for_the_creator_to_leave(channel)
        with pytest.raises(ChannelClosedError):
            reader(read_later, pickle.dumps(channel))


def close_unused_channels(_, held):
    origin._ENDINGS_BYTES, pickled = 100, []
    for _ in range(7):
        with Channel() as channel:
            pickled.append(pickle.dumps(channel))
        wait_for_the_creator_to_leave(channel)
    return pickled


def test_a_creator_forgets_old_endings_and_they_then_count_as_errors():
    with peer(None) as creator:
        oldest, *_, recent, newest = map(pickle.loads, creator(close_unused_channels))
        assert list(recent) == list(newest) == []
        assert read_until_broken(oldest, "closed") == []
        files = leaks.descriptors(creator.process.pid).values()
        assert sum(origin._ENDINGS in name for name in files) == 2


def end_with_unread_channels(_, held):
    def sleep(_seconds):
        slept.append(1.0)

    slept, channels = [], [Channel() for _ in range(3)]
    for channel in channels:
        pickle.dumps(channel)
        channel.write(1)
    creator_module.time = channel_module.time = SimpleNamespace(
        sleep=sleep, monotonic=lambda: sum(slept)
    )
    channel_module._finish_before_exit()
    return sum(slept)


def test_the_waits_for_the_readers_of_several_channels_do_not_add_up_at_exit():
    with peer(None) as creator:
        assert creator(end_with_unread_channels) == creator_module._EXIT_SECONDS


def tick(channel):
    """Returns once each of its endpoints here has had a tick."""
    for endpoint in channel._endpoints:
        endpoint.review()
    endpoint._reactor.call_soon((done := waiting.Event()).set)
    assert done.wait(LONG)


def test_a_channel_that_is_held_is_not_reported_as_dropped(kind, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 1e-9)
    held = [kind()]
    write(held[0], None, 1, 2)
    assert held[0].read(LONG) == 1
    pickled, endpoints = pickle.dumps(held[0]), SimpleNamespace(_endpoints=held[0]._endpoints)
    tick(endpoints)
    assert "dropped" not in caplog.text
    held.clear()
    leaks.eventually(lambda: "readers wait" in caplog.text and "hold up the writer" in caplog.text)
    pickle.loads(pickled).close()


class Caller:
    """An actor, as a task would leave these settings in a worker that other tests use."""

    def call(self, channel, log, role, fails):
        waiting.FIRST_WARNING_SECONDS = 1e-9
        logging.getLogger("tensorwire").addHandler(logging.FileHandler(log))
        channel.write(1) if role == "writer" else channel.read(LONG)
        if fails:
            raise KeyError


@pytest.mark.parametrize(
    ("role", "fails"), [("writer", False), ("writer", True), ("reader", False)]
)
def test_a_ray_call_that_leaves_its_channel_open_is_logged(local_cluster, tmp_path, role, fails):
    ray, log = local_cluster, tmp_path / "log"
    actor = ray.remote(Caller).remote()
    with Channel() as channel:
        if role == "reader":
            write(channel, None, 1, 2)
        ray.wait([actor.call.remote(channel, log, role, fails)])
        leaks.eventually(lambda: f"{role} (pid" in log.read_text(), 10)
        if role == "writer":
            assert channel.read(LONG) == 1
    ray.kill(actor)
