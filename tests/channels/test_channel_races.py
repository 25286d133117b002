"""A TcpChannel whose threads meet in a rare order, or fail. Each test forces that order."""

import itertools
import signal
import socket
import sys
import threading
import time
import weakref
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import Channel, ChannelBrokenError, TcpChannel
from tensorwire.channels.control.descriptors import not_inherited
from tensorwire.channels.standalone import endpoint, remote
from tensorwire.channels.transport.tcp.relay import Relay
from tensorwire.channels.transport.tcp.sender import Sender
from tests.channels.kinds import AllRemote, create
from tests.channels.test_channel_tcp import pause
from tests.dag.test_interrupts import interrupted
from tests.support import faults, leaks
from tests.support.values import LONG, MB, close, drain, join_as_reader, peer, read, write

pytestmark = pytest.mark.usefixtures("on_loopback")


def before_first_call(patch, owner, name, action):
    function = getattr(owner, name)

    def once(*args):
        patch.setattr(owner, name, function)
        action()
        return function(*args)

    patch.setattr(owner, name, once)


def close_while_dialling(channel, held):
    before_first_call(pytest.MonkeyPatch(), remote, "connect", channel.close)
    channel.write(1)
    return list(channel)


def test_a_finalizer_that_closes_on_the_thread_that_dials_does_not_wait_for_itself():
    with AllRemote() as channel, peer(channel) as both:
        assert both(close_while_dialling) == [1]


def join_and_close(channel, held):
    channel.ensure_registered_as_reader()
    channel.close()


def test_a_reader_that_closes_as_it_is_called_still_gets_its_values(monkeypatch):
    with AllRemote() as channel, peer(channel) as reader:
        before_first_call(monkeypatch, Relay, "forward", partial(time.sleep, 0.3))
        channel.write(1)
        reader(join_and_close)
        assert reader(drain) == [1]


def fail_with(error):
    raise error


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(Relay, "start", RuntimeError), (Sender, "queue", MemoryError)],
    ids=["starting", "running"],
)
def test_a_relay_that_failed_one_reader_serves_the_next(monkeypatch, owner, name, error):
    with AllRemote(2) as channel, ExitStack() as stack:
        writer, unlucky, late = (stack.enter_context(peer(channel)) for _ in range(3))
        writer(write, 1)
        writer(close)
        before_first_call(monkeypatch, owner, name, partial(fail_with, error("none left")))
        with pytest.raises(ChannelBrokenError):
            unlucky(drain)
        assert late(drain) == [1]


def test_a_reader_that_is_given_up_halfway_does_not_see_a_close(monkeypatch):
    with AllRemote() as channel, peer(channel) as writer, peer(channel) as late:
        writer(write, 1, 2)
        writer(close)
        uplink = channel._endpoints[0]._uplink

        def lose_keepalive():
            uplink._soon(uplink._lose, 1)
            assert uplink.all_sent.wait(LONG)

        before_first_call(monkeypatch, Sender, "queue", lose_keepalive)
        with pytest.raises(ChannelBrokenError):
            late(drain)


def hold_up_control_thread(channel, held):
    has_begun = threading.Event()
    channel._writer._reactor.call_soon(lambda: (has_begun.set(), time.sleep(0.5)))
    has_begun.wait(LONG)


def write_for_ever(channel, held):
    write(channel, held, *range(1000))


def test_the_loss_of_a_remote_reader_is_named_though_the_creator_hears_first():
    with TcpChannel(2) as channel, ExitStack() as stack:
        writer, over_tcp, sharing = (stack.enter_context(peer(channel)) for _ in range(3))
        over_tcp(join_as_reader)
        writer(write, 1)
        assert [over_tcp(read), sharing(read)] == [1, 1]
        writer(hold_up_control_thread)
        over_tcp.kill()
        with pytest.raises(ChannelBrokenError, match=r"reader 1 of 2 exited .* its host \(127"):
            writer(write_for_ever)
        with pytest.raises(ChannelBrokenError, match=r"reader 1 of 2 exited .* its host \(127"):
            sharing(drain)


def test_a_readers_close_and_exit_that_the_creator_hears_together_are_a_close(monkeypatch):
    monkeypatch.setattr(endpoint, "SETTLE_SECONDS", 0.2)
    with peer(None) as creator, creator(create, AllRemote, 2) as channel, ExitStack() as stack:
        writer, hasty = (stack.enter_context(peer(channel)) for _ in range(2))
        writer(write, 1)
        pause(writer)
        hasty(join_as_reader)
        pause(creator)
        hasty(close)
        hasty.kill()
        creator.signal(signal.SIGCONT)
        channel.ensure_registered_as_reader()
        writer.signal(signal.SIGCONT)
        assert list(channel) == [1]


def keep_the_last_of(channel, held, count):
    for _ in range(count):
        held["value"] = channel.read(LONG)


def test_a_held_value_does_not_pin_what_a_dead_writer_had_for_a_remote_reader():
    with TcpChannel(2) as channel, ExitStack() as stack:
        writer, over_tcp, sharing = (stack.enter_context(peer(channel)) for _ in range(3))
        over_tcp(join_as_reader)
        pause(over_tcp)
        writer(write, *[np.ones(MB, np.uint8)] * 8)
        sharing(keep_the_last_of, 8)
        writer.kill()
        leaks.eventually(lambda: MB <= leaks.shared_bytes([sharing.process.pid]) < 3 * MB)


def test_ctrl_c_is_not_swallowed_while_a_channel_is_collected():
    for at in itertools.count():
        with Channel() as channel:
            channel.write(1)
        held = [channel]
        del channel
        if not interrupted(held.clear, at):
            break


def test_no_python_code_runs_when_a_channel_or_a_socket_is_forgotten():
    """Ctrl-C would be swallowed there, even in the standard library's code."""
    with Channel() as channel:
        channel.write(1)
    held, calls = [channel, not_inherited(socket.socket())], []
    held[1].close()
    watched = list(map(weakref.ref, held))
    del channel
    with faults.no_collections():
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        held.clear()
        sys.setprofile(None)
    assert calls == []
    leaks.eventually(lambda: not any(ref() for ref in watched))
