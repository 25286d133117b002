"""What is particular to TcpChannel: addresses, ports, the secret, slow peers and lost hosts."""

import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from tensorwire.channels import (
    Channel,
    ChannelBrokenError,
    ChannelClosedError,
    ChannelTimeoutError,
    SharedMemoryType,
    TcpChannel,
    wait_any,
    waiting,
)
from tensorwire.channels.control import framing, rendezvous, sockets
from tensorwire.channels.control import listener as listener_module
from tensorwire.channels.standalone import endpoint as endpoint_module
from tensorwire.channels.standalone.creator import Creator
from tensorwire.channels.standalone.remote import Downlink, Uplink
from tensorwire.channels.transport.tcp import records
from tensorwire.channels.transport.tcp.sender import Sender
from tests.channels.kinds import AllRemote, create
from tests.support import leaks, scripts
from tests.support.ports import free_ports
from tests.support.values import LONG, MB, close, drain, join_as_reader, peer, read, write

_LISTENING = "0A"


def tcp_sockets(pid="self"):
    """The state, address and port of each IPv4 TCP socket that a process has."""
    own, found = set(leaks.descriptors(pid).values()), []
    for fields in map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:]):
        if f"socket:[{fields[9]}]" in own:
            address, port = fields[1].split(":")
            found.append((fields[3], socket.inet_ntoa(bytes.fromhex(address)[::-1]), int(port, 16)))
    return found


def listeners(pid="self"):
    return {(address, port) for state, address, port in tcp_sockets(pid) if state == _LISTENING}


@pytest.fixture(autouse=True)
def no_sockets_left(on_loopback):
    before = len(tcp_sockets())
    yield
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():  # its own come and go
        leaks.eventually(lambda: len(tcp_sockets()) <= before)


def pause(process):
    process.signal(signal.SIGSTOP)
    wait_until_paused(process)


def wait_until_paused(process):
    os.waitid(os.P_PID, process.process.pid, os.WSTOPPED)


def pause_after(_, held, kind, name):
    """Has this process stop itself, once, when that method returns."""
    method = getattr(kind, name)

    def pausing(*args):
        setattr(kind, name, method)
        return (method(*args), signal.raise_signal(signal.SIGSTOP))[0]

    setattr(kind, name, pausing)


def as_seen_from(channel, machine=None, **changes):
    """Another process's copy of the channel, with these facts about its address changed."""
    arrive, (origin, kind) = channel.__reduce__()
    secret = changes.pop("credentials", origin.address.credentials).secret
    credentials = listener_module.Credentials(secret=secret)
    address = dataclasses.replace(origin.address, credentials=credentials, **changes)
    origin = dataclasses.replace(origin, address=address, machine=machine or origin.machine)
    return arrive(origin, kind)


def arenas_of(process):
    held = leaks.descriptors(process.process.pid)
    return {os.stat(path).st_ino for path, target in held.items() if leaks.ARENA in target}


def test_the_ends_share_no_memory():
    with AllRemote() as channel, peer(channel) as writer, peer(channel) as reader:
        writer(write, np.arange(MB))
        assert (reader(read) == np.arange(MB)).all()
        assert arenas_of(writer) and arenas_of(reader)
        assert not arenas_of(writer) & arenas_of(reader)


def test_each_reader_gets_its_own_transport():
    """Only one that joins after the writer is known to share a host with it."""
    one_slot = SharedMemoryType(num_shm_buffers=1)
    with TcpChannel(2, one_slot) as channel, ExitStack() as stack:
        writer, early, late = (stack.enter_context(peer(channel)) for _ in range(3))
        early(join_as_reader)
        writer(write, np.arange(MB))
        for reader in (late, early):
            with pytest.raises(ChannelTimeoutError):
                writer(write_briefly)
            assert (reader(read) == np.arange(MB)).all()
        assert arenas_of(late) == arenas_of(writer) and not tcp_sockets(late.process.pid)
        assert arenas_of(early) - arenas_of(writer)
        writer(write, "last")
        assert [early(read), late(read)] == ["last"] * 2
        early.kill()
        with pytest.raises(ChannelBrokenError, match="reader 1 of 2 exited"):
            late(read)


def write_briefly(channel, held):
    channel.write("no room", 0.05)


def test_readers_of_both_kinds_outlive_the_creator():
    with peer(None) as creator, creator(create, TcpChannel, 2) as channel, ExitStack() as stack:
        writer, early, late = (stack.enter_context(peer(channel)) for _ in range(3))
        early(join_as_reader)
        writer(write, 1)
        assert late(read) == 1
        creator.kill()
        writer(write, 2)
        late(close)
        assert (early(drain), late(drain)) == ([1, 2], [2])


def join_from_afar(channel, held):
    rendezvous.LeaderAddress.is_remote = True
    return list(channel)


def test_the_creator_serves_a_late_remote_reader_from_a_dead_writers_memory():
    with TcpChannel() as channel, peer(channel) as writer, peer(channel) as late:
        writer(write, 1, bytes(MB))
        writer(close)
        writer.kill()
        assert late(join_from_afar) == [1, bytes(MB)]


def test_listeners_keep_to_the_address_and_the_range_and_a_readers_closes_once_called():
    before, ports = listeners(), free_ports(2)
    with AllRemote(address="127.0.0.2", port_range=ports) as channel, peer(channel) as reader:
        reader(join_as_reader)
        opened = (listeners() - before) | listeners(reader.process.pid) - before
        assert [(address, port in ports) for address, port in opened] == [("127.0.0.2", True)] * 2
        channel.write(1)
        assert reader(read) == 1
        assert listeners(reader.process.pid) <= before


def test_a_full_range_is_named_and_uses_up_no_reader(monkeypatch):
    monkeypatch.setattr(sockets, "_PORT_WAIT_SECONDS", 0.01)
    first, last = free_ports(2)
    with socket.create_server(("127.0.0.1", first)) as squatter:
        with pytest.raises(OSError, match=f"from {first} to {first} is in use on 127"):
            AllRemote(port_range=first)
        with AllRemote(port_range=f"{first}-{last}") as channel:
            channel.write("kept")
            with pytest.raises(OSError, match="widen the range"):
                channel.read(LONG)
            squatter.close()
            assert channel.read(LONG) == "kept"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("address", value) for value in ("", "0.0.0.0", "::", "[::]", 7)),
        *(("port_range", value) for value in ((2, 1), 0, "many", (1, 70_000))),
        *(("peer_timeout", value) for value in (None, 0, "10")),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        AllRemote(**{name: value})


@pytest.mark.parametrize(
    "junk", [bytes(64), b"GET /" * 999, framing.pack(["close"]) * 9], ids=["0", "text", "request"]
)
def test_garbage_at_any_listener_is_turned_away(junk):
    before = listeners()
    with AllRemote() as channel:
        channel.ensure_registered_as_reader()
        opened = listeners() - before
        assert len(opened) == 2
        for endpoint in opened:
            with socket.create_connection(endpoint, LONG) as client:
                client.recv(listener_module._GREETING.size, socket.MSG_WAITALL)
                client.sendall(junk)
                with suppress(ConnectionResetError):
                    assert client.recv(1) == b""
        channel.write("unharmed")
        assert channel.read(LONG) == "unharmed"


def test_a_wrong_secret_cannot_join_and_closes_nothing():
    with AllRemote() as channel:
        with as_seen_from(
            channel, credentials=listener_module.Credentials(), machine="other"
        ) as impostor:
            for use in (impostor.read, lambda: impostor.write(0)):
                with pytest.raises(ChannelBrokenError, match="cannot reach"):
                    use()
        channel.write(1)
        assert channel.read(LONG) == 1


def test_an_unreachable_creator_is_named_and_not_taken_for_a_close():
    with AllRemote() as channel, socket.socket() as deaf:
        deaf.bind(("127.0.0.2", 0))
        endpoint = sockets.Endpoint(*deaf.getsockname())
        with pytest.raises(ChannelBrokenError) as raised:
            list(as_seen_from(channel, endpoint=endpoint, machine="other"))
    assert f"127.0.0.1 cannot reach 127.0.0.2 on port {endpoint.port}" in str(raised.value)


def has_left(channel):
    return channel._endpoints[0]._left.wait(LONG)


@pytest.mark.parametrize("where", ["creator", "elsewhere"])
def test_a_late_reader_that_would_get_its_creators_port_does_not_call_itself(where):
    with AllRemote(port_range=free_ports(1)) as channel, peer(channel) as other:
        channel.close()
        assert has_left(channel)
        with pytest.raises(ChannelClosedError):
            other(read) if where == "elsewhere" else channel.read(LONG)


def test_a_reader_holds_no_port_until_its_creator_has_answered(monkeypatch, caplog):
    """Nobody would answer there, and others may call it in search of their own creators."""
    monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 0.05)
    before = listeners()
    with (
        peer(None) as creator,
        creator(create, AllRemote) as channel,
        ThreadPoolExecutor() as pool,
    ):
        pause(creator)
        joining = pool.submit(channel.ensure_registered_as_reader)
        try:
            leaks.eventually(lambda: "Joining a channel" in caplog.text)
            assert listeners() <= before
        finally:
            creator.signal(signal.SIGCONT)
        joining.result(LONG)


def test_a_silent_server_on_the_port_of_this_processs_old_channel_is_not_called():
    channel = AllRemote()
    channel.close()
    assert has_left(channel)
    with socket.create_server(channel._origin.address.endpoint) as server:
        for use in (channel.read, lambda timeout: channel.write(1, timeout)):
            with pytest.raises(ChannelClosedError):
                use(LONG)
        assert wait_any([server], 0) == []


def test_a_silent_server_on_a_dead_creators_port_does_not_pass_for_a_pause(monkeypatch):
    for module in (listener_module, rendezvous):
        monkeypatch.setattr(module, "HANDSHAKE_SECONDS", 0.5)
    with peer(None) as creator, creator(create, AllRemote) as channel:
        creator.kill()
        with (
            socket.create_server(channel._origin.address.endpoint),
            pytest.raises(ChannelBrokenError, match="exited before this one joined"),
        ):
            channel.read(LONG)


@contextmanager
def speaking_first(greeting, endpoint):
    def greet():
        with server.accept()[0] as client, suppress(ConnectionResetError):
            client.settimeout(LONG)
            client.sendall(greeting)
            assert client.recv(1) == b""

    with socket.create_server(endpoint) as server, ThreadPoolExecutor() as pool:
        server.settimeout(LONG)
        greeted = pool.submit(greet)
        yield sockets.Endpoint(*server.getsockname())
        greeted.result(LONG)


@contextmanager
def greeted_by(greeting):
    """A channel whose creator has died, and whose port a server that speaks first has taken."""
    with peer(None) as creator:
        channel = creator(create, AllRemote)
        creator.kill()
    with speaking_first(greeting, channel._origin.address.endpoint):
        yield channel


FOREIGN_GREETINGS = {
    "http2": b"\0\0\x24\x04" + bytes(41),
    "short": b"SSH-2.0-x\r\n",
    "zeros": bytes(64),
}
OTHER_RELEASE = listener_module._GREETING.pack(listener_module.VERSION + 1, b"")


@pytest.mark.parametrize(
    "greeting", [*FOREIGN_GREETINGS.values(), OTHER_RELEASE], ids=[*FOREIGN_GREETINGS, "release"]
)
def test_whatever_answers_on_a_dead_creators_port_its_death_is_named(greeting):
    with (
        greeted_by(greeting) as channel,
        pytest.raises(ChannelBrokenError, match="exited before this one joined"),
    ):
        channel.read(LONG)
    with greeted_by(greeting) as channel:
        channel.close()


@pytest.mark.parametrize("kind", FOREIGN_GREETINGS)
def test_another_program_is_not_taken_for_another_release(kind):
    with (
        AllRemote() as channel,
        speaking_first(FOREIGN_GREETINGS[kind], ("127.0.0.1", 0)) as endpoint,
        pytest.raises(ChannelBrokenError, match="before this process joined"),
    ):
        as_seen_from(channel, endpoint=endpoint).read(LONG)


def test_another_release_is_named():
    with (
        AllRemote() as channel,
        speaking_first(OTHER_RELEASE, ("127.0.0.1", 0)) as endpoint,
        pytest.raises(
            RuntimeError, match=f"protocol {listener_module.VERSION + 1}, .* the same release"
        ),
    ):
        as_seen_from(channel, endpoint=endpoint).read(LONG)


def test_an_unreachable_reader_is_named_at_both_ends(monkeypatch):
    listen = sockets.listen
    with AllRemote() as channel, socket.socket() as deaf:
        deaf.bind(("127.0.0.2", 0))
        endpoint = sockets.Endpoint(*deaf.getsockname())
        monkeypatch.setattr(sockets, "listen", lambda *where: (listen(*where)[0], endpoint))
        channel.write(1)
        for use in (channel.read, lambda: channel.write(2)):
            with pytest.raises(ChannelBrokenError) as raised:
                use()
            assert f"127.0.0.1 cannot reach 127.0.0.2 on port {endpoint.port}" in str(raised.value)


@pytest.mark.long
def test_close_waits_out_a_paused_reader_which_is_not_taken_for_lost():
    with (
        AllRemote(peer_timeout=3) as channel,
        peer(channel) as writer,
        peer(channel) as reader,
        ThreadPoolExecutor() as pool,
    ):
        writer(write, 0)
        assert reader(read) == 0
        pause(reader)
        writer(write, bytes(32 * MB), 2)  # more than the kernel will hold
        closing = pool.submit(writer, close)
        was_early = bool(wait([closing], 4).done)
        reader.signal(signal.SIGCONT)
        closing.result(LONG)
        writer.kill()
        assert (was_early, reader(drain) == [bytes(32 * MB), 2]) == (False, True)


@pytest.fixture
def close_in_spite_of(monkeypatch, caplog):
    """Closes a channel, and resumes the paused process once a warning has those words."""
    monkeypatch.setattr(waiting, "FIRST_WARNING_SECONDS", 0.05)

    def run(channel, paused, words):
        with ThreadPoolExecutor() as pool:
            closing = pool.submit(channel.close)
            try:
                leaks.eventually(lambda: words in caplog.text)
            finally:
                paused.signal(signal.SIGCONT)
            closing.result(LONG)

    return run


def test_a_long_close_says_whom_it_waits_for(close_in_spite_of):
    with AllRemote() as channel, peer(channel) as reader:
        reader(join_as_reader)
        pause(reader)
        channel.write(bytes(32 * MB))
        close_in_spite_of(channel, reader, "for its values to reach reader 1 of 1")


@pytest.mark.parametrize("writes", [True, False], ids=["writer", "bystander"])
def test_a_long_close_names_a_paused_creator(close_in_spite_of, writes):
    with peer(None) as creator, creator(create, AllRemote) as channel:
        if writes:
            channel.write(1)
        pause(creator)
        close_in_spite_of(channel, creator, f"its creator at {channel._origin.address.endpoint}")


def test_a_creators_long_close_names_a_paused_late_reader(close_in_spite_of):
    with AllRemote() as channel, peer(channel) as writer, peer(channel) as late:
        writer(write, 1)
        writer(close)
        late(pause_after, Downlink, "accept")
        late.start(drain)
        wait_until_paused(late)
        close_in_spite_of(channel, late, "for its values to reach reader 1 of 1")
        assert late.result() == [1]


CLOSED_BY_A_FINALIZER = """
    from tensorwire.channels import TcpChannel

    def produce(channel):
        with channel:
            yield channel.write(1)

    next(suspended := produce(TcpChannel()))
"""


def test_a_close_while_python_exits_does_not_wait_for_threads_that_have_stopped(tmp_path):
    scripts.run(scripts.write(tmp_path, CLOSED_BY_A_FINALIZER), timeout=LONG)


def close_inside(channel, held, name):
    """As a finalizer may, on whichever thread the collector runs."""
    function = getattr(records, name)

    def closing(*args):
        channel.close()
        return function(*args)

    setattr(records, name, closing)
    channel.ensure_registered_as_reader()
    channel.write(np.ones(MB))
    return [len(array) for array in channel]


@pytest.mark.parametrize("name", ["encode", "decode"], ids=["sending", "receiving"])
def test_a_close_on_a_thread_that_carries_the_values_does_not_wait_for_itself(name):
    with AllRemote() as channel, peer(channel) as both:
        assert both(close_inside, name) == [MB]


def test_one_late_readers_close_does_not_cut_short_anothers_values(monkeypatch):
    monkeypatch.setattr(endpoint_module, "SETTLE_SECONDS", 0.2)
    sent = [bytes(MB), bytes(2 * MB)]
    with AllRemote(2) as channel, peer(channel) as writer, peer(channel) as hasty:
        writer(write, *sent)
        writer(pause_after, Sender, "flush")  # halfway through leaving them with the creator
        writer.start(close)
        wait_until_paused(writer)
        hasty(join_as_reader)
        hasty(close)
        writer.signal(signal.SIGCONT)
        writer.result()
        assert [len(value) for value in channel] == [MB, 2 * MB]


def test_a_late_reader_that_the_creator_cannot_reach_is_told_so(monkeypatch):
    listen = sockets.listen
    with AllRemote(2) as channel, peer(channel) as writer, socket.socket() as deaf:
        writer(write, 1)
        writer(close)
        deaf.bind(("127.0.0.2", 0))
        endpoint = sockets.Endpoint(*deaf.getsockname())
        monkeypatch.setattr(sockets, "listen", lambda *where: (listen(*where)[0], endpoint))
        with pytest.raises(ChannelBrokenError, match=f"127.0.0.2 on port {endpoint.port}"):
            channel.read(LONG)
        monkeypatch.setattr(sockets, "listen", listen)
        assert writer(drain) == [1]


def test_the_last_late_reader_is_told_so_before_the_creator_leaves(monkeypatch):
    listen = sockets.listen
    with AllRemote() as channel, peer(channel) as writer, socket.socket() as deaf:
        writer(write, 1)
        writer(close)
        deaf.bind(("127.0.0.2", 0))
        endpoint = sockets.Endpoint(*deaf.getsockname())
        monkeypatch.setattr(sockets, "listen", lambda *where: (listen(*where)[0], endpoint))
        with pytest.raises(ChannelBrokenError, match=f"127.0.0.2 on port {endpoint.port}"):
            channel.read(LONG)


def dawdle_around_calling(_, held):
    serve = Uplink.serve
    Uplink.serve = lambda *args: (time.sleep(0.3), serve(*args), time.sleep(0.3))


def close_own(_, held):
    held["channel"].close()


def test_a_creator_may_close_and_exit_as_soon_as_a_late_reader_has_joined():
    with peer(None) as creator, creator(create, AllRemote, 2) as channel, peer(channel) as writer:
        writer(write, 1)
        writer(close)
        creator(close_own)
        creator(dawdle_around_calling)
        channel.ensure_registered_as_reader()
        creator(close_own)
        creator.kill()
        assert list(channel) == [1]


def test_a_reader_that_closed_and_exited_before_the_writer_called_breaks_nothing(monkeypatch):
    monkeypatch.setattr(endpoint_module, "SETTLE_SECONDS", 0.2)
    with AllRemote(2) as channel, peer(channel) as writer, peer(channel) as hasty:
        writer(write, 1)
        writer(dawdle_around_calling)
        pause(writer)
        hasty(join_as_reader)
        hasty(close)
        leaks.eventually(lambda: channel._endpoints[0]._has_told_writer)
        hasty.kill()
        writer.signal(signal.SIGCONT)
        assert list(channel) == [1]


def test_a_pause_that_outlasts_a_handshake_breaks_nothing(monkeypatch):
    for module in (listener_module, rendezvous):
        monkeypatch.setattr(module, "HANDSHAKE_SECONDS", 0.5)
    with AllRemote() as channel, peer(channel) as reader:
        reader(join_as_reader)
        pause(reader)
        channel.write(1)
        time.sleep(1.2)
        reader.signal(signal.SIGCONT)
        assert reader(read) == 1


def test_a_creator_that_pauses_on_a_request_is_asked_only_once(monkeypatch):
    for module in (listener_module, rendezvous):
        monkeypatch.setattr(module, "HANDSHAKE_SECONDS", 0.5)
    with (
        peer(None) as creator,
        creator(create, AllRemote) as channel,
        ThreadPoolExecutor() as pool,
    ):
        creator(pause_after, Creator, "_serve_late_readers")  # the request has taken effect
        joining = pool.submit(channel.ensure_registered_as_reader)
        wait_until_paused(creator)
        time.sleep(1.2)
        creator.signal(signal.SIGCONT)
        joining.result(LONG)
        channel.write(1)
        assert channel.read(LONG) == 1


@pytest.mark.parametrize("joined", [True, False])
def test_values_that_a_killed_writer_had_not_sent_do_not_pass_for_a_close(joined):
    with AllRemote() as channel, peer(channel) as writer, peer(channel) as reader:
        if joined:
            writer(write, 0)
            reader(read)
            pause(reader)
        writer(write, bytes(32 * MB))
        pause(writer)
        channel.close()
        writer.kill()
        reader.signal(signal.SIGCONT)
        with pytest.raises(ChannelBrokenError, match="the writer exited"):
            reader(drain)


def test_a_closed_channel_outlives_its_creator_when_that_was_the_writer():
    with peer(None) as creator, creator(create, AllRemote) as channel:
        channel.ensure_registered_as_reader()
        creator(write_and_close, pickle.dumps(channel))
        creator.kill()
        assert [len(value) for value in channel] == [16 * MB] * 4


def write_and_close(_, held, pickled):
    with pickle.loads(pickled) as channel:
        write(channel, held, *[bytes(16 * MB)] * 4)


def test_more_frames_than_one_system_call_takes():
    sent = [np.full(70_000 if number % 100 == 0 else number % 7, number) for number in range(3000)]
    with AllRemote() as channel:
        channel.write(sent)
        assert all(map(np.array_equal, sent, received := channel.read(LONG)))
        assert len(received) == len(sent)


def test_wait_any_mixes_both_classes_and_sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs, Channel() as local, AllRemote() as remote:
        sources = [local, remote, ours]
        assert wait_any(sources, 0) == []
        remote.write(1)
        assert wait_any(sources, LONG) == [remote]
        local.write(2)
        theirs.send(b"x")
        assert wait_any(sources, LONG) == sources


def cpu_seconds(channel, held):
    return time.process_time()


def test_an_idle_channel_does_not_spin_whether_full_or_empty():
    with AllRemote(2) as channel, peer(channel) as behind, peer(channel) as writer:
        behind(join_as_reader)
        writer(write, *range(64))
        assert [channel.read(LONG) for _ in range(64)] == list(range(64))
        before = time.process_time() + behind(cpu_seconds) + writer(cpu_seconds)
        time.sleep(1)
        assert time.process_time() + behind(cpu_seconds) + writer(cpu_seconds) - before < 0.3


# In a network namespace of its own, where taking loopback down silences every peer.
CUT_LINK = """
import subprocess
from concurrent.futures import ThreadPoolExecutor
from tensorwire.channels import SharedMemoryType
from tests.channels.kinds import AllRemote

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
one_slot = SharedMemoryType(num_shm_buffers=1)
idle, busy, unwritten = (AllRemote(1, one_slot, peer_timeout=3) for _ in range(3))
for channel in (idle, busy):
    channel.write(0)
    channel.read()
unwritten.ensure_registered_as_reader()
subprocess.run(["ip", "link", "set", "lo", "down"], check=True)

def flood():
    while True:
        busy.write(bytes(32 << 20))

with ThreadPoolExecutor(4) as pool:
    for waiter in [pool.submit(use) for use in (idle.read, busy.read, flood, unwritten.read)]:
        print(type(waiter.exception()).__name__, "(127.0.0.1) was lost" in str(waiter.exception()))
for channel in (idle, busy, unwritten):
    channel.close()
"""


@pytest.mark.long
def test_a_cut_link_fails_every_waiter_and_names_the_host():
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(["env", *isolated, "ip", "link"], capture_output=True).returncode:
        pytest.skip("this user may not create a network namespace")
    command = [*isolated, sys.executable, "-c", CUT_LINK]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LONG)
    assert (done.stdout, done.stderr) == ("ChannelBrokenError True\n" * 4, "")
