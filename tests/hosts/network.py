"""Network namespaces joined by virtual cables. The machine's own network is never touched."""

import ctypes
import itertools
import os
import secrets
import shutil
import socket
import struct
import subprocess
from contextlib import ExitStack, contextmanager, suppress

#: From the range that is reserved for documentation.
ADDRESSES = {"driver": "192.0.2.1", "one": "192.0.2.2", "two": "192.0.2.3"}
_NOBODYS_MAC = "02:00:00:00:00:ff"
_CLONE_NEWNET = 0x40000000
_ETH_P_IP, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 0x800, 33, 263, 6


class Unavailable(Exception):
    pass


def _run(program, line):
    done = subprocess.run([program, *line.split()], capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise Unavailable(f"`{program} {line}` failed: {done.stderr.strip()}")


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise Unavailable(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")


@contextmanager
def inside(namespace):
    """For this thread, and the threads and processes that it starts."""
    with open("/proc/thread-self/ns/net") as home, open(f"/var/run/netns/{namespace}") as there:
        _enter(there)
        try:
            yield
        finally:
            _enter(home)


@contextmanager
def capturing(namespace):
    """Gives a bytearray, which afterwards has every packet that crossed its loopback."""
    with inside(namespace):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    with tap:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
        tap.bind(("lo", _ETH_P_IP))
        yield (packets := bytearray())
        with suppress(BlockingIOError):
            while True:
                packets += tap.recv(1 << 17, socket.MSG_DONTWAIT)
        _, dropped = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped


def _mac(host):
    return f"02:00:00:00:00:0{list(ADDRESSES).index(host)}"


class Network:
    """Every two hosts have a cable of their own. Its end in each is named for the other."""

    def __init__(self):
        if not (shutil.which("ip") and shutil.which("tc")):
            raise Unavailable("iproute2 is not installed")
        prefix = f"tensorwire-{os.getpid()}-{secrets.token_hex(4)}"
        self.names = {host: f"{prefix}-{host}" for host in ADDRESSES}
        with ExitStack() as undo:
            for host, name in self.names.items():
                _run("ip", f"netns add {name}")
                undo.callback(_run, "ip", f"netns delete {name}")
                self._ip(host, "link set lo up")
                self._ip(host, f"address add {ADDRESSES[host]}/32 dev lo")
            for one, other in itertools.combinations(ADDRESSES, 2):
                far_end = f"name {one} address {_mac(other)} netns {self.names[other]}"
                self._ip(one, f"link add name {other} address {_mac(one)} type veth peer {far_end}")
                self._mend(one, other)
            self.close = undo.pop_all().close

    def _ip(self, host, line):
        _run("ip", f"-n {self.names[host]} {line}")

    def _point(self, host, peer, mac):
        self._ip(host, f"neighbour replace {ADDRESSES[peer]} lladdr {mac} dev {peer}")

    def _mend(self, *ends):
        for host, peer in itertools.permutations(ends):
            self._ip(host, f"link set dev {peer} up")
            self._ip(host, f"route replace {ADDRESSES[peer]} dev {peer} src {ADDRESSES[host]}")
            self._point(host, peer, _mac(peer))

    @contextmanager
    def cut(self, *ends):
        """Packets leave, and vanish, so that neither kernel is told."""
        try:
            for host, peer in itertools.permutations(ends):
                self._point(host, peer, _NOBODYS_MAC)
            yield
        finally:
            self._mend(*ends)

    @contextmanager
    def unplugged(self, host, peer):
        try:
            self._ip(host, f"link set dev {peer} down")
            yield
        finally:
            self._mend(host, peer)

    @contextmanager
    def slowed(self, *ends, bytes_per_second):
        with ExitStack() as undo:
            for host, peer in itertools.permutations(ends):
                where = f"-n {self.names[host]} qdisc"
                shape = f"tbf rate {8 * bytes_per_second}bit burst 32kb limit 16mb"
                _run("tc", f"{where} add dev {peer} root {shape}")
                undo.callback(_run, "tc", f"{where} delete dev {peer} root")
            yield
