"""Plain processes that count as separate hosts, and what the tests ask of them."""

import gc
import os
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tensorwire.channels.platform import Host
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import leaks
from tests.support.actors import Worker
from tests.support.plain_cluster import PlainActor, PlainCluster, compile_plain

MB = 1 << 20
#: No other test's socket has these addresses, nor has another test run's. Children inherit them.
_SUBNET = os.environ.setdefault(
    f"TESTS_SUBNET_{os.environ.get('PYTEST_XDIST_WORKER', '')}",
    f"127.{1 + os.getpid() // 256 % 250}.{os.getpid() % 256}",
)
DRIVER, ONE, TWO = (f"{_SUBNET}.{host}" for host in (1, 2, 3))

_TCP_INFO_BYTES_RECEIVED = 128
_placement = Host.placement


def long(*values):
    """Parameters that repeat a check, for the long suite."""
    return pytest.param(*values, marks=pytest.mark.long)


def move_to(_instance, address):
    """The address then stands for the process's machine too, unless it is the driver's."""
    os.environ["TENSORWIRE_ADDRESS"] = address
    if address == DRIVER:
        Host.placement = _placement
    else:
        Host.placement = lambda host: replace(_placement(host), machine=address)


def actors_on(*addresses):
    actors = [PlainActor(Worker) for _ in addresses]
    for actor, address in zip(actors, addresses, strict=True):
        actor.run(move_to, address)
    return actors


def pipeline(*actors, method="echo", **options):
    with InputNode() as value:
        for actor in actors:
            value = actor.bind(method, value)
    return compile_plain(value, **options)


def fan_out(*actors, function=len, **options):
    with InputNode() as value:
        output = MultiOutputNode([actor.bind("apply", function, value) for actor in actors])
    return compile_plain(output, **options)


def pattern(size, seed=0):
    """Bytes that would show any shift or swap."""
    words = np.arange(seed, seed + size // 4 + 1, dtype=np.uint32) * np.uint32(2654435761)
    return words.view(np.uint8)[:size]


class WatchedCluster(PlainCluster):
    """Calls `hook` with the name of each of a compilation's calls, before it is made."""

    def __init__(self, hook):
        self._hook = hook

    def call(self, function, calls, timeout):
        self._hook(function.__name__)
        return super().call(function, calls, timeout)


def _ask_tcp_sockets(question):
    answers = []
    for path, target in leaks.descriptors().items():
        if target.startswith("socket:"):
            with suppress(OSError), open(os.dup(int(path.rpartition("/")[2])), "rb", 0) as file:
                sock = socket.socket(fileno=file.fileno())
                try:
                    if sock.family == socket.AF_INET and sock.type == socket.SOCK_STREAM:
                        answers.append(question(sock))
                finally:
                    sock.detach()
    return answers


def listeners(_instance=None):
    """This process's, by address and port."""
    option = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    return set(_ask_tcp_sockets(lambda s: s.getsockopt(*option) and s.getsockname())) - {0}


def bytes_received(_instance=None):
    """By each of this process's TCP connections, as the kernel counts."""

    def ask(sock):
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES_RECEIVED + 8)
        count = struct.unpack_from("Q", info, _TCP_INFO_BYTES_RECEIVED)[0]
        return os.fstat(sock.fileno()).st_ino, count

    return dict(_ask_tcp_sockets(ask))


def holdings(_instance=None):
    """All that a graph could leave behind in an actor."""
    held = Counter(target.partition(":[")[0] for target in leaks.descriptors().values())
    held.update(thread.name for thread in threading.enumerate())
    with open("/proc/self/maps") as maps:
        held["arena mappings"] = maps.read().count(leaks.ARENA)
    return held


def drivers_holdings():
    """Ray, which other tests may have started, has sockets at other addresses."""
    addresses = _ask_tcp_sockets(lambda sock: sock.getsockname()[0])
    own = addresses.count(os.environ["TENSORWIRE_ADDRESS"])
    return leaks.snapshot() + Counter({"TCP sockets": own})


class Footprint:
    """What the driver and some actors hold now."""

    def __init__(self, actors):
        gc.collect()
        self._actors = {actor: actor.run(holdings) for actor in actors}
        self._driver = drivers_holdings()

    def excess(self, *actors):
        """Of these actors, or else of everyone."""
        found = {} if actors else dict(drivers_holdings() - self._driver)
        for actor in actors or self._actors:
            if extra := actor.run(holdings) - self._actors[actor]:
                found[actor.process.pid] = dict(extra)
        return found

    def is_restored(self, *actors):
        """Waits for it, with no help from the garbage collector."""
        deadline = time.monotonic() + 30
        while excess := self.excess(*actors):
            assert time.monotonic() < deadline, f"left behind: {excess}"
            time.sleep(0.005)
        return True
