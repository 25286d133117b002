"""Ports for tests of `port_range`, which cannot leave the choice to the kernel."""

import random
import socket
from contextlib import ExitStack, suppress


def free_ports(count):
    """A range that is free on loopback, and below those that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(20_000, 32_000)
        ports = range(first, first + count)
        with suppress(OSError), ExitStack() as bound:
            for port in ports:
                bound.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return ports
