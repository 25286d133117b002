"""What holds for Channel, in shared memory, and not for TcpChannel."""

import dataclasses
import gc
import resource
import socket
import threading

import pytest

from tensorwire.channels import Channel, ChannelBrokenError, ChannelError, wait_any
from tensorwire.channels.control import listener as listener_module
from tensorwire.channels.control.rendezvous import LeaderAddress
from tests.support import leaks
from tests.support.values import LONG, peer, read


def test_closing_the_last_channel_turns_away_a_client_that_is_halfway_in():
    gc.disable()
    try:
        with socket.socket(socket.AF_UNIX) as client:
            with Channel() as channel:
                credentials = channel._origin.address.credentials
                client.connect(f"\0{credentials.name}")
                listener_module.prove(client, credentials)
            leaks.eventually(lambda: not any("tensorwire" in t.name for t in threading.enumerate()))
            assert wait_any([client], 0) == [client]
    finally:
        gc.enable()


def test_a_channel_from_another_host_says_so_rather_than_seem_empty():
    with Channel() as channel:
        arrive, (origin, kind) = channel.__reduce__()
        elsewhere = dataclasses.replace(
            origin, machine="other", address=LeaderAddress(listener_module.Credentials())
        )
        with pytest.raises(ChannelError, match="another host"):
            list(arrive(elsewhere, kind))


def test_more_readers_than_descriptors_fit_in_one_message():
    with Channel(210) as channel, peer(channel) as reader:
        channel.write("hello")
        assert reader(read) == "hello"
        reader.kill()
        leaks.eventually(lambda: wait_any([channel]) and channel.read() == "hello")
        with pytest.raises(ChannelBrokenError):
            channel.read(LONG)


def create_with_few_descriptors(_, held):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    Channel(100)


def test_running_out_of_descriptors_names_the_limit_and_frees_the_rest():
    with peer(None) as creator:
        with pytest.raises(OSError, match="ulimit -n"):
            creator(create_with_few_descriptors)
        leaks.eventually(lambda: leaks.our_kinds(creator.process.pid)[leaks.ARENA] == 0)
